"""Greedy search on a CPU. It writes the stock search's tokens, and keeps what times their words.

There, a step's time goes to reading memory. The stock search also reads the keys and values of
clips that have ended, and word times would take a second pass through the decoder.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speechmill.evaluation.transcriber import Word, words_of
from speechmill.modeling.teacher_forcing import ForcedDecoder, spell, token_spans


class Greedy:
    """For transformers' `custom_generate`, and the batch of `decoder`."""

    def __init__(self, decoder: ForcedDecoder) -> None:
        self._decoder, named = decoder, decoder.attention.layers
        self._heads: Any = named if all(named.values()) else {}
        self._written: list[list[int]] = []
        self._attention: dict[int, list[Tensor]] = defaultdict(list)  # A clip's, at each step.

    def words(self, clip: int, text: str) -> list[Word] | None:
        """With times and no scores. None unless it wrote just that text for the clip."""
        ids, owners = spell(self._decoder.tokenizer, text, self._decoder.prefix)
        steps, audio = self._attention[clip], self._decoder.attention
        if len(steps) != len(ids) + 1 or self._written[clip][: len(ids)] != ids:
            return None
        spans = token_spans(torch.stack(steps, 1)[:, :, : max(audio.frames[clip], 1)].float())
        nothing = np.zeros(len(spans))
        return words_of(text, owners, nothing, nothing, spans / audio.frames_per_second)

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Tensor:
        decoder, states = model.model.decoder, inputs["encoder_outputs"].last_hidden_state
        layers = [_Layer(layer, states, generation_config.max_length) for layer in decoder.layers]
        end, start = torch.tensor(generation_config.eos_token_id).ravel()[0], input_ids.shape[1]
        rows = torch.arange(len(input_ids))  # Those that have not ended.
        for place, position in enumerate(decoder.embed_positions.weight):
            hidden = decoder.embed_tokens(input_ids[rows, place]) + position
            for layer in layers:
                hidden = layer.step(hidden, rows, place)
            if place + 1 < start:
                continue
            for at, clip in enumerate(rows.tolist() if self._heads else ()):
                kept = (one.weights[at][self._heads.get(one.audio, []), 0] for one in layers)
                self._attention[clip].append(torch.cat([*kept]))
            # With few rows, this order of the factors is up to twice as fast.
            logits = (model.proj_out.weight @ decoder.layer_norm(hidden).T).T.float().contiguous()
            best = logits_processor(input_ids[rows], logits).argmax(1)
            tokens = end.repeat(len(input_ids)).index_put((rows,), best)
            input_ids = torch.cat([input_ids, tokens[:, None]], 1)
            if not len(rows := rows[~stopping_criteria(input_ids, None)[rows]]):
                break
        self._written = input_ids[:, start:].tolist()
        return input_ids


class _Layer:
    """A decoder layer, with its keys and values of the audio and of the tokens so far."""

    def __init__(self, layer: Any, states: Tensor, longest: int) -> None:
        self._layer, self.audio = layer, layer.encoder_attn
        self._shape = heads, width = self.audio.num_heads, self.audio.head_dim
        keys = (self._split(self.audio.k_proj(clip)) for clip in states)
        values = (self._split(self.audio.v_proj(clip)) for clip in states)
        self._keys = [one.permute(1, 2, 0).contiguous() for one in keys]  # [heads, width, frames]
        self._values = [one.transpose(0, 1).contiguous() for one in values]
        self._past = self._keys[0].new_empty(2, len(states), heads, longest, width)
        self.weights: list[Tensor] = []  # [heads, 1, frames] for each row of the last step.

    def step(self, hidden: Tensor, rows: Tensor, place: int) -> Tensor:
        """`hidden` is [rows, width], of the token at `place`."""
        layer, own, audio = self._layer, self._layer.self_attn, self.audio
        normed = layer.self_attn_layer_norm(hidden)
        self._past[0, rows, :, place] = self._split(own.k_proj(normed))
        self._past[1, rows, :, place] = self._split(own.v_proj(normed))
        keys, values = self._past[:, rows, :, : place + 1]
        queries = self._split(own.q_proj(normed) * own.scaling)[:, :, None]
        hidden = hidden + own.out_proj(((queries @ keys.mT).softmax(-1) @ values).flatten(1))

        normed, clips = layer.encoder_attn_layer_norm(hidden), rows.tolist()
        queries = self._split(audio.q_proj(normed) * audio.scaling)[:, :, None]
        self.weights = [(queries[at] @ self._keys[n]).softmax(-1) for at, n in enumerate(clips)]
        heard = torch.stack([self.weights[at] @ self._values[n] for at, n in enumerate(clips)])
        hidden = hidden + audio.out_proj(heard.flatten(1))
        return hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))

    def _split(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, self._shape)

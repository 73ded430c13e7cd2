"""Decoding, with the stock extractor's features and the stock model."""

import re
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperTokenizer
from transformers.modeling_outputs import BaseModelOutput

from speechmill.evaluation.transcriber import EncodedClips, EncodingTranscriber, Likelihood, Word
from speechmill.modeling import exports
from speechmill.modeling.generation import bias_for, decode_texts, generate_tokens
from speechmill.modeling.losses import causal_mask
from speechmill.modeling.teacher_forcing import AudioAttention, ForcedDecoder
from speechmill.modeling.weights import load_weights
from speechmill.recipe import require_languages
from speechmill.text.terms import Terms

from .greedy import Greedy
from .model import FRAMES_PER_SECOND, POSITIONS_PER_SECOND, fill_window, log_mel
from .padding import encode_thinly
from .prompt import prompts_by_language
from .vocabulary import load_generation

_TIMESTAMP = re.compile(r" ?<\|\d+\.\d+\|>")  # A model may write one, though told not to.


def generate(
    asr: Any,
    tokenizer: Tokenizer,
    encoded: Any,
    frames: Tensor,
    prompts: Tensor,
    beams: int = 1,
    terms: Terms = (),
    search: Greedy | None = None,
) -> list[str]:
    rows = generate_tokens(
        asr,
        frames / FRAMES_PER_SECOND,
        beams=beams,
        bias=bias_for(asr, tokenizer, terms),
        room=asr.config.max_target_positions - prompts.shape[1],
        encoder_outputs=copy(encoded),  # Beam search repeats its rows in place.
        attention_mask=frames.new_ones(len(frames), 1),  # Unused, but transformers warns without.
        decoder_input_ids=prompts,
        custom_generate=search,
    )
    return [_TIMESTAMP.sub("", text).strip() for text in decode_texts(tokenizer, rows)]


def forced_decoder(asr: Any, tokenizer: Tokenizer, encoded: Any, frames: Tensor) -> ForcedDecoder:
    layers = [layer.encoder_attn for layer in asr.model.decoder.layers]
    # OpenAI names the heads that follow the speech. A model made smaller may lack them.
    named = getattr(asr.generation_config, "alignment_heads", None) or []
    heads: dict[Any, Any] = dict.fromkeys(layers)
    if named and max(number for number, _ in named) < len(layers):
        heads = {layers[n]: [head for at, head in named if at == n] for n, _ in named}
    positions = (frames * POSITIONS_PER_SECOND // FRAMES_PER_SECOND).tolist()
    return ForcedDecoder(
        asr.model.decoder,
        partial(_run, asr, encoded),
        asr.proj_out,
        tokenizer,
        end=int(np.ravel(asr.generation_config.eos_token_id)[0]),
        room=asr.config.max_target_positions,
        attention=AudioAttention(heads, positions, POSITIONS_PER_SECOND),
        prefix=" ",
    )


def _run(asr: Any, encoded: Any, inputs: Tensor) -> Tensor:
    return asr.model.decoder(
        input_ids=inputs,
        attention_mask=causal_mask(inputs),
        encoder_hidden_states=encoded.last_hidden_state,
        use_cache=False,
    ).last_hidden_state


class WhisperTranscriber(EncodingTranscriber):
    pads_to_window = takes_terms = True

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder = folder
        self._asr = load_weights(WhisperForConditionalGeneration, folder).to(device).eval()
        self._prompts = prompts_by_language(load_generation(folder))
        # Not the processor, which would take the classes that the folder names.
        self._extractor = WhisperFeatureExtractor.from_pretrained(folder)
        self._tokenizer = WhisperTokenizer.from_pretrained(folder).backend_tokenizer
        self._tokenizer.encode_special_tokens = True  # A text that spells one is still text.
        self.sample_rate: int = self._extractor.sampling_rate
        self.window_s: float = self._extractor.chunk_length
        self.languages = [*self._prompts]

    def encode(self, waveforms: Sequence[np.ndarray]) -> "_Clips":
        return self.encode_parts(waveforms, [False] * len(waveforms))

    @torch.inference_mode()
    def encode_parts(self, waveforms: Sequence[np.ndarray], is_part: Sequence[bool]) -> "_Clips":
        clips, device = [log_mel(self._extractor, wave) for wave in waveforms], self._asr.device
        mel = fill_window(self._extractor, clips).to(device).transpose(1, 2)
        encoder, frames = self._asr.model.encoder, [*map(len, clips)]
        if device.type == "cpu":  # One at a time is faster, since its states stay in the cache.
            states = [
                encode_thinly(encoder, one, length) if thinly else encoder(one).last_hidden_state
                for one, length, thinly in zip(mel.split(1), frames, is_part, strict=True)
            ]
        else:
            states = [encoder(mel).last_hidden_state]
        encoded = BaseModelOutput(last_hidden_state=torch.cat(states))
        return _Clips(self, encoded, torch.tensor(frames, device=device))


@dataclass
class _Clips(EncodedClips):
    model: WhisperTranscriber
    encoded: Any
    frames: Tensor
    search: Greedy | None = None  # The last one, if it was greedy and on a CPU.

    @torch.inference_mode()
    def transcribe(self, languages: Sequence[str], beams: int = 1, terms: Terms = ()) -> list[str]:
        model, prompts = self.model, self.frames.new_tensor(self._prompts(languages))
        given = model._asr, model._tokenizer, self.encoded, self.frames
        is_plain = beams == 1 and not terms and prompts.device.type == "cpu"
        self.search = Greedy(forced_decoder(*given)) if is_plain else None
        return generate(*given, prompts, beams, terms, self.search)

    def word_times(self, texts: Sequence[str], languages: Sequence[str]) -> list[Sequence[Word]]:
        if not self.search:
            return super().word_times(texts, languages)
        return [
            self.search.words(at, text) or self._alone(at).word_times([text], [language])[0]
            for at, (text, language) in enumerate(zip(texts, languages, strict=True))
        ]

    def _alone(self, at: int) -> "_Clips":
        own = BaseModelOutput(last_hidden_state=self.encoded.last_hidden_state[at : at + 1])
        return _Clips(self.model, own, self.frames[at : at + 1])

    def likelihoods(
        self, texts: Sequence[str], languages: Sequence[str], *, timed: bool = False
    ) -> list[Likelihood]:
        decoder = forced_decoder(self.model._asr, self.model._tokenizer, self.encoded, self.frames)
        return decoder.likelihoods(self._prompts(languages), texts, timed)

    @torch.inference_mode()
    def language_probabilities(self) -> list[dict[str, float]] | None:
        prompts = self.model._prompts
        # Training here gives the language in the prompt, and never asks for it.
        if len(prompts) == 1 or (self.model._folder / exports.FILE).exists():
            return None
        start = self.frames.new_full((len(self.frames), 1), next(iter(prompts.values()))[0])
        ids = sorted({prompt[1] for prompt in prompts.values()})
        asr = self.model._asr
        rows = asr.proj_out(_run(asr, self.encoded, start)[:, 0])[:, ids].float().softmax(-1)
        by_id = [dict(zip(ids, row, strict=True)) for row in rows.tolist()]
        return [{code: row[prompt[1]] for code, prompt in prompts.items()} for row in by_id]

    def _prompts(self, languages: Sequence[str]) -> list[list[int]]:
        require_languages(languages, self.model.languages, self.model._folder)
        return [self.model._prompts[language] for language in languages]

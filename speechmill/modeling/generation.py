"""transformers' greedy and beam search, with each clip's length bounded by its own duration."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from tokenizers import Tokenizer, decoders
from torch import Tensor
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode

from speechmill.runtimes.bias import END, START, Bias, Strength, token_text
from speechmill.text.terms import Terms

# Ends a repetition loop. Spelt in bytes, fast Indic speech comes to about 45 tokens a second.
_MOST_TOKENS_PER_SECOND = 50
_SPARE_TOKENS = 8
STRENGTH = Strength(per_letter=1.5, most=5.0, beams=4, candidates=64)
_END_MARGIN = 1.0  # In nats, behind the likeliest token.


class _RowLimits(StoppingCriteria):
    """Cutting rows afterwards would not do: how far beams ran decides which of them wins."""

    def __init__(self, lengths: Tensor) -> None:
        self._lengths = lengths

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        candidates = len(input_ids) // len(self._lengths)
        return self._lengths.repeat_interleave(candidates) <= input_ids.shape[1]


class _BeamCache(EncoderDecoderCache):
    """A clip's beams all attend to the same audio, so copying that among them is wasted."""

    def reorder_cache(self, beam_idx: Any) -> None:
        self.self_attention_cache.reorder_cache(beam_idx)


class _Biased(LogitsProcessor):
    """A decoder can write what it does not hear, and so needs two more rules than other searches.

    A term is paid for once, or repeating it would earn more than it costs. And a text may end only
    where the model nearly would end it, or stopping after a bonus would beat a hard remainder.
    """

    def __init__(self, bias: Bias, start: int, ends: Sequence[int]) -> None:
        self._bias, self._start, self._ends = bias, start, ends
        # For each of the last step's rows, its state, and the states of the terms in it.
        self._rows: dict[tuple[int, ...], tuple[bytes, frozenset[bytes]]] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        rows = [*map(tuple, input_ids[:, self._start :].tolist())]
        self._rows = {row: self._follow(row) for row in rows}
        best, tokens = scores.topk(min(self._bias.strength.candidates, scores.shape[1]))
        pairs = zip(map(self._rows.__getitem__, rows), tokens.tolist(), strict=True)
        gains = [[self._step(*known, token)[1] for token in row] for known, row in pairs]
        is_end = torch.isin(tokens, tokens.new_tensor(self._ends))
        best = best.masked_fill(is_end & (best < best[:, :1] - _END_MARGIN), -torch.inf)
        return torch.full_like(scores, -torch.inf).scatter(1, tokens, best + best.new_tensor(gains))

    def _follow(self, row: tuple[int, ...]) -> tuple[bytes, frozenset[bytes]]:
        if not row:
            return START, frozenset()
        state, paid = self._rows[row[:-1]]
        state = self._step(state, paid, row[-1])[0]
        return state, paid | {state} if self._bias.is_term(state) else paid

    def _step(self, state: bytes, paid: frozenset[bytes], token: int) -> tuple[bytes, float]:
        state, gain = self._bias.step(state, token)
        return (b"", gain - self._bias.promised(state)) if state in paid else (state, gain)


def _ends(model: Any) -> tuple[int, ...]:
    return (*torch.tensor(model.generation_config.eos_token_id).ravel().tolist(),)


def bias_for(model: Any, tokenizer: Tokenizer, terms: Terms) -> Bias | None:
    return _bias(terms, tokenizer, _ends(model), STRENGTH) if terms else None


@lru_cache(8)
def _bias(terms: Terms, tokenizer: Tokenizer, ends: tuple[int, ...], strength: Strength) -> Bias:
    return Bias(terms, _token_texts(tokenizer, ends), strength)


@lru_cache(2)
def _token_texts(tokenizer: Tokenizer, ends: tuple[int, ...]) -> list[bytes]:
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    is_byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
    added, ids = tokenizer.get_added_tokens_decoder(), tokenizer.get_vocab()
    texts = [b""] * (max(ids.values()) + 1)
    for name, number in ids.items():
        is_bytes = is_byte_level and number not in added
        texts[number] = token_text(bytes(map(byte_of.__getitem__, name)) if is_bytes else name)
    return [END if number in ends else text for number, text in enumerate(texts)]


def generate_tokens(
    model: Any, seconds: Tensor, *, beams: int, room: int, bias: Bias | None = None, **inputs: Any
) -> list[list[int]]:
    """Each row's new tokens, at most `room`, without the end token.

    `inputs` has the prompts, as `decoder_input_ids` or `inputs_embeds`.
    """
    limits = (seconds * _MOST_TOKENS_PER_SECOND).long().add(_SPARE_TOKENS).clamp(max=room)
    start = inputs["decoder_input_ids"].shape[1] if "decoder_input_ids" in inputs else 0
    if bias:
        beams = max(beams, bias.strength.beams)
        inputs["logits_processor"] = LogitsProcessorList([_Biased(bias, start, _ends(model))])
        inputs["length_penalty"] = 0.0  # Divided by the length, a bonus would favour short texts.
    if beams > 1 and "encoder_outputs" in inputs:
        inputs["cache"] = _BeamCache(DynamicCache(), DynamicCache())
    # The mixin's, since Whisper's own takes any token after its timestamps for another.
    rows = GenerationMixin.generate(
        model,
        **inputs,
        max_new_tokens=int(limits.max()),
        max_length=None,
        stopping_criteria=StoppingCriteriaList([_RowLimits(limits + start)]),
        num_beams=beams,
        do_sample=False,
        synced_gpus=False,  # Under FSDP it would wait for ranks that have other batches, or none.
    )
    ends = torch.isin(rows, rows.new_tensor(model.generation_config.eos_token_id))[:, start:]
    lengths = torch.minimum((ends.cumsum(1) == 0).sum(1), limits).tolist()
    return [row[:length] for row, length in zip(rows[:, start:].tolist(), lengths, strict=True)]


def decode_texts(tokenizer: Tokenizer, rows: list[list[int]]) -> list[str]:
    """Each on one line, without control tokens."""
    return [" ".join(text.split()) for text in tokenizer.decode_batch(rows)]

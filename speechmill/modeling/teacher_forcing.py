"""The likelihood of a text and the times of its words, from a decoder that is fed the text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from speechmill.evaluation.transcriber import Likelihood, words_of
from speechmill.modeling.losses import collate_labels
from speechmill.text.units import with_spaces

_MOST_LOGITS = 2**25
_TIMING_HEADS = 8


@dataclass(frozen=True)
class AudioAttention:
    """Where a decoder looks at the audio."""

    layers: Mapping[nn.Module, Sequence[int] | None]  # Each with its heads; None for any.
    frames: Sequence[int]  # Of each clip, without padding.
    frames_per_second: float
    first: int = 0  # The place of the first frame among the keys.


@dataclass(frozen=True)
class ForcedDecoder:
    decoder: Any  # A transformers model.
    run: Callable[[Tensor], Tensor]  # From [batch, tokens] to the decoder's last states.
    head: nn.Linear
    tokenizer: Tokenizer
    end: int
    room: int  # The longest sequence.
    attention: AudioAttention
    prefix: str = ""  # Before a text that is not empty.

    @torch.inference_mode()
    def likelihoods(
        self, prompts: Sequence[Sequence[int]], texts: Sequence[str], timed: bool
    ) -> list[Likelihood]:
        spelt = [spell(self.tokenizer, text, self.prefix) for text in texts]
        fits = [len(a) + len(b) <= self.room for a, (b, _) in zip(prompts, spelt, strict=True)]
        targets = [ids if fit else [] for (ids, _), fit in zip(spelt, fits, strict=True)]
        steps = [slice(len(a) - 1, len(a) + len(b)) for a, b in zip(prompts, targets, strict=True)]
        with ExitStack() as stack:
            heads = stack.enter_context(self._sharpest_heads(steps)) if timed else []
            scores = self._scores(prompts, targets)
        found = []
        for row, (text, (taken, best)) in enumerate(zip(texts, scores, strict=True)):
            if not fits[row]:
                found.append(Likelihood.impossible(text))
                continue
            spans_s = token_spans(heads[row]) / self.attention.frames_per_second if timed else None
            words = words_of(text, spelt[row][1], taken, best, spans_s)
            total, end = float(taken.sum()), float(taken[-1])
            found.append(Likelihood(total, float(best.sum()), words, taken[:-1].tolist(), end))
        return found

    @torch.inference_mode()
    def continuation(self, prompts: Sequence[Sequence[int]], ids: Sequence[int]) -> np.ndarray:
        """The log-probability that each prompt goes on with `ids`."""
        scores = self._scores(prompts, [ids] * len(prompts))
        return np.array([taken[:-1].sum() for taken, _ in scores])

    def _scores(
        self, prompts: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]
    ) -> list[np.ndarray]:
        """[2, tokens and the end] for each row: their log-probabilities, and the highest there."""
        batch = collate_labels(prompts, targets, end=self.end, pad=self.end)
        batch = {name: tensor.to(self.head.weight.device) for name, tensor in batch.items()}
        hidden = self.run(batch["inputs"]).flatten(0, 1)[batch["positions"]]
        rows, chunks = max(_MOST_LOGITS // self.head.out_features, 1), []
        for states, wanted in zip(hidden.split(rows), batch["labels"].split(rows), strict=True):
            scores = self.head(states).float().log_softmax(-1)
            chunks.append(torch.stack([scores.gather(1, wanted[:, None])[:, 0], scores.amax(1)]))
        edges = np.cumsum([len(ids) + 1 for ids in targets])[:-1]
        return np.split(torch.cat(chunks, 1).cpu().numpy(), edges, axis=1)

    @contextmanager
    def _sharpest_heads(self, steps: Sequence[slice]) -> Iterator[list[Tensor]]:
        """Fills a list with each clip's [heads, steps, frames], and keeps no other attention."""
        attention = self.attention
        kept = [torch.empty(0, device=self.head.weight.device) for _ in steps]

        def keep(heads: Sequence[int] | None, _: nn.Module, __: Any, output: Any) -> None:
            for row, (weights, frames) in enumerate(zip(output[1], attention.frames, strict=True)):
                weights = weights[:, steps[row], attention.first : attention.first + max(frames, 1)]
                weights = torch.cat([kept[row], weights[heads or slice(None)].float()])
                if heads is None and len(weights) > _TIMING_HEADS:
                    # A head that follows the speech looks at few frames, and at others each step.
                    sharpness = weights.norm(dim=1).sum(1) + weights.norm(dim=2).sum(1)
                    weights = weights[sharpness.topk(_TIMING_HEADS).indices]
                kept[row] = weights

        config = self.decoder.config
        with ExitStack() as stack:
            for layer, heads in attention.layers.items():
                stack.enter_context(layer.register_forward_hook(partial(keep, heads)))
            stack.callback(self.decoder.set_attn_implementation, config._attn_implementation)
            self.decoder.set_attn_implementation("eager")  # No other gives its weights.
            yield kept


def spell(tokenizer: Tokenizer, text: str, prefix: str = "") -> tuple[list[int], np.ndarray]:
    """The ids, and each one's place in `text.split()`. A `BREAK` ends a word, and is not spelt."""
    units = with_spaces(text)
    units[:1] = [prefix + unit.lstrip() for unit in units[:1]]
    encoding = tokenizer.encode("".join(units), add_special_tokens=False)
    ends = np.cumsum([*map(len, units)])
    starts = [start for start, _ in encoding.offsets]
    return encoding.ids, np.searchsorted(ends[:-1], starts, side="right")


def token_spans(heads: Tensor) -> np.ndarray:
    """[steps, 2] in frames: the division of the clip, in order, that gathers most attention."""
    weights = heads / heads.norm(dim=1, keepdim=True).clamp(min=1e-9)
    gathered = np.pad(weights.mean(0).cpu().numpy().cumsum(1, dtype=float), ((0, 0), (1, 0)))
    frames = np.arange(gathered.shape[1])
    best, starts = np.where(frames == 0, 0.0, -np.inf), []
    for row in gathered:
        opening = best - row
        highest = np.maximum.accumulate(opening)
        starts.append(np.maximum.accumulate(np.where(opening == highest, frames, 0)))
        best = highest + row
    edges = [frames[-1]]
    for start in reversed(starts):
        edges.append(start[edges[-1]])
    return np.column_stack([edges[:0:-1], edges[-2::-1]])

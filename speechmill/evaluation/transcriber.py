"""What a recipe's `load` returns, and what more a recogniser may tell about a clip."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from speechmill.base.errors import UserError


class Transcriber(Protocol):
    """Only these are required. It may also have:

    - `languages`, the codes that it takes;
    - `pads_to_window`, if a short clip costs it as much as a long one;
    - `encode_parts(waveforms, is_part)`, a quicker `encode` that is exact only for whole clips;
    - `hears_any_sound`, if it reads what a speech detector passes over, such as song or whistling;
    - `takes_terms`, if its clips' `transcribe`, or its `decode_frames`, takes `terms` to favour.

    An `EncodingTranscriber` or a `CtcTranscriber` gives likelihoods, confidence and word times too.
    """

    sample_rate: int
    window_s: float  # The longest clip that it takes. The library cuts longer recordings.

    def transcribe(
        self, waveforms: Sequence[np.ndarray], languages: Sequence[str], beams: int = 1
    ) -> list[str]:
        """One text for each mono waveform, which the others in the batch must not change."""


class Word(NamedTuple):
    text: str
    log_probability: float
    best: float  # What the model's own first choices score in the same places.
    tokens: int  # 0 if the model has no token for any of it.
    start_s: float | None = None
    end_s: float | None = None

    @property
    def confidence(self) -> float:
        return math.exp(self.log_probability / self.tokens) if self.tokens else 0.0


@dataclass(frozen=True)
class Likelihood:
    """Of one text for one clip, in natural logarithms."""

    total: float  # Of the text, and of its ending there. -inf if it is too long to be scored.
    best: float  # The best CTC path, or the likeliest token at each of the text's steps.
    words: Sequence[Word]  # One for each of `text.split()`.
    tokens: Sequence[float] = ()  # Each token's log-probability.
    end: float = 0.0  # That of the end token, where the model has one.
    unknown: int = 0  # Letters and digits that the model cannot write, and that were left out.

    @property
    def confidence(self) -> float:
        """From 0 to 1: the geometric mean of the probability of each token and of the end."""
        return math.exp(min(self.total, 0.0) / (len(self.tokens) + 1))

    @classmethod
    def impossible(cls, text: str) -> "Likelihood":
        return cls(-math.inf, 0.0, [Word(word, -math.inf, 0.0, 1) for word in text.split()])


class EncodedClips(Protocol):
    """A batch that has been through the encoder, once for any number of questions."""

    def transcribe(self, languages: Sequence[str], beams: int = 1) -> list[str]: ...

    def likelihoods(
        self, texts: Sequence[str], languages: Sequence[str], *, timed: bool = False
    ) -> list[Likelihood]:
        """One text for each clip. Words are sure to have times only if `timed`."""

    def word_times(self, texts: Sequence[str], languages: Sequence[str]) -> list[Sequence[Word]]:
        """Of what `transcribe` gave. A model whose search gives times can answer at no cost."""
        return [score.words for score in self.likelihoods(texts, languages, timed=True)]

    def language_probabilities(self) -> list[dict[str, float]] | None:
        """For each clip, by code. None from a model that was not trained to tell."""
        return None


@runtime_checkable
class EncodingTranscriber(Transcriber, Protocol):
    """A class that inherits from this one needs no `transcribe` of its own."""

    def encode(self, waveforms: Sequence[np.ndarray]) -> EncodedClips: ...

    def transcribe(
        self, waveforms: Sequence[np.ndarray], languages: Sequence[str], beams: int = 1
    ) -> list[str]:
        return self.encode(waveforms).transcribe(languages, beams) if waveforms else []


@runtime_checkable
class CtcTranscriber(Transcriber, Protocol):
    vocabulary: Sequence[str]
    blank: int
    frames_per_second: float

    def log_probabilities(self, waveforms: Sequence[np.ndarray]) -> list[np.ndarray]:
        """[frames, vocabulary] for each clip, in natural logarithms."""

    def decode_frames(
        self, clips: Sequence[np.ndarray], languages: Sequence[str], beams: int = 1
    ) -> list[str]:
        """The text of what `log_probabilities` gave."""

    def transcribe(
        self, waveforms: Sequence[np.ndarray], languages: Sequence[str], beams: int = 1
    ) -> list[str]:
        return self.decode_frames(self.log_probabilities(waveforms), languages, beams)


def require_languages(asked: Iterable[str], known: Collection[str], model: Path) -> None:
    """A model would otherwise silently answer in another language."""
    for language in asked:
        if language not in known:
            raise UserError(
                f'{model} was not trained on the language "{language}". '
                f"It knows: {', '.join(sorted(known))}."
            )


def words_of(
    text: str,
    owners: Sequence[int] | np.ndarray,
    log_probabilities: np.ndarray,
    best: np.ndarray,
    spans_s: np.ndarray | None = None,
) -> list[Word]:
    """Sums up tokens. `owners` has each token's place in `text.split()`, and never falls.

    `spans_s` is [tokens, 2]. A word without tokens lasts no time, where the one before it ends.
    """
    names, words, end_s = text.split(), [], 0.0
    edges = np.searchsorted(owners, np.arange(len(names) + 1)).tolist()
    for name, first, stop in zip(names, edges, edges[1:], strict=False):
        sums = (float(values[first:stop].sum()) for values in (log_probabilities, best))
        word = Word(name, next(sums), next(sums), stop - first)
        if spans_s is not None:
            start_s = float(spans_s[first, 0]) if word.tokens else end_s
            end_s = float(spans_s[stop - 1, 1]) if word.tokens else end_s
            word = word._replace(start_s=start_s, end_s=end_s)
        words.append(word)
    return words

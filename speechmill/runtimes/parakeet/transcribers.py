"""Parakeet as a `Transcriber`, with a transducer or with a CTC head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np

from speechmill.evaluation.transcriber import (
    CtcTranscriber,
    EncodedClips,
    EncodingTranscriber,
    Likelihood,
    Word,
    require_languages,
    words_of,
)
from speechmill.runtimes import ctc_search
from speechmill.runtimes.bias import bias_of
from speechmill.runtimes.memory import explaining_memory
from speechmill.runtimes.parakeet.heads import Heads
from speechmill.runtimes.parakeet.lattice import Paths, predictions, sum_paths
from speechmill.runtimes.parakeet.pieces import Pieces
from speechmill.runtimes.parakeet.search import STRENGTH, Hypothesis, search, without_foreign
from speechmill.text.terms import Terms

WINDOW_S = 30.0


@dataclass(frozen=True)
class Parts:
    """All but the head."""

    place: Path  # In messages.
    encoder: Callable[[Sequence[np.ndarray]], list[np.ndarray]]  # [frames, width] for each clip.
    pieces: Pieces
    sample_rate: int
    frame_s: float
    languages: Sequence[str] | None  # None for a model that does not say what it knows.
    # Not for one that learnt from the user's transcripts, which may well mix scripts.
    keeps_to_script: bool

    def encode(self, waveforms: Sequence[np.ndarray]) -> list[np.ndarray]:
        with explaining_memory(self.place):
            return self.encoder(waveforms) if waveforms else []

    def foreign(self, language: str) -> np.ndarray:
        """The tokens that it must not write. A `UserError` if it lacks the language."""
        if self.languages:
            require_languages([language], self.languages, self.place)
        if self.keeps_to_script:
            return self.pieces.foreign(language, self.place)
        return np.zeros(0, int)


class Transducer(EncodingTranscriber):
    window_s, takes_terms = WINDOW_S, True

    def __init__(self, parts: Parts, heads: Callable[[str], Heads]) -> None:
        """`heads` gives those of a language."""
        self.parts, self.heads = parts, heads
        self.sample_rate, self.languages = parts.sample_rate, parts.languages

    def encode(self, waveforms: Sequence[np.ndarray]) -> "_Clips":
        return _Clips(self, self.parts.encode(waveforms))


@dataclass(frozen=True)
class _Clips(EncodedClips):
    model: Transducer
    encoded: list[np.ndarray]
    _searched: dict[tuple[int, str, int, Terms], Hypothesis] = field(default_factory=dict)

    def transcribe(self, languages: Sequence[str], beams: int = 1, terms: Terms = ()) -> list[str]:
        found = self._search(languages, beams, terms)
        return [self.model.parts.pieces.text(one.tokens) for one in found]

    def likelihoods(
        self, texts: Sequence[str], languages: Sequence[str], *, timed: bool = False
    ) -> list[Likelihood]:
        found, heard = [*map(Likelihood.impossible, texts)], self._search(languages, 1)
        pieces = self.model.parts.pieces
        words = [pieces.spell(text, one.tokens) for text, one in zip(texts, heard, strict=True)]
        for language in dict.fromkeys(languages):
            heads = self.model.heads(language)
            spelt = {
                at: [number for word in words[at] for number in word]
                for at, frames in enumerate(self.encoded)
                if languages[at] == language
                and sum(map(len, words[at])) <= heads.most_per_frame * len(frames)
            }
            predicted = predictions(heads, [*spelt.values()]) if spelt else []
            for (at, ids), rows in zip(spelt.items(), predicted, strict=True):
                if paths := sum_paths(heads, self.encoded[at], ids, rows, heard[at]):
                    scored = self._words(texts[at], words[at], paths)
                    found[at] = Likelihood(paths.total, paths.best, scored, paths.taken.tolist())
        return found

    def word_times(self, texts: Sequence[str], languages: Sequence[str]) -> list[Sequence[Word]]:
        """Those of a text that a search has just written cost nothing, and have no scores."""
        pieces, found = self.model.parts.pieces, {}
        for (at, *_), one in self._searched.items():
            words = pieces.words(one.tokens)
            if [*map(pieces.text, words)] == texts[at].split():
                starts, nothing = np.array(one.frames), np.zeros(len(one.tokens))
                spans = np.column_stack([starts, np.maximum(one.stops, starts + 1)])
                found[at] = self._words(texts[at], words, Paths(0.0, 0.0, nothing, nothing, spans))
        return [
            found[at] if at in found else self._alone(at).likelihoods([text], [language])[0].words
            for at, (text, language) in enumerate(zip(texts, languages, strict=True))
        ]

    def _alone(self, at: int) -> "_Clips":
        return _Clips(self.model, self.encoded[at : at + 1])

    def _search(self, languages: Sequence[str], beams: int, terms: Terms = ()) -> list[Hypothesis]:
        bias = bias_of(terms, (*self.model.parts.pieces.names,), STRENGTH) if terms else None
        keys = [(at, language, beams, terms) for at, language in enumerate(languages)]
        for language in dict.fromkeys(languages):
            foreign = self.model.parts.foreign(language)
            if new := [key for key in keys if key[1] == language and key not in self._searched]:
                clips = [self.encoded[at] for at, *_ in new]
                found = search(self.model.heads(language), clips, beams, foreign, bias)
                self._searched.update(zip(new, found, strict=True))
        return [self._searched[key] for key in keys]

    def _words(self, text: str, words: list[list[int]], paths: Paths) -> list[Word]:
        parts, owners = self.model.parts, [at for at, word in enumerate(words) for _ in word]
        spans_s = paths.spans * parts.frame_s
        # A full stop is written some way into the pause, and is no part of the word's time.
        for at, number in enumerate(number for word in words for number in word):
            is_mark = not any(map(str.isalnum, parts.pieces.names[number]))
            if is_mark and at and owners[at - 1] == owners[at]:
                spans_s[at] = spans_s[at - 1, 1]
        return words_of(text, owners, paths.taken, paths.likeliest, spans_s)


class CtcParakeet(CtcTranscriber):
    """Its `parts.encoder` gives log-probabilities. Without terms, beams change nothing."""

    window_s, takes_terms = WINDOW_S, True

    def __init__(self, parts: Parts, blank: int) -> None:
        self.parts, self.blank, self.vocabulary = parts, blank, parts.pieces.names
        self.sample_rate, self.languages = parts.sample_rate, parts.languages
        self.frames_per_second = 1 / parts.frame_s

    def log_probabilities(self, waveforms: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.parts.encode(waveforms)

    def decode_frames(
        self,
        clips: Sequence[np.ndarray],
        languages: Sequence[str],
        beams: int = 1,
        terms: Terms = (),
    ) -> list[str]:
        texts = []
        for clip, language in zip(clips, languages, strict=True):
            without_foreign(scores := clip.copy(), self.parts.foreign(language), self.blank)
            if terms:
                bias = bias_of(terms, (*self.vocabulary,), ctc_search.STRENGTH)
                ids = ctc_search.search_terms(scores, self.blank, beams, bias)
            else:
                ids = [number for number, _ in groupby(scores.argmax(1).tolist())]
            texts.append(self.parts.pieces.text([n for n in ids if n != self.blank]))
        return texts

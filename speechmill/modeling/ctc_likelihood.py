"""The likelihood of a text and the times of its words, from a CTC model's frames."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from speechmill.evaluation.transcriber import CtcTranscriber, EncodedClips, Likelihood, words_of
from speechmill.runtimes.parakeet.pieces import WORD_START
from speechmill.text.normalize import normalize
from speechmill.text.terms import Terms

SPACE = "|"
_NEVER = -1e30


class Spelling(NamedTuple):
    ids: list[int]  # With a space between words, if the model writes one.
    owners: list[int]  # Each id's place in `text.split()`; -1 for a space.
    unknown: int  # Letters and digits left out.


class Alphabet:
    """Spells any text in a CTC model's characters or subwords."""

    def __init__(self, vocabulary: Sequence[str], blank: int) -> None:
        self.blank = blank
        self._ids = {token: n for n, token in enumerate(vocabulary) if n != blank}
        self.space = self._ids.pop(SPACE, None)
        # SentencePiece has no token between words, and marks the first piece of each.
        self._mark = [WORD_START] * (self.space is None and WORD_START in self._ids)
        self._word = lru_cache(1 << 16)(self._spell_word)

    def spell(self, text: str) -> Spelling:
        ids: list[int] = []
        owners: list[int] = []
        unknown = 0
        for place, word in enumerate(text.split()):
            parts, lacking = self._word(word)
            unknown += lacking
            for number, part in enumerate(parts):
                if ids and self.space is not None:
                    ids.append(self.space)
                    owners.append(place if number else -1)
                ids += part
                owners += [place] * len(part)
        return Spelling(ids, owners, unknown)

    def _spell_word(self, word: str) -> tuple[list[list[int]], int]:
        """Its parts, as "well-known" has two for a model without hyphens, and what is left out."""
        forms = (unicodedata.normalize("NFC", word).replace("’", "'"), normalize(word))
        letters, lacking = min(map(self._letters, forms), key=lambda found: found[1])
        return [self._merge([*self._mark, *part]) for part in letters.split()], lacking

    def _letters(self, word: str) -> tuple[str, int]:
        letters, lacking = "", 0
        for char in word:
            apart = unicodedata.normalize("NFD", char)
            bare = apart[0] if apart[0].isascii() else apart  # "é" as "e", but no Indic vowel less.
            forms = (f for form in (char, apart, bare) for f in (form, form.lower(), form.upper()))
            if known := next((f for f in forms if all(c in self._ids for c in f)), None):
                letters += known
            elif (category := unicodedata.category(char))[0] in "LMN":
                lacking += 1
            elif category != "Cf" and char != "'":
                letters += " "
        return letters, lacking

    def _merge(self, pieces: list[str]) -> list[int]:
        """Byte-pair encoding numbers its tokens in the order of its merges."""
        while pairs := [
            (self._ids[left + right], at)
            for at, (left, right) in enumerate(pairwise(pieces))
            if left + right in self._ids
        ]:
            at = min(pairs)[1]
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        return [self._ids[piece] for piece in pieces]

    def with_pauses(self, frames: np.ndarray) -> np.ndarray:
        """One more column: a blank or a space, which both stand for nothing outside a word."""
        pause = frames[:, self.blank]
        if self.space is not None:
            pause = np.logaddexp(pause, frames[:, self.space])
        return np.column_stack([frames, pause])


@dataclass(frozen=True)
class CtcClips(EncodedClips):
    """A CTC model's frames, as `EncodedClips`."""

    network: CtcTranscriber
    alphabet: Alphabet
    frames: Sequence[np.ndarray]

    def transcribe(self, languages: Sequence[str], beams: int = 1, terms: Terms = ()) -> list[str]:
        more: dict[str, Any] = {"terms": terms} if terms else {}
        return self.network.decode_frames(self.frames, languages, beams, **more)

    def likelihoods(
        self, texts: Sequence[str], languages: Sequence[str], *, timed: bool = False
    ) -> list[Likelihood]:
        return ctc_likelihoods(self.frames, texts, self.alphabet, self.network.frames_per_second)


def ctc_likelihoods(
    clips: Sequence[np.ndarray], texts: Sequence[str], alphabet: Alphabet, frames_per_second: float
) -> list[Likelihood]:
    """Each clip is [frames, vocabulary]. The total is over all paths that decode to the text."""
    spellings = [alphabet.spell(text) for text in texts]
    # A text with more tokens than frames has no path, and must not widen the batch.
    fitting = [at for at, clip in enumerate(clips) if len(spellings[at].ids) <= len(clip)]
    tables = [alphabet.with_pauses(clips[at]) for at in fitting]
    states = [_states(spellings[at].ids, alphabet) for at in fitting]
    found = [Likelihood.impossible(text) for text in texts]
    searched = _search(tables, states, alphabet) if fitting else []
    for at, table, labels, (total, path) in zip(fitting, tables, states, searched, strict=True):
        if total < _NEVER / 2:
            continue
        spelling, top = spellings[at], clips[at].max(1)
        # A token's frames run to the next token, or for the last of a word to its own end.
        tokens = np.arange(len(spelling.ids))
        starts, ends = (np.searchsorted(path, 2 * tokens + n) for n in (1, 2))
        owners = np.array(spelling.owners, int)
        goes_on = np.append(owners[1:] == owners[:-1], False)[: len(owners)]
        stops = np.where(goes_on, np.roll(starts, -1), ends)
        taken, best = (
            (sums := np.append(0, np.cumsum(values, dtype=float)))[stops] - sums[starts]
            for values in (table[np.arange(len(path)), labels[path]], top)
        )
        spans_s, kept = np.column_stack([starts, ends]) / frames_per_second, owners >= 0
        words = words_of(texts[at], owners[kept], taken[kept], best[kept], spans_s[kept])
        found[at] = Likelihood(
            total, float(top.sum()), words, taken.tolist(), unknown=spelling.unknown
        )
    return found


def _states(ids: Sequence[int], alphabet: Alphabet) -> np.ndarray:
    """The column that each state reads: odd states are the tokens, and -1 is the pause."""
    labels = np.full(2 * len(ids) + 1, alphabet.blank)
    labels[1::2] = ids
    labels[2::2][labels[1::2] == alphabet.space] = -1
    labels[[0, -1]] = -1
    return labels


def _search(
    tables: Sequence[np.ndarray], states: Sequence[np.ndarray], alphabet: Alphabet
) -> list[tuple[float, np.ndarray]]:
    """For each clip, the sum over all paths and the best path's state at each frame."""
    frames, size = max(map(len, tables)), max(map(len, states))
    emitted = np.full((frames, len(tables), size), _NEVER, np.float32)
    stay, skip = np.zeros(emitted.shape[1:]), np.full(emitted.shape[1:], _NEVER)
    for row, (table, labels) in enumerate(zip(tables, states, strict=True)):
        emitted[: len(table), row, : len(labels)] = np.maximum(table[:, labels], _NEVER)
        emitted[len(table) :, row, len(labels) - 1] = 0.0  # A shorter clip waits at its end.
        skip[row, 3 : len(labels) : 2][labels[3::2] != labels[1:-2:2]] = 0.0
        stay[row, : len(labels)][labels == alphabet.space] = _NEVER  # The pause takes the rest.
    summed, best = np.full((2, len(tables), size + 2), _NEVER)
    summed[:, 2] = best[:, 2] = 0.0
    moves = np.empty(emitted.shape, np.int8)
    for frame, scores in enumerate(emitted):
        near = np.logaddexp(summed[:, 2:] + stay, summed[:, 1:-1])
        summed[:, 2:] = np.logaddexp(near, summed[:, :-2] + skip) + scores
        choices = np.stack([best[:, 2:] + stay, best[:, 1:-1], best[:, :-2] + skip])
        moves[frame], best[:, 2:] = choices.argmax(0), choices.max(0) + scores
    rows, last = np.arange(len(tables)), np.array([len(labels) + 1 for labels in states])
    totals = np.logaddexp(summed[rows, last], summed[rows, last - 1])
    state = last - 2 - (best[rows, last - 1] > best[rows, last])
    paths = np.empty((frames, len(tables)), int)
    for frame in reversed(range(frames)):
        paths[frame] = state
        state = np.maximum(state - moves[frame, rows, state], 0)
    return [(float(totals[row]), paths[: len(table), row]) for row, table in enumerate(tables)]

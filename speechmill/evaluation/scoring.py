"""Word and character error rates: errors summed over utterances, over the references' length."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self, TypeVar

import numpy as np
from rapidfuzz.distance import Levenshtein

from speechmill.text.equivalence import as_compared
from speechmill.text.languages import is_unspaced
from speechmill.text.normalize import normalize
from speechmill.text.writing.choices import JOINER
from speechmill.text.writing.rules import USUAL, Rules

_LONG_CHARS = 5000
_ROWS_AT_ONCE = 4096

T = TypeVar("T")


def in_blocks(rows: Iterable[T]) -> Iterator[list[T]]:
    """So that a test set's texts are never all in memory."""
    rest = iter(rows)
    while block := [*islice(rest, _ROWS_AT_ONCE)]:
        yield block


@dataclass(frozen=True)
class Counts:
    """One entry for each utterance. Characters are code points, and include single spaces."""

    word_errors: np.ndarray
    words: np.ndarray
    char_errors: np.ndarray
    chars: np.ndarray

    @classmethod
    def joined(cls, blocks: Sequence["Counts"]) -> Self:
        columns = zip(
            *(vars(block).values() for block in blocks or [count_errors([], [])]), strict=True
        )
        return cls(*map(np.concatenate, columns))

    def take(self, chosen: np.ndarray) -> "Counts":
        return Counts(*(column[chosen] for column in vars(self).values()))

    def summary(self, chosen: np.ndarray | slice = slice(None)) -> dict[str, Any]:
        errors, words = int(self.word_errors[chosen].sum()), int(self.words[chosen].sum())
        return {
            "wer": errors / max(words, 1),
            "cer": int(self.char_errors[chosen].sum()) / max(int(self.chars[chosen].sum()), 1),
            "errors": errors,
            "words": words,
            "utterances": len(self.words[chosen]),
        }


def compared(
    references: Iterable[str],
    hypotheses: Iterable[str],
    languages: Iterable[str | None],
    rules: Rules = USUAL,
) -> tuple[list[str], list[str]]:
    """Both sides as they are scored."""
    rows = zip(references, hypotheses, languages, strict=True)
    pairs = [as_compared(reference, text, language, rules) for reference, text, language in rows]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def count_errors(references: Sequence[str], hypotheses: Sequence[str]) -> Counts:
    """Edit distances between texts as they are, but for the amount of white space."""
    distance = Levenshtein.distance
    flat: list[int] = []
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        words = reference.split()
        text = " ".join(words).replace(JOINER, " ")
        if reference == hypothesis:
            flat += (0, len(words), 0, len(text))
        else:
            found = hypothesis.split()
            heard = " ".join(found).replace(JOINER, " ")
            if len(text) > _LONG_CHARS:
                text, heard = _in_low_code_points(text, heard)
            flat += (distance(words, found), len(words), distance(text, heard), len(text))
    return Counts(*np.array(flat, dtype=np.int32).reshape(-1, 4).T)


def _in_low_code_points(text: str, other: str) -> tuple[str, str]:
    """RapidFuzz is several times as fast with characters below 256."""
    table = {ord(char): rank for rank, (char, _) in enumerate(Counter(text + other).most_common())}
    return text.translate(table), other.translate(table)


def normalizer_of(scores: Mapping[str, Any]) -> str:
    """The version that stored scores were counted with. The first one was not recorded."""
    return scores.get("normalizer", "1")


def by_errors(languages: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The worst first: by WER, but by CER for a language that is written without spaces."""

    def rates(code: str) -> tuple[float, float]:
        return languages[code]["cer" if is_unspaced(code) else "wer"], languages[code]["cer"]

    return sorted(languages, key=rates, reverse=True)


def score(
    references: Sequence[str],
    hypotheses: Sequence[str],
    languages: Sequence[str],
    rules: Rules | None = USUAL,
) -> dict[str, Any]:
    """Normalised `wer`, `cer`, `errors`, `words`, `utterances`; the same under `languages`.

    With no `rules`, by version 1 of the normaliser.
    """
    if rules:
        counts = count_errors(*compared(references, hypotheses, languages, rules))
    else:
        counts = count_errors(*([*map(normalize, t, languages)] for t in (references, hypotheses)))
    codes = np.array(languages)
    by_language = {str(code): counts.summary(codes == code) for code in sorted(set(languages))}
    return {**counts.summary(), "languages": by_language}

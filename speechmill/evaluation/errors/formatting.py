"""Error rates for casing and punctuation, which WER and CER ignore.

Both are counted on the words that the hypothesis has right, so a wrong word is not charged again.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from speechmill.text.tags import without_tags
from speechmill.text.writing.accepted import lists_spellings

# The marks that count, by the one that each is another script's form of.
_MARKS = {".": "।॥۔。|", ",": "،，、", "?": "؟？", "!": "！", ";": "؛；", ":": "："}
_USUAL = str.maketrans(
    {form: mark for mark, forms in _MARKS.items() for form in forms} | {"’": "'"}
)
# A word, and what stands between it and the next. A mark inside "3.5" or "a.m" is of the word.
_LETTERS = r"""[^\s.,?!;:"“”«»()\[\]…—–-]+"""
_WORD = re.compile(rf"({_LETTERS}(?:(?:[.,:](?=\d)|\.(?=\w\.)){_LETTERS})*)(\W*)")
_MARK = re.compile("[.,?!;:]")
COLUMNS = ("cased", "wrong_case", "has_both_cases", "marks", "wrong_marks", "has_marks")


def count_formatting(references: Sequence[str], hypotheses: Sequence[str]) -> np.ndarray:
    """[utterances, COLUMNS], of the texts as they are written."""
    pairs = zip(references, hypotheses, strict=True)
    return np.array([_count(*pair) for pair in pairs], np.int32).reshape(-1, len(COLUMNS))


def formatting_rates(counts: np.ndarray) -> dict[str, Any]:
    """A rate is None if the references are all in one case, or have no punctuation."""
    cased, wrong_case, has_both, marks, wrong_marks, has_marks = counts.sum(0).tolist()
    return {
        "casing": wrong_case / cased if has_both and cased else None,
        "punctuation": wrong_marks / marks if has_marks and marks else None,
    }


def _words(text: str) -> list[tuple[str, str]]:
    """Each word, with the first mark after it."""
    found = _WORD.findall(unicodedata.normalize("NFC", without_tags(text)).translate(_USUAL))
    return [(word, mark[0] if (mark := _MARK.search(after)) else "") for word, after in found]


def _count(reference: str, hypothesis: str) -> tuple[int, ...]:
    if lists_spellings(reference):
        return (0,) * len(COLUMNS)
    expected, heard = _words(reference), _words(hypothesis)
    cased = wrong_case = marks = wrong_marks = 0
    sides = ([word.casefold() for word, _ in side] for side in (expected, heard))
    for at, there, size in Levenshtein.opcodes(*sides).as_matching_blocks():
        for (word, mark), (other, its_mark) in zip(
            expected[at : at + size], heard[there : there + size], strict=True
        ):
            cased += word.lower() != word.upper()
            wrong_case += word != other
            marks += bool(mark or its_mark)
            wrong_marks += mark != its_mark
    letters = "".join(word for word, _ in expected)
    has_both = letters != letters.lower() and letters != letters.upper()
    return cased, wrong_case, has_both, marks, wrong_marks, any(mark for _, mark in expected)

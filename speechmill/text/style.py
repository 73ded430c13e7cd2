"""Learns how a corpus writes case, punctuation and numbers, and rewrites a label in that way."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Self

import regex

from speechmill.text.numbers.spoken import has_digits, spell_out
from speechmill.text.sentences import ends_sentence

_MOST, _FEW, _RARE = 0.9, 0.1, 0.005  # Shares of the transcripts.
_STOPS = frozenset(".,?!;:…।॥|۔؟،。，、！？；：")
_PUNCTUATION = r"[\p{P}|--[%‰#&@]]"  # Those stand for words.
# What lies between digits is part of a number.
_MARK = regex.compile(rf"(?V1)(?!(?<=\d)[.,:/]\d){_PUNCTUATION}")
_INNER_APOSTROPHE = regex.compile(r"(?<=\w)['’](?=\w)")
_TURKISH = {"lower": str.maketrans("Iİ", "ıi"), "upper": str.maketrans("ıi", "Iİ")}
_WORD = regex.compile(r"[\w'’]+")


@dataclass(frozen=True)
class Style:
    language: str
    case: Literal["lower", "upper", "sentence"] | None  # None where the transcripts differ.
    spells_numbers: bool
    marks: frozenset[str] | None  # All that it uses, such as a hyphen. None if it is punctuated.
    apostrophe: str
    ending: str  # The usual one, if most sentences have any.
    capitals: dict[str, str]  # The words that have one in the middle of a sentence.

    @classmethod
    def of(cls, texts: Sequence[str], language: str) -> Self:
        def share(count: int) -> float:
            return count / len(texts)

        cased = [text for text in texts if text.lower() != text.upper()]
        cases = Counter(_case(text) for text in cased)
        case, count = cases.most_common(1)[0] if cased else (None, 0)
        least = 0.5 if case == "sentence" else _MOST  # Many a clip begins within a sentence.
        used = [{*_MARK.findall(text)} for text in texts]
        counts = Counter(mark for marks in used for mark in marks)
        is_punctuated = share(sum(bool(marks & _STOPS) for marks in used)) > _FEW
        plain = {mark for mark in counts if share(counts[mark]) > _RARE} - _STOPS - {*"'’"}
        endings = Counter(text[-1] for text in texts if text[-1] in _STOPS)
        return cls(
            language,
            case if count >= least * len(cased) else None,
            share(sum(map(has_digits, texts))) <= _RARE,
            None if is_punctuated else frozenset(plain),
            "’" if counts["’"] > counts["'"] else "'",
            endings.most_common(1)[0][0] if share(endings.total()) >= _MOST else "",
            _capitals(texts) if case == "sentence" else {},
        )

    def rewrite(self, label: str) -> str:
        """It adds no comma, and makes no digits of words: neither can be told from the words."""
        text = label.lower() if self.case == "sentence" and label.isupper() else label
        is_bare = text.islower()
        if self.spells_numbers:
            text = spell_out(text, self.language)
        if self.marks is not None:
            kept, parts = self.marks, _INNER_APOSTROPHE.split(text)
            parts = [_MARK.sub(lambda mark: mark[0] if mark[0] in kept else " ", p) for p in parts]
            text = " ".join(self.apostrophe.join(parts).split()) or text
        elif _STOPS.isdisjoint(text):
            text += self.ending
        if self.case == "sentence":
            if is_bare:
                text = _WORD.sub(lambda word: self.capitals.get(word[0], word[0]), text)
            return text[0].upper() + text[1:]
        if self.language == "tr" and self.case:  # Its I and i are different letters.
            text = text.translate(_TURKISH[self.case])
        return text.lower() if self.case == "lower" else text.upper() if self.case else text


def _case(text: str) -> Literal["lower", "upper", "sentence"]:
    return "lower" if text.islower() else "upper" if text.isupper() else "sentence"


def _capitals(texts: Sequence[str]) -> dict[str, str]:
    forms: dict[str, Counter[str]] = defaultdict(Counter)
    for text in texts:
        for before, word in pairwise(text.split()):
            if not ends_sentence(before) and (letters := _WORD.search(word)):
                forms[letters[0].lower()][letters[0]] += 1
    usual = {word: counts.most_common(1)[0][0] for word, counts in forms.items()}
    return {word: form for word, form in usual.items() if form != word}

"""Finds the lines of a language model's text that would show it a dev or test sentence."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from speechmill.text.normalize import is_mostly_unspaced, normalize

# A passage of this many characters, about five words, is seldom inside another by chance.
_LONG, _LONG_UNSPACED = 24, 8


class ScoredSentences:
    def __init__(self, sentences: Iterable[str], tokens: Iterable[str]) -> None:
        """`tokens` are those that the language model knows."""
        self._letters = [*map(_letters, sentences)]
        self._numbers, self._starts = _numbers(self._letters), _by_start(self._letters)
        known = _letters(" ".join(token for token in tokens if len(token) == 1))
        self._foreign = re.compile(f"[^ {re.escape(known)}]+")

    def overlaps(self, lines: Sequence[str]) -> Iterator[tuple[int, int]]:
        """The numbers of a line and a sentence that are the same, or of which one holds the other.

        Case, punctuation and spaces do not count. What stands between foreign characters counts
        as a line too, since the model learns "12. Good morning" without its number.
        """
        whole = [*map(_letters, lines)]
        owners = defaultdict(list)
        for at, line in enumerate(whole):
            for piece in {line, *filter(None, self._foreign.split(line))}:
                owners[piece].append(at)
        found = [(piece, n) for piece in owners for n in self._numbers.get(piece, ())]
        found += _inside(_by_start(owners), self._letters)
        yield from ((at, number) for piece, number in found for at in owners[piece])
        for sentence, at in _inside(self._starts, whole):
            yield from ((at, number) for number in self._numbers[sentence])


def is_one_word(text: str) -> bool:
    return " " not in normalize(text) and not is_mostly_unspaced(text)


def _letters(text: str) -> str:
    # The Turkish rules would keep the dotless i apart, and a line does not state its language.
    return normalize(text).replace(" ", "").replace("ı", "i").replace("i\u0307", "i")


def _numbers(texts: Iterable[str]) -> dict[str, list[int]]:
    numbers = defaultdict(list)
    for number, text in enumerate(texts):
        numbers[text].append(number)
    return numbers


def _by_start(parts: Collection[str]) -> dict[str, list[str]]:
    """The long ones, by their first characters."""
    by_start = defaultdict(list)
    for part in dict.fromkeys(parts):
        if len(part) >= _LONG or (len(part) >= _LONG_UNSPACED and is_mostly_unspaced(part)):
            by_start[part[:_LONG_UNSPACED]].append(part)
    return by_start


def _inside(by_start: dict[str, list[str]], wholes: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each part, with the number of each whole that holds it."""
    for number, whole in enumerate(wholes):
        for at in range(len(whole) - _LONG_UNSPACED + 1):
            for part in by_start.get(whole[at : at + _LONG_UNSPACED], ()):
                if whole.startswith(part, at):
                    yield part, number

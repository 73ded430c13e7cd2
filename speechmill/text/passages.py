"""Cuts a text into what a voice says in one breath, with the pause after each part."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import regex

from speechmill.text.normalize import is_mostly_unspaced
from speechmill.text.sentences import ends_sentence
from speechmill.text.spoken import PHONEMES

# Silence that is added to the model's own, in seconds.
_AFTER_PARAGRAPH_S, _AFTER_SENTENCE_S, _AFTER_CLAUSE_S = 0.8, 0.35, 0.15
_WORD = re.compile(rf"(?:{PHONEMES}|[^\s。！？，、；])+[。！？，、；」』”]*\s*")
_CLAUSE_END = re.compile(r"[,;:—–،؛，、；.!?।][\"'”’)\]]*\s*$")
_CONTEXT = 4  # Words on each side that may bear on how a word is read.


@dataclass(frozen=True)
class Passage:
    words: Sequence[str]  # Each with the space after it.
    pause_s: float

    @property
    def text(self) -> str:
        return "".join(self.words).strip()


@dataclass(frozen=True)
class Cutter:
    read: Callable[[str], str]  # Writes out numbers and abbreviations as the voice will.
    longest: float  # In characters, as read.

    def passages(self, text: str) -> Iterator[Passage]:
        """Sentences, and the clauses of those that are too long. A blank line ends a paragraph."""
        for paragraph in re.split(r"\n\s*\n", text):
            words, start = _WORD.findall(" ".join(paragraph.split())), 0
            for end in range(1, len(words) + 1):
                is_last = end == len(words)
                if is_last or self._ends_sentence(words, end):
                    pause_s = _AFTER_PARAGRAPH_S if is_last else _AFTER_SENTENCE_S
                    yield from self._fitted(Passage(words[start:end], pause_s))
                    start = end

    def halves(self, passage: Passage) -> list[Passage]:
        """Cut near its middle, at punctuation if there is some. Empty for a single word."""
        words = passage.words
        if len(words) == 1 and is_mostly_unspaced(words[0]):
            words = regex.findall(r"\d+|\X", words[0])
        if len(words) == 1:
            return []

        def cost(at: int) -> float:
            return abs(at / len(words) - 0.5) - 0.35 * bool(_CLAUSE_END.search(words[at - 1]))

        places = sorted(range(1, len(words)), key=cost)
        at = next((at for at in places if self._may_cut(words, at)), places[0])
        pause_s = _AFTER_CLAUSE_S if _CLAUSE_END.search(words[at - 1]) else 0.0
        return [Passage(words[:at], pause_s), Passage(words[at:], passage.pause_s)]

    def _fitted(self, passage: Passage) -> Iterator[Passage]:
        said = self.read(passage.text)
        if len(said) > self.longest and (halves := self.halves(passage)):
            for half in halves:
                yield from self._fitted(half)
        elif any(map(str.isalnum, said)):
            yield passage

    def _ends_sentence(self, words: Sequence[str], end: int) -> bool:
        if not ends_sentence(words[end - 1].strip()):
            return False
        said = self.read("".join(words[max(end - _CONTEXT, 0) : end])).strip()
        return ends_sentence(said) and self._may_cut(words, end)

    def _may_cut(self, words: Sequence[str], at: int) -> bool:
        """Not inside "Rs. 500" or "$5 million", whose halves would be read in another way."""
        left, right = "".join(words[max(at - _CONTEXT, 0) : at]), "".join(words[at : at + _CONTEXT])
        apart, whole = self.read(left) + self.read(right), self.read(left + right)
        return "".join(apart.split()) == "".join(whole.split())

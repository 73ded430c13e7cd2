"""English words as ARPAbet phonemes: from a dictionary, or by analogy with its words."""

import gzip
import re
from collections import Counter
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

CMUDICT = Path(__file__).parent / "cmudict" / "words.tsv.gz"
VOWELS = ("AA", "AE", "AH", "AO", "AW", "AY", "EH", "ER", "EY", "IH", "IY", "OW", "OY", "UH", "UW")
CONSONANTS = (*"BDFGKLMNPRSTVWYZ", "CH", "DH", "HH", "JH", "NG", "SH", "TH", "ZH")

# What each letter may sound like, if it is not silent. "@" is any vowel.
_TABLE = """
a @ Y+@ W+@, b B, c K S CH SH, d D T JH, e @ Y+@ Y, f F V, g G JH ZH F K, h HH, i @ Y @+AH,
j JH Y HH ZH, k K, l L AH+L Y, m M AH+M M+AH, n N NG N+Y, o @ W W+@, p P F, q K, r R ER,
s S Z SH ZH, t T TH DH SH CH D, u @ Y+@ W @+W, v V F, w W V F, x K+S G+Z K+SH Z, y Y @,
z Z S T+S ZH, ' IH AH
"""
_SOUNDS = {
    letter: [sound.split("+") for sound in sounds]
    for letter, *sounds in map(str.split, _TABLE.split(","))
}
_VOTERS, _LONGEST_WORD = 9, 40

Phonemes = tuple[str, ...]


class Dictionary:
    def __init__(self, file: Path = CMUDICT) -> None:
        lines = gzip.decompress(file.read_bytes()).decode().splitlines()
        self.words: dict[str, str] = dict(line.split("\t") for line in lines)
        self._guess = lru_cache(1 << 16)(self._unlisted)

    def pronounce(self, word: str) -> Phonemes:
        """`word` is of the letters a to z, with apostrophes inside it."""
        return tuple(self.words[word].split()) if word in self.words else self._guess(word)

    def spell(self, word: str) -> list[Phonemes]:
        """The names of its letters."""
        return [("EY1",) if c == "a" else self.pronounce(c) for c in word if c != "'"]

    def _unlisted(self, word: str) -> Phonemes:
        if len(word) > _LONGEST_WORD:
            parts = re.findall(f".{{1,{_LONGEST_WORD}}}", word.replace("'", ""))
            return sum(map(self.pronounce, parts), ())
        if word.endswith("'s") or (word.endswith("s") and word[:-1] in self.words):
            stem = self.pronounce(word[:-1].removesuffix("'"))
            if stem[-1] in ("S", "Z", "SH", "ZH", "CH", "JH"):
                return (*stem, "IH0", "Z")
            return (*stem, "S" if stem[-1] in ("P", "T", "K", "F", "TH") else "Z")
        if not re.search("[aeiouy]", word):
            return sum(self.spell(word), ())
        return _with_one_stress(self._by_analogy(word)) or sum(self.spell(word), ())

    @cached_property
    def _letters(self) -> tuple[str, np.ndarray]:
        text = f" {' '.join(self.words)} "
        return text, np.frombuffer(text.encode(), np.uint8)

    @cached_property
    def _places(self) -> dict[str, np.ndarray]:
        return {letter: np.flatnonzero(self._letters[1] == ord(letter)) for letter in _SOUNDS}

    def _by_analogy(self, word: str) -> list[str]:
        """Each letter sounds as it does in the listed words that share most letters around it."""
        (text, codes), padded = self._letters, f" {word} "
        phonemes: list[str] = []
        for at in range(1, len(padded) - 1):
            places, open_sides = self._places[padded[at]], {1, -1}
            for distance in range(1, len(padded)):
                for side in sorted(open_sides, reverse=True):
                    offset = side * distance
                    same = places[codes[places + offset] == ord(padded[at + offset])]
                    places = same if len(same) else places
                    if not len(same) or padded[at + offset] == " ":
                        open_sides.remove(side)
            votes: Counter[Phonemes] = Counter()
            for place in places[:: len(places) // _VOTERS + 1]:
                start = text.rfind(" ", 0, place) + 1
                other = text[start : text.find(" ", place)]
                if aligned := _align(other, tuple(self.words[other].split())):
                    votes[aligned[place - start]] += 1
            for sound, _ in votes.most_common(1):
                last = phonemes[-1] if phonemes else ""
                is_doubled = sound == (last,) or (sound == ("R",) and last.startswith("ER"))
                phonemes += () if is_doubled else sound
        return phonemes


@lru_cache(1 << 16)
def _align(letters: str, phonemes: Phonemes) -> tuple[Phonemes, ...] | None:
    """The phonemes of each letter, or None if the spelling does not explain them."""
    if not letters:
        return None if phonemes else ()
    bare = [phoneme.rstrip("012") for phoneme in phonemes[:2]]
    kinds = ["@" if name in VOWELS else name for name in bare]
    for sound in (*_SOUNDS[letters[0]], []):
        fits = len(sound) <= len(bare) and all(
            wanted in (name, kind) for wanted, name, kind in zip(sound, bare, kinds, strict=False)
        )
        if fits and (rest := _align(letters[1:], phonemes[len(sound) :])) is not None:
            return (phonemes[: len(sound)], *rest)
    return None


def _with_one_stress(phonemes: list[str]) -> Phonemes:
    """Letters that took after different words may give two primary stresses, or none."""
    vowels = [at for at, phoneme in enumerate(phonemes) if phoneme[-1].isdigit()]
    if not vowels:
        return ()
    main = min(vowels, key=lambda at: "120".index(phonemes[at][-1]))
    return tuple(
        f"{phoneme[:-1]}1" if at == main else phoneme.replace("1", "2")
        for at, phoneme in enumerate(phonemes)
    )

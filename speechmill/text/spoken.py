"""Text as it is read aloud."""

from collections.abc import Mapping
from functools import lru_cache
from unicodedata import normalize

import regex

from speechmill.base.errors import UserError
from speechmill.text.abbreviations import expand
from speechmill.text.english import CONSONANTS, VOWELS
from speechmill.text.numbers.spoken import spell_out

PHONEMES = r"\{[A-Z]{1,2}[012]?(?: [A-Z]{1,2}[012]?)*\}"  # Such as {S IY1}.
_LETTER = r"[\p{L}\p{M}\p{N}]"


def check_pronunciations(pronunciations: Mapping[str, str], where: str) -> None:
    """A slip inside the braces would have a voice read out the phonemes' names, or skip one."""
    for word, said in pronunciations.items():
        names = regex.findall("[A-Z]+", " ".join(regex.findall(PHONEMES, said)))
        if {*names} - {*CONSONANTS, *VOWELS} or {*"{}"} & {*regex.sub(PHONEMES, "", said)}:
            raise UserError(
                f"{where}: {said!r}, for {word!r}, is not ARPAbet. Write capitals with one space "
                f"between, as in {{S IY1}}. The consonants are {' '.join(CONSONANTS)}. The vowels, "
                f"which take a stress of 0, 1 or 2, are {' '.join(VOWELS)}."
            )


def respell(text: str, pronunciations: Mapping[str, str]) -> str:
    """Replaces whole words and phrases. A key in lower case matches in any case."""
    if not (words := tuple(sorted(filter(str.strip, pronunciations), key=len, reverse=True))):
        return text
    return _any_of(words).sub(
        lambda found: pronunciations[words[found.lastindex - 1]] if found.lastindex else found[0],
        text,
    )


@lru_cache(8)
def _any_of(words: tuple[str, ...]) -> regex.Pattern[str]:
    groups = (
        f"((?{'i' if word.islower() else ''}:{regex.escape(normalize('NFC', word))}))"
        for word in words
    )
    return regex.compile(rf"{PHONEMES}|(?<!{_LETTER})(?:{'|'.join(groups)})(?!{_LETTER})")


def write_out(text: str, language: str) -> str:
    """With its numbers, money and abbreviations in words. Phonemes stay as they are."""
    parts = regex.split(f"({PHONEMES})", text)
    parts[::2] = (spell_out(expand(part, language), language) for part in parts[::2])
    return "".join(parts)

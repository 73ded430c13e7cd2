"""Rules that spell a word in an Indic script with one letter for each sound.

There a consonant holds a vowel unless a sign replaces or removes it. A voice that had to align such
letters as they are would find no letter for the commonest vowel, and no sound for the virama.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence

Rule = Sequence[str]  # A pattern for `re`, and what replaces it.

# Unicode gives these scripts, from Devanagari to Malayalam, blocks with the same layout.
_BLOCKS = range(0x900, 0xD80, 0x80)
_A, _NUKTA, _VIRAMA = 0x05, 0x3C, 0x4D
_CONSONANTS, _SIGNS = (0x15, 0x39), (0x3E, 0x4D)
_OTHER_SIGNS = (0x55, 0x56, 0x57, 0x62, 0x63)
_SILENT_AT_THE_END = ("DEVANAGARI", "BENGALI", "GURMUKHI", "GUJARATI")  # The consonant's own vowel.


def sound_rules(characters: Iterable[str]) -> list[Rule]:
    """For the scripts that these are in."""
    blocks = {ord(character) & ~0x7F for character in characters}
    return [rule for block in _BLOCKS if block in blocks for rule in _rules(block)]


def rewrite(word: str, rules: Iterable[Rule]) -> str:
    for pattern, replacement in rules:
        word = re.sub(pattern, replacement, word)
    return word


def _rules(block: int) -> list[Rule]:
    def letters(*places: int) -> list[str]:
        return [chr(block + place) for place in places]

    a, nukta, virama = letters(_A, _NUKTA, _VIRAMA)
    script = unicodedata.name(a).split()[0]
    consonant = "[{}-{}]".format(*letters(*_CONSONANTS))
    signs = "{}-{}".format(*letters(*_SIGNS)) + "".join(letters(*_OTHER_SIGNS))
    at_the_end = "|(?<=..)$" if script in _SILENT_AT_THE_END else ""
    by_name = {unicodedata.name(letter, ""): letter for letter in letters(*range(0x80))}
    vowels = [
        (sign, vowel)
        for name, sign in by_name.items()
        if "VOWEL SIGN" in name and (vowel := by_name.get(name.replace("VOWEL SIGN", "LETTER")))
    ]
    return [
        (f"({consonant}{nukta}?)(?![{signs}{nukta}]{at_the_end})", rf"\1{a}"),
        # At the end of a Malayalam word, the virama is a short vowel.
        (f"{virama}(?!$)" if script == "MALAYALAM" else virama, ""),
        *vowels,
    ]

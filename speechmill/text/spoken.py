"""Text as it is read aloud."""

import re
from collections.abc import Mapping
from functools import lru_cache

import regex

PHONEMES = r"\{[A-Z]{1,2}[012]?(?: [A-Z]{1,2}[012]?)*\}"  # Such as {S IY1}.
_LETTER = r"[\p{L}\p{M}\p{N}]"


def respell(text: str, pronunciations: Mapping[str, str]) -> str:
    """Replaces whole words and phrases. A key in lower case matches in any case."""
    if not pronunciations:
        return text
    words = tuple(sorted(pronunciations, key=len, reverse=True))
    return _any_of(words).sub(
        lambda found: pronunciations[words[found.lastindex - 1]] if found.lastindex else found[0],
        text,
    )


@lru_cache(8)
def _any_of(words: tuple[str, ...]) -> regex.Pattern[str]:
    groups = (f"((?{'i' if word.islower() else ''}:{regex.escape(word)}))" for word in words)
    return regex.compile(rf"{PHONEMES}|(?<!{_LETTER})(?:{'|'.join(groups)})(?!{_LETTER})")


def write_out(text: str, language: str) -> str:
    if language == "en":
        titles = {"Mr": "mister", "Mrs": "missus", "Dr": "doctor"}
        return re.sub(r"\b(Mrs?|Dr)\b\.?", lambda found: titles[found[1]], text)
    return text

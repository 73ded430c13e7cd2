"""Rewrites a transcript in a model's own case and punctuation, so that only its words cost."""

import regex
from rapidfuzz.distance import Levenshtein

from speechmill.text.normalize import normalize

_PARTS = regex.compile(r"(\p{P}*)(.*?)(\p{P}*)")


def in_style_of(hypothesis: str, text: str, language: str) -> str:
    words, heard = text.split(), hypothesis.split()
    if not (words and heard):
        return text
    if text.isupper() or hypothesis.islower():
        words = text.lower().split()
    opening, ending = heard[0], _parts(heard[-1])[2]
    heard[-1] = heard[-1].removesuffix(ending)
    keys = ([normalize(word, language) for word in some] for some in (words, heard))
    styled: list[str] = []
    for edit in Levenshtein.opcodes(*keys):
        own, theirs = words[edit.src_start : edit.src_end], heard[edit.dest_start : edit.dest_end]
        if edit.tag == "equal":
            styled += theirs
        else:
            styled += map(_like, own, theirs or [""] * len(own))
    styled[0] = _cased(styled[0], opening)
    return " ".join(" ".join(styled).split()) + ending


def _like(word: str, heard: str) -> str:
    before, letters, after = _parts(heard)
    return before + _cased(_parts(word)[1], letters) + after


def _cased(word: str, heard: str) -> str:
    return word[:1].upper() + word[1:] if heard[:1].isupper() else word


def _parts(word: str) -> tuple[str, ...]:
    """The punctuation before it, itself, and the punctuation after it."""
    found = _PARTS.fullmatch(word)
    assert found
    return found.groups()

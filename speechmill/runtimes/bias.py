"""The bonus that every search gives to a text for the listed terms in it.

A term earns a bonus for each letter, and less in a long list, which says little about any one of
its terms. A term that is begun is promised the same for its letters so far, and that is taken back
if it breaks off. The trie is of text, without case or punctuation, so it serves every vocabulary,
and every way to cut a term into tokens.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

from speechmill.base.progress import note
from speechmill.text.normalize import is_mostly_unspaced
from speechmill.text.terms import Terms

START, END = b" ", b" \n"  # The first state, and the text of a token that ends a transcript.
_SHORT_LIST, _DILUTION = 100, 1.5  # A longer list loses so many nats for each factor of e.
_LONG_LIST = (
    500  # Past this, the most that a term can earn falls too, as its share of the list does.
)
_SILENT = regex.compile(r"\p{Cf}")
_BREAK = regex.compile(r"[\s\p{P}\p{Cc}|▁]+")
_CONTROL, _BYTE = re.compile(r"<[^<>]+>"), re.compile(r"<0x(..)>")
_RAW = "surrogateescape"  # A token may end within a character.


class Strength(NamedTuple):
    """How hard one kind of search is pushed. Bonuses are in nats.

    Texts are cached, so raise the version of the `evaluate` stage with any change to one.
    """

    per_letter: float
    most: float  # For one term.
    beams: int  # The fewest. With one, a term that was wrongly begun could not be left.
    candidates: int  # At each step, only so many of the model's likeliest tokens are weighed.


class _Node(NamedTuple):
    promised: float = 0.0
    earned: float = 0.0  # By the longest whole term that it starts with.
    resume: int = 1  # Where the next match may start, once this one has broken off.


class Bias:
    """A state is the end of the text so far that may yet become a term."""

    def __init__(self, terms: Terms, tokens: Sequence[bytes], strength: Strength) -> None:
        """`tokens` has the `token_text` of each id."""
        self.strength, self._tokens = strength, tokens
        keys, writable = {_key(term): term for term in terms}, {*START, *b"".join(tokens)}
        if lost := [keys.pop(key) for key in [*keys] if not writable.issuperset(key)]:
            note(
                f"warning: the model has no token for some letter of {len(lost):,} of the terms, "
                f"such as {lost[0]!r}, and so cannot write them."
            )
        self._keys, self._nodes = keys, _trie([*keys], strength)
        self.step = lru_cache(1 << 17)(self._step)

    def _step(self, state: bytes, token: int) -> tuple[bytes, float]:
        """The next state, and the change in the bonus."""
        text = self._tokens[token] if token < len(self._tokens) else b""
        return self._read(state, text)

    def finish(self, state: bytes) -> float:
        """The change in the bonus if the text ends here."""
        return self._read(state, END)[1]

    def is_term(self, state: bytes) -> bool:
        return state in self._keys or state + b" " in self._keys

    def promised(self, state: bytes) -> float:
        return self._nodes[state].promised

    def _read(self, state: bytes, more: bytes) -> tuple[bytes, float]:
        nodes, text = self._nodes, state + (more.lstrip(b" ") if state.endswith(b" ") else more)
        change, end = -nodes[state].promised, len(state)
        while text not in nodes:
            while text[: end + 1] in nodes:
                end += 1
            broken = nodes[text[:end]]
            change, text, end = change + broken.earned, text[broken.resume :], 0
        return text, change + nodes[text].promised


def _trie(keys: Sequence[bytes], strength: Strength) -> dict[bytes, _Node]:
    """By prefix. Each is weighed by the share of the terms that start with it."""
    counts = Counter(key[:end] for key in keys for end in range(1, len(key) + 1))
    nodes, whole = {b"": _Node(), START: _Node()}, {*keys}
    most = strength.most - math.log(max(len(keys) / _LONG_LIST, 1))
    for prefix, count in counts.items():  # Each follows its parent.
        letters = len(prefix.decode(errors="ignore").replace(" ", ""))
        _, earned, resume = nodes[prefix[:-1]]
        rarity = math.log(len(keys) / (1 if prefix in whole else count) / _SHORT_LIST)
        bonus = strength.per_letter * letters - _DILUTION * max(rarity, 0.0)
        bonus = max(min(bonus, most), earned) if letters else 0.0
        if prefix in whole:  # The space after a term is also the one before the next.
            earned, resume = bonus, len(prefix.removesuffix(b" "))
        nodes[prefix] = _Node(bonus, earned, resume)
    return nodes


def _key(term: str) -> bytes:
    """Between spaces, unless its script has none."""
    text = _folded(unicodedata.normalize("NFC", term)).strip()
    return text if is_mostly_unspaced(term) else b" %b " % text


def _folded(text: str) -> bytes:
    return _BREAK.sub(" ", _SILENT.sub("", text.lower())).encode(errors=_RAW)


def token_text(token: str | bytes) -> bytes:
    """As the trie holds it. "▁" and "|" are spaces, and a control token such as <unk> is empty."""
    if isinstance(token, bytes):
        return _folded(token.decode(errors=_RAW))
    if byte := _BYTE.fullmatch(token):
        return token_text(bytes.fromhex(byte[1]))
    return b"" if _CONTROL.fullmatch(token) else _folded(token)


@lru_cache(8)
def bias_of(terms: Terms, vocabulary: tuple[str, ...], strength: Strength) -> Bias:
    return Bias(terms, [*map(token_text, vocabulary)], strength)

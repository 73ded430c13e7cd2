"""References that list the accepted spellings of each word, as the Voice of India benchmark's do.

Such a reference is JSON: `[["नमस्ते"], ["दुनिया", "विश्व"]]`. It lists all that is accepted, and is
scored as the benchmark's `voi-oiwer` does, so that rates can be compared with the published ones.
"""

import json
import re
from collections import Counter
from itertools import pairwise

import numpy as np

from speechmill.base.errors import UserError
from speechmill.text.normalize import normalize

_LISTED = re.compile(r"""\s*\[\s*\[\s*["'\]]""")
_PERCENT = "\u2052"  # A symbol that `normalize` keeps, as the benchmark keeps "%".
_AS_IN_BENCHMARK = str.maketrans({"'": " ", "’": " ", ",": None, "%": _PERCENT})


def lists_spellings(reference: str) -> bool:
    return "[" in reference and bool(_LISTED.match(reference))


def read_slots(reference: str) -> list[list[str]]:
    """Each word or phrase, with its accepted spellings."""
    try:
        slots = json.loads(reference)
    except (ValueError, RecursionError):
        slots = [None]
    slots = slots if isinstance(slots, list) else [None]
    if not all(isinstance(s, list) and all(isinstance(way, str) for way in s) for s in slots):
        raise UserError(
            f"The reference {reference[:40]!r} is not a JSON list of lists of texts. Write "
            'accepted spellings as [["the"], ["colour", "color"]].'
        )
    return slots


def as_written(reference: str) -> str:
    """A text with the first spelling of each word, if it lists several."""
    if not lists_spellings(reference):
        return reference
    return " ".join(slot[0] for slot in read_slots(reference) if slot)


def closest_spellings(reference: str, hypothesis: str, language: str | None) -> tuple[str, str]:
    """Both texts, normalised, with the reference in the spellings that the hypothesis has."""

    def words(text: str) -> list[str]:
        return normalize(text.translate(_AS_IN_BENCHMARK), language).replace(_PERCENT, "%").split()

    heard, slots, phrases = words(hypothesis), list[list[str]](), {}
    times = Counter(heard)
    for spellings in read_slots(reference):
        ways, start = [*filter(None, map(words, spellings))], len(slots)
        if any(len(way) > 1 for way in ways):
            # The benchmark takes the first phrase with the most words anywhere in the hypothesis.
            slots += ([word] for word in max(ways, key=lambda way: sum(times[w] for w in {*way})))
            phrases[start, len(slots)] = ways
        elif ways:
            slots.append([word for (word,) in ways])
    facing = _align(slots, heard)
    said = {at: heard[there] for at, there in facing.items()}
    chosen = [said[at] if said.get(at) in slot else slot[0] for at, slot in enumerate(slots)]
    right = [(at, there) for at, there in sorted(facing.items()) if said[at] == chosen[at]]
    # Where it took the wrong phrase, and the words around are right, it forgives the errors.
    runs = pairwise([(-1, -1), *right, (len(slots), len(heard))])
    for (before, first), (after, last) in reversed([*runs]):
        if heard[first + 1 : last] in phrases.get((before + 1, after), ()):
            heard[first + 1 : last] = chosen[before + 1 : after]
    return " ".join(chosen), " ".join(heard)


def _align(slots: list[list[str]], heard: list[str]) -> dict[int, int]:
    """The word that faces each slot, unless it is deleted, at the least edit distance."""
    words, steps = np.array(heard, str), np.arange(len(heard) + 1, dtype=np.int32)
    costs = [steps]
    for slot in slots:
        row = costs[-1] + 1
        row[1:] = np.minimum(row[1:], costs[-1][:-1] + (words[:, None] != slot).all(1))
        costs.append(np.minimum.accumulate(row - steps) + steps)
    facing, at, there = {}, len(slots), len(heard)
    while at and there:
        if costs[at][there] == costs[at - 1][there - 1] + (heard[there - 1] not in slots[at - 1]):
            at, there = at - 1, there - 1
            facing[at] = there
        elif costs[at][there] == costs[at][there - 1] + 1:
            there -= 1
        else:
            at -= 1
    return facing

"""A text with stretches that can be read in several ways, and the choice between those."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from rapidfuzz.distance import LCSseq, Levenshtein

JOINER = "‿"  # Between the spoken words of one written word. `normalize` leaves none.
_SHORT = 40  # Words. Longer texts are cut up, so that a choice costs the same in any text.
_LONGEST = 2000  # Words in a row with nothing in common. They keep their usual readings.


class Choice(NamedTuple):
    start: int
    end: int
    readings: Sequence[str]  # Normalised words that may replace those from `start` to `end`.
    has_spellings: bool = False  # Its readings may be spelt in other ways too.


class Words(NamedTuple):
    words: list[str]
    choices: list[Choice]  # From left to right, and without overlap.

    def part(self, start: int, end: int) -> "Words":
        inside = (one for one in self.choices if start <= one.start and one.end <= end)
        moved = [Choice(one.start - start, one.end - start, *one[2:]) for one in inside]
        return Words(self.words[start:end], moved)


def stretches(one: Words, other: Words) -> Iterator[tuple[Words, Words]]:
    """Both texts, cut between words that they have in common, and away from choices if possible."""
    if len(one.words) + len(other.words) <= 2 * _SHORT:
        yield one, other
        return
    ours, theirs = _room(one), _room(other)
    left = right = 0
    for same in Levenshtein.opcodes(one.words, other.words).as_matching_blocks():
        for at, there in zip(range(same.a + 1, same.a + same.size), count(same.b + 1)):
            room = min(ours.get(at, 2), theirs.get(there, 2))
            if room and at - left >= (_SHORT if room > 1 else 4 * _SHORT):
                yield one.part(left, at), other.part(right, there)
                left, right = at, there
    yield one.part(left, len(one.words)), other.part(right, len(other.words))


def _room(text: Words) -> dict[int, int]:
    """For a cut before each word: 0 inside a choice, and 1 beside one."""
    beside = {at: 1 for one in text.choices for at in range(one.start - 1, one.end + 2)}
    return beside | {at: 0 for one in text.choices for at in range(one.start + 1, one.end)}


def closest(text: Words, other: list[str]) -> Words:
    """The text, with each choice read in the way that makes the fewest errors against `other`.

    A reading must have something more in common with `other`. Being shorter is not enough.
    """
    words, known = text.words, {*other}
    if words == other or len(words) + len(other) > _LONGEST:
        return text
    said, made, shift = f" {' '.join(other)} ", [], 0
    errors = Levenshtein.distance(words, other)
    for choice in text.choices:
        before, after = words[: choice.start + shift], words[choice.end + shift :]
        for reading in choice.readings:
            if reading and known.isdisjoint(reading.split()):
                continue
            tried = [*before, *reading.split(), *after]
            found = Levenshtein.distance(tried, other, score_cutoff=errors)
            if found > errors:
                continue
            is_said = found < errors and (not reading or f" {reading} " in said)
            if is_said or LCSseq.similarity(tried, other) > LCSseq.similarity(words, other):
                words, errors = tried, found
        made.append(Choice(len(before), len(words) - len(after), *choice[2:]))
        shift = len(words) - len(text.words)
    return Words(words, made)


def as_units(reference: Words, heard: list[str]) -> tuple[list[str], list[str]]:
    """Joins the words that the reference writes as one, and the hypothesis's words for them.

    So "25" stays one word. Leaving it out is one error, and so is each wrong word in its place.
    """
    if not reference.choices:
        return reference.words, heard
    expected, units = reference.words, [c for c in reference.choices if c.end - c.start > 1]
    if not units:
        return expected, heard
    joins = {at for unit in units for at in range(unit.start + 1, unit.end)}
    if expected == heard:
        return _joined(expected, joins), _joined(heard, joins)
    facing: dict[int, int] = {}
    right: set[int] = set()
    for edit in Levenshtein.opcodes(expected, heard):
        if edit.tag in ("equal", "replace"):
            facing.update(zip(range(edit.src_start, edit.src_end), count(edit.dest_start)))
        if edit.tag == "equal":
            right.update(range(edit.dest_start, edit.dest_end))
    their_joins: set[int] = set()
    for unit in units:
        if places := [facing[at] for at in range(unit.start, unit.end) if at in facing]:
            wrong = [at for at in range(places[0], places[-1] + 1) if at not in right]
            their_joins |= {*range(places[0] + 1, places[-1] + 1)} - {*wrong[1:]}
    return _joined(expected, joins), _joined(heard, their_joins)


def _joined(words: list[str], joins: set[int]) -> list[str]:
    found = [*words]
    for at in sorted(joins, reverse=True):
        found[at - 1] += JOINER + found.pop(at)
    return found

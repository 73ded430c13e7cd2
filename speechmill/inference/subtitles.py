"""Groups timed words into cues, and writes them as SubRip or WebVTT."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple
from unicodedata import category

import pysubs2

from speechmill.modeling.segments import Segment, spread
from speechmill.text.normalize import is_mostly_unspaced
from speechmill.text.sentences import ends_sentence
from speechmill.text.units import width

# In columns. A line of Chinese, Japanese or Korean has 16 letters of two columns each.
_LINE_WIDTH, _WIDE_LINE_WIDTH, _LINES = 42, 32, 2
_LONGEST_S, _SHORTEST_S, _PAUSE_S = 7.0, 0.8, 0.8
_LEAD_S = 0.2  # A cue appears this long before its first sound, if the one before has gone.
_CLAUSE_END = re.compile(r"[,;:，、；：]\W*$")
# Players, or pysubs2, would take these for markup. SubRip has no escapes, so it gets look-alikes.
_ESCAPES: dict[str, dict[str, str]] = {
    "srt": {"<": "‹", ">": "›", "{": "(", "}": ")", "\\": "⧵"},
    "vtt": {"<": "&lt;", ">": "&gt;", "&": "&amp;", "{": "&#123;", "\\": "&#92;"},
}


class _Unit(NamedTuple):
    """A word, or a letter of a script without spaces."""

    text: str  # With the space before it, if it has one.
    start_s: float
    end_s: float


def render(segments: Iterable[Segment], kind: str) -> str:
    """`kind` is "srt" or "vtt"."""
    file, escapes = pysubs2.SSAFile(), str.maketrans(_ESCAPES[kind])
    for start, end, text in _cues(segments):
        file.append(cue := pysubs2.SSAEvent(start, end))
        cue.plaintext = text.translate(escapes)
    return file.to_string(kind)


def _cues(segments: Iterable[Segment]) -> Iterator[tuple[int, int, str]]:
    """In milliseconds. None is empty, and none overlaps the next."""
    shown = 0
    for segment in segments:
        is_wide = width(segment.text) > 1.5 * len(segment.text)
        line_width = _WIDE_LINE_WIDTH if is_wide else _LINE_WIDTH
        clauses = _clauses([*_units(segment, line_width)], is_mostly_unspaced(segment.text))
        groups = [group for clause in clauses for group in _fitting(clause, line_width)]
        limits = [*(group[0].start_s for group in groups[1:]), segment.end_s]
        for group, limit_s in zip(groups, limits, strict=False):
            start_s = max(group[0].start_s - _LEAD_S, segment.start_s, shown / 1000)
            end_s = min(max(group[-1].end_s, start_s + _SHORTEST_S), start_s + _LONGEST_S, limit_s)
            start = max(round(1000 * start_s), shown)
            shown = max(round(1000 * end_s), start + 1)
            yield start, shown, "\n".join(_lines(group, line_width))


def _units(segment: Segment, line_width: int) -> Iterator[_Unit]:
    """A word that is wider than a line is divided, but never before a mark."""
    at = 0
    for word in segment.words or spread(segment.text, segment.start_s, segment.end_s):
        space = " " * segment.text.startswith(" ", at)
        at += len(space) + len(word.text)
        parts = [""]
        for char in word.text:
            if width(parts[-1] + char) > line_width and category(char)[0] != "M":
                parts.append("")
            parts[-1] += char
        step_s = (word.end_s - word.start_s) / len(parts)
        for number, part in enumerate(parts):
            start_s = word.start_s + number * step_s
            yield _Unit(space * (not number) + part, start_s, start_s + step_s)


def _clauses(units: list[_Unit], is_unspaced: bool) -> Iterator[list[_Unit]]:
    """No cue runs across the end of a sentence, or a long pause."""
    first = 0
    for at, (before, after) in enumerate(pairwise(units), 1):
        # Without spaces, models end a sentence with a comma or a space, and cues are clauses.
        may_end = is_unspaced and after.start_s - units[first].start_s >= _SHORTEST_S
        is_over = ends_sentence(before.text.strip()) or after.start_s - before.end_s > _PAUSE_S
        if is_over or (may_end and _is_between_clauses(before, after)):
            yield units[first:at]
            first = at
    if units:
        yield units[first:]


def _is_between_clauses(before: _Unit, after: _Unit) -> bool:
    has_space = after.text.startswith(" ") and is_mostly_unspaced(before.text + after.text)
    return has_space or bool(_CLAUSE_END.search(before.text))


def _fitting(units: list[_Unit], line_width: int) -> Iterator[list[_Unit]]:
    """Divided until each part fits a cue: at a comma or a pause, and else near the middle."""
    is_brief = units[-1].end_s - units[0].start_s <= _LONGEST_S - _LEAD_S
    if len(units) == 1 or (is_brief and len(_lines(units, line_width)) <= _LINES):
        yield units
        return

    def worth(at: int) -> float:
        before, after = units[at - 1 : at + 1]
        balance = min(at, len(units) - at) / len(units)
        return 2 * balance + 0.6 * _is_between_clauses(before, after) + after.start_s - before.end_s

    at = max(range(1, len(units)), key=worth)
    yield from _fitting(units[:at], line_width)
    yield from _fitting(units[at:], line_width)


def _lines(units: list[_Unit], line_width: int) -> list[str]:
    lines = [""]
    for unit in units:
        if lines[-1] and width(lines[-1] + unit.text) > line_width:
            lines.append("")
        lines[-1] = (lines[-1] + unit.text).lstrip()
    return lines

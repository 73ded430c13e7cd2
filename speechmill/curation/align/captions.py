"""Reads the spoken words of SubRip and WebVTT subtitles.

pysubs2 takes the times inside a rolling caption for a new cue, and a WebVTT note for text.
"""

import html
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from speechmill.text.normalize import is_mostly_unspaced
from speechmill.text.sentences import ends_sentence

_TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[.,:](\d{1,3}))?"
_TIMES = re.compile(rf"\s*{_TIME}\s*-+>\s*{_TIME}(?:\s|$)")
_NO_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")
_MARKUP = re.compile(r"<rt>[^<]*|<[/\w][^<>]{0,200}>|\{\\[^{}]{0,200}\}")  # <rt> is a reading aid.
# Sounds in brackets, notes of music, and what marks or names a new speaker.
_UNSPOKEN = re.compile(
    r"\[[^\[\]]*\]|\([^()]*\)|（[^（）]*）|[♪♫]|>>+|^ *[-–—](?!\d)", re.MULTILINE
)
_SPEAKER = re.compile(r"^ *[A-Z][A-Z .'-]{0,30}\d{0,2}:(?!\d)", re.MULTILINE)
_ROLLING_SHARE = 0.3  # Of the cues, that repeat the one before. People repeat themselves less.
_MOST_REPEATED = 500  # Characters.
# Cues change in the middle of speech, so they are joined, and the segments are cut at pauses.
_PAUSE_S, _JOINED_CHARS = 1.0, 2_000


class _Cue(NamedTuple):
    line: int  # Of its first words, in the file.
    start_s: float
    end_s: float
    text: str


def are_captions(lines: Mapping[int, str]) -> bool:
    return any(map(_TIMES.match, lines.values()))


def spoken_lines(lines: Mapping[int, str]) -> dict[int, str]:
    """`lines` are those of the file that are not blank. A sentence's cues become one line."""
    found: dict[int, str] = {}
    number, end_s = 0, 0.0
    for cue in _without_repeats([*_cues(lines)]):
        if not (text := " ".join(_SPEAKER.sub("", _UNSPOKEN.sub(" ", cue.text)).split())):
            continue
        held = found.get(number, "")
        is_over = not held or ends_sentence(held.split()[-1]) or cue.start_s - end_s > _PAUSE_S
        if is_over or len(held) + len(text) > _JOINED_CHARS:
            found[number := cue.line] = text
        else:
            found[number] += " " * (not is_mostly_unspaced(held[-1] + text[0])) + text
        end_s = cue.end_s
    return found


def _cues(lines: Mapping[int, str]) -> Iterator[_Cue]:
    timings = {n: match for n, line in lines.items() if (match := _TIMES.match(line))}
    for first, after in pairwise([*timings, max(lines) + 2]):
        kept, is_note = {}, False
        for number in range(first + 1, after):
            if (line := lines.get(number)) is None:
                continue
            opens_block = number - 1 not in lines
            is_note = bool(_NO_CUE.match(line)) if opens_block else is_note
            is_name = number + 1 == after and (opens_block or line.strip().isdecimal())
            if not (is_note or is_name):
                kept[number] = " ".join(html.unescape(_MARKUP.sub("", line)).split())
        times = timings[first].groups("0")
        if text := "\n".join(filter(None, kept.values())).replace("\\N", "\n"):
            yield _Cue(min(kept), _seconds(*times[:4]), _seconds(*times[4:]), text)


def _seconds(hours: str, minutes: str, seconds: str, decimals: str) -> float:
    return 3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{decimals}")


def _without_repeats(cues: list[_Cue]) -> list[_Cue]:
    """Rolling captions show each line again as it moves up, or as each word is added to it."""
    repeated = [_repeated(before.text, cue.text) for before, cue in pairwise(cues)]
    if sum(map(bool, repeated)) <= max(_ROLLING_SHARE * len(repeated), 1):
        return cues
    rest = (cue._replace(text=cue.text[n:]) for cue, n in zip(cues[1:], repeated, strict=True))
    return [cues[0], *rest]


def _repeated(before: str, text: str) -> int:
    """How many characters at the start of `text` are whole lines, or 3 words, that end `before`."""
    before, text = f"\n{before}"[-_MOST_REPEATED:], text.replace("\n", " ") + " "
    for space in re.finditer(r"\s", before):
        tail = before[space.end() :].replace("\n", " ")
        is_enough = space[0] == "\n" or tail.count(" ") >= 2
        if is_enough and text.startswith(tail if is_mostly_unspaced(tail) else f"{tail} "):
            return len(tail)
    return 0

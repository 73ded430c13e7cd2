"""Reads the text of a long recording, and divides it into phrases that are found one by one."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from speechmill.base.errors import UserError
from speechmill.corpus.reading.formats.lines import BadLine, read_lines
from speechmill.curation.align.captions import are_captions, spoken_lines
from speechmill.text.normalize import is_mostly_unspaced
from speechmill.text.numbers.spoken import find
from speechmill.text.sentences import ends_sentence

_WHOLE_CHARS = 240  # A line up to this long is found whole, or not at all.
_SHORTEST_CHARS, _LONGEST_CHARS = 20, 120  # Of the phrases of a longer one.
# In characters. An hour of speech has about 50,000, and the search's cost grows with each limit.
_MOST_IN_WORD, _MOST_IN_LINE, _MOST_IN_TEXT = 1_000, 250_000, 2_000_000
_MARKUP_FACTOR = 10  # Rolling captions take this many characters for each that is said.
_OTHER_SUBTITLES = (".ass", ".ssa", ".sbv", ".sub", ".ttml", ".dfxp", ".smi", ".scc")
_WORD = re.compile(r"\S+")
# Where words have no spaces.
_CLAUSE = re.compile(r"[^\s。，、！？；]{1,40}[。，、！？；」』”]*|\S")


@dataclass(frozen=True)
class Phrase:
    line: int
    words: list[str]
    spans: list[tuple[int, int]]  # Of each word, in the line.

    @property
    def span(self) -> tuple[int, int]:
        return self.spans[0][0], self.spans[-1][1]


def read_text(path: Path) -> dict[int, str]:
    """The lines that are not blank, by their numbers. Of subtitles, only what is spoken."""
    if not path.is_file():
        raise UserError(f"{path}: no such file. Give the recording's text, a sentence to a line.")
    if path.suffix.lower() in _OTHER_SUBTITLES:
        raise UserError(f"{path}: give subtitles as SubRip or WebVTT. ffmpeg converts them.")
    lines, length, most = {}, 0, _MOST_IN_TEXT
    for number, line in read_lines(path, str(path)):
        if isinstance(line, BadLine):
            raise UserError(f"{path}, line {number}: {line.detail}.")
        if "\0" in line:
            raise UserError(f"{path} is not plain text. Give AUDIO first, and then TEXT.")
        _require_short(line, f"{path}, line {number}")
        lines[number], length = line, length + len(line)
        most = _MARKUP_FACTOR * _MOST_IN_TEXT if "-->" in line else most
        _require_few(length, most, path)
    if are_captions(lines):
        lines = spoken_lines(lines)
    elif path.suffix.lower() in (".srt", ".vtt"):
        raise UserError(f"{path} has no cue: no line is like 00:00:01,000 --> 00:00:02,500.")
    _require_few(sum(map(len, lines.values())), _MOST_IN_TEXT, path)
    if not any(char.isalnum() for line in lines.values() for char in line):
        raise UserError(f"{path} is empty: it has no word to look for.")
    return lines


def _require_few(length: int, most: int, path: Path) -> None:
    if length > most:
        raise UserError(
            f"{path} has over {most:,} characters, which is the limit. Give only this recording's "
            "text, or align the recording in parts."
        )


def _require_short(line: str, where: str) -> None:
    if len(line) > _MOST_IN_LINE:
        raise UserError(
            f"{where} has {len(line):,} characters, and the limit is {_MOST_IN_LINE:,}. Put each "
            "sentence on a line of its own."
        )
    if len(line) > _MOST_IN_WORD and max(len(word[0]) for word in _words(line)) > _MOST_IN_WORD:
        raise UserError(
            f"{where} has a word of over {_MOST_IN_WORD:,} characters, which is the limit. Put "
            "spaces between its words, or remove it."
        )


def _words(line: str) -> list[re.Match[str]]:
    return [*(_CLAUSE if is_mostly_unspaced(line) else _WORD).finditer(line)]


def _spans(line: str, language: str) -> list[tuple[int, int]]:
    """Of its words. A number is one word, even if it has spaces, as "$2.5 million" has."""
    inside = {at for start, end, _ in find(line, language) for at in range(start + 1, end)}
    spans: list[tuple[int, int]] = []
    for word in _words(line):
        start = spans.pop()[0] if spans and word.start() in inside else word.start()
        spans.append((start, word.end()))
    return spans


def phrases_of(lines: Mapping[int, str], language: str) -> Iterator[Phrase]:
    for number, line in lines.items():
        spans = _spans(line, language)
        first, line_end = 0, spans[-1][1]
        for after, (start, end) in enumerate(spans, 1):
            wanted = _SHORTEST_CHARS if ends_sentence(line[start:end]) else _LONGEST_CHARS
            may_end = len(line) > _WHOLE_CHARS and line_end - end >= _SHORTEST_CHARS
            if after == len(spans) or (may_end and end - spans[first][0] >= wanted):
                chosen, first = spans[first:after], after
                yield Phrase(number, [line[slice(*span)] for span in chosen], chosen)

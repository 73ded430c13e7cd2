"""What `align` takes to be spoken, of a subtitle file."""

import pytest

from speechmill.base.errors import UserError
from speechmill.curation.align.text import read_text

SUBRIP = """1
00:00:01,000 --> 00:00:02,000
{\\an8}<i>We sailed</i> at dawn
with [gulls cry] the tide,

2
00:00:02,100 --> 00:00:03,000
all 12 of us.

3
00:00:03,000 --> 00:00:04,000
♪ (MUSIC) ♪

4
00:00:05,000 --> 00:00:06,000
- MATE: Yes.
5
00:00:06,000 --> 00:00:07,000
- Yes.

6
00:00:08,000 --> 00:00:09,000
1914
"""
WEBVTT = """WEBVTT

STYLE
::cue { color: red }

opening
00:01.000 --> 00:02.000 line:0
<v Ada>Salt &amp; pepper

NOTE to check
against the script

00:04.000 --> 00:05.000
<ruby>今日<rt>きょう</rt></ruby>は

00:05.000 --> 00:06.000
晴れです。
"""


def read(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return read_text(tmp_path / name)


def test_markup_sounds_and_names_are_not_spoken_and_a_sentences_cues_are_joined(tmp_path):
    first = "We sailed at dawn with the tide, all 12 of us."
    assert read(tmp_path, "a.srt", SUBRIP) == {3: first, 16: "Yes.", 19: "Yes.", 23: "1914"}
    assert read(tmp_path, "a.vtt", WEBVTT) == {8: "Salt & pepper", 14: "今日は晴れです。"}


@pytest.mark.parametrize(
    "cues",
    [
        ["go on", "go on\ngo on", "go on\nto the old mill", "to the old mill\nand wait"],
        ["go", "go on", "go on go on", "to the", "to the old mill", "to the old mill\nand wait"],
        ["go on go on to", "go on to the old", "to the old mill and", "old mill and wait"],
    ],
    ids=["by lines", "growing", "scrolling"],
)
def test_only_the_repeats_of_rolling_are_dropped(tmp_path, cues):
    text = "".join(f"00:00:0{n},0 --> 00:00:0{n + 1},0\n{cue}\n\n" for n, cue in enumerate(cues))
    assert [*read(tmp_path, "a.srt", text).values()] == ["go on go on to the old mill and wait"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.srt", "1\n00:00:01 to 00:00:02\nHello", "has no cue"),
        ("a.ass", "[Script Info]", "SubRip or WebVTT"),
        ("a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\n[Music]", "is empty"),
    ],
)
def test_subtitles_without_words_to_read_are_refused(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, text)

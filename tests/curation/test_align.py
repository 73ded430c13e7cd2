"""`speechmill align`, on tones, where every line's true place is known."""

import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile

from speechmill.base.errors import UserError
from speechmill.corpus.check import check
from speechmill.corpus.settings import CorpusSettings
from speechmill.curation.align import frames
from speechmill.curation.align.search import best_path
from speechmill.inference import blocks
from tests.curation.commands import command, contents, sentences, use_model, written
from tests.inference.tones import LETTER_S, RATE, ToneModel, ToneWords, say

pytestmark = pytest.mark.slow
PAUSE = " " * 8


@pytest.fixture
def align(tmp_path, monkeypatch):
    use_model(ToneModel(), tmp_path, monkeypatch)

    def align(said, lines, *options):
        soundfile.write("talk.wav", say(PAUSE.join(["", *said, ""])), RATE)
        Path("talk.txt").write_text("\n".join(lines))
        return command("align", "talk.wav", "talk.txt", "--language", "en", *options)

    return align


def assert_in_place(row, words, said):
    """The row covers the tones of `words`, and none of their neighbours'."""
    start_s = PAUSE.join(["", *said]).index(words) * LETTER_S
    end_s = start_s + (len(words) - 0.2) * LETTER_S
    assert -0.05 < start_s - row["start_s"] < 0.4
    assert -0.05 < row["start_s"] + row["duration_s"] - end_s < 0.4


@pytest.mark.parametrize("model", [ToneModel, ToneWords])
def test_lines_are_cut_past_text_never_said_and_speech_with_no_text(
    align, model, tmp_path, monkeypatch
):
    use_model(model(), tmp_path, monkeypatch)
    monkeypatch.setattr(blocks, "BLOCK_S", 25)
    said, unsaid = sentences(20), sentences(120, seed=1)
    kept = [*said[2:8], *said[9:12], *said[13:19]]
    shown = [f"“{line.capitalize()}!”" for line in kept]
    # One line that is never said stands just where speech has no text.
    lines = [*unsaid[:60], *shown[:6], "", unsaid[60], *shown[6:11], *unsaid[61:], *shown[11:]]
    rows, left_out = align(said, lines)
    assert [row["transcript"] for row in rows] == shown
    for row, words in zip(rows, kept, strict=True):
        assert_in_place(row, words, said)
        assert row["confidence"] > 0.9 and lines[row["line"] - 1] == row["transcript"]
    assert [row["transcript"] for row in left_out] == unsaid
    assert check(CorpusSettings(sources=["out"], workers=1), tmp_path, Path("ok"))["kept"] == 15


def test_a_line_with_half_of_its_speech_or_of_its_text_alone_is_refused(align):
    said = sentences(9)
    lines = [*said]
    lines[1] = f"{said[1]} {sentences(1, seed=2)[0]}"
    lines[3] = f"{said[3]} {said[5]}"
    said[3:6], lines[4:6] = [" ".join(said[3:6])], []
    lines[4] = lines[4].replace(lines[4].split()[2], "नमस्ते")
    rows, left_out = align(said, lines)
    assert [row["line"] for row in rows] == [1, 3, 5, 6, 7]
    assert [row["line"] for row in left_out] == [2, 4]
    assert_in_place(rows[2], said[4], said)


@pytest.mark.parametrize("stop", [".", ""])
def test_a_long_line_is_cut_at_pauses_and_one_that_fits_is_not(align, stop):
    said = sentences(14)
    line = "  ".join(words + stop for words in said)
    rows, _ = align(said, [line], "--max-seconds", "8")
    assert "  ".join(row["transcript"] for row in rows) == line
    for row in rows:
        assert row["duration_s"] <= 8
        assert_in_place(row, row["transcript"].replace(".", "").replace("  ", PAUSE), said)
    assert [row["transcript"] for row in align(said, [line], "--max-seconds", "60")[0]] == [line]


@pytest.mark.parametrize(
    ("said", "lines", "message"),
    [
        ([PAUSE], ["good day"], "talk.wav has no speech"),
        (sentences(5), ["यह एक वाक्य है।", "दूसरा"], "cannot write the letters of talk.txt"),
        (sentences(12), [*sentences(40, seed=1), "a", "so"], "No line of talk.txt was found"),
    ],
)
def test_silence_and_another_language_give_no_segment(align, said, lines, message):
    with pytest.raises(UserError, match=message):
        align(said, lines)
    rows, left_out = written()
    assert not rows and len(left_out) == len(lines)


def test_a_file_that_cannot_be_used_is_named_and_nothing_is_written(align):
    with pytest.raises(UserError, match=r"talk\.txt is empty"):
        align(["so"], [" ", "..."])
    Path("talk.wav").write_text("not audio")
    with pytest.raises(UserError, match=r"talk\.wav: not audio"):
        command("align", "talk.wav", "talk.txt", "--language", "en")
    assert not Path("out").exists()
    Path("out").mkdir()
    Path("out/manifest.parquet").write_text("mine")
    with pytest.raises(UserError, match=r"manifest\.parquet is in the way"):
        align(["so"], ["so"])


def test_the_segments_of_a_recording_share_a_split_with_no_speaker_given(align, tmp_path):
    said = sentences(30)
    align(said, said)
    shares = CorpusSettings(sources=["out"], workers=1, dev_share=0.3, test_share=0.3)
    assert check(shares, tmp_path, Path("ok"))["kept"] == 30
    assert len(pq.read_table("ok/kept")["split"].unique()) == 1


def test_a_failed_run_leaves_the_earlier_segments_as_they_were(align):
    said = sentences(5)
    assert len(align(said, said)[0]) == 5
    before = contents("out")
    with pytest.raises(UserError, match="The earlier result in out is kept"):
        align(said, sentences(5, seed=1))
    assert contents("out") == before


@pytest.mark.parametrize(
    ("piece", "count", "message"),
    [
        ("ab", 2_500_000, "line 2 has 5,000,000 characters, and the limit is 250,000"),
        ("good ", 1_000_000, "line 2 has 5,000,000 characters"),
        ("今天", 850_000, "line 2 has 1,700,000 characters"),
        ("ab", 100_000, "line 2 has a word of over 1,000 characters"),
        ("good day to you and yours\n", 200_000, "has over 2,000,000 characters"),
    ],
)
def test_a_text_past_the_limits_is_refused_before_any_work(align, piece, count, message):
    with pytest.raises(UserError, match=message):
        align(["so"], ["so", piece * count])
    assert not Path("out").exists()


def test_the_search_takes_memory_in_proportion_to_the_length():
    def peak(phrases):
        tokens = np.random.default_rng(0).integers(1, 27, (phrases, 30))
        table = frames._silence(2 * tokens.size + 1)
        said = table[:-1:2]
        said["ids"][:, 0], said["costs"][:, 0], said["pause"] = tokens.ravel(), 0, 6
        tracemalloc.start()
        path = best_path(frames.Frames(table, 25, list), tokens[:, None].tolist())
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.array_equal(np.concatenate(path.starts), 2 * np.arange(tokens.size))
        return highest

    assert peak(80) < 2 * peak(20)


@pytest.mark.parametrize("model", [ToneModel, ToneWords])
def test_a_number_at_the_end_of_a_line_keeps_its_speech(align, model, tmp_path, monkeypatch):
    use_model(model(), tmp_path, monkeypatch)
    spoken = {
        "The hall cost $2.5 million.": "the hall cost two point five million dollars",
        "314 guests came on foot.": "three hundred and fourteen guests came on foot",
        "It burnt down in 1962.": "it burnt down in nineteen sixty two",
        "So ring room 4071": "so ring room four oh seven one",
    }
    said = [*spoken.values()]
    rows, left_out = align(said, [*spoken])
    assert not left_out and [row["transcript"] for row in rows] == [*spoken]
    for row, words in zip(rows, said, strict=True):
        assert_in_place(row, words, said)


def test_a_word_that_cannot_be_written_keeps_its_speech_or_loses_its_line(align):
    said = sentences(6)
    said[1] += " namaste namaste"
    said[3] += " namaste      and then some more"
    lines = [line.split(" namaste")[0] + " नमस्ते" * ("namaste" in line) for line in said]
    rows, left_out = align(said, lines)
    assert [(row["line"], row["reason"]) for row in left_out] == [(4, "unsure_edge")]
    assert_in_place(rows[1], said[1], said)


def test_rolling_captions_give_each_word_once(align):
    said = sentences(6)
    lines = ["WEBVTT", ""]
    for at, (before, line) in enumerate(pairwise([" ", *said])):
        timed = line.replace(" ", f"<00:00:{at:02}.500><c> ", 2) + "</c>"
        lines += [f"00:{at:02}.000 --> 00:{at:02}.990 align:start", before, timed, ""]
        lines += [f"00:{at:02}.990 --> 00:{at + 1:02}.000 align:start", line, " ", ""]
    rows, left_out = align(said, lines)
    assert not left_out and " ".join(row["transcript"] for row in rows) == " ".join(said)

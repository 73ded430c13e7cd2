"""`speechmill transcribe`, with a model that reads tones as letters, and with a released one."""

import csv
import io
import json
import os
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import pysubs2
import pytest
import soundfile
from typer.testing import CliRunner

from speechmill.audio.reader import AudioReader, read_file
from speechmill.base.errors import UserError
from speechmill.base.markup import from_cell
from speechmill.cli.main import app
from speechmill.evaluation.errors.transcripts import read_transcripts
from speechmill.inference import blocks, subtitles
from speechmill.modeling.opening import StoredModel
from speechmill.modeling.segments import Segment, spread
from tests.inference.tones import LETTER_S, RATE, ToneModel, say


def transcribe(*words):
    return CliRunner().invoke(app, ["transcribe", *map(str, words)])


@pytest.fixture
def tones(tmp_path, monkeypatch):
    model = ToneModel()
    monkeypatch.setattr(StoredModel, "network", lambda *_: model)
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("in/deep").mkdir(parents=True)
    for name, text in {"a.wav": "bad cab", "a.flac": "face", "deep/b.wav": "big dig"}.items():
        soundfile.write(f"in/{name}", say(text), RATE)
    Path("in/notes.txt").write_text("no audio")
    return model, lambda *words: transcribe("model", "--recipe", "ctc", *words)


@pytest.mark.slow
def test_a_folder_is_one_batch_and_json_has_each_words_time(tones):
    model, run = tones
    lines = "in/a.flac\tface\nin/a.wav\tbad cab\nin/deep/b.wav\tbig dig\n"
    assert run("in", "--language", "en").stdout == lines and model.batches == [3]
    _, found, _ = json.loads(run("in", "--format", "json").stdout)
    assert (found["text"], found["language"]) == ("bad cab", "en") and found["confidence"] > 0.8
    times = [(word["start_s"], word["end_s"]) for word in found["segments"][0]["words"]]
    np.testing.assert_allclose(times, LETTER_S * np.array([[0, 3], [4, 7]]), atol=0.05)


@pytest.mark.slow
def test_each_recording_gets_its_own_subtitles_and_none_is_replaced_unasked(tones):
    _, run = tones
    assert "Give --out FOLDER" in str(run("in", "--format", "srt").exception)
    Path("out").mkdir()
    Path("out/a.flac.vtt").write_text("mine")
    assert run("in", "--format", "vtt", "--out", "out").exit_code == 0
    texts = [pysubs2.load(f"out/{name}.vtt")[0].text for name in ("a.wav", "deep/b")]
    assert texts == ["bad cab", "big dig"] and Path("out/a.flac.vtt").read_text() == "mine"
    run("in", "--format", "vtt", "--out", "out", "--overwrite")
    assert pysubs2.load("out/a.flac.vtt")[0].text == "face"


@pytest.mark.slow
def test_silence_gets_no_words_and_an_unreadable_file_stops_no_other(tones):
    _, run = tones
    soundfile.write("in/silent.wav", np.zeros(RATE), RATE)
    Path("in/broken.wav").write_text("not audio")
    done = run("in", "--format", "json")
    assert str(done.exception) == "1 of 5 files could not be read." and "broken.wav" in done.stderr
    found = {Path(row["path"]).name: row for row in json.loads(done.stdout)}
    assert len(found) == 4 and found["silent.wav"]["segments"] == []
    assert run("in/silent.wav", "--format", "vtt").stdout == "WEBVTT\n\n"
    assert isinstance(run("model").exception, UserError)


@pytest.mark.slow
def test_every_file_of_a_folder_is_transcribed_or_named(tones):
    _, run = tones
    joined = "in/അവന്\u200d.wav"
    soundfile.write(joined, say("cafe"), RATE)
    for name, codec in (("in/film.mkv", "pcm_f32le"), ("in/film.mp4", "aac")):
        with av.open(name, "w") as video:
            frame = av.AudioFrame.from_ndarray(say("dab")[None], "fltp", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            sound = video.add_stream(codec, RATE, layout="mono")
            video.mux([*sound.encode(frame), *sound.encode(None)])
    done = run("in", "--language", "en")
    texts = dict(line.split("\t") for line in done.stdout.splitlines())
    assert len(texts) == 6 and (texts[joined], texts["in/film.mkv"]) == ("cafe", "dab")
    assert "(1): notes.txt" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("text", ["=SUM(1,2)", "-1 + 2", '"Go," he said', 'say "go"', "'tis"])
def test_odd_paths_and_texts_stay_one_cell_of_plain_text_that_score_reads(tones, monkeypatch, text):
    model, run = tones
    monkeypatch.setattr(model, "decode_frames", lambda clips, *_: [text] * len(clips))
    names = ["a\tb.wav", "c\nd.wav", '"e".wav', "=f.wav", "g.wav"]
    for name in names:
        soundfile.write(name, say("face"), RATE)
    Path("hyp.tsv").write_text(written := run(*names, "--language", "en").stdout)
    rows = [*csv.reader(io.StringIO(written), "excel-tab")]
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)
    expected = dict.fromkeys([r"a\tb.wav", r"c\nd.wav", *names[2:]], text)
    assert dict(map(from_cell, row) for row in rows) == expected
    assert read_transcripts(Path("hyp.tsv")) == expected


@pytest.mark.parametrize(("suffix", "rate"), [("wav", RATE), ("mp3", 22_050)])
def test_blocks_meet_at_pauses_and_lose_no_sample(tmp_path, monkeypatch, suffix, rate):
    monkeypatch.setattr(blocks, "BLOCK_S", 25)
    soundfile.write(path := tmp_path / f"long.{suffix}", say("bad cab      " * 60, rate), rate)
    reader, end_s = AudioReader(RATE), 0.0
    found = [*blocks.blocks_of(blocks.whole_file(path))]
    for block in found:
        start_s, waveform = blocks.without_overlaps(block, reader.read(*block.clip), RATE)
        assert start_s == pytest.approx(end_s) and np.abs(waveform[-800:]).max() < 0.01
        end_s += len(waveform) / RATE
    assert len(found) == 3 and end_s == pytest.approx(78)


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_cues_are_short_and_in_order_and_their_text_is_no_markup(kind):
    texts = [
        "Dr. Rao came. He sat " + "and waited " * 12,
        "中文" * 60,
        "a --> b <i>c</i> & d {e} C:\\new",
    ]
    segments = [
        Segment(3590 + 10 * n, 3600 + 10 * n, text, "en") for n, text in enumerate(texts)
    ] + [Segment(3620, 3621, "x. y.", "en", words=spread("x. y.", 3620, 3620))]
    cues = pysubs2.SSAFile.from_string(written := subtitles.render(segments, kind))
    assert (cues[0].text, cues[0].start) == ("Dr. Rao came.", 3_590_000)
    assert all(a.start < a.end <= b.start for a, b in pairwise(cues))
    lines = [cue.plaintext.split("\n") for cue in cues]
    assert max(map(len, lines)) == 2 and max(len(line) for cue in lines for line in cue) <= 42
    assert written.count("-->") == len(cues) and "<i>" not in written
    assert ("(e) C:⧵new" if kind == "srt" else "&#123;e} C:&#92;new") in written
    assert sum(cue.text.count("中") for cue in cues) == 60


def test_cues_without_spaces_end_with_a_clause_and_break_no_letter():
    clauses = ["雨が降っています、", "傘を持って行きましょう。", "「" + "ちょっと" * 12 + "」"]
    cues = pysubs2.SSAFile.from_string(
        subtitles.render([Segment(0, 20, "".join(clauses), "ja")], "srt")
    )
    texts = [cue.plaintext for cue in cues]
    assert texts[:2] == clauses[:2] and "".join(texts[2:]).replace("\n", "") == clauses[2]
    lines = "\n".join(texts).split("\n")
    assert all(len(line) <= 16 and line[0] not in "ょっ」" for line in lines)
    assert max(cue.duration for cue in cues) <= 7000

    thai = "เด็กกินข้าวที่โรงเรียน" * 8
    cues = pysubs2.SSAFile.from_string(subtitles.render([Segment(0, 12, thai, "th")], "srt"))
    lines = [line for cue in cues for line in cue.plaintext.split("\n")]
    assert "".join(lines) == thai and len(lines) > 2
    assert not any(line[0] in "็ิ้ี่า" or line[-1] in "เโ" for line in lines)


@pytest.mark.slow
def test_whisper_finds_the_language_and_puts_no_word_in_a_pause(real_data, tmp_path):
    paths = sorted(real_data.glob("librispeech/**/*.flac"), key=lambda path: path.stat().st_size)
    first, second = (read_file(path, RATE) for path in paths[10:12])
    soundfile.write(path := tmp_path / "a.wav", np.r_[first, np.zeros(2 * RATE), second], RATE)
    (found,) = json.loads(transcribe("openai/whisper-tiny", path, "--format", "json").stdout)
    words = [word for segment in found["segments"] for word in segment["words"]]
    pause_s = len(first) / RATE + 1
    assert found["language"] == "en" and " ".join(w["text"] for w in words) == found["text"]
    assert words[0]["start_s"] < pause_s < words[-1]["start_s"]
    assert not any(word["start_s"] - 0.9 < pause_s < word["end_s"] + 0.9 for word in words)


@pytest.mark.slow
def test_a_replaced_recording_is_transcribed_again_and_its_old_transcript_is_set_aside(tones):
    _, run = tones
    run("in", "--out", "out")
    Path("out/a.wav.tsv").write_text("mine")
    os.utime("out/a.wav.tsv", (1000, 1000))
    os.utime("in/deep/b.wav", (10, 10))  # A moved file keeps its own, earlier time.
    Path("in/deep/b.wav").replace("in/a.wav")
    assert run("in", "--out", "out").stdout == "Wrote 1 tsv files to out\n"
    assert Path("out/a.wav.tsv").read_text() == "in/a.wav\tbig dig\n"
    assert [file.read_text() for file in Path("out").glob("*.old")] == ["mine"]
    assert run("in", "--out", "out").stdout == "Wrote 0 tsv files to out\n"

"""`speechmill label`. The audio is real, since only speech is labelled; the words are nonsense."""

import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from typer.testing import CliRunner

from speechmill.audio.reader import AudioReader, read_file
from speechmill.base.errors import UserError
from speechmill.cli.main import app
from speechmill.corpus.opening import open_source
from speechmill.corpus.settings import CorpusSettings
from speechmill.curation.label import command as labelling
from speechmill.curation.label import recordings
from speechmill.inference import blocks
from speechmill.modeling import recogniser
from tests.audio.test_silence import music
from tests.curation.commands import command, contents, use_model, written
from tests.files import same_size_and_time
from tests.inference.tones import RATE, ToneModel, say

pytestmark = pytest.mark.slow


class AnySound(ToneModel):
    hears_any_sound = False

    def _frames(self, waveform):
        return super()._frames(50 * waveform)


@pytest.fixture
def clips(real_data, tmp_path, monkeypatch):
    use_model(AnySound(), tmp_path, monkeypatch)
    Path("raw").mkdir()
    paths = sorted(real_data.glob("librispeech/**/*.flac"), key=lambda path: path.stat().st_size)
    return [Path(shutil.copy(path, f"raw/{n}.flac")) for n, path in enumerate(paths[5:8])]


def audio_by_id(source):
    settings, reader = CorpusSettings(sources=[source], workers=1), AudioReader(RATE)
    with open_source(settings, source, Path.cwd(), Path("scratch"), needs_text=False) as opened:
        rows = opened.corpus.utterances(range(len(opened.corpus)))
        return {row.sample_id: reader.read(*row.clip) for row in rows}


def test_speech_gets_a_row_and_all_else_a_reason(clips, real_data):
    soundfile.write("raw/silent.wav", np.zeros(2 * RATE), RATE)
    shutil.copy(real_data / "noise/1-17367-A.ogg", "raw/rain.ogg")
    Path("raw/broken.wav").write_text("not audio")
    rows, left_out = command("label", "raw")
    assert [(r["sample_id"], r["language"], r["split"]) for r in rows] == [
        (name, "en", "train") for name in "012"
    ]
    assert all(row["transcript"] and 0 < row["confidence"] <= 1 for row in rows)
    reasons = {row["sample_id"]: row["reason"] for row in left_out}
    assert reasons == {"broken": "unsupported_audio", "rain": "no_speech", "silent": "no_speech"}
    np.testing.assert_array_equal(audio_by_id("out")["1"], read_file(clips[1], RATE))

    with pytest.raises(UserError, match="out is inside the source"):
        command("label", ".")


def test_a_long_recording_is_cut_at_its_pauses_and_no_speech_is_lost(clips, monkeypatch):
    for module in (blocks, recordings):
        monkeypatch.setattr(module, "BLOCK_S", 24)
    speech = [read_file(clip, RATE) for clip in clips] * 3
    whole = np.concatenate([np.pad(clip, (0, 4 * RATE)) for clip in speech])
    soundfile.write("talk.wav", whole, RATE)
    rows, left_out = command("label", "talk.wav", "--language", "hi", "--max-seconds", "8")
    assert not left_out and [row["language"] for row in rows] == ["hi"] * 9
    cut = audio_by_id("out")
    energies = [np.square(cut[row["sample_id"]]).sum() for row in rows]
    assert energies == pytest.approx([np.square(clip).sum() for clip in speech], rel=0.01)


def test_music_in_a_recording_is_named_and_a_doubtful_label_is_not_kept(clips, monkeypatch):
    speech = read_file(clips[0], RATE)
    soundfile.write("talk.wav", np.concatenate([music(8), speech]), RATE)
    words = ["label", "talk.wav", "--language", "en", "--max-seconds", "8"]
    (row,), (left_out,) = command(*words)
    assert row["start_s"] > 7 and (left_out["reason"], left_out["start_s"]) == ("no_speech", 0)

    sure = AnySound._frames
    monkeypatch.setattr(AnySound, "_frames", lambda *given: sure(*given) - 0.5)
    with pytest.raises(UserError, match="1 low_confidence"):
        command(*words)


@pytest.mark.parametrize("form", ["tar", "embedded"])
def test_the_labels_lead_to_packed_audio_and_test_rows_keep_their_text(clips, real_data, form):
    if form == "tar":
        rows = pq.read_table(real_data / "speechocean/manifest.parquet").to_pylist()[:3]
        rows = [r | {"tar_path": str(real_data / "speechocean" / r["tar_path"])} for r in rows]
    else:
        rows = [
            {"id": clip.stem, "audio": {"bytes": clip.read_bytes(), "path": clip.name}}
            for clip in clips
        ]
    given = [("train", "old words"), ("test", "true words"), ("train", "")]
    rows = [r | {"split": s, "transcript": t} for r, (s, t) in zip(rows, given, strict=True)]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    before = audio_by_id("rows.parquet")
    first, test, last = command("label", "rows.parquet", "--language", "en")[0]
    assert (test["split"], test["transcript"], test["confidence"]) == ("test", "true words", 1)
    assert (first["labelled_by"], test["labelled_by"]) == ("model", None)
    assert first["transcript"] not in ("", "old words") and last["transcript"]
    np.testing.assert_equal(audio_by_id(shutil.move("out", "moved")), before)


def embed(clips, *splits):
    rows = [
        {"id": clip.stem, "audio": {"bytes": clip.read_bytes(), "path": clip.name}, "split": split}
        for clip, split in zip(clips, splits or ["train"] * len(clips), strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    return "rows.parquet"


@pytest.mark.parametrize("mistake", [("--language", "de"), ("--min-confidence", "1")])
def test_a_failed_run_leaves_the_earlier_labels_as_they_were(clips, monkeypatch, mistake):
    monkeypatch.setattr(AnySound, "languages", ("en",), raising=False)
    command("label", embed(clips), "--language", "en")
    Path("out/_audio/mine.txt").write_text("mine")
    before = contents("out")
    with pytest.raises(UserError, match=r"Left out: 3 \w+\. The earlier result in out is kept"):
        command("label", "rows.parquet", *mistake)
    assert contents("out") == before


def test_new_labels_remove_the_earlier_audio_only_if_it_is_ours_and_no_row_needs_it(clips):
    command("label", embed(clips), "--language", "en")
    (first,) = Path("out/_audio").iterdir()
    (mine := Path("out/_audio/0123456789abcdef.tar")).write_text("mine")
    command("label", embed(clips[:2]), "--language", "en")
    assert mine.read_text() == "mine" and not first.exists()

    audio = audio_by_id("out")
    command("label", shutil.copy("out/manifest.parquet", "out/_earlier.parquet"))
    np.testing.assert_equal(audio_by_id("out"), audio)


def test_every_file_of_a_folder_is_labelled_or_named(clips):
    names = ["അവന്\u200d", "no\u00a0break", "a\u200cb"]
    for clip, name in zip(clips, names, strict=True):
        clip.rename(clip.with_stem(name))
    Path("raw/notes.xyz").write_text("mine")
    words = ["label", "model", "raw", "--recipe", "tones", "--out", "out"]
    assert "notes.xyz" in CliRunner().invoke(app, words, catch_exceptions=False).output
    assert {Path(row["audio_path"]).stem for row in written()[0]} == {*names}


def test_a_dev_or_test_row_with_no_text_gets_no_label(clips):
    rows, left_out = command("label", embed(clips, "train", "dev", "test"), "--language", "en")
    assert [(row["sample_id"], row["split"]) for row in rows] == [("0", "train")]
    assert [row["reason"] for row in left_out] == ["no_reference"] * 2


@pytest.mark.parametrize("form", ["loose", "embedded"])
def test_a_killed_run_labels_replaced_audio_again_and_no_other(clips, monkeypatch, form):
    speech = read_file(clips[0], RATE)
    for clip in clips:
        clip.unlink()
    paths = [Path(f"raw/{n}.wav") for n in range(3)]
    for path, samples in zip(paths, (0 * speech, speech, speech[::-1]), strict=True):
        soundfile.write(path, samples, RATE)
    words = ["raw" if form == "loose" else embed(paths), "--batch-seconds", "1"]

    def killed():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(labelling, "new_source", lambda *_: 1 / 0)
            command("label", *words)
        return {part: part.stat().st_mtime_ns for part in Path("out").rglob("part-*")}

    assert killed() == killed()
    with same_size_and_time(paths[0]):
        soundfile.write(paths[0], speech, RATE)
    embed(paths)
    rows, _ = command("label", *words)
    assert rows[0]["sample_id"] == "0" and rows[0]["transcript"] == rows[1]["transcript"]


def test_digits_stay_only_where_they_were_read_in_the_usual_way(tmp_path, monkeypatch):
    class Digits(ToneModel):
        def decode_frames(self, clips, *_):
            return [re.sub("t.+n", "2287", text) for text in super().decode_frames(clips, ["en"])]

    use_model(Digits(), tmp_path, monkeypatch)
    monkeypatch.setattr(recogniser, "_RETRIES", 0)  # It cannot time digits, so they seem a gap.
    Path("raw").mkdir()
    for name, number in enumerate(("two two eight seven", "two thousand two hundred eighty seven")):
        soundfile.write(f"raw/{name}.wav", say(f"a {number}"), RATE)
    rows, left_out = command("label", "raw", "--language", "en", "--min-confidence", "0")
    assert [row["transcript"] for row in [*rows, *left_out]] == ["a two two eight seven", "a 2287"]

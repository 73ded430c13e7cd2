"""`speechmill audit`, outside any project."""

import json
import random
import signal
import subprocess
import time
from contextlib import chdir

import numpy as np
import polars as pl
import pytest
import soundfile
import soxr
from typer.testing import CliRunner

from speechmill.audio.reader import AudioReader
from speechmill.base.errors import UserError
from speechmill.cli.main import app
from speechmill.corpus.opening import open_source
from speechmill.corpus.settings import CorpusSettings
from tests.curation.commands import contents

pytestmark = pytest.mark.slow
STOCK = "facebook/wav2vec2-base-960h"
RATE = 16_000


def audit(folder, model, source, *options):
    words = ["audit", str(model), str(source), "--out", "out", *options]
    with chdir(folder):
        output = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    return pl.read_parquet(folder / "out/audit.parquet"), output


def write_source(folder, clips):
    """`clips` has each id's samples and text."""
    with (folder / "m.jsonl").open("w") as manifest:
        for key, (samples, text) in clips.items():
            soundfile.write(folder / f"{key}.wav", samples, RATE)
            print(json.dumps({"id": key, "path": f"{key}.wav", "text": text}), file=manifest)
    return folder / "m.jsonl"


@pytest.fixture
def speech(real_data, tmp_path):
    """The shortest sentences of read English that have eight words, with their texts."""
    settings = CorpusSettings(sources=[{"path": "librispeech", "language": "en"}], workers=1)
    with open_source(settings, "speech", real_data, tmp_path / "scratch") as source:
        found = source.corpus.utterances(range(len(source.corpus)))
    found = sorted((u for u in found if len(u.transcript.split()) >= 8), key=lambda u: u.duration_s)
    return [(AudioReader(RATE).read(*u.clip), u.transcript) for u in found[:14]]


def test_whisper_finds_fluent_wrong_texts(speech, tmp_path):
    clips = {f"right-{n}": speech[n] for n in range(2, 10)}
    clips |= {f"wrong-{n}": (speech[n][0], speech[n + 10][1]) for n in range(2)}
    source = write_source(tmp_path, clips)
    rows, _ = audit(tmp_path, "openai/whisper-tiny", source, "--language", "en")
    assert sorted(rows.filter("flagged")["sample_id"]) == ["wrong-0", "wrong-1"]


def test_each_fault_in_real_speech_gets_its_reason_and_no_right_row_is_flagged(speech, tmp_path):
    sound, texts = zip(*speech, strict=True)
    words = [text.split() for text in texts]
    clips = {f"right-{n}": speech[n] for n in range(6, 14)} | {
        "other_text": (sound[0], texts[7]),
        "words_missing": (sound[1], " ".join(words[1][: len(words[1]) // 2])),
        "words_added": (sound[2], " ".join([*words[2][:4], "under green bridges", *words[2][4:]])),
        "wrong_language": (sound[3], "आज मौसम बहुत अच्छा है"),
        "clipped": ((8 * sound[4] / np.abs(sound[4]).max()).clip(-1, 1) / 2, texts[4]),
        "duplicate_audio": (
            soxr.resample(soxr.resample(sound[6], RATE, 11_025), 11_025, RATE) / 2,
            texts[6].rpartition(" ")[0] + " ah",
        ),
        "empty_transcript": (sound[5], " "),
        "no_speech": (np.zeros(RATE), "good morning"),
        "no_speech-noise": (np.random.default_rng(0).normal(0, 0.1, 2 * RATE), "good evening all"),
        "unsupported_audio": (sound[5], "never heard"),
    }
    source = write_source(tmp_path, clips)
    (tmp_path / "unsupported_audio.wav").write_bytes(b"no audio at all" * 20)

    rows, output = audit(tmp_path, STOCK, source, "--language", "en")

    expected = {key: None if "right" in key else key.partition("-")[0] for key in clips}
    assert dict(rows["sample_id", "reason"].rows()) == expected and len(rows) == len(clips)
    assert rows["flagged"].equals(rows["reason"].is_not_null())
    flagged, right = rows.filter("flagged"), rows.filter(flagged=False)
    assert flagged["suspicion"].min() > right["suspicion"].max()
    assert rows["duplicate_of"].drop_nulls().to_list() == ["right-6"]
    assert rows.filter(sample_id="no_speech")["hypothesis"].item() == ""
    assert output.startswith("Flagged 10 of 18 rows")
    assert (tmp_path / "out/review.html").read_text().count("data:audio/mpeg") == 16


def test_a_model_that_hears_nothing_flags_no_text_and_says_so(judge, trained, tmp_path):
    rows, output = audit(tmp_path, judge, trained.root / "demo/small.parquet")
    copy = rows.filter("flagged")  # The demo says "eight" twice with one recording.
    assert len(rows) == 32 and copy["reason", "transcript"].rows() == [("duplicate_audio", "eight")]
    assert "too weak in en" in output and "too weak in hi" in output
    assert {file.name for file in tmp_path.rglob("*")} == {
        *("out", "audit.parquet", "audit.json", "review.html")
    }


def test_mistakes_get_a_message_and_cost_no_file(judge, tmp_path):
    source = write_source(tmp_path, {"a": (np.random.default_rng(0).normal(0, 0.1, RATE), "tag")})
    with pytest.raises(UserError, match=r"cannot write these transcripts \(de\)"):
        audit(tmp_path, judge, source, "--language", "de")
    with pytest.raises(UserError, match="threshold"):
        audit(tmp_path, judge, source, "--threshold", "0")
    assert not (tmp_path / "out").exists()
    (tmp_path / "out").mkdir()
    (mine := tmp_path / "out/review.html").write_text("mine")
    with pytest.raises(UserError, match=r"review\.html is in the way"):
        audit(tmp_path, judge, source, "--language", "en")
    mine = mine.rename(mine.with_name("decisions.jsonl"))
    for _ in range(2):
        assert len(audit(tmp_path, judge, source, "--language", "en")[0]) == 1
    assert mine.read_text() == "mine"


def test_an_audit_that_fails_at_its_page_leaves_the_earlier_one(judge, tmp_path, monkeypatch):
    noise = np.random.default_rng(0).normal(0, 0.1, RATE)
    audit(tmp_path, judge, write_source(tmp_path, {"a": (noise, "one")}), "--language", "en")
    before = contents(tmp_path / "out")
    monkeypatch.setattr("speechmill.curation.audit.command.write_review", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        audit(tmp_path, judge, write_source(tmp_path, {"b": (noise, "two")}), "--language", "en")
    assert before.items() <= contents(tmp_path / "out").items()


@pytest.mark.cluster
def test_killed_at_random_and_on_two_ranks_it_gives_the_same_rows(judge, trained, run, tmp_path):
    source, options = trained.root / "demo/small.parquet", ["--batch-seconds", "1"]
    whole, _ = audit(tmp_path, judge, source, *options)
    command = ["speechmill", "audit", judge, source, "--out", out := tmp_path / "again", *options]
    with subprocess.Popen(command) as process:
        parts = random.randint(1, 12)
        while len([*out.glob("*/measures/*/*/part-*.parquet")]) < parts:
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (out / "audit.parquet").exists()

    assert "utterances were done before" in run(*command, "--processes", 2).stderr

    assert pl.read_parquet(out / "audit.parquet").equals(whole)
    assert whole["sample_id"].n_unique() == len(whole) == 32

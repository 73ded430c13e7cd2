"""Real processes: killed at random, and on two ranks."""

import glob
import os
import random
import subprocess
import time
from pathlib import Path

import pytest
import soundfile

import speechmill
from tests.curation.commands import sentences, written
from tests.inference.tones import RATE, say, tone_project

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("name", ["label", "align"])
def test_kills_and_two_ranks_give_the_rows_of_one_run(name, run, tmp_path):
    tone_project(tmp_path)
    if name == "label":
        (tmp_path / "raw").mkdir()
        for number, line in enumerate(sentences(120)):
            soundfile.write(tmp_path / f"raw/{number}.flac", say(line), RATE)
        inputs = ["raw", "--batch-seconds", "12"]
    else:
        said = sentences(270)
        soundfile.write(tmp_path / "talk.flac", say((" " * 9).join(said)), RATE)
        (tmp_path / "talk.txt").write_text("\n".join(said[::2]))
        inputs = ["talk.flac", "talk.txt", "--batch-seconds", "30"]
    words = ["speechmill", name, "model", *inputs, "--language", "en", "--recipe", "tones", "--out"]
    env = {"PYTHONPATH": str(Path(speechmill.__file__).parents[1])}
    run(*words, "whole", cwd=tmp_path, env=env)
    rows, _ = expected = written(tmp_path / "whole")
    assert len({row["sample_id"] for row in rows}) == len(rows) > 30

    killed = tmp_path / "killed"

    def parts():
        # Unlike `Path.glob`, it passes over a folder that is removed meanwhile.
        return len(glob.glob(".*/*/parts-*/*/*.parquet", root_dir=killed))  # noqa: PTH207

    for _ in range(2):
        done, deadline = parts(), time.monotonic() + 300
        with subprocess.Popen([*words, "killed"], cwd=tmp_path, env=os.environ | env) as process:
            while parts() == done:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            time.sleep(random.uniform(0, 0.3))
            process.kill()
    assert "were done before" in run(*words, "killed", cwd=tmp_path, env=env).stderr
    run(*words, "ranks", "--processes", "2", cwd=tmp_path, env=env)
    for out in (killed, tmp_path / "ranks"):
        assert written(out) == expected
        assert sorted(file.name for file in out.iterdir()) == [
            "_rejected.jsonl",
            "manifest.parquet",
        ]

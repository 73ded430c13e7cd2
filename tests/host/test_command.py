"""`speechmill host` as a process, in a project, with a model that the pipeline trained."""

import os
import re
import signal
import subprocess
from contextlib import chdir

import httpx
import pytest
from huggingface_hub import ModelCard

import speechmill
from speechmill.audio.reader import AudioReader
from speechmill.base.files import read_json
from speechmill.params.config import load_params
from speechmill.release.publish import publish
from speechmill.release.store import open_store
from speechmill.reporting.lineage import describe_lineage
from tests.host.servers import client_of, recording

pytestmark = pytest.mark.slow


def test_an_entry_is_served_from_its_live_release_with_the_key_in_env_file(trained, tmp_path):
    project = trained.copy(tmp_path / "project")
    root, export = project.root, project.root / "data/models/cohere"
    project.set("publish.license", {"cohere": "cc-by-4.0"})
    with chdir(root):
        lineage = describe_lineage(load_params(), "cohere")
        row = speechmill.read_corpus(split="train").row(0, named=True)
    version = publish(
        open_store("data/releases", root), "cohere", export, metrics={}, lineage=lineage
    ).live
    card = ModelCard.load(root / "data/releases/cohere" / version / "README.md").data
    assert (card.license, card.library_name, card.base_model) == ("cc-by-4.0", "transformers", None)
    assert card.language == read_json(export / "speechmill.json")["languages"]

    samples = AudioReader(16_000).read(row["audio_path"], row["audio_offset"], row["audio_size"])
    (clip := tmp_path / "clip.wav").write_bytes(recording(samples))
    (root / ".env").write_text("SPEECHMILL_HOST_KEY=open-sesame\n")
    (root / "cohere").mkdir()  # A folder of the entry's name does not hide the release.
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = ["speechmill", "host", "cohere", "--port", "0"]
    with subprocess.Popen(command, cwd=root, env=env, **output) as process:
        try:
            line = process.stdout.readline()
            found = re.fullmatch(rf"cohere {version} is at (http://127.0.0.1:\d+)\n", line)
            assert found, line or process.stderr.read()
            assert httpx.get(f"{found[1]}/v1/models", trust_env=False).status_code == 401
            with client_of(found[1], "open-sesame") as client:
                answer = client.audio.transcriptions.create(model="cohere", file=clip)
            process.send_signal(signal.SIGINT)
            log = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (answer.text, answer.version) == (speechmill.load(export).transcribe(clip), version)
    assert process.returncode == 0 and "Traceback" not in log and "sesame" not in log

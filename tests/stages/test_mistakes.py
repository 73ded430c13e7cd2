"""A user's mistake gives one message, from the first stage that can know of it."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet as pq
import pytest


def message(project, capsys, *stages):
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit:
        project.run_stages(*stages)
    assert exit.value.code == 2
    said = capsys.readouterr().err
    assert said.startswith("error: ") and said.count("error: ") == 1
    return said


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("corpus.sources", [{"path": "nowhere.parquet"}], "nowhere.parquet"),
        ("models.cohere.train.stpes", 3, 'unknown key "stpes"; did you mean "steps"?'),
        (
            "corpus.sources",
            [{"path": "demo/small.parquet", "language": "hindii"}],
            'unknown language "hindii"; did you mean "hi"?',
        ),
        ("publish.url", "s3://bucket/prefix", "R2_ENDPOINT_URL"),
        ("models.cohere.pretrained", "data/nothing", "neither a folder nor a hub id"),
        ("models.cohere.train.resume_from", "demo", "demo is not a checkpoint"),
    ],
)
def test_inventory_names_the_mistake(new_project, capsys, key, value, expected):
    assert expected in message(new_project.set(key, value), capsys, "inventory")


def test_an_empty_corpus_stops_before_indexing(new_project, capsys):
    manifest = new_project.root / "demo/small.parquet"
    pq.write_table(pq.read_table(manifest).slice(0, 0), manifest)
    assert "no rows" in message(new_project, capsys, "inventory", "clean")


def test_a_corpus_without_usable_rows_leaves_its_rejects_to_read(new_project, capsys):
    for tar in (new_project.root / "demo").glob("*.tar"):
        tar.unlink()
    said = message(new_project, capsys, "inventory", "clean", "index")
    assert "missing_audio" in said and "data/corpus-refused/report.html" in said
    assert len(pq.read_table(new_project.root / "data/corpus-refused/rejected")) == 32


def test_a_stage_refuses_params_that_changed_after_the_inventory(new_project, capsys):
    new_project.run_stages("inventory").set("corpus.wrong_script", "keep")
    assert "Run `dvc repro clean`" in message(new_project, capsys, "clean")


class GatedHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("reachable", [True, False])
def test_a_gated_or_unreachable_hub_model_is_known_at_the_inventory(
    new_project, tmp_path, reachable
):
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        if reachable:
            threading.Thread(target=hub.serve_forever, daemon=True).start()
        else:
            hub.server_close()
        new_project.set("models.cohere", {"recipe": "cohere", "preset": "full"})
        (said,) = new_project.command(
            "python", "stages/inventory.py", env=env, fails=True
        ).splitlines()
        if reachable:
            hub.shutdown()
    assert "models.cohere.pretrained: CohereLabs/cohere-transcribe-03-2026" in said
    assert ("is gated" if reachable else "could not be fetched") in said


@pytest.mark.slow
def test_a_mistake_under_dvc_loses_no_result(new_project):
    assert new_project.repro("index") == ["label", "clean", "index"]
    new_project.set("corpus.max_duraton_s", 3)
    assert 'did you mean "max_duration_s"' in new_project.command("dvc", "repro", fails=True)
    assert list((new_project.root / "data/corpus/kept").iterdir())


@pytest.mark.slow
def test_wrong_storage_is_reported_before_training_starts(project, s3, capsys):
    project.set("publish.url", "s3://no-such-bucket/models").run_stages("inventory")
    capsys.readouterr()
    with pytest.raises(SystemExit):
        project.run_stages("train")
    assert "no-such-bucket" in capsys.readouterr().err
    assert not (project.root / "data/runs").exists()

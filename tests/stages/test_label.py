"""The `label` stage, with a model that reads tones."""

import json
import random
import shutil
import subprocess
import sys
import time
from contextlib import chdir

import numpy as np
import polars as pl
import pytest
import soundfile

from speechmill.base.errors import UserError
from speechmill.modeling.exports import ExportInfo
from speechmill.modeling.opening import StoredModel
from speechmill.modeling.recogniser import Recogniser
from speechmill.params.config import load_params
from tests.buckets.conftest import bucket, s3  # noqa: F401
from tests.curation.commands import contents, sentences
from tests.files import same_size_and_time
from tests.inference.tones import RATE, ToneModel, say, tone_project
from tests.projects import Project

pytestmark = pytest.mark.slow
STAGES = ("inventory", "label", "clean", "index")


class Labelling(Project):
    """Its second source is `raw/`, labelled by `model/`."""

    def label(self, source=(), **keys):
        raw = {"path": "raw", "language": "en", "label": {"model": "model", **keys}, **dict(source)}
        corpus = {"sources": ["demo/small.parquet", raw], "workers": 1}
        return self.set("corpus", corpus)

    def record(self, name, *lines):
        (file := self.root / "raw" / name).parent.mkdir(exist_ok=True)
        soundfile.write(file, say((" " * 9).join(lines)), RATE)
        return file

    def heard(self):
        """Runs the stage, and counts the pieces that a model was given."""
        self.model.batches.clear()
        self.run_stages(*STAGES[:2])
        return sum(self.model.batches)

    def labels(self):
        return pl.read_parquet(self.root / "data/source-labels/1/manifest.parquet")

    def left_out(self):
        lines = (self.root / "data/source-labels/1/_rejected.jsonl").read_text().splitlines()
        return {row["sample_id"]: row["reason"] for row in map(json.loads, lines)}

    def corpus(self):
        kept = pl.read_parquet(self.run_stages(*STAGES).root / "data/corpus/kept")
        return kept.filter(~pl.col("audio_path").str.starts_with("demo/"))


@pytest.fixture
def project(new_project, monkeypatch):
    project, root = Labelling(new_project.root), new_project.root
    own = {name: (root / name).read_bytes() for name in ("params.yaml", "dvc.yaml")}
    tone_project(root)
    for name, text in own.items():
        (root / name).write_bytes(text)
    ExportInfo("tones", "run", "data", 1, ["en"]).save(root / "model")
    project.model = ToneModel()
    monkeypatch.setattr(StoredModel, "network", lambda *_: project.model)
    return project.label()


def test_a_model_hears_only_what_is_new_to_it(project):
    for number, line in enumerate(said := sentences(100)):
        project.record(f"{number:03}.flac", line)
    assert project.heard() == 100 and project.labels()["transcript"].to_list() == said
    before = project.labels()

    project.record("new.flac", "one more recording")
    assert project.heard() == 1 and project.labels().head(100).equals(before)
    project.record("007.flac", "other words")
    (project.root / "raw/008.flac").rename(project.root / "raw/moved.flac")
    (project.root / "raw/009.flac").unlink()
    assert project.heard() == 1
    texts = dict(project.labels().select("sample_id", "transcript").rows())
    assert (texts["007"], texts["moved"], len(texts)) == ("other words", said[8], 100)

    shutil.rmtree(project.root / "data/cache")  # As in a new clone, after `dvc pull`.
    assert project.label(min_confidence=1.0).heard() == 0 and project.labels().is_empty()
    assert set(project.left_out().values()) == {"low_confidence"} and project.corpus().is_empty()
    project.set("models.cohere.evaluate.batch_seconds", 7)
    assert project.label({"filter": {"confidence": {"min": 0.5}}}).heard() == 0
    assert len(project.corpus()) == 100

    with same_size_and_time(config := project.root / "model/config.json"):
        config.write_text("[]")
    assert project.heard() == 100


def test_an_edit_that_sampling_misses_is_labelled_again(project, monkeypatch):
    monkeypatch.setattr("speechmill.audio.identity._PIECE_BYTES", 64)
    file = project.record("talk.wav", *sentences(12))
    assert file.stat().st_size > 1 << 20 and project.heard() and not project.heard()
    with same_size_and_time(file), file.open("r+b") as data:
        data.seek(5000)
        data.write(bytes(20_000))
    assert project.heard()


def test_a_text_beside_a_recording_is_aligned_and_the_report_accounts_for_every_hour(project):
    said = [line.capitalize() + "." for line in sentences(40)]
    plain = [line.lower().rstrip(".") for line in said]
    for number, name in enumerate(("talk", "film", "bare", "empty")):
        project.record(f"{name}.flac", *plain[10 * number : 10 * number + 10])
    unsaid = sentences(500, seed=1)  # They make it too long for a row's transcript.
    (project.root / "raw/talk.txt").write_text("\n".join([*said[:10], *unsaid]))
    cues = (f"00:{n:02}.000 --> 00:{n:02}.900\n{line}\n" for n, line in enumerate(said[10:20]))
    (project.root / "raw/film.en.vtt").write_text("\n".join(["WEBVTT\n", *cues]))
    (project.root / "raw/bare.hi.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nएक")
    (project.root / "raw/empty.txt").write_text("...")
    (project.root / "raw/broken.wav").write_text("not audio")
    soundfile.write(project.root / "raw/silent.flac", np.zeros(36 * RATE), RATE)

    rows = project.corpus()
    assert rows.filter(pl.col("labelled_by").is_null())["transcript"].to_list() == [
        *said[10:20],
        *said[:10],
    ]
    labelled = rows.filter(labelled_by="model")
    assert " ".join(labelled["transcript"]).lower().replace(".", "") == " ".join(plain[20:30])
    assert set(labelled["split"]) == {"train"} and labelled["duration_s"].max() <= 15
    reasons = project.left_out()
    assert [reasons[name] for name in ("broken", "empty", "silent", "talk")] == [
        *("unsupported_audio", "unusable_text", "no_speech", "not_said")
    ]

    report = json.loads((project.root / "data/corpus/report.json").read_text())
    (hours,) = report["labels"]
    seconds = sum(soundfile.info(file).duration for file in project.root.glob("raw/*.flac"))
    lost = sum(reason["hours"] for reason in hours["left_out"].values())
    assert hours["hours_in"] == pytest.approx(seconds / 3600, abs=1e-6)
    assert hours["hours_kept"] == pytest.approx(rows["duration_s"].sum() / 3600, abs=1e-5)
    assert hours["hours_kept"] + lost == pytest.approx(hours["hours_in"], abs=1e-5)
    assert hours["left_out"]["no_speech"] == {"hours": 0.01, "rows": 1}
    assert "Kept: aligned" in (project.root / "data/corpus/report.html").read_text()

    inputs = (project.root / "data/inventory/label.json").read_bytes()
    film = project.root / "raw/film.en.vtt"
    film.write_text(film.read_text().replace(said[12], said[12].upper()))
    project.label(min_confidence=0.5).heard()
    assert said[12].upper() in project.labels()["transcript"]
    assert not project.label().heard()
    assert inputs != (project.root / "data/inventory/label.json").read_bytes()


def test_a_label_is_never_a_reference_and_never_replaces_a_transcript(project):
    lines, rows = sentences(30), []
    for number, line in enumerate(lines):
        project.record(f"{number}.flac", line)
        rows.append({"id": f"n{number}", "path": f"{number}.flac", "text": "", "split": ""})
    rows[0] |= {"split": "test"}
    rows[1] |= {"split": "test", "text": "true words", "start": 0.0, "end": 0.6}
    rows[2] |= {"split": "train", "text": "other true words"}
    rows[3] |= {"path": "1.flac", "start": 0.6, "end": 1.2}  # Of that test recording.
    (project.root / "raw/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shutil.copy(project.root / "raw/4.flac", project.root / "demo/copy.flac")
    copy = {"path": "copy.flac", "text": lines[4], "language": "en", "split": "test"}
    (project.root / "demo/copy.jsonl").write_text(json.dumps(copy))
    raw = {"path": "raw", "language": "en", "label": "model"}
    project.set("corpus.sources", ["demo/copy.jsonl", raw]).set("corpus.dev_share", 0.4)
    kept = project.corpus()
    assert project.left_out() == {"n0": "no_reference", "n3": "held_out_speaker"}
    assert kept.head(2).select("transcript", "split", "labelled_by").rows() == [
        ("true words", "test", None),
        ("other true words", "train", None),
    ]
    assert kept[2:]["sample_id"].to_list() == [f"n{number}" for number in range(5, 30)]
    assert kept[2:].select("split", "labelled_by").unique().rows() == [("train", "model")]


def test_a_second_model_must_agree(project, monkeypatch):
    class Second(ToneModel):
        def decode_frames(self, *given):
            texts = super().decode_frames(*given)
            return [f"{t.upper().replace('TWENTY', '20').replace('CAT', 'DOG')}!" for t in texts]

    shutil.copytree(project.root / "model", project.root / "second")
    models = {"model": project.model, "second": (second := Second())}
    monkeypatch.setattr(StoredModel, "network", lambda model, *_: models[model.folder.name])
    project.record("same.flac", "twenty birds sang")
    project.record("other.flac", "the cat sat")
    assert project.heard() == 2
    assert project.label(agree_with="second").heard() == 0 and sum(second.batches) == 2
    assert project.left_out() == {"other": "disagreement"} and len(project.labels()) == 1
    assert project.label(agree_with="second", max_disagreement=0.3).heard() == 0
    assert len(project.labels()) == sum(second.batches) == 2


def test_terms_reach_the_search_and_another_list_labels_again(project, monkeypatch):
    given = []
    monkeypatch.setattr(Recogniser, "with_terms", lambda model, terms: given.append(terms) or model)
    project.record("talk.flac", "some words")
    inputs = []
    for terms, heard in (("Kochi", 1), ("Kochi\n\n", 0), ("Kollam", 1)):
        (project.root / "terms.txt").write_text(terms)
        assert project.label(terms="terms.txt").heard() == heard
        inputs.append((project.root / "data/inventory/label.json").read_text())
    assert [*filter(None, given)] == [("Kochi",), ("Kollam",)]
    assert inputs[0] == inputs[1] != inputs[2]


def test_folders_may_share_names_and_embedded_audio_is_copied(project):
    file = project.record("1.flac", "some words")
    audio = {"bytes": project.record("2.flac", "more words").read_bytes(), "path": "1.flac"}
    (project.root / "raw/2.flac").unlink()
    pl.DataFrame([{"id": "1", "audio": audio}]).write_parquet(project.root / "inside.parquet")
    both = [{"path": path, "label": "model"} for path in ("raw", "inside.parquet")]
    kept = project.set("corpus.sources", both).corpus()
    assert kept.select("transcript", "language").rows() == [
        ("some words", "en"),
        ("more words", "en"),
    ]
    assert project.root / kept["audio_path"][0] == file
    assert kept["audio_path"][1].startswith("data/source-labels/1/_audio/") and not project.heard()


def test_recordings_in_a_bucket(project, bucket):  # noqa: F811
    said = sentences(10)
    project.record("talk.flac", *said[:9]).with_suffix(".txt").write_text("\n".join(said[:9]))
    project.record("clip.flac", said[9])
    project.heard()
    bucket.upload(project.root / "raw", "raw")
    assert project.label({"path": f"{bucket.url}/raw"}).heard() == 0  # The same audio, moved.
    bucket.put("raw/new.flac", project.record("new.flac", "more words").read_bytes())
    assert project.heard() == 1
    kept = project.corpus()
    assert kept["transcript"].to_list() == [said[9], "more words", *said[:9]]
    assert kept["audio_path"][0] == f"{bucket.url}/raw/clip.flac"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "cohere"}, r"sources\.1\.label\.model: cohere trains on these labels"),
        ({"agree_with": "data/converted/cohere/ct2"}, "agree_with: cohere trains on these labels"),
        ({"ranks_of": "coher"}, 'ranks_of: there is no model "coher"; did you mean "cohere"'),
        ({"min_confidence": 60}, "min_confidence"),
    ],
)
def test_a_mistake_is_named(project, keys, message):
    with pytest.raises(UserError, match=message):
        load_params(project.label(**keys).root)


def test_a_test_set_cannot_be_labelled(project):
    project.set("corpus.test_sets.own", {"path": "raw", "label": "model"})
    with pytest.raises(UserError, match="labels are never references"):
        load_params(project.root)


@pytest.mark.cluster
def test_kills_and_two_ranks_give_the_same_files(project, tmp_path):
    for number, line in enumerate(sentences(80)):
        project.record(f"{number}.flac", line)
    project.set("models.cohere.evaluate.batch_seconds", 12)
    killed, ranks = (project.copy(tmp_path / name) for name in ("killed", "ranks"))
    project.heard()

    def parts():
        return len([*killed.root.glob("data/cache/labelling/1/scratch/labelling/*/*/*.parquet")])

    script = sys.executable, "stages/label.py"
    killed.run_stages("inventory")
    for _ in range(2):
        done, deadline = parts(), time.monotonic() + 300
        with killed.start(*script) as process:
            while parts() == done:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            time.sleep(random.uniform(0, 0.3))
            process.kill()
    assert "were done before" in killed.command(*script)
    ranks.set_train(processes=2, micro_batches=2).run_stages("inventory").command(*script)
    with chdir(project.root):
        expected = contents("data/source-labels")
    for other in (killed, ranks):
        with chdir(other.root):
            assert contents("data/source-labels") == expected


@pytest.mark.cluster
def test_a_queued_experiment_shares_the_projects_labels(project):
    project.record("old.flac", "some words")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    assert project.repro("label") == ["label"]
    subprocess.run([*git, "add", "params.yaml", "dvc.lock", "models"], cwd=project.root, check=True)
    subprocess.run([*git, "commit", "-qm", "Label"], cwd=project.root, check=True)
    project.record("new.flac", "more words")
    project.command("dvc", "exp", "run", "--queue", "-n", "more", "label")
    project.command("dvc", "exp", "run", "--run-all")
    assert project.heard() == 0
    assert project.labels().select("audio_path", "transcript").rows() == [
        ("raw/new.flac", "more words"),
        ("raw/old.flac", "some words"),
    ]

"""What re-runs and what does not, through real DVC. One project goes through all the tests."""

import hashlib
import json
import shutil
from contextlib import chdir

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from speechmill.base.paths import template
from speechmill.base.versions import STAGE_VERSIONS
from speechmill.project.status import describe_project
from tests.projects import Project, copy_library

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dvc")]
FROM_TRAIN = ["train@cohere", "evaluate@cohere", "convert@cohere", "publish@cohere"]


@pytest.fixture(scope="module")
def reproduced(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("dvc") / "project")
    # After 8 steps, which model is the better is chance. The gate has tests of its own.
    ran = project.set("publish.gate.require", "nothing").repro()
    assert [stage.split("@")[0] for stage in ran][:3] == ["label", "clean", "index"]
    assert len(ran) == 13
    return project


@pytest.fixture
def project(reproduced, tmp_path):
    return reproduced.copy(tmp_path / "moved")


def live_release(project):
    releases = project.root / "data/releases/cohere"
    return releases / json.loads((releases / "latest.json").read_text())["version"]


def test_the_outputs_are_where_the_contract_says(reproduced):
    root = reproduced.root
    kept = pq.read_table(root / "data/corpus/kept")
    assert {"sample_id", "language", "transcript", "duration_s", "split"} <= set(kept.column_names)
    report = json.loads((root / "data/corpus/report.json").read_text())
    assert (report["rows_in"], report["kept"], report["rejected"]) == (32, 32, 0)
    assert len(list(root.glob("data/runs/cohere/*/step-8"))) == 1
    metrics = json.loads((root / "metrics/cohere.json").read_text())
    assert metrics["languages"].keys() == {"hi", "en"}
    assert metrics["wer"] == metrics["errors"] / metrics["words"]
    release = live_release(reproduced)
    files = json.loads((release / "manifest.json").read_text())["files"]
    assert files.keys() == {"README.md", *(f.name for f in (root / "data/models/cohere").iterdir())}
    for name, sha256 in files.items():
        assert hashlib.sha256((release / name).read_bytes()).hexdigest() == sha256


def test_one_mlflow_run_holds_params_curves_scores_commit_and_data(reproduced):
    assert reproduced.mlflow("select status from runs") == [("FINISHED",)]
    params, tags = (
        dict(reproduced.mlflow(f"select key, value from {t}")) for t in ("params", "tags")
    )
    assert params["train.learning_rate"] == "0.002"
    assert (
        tags["mlflow.source.git.commit"] == reproduced.command("git", "rev-parse", "HEAD").strip()
    )
    export = json.loads((reproduced.root / "data/models/cohere/speechmill.json").read_text())
    assert tags["speechmill.data_fingerprint"] == export["data_fingerprint"]
    losses = reproduced.mlflow("select step from metrics where key = 'train/loss' order by step")
    assert losses == [(step,) for step in range(1, 9)]
    scores = json.loads((reproduced.root / "metrics/cohere.json").read_text())
    logged = dict(reproduced.mlflow("select key, value from metrics where key like 'test/%'"))
    assert logged["test/wer"] == scores["wer"]
    assert logged["test/cer/hi"] == scores["languages"]["hi"]["cer"]


def test_a_second_repro_runs_nothing_even_in_another_folder_or_with_other_logging(project):
    assert project.repro() == []
    assert project.set_train(log_every=2, processes=2).repro() == []


def test_a_project_without_an_audit_gets_no_warning_of_an_empty_folder(project):
    said = project.command("dvc", "repro", "--force", "--single-item", "bucket@cohere")
    assert "Running stage 'bucket@cohere'" in said and "is empty" not in said


def test_a_learning_rate_reruns_from_train_and_changing_it_back_restores_from_cache(project):
    first = live_release(project)
    weights = (first / "model.safetensors").read_bytes()
    assert project.set_train(learning_rate=0.001).repro() == FROM_TRAIN
    assert live_release(project) != first
    assert len(project.mlflow("select * from runs")) == 2

    project.command("rm", "-r", "data/runs")  # So that only DVC's cache can have the model.
    assert project.set_train(learning_rate=0.002).repro() == ["publish@cohere"]
    assert (project.root / "data/models/cohere/model.safetensors").read_bytes() == weights
    assert live_release(project) == first


def test_a_changed_transcript_reruns_from_clean(project):
    manifest = project.root / "demo/small.parquet"
    rows = pq.read_table(manifest).to_pylist()
    rows[0]["transcript"] += " एक"
    pq.write_table(pa.Table.from_pylist(rows), manifest)
    ran = project.repro()
    assert ran[:4] == ["clean", "index", "pin@cohere", "tokenizer@cohere"]
    assert ran[-4:] == FROM_TRAIN


def stale(project):
    with chdir(project.root):
        lines = describe_project().partition("\nStale\n")[2].partition("\n\n")[0].splitlines()
    return dict(line.split(maxsplit=1) for line in lines)


def test_a_comment_in_every_library_file_and_a_better_preset_make_nothing_stale(project, tmp_path):
    library, models = copy_library(tmp_path), tmp_path / "speechmill/template/models"
    models.unlink()
    shutil.copytree(template() / "models", models)
    for file in (tmp_path / "speechmill").rglob("*.py"):
        file.write_text(f"{file.read_text()}# A comment.\n")
    preset = models / "cohere/tiny.yaml"
    preset.write_text(preset.read_text().replace("ema_decay: 0.99", "ema_decay: 0.5"))
    assert project.repro(env=library) == []
    status = project.set("models.cohere.revision", 1).command("speechmill", "status", env=library)
    assert "train.ema_decay: 0.99 is now 0.5" in status


def test_a_raised_version_runs_only_that_stage_and_status_says_why(project, tmp_path, monkeypatch):
    library, raised = copy_library(tmp_path), STAGE_VERSIONS["lengths"] + 1
    with (tmp_path / "speechmill/base/versions.py").open("a") as code:
        code.write("\nSTAGE_VERSIONS['lengths'] += 1\n")
    monkeypatch.setitem(STAGE_VERSIONS, "lengths", raised)
    own = {stage: why for stage, why in stale(project).items() if not why.startswith("follows")}
    why = f"Speechmill has version {raised} of this stage; see CHANGELOG.md"
    assert own == {"lengths@cohere": why}
    assert project.repro(env=library) == ["lengths@cohere"]


def test_a_library_that_reads_differently_reads_the_corpus_again_unasked(project, tmp_path):
    library = copy_library(tmp_path)
    with (tmp_path / "speechmill/text/cleaning.py").open("a") as code:
        code.write("\nMARKUP = (*MARKUP, 'seven')\n")
    versions = tmp_path / "speechmill/base/versions.py"
    versions.write_text(
        versions.read_text().replace("READING_VERSION = ", "READING_VERSION = 1 + ")
    )

    def sevens():
        texts = pq.read_table(project.root / "data/corpus/kept")["transcript"].to_pylist()
        return sum("seven" in text for text in texts)

    assert sevens()
    assert project.repro("index", env=library) == ["clean", "index"] and not sevens()
    status = project.command("speechmill", "status", env=library)
    assert "starts over, because the corpus changed" in status


def test_status_says_beforehand_whether_the_run_goes_on_and_why(project):
    def forecast():
        with chdir(project.root):
            return describe_project().partition("The next `dvc repro` ")[2].partition("\n")[0]

    assert forecast() == "trains nothing."
    project.add_code("stages/train.py", "# Mine.")
    assert forecast() == "resumes from step 8."
    project.set("corpus.max_duration_s", 20)
    assert forecast().startswith("starts over, because max_duration_s: 30.0 is now 20.0 (unless")
    project.set("corpus.max_duration_s", 30).set("models.cohere.tokenizer.max_clips", 9)
    assert forecast().startswith("starts over, because tokenizer.max_clips: 4000 is now 9 (unless")
    project.set("models.cohere.tokenizer.max_clips", 4000).set_train(learning_rate=0.001)
    assert forecast() == "starts over, because train.learning_rate: 0.002 is now 0.001."
    project.set_train(learning_rate=0.002).add_code("models/cohere/model.py", "# Mine.")
    assert forecast().startswith("starts over, because models/cohere/model.py was edited")
    said = project.command("dvc", "repro", "train@cohere")
    assert "This is a new run, because models/cohere/model.py was edited." in said
    assert len(list(project.root.glob("data/runs/cohere/*/step-8"))) == 2


def commit(project):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    project.command("git", "add", "--all")
    project.command("git", *identity, "commit", "-qm", "Baseline")


def test_after_a_push_to_r2_a_second_clone_pulls_and_trains_nothing(project, s3, tmp_path):
    project.command("speechmill", "remote", "--url", f"s3://{s3.bucket}/dvc")
    moto, headers = s3.server.app, set()

    def recording(environ, start_response):
        headers.update(environ)
        return moto(environ, start_response)

    s3.server.app = recording
    project.command("dvc", "push", env={"AWS_PROFILE": "absent"})
    assert "HTTP_AUTHORIZATION" in headers
    assert [name for name in headers if "CHECKSUM" in name or "TRAILER" in name] == []
    commit(project)
    assert "r2-test" not in project.command("git", "show", "HEAD")
    assert (project.root / ".dvc/config.local").stat().st_mode & 0o077 == 0
    project.command("git", "clone", ".", tmp_path / "clone")

    clone = Project(tmp_path / "clone")
    clone.command("speechmill", "remote")
    clone.command("dvc", "pull")
    assert clone.repro() == ["publish@cohere"]  # Its receipt is not shared.
    assert live_release(clone).name == live_release(project).name
    assert not list(clone.root.glob("data/runs/cohere/*/step-*"))


def test_status_says_what_is_stale_and_why_before_and_after_the_inventory(project):
    assert stale(project) == {}
    project.set_train(learning_rate=0.001)
    expected = {
        "train@cohere": "train.learning_rate: 0.002 is now 0.001",
        "evaluate@cohere": "follows train@cohere",
        "convert@cohere": "follows train@cohere",
        "publish@cohere": "follows convert@cohere",
    }
    assert stale(project) == expected
    project.run_stages("inventory")
    assert stale(project) == expected

    project.add_code("stages/clean.py", "# Changed.").command("rm", "-r", "data/lengths/cohere")
    assert stale(project)["clean"] == "stages/clean.py changed"
    assert stale(project)["lengths@cohere"] == "data/lengths/cohere is missing"


def test_an_experiment_sets_a_param_and_shows_in_metrics_and_plots(project):
    commit(project)
    author = {
        f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
    }
    project.command("dvc", "exp", "run", "-S", "models.cohere.train.steps=2", env=author)
    assert (
        json.loads((project.root / "data/models/cohere/speechmill.json").read_text())["step"] == 2
    )
    assert "models.cohere.train.steps" in project.command("dvc", "params", "diff")
    assert "languages.hi.cer" in project.command("dvc", "metrics", "diff", "--all")
    project.command("dvc", "plots", "show")
    assert "data/curves/cohere/train.csv" in (project.root / "dvc_plots/index.html").read_text()


def test_status_and_transcribe_use_the_result(reproduced, tmp_path):
    status = reproduced.command("speechmill", "status")
    assert "Test WER" in status and live_release(reproduced).name in status
    reference, *_ = (
        (reproduced.root / "data/evaluations/cohere/hypotheses.tsv").read_text().splitlines()
    )
    sample_id, heard = reference.split("\t")
    reproduced.command("tar", "-xf", "demo/hi.tar", "-C", tmp_path, f"{sample_id}.opus")
    clip = tmp_path / f"{sample_id}.opus"
    command = ("speechmill", "transcribe", live_release(reproduced), clip, "--language", "Hindi")
    assert Project(tmp_path).command(*command) == f"{clip}\t{heard}\n"

"""A project that an earlier release made and used is upgraded, and loses nothing."""

import json
import re
import runpy
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from tests.projects import SMALL

pytestmark = [pytest.mark.slow, pytest.mark.cluster]
STEPS, WEIGHTS = 80, "data/models/cohere/model.safetensors"
EDIT = "from speechmill.errors import UserError as Mine"


@pytest.fixture(scope="module", params=["first_release", "latest_release"])
def used(request, tmp_path_factory):
    """`cohere` is published, and starts from its live release. `halted` was stopped half-way, and
    has a copy of that recipe with an edit. No row declares its split."""
    release = request.getfixturevalue(request.param)
    project = release.init(tmp_path_factory.mktemp("in-use") / "project").shrink()
    root, manifest = project.root, project.root / "demo/small.parquet"
    pq.write_table(rows := pq.read_table(manifest).drop_columns("split"), manifest)
    project.set("corpus.test_share", 0.25).set("corpus.dev_share", 0.2).set_train(warm_start=True)
    if request.param == "latest_release":
        dropped = {"sample_id": rows["sample_id"][0].as_py(), "decision": "drop"}
        dropped |= {"format_version": 1, "time": "2026-01-01T00:00:00Z"}
        (root / "decisions.jsonl").write_text(json.dumps(dropped))
        project.set("corpus.decisions", "decisions.jsonl").set("corpus.split_method", "stored")
    shutil.copytree(root / "models/cohere", root / "models/mine")
    project.add_code("models/mine/model.py", EDIT).add_code("models/cohere/prompt.py", EDIT)
    if request.param == "first_release":  # Between them, a recipe that goes and one that stays.
        project.command("git", "checkout", "models/cohere")
    train = SMALL["train"] | {"steps": STEPS, "checkpoint_every": 1000}
    project.set("models.halted", SMALL | {"recipe": "mine", "train": train})
    project.repro("publish@cohere", "bucket@halted", "features@halted", env=release.env)
    with project.start("dvc", "repro", env=release.env) as training:
        project.wait_for_step(3, "halted")
        (root / "data/runs/halted/STOP").touch()
        assert "halted was stopped" in training.communicate(timeout=300)[0]
    return project


@pytest.fixture(scope="module")
def upgraded(used):
    project = used.copy(used.root.with_name("upgraded"))
    refusal = project.command("dvc", "repro", fails=True)
    return SimpleNamespace(
        project=project, refusal=refusal, said=project.command("speechmill", "upgrade")
    )


@pytest.fixture
def project(upgraded, tmp_path):
    return upgraded.project.copy(tmp_path / "project")


def contents(project, pattern):
    files = (file for file in project.root.glob(pattern) if file.is_file())
    return {file.relative_to(project.root): file.read_bytes() for file in files}


def splits(project):
    rows = pq.read_table(project.root / "data/corpus/kept").to_pylist()
    return {row["sample_id"]: row["split"] for row in rows}


def test_it_is_told_to_upgrade_before_anything_runs(upgraded):
    assert re.findall("Running stage '(.*)'", upgraded.refusal) == ["inventory"]
    assert len(re.findall("error: .*speechmill upgrade", upgraded.refusal)) == 1
    assert "every run and export is kept" in upgraded.said


def test_no_training_is_lost_or_repeated_and_nothing_is_published_again(used, project):
    (checkpoint,) = project.root.glob("data/runs/halted/*/step-*")
    step = int(checkpoint.name.removeprefix("step-"))
    assert re.findall("The next `dvc repro` (.*)", project.command("speechmill", "status")) == [
        "trains nothing.",
        f"resumes from step {step}.",
    ]
    ran = project.repro()
    assert "evaluate@cohere" in ran and "train@cohere" not in ran
    for kept in ("runs/cohere/*/log.jsonl", "releases/cohere/**/*", "models/cohere/*"):
        assert contents(project, f"data/{kept}") == contents(used, f"data/{kept}") != {}
    assert splits(project) == splits(used) and {*splits(used).values()} == {"train", "dev", "test"}
    assert [*project.root.glob("data/runs/halted/*/")] == [checkpoint.parent]
    steps = [r["step"] for r in project.log("halted") if "train/loss" in r.get("metrics", {})]
    assert steps == list(range(1, STEPS + 1)) and 0 < step < STEPS
    assert (project.root / "data/releases/halted/latest.json").exists()
    assert project.repro() == []


def test_it_runs_with_a_new_entry_and_with_new_batch_settings(project):
    project.set("models.new", SMALL).set("models.cohere.batch.max_seconds", 5)
    ran = project.repro("train@new", "train@cohere")
    assert {"bucket@cohere", "train@cohere", "train@new"} <= {*ran}
    assert len([*project.root.glob("data/runs/cohere/*/step-8")]) == 2


def test_a_new_machine_finds_the_runs_milestone(used, tmp_path):
    from speechmill.release.milestones import fetch_newest_milestone, upload_checkpoint
    from speechmill.release.store import open_store

    project = used.copy(tmp_path / "project")
    store = open_store("data/releases", project.root)
    (checkpoint,) = project.root.glob("data/runs/halted/*/step-*")
    upload_checkpoint(store, "halted", checkpoint)
    shutil.rmtree(checkpoint.parent)
    project.command("speechmill", "upgrade")
    job = project.job("halted")
    with chdir(project.root):
        fetch_newest_milestone(store, job)
        assert (job.folder / checkpoint.name / "state.json").exists()


def test_the_documented_commands_run_on_what_it_stored(project):
    (checkpoint,) = project.root.glob("data/runs/halted/*/step-*")
    results = "data/evaluations/cohere"
    first, *_ = (project.root / results / "hypotheses.tsv").read_text().splitlines()
    sample_id, text = first.split("\t")
    project.command("tar", "-xf", "demo/hi.tar", f"{sample_id}.opus")
    source = "demo/small.parquet --language hi --audio-root demo --format parquet"
    commands = {
        "status": "Live release",  # After which this copy's own recipe may run.
        "releases cohere --url data/releases": "live",
        "pull cohere --version v1 --out pulled": "Pulled cohere v1",
        f"transcribe pulled {sample_id}.opus --language hi --beams 1 --recipe cohere": (
            f"{sample_id}.opus\t{text}\n"
        ),
        "rollback cohere --to v1": "is live",
        f"export {checkpoint} --out exported": "Exported",
        "report": "report.html",
        f"check {source} --out checked --column transcript=transcript --set workers=1": " rows",
        "check demo/small.parquet --text-only --out glanced": " rows",
        f"pack {source} --shard-mb 1 --out packed": "Packed 32 rows",
        "plan checked/kept --batch-seconds 9 --world-size 2 --seed 1 --epoch 1 --set "
        "temperature=0.5 --out plan.parquet": "An epoch: ",
        f"score {results}/references.tsv {results}/hypotheses.tsv --language hi --no-normalize "
        f"--against {results}/references.tsv --json": '"wer"',
        "init ../another": "dvc repro",
    }
    for words, expected in commands.items():
        assert expected in project.command("speechmill", *words.split()), words
    project.repro("bucket@halted", "features@halted")
    assert "not being trained" in project.command("speechmill", "stop", "halted", fails=True)
    folder = project.command(sys.executable, "-m", "speechmill.prepare", "halted").strip()
    assert project.root / folder == checkpoint.parent


def test_a_ctc_run_is_kept_and_then_takes_another_language_model(latest_release, tmp_path):
    project = latest_release.init(tmp_path / "project").shrink()
    case = runpy.run_path(str(Path(__file__).parents[1] / "models/cases/ctc.py"))
    entry = case["entry"](project.root / "pretrained")
    entry["train"] |= {"steps": 2, "dev_samples": 2, "log_every": 1}
    project.set("models.cohere", entry | {"model": {"language_model": {"text": "extra.txt"}}})
    (project.root / "extra.txt").write_text("one or none\n")
    project.repro("train@cohere", env=latest_release.env)
    runs, weights = [*project.root.glob("data/runs/cohere/*/")], contents(project, WEIGHTS)

    project.command("speechmill", "upgrade")
    (project.root / "extra.txt").write_text("ten or nine\n")
    project.set("models.cohere.model.language_model.order", 3)
    assert "train@cohere" in project.repro("train@cohere")
    assert [*project.root.glob("data/runs/cohere/*/")] == runs
    assert contents(project, WEIGHTS) == weights != {}
    assert (project.root / "data/models/cohere/language_model.arpa.gz").exists()

    project.set("models.cohere.model.language_model.order", 4)
    assert "resumes from step 2" in project.command("speechmill", "status")

"""Which weights a run exports, and what the export says of the run."""

import json
import resource
from contextlib import chdir

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from speechmill.base.errors import UserError
from speechmill.modeling.exports import ExportInfo
from speechmill.release.milestones import stored_checkpoints
from speechmill.release.store import open_store
from speechmill.release.warm_start import upload_released_checkpoint
from speechmill.training.checkpoint_files import checkpoints_in, damage
from speechmill.training.export import export_checkpoint
from speechmill.training.followers import write_curves
from tests.projects import assert_identical, assert_same_to_rounding

pytestmark = pytest.mark.slow
RECIPE = "models/cohere/recipe.py"
BEST = {"export": "best", "evaluate_every": 1, "keep_checkpoints": 1, "checkpoint_every": 100}


def answering(text):
    """Recipe code whose dev hypothesis is `text`, an expression of `said` and `turn`.

    `turn` is the step, or the last step plus one for the average that follows it.
    """
    return f"""
from speechmill.evaluation.dev import DevHypothesis
def _answers(self, model, dev, samples):
    turn = 9 if samples.name == "average" else int(samples.name.removeprefix("step-"))
    for utterance in dev.utterances[dev.rank :: dev.ranks]:
        said = utterance.transcript
        yield DevHypothesis(utterance, {text})
Cohere.answers = _answers
"""


def with_extra_words(project, *counts):
    """So the dev WER of each turn is in proportion to its count."""
    return project.add_code(RECIPE, answering(f"said + ' x' * {counts}[turn - 1]"))


def info(project):
    return ExportInfo.load(project.root / "data/models/cohere")


def weights_of_step(project, step, out):
    export_checkpoint(project.run_folder / f"step-{step}", out / str(step), None)
    return load_file(out / str(step) / "model.safetensors")


def test_the_last_step_is_exported_by_default_with_the_runs_health(trained):
    assert (info(trained).step, info(trained).averaged) == (8, [])
    assert info(trained).health == {"steps": 8, "skipped_steps": 0, "dev_loss_finite": 1}


def test_whoever_may_read_an_export_may_read_its_weights(judge):
    assert (judge / "model.safetensors").stat().st_mode == (judge / "config.json").stat().st_mode


def test_the_best_step_outlives_pruning_and_a_resume_and_the_curves_go_on(project, tmp_path):
    with_extra_words(project, 5, 1, 2, 3, 4, 5, 6, 7).set_train(**BEST, schedule_steps=8)
    project.set_train(steps=4).train()
    project.set_train(steps=8).train()
    assert (info(project).step, info(project).health["steps"]) == (2, 8)
    assert list(checkpoints_in(project.run_folder)) == [2, 8]
    assert_identical(project.exported(), weights_of_step(project, 2, tmp_path))
    write_curves(project.run_folder / "log.jsonl", 2, tmp_path / "curves")
    assert (tmp_path / "curves/dev.csv").read_text().splitlines()[-1].startswith("8,")
    with chdir(project.root):  # What a warm start would begin from.
        store = open_store("data/releases", project.root)
        upload_released_checkpoint(store, "cohere", info(project))
    assert stored_checkpoints(store, "cohere") == [f"{info(project).fingerprint}/step-2"]

    # Another choice trains nothing, and a damaged best gives way to the next that is here.
    project.set_train(export="last").train()
    assert (info(project).step, project.events("resumed")[-1]["step"]) == (8, 8)
    (project.run_folder / "step-2/job.json").write_text("{}")
    project.set_train(export="best").train()
    assert info(project).step == 8
    assert "step 2 is among the best" in project.events("warning")[-1]["message"]


@pytest.mark.parametrize("ranks", [{}, {"processes": 2, "strategy": "fsdp"}])
def test_the_best_few_are_averaged(project, tmp_path, ranks):
    with_extra_words(project, 5, 2, 6, 1, 7, 3, 8, 9, 0).set_train(**BEST, average_best=3, **ranks)
    project.train()
    assert (info(project).step, info(project).averaged) == (4, [2, 4, 6])
    parts = [weights_of_step(project, step, tmp_path) for step in (2, 4, 6)]
    floats = {
        key: tensor for key, tensor in project.exported().items() if tensor.is_floating_point()
    }
    means = {key: torch.stack([part[key] for part in parts]).mean(0) for key in floats}
    assert_same_to_rounding(floats, means)
    assert project.curve("dev/average/wer") == {8: 0}


def test_patience_ends_the_run_and_a_worse_average_is_not_exported(project):
    with_extra_words(project, 3, 1, 2, 2, 0, 0, 0, 0, 5)
    project.set_train(**BEST, patience=2, average_best=2).train()
    assert [event["step"] for event in project.events("early_stop")] == [4]
    assert (info(project).step, info(project).averaged) == (2, [])
    project.train()  # It stays finished.
    assert max(project.curve()) == 4
    project.set_train(patience=3).train()
    assert info(project).step >= 5


def test_a_resumed_run_in_a_language_without_spaces_exports_the_lowest_cer(project):
    manifest = project.root / "demo/small.parquet"
    rows = [
        row | {"language": "zh", "transcript": "今天天气很好呀"} if row["split"] == "dev" else row
        for row in pq.read_table(manifest).to_pylist()
    ]
    rows[0] |= {"language": "zh", "transcript": "今天天气很好呀"}
    pq.write_table(pa.Table.from_pylist(rows), manifest)
    # Step 1 leaves out one sentence in four, and step 2 gets one character of each wrong.
    text = "[said * (utterance != dev.utterances[0]), said[:-1] + '吗', ''][turn - 1]"
    project.add_code(RECIPE, answering(text)).prepare()
    project.set_train(**BEST, dev_samples=4, schedule_steps=3, steps=1).train()
    project.set_train(steps=3).train()
    assert project.curve("dev/wer") == {1: 0.25, 2: 1, 3: 1}
    assert info(project).step == 2


def test_without_dev_rows_the_last_step_is_exported_untuned(project):

    manifest = project.root / "demo/small.parquet"
    pq.write_table(pq.read_table(manifest).filter(pc.field("split") != "dev"), manifest)
    project.add_code(RECIPE, "Cohere.tune_export = None").prepare()
    project.set_train(**BEST, patience=1, steps=3).train()
    assert (info(project).step, info(project).health) == (3, {"steps": 3, "skipped_steps": 0})


def test_a_recipe_tunes_its_export_on_dev_waveforms_and_dev_loops_are_cut(project):
    tune = """
import json
def _tune(self, folder, dev):
    assert (folder / "model.safetensors").exists()
    passes = [[[e.utterance.sample_id, e.audio.ndim] for e in dev()] for _ in range(2)]
    (folder / "tuned.json").write_text(json.dumps(passes))
Cohere.tune_export = _tune
"""
    project.add_code(RECIPE, tune).add_code(RECIPE, answering("said + ' again' * 40"))
    project.set("models.cohere.features.precompute", True).prepare()
    project.set_train(steps=1, dev_samples=3).train()
    export = project.root / "data/models/cohere"
    first, second = json.loads((export / "tuned.json").read_text())
    kept = pq.read_table(project.root / "data/corpus/kept").to_pylist()
    dev = {row["sample_id"]: row["transcript"] for row in kept if row["split"] == "dev"}
    assert first == second and len(first) == 3
    assert all(sample_id in dev and dimensions == 1 for sample_id, dimensions in first)
    assert "tuned.json" in json.loads((export / "speechmill.json").read_text())["sizes"]
    words = sum(len(dev[sample_id].split()) for sample_id, _ in first)
    assert project.curve("dev/wer")[1] == pytest.approx(3 / words, abs=1e-4)


def test_a_diverged_run_says_so_in_its_export(project):
    project.set_train(learning_rate=1e12, steps=4, export="best").train()
    assert info(project).health == {"steps": 4, "skipped_steps": 3, "dev_loss_finite": 0}


def test_a_full_disk_while_exporting_is_one_message(trained, tmp_path):
    checkpoint, limits = trained.run_folder / "step-8", resource.getrlimit(resource.RLIMIT_FSIZE)
    # The kernel refuses to grow a file beyond this limit, as it does on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Could not export to .*: the disk is full"):
            export_checkpoint(checkpoint, tmp_path / "export", None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir()) and damage(checkpoint) is None

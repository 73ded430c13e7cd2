"""A fine-tune keeps the style and part of the weights of a base that knows four clips by heart."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from speechmill.batching.rewritten import Rewritten
from speechmill.modeling.exports import ExportInfo
from speechmill.params.entry import resolve_entry
from speechmill.training import mixing
from speechmill.training.ranking import evaluation_of
from tests.models.contract import make_ready, overfit
from tests.models.opened import export_of, open_export, open_recipe
from tests.projects import assert_identical

pytestmark = pytest.mark.slow


def write_corpus(project, style):
    file = project.root / "demo/small.parquet"
    rows = pq.read_table(file).to_pylist()
    rows = [row | {"transcript": style(row["transcript"])} for row in rows]
    pq.write_table(pa.Table.from_pylist(rows), file)


def with_base(folder, recipe):
    """A project in lower case, whose pretrained model writes sentences."""
    case = SimpleNamespace(
        **runpy.run_path(str(Path(__file__).parents[1] / f"models/cases/{recipe}.py"))
    )
    project = overfit(case, make_ready(case, folder, features={"precompute": False}))
    write_corpus(project, lambda text: f"{text.capitalize()}.")
    project.prepare().train()
    shutil.move(export_of(project), project.root / "base")
    write_corpus(project, lambda text: text.lower().rstrip("."))
    project.set("models.cohere.pretrained", "base")
    if recipe == "parakeet":
        project.set("models.cohere.model.reuse_heads", True)
    return project.set_train(steps=24, learning_rate=0.004, checkpoint_every=12).prepare()


def written(project):
    examples = open_recipe(project)[1]
    texts = open_export(project).transcribe(
        [e.audio for e in examples], [e.utterance.language for e in examples]
    )
    return texts, [e.utterance.transcript for e in examples]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    project = with_base(tmp_path_factory.mktemp("keeping"), "cohere")
    project.train()
    return project


def assert_keeps_its_style(project):
    texts, said = written(project)
    assert texts == [f"{text.capitalize()}." for text in said]
    assert ExportInfo.load(export_of(project)).base_share == project.job().settings.train.base_share


def test_a_lower_case_corpus_costs_no_capitals_or_full_stops_unless_asked(tuned, tmp_path):
    assert_keeps_its_style(tuned)
    project = tuned.copy(tmp_path / "project").set_train(keep_style=False, base_share=0)
    project.train()
    texts, said = written(project)
    assert texts == said


@pytest.mark.cluster
@pytest.mark.parametrize("recipe", ["qwen", "parakeet", "whisper"])
def test_every_recipe_keeps_them_by_default(recipe, tmp_path):
    project = with_base(tmp_path, recipe)
    project.train()
    assert_keeps_its_style(project)


@pytest.mark.parametrize("train", [{}, {"lora": {"rank": 2}}], ids=["whole", "lora"])
def test_the_export_lies_between_base_and_fine_tune_and_another_share_trains_nothing(
    tuned, tmp_path, train
):
    project = tuned.copy(tmp_path / "project").set_train(**train, base_share=0.25)
    project.train()
    mixed, run = project.exported(), project.run_folder
    project.set_train(base_share=0).train()
    assert project.run_folder == run and project.events("resumed")[-1]["step"] == 24
    alone, base = project.exported(), load_file(project.root / "base/model.safetensors")
    assert not all(alone[name].equal(base[name]) for name in base)
    for name, tensor in mixed.items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, 0.75 * alone[name] + 0.25 * base[name])


def test_a_run_resumes_exactly_even_if_the_base_must_listen_again(tuned, tmp_path):
    project = tuned.copy(tmp_path / "project")
    shutil.rmtree(project.run_folder / "step-24")
    shutil.rmtree(next(project.root.rglob("survey.json")).parent)
    project.train()
    assert project.events("resumed")[-1]["step"] == 12
    assert_identical(project.exported(), tuned.exported())


def test_a_run_that_is_stopped_while_the_base_listens_goes_on_to_the_same_weights(tuned, tmp_path):
    project = tuned.copy(tmp_path / "project")
    shutil.rmtree(project.run_folder)
    shutil.rmtree(next(project.root.rglob("survey.json")).parent)
    project.set_train(time_limit_s=0.001).start_ranks().processes[0].join()
    assert project.events("stopped")[-1]["step"] == 0
    assert not any(project.root.rglob("rewritten.arrow"))
    project.set_train(time_limit_s=None).train()
    assert_identical(project.exported(), tuned.exported())


def test_sharded_ranks_share_the_listening_and_mix_their_parts(tuned, tmp_path):
    project = tuned.copy(tmp_path / "project").set("models.cohere.batch.max_utterances", 2)
    project.set_train(processes=2, micro_batches=2, strategy="fsdp", steps=4).train()
    assert project.events("restyling")
    assert_keeps_its_style(project)


def test_nothing_is_kept_of_a_base_that_cannot_transcribe_the_corpus(tuned, tmp_path):
    project = tuned.copy(tmp_path / "project").set_train(steps=2)
    write_corpus(project, lambda text: "crumbly jam" if text.isascii() else "खूब धूप")
    project.prepare().train()
    assert "cannot transcribe en, hi before training" in project.events("mixed")[0]["message"]
    kept = project.exported()
    project.set_train(keep_style=False, base_share=0).train()
    assert_identical(kept, project.exported())


@pytest.mark.parametrize(("wers", "share"), [([0.22], 0.4), ([0.3, 0.21], 0.2), ([0.9, 0.3], 0)])
def test_a_share_that_costs_much_on_dev_is_halved_and_then_dropped(monkeypatch, wers, share):
    def metrics(wer):
        return {"dev/wer": wer, "dev/cer": wer / 2, "dev/loss": 1.0}

    entry = resolve_entry({"recipe": "whisper", "train": {"base_share": 0.4}}, None, "m")
    progress = SimpleNamespace(step=9, evaluations=[evaluation_of(9, metrics(0.2))])
    model, scores = torch.nn.Linear(1, 1), map(metrics, wers)
    state = SimpleNamespace(settings=entry.train, progress=progress, model=model, ema=None)
    monkeypatch.setattr(mixing, "load_average", lambda *_: None)
    base, log = mixing.BaseWeights(model), mixing.Log(None)
    assert mixing.choose_share(state, base, Path(), [9], log, scores.__next__) == share


@pytest.mark.cluster
def test_sharded_whisper_aligns_its_long_clips_and_trains_on_their_segments(tmp_path):
    project = with_base(tmp_path, "whisper").eject("whisper")
    project.add_code("models/whisper/windows.py", "LONGEST_SEGMENT_S = _SENTENCE_S = 0.01")
    project.set("models.cohere.model.join_share", 1).set("models.cohere.model.timestamp_share", 1)
    project.set("models.cohere.batch.max_utterances", 2)
    project.set_train(processes=2, micro_batches=2, strategy="fsdp", steps=2).prepare().train()
    rewritten = Rewritten(next(project.root.rglob("rewritten.arrow"))).table
    assert any(rewritten["words"].to_pylist())

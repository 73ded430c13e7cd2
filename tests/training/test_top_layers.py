"""`train.top_layers`, and the stored output of the layers under them."""

import re
import shutil
from contextlib import chdir
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from speechmill.base.errors import UserError
from speechmill.batching.loader import Example
from speechmill.batching.plan import PlanInputs
from speechmill.batching.shards import FeatureShards
from speechmill.modeling import precompute
from speechmill.params.entry import resolve_entry
from speechmill.training.export import export_checkpoint
from speechmill.training.memory import require_room_to_train
from speechmill.training.model import build_model
from speechmill.training.state import State
from speechmill.training.world import World
from tests.models.opened import export_in_process, open_recipe, use_case
from tests.projects import assert_identical, assert_same_to_rounding, built_once

pytestmark = pytest.mark.slow
SPLITS = ("train", "dev")
FROZEN = ("encoder.subsampling.", "encoder.layers.0.")


@pytest.fixture(scope="module")
def cached(prepared, trained, tmp_path_factory):
    """Ready to train the second of two layers, with dropout and masks, from stored output."""

    def build(root):
        project = prepared.copy(root)
        shutil.copytree(trained.root / "data/models/cohere", root / "base")
        project.set("models.cohere.pretrained", "base").set("models.cohere.tokenizer.new_tokens", 0)
        project.set_train(top_layers=1, steps=4, schedule_steps=4, ema_decay=0.9, dev_samples=1)
        project.set("models.cohere.features.precompute", True).prepare()

    return built_once(tmp_path_factory, "cached", build)


@pytest.fixture(scope="module")
def unbroken(cached):
    project = cached.copy(cached.root.with_name("unbroken"))
    project.train()
    return project


@pytest.fixture
def project(cached, tmp_path):
    return cached.copy(tmp_path / "project")


def stored(project):
    return {file.name: file.read_bytes() for file in project.root.glob("data/features/cohere/*")}


def test_a_run_on_stored_output_gives_the_weights_of_one_without(project, unbroken):
    project.set("models.cohere.features.precompute", False).prepare().train()
    assert project.curve() == pytest.approx(unbroken.curve(), rel=1e-5)
    assert_same_to_rounding(project.checkpoint(4), unbroken.checkpoint(4))


def test_it_resumes_exactly(project, unbroken):
    project.set_train(steps=2).train()
    project.set_train(steps=4).train()
    assert [event["step"] for event in project.events("resumed")] == [2]
    assert_identical(project.checkpoint(4), unbroken.checkpoint(4))


def test_under_lora_a_checkpoint_has_only_the_adapters_of_a_layer(project):
    project.set_train(lora={"rank": 2}).train()
    in_layers = [key for key in project.checkpoint(4) if "encoder.layers." in key]
    assert in_layers and all(
        re.search("layers.1.*lora_|running_|num_batches", k) for k in in_layers
    )
    base, export = load_file(project.root / "base/model.safetensors"), project.exported()
    assert any(not base[name].equal(export[name]) for name in base if "encoder.layers.1." in name)


def test_two_sharded_ranks_match_one(project, unbroken):
    project.set_train(processes=2, strategy="fsdp", activation_checkpointing=True).train()
    assert_same_to_rounding(project.checkpoint(4), unbroken.checkpoint(4))


def test_frozen_layers_are_in_the_export_as_they_were_and_not_in_checkpoints(unbroken):
    base, export = load_file(unbroken.root / "base/model.safetensors"), unbroken.exported()
    weights = [name for name, tensor in base.items() if tensor.is_floating_point()]
    same = {name for name in weights if base[name].equal(export[name])}
    in_encoder = [name for name in weights if "encoder.layers.0." in name or "pre_encode" in name]
    assert in_encoder and same >= set(in_encoder)
    assert any("encoder.layers.1." in name for name in set(weights) - same)
    kept = [key for key in unbroken.checkpoint(4) if any(part in key for part in FROZEN)]
    assert kept == ["model/asr.model.encoder.layers.0.conv.norm.num_batches_tracked"]


def test_a_checkpoint_is_not_exported_over_other_pretrained_weights(unbroken, tmp_path):
    project = unbroken.copy(tmp_path / "project")
    checkpoint, file = project.run_folder / "step-4", project.root / "base/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights[next(name for name in weights if "layers.0.norm_out.bias" in name)][0] += 1e-3
    save_file(weights, file, {"format": "pt"})
    with chdir(project.root), pytest.raises(UserError, match="bias has changed since"):
        export_checkpoint(checkpoint, tmp_path / "export", project.root)


def test_weights_whose_frozen_layers_were_trained_are_refused(project, unbroken):
    project.set_train(top_layers=2, steps=1, resume_from=str(unbroken.run_folder / "step-4"))
    project.set_train(weights_only=True).prepare().train()
    deeper = project.run_folder / "step-1"
    project.set_train(top_layers=1, resume_from=str(deeper)).prepare()
    assert "has trained layers that train.top_layers now takes" in project.train(fails=True)


def test_a_killed_stage_goes_on_and_only_other_frozen_layers_compute_anew(project):
    whole, run, clips = stored(project), precompute._frozen_output, []

    def count(recipe, batch):
        if len(clips) > limit:
            raise KeyboardInterrupt
        clips.extend(batch)
        return run(recipe, batch)

    def computed():
        clips.clear()
        with mock.patch.object(precompute, "_frozen_output", count):
            project.run_stages("inventory", "features")
        return len(clips) - 1  # One is the noise that identifies the layers.

    shutil.rmtree(project.root / "data/cache/features")
    limit = 14  # The rows of one of the two tars.
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        computed()
    limit = 100
    assert computed() == 14 and stored(project) == whole
    project.set("models.cohere.model.label_smoothing", 0.05).set_train(lora={"rank": 2})
    assert computed() == 0 and stored(project) == whole
    project.set_train(top_layers=0)
    assert computed() == 28


def test_max_hours_draws_the_same_rows_to_store_and_to_train_on(project):
    def drawn(seconds):
        project.set("models.cohere.batch.max_hours", float(seconds) / 3600)
        project.run_stages("inventory", "features", "bucket")
        train, dev = (PlanInputs.load(project.root / f"data/buckets/cohere/{s}") for s in SPLITS)
        shards = FeatureShards(project.root / "data/features/cohere")
        rows = {row for row in range(len(duration_s)) if shards.read(row) is not None}
        assert rows == {*train.rows, *dev.rows} and len(dev)
        assert seconds - duration_s.max() < train.duration_s.sum() <= seconds
        assert len(np.unique(train.language)) == 2  # The manifest lists one after the other.
        return rows

    duration_s = pq.read_table(project.root / "data/corpus/kept")["duration_s"].to_numpy()
    assert drawn(duration_s.sum() / 4) < drawn(duration_s.sum() / 2)


@pytest.mark.parametrize(("name", "layers"), [("whisper", "layers"), ("qwen", "encoder.layers")])
def test_other_recipes_learn_and_write_the_same_from_stored_output(project, name, layers):
    recipe, _ = open_recipe(use_case(project, name, **{f"model.{layers}": 2}))
    shutil.rmtree(project.root / "base")
    export_in_process(project, recipe, build_model(recipe)).rename(project.root / "base")
    project.set("models.cohere.pretrained", str(project.root / "base"))
    project.set_train(top_layers=1, dropout=0.1, spec_augment={"time_masks": 2, "time_ratio": 0.3})
    results = []
    for is_stored in (False, True):
        project.set("models.cohere.features.precompute", is_stored)
        recipe, examples = open_recipe(project.run_stages("inventory", "tokenizer", "features"))
        if is_stored:
            shards = FeatureShards(project.root / "data/features/cohere")
            examples = [Example(e.utterance, shards.read(e.utterance.row)) for e in examples]
        model, batch = build_model(recipe), recipe.collate(examples[::12], np.random.default_rng(0))
        sum(model(**batch.tensors).values()).backward()
        gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
        with torch.no_grad():
            results.append((gradients, recipe.predict(model.eval(), batch.tensors)))
    (heard, written), (gradients, texts) = results
    torch.testing.assert_close(gradients, heard, rtol=1e-3, atol=1e-5)
    assert [text[:5] for text in texts] == [text[:5] for text in written]
    in_encoder = [name for name in gradients if "encoder." in name or "audio_tower." in name]
    assert {n.partition("layers.")[2][0] for n in in_encoder if "layers." in n} == {"1"}
    assert not [name for name in in_encoder if "conv" in name]


def test_training_that_cannot_fit_in_memory_is_refused_before_it_starts(project):
    recipe, _ = open_recipe(project)
    with chdir(project.root):
        state = State(recipe, build_model(recipe), World())
    trained = sum(p.nbytes for p in state.model.parameters() if p.requires_grad)
    # Gradients and two moments, and a checkpoint's copy of the weights, their EMA and the moments.
    with mock.patch("speechmill.base.memory.free_bytes", side_effect=[8 * trained, 6 * trained]):
        require_room_to_train(state)
        with pytest.raises(UserError, match=r"needs .* GB of memory, .* with train\.top_layers"):
            require_room_to_train(state)


def test_without_a_pretrained_model_it_is_refused():
    with pytest.raises(UserError, match=r"m\.train\.top_layers .* Name one in `pretrained`"):
        resolve_entry({"recipe": "cohere", "train": {"top_layers": 1}}, None, "m")

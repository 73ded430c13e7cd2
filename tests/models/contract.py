"""What every recipe must do. `test_listening.py` and `test_speaking.py` add to it.

A file in `cases/` describes one recipe, and imports nothing of Speechmill's:

- `entry(folder)`: an entry for `params.yaml` with a very small model. It may save a pretrained
  model in `folder`. Its `train` keys are laid over `TRAIN`.
- `OVERFIT`: the `train` keys with which that model learns four clips by heart.
- `transcribe(export, waveforms, languages)`, if it listens: texts from the stock upstream library.
- `PRELOAD`, if wanted: slow modules to import once, and not in every rank.
- `NEEDS`, if any: a package that only `.ci/omnivoice` installs.
"""

import json
import multiprocessing.forkserver
import os
import re
import runpy
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from speechmill.base.record import editing_record
from speechmill.migrations.imports import rewrite_imports
from speechmill.modeling.exports import ExportInfo
from speechmill.params.presets import pin_name
from speechmill.release.publish import publish
from speechmill.release.store import open_store
from tests.models.opened import export_of, open_recipe
from tests.projects import SMALL, Project, assert_identical, assert_same_to_rounding

TRAIN = SMALL["train"] | {"steps": 4, "schedule_steps": 4, "dev_samples": 1}


def cases(folder):
    for file in sorted((Path(__file__).parent / folder).glob("*.py")):
        case = SimpleNamespace(file=file, **runpy.run_path(str(file)))
        marks = [pytest.mark.omnivoice] if hasattr(case, "NEEDS") else []
        yield pytest.param(case, id=file.stem, marks=[*marks, pytest.mark.xdist_group(file.stem)])


@contextmanager
def preloaded(case):
    modules = getattr(case, "PRELOAD", ())
    if modules:  # The next rank starts the server anew, and tests/preload.py reads the variable.
        multiprocessing.forkserver._forkserver._stop()
    with mock.patch.dict(os.environ, SPEECHMILL_TEST_PRELOAD=" ".join(modules)):
        yield case


def make_ready(case, folder, **defaults):
    entry = defaults | case.entry(folder / "pretrained")
    entry["train"] = TRAIN | entry.get("train", {})
    return Project.create(folder / "project").set("models.cohere", entry).prepare()


def overfit(case, ready):
    """Ready to train on two Hindi and two English clips: each language's shortest and longest."""
    project = ready.copy(ready.root.with_name("overfitted"))
    table = pq.read_table(project.root / "demo/small.parquet").sort_by("duration_s")
    rows = list(enumerate(table.to_pylist()))
    kept = [number for number, row in rows if row["split"] != "train"]
    for language in ("hi", "en"):
        ours = [n for n, row in rows if (row["language"], row["split"]) == (language, "train")]
        kept += [ours[0], ours[-1]]
    pq.write_table(table.take(kept), project.root / "demo/small.parquet")
    plain = {"dropout": 0.0, "ema_decay": None, "spec_augment.frequency_masks": 0}
    plain |= {"spec_augment.time_masks": 0, "schedule_steps": None, "checkpoint_every": 10_000}
    project.set("models.cohere.batch", {"max_seconds": 30, "looseness": 1, "pack": False})
    project.set_train(**plain | {"overfit": 4, "dev_samples": 4, "micro_batches": 1} | case.OVERFIT)
    return project


class Contract:
    """Needs the fixture `ready`."""

    @pytest.fixture(scope="class")
    @classmethod
    def unbroken(cls, ready):
        project = ready.copy(ready.root.with_name("unbroken"))
        project.train()
        return project

    @pytest.mark.parametrize("recipe_of", ["today", "the first release", "a pinned preset"])
    def test_the_losses_are_those_of_every_release(self, ready, tmp_path, recipe_of, request):
        project, recipe = ready.copy(tmp_path / "project"), ready.job().settings.recipe
        golden = json.loads(Path(__file__).with_name("golden_losses.json").read_text())
        earlier = f"{recipe}, by its first preset"  # If today's preset builds another model.
        if recipe_of == "a pinned preset":
            if earlier not in golden:
                pytest.skip("Its first preset builds the same model.")
            old = request.getfixturevalue("first_release").root / "models" / recipe
            with editing_record(project.root) as record:
                pin = pin_name({"recipe": recipe}, "models.cohere")
                record.presets[pin] = yaml.safe_load((old / "tiny.yaml").read_text())
            project.prepare()
        if recipe_of == "the first release":
            old = request.getfixturevalue("first_release").root / "models" / recipe
            if not old.exists():
                pytest.skip("The first release had no such recipe.")
            shutil.copytree(old, project.root / "models" / recipe, dirs_exist_ok=True)
            for file in (project.root / "models" / recipe).glob("*.py"):
                file.write_bytes(rewrite_imports(file.read_bytes()))
            entry = yaml.safe_load((project.root / "params.yaml").read_text())["models"]["cohere"]
            # That release had none of these.
            for key in ("voice_frames", "spread_text", "join_share", "timestamp_share"):
                entry.get("model", {}).pop(key, None)
            project.set("models.cohere", entry).prepare()
        project.set_train(dropout=0.0).train()  # Its masks depend on the kind of CPU.
        losses = [*project.curve().values(), *project.curve("dev/loss").values()]
        key = earlier if recipe_of != "today" and earlier in golden else recipe
        assert losses == pytest.approx(golden.get(key, []), rel=2e-4), (
            f"{recipe} gives {losses}. If that is meant, record them, and say in CHANGELOG.md that "
            "raising an entry's revision trains it with the change."
        )

    def test_a_resumed_run_is_identical_to_an_unbroken_one(self, ready, unbroken, tmp_path):
        project = ready.copy(tmp_path / "project")
        project.set_train(steps=2).train()
        project.set_train(steps=4).train()
        assert [event["step"] for event in project.events("resumed")] == [2]
        assert_identical(project.checkpoint(4), unbroken.checkpoint(4))

    def test_a_warm_start_takes_every_weight_of_the_live_release(self, unbroken, tmp_path):
        project, released = unbroken.copy(tmp_path / "project"), unbroken.checkpoint(4)
        store, export = open_store("data/releases", project.root), export_of(project)
        publish(store, "cohere", export, metrics={}, lineage=vars(ExportInfo.load(export)))
        almost_no_rate = {"warmup_steps": 10**9, "warmup_ratio": None}
        project.set_train(warm_start=True, seed=1, steps=1, **almost_no_rate)
        project.run_stages("inventory", "pin", "tokenizer").train()
        for key, tensor in project.checkpoint(1).items():
            if key.startswith("model/") and not re.search("running_|num_batches", key):
                wanted = released.get(key.replace("model/", "ema/", 1), released[key])
                assert tensor.allclose(wanted, atol=1e-7), key

    @pytest.mark.parametrize(
        "how",
        [{"strategy": "ddp"}, {"strategy": "fsdp", "activation_checkpointing": True}],
        ids=["ddp", "fsdp"],
    )
    def test_two_ranks_match_one(self, ready, unbroken, tmp_path, how):
        project = ready.copy(tmp_path / "project")
        project.set_train(processes=2, **how).train()
        assert project.curve() == pytest.approx(unbroken.curve(), rel=1e-4)
        assert project.curve("dev/loss") == pytest.approx(unbroken.curve("dev/loss"), rel=1e-4)
        assert project.curve("dev/cer") == unbroken.curve("dev/cer")
        assert_same_to_rounding(project.checkpoint(4), unbroken.checkpoint(4))

    def test_padding_changes_no_loss(self, ready):
        recipe, examples = open_recipe(ready)
        examples.sort(key=lambda example: len(example.audio))
        examples, model, rng = examples[::6], recipe.build().eval(), np.random.default_rng(0)
        singles = [recipe.collate([example], rng) for example in examples]
        batch = recipe.collate(examples, np.random.default_rng(0))
        alone = [model(**single.tensors) for single in singles]
        for name, total in model(**batch.tensors).items():
            assert total.item() == pytest.approx(sum(loss[name].item() for loss in alone), rel=1e-4)
            assert batch.counts[name] == sum(single.counts[name] for single in singles)

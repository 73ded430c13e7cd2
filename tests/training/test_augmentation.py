"""With augmentation on, a run keeps its caps, resumes exactly and is the same on two ranks."""

import shutil
from contextlib import chdir

import numpy as np
import pytest
import soundfile

from speechmill.audio.reader import AudioReader
from speechmill.base.errors import UserError
from speechmill.batching.loader import Example
from speechmill.modeling.recipe import load_recipe
from speechmill.params.entry import resolve_entry
from speechmill.params.recipes import recipe_folders
from speechmill.params.training import AugmentSettings
from speechmill.training.augmentation import Augmenter
from speechmill.training.data import Data
from speechmill.training.world import World
from tests.projects import assert_identical, assert_same_to_rounding

AUGMENT = {
    "speed": [0.7, 1.1],
    "noise": "noise",
    "reverb_probability": 0.5,
    "telephone_probability": 0.5,
    "gain_db": [-6, 6],
}


def write_noise(folder, seed):
    folder.mkdir(exist_ok=True)
    noise = np.random.default_rng(seed).uniform(-0.1, 0.1, 30_000)
    soundfile.write(folder / "hiss.flac", noise, 22_050)


@pytest.fixture
def project(project):
    write_noise(project.root / "noise", 0)
    return project.set_train(augment=AUGMENT)


@pytest.fixture(scope="module")
def unbroken(prepared, tmp_path_factory):
    project = prepared.copy(tmp_path_factory.mktemp("augmented") / "project")
    write_noise(project.root / "noise", 0)
    project.set_train(augment=AUGMENT).train()
    return project


@pytest.mark.slow
def test_a_killed_run_resumes_exactly(project, unbroken, trained):
    kill = """
import os, pathlib, time
def _die_once(self, step, weights=Cohere.loss_weights):
    if step == 6 and "KILL" in os.environ:
        while not any(pathlib.Path("data/runs").glob("*/*/step-4")):
            time.sleep(0.01)
        os.killpg(0, 9)
    return weights(self, step)
Cohere.loss_weights = _die_once
if "KILL" in os.environ:
    os.setpgrp()  # So that the kill takes this rank and its loader, and nothing else.
"""
    project.add_code("models/cohere/recipe.py", kill).set_train(workers=1)
    project.train(fails=True, KILL="1")
    project.set_train(workers=0).train()
    assert [event["step"] for event in project.events("resumed")] == [4]
    assert_identical(project.checkpoint(8), unbroken.checkpoint(8))
    assert unbroken.curve()[8] != trained.curve()[8]


@pytest.mark.slow
def test_two_ranks_match_one(project, unbroken):
    project.set_train(processes=2).train()
    assert project.curve() == pytest.approx(unbroken.curve(), rel=1e-4)
    assert_same_to_rounding(project.exported(), unbroken.exported())


@pytest.mark.slow
def test_slowed_clips_keep_the_caps_and_the_models_window_and_dev_is_untouched(project):
    measure = project.root / "data/tokenizers/cohere/measure.json"
    recorded_s = np.load(project.root / "data/buckets/cohere/train/duration_s.npy")
    window_s = float(recorded_s.max()) + 0.01
    measure.write_text(f'{{"format_version": 1, "max_duration_s": {window_s}}}')
    job = project.set_train(augment={**AUGMENT, "speed": [0.7, 0.7]}).job()
    project.run_stages("bucket")
    with chdir(project.root):
        recipe, heard = load_recipe(job.settings, job.paths.tokenizer), []
        collate = recipe.collate
        recipe.collate = lambda examples, rng: heard.append(examples) or collate(examples, rng)
        data = Data(job, recipe, World())
        batches = data.training(0)
        for _ in range(2 * data.plan.steps_per_epoch):
            next(batches)
        seconds = [[len(example.audio) / 16_000 for example in batch] for batch in heard]
        heard.clear()
        list(data.dev().batches())
        for example in heard[0]:
            clean = AudioReader(16_000).read(*example.utterance.clip)
            assert np.array_equal(example.audio, clean)
    assert max(len(batch) * max(batch) for batch in seconds) <= 4
    expected = np.where(recorded_s / 0.7 <= window_s, recorded_s / 0.7, recorded_s)
    assert 0 < np.sum(expected == recorded_s) < len(expected)
    assert sorted(np.concatenate(seconds)) == pytest.approx(sorted(expected), abs=2e-3)


@pytest.mark.slow
def test_other_noise_is_another_run_and_the_same_noise_elsewhere_is_not(project):
    first = project.job().fingerprint
    shutil.move(project.root / "noise", project.root / "moved")
    assert project.set_train(augment={**AUGMENT, "noise": "moved"}).job().fingerprint == first
    write_noise(project.root / "moved", 1)
    assert project.job().fingerprint != first


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"recipe": "cohere", "features": {"precompute": True}}, "Set features.precompute to"),
        ({"recipe": "diffusion", "evaluate": {"asr": "a/b"}}, "text-to-speech"),
        ({"recipe": "cohere", "batch": {"slowest_speed": 0.5}}, "train.augment.speed sets this"),
        (
            {"recipe": "cohere", "train": {"augment": {"speed": [1.1, 0.9]}}},
            r"augment\.speed: should be \[lowest, highest\]",
        ),
    ],
)
def test_augmentation_that_cannot_work_is_refused(entry, message):
    with pytest.raises(UserError, match=message):
        resolve_entry({"train": {"augment": {"gain_db": [-3, 3]}}, **entry}, None, "models.m")


@pytest.mark.parametrize("vary", [False, True])
def test_noise_is_heard_as_recorded_only_when_it_is_not_varied(tmp_path, vary):
    soundfile.write(tmp_path / "hum.wav", 0.1 * np.sin(np.arange(16_000) * np.pi / 8), 16_000)
    settings = AugmentSettings(
        noise=str(tmp_path), noise_probability=1, snr_db=(5, 5), vary_noise=vary
    )
    speech = np.full(16_000, 0.1, np.float32)
    heard = Augmenter(settings, 16_000, None)(Example(None, speech), np.random.default_rng(0))
    added = heard.audio - speech
    assert np.square(added).mean() == pytest.approx(0.01 / 10**0.5, rel=1e-3)
    assert (np.abs(np.fft.rfft(added)).argmax() != 1000) == vary


def test_false_switches_off_a_presets_augmentation(tmp_path):
    shutil.copytree(recipe_folders(None)["cohere"], tmp_path / "models/cohere")
    preset = "batch: {size: 2}\ntrain: {steps: 1, augment: {speed: [0.9, 1.1]}}"
    (tmp_path / "models/cohere/tiny.yaml").write_text(preset)
    on = resolve_entry({"recipe": "cohere"}, tmp_path, "m")
    off = resolve_entry({"recipe": "cohere", "train": {"augment": False}}, tmp_path, "m")
    assert (on.train.augment.is_on, on.batch.slowest_speed) == (True, 0.9)
    assert (off.train.augment.is_on, off.batch.slowest_speed) == (False, 1)

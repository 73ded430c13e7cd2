"""The `diffusion` model that older exports and pinned presets have."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from speechmill.base.errors import UserError
from speechmill.evaluation.synthesis.roundtrip import say
from speechmill.recipe import recipe_class
from speechmill.synthesis import Sampling
from tests.models.opened import open_recipe, use_speaking_case

OLD_EXPORT = """
import json, pathlib, types, numpy, torch
from speechmill.config import resolve_entry
from speechmill.recipe import recipe_class
from speechmill.synthesis import Sampling
folder, export = pathlib.Path("tokenizer"), pathlib.Path("export")
folder.mkdir(), export.mkdir()
settings = resolve_entry({"recipe": "diffusion", "evaluate": {"asr": "a/b"}}, None, "voice")
kind, noise = recipe_class("diffusion", None), numpy.random.default_rng(0).random(8000, "f")
kind.write_tokenizer(settings, {"en": ["one two"]}, folder)
kind.study_audio(settings, lambda rate: [types.SimpleNamespace(audio=noise - 0.5)], folder)
recipe = kind(settings, folder)
recipe.export(recipe.build(), export)
speaker = kind.load(export, torch.device("cpu"))
torch.manual_seed(0), torch.set_grad_enabled(False)
print(json.dumps(speaker.speak("two one " * 4, "en", Sampling(2)).tolist()))
"""


@pytest.fixture(scope="module")
def opened(prepared, tmp_path_factory):
    project = prepared.copy(tmp_path_factory.mktemp("diffusion") / "project")
    use_speaking_case(project, "diffusion", "demo", **{"model.aligned": False}).prepare()
    return project, *open_recipe(project)


def test_the_losses_are_the_straight_paths_velocity_and_the_log_duration(opened):
    _, recipe, examples = opened
    batch, model = recipe.collate(examples[:6], np.random.default_rng(0)), recipe.build()
    torch.nn.init.zeros_(model.mel_out.weight), torch.nn.init.constant_(model.mel_out.bias, 0.5)
    torch.nn.init.zeros_(model.duration[2].weight), torch.nn.init.ones_(model.duration[2].bias)
    flow = duration = 0
    for row in range(6):
        example = {name: tensor[row].numpy() for name, tensor in batch.tensors.items()}
        flow += ((example["mel"] - example["noise"] - 0.5)[: example["frames"]] ** 2).sum() / 16
        duration += example["timed"] * abs(np.log(np.e * example["lengths"] / example["frames"]))
    losses = {name: loss.item() for name, loss in model(**batch.tensors).items()}
    assert losses == pytest.approx({"flow": flow, "duration": duration}, rel=1e-5)
    assert batch.counts["flow"] == sum(1 + len(e.audio) // 320 for e in examples[:6])


def test_frames_have_the_corpus_statistics_and_some_lose_their_text_or_their_sound(opened):
    _, recipe, examples = opened
    stored = [replace(example, audio=recipe.features(example.audio)) for example in examples]
    tensors = recipe.collate(stored * 40, np.random.default_rng(0)).tensors
    timed, real = (
        tensors["timed"],
        torch.arange(tensors["mel"].shape[1]) < tensors["frames"][:, None],
    )
    speech = tensors["mel"][real & timed[:, None]]
    assert speech.mean(0).abs().max() < 0.03 and speech.std() == pytest.approx(1, abs=0.03)
    assert (~timed).float().mean() == pytest.approx(0.1, abs=0.03)
    assert tensors["withheld"].float().mean() == pytest.approx(0.1, abs=0.03)
    silence = recipe._examples._sound.restore(tensors["mel"][real & ~timed[:, None]])
    assert np.abs(recipe._examples._sound.mel.griffin_lim(silence[:50])).max() < 1e-5
    assert tensors["lengths"][~timed].unique().tolist() == [1]


def test_a_withheld_text_leaves_no_trace_and_guidance_pushes_away_from_that(opened):
    flow = opened[1].build().eval().requires_grad_(False)
    texts = [
        flow.read(torch.tensor([ids]), torch.tensor([len(ids)]), torch.tensor([language]))
        for ids, language in (([5, 6, 7], 0), ([9, 1], 1))
    ]

    def one_step(text, guidance):
        torch.manual_seed(0)
        return flow.sample(text, 9, 1, guidance)

    free, also_free = (one_step(flow.withhold(text, torch.tensor([True])), 0) for text in texts)
    told = one_step(texts[0], 0)
    assert free.allclose(also_free, atol=1e-6) and not free.allclose(told, atol=1e-3)
    assert one_step(texts[0], 2).allclose(told + 2 * (told - free), atol=1e-5)


def test_the_built_in_encoder_spells_any_script(opened):
    tokenizer = opened[1]._examples._tokenizer
    for text in ("নমস্কাৰ", "வணக்கம்", "ନମସ୍କାର <|end|>"):
        *ids, end = tokenizer.encode(text).ids
        assert tokenizer.decode(ids).strip() == text and end not in ids


@pytest.mark.slow
@pytest.mark.parametrize("release", ["first_release", "latest_release"])
def test_an_earlier_releases_export_says_what_it_said(release, request, tmp_path):
    before = np.array(request.getfixturevalue(release).ask(OLD_EXPORT, tmp_path))
    speaker = recipe_class("diffusion", None).load(tmp_path / "export", torch.device("cpu"))
    text = "two one " * 4
    now = say(speaker, text, "en", Sampling(2), 0)
    assert len(now) and now == pytest.approx(before / max(np.abs(before).max(), 1), abs=1e-4)
    slow = say(speaker, text, "en", Sampling(2, speed=0.5), 0)
    assert len(slow) == pytest.approx(2 * len(now), abs=2 * 320)
    with pytest.raises(UserError, match='no speaker "ann": it learnt none'):
        say(speaker, text, "en", Sampling(2, speaker="ann"), 0)

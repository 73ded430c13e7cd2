"""Parakeet's encoder under a CTC head, and every encoder cut short or split at `top_layers`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModel, WhisperConfig, WhisperModel

from speechmill.base.errors import UserError
from speechmill.batching.loader import Example
from speechmill.training.model import build_model
from tests.models.opened import open_recipe
from tests.models.small_parakeet import save_parakeet, sounds
from tests.models.test_ctc import CASE, CPU, make_recipe, save_wav2vec2, saying, with_random_head

HEAD = {"reads": [1], "width": 16, "layers": 1}
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def parakeet(tmp_path_factory):
    return save_parakeet(tmp_path_factory.mktemp("parakeet"))


@pytest.fixture(scope="module")
def examples(prepared):
    utterance = open_recipe(prepared)[1][0].utterance
    return [saying(Example(utterance, clip), "all good") for clip in sounds(0.64, 0.81, 1.37)]


def small(pretrained, folder, *, stored=False, top_layers=0, **model):
    model = {"layers": 2, "pool_after": None, "head": HEAD, "decoder": "greedy"} | model
    model |= {"consistency_weight": 0.3}
    keys = {"train": {"top_layers": top_layers, "dropout": 0.1}, "features": {"precompute": stored}}
    return make_recipe(pretrained, folder, preset="small", model=model, **keys)


@pytest.mark.parametrize("head", ["tdt", "ctc"])
def test_the_head_reads_what_the_stock_encoders_layers_give(examples, tmp_path, head):
    recipe = small(save_parakeet(tmp_path / "base", head), tmp_path / "tokenizer")
    model, stock = build_model(recipe), AutoModel.from_pretrained(tmp_path / "base").encoder
    assert len(model.asr.encoder.layers) == 2
    trained = {name.split(".")[1] for name, p in model.named_parameters() if p.requires_grad}
    assert trained == {"upsampler", "lm_head"}
    states, steps = recipe.frozen_output(model, recipe.collate(examples, RNG).tensors)
    for example, row, length in zip(examples, states, steps, strict=True):
        inputs = recipe._encoder.extractor(example.audio, sampling_rate=16_000, return_tensors="pt")
        made = stock(**inputs, output_hidden_states=True)
        expected = torch.cat(made.hidden_states[1:3], 2)[made.attention_mask.bool()]
        torch.testing.assert_close(row[:length].float(), expected, atol=5e-3, rtol=1e-3)


def test_an_export_has_frames_for_characters_and_runs_in_stock_transformers(
    parakeet, examples, tmp_path
):
    recipe, export = small(parakeet, tmp_path / "tokenizer"), tmp_path / "export"
    assert recipe.collate(examples[:1], RNG).counts["ctc"] == 8  # 10 frames, of the encoder's 8.
    model = with_random_head(build_model(recipe)).eval()
    recipe.export(model, export)
    loaded, clips = recipe.load(export, CPU), [example.audio for example in examples]
    assert loaded.frames_per_second == 37.5
    for clip, frames in zip(clips, loaded.log_probabilities(clips), strict=True):
        np.testing.assert_allclose(frames, loaded.log_probabilities([clip])[0], atol=1e-4)
        assert len(frames) == 3 * -(-len(clip) // 1280)
    texts = loaded.transcribe(clips, ["en"] * 3)
    stock = CASE["transcribe"](export, clips, ["en"] * 3)
    assert all(texts) and texts == [" ".join(t.replace("<unk>", "").split()) for t in stock]
    assert np.isfinite(loaded.log_probabilities([clips[0][:0]])[0]).all()

    again = small(export, tmp_path / "again").build().eval()
    tensors = recipe.collate(examples, RNG).tensors
    assert again(**tensors)["ctc"].item() == pytest.approx(model(**tensors)["ctc"].item())
    assert not small(export, tmp_path / "other", layers=1).build().asr.lm_head.weight.any()


def save_whisper(folder):
    shape = {"d_model": 16, "num_mel_bins": 16, "encoder_layers": 3, "decoder_layers": 1}
    shape |= {f"{s}_attention_heads": 2 for s in ("encoder", "decoder")}
    shape |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = WhisperConfig(vocab_size=4, begin_suppress_tokens=None, init_std=0.3, **shape)
    WhisperModel(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("save", "top_layers", "model"),
    [
        (save_parakeet, 0, {}),
        (save_parakeet, 1, {"layers": 3}),
        (save_parakeet, 5, {}),
        (save_whisper, 1, {}),
        (save_whisper, 1, {"layers": 3, "pool_after": 1}),
        (save_whisper, 1, {"pool_after": 1}),
        (save_wav2vec2, 0, {"layers": 1}),
        (lambda folder: save_wav2vec2(folder, "hubert", "group"), 1, {"layers": 1}),
    ],
)
def test_stored_layers_give_the_loss_of_the_whole_model(
    examples, tmp_path, save, top_layers, model
):
    base = save(tmp_path / "base")
    examples = [replace(e, audio=e.audio[: len(e.audio) // 640 * 640]) for e in examples]
    whole = small(base, tmp_path / "whole", top_layers=None, **model)
    expected = with_random_head(build_model(whole)).eval()(**whole.collate(examples, RNG).tensors)

    recipe = small(base, tmp_path / "split", stored=True, top_layers=top_layers, **model)
    split, heard = with_random_head(build_model(recipe)), recipe.collate(examples, RNG)
    rows = zip(examples, *recipe.frozen_output(split, heard.tensors), strict=True)
    stored = recipe.collate([replace(e, audio=row[:n].numpy()) for e, row, n in rows], RNG)
    assert stored.counts == heard.counts
    loss = split.eval()(**stored.tensors)["ctc"].item()
    assert loss == pytest.approx(split(**heard.tensors)["ctc"].item(), rel=1e-6)
    assert loss == pytest.approx(expected["ctc"].item(), rel=1e-3)
    split.train()(**stored.tensors)["ctc"].backward()
    assert all((p.grad is not None) == p.requires_grad for p in split.parameters())


@pytest.mark.parametrize("top_layers", [0, None])
def test_consistency_is_the_divergence_of_two_views(parakeet, examples, tmp_path, top_layers):
    recipe = small(parakeet, tmp_path / "tokenizer", top_layers=top_layers)
    model = with_random_head(build_model(recipe))
    tensors = recipe.collate(examples, RNG).tensors
    torch.manual_seed(0)
    losses = model(**tensors)
    torch.manual_seed(0)
    logits, frames = model.logits(tensors, views=2)
    views = [Categorical(logits=row[:n]) for row, n in zip(logits, frames, strict=True)]
    expected = sum(kl_divergence(views[at - 3], views[at]).sum() for at in range(6)) / 2
    assert 0 < losses["consistency"].item() == pytest.approx(expected.item(), 1e-3)
    assert model.eval()(**tensors)["consistency"] == 0


def test_more_layers_than_the_encoder_has_are_refused(parakeet, tmp_path):
    with pytest.raises(UserError, match=r"model\.layers: the encoder has only 3, not 8"):
        small(parakeet, tmp_path / "tokenizer", layers=8)

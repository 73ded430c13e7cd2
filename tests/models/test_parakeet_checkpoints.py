"""Checkpoints as users' own scripts saved them, and the CTC loss that a GPU gets."""

import argparse
import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from models.parakeet import lightning
from models.parakeet.ctc import ctc_loss
from speechmill.base.errors import UserError
from speechmill.modeling.no_weights import REHEARSING_GPU
from speechmill.modeling.pretrained import fingerprint_pretrained
from tests.models.test_parakeet import (
    CLIPS,
    ENCODER,
    RunsCode,
    exported,
    new_recipe,  # noqa: F401
    restored,
    tensors_of,
)
from tests.training.test_cuda import HostReads

pytestmark = pytest.mark.xdist_group("parakeet")
USUAL = ["hi", "bn", "ta", "te", "mr", "gu", "kn", "ml", "pa", "or", "as", "en"]
SHAPE = {"mel_bins": 24, "encoder": ENCODER | {"scale_input": True}, "joint_width": 12}


@pytest.fixture(scope="module")
def theirs(new_recipe, tmp_path_factory):  # noqa: F811
    """Stock NeMo's model with a table of language vectors, saved by Lightning and by NeMo."""
    from lightning.pytorch import Trainer

    folder = tmp_path_factory.mktemp("theirs")
    recipe = new_recipe(model=SHAPE | {"language_vector": False})
    asr = restored(exported(recipe, recipe.build(), folder / "start") / "model.nemo")
    asr._lang_embed = torch.nn.Embedding(len(USUAL), ENCODER["width"])
    trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(asr)
    trainer.save_checkpoint(folder / "last.ckpt")
    asr.save_to(folder / "last.nemo")
    (folder / "tokenizer.model").write_bytes((recipe._folder / "tokenizer.model").read_bytes())
    return folder, asr


def logits(asr, encoded, text):
    written = asr.decoder(targets=text, target_length=torch.tensor([text.shape[1]]))[0]
    joint = asr.joint(encoder_outputs=encoded, decoder_outputs=written)
    return joint, asr.ctc_decoder(encoder_output=encoded)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "order"), [("last.ckpt", None), ("last.nemo", USUAL[::-1])])
def test_a_scripts_checkpoint_gives_the_same_logits_in_each_language(
    new_recipe,  # noqa: F811
    theirs,
    capsys,
    name,
    order,
):
    folder, asr = theirs
    keys = {"reuse_heads": True, "pretrained_languages": order}
    keys |= {"pretrained_tokenizer": str(folder / "tokenizer.model")} if ".ckpt" in name else {}
    recipe = new_recipe(model=keys, pretrained=str(folder / name))
    model, tensors = recipe.build().eval(), tensors_of(recipe)
    assert "New: nothing. Not used: nothing. The rows of _lang_embed" in capsys.readouterr().err
    for at, (language, _, audio) in enumerate(CLIPS):
        audio, length = torch.tensor(audio)[None], torch.tensor([len(audio)])
        wanted, frames = asr(input_signal=audio, input_signal_length=length)
        wanted = wanted + asr._lang_embed.weight[(order or USUAL).index(language)][:, None]
        encoded, _ = model.encode(audio, length, tensors["languages"][at, None])
        text = tensors["text"][at, None]
        torch.testing.assert_close(
            logits(model.asr, encoded[..., : frames[0]], text),
            logits(asr, wanted[..., : frames[0]], text),
            rtol=0,
            atol=1e-3,
        )


@pytest.mark.slow
def test_what_a_checkpoint_does_not_say_is_asked_for(new_recipe, theirs, tmp_path):  # noqa: F811
    folder, _ = theirs
    other = new_recipe({"en": ["a"]})._folder / "tokenizer.model"
    for keys, message in [
        ({"reuse_heads": True}, r"name its tokenizer\.model in model\.pretrained_tokenizer"),
        ({"reuse_heads": True, "pretrained_tokenizer": __file__}, "not a SentencePiece model"),
        ({"reuse_heads": True, "pretrained_tokenizer": str(other)}, r"has \d+ pieces, and the"),
        ({"pretrained_languages": ["hi", "en"]}, r"shape \[12, 16\], not \[2, 16\]"),
        ({"pretrained_languages": ["hi", "hi"]}, "hi is listed twice"),
    ]:
        with pytest.raises(UserError, match=message):
            new_recipe(model=keys, pretrained=str(folder / "last.ckpt")).build()


@pytest.mark.slow
def test_a_rehearsal_builds_the_same_layers_without_nemos_slow_constructor(new_recipe):  # noqa: F811
    recipe = new_recipe()
    with torch.device("meta"):
        rehearsed = recipe.build()
    real = recipe.build()
    for part in ("preprocessor", "encoder", "decoder", "joint", "ctc_decoder"):
        assert repr(getattr(rehearsed.asr, part)) == repr(getattr(real.asr, part))
    shapes = [{name: t.shape for name, t in m.state_dict().items()} for m in (rehearsed, real)]
    assert shapes[0] == shapes[1] and rehearsed.blank == real.blank


def test_a_ckpt_gives_its_tensors_and_runs_nothing(tmp_path):
    whole = torch.arange(12.0).view(3, 4)
    weights = {"a": whole.T, "b": whole[1, 1:], "c": whole.bfloat16(), "d": torch.tensor(7)}
    others = [RunsCode(tmp_path / "ran"), np.float64(1), argparse.Namespace(a={1}), tmp_path]
    others += [collections.defaultdict(list, a=[1]), collections.deque([1, 2]), torch.float16]
    saved = {"state_dict": collections.OrderedDict(weights), "callbacks": others}
    torch.save(saved, file := tmp_path / "a.ckpt")
    torch.testing.assert_close(lightning.read_weights(file), weights)
    assert lightning.read_config(file) == {} and not (tmp_path / "ran").exists()

    data = file.read_bytes()
    flipped = data.replace(whole.numpy().tobytes(), bytes(whole.nbytes))
    for damaged in (data[: len(data) // 2], flipped, b"", b"version https://git-lfs"):
        file.write_bytes(damaged)
        with pytest.raises(UserError, match=r"a\.ckpt is damaged"):
            lightning.read_weights(file)


def test_a_ckpt_counts_in_its_folders_fingerprint_only_where_it_is_the_model(tmp_path):
    def fingerprints():
        for content in (b"one", b"two"):
            (tmp_path / "a.ckpt").write_bytes(content)
            yield fingerprint_pretrained(str(tmp_path), "")

    assert len(set(fingerprints())) == 2
    (tmp_path / "a.nemo").touch()
    assert len(set(fingerprints())) == 1


ROWS = st.tuples(st.integers(1, 12), st.lists(st.integers(0, 2), max_size=6))


@given(st.lists(ROWS, min_size=1, max_size=4), st.sampled_from([1, 30]))
def test_the_gpus_ctc_loss_and_gradient_are_pytorchs(rows, sharpness):
    """With repeated tokens, empty transcripts and those that cannot fit."""
    frames, lengths = torch.tensor([(size, len(text)) for size, text in rows]).T
    text = torch.tensor([text + [0] * (6 - len(text)) for _, text in rows])
    scores = torch.randn(12, len(rows), 4, generator=torch.Generator().manual_seed(0)) * sharpness
    scores.requires_grad_()
    ours = ctc_loss(scores.log_softmax(2), text, frames, lengths, blank=3)
    wanted = functional.ctc_loss(
        scores.double().log_softmax(2), text, frames, lengths, 3, "sum", zero_infinity=True
    ).float()
    results = [(loss, torch.autograd.grad(loss, scores)) for loss in (ours, wanted)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_gpus_ctc_loss_does_not_hide_a_nan():
    one = torch.tensor([1])
    assert ctc_loss(torch.full((2, 1, 3), torch.nan), one[None], one, one, blank=2).isnan()


@pytest.mark.slow
def test_a_pass_as_on_a_gpu_has_the_same_losses_and_reads_nothing_on_the_host(new_recipe):  # noqa: F811
    recipe = new_recipe(
        train={"dropout": 0, "spec_augment": {"time_masks": 0, "frequency_masks": 0}}
    )
    model, tensors = recipe.build(), tensors_of(recipe)
    expected, token = model(**tensors), REHEARSING_GPU.set(True)
    try:
        with HostReads() as reads:
            sum((losses := model(**tensors)).values()).backward()
    finally:
        REHEARSING_GPU.reset(token)
    assert not reads.found and "_ctc_loss" not in reads.seen
    torch.testing.assert_close(losses, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_pass_never_waits_for_the_gpu(new_recipe):  # noqa: F811
    recipe = new_recipe()
    model, tensors = recipe.build().cuda(), {k: t.cuda() for k, t in tensors_of(recipe).items()}
    for mode in ("default", "error"):  # The first pass sets up cuFFT and cuDNN.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            sum(model(**tensors).values()).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")

"""The recipe against stock NeMo. test_listening.py has what it shares with other recipes."""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file
from transformers.loss.loss_tdt import tdt_loss

import speechmill
from speechmill.base.errors import UserError
from speechmill.batching.loader import Example
from speechmill.corpus.store import Utterance
from speechmill.modeling.pretrained import fingerprint_pretrained
from speechmill.params.entry import resolve_entry
from speechmill.recipe import load_recipe, recipe_class
from speechmill.training.model import build_model, group_members, merge_lora, tune_blocks

# NeMo's import alone is slow, so one worker runs all the tests that need it.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("parakeet")]
ENCODER = {"layers": 2, "width": 16, "heads": 2, "expansion": 1}
SMALL = {
    "mel_bins": 16,
    "subsampling_channels": 4,
    "encoder": ENCODER,
    "predictor": {"layers": 1, "width": 8},
    "joint_width": 8,
}
ENGLISH = {"en": ["one two three", "three two"]}
BOTH = {"hi": ["एक दो तीन", "दो"], **ENGLISH}


def noise(samples):
    return 0.1 * np.random.default_rng(samples).standard_normal(samples, np.float32)


CLIPS = [("hi", "एक दो", noise(9000)), ("en", "three two one", noise(16_050))]
EXAMPLES = [
    Example(Utterance(0, "u", language, text, 1.0, None, Path(), 0, 0, None), audio)
    for language, text, audio in CLIPS
]


@pytest.fixture(scope="module")
def new_recipe(tmp_path_factory):
    def new_recipe(texts=BOTH, model=None, **entry):
        entry = {"recipe": "parakeet", "model": SMALL | (model or {}), **entry}
        settings, folder = resolve_entry(entry, None, "m"), tmp_path_factory.mktemp("tokenizer")
        recipe_class("parakeet").write_tokenizer(settings, texts, folder)
        return load_recipe(settings, folder)

    return new_recipe


def exported(recipe, model, folder):
    folder.mkdir(exist_ok=True)
    recipe.export(model.eval(), folder)
    return folder


def restored(file):
    from nemo.collections.asr.models import ASRModel

    return ASRModel.restore_from(str(file)).eval()


@pytest.fixture(scope="module")
def bilingual(new_recipe, tmp_path_factory):
    """A recipe, its model, whose language vectors are large enough to matter, and their export."""
    recipe = new_recipe()
    model = build_model(recipe)
    torch.nn.init.normal_(model.languages.weight, std=3)
    return recipe, model, exported(recipe, model, tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def released(new_recipe, tmp_path_factory):
    """An English model of another shape, saved by stock NeMo, and its tensors."""
    folder = tmp_path_factory.mktemp("released")
    shape = {"mel_bins": 24, "encoder": ENCODER | {"layers": 1, "bias": False}, "joint_width": 12}
    recipe = new_recipe(ENGLISH, shape | {"language_vector": False}, train={"dropout": 0.1})
    asr = restored(exported(recipe, recipe.build(), folder / "ours") / "model.nemo")
    asr.cfg.speechmill = {}
    asr.save_to(folder / "small.nemo")
    return folder / "small.nemo", asr.state_dict()


def tensors_of(recipe, examples=EXAMPLES):
    return recipe.collate(examples, np.random.default_rng(0)).tensors


def test_both_losses_are_those_of_stock_nemos_modules_in_each_languages_archive(bilingual):
    recipe, model, export = bilingual
    expected = {"tdt": 0.0, "ctc": 0.0}
    for language, transcript, audio in CLIPS:
        asr = restored(export / f"{language}.nemo")
        text = torch.tensor([asr.tokenizer.text_to_ids(transcript)])
        length, blank = torch.tensor([text.shape[1]]), asr.tokenizer.vocab_size
        encoded, frames = asr(
            input_signal=torch.tensor(audio)[None], input_signal_length=torch.tensor([len(audio)])
        )
        written = asr.decoder(targets=text, target_length=length)[0]
        joint = asr.joint(encoder_outputs=encoded, decoder_outputs=written)
        heads = joint.tensor_split([blank + 1], -1)
        expected["tdt"] += tdt_loss(
            *heads, text, frames, length, blank, range(5), 0.02, "sum"
        ).item()
        expected["ctc"] += asr.ctc_loss(
            log_probs=asr.ctc_decoder(encoder_output=encoded),
            targets=text,
            input_lengths=frames,
            target_lengths=length,
        ).item()
    losses = {name: loss.item() for name, loss in model(**tensors_of(recipe)).items()}
    assert losses == pytest.approx(expected, rel=1e-4)


def test_precomputed_features_give_the_losses_of_the_audio(bilingual):
    recipe, model, _ = bilingual
    mixed = [Example(EXAMPLES[0].utterance, recipe.features(EXAMPLES[0].audio)), EXAMPLES[1]]
    stored, heard = model(**tensors_of(recipe, mixed)), model(**tensors_of(recipe))
    torch.testing.assert_close(stored, heard, rtol=1e-3, atol=0)


def test_the_language_vector_is_the_same_in_validation_transcription_and_each_archive(bilingual):
    recipe, model, export = bilingual
    audio, tensors = EXAMPLES[1].audio, tensors_of(recipe, [EXAMPLES[1]] * 2)
    validated = recipe.predict(model, tensors | {"languages": torch.tensor([0, 1])})
    assert validated[0] != validated[1]
    whole = recipe.load(export, torch.device("cpu"))
    assert whole.transcribe([audio] * 2, ["hi", "en"]) == validated
    alone = recipe.load(export / "hi.nemo", torch.device("cpu"))
    assert alone.transcribe([audio], ["hi"]) == validated[:1]
    with pytest.raises(UserError, match=r'language "en"\. It knows: hi\.'):
        alone.transcribe([audio], ["en"])


def test_an_export_is_the_same_bytes_again_and_names_no_path(bilingual, tmp_path):
    recipe, model, export = bilingual
    again = exported(recipe, model, tmp_path)
    names = {file.name for file in again.iterdir()}
    assert names > {"en.nemo", "hi.nemo", "languages.safetensors", "config.json"}
    assert all((again / name).read_bytes() == (export / name).read_bytes() for name in names)
    assert str(tmp_path.parent).encode() not in (again / "hi.nemo").read_bytes()


def test_transcribe_knows_an_archive_from_elsewhere_and_prints_nothing_of_nemos(
    released, tmp_path, capfd
):
    soundfile.write(tmp_path / "a.wav", noise(20_000), 16_000, "FLOAT")
    for model in (released[0], released[0].parent):
        text = speechmill.load(model).transcribe(tmp_path / "a.wav", "en", beams=2)
    assert capfd.readouterr() == ("", "") and text


def assert_has(model, tensors, part):
    loaded = {name: t for name, t in model.asr.state_dict().items() if name.startswith(part)}
    assert loaded and all(tensor.equal(tensors[name]) for name, tensor in loaded.items())


def test_an_archive_in_the_hubs_cache_gives_the_encoder_its_shape_and_weights(
    new_recipe, released, tmp_path, monkeypatch, capsys
):
    """As NVIDIA's repositories are laid out, with no config.json."""
    snapshot = tmp_path / "models--owner--small/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    shutil.copy(released[0], snapshot)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fingerprint_pretrained("owner/small", "pretrained") == "a" * 40

    recipe = new_recipe(pretrained="owner/small")
    model = recipe.build()
    assert_has(model, released[1], "encoder.")
    assert model.asr.joint.joint_hidden == 8 and model(**tensors_of(recipe))["tdt"].isfinite()
    count = sum(name.startswith("encoder.") for name in released[1])
    assert capsys.readouterr().err == (
        f"Loaded from small.nemo: {count} tensors of encoder. New: decoder, joint, ctc_decoder, "
        "the vectors of hi en. Not used: 2 tensors of ctc_decoder, 5 tensors of decoder, "
        "6 tensors of joint.\n"
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda asr: asr.encoder.state_dict(),
        lambda asr: {"step": 3, "model": asr.state_dict(prefix="module._orig_mod.")},
    ],
    ids=["encoder alone", "a training script's checkpoint"],
)
def test_a_pt_file_fills_the_encoder(new_recipe, bilingual, tmp_path, wrap):
    asr = bilingual[1].asr
    torch.save(wrap(asr), tmp_path / "a.pt")
    assert_has(new_recipe(pretrained=str(tmp_path / "a.pt")).build(), asr.state_dict(), "encoder.")


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_a_pt_file_that_does_not_fit_or_would_run_code_is_refused(new_recipe, bilingual, tmp_path):
    whole, file = bilingual[1].asr.encoder.state_dict(), tmp_path / "a.pt"
    short = {name: t for name, t in whole.items() if name != "layers.1.norm_conv.bias"}
    for saved, message in [
        (short, r"lacks 1 of the \d+ tensors .* such as encoder.layers.1.norm_conv.bias"),
        (whole | {"pre_encode.out.bias": torch.zeros(3)}, r"shape \[3\], where the model has \[16"),
        (whole | {"extra": RunsCode(tmp_path / "ran")}, "holds more than tensors"),
    ]:
        torch.save(saved, file)
        with pytest.raises(UserError, match=message):
            new_recipe(pretrained=str(file)).build()
    assert not (tmp_path / "ran").exists()
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UserError, match="is damaged"):
        new_recipe(pretrained=str(file)).build()


def test_an_unusable_archive_is_known_at_the_tokenizer_stage(new_recipe, released, tmp_path):
    def refuses(message, place=tmp_path / "a.nemo", **entry):
        with pytest.raises(UserError, match=message):
            new_recipe(pretrained=str(place), **entry)

    refuses("holds no NeMo model", tmp_path)
    (tmp_path / "a.nemo").write_bytes(b"not a tar")
    refuses("not a NeMo archive")
    with tarfile.open(released[0]) as tar:
        config = tar.extractfile("./model_config.yaml").read().decode()
    for old, new, message in [
        ("per_feature", "NA", "preprocessor.normalize: NA"),
        ("ConformerEncoder", "ConvASREncoder", "no Conformer encoder"),
        ("tdt_kwargs", "rnnt_kwargs", "not a TDT model"),
    ]:
        (tmp_path / "config").write_text(config.replace(old, new))
        with tarfile.open(tmp_path / "a.nemo", "w:gz") as tar:
            tar.add(tmp_path / "config", "model_config.yaml")
        refuses(message, model={"reuse_heads": True})
    shutil.copy(released[0], tmp_path)
    refuses("holds 2 models. Name one", tmp_path)


def test_adding_a_language_keeps_old_ids_rows_and_language_vectors(new_recipe, bilingual, tmp_path):
    old_recipe, old, export = bilingual
    texts = {"ta": ["ஒன்று இரண்டு"], **BOTH}
    entry = {"pretrained": str(export), "train": {"dropout": 0.1}}
    recipe = new_recipe(texts, {"reuse_heads": True, "joint_width": 99}, **entry)
    new = recipe.build().eval()
    before, after = tensors_of(old_recipe), tensors_of(recipe)
    assert after["text"].equal(before["text"])
    assert min(new.asr.tokenizer.text_to_ids(texts["ta"][0])) >= old.blank
    heard = [
        m.encode(t["audio"], t["lengths"], t["languages"]) for m, t in ((old, before), (new, after))
    ]
    torch.testing.assert_close(*heard)
    for rows_of in (
        lambda asr: asr.decoder.prediction["embed"].weight,
        lambda asr: asr.joint.joint_net[-1].weight,
        lambda asr: asr.ctc_decoder.decoder_layers[0].bias,
    ):
        was, now = rows_of(old.asr), rows_of(new.asr)
        assert torch.cat([now[: old.blank], now[new.blank :]]).equal(was)
        assert (now[old.blank : new.blank] - was[: old.blank].mean(0)).abs().max() < 0.5
    added = new.asr.decoder.prediction["embed"].weight[old.blank : new.blank]
    assert len(added.unique(dim=0)) == len(added) > 0
    assert set(load_file(exported(recipe, new, tmp_path) / "languages.safetensors")) == set(texts)


def test_checkpointing_sees_each_layers_input_and_changes_no_gradient(new_recipe):
    """PyTorch saves a GPU's random state only if it finds a tensor among positional arguments."""
    gradients, positional = [], []
    for checkpointing in (False, True):
        recipe = new_recipe(train={"dropout": 0.3, "activation_checkpointing": checkpointing})
        model = build_model(recipe)
        recipe.blocks(model)[0].register_forward_pre_hook(lambda _, args: positional.append(args))
        tune_blocks(recipe, model)
        sum(model(**tensors_of(recipe)).values()).backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert [len(args) for args in positional] == [1, 1, 1]  # The last is the recomputation.
    torch.testing.assert_close(*gradients)


def test_lora_under_bf16_trains_the_heads_and_exports_a_stock_model(new_recipe, tmp_path):
    recipe = new_recipe(train={"lora": {"rank": 2}})
    model = build_model(recipe)
    with torch.autocast("cpu", torch.bfloat16):
        sum(model(**tensors_of(recipe)).values()).backward()
        with torch.no_grad():
            assert len(recipe.predict(model.eval(), tensors_of(recipe))) == 2
    for name, parameter in model.named_parameters():
        trained = "lora_" in name or not name.startswith("asr.encoder")
        assert (parameter.grad is not None) == trained, name
    merge_lora(model)
    assert restored(exported(recipe, model, tmp_path) / "hi.nemo").encoder.n_layers == 2


def test_a_missing_extra_stops_the_first_stage_and_transcribe(
    new_project, released, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "nemo", None)
    with pytest.raises(SystemExit):
        new_project.set("models.cohere", {"recipe": "parakeet"}).run_stages("inventory")
    assert capsys.readouterr().err == (
        "error: params.yaml, models.cohere.recipe: parakeet needs nemo, which is not installed. "
        'In your clone of Speechmill, run: pip install ".[nemo]"\n'
    )
    with pytest.raises(UserError, match=r'pip install "\.\[nemo\]"'):
        speechmill.load(released[0])


def test_the_full_preset_has_its_recipes_settings_and_about_1_1_billion_parameters(tmp_path):
    full = resolve_entry({"recipe": "parakeet", "preset": "full"}, None, "models.parakeet")
    assert full.pretrained == "nvidia/parakeet-tdt-1.1b" and not full.model["reuse_heads"]
    assert full.tokenizer.vocab_size == 32_768
    batch, train = full.batch, full.train
    assert (batch.min_duration_s, batch.max_duration_s, batch.temperature) == (0.5, 20, 0.3)
    assert (train.steps, train.micro_batches, train.processes) == (200_000, 8, 8)
    assert batch.max_seconds * train.micro_batches == 120 * 32  # The same audio in fewer passes.
    assert train.learning_rate == 1e-3 and list(train.groups) == ["encoder"]
    encoder = train.groups["encoder"]
    assert (encoder.learning_rate, encoder.frozen_until) == (2e-5, 5000)

    # Under a small vocabulary, as NeMo's configuration would take long over 32,768 pieces.
    settings = full.model_copy(update={"pretrained": None})
    recipe_class("parakeet").write_tokenizer(settings, BOTH, tmp_path)
    recipe = load_recipe(settings, tmp_path)
    ctc = [recipe.loss_weights(step)["ctc"] for step in (0, 1500, 3000, 9000)]
    assert ctc == pytest.approx([0, 0.15, 0.3, 0.3]) and recipe.loss_weights(9000)["tdt"] == 0.7
    with torch.device("meta"):
        model = recipe.build()
    assert all(p.is_meta for p in model.parameters() if p.numel() > 1024)
    asr, groups = model.asr, group_members(recipe, model)
    assert (asr.encoder.n_layers, asr.encoder.d_model, asr.encoder.subsampling_factor) == (
        42,
        1024,
        8,
    )
    assert asr.joint.joint_hidden == 640 and asr.cfg.decoding.durations == [0, 1, 2, 3, 4]
    assert model.languages.weight.shape == (2, 1024)
    assert {p for layer in groups["encoder"] for p in layer} == set(asr.encoder.parameters())
    rest = (32_768 - model.blank) * (640 + 641 + 1025)  # The embedding, the joint and CTC.
    assert sum(p.numel() for p in model.parameters()) + rest == pytest.approx(1.1e9, rel=0.05)


def test_new_language_vectors_have_a_standard_deviation_of_0_02(new_recipe):
    model = build_model(new_recipe({f"l{number}": ["a"] for number in range(100)}))
    assert model.languages.weight.std().item() == pytest.approx(0.02, rel=0.1)


@pytest.mark.accuracy
def test_the_tiny_preset_learns_real_speech(new_project, real_data):
    new_project.set("corpus.sources", [{"path": str(real_data / "digits/manifest.parquet")}])
    shorter = {"batch": {"max_seconds": 8}, "train": {"steps": 500, "micro_batches": 1}}
    new_project.set("models.cohere", {"recipe": "parakeet", **shorter}).prepare().train()
    new_project.run_stages("evaluate")
    scores = json.loads((new_project.root / "metrics/cohere.json").read_text())
    assert scores["words"] == 200 and scores["wer"] <= 0.1


def test_the_lstm_never_asks_cudnn_for_dropout_and_computes_what_the_stock_one_does(new_recipe):
    """cuDNN would rebuild its dropout state, with a wait, after each micro-batch's reseeding."""

    class Rates(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            rates.extend([args[5]] if func is torch.lstm else [])
            return func(*args, **(kwargs or {}))

    recipe = new_recipe(model={"predictor": {"layers": 3, "width": 8}}, train={"dropout": 0.3})
    model, results = build_model(recipe), []
    lstm = model.asr.decoder.prediction["dec_rnn"].lstm
    for kind in (type(lstm), torch.nn.LSTM):
        lstm.__class__, rates = kind, []
        model.zero_grad()
        torch.manual_seed(0)
        with Rates():
            loss = model(**tensors_of(recipe))["tdt"]
        loss.backward()
        results.append((max(rates), loss, lstm.weight_ih_l0.grad))
    (ours, *computed), (stock, *expected) = results
    assert (ours, stock) == (0, 0.3)
    torch.testing.assert_close(computed, expected)


def test_a_released_model_decodes_without_the_other_ranks(released, tmp_path, monkeypatch):
    asr = restored(released[0])
    asr.cfg.encoder.sync_max_audio_length = True  # NeMo's default.
    asr.save_to(tmp_path / "released.nemo")
    model = recipe_class("parakeet").load(tmp_path / "released.nemo", torch.device("cpu"))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: pytest.fail("It waits."))
    assert len(model.transcribe([CLIPS[1][2]], ["en"])) == 1

"""Random models, whose texts depend on every weight, in ONNX and through their cards' calls."""

import json

import numpy as np
import pytest
import torch
from transformers import Wav2Vec2Config, Wav2Vec2Model

from speechmill.conversion.convert import convert_model
from speechmill.evaluation.scoring import count_errors
from speechmill.modeling.exports import ExportInfo
from speechmill.modeling.opening import open_model
from speechmill.modeling.recogniser import Recogniser
from tests.conversion.scripts import call_of, card_call
from tests.models.opened import export_in_process, open_recipe, use_case

pytestmark = pytest.mark.slow


def random_export(project, recipe_name, **keys):
    recipe, examples = open_recipe(use_case(project, recipe_name, **keys))
    torch.manual_seed(0)
    model = recipe.build()
    for name, weight in model.named_parameters():
        if name.startswith(("asr.lm_head", "asr.unpool", "languages")):  # They start at zero.
            weight.data.normal_()
    return export_in_process(project, recipe, model), examples[::8]


def assert_same_texts(calls, model, examples):
    """From 0.5 to 30 s, and past the window."""
    speech = np.concatenate([example.audio for example in examples])
    clips = [np.resize(speech, samples) for samples in (8_000, 20_001, 480_000, 500_000)]
    languages = ["hi", "en", "hi", "en"]
    expected = [
        Recogniser(model, keeps_silence=True).transcribe([c], [x])[0]
        for c, x in zip(clips, languages, strict=True)
    ]
    kept = [at for at, hypothesis in enumerate(expected) if not hypothesis.looped]
    assert len(kept) > 1 and all(expected[at].text for at in kept)
    for call in calls:
        found = [call(clips[at], languages[at]) for at in kept]
        assert count_errors([expected[at].text for at in kept], found).summary()["cer"] < 0.005


def in_speechmill(folder):
    decoder = Recogniser(open_model(folder).network(), keeps_silence=True)
    return lambda clip, language: decoder.transcribe([clip], [language])[0].text


def test_a_pooled_whisper_encoder_keeps_its_language_model(project, command, tmp_path):
    keys = {"model.decoder": "language_model", "model.pool_after": 0}
    export, examples = random_export(project, "ctc", **keys)
    project.set("models.cohere.convert", {"forms": ["onnx"], "max_samples": 2})
    project.run_stages("inventory", "convert")
    out, model = project.root / "data/converted/cohere/onnx", open_model(export).network()
    check = json.loads((out.parent / "checks.json").read_text())["forms"]["onnx"]
    assert (check["clips"], check["synthetic"]) == (2, False) and model.search.weight
    calls = card_call(export), call_of(out / "transcribe.py"), in_speechmill(out)
    assert_same_texts(calls, model, examples)
    # Every remainder of frames, by the convolution's two and the pooling's two.
    clips = [examples[0].audio[:samples] for samples in (0, 4000, 4160, 4320, 4480)]
    converted = open_model(out).network()
    assert converted.vocabulary == model.vocabulary
    assert converted.frames_per_second == model.frames_per_second
    pairs = zip(converted.log_probabilities(clips), model.log_probabilities(clips), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, atol=5e-3)
    assert str(tmp_path).encode() not in (out / "model.onnx").read_bytes()
    assert b"site-packages" not in (out / "model.onnx").read_bytes()

    source = project.root / "demo/small.parquet"
    for name, folder in (("before", export), ("after", out)):
        command("evaluate", folder, source, "--out", tmp_path / name)
    before, after = (
        json.loads((tmp_path / n / "metrics.json").read_text()) for n in ("before", "after")
    )
    assert before["cer"] == after["cer"] > 0


@pytest.mark.cluster
def test_wav2vec2_runs_in_sherpa_onnx_as_float_and_int8(project, command, tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 256, "conv_dim": [8] * 7}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_conv_pos_embeddings": 16}
    Wav2Vec2Model(Wav2Vec2Config(**shape)).save_pretrained(tmp_path / "wav2vec2")
    keys = {"pretrained": str(tmp_path / "wav2vec2"), "model.decoder": "greedy"}
    export, examples = random_export(project, "ctc", **keys)
    output = command("convert", export, "--to", "onnx", "--out", tmp_path / "float")
    assert "Checked in sherpa-onnx on 24 clips of synthetic speech" in output
    calls = card_call(export), call_of(tmp_path / "float/transcribe.py")
    calls += (in_speechmill(tmp_path / "float"),)
    assert_same_texts(calls, open_model(export).network(), examples)

    command("convert", export, "--to", "onnx", "--int8", "--out", tmp_path / "int8")
    small, large = ((tmp_path / name / "model.onnx").stat().st_size for name in ("int8", "float"))
    assert small < 0.7 * large


@pytest.mark.cluster
@pytest.mark.parametrize("layout", ["transformers", "nemo"])
def test_parakeet_has_a_joiner_for_each_language(project, tmp_path, layout):
    from sherpa_onnx import OfflineRecognizer

    export, examples = random_export(project, "parakeet")
    if layout == "nemo":  # As earlier releases exported it.
        (export / "config.json").unlink()
        ExportInfo.load(export).save(export)
    out, model = tmp_path / "onnx", open_model(export).network()
    convert_model(open_model(export), "onnx", out, [e.utterance for e in examples], 0.01)
    ours, clip = in_speechmill(out), examples[0].audio
    # The card calls NeMo. Random weights write broken UTF-8, which transformers repairs otherwise.
    card = [card_call(export)] if layout == "nemo" else []
    assert_same_texts([*card, call_of(out / "transcribe.py"), ours], model, examples)
    assert ours(clip, "hi") != ours(clip, "en")

    clips = open_model(out).network().encode([clip, clip])
    texts = ["one two", ""]
    for text, found in zip(texts, clips.likelihoods(texts, ["en", "en"]), strict=True):
        assert [word.text for word in found.words] == text.split()
        assert found.total < found.best < 0
    assert all(clips.transcribe(["hi", "en"], beams=2))

    files = ("encoder.onnx", "decoder.onnx", "joiner.hi.onnx", "tokens.txt")
    paths = (str(out / file) for file in files)
    sherpa = OfflineRecognizer.from_transducer(*paths, model_type="nemo_transducer")
    stream = sherpa.create_stream()
    stream.accept_waveform(16_000, clip)
    sherpa.decode_stream(stream)
    assert stream.result.tokens


@pytest.mark.parametrize("recipe", ["cohere", "qwen", "whisper"])
def test_the_cards_call_writes_what_speechmill_does(project, recipe):
    """This Whisper has a window of 2 s."""
    export, examples = random_export(project, recipe)
    model, call = open_model(export).network(), card_call(export)
    for example in examples[::2]:
        clip, language = example.audio[:8_000], example.utterance.language
        (ours,), stock = model.transcribe([clip], [language]), call(clip, language)
        shorter, longer = sorted((ours, stock), key=len)  # Their limits may differ by a token.
        assert longer.startswith(shorter[:-3]) and len(shorter) > 0.8 * len(longer) > 0

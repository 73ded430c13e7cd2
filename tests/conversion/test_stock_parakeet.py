"""Parakeet in transformers' layout, converted: in Speechmill, by its script and in sherpa-onnx."""

import numpy as np
import pytest
import regex
import soundfile
import torch
from safetensors.torch import save_file
from sherpa_onnx import OfflineRecognizer

from speechmill.conversion import writing
from speechmill.conversion.convert import convert_model
from speechmill.conversion.stock_parakeet import convert_stock_parakeet
from speechmill.inference.blocks import whole_file
from speechmill.modeling.opening import open_model
from speechmill.runtimes.converted import open_session
from speechmill.runtimes.parakeet.onnx import open_onnx_parakeet
from tests.conversion.scripts import call_of
from tests.models.small_parakeet import save_parakeet, sounds

CLIPS = sounds(0.01, 0.5, 1.27, 3.3)


def converted(folder, form, out):
    out.mkdir()
    return open_onnx_parakeet(out, convert_stock_parakeet(folder, form, out, []), None)


@pytest.mark.parametrize("head", ["tdt", "rnnt", "ctc"])
def test_float_writes_the_same_in_the_languages_script(head, tmp_path):
    stored, out = open_model(save_parakeet(tmp_path / "model", head)), tmp_path / "onnx"
    soundfile.write(tmp_path / "a.wav", CLIPS[-1], 16_000)
    convert_model(stored, "onnx", out, [whole_file(tmp_path / "a.wav", "en")], 0.01)
    before, after, call = (
        stored.network(),
        open_model(out).network(),
        call_of(out / "transcribe.py"),
    )
    for language, other in (("en", "Cyrillic"), ("uk", "Latin")):
        expected = before.transcribe(CLIPS[1:], [language] * 3)
        assert expected[-1] and not regex.search(rf"\p{{{other}}}", "".join(expected))
        assert after.transcribe(CLIPS[1:], [language] * 3) == expected
        assert [call(clip, language) for clip in CLIPS[1:]] == expected
    assert after.transcribe(CLIPS[2:], ["en"] * 2, 3) == before.transcribe(CLIPS[2:], ["en"] * 2, 3)
    assert [*map(len, after.parts.encode(CLIPS))] == [*map(len, before.parts.encode(CLIPS))]

    if head == "ctc":
        sherpa = OfflineRecognizer.from_nemo_ctc(str(out / "model.onnx"), str(out / "tokens.txt"))
    else:
        files = (out / f for f in ("encoder.onnx", "decoder.onnx", "joiner.onnx", "tokens.txt"))
        sherpa = OfflineRecognizer.from_transducer(*map(str, files), model_type="nemo_transducer")
    stream = sherpa.create_stream()
    stream.accept_waveform(16_000, CLIPS[-1])
    sherpa.decode_stream(stream)
    assert stream.result.tokens


def test_int8_is_near_and_a_large_graph_keeps_its_weights_apart(tmp_path, monkeypatch):
    folder = save_parakeet(tmp_path / "model")
    (expected,) = open_model(folder).network().parts.encode(CLIPS[-1:])
    monkeypatch.setattr(writing, "LARGEST_SINGLE_FILE", 0)
    (found,) = converted(folder, "onnx-int8", tmp_path / "int8").parts.encode(CLIPS[-1:])
    assert (tmp_path / "int8/encoder.onnx.data").exists()
    assert 1e-3 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.05


def test_each_language_has_its_joiner_and_padding_changes_no_frame(tmp_path):
    folder, languages = save_parakeet(tmp_path / "model"), ["en", "hi"]
    biases = {"en": torch.zeros(32), "hi": torch.linspace(-1, 1, 32)}
    save_file(biases, folder / "languages.safetensors")
    expected = open_model(folder).network().transcribe([CLIPS[-1]] * 2, languages)
    found = converted(folder, "onnx", tmp_path / "onnx").transcribe([CLIPS[-1]] * 2, languages)
    assert found == expected and expected[0] != expected[1]

    encoder = open_session(tmp_path / "onnx/encoder.onnx", None)  # sherpa-onnx makes batches.
    mel = np.random.default_rng(0).standard_normal((2, 80, 90), np.float32)
    together, frames = encoder.run(None, {"audio_signal": mel, "length": np.array([90, 41])})
    alone, _ = encoder.run(None, {"audio_signal": mel[1:, :, :41], "length": np.array([41])})
    assert frames.tolist() == [12, 6]
    np.testing.assert_allclose(together[1, :, :6], alone[0], atol=1e-4)

"""A `ctc` model on Parakeet's encoder, in ONNX and through its cards' calls."""

import numpy as np
import pytest

from speechmill.conversion.convert import convert_model
from speechmill.modeling.opening import open_model
from tests.conversion.scripts import call_of, card_call
from tests.conversion.test_onnx import assert_same_texts, in_speechmill, random_export
from tests.models.small_parakeet import save_parakeet


@pytest.mark.slow
def test_it_converts_with_its_language_model(project, tmp_path):
    keys = {"pretrained": str(save_parakeet(tmp_path / "base")), "model.layers": 2}
    keys["model.head"] = {"reads": [1], "width": 16, "layers": 1}
    export, examples = random_export(project, "ctc", **keys)
    stored, out = open_model(export), tmp_path / "onnx"
    convert_model(stored, "onnx", out, [e.utterance for e in examples[:1]], 0.05, "limit")
    model, converted = stored.network(), open_model(out).network()
    assert converted.frames_per_second == 37.5 and model.search.weight
    # Every remainder of frames, by each of the three convolutions' two.
    clips = [examples[0].audio[:samples] for samples in range(4000, 5280, 160)]
    pairs = zip(converted.log_probabilities(clips), model.log_probabilities(clips), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, atol=5e-3)
    calls = card_call(export), call_of(out / "transcribe.py"), in_speechmill(out)
    assert_same_texts(calls, model, examples)

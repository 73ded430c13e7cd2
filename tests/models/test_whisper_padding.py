"""The quicker encoder pass for parts of a recording, against the stock one."""

import numpy as np
import pytest
import torch

import speechmill
from speechmill.audio.reader import read_file
from speechmill.modeling.opening import open_model

pytestmark = pytest.mark.slow


def test_only_a_parts_padding_is_thinned_and_its_text_holds(real_data):
    paths = sorted(real_data.glob("librispeech/**/*.flac"), key=lambda path: path.stat().st_size)
    model, clip = open_model("openai/whisper-tiny").recogniser("cpu"), read_file(paths[30], 16_000)
    full, lengths = np.resize(clip, 30 * 16_000), []
    layer = model.network._asr.model.encoder.layers[0]
    layer.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    stock = model.encode([clip, full]).encoded.last_hidden_state
    mixed = model.encode([clip, full, clip], [False, True, True]).encoded.last_hidden_state
    heard = len(clip) // 320
    assert lengths[:4] == [1500] * 4 and heard < lengths[4] < heard + 250
    assert torch.equal(mixed[0], stock[0])
    torch.testing.assert_close(mixed[1], stock[1], atol=1e-3, rtol=1e-3)
    assert torch.cosine_similarity(mixed[2, :heard], stock[0, :heard]).mean() > 0.97
    whole, part = model.encode([clip, clip], [False, True]).transcribe(["en", "en"])
    assert speechmill.score(whole, part).cer < 0.15

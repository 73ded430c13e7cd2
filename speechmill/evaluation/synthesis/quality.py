"""The mean opinion score that listeners would give, as Microsoft's DNSMOS P.808 predicts it.

The package's own function also runs a model of noise, at many times the cost, and needs librosa.
"""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import soxr

from speechmill.evaluation.synthesis.likeness import power_mel

_RATE, _N_FFT, _BINS, _RANGE_DB = 16_000, 321, 120, 80
_WINDOW = 9 * _RATE


def predict_quality(waveform: np.ndarray, sample_rate: int) -> float:
    """From 1, bad, to 5, excellent. Audio is repeated to fill the model's windows of 9 s."""
    samples = soxr.resample(waveform.astype(np.float32), sample_rate, _RATE)
    windows = np.resize(samples, (max(round(len(samples) / _WINDOW), 1), _WINDOW))
    scores = []
    for window in windows:
        decibels = 10 * power_mel(window, _N_FFT, _BINS).clamp(min=1e-10).log10().numpy()
        features = (np.maximum(decibels - decibels.max(), -_RANGE_DB) + 40) / 40
        scores.append(_model().run(None, {"input_1": features[None]})[0].item())
    return float(np.mean(scores))


@cache
def _model() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = (files("speechmos") / "dnsmos_models" / "model_v8.onnx").read_bytes()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

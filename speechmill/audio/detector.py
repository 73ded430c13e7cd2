"""Where a recording has speech, by Silero VAD, whatever its level."""

from collections.abc import Iterator
from functools import cache
from importlib.metadata import distribution
from typing import Any

import numpy as np
import soxr

_RATE, _FRAME, _CONTEXT = 16_000, 512, 64  # Silero's.
FRAME_S = _FRAME / _RATE
_FLAT_RMS = 1e-5  # A third of a step of 16-bit audio.
_DETECTOR_RMS = 0.1
_LEVEL_FRAMES = 31
_FRAMES_AT_ONCE = 512
# Speech is a run of frames above the first probability, some of which are above the second.
_LIKELY, _SURE, _FEWEST_SURE = 0.25, 0.5, 4


def speech_probabilities(waveform: np.ndarray, sample_rate: int) -> np.ndarray:
    """One for each `FRAME_S`. It is under 0.25 wherever `is_speech` is false."""
    if not len(waveform):
        return np.zeros(0, np.float32)
    samples = waveform if sample_rate == _RATE else soxr.resample(waveform, sample_rate, _RATE)
    levels = frame_levels(waveform, sample_rate)
    size = len(levels) * _FRAME
    samples = np.pad(samples[:size] - waveform.mean(), (0, max(size - len(samples), 0)))
    gains = _DETECTOR_RMS / local_levels(levels)
    samples = np.pad(with_gains(samples, _RATE, gains), (_CONTEXT, 0))
    frames = np.lib.stride_tricks.sliding_window_view(samples, _CONTEXT + _FRAME)[::_FRAME]
    hidden = cell = np.zeros((1, 1, 128), np.float32)
    parts = []
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        inputs = {"input": frames[first : first + _FRAMES_AT_ONCE], "h": hidden, "c": cell}
        part, hidden, cell = _session().run(["speech_probs", "hn", "cn"], inputs)
        parts.append(part.ravel())
    found = np.concatenate(parts)
    for start, stop in runs(is_speech(found)):
        if (found[start:stop] > _SURE).sum() < _FEWEST_SURE:
            found[start:stop] = _LIKELY / 2
    return found


def is_speech(probabilities: np.ndarray) -> np.ndarray:
    return probabilities >= _LIKELY


def frame_levels(waveform: np.ndarray, sample_rate: int) -> np.ndarray:
    """The root mean square of each frame, without any offset."""
    size = FRAME_S * sample_rate
    starts = np.round(np.arange(np.ceil(len(waveform) / size)) * size).astype(int)
    padded = np.pad(waveform, (0, int(size) + 1), "edge") if len(starts) else np.zeros(int(size))
    return np.lib.stride_tricks.sliding_window_view(padded, int(size))[starts].std(axis=1)


def local_levels(levels: np.ndarray) -> np.ndarray:
    """That of the loudest frame within half a second, smoothed."""
    nearby = np.lib.stride_tricks.sliding_window_view(
        np.pad(levels, _LEVEL_FRAMES // 2, "edge"), _LEVEL_FRAMES
    )
    return np.maximum(smoothed(nearby.max(axis=1), _LEVEL_FRAMES // 2), _FLAT_RMS)


def smoothed(values: np.ndarray, frames: int) -> np.ndarray:
    """The mean of the `frames` values around each. `frames` is odd."""
    return np.convolve(np.pad(values, frames // 2, "edge"), np.ones(frames) / frames, "valid")


def with_gains(waveform: np.ndarray, sample_rate: int, gains: np.ndarray) -> np.ndarray:
    """Each frame's gain holds at its middle, and passes evenly into the next."""
    middles = (np.arange(len(gains)) + 0.5) * FRAME_S * sample_rate
    return (waveform * np.interp(np.arange(len(waveform)), middles, gains)).astype(np.float32)


def runs(mask: np.ndarray) -> Iterator[tuple[int, int]]:
    """Where each run of True starts and stops."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return zip(edges[::2], edges[1::2], strict=True)


@cache
def _session() -> Any:
    import onnxruntime

    # Importing the package would import PyTorch, and set its threads to one.
    file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(file), options, ["CPUExecutionProvider"])

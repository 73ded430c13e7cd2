"""How alike two voices are, by Resemblyzer's speaker encoder (GE2E; Wan et al., 2018)."""

from functools import cache
from pathlib import Path

import numpy as np
import soxr
import torch
from safetensors.torch import load_file
from torch import nn
from transformers.audio_utils import mel_filter_bank

from speechmill.evaluation.synthesis.roundtrip import loudness_by_window

_WEIGHTS = Path(__file__).parent / "resemblyzer" / "encoder.safetensors"
_RATE, _N_FFT, _HOP, _BINS, _WIDTH = 16_000, 400, 160, 40, 256
_FRAMES, _STEP = 160, 77  # Of the windows whose embeddings are averaged.
_RMS = 10 ** (-30 / 20)  # The loudness that it was trained on.
_BLOCK, _QUIET, _KEPT_AROUND = 480, 0.03, 3  # Samples; a share of the loudest block's RMS; blocks.


def embed_voice(waveform: np.ndarray, sample_rate: int) -> np.ndarray:
    """A unit vector. The likeness of two voices is the dot product of theirs."""
    samples = soxr.resample(waveform.astype(np.float32), sample_rate, _RATE)
    loudness = loudness_by_window(samples, _BLOCK)
    is_loud = np.pad(loudness >= _QUIET * loudness.max(), _KEPT_AROUND)
    is_near = np.convolve(is_loud, np.ones(2 * _KEPT_AROUND + 1), "valid") > 0
    samples = samples[is_near.repeat(_BLOCK)[: len(samples)]]
    return embed_speech(samples * np.float32(_RMS / max(float(samples.std()), 1e-6)))


@torch.no_grad()
def embed_speech(samples: np.ndarray) -> np.ndarray:
    """Of 16 kHz audio that has no long pauses, and the right loudness."""
    # Silence after a short clip would make all short clips alike, so it is repeated instead.
    samples = np.resize(samples, max(len(samples), _FRAMES * _HOP))
    mel = power_mel(samples, _N_FFT, _BINS)
    encoder = _encoder()
    _, (hidden, _) = encoder["lstm"](mel.unfold(0, _FRAMES, _STEP).mT)
    windows = nn.functional.normalize(encoder["linear"](hidden[-1]).relu())
    return nn.functional.normalize(windows.mean(0), dim=0).numpy()


def power_mel(samples: np.ndarray, n_fft: int, bins: int) -> torch.Tensor:
    """[frames, bins], as librosa computes it from 16 kHz audio, at 100 frames a second."""
    top = _RATE * (n_fft // 2) // n_fft  # With an odd size, the last frequency is below 8 kHz.
    filters = mel_filter_bank(n_fft // 2 + 1, bins, 0, _RATE / 2, 2 * top, "slaney", "slaney")
    window, audio = torch.hann_window(n_fft), torch.from_numpy(samples)
    found = torch.stft(audio, n_fft, _HOP, window=window, pad_mode="constant", return_complex=True)
    return found.abs().square().T @ torch.from_numpy(filters).float()


@cache
def _encoder() -> nn.ModuleDict:
    with torch.device("meta"):
        lstm, linear = nn.LSTM(_BINS, _WIDTH, 3, batch_first=True), nn.Linear(_WIDTH, _WIDTH)
    encoder = nn.ModuleDict({"lstm": lstm, "linear": linear})
    encoder.load_state_dict(load_file(_WEIGHTS), assign=True)
    return encoder.float()

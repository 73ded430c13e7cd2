"""The mel spectrogram that synthesis predicts, and the way back to audio without a vocoder."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

_PEAK = 0.9
_ITERATIONS, _MOMENTUM = 32, 0.99


def at_full_scale(waveform: np.ndarray) -> np.ndarray:
    """A model should not spend itself on how loud each recording happens to be."""
    return waveform * np.float32(_PEAK / max(float(np.abs(waveform).max(initial=0)), 1e-4))


@dataclass(frozen=True)
class Mel:
    """Log magnitudes under HTK's triangular filters, as Vocos defines them."""

    sample_rate: int
    n_fft: int
    hop: int
    bins: int
    floor: float  # Magnitudes below it are silence.

    @classmethod
    def for_griffin_lim(cls, sample_rate: int, frame_rate: int, bins: int) -> "Mel":
        hop = sample_rate // frame_rate
        return cls(sample_rate, max(3 * hop, sample_rate // 25) // 2 * 2, hop, bins, floor=0.01)

    @cached_property
    def filters(self) -> Tensor:
        rate = self.sample_rate
        filters = mel_filter_bank(self.n_fft // 2 + 1, self.bins, 0.0, rate / 2, rate)
        return torch.from_numpy(filters).float()  # [frequencies, bins]

    @cached_property
    def _window(self) -> Tensor:
        return torch.hann_window(self.n_fft)

    def _stft(self, samples: Tensor) -> Tensor:
        padding = "reflect" if len(samples) > self.n_fft // 2 else "constant"
        return torch.stft(
            samples,
            self.n_fft,
            self.hop,
            window=self._window,
            pad_mode=padding,
            return_complex=True,
        )

    def of(self, waveform: np.ndarray) -> Tensor:
        """[1 + samples // hop, bins]"""
        with torch.autocast("cpu", enabled=False):
            magnitudes = self._stft(torch.from_numpy(waveform)).abs().T @ self.filters
        return magnitudes.clamp(min=self.floor).log()

    def griffin_lim(self, mel: Tensor) -> np.ndarray:
        """A waveform with about this spectrogram. Its first phases are PyTorch's random draws."""
        if len(mel) < 2:
            return np.zeros(0, np.float32)
        with torch.autocast("cpu", enabled=False):
            wanted = (mel.float().cpu().clamp(max=10).exp() - self.floor).clamp(min=0)
            filters = self.filters
            # Multiplicative updates solve for magnitudes that stay positive and smooth.
            magnitudes = target = wanted @ filters.T
            for _ in range(_ITERATIONS):
                magnitudes = magnitudes * target / (magnitudes @ filters @ filters.T + 1e-12)

        def with_phases_of(spectrum: Tensor) -> Tensor:
            spectrum = magnitudes.T * spectrum.sgn()
            return torch.istft(spectrum, self.n_fft, self.hop, window=self._window)

        guess = last = torch.randn(magnitudes.T.shape, dtype=torch.complex64)
        for number in range(_ITERATIONS):
            found = self._stft(with_phases_of(guess))
            guess, last = found + (_MOMENTUM if number else 0) * (found - last), found
        return with_phases_of(guess).numpy()

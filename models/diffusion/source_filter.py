"""A vocoder with no weights: pulses at the pitch, and noise, filtered to match a mel spectrogram.

Griffin-Lim has to guess each phase, and sounds hollow. Here the phases follow from the pitch.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from speechmill.audio.spectrogram import Mel

from .pitch import HIGHEST_HZ, LOWEST_HZ, MIDDLE_HZ, SPREAD
from .stft import Stft

_ROUNDS = 3  # Of filtering. Overlapping the frames undoes a part of each.
_NOISE_ABOVE_HZ, _NOISE_OVER_HZ = 5000, 800  # Where a voiced frame turns to noise, and how slowly.
_BREATH = 0.05  # The noise between a voiced frame's harmonics.
_ENVELOPE_S = 0.002  # Ripples of a longer period in the cepstrum are harmonics, not formants.


class SourceFilter(nn.Module):
    filters: Tensor
    to_frequencies: Tensor
    to_phases: Tensor
    periodic: Tensor

    def __init__(self, mel: Mel) -> None:
        super().__init__()
        self._mel, self.stft = mel, Stft(mel.n_fft, mel.hop)
        filters, hz = mel.filters.double().numpy(), np.fft.rfftfreq(mel.n_fft, 1 / mel.sample_rate)
        spread = (filters / filters.sum(1, keepdims=True).clip(min=1e-9)).T
        spread[:, [0, -1]] = spread[:, [1, -2]]  # No filter covers the two ends.
        # A vocal tract is a minimum-phase filter, whose phases are linear in its log gains.
        kept = round(_ENVELOPE_S * mel.sample_rate)
        lifter = 2 * np.cos(np.pi / 2 * np.arange(kept) / kept)
        phases = np.fft.rfft(np.fft.irfft(spread)[:, :kept] * lifter, mel.n_fft).imag
        periodic = (1 - _BREATH**2) / (1 + np.exp((hz - _NOISE_ABOVE_HZ) / _NOISE_OVER_HZ))
        tables = {"filters": filters, "to_frequencies": spread, "to_phases": phases}
        for name, table in (tables | {"periodic": periodic}).items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32))

    def forward(self, mel: Tensor, pitch: Tensor, noise: Tensor) -> Tensor:
        """From [frames, bins], [frames, 2] and white noise [frames, hop], to [frames x hop]."""
        wanted = (mel.clamp(max=10).exp() - 0.9 * self._mel.floor).clamp(min=self._mel.floor / 100)
        periodic = pitch[:, 1:] * self.periodic
        real, imaginary = self.stft(self._pulses(pitch[:, 0])) * periodic.sqrt()
        phases = (wanted / self.filters.sum(0).clamp(min=0.1)).log() @ self.to_phases
        cos, sin = phases.cos(), phases.sin()
        spectrum = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos])
        spectrum = spectrum + self.stft(noise) * (1 - periodic).sqrt()
        for number in range(_ROUNDS):
            found = spectrum.square().sum(0).sqrt() @ self.filters
            gains = ((wanted / (found + 1e-6)).log() @ self.to_frequencies).exp()
            samples = self.stft.inverse(spectrum * gains)
            if number < _ROUNDS - 1:
                spectrum = self.stft(samples)
        return samples.flatten()

    def _pulses(self, pitch: Tensor) -> Tensor:
        """[frames, hop]: all harmonics below the Nyquist frequency, equally loud, at unit power."""
        hz = (MIDDLE_HZ * (SPREAD * pitch).exp()).clamp(LOWEST_HZ, HIGHEST_HZ)[:, None]
        way = torch.arange(self._mel.hop, device=hz.device) / self._mel.hop
        rates = (hz + (F.pad(hz[1:] - hz[:-1], (0, 0, 0, 1))) * way) / self._mel.sample_rate
        cycles = rates.double().flatten().cumsum(0).view_as(rates)  # Too many for fp32.
        angles = math.pi * (cycles - cycles.round()).float()
        angles = angles.abs().clamp(min=1e-6)
        harmonics = (0.47 / rates).floor()
        summed = ((2 * harmonics + 1) * angles).sin() / (2 * angles.sin()) - 0.5
        return summed * (2 / harmonics).sqrt()

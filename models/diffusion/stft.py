"""The short-time Fourier transform and its inverse as matrix products, which ONNX runs quickly."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Stft(nn.Module):
    """With a Hann window. Samples are [frames, hop], and a spectrum is [2, frames, frequencies]:
    its real and imaginary parts. As in `torch.stft`, a frame is centred on its first sample."""

    basis: Tensor
    weights: Tensor
    overlap: Tensor

    def __init__(self, n_fft: int, hop: int) -> None:
        super().__init__()
        self._hop, self._before = hop, n_fft // 2
        self._hops = math.ceil(n_fft / hop)  # That a window spans.
        window, spare = np.hanning(n_fft + 1)[:-1], self._hops * hop - n_fft
        waves = np.pad(np.fft.rfft(np.diag(window)), ((0, spare), (0, 0)))
        tables = {
            "basis": np.hstack([waves.real, waves.imag]),
            "weights": np.array([1, *[2] * (n_fft // 2 - 1), 1]) / n_fft,
            "overlap": np.pad(window**2, (0, spare)),
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32), persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        frames, after = samples.shape[0], (self._hops - 1) * self._hop - self._before
        hops = F.pad(samples.flatten(), (self._before, after)).view(-1, self._hop)
        windows = torch.cat([hops.narrow(0, at, frames) for at in range(self._hops)], 1)
        return torch.stack((windows @ self.basis).chunk(2, dim=1))

    def inverse(self, spectrum: Tensor) -> Tensor:
        windows = F.linear(torch.cat((spectrum * self.weights).unbind(), 1), self.basis)
        return self._add(windows) / self._add(self.overlap.expand_as(windows))

    def _add(self, windows: Tensor) -> Tensor:
        parts = enumerate(windows.split(self._hop, 1))
        summed = torch.stack([F.pad(part, (0, 0, at, self._hops - 1 - at)) for at, part in parts])
        samples = summed.sum(0).flatten().narrow(0, self._before, windows.shape[0] * self._hop)
        return samples.view(-1, self._hop)

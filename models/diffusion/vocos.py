"""Runs a released Vocos vocoder without its package, which needs torchaudio."""

import pickle
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

from speechmill.audio.spectrogram import Mel
from speechmill.base.errors import UserError
from speechmill.params.entry import read_yaml

from .stft import Stft

_CONFIG, _RELEASED, _EXPORTED = "config.yaml", "pytorch_model.bin", "model.safetensors"
_CLASSES = {
    "feature_extractor": "MelSpectrogramFeatures",
    "backbone": "VocosBackbone",
    "head": "ISTFTHead",
}


class _Block(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pwconv1, self.pwconv2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, states: Tensor) -> Tensor:
        mixed = self.norm(self.dwconv(states.T).T)
        return states + self.gamma * self.pwconv2(F.gelu(self.pwconv1(mixed)))


class Vocos(nn.Module):
    """Its tensors have the released names, less `backbone.` and `head.`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        try:
            self._lay_out(read_yaml(folder / _CONFIG))
            self.load_state_dict(self._read_weights())
        except (
            OSError,
            SafetensorError,
            KeyError,
            TypeError,
            ValueError,
            RuntimeError,
            EOFError,
            pickle.PickleError,
        ):
            raise UserError(
                f"model.vocoder: {folder} is not a Vocos model for mel spectrograms with "
                f"`padding: center`. It needs a whole {_CONFIG} and {_RELEASED}, as in "
                "charactr/vocos-mel-24khz. Without model.vocoder, Griffin-Lim is used."
            ) from None

    def _lay_out(self, config: Any) -> None:
        features, backbone, head = (config[part]["init_args"] for part in _CLASSES)
        classes = {part: config[part]["class_path"].rpartition(".")[2] for part in _CLASSES}
        if classes != _CLASSES or {features["padding"], head["padding"]} != {"center"}:
            raise ValueError
        rate, size, hop = (features[key] for key in ("sample_rate", "n_fft", "hop_length"))
        self.mel = Mel(rate, size, hop, features["n_mels"], floor=1e-5)
        self.stft, width = Stft(head["n_fft"], head["hop_length"]), backbone["dim"]
        self.embed = nn.Conv1d(self.mel.bins, width, 7, padding=3)
        self.norm, self.final_layer_norm = (nn.LayerNorm(width, eps=1e-6) for _ in range(2))
        blocks = (
            _Block(width, backbone["intermediate_dim"]) for _ in range(backbone["num_layers"])
        )
        self.convnext = nn.Sequential(*blocks)
        self.out = nn.Linear(width, head["n_fft"] + 2)

    def _read_weights(self) -> dict[str, Tensor]:
        if (self._folder / _EXPORTED).exists():
            return load_file(self._folder / _EXPORTED)
        saved = torch.load(self._folder / _RELEASED, "cpu", weights_only=True)
        named = {name.partition(".")[2]: tensor for name, tensor in saved.items()}
        return {name: named[name] for name in self.state_dict()}

    def export(self, out: Path) -> None:
        out.mkdir()
        shutil.copyfile(self._folder / _CONFIG, out / _CONFIG)
        save_file(self.state_dict(), out / _EXPORTED)

    def waveform(self, mel: Tensor) -> Tensor:
        """From [frames, bins], to a hop of samples for each frame."""
        states = self.final_layer_norm(self.convnext(self.norm(self.embed(mel.T).T)))
        log_magnitude, phase = self.out(states).chunk(2, dim=1)
        spectrum = log_magnitude.exp().clamp(max=100) * torch.stack([phase.cos(), phase.sin()])
        return self.stft.inverse(spectrum).flatten()

    def forward(self, mel: Tensor) -> np.ndarray:
        """As the package does, it ends at the last frame's centre."""
        with torch.autocast(mel.device.type, enabled=False):
            return self.waveform(mel).view(len(mel), -1)[:-1].flatten().cpu().numpy()

"""transformers' Whisper, with a window of any length and logits only where there is a label."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from speechmill.audio.features import spec_augment
from speechmill.modeling.frozen import split_layers
from speechmill.modeling.losses import causal_mask, cross_entropy
from speechmill.params.entry import ModelSettings

from .options import POSITIONS_PER_SECOND, Options

FRAMES_PER_SECOND = 100
_SILENT_FRAMES = (20, 150)  # After a batch's longest clip. It varies, so that no length is learnt.


def set_window(asr: Any, seconds: int) -> None:
    """Keeps the first positions, which are sinusoids and are not trained."""
    encoder, size = asr.model.encoder, seconds * POSITIONS_PER_SECOND
    kept = encoder.embed_positions.weight.detach()[:size].clone()
    encoder.embed_positions = nn.Embedding.from_pretrained(kept, freeze=True)
    asr.config.max_source_positions = encoder.max_source_positions = size


@torch.autocast("cpu", enabled=False)
def log_mel(extractor: Any, waveform: np.ndarray) -> np.ndarray:
    """[frames, mels], as far as the first frame of pure silence. All later ones equal it."""
    hop = extractor.hop_length
    samples = min((len(waveform) // hop + 4) * hop, extractor.n_samples)
    made = extractor([waveform], sampling_rate=extractor.sampling_rate, max_length=samples)
    return np.asarray(made["input_features"][0].T)


def draw_window(
    extractor: Any, clips: Sequence[np.ndarray], full_share: float, rng: np.random.Generator
) -> int:
    """Frames for one batch: a little more than it needs, or now and then the whole window."""
    if rng.random() < full_share:
        return int(extractor.nb_max_frames)
    frames = max(map(len, clips)) + rng.integers(*_SILENT_FRAMES)
    return int(min(frames + frames % 2, extractor.nb_max_frames))


def fill_window(extractor: Any, clips: Sequence[np.ndarray], frames: int | None = None) -> Tensor:
    """[batch, `frames` or else the window's, mels], from what `log_mel` gave."""
    frames = frames or extractor.nb_max_frames
    rows = [np.pad(mel, ((0, frames - len(mel)), (0, 0)), mode="edge") for mel in clips]
    return torch.from_numpy(np.stack(rows, dtype=np.float32))


def _front_end(encoder: Any, mel: Tensor) -> Tensor:
    hidden = functional.gelu(encoder.conv1(mel.transpose(1, 2)))
    hidden = functional.gelu(encoder.conv2(hidden)).transpose(1, 2)
    return hidden + encoder.embed_positions.weight[: hidden.shape[1]]


class ModelWithLoss(nn.Module):
    """Only `asr` is exported."""

    def __init__(self, asr: Any, options: Options, settings: ModelSettings) -> None:
        super().__init__()
        self.asr, self.label_smoothing = asr, options.label_smoothing
        self.masks = settings.train.spec_augment.model_dump()
        self.top_layers, self.stores_frozen = settings.train.top_layers, settings.stores_frozen

    def frozen_output(self, mel: Tensor) -> Tensor:
        encoder = self.asr.model.encoder
        hidden = _front_end(encoder, mel)
        for layer in split_layers(encoder.layers, self.top_layers)[0]:
            hidden = layer(hidden, None)
        return hidden

    def encode(self, mel: Tensor, frames: Tensor) -> Tensor:
        """The stock encoder's pass over [batch, frames, mels], for any frames up to its window.

        Where the frozen layers' output is stored, `mel` is that.
        """
        encoder, masks = self.asr.model.encoder, self.masks
        if self.top_layers is None:
            hidden = _front_end(
                encoder, spec_augment(mel, frames, **masks) if self.training else mel
            )
            hidden = functional.dropout(hidden, encoder.dropout, encoder.training)
        else:
            hidden = mel if self.stores_frozen else self.frozen_output(mel)
            hidden = spec_augment(hidden, frames // 2, **masks) if self.training else hidden
        for layer in split_layers(encoder.layers, self.top_layers)[1]:
            hidden = layer(hidden, None)
        return encoder.layer_norm(hidden)

    def forward(
        self, mel: Tensor, frames: Tensor, inputs: Tensor, positions: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        hidden = self.asr.model.decoder(
            input_ids=inputs,
            attention_mask=causal_mask(inputs),
            encoder_hidden_states=self.encode(mel, frames),
            use_cache=False,
        ).last_hidden_state
        head = self.asr.proj_out
        return {"text": cross_entropy(head, hidden, positions, labels, self.label_smoothing)}

"""The model in training: its logits, from audio or from stored layers, and its losses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from speechmill.audio.features import length_mask
from speechmill.modeling.losses import ctc_loss

from .encoders import Encoder, Masks
from .vocabulary import BLANK_ID


class ModelWithLoss(nn.Module):
    """Only `asr` is exported."""

    def __init__(self, asr: Any, encoder: Encoder, masks: Masks, *, consistency: bool) -> None:
        super().__init__()
        self.asr, self._encoder, self._masks = asr, encoder, masks
        self._consistency = consistency

    def forward(self, text: Tensor, text_lengths: Tensor, **audio: Tensor) -> dict[str, Tensor]:
        """For consistency, as in CR-CTC, each clip passes twice, with other masks and dropout."""
        views = 2 if self._consistency and self.training else 1
        logits, frames = self.logits(audio, views)
        labels = text.repeat(views), text_lengths.repeat(views)
        losses = {"ctc": ctc_loss(logits, frames, *labels, blank=BLANK_ID) / views}
        if self._consistency:
            ours = logits.float().log_softmax(-1)
            other = ours.detach().roll(len(text_lengths), 0)
            divergence = (other.exp() * (other - ours)).sum(-1)
            losses["consistency"] = (divergence * length_mask(frames, ours.shape[1])).sum() / views
        return losses

    def logits(self, audio: Mapping[str, Tensor], views: int = 1) -> tuple[Tensor, Tensor]:
        """Of `inputs`, or of stored `states`, with their `lengths`. Also each clip's frames."""
        encoder, masks = self._encoder, self._masks if self.training else None
        if encoder.top_layers is None:
            inputs, lengths = (torch.cat([audio[key]] * views) for key in ("inputs", "lengths"))
            return encoder.logits(self.asr, inputs, lengths, masks), encoder.frames(lengths)
        lower = (audio["states"], audio["lengths"]) if "states" in audio else self.lower(audio)
        states, steps = (torch.cat([tensor] * views) for tensor in lower)
        logits = encoder.upper(self.asr, states.float(), steps, masks)
        return logits, steps * encoder.frames_per_step

    def lower(self, audio: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Rounded as it is stored, so that a run learns the same either way."""
        states, steps = self._encoder.lower(self.asr, audio["inputs"], audio["lengths"])
        return states.half(), steps

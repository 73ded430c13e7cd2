"""Parakeet's encoder with a small convolutional network and a CTC head on top.

The encoder gives 12.5 frames a second, which is too few for characters, so the network makes
several of each. Every export has a copy of this file, so it imports only PyTorch and transformers.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import ParakeetEncoder, ParakeetEncoderConfig, ParakeetPreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

_KERNEL = 5


class UpsampledParakeetConfig(ParakeetEncoderConfig):
    model_type = "upsampled_parakeet_ctc"
    vocab_size: int = 3
    head_reads: list[int] | None = None  # The layers whose outputs it joins, counted from 1.
    head_width: int = 192
    head_layers: int = 1
    head_dropout: float | int = 0.1  # Twice as much for the encoder's channels.
    upsampling: int = 3


class _Block(nn.Module):
    """ConvNeXt's. It sees only nearby frames, so it cannot learn a corpus's sentences by heart."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(width, width, _KERNEL, padding=_KERNEL // 2, groups=width)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.expand, self.project = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, hidden: Tensor, heard: Tensor) -> Tensor:
        mixed = self.convolution((hidden * heard).transpose(1, 2)).transpose(1, 2)
        return hidden + self.dropout(self.project(functional.gelu(self.expand(self.norm(mixed)))))


class Upsampler(nn.Module):
    """`head_layers` blocks at the encoder's frame rate, then as many of half the width."""

    def __init__(self, config: UpsampledParakeetConfig) -> None:
        super().__init__()
        wide, narrow, dropout = config.head_width, config.head_width // 2, config.head_dropout
        self.factor, self.dropout = config.upsampling, dropout
        self.join = nn.Linear(config.hidden_size * len(config.head_reads or ()), wide)
        self.slow = nn.ModuleList(_Block(wide, dropout) for _ in range(config.head_layers))
        self.split = nn.Linear(wide, narrow * self.factor)
        self.fast = nn.ModuleList(_Block(narrow, dropout) for _ in range(config.head_layers))
        self.norm = nn.LayerNorm(narrow)

    def forward(self, layers: list[Tensor], heard: Tensor) -> Tensor:
        """Each of `layers` is [batch, frames, width], and `heard` is [batch, frames]."""
        hidden = torch.cat([functional.layer_norm(each, each.shape[2:]) for each in layers], 2)
        hidden = self._join_roughly(hidden) if self.training else self.join(hidden)
        heard = heard[..., None]
        for block in self.slow:
            hidden = block(hidden, heard)
        hidden = self.split(hidden).unflatten(2, (self.factor, -1)).flatten(1, 2)
        heard = heard.expand(-1, -1, self.factor).flatten(1)[..., None]
        for block in self.fast:
            hidden = block(hidden, heard)
        return self.norm(hidden)

    def _join_roughly(self, hidden: Tensor) -> Tensor:
        """Drops channels for the whole clip, as in another voice, and adds noise to the rest.

        The noise is drawn for the few outputs, with the spread that the many inputs' would give.
        """
        kept = functional.dropout(torch.ones_like(hidden[:, :1]), min(2 * self.dropout, 0.5))
        joined = self.join(hidden * kept)
        return joined + torch.randn_like(joined) * (4 * self.dropout * self.join.weight.norm(dim=1))


class UpsampledParakeetForCTC(ParakeetPreTrainedModel):
    config: UpsampledParakeetConfig  # type: ignore[assignment]
    config_class = UpsampledParakeetConfig

    def __init__(self, config: UpsampledParakeetConfig) -> None:
        super().__init__(config)
        self.encoder = ParakeetEncoder(config)
        self.upsampler = Upsampler(config)
        self.lm_head = nn.Linear(config.head_width // 2, config.vocab_size)
        self.post_init()

    def forward(
        self, input_features: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> CausalLMOutput:
        """From [batch, frames, mels] and [batch, frames]. The padding's frames are blank."""
        if attention_mask is None:
            attention_mask = torch.ones_like(input_features[..., 0], dtype=torch.bool)
        encoded = self.encoder(input_features, attention_mask, output_hidden_states=True)
        heard = encoded.attention_mask.bool()
        layers = [encoded.hidden_states[number] for number in self.config.head_reads or ()]
        logits = self.lm_head(self.upsampler(layers, heard))
        heard = heard[..., None].expand(-1, -1, self.config.upsampling).flatten(1)[..., None]
        is_blank = torch.arange(logits.shape[2], device=logits.device) == self.config.pad_token_id
        return CausalLMOutput(logits=logits.masked_fill(~heard & ~is_blank, -1e4))

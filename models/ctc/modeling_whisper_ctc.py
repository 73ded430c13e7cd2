"""Whisper's encoder with a CTC head, for clips of any length up to its window.

Every export has a copy of this file, so it imports only PyTorch and transformers.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import WhisperConfig, WhisperPreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.whisper.modeling_whisper import WhisperEncoder

_HOP = 160  # Samples to a mel frame.


class WhisperCTCConfig(WhisperConfig):
    model_type = "whisper_ctc"
    pool_after: int | None = None  # The layers after this many run at half the frame rate.


class WhisperForCTC(WhisperPreTrainedModel):
    config: WhisperCTCConfig
    config_class = WhisperCTCConfig

    def __init__(self, config: WhisperCTCConfig) -> None:
        super().__init__(config)
        self.encoder = WhisperEncoder(config)
        if config.pool_after is not None:
            self.unpool = nn.Linear(config.d_model, config.d_model, bias=False)
        self.lm_head = nn.Linear(config.d_model, config.vocab_size)
        self.post_init()

    def forward(
        self, input_features: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> CausalLMOutput:
        """[batch, mels, frames] and [batch, frames] give logits for every second frame."""
        if attention_mask is None:
            attention_mask = torch.ones_like(input_features[:, 0])
        elif attention_mask.shape[1] > input_features.shape[2]:  # The extractor's is of samples.
            attention_mask = attention_mask[:, _HOP - 1 :: _HOP]
        embedded, heard = self.embed(input_features, attention_mask)
        embedded = functional.dropout(embedded, self.encoder.dropout, self.training)
        hidden = self.run_layers(embedded, heard, range(self.config.encoder_layers))[0]
        return CausalLMOutput(logits=self.score(hidden)[:, : embedded.shape[1]])

    def embed(self, mel: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, frames, width], and [batch, 1, frames], which is false for padding."""
        encoder, heard = self.encoder, mask.bool()[:, None]
        # Padding is zeroed before each convolution, as the edge of a clip on its own would be.
        hidden = functional.gelu(encoder.conv1(mel * heard))
        hidden = functional.gelu(encoder.conv2(hidden * heard)).transpose(1, 2)
        return hidden + encoder.embed_positions.weight[: hidden.shape[1]], heard[:, :, ::2]

    def run_layers(self, hidden: Tensor, heard: Tensor, numbers: range) -> tuple[Tensor, Tensor]:
        for number in numbers:
            if number == self.config.pool_after:
                hidden, heard = _average_pairs(hidden, heard), heard[:, :, ::2]
            hidden = attend([self.encoder.layers[number]], hidden, heard)
        return hidden, heard

    def score(self, hidden: Tensor) -> Tensor:
        hidden = self.encoder.layer_norm(hidden)
        if self.config.pool_after is not None:
            # Two frames again for each, or fast speech would have more characters than frames.
            hidden = torch.stack([hidden, hidden + self.unpool(hidden)], 2).flatten(1, 2)
        return self.lm_head(hidden)


def attend(layers: Any, hidden: Tensor, heard: Tensor) -> Tensor:
    """Runs Transformer layers on [batch, frames, width]. `heard` is [batch, 1, frames]."""
    bias = (~heard[:, None]).to(hidden.dtype) * torch.finfo(torch.float16).min
    for layer in layers:
        hidden = layer(hidden, bias)
    return hidden


def _average_pairs(hidden: Tensor, heard: Tensor) -> Tensor:
    """Of [batch, frames, width], leaving out the padding that `heard` [batch, 1, frames] marks."""
    weights = heard.to(hidden.dtype)
    sums, counts = (
        functional.avg_pool1d(functional.pad(values, (0, 1)), 2)
        for values in (hidden.transpose(1, 2) * weights, weights)
    )
    return (sums / counts.clamp(min=0.5)).transpose(1, 2)

"""transformers' Cohere Transcribe, with its features and losses computed on the device."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    CohereAsrConfig,
    CohereAsrFeatureExtractor,
    CohereAsrForConditionalGeneration,
)
from transformers.models.parakeet.modeling_parakeet import ParakeetEncoderModelOutput

from speechmill.audio.features import LogMel, length_mask, spec_augment
from speechmill.modeling.frozen import conformer_front, conformer_layers, split_layers
from speechmill.modeling.losses import causal_mask, cross_entropy, ctc_loss
from speechmill.params.entry import ModelSettings

from .options import Options


def new_config(options: Options, **token_settings: Any) -> CohereAsrConfig:
    encoder, decoder = (
        {
            "num_hidden_layers": stack.layers,
            "hidden_size": stack.width,
            "num_attention_heads": stack.heads,
            "intermediate_size": stack.feed_forward,
        }
        for stack in (options.encoder, options.decoder)
    )
    front_end = {
        "num_mel_bins": options.mel_bins,
        "subsampling_factor": options.subsampling,
        "subsampling_conv_channels": options.subsampling_channels,
    }
    settings: dict[str, Any] = decoder | token_settings
    return CohereAsrConfig(encoder_config=encoder | front_end, **settings)


def initialise(asr: CohereAsrForConditionalGeneration) -> None:
    """Scales each layer's weights to its inputs. With transformers' fixed 0.02 the audio fades
    out in the convolutions, and a model that starts from nothing does not learn."""
    for module in asr.modules():
        if isinstance(module, nn.Conv1d):
            module.reset_parameters()
    for module in asr.model.decoder.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=module.weight.shape[1] ** -0.5)
    for module in asr.model.encoder.subsampling.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)
            nn.init.zeros_(module.bias)  # type: ignore[arg-type]


def log_mel(extractor: CohereAsrFeatureExtractor) -> LogMel:
    return LogMel(
        extractor.mel_filters,
        n_fft=extractor.n_fft,
        window=extractor.win_length,
        hop=extractor.hop_length,
        preemphasis=extractor.preemphasis or 0.0,
    )


class _SharedProjection(nn.Linear):
    """Projects the relative positions once, where transformers does so for every utterance."""

    def forward(self, positions: Tensor) -> Tensor:
        return super().forward(positions[:1]).expand(positions.shape[0], -1, -1)


def _share_positions(encoder: Any) -> None:
    if encoder.config.dropout_positions:  # Each utterance then has positions of its own.
        return
    for layer in encoder.layers:
        stock = layer.self_attn.relative_k_proj
        shared = _SharedProjection(stock.in_features, stock.out_features, False, device="meta")
        shared.weight = stock.weight
        layer.self_attn.relative_k_proj = shared


def _channels_last(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Changes only the strides. On a CPU the front end's convolutions then take half the time."""
    (mel,) = inputs  # [batch, 1, frames, mels]
    return mel[:, 0, :, :, None].permute(0, 3, 1, 2) if mel.is_cpu else mel


class ModelWithLoss(nn.Module):
    """Only `asr` is exported."""

    def __init__(
        self,
        asr: Any,  # A CohereAsrForConditionalGeneration.
        mel: LogMel,
        options: Options,
        settings: ModelSettings,
    ) -> None:
        super().__init__()
        self.asr, self.mel = asr, mel
        _share_positions(asr.model.encoder)
        asr.model.encoder.subsampling.layers[0].register_forward_pre_hook(_channels_last)
        self.label_smoothing = options.label_smoothing
        self.masks = settings.train.spec_augment.model_dump()
        self.top_layers = settings.train.top_layers
        width = asr.config.encoder_config.hidden_size
        self.ctc = nn.Linear(width, asr.config.vocab_size) if options.ctc_weight else None

    def frozen_output(self, audio: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        encoder = self.asr.model.encoder
        states, frames = conformer_front(encoder, *self.mel(audio, samples))
        frozen, _ = split_layers(encoder.layers, self.top_layers)
        return conformer_layers(encoder, frozen, states, frames), frames

    def encode(self, audio: Tensor, lengths: Tensor) -> Any:
        """`audio` is [batch, samples], or stored: [batch, frames, mels or width]."""
        encoder, is_split = self.asr.model.encoder, self.top_layers is not None
        front = self.frozen_output if is_split else self.mel
        states, frames = front(audio, lengths) if audio.ndim == 2 else (audio.float(), lengths)
        if self.training:
            states = spec_augment(states, frames, **self.masks)
        mask: Any = length_mask(frames, states.shape[1])
        if not is_split:
            return encoder(states, attention_mask=mask)
        _, trained = split_layers(encoder.layers, self.top_layers)
        states = conformer_layers(encoder, trained, states, frames)
        return ParakeetEncoderModelOutput(last_hidden_state=states, attention_mask=mask.int())

    def forward(
        self,
        audio: Tensor,
        lengths: Tensor,
        inputs: Tensor,  # [batch, tokens]: prompt, transcript, padding.
        positions: Tensor,  # [labels]: where in the flattened inputs each label is predicted.
        labels: Tensor,  # [labels]: every transcript, each with its end token.
        text: Tensor,  # The same without end tokens, and
        text_lengths: Tensor,  # [batch]: how many of them each transcript has.
    ) -> dict[str, Tensor]:
        encoded = self.encode(audio, lengths)
        states, audio_mask = encoded.last_hidden_state, encoded.attention_mask
        lowest = torch.finfo(torch.float16).min
        hidden = self.asr.model.decoder(
            input_ids=inputs,
            attention_mask=causal_mask(inputs),
            encoder_hidden_states=states,
            encoder_attention_mask=((1.0 - audio_mask) * lowest)[:, None, None, :],
            use_cache=False,
        ).last_hidden_state
        head, blank = self.asr.proj_out, self.asr.config.pad_token_id
        losses = {"text": cross_entropy(head, hidden, positions, labels, self.label_smoothing)}
        if self.ctc is not None:
            losses["ctc"] = ctc_loss(
                self.ctc(states), audio_mask.sum(1), text, text_lengths, blank=blank
            )
        return losses

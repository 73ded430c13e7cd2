"""NeMo's model, with a language vector, and with its features and losses on the device."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from speechmill.audio.features import LogMel, spec_augment
from speechmill.modeling.frozen import split_layers
from speechmill.modeling.no_weights import is_on_gpu
from speechmill.params.training import TrainSettings

from .ctc import ctc_loss
from .joint import tdt_loss
from .options import Options
from .predictor import draw_dropout_outside_cudnn

_LANGUAGE_STD = 0.02


def last_norm(asr: Any) -> nn.LayerNorm:
    """The encoder's last step. A vector added to every frame can be folded into its bias."""
    return asr.encoder.layers[-1].norm_out


def initialise(encoder: Any) -> None:
    """With PyTorch's default scale the audio fades out in the subsampling, and learning is slow."""
    for module in encoder.pre_encode.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)
            nn.init.zeros_(module.bias)  # type: ignore[arg-type]


def full_precision(like: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


def _input_by_position(
    _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """NeMo names every argument of a layer. Activation checkpointing looks for the GPU among the
    unnamed ones; finding none, it would recompute the layer with other dropout."""
    named = dict(kwargs)
    return args or (named.pop("x"),), named


class ModelWithLoss(nn.Module):
    def __init__(
        self,
        asr: Any,  # One of NeMo's models: a transducer, a CTC model or their hybrid.
        mel: LogMel,
        languages: int,
        options: Options,
        train: TrainSettings,
    ) -> None:
        super().__init__()
        self.asr, self.mel, self.sigma = asr, mel, options.sigma
        self.masks, self.top_layers = train.spec_augment.model_dump(), train.top_layers
        self.is_transducer = hasattr(asr, "joint")
        decoder = asr.decoder
        self.blank: int = decoder.blank_idx if self.is_transducer else decoder._num_classes - 1
        jointnet = asr.cfg.joint.jointnet if self.is_transducer else {}
        self.joint_dropout: float = jointnet.get("dropout") or 0.0
        self.languages = None
        if options.language_vector:
            self.languages = nn.Embedding(languages, asr.encoder.d_model)
            nn.init.normal_(self.languages.weight, std=_LANGUAGE_STD)
        draw_dropout_outside_cudnn(asr.decoder)
        for layer in asr.encoder.layers:
            layer.register_forward_pre_hook(_input_by_position, with_kwargs=True)

    def frozen_output(self, audio: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        encoder, (mel, frames) = self.asr.encoder, self.mel(audio, samples)
        states, frames = encoder.pre_encode(x=mel, lengths=frames)
        encoder.update_max_seq_length(states.shape[1], states.device)
        frozen, frames = split_layers(encoder.layers, self.top_layers)[0], frames.long()
        return _run_layers(encoder, frozen, encoder.pos_enc(states)[0], frames), frames

    def encode(self, audio: Tensor, lengths: Tensor, languages: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, samples] or stored [batch, frames, mels or width], to [batch, width, frames]."""
        encoder, is_split = self.asr.encoder, self.top_layers is not None
        front = self.frozen_output if is_split else self.mel
        states, frames = front(audio, lengths) if audio.ndim == 2 else (audio.float(), lengths)
        if self.training:
            states = spec_augment(states, frames, **self.masks)
        if is_split:
            _, trained = split_layers(encoder.layers, self.top_layers)
            encoded = _run_layers(encoder, trained, states, frames).transpose(1, 2)
        else:
            encoded, frames = encoder(audio_signal=states.transpose(1, 2), length=frames)
        if self.languages is not None:
            encoded = encoded + self.languages(languages)[..., None]
        return encoded, frames

    def forward(
        self,
        audio: Tensor,
        lengths: Tensor,
        languages: Tensor,  # [batch]: each one's number.
        text: Tensor,  # [batch, tokens]
        text_lengths: Tensor,
    ) -> dict[str, Tensor]:
        encoded, frames = self.encode(audio, lengths, languages)
        heard, losses = (encoded, text, frames, text_lengths), {}
        if self.is_transducer:
            name = "tdt" if self.asr.joint.num_extra_outputs else "rnnt"
            losses[name] = self._transducer_loss(*heard, self.sigma if name == "tdt" else 0.0)
        if not self.is_transducer or hasattr(self.asr, "ctc_decoder"):
            losses["ctc"] = self._ctc_loss(*heard)
        return losses

    def _transducer_loss(
        self, encoded: Tensor, text: Tensor, frames: Tensor, lengths: Tensor, sigma: float
    ) -> Tensor:
        with full_precision(text):  # Under autocast, cuDNN's LSTM takes fp16 even in a bf16 run.
            predicted, _ = self.asr.decoder.predict(text)
        joint = self.asr.joint
        return tdt_loss(
            joint.enc(encoded.transpose(1, 2)),
            joint.pred(predicted),
            joint.joint_net[-1],
            text,
            frames,
            lengths,
            blank=self.blank,
            sigma=sigma,
            dropout=self.joint_dropout if self.training else 0.0,
        ).sum()

    def _ctc_loss(self, encoded: Tensor, text: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
        # NeMo's head is a convolution one frame wide. As a matrix, the tokens come out last.
        (head,) = getattr(self.asr, "ctc_decoder", self.asr.decoder).decoder_layers
        logits = functional.linear(encoded.permute(2, 0, 1), head.weight[..., 0], head.bias)
        scored = logits.log_softmax(-1, dtype=torch.float32), text, frames, lengths
        if is_on_gpu(logits):
            return ctc_loss(*scored, blank=self.blank)
        # A transcript may have more tokens than its clip has frames.
        return functional.ctc_loss(*scored, self.blank, reduction="sum", zero_infinity=True)


def _run_layers(encoder: Any, layers: list[nn.Module], states: Tensor, frames: Tensor) -> Tensor:
    """[batch, frames, width], after some of the layers of NeMo's encoder."""
    size, device = states.shape[1], states.device
    encoder.update_max_seq_length(size, device)
    _, positions = encoder.pos_enc(states[:1])
    padding, unseen = encoder._create_masks(encoder.att_context_size, frames, size, None, device)
    for layer in layers:
        states = layer(states, att_mask=unseen, pos_emb=positions, pad_mask=padding)
    return states

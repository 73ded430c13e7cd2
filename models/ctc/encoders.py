"""The kinds of encoder: what each hears, how many frames it gives, and how it is run."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCTC,
    ParakeetFeatureExtractor,
    Wav2Vec2FeatureExtractor,
    WhisperFeatureExtractor,
)

from speechmill.audio.features import length_mask, spec_augment
from speechmill.base.errors import UserError
from speechmill.base.files import read_json
from speechmill.modeling.frozen import conformer_front, conformer_layers, split_layers
from speechmill.modeling.pretrained import read_pretrained
from speechmill.modeling.weights import load_weights

from . import modeling_parakeet_ctc, modeling_whisper_ctc
from .modeling_parakeet_ctc import UpsampledParakeetConfig, UpsampledParakeetForCTC, Upsampler
from .modeling_whisper_ctc import WhisperCTCConfig, WhisperForCTC, attend
from .options import Options

_FEWEST_SAMPLES = 400  # One frame of any kind.
_PARAKEETS = ("parakeet_tdt", "parakeet_rnnt", "parakeet_ctc")
_NEW_PARTS = ("lm_head", "unpool", "upsampler")
Masks = Mapping[str, Any]  # The arguments of `spec_augment`.


class Encoder(ABC):
    """Describes the model in a folder. `asr` is that model with its CTC head, once loaded."""

    config: Any
    extractor: Any
    frames_per_second: float
    max_duration_s: float | None = None
    top_layers: int | None = None  # The layers of `upper`. The others are `lower`'s.
    frames_per_step = 1
    _kind: Any
    _depth: str  # The key of `config` that counts the layers.
    _dropouts: tuple[str, ...]
    _when_training: Mapping[str, Any]

    def shape(self, options: Options) -> None:
        """As an entry asks, before the model is loaded."""
        depth = getattr(self.config, self._depth)
        if (options.layers or 0) > depth:
            raise UserError(
                f"model.layers: the encoder has only {depth}, not {options.layers}. Lower it, or "
                "set it to null for all of them."
            )
        setattr(self.config, self._depth, options.layers or depth)

    def load(self, folder: Path) -> Any:
        return load_weights(self._kind, folder, config=self.config, use_safetensors=None)

    def load_for_training(self, folder: Path, dropout: float | None) -> Any:
        """Its head is random if the folder has none."""
        self.config.update(dict(self._when_training))
        if dropout is not None:
            self.config.update(dict.fromkeys(self._dropouts, dropout))
        options = {"config": self.config, "use_safetensors": None}
        return load_weights(self._kind, folder, unused=_NEW_PARTS, **options)

    def save(self, asr: Any, out: Path) -> None:
        asr.save_pretrained(out)
        self.extractor.save_pretrained(out)

    @torch.autocast("cpu", enabled=False)
    def inputs(self, waveform: np.ndarray) -> np.ndarray:
        """What the stock extractor makes of one clip, with time first."""
        waveform = np.pad(waveform, (0, max(_FEWEST_SAMPLES - len(waveform), 0)))
        made = self.extractor(
            [waveform], sampling_rate=self.extractor.sampling_rate, padding="longest"
        )
        return np.asarray(made[self.extractor.model_input_names[0]][0], np.float32).T

    @abstractmethod
    def frames(self, lengths: Tensor) -> Tensor:
        """How many frames of logits come of `inputs` of these lengths."""

    @abstractmethod
    def logits(self, asr: Any, inputs: Tensor, lengths: Tensor, masks: Masks | None) -> Tensor:
        """[batch, frames, vocabulary], which padding does not change."""

    @abstractmethod
    def lower(self, asr: Any, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The output of `frozen`, as [batch, steps, width], and each clip's steps."""

    @abstractmethod
    def upper(self, asr: Any, states: Tensor, steps: Tensor, masks: Masks | None) -> Tensor:
        """The logits that follow from `lower`, `frames_per_step` for each step."""

    @abstractmethod
    def frozen(self, asr: Any) -> Sequence[nn.Module]:
        """All that stands under `top_layers`."""

    def _cut(self, asr: Any) -> int:
        return len(split_layers(self.parts(asr)[1].layers, self.top_layers)[0])

    def head(self, asr: Any) -> Sequence[nn.Module]:
        return [asr.lm_head]

    @abstractmethod
    def parts(self, asr: Any) -> tuple[Sequence[nn.Module], Any]:
        """The front end's layers, and the Transformer, which has `layers`."""


class WhisperEncoder(Encoder):
    frames_per_second = 50.0
    _kind, _depth = WhisperForCTC, "encoder_layers"
    _dropouts = ("dropout", "activation_dropout", "attention_dropout")
    _when_training = {
        "is_encoder_decoder": False,
        "suppress_tokens": None,
        "begin_suppress_tokens": None,
        "forced_decoder_ids": None,
        "decoder_start_token_id": 0,
        "auto_map": {
            "AutoConfig": "modeling_whisper_ctc.WhisperCTCConfig",
            "AutoModelForCTC": "modeling_whisper_ctc.WhisperForCTC",
        },
    }

    def __init__(self, described: dict[str, Any]) -> None:
        self.config = WhisperCTCConfig.from_dict(described | {"model_type": "whisper_ctc"})
        self._came_pooled = self.config.pool_after is not None
        self.max_duration_s = self.config.max_source_positions // 50
        self.extractor = WhisperFeatureExtractor(
            self.config.num_mel_bins, chunk_length=self.max_duration_s, return_attention_mask=True
        )

    def shape(self, options: Options) -> None:
        super().shape(options)
        layers, depth = options.pool_after, self.config.encoder_layers
        self.config.pool_after = layers and min(layers, depth - 1)  # Before the last at the latest.
        cut = 0 if self.top_layers is None else depth - self.top_layers
        self.frames_per_step = 2 if layers is not None and self.config.pool_after < cut else 1

    def load_for_training(self, folder: Path, dropout: float | None) -> Any:
        asr = super().load_for_training(folder, dropout)
        if self.config.pool_after is not None and not self._came_pooled:
            nn.init.zeros_(asr.unpool.weight)
        return asr

    def save(self, asr: Any, out: Path) -> None:
        super().save(asr, out)
        shutil.copy(modeling_whisper_ctc.__file__, out)

    def frames(self, lengths: Tensor) -> Tensor:
        return (lengths + 1) // 2

    def logits(self, asr: Any, inputs: Tensor, lengths: Tensor, masks: Masks | None) -> Tensor:
        mel = spec_augment(inputs, lengths, **masks) if masks else inputs
        return asr(mel.transpose(1, 2), length_mask(lengths, mel.shape[1])).logits

    def lower(self, asr: Any, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        hidden, heard = asr.embed(inputs.transpose(1, 2), length_mask(lengths, inputs.shape[1]))
        hidden, heard = asr.run_layers(hidden, heard, range(self._cut(asr)))
        return hidden, heard.sum((1, 2))

    def upper(self, asr: Any, states: Tensor, steps: Tensor, masks: Masks | None) -> Tensor:
        hidden = spec_augment(states, steps, **masks) if masks else states
        layers = range(self._cut(asr), self.config.encoder_layers)
        hidden, _ = asr.run_layers(hidden, length_mask(steps, hidden.shape[1])[:, None], layers)
        return asr.score(hidden)

    def frozen(self, asr: Any) -> Sequence[nn.Module]:
        encoder = asr.encoder
        layers = encoder.layers[: self._cut(asr)]
        return [encoder.conv1, encoder.conv2, encoder.embed_positions, *layers]

    def parts(self, asr: Any) -> tuple[Sequence[nn.Module], Any]:
        encoder = asr.encoder
        unpooled = encoder.layers[: self.config.pool_after or 0]
        return [encoder.conv1, encoder.conv2, encoder.embed_positions, *unpooled], encoder


class Wav2Vec2Encoder(Encoder):
    _kind, _depth = AutoModelForCTC, "num_hidden_layers"
    _dropouts = ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout")
    _when_training = {"layerdrop": 0.0}  # Every layer must take part in every pass.

    def __init__(self, folder: Path) -> None:
        self.config = read_pretrained(AutoConfig, folder)
        # Its own masks draw on numpy's global randomness, and released models lack their vector.
        self.config.update({"mask_time_prob": 0.0, "mask_feature_prob": 0.0})
        if any(folder.glob("*processor_config.json")):
            self.extractor = Wav2Vec2FeatureExtractor.from_pretrained(folder)
        else:
            masked = self.config.feat_extract_norm == "layer"
            self.extractor = Wav2Vec2FeatureExtractor(return_attention_mask=masked)
        self.frames_per_second = self.extractor.sampling_rate / self.config.inputs_to_logits_ratio

    def frames(self, lengths: Tensor) -> Tensor:
        for kernel, stride in zip(self.config.conv_kernel, self.config.conv_stride, strict=True):
            lengths = (lengths - kernel) // stride + 1
        return lengths

    def logits(self, asr: Any, inputs: Tensor, lengths: Tensor, masks: Masks | None) -> Tensor:
        hidden, frames = self._project(asr.base_model, inputs, lengths), self.frames(lengths)
        hidden = spec_augment(hidden, frames, **masks) if masks else hidden
        hidden = asr.base_model.encoder(hidden, attention_mask=length_mask(frames, hidden.shape[1]))
        return asr.lm_head(asr.dropout(hidden.last_hidden_state))

    def _project(self, base: Any, inputs: Tensor, lengths: Tensor) -> Tensor:
        first, *later = base.feature_extractor.conv_layers
        if isinstance(first.layer_norm, nn.GroupNorm):
            hidden = _normalize_without_padding(first, inputs[:, None], lengths)
        else:
            hidden = first(inputs[:, None])
        for layer in later:
            hidden = layer(hidden)
        hidden = base.feature_projection(hidden.transpose(1, 2))
        return hidden[0] if isinstance(hidden, tuple) else hidden

    def lower(self, asr: Any, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        encoder, frames = asr.base_model.encoder, self.frames(lengths)
        hidden = self._project(asr.base_model, inputs, lengths)
        heard = length_mask(frames, hidden.shape[1])
        hidden = hidden * heard[..., None]
        hidden = hidden + encoder.pos_conv_embed(hidden)
        hidden = hidden if self.config.do_stable_layer_norm else encoder.layer_norm(hidden)
        return attend(encoder.layers[: self._cut(asr)], hidden, heard[:, None]), frames

    def upper(self, asr: Any, states: Tensor, steps: Tensor, masks: Masks | None) -> Tensor:
        encoder, heard = asr.base_model.encoder, length_mask(steps, states.shape[1])
        hidden = spec_augment(states, steps, **masks) if masks else states
        hidden = attend(encoder.layers[self._cut(asr) :], hidden, heard[:, None])
        hidden = encoder.layer_norm(hidden) if self.config.do_stable_layer_norm else hidden
        return asr.lm_head(asr.dropout(hidden))

    def frozen(self, asr: Any) -> Sequence[nn.Module]:
        base, encoder = asr.base_model, asr.base_model.encoder
        norm = [] if self.config.do_stable_layer_norm else [encoder.layer_norm]
        front = [base.feature_extractor, base.feature_projection, encoder.pos_conv_embed, *norm]
        return [*front, *encoder.layers[: self._cut(asr)]]

    def parts(self, asr: Any) -> tuple[Sequence[nn.Module], Any]:
        return [asr.base_model.feature_extractor], asr.base_model.encoder


class ParakeetEncoder(Encoder):
    _kind, _depth = UpsampledParakeetForCTC, "num_hidden_layers"
    _dropouts = ("dropout", "activation_dropout", "attention_dropout", "head_dropout")
    _when_training = {
        "layerdrop": 0.0,
        "auto_map": {
            "AutoConfig": "modeling_parakeet_ctc.UpsampledParakeetConfig",
            "AutoModelForCTC": "modeling_parakeet_ctc.UpsampledParakeetForCTC",
        },
    }

    def __init__(self, folder: Path, described: dict[str, Any]) -> None:
        kind = {"model_type": UpsampledParakeetConfig.model_type}
        encoder = described.get("encoder_config", described)
        self.config = UpsampledParakeetConfig.from_dict(encoder | kind)
        if any(folder.glob("*processor_config.json")):
            self.extractor = read_pretrained(ParakeetFeatureExtractor, folder)
        else:
            self.extractor = ParakeetFeatureExtractor(self.config.num_mel_bins)
        self._keeps_upsampler = True

    @property
    def frames_per_step(self) -> int:  # type: ignore[override]
        return int(self.config.upsampling)

    @property
    def frames_per_second(self) -> float:  # type: ignore[override]
        step = self.extractor.hop_length * self.config.subsampling_factor
        return float(self.frames_per_step * self.extractor.sampling_rate / step)

    def shape(self, options: Options) -> None:
        super().shape(options)
        head, depth = options.head, self.config.num_hidden_layers
        # A preset's layers may lie above a shallower cut, or a smaller model.
        reads = sorted({min(layer, depth) for layer in (*head.reads, depth)})
        asked = {"head_reads": reads, "head_width": head.width, "head_layers": head.layers}
        asked["upsampling"] = head.upsampling
        self._keeps_upsampler = all(getattr(self.config, key) == asked[key] for key in asked)
        self.config.update(asked)

    def load_for_training(self, folder: Path, dropout: float | None) -> Any:
        asr = super().load_for_training(folder, dropout)
        if not self._keeps_upsampler:  # An earlier export's head is of no use without it either.
            asr.upsampler, asr.config.architectures = Upsampler(self.config), None
        return asr

    def save(self, asr: Any, out: Path) -> None:
        super().save(asr, out)
        shutil.copy(modeling_parakeet_ctc.__file__, out)

    def inputs(self, waveform: np.ndarray) -> np.ndarray:
        return super().inputs(waveform).T[:-1]  # The extractor's last frame is padding.

    def frames(self, lengths: Tensor) -> Tensor:
        return -(-lengths // self.config.subsampling_factor) * self.frames_per_step

    def logits(self, asr: Any, inputs: Tensor, lengths: Tensor, masks: Masks | None) -> Tensor:
        mel = spec_augment(inputs, lengths, **masks) if masks else inputs
        return self.upper(asr, *self.lower(asr, mel, lengths), None)

    def lower(self, asr: Any, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The layers that the head reads stand side by side, and the last frozen one last."""
        states, steps = conformer_front(asr.encoder, inputs, lengths)
        return torch.cat(self._run(asr, states, steps, 0, self._cut(asr)), 2), steps

    def upper(self, asr: Any, states: Tensor, steps: Tensor, masks: Masks | None) -> Tensor:
        states = spec_augment(states, steps, **masks) if masks else states
        *read, last = states.split(self.config.hidden_size, 2)
        cut, depth = self._cut(asr), self.config.num_hidden_layers
        read += [last] if cut in self.config.head_reads else []
        read += self._run(asr, last, steps, cut, depth) if cut < depth else []
        return asr.lm_head(asr.upsampler(read, length_mask(steps, states.shape[1])))

    def _run(self, asr: Any, states: Tensor, steps: Tensor, start: int, end: int) -> list[Tensor]:
        """The outputs of the layers between `start` and `end` that the head reads, and `end`'s."""
        stops, outputs = [n for n in self.config.head_reads if start < n < end], [states]
        for below, stop in pairwise([start, *stops, end]):
            layers = asr.encoder.layers[below:stop]
            outputs.append(conformer_layers(asr.encoder, layers, outputs[-1], steps))
        return outputs[1:]

    def frozen(self, asr: Any) -> Sequence[nn.Module]:
        return [asr.encoder.subsampling, *asr.encoder.layers[: self._cut(asr)]]

    def head(self, asr: Any) -> Sequence[nn.Module]:
        return [asr.upsampler, asr.lm_head]

    def parts(self, asr: Any) -> tuple[Sequence[nn.Module], Any]:
        return [asr.encoder.subsampling], asr.encoder


def open_encoder(folder: Path, name: str) -> Encoder:
    """`name` is how a message speaks of the model."""
    file = folder / "config.json"
    described = read_json(file) if file.exists() else {}
    kind = described.get("model_type")
    if kind in ("whisper", "whisper_ctc"):
        return WhisperEncoder(described)
    if kind in (*_PARAKEETS, UpsampledParakeetConfig.model_type):
        return ParakeetEncoder(folder, described)
    if kind not in ("wav2vec2", "hubert"):
        raise UserError(
            f'{name} is not a "whisper", "wav2vec2" or "hubert" model, or a Parakeet in '
            "transformers' layout, which this recipe needs."
        )
    if described.get("add_adapter"):
        raise UserError(f"{name} feeds a decoder (add_adapter). Name a model without that.")
    return Wav2Vec2Encoder(folder)


def _normalize_without_padding(layer: Any, audio: Tensor, samples: Tensor) -> Tensor:
    """The base models' first layer normalises each channel over time, padding and all."""
    hidden, norm = layer.conv(audio).float(), layer.layer_norm
    frames = (samples - layer.conv.kernel_size[0]) // layer.conv.stride[0] + 1
    weights = (length_mask(frames, hidden.shape[2]) / frames[:, None])[:, None]
    hidden = hidden - (hidden * weights).sum(2, keepdim=True)
    scale = ((hidden.square() * weights).sum(2, keepdim=True) + norm.eps).rsqrt()
    return layer.activation(hidden * (scale * norm.weight[:, None]) + norm.bias[:, None])

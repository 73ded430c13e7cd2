"""Runs a Parakeet in transformers' layout, which needs no NeMo."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from speechmill.modeling.stock.parakeet_folder import load_parakeet, require_file
from speechmill.runtimes.parakeet.heads import Heads
from speechmill.runtimes.parakeet.pieces import Pieces
from speechmill.runtimes.parakeet.transcribers import CtcParakeet, Parts, Transducer

_LANGUAGE_BIASES = "languages.safetensors"  # Of an export: the encoder's last bias, by language.
State = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Networks:
    folder: Path
    model: Any
    extractor: Any
    offsets: Mapping[str, Tensor]  # What each language adds to the joiner's input.

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> "Networks":
        require_file(folder, "tokenizer.json")
        require_file(folder, "processor_config.json", "preprocessor_config.json")
        model, offsets = load_parakeet(folder).to(device).requires_grad_(False), {}
        from transformers import ParakeetFeatureExtractor

        if (folder / _LANGUAGE_BIASES).exists() and not hasattr(model, "ctc_head"):
            own = model.encoder.layers[-1].norm_out.bias
            for language, bias in load_file(folder / _LANGUAGE_BIASES, str(device)).items():
                offsets[language] = model.encoder_projector.weight @ (bias - own)
        return cls(folder, model, ParakeetFeatureExtractor.from_pretrained(folder), offsets)

    @property
    def is_ctc(self) -> bool:
        return hasattr(self.model, "ctc_head")

    @property
    def fewest_samples(self) -> int:
        return 2 * self.extractor.hop_length  # For a standard deviation.

    @property
    def blank(self) -> int:
        return self.model.config.pad_token_id if self.is_ctc else self.model.config.blank_token_id

    def parts(self, trained: Sequence[str]) -> Parts:
        """`trained` has an export's languages, and is empty for a model from elsewhere."""
        pieces = Pieces.from_tokenizer(self.folder / "tokenizer.json", self.model.config.vocab_size)
        rate, languages = self.extractor.sampling_rate, [*trained] or sorted(self.offsets)
        frame_s = self.extractor.hop_length * self.model.encoder.config.subsampling_factor / rate
        return Parts(
            self.folder, self.encode, pieces, rate, frame_s, languages or None, not languages
        )

    @torch.inference_mode()
    def encode(self, waveforms: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The joiner's input, or a CTC head's log-probabilities."""
        model, rate = self.model, self.extractor.sampling_rate
        clips = [np.pad(w, (0, max(self.fewest_samples - len(w), 0))) for w in waveforms]
        with torch.autocast("cpu", enabled=False):
            inputs = self.extractor(
                clips, sampling_rate=rate, return_tensors="pt", return_attention_mask=True
            )
        encoded = model.encoder(**inputs.to(model.device))
        with torch.autocast(model.device.type, enabled=False):
            hidden = encoded.last_hidden_state.float()
            if self.is_ctc:
                rows = model.ctc_head(hidden).log_softmax(-1)
            else:
                rows = model.encoder_projector(hidden)
        counts = encoded.attention_mask.sum(1).tolist()
        return [row[:count] for row, count in zip(rows.cpu().numpy(), counts, strict=True)]

    def heads(self, language: str) -> Heads:
        config, decoder, joint = self.model.config, self.model.decoder, self.model.joint

        def predict(tokens: Tensor, state: State) -> tuple[Tensor, State]:
            output, state = decoder.lstm(decoder.embedding(tokens), state)
            return decoder.decoder_projector(output), state

        offset = self.offsets.get(language, 0.0)
        return Heads(
            *on_arrays(predict, lambda frames, p: joint(p, frames + offset), self.model.device),
            (2, config.num_decoder_layers, config.decoder_hidden_size),
            self.blank,
            getattr(config, "durations", ()),
            config.max_symbols_per_step,
        )


class _OnceForABatch(nn.Module):
    """transformers projects the same positions again for each clip: 8% of the encoder's work."""

    def __init__(self, projection: nn.Module) -> None:
        super().__init__()
        self.projection = projection

    def forward(self, positions: Tensor) -> Tensor:
        return self.projection(positions[:1]).expand(len(positions), -1, -1)


def open_parakeet(
    folder: Path, device: torch.device, trained: Sequence[str]
) -> Transducer | CtcParakeet:
    networks = Networks.load(folder, device)
    for layer in networks.model.encoder.layers:
        layer.self_attn.relative_k_proj = _OnceForABatch(layer.self_attn.relative_k_proj)
    if networks.is_ctc:
        return CtcParakeet(networks.parts(trained), networks.blank)
    return Transducer(networks.parts(trained), networks.heads)


def on_arrays(
    predict: Callable[[Tensor, State], tuple[Tensor, State]],
    join: Callable[[Tensor, Tensor], Tensor],
    device: torch.device,
) -> tuple[Callable[..., tuple[np.ndarray, np.ndarray]], Callable[..., np.ndarray]]:
    """PyTorch's predictor, of tokens [rows, 1], and its joiner, as `Heads` takes them. In fp32."""

    @torch.inference_mode()
    @torch.autocast(device.type, enabled=False)
    def predict_arrays(tokens: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        hidden, cell = torch.from_numpy(states).to(device).permute(1, 2, 0, 3).contiguous()
        output, state = predict(torch.from_numpy(tokens).to(device)[:, None], (hidden, cell))
        return output[:, 0].cpu().numpy(), torch.stack(state).permute(2, 0, 1, 3).cpu().numpy()

    @torch.inference_mode()
    @torch.autocast(device.type, enabled=False)
    def join_arrays(frames: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return join(*(torch.from_numpy(x).to(device) for x in (frames, predicted))).cpu().numpy()

    return predict_arrays, join_arrays

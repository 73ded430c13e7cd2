"""Runs an encoder in two parts, for `train.top_layers`: the frozen layers, then those above."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from speechmill.audio.features import length_mask


def split_layers(
    layers: Iterable[nn.Module], top_layers: int | None
) -> tuple[list[nn.Module], list[nn.Module]]:
    """The frozen layers, and the trained ones."""
    layers = list(layers)
    cut = 0 if top_layers is None else max(len(layers) - top_layers, 0)
    return layers[:cut], layers[cut:]


def conformer_front(encoder: Any, mel: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """What the first layer of transformers' `ParakeetEncoder` gets, and its lengths."""
    states = encoder.subsampling(mel, length_mask(frames, mel.shape[1])) * encoder.input_scale
    return states, encoder._get_subsampling_output_length(frames).long()


def conformer_layers(
    encoder: Any, layers: Sequence[nn.Module], states: Tensor, frames: Tensor
) -> Tensor:
    """[batch, frames, width], after some of the layers of transformers' `ParakeetEncoder`."""
    heard = length_mask(frames, states.shape[1])
    mask = (heard[:, None] & heard[..., None])[:, None]
    positions = encoder.encode_positions(states[:1]).expand(len(states), -1, -1)
    for layer in layers:
        states = layer(states, attention_mask=mask, position_embeddings=positions)
    return states

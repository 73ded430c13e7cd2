"""A quicker encoder pass on a CPU, for a part of a recording that leaves the window half empty.

Cutting the padding off makes a released model repeat itself. Here one position stands for each few
of the padding's, and attention weighs it as all of them. The states are close, and not the same.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_TOGETHER = 8
_AFTER_AUDIO, _AT_END = 50, 16  # Positions of the padding that each stand for themselves.


def encode_thinly(encoder: Any, mel: Tensor, frames: int) -> Tensor:
    """From one window, [1, bins, all frames], whose first `frames` are audio, to all its states."""
    states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mel)))).mT + encoder.embed_positions.weight
    places = torch.arange(states.shape[1])
    first, stop = frames // 2 + _AFTER_AUDIO, len(places) - _AT_END
    middles = (places - (places - first) % _TOGETHER + _TOGETHER // 2).clamp(max=stop - 1)
    chosen = middles.where((first <= places) & (places < stop), places)
    kept, owners, counts = chosen.unique(return_inverse=True, return_counts=True)
    states, weights = states[:, kept], counts.log().view(1, 1, 1, -1).to(states.dtype)
    for layer in encoder.layers:
        states = layer(states, weights)
    return encoder.layer_norm(states)[:, owners]

"""The layers of the flow model and of its text encoders."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from speechmill.audio.features import length_mask

from .options import Options

_PROGRESS_SPAN = 20  # Radians from an utterance's start to its end, at the highest frequency.


class Places(NamedTuple):
    """The position of each item of a padded batch, as rotary angles."""

    mask: Tensor  # [batch, 1, 1, items]: true where there is data.
    absolute: Tensor  # [1, 1, items, pairs]
    # As a share of its own sequence, so that a frame and the token that it says start out near
    # each other, and attention finds the alignment sooner: [batch, 1, items, pairs].
    relative: Tensor

    @classmethod
    def of(cls, lengths: Tensor, items: int, head_width: int) -> "Places":
        index = torch.arange(items, device=lengths.device)
        angles = sinusoid_angles(index, head_width // 2)[None, None]
        share = (index + 0.5) / lengths[:, None] * _PROGRESS_SPAN
        relative = sinusoid_angles(share, head_width // 2)[:, None]
        return cls((index < lengths[:, None])[:, None, None], angles, relative)


def sinusoid_angles(positions: Tensor, pairs: int) -> Tensor:
    return positions[..., None] * 1000 ** -(torch.arange(pairs, device=positions.device) / pairs)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(heads.dtype)


class Attention(nn.Module):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.heads, width = options.heads, options.width
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, False) for _ in "qkvo"
        )

    def forward(
        self, asking: Tensor, at: Tensor, among: Tensor, places: Tensor, mask: Tensor
    ) -> Tensor:
        query, key, value = (
            states.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for states in (self.query(asking), self.key(among), self.value(among))
        )
        mixed = F.scaled_dot_product_attention(
            _rotate(query, at), _rotate(key, places), value, mask
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


def feed_forward(options: Options) -> nn.Module:
    width, inner = options.width, options.feed_forward
    return nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))


def normed(states: Tensor, shift: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
    states = F.layer_norm(states, states.shape[-1:])
    return states if shift is None or scale is None else torch.addcmul(shift, states, 1 + scale)


class Layer(nn.Module):
    """Attention, if the options ask for it, then a ConvNeXt block.

    In a `timed` one, `modulation` [batch, 2 x width] shifts and scales the block's norm.
    """

    def __init__(
        self, options: Options, kernel: int, dropout: float = 0.0, *, timed: bool = False
    ) -> None:
        super().__init__()
        width = options.width
        self.attention = Attention(options) if options.attention else None
        # In two dimensions, a CPU takes the states as they lie in memory.
        self.neighbours = nn.Conv2d(width, width, (1, kernel), 1, (0, kernel // 2), groups=width)
        self.feed_forward, self.dropout = feed_forward(options), nn.Dropout(dropout)
        self.modulation = nn.Parameter(torch.zeros(2 * width)) if timed else None

    def forward(self, states: Tensor, places: Places, modulation: Tensor | None = None) -> Tensor:
        if self.attention:
            inner, at = normed(states), places.absolute
            states = states + self.dropout(self.attention(inner, at, inner, at, places.mask))
        mixed = self.neighbours((states * places.mask[:, 0].mT).mT[:, :, None])[:, :, 0].mT
        parts: tuple[Tensor, ...] = ()
        if modulation is not None and self.modulation is not None:
            parts = (modulation + self.modulation)[:, None].chunk(2, dim=-1)
        return states + self.dropout(self.feed_forward(normed(mixed, *parts)))


class PretrainedEncoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        if getattr(model, "pooler", None):
            model.pooler = None  # Unused, so it would get no gradient.
        self.model, self.width = model, model.config.hidden_size

    @property
    def layers(self) -> nn.ModuleList:
        stacks = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        return stacks[0] if stacks else nn.ModuleList()

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        mask = length_mask(lengths, tokens.shape[1])
        return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state

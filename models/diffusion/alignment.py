"""Monotonic alignment search, as in Glow-TTS: which frames of a clip say each of its symbols."""

import torch
from torch import Tensor
from torch.nn import functional as F

_DIAGONAL_WEIGHT = 20  # It decides while the symbols' means are alike, and then fades beside them.
_LOUD_WITHIN = 3.5  # Nats below the loudest frame: 30 dB.
_QUIET_PACE = 0.05


def progress_of(mel: Tensor) -> Tensor:
    """[frames]: a first guess at the share of its text that a clip has said. Pauses say little."""
    loudness = mel.logsumexp(1)
    pace = (loudness > loudness.max() - _LOUD_WITHIN) + _QUIET_PACE
    return pace.cumsum(0) / pace.sum()


@torch.no_grad()
def align(means: Tensor, lengths: Tensor, mel: Tensor, frames: Tensor, progress: Tensor) -> Tensor:
    """[batch, symbols]: the durations that bring each frame nearest to its symbol's mean."""
    with torch.autocast(mel.device.type, enabled=False):
        means = means.float()
        scores = means @ mel.mT - means.square().sum(2, keepdim=True) / 2
        places = (torch.arange(means.shape[1], device=mel.device) + 0.5) / lengths[:, None]
        scores -= _DIAGONAL_WEIGHT * (places[..., None] - progress[:, None]).square()
        return best_durations(scores, lengths, frames)


def best_durations(scores: Tensor, lengths: Tensor, frames: Tensor) -> Tensor:
    """For `scores` [batch, symbols, frames]. Each symbol gets a frame or more, and padding none.

    The loop is over symbols, which are far fewer than frames, and it never waits for a GPU.
    """
    # [symbols, batch, frames + 1]: each symbol's score for all the frames before a boundary.
    sums = F.pad(scores.double().cumsum(2), (1, 0)).transpose(0, 1)
    best = torch.full_like(sums[0], -torch.inf)  # Of the symbols so far, by where they end.
    best[:, 0], starts = 0, []
    for summed in sums:
        before, start = (best - summed)[:, :-1].cummax(1)
        best = F.pad(before, (1, 0), value=-torch.inf) + summed
        starts.append(start)
    is_real = torch.arange(len(sums), device=scores.device)[:, None, None] < lengths[:, None]
    edges = [frames[:, None]]
    for start, real in zip(reversed(starts), reversed(is_real.unbind()), strict=True):
        edges.append(start.gather(1, (edges[-1] - 1).clamp(min=0)).where(real, edges[-1]))
    return torch.cat(edges[::-1], 1).diff()

"""Finds which frames of a clip say each of its symbols, as a hidden Markov model would.

A symbol has two parts, such as a stop's closure and its burst. Each part of a sound takes a frame
or more. Those of a pause may take none, since most words run into the next.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PARTS = 2
_CEPSTRA = 13  # They hold a frame's loudness and formants, without its harmonics and its noise.
_DIAGONAL_WEIGHT = 20  # It decides while the parts' means are alike, and then fades beside them.
_OWN_SHARE = 3  # A symbol's own row is learnt this much sooner, lest it take a neighbour's frames.
_LOUD_WITHIN = 3.5  # Nats below the loudest frame: 30 dB.
_QUIET_PACE = 0.05


def cepstra_of(mel: Tensor) -> Tensor:
    """From [..., bins] to [..., cepstra], by the cosine transform."""
    bins = torch.arange(mel.shape[-1], device=mel.device)[:, None] + 0.5
    angles = math.pi / len(bins) * bins * torch.arange(_CEPSTRA, device=mel.device)
    return mel @ angles.cos() * math.sqrt(2 / len(bins))


def cues_of(mel: Tensor) -> Tensor:
    """[frames, cues]: a clip's cepstra and their slopes, each with a mean of 0 and a spread of 1,
    which takes out much of the speaker and the room."""
    cepstra = cepstra_of(mel)
    longer = torch.cat([cepstra[:1], cepstra, cepstra[-1:]])
    cues = torch.cat([cepstra, longer[2:] - longer[:-2]], 1)
    return (cues - cues.mean(0)) / (cues.std(0, correction=0) + 0.01)


def progress_of(mel: Tensor) -> Tensor:
    """[frames]: a first guess at the share of its text that a clip has said. Pauses say little."""
    loudness = mel.logsumexp(1)
    pace = (loudness > loudness.max() - _LOUD_WITHIN) + _QUIET_PACE
    return pace.cumsum(0) / pace.sum()


class Means(nn.Module):
    """The average cues of each part, from its symbol and the two beside it. All pauses are alike.

    Means that knew the whole sentence would learn any alignment by heart, and so never mend one.
    """

    def __init__(self, symbols: int) -> None:
        super().__init__()
        self.rows = nn.Embedding(symbols, 3 * PARTS * 2 * _CEPSTRA)
        nn.init.zeros_(self.rows.weight)

    def forward(self, symbols: Tensor, is_sound: Tensor) -> Tensor:
        """From two of [batch, symbols] to [batch, parts, cues]."""
        own, to_next, to_last = self.rows(symbols * is_sound).chunk(3, dim=2)
        beside = F.pad(to_next, (0, 0, 1, -1)) + F.pad(to_last, (0, 0, -1, 1))
        means = _OWN_SHARE * own + beside * is_sound[..., None]
        return means.view(len(symbols), -1, 2 * _CEPSTRA)


@torch.no_grad()
def align(
    means: Tensor, needed: Tensor, lengths: Tensor, cues: Tensor, frames: Tensor, progress: Tensor
) -> Tensor:
    """[batch, parts]: the durations that bring each frame nearest to its part's mean."""
    with torch.autocast(cues.device.type, enabled=False):
        means = means.float()
        scores = means @ cues.mT - means.square().sum(2, keepdim=True) / 2
        places = (needed.cumsum(1) - needed / 2) / needed.sum(1, keepdim=True).clamp(min=1)
        scores -= _DIAGONAL_WEIGHT * (places[..., None] - progress[:, None]).square()
        return best_durations(scores, needed, lengths, frames)


def best_durations(scores: Tensor, needed: Tensor, lengths: Tensor, frames: Tensor) -> Tensor:
    """Monotonic alignment search, as in Glow-TTS, for `scores` [batch, parts, frames].

    A part that is `needed` gets a frame or more, and padding none. The loop is over parts, which
    are fewer than frames, and it never waits for a GPU.
    """
    # [parts, batch, frames + 1]: each part's score for all the frames before a boundary.
    sums = F.pad(scores.double().cumsum(2), (1, 0)).transpose(0, 1)
    least = needed.T[..., None]
    best = torch.full_like(sums[0], -torch.inf)  # Of the parts so far, by where they end.
    best[:, 0], starts = 0, []
    for summed, is_needed in zip(sums, least, strict=True):
        before, start = (best - summed).cummax(1)
        best = F.pad(before, (1, -1), value=-torch.inf).where(is_needed, before) + summed
        starts.append(start)
    is_real = torch.arange(len(sums), device=scores.device)[:, None, None] < lengths[:, None]
    edges = [frames[:, None]]
    for start, gap, real in reversed([*zip(starts, least.long(), is_real, strict=True)]):
        edges.append(start.gather(1, (edges[-1] - gap).clamp(min=0)).where(real, edges[-1]))
    return torch.cat(edges[::-1], 1).diff()

"""The TDT loss (arXiv:2304.06795): the sum over all paths through frames and tokens.

Node (t, u) has heard t frames and written u tokens. From it a blank of duration d > 0 leads to
(t + d, u), and the next token of duration d to (t + d, u + 1). Nodes with equal t + u do not depend
on each other, so each such diagonal is one step, for the whole batch at once.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional


def path_loss(tokens: Tensor, durations: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
    """[batch]: minus the log of the probability of each transcript, of `lengths` tokens.

    `tokens` is [batch, T, U + 1, 2]: the log-probabilities of the blank and of the next token.
    `durations` is [batch, T, U + 1, D]: those of the durations 0 to D - 1. With none it is the
    RNN-T loss, in which a blank lasts one frame and a token none.
    """
    if durations.shape[-1]:
        blank, token = (tokens[..., kind, None] + durations for kind in (0, 1))
    else:
        blank = functional.pad(tokens[..., :1], (1, 0), value=-math.inf)
        token = functional.pad(tokens[..., 1:], (0, 1), value=-math.inf)
    _, size, _, count = token.shape
    leap = torch.arange(count, device=frames.device)
    lands = torch.arange(size, device=frames.device)[:, None, None] + leap
    # Only a blank may end a path. Other arcs in the padding need no mask: they never reach the end.
    token = token.masked_fill(lands >= frames[:, None, None, None], -math.inf)
    return _Paths.apply(_by_diagonal(torch.stack([blank, token])), frames, lengths)


def _by_diagonal(arcs: Tensor) -> Tensor:
    """[2, batch, T, columns, D] to [T + columns, 2, D, batch, columns]."""
    size, columns = arcs.shape[2:4]
    diagonals = size + columns
    # Read back in rows that are one shorter, each row starts one place later than the last.
    padded = functional.pad(arcs.permute(0, 4, 1, 3, 2), (0, columns + 1), value=-math.inf)
    skewed = padded.flatten(3)[..., : columns * diagonals].unflatten(3, (columns, diagonals))
    skewed = skewed.permute(4, 0, 1, 2, 3).contiguous()
    # There is no blank of duration 0. In its place, each node keeps the value that it starts with.
    skewed[:, 0, 0] = 0.0
    return skewed


def _destinations(table: Tensor, arcs: Tensor) -> Tensor:
    """A view of `table` [diagonal, batch, column] with the value at the end of each arc."""
    diagonal, row, _ = table.stride()
    return table.as_strided(arcs.shape, (diagonal, diagonal + 1, diagonal, row, 1))


class _Paths(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arcs: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
        diagonals, _, count, batch, columns = arcs.shape
        # The log-probability of getting from each node to the end.
        to_end = arcs.new_full((diagonals + count, batch, columns + 1), -math.inf)
        rows = torch.arange(batch, device=arcs.device)
        to_end[frames + lengths, rows, lengths] = arcs.new_zeros(())
        nodes = to_end[:diagonals, :, :columns]
        steps = zip(nodes, arcs, _destinations(to_end, arcs), strict=True)
        for node, leaving, after in reversed(list(steps)):
            # One kernel, where logsumexp starts eight.
            node.copy_((leaving + after).flatten(0, 1).logcumsumexp(0)[-1])
        ctx.save_for_backward(arcs, to_end)
        return -to_end[0, :, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """An arc's gradient is the share of all paths that take it, which flows from the start."""
        arcs, to_end = ctx.saved_tensors
        diagonals, columns = arcs.shape[0], arcs.shape[-1]
        here = to_end[:diagonals, None, None, :, :columns]
        choice = (arcs + _destinations(to_end, arcs)).sub_(here.masked_fill(here.isneginf(), 0))
        choice.exp_()[:, 0, 0] = 0.0
        visits = torch.zeros_like(to_end)
        visits[0, :, 0] = -gradient
        nodes, after = visits[:diagonals, :, :columns], _destinations(visits, arcs)
        for node, shares, (by_blank, by_token) in zip(nodes, choice, after, strict=True):
            blank, token = shares.mul_(node)
            by_blank += blank
            by_token += token
        return choice, None, None

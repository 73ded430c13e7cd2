"""The joint network and its loss, without the batch x frames x tokens x vocabulary tensor.

The loss needs only a few numbers for each pair of a frame and a token. They are computed a chunk of
pairs at a time, and the backward pass computes each chunk again: on a CPU, only the pairs that
paths visit, which are about a sixth once a model has learnt.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.function import once_differentiable
from torch.nn import functional

from speechmill.modeling.no_weights import is_on_gpu

from .lattice import path_loss

# Enough to keep the device's matrix units busy: at 32,768 tokens, about 250 pairs and 8,000.
_CPU_LOGITS, _GPU_LOGITS = 2**23, 2**28
_ALIGNMENT = 64  # A GPU's fast kernels refuse an odd width, such as 32,768 tokens and the blank.


def tdt_loss(
    encoded: Tensor,  # [batch, T, width]: the encoder's frames, projected.
    predicted: Tensor,  # [batch, U + 1, width]: the predictor's states, projected.
    output: nn.Linear,  # From the ReLU of their sum to the tokens, the blank, then the durations.
    targets: Tensor,  # [batch, U]
    frames: Tensor,
    lengths: Tensor,
    *,
    blank: int,
    sigma: float = 0.0,
    dropout: float = 0.0,
    chunk_logits: int | None = None,
) -> Tensor:
    """[batch]: each utterance's loss. Matrices are multiplied at the precision of `encoded`."""
    following = functional.pad(targets, (0, 1)).clamp(0, blank - 1)  # Whatever the padding is.
    wanted = torch.stack([torch.full_like(following, blank), following], dim=-1)
    room = chunk_logits or (_GPU_LOGITS if is_on_gpu(encoded) else _CPU_LOGITS)
    with torch.autocast("cuda" if encoded.is_cuda else "cpu", enabled=False):
        tokens, durations = _Joint.apply(
            encoded, predicted, output.weight, output.bias, wanted, blank + 1, dropout, room
        )
        return path_loss(tokens - sigma, durations.log_softmax(-1), frames, lengths)


def _hidden(
    encoded: Tensor, predicted: Tensor, pairs: int, dropout: float, seed: int
) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Each chunk's utterances and frames, and its [utterances, frames, U + 1, width] activations.

    A chunk is several whole utterances or a part of one. One seed gives the same dropout again.
    """
    batch, size, _ = encoded.shape
    frames = max(pairs // predicted.shape[1], 1)
    utterances = max(frames // size, 1)
    generator = torch.Generator(encoded.device).manual_seed(seed) if dropout else None
    for first in range(0, batch, utterances):
        rows = slice(first, first + utterances)
        for start in range(0, size, frames):
            place = rows, slice(start, start + frames)
            hidden = (encoded[place][:, :, None] + predicted[rows, None]).relu_()
            if dropout:
                draws = torch.rand(hidden.shape, generator=generator, device=hidden.device)
                hidden.masked_fill_(draws < dropout, 0).div_(1 - dropout)
            yield place, hidden


def _heads(
    weight: Tensor, bias: Tensor, classes: int, dtype: torch.dtype
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The weights and biases of the tokens, with impossible ones to fill up, and of durations."""
    weight, bias, spare = weight.to(dtype), bias.to(dtype), -classes % _ALIGNMENT
    tokens = (
        functional.pad(weight[:classes], (0, 0, 0, spare)),
        functional.pad(bias[:classes], (0, spare), value=torch.finfo(dtype).min / 2),
    )
    return tokens, (weight[classes:].clone(), bias[classes:].clone())


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        encoded: Tensor,
        predicted: Tensor,
        weight: Tensor,
        bias: Tensor,
        wanted: Tensor,  # [batch, U + 1, 2]: two different tokens for each state.
        classes: int,
        dropout: float,
        chunk_logits: int,
    ) -> tuple[Tensor, Tensor]:
        """Each pair's log-probabilities of the `wanted` tokens, and its logits of durations."""
        token_head, duration_head = _heads(weight, bias, classes, encoded.dtype)
        seed = int(torch.randint(2**62, (), device="cpu")) if dropout else 0
        ctx.classes, ctx.chunks = classes, (chunk_logits // classes, dropout, seed)
        pairs = (*encoded.shape[:2], predicted.shape[1])
        tokens = weight.new_empty(*pairs, 2)
        durations = weight.new_empty(*pairs, len(weight) - classes)
        for place, hidden in _hidden(encoded, predicted, *ctx.chunks):
            index = wanted[place[0], None].expand(-1, hidden.shape[1], -1, -1)
            logits = functional.linear(hidden, *token_head)
            tokens[place] = logits.log_softmax(-1, dtype=tokens.dtype).gather(-1, index)
            durations[place] = functional.linear(hidden, *duration_head)
            del logits  # Frees it before the next is made.
        ctx.save_for_backward(encoded, predicted, weight, bias, wanted, tokens)
        return tokens, durations

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_tokens: Tensor, of_durations: Tensor) -> tuple[Tensor | None, ...]:
        encoded, predicted, weight, bias, wanted, tokens = ctx.saved_tensors
        classes, (_, dropout, _), low = ctx.classes, ctx.chunks, encoded.dtype
        token_head, duration_head = heads = _heads(weight, bias, classes, low)
        # A logit's gradient is its own minus its probability's share of all. For a likely token the
        # two nearly cancel, so the wanted ones are worked out at full precision.
        shared = -of_tokens.sum(-1, keepdim=True)
        of_wanted = of_tokens.addcmul(tokens.exp(), shared).to(low)
        visits = shared[..., 0].abs()  # What is below rounding adds nothing to a gradient.
        skipped = visits <= torch.finfo(visits.dtype).eps * visits.amax((1, 2), keepdim=True)
        # A GPU would have to wait for the number of pairs that are left.
        may_skip = encoded.is_cpu and not (is_on_gpu(encoded) or is_fake(encoded))
        shared, of_durations = shared.to(low), of_durations.to(low)

        of_encoded, of_predicted = torch.empty_like(encoded), weight.new_zeros(predicted.shape)
        of_heads = [[weight.new_zeros(part.shape) for part in head] for head in heads]
        for place, hidden in _hidden(encoded, predicted, *ctx.chunks):
            index = wanted[place[0], None].expand(-1, hidden.shape[1], -1, -1)
            rows: Any = (~skipped[place]).flatten().nonzero()[:, 0] if may_skip else slice(None)
            by_pair = (hidden, index, shared[place], of_wanted[place], of_durations[place])
            inputs, index, share, own, of_leaps = (part.flatten(0, 2)[rows] for part in by_pair)
            of_logits = functional.linear(inputs, *token_head).softmax(-1).mul_(share)
            outputs = [of_logits.scatter_(-1, index, own), of_leaps]
            for (of_weight, of_bias), of_output in zip(of_heads, outputs, strict=True):
                _add_product(of_weight, of_output.T, inputs)
                of_bias += of_output.sum(0, dtype=of_bias.dtype)
            of_hidden = (outputs[0] @ token_head[0]).addmm_(outputs[1], duration_head[0])
            if may_skip:
                of_hidden = torch.zeros_like(hidden).flatten(0, 2).index_copy_(0, rows, of_hidden)
            of_sum = of_hidden.view_as(hidden).mul_(hidden.sign_())  # Where both let it through.
            of_encoded[place] = of_sum.sum(2) / (1 - dropout)
            of_predicted[place[0]] += of_sum.sum(1) / (1 - dropout)
            del of_logits, outputs
        del heads, token_head
        of_weight, of_bias = (torch.cat([a[:classes], b]) for a, b in zip(*of_heads, strict=True))
        return of_encoded, of_predicted.to(low), of_weight, of_bias, None, None, None, None

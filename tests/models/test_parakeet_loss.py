"""The chunked joint and TDT loss, against transformers' loss on the whole joint tensor."""

import math

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.loss.loss_tdt import tdt_loss as whole_tensor_loss

from models.parakeet.joint import tdt_loss
from speechmill.training.memory import cpu_peak


class Problem:
    def __init__(
        self, frames, lengths, *, vocabulary=11, durations=5, width=8, dtype=torch.float32
    ):
        torch.manual_seed(0)
        self.frames, self.lengths = torch.tensor(frames), torch.tensor(lengths)
        self.blank, self.durations = vocabulary, list(range(durations))
        self.heard = torch.randn(len(frames), max(frames), width, dtype=dtype).requires_grad_()
        self.written = torch.randn(len(frames), max(lengths) + 1, width, dtype=dtype)
        self.output = nn.Linear(width, vocabulary + 1 + durations, dtype=dtype)
        self.targets = torch.randint(vocabulary, (len(frames), max(lengths)))
        self.inputs = [self.heard, self.written.requires_grad_(), *self.output.parameters()]

    def ours(self, dtype=None, **options):
        sides = [side.to(dtype) for side in (self.heard, self.written)]
        text = self.targets, self.frames, self.lengths
        return tdt_loss(*sides, self.output, *text, blank=self.blank, **options)

    def with_dropout(self, *_):
        torch.manual_seed(1)
        return self.ours(dropout=0.3, chunk_logits=24)

    def theirs(self, sigma=0.0):
        logits = self.output((self.heard[:, :, None] + self.written[:, None]).relu())
        heads = logits.tensor_split([self.blank + 1], dim=-1)
        text = self.targets, self.frames, self.lengths
        return whole_tensor_loss(*heads, *text, self.blank, self.durations, sigma, "none")

    def gradients(self, losses):
        # Once transformers has loaded a model, linspace may ignore the default device.
        weights = torch.linspace(1, 2, len(losses), device=losses.device)
        return torch.autograd.grad(losses, self.inputs, weights)


@pytest.mark.parametrize("pairs", [1, 20, 150, 10_000], ids="{} pairs a chunk".format)
@pytest.mark.parametrize(
    "frames, lengths, durations, sigma",
    [
        ([9, 7, 1, 4, 9], [6, 0, 3, 6, 2], 5, 0.02),
        ([3], [12], 5, 0.0),
        ([17, 12], [2, 1], 2, 0.05),
        ([1, 5], [0, 0], 9, 0.0),
    ],
    ids=["ragged", "more tokens than frames", "two durations", "no tokens"],
)
def test_value_and_gradients_match_transformers(frames, lengths, durations, sigma, pairs):
    problem = Problem(frames, lengths, durations=durations)
    ours, theirs = problem.ours(sigma=sigma, chunk_logits=12 * pairs), problem.theirs(sigma)
    torch.testing.assert_close(ours, theirs)
    for mine, expected in zip(problem.gradients(ours), problem.gradients(theirs), strict=True):
        torch.testing.assert_close(mine, expected, atol=2e-5, rtol=1e-4)


def test_a_confident_joint_skips_most_pairs_and_gives_the_same_gradients():
    problem = Problem([20, 16], [8, 6], vocabulary=63)
    problem.output.weight.data *= 30
    with FlopCounterMode(display=False) as forward:
        ours = problem.ours()
    with FlopCounterMode(display=False) as backward:
        gradients = problem.gradients(ours)
    # All pairs would take two products that are counted, and one in place.
    assert backward.get_total_flops() < 0.5 * forward.get_total_flops()
    for mine, expected in zip(gradients, problem.gradients(problem.theirs()), strict=True):
        torch.testing.assert_close(mine, expected, atol=1e-4 * expected.abs().max(), rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_matches_transformers_and_repeats_its_dropout():
    with torch.device("cuda"):
        problem = Problem([9, 7], [6, 3])
        exact = Problem([4, 3], [2, 1], vocabulary=3, width=4, dtype=torch.float64)
        ours, theirs = problem.ours(chunk_logits=300), problem.theirs()
        torch.testing.assert_close(ours, theirs)
        expected = problem.gradients(theirs)
        torch.testing.assert_close(problem.gradients(ours), expected, atol=2e-5, rtol=1e-4)
    assert torch.autograd.gradcheck(exact.with_dropout, exact.inputs, nondet_tol=1e-9)


def test_a_uniform_joint_gives_the_loss_counted_by_hand():
    """Two frames, one token, durations 0 and 1: each step has probability 1/3 x 1/2.

    The token takes no time before the first or the second blank, or replaces the first.
    """
    problem = Problem([2], [1], vocabulary=2, durations=2)
    for parameter in problem.output.parameters():
        nn.init.zeros_(parameter)
    assert problem.ours().item() == pytest.approx(-math.log(2 / 6**3 + 1 / 6**2))


def test_the_backward_pass_repeats_the_same_dropout():
    problem = Problem([4, 3], [2, 1], vocabulary=3, width=4, dtype=torch.float64)
    loss = problem.with_dropout
    assert torch.autograd.gradcheck(loss, problem.inputs)
    assert not torch.allclose(loss(), problem.ours())
    assert not torch.allclose(loss(), problem.ours(dropout=0.3, chunk_logits=24))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_stays_close_and_leaves_fp32_gradients(dtype):
    problem = Problem([9, 7], [6, 3])
    with torch.autocast("cpu", dtype):
        ours = problem.ours(dtype, chunk_logits=300)
    theirs = problem.theirs()
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0)
    for mine, expected in zip(problem.gradients(ours), problem.gradients(theirs), strict=True):
        assert mine.dtype == torch.float32 and (mine - expected).norm() < 0.05 * expected.norm()


def test_no_value_is_read_so_a_gpu_is_never_waited_for():
    with torch.device("meta"):
        problem = Problem([9, 7], [6, 3])
        assert problem.gradients(problem.ours())[0].shape == (2, 9, 8)


def test_the_joint_tensor_never_exists_whole():
    problem = Problem([40] * 4, [19] * 4, vocabulary=2047)
    joint_bytes = 4 * 40 * 20 * 2048 * 4
    assert cpu_peak(lambda: problem.gradients(problem.ours(chunk_logits=2**16))) < joint_bytes / 10

"""The two rules that a decoder's search for terms has beyond the others."""

import torch

from speechmill.modeling.generation import STRENGTH, _Biased
from speechmill.runtimes.bias import END, Bias

ACME, OTHER, STOP = range(3)


def gains(*scores):
    """Of each token, before any and after each "acme"."""
    biased = _Biased(Bias(("acme",), [b" acme", b" other", END], STRENGTH), 0, [STOP])
    rows, scores = torch.full((1, 2), ACME), torch.tensor([scores])
    return [(biased(rows[:, :size], scores) - scores)[0].tolist() for size in range(3)]


def test_repeating_a_term_earns_nothing():
    assert gains(-1.0, -1.0, -1.0) == [[5, 0, 0], [0, 0, 0], [0, 0, 0]]


def test_a_text_does_not_end_where_the_model_would_go_on():
    assert [row[STOP] for row in gains(-3.0, -0.5, -2.0)] == [-torch.inf] * 3

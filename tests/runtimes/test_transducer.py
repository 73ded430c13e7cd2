"""The search and the lattice, on heads that are tables, beside a plain sum over every path."""

from collections import defaultdict

import numpy as np
import pytest

from speechmill.runtimes.parakeet.heads import Heads
from speechmill.runtimes.parakeet.lattice import predictions, sum_paths
from speechmill.runtimes.parakeet.search import Hypothesis, search

BLANK, NONE = 2, np.zeros(0, int)


def table_heads(seed, durations, frames=3, sharpness=1.5):
    """The logits depend on the frame, and on the last token."""
    table = sharpness * np.random.default_rng(seed).normal(size=(frames, 3, 3 + len(durations)))
    heads = Heads(
        lambda tokens, states: (tokens[:, None], states),
        lambda times, last: table[times[:, 0], last[:, 0]],
        (2, 1, 1),
        BLANK,
        durations,
    )
    return heads, np.arange(frames)[:, None]


def every_text(heads, frames, longest):
    found = defaultdict(float)

    def walk(frame, text, chance):
        if frame >= len(frames):
            found[text] += chance
            return
        last = np.array([[text[-1] if text else BLANK]])
        tokens, leaps = (np.exp(row[0]) for row in heads.scores(frames[[frame]], last))
        for leap, share in zip(heads.leaps, leaps, strict=True):
            walk(frame + max(leap, 1), text, chance * share * tokens[BLANK])
            for token in range(BLANK * (len(text) < longest)):
                walk(frame + leap, (*text, token), chance * share * tokens[token])

    walk(0, (), 1.0)
    return found


def paths_of(heads, frames, ids, heard=None):
    heard = heard or Hypothesis(NONE, NONE)
    return sum_paths(heads, frames, ids, predictions(heads, [ids])[0], heard)


@pytest.mark.parametrize("durations", [(), (0, 1, 2), (0, 2, 4), (1, 2)])
def test_a_likelihood_is_the_sum_over_all_paths(durations):
    heads, frames = table_heads(0, durations)
    for text, chance in every_text(heads, frames, 3).items():
        assert paths_of(heads, frames, text).total == pytest.approx(np.log(chance), abs=1e-6)


def test_beams_find_the_likeliest_text_more_often_than_the_greedy_search():
    right = {1: 0, 8: 0}
    for seed in range(30):
        heads, frames = table_heads(seed, (1, 2))
        chances = every_text(heads, frames, 3)
        best = max(chances, key=lambda text: np.log(chances[text]) / (len(text) + 1))
        for beams in right:
            right[beams] += search(heads, [frames], beams, NONE)[0].tokens == best
    assert right[1] < right[8] >= 27


def test_the_nodes_near_the_searchs_path_give_the_likelihood_and_the_times_of_all():
    heads, frames = table_heads(1, (1, 2, 3), frames=120, sharpness=30)
    (heard,) = search(heads, [frames], 1, NONE)
    near, whole = (paths_of(heads, frames, heard.tokens, path) for path in (heard, None))
    assert len(heard.tokens) > 20 and near.total == pytest.approx(whole.total, abs=1e-3)
    assert np.mean(near.spans[:, 0] == heard.frames) > 0.9

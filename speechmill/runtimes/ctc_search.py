"""CTC beam search for a list of terms, which flashlight's search cannot take."""

import math
from collections.abc import Sequence
from heapq import nlargest
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from speechmill.runtimes.bias import START, Bias, Strength

STRENGTH = Strength(per_letter=1.75, most=12.0, beams=16, candidates=10)
# In nats. A path that is further behind the best is dropped, and so is a frame's token.
_MARGIN, _TOKEN_MARGIN = 15.0, 10.0


class Scorer(Protocol):
    """Adds to the model's score for each token that is written, as a `Bias` does."""

    def step(self, state: Any, token: int, /) -> tuple[Any, float]: ...

    def finish(self, state: Any, /) -> float: ...


class _Text:
    """What some paths have written. Each is made once, and so is its own key."""

    __slots__ = ("before", "longer", "states", "token")

    def __init__(self, before: "_Text | None", token: int, states: Sequence[Any]) -> None:
        self.before, self.token, self.states = before, token, states
        self.longer: dict[int, tuple[_Text, float]] = {}

    def extend(self, token: int, scorers: Sequence[Scorer]) -> "tuple[_Text, float]":
        steps = [one.step(state, token) for one, state in zip(scorers, self.states, strict=True)]
        states, gains = zip(*steps, strict=True)
        found = self.longer[token] = _Text(self, token, states), sum(gains)
        return found


class LanguageModel(NamedTuple):
    """One of flashlight's, as a `Scorer`."""

    model: Any
    weight: float

    def step(self, state: Any, token: int) -> tuple[Any, float]:
        state, score = self.model.score(state, token)
        return state, self.weight * score

    def finish(self, state: Any) -> float:
        return self.weight * self.model.finish(state)[1]


def search_terms(
    scores: np.ndarray, blank: int, beams: int, bias: Bias, language: LanguageModel | None = None
) -> list[int]:
    """The tokens of the best text, for one clip's [frames, vocabulary]."""
    scorers: list[Any] = [bias, language] if language else [bias]
    empty = _Text(None, blank, [START, language.model.start(False)] if language else [START])
    beam, beams = [((empty, blank), 0.0)], max(beams, bias.strength.beams)
    for candidates in _likeliest(scores, bias.strength.candidates):
        found: dict[tuple[_Text, int], float] = {}  # By the text and the last frame's token.
        floor = beam[0][1] + candidates[0][1] - _MARGIN
        for (text, last), before in beam:
            for token, score in candidates:
                if (score := before + score) < floor:
                    break
                key = text, token
                if token not in (blank, last):
                    longer, gain = text.longer.get(token) or text.extend(token, scorers)
                    key, score = (longer, token), score + gain
                if (other := found.get(key)) is not None:
                    score = max(score, other) + math.log1p(math.exp(-abs(score - other)))
                found[key] = score
        beam = nlargest(beams, found.items(), key=itemgetter(1))
    totals: dict[_Text, float] = {}
    for (text, _), score in beam:
        score += sum(one.finish(state) for one, state in zip(scorers, text.states, strict=True))
        totals[text] = np.logaddexp(totals.get(text, -np.inf), score)
    text, tokens = max(totals, key=totals.__getitem__), []
    while text.before:
        tokens.append(text.token)
        text = text.before
    return tokens[::-1]


def _likeliest(scores: np.ndarray, count: int) -> list[list[tuple[int, float]]]:
    """Each frame's tokens and their scores, best first."""
    scores, count = np.nan_to_num(scores, neginf=-1e4), min(count, scores.shape[1])
    tokens = np.argpartition(-scores, count - 1)[:, :count]
    rows = zip(tokens.tolist(), np.take_along_axis(scores, tokens, 1).tolist(), strict=True)
    ordered = (sorted(zip(*row, strict=True), key=itemgetter(1), reverse=True) for row in rows)
    return [[pair for pair in row if pair[1] >= row[0][1] - _TOKEN_MARGIN] for row in ordered]

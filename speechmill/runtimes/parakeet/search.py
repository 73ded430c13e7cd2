"""The transducer's decoding loop: a beam search, which with one beam is the greedy search.

Each turn extends every unfinished hypothesis of every clip by a token or a blank, in one batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from speechmill.runtimes.bias import START, Bias, Strength
from speechmill.runtimes.parakeet.heads import Heads

STRENGTH = Strength(per_letter=1.5, most=8.0, beams=4, candidates=32)
_Token = tuple[float, int, bytes]  # Its score, its id, and the `match` that it leads to.


@dataclass
class Hypothesis:
    predicted: np.ndarray
    state: np.ndarray
    is_stale: bool = False  # The predictor has yet to read the last token.
    score: float = 0.0
    tokens: tuple[int, ...] = ()
    frames: tuple[int, ...] = ()  # Where each token was written.
    stops: tuple[int, ...] = ()  # Where each led.
    frame: int = 0  # The next to be read.
    match: bytes = START  # Its state in the `Bias`.


def search(
    heads: Heads,
    clips: Sequence[np.ndarray],
    beams: int,
    foreign: np.ndarray,
    bias: Bias | None = None,
) -> list[Hypothesis]:
    """The best for each clip of [frames, width]. It writes none of the `foreign` tokens."""
    (predicted,), (state,) = heads.start(1)
    beams = max(beams, bias.strength.beams) if bias else beams
    kept = [[Hypothesis(predicted, state)] for _ in clips]
    while going := [(at, h) for at, c in enumerate(clips) for h in kept[at] if h.frame < len(c)]:
        _predict(heads, [one for _, one in going if one.is_stale])
        frames = np.stack([clips[at][one.frame] for at, one in going])
        tokens, leaps = heads.scores(frames, np.stack([one.predicted for _, one in going]))
        without_foreign(tokens, foreign, heads.blank)
        found = [[h for h in kept[at] if h.frame >= len(clip)] for at, clip in enumerate(clips)]
        for row, (at, one) in enumerate(going):
            chosen = _next_tokens(one, tokens[row], beams, heads.blank, bias)
            for longer in _extensions(heads, one, chosen, leaps[row], beams, len(clips[at])):
                if bias and longer.frame == len(clips[at]):
                    longer.score += bias.finish(longer.match)
                found[at].append(longer)
        kept = [_best(candidates, beams) for candidates in found]
    if bias:  # Divided by the length, a bonus would favour short texts.
        return [beam[0] for beam in kept]
    # By the score for each token, as in NeMo, since every token lowers the sum.
    return [max(beam, key=lambda one: one.score / (len(one.tokens) + 1)) for beam in kept]


def without_foreign(scores: np.ndarray, foreign: np.ndarray, blank: int) -> None:
    """Changes [rows, tokens] in place. The best of the other tokens takes the place of the best.

    Otherwise the blank would win wherever the model prefers a foreign token, and lose the word.
    """
    if not len(foreign):
        return
    blanks = scores[:, blank].copy()
    scores[:, blank] = -np.inf
    best = scores.max(1, keepdims=True)
    scores[:, foreign] = -np.inf
    scores += best - scores.max(1, keepdims=True)
    scores[:, blank] = blanks


def _predict(heads: Heads, stale: Sequence[Hypothesis]) -> None:
    if not stale:
        return
    last, states = np.array([h.tokens[-1] for h in stale]), np.stack([h.state for h in stale])
    for one, predicted, state in zip(stale, *heads.predict(last, states), strict=True):
        one.predicted, one.state, one.is_stale = predicted, state, False


def _next_tokens(
    one: Hypothesis, scores: np.ndarray, beams: int, blank: int, bias: Bias | None
) -> list[_Token]:
    found = []
    for token in _highest(scores, max(beams, bias.strength.candidates) if bias else beams):
        match, gain = bias.step(one.match, token) if bias and token != blank else (one.match, 0.0)
        found.append((float(scores[token]) + gain, token, match))
    return sorted(found, reverse=True)[:beams]


def _extensions(
    heads: Heads, one: Hypothesis, tokens: Sequence[_Token], leaps: np.ndarray, beams: int, end: int
) -> Iterator[Hypothesis]:
    kinds = _highest(leaps, beams)
    is_crowded = one.frames[-heads.most_per_frame :].count(one.frame) + 1 >= heads.most_per_frame
    for score, token, match in tokens:
        for kind in kinds:
            frame = min(one.frame + max(heads.leaps[kind], token == heads.blank or is_crowded), end)
            longer = replace(one, score=one.score + score + float(leaps[kind]), frame=frame)
            if token != heads.blank:
                longer.tokens += (token,)
                longer.frames += (one.frame,)
                longer.stops += (frame,)
                longer.match, longer.is_stale = match, True
            yield longer


def _highest(scores: np.ndarray, count: int) -> list[int]:
    if count == 1:
        return [int(scores.argmax())]
    found = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
    return found[scores[found] > -np.inf].tolist() or [int(scores.argmax())]


def _best(candidates: Sequence[Hypothesis], beams: int) -> list[Hypothesis]:
    """Paths that have written the same tokens by the same frame count as one."""
    merged: dict[tuple[tuple[int, ...], int], Hypothesis] = {}
    for one in sorted(candidates, key=lambda one: -one.score):
        if (first := merged.setdefault((one.tokens, one.frame), one)) is not one:
            first.score = float(np.logaddexp(first.score, one.score))
    return sorted(merged.values(), key=lambda one: -one.score)[:beams]

"""The likelihood of a text under a transducer, summed over its paths, and the times of its tokens.

Node (t, u) has heard t frames and written u tokens. Each node costs a run of the joiner, so where
the text agrees with what the search wrote, only the nodes near the search's path are visited.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from speechmill.runtimes.parakeet.heads import Heads
from speechmill.runtimes.parakeet.search import Hypothesis

_NEVER = -1e4  # Finite, for the sake of running sums.
_MOST_NODES = 512  # In one run of the joiner.
_SHORTEST_MATCH, _MARGIN_FRAMES = 4, 10


class Paths(NamedTuple):
    total: float
    best: float  # With the likeliest token at each step of the same paths.
    taken: np.ndarray  # Each token's log-probability, averaged over the paths.
    likeliest: np.ndarray  # That of the model's first choice in the same places.
    spans: np.ndarray  # [tokens, 2], in frames.


def predictions(heads: Heads, texts: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """[tokens + 1, width] for each text."""
    predicted, states = heads.start(len(texts))
    found = [[row] for row in predicted]
    for step in range(max(map(len, texts))):
        rows = [at for at, ids in enumerate(texts) if step < len(ids)]
        tokens = np.array([texts[at][step] for at in rows])
        predicted, states[rows] = heads.predict(tokens, states[rows])
        for at, row in zip(rows, predicted, strict=True):
            found[at].append(row)
    return [*map(np.stack, found)]


def sum_paths(
    heads: Heads, frames: np.ndarray, ids: Sequence[int], predicted: np.ndarray, heard: Hypothesis
) -> Paths | None:
    """None if no path writes the text. As in the search, any step past the last frame ends one."""
    scores, leaps = _visit(heads, frames, ids, predicted, _nodes(len(frames), ids, heard))
    arcs = scores[..., :2, None] + leaps[:, :, None]  # [frames, tokens + 1, blank or token, leaps]
    arcs[:, -1, 1] = _NEVER
    moves = np.array([np.maximum(heads.leaps, 1), heads.leaps])
    before, after = _forward(arcs, moves), _backward(arcs, moves)
    if not (total := float(after[0, 0])) > _NEVER / 2:
        return None
    times, columns = np.ogrid[: len(frames), : len(ids) + 1]
    ends = after[times[..., None, None] + moves, columns[..., None, None] + [[0], [1]]]
    shares = np.exp(before[..., None, None] + arcs + ends - total)
    written = shares[:, :-1, 1].sum(-1)  # [frames, tokens]
    taken, likeliest = ((written * scores[:, :-1, kind]).sum(0) for kind in (1, 2))
    starts = (written.cumsum(0) < 0.5).sum(0)
    lengths = np.maximum(shares[:, :-1, 1].sum(0) @ moves[1], 1).round()
    stops = np.minimum(starts + lengths, np.append(starts[1:], len(frames)))
    forgone = (shares.sum(-1) * (scores[..., 2:] - scores[..., :2])).sum()
    spans = np.column_stack([starts, np.maximum(stops, starts + 1)])
    return Paths(total, min(total + float(forgone), 0.0), taken, likeliest, spans)


def _nodes(size: int, ids: Sequence[int], heard: Hypothesis) -> np.ndarray:
    """[frames, tokens + 1]: whether each is visited."""
    first, last = np.zeros(len(ids) + 1, int), np.full(len(ids) + 1, size)
    for text_at, heard_at, count in Levenshtein.opcodes(ids, heard.tokens).as_matching_blocks():
        if count >= _SHORTEST_MATCH:
            frames = heard.frames[heard_at : heard_at + count]
            last[text_at : text_at + count] = first[text_at + 1 : text_at + count + 1] = frames
    first, last = np.maximum.accumulate(first), np.minimum.accumulate(last[::-1])[::-1]
    times = np.arange(size)[:, None]
    return (first - _MARGIN_FRAMES <= times) & (times <= last + _MARGIN_FRAMES)


def _visit(
    heads: Heads, frames: np.ndarray, ids: Sequence[int], predicted: np.ndarray, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """At each node, the log-probabilities of the blank, the next token and the likeliest; and those
    of the leaps."""
    scores, leaps = np.full((*nodes.shape, 3), _NEVER), np.zeros((*nodes.shape, len(heads.leaps)))
    following, places = np.array([*ids, heads.blank]), np.argwhere(nodes)
    for part in np.array_split(places, -(-len(places) // _MOST_NODES)):
        times, columns = part.T
        tokens, leaps[times, columns] = heads.scores(frames[times], predicted[columns])
        wanted = tokens[np.arange(len(part)), following[columns]]
        scores[times, columns] = np.column_stack([tokens[:, heads.blank], wanted, tokens.max(1)])
    return scores, leaps


def _forward(arcs: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """The log-probability of reaching each node."""
    size, columns = arcs.shape[:2]
    table = np.full((size + moves.max(), columns + 1), -np.inf)
    table[0, 0] = 0.0
    for time, (leaving, climb) in enumerate(zip(arcs, _climbs(arcs, moves), strict=True)):
        here = table[time, :-1] = climb + np.logaddexp.accumulate(table[time, :-1] - climb)
        for kind, leap in np.argwhere(moves):
            there = table[time + moves[kind, leap], kind : columns + kind]
            np.logaddexp(there, here + leaving[:, kind, leap], out=there)
    return table[:size, :-1]


def _backward(arcs: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """The log-probability of getting from each node to the end, with room for every arc to land."""
    size, columns = arcs.shape[:2]
    table = np.full((size + moves.max(), columns + 1), -np.inf)
    table[size:, columns - 1] = 0.0
    for time, climb in reversed([*enumerate(_climbs(arcs, moves))]):
        onward = [
            arcs[time, :, kind, leap] + table[time + moves[kind, leap], kind : columns + kind]
            for kind, leap in np.argwhere(moves)
        ]
        leaving = np.logaddexp.reduce(onward) + climb
        table[time, :-1] = np.logaddexp.accumulate(leaving[::-1])[::-1] - climb
    return table


def _climbs(arcs: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """[frames, tokens + 1]: the log-probability of writing so many tokens within the one frame."""
    stays = np.logaddexp.reduce(arcs[:, :-1, 1, moves[1] == 0], axis=-1, initial=_NEVER)
    return np.pad(stays.cumsum(1), ((0, 0), (1, 0)))

"""Counts the most frequent n-grams of texts of any size, in memory that does not grow with them.

The texts wait on disk, a chunk to a file, and are read once for each order. Only an n-gram that
was kept is made longer, and the rarest are dropped whenever there are too many.
"""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .vocabulary import UNKNOWN_ID

Chunk = Sequence[Sequence[int]]  # The token ids of some sentences.


@dataclass(frozen=True)
class Level:
    """The n-grams of one order.

    A key is `prefix * width + last token`, where `prefix` is a place in the level below. The two
    ids after the vocabulary's stand for the start and the end of a sentence.
    """

    keys: np.ndarray  # Sorted.
    suffixes: np.ndarray  # The place of each, less its first token, in the level below.
    counts: np.ndarray  # [texts, n-grams]
    contexts: np.ndarray  # [texts, level below]: how often any known token follows each prefix.


def count_ngrams(
    texts: Sequence[Iterable[Chunk]], first_share: float, width: int, order: int, most: int
) -> tuple[list[Level], np.ndarray]:
    """The `most` likeliest n-grams in a mix of the texts, and each text's share of that mix.

    Shares follow the texts' sizes, but the first has at least `first_share`. No n-gram holds an
    unknown token, and all counts are exact.
    """
    with tempfile.TemporaryDirectory() as scratch:
        files, counts = list[tuple[int, Path]](), np.zeros((len(texts), width), np.int64)
        for text, chunks in enumerate(texts):
            for chunk in chunks:
                tokens = _joined(chunk, width)
                counts[text] += np.bincount(tokens, minlength=width)
                files.append((text, Path(scratch, f"{len(files)}.npz")))
                np.savez(files[-1][1], tokens=tokens, places=tokens)
        counts[:, [UNKNOWN_ID, width - 2]] = 0
        sizes = np.maximum(counts.sum(1), 1)
        shares = sizes / sizes.sum()
        if shares[0] < first_share:
            shares = np.append(first_share, (1 - first_share) * sizes[1:] / sizes[1:].sum())
        weights, totals = shares / sizes, counts.sum(1, keepdims=True)
        levels = [Level(np.arange(width), np.zeros(width, np.int64), counts, totals)]
        for _ in range(order - 1):
            levels.append(_next_level(levels, files, weights, most))
            if not len(levels[-1].keys):
                break
    return _pruned(levels, weights, most), shares


def _joined(chunk: Chunk, width: int) -> np.ndarray:
    ids = (number for sentence in chunk for number in (width - 2, *sentence, width - 1))
    return np.fromiter(ids, np.int32)


def _extended(file: Path, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A chunk's tokens, where a kept n-gram is followed by a known one, and the keys there."""
    with np.load(file) as stored:
        tokens, places = stored["tokens"], stored["places"]
    is_known = (tokens != UNKNOWN_ID) & (tokens != width - 2)
    at = np.flatnonzero((places[:-1] >= 0) & (tokens[:-1] != UNKNOWN_ID) & is_known[1:]) + 1
    return tokens, at, places[at - 1].astype(np.int64) * width + tokens[at]


def _next_level(
    levels: Sequence[Level], files: Sequence[tuple[int, Path]], weights: np.ndarray, most: int
) -> Level:
    below, width = levels[-1], len(levels[0].keys)
    keys, masses = np.zeros(0, np.int64), np.zeros(0)
    for text, file in files:
        found, times = np.unique(_extended(file, width)[2], return_counts=True)
        at, is_old = _find(keys, found)
        masses[at[is_old]] += weights[text] * times[is_old]
        keys = np.insert(keys, at[~is_old], found[~is_old])
        masses = np.insert(masses, at[~is_old], weights[text] * times[~is_old])
        if len(keys) > 2 * most:
            stays = masses > _floor([masses], most)
            keys, masses = keys[stays], masses[stays]
    suffixes, has_suffix = _find(below.keys, below.suffixes[keys // width] * width + keys % width)
    floor = _floor([masses, *(_masses(level, weights) for level in levels[1:])], most)
    stays = has_suffix & (masses > floor)
    keys, suffixes = keys[stays], suffixes[stays]

    counts, contexts = (np.zeros((len(weights), len(k)), np.int64) for k in (keys, below.keys))
    for text, file in files:
        tokens, ends, seen = _extended(file, width)
        found, which, times = np.unique(seen, return_inverse=True, return_counts=True)
        at, is_kept = _find(keys, found)
        counts[text, at[is_kept]] += times[is_kept]
        np.add.at(contexts[text], found // width, times)
        places = np.full_like(tokens, -1)
        places[ends] = np.where(is_kept, at, -1)[which]
        np.savez(file, tokens=tokens, places=places)
    return Level(keys, suffixes, counts, contexts)


def _pruned(levels: Sequence[Level], weights: np.ndarray, most: int) -> list[Level]:
    """No n-gram is more frequent than its prefix or its suffix, so those stay if it does."""
    floor = _floor([_masses(level, weights) for level in levels[1:]], most)
    kept, width = [levels[0]], len(levels[0].keys)
    below = np.ones(width, bool)
    for level in levels[1:]:
        stays, places = _masses(level, weights) > floor, np.cumsum(below) - 1
        if len(kept) > 1 and not stays.any():
            break
        prefixes, last = np.divmod(level.keys[stays], width)
        keys, suffixes = places[prefixes] * width + last, places[level.suffixes[stays]]
        kept.append(Level(keys, suffixes, level.counts[:, stays], level.contexts[:, below]))
        below = stays
    return kept


def _masses(level: Level, weights: np.ndarray) -> np.ndarray:
    return (weights[:, None] * level.counts).sum(0)


def _floor(masses: Sequence[np.ndarray], most: int) -> float:
    """At most `most` are above it."""
    every = np.concatenate(masses)
    return np.partition(every, -most - 1)[-most - 1] if len(every) > most else 0.0


def _find(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each of `wanted` is or would be among the sorted `keys`, and whether it is there."""
    at = np.searchsorted(keys, wanted)
    return at, np.append(keys, -1)[at] == wanted

"""Estimates an n-gram model of tokens, with modified Kneser-Ney smoothing, as a gzipped ARPA file.

KenLM's own estimator has no wheel, and arpabo's leaves every back-off weight at 1.
"""

import gzip
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .counting import Chunk, Level, count_ngrams
from .vocabulary import BLANK_ID

# For counts of 0, 1, 2 and more. They are fixed, since pruning spoils their usual estimate.
_DISCOUNTS = np.array([0, 0.8, 1.3, 1.7])
_LINES_AT_ONCE = 200_000


def write_arpa(
    texts: Sequence[Iterable[Chunk]],
    tokens: Sequence[str],
    file: Path,
    *,
    order: int,
    most: int,
    first_share: float,
) -> int:
    """Mixes a model of each text, in at most `most` n-grams. Returns how many it kept."""
    words = pa.array([*tokens, "<s>", "</s>"])
    levels, shares = count_ngrams(texts, first_share, len(words), order, most)
    mixed = [np.zeros(len(level.keys)) for level in levels]
    for text, share in enumerate(shares):
        for total, probabilities in zip(mixed, _kneser_ney(levels, text), strict=True):
            total += share * probabilities
    mixed[0][-2] = 1e-99  # Nothing is followed by the start of a sentence.
    sizes = [len(words) - 1, *(len(level.keys) for level in levels[1:])]
    with gzip.GzipFile(file, "wb", compresslevel=6, mtime=0) as out:
        header = "".join(f"ngram {n}={size}\n" for n, size in enumerate(sizes, 1))
        out.write(f"\\data\\\n{header}".encode())
        for n, backoffs in enumerate(_backoffs(levels, mixed), 1):
            out.write(f"\n\\{n}-grams:\n".encode())
            places = np.arange(len(mixed[n - 1]))
            places = np.delete(places, BLANK_ID) if n == 1 else places
            for start in range(0, len(places), _LINES_AT_ONCE):
                at = places[start : start + _LINES_AT_ONCE]
                columns = [_log10(mixed[n - 1][at]), _spelt(levels[:n], at, words)]
                columns += [_log10(backoffs[at])] if n < len(levels) else []
                lines = pc.binary_join_element_wise(*columns, "\t").to_pylist()
                out.write("\n".join([*lines, ""]).encode())
        out.write(b"\n\\end\\\n")
    return sum(sizes[1:])


def _kneser_ney(levels: Sequence[Level], text: int) -> Iterator[np.ndarray]:
    """The probability of each n-gram's last token, by one text's model, for each order."""
    width = len(levels[0].keys)
    lower = np.array([1 / (width - 2)])  # Blank and the start are never predicted.
    for level, above in zip(levels, [*levels[1:], None], strict=True):
        prefixes, counts, size = level.keys // width, level.counts[text], len(lower)
        # Each kept n-gram counts once towards its suffix. A pruned one leaves it all its count.
        repeats = np.zeros_like(counts)
        if above:
            np.add.at(repeats, above.suffixes, np.maximum(above.counts[text] - 1, 0))
        counts = counts - repeats
        totals = level.contexts[text] - np.bincount(prefixes, repeats, size)
        own = (counts - _DISCOUNTS[np.minimum(counts, 3)]) / np.maximum(totals, 1)[prefixes]
        spared = 1 - np.bincount(prefixes, own, size)
        lower = own + spared[prefixes] * lower[level.suffixes]
        yield lower


def _backoffs(levels: Sequence[Level], mixed: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """For each order, the weights with which the probabilities after each n-gram sum to 1."""
    for above, longer, shorter in zip(levels[1:], mixed[1:], mixed[:-1], strict=True):
        left, left_below = (
            np.maximum(1 - np.bincount(above.keys // len(mixed[0]), taken, len(shorter)), 1e-12)
            for taken in (longer, shorter[above.suffixes])
        )
        yield left / left_below
    yield np.ones(0)


def _spelt(levels: Sequence[Level], places: np.ndarray, words: Any) -> Any:
    backwards = []
    for level in reversed(levels):
        places, last = np.divmod(level.keys[places], len(words))
        backwards.append(words.take(last))
    return pc.binary_join_element_wise(*reversed(backwards), " ")


def _log10(values: np.ndarray) -> Any:
    return pa.array(np.log10(values).round(3) + 0.0).cast(pa.string())

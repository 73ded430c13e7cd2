"""Cuts a corpus's rows into files at places that its manifests' names choose.

A new manifest then changes only the file that it falls in, wherever it sorts, and DVC's cache has
all the others already. Rows are still worked on in large blocks, which is far quicker.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from speechmill.corpus.splits import stable_points

_NEIGHBOURS = 12  # So a part has about 25 manifests, and at least 13.
_LARGE_ROWS = 1 << 15  # A manifest of this size has parts of its own.
_MOST_ROWS = 1 << 17
_READ_BYTES = 16 << 20


def part_starts(rows_in: Mapping[str, int]) -> frozenset[str]:
    """Of the manifests, in order and with their sizes, those with which a part begins.

    A corpus of a few small manifests has none, and each of its blocks is a part.
    """
    names, starts = list(rows_in), set()
    if len(names) > 2 * _NEIGHBOURS:
        points = stable_points(pl.Series(names))
        around = np.lib.stride_tricks.sliding_window_view(points, 2 * _NEIGHBOURS + 1)
        starts = {names[at + _NEIGHBOURS] for at in np.flatnonzero(around.argmin(1) == _NEIGHBOURS)}
    large = (b for a, b in pairwise(names) if max(rows_in[a], rows_in[b]) >= _LARGE_ROWS)
    return frozenset(starts.union(large))


class Cutter:
    """Takes rows with their `source` in frames of any size, and hands `write` each part."""

    def __init__(self, starts: Collection[str], write: Callable[[pl.DataFrame], None]) -> None:
        self._starts, self._write = starts, write
        self._waiting: list[pl.DataFrame] = []
        self._rows, self._source = 0, None

    def add(self, rows: pl.DataFrame) -> None:
        if not self._starts:
            self._keep(rows)
            self.finish()
            return
        start = stop = 0
        for length, source in rows["source"].rle().struct.unnest().rows():
            if source != self._source and source in self._starts:
                self._fill(rows[start:stop])
                self.finish()
                start = stop
            stop, self._source = stop + length, source
        self._fill(rows[start:])

    def finish(self) -> None:
        if self._rows:
            self._write(pl.concat(self._waiting, rechunk=True))
        self._waiting, self._rows = [], 0

    def _fill(self, rows: pl.DataFrame) -> None:
        while len(rows) > (room := _MOST_ROWS - self._rows):
            self._keep(rows[:room])
            self.finish()
            rows = rows[room:]
        self._keep(rows)

    def _keep(self, rows: pl.DataFrame) -> None:
        self._waiting.append(rows)
        self._rows += len(rows)


def read_part(part: Path | list[Path], columns: list[str] | None = None) -> pl.DataFrame:
    """One, or a group of `read_together`. A path's characters mean nothing special."""
    return pl.read_parquet(part, columns=columns, glob=False, hive_partitioning=False)


def read_blocks(
    parts: Iterable[Path], sizes: Iterable[int], columns: list[str]
) -> Iterator[pa.Table]:
    """The rows of `parts`, in tables of those sizes."""
    remaining, waiting, rows = iter(parts), [], 0
    for size in sizes:
        while rows < size:
            with pq.ParquetFile(next(remaining)) as file:
                waiting.append(file.read(columns, use_threads=False))
            rows += len(waiting[-1])
        table = pa.concat_tables(waiting)
        yield table.slice(0, size)
        waiting, rows = [table.slice(size)], rows - size


def read_together(folder: Path) -> list[list[Path]]:
    """Its parts in order, with small ones in groups: each read has a cost of its own."""
    groups: list[list[Path]] = []
    size = _READ_BYTES
    for part in sorted(folder.glob("*.parquet")):
        if size >= _READ_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(part)
        size += part.stat().st_size
    return groups

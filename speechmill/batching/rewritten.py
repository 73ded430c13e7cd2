"""Transcripts and segments that a pretrained model wrote for training, by row of the corpus."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from speechmill.base.files import atomic_output
from speechmill.batching.loader import Example

SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "transcript": pa.large_string(),
        "words": pa.list_(pa.int32()),  # These two are `Example.breaks`.
        "shares": pa.list_(pa.float64()),
    },
    metadata={"format_version": "1"},
)


def save_rewritten(file: Path, parts: Sequence[pa.Table]) -> None:
    table = pa.concat_tables(parts).sort_by("row").combine_chunks()
    with atomic_output(file) as aside, pa.ipc.new_file(str(aside), SCHEMA) as writer:
        writer.write_table(table)


class Rewritten:
    """Memory-mapped, so the ranks of a node share one copy."""

    def __init__(self, file: Path) -> None:
        self.table = pa.ipc.open_file(pa.memory_map(str(file))).read_all()
        self._rows = self.table["row"].to_numpy()

    def __call__(self, example: Example) -> Example:
        row = example.utterance.row
        at = int(np.searchsorted(self._rows, row))
        if at == len(self._rows) or self._rows[at] != row:
            return example
        (found,) = self.table.slice(at, 1).to_pylist()
        breaks = tuple(zip(found["words"], found["shares"], strict=True))
        return replace(example.saying(found["transcript"]), breaks=breaks)

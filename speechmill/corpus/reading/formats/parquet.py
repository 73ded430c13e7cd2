"""Parquet manifests, and Hugging Face data sets, whose audio is in the Parquet file itself."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from speechmill.base.errors import UserError
from speechmill.base.s3.paths import for_arrow, in_bucket
from speechmill.corpus.reading.formats.columnar import (
    as_frame,
    exactly,
    read_batches,
    require_modest,
)
from speechmill.corpus.reading.formats.manifest import Manifest

BATCH_ROWS = 1 << 17
UNNAMED_LABELLER = "speechmill label"
_WHOLE_GROUP_BYTES = 384 << 20
_BATCH_BYTES = 64 << 20


def _open(path: Path, **options: Any) -> pq.ParquetFile:
    # Without a buffer, a row group's whole column is read at once.
    return pq.ParquetFile(for_arrow(path), buffer_size=1 << 20, pre_buffer=False, **options)


def read(manifest: Manifest) -> Iterator[pl.DataFrame]:
    try:
        with _open(manifest.path) as file:
            has_nulls, batches = partial(_has_nulls, file), partial(_batches, manifest, file)
            frames = read_batches(manifest, file.schema_arrow, _leaves(file), has_nulls, batches)
            yield from _with_labeller(file, frames)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        problem = str(error).strip().partition("\n")[0]
        raise UserError(f"{manifest.name} cannot be read as Parquet: {problem}") from None


def _with_labeller(file: pq.ParquetFile, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Without `labelled_by`, a manifest of `speechmill label` tells its labels by confidence."""
    schema = file.schema_arrow
    is_unmarked = "confidence" in schema.names and "labelled_by" not in schema.names
    if not is_unmarked or (schema.metadata or {}).get(b"speechmill") != b"label":
        return frames
    is_label = pl.lit(pl.Series(file.read(["confidence"])[0]) < 1).gather(pl.col("row") - 1)
    labeller = pl.when(is_label).then(pl.lit(UNNAMED_LABELLER))
    return (frame.with_columns(labelled_by=labeller) for frame in frames)


def _batches(manifest: Manifest, file: pq.ParquetFile, leaves: list[str]) -> Iterator[pl.DataFrame]:
    """Polars reads twice as fast as Arrow, but only whole row groups of plain, valid columns."""
    groups = list(zip(*(_chunks(file, leaf) for leaf in leaves), strict=True))
    sizes = [sum(chunk.total_uncompressed_size for chunk in group) for group in groups]
    require_modest(manifest, file.metadata.num_rows, sum(sizes))
    is_plain = set(leaves) <= set(file.schema_arrow.names) and not in_bucket(manifest.path)
    start = 0
    for number, (chunks, size) in enumerate(zip(groups, sizes, strict=True)):
        rows, group = file.metadata.row_group(number).num_rows, None
        if is_plain and size <= _WHOLE_GROUP_BYTES and BATCH_ROWS // 32 <= rows <= 8 * BATCH_ROWS:
            with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException):
                table = pl.scan_parquet(manifest.path, glob=False, hive_partitioning=False)
                group = table.select(map(exactly, leaves)).slice(start, rows).collect()
        start += rows
        if group is not None:
            yield from group.iter_slices(BATCH_ROWS)
            continue
        step = max(1, min(BATCH_ROWS, _BATCH_BYTES * rows // max(size, 1)))
        coded = [chunk.path_in_schema for chunk in chunks if _is_dictionary_coded(chunk)]
        with _open(manifest.path, metadata=file.metadata, read_dictionary=coded) as again:
            for batch in again.iter_batches(step, [number], leaves, use_threads=False):
                yield as_frame(batch, leaves)


def _is_dictionary_coded(chunk: pq.ColumnChunkMetaData) -> bool:
    """Such text is read as a dictionary too, or a long value would be copied for each row."""
    is_text = chunk.physical_type == "BYTE_ARRAY" and chunk.total_uncompressed_size < _BATCH_BYTES
    return is_text and chunk.has_dictionary_page and "DELTA" not in " ".join(chunk.encodings)


def _leaves(file: pq.ParquetFile) -> list[str]:
    return [file.schema.column(index).path for index in range(len(file.schema))]


def _chunks(file: pq.ParquetFile, leaf: str) -> Iterator[pq.ColumnChunkMetaData]:
    index = _leaves(file).index(leaf)
    return (file.metadata.row_group(group).column(index) for group in range(file.num_row_groups))


def _has_nulls(file: pq.ParquetFile, leaf: str) -> bool:
    """Also true if the file does not say. Otherwise the audio need not be read at all."""
    stats = (chunk.statistics for chunk in _chunks(file, leaf))
    return any(s is None or not s.has_null_count or s.null_count for s in stats)

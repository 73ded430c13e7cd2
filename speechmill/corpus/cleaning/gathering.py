"""The standardised rows of all the manifests, in order and in large blocks."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl
import pyarrow as pa

from speechmill.base.progress import progress
from speechmill.corpus.cleaning.filtering import RowFilter
from speechmill.corpus.parts import in_groups
from speechmill.corpus.reading.fields import standardize
from speechmill.corpus.reading.formats.manifest import Manifest
from speechmill.corpus.reading.manifest_cache import RememberedRows
from speechmill.corpus.reading.readers import estimate_rows, find_manifests, read_manifest
from speechmill.corpus.reading.unread import UnreadFiles
from speechmill.corpus.settings import CorpusSettings

_LARGE_FILE_MB = 20  # Progress is shown within a file of this size.

Frame: TypeAlias = pl.DataFrame | pa.RecordBatch


def standard_rows(
    settings: CorpusSettings,
    root: Path,
    cache: Path | None,
    rows_in: Counter[str],
    passed_over: list[str],
) -> Iterator[Frame]:
    """Counts each manifest's rows into `rows_in`. With `cache`, reads only those that changed.

    `passed_over` gets the files of the sources' folders that no row was read from.
    """
    manifests = find_manifests(sources := settings.filtered_sources(), root, cache=cache)
    unread = UnreadFiles(sources, manifests, root)
    languages, row_filter = settings.language_table(), RowFilter()
    options = settings.model_dump(mode="json", include={"revision", "extra_languages"})
    remembered = RememberedRows(cache, options) if cache else None

    def read(manifest: Manifest) -> Iterator[pl.DataFrame]:
        for raw in read_manifest(manifest):
            rows = row_filter.apply(raw, standardize(raw, manifest, languages), manifest)
            yield rows.with_columns(weight=pl.lit(manifest.source.weight, pl.Float64))

    sizes = [manifest.path.stat().st_size / 1e6 for manifest in manifests]
    with progress("Cleaning manifests, MB", sum(sizes)) as advance:
        for manifest, size in zip(manifests, sizes, strict=True):
            left, per_row = size, None
            frames: Iterator[Frame] = read(manifest)
            for rows in remembered.rows(manifest, frames) if remembered else frames:
                rows_in[manifest.name] += len(rows)
                row_filter.count(manifest)
                unread.add(rows["audio_path"])
                yield rows
                if size > _LARGE_FILE_MB and rows_in[manifest.name] > len(rows):
                    per_row = per_row or size / max(estimate_rows(manifest), 1)
                    advance(step := min(left, len(rows) * per_row))
                    left -= step
            advance(left)
    row_filter.require_columns()
    passed_over += unread.note()
    if remembered:
        remembered.forget_unused()


def gathered(frames: Iterator[Frame], least_rows: int) -> Iterator[pl.DataFrame]:
    """Joins small frames, since each step of cleaning has a cost of its own."""
    return map(_joined, in_groups(filter(len, frames), least_rows, len))


def _joined(frames: list[Any]) -> pl.DataFrame:
    if isinstance(frames[0], pl.DataFrame):
        return pl.concat(frames, rechunk=True)
    return pl.DataFrame(pa.concat_batches(frames))

"""Finds each utterance's bytes and true duration, gives it a split, and writes the corpus.

Rows pass through in chunks of bounded size, three times: they are dealt into buckets by audio
file, each bucket is measured, and the verdicts return to the rows in their first order. So each
shard is listed once, even when its rows are scattered over the manifest.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow.parquet as pq

from speechmill.base.progress import note, progress
from speechmill.base.workers import Workers
from speechmill.corpus.indexing import verdicts
from speechmill.corpus.indexing.cache import ProbeCache
from speechmill.corpus.indexing.measure import Locations, copy_embedded, probe_rows
from speechmill.corpus.indexing.shuffle import Shuffle
from speechmill.corpus.indexing.writing import CorpusWriter
from speechmill.corpus.parts import read_blocks
from speechmill.corpus.reading.locate import Locator
from speechmill.corpus.reports.report import write_report
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.splitting.splits import SplitChooser
from speechmill.corpus.splitting.stored_splits import StoredSplits, file_name

CHUNK_ROWS = 250_000

_CHARACTERS = pl.col("transcript").str.len_chars().alias("characters")
_LABELS = ["sample_id", "language", "transcript", "split", "speaker", "recording_id", "labelled_by"]
_TEXT = ["source", "row", *_LABELS]
_VERDICT = [
    "position",
    "path",
    "offset",
    "size",
    "duration_s",
    "start_s",
    "checksum",
    "audio_hash",
    "reason",
    "detail",
]


def index(
    cleaned: Path,
    settings: CorpusSettings,
    root: Path,
    out: Path,
    *,
    cache: Path | None,
    text_only: bool = False,
    earlier: StoredSplits | None = None,
) -> dict[str, Any]:
    """Fills the empty folder `out` with `kept/`, `rejected/`, the splits and the report.

    Returns the report. Rows keep their `earlier` splits. With `text_only` no audio is opened, and
    the manifest's durations are believed.
    """
    repairs: Counter[str] = Counter()
    # Beside the output, because the system's temporary folder may be small or in memory.
    with tempfile.TemporaryDirectory(prefix=".index-", dir=out) as folder:
        scratch = Path(folder)
        chunks: Iterator[pl.DataFrame]
        if text_only:
            chunks = (_believe(rows, settings) for rows in _chunks(cleaned))
        else:
            chunks = checked_rows(cleaned, settings, root, out, scratch, cache, repairs)
        chooser = SplitChooser(settings, earlier or StoredSplits.empty(), scratch / "splits")
        waiting = Shuffle(scratch / "waiting")
        for rows in chunks:
            chooser.add(rows.filter(pl.col("reason").is_null()))
            waiting.add(rows.drop(_TEXT), pl.col("position") // CHUNK_ROWS)
        chooser.decide().save(out / file_name(settings))
        writer = CorpusWriter(out, cleaned / "rejected")
        with progress("Writing the corpus", _row_count(cleaned)) as advance:
            # Reading the text again is quicker than setting it aside.
            for number, rows in enumerate(_chunks(cleaned, _TEXT)):
                writer.add(chooser.apply(rows.drop("position").hstack(waiting.take(number))))
                advance(len(rows))
    made = dict(sorted((+repairs).items()))
    return write_report(cleaned, out, settings, made, None if text_only else root, writer.finish())


def checked_rows(
    cleaned: Path,
    settings: CorpusSettings,
    root: Path,
    out: Path,
    scratch: Path,
    cache: Path | None,
    repairs: Counter[str],
) -> Iterator[pl.DataFrame]:
    """The cleaned rows in order, each with its `path`, `offset` and `size`, or with a `reason`.

    Counts into `repairs`, and copies audio that Parquet embeds to `out/audio/`.
    """
    checked = _measure(cleaned, settings, root, out, cache, scratch, repairs)
    return (
        rows.drop("position").hstack(checked.take(number).sort("position"))
        for number, rows in enumerate(_chunks(cleaned, [*_TEXT, "audio_path", "channel", "weight"]))
    )


def _chunks(cleaned: Path, columns: list[str] | None = None) -> Iterator[pl.DataFrame]:
    """Each row gets its `position` among the cleaned rows."""
    parts = sorted((cleaned / "rows").glob("*.parquet"))
    stored = pq.read_schema(parts[0]).names
    wanted = [name for name in columns or stored if name in stored]
    for number, block in enumerate(read_blocks(parts, CHUNK_ROWS, wanted)):
        position = pl.int_range(pl.len(), dtype=pl.Int64) + number * CHUNK_ROWS
        yield pl.DataFrame(block).rechunk().with_columns(position=position)


def _row_count(cleaned: Path) -> int:
    return sum(pq.read_metadata(part).num_rows for part in (cleaned / "rows").glob("*.parquet"))


def _believe(rows: pl.DataFrame, settings: CorpusSettings) -> pl.DataFrame:
    nothing, file = pl.lit(None, pl.String), pl.coalesce("audio_path", "sample_id")
    place = pl.struct(file, "audio_member", "audio_offset", "audio_row")
    rows = rows.with_columns(
        _CHARACTERS,
        path="audio_path",
        offset="audio_offset",
        size="audio_size",
        checksum=0,
        audio_hash=place.hash().reinterpret(signed=True),
        reason=nothing,
        detail=nothing,
    )
    return verdicts.apply_limits(rows, settings)


def _measure(
    cleaned: Path,
    settings: CorpusSettings,
    root: Path,
    out: Path,
    cache: Path | None,
    scratch: Path,
    repairs: Counter[str],
) -> Shuffle:
    """The verdict on every row, grouped by chunk."""
    total = _row_count(cleaned)
    buckets = math.ceil(total / CHUNK_ROWS)
    chunk = pl.col("position") // CHUNK_ROWS
    by_file, checked = Shuffle(scratch / "by-file"), Shuffle(scratch / "checked")
    decode_up_to_s = settings.max_duration_s if settings.decode_check else 0.0
    columns = sorted(
        {source.columns.get("audio_path", "audio") for source in settings.sources} - {"audio"}
    )
    options = [decode_up_to_s, columns, settings.revision]
    known = ProbeCache(cache / "index", options) if cache else None
    compressed = None

    with Workers(settings.workers, settings.dask_address) as workers:
        with Locator(root, workers) as locator, progress("Finding audio", total) as advance:
            locations = Locations(locator)
            bucket_of = _bucket(_crowded_files(cleaned, locations) if buckets > 1 else [], buckets)
            for rows in _chunks(cleaned):
                rows = rows.select(_CHARACTERS, "sample_id", pl.exclude(_TEXT))
                rows = locations.add_to(rows)
                there = pl.col("reason").is_null()
                by_file.add(rows.filter(there), bucket_of)
                absent = rows.filter(~there).rename(
                    {"audio_offset": "offset", "audio_size": "size"}
                )
                absent = absent.with_columns(
                    checksum=pl.lit(0, pl.UInt32), audio_hash=pl.lit(None, pl.Int64)
                )
                checked.add(absent.select(_VERDICT), chunk)
                total -= len(absent)
                advance(len(rows))

        with progress("Measuring audio", total) as advance:
            for bucket in by_file.groups():
                rows = copy_embedded(by_file.take(bucket), columns, out, workers)
                rows = probe_rows(rows, decode_up_to_s, workers, known, advance)
                rows = verdicts.settle_durations(verdicts.reject_missing_channels(rows))
                rows = verdicts.reject_shared_audio(verdicts.apply_limits(rows, settings))
                kept = rows.filter(pl.col("reason").is_null())
                repairs.update({name: int(kept[name].sum()) for name in verdicts.REPAIRS})
                checked.add(rows.select(_VERDICT), chunk)
                packable = rows.filter(reason="compressed_tar")["detail"]
                compressed = compressed or packable.min()
    if compressed:
        note(str(compressed))
    return checked


def _crowded_files(cleaned: Path, locations: Locations) -> list[str]:
    """The recordings that have more segments than a bucket should hold."""
    names, counts = ["audio_path", "audio_root"], []
    for rows in _chunks(cleaned, [*names, "start_s"]):
        found = rows.filter(pl.col("start_s") > 0).group_by(names).len()
        counts.append(found.filter(pl.col("len") > CHUNK_ROWS // 1000))  # Bounds the memory.
    totals = pl.concat(counts).group_by(names).agg(pl.col("len").sum())
    crowded = locations.add_to(totals.filter(pl.col("len") > CHUNK_ROWS))
    return crowded["real_path"].drop_nulls().to_list()


def _bucket(crowded: list[str], buckets: int) -> pl.Expr:
    """By file, but for a crowded one by start, which still keeps a segment with its duplicates."""
    is_spread = pl.col("real_path").is_in(crowded) & (pl.col("start_s") > 0)
    is_spread &= pl.col("audio_member").is_null() & pl.col("audio_offset").is_null()
    by_start = (pl.col("start_s").hash() % buckets).cast(pl.Int64)
    return pl.when(is_spread).then(by_start).otherwise(pl.col("partition") % buckets)

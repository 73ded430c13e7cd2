"""The folder that `label` or `align` writes: a manifest, and the reasons for all that it lacks."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from speechmill.base.files import replace_files, require_free, sha256_file

FORMAT_VERSION = 1
# A folder's manifests are searched for, and names that begin with "_" are passed over.
MANIFEST, REJECTED, _COPIES = "manifest.parquet", "_rejected.jsonl", "_audio"
_COPY = re.compile(rf"{_COPIES}/[0-9a-f]{{16}}\.(tar|flac)")
_ROWS_AT_ONCE = 16_384


class NewSource:
    def __init__(self, scratch: Path, manifest: pq.ParquetWriter, rejected: TextIO) -> None:
        self._scratch, self._manifest, self._rejected = scratch, manifest, rejected
        self._waiting: list[Mapping[str, Any]] = []
        self.rows, self.seconds = 0, 0.0
        self.reasons: Counter[str] = Counter()
        self.copies: dict[Path, str] = {}
        self.failure: str | None = None  # Why it is no result, if it is none.

    def keep(self, row: Mapping[str, Any]) -> None:
        self._waiting.append(row)
        self.rows += 1
        self.seconds += row["duration_s"]
        if len(self._waiting) == _ROWS_AT_ONCE:
            self.flush()

    def reject(self, reason: str, **about: Any) -> None:
        self.reasons[reason] += 1
        self._rejected.write(json.dumps({**about, "reason": reason}, ensure_ascii=False) + "\n")

    def add_audio(self, file: Path) -> str:
        """Takes a tar or a FLAC in. It is named by its bytes, so it replaces no other audio."""
        if file not in self.copies:
            self.copies[file] = name = f"{_COPIES}/{sha256_file(file)[:16]}{file.suffix}"
            (self._scratch / _COPIES).mkdir(exist_ok=True)
            file.replace(self._scratch / name)
        return self.copies[file]

    def flush(self) -> None:
        self._manifest.write_table(pa.Table.from_pylist(self._waiting, self._manifest.schema))
        self._waiting = []

    def left_out(self, out: Path | None = None) -> str:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in self.reasons.most_common())
        where = f" See {out / REJECTED}" if out else ""
        return f"Left out: {counts}.{where}" if counts else "Nothing was left out."


def require_room(out: Path, command: str) -> None:
    require_free(out, command, (MANIFEST, REJECTED), _earlier_files(out, command))


@contextmanager
def new_source(out: Path, scratch: Path, command: str, schema: pa.Schema) -> Iterator[NewSource]:
    """The files are written in `scratch`, and moved to `out` if the block succeeds.

    One with a `failure` never replaces earlier rows.
    """
    marked = schema.with_metadata({"speechmill": command, "format_version": str(FORMAT_VERSION)})
    with (
        pq.ParquetWriter(scratch / MANIFEST, marked, compression="zstd") as manifest,
        (scratch / REJECTED).open("w", encoding="utf-8", errors="replace") as rejected,
    ):
        source = NewSource(scratch, manifest, rejected)
        yield source
        source.flush()
    earlier = _earlier_files(out, command)
    if source.failure and earlier and pq.read_metadata(out / MANIFEST).num_rows:
        source.failure += f" {source.left_out()} The earlier result in {out} is kept."
        return
    copies = sorted({*source.copies.values()})
    # An attempt that was killed may have moved some of them already.
    earlier |= {n for n in copies if (out / n).is_file() and sha256_file(out / n)[:16] in n}
    # The source itself may lead to an earlier result's audio.
    needed = {Path(name).resolve() for name in _copies_in(scratch / MANIFEST) if name not in copies}
    earlier = {name for name in earlier if (out / name).resolve() not in needed}
    # The manifest needs the audio, and marks the rejects as ours.
    replace_files(scratch, out, command, [*copies, MANIFEST, REJECTED], earlier)
    if source.failure:
        source.failure += f" {source.left_out(out)}"


def _earlier_files(out: Path, command: str) -> set[str]:
    with suppress(OSError, pa.ArrowException):
        if (pq.read_schema(out / MANIFEST).metadata or {}).get(b"speechmill") == command.encode():
            return {MANIFEST, REJECTED, *filter(_COPY.fullmatch, _copies_in(out / MANIFEST))}
    return set()


def _copies_in(manifest: Path) -> set[str]:
    """The audio that it names in any folder of copies, its own or another's."""
    with pq.ParquetFile(manifest) as file:
        columns = [name for name in ("tar_path", "audio_path") if name in file.schema_arrow.names]
        paths = (column for batch in file.iter_batches(columns=columns) for column in batch.columns)
        named = (column.filter(pc.match_substring(column, f"{_COPIES}/")) for column in paths)
        return {path for column in named for path in column.unique().to_pylist()}

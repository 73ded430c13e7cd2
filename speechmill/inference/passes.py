"""Runs a model over a corpus: in batches, on any number of ranks, and resumed after a kill."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from speechmill.base.errors import UserError
from speechmill.base.files import fingerprint, remove, sha256_file
from speechmill.base.progress import note, progress
from speechmill.base.startup import large_imports
from speechmill.corpus.rows import audio_files_of, audio_stamp, fingerprint_of
from speechmill.corpus.store import Utterance
from speechmill.inference.chunks import POSITION, WINDOW, Chunk, plan_chunks, with_position
from speechmill.inference.runner import Runner
from speechmill.inference.task import Task
from speechmill.inference.work import Work

_FORMAT_VERSION = 2  # In the name of the parts' folder, so raising it starts a killed pass over.
_PARTS = "parts-"
_PART_FILES = f"{_PARTS}*/*/part-*.parquet"


@dataclass(frozen=True)
class Results:
    """A task's records, each with the `position` of its utterance in `rows`, and in that order."""

    rows: Sequence[Utterance]
    schema: pa.Schema
    windows: list[list[Path]] = field(default_factory=list)

    def window(self, number: int) -> pa.Table:
        """Those of the `WINDOW` utterances from `number * WINDOW` on."""
        tables = []
        for part in self.windows[number]:
            with pq.ParquetFile(part) as file:
                tables.append(file.read(use_threads=False))
        return pa.concat_tables(tables).sort_by(POSITION)

    def tables(self) -> Iterator[pa.Table]:
        return map(self.window, range(len(self.windows)))

    def __iter__(self) -> Iterator[tuple[Utterance, list[dict[str, Any]]]]:
        """Each utterance, with its records."""
        for number, table in enumerate(self.tables()):
            start = number * WINDOW
            rows = self.rows[start : start + WINDOW]
            found: list[list[dict[str, Any]]] = [[] for _ in range(len(rows))]
            for record in table.to_pylist():
                found[record.pop(POSITION) - start].append(record)
            yield from zip(rows, found, strict=True)


@contextmanager
def resumable(folder: Path) -> Iterator[Path]:
    """A folder for passes, which every rank must reach. It is removed once the block succeeds,
    and otherwise kept for the next attempt if it has results."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another command is working in {folder}. Wait for it to end.") from None
    with lock:
        try:
            yield folder
        except BaseException:
            if not any(folder.glob(f"*/{_PART_FILES}")):
                remove(folder)
                for parent in made[1:]:
                    if not any(parent.iterdir()):
                        parent.rmdir()
            raise
    remove(folder)


def run_pass(runner: Runner, rows: Sequence[Utterance], task: Task, folder: Path) -> Results:
    """`folder` is this pass's own, directly inside one from `resumable`. What an earlier attempt
    left there is used if its model, task, rows and audio were the same, and is removed if not."""
    return run_pass_on_sets(runner, {"": rows}, task, folder)[""]


def run_pass_on_sets(
    runner: Runner, sets: Mapping[str, Sequence[Utterance]], task: Task, folder: Path
) -> dict[str, Results]:
    """As `run_pass` on each, but the ranks start only once."""
    decisive = [_FORMAT_VERSION, runner.fingerprint(), task.fingerprint()]
    folders = {
        name: folder / f"{_PARTS}{fingerprint([*decisive, name, fingerprint_of(rows)])}"
        for name, rows in sets.items()
    }
    for stale in {*folder.glob(f"{_PARTS}*")}.difference(folders.values()):
        remove(stale)
    results = {name: Results(rows, with_position(task.schema)) for name, rows in sets.items()}

    stamp = lru_cache(WINDOW)(partial(_stamp, folder.parent.absolute()))

    def undone() -> Iterator[Chunk]:
        for name, rows in sets.items():
            windows = results[name].windows
            for chunk in plan_chunks(rows, runner.entry.evaluate.batch_seconds, folders[name]):
                # Each part is named by its own audio, so a replaced file costs only its batches.
                audio = fingerprint([*map(stamp, audio_files_of(chunk.utterances))])
                part = chunk.part.with_stem(f"{chunk.part.stem}-{audio}")
                if chunk.window == len(windows):
                    windows.append([])
                windows[-1].append(part)
                if not (named := replace(chunk, part=part)).is_done():
                    yield named

    work, total = Work.save(runner, task, folder, undone()), sum(map(len, sets.values()))
    if done := total - work.rows:
        note(f"{task.label}: {done:,} of {total:,} utterances were done before.")
    if work.parts:
        with large_imports():
            from speechmill.inference.ranks import run_work  # PyTorch is slow to import.

        with progress(task.label, total, done=done) as advance:
            run_work(work, advance)
    used = {part for found in results.values() for parts in found.windows for part in parts}
    for stale in {*folder.glob(_PART_FILES)} - used:
        stale.unlink()
    return results


def _stamp(scratch: Path, audio: Path) -> int | str | None:
    """Embedded audio is copied to `scratch` again at each attempt, so only its bytes can tell."""
    is_copy = audio.is_relative_to(scratch) and audio.is_file()
    return sha256_file(audio) if is_copy else audio_stamp(audio)

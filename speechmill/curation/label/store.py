"""Keeps what models made of each recording, so that the `label` stage runs none on it twice."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import diskcache
import xxhash

from speechmill.audio.clip import OpenFile
from speechmill.audio.identity import WHOLLY_HASHED_BYTES
from speechmill.base.environment import project_home
from speechmill.base.errors import Unavailable, UserError
from speechmill.base.files import fingerprint
from speechmill.base.paths import CACHE, LABELS, ROOT
from speechmill.corpus.rows import audio_stamp
from speechmill.corpus.store import Utterance

# In the stage's output, which DVC tracks: a line for each key that it used, a tab, and its JSON.
COPY = "_unfiltered.tsv"
_BLOCK_BYTES = 1 << 22


class LabelStore:
    """Values are JSON, so that opening a project's store never runs its code."""

    def __init__(self, entries: diskcache.Cache) -> None:
        self._entries = entries
        self._whole_hash = lru_cache(64)(self._hash)  # Segments share their recording.

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> Any:
        return json.loads(self._entries[key])

    def update(self, pairs: Iterable[tuple[str, Any]]) -> None:
        """All of them or none, so that a stage that was killed finds the same work to do."""
        with self._entries.transact():
            for key, value in pairs:
                self._entries[key] = json.dumps(value)

    def line(self, key: str) -> str:
        return f"{key}\t{self._entries[key]}\n"

    def take_in(self, copy: Path) -> None:
        if (mark := fingerprint([str(copy.absolute()), audio_stamp(copy)])) not in self:
            with copy.open(encoding="utf-8") as lines, self._entries.transact():
                for key, _, value in (line.rstrip("\n").partition("\t") for line in lines):
                    self._entries[key] = value
                self._entries[mark] = "true"

    def content_of(self, recording: Utterance) -> list[Any]:
        """What tells its samples from others. No path does, since audio may move."""
        whole = None
        if recording.audio_size > WHOLLY_HASHED_BYTES:
            whole = self._whole_hash(*recording.place[:3], audio_stamp(recording.audio_path))
        span = recording.start_s, recording.duration_s, recording.channel
        return [recording.audio_hash, whole, *span, recording.language]

    def _hash(self, path: str, offset: int, size: int, stamp: int | None) -> str:
        """Its key has no folder, since an experiment reaches the same file through a link."""
        if (key := fingerprint([Path(path).name, offset, size, stamp])) not in self:
            digest, clip = xxhash.xxh3_128(), OpenFile(path).clip(offset, size)
            for start in range(0, size, _BLOCK_BYTES):
                digest.update(clip.read(start, _BLOCK_BYTES))
            self.update([(key, digest.hexdigest())])
        return str(self[key])


@contextmanager
def open_store() -> Iterator[LabelStore]:
    """The project's own, which its experiments share."""
    folder = project_home(ROOT) / CACHE / "labels"
    try:
        with diskcache.Cache(folder, timeout=600, eviction_policy="none") as entries:
            yield LabelStore(entries)
    except (sqlite3.OperationalError, diskcache.Timeout) as error:
        raise Unavailable(f"{folder} cannot be used now: {error!r}.") from None
    except sqlite3.DatabaseError:
        raise UserError(f"{folder} is damaged. Delete it; {LABELS} has the same labels.") from None


def restore_store() -> None:
    """From the stage's last output, before DVC deletes that. So a new clone labels nothing anew."""
    with open_store() as store:
        for copy in sorted(LABELS.glob(f"*/{COPY}")):
            store.take_in(copy)

"""Fingerprints the sources, so that `clean` and `index` run again exactly when they changed.

The result depends on names and content, and not on times. What makes it quick is a database that
holds each file's hash, and each manifest's list of audio files, while the file is unchanged.
"""

import hashlib
import json
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from speechmill.audio.clip import OpenFile
from speechmill.base.files import fingerprint, sha256_file
from speechmill.base.progress import progress
from speechmill.base.s3 import listings
from speechmill.base.s3.paths import BucketPath, as_path, in_bucket
from speechmill.base.workers import Workers
from speechmill.corpus.cleaning.decisions import decision_files
from speechmill.corpus.parts import in_groups
from speechmill.corpus.reading.fields import standardize
from speechmill.corpus.reading.formats.manifest import Manifest
from speechmill.corpus.reading.locate import Location, Locator
from speechmill.corpus.reading.manifest_cache import (
    CACHE_VERSION,
    are_unchanged,
    consulted_stamps,
    manifest_stamp,
)
from speechmill.corpus.reading.readers import find_manifests, read_manifest
from speechmill.corpus.reading.texts_beside import TextsBeside
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.source import Source
from speechmill.text.languages import Languages

_BLOCK_PATHS = 100_000
_FILES_PER_TASK = 500
_PIECES = 16
_SCHEMA = """
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, stamp TEXT, fact TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS lists (name TEXT, paths BLOB);
CREATE INDEX IF NOT EXISTS lists_by_name ON lists (name);
"""


def fingerprint_sources(settings: CorpusSettings, root: Path, cache: Path) -> dict[str, Any]:
    """Under `manifests` and `audio`, one short entry for each source."""
    listings.forget()
    sources = settings.filtered_sources()
    for number in settings.sources_to_label():
        sources[number] = settings.recordings_of(number)
    found = [(s, find_manifests([s], root, relist=False, cache=cache)) for s in sources]
    cache.mkdir(parents=True, exist_ok=True)
    database = cache / f"inventory-{CACHE_VERSION}.sqlite"
    for earlier in set(cache.glob("inventory-*.sqlite")) - {database}:
        earlier.unlink(missing_ok=True)
    inventory = partial(_inventory, found, settings, root)
    with suppress(sqlite3.DatabaseError):
        return inventory(database)
    database.unlink(missing_ok=True)  # Damaged, or on a file system that cannot lock it.
    return inventory("")


def _inventory(
    found: list[tuple[Source, list[Manifest]]],
    settings: CorpusSettings,
    root: Path,
    database: Path | str,
) -> dict[str, Any]:
    result: dict[str, Any] = {"manifests": [], "audio": []}
    languages, tars = settings.language_table(), _TarsAround()
    with (
        closing(_Memory(database)) as memory,
        Workers(settings.workers) as workers,
        Locator(root, workers) as locator,
    ):
        for source, manifests in found:
            read_by = source.model_dump(exclude={"weight"})
            name = f"source {fingerprint([str(root.absolute()), read_by])}"
            keys = [f"{name} {manifest.name}" for manifest in manifests]
            facts = []
            with progress(f"Reading {source.path}", len(manifests)) as advance:
                for manifest, key in zip(manifests, keys, strict=True):
                    facts.append(_manifest_facts(manifest, key, tars, languages, memory))
                    advance(1)
            content = fingerprint([[m.name, *f] for m, f in zip(manifests, facts, strict=True)])
            result["manifests"].append(
                {"path": source.path, "files": len(manifests), "hash": content}
            )
            lists = fingerprint([paths for _, paths in facts])
            if (count := memory.recall(name, lists)) is None:
                count = memory.unite(name, keys)
                memory.remember(name, lists, count)
            audio = _audio_facts(memory.paths(name), count, source, locator, workers, memory)
            result["audio"].append({"path": source.path, **audio})
            if source.label:
                texts = _texts_beside(memory.paths(name), source, locator, languages, root)
                result["manifests"][-1]["texts"] = fingerprint([*texts])
    if files := decision_files(settings, root):
        content = fingerprint([*map(sha256_file, files)])
        result["manifests"].append(
            {"path": settings.decisions, "files": len(files), "hash": content}
        )
    return result


class _TarsAround(dict[Path, str]):
    """A NeMo manifest's rows are in tars only once tars lie around it."""

    def __call__(self, manifest: Manifest) -> str:
        home = manifest.path.parent
        folders = filter(None, (home, home.parent, manifest.audio_root))
        return " ".join(self[folder] for folder in folders) if manifest.format == "jsonl" else ""

    def __missing__(self, folder: Path) -> str:
        self[folder] = fingerprint(sorted(tar.name for tar in folder.glob("*.tar*")))
        return self[folder]


def _manifest_facts(
    manifest: Manifest, key: str, tars: _TarsAround, languages: Languages, memory: "_Memory"
) -> list[str]:
    """Hashes of what a manifest says, and of the list of audio files that it names."""
    stamp = manifest_stamp(manifest)
    if known := memory.recall(key, stamp):
        facts, consulted, around = known
        if are_unchanged(consulted) if around is None else around == tars(manifest):
            return list(facts)

    files, is_folder = [manifest.path, *manifest.companions], manifest.format == "text_files"
    rows_hash, paths_hash = hashlib.sha256(), hashlib.sha256()
    holds_audio = manifest.format == "webdataset" or is_folder
    seen: set[str] = set()
    memory.forget(key)
    for raw in read_manifest(manifest):
        holds_audio |= "audio_row" in raw
        if holds_audio:  # The file may be gigabytes of audio, so its rows stand for it.
            rows_hash.update(raw.write_csv(include_header=False).encode())
        named = standardize(raw, manifest, languages)["audio_path"].drop_nulls().unique().sort()
        if new := [path for path in named.to_list() if path not in seen]:
            paths_hash.update(json.dumps(new).encode())
            memory.add_paths(key, new)
            if len(seen) < 10 * _BLOCK_PATHS:
                seen.update(new)
    hashes = [] if holds_audio else [sha256_file(file) for file in files]
    facts = [fingerprint([rows_hash.hexdigest(), *hashes]), paths_hash.hexdigest()]
    consulted = consulted_stamps(manifest.reading)
    is_known = manifest.format == "jsonl" and are_unchanged(consulted)
    around = None if is_known else tars(manifest)
    memory.remember(key, stamp, [facts, consulted, around])
    return facts


def _audio_facts(
    blocks: Iterable[list[str]],
    count: int,
    source: Source,
    locator: Locator,
    workers: Workers,
    memory: "_Memory",
) -> dict[str, Any]:
    budget = _bytes_per_file(count)
    digest, total, missing = hashlib.sha256(), 0, 0
    with progress(f"Sampling the audio of {source.path}", count) as advance:
        for paths in blocks:
            locations = locator.locate(paths, [source.audio_root] * len(paths))
            samples = _samples([at for at in locations if not at.reason], budget, workers, memory)
            for path, at in zip(paths, locations, strict=True):
                size, sample = samples[at.real_path] if at.real_path else (0, at.reason)
                digest.update(f"{path}\0{at.path}\0{size}\0{sample}\0".encode())
                total += size
                missing += at.reason is not None
            advance(len(paths))
    return {"files": count, "missing": missing, "bytes": total, "hash": digest.hexdigest()[:16]}


def _texts_beside(
    blocks: Iterable[list[str]], source: Source, locator: Locator, languages: Languages, root: Path
) -> Iterator[tuple[str, str]]:
    """The name and the hash of each text that the `label` stage may align."""
    texts = TextsBeside(languages)
    for paths in blocks:
        for at in locator.locate(paths, [source.audio_root] * len(paths)):
            for file, _ in texts.all(root / as_path(at.path)) if at.path else ():
                size, digest = _listed(str(file)) if in_bucket(file) else _whole(file)
                yield file.name, f"{size} {digest}"


def _whole(file: Path) -> tuple[int, str]:
    return _sample(_bytes_per_file(1), [str(file)])[0]


def _bytes_per_file(files: int) -> int:
    """1 GB in all, but at least 16 kB a file. The steps are few, since each costs a rehash."""
    budget = 64 << 20
    while budget > 16 << 10 and budget * files > 1 << 30:
        budget >>= 4
    return budget


def _samples(
    locations: list[Location], budget: int, workers: Workers, memory: "_Memory"
) -> dict[str, tuple[int, str]]:
    stamps = {str(at.real_path): f"{at.stamp} {budget}" if at.stamp else None for at in locations}
    samples = {
        path: _listed(path) if in_bucket(path) else memory.recall(path, stamp)
        for path, stamp in stamps.items()
    }
    tasks = list(in_groups((path for path in samples if not samples[path]), _FILES_PER_TASK))
    for paths, results in zip(tasks, workers.map(partial(_sample, budget), tasks), strict=True):
        for path, result in zip(paths, results, strict=True):
            samples[path] = _with_change(result, budget, stamps[path], *memory.last(path))
            memory.remember(path, stamps[path] if result[0] else None, samples[path])
    return samples


def _with_change(
    found: tuple[int, str], budget: int, stamp: str | None, old_stamp: str | None, old: Any
) -> tuple[int, str]:
    """A file that was written to and has the same samples may differ between them.

    Its stamp is then added, so that `index` reads its clips again.
    """
    size, sample = found
    if size <= budget or not old or not old[1].startswith(sample):
        return found
    return size, f"{sample} {stamp or time.time_ns()}" if old_stamp else old[1]


def _listed(url: str) -> tuple[int, str]:
    entry = BucketPath(url).stat()
    return entry.st_size, entry.etag or entry.modified


def _sample(budget: int, paths: list[str]) -> list[tuple[int, str]]:
    """Each file's size, and a hash of all of it or of even pieces from its start to its end."""
    results = []
    piece = budget // _PIECES
    for path in paths:
        digest = hashlib.sha256()
        try:
            file = OpenFile(path)
            starts: Iterable[int] = range(0, file.size, piece)
            if file.size > budget:
                starts = ((file.size - piece) * at // (_PIECES - 1) for at in range(_PIECES))
            for start in starts:
                digest.update(file.pread(piece, start))
            results.append((file.size, digest.hexdigest()[:16]))
        except OSError:
            results.append((0, "unreadable"))
    return results


class _Memory:
    """Facts that hold while a stamp is the same, and lists of paths too long for memory."""

    def __init__(self, database: Path | str) -> None:
        self._db = sqlite3.connect(database)
        self._db.executescript(_SCHEMA)

    def close(self) -> None:
        with closing(self._db):
            self._db.commit()

    def recall(self, name: str, stamp: str | None) -> Any:
        query = "SELECT fact FROM facts WHERE name = ? AND stamp = ?"
        row = self._db.execute(query, (name, stamp)).fetchone()
        return row and json.loads(row[0])

    def last(self, name: str) -> tuple[str | None, Any]:
        """The stamp and the fact, even if the stamp is another by now."""
        row = self._db.execute("SELECT stamp, fact FROM facts WHERE name = ?", (name,)).fetchone()
        return (row[0], json.loads(row[1])) if row else (None, None)

    def remember(self, name: str, stamp: str | None, fact: Any) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?, ?)", (name, stamp, json.dumps(fact)))

    def forget(self, name: str) -> None:
        self._db.execute("DELETE FROM facts WHERE name = ?", (name,))
        self._db.execute("DELETE FROM lists WHERE name = ?", (name,))

    def add_paths(self, name: str, paths: list[str]) -> None:
        packed = zlib.compress(json.dumps(paths).encode(), 1)
        self._db.execute("INSERT INTO lists VALUES (?, ?)", (name, packed))

    def paths(self, name: str) -> Iterator[list[str]]:
        query = "SELECT paths FROM lists WHERE name = ? ORDER BY rowid"
        for (packed,) in self._db.execute(query, (name,)):
            yield json.loads(zlib.decompress(packed))

    def unite(self, name: str, names: list[str]) -> int:
        """Makes the list `name` the sorted union of the lists `names`, and returns its length."""
        self.forget(name)
        count = 0
        with closing(sqlite3.connect("")) as union:
            union.execute("CREATE TABLE paths (path TEXT)")
            for part in names:
                for paths in self.paths(part):
                    union.executemany("INSERT INTO paths VALUES (?)", zip(paths))
            rows = union.execute("SELECT path FROM paths GROUP BY path ORDER BY path")
            for paths in in_groups((path for (path,) in rows), _BLOCK_PATHS):
                self.add_paths(name, paths)
                count += len(paths)
        return count

"""Finds the files of a source's folders that no row was read from."""

import posixpath
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from speechmill.audio.folders import files_under, note_passed_over, sample_by_kind
from speechmill.base.s3.paths import as_path
from speechmill.corpus.reading.formats.manifest import Manifest
from speechmill.corpus.reading.formats.text_files import TEXT_FILE
from speechmill.corpus.reading.readers import matches_of
from speechmill.corpus.source import Source

_NAMED = 100
_FILES_AT_ONCE = 1 << 20


def passed_over_summary(paths: Sequence[str]) -> dict[str, Any]:
    return {"count": len(paths), "examples": sample_by_kind(paths, _NAMED)}


class UnreadFiles:
    """Takes the audio paths of all the rows, kept or not, and holds only their hashes."""

    def __init__(self, sources: Sequence[Source], manifests: list[Manifest], root: Path) -> None:
        self._root = root.absolute()
        read = {file.absolute() for m in manifests for file in (m.path, *m.companions)}
        self._places = [
            match
            for match in dict.fromkeys(m for s in sources for m in matches_of(s, self._root))
            if match not in read or match.is_dir()
        ]
        # A file that was found under an audio root is known only by its name.
        self._by_name = any(source.audio_root for source in sources)
        self._has_text_files = any(manifest.format == "text_files" for manifest in manifests)
        self._has_subtitles = any(source.label for source in sources)
        self._hashes = [self._absolute(pl.Series([*map(str, read)], dtype=pl.String)).hash()]

    def add(self, audio_paths: pl.Series | pa.Array) -> None:
        if not self._places:
            return
        paths = self._absolute(pl.Series(audio_paths).drop_nulls().unique())
        self._hashes.append(paths.hash())
        if self._by_name:
            self._hashes.append(_names(paths).hash())
        if self._has_text_files:  # A clip's text is read with it.
            for ending in (r"\.\w+$", r"_mic\d\.\w+$"):
                self._hashes.append(_names(paths).str.replace(ending, ".txt").hash())

    def note(self) -> list[str]:
        """Tells the user of them, and returns them all."""
        used = pl.concat(self._hashes).implode()
        unread = [path for place in self._places for path in self._unread_in(place, used)]
        if unread:
            top = posixpath.dirname(posixpath.commonprefix(unread))
            note_passed_over(top or "/", [path.removeprefix(f"{top}/") or path for path in unread])
        return [path.removeprefix(f"{self._root}/") for path in unread]

    def _unread_in(self, place: Path, used: pl.Series) -> Iterator[str]:
        skipped: list[str] = []
        is_folder = place.is_dir()
        folder = place if is_folder else place.parent
        files = files_under(place, skipped) if is_folder else iter([place.name])
        while len(some := pl.Series([*islice(files, _FILES_AT_ONCE)], dtype=pl.String)):
            keys = [self._absolute(f"{top}/" + some) for top in {folder, folder.resolve()}]
            keys.append(_names(some).str.replace(f"(?i){TEXT_FILE.pattern}", ".txt"))
            for tag in ("", r"\.[\w-]+") if self._has_subtitles else ():
                keys.append(_names(some).str.replace(rf"(?i){tag}\.(srt|vtt|txt)$", ".txt"))
            is_read = pl.select(pl.any_horizontal(key.hash().is_in(used) for key in keys))
            yield from f"{folder}/" + some.filter(~is_read.to_series())
        yield from (f"{folder}/{name}" for name in skipped)

    def _absolute(self, paths: pl.Series) -> pl.Series:
        is_whole = paths.str.starts_with("/") | paths.str.starts_with("s3:")
        paths = paths.zip_with(is_whole, f"{self._root}/" + paths)
        if paths.str.contains("../", literal=True).any():
            paths = pl.Series([str(as_path(posixpath.normpath(path))) for path in paths])
        return paths


def _names(paths: pl.Series) -> pl.Series:
    return paths.str.replace(r"(?s)^.*/", "").str.normalize("NFC")

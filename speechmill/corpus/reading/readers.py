"""Finds the manifests that a source consists of, and reads each with its format's reader."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
from braceexpand import braceexpand

from speechmill.audio.embedded import arrow_batches
from speechmill.base.errors import UserError, did_you_mean
from speechmill.base.s3 import listings
from speechmill.base.s3.paths import SCHEME, BucketPath, as_path, for_arrow, in_bucket
from speechmill.corpus.reading.column_checks import settled
from speechmill.corpus.reading.formats import (
    arrow,
    delimited,
    fairseq,
    jsonl,
    kaldi,
    label_studio,
    lhotse,
    librispeech,
    parquet,
    text_files,
    webdataset,
)
from speechmill.corpus.reading.formats.columns import find_split, nearest_split
from speechmill.corpus.reading.formats.detection import (
    Detect,
    companions,
    detect_file,
    detect_loosely,
    main_file,
    search_folder,
)
from speechmill.corpus.reading.formats.lines import estimate_lines
from speechmill.corpus.reading.formats.manifest import Manifest
from speechmill.corpus.reading.manifest_cache import remembered_formats
from speechmill.corpus.source import Format, Source, StageLabels

_READERS = {
    "parquet": parquet.read,
    "arrow": arrow.read,
    "text_files": text_files.read,
    "jsonl": jsonl.read,
    "csv": delimited.read,
    "ljspeech": delimited.read,
    "lhotse": lhotse.read,
    "kaldi": kaldi.read,
    "fairseq": fairseq.read,
    "label_studio": label_studio.read,
    "librispeech": librispeech.read,
    "webdataset": webdataset.read,
}


def source_files(source: Source, root: Path) -> list[Path]:
    """The manifest files of a source. Opens at most the start of each."""
    found = (path for m in _manifests(source, root) for path in (m.path, *m.companions))
    return list(dict.fromkeys(found))


def find_manifests(
    sources: Sequence[Source], root: Path, *, relist: bool = True, cache: Path | None = None
) -> list[Manifest]:
    """In reading order. Names such as `train.tsv` declare splits if they tell files apart.

    Without `relist`, what this process has listed of a bucket stands.
    """
    if relist:
        listings.forget()
    manifests = []
    for source in sources:
        with (
            remembered_formats(cache, source, root) if cache else nullcontext(detect_file) as detect
        ):
            manifests += _manifests(source, root, detect)
    if len({manifest.source.split or manifest.named_split for manifest in manifests}) > 1:
        return manifests
    return [replace(manifest, named_split=None) for manifest in manifests]


def read_manifest(manifest: Manifest) -> Iterator[pl.DataFrame]:
    manifest.reading.names, manifest.reading.chosen = [], {}
    for number, raw in enumerate(settled(_READERS[manifest.format](manifest), manifest)):
        is_readable = "reason" not in raw or raw["reason"].has_nulls()
        if not number and is_readable and "language" not in raw and not manifest.source.language:
            raise UserError(
                f"{manifest.name} does not say what language it is in. Give its source a "
                '"language" in params.yaml, or use --language.'
            )
        yield raw


def estimate_rows(manifest: Manifest) -> float:
    """For showing progress through a large file."""
    if manifest.format == "parquet":
        return float(pq.read_metadata(for_arrow(manifest.path)).num_rows)
    if manifest.format == "arrow":
        return sum(map(len, arrow_batches(manifest.path)))
    return estimate_lines(manifest.path) if manifest.path.is_file() else 0


def matches_of(source: Source, root: Path) -> list[Path]:
    """The files and folders that its path names. It may be a glob, with `{000..127}` or `{a,b}`."""
    given = _at_home(source.path)
    if _is_there(root / given):
        return [root / given]
    if isinstance(source, StageLabels):
        raise UserError(f"{source.path} has not been made yet. Run `dvc repro label`.")
    text = str(given).replace("_OP_", "{").replace("_CL_", "}")  # As NeMo spells braces.
    if re.search(r"\d{8}\.\.\d|\d\.\.\d{8}", text):
        raise UserError(f"The source {source.path} has a range of over 7 digits. Use a glob.")
    try:
        patterns = braceexpand(text, escape=False)
    except ValueError:  # A brace with no partner is a letter of the name.
        patterns = iter([text])
    matches = []
    for each in patterns:
        if not (found := _glob(each, root)):
            raise UserError(_missing(root / as_path(each), source.path if each == text else each))
        matches += found
    return matches


def _manifests(source: Source, root: Path, detect: Detect = detect_file) -> list[Manifest]:
    if source.audio_root is not None:
        if not (root / _at_home(source.audio_root)).is_dir():
            raise UserError(f"The audio root {source.audio_root} is not a folder.")
        source = source.model_copy(update={"audio_root": _at_home(source.audio_root).as_posix()})
    given, matches = _at_home(source.path), matches_of(source, root)
    found: dict[Path, Format] = {}
    for match in matches:
        if match.is_dir():
            if isinstance(match, BucketPath):
                match.list_tree()
            found |= search_folder(match, source, detect)
        elif kind := source.format or detect(match, source, named=match == root / given):
            is_folder = kind == "text_files" and source.format
            found[match.parent if is_folder else main_file(match, kind, source)] = kind
    if not found:
        files = (match for match in matches if match.is_file())
        found = {match: kind for match in files if (kind := detect_loosely(match, source))}
    if not found:
        what = f"{source.format} manifest" if source.format else "manifest"
        raise UserError(f"Found no {what} in {source.path}. See docs/reference/corpus.md.")

    top = _common_folder({m if m.is_dir() else m.parent for m in matches})
    splits = {path: nearest_split(path.relative_to(top).parts) for path in found}
    # A lone file's folder may be called anything, so only a plain train/ counts there.
    if not any(splits.values()) and (top in matches or top.name.isalpha()):
        splits = dict.fromkeys(found, find_split(top.name))
    return [
        Manifest(
            path,
            (path if given.is_absolute() else path.relative_to(root)).as_posix(),
            kind,
            source,
            root,
            splits[path],
            companions(path, kind, source.filter),
            tuple(source.filter),
        )
        for path, kind in found.items()
    ]


def _is_there(path: Path) -> bool:
    if isinstance(path, BucketPath):
        if re.search(r"[*?]|\d\.\.\d|\{.*,", str(path)):  # Listing a pattern would find nothing.
            return False
        path.list_tree()
    return path.exists()


def _common_folder(folders: set[Path]) -> Path:
    common = Path(os.path.commonpath(list(map(str, folders))))
    return BucketPath(common) if any(map(in_bucket, folders)) else common


def _at_home(path: str) -> Path:
    return Path(path).expanduser() if path.startswith("~/") else as_path(path)


def _glob(pattern: str, root: Path) -> list[Path]:
    if in_bucket(pattern):
        bucket, _, key = pattern.removeprefix(SCHEME).partition("/")
        return sorted(set(BucketPath(SCHEME + bucket).glob(key)), key=str)
    found = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    return [root / match for match in sorted(found)]


def _missing(path: Path, shown: str) -> str:
    if re.match(r"\w+://", shown) and not in_bucket(shown):
        return (
            f"The source {shown} is not on this machine, nor an s3:// address. Download or mount "
            "it first."
        )
    beside = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = did_you_mean(path.name, beside)
    return f"The source {shown} does not exist{hint if hint.endswith('?') else '. Check its path.'}"

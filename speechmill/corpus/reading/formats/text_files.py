"""A text file for each clip: `ID.txt` beside `ID.wav`, or in a folder such as `txt/` by `wav/`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import polars as pl

from speechmill.audio.folders import AUDIO_FILE, VIDEO_FILE, files_under
from speechmill.base.s3.paths import in_bucket
from speechmill.base.s3.threads import prefetch
from speechmill.corpus.reading.formats.columns import nearest_split
from speechmill.corpus.reading.formats.lines import BadLine, read_lines
from speechmill.corpus.reading.formats.manifest import Manifest, Record, frames, unreadable
from speechmill.corpus.source import Source

_SUFFIXES = (".normalized.txt", ".txt", ".lab", ".original.txt")  # Best first.
TEXT_FILE = re.compile(r"(\.(normalized|original))?\.txt$|\.lab$", re.IGNORECASE)
_NOTES = re.compile(r"readme|licen[cs]e|copying|speaker.?info", re.IGNORECASE)
_MOST_LINES = 10_000


def is_corpus(folder: Path, source: Source) -> bool:
    return any(clip and (texts or not source.needs_text) for clip, texts in _pairs(folder))


def read(manifest: Manifest) -> Iterator[pl.DataFrame]:
    if manifest.path.is_file():  # One recording, for a source that needs no text.
        return frames([{"row": 1, "audio_path": manifest.path.name}])
    pairs = _pairs(manifest.path)
    splits = [nearest_split((clip or texts[0]).split("/")[:-1]) for clip, texts in pairs]
    has_splits = len(set(splits) - {None}) > 1

    def record(at: int) -> Record:
        (clip, texts), split = pairs[at], splits[at] if has_splits else None
        row = {"row": at + 1, "audio_path": clip, "split": split}
        return row | _transcript(at + 1, clip, texts, manifest)

    records = prefetch(record, range(len(pairs)), lambda _: in_bucket(manifest.path))
    return frames(result() for result in records)


def _transcript(row: int, clip: str | None, texts: list[str], manifest: Manifest) -> Record:
    if clip is None:
        return unreadable(row, "bad_audio_reference", f"no audio is named like {texts[0]}")
    if manifest.source.label and f"{clip.rpartition('.')[0]}.txt".lower() in map(str.lower, texts):
        return {}  # The `label` stage aligns it, and it may be too long for a row.
    if not texts:
        missing = unreadable(row, "empty_transcript", "no text file has its name")
        return missing if manifest.source.needs_text else {}
    if len(texts) > 1:
        return unreadable(row, "malformed_row", f"{texts[0]} and {texts[1]} both have its name")
    file = manifest.path / texts[0]
    lines = [line for _, line in islice(read_lines(file, texts[0]), _MOST_LINES + 1)]
    for line in lines:
        if isinstance(line, BadLine):
            return unreadable(row, line.reason, f"{texts[0]}: {line.detail}")
    # TIMIT puts the first and last sample before the text.
    return {"transcript": re.sub(r"^0 \d{4,} (?=\D)", "", " ".join(map(str, lines)))}


def _pairs(folder: Path) -> list[tuple[str | None, list[str]]]:
    """Each clip with the texts that suit it best, and then the texts that have no clip."""
    clips = []
    texts: dict[str, dict[str, str]] = defaultdict(dict)  # By stem, then by folder.
    for path in files_under(folder):
        if AUDIO_FILE.search(path):
            clips.append(path)
        elif suffix := TEXT_FILE.search(path):
            home, _, stem = path[: suffix.start()].rpartition("/")
            texts[stem][home] = min(texts[stem].get(home, path), path, key=_preference)
    # A video whose sound has been saved beside it is no second clip.
    sounds = {clip.rpartition(".")[0] for clip in clips if not VIDEO_FILE.search(clip)}
    clips = [c for c in clips if not VIDEO_FILE.search(c) or c.rpartition(".")[0] not in sounds]
    homes: dict[str, list[str]] = defaultdict(list)
    for clip in clips:
        homes[_stem(clip, texts)].append(clip.rpartition("/")[0])
    pairs: list[tuple[str | None, list[str]]] = []
    for clip in clips:
        stem, home = _stem(clip, texts), clip.rpartition("/")[0]
        named = texts.get(stem, {})
        # A text goes with a clip only if neither has a nearer partner.
        mutual = (at for at in _nearest(home, list(named)) if home in _nearest(at, homes[stem]))
        pairs.append((clip, [named[home]] if home in named else [named[at] for at in mutual]))
    used = {text for _, found in pairs for text in found}
    in_use = {text.rpartition("/")[0] for text in used}
    spare = (
        path
        for stem, named in texts.items()
        for home, path in named.items()
        if home in in_use and path not in used and not _NOTES.match(stem)
    )
    return pairs + [(None, [path]) for path in sorted(spare)]


def _preference(path: str) -> int:
    suffix = TEXT_FILE.search(path)
    return _SUFFIXES.index(suffix[0].lower()) if suffix else len(_SUFFIXES)


def _stem(clip: str, texts: dict[str, dict[str, str]]) -> str:
    stem = clip.rpartition("/")[2].rpartition(".")[0]
    return stem if stem in texts else re.sub(r"_mic\d$", "", stem)  # VCTK has two microphones.


def _nearest(home: str, others: list[str]) -> list[str]:
    """The folders that share most names with `home`: `txt/ann` for `wav/ann`, not `txt/bob`."""
    if len(others) < 2:
        return others
    names = set(home.split("/"))
    distances = [len(names.symmetric_difference(other.split("/"))) for other in others]
    least = min(distances)
    return [other for other, far in zip(others, distances, strict=True) if far == least]

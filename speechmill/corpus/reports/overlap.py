"""What test shares with train: speakers, sentences, and the same recording under two names."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl

from speechmill.audio.reader import AudioError, AudioReader
from speechmill.corpus.cleaning.clean import EXAMPLE_CHARS, EXAMPLES
from speechmill.corpus.store import locate_audio

_MOST_COMPARED = 20_000  # Training clips that are decoded.
_RATE = 16_000
_PLACE = ("audio_offset", "audio_size", "start_s", "duration_s", "channel")


def find_overlap(parts: list[list[Path]], corpus: Path, root: Path | None) -> dict[str, Any]:
    """Reads test's rows, and then train's once for all. Audio is compared only with a `root`."""
    test = pl.concat(rows.drop("speaker", "transcript") for rows in _rows(parts, "test"))
    checks: dict[str, _SharedValues | _SharedAudio] = {
        "speakers": _SharedValues(test, "speaker"),
        "sentences": _SharedValues(test, "transcript"),
    }
    if root:
        checks["recordings"] = _SharedAudio(test, corpus, root)
    for train in _rows(parts, "train") if len(test) else ():
        for check in checks.values():
            check.add(train)
    return {name: check.report() for name, check in checks.items()}


class _SharedValues:
    """How many of test's distinct values train has too."""

    def __init__(self, test: pl.DataFrame, column: str) -> None:
        self._column, self._key = column, f"{column}_hash"
        self._in_test = self._unshared = test[self._key].drop_nulls().unique()
        self._examples: dict[str, None] = {}

    def add(self, train: pl.DataFrame) -> None:
        hits = train.select(self._column, self._key).filter(
            pl.col(self._key).is_in(self._in_test.implode())
        )
        self._unshared = self._unshared.filter(~self._unshared.is_in(hits[self._key].implode()))
        if len(self._examples) < EXAMPLES:
            found = hits[self._column].unique(maintain_order=True).head(EXAMPLES)
            self._examples |= dict.fromkeys(found.str.head(EXAMPLE_CHARS))

    def report(self) -> dict[str, Any]:
        return {
            "in_test": len(self._in_test),
            "shared": len(self._in_test) - len(self._unshared),
            "examples": list(self._examples)[:EXAMPLES],
        }


class _SharedAudio:
    """Test clips that are copies of a training clip, or decode to the same samples as one.

    Only clips of one length and one transcript are decoded.
    """

    def __init__(self, test: pl.DataFrame, corpus: Path, root: Path) -> None:
        self._test, self._corpus, self._root = test, corpus, root
        self._texts = test.select("text", "clip").unique()
        self._pairs, self._recoded, self._unchecked = dict[str, str](), test.clear(), 0

    def add(self, train: pl.DataFrame) -> None:
        train = train.select(self._test.columns)
        copies = train.join(self._test, "clip", "semi").unique("clip", keep="first")
        pairs = self._test.join(copies, "clip").select("sample_id", "sample_id_right")
        self._pairs = dict(pairs.rows()) | self._pairs
        others = train.join(self._texts, "text").filter(pl.col("clip") != pl.col("clip_right"))
        recoded = pl.concat([self._recoded, train.join(others, "sample_id", "semi")])
        self._unchecked += len(recoded[_MOST_COMPARED:])
        self._recoded = recoded[:_MOST_COMPARED]

    def report(self) -> dict[str, Any]:
        pairs, folders = self._pairs, (self._corpus, self._root)
        trained = {digest: name for name, digest in _digests(self._recoded, *folders)}
        for name, digest in _digests(self._test.join(self._recoded, "text", "semi"), *folders):
            if digest in trained:
                pairs.setdefault(name, trained[digest])
        return {
            "in_test": len(self._test),
            "shared": len(pairs),
            "examples": sorted(f"{a} = {b}"[:EXAMPLE_CHARS] for a, b in pairs.items())[:EXAMPLES],
            "unchecked": self._unchecked,
        }


def _rows(parts: list[list[Path]], split: str) -> Iterator[pl.DataFrame]:
    """With `clip` and `text`: hashes of the duration, together with the audio or the transcript."""
    length, speaker = pl.col("duration_s").round(4), pl.col("speaker")
    columns = ["sample_id", "speaker", "transcript", "audio_path", "audio_hash", *_PLACE]
    for part in parts:
        rows = pl.scan_parquet(part, glob=False, hive_partitioning=False)
        rows = rows.filter(split=split).select(columns)
        yield (
            rows.collect()
            .with_columns(
                speaker_hash=pl.when(speaker.is_not_null()).then(speaker.hash()),
                transcript_hash=pl.col("transcript").hash(),
                clip=pl.struct(length, "audio_hash", "start_s", "channel").hash(),
            )
            .with_columns(text=pl.struct(length, "transcript_hash").hash())
        )


def _digests(clips: pl.DataFrame, corpus: Path, root: Path) -> Iterator[tuple[str, bytes]]:
    """Of the samples of each clip that decodes."""
    clips = clips.sort("audio_path", "sample_id")
    locate = cache(lambda stored: locate_audio(stored, corpus, root))
    places = ((locate(path), *place) for path, *place in clips.select("audio_path", *_PLACE).rows())
    for name, read in zip(clips["sample_id"], AudioReader(_RATE).read_each(places), strict=True):
        with suppress(AudioError):
            yield name, hashlib.sha256(read().tobytes()).digest()

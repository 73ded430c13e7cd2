"""What test shares with train: speakers, sentences, and the same recording under two names."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from speechmill.audio.clip import OpenFile
from speechmill.audio.reader import AudioError, AudioReader
from speechmill.base.s3.client import client
from speechmill.base.s3.paths import in_bucket
from speechmill.base.s3.threads import begun
from speechmill.corpus.clean import EXAMPLE_CHARS, EXAMPLES
from speechmill.corpus.indexing.checks import read_checksums
from speechmill.corpus.parts import read_part
from speechmill.corpus.store import locate_audio

_MOST_COMPARED = 20_000  # Training clips that are read, of each of the two kinds.
_RATE = 16_000
_PLACE = ("audio_offset", "audio_size", "start_s", "duration_s", "channel")
_UNSUMMED = (pl.col("checksum") == 0) | pl.col("start_s").is_not_null()  # Loose files; segments.


def shared_values(parts: list[list[Path]], column: str) -> dict[str, Any]:
    """How many of test's distinct values train has too. Holds only the hashes of test's."""

    def values(part: list[Path], split: str) -> pl.Series:
        rows = read_part(part, [column, "split"])
        return rows.filter(split=split)[column].drop_nulls()

    hashes = [values(part, "test").hash().unique().to_numpy() for part in parts]
    in_test = np.unique(np.concatenate([np.empty(0, np.uint64), *hashes]))
    shared = np.zeros(len(in_test), bool)
    examples: dict[str, None] = {}
    for part in parts if len(in_test) else ():
        train = values(part, "train")
        keys = train.hash().to_numpy()
        at = np.searchsorted(in_test, keys) % len(in_test)
        hits = in_test[at] == keys
        shared[at[hits]] = True
        if len(examples) < EXAMPLES:
            found = train.filter(hits).unique(maintain_order=True).head(EXAMPLES)
            examples |= dict.fromkeys(found.str.head(EXAMPLE_CHARS))
    return {
        "in_test": len(in_test),
        "shared": int(shared.sum()),
        "examples": list(examples)[:EXAMPLES],
    }


def shared_audio(parts: list[list[Path]], corpus: Path, root: Path) -> dict[str, Any]:
    """Test clips that are copies of a training clip, or decode to the same samples as one.

    Only clips of one length are read: to compare bytes if they have the same size, and samples if
    they have another size and the same transcript.
    """
    test = pl.concat(_clips(parts, corpus, "test"))
    checksums, texts = test["checksum"].unique(), test.select("text", "size").unique()
    may_match = pl.col("checksum").is_in([0, *checksums]) | (0 in checksums)
    copies, recoded, unchecked = test.clear(), test.clear(), 0
    for train in _clips(parts, corpus, "train") if len(test) else ():
        copies = pl.concat([copies, train.filter(may_match).join(test, "size", "semi")])
        # Clips with one size and one checksum are copies of each other, so one stands for all.
        copies = copies.filter(pl.struct("size", "checksum").is_first_distinct() | _UNSUMMED)
        others = train.join(texts, "text").filter(pl.col("size") != pl.col("size_right"))
        recoded = pl.concat([recoded, train.join(others, "sample_id", "semi")])
        unchecked += len(copies[_MOST_COMPARED:]) + len(recoded[_MOST_COMPARED:])
        copies, recoded = copies[:_MOST_COMPARED], recoded[:_MOST_COMPARED]

    digests, pairs = _Digests(corpus, root), {}
    for train, key in ((copies, "size"), (recoded, "text")):
        trained = {digest: name for name, digest in digests.of(train, decode=key == "text")}
        for name, digest in digests.of(test.join(train, key, "semi"), decode=key == "text"):
            if digest in trained:
                pairs[name] = f"{name} = {trained[digest]}"[:EXAMPLE_CHARS]
    examples = sorted(pairs.values())[:EXAMPLES]
    return {
        "in_test": len(test),
        "shared": len(pairs),
        "examples": examples,
        "unchecked": unchecked,
    }


def _clips(parts: list[list[Path]], corpus: Path, split: str) -> Iterator[pl.DataFrame]:
    """With `size` and `text`: hashes of the duration, together with the size or the transcript."""
    checksums, length = read_checksums(corpus), pl.col("duration_s").round(4)
    for part in parts:
        rows = read_part(part)
        ours, checksums = checksums[: len(rows)], checksums[len(rows) :]
        yield (
            rows.with_columns(checksum=pl.Series(ours))
            .filter(split=split)
            .with_columns(
                size=pl.struct(length, "audio_size").hash(),
                text=pl.struct(length, "transcript").hash(),
            )
            .drop("transcript", "speaker", "language", "split")
        )


class _Digests:
    def __init__(self, corpus: Path, root: Path) -> None:
        self._locate = cache(lambda stored: locate_audio(stored, corpus, root))
        self._open, self._reader = lru_cache(64)(OpenFile), AudioReader(_RATE)

    def of(self, clips: pl.DataFrame, *, decode: bool) -> Iterator[tuple[str, bytes]]:
        clips = clips.sort("audio_path", "sample_id")
        digests = begun(
            partial(self._digest, decode),
            clips.iter_rows(named=True),
            lambda clip: in_bucket(clip["audio_path"]),
        )
        for name, digest in zip(clips["sample_id"], digests, strict=True):
            with suppress(AudioError, OSError):
                yield name, digest()

    def _digest(self, decode: bool, clip: dict[str, Any]) -> bytes:
        path, offset, size = self._locate(clip["audio_path"]), *map(clip.__getitem__, _PLACE[:2])
        # A segment or a channel is only a part of its bytes.
        if decode or clip["start_s"] is not None or clip.get("channel") is not None:
            data = self._reader.read(path, *map(clip.get, _PLACE)).tobytes()
        elif in_bucket(path):
            data = client().get(str(path), offset, size).data
        else:
            data = self._open(path).pread(size, offset)
        return hashlib.sha256(data).digest()

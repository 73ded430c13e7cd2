"""Precomputed features: raw shards of [frames, width] rows, and where each utterance's lie."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from speechmill.base.files import read_json, write_json

_FORMAT_VERSION = 1
# One for each row of the corpus. `frames` is 0 where there are no features.
PLACE = np.dtype([("shard", "<i4"), ("start", "<i8"), ("frames", "<i4")])


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06}.npy"


def write_index(folder: Path, places: np.ndarray) -> None:
    np.save(folder / "places.npy", places)
    write_json(folder / "features.json", {"format_version": _FORMAT_VERSION})


class FeatureShards:
    """Memory-mapped, so that the loader's workers share one copy."""

    def __init__(self, folder: Path, *, replace_audio: bool = False) -> None:
        """With `replace_audio`, a waveform cannot stand in for features that are missing."""
        folder, self.replace_audio = folder.absolute(), replace_audio
        read_json(folder / "features.json", format_version=_FORMAT_VERSION)
        self._places = np.load(folder / "places.npy", mmap_mode="r")
        self._shard = lru_cache(64)(lambda n: np.load(shard_path(folder, n), mmap_mode="r"))

    def read(self, row: int) -> np.ndarray | None:
        shard, start, frames = self._places[row].tolist()
        return np.array(self._shard(shard)[start : start + frames]) if frames else None

    def first(self) -> np.ndarray | None:
        return self.read(int((self._places["frames"] > 0).argmax()))

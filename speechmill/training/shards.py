"""One rank's files of a checkpoint, as `torch.distributed.checkpoint` reads it.

That library's own writer builds the file in memory while it holds Python's lock, which stops the
loop for seconds a gigabyte, and it opens a context on GPU 0 from any new thread.
"""

import json
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from speechmill.base.files import readable_like_folder, sha256_file
from speechmill.training.strategies import local

# One thread hashes about a gigabyte a second, so a large share goes into several files.
_FILE_BYTES, _WRITERS = 2 * 10**9, 4


class Shard:
    """A copy in host memory of this rank's share of the state."""

    def __init__(self, rank: int, ranks: int, file_bytes: int = _FILE_BYTES) -> None:
        self._rank, self._ranks, self._file_bytes = rank, ranks, file_bytes
        self._copies: dict[str, Tensor] = {}
        self._offsets: dict[str, list[int]] = {}

    def copy(self, tensors: Mapping[str, Tensor]) -> None:
        """Into the last copy's memory, since new pages cost more than filling them does."""
        earlier, self._copies, self._offsets = self._copies, {}, {}
        for name, part, offsets in self._share(tensors):
            room = earlier.pop(name, None)
            if room is None or room.shape != part.shape:
                room = torch.empty(part.shape, dtype=part.dtype, device="cpu")
            self._copies[name], self._offsets[name] = room.copy_(part), offsets

    def _share(self, tensors: Mapping[str, Any]) -> Iterator[tuple[str, Tensor, list[int]]]:
        """Its part of each sharded tensor, and an equal share of those that every rank has."""
        dealt = [0] * self._ranks
        for name, tensor in tensors.items():
            if hasattr(tensor, "to_local"):
                (chunk,) = tensor.__create_chunk_list__()
                if (part := local(tensor.detach())).numel():
                    yield name, part, list(chunk.offsets)
                continue
            writer = dealt.index(min(dealt))
            dealt[writer] += tensor.nbytes
            if writer == self._rank:
                yield name, tensor.detach(), [0] * tensor.ndim

    def write(self, folder: Path) -> dict[str, str]:
        """Each file's name and SHA-256. It leaves Python's lock free, and touches no GPU."""
        folder.mkdir(parents=True, exist_ok=True)
        parts: list[dict[str, Tensor]] = [{}]
        filled = 0
        for name, tensor in self._copies.items():
            if filled >= self._file_bytes:
                parts.append({})
                filled = 0
            parts[-1][name], filled = tensor, filled + tensor.nbytes
        names = [
            f"shard-{self._rank + 1:05}-model-{number:05}-of-{len(parts):05}.safetensors"
            for number in range(1, len(parts) + 1)
        ]
        with ThreadPoolExecutor(_WRITERS) as pool:
            hashes = pool.map(self._write_file, map(folder.joinpath, names), parts)
            return dict(zip(names, hashes, strict=True))

    def _write_file(self, file: Path, tensors: dict[str, Tensor]) -> str:
        places = {name: {"saved_offsets": self._offsets[name]} for name in tensors}
        save_file(tensors, file, {"DCP_SHARDING_INFO": json.dumps(places)})
        readable_like_folder(file)
        with file.open("rb") as written:
            os.fsync(written.fileno())
        return sha256_file(file)

"""The peers of `benchmarks.bucket`, set up as their docs advise. LitData's side runs this file."""

import io
import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import soundfile
import torch

BATCH = 32


def timed(batches: Callable[[], Iterable[torch.Tensor]]) -> tuple[int, float, float]:
    """The samples, wall seconds and CPU seconds of one epoch, with its start."""

    def cpu_s() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    wall, cpu = time.monotonic(), cpu_s()
    samples = sum(batch.numel() for batch in batches())
    return samples, time.monotonic() - wall, cpu_s() - cpu


def decoded(sample: dict[str, Any]) -> torch.Tensor:
    return torch.from_numpy(soundfile.read(io.BytesIO(sample["flac"]), dtype="float32")[0])


def with_webdataset(urls: list[str], workers: int) -> Iterable[torch.Tensor]:
    import webdataset

    samples = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000).map(decoded)
    return webdataset.WebLoader(samples, batch_size=BATCH, num_workers=workers)


def convert_for_litdata(clips: Path, count: str, out: str) -> None:
    from litdata.streaming.cache import Cache

    distinct = [file.read_bytes() for file in sorted(Path(clips).iterdir())]
    writer = Cache(out, chunk_bytes="64MB")
    for number in range(int(count)):
        writer[number] = {"flac": distinct[number % len(distinct)], "text": "some words"}
    writer.done()
    writer.merge()


def time_litdata(url: str, cache: str, workers: str) -> None:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no setting for plain HTTP.
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    options |= {n: os.environ[n.upper()] for n in ("aws_access_key_id", "aws_secret_access_key")}

    def batches() -> Iterable[torch.Tensor]:
        samples = StreamingDataset(
            url, cache_dir=cache, shuffle=True, transform=decoded, storage_options=options
        )
        return StreamingDataLoader(samples, batch_size=BATCH, num_workers=int(workers))

    print(json.dumps(timed(batches)))


if __name__ == "__main__":
    {"convert": convert_for_litdata, "time": time_litdata}[sys.argv[1]](*sys.argv[2:])

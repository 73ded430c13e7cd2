"""Seconds of FLAC that one rank's loader gets from a slow bucket, beside WebDataset and LitData.

Each side reads one epoch of 7 s clips, with nothing cached, through a proxy that adds 50 ms to each
request and fails 1% of them. LitData runs with the Python of an environment that has it.
"""

import argparse
import io
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks import bucket_peers
from benchmarks.bucket_peers import BATCH, timed, with_webdataset
from benchmarks.load import RATE, speech
from benchmarks.measure import print_table
from benchmarks.slow_bucket import BUCKET, KEY_ID, SECRET, SlowBucket, slow_bucket
from speechmill.audio import tar
from speechmill.batching.loader import Batch, Batches, Example, Request, load
from speechmill.corpus.check import check
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.store import Corpus

CLIP_S, SHARD_CLIPS, EPOCH = 7, 500, 75_000_000
DOLLARS_PER_MILLION_READS = 0.36  # R2's class B operations. It does not charge for the bytes.


def seven_second_clips() -> list[bytes]:
    samples = np.concatenate([soundfile.read(io.BytesIO(c), dtype="int16")[0] for c in speech()])
    clips = []
    for start in range(0, len(samples) - CLIP_S * RATE, CLIP_S * RATE):
        soundfile.write(file := io.BytesIO(), samples[start:][: CLIP_S * RATE], RATE, format="FLAC")
        clips.append(file.getvalue())
    return clips


def upload_shards(bucket: SlowBucket, clips: list[bytes], count: int) -> list[str]:
    keys = [f"shards/{number:04}.tar" for number in range(count // SHARD_CLIPS)]
    for first, key in zip(range(0, count, SHARD_CLIPS), keys, strict=True):
        shard = io.BytesIO()
        for number in range(first, first + SHARD_CLIPS):
            tar.write_member(shard, f"{number:07}.flac", clips[number % len(clips)])
            tar.write_member(shard, f"{number:07}.txt", b"some words")
        bucket.direct.put_object(Bucket=BUCKET, Key=key, Body=shard.getvalue() + tar.END_OF_ARCHIVE)
    return keys


def index(folder: Path) -> Corpus:
    source = {"path": f"s3://{BUCKET}/shards/*.tar", "language": "en", "split": "train"}
    check(CorpusSettings(sources=[source], workers=1), folder, folder / "corpus")
    return Corpus.open(folder / "corpus", root=folder, cache=folder / "cache")


def with_speechmill(corpus: Corpus, workers: int) -> Iterable[torch.Tensor]:
    def collate(examples: Sequence[Example], _: object) -> Batch:
        return Batch({"audio": torch.stack([torch.from_numpy(e.audio) for e in examples])}, {})

    rows = np.random.default_rng(0).permutation(len(corpus))
    requests = [Request(rows[at : at + BATCH], 0) for at in range(0, len(rows), BATCH)]
    loaded = load(Batches(corpus, collate, RATE), requests, workers=workers, pin=False)
    return (micro.batch.tensors["audio"] for micro in loaded)


def litdata_side(
    python: Path, bucket: SlowBucket, clips: list[bytes], count: int, workers: int, folder: Path
) -> Callable[[], tuple[int, float, float]]:
    env = {"AWS_ENDPOINT_URL": bucket.endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
    env |= {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "LITDATA_DISABLE_VERSION_CHECK": "1"}

    def run(*words: object) -> str:
        command = [python, "-P", bucket_peers.__file__, *map(str, words)]
        return subprocess.check_output(command, env=os.environ | env, text=True)

    (folder / "clips").mkdir()
    for number, clip in enumerate(clips):
        (folder / "clips" / f"{number:04}").write_bytes(clip)
    run("convert", folder / "clips", count, folder / "litdata")
    for file in (folder / "litdata").iterdir():
        bucket.direct.put_object(Bucket=BUCKET, Key=f"litdata/{file.name}", Body=file.read_bytes())
    words = "time", f"s3://{BUCKET}/litdata", folder / "litdata-cache", workers
    return lambda: json.loads(run(*words).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minio", type=Path, default=Path(".venv/minio/bin/minio"))
    parser.add_argument("--litdata", type=Path, help="A Python that has LitData.")
    parser.add_argument("--shards", type=int, default=8, help=f"Of {SHARD_CLIPS} clips each.")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--alone", action="store_true", help="Without the peers.")
    options = parser.parse_args()
    clips, count, workers = seven_second_clips(), options.shards * SHARD_CLIPS, options.workers
    with (
        tempfile.TemporaryDirectory() as scratch,
        slow_bucket(options.minio, folder := Path(scratch), 0.05, 0.01) as bucket,
    ):
        os.environ.update(R2_ENDPOINT_URL=bucket.endpoint, SPEECHMILL_BUCKET_KEYS="r2")
        os.environ.update(R2_ACCESS_KEY_ID=KEY_ID, R2_SECRET_ACCESS_KEY=SECRET)
        os.environ["SPEECHMILL_BUCKET_CACHE"] = ""
        urls = list(map(bucket.signed_url, upload_shards(bucket, clips, count)))
        corpus = index(folder)
        print(f"Cleaning and indexing {count:,} clips took {bucket.requests.value:,} requests.\n")
        sides = {
            f"Speechmill, {n} workers": partial(timed, partial(with_speechmill, corpus, n))
            for n in (0, workers)
        }
        if not options.alone:
            sides["WebDataset"] = partial(timed, partial(with_webdataset, urls, workers))
        if options.litdata and not options.alone:
            sides["LitData"] = litdata_side(options.litdata, bucket, clips, count, workers, folder)
        rows = []
        for name, side in sides.items():
            bucket.requests.value = 0
            samples, wall_s, cpu_s = side()
            if samples != count * CLIP_S * RATE:
                raise SystemExit(f"{name} gave {samples:,} samples, and not those of every clip.")
            seconds, requests = samples / RATE, bucket.requests.value * EPOCH / count
            dollars = requests / 1e6 * DOLLARS_PER_MILLION_READS
            figures = (f"{x:,.0f}" for x in (seconds / wall_s, seconds / cpu_s, requests))
            rows.append([name, *figures, f"${dollars:.2f}"])
            print(*rows[-1], sep="  ", flush=True)
    header = ["Loader", "Audio s per s", "Audio s per CPU s", "Requests for 75 million", "On R2"]
    print_table(header, rows)
    print(f"\nLoad average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()

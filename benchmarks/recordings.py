"""Long recordings beside their separate clips, and beside faster-whisper's batched pipeline.

`python -m benchmarks.recordings openai/whisper-tiny $SPEECHMILL_TEST_DATA` joins the clips of
`librispeech/` into recordings, in a random order and at random levels, with noise under some and
with pauses, noise or music between them. `--peer` is the Whisper that faster-whisper runs,
which may be converted already.
"""

import argparse
import csv
import os
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from benchmarks.measure import cpu_seconds, print_table
from speechmill.api import load, score
from speechmill.audio.reader import read_file
from speechmill.conversion.convert import convert_model
from speechmill.modeling.opening import open_model
from speechmill.runtimes.converted import is_converted

RATE = 16_000
GAINS_DB = (0, 0, 0, -10, -20, -30)
PAUSES_S = (0.2, 0.2, 0.5, 0.5, 1.0, 2.0, 6.0)
NOISY_SHARE, NOISE_DB, INTERLUDE_SHARE = 0.3, -15, 0.15


class Clip(NamedTuple):
    text: str
    clean: np.ndarray
    changed: np.ndarray  # As it is in its recording.


def music(seconds: float, random: np.random.Generator) -> np.ndarray:
    """Plucked chords with overtones, three a second."""
    times = np.arange(RATE // 3) / RATE
    roots = 165 * 2 ** (random.integers(0, 15, (int(3 * seconds), 1)) / 12)
    tones = [(ratio * overtone, 1 / overtone) for ratio in (1, 1.26, 1.5) for overtone in (1, 2, 3)]
    chords = sum(level * np.sin(2 * np.pi * roots * ratio * times) for ratio, level in tones)
    return np.ravel(0.08 * chords * np.exp(-4 * times))


def read_clips(data: Path, noises: list[np.ndarray], random: np.random.Generator) -> list[Clip]:
    with (data / "librispeech/transcripts.tsv").open(encoding="utf-8") as file:
        rows = [*csv.DictReader(file, delimiter="\t")]
    clips = []
    for at in random.permutation(len(rows)):
        changed = clean = read_file(data / "librispeech" / rows[at]["path"], RATE)
        if random.random() < NOISY_SHARE:
            noise = np.resize(noises[random.integers(len(noises))], len(clean))
            changed = clean + noise * clean.std() / max(noise.std(), 1e-4) * 10 ** (NOISE_DB / 20)
        changed = changed * 10 ** (random.choice(GAINS_DB) / 20)
        clips.append(Clip(rows[at]["text"], clean, changed.astype(np.float32)))
    return clips


def join(clips: list[Clip], noises: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
    parts = [music(10, random)]
    for clip in clips:
        parts += [clip.changed, random.normal(0, 1e-4, int(RATE * random.choice(PAUSES_S)))]
        if random.random() < INTERLUDE_SHARE:
            noise = 0.3 * noises[random.integers(len(noises))]
            parts.append(noise if random.random() < 0.5 else music(random.uniform(4, 20), random))
    return np.concatenate(parts)


def faster_whisper(folder: Path, **options: Any) -> Callable[[list[Path]], list[str]]:
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    model = WhisperModel(str(folder), "cpu", compute_type="float32", cpu_threads=threads)
    pipeline = BatchedInferencePipeline(model)

    def text(path: Path) -> str:
        segments, _ = pipeline.transcribe(str(path), language="en", vad_filter=True, **options)
        return " ".join(segment.text.strip() for segment in segments)

    return lambda paths: [*map(text, paths)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", default="openai/whisper-tiny")
    parser.add_argument("--recordings", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, nargs="+", help="Only these, counted from 0.")
    args = parser.parse_args()

    random = np.random.default_rng(args.seed)
    noises = [read_file(path, RATE) for path in sorted(args.data.glob("noise/*.ogg"))]
    clips = read_clips(args.data, noises, random)
    groups = [clips[first :: args.recordings] for first in range(args.recordings)]
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{number}.flac") for number in range(len(groups))]
        for path, group in zip(paths, groups, strict=True):
            soundfile.write(path, join(group, noises, random).clip(-1, 1), RATE)
        seconds = sum(soundfile.info(path).duration for path in paths)
        print(f"{len(clips)} clips, in {len(paths)} recordings of {seconds:.0f} s in all")

        @cache
        def converted() -> Path:
            if is_converted(Path(args.peer)):
                return Path(args.peer)
            convert_model(open_model(args.peer), "ct2", Path(scratch, "ct2"), None, 1.0)
            return Path(scratch, "ct2")

        def ours(model: str | Path) -> Callable[[Any], list[str]]:
            return partial(load(model, device="cpu").transcribe, language="en")

        model = cache(partial(ours, args.model))
        texts = [clip.text for clip in clips]
        long = paths, [" ".join(clip.text for clip in group) for group in groups]
        sides: dict[str, tuple[Callable[[], Any], tuple[list[Any], list[str]]]] = {
            "Separate clips, as published": (model, ([c.clean for c in clips], texts)),
            "Separate clips, as in the recordings": (model, ([c.changed for c in clips], texts)),
            "Recordings": (model, long),
            "Recordings, the peer's converted model": (lambda: ours(converted()), long),
            "faster-whisper, greedy": (lambda: faster_whisper(converted(), beam_size=1), long),
            "faster-whisper, its default 5 beams": (lambda: faster_whisper(converted()), long),
        }
        listed = [*sides.items()]
        chosen = [listed[number] for number in args.rows or range(len(listed))]
        rows = [(name, *measure(opened(), *given)) for name, (opened, given) in chosen]
    print_table(["Input", "WER", "CPU seconds"], rows)


def measure(transcribe: Callable[[Any], list[str]], audio: Any, texts: list[str]) -> list[str]:
    """Loading the model is not timed. Reading the files and detecting the speech are."""
    found: list[str] = []
    seconds = cpu_seconds(lambda: found.extend(transcribe(audio)), repeats=1)
    figures = [f"{score(texts, found, 'en').wer:.1%}", f"{seconds:.1f}"]
    print(*figures, flush=True)
    return figures


if __name__ == "__main__":
    main()

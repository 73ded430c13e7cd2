"""A `whisper` export in stock long-form decoding, beside its WER on the separate clips.

`python -m benchmarks.long_form PROJECT` takes a project that `benchmarks.real_speech whisper` kept.
It joins runs of its test clips into recordings of five minutes, with pauses of up to a second.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.measure import print_table
from benchmarks.real_speech import NAME, open_corpus
from speechmill.api import load, score
from speechmill.audio.reader import AudioReader
from speechmill.conversion.convert import convert_model
from speechmill.corpus.store import Utterance
from speechmill.modeling.opening import open_model

RATE, RECORDING_S = 16_000, 300


def join(
    utterances: list[Utterance], random: np.random.Generator
) -> tuple[list[np.ndarray], np.ndarray]:
    """The first clips, and the recording that they fill."""
    reader, clips, parts = AudioReader(RATE), [], []
    for utterance in utterances:
        clips.append(reader.read(*utterance.clip))
        parts += [clips[-1], random.normal(0, 1e-4, random.integers(RATE)).astype(np.float32)]
        if sum(map(len, parts)) >= RECORDING_S * RATE:
            break
    return clips, np.concatenate(parts)


def in_transformers(export: Path, recordings: list[np.ndarray]) -> list[str]:
    from transformers import pipeline

    asr = pipeline("automatic-speech-recognition", str(export), device="cpu")
    return [asr(recording, return_timestamps=True)["text"] for recording in recordings]


def in_faster_whisper(export: Path, recordings: list[np.ndarray]) -> list[str]:
    from faster_whisper import WhisperModel

    texts, threads = [], int(os.environ.get("OMP_NUM_THREADS", 0))
    with tempfile.TemporaryDirectory() as scratch:
        folder, file = Path(scratch, "ct2"), Path(scratch, "recording.wav")
        convert_model(open_model(export), "ct2", folder, None, 1.0)
        model = WhisperModel(str(folder), "cpu", cpu_threads=threads)
        for recording in recordings:
            soundfile.write(file, recording.clip(-1, 1), RATE)
            texts.append("".join(segment.text for segment in model.transcribe(str(file))[0]))
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument("--recordings", type=int, default=2)
    parser.add_argument("--split", default="test")
    args = parser.parse_args()

    corpus, export = open_corpus(args.project), args.project / "data/models" / NAME
    runs = [*map(corpus.utterances, np.array_split(corpus.rows(args.split), args.recordings))]
    random, language = np.random.default_rng(0), runs[0][0].language
    clips, recordings = map(list, zip(*(join(run, random) for run in runs), strict=True))
    said = [" ".join(u.transcript for u in r[: len(c)]) for r, c in zip(runs, clips, strict=True)]
    print(f"{sum(map(len, clips))} clips, {len(' '.join(said).split())} words")

    model, rows = load(export, device="cpu"), []
    ways = {
        "The separate clips": lambda: [" ".join(model.transcribe(c, language)) for c in clips],
        "`pipeline(return_timestamps=True)`": lambda: in_transformers(export, recordings),
        "faster-whisper's defaults": lambda: in_faster_whisper(export, recordings),
    }
    for name, transcribe in ways.items():
        texts = transcribe()
        each = (f"{score([a], [b], language).wer:.1%}" for a, b in zip(said, texts, strict=True))
        rows.append([name, f"{score(said, texts, language).wer:.1%}", ", ".join(each)])
        print(*rows[-1], flush=True)
    print_table(["Input", "WER", "By recording"], rows)


if __name__ == "__main__":
    main()

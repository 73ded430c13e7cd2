"""`speechmill evaluate` with the released Parakeet and its int8 form, beside their stock runtimes.

`python -m benchmarks.parakeet $SPEECHMILL_TEST_DATA/librispeech`. Each side is a whole process on
one thread, start-up included, with greedy search. sherpa-onnx runs the graphs that `convert` wrote.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.converted_speed import run, saved_clips
from benchmarks.measure import cpu_seconds, print_table
from speechmill.evaluation.scoring import score
from speechmill.modeling.pretrained import fetch_pretrained

TRANSFORMERS = """
import sys, soundfile
from transformers import AutoModelForTDT, AutoProcessor
folder, *files = sys.argv[1:]
model, processor = AutoModelForTDT.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
for at in range(0, len(files), 8):
    clips = [soundfile.read(file, dtype="float32")[0] for file in files[at : at + 8]]
    written = model.generate(**processor(clips, sampling_rate=16_000)).sequences
    for file, text in zip(files[at:], processor.decode(written, skip_special_tokens=True)):
        print(file, text, sep="\\t")
"""
SHERPA = """
import sys, soundfile
from sherpa_onnx import OfflineRecognizer
folder, *files = sys.argv[1:]
names = "encoder.onnx", "decoder.onnx", "joiner.onnx", "tokens.txt"
paths = [f"{folder}/{name}" for name in names]
model = OfflineRecognizer.from_transducer(*paths, model_type="nemo_transducer")
for file in files:
    stream = model.create_stream()
    stream.accept_waveform(16_000, soundfile.read(file, dtype="float32")[0])
    model.decode_stream(stream)
    print(file, stream.result.text, sep="\\t")
"""


def speechmill(*words: object) -> float:
    command = [sys.executable, "-m", "speechmill", *map(str, words)]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    return cpu_seconds(lambda: subprocess.run(command, env=env, check=True), repeats=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="in one language")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3")
    parser.add_argument("--language", default="en")
    parser.add_argument("--max-samples", type=int)
    parser.add_argument("--keep", type=Path, help="a folder for the converted model")
    args = parser.parse_args()
    model, language = fetch_pretrained(args.model), ["--language", args.language]
    with (
        tempfile.TemporaryDirectory() as scratch,
        saved_clips(args.source, args.language, args.max_samples, Path(scratch)) as (rows, files),
    ):
        texts, source = [row.transcript for row in rows], Path(scratch, "clips.parquet")
        pl.DataFrame({"id": files, "path": files, "text": texts}).write_parquet(source)

        def evaluate(folder: Path) -> tuple[float, list[str]]:
            out = Path(scratch, f"scores-{folder.name}")
            seconds = speechmill("evaluate", folder, source, *language, "--out", out)
            written = pl.read_parquet(out / "utterances.parquet").sort("sample_id")
            return seconds, written["hypothesis"].to_list()

        if not (int8 := (args.keep or Path(scratch)) / "onnx-int8").exists():
            check = ["--check", source, *language, "--max-samples", 1]
            took_s = speechmill("convert", model, "--to", "onnx-int8", *check, "--out", int8)
            print(f"Converting and checking took {took_s:.0f} CPU seconds.")
        found = {
            "`evaluate`, int8": evaluate(int8),
            "sherpa-onnx, int8": run(["-c", SHERPA, int8, *files], files),
            "`evaluate`": evaluate(model),
            "transformers, batches of 8": run(["-c", TRANSFORMERS, model, *files], files),
        }
    table, (stock_s, stock) = [], found["transformers, batches of 8"]
    for name, (seconds, written) in reversed(found.items()):
        wer = score(texts, written, [args.language] * len(texts))["wer"]
        same = sum(a.split() == b.split() for a, b in zip(stock, written, strict=True))
        table.append([name, f"{seconds:.0f}", f"{stock_s / seconds:.2f}x", f"{wer:.2%}", same])
    print(f"\n{len(rows)} clips, {sum(row.duration_s for row in rows):.0f} s of audio.\n")
    print_table(["Side", "CPU seconds", "Speed", "WER", "Texts equal to transformers'"], table)


if __name__ == "__main__":
    main()

"""`speechmill transcribe` with a converted Whisper, against `pipeline` and faster-whisper's loop.

`python -m benchmarks.converted_speed openai/whisper-tiny $SPEECHMILL_TEST_DATA/librispeech`
writes that source's test clips to a folder, and transcribes it. Each side is a whole process on one
thread, start-up included, with greedy search.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import soundfile

from benchmarks.measure import cpu_seconds, print_table
from speechmill.audio.reader import AudioReader
from speechmill.cli.options import corpus_settings
from speechmill.conversion.convert import convert_model
from speechmill.corpus.extra_sets import open_test_rows
from speechmill.corpus.store import Utterance
from speechmill.evaluation.scoring import count_errors, score
from speechmill.modeling.opening import open_model
from speechmill.modeling.pretrained import fetch_pretrained

PIPELINE = """
import sys, soundfile
from transformers import pipeline
folder, language, *files = sys.argv[1:]
asr = pipeline("automatic-speech-recognition", folder)
options = {"language": f"<|{language}|>", "num_beams": 1}
for file in files:
    waveform = soundfile.read(file, dtype="float32")[0]
    print(file, asr(waveform, generate_kwargs=options)["text"], sep="\\t")
"""
FASTER_WHISPER = """
import sys
from faster_whisper import WhisperModel
folder, language, *files = sys.argv[1:]
model = WhisperModel(folder)
for file in files:
    segments, _ = model.transcribe(
        file, language, beam_size=1, temperature=0, without_timestamps=True
    )
    print(file, "".join(segment.text for segment in segments), sep="\\t")
"""


def run(command: list[object], files: list[str]) -> tuple[float, list[str]]:
    lines: list[str] = []

    def job() -> None:
        words = [sys.executable, *map(str, command)]
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        lines.extend(subprocess.check_output(words, env=env, text=True).splitlines())

    seconds = cpu_seconds(job, repeats=1)
    texts = dict(line.split("\t", 1) for line in lines)
    return seconds, [texts[file] for file in files]


@contextmanager
def saved_clips(
    source: str, language: str, most: int | None, scratch: Path
) -> Iterator[tuple[Sequence[Utterance], list[str]]]:
    """The source's test rows, and a WAV file of each."""
    settings = corpus_settings(source, language, setting=["dev_share=0", "test_share=0"])
    with open_test_rows(settings, "source", Path(), scratch, most) as rows:
        (clips := scratch / "clips").mkdir()
        files = [str(clips / f"{at:06}.wav") for at in range(len(rows))]
        for file, row in zip(files, rows, strict=True):
            soundfile.write(file, AudioReader(16_000).read(*row.clip), 16_000)
        yield rows, files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", help="in one language")
    parser.add_argument("--language", default="en")
    parser.add_argument("--max-samples", type=int)
    parser.add_argument("--short-window", action="store_true", help="adds rows with it")
    parser.add_argument("--keep", type=Path, help="a folder for the converted models")
    parser.add_argument("--only", default="", help="the rows that have this in their name")
    args = parser.parse_args()
    model, language = fetch_pretrained(args.model), args.language
    with (
        tempfile.TemporaryDirectory() as scratch,
        saved_clips(args.source, language, args.max_samples, Path(scratch)) as (rows, files),
    ):
        clips = Path(files[0]).parent
        sides = {"pipeline": ["-c", PIPELINE, model, language, *files]}
        for form in ("ct2", "ct2-int8"):
            if not (folder := (args.keep or Path(scratch)) / form).exists():
                convert_model(open_model(model), form, folder, rows[:1], limit=1)
            sides[f"faster-whisper, {form}"] = ["-c", FASTER_WHISPER, folder, language, *files]
            ours = ["-m", "speechmill", "transcribe", folder, clips, "--language", language]
            sides[f"speechmill, {form}"] = ours
            if args.short_window:
                if not (short := folder.with_name(f"{form}-short")).exists():
                    convert_model(open_model(model), form, short, rows[:1], 1, short_window=True)
                sides[f"speechmill, {form}, short window"] = [*ours[:3], short, *ours[4:]]
        found = {name: run(command, files) for name, command in sides.items() if args.only in name}
    table, (first_s, first) = [], next(iter(found.values()))
    for name, (seconds, texts) in found.items():
        scores = score([row.transcript for row in rows], texts, [language] * len(texts))
        rates = scores["wer"], scores["cer"], count_errors(first, texts).summary()["cer"]
        speed = f"{first_s / seconds:.2f}x"
        table.append([name, f"{seconds:.1f}", speed, *(f"{rate:.1%}" for rate in rates)])
    print(f"{len(rows)} clips, {sum(row.duration_s for row in rows):.0f} s of audio.\n")
    print_table(["Side", "CPU seconds", "Speed", "WER", "CER", "Characters changed"], table)


if __name__ == "__main__":
    main()

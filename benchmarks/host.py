"""`speechmill host` beside offline `transcribe` and a plain server, and its memory over time.

`python -m benchmarks.host openai/whisper-tiny $SPEECHMILL_TEST_DATA/librispeech` converts the model
to int8, and 16 clients send that folder's clips. The plain server is FastAPI around the converted
folder's stock `transcribe.py`, with one request in the model at a time. Every side computes on one
thread, with greedy search, after a first clip that is not timed.

For memory, the same model writes two tokens for the loudest 0.2 to 0.4 s of a clip, with a short
window, so that thousands of requests cost little.
"""

import argparse
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import psutil
import soundfile

from benchmarks.measure import print_table
from speechmill.audio.folders import audio_under
from speechmill.audio.reader import read_file
from speechmill.conversion.convert import convert_model
from speechmill.evaluation.scoring import count_errors
from speechmill.inference.blocks import whole_file
from speechmill.inference.transcript_files import transcripts_of
from speechmill.modeling.opening import open_model
from speechmill.runtimes.converted import Converted

PLAIN = """
import runpy, socket, sys, threading
import fastapi, soundfile, uvicorn
call = runpy.run_path(sys.argv[1] + "/transcribe.py")["transcribe"]
app, one_at_a_time = fastapi.FastAPI(), threading.Lock()

@app.post("/v1/audio/transcriptions")
def transcribe(file: fastapi.UploadFile, language: str = fastapi.Form()):
    waveform = soundfile.read(file.file, dtype="float32")[0]
    with one_at_a_time:
        return {"text": call(waveform, language)}

listener = socket.socket(proto=socket.IPPROTO_TCP)
listener.bind(("127.0.0.1", 0))
listener.listen()
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=75)).run([listener])
"""
HOST = ["-m", "speechmill", "host", "--port", "0"]
Send = Callable[[Sequence[bytes]], list[tuple[str, float]]]


@contextmanager
def server(words: list[object], language: str, clients: int) -> Iterator[tuple[psutil.Popen, Send]]:
    """Its process, and a function that gives each clip's text and latency."""
    command, pipe = [sys.executable, *map(str, words)], subprocess.PIPE
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=pipe, stderr=log, text=True)
        try:
            if not (url := re.search(r"http://\S+", process.stdout.readline())):
                log.seek(0)
                sys.exit(log.read())
            with (
                httpx.Client(base_url=url[0], timeout=None, trust_env=False) as http,
                ThreadPoolExecutor(clients) as pool,
            ):

                def ask(clip: bytes) -> tuple[str, float]:
                    started = time.perf_counter()
                    form = {"files": {"file": clip}, "data": {"language": language}}
                    answer = http.post("/v1/audio/transcriptions", **form).raise_for_status()
                    return answer.json()["text"], time.perf_counter() - started

                yield process, lambda clips: [*pool.map(ask, clips)]
        finally:
            process.terminate()
            process.wait()


@contextmanager
def timed(process: psutil.Process) -> Iterator[np.ndarray]:
    """Gives the wall and the CPU seconds, once the block has ended."""

    def now() -> np.ndarray:
        return np.array([time.perf_counter(), sum(process.cpu_times()[:2])])

    seconds = -now()
    yield seconds
    seconds += now()


def as_wav(waveform: np.ndarray) -> bytes:
    soundfile.write(file := io.BytesIO(), waveform, 16_000, format="WAV")
    return file.getvalue()


def compare(folder: Path, files: list[Path], language: str, clients: int) -> None:
    model, clips = open_model(folder).recogniser("cpu"), [file.read_bytes() for file in files]
    list(transcripts_of(model, files[:1], language))
    with timed(psutil.Process()) as offline:
        texts = [transcript.text for _, transcript in transcripts_of(model, files, language)]

    def row(name: str, seconds: np.ndarray, *more: str) -> list[str]:
        rates = f"{len(files) / seconds[0]:.2f}", f"{1000 * seconds[1] / len(files):.0f}"
        return [name, *rates, *(f"{share:.0%}" for share in offline / seconds), *more]

    rows = [row("Offline `transcribe`", offline, "", "", "")]
    for name, words in (("`host`", HOST), ("A plain server", ["-c", PLAIN])):
        with server([*words, folder], language, clients) as (process, send):
            send(clips[:1])
            with timed(process) as seconds:
                heard, latencies = zip(*send(clips), strict=True)
        spread = (f"{s:.2f}" for s in np.percentile(latencies, [50, 95]))
        changed = count_errors(texts, heard).summary()["cer"]
        rows.append(row(name, seconds, *spread, f"{changed:.1%}"))
    header = ["Side", "Requests a second", "CPU ms a request", "Throughput", "By CPU time"]
    print_table([*header, "Median latency, s", "95th percentile, s", "Characters changed"], rows)


def watch_memory(folder: Path, clips: list[bytes], language: str, clients: int) -> None:
    rows, step = [], len(clips) // 5
    with server([*HOST, folder], language, clients) as (process, send):
        for stop in range(step, len(clips) + 1, step):
            with timed(process) as seconds:
                send(clips[stop - step : stop])
            wall_ms, cpu_ms = (f"{value:.1f}" for value in 1000 * seconds / step)
            megabytes = f"{process.memory_info().rss / 1e6:.1f}"
            rows.append([f"{stop:,}", megabytes, process.num_fds(), wall_ms, cpu_ms])
    print_table(["Requests", "Resident MB", "Open files", "ms a request", "CPU ms a request"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Whisper")
    parser.add_argument("source", type=Path, help="a folder of clips in one language")
    parser.add_argument("--language", default="en")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--max-samples", type=int, default=32, help="for throughput; 0 skips it")
    parser.add_argument("--requests", type=int, default=5000, help="for memory; 0 skips it")
    parser.add_argument("--keep", type=Path, help="a folder for the converted model")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    sources = [args.source / name for name in audio_under(args.source)]
    waveforms = [read_file(file, 16_000) for file in sources]
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder := (args.keep or Path(scratch)) / "ct2-int8").exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            row = replace(whole_file(sources[0], args.language), transcript="any")
            convert_model(open_model(args.model), "ct2-int8", folder, [row], limit=100)
        if chosen := waveforms[: args.max_samples]:
            files = [Path(scratch, f"{at}.wav") for at in range(len(chosen))]
            for file, waveform in zip(files, chosen, strict=True):
                file.write_bytes(as_wav(waveform))
            print(f"{len(files)} clips, {sum(map(len, chosen)) / 16_000:.0f} s of audio.\n")
            compare(folder, files, args.language, args.clients)
            print()
        if args.requests:
            short, about = shutil.copytree(folder, Path(scratch, "short")), Converted.load(folder)
            brief = {"short_window": True, "max_tokens": 2}
            replace(about, settings=about.settings | brief).save(short)
            random, clips = np.random.default_rng(0), []
            for at in range(args.requests):
                waveform, size = waveforms[at % len(waveforms)], random.integers(3200, 6400)
                clips.append(as_wav(waveform[max(np.abs(waveform).argmax() - 800, 0) :][:size]))
            watch_memory(short, clips, args.language, args.clients)


if __name__ == "__main__":
    main()

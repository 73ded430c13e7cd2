"""A converted `diffusion` voice beside Piper's, on the same sentences: speed, WER and quality.

`python -m benchmarks.voice data/models/voice $SPEECHMILL_TEST_DATA/kathleen` needs
`pip install piper-tts`. It converts the export, and both voices say each test sentence of the
source once, from text to samples, in ONNX Runtime on one thread.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
import soxr
from huggingface_hub import hf_hub_download

from benchmarks.measure import cpu_seconds, print_table
from speechmill.cli.options import corpus_settings
from speechmill.conversion.convert import convert_model, describe
from speechmill.corpus.extra_sets import open_test_rows
from speechmill.evaluation.scoring import score
from speechmill.evaluation.synthesis.quality import predict_quality
from speechmill.evaluation.synthesis.roundtrip import say
from speechmill.modeling.opening import open_model
from speechmill.modeling.recogniser import Recogniser
from speechmill.runtimes.converted import open_session

PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
Side = tuple[Callable[[str], np.ndarray], int]  # What says a text, and its sample rate.


def ours(folder: Path) -> Side:
    voice = open_model(folder).network("cpu")
    return lambda text: say(voice, text, "en", voice.sampling, 0), voice.sample_rate


def piper() -> Side:
    from piper import PiperVoice

    model, config = (hf_hub_download("rhasspy/piper-voices", PIPER + end) for end in ("", ".json"))
    voice = PiperVoice.load(model, config)
    voice.session = open_session(Path(model), None)  # Its own would take every core.

    def speak(text: str) -> np.ndarray:
        return np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)])

    return speak, voice.config.sample_rate


def measure(side: Side, texts: list[str], judge: Recogniser) -> list[str]:
    speak, rate = side
    speak(texts[0])  # The first call also loads a dictionary.
    said: list[np.ndarray] = []
    seconds = cpu_seconds(lambda: said.extend(map(speak, texts)), repeats=1)
    languages = ["en"] * len(texts)
    heard = judge.transcribe([soxr.resample(x, rate, judge.sample_rate) for x in said], languages)
    return [
        f"{sum(map(len, said)) / rate / seconds:.1f}",
        f"{score(texts, [found.text for found in heard], languages)['wer']:.1%}",
        f"{fmean(predict_quality(waveform, rate) for waveform in said):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("source")
    parser.add_argument("--judge", default="openai/whisper-base")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        settings = corpus_settings(args.source, "en", None, None, None, None)
        with open_test_rows(settings, args.source, Path(), Path(scratch), None) as rows:
            texts = [*dict.fromkeys(row.transcript for row in rows)]
        converted = Path(scratch, "onnx")
        about = convert_model(open_model(args.export), "onnx", converted, None, 0.01)
        print(*describe(about), "", sep="\n")
        sides = {"`diffusion`, converted": ours(converted), "Piper": piper()}
        judge = open_model(args.judge).recogniser()
        table = [[name, *measure(side, texts, judge)] for name, side in sides.items()]
    print_table([f"On {len(texts)} sentences", "Times real time", "WER", "Quality"], table)


if __name__ == "__main__":
    main()

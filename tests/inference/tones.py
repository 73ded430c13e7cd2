"""Speech in which each letter is a tone, and a CTC model that reads it. Times are then exact."""

import string

import numpy as np

from speechmill.base.paths import trust_project
from speechmill.modeling.recogniser import Recogniser

RATE, LETTER_S = 16_000, 0.1
_FRAME, _BIN_HZ, _FIRST_BIN = 320, 50, 6


def say(text, rate=RATE):
    """A letter sounds for four fifths of `LETTER_S`. Any other character is silent."""
    times = np.arange(round(LETTER_S * rate)) / rate
    steps = [string.ascii_lowercase.find(char) for char in text.lower()]
    tones = [(n >= 0) * np.sin(2 * np.pi * _BIN_HZ * (_FIRST_BIN + 2 * n) * times) for n in steps]
    return (0.3 * np.array(tones) * (times < 0.8 * LETTER_S)).ravel().astype(np.float32)


class ToneModel:
    sample_rate, window_s, frames_per_second, blank = RATE, 30.0, RATE / _FRAME, 0
    vocabulary = ("<pad>", "|", *string.ascii_lowercase)
    hears_any_sound = True

    def __init__(self):
        self.batches = []

    def log_probabilities(self, waveforms):
        self.batches.append(len(waveforms))
        return [*map(self._frames, waveforms)]

    def transcribe(self, waveforms, languages, beams=1):
        return self.decode_frames(self.log_probabilities(waveforms), languages)

    def decode_frames(self, clips, languages, beams=1):
        paths = [frames.argmax(1) for frames in clips]
        kept = [path[(np.diff(path, prepend=0) != 0) & (path > 0)] for path in paths]
        return ["".join(self.vocabulary[n] for n in ids).replace("|", " ").strip() for ids in kept]

    def _frames(self, waveform):
        frames = waveform[: len(waveform) // _FRAME * _FRAME].reshape(-1, _FRAME)
        power = np.abs(np.fft.rfft(frames))[:, _FIRST_BIN : _FIRST_BIN + 52 : 2]
        is_loud = power.max(1) > 20
        is_space = np.convolve(is_loud, np.ones(3), "same") == 0
        best = np.where(is_loud, power.argmax(1) + 2, is_space)
        return np.where(np.arange(28) == best[:, None], -0.001, -10.0).astype(np.float32)


class ToneWords:
    """The same model as a decoder would show it: text and word times, but no frames."""

    sample_rate, window_s, hears_any_sound = RATE, 30.0, True

    def __init__(self):
        self._model = ToneModel()
        self.transcribe = self._model.transcribe

    def encode(self, waveforms):
        return Recogniser(self._model).encode(waveforms)


_RECIPE = """
import time

from speechmill.recipe import Recipe
from tests.inference.tones import ToneModel


class Slow(ToneModel):
    def log_probabilities(self, waveforms):
        time.sleep(0.1)
        return super().log_probabilities(waveforms)


class Tones(Recipe):
    load = classmethod(lambda *_: Slow())
"""


def tone_project(root):
    """In which other processes can open the folder `model` with `--recipe tones`."""
    files = {"params.yaml": "", "dvc.yaml": "", "model/config.json": "{}"}
    files |= {"models/tones/options.py": "", "models/tones/recipe.py": _RECIPE}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    trust_project(root)

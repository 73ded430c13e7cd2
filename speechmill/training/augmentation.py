"""Draws and applies `train.augment` for each training clip."""

from dataclasses import replace

import numpy as np

from speechmill.audio import augment
from speechmill.base.paths import ROOT
from speechmill.batching.loader import Example
from speechmill.batching.plan import PlanInputs
from speechmill.params.training import AugmentSettings


class Augmenter:
    """In the order of a real recording: the speaker, the room, its noise, the line, the level."""

    def __init__(self, settings: AugmentSettings, sample_rate: int, planned: PlanInputs) -> None:
        """No clip is slowed beyond its duration in `planned`, whose rows must rise."""
        self._settings, self._rate, self._planned = settings, sample_rate, planned
        self._noise = None
        if settings.noise:
            folder = ROOT / settings.noise
            self._noise = augment.NoiseFolder(folder, sample_rate, "train.augment.noise")

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        settings, rate = self._settings, self._rate
        if settings.speed != (1, 1):
            example = self._at_speed(example, rng.uniform(*settings.speed))
        audio = example.audio
        if rng.random() < settings.reverb_probability:
            audio = augment.reverberate(audio, rng.uniform(*settings.rt60_s), rate, rng)
        if self._noise and rng.random() < settings.noise_probability:
            noise = self._noise.draw(len(audio), rng)
            if settings.vary_noise:
                noise = augment.vary_noise(noise, rate, rng)
            audio = augment.add_noise(audio, noise, rng.uniform(*settings.snr_db))
        if rng.random() < settings.telephone_probability:
            audio = augment.telephone_band(audio, rate)
        return replace(example, audio=augment.amplify(audio, rng.uniform(*settings.gain_db)))

    def _at_speed(self, example: Example, speed: float) -> Example:
        planned, samples = self._planned, len(example.audio)
        # Of the same type, or NumPy would convert the whole array for each search.
        at = planned.rows.searchsorted(planned.rows.dtype.type(example.utterance.row))
        room = max(int(planned.duration_s[at] * self._rate), samples)
        audio = augment.change_speed(example.audio, max(speed, samples / room), self._rate)[:room]
        return Example(replace(example.utterance, duration_s=len(audio) / self._rate), audio)

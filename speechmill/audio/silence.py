"""Cuts a recording into pieces of speech, since models write words for silence, noise and music."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from speechmill.audio import detector
from speechmill.audio.detector import FRAME_S, frame_levels, runs, smoothed, speech_probabilities

_LOUD_RMS, _LOUD_FRAMES = 10 ** (-35 / 20), 3  # Fewer frames are a click.
_LONGEST_PAUSE_S, _MARGIN_S = 3.0, 0.5
# A loud clip up to this long is at most a few words, and gives the detector too little to go by.
_UNJUDGED_S = 2.0
# Speech is raised to this level, or to this share of the piece's loudest speech if that is more.
_LEAST_RMS, _LEAST_SHARE = 0.05, 0.3
_WORD_S, _SURE_OF_WORD = 1.0, 0.8
_PAUSE_FRAMES = (3, 11, 31)  # A pause scores for each of these lengths that it fills.


class Audio(NamedTuple):
    start_s: float  # From the start of its recording.
    waveform: np.ndarray


@dataclass(frozen=True)
class Piece:
    """What a model hears at once."""

    start_s: float
    waveform: np.ndarray
    sample_rate: int
    probabilities: np.ndarray  # Of speech, in each of the detector's frames.
    is_whole: bool = False  # It is all of its clip.

    @property
    def duration_s(self) -> float:
        return len(self.waveform) / self.sample_rate

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s

    @cached_property
    def speech(self) -> np.ndarray:
        return detector.is_speech(self.probabilities)

    @property
    def speech_s(self) -> float:
        return float(self.speech.sum() * FRAME_S)

    def part(self, start: int, stop: int) -> "Piece":
        """By frames."""
        first, after = (round(frame * FRAME_S * self.sample_rate) for frame in (start, stop))
        start_s, waveform = self.start_s + first / self.sample_rate, self.waveform[first:after]
        is_whole = self.is_whole and len(waveform) == len(self.waveform)
        return Piece(start_s, waveform, self.sample_rate, self.probabilities[start:stop], is_whole)

    def best_pause(self, start: int, stop: int, lateness: float = 0.0) -> int:
        """The frame to cut at, of these. `lateness` is what the last is worth over the first."""
        scores = self._pause_scores[start:stop]
        return start + int((scores + np.linspace(0, lateness, len(scores))).argmax())

    @cached_property
    def _pause_scores(self) -> np.ndarray:
        """Where the detector finds no pause, the level decides."""
        levels = frame_levels(self.waveform, self.sample_rate)[: len(self.probabilities)]
        levels = np.pad(levels, (0, len(self.probabilities) - len(levels)))
        quiet = 1 - np.sqrt(np.minimum(levels / detector.local_levels(levels), 1))
        return smoothed(quiet, 5) + sum(1 - smoothed(self.probabilities, n) for n in _PAUSE_FRAMES)

    def levelled(self) -> np.ndarray:
        """Its samples with the quiet speech raised, since models pass over a quieter speaker."""
        levels = detector.local_levels(frame_levels(self.waveform, self.sample_rate))
        spoken = np.flatnonzero(self.speech[: len(levels)])
        if not len(spoken):
            return self.waveform
        gains = np.maximum(max(_LEAST_RMS, _LEAST_SHARE * levels[spoken].max()) / levels, 1)
        # A pause is raised no more than the speech beside it.
        gains = np.minimum(gains, np.interp(np.arange(len(gains)), spoken, gains[spoken]))
        return detector.with_gains(self.waveform, self.sample_rate, gains)


def is_loud(waveform: np.ndarray, sample_rate: int) -> bool:
    return bool(_loud_frames(waveform, sample_rate).any())


def has_speech(waveform: np.ndarray, sample_rate: int) -> bool:
    return bool(detector.is_speech(speech_probabilities(waveform, sample_rate)).any())


def has_sound(waveform: np.ndarray, sample_rate: int) -> bool:
    """Whether it is loud, or has quiet speech."""
    return is_loud(waveform, sample_rate) or has_speech(waveform, sample_rate)


def pieces_with_speech(
    audio: Audio, sample_rate: int, longest_s: float, *, or_sound: bool = False
) -> list[Piece]:
    """Without the stretches of over three seconds that have no speech, and cut at pauses to fit.

    With `or_sound`, anything loud counts as speech.
    """
    waveform = audio.waveform
    probabilities = speech_probabilities(waveform, sample_rate)
    if or_sound:
        probabilities = np.maximum(probabilities, _loud_frames(waveform, sample_rate))
    whole = Piece(audio.start_s, waveform, sample_rate, probabilities, is_whole=True)
    if whole.duration_s <= min(_UNJUDGED_S, longest_s) and is_loud(waveform, sample_rate):
        return [whole]
    kept, margin = np.ones(len(probabilities), bool), round(_MARGIN_S / FRAME_S)
    for start, stop in runs(~whole.speech):
        if (stop - start) * FRAME_S > _LONGEST_PAUSE_S:
            kept[start and start + margin : stop - margin * (stop < len(kept))] = False
    stretches = (whole.part(start, stop) for start, stop in runs(kept))
    return [part for one in stretches for part in _fitting(one, longest_s) if _is_spoken(part)]


def _is_spoken(piece: Piece) -> bool:
    """The detector takes some barks and knocks for a word, but it is not sure of them."""
    return piece.speech_s > _WORD_S or piece.probabilities.max(initial=0) > _SURE_OF_WORD


def _fitting(stretch: Piece, longest_s: float) -> Iterator[Piece]:
    """Each is at least a quarter of `longest_s`, unless the stretch is shorter."""
    start, frames, longest = 0, len(stretch.probabilities), max(int(longest_s / FRAME_S), 4)
    while stretch.part(start, frames).duration_s > longest_s and frames - start > longest:
        last = min(start + longest, frames - longest // 4)
        stop = stretch.best_pause(start + longest // 2, last, lateness=0.5)
        yield stretch.part(start, stop)
        start = stop
    yield stretch.part(start, frames)


def _loud_frames(waveform: np.ndarray, sample_rate: int) -> np.ndarray:
    loud = frame_levels(waveform, sample_rate) > _LOUD_RMS
    for start, stop in runs(loud):
        loud[start:stop] = stop - start >= min(_LOUD_FRAMES, len(loud))
    return loud

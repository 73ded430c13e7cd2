"""Tracks a voice's pitch by Boersma's method: autocorrelation, then the smoothest path."""

from functools import cache

import numpy as np
import soxr

from speechmill.audio.spectrogram import Mel

# The model sees pitch as the log of its ratio to `MIDDLE_HZ`, in units of `SPREAD`.
MIDDLE_HZ, SPREAD = 180.0, 0.25
LOWEST_HZ, HIGHEST_HZ = 55.0, 600.0

_RATE, _WINDOW, _N_FFT = 8000, 400, 1024
_TRIED_HZ = np.geomspace(LOWEST_HZ, HIGHEST_HZ, 600)
_CANDIDATES = 6
_VOICED_ABOVE = 0.4  # A correlation.
_QUIET_BELOW = 0.03  # A share of the loudest frame's amplitude.
# The path's costs. The first favours the highest of the pitches that fit a frame equally well.
_PER_OCTAVE_DOWN, _PER_OCTAVE_JUMPED, _PER_CHANGE_OF_VOICING = 0.02, 0.5, 0.15


def track_pitch(waveform: np.ndarray, mel: Mel) -> np.ndarray:
    """[frames, 2]: the pitch, interpolated where there is none, and 1 where a frame is voiced."""
    frames = np.arange(1 + len(waveform) // mel.hop)
    samples = np.pad(soxr.resample(waveform, mel.sample_rate, _RATE), (_WINDOW // 2, _WINDOW))
    starts = frames * mel.hop * _RATE // mel.sample_rate
    strengths, octaves = _candidates(samples[starts[:, None] + np.arange(_WINDOW)])
    path = _best_path(strengths, octaves)
    voiced = path < _CANDIDATES
    if not voiced.any():
        return np.zeros((len(frames), 2), np.float32)
    pitch = np.interp(frames, frames[voiced], octaves[voiced, path[voiced]]) * np.log(2) / SPREAD
    return np.stack([pitch, voiced], 1, dtype=np.float32)


@cache
def _to_correlation() -> np.ndarray:
    """From a power spectrum to the correlation at each tried period, less the window's own."""
    hz = np.fft.rfftfreq(_N_FFT, 1 / _RATE)
    cosines = np.cos(2 * np.pi * hz[:, None] / _TRIED_HZ)
    window = np.abs(np.fft.rfft(np.hanning(_WINDOW), _N_FFT)) ** 2
    window[0] /= 2  # The others stand for their negative frequencies too.
    return (cosines * window.sum() / (window @ cosines)).astype(np.float32)


def _candidates(windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's strongest peaks, and their octaves. A last strength stands for no pitch."""
    windows = (windows - windows.mean(1, keepdims=True)) * np.hanning(_WINDOW).astype(np.float32)
    power = np.abs(np.fft.rfft(windows, _N_FFT)) ** 2
    energy = power.sum(1, keepdims=True) + 1e-12
    correlation = power / energy @ _to_correlation()
    inner, octaves = correlation[:, 1:-1], np.log2(_TRIED_HZ[1:-1] / MIDDLE_HZ, dtype=np.float32)
    is_peak = (inner > correlation[:, :-2]) & (inner >= correlation[:, 2:])
    peaks = np.where(is_peak, inner.clip(max=1) - _PER_OCTAVE_DOWN * (octaves[-1] - octaves), -1)
    best = np.argpartition(-peaks, _CANDIDATES, axis=1)[:, :_CANDIDATES]
    unvoiced = _VOICED_ABOVE + (1 - np.sqrt(energy / energy.max()) / _QUIET_BELOW).clip(min=0)
    return np.hstack([np.take_along_axis(peaks, best, 1), unvoiced]), octaves[best]


def _best_path(strengths: np.ndarray, octaves: np.ndarray) -> np.ndarray:
    """By the Viterbi algorithm."""
    costs = np.full((len(strengths), _CANDIDATES + 1, _CANDIDATES + 1), _PER_CHANGE_OF_VOICING)
    costs[:, -1, -1] = 0
    costs[1:, :-1, :-1] = _PER_OCTAVE_JUMPED * np.abs(octaves[1:, :, None] - octaves[:-1, None])
    totals = strengths.astype(np.float64)
    for frame in range(1, len(totals)):
        totals[frame] += (totals[frame - 1] - costs[frame]).max(1)
    came_from = (totals[:-1, None] - costs[1:]).argmax(2)
    path = [totals[-1].argmax()]
    for choices in came_from[::-1]:
        path.append(choices[path[-1]])
    return np.array(path[::-1])

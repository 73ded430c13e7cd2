"""Scores a text-to-speech model: a fixed ASR model, the judge, transcribes its speech."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from speechmill.corpus.sampling import evenly
from speechmill.corpus.store import Utterance
from speechmill.evaluation.decoding import Hypothesis
from speechmill.evaluation.speaker import Sampling, Speaker, Voice
from speechmill.text.equivalence import as_compared

_SILENT_BELOW, _WINDOW_S = 0.01, 0.05  # The loudest window's RMS: 40 dB under full scale.
_GARBLED_ABOVE = 0.5  # CER.
_MOST_WITHHELD = 24  # Enough to tell chance from a judge that guesses the prompts.


class DecodeRequest(NamedTuple):
    """`kind` is the audio that a judge gets: synthesised from the transcript, synthesised with
    the text withheld, or the real recording. An ASR model always gets the recording."""

    utterance: Utterance
    kind: Literal["spoken", "withheld", "recorded"] = "spoken"


def round_trip_requests(
    prompts: Sequence[Utterance], recordings: Sequence[Utterance], *, withhold_text: bool = False
) -> list[DecodeRequest]:
    """The prompts come first, so that their positions stay the same."""
    withheld = evenly(np.arange(len(prompts)), _MOST_WITHHELD) if withhold_text else ()
    return [
        *map(DecodeRequest, prompts),
        *(DecodeRequest(utterance, "recorded") for utterance in recordings),
        *(DecodeRequest(prompts[at], "withheld") for at in withheld),
    ]


def say(
    speaker: Speaker,
    text: str,
    language: str,
    sampling: Sampling,
    seed: int,
    voice: Voice | None = None,
) -> np.ndarray:
    """The same for the same seed, and within full scale even if the model has diverged."""
    import torch  # Slow to import, and the report needs this module too.

    torch.manual_seed(seed)
    with torch.no_grad():
        waveform = np.nan_to_num(speaker.speak(text, language, sampling, voice), posinf=0, neginf=0)
    return waveform / max(float(np.abs(waveform).max(initial=0)), 1.0)


def loudness_by_window(waveform: np.ndarray, window: int) -> np.ndarray:
    """The RMS of each `window` samples."""
    return np.pad(waveform, (0, window - len(waveform) % window)).reshape(-1, window).std(axis=1)


def is_silent(waveform: np.ndarray, sample_rate: int) -> bool:
    return bool(loudness_by_window(waveform, int(_WINDOW_S * sample_rate)).max() < _SILENT_BELOW)


def flag(utterance: Utterance, hypothesis: Hypothesis) -> Literal["silent", "garbled"] | None:
    if hypothesis.silent:
        return "silent"
    reference, heard = as_compared(utterance.transcript, hypothesis.text, utterance.language)
    errors = Levenshtein.distance(reference, heard)
    return "garbled" if errors > _GARBLED_ABOVE * len(reference) else None


def kept_audio(folder: Path, position: int) -> Path:
    return folder / f"{position}.wav"


def kept_speaker(folder: Path, position: int) -> Path:
    """Names the voice of `kept_audio`, if the model's voices have names."""
    return folder / f"{position}.speaker"

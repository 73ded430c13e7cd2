"""A transcript in the JSON of OpenAI's audio API."""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from speechmill.modeling.segments import Segment, TimedWord, Transcript, spread
from speechmill.text.languages import Languages

_LANGUAGES = Languages()
_LEAST = 1e-30  # JSON has no infinity.


def brief(transcript: Transcript) -> dict[str, Any]:
    codes = dict.fromkeys(segment.language for segment in transcript.segments)
    return {
        "text": transcript.text,
        "languages": [{"code": code} for code in codes],
        "usage": {"type": "duration", "seconds": math.ceil(transcript.duration_s)},
    }


def verbose(transcript: Transcript, language: str, with_words: bool) -> dict[str, Any]:
    known = _LANGUAGES.find(language) if language else None
    answer: dict[str, Any] = {
        "task": "transcribe",
        "language": known.name.lower() if known else language,  # OpenAI writes "english".
        "duration": round(transcript.duration_s, 3),
        "segments": [_segment(*numbered) for numbered in enumerate(transcript.segments)],
    }
    if with_words:
        words = _words(transcript.segments)
        answer["words"] = [{"word": word.text, **_times(word)} for word in words]
    return answer


def logprobs(segments: Sequence[Segment]) -> list[dict[str, Any]]:
    """One for each word: the mean over its tokens. None from a model that gives only text."""
    return [
        {"token": word.text, "bytes": [*word.text.encode()], "logprob": _log(word.confidence)}
        for segment in segments
        for word in segment.words or ()
    ]


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    """Typed clients require every field, even those that only Whisper's own decoder fills."""
    data = segment.text.encode()
    return {
        "id": number,
        **_times(segment),
        "text": segment.text,
        "avg_logprob": 0.0 if segment.confidence is None else _log(segment.confidence),
        "compression_ratio": round(len(data) / len(zlib.compress(data)), 3),
        "seek": 0,
        "tokens": [],
        "temperature": 0.0,
        "no_speech_prob": 0.0,
    }


def _words(segments: Iterable[Segment]) -> Iterable[TimedWord]:
    for segment in segments:
        yield from segment.words or spread(segment.text, segment.start_s, segment.end_s)


def _times(span: Segment | TimedWord) -> dict[str, float]:
    return {"start": round(float(span.start_s), 3), "end": round(float(span.end_s), 3)}


def _log(probability: float) -> float:
    return round(math.log(max(_LEAST, probability)), 4)

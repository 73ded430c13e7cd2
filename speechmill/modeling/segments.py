"""What a `Recogniser` gives: a transcript, its segments, and their words' times."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from speechmill.audio.detector import FRAME_S, smoothed
from speechmill.audio.pauses import loud_frames
from speechmill.audio.reader import AudioError
from speechmill.audio.silence import Piece
from speechmill.evaluation.transcriber import Word
from speechmill.text.units import with_breaks

Span = tuple[float, float]  # Seconds from the start of a recording.
_LEVEL_S = 0.01
_PAUSE_S = 0.35  # Longer than any silence inside a word.


class TimedWord(NamedTuple):
    text: str
    start_s: float
    end_s: float
    confidence: float


@dataclass(frozen=True)
class Segment:
    start_s: float
    end_s: float
    text: str
    language: str
    looped: bool = False  # A repetition loop was cut.
    confidence: float | None = None  # None unless asked for, of a model that can tell.
    words: Sequence[TimedWord] | None = None  # Likewise. Letters, in a script without spaces.
    missed: Sequence[Span] = ()  # Speech for which the model wrote nothing.
    has_unspoken_words: bool = False  # Some lie far from any speech.


@dataclass
class Transcript:
    """Of one recording. Its language and confidence weigh each segment by its text's length."""

    segments: list[Segment] = field(default_factory=list)  # Those that have any text.
    duration_s: float = 0.0
    decoding_s: float = 0.0  # Its share of the time spent in the model.
    error: AudioError | None = None  # Why it could not be read to its end.
    missed: list[Span] = field(default_factory=list)  # Speech for which the model wrote nothing.

    def add(self, segment: Segment) -> None:
        self.segments += [segment] if segment.text else []
        self.missed += segment.missed

    @property
    def text(self) -> str:
        return " ".join(segment.text for segment in self.segments)

    @property
    def looped(self) -> bool:
        return any(segment.looped for segment in self.segments)

    @property
    def language(self) -> str | None:
        letters: Counter[str] = Counter()
        for segment in self.segments:
            letters[segment.language] += len(segment.text)
        return max(letters, key=letters.__getitem__, default=None)

    @property
    def confidence(self) -> float | None:
        scored = [(s.confidence, len(s.text)) for s in self.segments if s.confidence is not None]
        letters = sum(size for _, size in scored)
        return sum(value * size for value, size in scored) / letters if scored else None


def spread(text: str, start_s: float, end_s: float, confidence: float = 0.0) -> list[TimedWord]:
    """Times in proportion to the words' lengths, for a text that has none."""
    words = with_breaks(text).split()
    edges = np.cumsum([0, *map(len, words)])
    times = (start_s + edges * (end_s - start_s) / max(edges[-1], 1)).tolist()
    return [TimedWord(*word, confidence) for word in zip(words, times, times[1:], strict=False)]


def timed_words(words: Sequence[Word], text: str, piece: Piece) -> list[TimedWord]:
    """A decoder's attention gives each pause to a word beside it, so the pauses are trimmed."""
    if any(word.start_s is None for word in words):
        spoken = np.flatnonzero(piece.speech) * FRAME_S
        ends = (spoken[0], spoken[-1] + FRAME_S) if len(spoken) else (0.0, piece.duration_s)
        return spread(text, *(piece.start_s + min(float(end), piece.duration_s) for end in ends))
    sounding = np.flatnonzero(loud_frames(piece.levelled(), piece.sample_rate, _LEVEL_S)) * _LEVEL_S
    # Music is loud too. The detector is late by a frame or two, so its speech is widened.
    spoken = sounding[smoothed(piece.speech * 1.0, 7)[(sounding / FRAME_S).astype(int)] > 0]
    found = []
    for word in words:
        start_s, end_s = (min(time or 0.0, piece.duration_s) for time in (word.start_s, word.end_s))
        for heard in (spoken, sounding):
            if len(inside := heard[slice(*np.searchsorted(heard, [start_s, end_s]))]):
                # Of several stretches, the word is the longest, and the rest are its neighbours'.
                inside = max(
                    np.split(inside, np.flatnonzero(np.diff(inside) > _PAUSE_S) + 1), key=len
                )
                start_s, end_s = inside[0], min(inside[-1] + _LEVEL_S, end_s)
                break
        times = float(piece.start_s + start_s), float(piece.start_s + end_s)
        found.append(TimedWord(word.text, *times, word.confidence))
    return found

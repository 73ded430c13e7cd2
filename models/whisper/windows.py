"""Lays a batch's clips end to end in Whisper's window, and writes what the decoder should say.

With timestamps a window reads `<|0.00|> One.<|2.10|><|2.54|> Two.<|4.00|>`. If speech runs past its
end, it closes with that segment's start alone, and long-form decoding goes on from there.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from speechmill.evaluation.transcriber import Word
from speechmill.recipe import Example
from speechmill.text.restyling import SENTENCE_MARKS

from .options import POSITIONS_PER_SECOND
from .prompt import EARLIER_TEXT, timestamp_token

_LONGEST_PAUSE_S = 1.0  # Between two clips.
_CUT_SHARE = _PROMPTED_SHARE = 0.5  # Of the windows with timestamps.
_SHORTEST_CUT_S = 0.5
_MOST_EARLIER_TOKENS = 96
# A segment of a long clip ends at a full stop, a comma or any word, once it has lasted this long.
_SENTENCE_S, _CLAUSE_S, LONGEST_SEGMENT_S = 2.0, 6.0, 10.0


class Segment(NamedTuple):
    start_s: float  # In its clip.
    end_s: float
    tokens: list[int]


@dataclass(frozen=True, eq=False)
class Clip:
    example: Example
    segments: list[Segment]

    @property
    def duration_s(self) -> float:
        return self.segments[-1].end_s

    @property
    def language(self) -> str:
        return self.example.utterance.language

    @property
    def size(self) -> int:
        """Its tokens, with timestamps."""
        return sum(len(segment.tokens) + 2 for segment in self.segments)


class Window(NamedTuple):
    audio: np.ndarray
    duration_s: float
    prompt: list[int]
    target: list[int]


@dataclass(frozen=True)
class Layout:
    tokenizer: Tokenizer
    prompts: Mapping[str, list[int]]  # By language. Each ends in the token for no timestamps.
    sample_rate: int
    window_s: int
    room: int  # The decoder's longest sequence.

    def windows(
        self,
        examples: Sequence[Example],
        rng: np.random.Generator,
        *,
        join: bool,
        timestamp_share: float,
    ) -> list[Window]:
        """Each clip is whole in exactly one. Stored features are never joined."""
        join = join and all(example.audio.ndim == 1 for example in examples)
        has_timestamps = self.tokenizer.token_to_id(timestamp_token(self.window_s)) is not None
        clips, windows = self.clips(examples), []
        for group in self.groups(clips) if join else [[clip] for clip in clips]:
            timed = has_timestamps and rng.random() < timestamp_share
            others = [c for c in clips if c.language == group[0].language and c not in group]
            group = [group[at] for at in rng.permutation(len(group))]
            placed = self._spread(group, rng)
            if timed and join and rng.random() < _CUT_SHARE:
                placed += self._cut_clip(placed, others or group, rng)
            prompt, target = self.prompts[group[0].language], [*self._timed(placed)]
            if timed and len(prompt) + len(target) <= self.room:
                unheard = [clip for clip in others if clip is not placed[-1][1]]
                spare = self.room - len(prompt) - len(target)
                prompt = [*self._earlier_text(unheard, spare, rng), *prompt[:-1]]
            else:
                placed = placed[: len(group)]
                target = [token for clip in group for s in clip.segments for token in s.tokens]
            windows.append(Window(*self._audio(placed), prompt, target))
        return windows

    def clips(self, examples: Sequence[Example]) -> list[Clip]:
        return [Clip(example, [*self._segments(example)]) for example in examples]

    def groups(self, clips: Sequence[Clip]) -> list[list[Clip]]:
        """Few windows, each of one language: the longest clip goes in the first that has room."""
        groups: list[list[Clip]] = []
        for clip in sorted(clips, key=lambda clip: -clip.duration_s):
            if group := next((g for g in groups if self._fit([*g, clip])), None):
                group.append(clip)
            else:
                groups.append([clip])
        return groups

    def _fit(self, clips: Sequence[Clip]) -> bool:
        language = clips[0].language
        return (
            all(clip.language == language for clip in clips)
            and sum(clip.duration_s for clip in clips) <= self.window_s
            and sum(clip.size for clip in clips) + len(self.prompts[language]) <= self.room
        )

    def _segments(self, example: Example) -> Iterator[Segment]:
        text, audio = example.utterance.transcript, example.audio
        is_waveform = audio.ndim == 1
        duration_s = len(audio) / self.sample_rate if is_waveform else example.utterance.duration_s
        duration_s, words = min(duration_s, self.window_s), text.split()
        for (first, start), (last, end) in pairwise([(0, 0.0), *example.breaks, (len(words), 1.0)]):
            part = " ".join(words[first:last]) if example.breaks else text
            tokens = self.tokenizer.encode(part, add_special_tokens=False).ids
            yield Segment(start * duration_s, end * duration_s, tokens)

    def _spread(self, clips: Sequence[Clip], rng: np.random.Generator) -> list[tuple[float, Clip]]:
        """Each clip after its start in seconds."""
        spare_s = self.window_s - sum(clip.duration_s for clip in clips)
        placed, start_s = [], 0.0
        for clip in clips:
            placed.append((start_s, clip))
            start_s += clip.duration_s + rng.random() * min(spare_s / len(clips), _LONGEST_PAUSE_S)
        return placed

    def _cut_clip(
        self, placed: Sequence[tuple[float, Clip]], clips: Sequence[Clip], rng: np.random.Generator
    ) -> list[tuple[float, Clip]]:
        """One that runs past the window's end, if any does."""
        start_s = placed[-1][0] + placed[-1][1].duration_s
        left_s = self.window_s - start_s
        over = [clip for clip in clips if _SHORTEST_CUT_S < left_s < clip.duration_s]
        return [(start_s, over[rng.integers(len(over))])] if over else []

    def _timed(self, placed: Sequence[tuple[float, Clip]]) -> Iterator[int]:
        for start_s, clip in placed:
            for segment in clip.segments:
                yield self._timestamp(start_s + segment.start_s)
                if start_s + segment.end_s > self.window_s + 1e-6:
                    return
                yield from segment.tokens
                yield self._timestamp(start_s + segment.end_s)

    def _timestamp(self, seconds: float) -> int:
        first = next(iter(self.prompts.values()))[-1] + 1
        return first + round(seconds * POSITIONS_PER_SECOND)

    def _earlier_text(
        self, clips: Sequence[Clip], spare: int, rng: np.random.Generator
    ) -> list[int]:
        """faster-whisper prompts each window with the last one's text. Here it is another's."""
        start = self.tokenizer.token_to_id(EARLIER_TEXT)
        if start is None or not clips or spare < 2 or rng.random() >= _PROMPTED_SHARE:
            return []
        tokens = [*self._timed(self._spread(self.groups(clips)[0], rng))]
        return [start, *tokens[-min(spare - 1, _MOST_EARLIER_TOKENS) :]]

    def _audio(self, placed: Sequence[tuple[float, Clip]]) -> tuple[np.ndarray, float]:
        end_s = min(placed[-1][0] + placed[-1][1].duration_s, self.window_s)
        if len(placed) == 1:
            return placed[0][1].example.audio, end_s
        audio = np.zeros(round(end_s * self.sample_rate), np.float32)
        for start_s, clip in placed:
            place = audio[round(start_s * self.sample_rate) :][: len(clip.example.audio)]
            place[:] = clip.example.audio[: len(place)]
        return audio, end_s


def choose_breaks(words: Sequence[Word], duration_s: float) -> Iterator[tuple[int, float]]:
    """For `Example.breaks`, from an alignment."""
    start_s = 0.0
    for at, (before, word) in enumerate(pairwise(words), 1):
        mark, time_s = before.text[-1], word.start_s or 0.0
        least_s = _CLAUSE_S if mark in ",;:" else LONGEST_SEGMENT_S
        least_s = _SENTENCE_S if mark in SENTENCE_MARKS else least_s
        if start_s + least_s <= time_s <= duration_s - _SENTENCE_S:
            start_s = time_s
            yield at, time_s / duration_s

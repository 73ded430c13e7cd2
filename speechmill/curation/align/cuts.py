"""Judges each phrase of a text by its path through the recording, and cuts out the good ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, pairwise
from typing import NamedTuple

import numpy as np

from speechmill.curation.align.frames import ANY, MOST_COST, Frames
from speechmill.curation.align.readings import Spoken, as_heard, ways_to_say
from speechmill.curation.align.search import BestPath, best_path
from speechmill.curation.align.text import Phrase
from speechmill.text.sentences import ends_sentence

MIN_CONFIDENCE = 0.4
_MOST_ASTRAY = 12  # Tokens in a row that only the text has, or only the speech.
_PACE = 1.5  # A weak model writes more tokens than were said, or fewer, by up to this factor.
_FEWEST_ALONE = 40  # Tokens. Fewer can match by chance, so they need a neighbour that was found.
_NEIGHBOUR_S, _NEIGHBOUR_PHRASES = 30.0, 3
_MARGIN_S, _PAUSE_S = 0.3, 0.35
_MOST_ADOPTED = 8  # Tokens beside a phrase that may be the model's version of its own.
# A word that the model cannot write may be this many tokens, and must end in this long a pause.
_MOST_UNWRITTEN, _UNWRITTEN_PAUSE_S = 60, 1.0
_UNFOUND_S = 15.0
_SENTENCE_END_S = 2.0  # What the end of a sentence is worth, as a pause to split a line at.


class Limits(NamedTuple):
    min_confidence: float = MIN_CONFIDENCE
    min_seconds: float = 0.1
    max_seconds: float = 30.0


class _Word(NamedTuple):
    text: str
    span: tuple[int, int]  # In its line.
    start: int  # Frames.
    stop: int
    confidence: float  # Of its phrase.
    is_unwritten: bool  # The model cannot write it, so only its neighbours show where it is.


@dataclass
class Cut:
    line: int
    span: tuple[int, int]  # Of its text in the line.
    reason: str | None = None
    confidence: float | None = None
    start_s: float | None = None
    end_s: float | None = None
    tokens: int = 0
    words: list[_Word] = field(default_factory=list)


def cut(frames: Frames, phrases: Sequence[Phrase], duration_s: float, limits: Limits) -> list[Cut]:
    """In the text's order. Each word of it is in one cut, which is a segment or has a reason."""
    ways = [[ways_to_say(w, frames.language, frames) for w in phrase.words] for phrase in phrases]
    cuts = [
        Cut(phrase.line, phrase.span, _unwritable([[*chain(*word[0])] for word in words]))
        for phrase, words in zip(phrases, ways, strict=True)
    ]
    chosen = [at for at, one in enumerate(cuts) if not one.reason]
    if not chosen:
        return cuts
    (path, said), onsets = _path(frames, [ways[at] for at in chosen]), frames.onsets
    spelt = {
        at: [[*chain(*word)] for word in words] for at, words in zip(chosen, said, strict=True)
    }
    tokens = [[*chain.from_iterable(spelt[at])] for at in chosen]
    for at, ids, starts, stops in zip(chosen, tokens, path.starts, path.stops, strict=True):
        one = cuts[at]
        if starts is None or stops is None:
            one.reason = "not_said"
            continue
        span, known = slice(starts[0], stops[-1]), np.array(ids) != ANY
        counted = np.ones(stops[-1] - starts[0], bool)
        for start, stop in zip(starts[~known], stops[~known], strict=True):
            counted[start - starts[0] : stop - starts[0]] = False
        one.tokens = int(known.sum())
        costs = [path.costs[a:b].min() for a, b in zip(starts[known], stops[known], strict=True)]
        found = one.tokens - sum(costs) / MOST_COST
        one.confidence = float(found / max(one.tokens, (onsets[span] & counted).sum()))
        one.start_s, one.end_s = span.start / frames.per_second, span.stop / frames.per_second
        one.words = [*_words(phrases[at], spelt[at], starts, stops, one.confidence)]
        if one.confidence < limits.min_confidence:
            one.reason = "low_confidence"
        else:
            one.reason = _mismatch(onsets[span] & counted, starts[known] - starts[0])
    _doubt_lone_matches([cuts[at] for at in chosen])
    cuts = [*_joined(cuts, onsets)]
    _widen(frames, [one for one in cuts if not one.reason], duration_s)
    return [part for one in cuts for part in _within(one, limits, frames.per_second)]


def _path(frames: Frames, ways: list[list[list[Spoken]]]) -> tuple[BestPath, list[list[Spoken]]]:
    """With each phrase's words as they are said. The search runs again if a number is unusual."""
    usual = [[word[0] for word in words] for words in ways]
    path = best_path(frames, [[*chain(*words)] for words in usual])
    # A phrase that was passed over lies between those that were found, if anywhere.
    ends = [None if stops is None else int(stops[-1]) for stops in path.stops]
    said, end = [], 0
    for words, starts, stop in zip(ways, path.starts, ends, strict=True):
        start = end if starts is None else int(starts[0])
        end = end if stop is None else stop
        reach = round(_UNFOUND_S * frames.per_second) * (stop is None)
        said.append(as_heard(words, frames, start, end + reach))
    return path if said == usual else best_path(frames, [[*chain(*w)] for w in said]), said


def _unwritable(words: list[list[int]]) -> str | None:
    if not any(words):
        return "no_words"
    return "unknown_letters" if 2 * words.count([ANY]) > sum(map(bool, words)) else None


def _words(
    phrase: Phrase, spelt: list[list[int]], starts: np.ndarray, stops: np.ndarray, confidence: float
) -> Iterator[_Word]:
    """One with no token, such as a dash, takes no time."""
    edges = np.cumsum([0, *map(len, spelt)]).tolist()
    for at, (first, after) in enumerate(pairwise(edges)):
        stop = int(stops[after - 1] if after else starts[0])
        start = int(starts[first]) if first < after else stop
        yield _Word(phrase.words[at], phrase.spans[at], start, stop, confidence, ANY in spelt[at])


def _mismatch(onsets: np.ndarray, starts: np.ndarray) -> str | None:
    """A good mean can hide a stretch in which the speech or the text runs on alone."""
    given = np.bincount(starts, minlength=len(onsets))
    for reason, more, fewer in (("words_missing", onsets, given), ("words_added", given, onsets)):
        lead = np.append(0, np.cumsum(more - _PACE * fewer))
        if (lead - np.minimum.accumulate(lead)).max() >= _MOST_ASTRAY:
            return reason
    return None


def _doubt_lone_matches(cuts: list[Cut]) -> None:
    runs: list[list[Cut]] = []
    before = -_NEIGHBOUR_PHRASES - 1
    for at, one in enumerate(cuts):
        if one.reason:
            continue
        is_near = at - before <= _NEIGHBOUR_PHRASES
        if not is_near or (one.start_s or 0) - (runs[-1][-1].end_s or 0) > _NEIGHBOUR_S:
            runs.append([])
        runs[-1].append(one)
        before = at
    needed = min(_FEWEST_ALONE, len(cuts) * _FEWEST_ALONE // 10)  # Few phrases have few chances.
    for run in runs:
        if sum(one.tokens * (one.confidence or 0) ** 2 for one in run) < needed:
            for one in run:
                one.reason = "lone_match"


def _joined(cuts: list[Cut], onsets: np.ndarray) -> Iterator[Cut]:
    """A line's phrases are one again, where no other speech lies between them."""
    for _, phrases in groupby(cuts, lambda one: one.line):
        held, *rest = phrases
        for one in rest:
            if held.reason or one.reason:
                is_next = False
            else:
                is_next = onsets[held.words[-1].stop : one.words[0].start].sum() < _MOST_ASTRAY
            if is_next:
                held.words += one.words
            else:
                yield held
                held = one
        yield held


def _widen(frames: Frames, cuts: list[Cut], duration_s: float) -> None:
    """Sets the ends of each cut in the pauses around its speech, so that no two overlap."""
    spoken, rate = np.flatnonzero(frames.spoken), frames.per_second
    starts, stops = [one.words[0].start for one in cuts], [one.words[-1].stop for one in cuts]
    end_s = 0.0
    for one, before, start, stop, after in zip(
        cuts, [-np.inf, *stops], starts, stops, [*starts[1:], np.inf], strict=False
    ):
        earlier = spoken[slice(*np.searchsorted(spoken, [before, start]))][::-1] + 1
        later = spoken[slice(*np.searchsorted(spoken, [stop, after]))]
        timed = [word for word in one.words if word.start < word.stop]
        sides = (
            (timed[0], start - np.append(earlier, before)),
            (timed[-1], np.append(later, after) - stop),
        )
        back, on = ((_reach_past if w.is_unwritten else _reach)(far, rate) for w, far in sides)
        if back is None or on is None:
            one.reason = "unsure_edge"
            continue
        one.start_s = max(start / rate - back, end_s)
        end_s = one.end_s = min(stop / rate + on, duration_s)


def _reach_past(distances: np.ndarray, rate: float) -> float | None:
    """As `_reach`, past a word that the model cannot write. None if no pause shows its end."""
    edges = np.append(0, distances[: _MOST_UNWRITTEN + 1]) / rate
    pauses = np.diff(edges)
    clear = np.flatnonzero(pauses >= _PAUSE_S)
    # Beyond a short pause there may be more of the word, unless the next phrase is there.
    if len(clear) and (pauses[clear[0]] >= _UNWRITTEN_PAUSE_S or clear[0] == len(distances) - 1):
        return float(edges[clear[0]] + min(pauses[clear[0]] / 2, _MARGIN_S))
    return None


def _reach(distances: np.ndarray, rate: float) -> float:
    """Seconds from the end of a phrase to its cut. `distances` are to the speech beyond it."""
    edges = np.append(0, distances[: _MOST_ADOPTED + 1]) / rate
    pauses = np.diff(edges)
    clear = np.flatnonzero(pauses >= _PAUSE_S)
    at = clear[0] if len(clear) else pauses.argmax() if pauses.max() > 2 * pauses[0] else 0
    return float(edges[at] + min(pauses[at] / 2, _MARGIN_S))


def _within(one: Cut, limits: Limits, rate: float) -> Iterator[Cut]:
    """Split at its best pauses until each part is short enough."""
    waiting = [one]
    while waiting:
        one = waiting.pop()
        if one.reason or one.start_s is None or one.end_s is None:
            yield one
            continue
        words, seconds = one.words, one.end_s - one.start_s
        if seconds <= limits.max_seconds or len(words) == 1:
            one.span = words[0].span[0], words[-1].span[1]
            one.confidence = sum(word.confidence for word in words) / len(words)
            fits = limits.min_seconds <= seconds <= limits.max_seconds
            one.reason = (
                None if fits else "too_long" if seconds > limits.max_seconds else "too_short"
            )
            yield one
            continue
        pauses = np.array([(b.start - a.stop) / rate for a, b in pairwise(words)])
        ends = np.array([ends_sentence(word.text) for word in words[:-1]])
        # Between equal pauses, the middle one.
        middle = 0.1 * np.sin(np.linspace(0, np.pi, len(words) + 1)[1:-1])
        at = int((pauses + _SENTENCE_END_S * ends + middle).argmax())
        margin_s = min(pauses[at] / 2, _MARGIN_S)
        end_s, start_s = words[at].stop / rate + margin_s, words[at + 1].start / rate - margin_s
        waiting += [
            Cut(one.line, one.span, start_s=start_s, end_s=one.end_s, words=words[at + 1 :]),
            Cut(one.line, one.span, start_s=one.start_s, end_s=end_s, words=words[: at + 1]),
        ]

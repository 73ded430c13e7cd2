"""Compares a text's word times with the detected speech, to find what the model passed over."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from speechmill.audio.detector import FRAME_S, runs
from speechmill.audio.silence import Piece
from speechmill.evaluation.transcriber import Word
from speechmill.text.units import width

Gap = tuple[int, int]  # In the detector's frames, from the start of a piece.

_SHORTEST_GAP_S = 0.9  # Of speech. Less may be a breath, a hesitation, or an error in the times.
_SLACK_S = 0.2  # Around each word.
# A decoder's attention gives skipped speech to the word beside it. No word takes longer than this.
_WORD_S, _LETTER_S = 0.8, 0.1
_LETTERS_IN_DIGIT = 5
_SPARSE_LETTERS_PER_S = 9.0  # Of speech without its pauses, where 15 is usual.
_GAINED_LETTERS_PER_S = 4.0
_SEARCH_S = 1.0  # On each side of a gap's end, for a pause to cut at.
_SHORTEST_PART_S = 0.3  # Of speech.
_FAR_S = 0.5  # From any speech, for a word that was not said.


def letters(text: str) -> int:
    """About how many letters of English would take as long to say."""
    wide = width(text) - sum(width(char) > 0 for char in text)
    return len(text) + 2 * wide + (_LETTERS_IN_DIGIT - 1) * sum(map(str.isdigit, text))


def is_sparse(text: str, piece: Piece) -> bool:
    """Whether the text is too short for the speech, unless the speaker is very slow."""
    return letters(text) < _SPARSE_LETTERS_PER_S * piece.speech_s


def gaps_in(piece: Piece, text: str, words: Sequence[Word] | None) -> list[Gap]:
    """The speech that has no words. Without times, only a text that is far too short shows any."""
    if not any(map(str.isalnum, text)):
        return _spoken(piece, np.ones(len(piece.speech), bool), 0.0)
    if words is None or any(word.start_s is None for word in words):
        return _spoken(piece, np.full(len(piece.speech), is_sparse(text, piece)), _SHORTEST_GAP_S)
    bare = np.ones(len(piece.speech), bool)
    for word in words:
        spoken_s = piece.speech[_frames(word, 0.0)].sum() * FRAME_S
        if spoken_s <= _WORD_S + _LETTER_S * letters(word.text):
            bare[_frames(word, _SLACK_S)] = False
    return _spoken(piece, bare, _SHORTEST_GAP_S)


def gains_words(texts: Sequence[str], first: str, piece: Piece, gaps: Sequence[Gap]) -> bool:
    """Whether the parts' texts are longer than the whole's, as they are if the gaps were real."""
    lacking_s = sum(piece.speech[start:stop].sum() for start, stop in gaps) * FRAME_S
    return letters(" ".join(texts)) - letters(first) >= _GAINED_LETTERS_PER_S * lacking_s


def has_unspoken_words(piece: Piece, words: Sequence[Word] | None) -> bool:
    timed = (word for word in words or () if word.start_s is not None and word.tokens)
    return any(not piece.speech[_frames(word, _FAR_S)].any() for word in timed)


def parts_around(piece: Piece, gaps: Sequence[Gap]) -> list[Piece]:
    """The piece, cut at pauses so that each gap is heard alone.

    One that is all gap is halved, or if it is short, trimmed to its speech.
    """
    frames, reach = len(piece.speech), round(_SEARCH_S / FRAME_S)
    searched = [(max(end - reach, 0), min(end + reach, frames)) for gap in gaps for end in gap]
    cuts = _cuts(piece, searched)
    if not cuts and frames > 4 * reach:
        cuts = _cuts(piece, [(frames // 4, frames - frames // 4)])
    spoken, slack = np.flatnonzero(piece.speech), round(_SLACK_S / FRAME_S)
    edges = [0, *cuts, frames] if cuts else [max(spoken[0] - slack, 0), spoken[-1] + slack]
    parts = (piece.part(start, stop) for start, stop in pairwise(edges))
    return [replace(part, is_whole=False) for part in parts]


def _cuts(piece: Piece, searched: Sequence[tuple[int, int]]) -> list[int]:
    """The best pause in each range, where there is speech on both sides of it."""
    cuts = [0]
    for at in sorted(piece.best_pause(start, stop) for start, stop in searched):
        sides = piece.speech[cuts[-1] : at], piece.speech[at:]
        if min(side.sum() for side in sides) * FRAME_S >= _SHORTEST_PART_S:
            cuts.append(at)
    return cuts[1:]


def _frames(word: Word, slack_s: float) -> slice:
    start_s, end_s = (word.start_s or 0.0) - slack_s, (word.end_s or 0.0) + slack_s
    return slice(max(round(start_s / FRAME_S), 0), round(end_s / FRAME_S))


def _spoken(piece: Piece, bare: np.ndarray, shortest_s: float) -> list[Gap]:
    """The speech in each run of `bare`, where there is more than `shortest_s` of it."""
    gaps = []
    for start, stop in runs(bare):
        spoken = start + np.flatnonzero(piece.speech[start:stop])
        if len(spoken) * FRAME_S > shortest_s:
            gaps.append((int(spoken[0]), int(spoken[-1]) + 1))
    return gaps

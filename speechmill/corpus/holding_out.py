"""Chooses one language's dev and test rows, among those that have no split yet."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

UNDECIDED, TRAIN, DEV, TEST = -1, 0, 1, 2  # The last three are positions in `schema.SPLITS`.
_NEAR = 0.8  # Of its target: a split with this many rows takes no more speakers.
_FEWEST_SENTENCES = 5  # Or a corpus of digits would have one digit as its test set.


@dataclass(frozen=True)
class Rows:
    """Hashes, in the corpus's order."""

    id: np.ndarray
    speaker: np.ndarray  # 0 if unknown.
    sentence: np.ndarray
    split: np.ndarray
    declared: Collection[int]  # The splits that the sources declare for this language.

    def of_speakers(self, speakers: Collection[int]) -> np.ndarray:
        return np.isin(self.speaker, np.array([*speakers], np.int64))

    def trained_speakers(self) -> np.ndarray:
        return np.unique(self.speaker[self.split == TRAIN])


def hold_out(
    rows: Rows,
    shares: Mapping[int, float],
    most: int,
    speakers: dict[int, int],
    trained: np.ndarray,
) -> None:
    """Fills `rows.split`, and adds to `speakers` those whom it holds out.

    `trained` are speakers with training rows in any language. A held-out speaker's rows beyond
    `most` stay undecided: they may be neither trained on nor scored.
    """
    for split in shares:
        theirs = rows.of_speakers([name for name, held in speakers.items() if held == split])
        _take_rows(rows, theirs, split, most)
    is_free = ~rows.of_speakers(speakers)
    for split, share in shares.items():
        if share and split not in rows.declared:
            target = min(max(round(share * len(rows.id)), 1), most)
            # Train comes first, then test, then dev.
            spare = int(np.count_nonzero((rows.split <= TRAIN) & is_free)) - 1
            limit = min(2 * target, most, _count(rows, split) + spare)
            _fill(rows, split, min(target, limit), limit, speakers, trained)
            is_free = ~rows.of_speakers(speakers)
    rows.split[(rows.split == UNDECIDED) & is_free] = TRAIN


def _fill(
    rows: Rows, split: int, target: int, limit: int, speakers: dict[int, int], trained: np.ndarray
) -> None:
    if not (rows.split == UNDECIDED).any():
        return
    had_own_speakers = rows.of_speakers(speakers)[rows.split == split].any()
    can_leave = (rows.speaker != 0) & ~np.isin(rows.speaker, trained)
    can_draw = (can_leave & (rows.split == UNDECIDED)).any()
    if can_draw and _count(rows, split) >= _NEAR * target:
        return  # Before the groups, which are slow to find.
    for groups in _speaker_groups(rows) if can_draw else ():
        if _count(rows, split) >= _NEAR * target:
            return
        allowed = can_leave & ~rows.of_speakers(speakers)
        taken = _take_groups(rows, groups, allowed, split, target, limit, largest=limit)
        speakers |= dict.fromkeys(np.unique(rows.speaker[taken]).tolist(), split)
    has_own_speakers = rows.of_speakers(speakers)[rows.split == split].any()
    if had_own_speakers or (has_own_speakers and 2 * _count(rows, split) >= target):
        return
    # No speakers of a fitting size: whole sentences, and failing that single rows.
    is_free = ~rows.of_speakers(speakers)
    unseen = np.setdiff1d(rows.sentence[rows.split == split], rows.sentence[rows.split == TRAIN])
    _take_rows(rows, is_free & np.isin(rows.sentence, unseen), split, target)
    largest = max(target // _FEWEST_SENTENCES, 1)
    _take_groups(rows, rows.sentence, is_free, split, target, limit, largest)
    if 2 * _count(rows, split) < target:
        _take_rows(rows, is_free, split, target)


def _speaker_groups(rows: Rows) -> Iterator[np.ndarray]:
    """First, speakers together with all who share a sentence with them; then each by themselves."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    names, speaker = np.unique(rows.speaker, return_inverse=True)
    sentence = len(names) + np.unique(rows.sentence, return_inverse=True)[1]
    size = sentence.max() + 1
    graph = coo_array((np.ones(len(speaker), bool), (speaker, sentence)), (size, size))
    yield connected_components(graph, directed=False)[1][speaker]
    yield speaker


def _take_groups(
    rows: Rows,
    groups: np.ndarray,
    allowed: np.ndarray,
    split: int,
    target: int,
    limit: int,
    largest: int,
) -> np.ndarray:
    """Moves whole groups of undecided rows to `split`, in a random order that the ids fix."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    is_barred = np.bincount(group, ~allowed | (rows.split != UNDECIDED)) > 0
    order = np.zeros(len(sizes), np.int64)
    np.bitwise_xor.at(order, group, rows.id)
    candidates = np.flatnonzero(~is_barred & (sizes <= largest))
    candidates = candidates[np.argsort(order[candidates])]
    count, chosen = _count(rows, split), np.zeros(len(sizes), bool)
    for at in candidates:
        if count >= target:
            break
        if count + sizes[at] <= target:
            chosen[at], count = True, count + sizes[at]
    if count < _NEAR * target and len(left := candidates[~chosen[candidates]]):
        smallest = left[np.argmin(sizes[left])]
        chosen[smallest] = count + sizes[smallest] <= limit
    rows.split[chosen[group]] = split
    return chosen[group]


def _take_rows(rows: Rows, among: np.ndarray, split: int, up_to: int) -> None:
    candidates = np.flatnonzero(among & (rows.split == UNDECIDED))
    room = max(up_to - _count(rows, split), 0)
    rows.split[candidates[np.argsort(rows.id[candidates])[:room]]] = split


def _count(rows: Rows, split: int) -> int:
    return int(np.count_nonzero(rows.split == split))

"""What one model mended and broke against another: the errors that only one of the two makes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from speechmill.evaluation.errors.alignment import KINDS
from speechmill.evaluation.recognition.assessment import ScoredSet
from speechmill.evaluation.recognition.slices import Groups

_WORDS, _UTTERANCES = 10, 8  # Shown for each side. So is an utterance for each word and group.
_GROUPS_PLAYED = 12

# An utterance's errors, each with its kind and word. A key is the place of a reference's word, or
# an inserted word with its count so far.
Errors = dict[int | tuple[str, int], tuple[str, str]]


def errors_of(scored: ScoredSet) -> dict[int, Errors]:
    """By the utterance's position."""
    found: dict[int, Errors] = {}
    substitution, deletion, insertion = KINDS
    for at in np.flatnonzero(scored.counts.word_errors).tolist():
        found[at], place, inserted = {}, 0, Counter[str]()
        for reference, hypothesis in scored.aligned(at):
            place += bool(reference)
            if not reference:
                inserted[hypothesis] += 1
                found[at][hypothesis, inserted[hypothesis]] = insertion, hypothesis
            elif reference != hypothesis:
                found[at][place] = substitution if hypothesis else deletion, reference
    return found


def only_in(
    errors: Mapping[int, Errors], others: Mapping[int, Errors], groups: Mapping[str, Groups]
) -> dict[str, Any]:
    """The errors that `others` lack: their count, and its parts. A part has its worst utterance."""
    counts = np.zeros(len(groups["language"].numbers), int)
    kinds, words, examples = Counter[str](), Counter[str](), dict[str, int]()
    for at, found in errors.items():
        for key, (kind, word) in found.items():
            if key not in others.get(at, ()):
                counts[at] += 1
                kinds[kind] += 1
                words[word] += 1
                examples.setdefault(word, at)
                examples.setdefault(f" {kind}", at)
    by_group = {
        column: {
            name: (int(counts[among].sum()), int(among[counts[among].argmax()]))
            for name, among in values
        }
        for column, values in groups.items()
    }
    by_kind = {kind: (kinds[kind], examples.get(f" {kind}")) for kind in KINDS}
    by_word = {word: (times, examples[word]) for word, times in words.most_common(_WORDS)}
    shown = {*np.argsort(-counts, kind="stable")[:_UTTERANCES].tolist()}
    tables: list[Mapping[str, Any]] = [by_kind, by_word, *by_group.values()]
    for parts in tables:
        shown |= {
            at for _, at in sorted(parts.values(), key=lambda part: -part[0])[:_GROUPS_PLAYED]
        }
    positions = sorted((at for at in shown - {None} if counts[at]), key=lambda a: (-counts[a], a))
    return {
        "errors": int(counts.sum()),
        "utterances": int(np.count_nonzero(counts)),
        "parts": {"kind of error": by_kind, **by_group},
        "words": by_word,
        "shown": {at: int(counts[at]) for at in positions},
    }

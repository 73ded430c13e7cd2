"""Orders the models by their errors on the same utterances, and tests each against the first."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from speechmill.base.errors import UserError
from speechmill.comparing.transcripts import Transcripts
from speechmill.corpus.store import Utterance
from speechmill.evaluation.errors.intervals import compare, speaker_numbers
from speechmill.evaluation.recognition.assessment import ScoredSet
from speechmill.evaluation.recognition.slices import Groups
from speechmill.text.languages import is_unspaced
from speechmill.text.terms import Terms
from speechmill.text.writing.rules import Rules


@dataclass(frozen=True)
class Ranking:
    measure: str  # "wer", or "cer" if every language is written without spaces.
    rows: list[dict[str, Any]]  # Of `ranking.json`. docs/how-to/compare-models.md has the keys.
    scored: dict[str, ScoredSet]  # By model, in the order in which they were given.
    groups: dict[str, Groups]  # The languages, and then each slice.
    not_ranked: dict[str, str]  # Each model, and why.
    notes: list[str]  # On the rows that are left out.


def rank(
    models: Sequence[Transcripts],
    failed: Mapping[str, str],
    utterances: Sequence[Utterance],
    slices: Mapping[str, Groups],
    rules: Rules,
    terms: Terms = (),
) -> Ranking:
    """Only the languages that every model lacks are left out, as far as some model has the rest."""
    absent = min((model.lacks for model in models), key=len, default=set())
    if absent >= {u.language for u in utterances}:
        absent = set()
    not_ranked = dict(failed) | {
        model.name: f"It lacks {', '.join(sorted(model.lacks - absent))}."
        for model in models
        if model.lacks - absent
    }
    if not (models := [model for model in models if model.name not in not_ranked]):
        reasons = "".join(f"\n  {name}: {why}" for name, why in not_ranked.items())
        raise UserError(f"No model can be ranked.{reasons}")
    known = np.array([u.language not in absent for u in utterances])
    trained = np.array([any(u.row in m.trained_rows for m in models) for u in utterances])
    shared = known & np.array([all(u.row in m.by_row for m in models) for u in utterances])
    if not shared.any():
        raise UserError(
            "No row can be scored for all the models: each was trained on, or does not decode. "
            "Give other audio with --on."
        )
    left_out = {
        f"in {', '.join(sorted(absent))}, which the ranked models lack": ~known,
        "that a model was trained on": known & trained,
        "whose audio does not decode": known & ~trained & ~shared,
    }
    notes = [
        f"Rows {what} are left out for all: {mask.sum():,}, such as "
        f"{utterances[mask.argmax()].sample_id!r}."
        for what, mask in left_out.items()
        if mask.any()
    ]
    utterances = [utterances[at] for at in np.flatnonzero(shared).tolist()]
    slices = {name: groups.take(shared) for name, groups in slices.items()}
    scored = {
        model.name: ScoredSet(
            utterances, [model.by_row[u.row] for u in utterances], slices, rules, terms
        )
        for model in models
    }
    codes, numbers = np.unique([u.language for u in utterances], return_inverse=True)
    measure = "cer" if all(map(is_unspaced, codes.tolist())) else "wer"
    table = [_row(model, scored[model.name]) for model in models]
    table.sort(key=lambda row: (row[measure], row["cer"]))
    tests = [paired_test(scored[row["model"]], scored[table[0]["model"]], measure) for row in table]
    for row, test in zip(table, [None, *_corrected(tests[1:])], strict=True):
        row["behind_first"] = test
    groups = {"language": Groups(codes.tolist(), numbers)} | slices
    return Ranking(measure, table, scored, groups, not_ranked, notes)


def paired_test(one: ScoredSet, other: ScoredSet, measure: str) -> dict[str, Any]:
    errors, lengths = ("word_errors", "words") if measure == "wer" else ("char_errors", "chars")
    counts, speakers = vars(one.counts), speaker_numbers(u.speaker for u in one.utterances)
    return asdict(compare(counts[errors], vars(other.counts)[errors], counts[lengths], speakers))


def _corrected(tests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """By Holm's method, since one of a sweep's many tests would otherwise pass by chance."""
    least = 0.0
    for place, test in enumerate(sorted(tests, key=lambda test: test["p_value"])):
        test["p_value"] = least = min(1.0, max(least, (len(tests) - place) * test["p_value"]))
    return tests


def _row(model: Transcripts, scored: ScoredSet) -> dict[str, Any]:
    scores = scored.scores()
    for key in ("base", "overlap", "loops", "unreadable", "trained_on"):  # Not known of each here.
        scores.pop(key)
        scores.pop(f"{key}_ids", None)
    return {"model": model.name, **scores, "size_bytes": model.size_bytes}


def verdict(test: Mapping[str, Any], is_small_sample: bool) -> str:
    """In a few words, to follow the difference."""
    if is_small_sample:  # The test would be far too sure.
        return "too few speakers to test"
    return f"p = {test['p_value']:.2g}" + ("" if test["p_value"] < 0.05 else ", may be chance")

"""The error rate on the words of listed terms, apart from that on all other words.

As in Le and others' B-WER and U-WER: a substitution or deletion belongs to the reference's word,
and an insertion to the inserted word.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from speechmill.evaluation.errors.alignment import align
from speechmill.text.equivalence import as_compared
from speechmill.text.terms import Terms
from speechmill.text.writing.choices import JOINER

_Phrases = dict[str, list[list[str]]]  # By first word.


def count_listed(
    references: Iterable[str],
    hypotheses: Iterable[str],
    languages: Sequence[str | None],
    terms: Terms,
) -> np.ndarray:
    """[utterances, 2]: the errors on listed words, and those words. Texts are as compared."""
    counts, phrases = [], {code: _phrases(terms, code) for code in {*languages}}
    for reference, hypothesis, code in zip(references, hypotheses, languages, strict=True):
        expected, heard = (_are_listed(t.split(), phrases[code]) for t in (reference, hypothesis))
        errors, ours, theirs = 0, iter(expected), iter(heard)
        for word, written in align(reference, hypothesis):
            is_listed, writes_listed = word and next(ours), written and next(theirs)
            errors += word != written and bool(is_listed if word else writes_listed)
        counts.append((errors, sum(expected)))
    return np.array(counts, np.int32).reshape(-1, 2)


def listed_rates(listed: np.ndarray, whole: dict[str, Any]) -> dict[str, Any]:
    """`whole` has the `errors` and `words` of the whole texts. With no words, a rate is None."""
    wrong, said = listed.sum(0).tolist()
    parts = {"listed": (wrong, said), "other": (whole["errors"] - wrong, whole["words"] - said)}
    rates = {
        key: {"wer": wrong / said if said else None, "errors": wrong, "words": said}
        for key, (wrong, said) in parts.items()
    }
    return {"terms": rates}


def describe_listed(rates: dict[str, Any]) -> str:
    listed, other = (
        f"{row['errors']:,} errors in {row['words']:,} {key} words"
        + (f" ({row['wer']:.1%})" if row["words"] else "")
        for key, row in rates.items()
    )
    return f"Terms: {listed}, and {other}."


@lru_cache(16)
def _phrases(terms: Terms, language: str | None) -> _Phrases:
    phrases: _Phrases = {}
    for term in terms:
        if words := as_compared(term, term, language)[0].replace(JOINER, " ").split():
            phrases.setdefault(words[0], []).append(words)
    return phrases


def _are_listed(words: list[str], phrases: _Phrases) -> list[bool]:
    """A phrase's words count only where the whole of it stands."""
    owners = [at for at, word in enumerate(words) for _ in word.split(JOINER)]
    parts, listed = JOINER.join(words).split(JOINER), set[int]()
    for at, part in enumerate(parts):
        for phrase in phrases.get(part, ()):
            if parts[at : at + len(phrase)] == phrase:
                listed.update(owners[at : at + len(phrase)])
    return [at in listed for at in range(len(words))]

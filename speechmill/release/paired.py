"""Counts the new model's errors and the live one's, on the same utterances of one test set."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from speechmill.evaluation.errors.intervals import compare, is_small_sample, speaker_numbers
from speechmill.evaluation.scoring import Counts, compared, count_errors, in_blocks
from speechmill.text.languages import is_unspaced
from speechmill.text.writing.rules import USUAL, Rules


class Row(NamedTuple):
    language: str
    reference: str
    hypothesis: str
    live: str | None = None  # None where the live model cannot be scored fairly.
    speaker: str | None = None


@dataclass(frozen=True)
class Paired:
    """One entry for each utterance."""

    ours: Counts
    theirs: Counts
    shared: np.ndarray  # Whether the live model wrote a text.
    differs: np.ndarray  # Whether that is another text than the new model's.
    codes: np.ndarray
    speakers: np.ndarray
    by_characters: list[str]  # The languages whose errors are counted in characters.

    @classmethod
    def count(cls, rows: Iterable[Row], measure: str, rules: Rules = USUAL) -> Self:
        ours, theirs = [], []
        columns = [[np.zeros(0, kind) for kind in (bool, bool, str, np.int64)]]
        for block in in_blocks(rows):
            codes, expected, new, live, voices = zip(*block, strict=True)
            ours.append(count_errors(*compared(expected, new, codes, rules)))
            theirs.append(count_errors(*compared(expected, [t or "" for t in live], codes, rules)))
            shared = np.array([row.live is not None for row in block])
            differs = np.array([row.live != row.hypothesis for row in block])
            columns.append([shared, differs, np.array(codes), speaker_numbers(voices)])
        shared, differs, languages, speakers = map(np.concatenate, zip(*columns, strict=True))
        unspaced = [*filter(is_unspaced, np.unique(languages).tolist())] if measure != "wer" else []
        counts = Counts.joined(ours), Counts.joined(theirs)
        return cls(*counts, shared, differs, languages, speakers, unspaced)

    @property
    def languages(self) -> list[str]:
        return np.unique(self.codes).tolist()

    def totals(self, chosen: np.ndarray | slice) -> dict[str, int]:
        errors, live_errors, words = self._in_measure(chosen)
        sums = {"errors": errors.sum(), "live_errors": live_errors.sum(), "words": words.sum()}
        return {key: int(value) for key, value in sums.items()} | {"utterances": len(words)}

    def comparison(self) -> dict[str, Any] | None:
        """On the utterances that both transcribed. See docs/reference/evaluation.md."""
        if not (shared := self.shared).any():
            return None
        test = compare(*self._in_measure(shared), self.speakers[shared])
        each = {c: shared & (self.codes == c) for c in np.unique(self.codes[shared]).tolist()}
        sides = {"new": self.ours, "live": self.theirs}
        return {
            **self.totals(shared),
            "differing": int(self.differs[shared].sum()),
            "difference": test.difference,
            "interval": list(test.interval),
            "p_value": test.p_value,
            "small_sample": is_small_sample(self.speakers[shared]),
            "languages": {code: self.totals(chosen) for code, chosen in each.items()},
            "by_characters": [code for code in self.by_characters if code in each],
            "cer": {
                code: {side: counts.summary(chosen)["cer"] for side, counts in sides.items()}
                for code, chosen in each.items()
            },
        }

    def _in_measure(self, chosen: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The new model's errors, the live one's, and the references' lengths."""
        ours, theirs, unspaced = self.ours, self.theirs, np.isin(self.codes, self.by_characters)
        return (
            np.where(unspaced, ours.char_errors, ours.word_errors)[chosen],
            np.where(unspaced, theirs.char_errors, theirs.word_errors)[chosen],
            np.where(unspaced, ours.chars, ours.words)[chosen],
        )


def name_measure(codes: Iterable[str], by_characters: Sequence[str]) -> tuple[str, str]:
    """What the rate over these languages is called, and what it counts."""
    present = {*codes}
    if not (unspaced := sorted(present & {*by_characters})):
        return "WER", "words"
    if len(unspaced) == len(present):
        return "CER", "characters"
    return f"error rate (by characters in {', '.join(unspaced)})", "words and characters"

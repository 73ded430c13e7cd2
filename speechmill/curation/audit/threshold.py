"""Learns from a corpus what its right transcripts score, with no labels, and so what is suspect."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from speechmill.params.auditing import THRESHOLD

MEASURES = ("loss", "added", "missing", "word", "decoy")  # Of `Evidence`. The last is a yardstick.
# A strong model scores most rows alike, and any slip of its own would then stand out. The loss is
# a share of a wrong text's, the stretches are in letters, and the word in nats.
_LEAST_SPREAD = np.array([0.11, 1.6, 2.0, 3.5])
_MOST_WRONG, _LIKELY = 0.45, 0.75
_ALIKE = 0.75  # If the median text costs this share of a wrong one, the bells cannot be told apart.
_ROUNDS, _BETTER_ROWS = 30, 0.3


@dataclass(frozen=True)
class Scale:
    """What is usual for one model and one language."""

    decoy: float
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def fit(cls, measures: np.ndarray) -> Self:
        """`measures` is [rows, MEASURES]. Most rows must be right."""
        known = measures[np.isfinite(measures[:, -1]), -1]
        decoy = max(float(np.median(known)), 0.1) if len(known) else 1.0
        values, decoys = _in_units(measures, decoy)
        right = _chance_of_right(values[:, 0], decoys)
        # From narrow to as wide as the rows need: from wide, wrong rows could keep it so.
        centre, spread = np.median(values, axis=0), _LEAST_SPREAD
        for _ in range(_ROUNDS):
            weights = right * ((values - centre) / spread < THRESHOLD).all(axis=1) + 1e-9
            centre, high = np.quantile(
                values, [0.5, 0.8], axis=0, weights=weights, method="inverted_cdf"
            )
            # The upper side alone, since the lower is cut off at 0. Few rows tell it less surely.
            spread = np.maximum((high - centre) / 0.84 * (1 + 5 / len(values)), _LEAST_SPREAD)
        # Wrong words lie close above the model's own slips, and would widen that spread. The
        # better rows alone say how weak the model is.
        centre[-1] = np.quantile(values[:, -1], _BETTER_ROWS)
        spread[-1] = _LEAST_SPREAD[-1] + centre[-1]
        # Where wrong texts are common, a row is likely to be one sooner than it stands out.
        if (likely := values[(right < 1 - _LIKELY) & (values[:, 0] > centre[0]), 0]).size:
            narrower = min(spread[0], (likely.min() - centre[0]) / THRESHOLD)
            spread[0] = max(narrower, _LEAST_SPREAD[0])
        return cls(decoy, centre, spread)

    def suspicion(self, measures: np.ndarray) -> np.ndarray:
        """How many spreads each row's worst measure lies above the usual."""
        values, _ = _in_units(measures, self.decoy)
        return np.asarray(((values - self.centre) / self.spread).max(axis=1))


def _in_units(measures: np.ndarray, usual_decoy: float) -> tuple[np.ndarray, np.ndarray]:
    """The measures and the decoys. A clip's own decoy knows the clip, and the usual is steadier."""
    decoys = np.nan_to_num(measures[:, -1], nan=usual_decoy).clip(min=usual_decoy / 4)
    unit = np.sqrt(decoys * usual_decoy)
    return np.column_stack([measures[:, 0] / unit, measures[:, 1:-1]]), decoys / unit


def _chance_of_right(losses: np.ndarray, decoys: np.ndarray) -> np.ndarray:
    """A mixture of two bells, of which the decoys give that of the wrong texts.

    So many wrong texts cannot widen the scale until it hides them. And where the model cannot tell
    right from wrong, all rows count alike, and few stand out.
    """
    if np.median(losses) > _ALIKE * np.median(decoys):
        return np.ones(len(losses))
    values = np.sqrt(losses.clip(min=0))
    low, middle, high = np.quantile(np.sqrt(decoys), [0.16, 0.5, 0.84])
    # Nothing is too bad a fit to be a wrong text.
    wrong = _bell(np.minimum(values, middle), middle, (high - low) / 2)
    right = (values <= np.median(values)).astype(float)
    for _ in range(_ROUNDS):
        mean = np.average(values, weights=right)
        deviation = np.sqrt(np.average((values - mean) ** 2, weights=right))
        share = np.clip(1 - right.mean(), 0.01, _MOST_WRONG)
        fits = (1 - share) * _bell(values, mean, deviation) + 1e-12
        right = fits / (fits + share * wrong)
    return right


def _bell(values: np.ndarray, mean: float, deviation: float) -> np.ndarray:
    deviation = max(deviation, 0.05)
    return np.asarray(np.exp(-0.5 * ((values - mean) / deviation) ** 2) / deviation)

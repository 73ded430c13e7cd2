"""What the search and the likelihood need of a transducer's predictor and joiner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

MOST_TOKENS_PER_FRAME = 10  # As in NeMo and transformers.


@dataclass(frozen=True)
class Heads:
    # Tokens [rows] and states [rows, *state], to predictions [rows, width] and the next states.
    predict: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
    # Frames and predictions, a row for each, to the logits of the tokens and then the durations.
    join: Callable[[np.ndarray, np.ndarray], np.ndarray]
    state: tuple[int, int, int]  # The shape of the LSTM's: (2, layers, width).
    blank: int
    durations: Sequence[int]  # In frames. Empty for a plain RNN-T.
    most_per_frame: int = MOST_TOKENS_PER_FRAME

    @property
    def leaps(self) -> Sequence[int]:
        """How far a token may move on. A blank moves on by at least one frame."""
        return self.durations or (0,)

    def start(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        return self.predict(np.full(rows, self.blank), np.zeros((rows, *self.state), np.float32))

    def scores(self, frames: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-probabilities of the tokens, and of the `leaps`."""
        logits = self.join(frames, predicted)
        if not self.durations:
            return log_softmax(logits), np.zeros((len(logits), 1), np.float32)
        tokens, leaps = np.split(logits, [-len(self.durations)], axis=1)
        return log_softmax(tokens), log_softmax(leaps)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return shifted

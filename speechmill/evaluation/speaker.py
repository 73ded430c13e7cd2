"""What a text-to-speech recipe's `load` returns."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from speechmill.base.errors import UserError

if TYPE_CHECKING:  # Reading params.yaml imports this module.
    import numpy as np


@dataclass(frozen=True)
class Sampling:
    steps: int = 32
    guidance: float = 2.0  # Adds this many times what the text changes; 0 is no guidance.
    speaker: str | None = None  # One of the model's `speakers`; None is its default.
    speed: float = 1.0  # 2 is twice as fast.


@dataclass(frozen=True)
class Voice:
    waveform: "np.ndarray"  # At the speaker's sample rate.
    transcript: str


class TooLong(UserError):
    """The model cannot say this much at once."""


class Speaker(Protocol):
    """It may also have `speakers`, a list of names with the default first; `default_speakers`,
    where that depends on the language; its own `sampling`; and the `front_end` that it reads with.
    """

    @property
    def sample_rate(self) -> int: ...

    @property
    def languages(self) -> Collection[str]: ...

    def speak(
        self, text: str, language: str, sampling: Sampling, voice: Voice | None = None
    ) -> "np.ndarray":
        """A mono waveform, with all randomness from PyTorch's default generators.

        An empty `text` is one withheld: the model says what it likes.
        """

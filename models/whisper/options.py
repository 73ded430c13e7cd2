"""The `model:` key of a `whisper` entry."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from speechmill.base.settings import added
from speechmill.params.shapes import MultiHead

# transformers' name for the architecture, by which `transcribe` knows a hub model's recipe.
MODEL_TYPE = "whisper"
POSITIONS_PER_SECOND = 50  # Of the encoder.


class Options(MultiHead):
    # Seconds that the encoder hears, or the corpus's longest clip; by default, the model's own.
    # With "batch" it keeps its own, but most training batches are cut to their longest clip.
    window: PositiveFloat | Literal["longest", "batch"] | None = None
    full_window_share: float = added(0.04, ge=0, le=1)  # Of those batches.
    # Of the training batches, those whose clips lie end to end in as few windows as hold them.
    join_share: float = added(0.0, ge=0, le=1)
    timestamp_share: float = added(0.0, ge=0, le=1)  # Of the windows in training.
    # The pretrained token embeddings are not trained, unless the tokenizer has gained tokens.
    keep_vocabulary: bool = added(False)
    label_smoothing: float = Field(0.0, ge=0, lt=1)

    # The shape of a model that is not pretrained; by default, large-v3's.
    mel_bins: PositiveInt = 128
    layers: PositiveInt = 32
    width: int = Field(1280, ge=4)
    heads: PositiveInt = 20
    feed_forward: PositiveInt = 5120

    @field_validator("window", mode="before")
    @classmethod
    def _explain_window(cls, value: Any) -> Any:
        """Pydantic's own message would speak of only one side of the union."""
        is_seconds = type(value) in (int, float) and value > 0
        if value not in (None, "longest", "batch") and not is_seconds:
            raise ValueError(
                f'should be a number of seconds or "longest" or "batch", not {value!r}.'
            )
        return value

"""A model's `batch:` key. See docs/reference/params.md."""

from itertools import pairwise
from typing import Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from speechmill.base.settings import Settings, added


class BatchSettings(Settings):
    """Limits on one micro-batch, and how utterances are mixed. Every cap that is set holds."""

    max_seconds: PositiveFloat | None = None  # Utterances x the longest clip.
    max_utterances: PositiveInt | None = None
    max_tokens: PositiveInt | None = None  # Utterances x the longest sequence.
    max_sequence: PositiveInt | None = None  # Tokens of one utterance.
    min_duration_s: PositiveFloat | None = None  # Of one utterance, within the corpus's limits.
    max_duration_s: PositiveFloat | None = None
    max_hours: PositiveFloat | None = added(None)  # Of training audio, drawn at random.
    # Upper edges in seconds, which no batch crosses.
    buckets: tuple[PositiveFloat, ...] = ()
    # Utterances in a batch: one number, or one for each bucket.
    size: PositiveInt | tuple[PositiveInt, ...] | None = None
    # Languages are drawn in proportion to share^temperature.
    temperature: float = Field(default=1.0, ge=0, le=1)
    # How much shorter than a batch's longest clip the others may be; 1 gives random batches.
    # Their padding counts toward `max_seconds`: to compare at equal audio, cap them by `size`.
    looseness: float = Field(default=0.03, ge=0, le=1)
    # A step's batches span the range of durations. Otherwise they are alike in their work.
    mix_lengths: bool = added(False)
    short_first_epochs: int = Field(default=0, ge=0)
    # Sequences lie end to end, so `max_tokens` caps their sum.
    pack: bool = False
    # Of `train.augment.speed`, which sets it. The caps hold for clips slowed to this.
    slowest_speed: float = added(1.0, gt=0, le=1)

    @field_validator("buckets", mode="before")
    @classmethod
    def _allow_null(cls, value: object) -> object:
        """`null` is how a user switches off a preset's caps, and so its buckets too."""
        return () if value is None else value

    @field_validator("size", mode="wrap")
    @classmethod
    def _explain_size(cls, value: object, check: ValidatorFunctionWrapHandler) -> object:
        """Pydantic's own message would speak of only one side of the union."""
        try:
            return check(value)
        except ValidationError:
            raise ValueError(
                f"should be a whole number above 0, or a list of them, not {value!r}."
            ) from None

    @model_validator(mode="after")
    def _check_buckets(self) -> Self:
        if any(low >= high for low, high in pairwise(self.buckets)):
            raise ValueError(f"buckets must rise, as in [3, 5, 10], not {list(self.buckets)}.")
        if isinstance(self.size, tuple) and not 0 < len(self.size) == len(self.buckets):
            raise ValueError(
                f"size lists {len(self.size)} batch sizes for {len(self.buckets)} buckets; "
                "give one for each bucket, or a single number."
            )
        return self

    @model_validator(mode="after")
    def _check_packing(self) -> Self:
        padded = (
            "max_seconds",
            "max_utterances",
            "size",
            "buckets",
            "mix_lengths",
            "short_first_epochs",
        )
        if self.pack and (given := [key for key in padded if getattr(self, key)]):
            raise ValueError(f"{given[0]} is for padded batches. Remove it, or set pack to false.")
        if self.pack and not self.max_tokens:
            raise ValueError("pack needs max_tokens, the length to pack to.")
        return self

"""One entry of `corpus.sources`: where a manifest is, and how to read it."""

import re
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from speechmill.base.errors import did_you_mean
from speechmill.base.settings import Settings, added

Format = Literal[
    "parquet",
    "arrow",
    "jsonl",
    "csv",
    "lhotse",
    "kaldi",
    "webdataset",
    "ljspeech",
    "librispeech",
    "text_files",
    "fairseq",
    "label_studio",
]
Split = Literal["train", "dev", "test"]

# What `columns` can map a manifest's column to.
_FIELDS = (
    "sample_id",
    "language",
    "transcript",
    "speaker",
    "split",
    "duration_s",
    "start_s",
    "end_s",
    "audio_path",
    "tar_path",
    "tar_member_name",
    "tar_offset_data",
    "tar_nbytes",
)
COLUMNS = (
    *_FIELDS,
    "duration_ms",
    "start_ms",
    "end_ms",
    "start_sample",
    "end_sample",
    "channel",
    "channel_from_1",
    "recording_id",
    "labelled_by",
)


MIN_CONFIDENCE = 0.6  # Of a model's label, for it to be kept.

Value = str | bool | int | float


class Condition(Settings):
    """What a `filter` asks of one column. A value alone, or a list, stands for `include`."""

    include: tuple[Value, ...] | None = None
    exclude: tuple[Value, ...] = ()
    min: float | None = None
    max: float | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _values_alone(cls, value: Any, handler: Any) -> Any:
        given = value if isinstance(value, dict | Condition | None) else {"include": value}
        if isinstance(given, dict):
            given = given | {
                key: _listed(given[key])
                for key in ("include", "exclude")
                if given.get(key) is not None
            }
        return handler(given)

    @model_validator(mode="after")
    def _lets_some_through(self) -> Self:
        if not (self.include or self.exclude) and self.min is None and self.max is None:
            raise ValueError("give a value, a list of values, or include, exclude, min or max.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max.")
        return self


def _listed(given: Any) -> list[Value]:
    """YAML reads 2024-05-01 as a date, which a manifest has as text."""
    values = given if isinstance(given, list | tuple) else [given]
    if any(isinstance(value, dict | list | None) for value in values):
        raise ValueError("expected text, a number, true or false, or a list of those.")
    if any(isinstance(value, str) and re.fullmatch(r"[<>]=?\s*[-\d.]+", value) for value in values):
        raise ValueError("write a limit as {min: 0.8} or {max: 20}.")
    return [value if isinstance(value, Value) else str(value) for value in values]


class LabelSettings(Settings):
    """A source's `label`. A name alone stands for its `model`."""

    model: str = Field(min_length=1)
    languages: tuple[str, ...] = ()  # To choose among, for recordings that name none.
    beams: int = Field(1, ge=1)
    terms: str | None = Field(None, min_length=1)  # A file of those to favour.
    max_seconds: float = Field(15.0, ge=1)
    min_confidence: float = Field(MIN_CONFIDENCE, ge=0, le=1)
    agree_with: str | None = Field(None, min_length=1)  # A second model.
    max_disagreement: float = Field(0.1, ge=0, le=1)  # A share of a label's characters.
    ranks_of: str | None = None  # An entry. Without it, the one that has most ranks.

    @model_validator(mode="wrap")
    @classmethod
    def _a_name_alone(cls, value: Any, handler: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("name the model that labels, as in {model: openai/whisper-small}.")
        return handler({"model": value} if isinstance(value, str) else value)

    def models(self) -> dict[str, str]:
        """By their keys."""
        return self.model_dump(include={"model", "agree_with"}, exclude_none=True)


class Source(Settings):
    needs_text: ClassVar[bool] = True

    path: str = Field(min_length=1)  # A file, a folder or a glob.
    language: str | None = None  # For rows that name none.
    audio_root: str | None = None
    split: Split | None = None  # For every row.
    format: Format | None = None
    columns: dict[str, str] = Field(default_factory=dict)  # One of COLUMNS: the manifest's name.
    filter: dict[str, Condition] = added({})  # By a column's name.
    weight: float = added(1.0, ge=0.001, le=1000)  # How often its rows are drawn, beside others.
    label: LabelSettings | None = added(None)  # Its audio has no text, and a stage labels it.

    @field_validator("columns", mode="before")
    @classmethod
    def _numbers_as_names(cls, columns: Any) -> Any:
        """The columns of a list with no header go by number."""
        if not isinstance(columns, dict):
            return columns
        return {key: str(name) if type(name) is int else name for key, name in columns.items()}

    @field_validator("columns")
    @classmethod
    def _ours_first(cls, columns: dict[str, str]) -> dict[str, str]:
        """A mapping written the other way round, as a rename, has only one meaning too."""
        if columns.keys().isdisjoint(_FIELDS) and set(columns.values()) <= set(_FIELDS):
            return {ours: theirs for theirs, ours in columns.items()}
        for name in columns:
            if name not in COLUMNS:
                raise ValueError(f'unknown key "{name}"{did_you_mean(name, COLUMNS)}')
        return columns


class AudioSource(Source):
    """Its rows may have no transcript, and it may be nothing but audio."""

    needs_text: ClassVar[bool] = False


class StageLabels(Source):
    """The manifest that the `label` stage wrote. Its audio paths start at the project's root."""

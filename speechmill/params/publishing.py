"""The `publish:` and `prune:` keys of `params.yaml`, and the `convert:` key of a model."""

import re
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from speechmill.base.settings import Settings, added

Form = Literal["ct2", "ct2-int8", "onnx", "onnx-int8"]


class ConvertSettings(Settings):
    forms: tuple[Form, ...] = ()
    max_samples: PositiveInt = 200  # Of the dev rows, for the check.
    limit: float = Field(0.01, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _forms_alone(cls, value: Any) -> Any:
        value = [value] if isinstance(value, str) else value
        return {"forms": value} if isinstance(value, list) else value

    @field_validator("limit")
    @classmethod
    def _a_fraction(cls, rate: float) -> float:
        if rate > 1:
            raise ValueError(f"expected a fraction: write {rate:g}% as {rate / 100:g}.")
        return rate


class GateSettings(Settings):
    max_wer: float | None = Field(None, ge=0)
    require: Literal["better", "no_worse", "within_noise", "nothing"] = "no_worse"
    language_margin: float | None = Field(0.02, ge=0)
    cer_margin: float | None = Field(0.05, ge=0)
    no_speech_margin: float | None = Field(0.05, ge=0)
    quality_margin: float | None = added(0.3, ge=0)  # Of a predicted opinion score, from 1 to 5.
    likeness_margin: float | None = added(0.05, ge=0)  # Of a cosine.
    measure: Literal["wer", "by_language"] = "by_language"
    keep_languages: bool = True
    refuse_diverged: bool = True
    min_utterances: PositiveInt = 20  # In each test set, and in each of its languages.
    untested_languages: tuple[str, ...] = ()  # These may have fewer.
    # Live versions, so that the leave ends once another is live.
    accept_smaller_test_set: tuple[str, ...] = ()

    @field_validator("untested_languages", "accept_smaller_test_set", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator(
        "max_wer", "language_margin", "cer_margin", "no_speech_margin", "likeness_margin"
    )
    @classmethod
    def _a_fraction(cls, rate: float | None) -> float | None:
        if rate is not None and rate > 1:  # Taken as it stands, it would let anything through.
            raise ValueError(f"expected a fraction: write {rate:g}% as {rate / 100:g}.")
        return rate


class PublishSettings(Settings):
    url: str = "data/releases"  # A folder, or s3://bucket/prefix on R2.
    gate: GateSettings = GateSettings()
    # The Hub's identifier, for the model card: one for all entries, or one for each by name.
    license: str | dict[str, str] | None = added(None)

    @field_validator("url")
    @classmethod
    def _folder_or_bucket(cls, url: str) -> str:
        # The message leaves the value out: a mistaken URL may hold a password.
        is_url = re.match(r"[A-Za-z][\w+.-]+:/", url)
        if not url.strip() or (is_url and not re.fullmatch(r"s3://[\w.-]+(/.*)?", url)):
            raise ValueError(
                "expected a folder or s3://bucket/prefix. R2's address and keys go in the "
                "environment or .env; see docs/how-to/publish.md."
            )
        return url

    @field_validator("license")
    @classmethod
    def _hub_identifiers(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: cls._hub_identifiers(one) for name, one in value.items()}
        if value is not None and not re.fullmatch(r"[A-Za-z][A-Za-z0-9.+_-]*", value):
            raise ValueError("expected the Hub's identifier, such as apache-2.0 or cc-by-4.0.")
        return value and value.lower()


class PruneSettings(Settings):
    keep_runs: NonNegativeInt = 1  # Finished ones, of each entry.
    keep_milestones: NonNegativeInt = 1  # Of each run that is kept.
    keep_releases: int = Field(3, ge=2)  # The live one, and those that were live before it.

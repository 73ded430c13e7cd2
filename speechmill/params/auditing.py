"""The `audit:` key of `params.yaml`, which names the entries whose training rows are audited."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, model_validator

from speechmill.base.errors import UserError, did_you_mean
from speechmill.base.paths import ModelPaths
from speechmill.base.settings import Settings, parse_settings
from speechmill.params.entry import ModelSettings

Reason = Literal[
    "other_text",
    "words_missing",
    "words_added",
    "wrong_word",
    "wrong_language",
    "no_speech",
    "clipped",
    "duplicate_audio",
]
THRESHOLD = 3.5


class AuditSettings(Settings):
    action: Literal["drop", "relabel"] = "drop"
    model: str | None = Field(None, min_length=1)  # Without one, the stage trains its own.
    folds: int | None = Field(None, ge=1, le=10)  # How many. None chooses 1 or 2.
    effort: float = Field(0.4, gt=0, le=10)  # The steps of each, as a share of the entry's.
    threshold: PositiveFloat = THRESHOLD
    keep: tuple[Reason, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _true_is_the_defaults(cls, value: Any) -> Any:
        if value is False:
            raise ValueError("to turn this audit off, remove its line.")
        return {} if value is True else value


def read_audits(
    section: dict[str, Any] | bool | None, models: Mapping[str, ModelSettings]
) -> dict[str, AuditSettings]:
    example = f"Write `audit: {{{next(iter(models), 'MODEL')}: true}}`, or remove the key."
    if section is True:
        raise UserError(f"params.yaml, audit: expected the names of models. {example}")
    audits = {}
    for name, value in (section or {}).items():
        where = f"params.yaml, audit.{name}"
        if name not in models:
            raise UserError(f"{where}: no such model{did_you_mean(str(name), models)} {example}")
        audits[name] = audit = parse_settings(AuditSettings, value, key=f"audit.{name}")
        if models[name].evaluate.asr and not audit.model:
            raise UserError(f"{where}.model: {name} is text to speech, so name a recogniser.")
        if audit.model and Path(audit.model).absolute() == ModelPaths(name).export.absolute():
            raise UserError(
                f"{where}.model: {name} would be trained again after each audit, without end. "
                "Name a copy of that export, or remove the key."
            )
    return audits

"""`params.yaml`, typed and validated."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zoneinfo import available_timezones

from pydantic import field_validator

from speechmill.base.errors import UserError, did_you_mean
from speechmill.base.paths import PARAMS, ROOT, ModelPaths
from speechmill.base.settings import Settings, parse_settings
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.source import LabelSettings
from speechmill.params.auditing import AuditSettings, read_audits
from speechmill.params.entry import AUTO_BATCH, ModelSettings, resolve_entry
from speechmill.params.publishing import PruneSettings, PublishSettings
from speechmill.params.yaml_files import read_yaml
from speechmill.text.writing.rules import USUAL, Rules

# A JSON object of dotted keys and values, laid over the file for one flow run's stages.
OVERRIDES = "SPEECHMILL_OVERRIDES"


class ScheduleSettings(Settings):
    cron: str | None = None  # Prefect checks it, when the deployments are made.
    timezone: str = "UTC"
    models: tuple[str, ...] | None = None
    prune: bool = False

    @field_validator("timezone")
    @classmethod
    def _a_known_zone(cls, zone: str) -> str:
        if zone != "UTC" and zone not in (zones := available_timezones()):
            hint = did_you_mean(zone, zones)
            hint = hint if "did you mean" in hint else '; name one such as "Asia/Kolkata".'
            raise ValueError(f'unknown time zone "{zone}"{hint}')
        return zone


class _File(Settings):
    corpus: CorpusSettings
    models: dict[str, Any]
    audit: dict[str, Any] | bool | None = None  # `read_audits` says what to write for `true`.
    scoring: Rules = USUAL
    publish: PublishSettings = PublishSettings()
    prune: PruneSettings = PruneSettings()
    schedule: ScheduleSettings = ScheduleSettings()

    @field_validator("models")
    @classmethod
    def _names_fit_paths_and_commands(cls, models: dict[str, Any]) -> dict[str, Any]:
        for name in models:
            if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
                raise ValueError(f'the name "{name}" may hold only letters, digits, "-" and "_".')
        return models


@dataclass(frozen=True)
class Params:
    corpus: CorpusSettings
    models: dict[str, ModelSettings]
    publish: PublishSettings
    prune: PruneSettings = field(default_factory=PruneSettings)
    audit: dict[str, AuditSettings] = field(default_factory=dict)  # By entry, if it has one.
    scoring: Rules = USUAL

    def model(self, name: str) -> ModelSettings:
        if name not in self.models:
            raise UserError(f'params.yaml has no model "{name}"{did_you_mean(name, self.models)}')
        return self.models[name]

    def labelling_entry(self, label: LabelSettings) -> ModelSettings | None:
        """The one whose ranks label a source."""
        entries = [self.models[label.ranks_of]] if label.ranks_of else self.models.values()
        return max(entries, key=lambda e: e.train.nodes * e.train.processes, default=None)


def read_params(root: Path = ROOT) -> Any:
    """The file's own values with a flow run's overrides, unchecked and without presets."""
    values = read_yaml(root / PARAMS)
    for key, value in json.loads(os.environ.get(OVERRIDES) or "{}").items():
        values = _overridden(values, key.split("."), value, key)
    return values


def load_params(root: Path = ROOT) -> Params:
    file = parse_settings(_File, read_params(root))
    models = {
        name: resolve_entry(entry, root, f"models.{name}") for name, entry in file.models.items()
    }
    for name in file.publish.license if isinstance(file.publish.license, dict) else ():
        _require_model(name, models, "params.yaml, publish.license")
    for number, label in file.corpus.sources_to_label().items():
        _check_label(label, models, root, f"params.yaml, corpus.sources.{number}.label")
    audits = read_audits(file.audit, models)
    return Params(file.corpus, models, file.publish, file.prune, audits, file.scoring)


def _require_model(name: str, models: Collection[str], where: str) -> None:
    if name not in models:
        raise UserError(f'{where}: there is no model "{name}"{did_you_mean(name, models)}')


def _check_label(label: LabelSettings, models: Collection[str], root: Path, where: str) -> None:
    if label.ranks_of is not None:
        _require_model(label.ranks_of, models, f"{where}.ranks_of")
    for key, model in label.models().items():
        place = (root / model).resolve()
        for paths in map(ModelPaths, models):
            made = ((root / folder).resolve() for folder in (paths.export, paths.converted))
            if (model == paths.name and not place.exists()) or any(map(place.is_relative_to, made)):
                raise UserError(
                    f"{where}.{key}: {paths.name} trains on these labels, so it would label and "
                    "train again without end. Name one of its releases, or a copy of its export."
                )


def load_schedule(root: Path, models: list[str]) -> ScheduleSettings:
    """Reads only its own key, so that a mistake elsewhere is reported by the run that meets it."""
    values = (read_yaml(root / PARAMS) or {}).get("schedule")
    schedule = parse_settings(ScheduleSettings, values, key="schedule")
    for name in schedule.models or ():
        _require_model(name, models, "params.yaml, schedule.models")
    return schedule


def _overridden(section: Any, path: list[str], value: Any, key: str) -> Any:
    """A copy, since a YAML anchor may share `section` with another entry."""
    if not path:
        return value
    first, *rest = path
    if isinstance(section, list):
        if not first.isdecimal() or int(first) >= len(section):
            raise UserError(f'The override {key}: "{first}" is not a place in that list, from 0.')
        at = int(first)
        return [*section[:at], _overridden(section[at], rest, value, key), *section[at + 1 :]]
    if section == "auto":  # `batch: auto`.
        section = AUTO_BATCH
    section = section if isinstance(section, dict) else {}
    # DVC makes its stages from the file, and would never run an entry that an override added.
    if key == ".".join(["models", *path]) and first not in section:
        raise UserError(f'The override {key}: no model "{first}"{did_you_mean(first, section)}')
    return {**section, first: _overridden(section.get(first), rest, value, key)}

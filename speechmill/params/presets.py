"""An entry's preset. It is pinned when the entry first trains, so a better one restarts no run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speechmill.base.errors import UserError, did_you_mean
from speechmill.base.paths import is_clone
from speechmill.base.record import editing_record, read_record
from speechmill.params.recipes import hash_text, recipe_folder
from speechmill.params.yaml_files import read_yaml


def read_preset(entry: Mapping[str, Any], root: Path | None, key: str) -> dict[str, Any]:
    """`entry` stands under `key` in `params.yaml`. A preset that the user wrote is never pinned."""
    presets, name = _preset_files(entry["recipe"], root), str(entry.get("preset", "tiny"))
    pinned = read_record(root).presets.get(pin_name(entry, key))
    if pinned is not None and not (name in presets and _is_users(presets[name], root)):
        return pinned
    if name not in presets:
        hint = did_you_mean(name, presets)
        raise UserError(f'params.yaml, {key}.preset: unknown preset "{name}"{hint}')
    return dict(read_yaml(presets[name]))


def pin_preset(entry: Mapping[str, Any], root: Path, key: str) -> None:
    file = _preset_files(entry["recipe"], root).get(str(entry.get("preset", "tiny")))
    if file and not _is_users(file, root):
        with editing_record(root) as record:
            record.presets.setdefault(pin_name(entry, key), read_yaml(file))


def pin_name(entry: Mapping[str, Any], key: str) -> str:
    preset, revision = entry.get("preset", "tiny"), entry.get("revision", 0)
    return f"{key}: {entry['recipe']} {preset}, revision {revision}"


def _preset_files(recipe: str, root: Path | None) -> dict[str, Path]:
    """A project may add presets in `models/RECIPE/`, without a copy of the recipe's code."""
    folders = [recipe_folder(recipe, root, "recipe"), *([root / "models" / recipe] if root else [])]
    return {file.stem: file for folder in folders for file in folder.glob("*.yaml")}


def _is_users(file: Path, root: Path | None) -> bool:
    if root is None or not file.absolute().is_relative_to((root / "models").absolute()):
        return False
    ejected = read_record(root).ejected
    if is_clone(root) and file.parent.name not in ejected:
        return False
    return hash_text(file.read_bytes()) != ejected.get(file.parent.name, {}).get(file.name)

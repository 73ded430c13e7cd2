"""Tells what only decodes from what decides a run, so that changing it trains nothing again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speechmill.base.paths import ROOT
from speechmill.params.recipes import import_from, recipe_folders
from speechmill.text import terms


def trained_options(recipe: str, model: Mapping[str, Any]) -> dict[str, Any]:
    """An entry's `model`, less the `DECODING_KEYS` of its recipe's `options.py`."""
    keys = _decoding_keys(recipe)
    return {key: value for key, value in model.items() if key not in keys}


def without_decoding(recipe: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """What `inventory` wrote for a stage, less those keys and the files that they name."""
    kept, prefixes = dict(inputs), tuple(f"model.{key}." for key in _decoding_keys(recipe))
    if "model" in (settings := inputs["settings"]):
        kept["settings"] = {**settings, "model": trained_options(recipe, settings["model"])}
    if named := inputs.get("pretrained"):
        kept["pretrained"] = {k: v for k, v in named.items() if not f"{k}.".startswith(prefixes)}
    return kept


def only_decodes(file: Path) -> bool:
    """Of a file in a tokenizer's folder, or in an export."""
    return file.name in ("decoding.json", terms.FILE) or ".arpa" in file.suffixes


def _decoding_keys(recipe: str) -> tuple[str, ...]:
    folder = recipe_folders(ROOT).get(recipe)  # An earlier run's recipe may be gone.
    return getattr(import_from(folder, "options"), "DECODING_KEYS", ()) if folder else ()

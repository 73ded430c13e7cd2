"""What an entry is built from: `pretrained`, and the models and files named under `model:`."""

from speechmill.base.errors import UserError
from speechmill.base.files import sha256_file
from speechmill.base.paths import ROOT
from speechmill.modeling.pretrained import ALL_FILES, fetch_pretrained, fingerprint_pretrained
from speechmill.params.entry import ModelSettings
from speechmill.params.recipes import import_from, recipe_folder


def _named(entry: ModelSettings) -> dict[str, tuple[str, tuple[str, ...]]]:
    """A recipe's `DOWNLOADS` has the keys that name a model, each with the files that it needs."""
    options = import_from(recipe_folder(entry.recipe, ROOT, "recipe"), "options")
    named = {"pretrained": (entry.pretrained, ALL_FILES)} if entry.pretrained else {}
    for key, files in getattr(options, "DOWNLOADS", {}).items():
        if entry.model[key]:
            named[f"model.{key}"] = entry.model[key], files
    return named


def fingerprint_downloads(entry: ModelSettings, where: str) -> dict[str, str]:
    named = _named(entry).items()
    models = {key: fingerprint_pretrained(name, f"{where}.{key}") for key, (name, _) in named}
    options = import_from(recipe_folder(entry.recipe, ROOT, "recipe"), "options")
    files = options.input_files(entry.model) if hasattr(options, "input_files") else {}
    for key, name in files.items():
        if not (ROOT / name).is_file():
            raise UserError(f"{where}.model.{key}: {name} is not a file.")
    return models | {f"model.{key}": sha256_file(ROOT / name) for key, name in files.items()}


def fetch_downloads(entry: ModelSettings) -> None:
    """Downloads them once, before the ranks start."""
    for key, (name, files) in _named(entry).items():
        fetch_pretrained(name, files, key)
    if entry.evaluate.asr:
        from speechmill.modeling.judge import fetch_judge  # Arrow is slow to import.

        fetch_judge(entry.evaluate)

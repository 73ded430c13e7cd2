"""`speechmill.json`, the one file in an export that is not the upstream library's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from speechmill.base.errors import UserError
from speechmill.base.files import read_json, write_json
from speechmill.modeling.model_types import is_parakeet, model_type
from speechmill.params.recipes import import_from, recipe_folders

FILE = "speechmill.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class ExportInfo:
    recipe: str
    fingerprint: str  # Of the run, whose folder and MLflow run it names.
    data_fingerprint: str
    step: int
    languages: list[str] = field(default_factory=list)  # Empty for a converted upstream model.
    # Of the whole run: `steps`, `skipped_steps` and, if it had dev rows, `dev_loss_finite` (1 or 0)
    # at its last evaluation. Empty if the run did not record them.
    health: dict[str, float] = field(default_factory=dict)
    averaged: list[int] = field(default_factory=list)  # If several steps were; `step` is the best.
    base_share: float | None = None  # Of the pretrained weights, if they were mixed in.

    def save(self, export: Path) -> None:
        """Last, since it lists the other files."""
        files = sorted(file for file in export.rglob("*") if file.is_file() and file.name != FILE)
        sizes = {file.relative_to(export).as_posix(): file.stat().st_size for file in files}
        about = {key: value for key, value in asdict(self).items() if value not in ({}, [], None)}
        write_json(export / FILE, {"format_version": _FORMAT_VERSION, **about, "sizes": sizes})

    @classmethod
    def load(cls, export: Path) -> "ExportInfo":
        values = read_json(export / FILE, format_version=_FORMAT_VERSION)
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})


def recipe_of(model: Path, root: Path | None) -> str | None:
    """The recipe that opens an export, or an upstream model's folder or file, if any does."""
    if (model / FILE).exists():
        return ExportInfo.load(model).recipe
    if is_parakeet(model):
        return "parakeet"
    config, kind = model / "config.json", model_type(model)
    suffixes = {file.suffix for file in (model.iterdir() if model.is_dir() else [model])}
    options = {
        name: import_from(folder, "options") for name, folder in recipe_folders(root).items()
    }
    for mark, found in (("MODEL_TYPE", {kind} - {None}), ("MODEL_SUFFIX", suffixes)):
        for name, module in options.items():
            if getattr(module, mark, None) in found:
                return name
    if not config.exists():
        raise UserError(f"{model} holds no model. Name an export, such as data/models/cohere.")
    return None


@contextmanager
def opening(model: Path) -> Iterator[None]:
    """Names a file that an export has lost, for which a library might quietly use a default.

    A shorter file may be a user's edit, so it is blamed only if loading fails.
    """
    is_export = (model / FILE).is_file()
    sizes = read_json(model / FILE, format_version=_FORMAT_VERSION)["sizes"] if is_export else {}
    remedy = "Copy, pull or export the model again."
    if missing := [name for name in sizes if not (model / name).is_file()]:
        raise UserError(f"{model} is incomplete: it lacks {missing[0]}. {remedy}")
    try:
        yield
    except Exception:
        for name, size in sizes.items():
            if (now := (model / name).stat().st_size) < size:
                raise UserError(
                    f"{model / name} is damaged: it has {now:,} bytes, and was exported with "
                    f"{size:,}. {remedy}"
                ) from None
        raise

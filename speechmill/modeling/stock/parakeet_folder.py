"""Reads a Parakeet in transformers' layout, for running it and for the recipes that train it."""

from pathlib import Path
from typing import Any

from speechmill.base.errors import UserError
from speechmill.base.files import read_json
from speechmill.base.startup import large_imports
from speechmill.modeling.model_types import HEADS, model_type
from speechmill.modeling.model_types import is_parakeet as is_parakeet


def load_parakeet(folder: Path) -> Any:
    """In fp32, mapped from its files. A `UserError` unless every tensor is there."""
    with large_imports():
        import transformers

        from speechmill.modeling.weights import load_weights

        kind = getattr(transformers, HEADS[model_type(folder) or ""])
    return load_weights(kind, folder).eval()


def require_file(folder: Path, *names: str) -> Path:
    """The first of `names` that is there, and that is whole."""
    remedy = "Download or copy the model again."
    for file in (folder / name for name in names):
        if file.is_file():
            try:
                read_json(file)
            except UserError:
                raise UserError(f"{file} is damaged. {remedy}") from None
            return file
    raise UserError(f"{folder} is incomplete: it lacks {names[0]}. {remedy}")

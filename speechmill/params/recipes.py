"""Finds a recipe by name, in the project's `models/` or else among those that ship."""

import hashlib
import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType

from speechmill.base.errors import UserError, did_you_mean
from speechmill.base.files import fingerprint
from speechmill.base.paths import is_clone, template
from speechmill.base.record import read_record
from speechmill.base.startup import large_imports

NO_RECIPE = "transformers"  # In place of a recipe's name, for a model that stock transformers runs.


def recipe_folders(root: Path | None) -> dict[str, Path]:
    places = [template()] if root is None else [template(), root]
    return {
        file.parent.name: file.parent
        for place in places
        for file in place.glob("models/*/recipe.py")
    }


def recipe_folder(name: str, root: Path | None, where: str) -> Path:
    folders = recipe_folders(root)
    if name not in folders:
        raise UserError(f'{where}: unknown recipe "{name}"{did_you_mean(name, folders)}')
    return folders[name]


def speaks(folder: Path) -> bool:
    """Whether a recipe is for text to speech, without the slow import of its model."""
    return bool(getattr(import_from(folder, "options"), "SPEAKS", False))


def edited_files(name: str, root: Path) -> dict[str, str]:
    """The hash of each Python file of a recipe that the user wrote, changed or deleted."""
    if name == NO_RECIPE:
        return {}
    folder, ejected = recipe_folder(name, root, "recipe"), read_record(root).ejected
    # In a clone of Speechmill, `models/` is the library's until a recipe is ejected.
    is_in_library = folder.parent.samefile(template() / "models")
    if is_in_library and not (name in ejected and is_clone(root)):
        return {}
    copied = {file: digest for file, digest in ejected.get(name, {}).items() if file[-3:] == ".py"}
    now = hash_files(folder, "*.py")
    changed = {file for file, _ in copied.items() ^ now.items()}
    return {f"models/{name}/{file}": now.get(file, "deleted") for file in sorted(changed)}


def hash_files(folder: Path, pattern: str) -> dict[str, str]:
    files = sorted(folder.rglob(pattern))
    return {file.relative_to(folder).as_posix(): hash_text(file.read_bytes()) for file in files}


def hash_text(text: bytes) -> str:
    # Git may check text out with CRLF.
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:16]


def require_extra(folder: Path, where: str) -> None:
    """A recipe's `EXTRA` names one of Speechmill's extras, and the package that it installs."""
    extra = getattr(import_from(folder, "options"), "EXTRA", None)
    if extra and not find_spec(extra):
        raise missing_extra(f"{where}: {folder.name} needs {extra}, which is not installed", extra)


def missing_extra(problem: str, extra: str) -> UserError:
    return UserError(f'{problem}. In your clone of Speechmill, run: pip install ".[{extra}]"')


def import_from(folder: Path, module: str) -> ModuleType:
    """Imports a module of a recipe's folder, whose files may import each other relatively."""
    # Named after the folder, so that it cannot clash with anything installed or another project.
    package = f"speechmill_recipe_{fingerprint(str(folder.resolve()))}"
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(folder.resolve())]
        sys.modules[package] = module_from_spec(spec)
    with large_imports():
        return importlib.import_module(f"{package}.{module}")

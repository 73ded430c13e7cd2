"""Copies one of the library's recipes into a project."""

import shutil
from pathlib import Path

from speechmill.base.errors import UserError
from speechmill.base.files import atomic_output
from speechmill.base.paths import is_clone, trust_project
from speechmill.base.record import editing_record
from speechmill.params.recipes import hash_files, recipe_folder


def eject_recipe(root: Path, name: str) -> None:
    """It starts no run over, since the record of the copied files tells them from later edits."""
    source, target = recipe_folder(name, None, "RECIPE"), root / "models" / name
    trust_project(root)
    if is_clone(root):  # In a clone the files are there, and may be edited already.
        with editing_record(root) as record:
            record.ejected.setdefault(name, {})
        return
    if code := next(target.rglob("*.py"), None):
        raise UserError(f"{code} is already there. To start again, move {target} away first.")
    with editing_record(root) as record:
        record.ejected[name] = hash_files(source, "*.py") | hash_files(source, "*.yaml")
    with atomic_output(target, folder=True) as out:
        leave_out = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, out, ignore=leave_out, dirs_exist_ok=True)
        if target.exists():  # With the project's own presets.
            shutil.copytree(target, out, symlinks=True, dirs_exist_ok=True)

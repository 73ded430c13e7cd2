"""Outputs that are either whole or absent, and the hashes that name content."""

import glob
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from speechmill.base.errors import UserError


def remove(path: Path) -> None:
    """Deletes a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_output(target: Path, *, folder: bool = False) -> Iterator[Path]:
    """Yields a path beside `target` to write, and renames it to `target` if the block succeeds.

    With `folder`, the path is a new, empty folder. An earlier `target` survives a failure.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target)
    aside = target.with_name(f".{target.name}.{os.getpid()}.partial")
    old = aside.with_suffix(".replaced")
    remove(aside)
    if folder:
        aside.mkdir()
    try:
        yield aside
        if folder and target.exists():
            target.rename(old)  # A rename cannot replace a folder that has files.
        aside.replace(target)
    finally:
        remove(aside)
    remove(old)


def readable_like_folder(file: Path) -> None:
    """safetensors lets only its owner read what it writes."""
    file.chmod(file.parent.stat().st_mode & 0o666)


def _remove_abandoned(target: Path) -> None:
    """Frees the space that killed writers of `target` left behind."""
    for path in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        pid = path.name.removeprefix(f".{target.name}.").removesuffix(".partial")
        if pid.isdigit():
            try:
                os.kill(int(pid), 0)
            except ProcessLookupError:
                remove(path)
            except PermissionError:
                pass  # Another user's process, still running.


def require_free(out: Path, command: str, names: Iterable[str], earlier: Collection[str]) -> None:
    """Refuses to write `names` in `out` over any file but the `earlier` ones of that command."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a folder.")
    for name in names:
        if os.path.lexists(out / name) and (name not in earlier or (out / name).is_dir()):
            raise UserError(
                f"{out / name} is in the way, and `speechmill {command}` did not write it. Move "
                "it, or choose another --out."
            )


def replace_files(
    new: Path, out: Path, command: str, names: Sequence[str], earlier: Collection[str]
) -> None:
    """Moves a whole result from `new` to `out`, a folder that may also hold a user's files.

    `names` move in their order. Only then are the other `earlier` files deleted.
    """
    require_free(out, command, names, earlier)
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).replace(out / name)
    for name in set(earlier).difference(names):
        (out / name).unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic_output(path) as out:
        out.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path, *, format_version: int | None = None) -> Any:
    """With `format_version`, refuses a file that a newer Speechmill wrote."""
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if format_version is not None and value.get("format_version", 1) > format_version:
        raise UserError(
            f"{path} has format version {value['format_version']}, and this Speechmill reads "
            f"up to {format_version}. Upgrade Speechmill."
        )
    return value


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(value: Any) -> str:
    """A short name for JSON-like data, the same on any machine."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]

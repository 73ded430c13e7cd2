"""Brings a version 1 project's files up to date, and removes its copies of the library's.

`shipped.json` has the hash of each file that `init` ever wrote into such a project, and so tells
those from the files that the user wrote or edited.
"""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from speechmill.base.errors import UserError
from speechmill.base.files import atomic_output, read_json, remove
from speechmill.base.paths import ROOT, is_clone, template
from speechmill.migrations.imports import missing_names, rewrite_imports
from speechmill.params.recipes import hash_text
from speechmill.params.yaml_files import read_yaml

_GRAPH = "dvc.yaml"
_IGNORE_FILES = (".dvcignore", ".gitignore")


@dataclass
class FileChanges:
    texts: dict[str, bytes | None] = field(default_factory=dict)  # By path. None removes a file.
    notes: list[str] = field(default_factory=list)

    def apply(self) -> Iterator[str]:
        for name, text in sorted(self.texts.items()):
            file = ROOT / name
            if text is None:
                remove(file)
            elif not file.exists() or file.read_bytes() != text:
                yield f"{'Updated' if file.exists() else 'Added':7} {name}"
                with atomic_output(file.resolve()) as out:
                    out.write_bytes(text)
        removed = {Path(name).parent for name, text in self.texts.items() if text is None}
        for folder in sorted(removed):
            yield f"Removed the library's files from {folder}/"
            remove(folder / "__pycache__")
            for emptied in (folder, folder.parent):
                with suppress(OSError):  # It holds files of the user's.
                    emptied.rmdir()
        yield from self.notes


@cache
def _shipped() -> dict[str, list[str]]:
    return dict(read_json(Path(__file__).with_name("shipped.json")))


def was_shipped(name: str, digest: str) -> bool:
    return digest in _shipped().get(name, ())


def is_unedited(file: Path) -> bool:
    name, digest = file.as_posix(), hash_text(file.read_bytes())
    ours = template() / name
    return was_shipped(name, digest) or (ours.is_file() and digest == hash_text(ours.read_bytes()))


def plan_files() -> FileChanges:
    """Changes nothing, and refuses a project whose own files would be lost or would break."""
    changes = FileChanges()
    if is_clone(ROOT):  # Git brings it up to date.
        return changes
    changes.texts[_GRAPH] = _graph()
    for name in _IGNORE_FILES:
        changes.texts[name] = _with_missing_lines(name)
    changes.texts |= {file.as_posix(): None for file in ROOT.glob("docs/*.md") if is_unedited(file)}
    for folder in sorted(ROOT.glob("models/*/")):
        _plan_recipe(folder, changes)
    _plan_pipeline(changes)
    for file in sorted({*ROOT.glob("stages/*.py"), *_library_files("stages")}):
        is_users = file.exists() and not is_unedited(file)
        changes.texts[file.as_posix()] = _migrated(file) if is_users else _library_text(file)
    return changes


def _plan_recipe(folder: Path, changes: FileChanges) -> None:
    """A recipe's files import each other, so one edit keeps them all."""
    code = sorted(folder.rglob("*.py"))
    if all(map(is_unedited, code)):
        copies = (file for file in (*code, *folder.glob("*.yaml")) if is_unedited(file))
        changes.texts |= {file.as_posix(): None for file in copies}
        return
    changes.texts |= {file.as_posix(): _migrated(file) for file in code}
    if (template() / folder).is_dir():
        changes.notes.append(f"You edited {folder}, so it stays, and lacks the library's fixes.")


def _plan_pipeline(changes: FileChanges) -> None:
    code = sorted(ROOT.glob("pipeline/**/*.py"))
    if not any(file.as_posix() in _shipped() and not is_unedited(file) for file in code):
        changes.texts |= {f.as_posix(): _migrated(f) for f in code if not is_unedited(f)}
        changes.texts |= {f.as_posix(): _library_text(f) for f in _library_files("pipeline")}
        return
    changes.texts |= {file.as_posix(): _migrated(file) for file in code}
    changes.notes.append(f"You edited pipeline/, so it stays. Compare {template() / 'pipeline'}.")


def _migrated(file: Path) -> bytes:
    try:
        text = rewrite_imports(file.read_bytes())
    except SyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}. Mend it first.") from None
    if missing := next(missing_names(text), None):
        raise UserError(
            f"{file} holds your own code, and imports {missing}, which no longer exists. Move the "
            "file out of the project, upgrade, then make your change again. Nothing was changed."
        )
    return text


def _graph() -> bytes:
    """The user's graph, with every stage, input and variable of the library's that it lacks."""
    yaml, file = YAML(), ROOT / _GRAPH
    read_yaml(file)  # For its messages.
    theirs, ours = yaml.load(file), yaml.load(template() / _GRAPH)
    for name, stage in ours["stages"].items():
        _require_free_name(name, stage, theirs["stages"].get(name))
    if is_unedited(file):
        return _library_text(file)
    for name, stage in ours["stages"].items():
        found = theirs["stages"].setdefault(name, stage)
        for key in ("params", "deps", "outs"):
            for item in _body(stage).get(key, ()):
                if _path(item) not in map(_path, _body(found).setdefault(key, [])):
                    _body(found)[key].append(item)
    if not any("audit" in item for item in theirs.setdefault("vars", []) if isinstance(item, dict)):
        theirs["vars"] += ours["vars"]
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(theirs, text := io.BytesIO())
    return text.getvalue()


def _require_free_name(name: str, ours: Any, theirs: Any) -> None:
    """A project that is older than a stage may have given that name to one of its own."""
    script = ROOT / "stages" / f"{name}.py"
    if theirs and _path(_body(ours)["outs"][0]) in map(_path, _body(theirs).get("outs", ())):
        return
    if theirs or (script.exists() and not is_unedited(script)):
        what = f"the stage {name} of dvc.yaml, and its script" if theirs else str(script)
        raise UserError(
            f"Speechmill now has a stage named {name}, and so does this project. Rename {what}, "
            "then upgrade. Nothing was changed."
        )


def _body(stage: Any) -> Any:
    return stage.get("do", stage)


def _path(item: Any) -> str:
    """Of an input or output, with or without options."""
    return str(next(iter(item)) if isinstance(item, dict) else item)


def _with_missing_lines(name: str) -> bytes:
    file = ROOT / name
    if not file.exists() or is_unedited(file):
        return _library_text(file)
    theirs = file.read_bytes().splitlines()
    missing = [line for line in _library_text(file).splitlines() if line not in theirs]
    return b"\n".join([*theirs, *missing, b""]) if missing else file.read_bytes()


def _library_files(folder: str) -> list[Path]:
    return [file.relative_to(template()) for file in (template() / folder).glob("*.py")]


def _library_text(file: Path) -> bytes:
    return (template() / file).read_bytes()

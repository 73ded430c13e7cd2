"""Finds the models that `compare` is given: as any command does, or as releases and experiments."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

from speechmill.base.errors import UserError, did_you_mean
from speechmill.base.paths import ModelPaths
from speechmill.modeling.judge import public_name
from speechmill.params.config import load_params
from speechmill.project import dag
from speechmill.release.pull import cached_release
from speechmill.release.store import open_store

_RELEASE = re.compile(r"([\w-]+)@(live|v\d+(?:-[0-9a-f]+)?)")


class Candidate(NamedTuple):
    name: str
    # Gives what `open_model` takes. It may copy the model to the folder that it is given.
    fetch: Callable[[Path], str | Path]


def find_candidates(names: Sequence[str], root: Path | None) -> list[Candidate]:
    """A folder comes first, then an entry, then an experiment. Nothing is fetched yet."""
    names, found = [*dict.fromkeys(names)], list[Candidate]()
    own = [name for name in names if root and _may_be_experiment(name, root)]
    experiments = dag.experiment_exports(root, partial(_is_named, own)) if root and own else {}
    for name in names:
        path, short = Path(name).expanduser(), public_name(name)
        if path.exists():
            is_distinct = sum(public_name(other) == short for other in names) == 1
            found.append(
                Candidate(short if is_distinct else name, partial(_given, path.absolute()))
            )
        elif release := _RELEASE.fullmatch(name):
            found.append(Candidate(name, partial(_release, root, release[1], release[2])))
        elif root and name in own:
            found += _of_experiments(name, experiments, root)
        else:
            found.append(Candidate(name, partial(_given, name)))
    return [*{candidate.name: candidate for candidate in found}.values()]


def _given(model: str | Path, _: Path) -> str | Path:
    return model


def _release(root: Path | None, name: str, version: str, _: Path) -> Path:
    if not root:
        raise UserError("A release can be named only in its project. Or `speechmill pull` it.")
    store = open_store(load_params(root).publish.url, root)
    return cached_release(store, name, None if version == "live" else version)


def _may_be_experiment(name: str, root: Path) -> bool:
    """A hub id has a slash."""
    is_there = Path(name).expanduser().exists() or (root / ModelPaths(name).export).is_dir()
    return not (is_there or "/" in name or _RELEASE.fullmatch(name))


def _is_named(names: Sequence[str], experiment: str) -> bool:
    return any(fnmatchcase(experiment, name.partition(":")[0]) for name in names)


def _of_experiments(
    name: str, experiments: dict[str, dag.Experiment], root: Path
) -> Iterator[Candidate]:
    """Without `:ENTRY`, the entries that are not the same in all of the experiments."""
    chosen, wanted = [key for key in experiments if _is_named([name], key)], name.partition(":")[2]
    if not chosen:
        problem = "There is no such folder, trained entry or finished experiment."
        yield Candidate(name, partial(_refuse, f"{problem} `dvc exp list` names the experiments."))
    for key in chosen:
        exports = experiments[key].exports
        others = [other.exports for other in experiments.values()]
        varied = [e for e in exports if any(other.get(e) != exports[e] for other in others)]
        entries = [wanted] if wanted else varied or [*exports]
        if not entries or entries[0] not in exports:
            problem = f"It has no trained model{did_you_mean(wanted, exports) if exports else '.'}"
            yield Candidate(f"{key}:{wanted}".rstrip(":"), partial(_refuse, problem))
            continue
        for entry in entries:
            copy = partial(dag.copy_output, root, experiments[key].commit, ModelPaths(entry).export)
            yield Candidate(f"{key}:{entry}" if wanted or entries[1:] else key, copy)


def _refuse(problem: str, _: Path) -> Path:
    raise UserError(problem)

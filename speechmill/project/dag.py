"""A project's stages: their order, whether each is up to date, and running one.

The one module that knows DVC. `pipeline/` builds its tasks on it.
"""

import fcntl
import json
import os
import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import psutil
import yaml

from speechmill.base.environment import LEFT_EXPERIMENT
from speechmill.base.errors import (
    UNAVAILABLE_EXIT,
    USER_ERROR_EXIT,
    Unavailable,
    UserError,
    did_you_mean,
)
from speechmill.base.paths import CACHE, ModelPaths
from speechmill.params.config import OVERRIDES
from speechmill.project.experiments import (
    describe_left_experiment,
    experiment_in_workspace,
    trial_name,
)
from speechmill.project.memory import Memory
from speechmill.project.supervisor import supervised

if TYPE_CHECKING:  # DVC is imported only when it is asked, which `status` may not need to.
    from dvc.repo import Repo

LOGS = Path("data/logs")
# DVC writes the last of these whenever any stage starts or ends.
_DEFINITION = ("dvc.yaml", "dvc.lock", "params.yaml", ".dvcignore", ".dvc/tmp/rwlock")
# Without --wait-for-lock, any other DVC command at the wrong moment fails a finished stage.
DVC = (sys.executable, "-P", "-m", "dvc", "--wait-for-lock")
_POLL_S = 0.2
_BUSY_WAIT_S = 10
# DVC ends every stage with these, which would bury the stage's own output.
_DVC_ADVICE = re.compile(
    r"(Generating|Updating) lock file|To track the changes|To enable auto staging"
    r"|Use `dvc push`|\t(git add|dvc config) "
)
# The last line of a traceback whose cause lies outside the code.
_MAY_PASS = re.compile(r"[\w.]*(Connection\w*|Timeout|BrokenPipe|Memory)Error\b")
_REMOTE = "r2"
# By default botocore adds checksum headers that R2 may refuse, and DVC has no option for that.
_BOTOCORE_CONFIG = """[default]
request_checksum_calculation = when_required
response_checksum_validation = when_required
"""

Log = Callable[[str], None]


@dataclass(frozen=True)
class StageRecord:
    """A stage as it last ran, against the files as they are."""

    sources: list[str]  # The stages directly before it.
    has_run: bool
    is_running: bool
    changed: dict[Path, str]  # What became of each input or output that differs.
    inputs: dict[Path, Path | None]  # Where each input file is kept as the stage read it.


@dataclass(frozen=True)
class ProjectLock:
    """The right to run the stages of the project at `root`."""

    root: Path
    lock_fd: int


@dataclass(frozen=True)
class Experiment:
    commit: str
    exports: dict[str, str]  # The hash of each entry's.


def stage_graph(
    root: Path, targets: Sequence[str] = (), only: str | None = None
) -> dict[str, list[str]]:
    """The stages that `dvc repro TARGETS` visits, in order, each with those directly before it.

    `only` keeps that one of them, and `inventory`, without which it would not see params.
    """
    with _open_repo(root) as repo:
        planned = _plan(repo, targets)
    if not only:
        return planned
    if not (kept := [name for name in planned if only in (name, name.split("@")[0])]):
        raise UserError(f'This run has no stage "{only}"{did_you_mean(only, planned)}')
    first = ["inventory"] if "inventory" in planned else []
    return {name: [] if name in first else first for name in (*first, *kept)}


def _plan(repo: "Repo", targets: Sequence[str] = ()) -> dict[str, list[str]]:
    from dvc.repo.reproduce import get_active_graph, plan_repro
    from networkx import transitive_reduction

    graph = get_active_graph(repo.index.graph)
    names = {stage: stage.addressing for stage in graph}
    chosen = []
    for target in targets:
        # As in DVC, `train` means every `train@...`.
        found = [stage for stage, name in names.items() if target in (name, name.split("@")[0])]
        if not found:
            raise UserError(
                f'dvc.yaml has no stage "{target}"{did_you_mean(target, names.values())}'
            )
        chosen += found
    direct = transitive_reduction(graph)  # Nearly every stage reads from `inventory`.
    return {
        names[stage]: sorted(names[source] for source in direct.successors(stage))
        for stage in plan_repro(graph, chosen)
    }


def model_names(root: Path) -> list[str]:
    """The entries that have a `publish@` stage."""
    parts = (stage.partition("@") for stage in stage_graph(root))
    return [name for kind, _, name in parts if kind == "publish" and name]


def output_paths(root: Path) -> list[Path]:
    """All that the stages write and DVC tracks, relative to `root`."""
    with _open_repo(root) as repo:
        return [Path(os.path.relpath(output.fs_path)) for output in repo.index.outs]


def experiment_exports(root: Path, is_wanted: Callable[[str], bool]) -> dict[str, Experiment]:
    """By name. Of experiments with one name, made from different commits, it is the latest."""
    listing = ["git", "for-each-ref", "--sort=committerdate", "--format=%(objectname) %(refname)"]
    refs = subprocess.run([*listing, "refs/exps/??/*/*"], cwd=root, capture_output=True, text=True)
    commits = {ref.rpartition("/")[2]: sha for sha, ref in map(str.split, refs.stdout.splitlines())}
    found = {}
    for name in filter(is_wanted, commits):
        show = ["git", "show", f"{commits[name]}:./dvc.lock"]
        lock = yaml.safe_load(subprocess.run(show, cwd=root, capture_output=True).stdout) or {}
        outs = (out for stage in lock.get("stages", {}).values() for out in stage.get("outs", ()))
        paths = {Path(out["path"]): out["md5"] for out in outs}
        exports = {p.name: md5 for p, md5 in paths.items() if p == ModelPaths(p.name).export}
        found[name] = Experiment(commits[name], exports)
    return found


def copy_output(root: Path, commit: str, output: Path, to: Path) -> Path:
    """A stage's output as that commit has it, from DVC's cache or its remote."""
    with _open_repo(root) as repo, repo.switch(commit):
        try:
            repo.dvcfs.get(repo.dvcfs.from_os_path(str(output)), str(to), recursive=True)
        except FileNotFoundError:
            raise UserError(
                f"DVC's cache no longer has its {output}. Run `dvc exp pull`, or run it again."
            ) from None
    return to


def is_up_to_date(root: Path, stage: str) -> bool:
    """Judged on the stage's inputs as they are now, whether or not those are stale themselves."""
    from dvc.lock import LockError

    with _open_repo(root) as repo, suppress(LockError):  # Locked: someone is rewriting them.
        return not repo.status([stage])
    return False


def stage_records(root: Path) -> dict[str, StageRecord]:
    """In order. Takes none of DVC's locks, so it neither waits for a run nor disturbs one.

    DVC's answer is kept until a file that it came from is written to.
    """
    memory = Memory(root, CACHE / "stages.json", dict[str, StageRecord])
    if records := memory.recall():
        return records
    memory.watch(_DEFINITION)
    with _open_repo(root) as repo:
        stages = {stage.addressing: stage for stage in repo.index.stages}
        memory.watch(stage.relpath for stage in stages.values())
        memory.watch(item.fs_path for s in stages.values() for item in (*s.deps, *s.outs))
        written = _being_written(Path(repo.tmp_dir))
        records = {
            name: _record(repo, stages[name], sources, written)
            for name, sources in _plan(repo).items()
        }
    if not written:  # A writer may die without a trace in any file.
        memory.keep(records)
    return records


def cache_folder(root: Path) -> Path:
    with _open_repo(root) as repo:
        return Path(os.path.relpath(repo.cache.local_cache_dir))


@contextmanager
def hold_cache(root: Path) -> Iterator[str | None]:
    """Keeps DVC's commands from starting meanwhile. Yields why the cache may be in use, if so."""
    with _open_repo(root) as repo, repo.lock:
        copies, cache = Path(repo.tmp_dir, "exps"), Path(repo.cache.local_cache_dir)
        if not cache.resolve().is_relative_to(Path(repo.dvc_dir).resolve()):
            yield "DVC's cache is outside the project, and others may share it"
        elif copy := next(chain(copies.glob("tmp*/.dvc"), copies.glob("*/tmp*/.dvc")), None):
            yield f"an experiment is running, or was killed and left {copy.parent}"
        else:
            yield "a stage is running" if _being_written(Path(repo.tmp_dir)) else None


def _being_written(tmp_dir: Path) -> set[str]:
    try:
        writers = json.loads((tmp_dir / "rwlock").read_text())["write"]
    except (OSError, ValueError, KeyError):
        return set()
    return {path for path, writer in writers.items() if psutil.pid_exists(writer["pid"])}


def _record(repo: "Repo", stage: Any, sources: list[str], written: set[str]) -> StageRecord:
    if any(out.fs_path in written for out in stage.outs):
        return StageRecord(sources, has_run=True, is_running=True, changed={}, inputs={})
    files = [dep for dep in stage.deps if not hasattr(dep, "params")]
    changed, inputs = {}, {}
    for item in (*files, *stage.outs):
        if item.fs_path not in written and (states := item.workspace_status()):
            is_gone = "deleted" in states.values()
            changed[Path(str(item))] = "is missing" if is_gone else "changed"
    for dep in files:
        path, digest = Path(str(dep)), dep.hash_info.value
        kept = Path(repo.cache.local.oid_to_path(digest)) if digest and path in changed else path
        is_known = digest and kept.is_file() and (kept != path or path not in changed)
        inputs[path] = kept.absolute() if is_known else None
    has_run = any(item.hash_info for item in (*stage.deps, *stage.outs))
    return StageRecord(sources, has_run, False, changed, inputs)


def remote_url(root: Path) -> str | None:
    """The address that `use_remote` gave, here or in the clone that committed it."""
    with _open_repo(root) as repo:
        return repo.config["remote"].get(_REMOTE, {}).get("url")


def use_remote(root: Path, url: str, credentials: Mapping[str, str]) -> None:
    """Makes `url` DVC's default remote. `credentials` go only into a file that git ignores."""
    with _open_repo(root) as repo:
        with repo.config.edit("repo") as config:
            config["core"]["remote"] = _REMOTE
            config["remote"][_REMOTE] = {"url": url, "region": "auto"}
        botocore = Path(repo.dvc_dir, "r2.ini")
        botocore.write_text(_BOTOCORE_CONFIG)
        private = Path(repo.config.files["local"])
        private.touch(0o600)
        private.chmod(0o600)
        with repo.config.edit("local") as config:
            config["remote"][_REMOTE] = {
                **credentials,
                "configpath": str(botocore),
                "profile": "default",
            }


@contextmanager
def lock_project(root: Path, log: Log) -> Iterator[ProjectLock]:
    """Waits until no other run is working in this project, so that overlapping runs queue."""
    (root / LOGS).mkdir(parents=True, exist_ok=True)
    # Not `filelock`: a stage's supervisor must inherit the lock, and keep it if this process dies.
    with (root / LOGS / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log("Waiting for another run in this project to end.")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield ProjectLock(root, file.fileno())


def reproduce_stage(
    turn: ProjectLock,
    stage: str,
    log: Log,
    params: Mapping[str, Any] | None = None,
    *,
    publish: bool = False,
) -> bool:
    """Brings one stage up to date, and hands each line of its output to `log`.

    True if its command ran; False if it was unchanged or restored from DVC's cache. An exception
    here, such as a cancellation, sends SIGTERM to the stage's processes and waits for them.
    `params` are laid over `params.yaml`, and make the run a trial that publishes nothing unless
    `publish` is set. A failure is a `UserError`: `Unavailable` if it may pass.
    """
    if stage.startswith("publish@") and not publish:
        _require_own_export(turn.root, stage.replace("publish", "train", 1))
    while not is_up_to_date(turn.root, stage):
        variables = {OVERRIDES: json.dumps(params or {})}
        if params and not publish:  # A trial, which is judged like an experiment.
            variables[LEFT_EXPERIMENT] = trial_name(params)
        if experiment := experiment_in_workspace(turn.root):
            variables[LEFT_EXPERIMENT] = experiment
            log(describe_left_experiment(experiment))
        ran, last_lines = False, deque[str](maxlen=100)
        with _reproduce(turn, stage, variables) as (process, lines):
            for line in lines:
                if not _DVC_ADVICE.match(line):
                    log(line)
                last_lines.append(line)
                ran = ran or line.startswith("Running stage ")
        if process.returncode == 0:
            return ran
        output = "\n".join(last_lines)
        if ran or "is busy, it is being blocked" not in output:
            raise _explain_failure(output, process.returncode)
        log("Waiting for the other DVC command that is using these files.")
        time.sleep(_BUSY_WAIT_S)
    return False


def _require_own_export(root: Path, train: str) -> None:
    """A run of `publish` alone could otherwise put the export of an earlier trial live."""
    if not is_up_to_date(root, train):
        raise UserError(
            f"{train} is stale, so its export may be a trial's. Run the whole deployment, or add "
            "`--param publish=true` to publish that export."
        )


@contextmanager
def _open_repo(root: Path) -> Iterator["Repo"]:
    from dvc.exceptions import DvcException, NotDvcRepoError
    from dvc.repo import Repo

    try:
        # DVC reads and writes stages' names relative to the working directory.
        with chdir(root), Repo(_wait_for_lock=True) as repo:
            yield repo
    except NotDvcRepoError:
        raise UserError(f"DVC is not set up in {root}. Run `dvc init` there.") from None
    except DvcException as error:
        raise UserError(f"DVC cannot read the project: {error}") from None


def dvc_environment() -> dict[str, str]:
    # Stages' commands say `python`, and mean this one.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", "DVC_NO_ANALYTICS": "1"}


@contextmanager
def _reproduce(
    lock: ProjectLock, stage: str, variables: Mapping[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], Iterator[str]]]:
    # A file, since a pipe to a caller that has died would break a stage that is still saving.
    file = lock.root / LOGS / f"{quote(stage, safe='@')}.log"
    with (
        file.open("wb") as output,
        supervised(
            [*DVC, "repro", "--single-item", "--", stage],
            cwd=lock.root,
            env={**dvc_environment(), **variables},
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[lock.lock_fd],
        ) as process,
    ):
        yield process, _follow(file, process)


def _follow(file: Path, process: subprocess.Popen[bytes]) -> Iterator[str]:
    """The lines of `file` that are not blank, as they are written, until `process` ends."""
    with file.open("rb") as output:
        unfinished, running = b"", True
        while running:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_S)
            running = process.returncode is None
            lines = re.split(rb"[\r\n]", unfinished + output.read())
            unfinished = lines.pop() if running else b""
            yield from (line.decode(errors="replace").rstrip() for line in lines if line.strip())


def _explain_failure(output: str, dvc_exit: int) -> UserError:
    """DVC exits with 255 whatever went wrong, so the cause is read from its last message."""
    before, found, complaint = output.rpartition("ERROR: failed to reproduce ")
    if not found:
        kind = Unavailable if _was_killed(dvc_exit) else UserError
        return kind(f"DVC ended with status {dvc_exit}. See {LOGS}.")
    if not (exited := re.search(r"exited with (-?\d+)", complaint)):
        return UserError(f"DVC failed to reproduce {complaint}")  # Such as a missing dependency.
    last_line = before.rstrip().rpartition("\n")[2]
    status = int(exited[1])
    if status in (USER_ERROR_EXIT, UNAVAILABLE_EXIT):
        _, found, message = before.rpartition("\nerror: ")
        kind = Unavailable if status == UNAVAILABLE_EXIT else UserError
        return kind(message.strip() if found else last_line)
    kind = Unavailable if _was_killed(status) or _MAY_PASS.match(last_line) else UserError
    return kind(f"It exited with status {status}: {last_line.removeprefix('error: ')}")


def _was_killed(status: int) -> bool:
    """A shell reports a signal as 128 and its number."""
    return status < 0 or 128 < status < 160

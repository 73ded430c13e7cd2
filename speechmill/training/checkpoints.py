"""Saves a run's state in the background and loads it again, on any number of processes."""

import shutil
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor

from speechmill.base.errors import UserError
from speechmill.base.files import remove
from speechmill.base.paths import CORPUS
from speechmill.corpus import trained
from speechmill.modeling.pretrained import SMALL_FILES, fetch_pretrained
from speechmill.training import checkpoint_files as files
from speechmill.training.job import Job
from speechmill.training.log import Log
from speechmill.training.pins import read_pin
from speechmill.training.ranking import ranked
from speechmill.training.shards import Shard
from speechmill.training.state import Progress, State
from speechmill.training.strategies import local, weights_of
from speechmill.training.unchanged import checksums, without_unchanged, write_checksums

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class Checkpoints:
    def __init__(self, job: Job, state: State, log: Log) -> None:
        self._job, self._state, self._log = job, state, log
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._shard = Shard(state.world.rank, state.world.size)
        self._saved_step, self._saved_s = 0, 0.0  # The time is by the run's clock.
        self._gone: set[int] = set()  # Steps that were evaluated, and have no checkpoint here.
        self._checksums = checksums(weights_of(state.model), state.unchanged)

    def resume(self, length: int) -> None:
        """From the newest whole checkpoint within `length` steps, `resume_from`, or the pin."""
        state, train = self._state, self._state.settings
        newest = state.world.gather(self._newest_whole(length) if state.world.leads else None)[0]
        if newest:
            load_state(newest, state)
            self._saved_step = state.progress.step
            here = state.world.gather(set(files.checkpoints_in(self._job.folder)))[0]
            self._gone = {evaluation["step"] for evaluation in state.progress.evaluations} - here
            self._log.event("resumed", state.progress.step, f"Resuming from {newest}.")
        elif train.resume_from:
            if state.world.leads:
                files.require_whole(Path(train.resume_from))
            load_state(Path(train.resume_from), state, weights_only=train.weights_only)
            self._require_unchanged(train.resume_from)
            state.progress.evaluations = []
            self._log.event("resumed", state.progress.step, f"Starting from {train.resume_from}.")
        elif pin := read_pin(self._job.paths, self._job.settings):
            folder = self._job.paths.runs / pin.checkpoint
            if state.world.leads:
                files.require_whole(folder)
            fresh = load_exported_weights(folder, state.model, skip_mismatched=True)
            self._require_unchanged(pin.version)
            if state.ema:
                state.ema.restart()
            but = f", except those that changed shape: {', '.join(fresh)}" if fresh else ""
            self._log.event("warm_start", 0, f"Starting from the weights of {pin.version}{but}.")
        self._saved_s = state.progress.trained_s
        if state.world.leads:
            self._record_audio(newest)

    def _require_unchanged(self, source: object) -> None:
        if checksums(weights_of(self._state.model), self._state.unchanged) != self._checksums:
            raise UserError(
                f"{source} has trained layers that train.top_layers now takes from `pretrained`. "
                "Raise top_layers, or export it and name the export in `pretrained`."
            )

    def _record_audio(self, newest: Path | None) -> None:
        """Writes down what the run hears, and what the weights that it starts from have heard."""
        job, settings = self._job, self._job.settings
        if newest and (newest / trained.FILE).exists():
            trained.copy_record(newest, job.folder)
            return
        parents = (
            [fetch_pretrained(settings.pretrained, SMALL_FILES)] if settings.pretrained else []
        )
        if settings.train.resume_from:
            parents.append(Path(settings.train.resume_from))
        elif pin := read_pin(job.paths, settings):
            parents.append(job.paths.runs / pin.checkpoint)
        trained.write_record(CORPUS, job.folder, parents)

    def _newest_whole(self, length: int) -> Path | None:
        for partial in self._job.folder.glob(".step-*.partial"):
            remove(partial)
        for step, folder in reversed(files.checkpoints_in(self._job.folder).items()):
            if step > length:
                continue
            if not (problem := files.damage(folder)):
                return folder
            kept = folder.with_name(f"{folder.name}.damaged")
            remove(kept)
            folder.rename(kept)
            self._log.event("damaged", step, f"{folder} is damaged ({problem}); moved to {kept}.")
        return None

    def best_steps(self) -> list[int]:
        """Those that must be saved and kept, for their dev scores."""
        train, evaluations = self._state.settings, self._state.progress.evaluations
        steps = [e["step"] for e in ranked(evaluations, train) if e["step"] not in self._gone]
        return steps[: train.average_best if train.export == "best" else 1]

    def is_overdue(self) -> bool:
        """By `checkpoint_minutes`. The run's clock is rank 0's, so all ranks answer alike."""
        minutes = self._state.settings.checkpoint_minutes
        return bool(minutes and self._state.progress.trained_s - self._saved_s >= 60 * minutes)

    def save(self, *, milestone: bool = False) -> None:
        """Copies the state to host memory, and returns while it is written."""
        state = self._state
        if state.progress.step == self._saved_step:
            return
        self.wait()
        self._saved_step, self._saved_s = state.progress.step, state.progress.trained_s
        self._shard.copy(state.tensors())
        progress, best = asdict(state.progress), self.best_steps()
        self._saving = self._thread.submit(self._write, progress, milestone, best)

    def is_writing(self) -> bool:
        return bool(self._saving and not self._saving.done())

    def failed(self) -> bool:
        return bool(self._saving and self._saving.done() and self._saving.exception())

    def wait(self) -> None:
        """Until the save in progress is whole. Raises if it failed."""
        if self._saving:
            self._saving.result()

    def _write(self, progress: dict[str, Any], milestone: bool, best: list[int]) -> None:
        world, train, step = self._state.world, self._state.settings, progress["step"]
        folder = self._job.folder / f"step-{step}"
        aside = files.aside(folder)
        try:
            hashed = self._write_shards(aside)
            if world.leads:
                shutil.copytree(self._job.paths.tokenizer, aside / "tokenizer")
                self._job.save(aside)
                write_checksums(aside, self._checksums)
                trained.copy_record(self._job.folder, aside)
                files.seal(aside, progress, milestone=milestone, best=best, hashed=hashed)
                remove(folder)
                aside.rename(folder)
                files.prune(self._job.folder, step=step, keep=train.keep_checkpoints, best=best)
        except OSError as error:
            shutil.rmtree(aside, ignore_errors=True)
            raise UserError(
                f"Could not save {folder}: {error}. Earlier checkpoints are whole; make room, "
                "then run `dvc repro` to resume."
            ) from None
        self._log.event("saved", step)

    def _write_shards(self, folder: Path) -> dict[str, str]:
        """Every rank's hashes, once all have written. If one could not, it raises on all."""
        hashed, problem = {}, ""
        try:
            hashed = self._shard.write(folder)
        except (OSError, SafetensorError) as error:
            problem = str(error)
        results = self._state.world.gather((hashed, problem), in_background=True)
        if problems := [problem for _, problem in results if problem]:
            raise OSError(problems[0])
        return {name: value for hashes, _ in results for name, value in hashes.items()}


def load_state(folder: Path, state: State, *, weights_only: bool = False) -> None:
    if weights_only:
        load_exported_weights(folder, state.model)
        if state.ema:
            state.ema.restart()
        return
    saved = files.read_state(folder)["progress"]
    moments = state.room_for_moments(_shapes(folder))
    weights = without_unchanged(folder, weights_of(state.model))
    averages = {key: t for key, t in state.tensors().items() if key.startswith("ema/")}
    _read(folder, {f"model/{name}": t for name, t in weights.items()} | averages | moments)
    state.take_moments(moments)
    state.progress = Progress.load(saved)


def load_exported_weights(
    folder: Path, model: torch.nn.Module, *, skip_mismatched: bool = False
) -> list[str]:
    """The weights as an export would have them: their average, where the run kept one.

    With `skip_mismatched`, leaves the tensors whose shape differs, and returns their names.
    """
    saved, weights = _shapes(folder), without_unchanged(folder, weights_of(model))
    names = {name: f"ema/{name}" if f"ema/{name}" in saved else f"model/{name}" for name in weights}
    left = [n for n, t in weights.items() if skip_mismatched and saved.get(names[n]) != t.shape]
    _read(folder, {names[name]: tensor for name, tensor in weights.items() if name not in left})
    return left


def load_average(folders: Sequence[Path], model: torch.nn.Module) -> None:
    """The mean of the checkpoints' exported weights. A tensor that never changed stays exact."""
    load_exported_weights(folders[0], model)
    if len(folders) == 1:
        return
    trained = without_unchanged(folders[0], weights_of(model)).values()
    live = [local(tensor.detach()) for tensor in trained if tensor.is_floating_point()]
    means = [tensor.to("cpu", copy=True) for tensor in live]
    for count, folder in enumerate(folders[1:], 2):
        load_exported_weights(folder, model)
        for mean, tensor in zip(means, live, strict=True):
            mean.lerp_(tensor.cpu(), 1 / count)
    for mean, tensor in zip(means, live, strict=True):
        tensor.copy_(mean)


def _shapes(folder: Path) -> dict[str, torch.Size]:
    described: Any = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    return {key: tensor.size for key, tensor in described.items()}


def _read(folder: Path, into: Mapping[str, Tensor]) -> None:
    saved = _shapes(folder)
    for key, tensor in into.items():
        if saved.get(key) != tensor.shape:
            raise UserError(
                f"{folder} does not fit this model: it has no {key} of shape {list(tensor.shape)}. "
                "Use the settings and tokenizer that it was trained with."
            )
    dcp.load(dict(into), storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)

"""The one training loop."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

from speechmill.base.errors import UserError
from speechmill.base.paths import samples_folder
from speechmill.batching.loader import MicroBatch
from speechmill.modeling.judge import describe_judge
from speechmill.modeling.recipe import load_recipe
from speechmill.params.training import Interval
from speechmill.training.base_pass import BasePass, Stopped
from speechmill.training.checkpoints import Checkpoints
from speechmill.training.data import Data
from speechmill.training.job import Job
from speechmill.training.log import FORMAT_VERSION, Log
from speechmill.training.memory import require_room_to_train
from speechmill.training.meter import Meter, count_flops_per_second, peak_tflops
from speechmill.training.mixing import BaseWeights, choose_share
from speechmill.training.model import build_model
from speechmill.training.ranking import describe, is_out_of_patience, ranked
from speechmill.training.rehearsal.start import warnings_at_start
from speechmill.training.schedule import Schedule
from speechmill.training.selection import choose_steps
from speechmill.training.state import State
from speechmill.training.step import StepResult, train_step
from speechmill.training.stopping import Stop, Watchdog
from speechmill.training.validation import validate
from speechmill.training.world import World

_FEWEST_UNREADABLE_TO_STOP = 10


@dataclass(frozen=True)
class Totals:
    """A step's sums over all ranks, agreed before it starts."""

    stops: float
    writing: float  # Ranks that have not finished the last checkpoint.
    trained_s: float  # By rank 0's clock.
    unreadable: float
    utterances: float
    audio_s: float
    padded_s: float
    counts: dict[str, float]


class Run:
    def __init__(self, job: Job, world: World, stop: Stop, log: Log) -> None:
        self._train, self._world, self._stop, self._log = job.settings.train, world, stop, log
        recipe = load_recipe(job.settings, job.paths.tokenizer)
        self._data = Data(job, recipe, world)
        self.dev, self._job, self._folder = self._data.dev(), job, job.folder
        if world.leads:
            recipe.check(self.dev)
        self._judge = world.gather(_judge_of(job) if world.leads else None)[0]
        self._schedule = Schedule(self._train, self._data.plan.steps_per_epoch)
        self.state = State(recipe, build_model(recipe), world)
        is_mixed = job.settings.pretrained and self._train.base_share
        self._base = BaseWeights(self.state.model, self.state.unchanged) if is_mixed else None
        require_room_to_train(self.state)
        self._checkpoints = Checkpoints(job, self.state, log)
        self._watchdog = Watchdog(world.rank, self._train.timeout_s)
        self._meter = Meter(world, self._mfu_per_speed())
        self._step_s = (0.0, 0.0)  # The run's clock at the last two steps.
        self._out_of_patience = False
        self._is_unspaced = self.dev.has_unspaced_language()

    def train(self) -> bool:
        """Whether the run reached its end. Either way its last step is in a whole checkpoint."""
        with suppress(Stopped):  # The loop then stops before its first step.
            self._listen()
        self._checkpoints.resume(self._schedule.length())
        progress, train = self.state.progress, self._train
        self._review_evaluations()
        self._announce()
        batches = self._data.training(progress.step)
        clock_zero, fault = time.monotonic() - progress.trained_s, None
        with self._watchdog:
            while not self._finished():
                self._watchdog.beat()
                started = time.monotonic()
                micro_batches = {slot: self._meter.timed(batches) for slot in self._data.slots}
                totals = self._agree(micro_batches, started - clock_zero)
                if totals.stops:
                    fault = next((m.fault for m in micro_batches.values() if m.fault), None)
                    break
                result, rates = self._step(micro_batches, totals)
                self._meter.add(wall_s=time.monotonic() - started)
                if self._due(train.log_every) or self._finished():
                    self._log_step(result, rates)
                best = (self._due(train.evaluate_every) or self._finished()) and self._validate()
                milestone = self._due(train.milestone_every)
                overdue = self._checkpoints.is_overdue() and not totals.writing
                if best or milestone or overdue or self._due(train.checkpoint_every):
                    self._checkpoints.save(milestone=milestone)
            self._checkpoints.save()
            self._checkpoints.wait()
        # Gathering also holds every rank until rank 0 has sealed the checkpoint.
        reasons = [reason for reason in self._world.gather(self._stop.reason()) if reason]
        for found in filter(None, self._world.gather(fault)):
            self._log.event("stopped", progress.step, reason="the bucket")
            self._world.gather(None)  # The first rank's error ends them all.
            raise type(found)(f"Training stopped at step {progress.step}, and saved. {found}")
        if not self._finished():
            self._log.event("stopped", progress.step, reason=next(iter(reasons), "a stop request"))
        elif progress.step < self._length():
            lowest = ranked(progress.evaluations, train)[0]
            message = (
                f"Stopping early: no evaluation since step {lowest['step']:,} "
                f"({describe(lowest)}) was better, and train.patience is {train.patience}."
            )
            self._log.event("early_stop", progress.step, message)
        return self._finished()

    def to_export(self) -> tuple[list[int], float]:
        """Of a finished run, on every rank: the steps to average, and the base's share."""
        samples = samples_folder(self._folder, 0).with_name("average")
        evaluate = partial(validate, self.state, self.dev, samples, lambda: None)
        steps = choose_steps(self.state, self._folder, self._log, evaluate)
        if not self._base:
            return steps, 0.0
        return steps, choose_share(self.state, self._base, self._folder, steps, self._log, evaluate)

    def _listen(self) -> None:
        if not BasePass.is_wanted(self.state):
            self._base = None
            return
        with Watchdog(self._world.rank, self._train.timeout_s) as watchdog:
            base = BasePass(self._job, self.state, self._data, watchdog.beat)
            if (new := base.unknown_languages()) and self._base:
                self._base = None
                message = (
                    f"The model cannot transcribe {', '.join(new)} before training, so the export "
                    "will not be mixed with it (train.base_share)."
                )
                self._log.event("mixed", 0, message, share=0.0)
            self._data.rewrite(base.rewrite(self._log, lambda: bool(self._stop.reason())))

    def _length(self) -> int:
        return self._schedule.length(self.state.progress.step, self.state.progress.trained_s)

    def _finished(self) -> bool:
        return self.state.progress.step >= self._length() or self._out_of_patience

    def _due(self, every: Interval | None) -> bool:
        return self._schedule.is_due(every, self.state.progress.step, self._step_s)

    def _agree(self, micro_batches: Mapping[int, MicroBatch], trained_s: float) -> Totals:
        micros = list(micro_batches.values())
        durations = [[u.duration_s for u in micro.utterances] for micro in micros]
        has_fault = any(micro.fault for micro in micros)
        values = {
            "stops": float(bool(self._stop.reason()) or self._checkpoints.failed() or has_fault),
            "writing": float(self._checkpoints.is_writing()),
            "trained_s": trained_s if self._world.leads else 0.0,
            "unreadable": sum(len(micro.unreadable) for micro in micros),
            "utterances": sum(map(len, durations)),
            "audio_s": sum(map(sum, durations)),
            "padded_s": sum(map(self._data.padded_s, durations)),
        }
        counts = {name: sum(micro.counts[name] for micro in micros) for name in micros[0].counts}
        totals = iter(self._world.total([*values.values(), *counts.values()]))
        agreed = {name: next(totals) for name in values}
        return Totals(**agreed, counts={name: next(totals) for name in counts})

    def _step(
        self, micro_batches: Mapping[int, MicroBatch], totals: Totals
    ) -> tuple[StepResult, dict[str, float]]:
        progress = self.state.progress
        progress.utterances += int(totals.utterances)
        if totals.unreadable:
            self._count_unreadable(micro_batches)
        factor = self._schedule.factor(progress.step, progress.trained_s)
        rates = self.state.strategy.optimizer.set_rates(progress.step, factor)
        result = train_step(
            self.state, micro_batches, totals.counts, self._data.batches.__getitem__
        )
        if result.faulty_slots:
            self._count_skipped(result.faulty_slots)
        progress.step += 1
        progress.audio_s += totals.audio_s
        self._step_s = (progress.trained_s, totals.trained_s)
        progress.trained_s = totals.trained_s
        self._meter.add(
            utterances=totals.utterances,
            audio_s=totals.audio_s,
            padded_s=totals.padded_s,
            tokens=next(iter(totals.counts.values())),
        )
        return result, rates

    def _count_unreadable(self, micro_batches: Mapping[int, MicroBatch]) -> None:
        progress = self.state.progress
        unreadable = [item for micro in micro_batches.values() for item in micro.unreadable.items()]
        for sample_id, problem in chain.from_iterable(self._world.gather(unreadable)):
            progress.unreadable += 1
            message = f"Step {progress.step + 1} leaves out {sample_id}: {problem}"
            self._log.event("unreadable", progress.step + 1, message, sample_ids=[sample_id])
        tried = progress.utterances + progress.unreadable
        allowed = max(_FEWEST_UNREADABLE_TO_STOP, self._train.max_unreadable_rate * tried)
        if progress.unreadable > allowed:
            self._checkpoints.wait()
            raise UserError(
                f"{progress.unreadable} of {tried} clips could not be read. Check the audio's "
                "storage, set corpus.decode_check to reject damaged clips, or raise "
                "train.max_unreadable_rate."
            )

    def _count_skipped(self, slots: list[int]) -> None:
        progress = self.state.progress
        progress.skipped_steps += 1
        ids = self._data.sample_ids(progress.step, slots)
        shown = ", ".join(ids[:20]) + (f" and {len(ids) - 20} more" if len(ids) > 20 else "")
        message = f"Step {progress.step + 1} is skipped: loss or gradient not finite, on {shown}."
        self._log.event("skipped", progress.step + 1, message, sample_ids=ids)
        if progress.skipped_steps > self._train.max_skipped_steps:
            self._checkpoints.wait()
            raise UserError(
                f"{progress.skipped_steps} steps had a loss or gradient that is not finite. Lower "
                "train.learning_rate, check the samples named above, or raise "
                "train.max_skipped_steps."
            )

    def _validate(self) -> bool:
        """Whether this step is among the best so far."""
        progress = self.state.progress
        samples = samples_folder(self._folder, progress.step)
        metrics = validate(self.state, self.dev, samples, self._watchdog.beat)
        if not metrics:
            return False
        self._log.metrics(progress.step, metrics)
        progress.add_evaluation(metrics, self._judge)
        self._review_evaluations()
        return progress.step in self._checkpoints.best_steps()

    def _review_evaluations(self) -> None:
        evaluations = self.state.progress.evaluations
        if self._is_unspaced:
            for evaluation in evaluations:
                evaluation["unspaced"] = True
        self._out_of_patience = is_out_of_patience(evaluations, self._train)

    def _announce(self) -> None:
        parameters = list(self.state.model.parameters())
        self._log.event(
            "started",
            self.state.progress.step,
            format_version=FORMAT_VERSION,
            steps=None if self._train.hours else self._length(),
            steps_per_epoch=self._schedule.steps_per_epoch,
            parameters=sum(p.numel() for p in parameters),
            trained=sum(p.numel() for p in parameters if p.requires_grad),
            processes=self._world.size,
            device=self._world.device.type,
            precision=self.state.precision,
        )
        if self._world.leads:
            for warning in warnings_at_start(self._job, self.state, self._data, self.dev):
                self._log.event("warning", self.state.progress.step, f"warning: {warning}")

    def _log_step(self, result: StepResult, rates: Mapping[str, float]) -> None:
        progress, losses = self.state.progress, dict(result.losses)
        self._log.metrics(
            progress.step,
            {
                "train/loss": losses.pop("total"),
                **{f"train/loss/{name}": loss for name, loss in losses.items()},
                **{f"train/learning_rate/{name}": rate for name, rate in rates.items()},
                "train/gradient_norm": result.gradient_norm,
                "train/epoch": progress.step / self._schedule.steps_per_epoch,
                "train/skipped_steps": progress.skipped_steps,
                "train/unreadable": progress.unreadable,
                **self._meter.report(),
                "speed/eta_s": (self._length() - progress.step)
                * progress.trained_s
                / progress.step,
            },
        )

    def _mfu_per_speed(self) -> float | None:
        peak = self._train.peak_tflops or peak_tflops(self._world.device)
        if not peak:
            return None
        with self.state.strategy.whole(), self.state.autocast():
            samples = self._data.samples(8)
            flops = count_flops_per_second(self.state.model, samples, self._world.device)
        return flops / (peak * 1e12 * self._world.size)


def _judge_of(job: Job) -> str | None:
    settings = job.settings.evaluate
    return describe_judge(settings)["fingerprint"] if settings.asr else None

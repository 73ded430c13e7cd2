"""One optimiser step over this rank's micro-batches."""

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from speechmill.base.errors import UserError
from speechmill.base.progress import note
from speechmill.batching.loader import MicroBatch, Request
from speechmill.training.model import reseed
from speechmill.training.state import State

_GROW_SCALE_AFTER = 2000  # Steps without overflow, as in torch.amp.GradScaler.


@dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]  # Each over the whole step, and their weighted sum as "total".
    gradient_norm: float
    faulty_slots: list[int]  # Where a value was not finite, if the step was skipped for that.


class _OutOfMemory(Exception):
    def __init__(self, micro: MicroBatch, exchanging: bool) -> None:
        self.micro, self.exchanging = micro, exchanging


def train_step(
    state: State,
    micro_batches: Mapping[int, MicroBatch],
    counts: Mapping[str, float],
    reload: Callable[[Request], MicroBatch],
) -> StepResult:
    """`micro_batches` are this rank's, by slot. `counts` are each loss's terms, on all ranks."""
    strategy, progress, train = state.strategy, state.progress, state.settings
    weights = {name: state.recipe.loss_weights(progress.step).get(name, 1.0) for name in counts}
    # The ranks' gradients are averaged, so each is multiplied back by their number.
    scales = {
        name: weights[name] / max(count, 1) * state.world.size * progress.loss_scale
        for name, count in counts.items()
    }
    state.statistics.begin()
    sums = _accumulate_within_memory(state, micro_batches, scales, reload)
    norm = strategy.gradient_norm(progress.step).to(sums.device)
    # The step's one wait for the device.
    *values, scaled_norm = torch.cat(
        [state.world.total_on_device(sums).ravel(), norm[None]]
    ).tolist()
    by_slot = np.reshape(values, sums.shape)
    gradient_norm = scaled_norm / progress.loss_scale

    faulty = np.flatnonzero(~np.isfinite(by_slot).all(axis=1)).tolist()
    if faulty or not math.isfinite(gradient_norm) or not any(counts.values()):
        strategy.discard()
        state.statistics.roll_back()
        if not faulty and not math.isfinite(gradient_norm):
            if progress.loss_scale > 1:  # fp16 overflowed, as it is meant to now and then.
                progress.loss_scale /= 2
                progress.loss_scaled_at = progress.step
            else:
                faulty = list(range(train.micro_batches))
    else:
        clip = min(1.0, train.clip_norm / (gradient_norm + 1e-6)) if train.clip_norm else 1.0
        strategy.update(progress.step, clip / progress.loss_scale)
        state.statistics.commit()
        if state.ema:
            state.ema.update(progress.step)
        steady = progress.step - progress.loss_scaled_at >= _GROW_SCALE_AFTER
        if train.precision == "fp16" and steady:
            progress.loss_scale, progress.loss_scaled_at = progress.loss_scale * 2, progress.step

    losses = {
        name: float(column.sum()) / max(counts[name], 1)
        for name, column in zip(counts, by_slot.T, strict=True)
    }
    losses["total"] = sum(weights[name] * losses[name] for name in counts)
    return StepResult(losses, gradient_norm, faulty)


def _accumulate_within_memory(
    state: State,
    micro_batches: Mapping[int, MicroBatch],
    scales: Mapping[str, float],
    reload: Callable[[Request], MicroBatch],
) -> torch.Tensor:
    work, pieces = list(micro_batches.items()), 1
    while True:
        try:
            return _accumulate(state, work, micro_batches, scales)
        except _OutOfMemory as error:
            micro, exchanging = error.micro, error.exchanging
        if len(micro.utterances) < 2 or not state.strategy.can_start_over(exchanging=exchanging):
            raise UserError(
                f"Out of memory at step {state.progress.step + 1}, on {_names(micro)}. Lower the "
                "caps under `batch`, set `batch: auto`, or turn on train.activation_checkpointing."
            )
        # A failed backward pass leaves some gradients counted, so the whole step starts over.
        state.strategy.discard()
        state.statistics.roll_back()
        gc.collect()
        torch.cuda.empty_cache()
        pieces *= 2
        note(
            f"Rank {state.world.rank} ran out of memory at step {state.progress.step + 1}, and "
            f"tries again with each micro-batch in {pieces} pieces."
        )
        work = [
            (slot, reload(Request(rows, whole.request.seed + number)))
            for slot, whole in micro_batches.items()
            for number, rows in enumerate(np.array_split(whole.request.rows, pieces))
            if len(rows) or not number
        ]


def _accumulate(
    state: State,
    work: Sequence[tuple[int, MicroBatch]],
    micro_batches: Mapping[int, MicroBatch],
    scales: Mapping[str, float],
) -> torch.Tensor:
    """Leaves the gradients in the model. Returns [slots, losses], with this rank's sums."""
    device = state.world.device
    sums = torch.zeros(state.settings.micro_batches, len(scales), device=device)
    for number, (slot, micro) in enumerate(work, 1):
        last, exchanging = number == len(work), False
        reseed(micro.request.seed, device)
        try:
            with state.strategy.micro_batch(last=last):
                with state.autocast():
                    losses = state.strategy.forward(**micro.batch.to(device))
                real = 1.0 if micro.utterances else 0.0
                terms = [losses[name] * (scale * real) for name, scale in scales.items()]
                exchanging = last
                state.strategy.backward(sum(terms[1:], terms[0]))
        except Exception as error:
            # PyTorch raises a plain RuntimeError for a CPU's memory.
            if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise _OutOfMemory(micro, exchanging) from None
            error.add_note(f"At step {state.progress.step + 1}, on {_names(micro)}.")
            raise
        if micro.utterances:
            sums[slot] += torch.stack([losses[name].detach() for name in scales])
            state.statistics.record(
                slot, len(micro.utterances) / len(micro_batches[slot].utterances)
            )
    return sums


def _names(micro: MicroBatch) -> str:
    return "the samples " + ", ".join(utterance.sample_id for utterance in micro.utterances)

"""Measures the memory of a training pass, and counts what a run holds beside it."""

import gc
import math
import os
import re
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch import Tensor

from speechmill.base.memory import require_memory
from speechmill.batching.loader import Batch
from speechmill.params.training import TrainSettings
from speechmill.training.state import State

# The rest of a GPU is for CUDA, NCCL and the allocator's gaps; of a machine, for other processes.
GPU_SHARE, _CPU_SHARE = 0.85, 0.25
# Kernels also refuse tensors of more than 2^31 elements, and have workspaces of their own.
_TOO_LARGE = re.compile(
    "out of memory|can't allocate memory|32BitIndexMath|32-bit index|_ALLOC_FAILED"
    "|CUDNN_STATUS_NOT_SUPPORTED|CUFFT_INTERNAL_ERROR"
)


def budget(device: torch.device, memory_gb: float | None) -> float:
    """The bytes of tensors that one process may hold."""
    if device.type == "cuda":
        total, share = torch.cuda.get_device_properties(device).total_memory, GPU_SHARE
    else:
        total, share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), _CPU_SHARE
    return min(memory_gb * 1e9, total) if memory_gb else share * total


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def held_beside(state: State, train: TrainSettings) -> float:
    """What a rank of the run holds beyond `state`, a lone model and its gradients.

    Below 0 where FSDP's shards are smaller than those.
    """
    parts = state.strategy.optimizer.parts
    sizes = [_bytes(p for group in part.param_groups for p in group["params"]) for part in parts]
    gradients = sum(sizes)
    moments = sum(
        size * (2 if isinstance(part, torch.optim.AdamW) else 1)
        for part, size in zip(parts, sizes, strict=True)
    )
    ema = gradients if train.ema_decay else 0
    ranks = train.nodes * train.processes
    if train.strategy == "ddp" or ranks == 1:
        # DDP's buckets count in one process too, so that a run can resume on any number.
        return moments + ema + gradients
    if train.strategy == "deepspeed":  # It shards moments, master weights and their gradients.
        return (moments + 2 * gradients) / ranks + ema + gradients
    weights = _bytes(state.model.parameters())
    blocks = [_bytes(block.parameters()) for block in state.recipe.blocks(state.model)]
    # FSDP gathers what is outside the blocks, and two blocks at a time. Each has whole gradients
    # until they are scattered, and passes through a buffer as large.
    gathered = 3 * (weights - sum(blocks) + 2 * max(blocks, default=0))
    return (weights + gradients + moments + ema) / ranks + gathered - weights - gradients


def require_room_to_train(state: State) -> None:
    """On a CPU, for what a lone rank must hold beside the model, whatever its batches are."""
    if state.world.device.type == "cpu" and state.world.size == 1:
        trained = _bytes(p for p in state.model.parameters() if p.requires_grad)
        moments = trained * (1 if state.settings.optimizer == "muon" else 2)
        checkpoint = _bytes(state.tensors().values()) + moments  # It is copied, to be written.
        way_out = "train less, with train.top_layers or train.lora"
        require_memory(trained + moments + checkpoint, "Training this model", way_out)


class Passes:
    """Runs micro-batches with every gradient already allocated, as in the middle of a step."""

    def __init__(self, state: State) -> None:
        self._state, self._device = state, state.world.device
        trained = [p for p in state.model.parameters() if p.requires_grad]
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        self.idle = _bytes([*state.model.parameters(), *state.model.buffers(), *trained])

    def peak(self, batch: Batch) -> float:
        """The most bytes of tensors alive during the pass; infinite if it cannot run."""
        try:
            if self._device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(self._device)
                self._run(batch)
                return torch.cuda.max_memory_allocated(self._device)
            # On a CPU, all of a step's batches wait in the same memory.
            waiting = self._state.settings.micro_batches * _bytes(batch.tensors.values())
            return self.idle + waiting + cpu_peak(lambda: self._run(batch))
        except RuntimeError as error:
            if not _TOO_LARGE.search(str(error)):
                raise
        gc.collect()
        torch.cuda.empty_cache()
        return math.inf

    def _run(self, batch: Batch) -> None:
        with self._state.autocast():
            losses = self._state.model(**batch.to(self._device))
        torch.stack(list(losses.values())).sum().backward()


def cpu_peak(job: Callable[[], object]) -> int:
    """The most bytes that PyTorch's allocator has given to `job` at once, inside operators too."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it prints two lines each time.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job()
    assert profile.kineto_results
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in changes), initial=0))

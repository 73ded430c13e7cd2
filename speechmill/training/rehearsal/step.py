"""The loop's own step, on one rank, with tensors that have no values."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

import torch
import torch.distributed as dist

from speechmill.base.errors import UserError
from speechmill.batching.loader import MicroBatch, Request
from speechmill.modeling.recipe import Recipe
from speechmill.params.training import TrainSettings
from speechmill.training.memory import held_beside
from speechmill.training.meter import count_flops_per_second
from speechmill.training.model import build_model
from speechmill.training.rehearsal.batches import MOST_BATCHES
from speechmill.training.rehearsal.kernels import rehearsal_kernels
from speechmill.training.rehearsal.tensors import ShapesOnly, TensorMemory, move_from_meta
from speechmill.training.state import State
from speechmill.training.step import train_step
from speechmill.training.strategies import local
from speechmill.training.world import World


class RehearsedRank:
    """`recipe` must build without reading weights. `train` is how the real run is carried out.

    FSDP runs as it is. DDP and DeepSpeed refuse such tensors, so their model runs alone, and what
    they hold beside it is added.
    """

    def __init__(self, recipe: Recipe, train: TrainSettings, world: World, *, as_gpu: bool) -> None:
        self._train, self._as_gpu = train, as_gpu
        self._ranks = train.nodes * train.processes
        self._fake = ShapesOnly()
        self._memory = TensorMemory(self._fake)
        with torch.device("meta"):
            model = build_model(recipe)
        with self._fake:
            move_from_meta(model)
        self.state = State(recipe, model, world)  # FSDP's mesh is made of real tensors.
        self.state.progress.step = max((g.frozen_until for g in train.groups.values()), default=0)
        self._trained = [p for p in self.state.model.parameters() if p.requires_grad]
        self._beside = self._held_by_strategy()
        with self._rehearsing():
            held = (*self.state.tensors().values(), *model.parameters(), *model.buffers())
            self._memory.add(map(local, held))
            self._allocate_gradients()
            self.state.strategy.optimizer.step()  # Makes its moments.
            self.idle = self._memory.alive + self._beside
            self.state.strategy.discard()

    @contextmanager
    def _rehearsing(self, *, as_gpu: bool = False) -> Iterator[None]:
        with (
            torch.compiler.set_stance("force_eager"),  # Or the run itself would stay uncompiled.
            rehearsal_kernels(as_gpu=as_gpu or self._as_gpu),
            self._fake,
            self._memory,
        ):
            yield

    def _held_by_strategy(self) -> float:
        if self._ranks == 1 or self.state.world.size > 1:
            return 0
        train, gradients = self._train, sum(p.nbytes for p in self._trained)
        if train.strategy == "ddp":  # Gradients that accumulate are not yet in its buckets.
            return gradients if train.micro_batches > self._ranks else 0
        # The model that runs alone has whole moments and a whole EMA already.
        ddp = train.model_copy(update={"strategy": "ddp"})
        return held_beside(self.state, train) - (held_beside(self.state, ddp) - gradients)

    def _allocate_gradients(self) -> None:
        for parameter in self._trained:
            parameter.grad = torch.zeros_like(parameter)

    def peak(self, batches: Sequence[MicroBatch]) -> float:
        """The most bytes of tensors alive in a step that has any of these micro-batches."""
        accumulates = self._train.micro_batches > self._ranks
        in_buckets = self._ranks > 1 and self._train.strategy != "fsdp"
        with self._rehearsing():
            self._memory.restart()
            if accumulates or in_buckets:  # A pass then finds the gradients already there.
                self._allocate_gradients()
                self._step(batches)
            else:
                for micro in batches:
                    self._step([micro])
        # A CPU has the step's other micro-batches in the same memory.
        loaded = 1 if self._as_gpu else self._train.micro_batches // self._ranks
        return self._memory.peak + self._beside + loaded * max(map(bytes_of, batches))

    def _step(self, batches: Sequence[MicroBatch]) -> None:
        counts: Counter[str] = Counter()
        for micro in batches:
            counts.update(micro.counts)
        fakes = dict(enumerate(map(self._without_values, batches)))
        try:
            train_step(self.state, fakes, counts, _never_reloaded)
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:200]
            raise UserError(
                f"The {self.state.recipe.settings.recipe} recipe cannot be rehearsed, as its step "
                f"fails on tensors without values ({reason}). A forward pass must not read them; "
                "see docs/how-to/extend.md."
            ) from None

    def _without_values(self, micro: MicroBatch) -> MicroBatch:
        tensors: dict[str, torch.Tensor] = {
            name: self._fake.from_tensor(t) for name, t in micro.batch.tensors.items()
        }
        return replace(micro, batch=replace(micro.batch, tensors=tensors))

    def flops_per_second(self, typical: MicroBatch) -> float:
        """To train on a second of audio, as the loop counts it for MFU."""
        samples = [self._without_values(typical)]
        # A CPU's attention kernel has no formula.
        with self._rehearsing(as_gpu=True), self.state.strategy.whole(), self.state.autocast():
            return count_flops_per_second(self.state.model, samples, self.state.world.device)

    def checkpoint_bytes(self) -> int:
        return sum(t.numel() * t.element_size() for t in self.state.tensors().values())


def bytes_of(micro: MicroBatch) -> int:
    return sum(tensor.nbytes for tensor in micro.batch.tensors.values())


def _never_reloaded(request: Request) -> NoReturn:
    raise AssertionError("Tensors without values cannot run out of memory.")


def as_rehearsed(train: TrainSettings, *, as_gpu: bool) -> TrainSettings:
    """The settings to give the rehearsed recipe. Compiling only lowers the need for memory."""
    precision = "bf16" if as_gpu and train.precision == "auto" else train.precision
    slots = max(train.micro_batches, MOST_BATCHES)
    changed = {"device": "cpu", "compile": False, "precision": precision, "micro_batches": slots}
    if train.attention.startswith("flash_attention"):
        changed["attention"] = "sdpa"
    return train.model_copy(update=changed)


@contextmanager
def fake_world(train: TrainSettings) -> Iterator[World]:
    """Under FSDP, rank 0 of a process group whose other ranks do not exist."""
    ranks = train.nodes * train.processes
    if train.strategy != "fsdp" or ranks == 1:
        yield World()
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield World(0, ranks)
    finally:
        dist.destroy_process_group()

"""Running averages beside the weights: their EMA, and BatchNorm's statistics."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from speechmill.training.strategies import local
from speechmill.training.world import World


class Ema:
    """An fp32 average of all that training changes, sharded as the model is."""

    def __init__(self, model: nn.Module, decay: float, unchanged: Collection[str] = ()) -> None:
        self._decay = decay
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        saved = model.state_dict().keys() - unchanged
        buffers = {n: b for n, b in model.named_buffers() if n in saved and b.is_floating_point()}
        self._live = {name: tensor.detach() for name, tensor in (trained | buffers).items()}
        self.tensors = {name: tensor.clone() for name, tensor in self._live.items()}

    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        return [*map(local, self.tensors.values())], [*map(local, self._live.values())]

    def update(self, done: int) -> None:
        # The decay starts low, or a short run would export little but its first weights.
        decay = min(self._decay, (1 + done) / (10 + done))
        torch._foreach_lerp_(*self._pairs(), 1 - decay)

    def restart(self) -> None:
        torch._foreach_copy_(*self._pairs())

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        yield
        self._swap()

    def _swap(self) -> None:
        for average, live in zip(*self._pairs(), strict=True):
            held = live.clone()
            live.copy_(average)
            average.copy_(held)


class BatchNormStatistics:
    """Gives every rank the running statistics of one process that took the slots in order.

    With a momentum of 1 a layer keeps just its last batch's statistics, so a pass repeated for
    activation checkpointing changes nothing. The usual average is a weighted sum of those.
    """

    def __init__(self, model: nn.Module, world: World, slots: int) -> None:
        self._world, self._slots = world, slots
        self._buffers: list[Tensor] = []
        self._counters: list[Tensor] = []
        momenta = []
        for layer in model.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats:
                for buffer in (layer.get_buffer("running_mean"), layer.get_buffer("running_var")):
                    self._buffers.append(buffer)
                    momenta.append(torch.full_like(buffer, layer.momentum or 0.1))
                self._counters.append(layer.get_buffer("num_batches_tracked"))
                layer.momentum = 1.0
        self._momentum = torch.cat(momenta) if momenta else torch.empty(0)
        self._before = self._change = self._counted = self._momentum

    def begin(self) -> None:
        if self._buffers:
            self._before, self._counted = torch.cat(self._buffers), torch.stack(self._counters)
            self._change = torch.zeros_like(self._before)

    def record(self, slot: int, share: float) -> None:
        """After a pass over `share` of the slot's utterances."""
        if self._buffers:
            weight = self._momentum * (1 - self._momentum) ** (self._slots - 1 - slot)
            self._change.addcmul_(torch.cat(self._buffers) - self._before, weight, value=share)

    def commit(self) -> None:
        if self._buffers:
            change = self._world.total_on_device(self._change)
            self._write(self._before + change, self._counted + self._slots)

    def roll_back(self) -> None:
        if self._buffers:
            self._write(self._before, self._counted)
            self._change.zero_()

    def _write(self, statistics: Tensor, counted: Tensor) -> None:
        torch._foreach_copy_(self._buffers, statistics.split([len(b) for b in self._buffers]))
        torch._foreach_copy_(self._counters, counted.unbind())

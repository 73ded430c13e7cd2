"""How ranks share a model: a copy each under DDP, or a shard each under FSDP2.

DeepSpeed's way is in zero.py.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from speechmill.modeling.recipe import Recipe
from speechmill.training.optimizer import Optimizer
from speechmill.training.precision import HALF_TYPES, keep_norms_in_fp32, resolve_precision
from speechmill.training.world import World


def local(tensor: Tensor) -> Tensor:
    """The part that this rank holds."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Its state dict, with a tied parameter under its first name only."""
    once = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    return {name: tensor for name, tensor in model.state_dict().items() if name in once}


def keep_rnn_weights_in_place(model: nn.Module) -> None:
    """On a GPU, `flatten_parameters` moves an RNN's weights to a buffer of cuDNN's. They would then
    miss every update to the buffer of a strategy that holds them."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = lambda: None


class Strategy:
    """One process alone. Its subclasses average gradients over the ranks."""

    def __init__(self, recipe: Recipe, model: nn.Module, world: World) -> None:
        self.model = model.to(world.device)
        self.forward: nn.Module = model
        self.optimizer = Optimizer(recipe, model)

    def micro_batch(self, *, last: bool) -> AbstractContextManager[None]:
        """Around one forward and backward pass, which may be the `last` of its step."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def can_start_over(self, *, exchanging: bool) -> bool:
        """Whether this rank alone may redo its step, having failed in or before the exchange."""
        return True

    def gradient_norm(self, done: int) -> Tensor:
        return nn.utils.get_total_norm(self.optimizer.gradients(done))

    def update(self, done: int, factor: float) -> None:
        """Multiplies the gradients by `factor`, and takes the step."""
        if factor != 1 and (gradients := self.optimizer.gradients(done)):
            torch._foreach_mul_([local(gradient) for gradient in gradients], factor)
        self.optimizer.step()
        self.discard()

    def discard(self) -> None:
        self.optimizer.zero_grad()

    def whole(self) -> AbstractContextManager[None]:
        """Inside, each rank can call `model` as often as it likes, without the others."""
        return nullcontext()

    def moments(self, parameter: nn.Parameter) -> Mapping[str, Tensor]:
        """The optimiser's state for a trained parameter, laid out as the parameter is."""
        return self.optimizer.state_of(parameter)

    def set_moments(self, parameter: nn.Parameter, moments: Mapping[str, Tensor]) -> None:
        self.optimizer.state_of(parameter).update(moments)


class Ddp(Strategy):
    def __init__(self, recipe: Recipe, model: nn.Module, world: World) -> None:
        super().__init__(recipe, model, world)
        self.forward = self._ddp = nn.parallel.DistributedDataParallel(
            model,
            forward_sync_buffers=False,  # The loop merges buffers itself.
            gradient_as_bucket_view=True,
        )

    def micro_batch(self, *, last: bool) -> AbstractContextManager[None]:
        return nullcontext() if last else self._ddp.no_sync()

    def can_start_over(self, *, exchanging: bool) -> bool:
        return not exchanging


class Fsdp(Strategy):
    """Blocks are gathered in the run's precision, and their gradients are summed in fp32.

    What lies outside the blocks is gathered in fp32, since front ends and losses may need that.
    """

    def __init__(self, recipe: Recipe, model: nn.Module, world: World) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(world.device.type, (world.size,))
        half = HALF_TYPES.get(resolve_precision(recipe.settings.train.precision, world.device))
        # Inputs are left to autocast, so the residual stream is as precise as under DDP.
        policy = MixedPrecisionPolicy(half, torch.float32, cast_forward_inputs=False)
        keep_rnn_weights_in_place(model)
        self._units: list[Any] = [*recipe.blocks(model), model]
        for block in self._units[:-1]:  # Moves each to the device as it shards it.
            fully_shard(block, mesh=mesh, mp_policy=policy)
            if half:
                keep_norms_in_fp32(block)
        fully_shard(model, mesh=mesh)
        self._has_run = False  # FSDP sets itself up in the first pass.
        model.register_forward_hook(lambda *_: setattr(self, "_has_run", True))
        super().__init__(recipe, model, world)

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        """Every pass scatters its gradients, or each rank would hold them whole."""
        self._units[-1].set_reshard_after_backward(last, recurse=False)
        yield

    def can_start_over(self, *, exchanging: bool) -> bool:
        return False  # Every pass gathers weights from the other ranks.

    def gradient_norm(self, done: int) -> Tensor:
        norm: Any = super().gradient_norm(done)
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

    @contextmanager
    def whole(self) -> Iterator[None]:
        blocks = self._units[:-1]
        for block in blocks:
            block.set_reshard_after_forward(False)
        for unit in self._units:
            unit.unshard()
        yield
        for block in blocks:
            block.set_reshard_after_forward(True)
        for unit in self._units:
            unit.reshard()
        if self._has_run:
            # Or the next backward pass prefetches the block that ran last, which varies by rank.
            self._units[-1].reset_iter_state()

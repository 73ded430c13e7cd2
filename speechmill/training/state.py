"""Everything that a run carries from one step to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from speechmill.modeling.recipe import Recipe
from speechmill.text.writing.rules import VERSION
from speechmill.training.averages import BatchNormStatistics, Ema
from speechmill.training.model import tune_blocks
from speechmill.training.precision import autocast, resolve_precision
from speechmill.training.ranking import Evaluation, evaluation_of
from speechmill.training.strategies import Ddp, Fsdp, Strategy, weights_of
from speechmill.training.unchanged import unchanged_names
from speechmill.training.world import World


@dataclass
class Progress:
    """The same on every rank. No random state is kept: it is seeded by step and slot."""

    step: int = 0  # Steps done.
    trained_s: float = 0.0
    utterances: int = 0
    audio_s: float = 0.0
    unreadable: int = 0
    skipped_steps: int = 0
    loss_scale: float = 1.0
    loss_scaled_at: int = 0
    evaluations: list[Evaluation] = field(default_factory=list)
    normalizer: int = VERSION  # A run keeps the one that it began with, so that its scores compare.

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "Progress":
        values = dict(saved)
        step, score = values.pop("best_step", None), values.pop("best_score", None)
        values.setdefault("normalizer", 1 if values.get("evaluations") or score else VERSION)
        progress = cls(**values)
        if step and score and not progress.evaluations:  # The oldest checkpoints kept only these.
            metrics = {"dev/wer": score[0], "dev/loss": score[1]}
            progress.evaluations = [evaluation_of(step, metrics)]
        return progress

    def add_evaluation(self, metrics: Mapping[str, float], judge: str | None = None) -> None:
        """Another judge's error rates cannot be compared with this one's, and are dropped."""
        evaluation = evaluation_of(self.step, metrics)
        if judge:
            evaluation["judge"] = judge
            self.evaluations = [e for e in self.evaluations if e.get("judge", judge) == judge]
        self.evaluations.append(evaluation)


class State:
    def __init__(self, recipe: Recipe, model: torch.nn.Module, world: World) -> None:
        train = recipe.settings.train
        self.recipe, self.world, self.settings = recipe, world, train
        self.precision = resolve_precision(train.precision, world.device)
        self.unchanged = unchanged_names(recipe, model)
        tune_blocks(recipe, model)
        self.strategy = _distribute(recipe, model, world)
        self.model = self.strategy.model
        self.statistics = BatchNormStatistics(self.model, world, train.micro_batches)
        self.ema = Ema(self.model, train.ema_decay, self.unchanged) if train.ema_decay else None
        self.progress = Progress(loss_scale=2.0**16 if train.precision == "fp16" else 1.0)

    def autocast(self) -> torch.autocast:
        return autocast(self.precision, self.world.device)

    def tensors(self) -> dict[str, Tensor]:
        """By names that depend on neither the strategy nor the number of processes."""
        weights = weights_of(self.model).items()
        named = {f"model/{name}": tensor for name, tensor in weights if name not in self.unchanged}
        if self.ema:
            named |= {f"ema/{name}": tensor for name, tensor in self.ema.tensors.items()}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                moments = self.strategy.moments(parameter)
                named |= {f"optimizer/{name}/{key}": value for key, value in moments.items()}
        return named

    def room_for_moments(self, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
        """Tensors to load a checkpoint's optimiser state into, given the shapes of all it has."""
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        room = {}
        for key, shape in shapes.items():
            kind, name, *_ = key.split("/")
            if kind == "optimizer" and name in trained:
                like = trained[name].detach()
                is_counter = shape != like.shape
                room[key] = torch.zeros(shape, device=like.device) if is_counter else like.clone()
        return room

    def take_moments(self, loaded: Mapping[str, Tensor]) -> None:
        by_parameter: dict[str, dict[str, Tensor]] = {}
        for key, tensor in loaded.items():
            _, name, moment = key.split("/")
            by_parameter.setdefault(name, {})[moment] = tensor
        for name, moments in by_parameter.items():
            self.strategy.set_moments(self.model.get_parameter(name), moments)


def _distribute(recipe: Recipe, model: torch.nn.Module, world: World) -> Strategy:
    if world.size == 1:
        return Strategy(recipe, model, world)
    if recipe.settings.train.strategy == "deepspeed":
        from speechmill.training.zero import Zero

        return Zero(recipe, model, world)
    return {"ddp": Ddp, "fsdp": Fsdp}[recipe.settings.train.strategy](recipe, model, world)

"""Moves a fine-tune part of the way back to its pretrained weights: `train.base_share`."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
from torch import nn

from speechmill.training.checkpoints import load_average
from speechmill.training.log import Log
from speechmill.training.ranking import costs_little, describe, evaluation_of
from speechmill.training.state import State
from speechmill.training.strategies import local, weights_of


class BaseWeights:
    """This rank's part of all that training will change, in host memory."""

    def __init__(self, model: nn.Module, unchanged: Collection[str] = ()) -> None:
        # An adapter adds B times A, and B starts at zero. So B alone scales what was learnt.
        fixed = {n for n, p in model.named_parameters() if not p.requires_grad or "lora_A" in n}
        self._tensors = {
            name: local(tensor).to("cpu", copy=True)
            for name, tensor in weights_of(model).items()
            if tensor.is_floating_point() and name not in fixed and name not in unchanged
        }

    @torch.no_grad()
    def mix_into(self, model: nn.Module, share: float) -> None:
        weights = weights_of(model)
        for name, base in self._tensors.items():
            tuned = local(weights[name])
            tuned.lerp_(base.to(tuned.device), share)


def choose_share(
    state: State,
    base: BaseWeights,
    run: Path,
    steps: Sequence[int],
    log: Log,
    validate: Callable[[], dict[str, float]],
) -> float:
    """`base_share`, half of it or none: the most that costs the exported `steps` little on dev."""
    train, last = state.settings, state.progress.step
    if not state.progress.evaluations:
        message = (
            "The export is not mixed with the pretrained model, since no dev rows can check it."
        )
        log.event("mixed", last, message, share=0.0)
        return 0.0

    def evaluate(share: float) -> dict[str, float]:
        load_average([run / f"step-{step}" for step in steps], state.model)
        base.mix_into(state.model, share)
        if state.ema:
            state.ema.restart()
        return validate()

    scored = [e for e in state.progress.evaluations if [e["step"]] == [*steps]]
    alone = scored[0] if scored else evaluation_of(last, evaluate(0.0))
    for share in (train.base_share, train.base_share / 2):
        metrics = evaluate(share)
        mixed = evaluation_of(last, metrics)
        what = f"{100 * share:g}% of the pretrained weights ({describe(mixed)})"
        if costs_little(mixed, alone, train):
            log.metrics(
                last, {f"dev/mixed/{k}": metrics[f"dev/{k}"] for k in ("loss", "wer", "cer")}
            )
            message = f"Mixing in {what}, so that less is forgotten (train.base_share)."
            log.event("mixed", last, message, share=share)
            return share
    message = f"The export is not mixed with the pretrained model: even {what} cost too much."
    log.event("mixed", last, message, share=0.0)
    return 0.0

"""Orders a run's evaluations by `train.dev_metric`, without preferring a clearly worse model.

A model that gets hardly a word right has a WER of about 100% however close its spelling is, and one
that writes nothing has a CER of 100% however much it has learnt. Such a rate is saturated, and the
next finer measure is compared in its place.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, TypedDict

from speechmill.params.training import TrainSettings

Metric = Literal["wer", "cer", "loss"]
_SATURATED = 0.8
_CLEARLY_WORSE, _LITTLE_WORSE = 1.05, 1.15
_FLOOR = 0.02  # Added before two scores are divided, so that one error is not many times none.


class Evaluation(TypedDict):
    """As `state.json` holds it. None stands for a value that is not finite, or not known."""

    step: int
    wer: float | None
    cer: float | None
    loss: float | None
    unspaced: NotRequired[bool]  # Some dev text has no spaces, so its WER counts sentences.
    judge: NotRequired[str]  # Of a text-to-speech run: the fingerprint of the model that listened.


def evaluation_of(step: int, metrics: Mapping[str, float]) -> Evaluation:
    def finite(name: str) -> float | None:
        value = metrics.get(f"dev/{name}", math.nan)
        return value if math.isfinite(value) else None

    return Evaluation(step=step, wer=finite("wer"), cer=finite("cer"), loss=finite("loss"))


def ranked(evaluations: Sequence[Evaluation], train: TrainSettings) -> list[Evaluation]:
    """Best first. A new one never reorders the earlier ones, whose checkpoints may be gone."""
    order: list[Evaluation] = []
    for new in evaluations:
        above = [at for at, old in enumerate(order, 1) if is_clearly_worse(new, old, train)]
        place = max(above, default=0)
        while place < len(order) and not is_better(new, order[place], train):
            place += 1
        order.insert(place, new)
    return order


def is_better(one: Evaluation, other: Evaluation, train: TrainSettings) -> bool:
    """By the deciding metric and then the loss, unless either of the two is clearly worse."""
    if is_clearly_worse(one, other, train) or one["loss"] is None:
        return False
    if is_clearly_worse(other, one, train):
        return True
    metric = _deciding_metric(one, other, train)
    return (one[metric], one["loss"]) < (other[metric], other["loss"])


def is_clearly_worse(one: Evaluation, other: Evaluation, train: TrainSettings) -> bool:
    """By the geometric mean of the deciding metric, counted twice, and another error rate.

    Broken weights have a loss that is not finite. They write nothing, and that WER of 100% can be
    lower than a young model's.
    """
    if one["loss"] is None or other["loss"] is None:
        return other["loss"] is not None
    metric = _deciding_metric(one, other, train)
    second: Metric = "wer" if metric == "cer" and _has_words(one, other) else "cer"
    return _ratio(one, other, metric) ** 2 * _ratio(one, other, second) > _CLEARLY_WORSE**3


def costs_little(mixed: Evaluation, alone: Evaluation, train: TrainSettings) -> bool:
    """Whether mixing with the pretrained weights keeps nearly all that was learnt."""
    metric = _deciding_metric(mixed, alone, train)
    return mixed["loss"] is not None and _ratio(mixed, alone, metric) <= _LITTLE_WORSE


def is_out_of_patience(evaluations: Sequence[Evaluation], train: TrainSettings) -> bool:
    """Whether the last `patience` evaluations brought no new best, lowest CER or lowest loss.

    A lower loss does not count for a model that decodes, and does so clearly worse than the best.
    """
    if not train.patience or len(evaluations) <= train.patience:
        return False
    earlier, recent = evaluations[: -train.patience], evaluations[-train.patience :]
    best = ranked(evaluations, train)[0]
    recent = [e for e in recent if e["loss"] is not None]
    hopeful = [e for e in recent if _is_saturated(e["cer"]) or not is_clearly_worse(e, best, train)]
    return not (
        best in recent
        or _lowest(recent, "cer") < _lowest(earlier, "cer")
        or _lowest(hopeful, "loss") < _lowest(earlier, "loss")
    )


def describe(evaluation: Evaluation) -> str:
    wer, cer, loss = evaluation["wer"], evaluation["cer"], evaluation["loss"]
    rates = [
        f"{name} {rate:.1%}" for name, rate in (("WER", wer), ("CER", cer)) if rate is not None
    ]
    return "dev " + ", ".join([*rates, "loss not finite" if loss is None else f"loss {loss:.3f}"])


def _deciding_metric(one: Evaluation, other: Evaluation, train: TrainSettings) -> Metric:
    """`dev_metric`, or the first finer one that both have and that is not saturated in both."""
    rates: list[Metric] = [] if train.dev_metric == "loss" else ["cer"]
    if train.dev_metric == "wer" and _has_words(one, other):
        rates.insert(0, "wer")
    for metric in rates:
        values = one[metric], other[metric]
        if None not in values and not all(map(_is_saturated, values)):
            return metric
    return "loss"


def _has_words(*evaluations: Evaluation) -> bool:
    return not any(evaluation.get("unspaced") for evaluation in evaluations)


def _is_saturated(rate: float | None) -> bool:
    return rate is None or rate >= _SATURATED


def _ratio(one: Evaluation, other: Evaluation, metric: Metric) -> float:
    """A rate above 100% counts as 100%: writing too much is no worse than writing nothing."""
    ours, theirs = one[metric], other[metric]
    if ours is None or theirs is None:
        return 1.0
    most = math.inf if metric == "loss" else 1.0
    ours, theirs = (min(max(value, 0), most) + _FLOOR for value in (ours, theirs))
    return ours / theirs


def _lowest(evaluations: Sequence[Evaluation], metric: Metric) -> float:
    sound = (evaluation[metric] for evaluation in evaluations if evaluation["loss"] is not None)
    return min((value for value in sound if value is not None), default=math.inf)

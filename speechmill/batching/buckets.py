"""The `bucket` stage's folder: the plan's inputs for train and dev, and the probed batch sizes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from speechmill.base.errors import UserError
from speechmill.batching.inputs import plan_inputs
from speechmill.batching.plan import Plan, PlanInputs, ProbedSizes
from speechmill.batching.probed import read_probed_sizes, write_probed_sizes
from speechmill.batching.settings import BatchSettings
from speechmill.batching.subset import beyond_max_hours
from speechmill.corpus.sampling import evenly
from speechmill.corpus.store import Corpus
from speechmill.text.tokenizers import Measure


def write_buckets(
    corpus: Corpus,
    tokens: np.ndarray,
    measure: Measure,
    settings: BatchSettings,
    fit: ProbedSizes | None,
    out: Path,
    *,
    limit: int | None,
    overfit: bool,
    dropped: np.ndarray | None = None,
) -> dict[str, Any]:
    """Returns the training utterances that no batch can hold. To `overfit`, dev is train.

    `dropped` marks the corpus rows that are not to be trained on.
    """
    for key in ("max_sequence", "max_duration_s"):  # The model has limits of its own.
        lowest = min(filter(None, (getattr(settings, key), getattr(measure, key))), default=None)
        settings = settings.model_copy(update={key: lowest})
    undrawn = beyond_max_hours(corpus, settings.max_hours)

    def gather(
        split: str, settings: BatchSettings, limit: int | None
    ) -> tuple[PlanInputs, dict[str, Any]]:
        return plan_inputs(
            corpus,
            split,
            tokens,
            settings,
            extra_tokens=measure.extra_tokens,
            tokens_per_second=measure.tokens_per_second,
            limit=limit,
            fit=fit,
            dropped=undrawn | dropped if split == "train" and dropped is not None else undrawn,
        )

    train, left_out = gather("train", settings, limit)
    if not len(train):
        cause = f"All are beyond batch.{', batch.'.join(left_out)}: ease it." if left_out else ""
        raise UserError(f"There are no utterances to train on. {cause or 'Check the splits.'}")
    train.save(out / "train")
    as_recorded = settings.model_copy(update={"slowest_speed": 1.0})
    (train if overfit else gather("dev", as_recorded, None)[0]).save(out / "dev")
    write_probed_sizes(out / "fit.json", fit)
    return left_out


def open_plan(folder: Path, settings: BatchSettings, *, seed: int, micro_batches: int) -> Plan:
    inputs, probed = PlanInputs.load(folder / "train"), read_probed_sizes(folder / "fit.json")
    return Plan(inputs, settings, seed=seed, micro_batches=micro_batches, fit=probed)


def dev_batches(folder: Path, settings: BatchSettings, most: int) -> list[np.ndarray]:
    """At most `most` dev utterances, each once, within the caps that training keeps."""
    inputs = PlanInputs.load(folder / "dev")
    if not len(inputs):
        return []
    return batches_of(inputs, evenly(np.arange(len(inputs)), most), folder, settings)


def batches_of(
    inputs: PlanInputs, chosen: np.ndarray, folder: Path, settings: BatchSettings
) -> list[np.ndarray]:
    """The corpus rows of the `chosen` inputs, each once."""
    names = ("rows", "duration_s", "tokens", "language")
    arrays = {name: getattr(inputs, name)[chosen] for name in names}
    inputs = replace(inputs, **arrays, recorded_s=None, weight=None)
    natural = settings.model_copy(update={"temperature": 1.0})
    plan = Plan(
        inputs, natural, seed=0, micro_batches=1, fit=read_probed_sizes(folder / "fit.json")
    )
    return [plan.step(step)[0] for step in range(plan.steps_per_epoch)]

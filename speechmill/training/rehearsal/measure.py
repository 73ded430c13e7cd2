"""Rehearses an entry's step on a corpus: all that needs the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from speechmill.batching.caps import Caps
from speechmill.batching.loader import MicroBatch
from speechmill.batching.plan import Plan, PlanInputs, ProbedSizes
from speechmill.corpus.store import Corpus
from speechmill.modeling.recipe import load_recipe
from speechmill.params.entry import ModelSettings
from speechmill.training.memory import GPU_SHARE, budget
from speechmill.training.meter import Gpu
from speechmill.training.probe import largest_size
from speechmill.training.rehearsal.batches import NoiseBatches, typical_batch, worst_batches
from speechmill.training.rehearsal.inputs import (
    UNPROBED,
    Sample,
    write_plan_inputs,
    write_tokenizer,
)
from speechmill.training.rehearsal.released import stand_in
from speechmill.training.rehearsal.step import RehearsedRank, as_rehearsed, bytes_of, fake_world
from speechmill.training.rehearsal.warnings import entry_warnings, memory_warning

_EDGES = 24  # Of duration, in the table that stands for the probe's.


@dataclass(frozen=True)
class Measured:
    settings: ModelSettings
    gpu: Gpu
    as_gpu: bool  # Else the memory is that of a CPU's kernels.
    sample: Sample
    probed: ProbedSizes | None
    assumed: list[str]  # Hub ids whose shapes were not read from their own files.
    parameters: int
    trained_parameters: int
    peak_bytes: float
    idle_bytes: float  # Weights, gradients, optimiser and EMA.
    batch_bytes: int  # Of the largest micro-batch, in host memory.
    checkpoint_bytes: int
    flops_per_second: float  # Of audio.
    warnings: list[str]


def open_plan(settings: ModelSettings, inputs: PlanInputs, probed: ProbedSizes | None) -> Plan:
    train = settings.train
    return Plan(
        inputs, settings.batch, seed=train.seed, micro_batches=train.micro_batches, fit=probed
    )


def measure(
    settings: ModelSettings,
    corpus: Corpus,
    folder: Path,
    gpu: Gpu,
    *,
    as_gpu: bool = True,
    hours: float | None = None,
) -> Measured:
    """`folder` is scratch space. With `hours`, as if the corpus were that large."""
    model, tokenizer, buckets = stand_in(settings, folder), folder / "tokenizer", folder / "buckets"
    write_tokenizer(model, corpus, tokenizer, is_larger=hours is not None)
    write_plan_inputs(model, corpus, tokenizer, buckets)
    sample = Sample(PlanInputs.load(buckets / "train"))
    sample = sample.resized(hours) if hours else sample
    inputs, train, limit_gb = sample.inputs, settings.train, settings.batch.memory_gb
    rehearsed = model.settings.model_copy(update={"train": as_rehearsed(train, as_gpu=as_gpu)})
    recipe = load_recipe(rehearsed.running_frozen(), tokenizer)
    collate = NoiseBatches(recipe, corpus, float(inputs.duration_s.max()))
    room = 1e9 * (min(limit_gb, gpu.memory_gb) if limit_gb else GPU_SHARE * gpu.memory_gb)

    with fake_world(train) as world:
        rank = RehearsedRank(recipe, train, world, as_gpu=as_gpu)

        def rehearse(probed: ProbedSizes | None) -> tuple[list[MicroBatch], MicroBatch, float]:
            plan = open_plan(settings, inputs, probed)
            worst = [collate(inputs, places) for places in worst_batches(plan)]
            return worst, collate(inputs, typical_batch(plan)), rank.peak(worst)

        batch, probed, peak = settings.batch, UNPROBED if settings.batch.auto else None, math.inf
        if not batch.auto or batch.max_seconds or batch.max_tokens or batch.size:
            worst, typical, peak = rehearse(probed)
        allowed = room if as_gpu else budget(torch.device("cpu"), limit_gb)
        if batch.auto and peak > allowed:
            probed = _probe(rank, collate, inputs, Caps(batch, UNPROBED), allowed)
            worst, typical, peak = rehearse(probed)
        has_dev = bool(len(PlanInputs.load(buckets / "dev")))
        parameters = list(rank.state.model.parameters())
        return Measured(
            settings,
            gpu,
            as_gpu,
            sample,
            probed,
            model.assumed,
            parameters=sum(p.numel() for p in parameters),
            trained_parameters=sum(p.numel() for p in parameters if p.requires_grad),
            peak_bytes=peak,
            idle_bytes=rank.idle,
            batch_bytes=max(map(bytes_of, worst)),
            checkpoint_bytes=rank.checkpoint_bytes(),
            flops_per_second=rank.flops_per_second(typical),
            warnings=[
                *entry_warnings(settings, rank.state, has_dev=has_dev),
                *memory_warning(peak, room, "batch.memory_gb" if limit_gb else f"an {gpu.name}"),
            ],
        )


def _probe(
    rank: RehearsedRank,
    collate: Callable[[PlanInputs, np.ndarray], MicroBatch],
    inputs: PlanInputs,
    caps: Caps,
    room: float,
) -> ProbedSizes:
    """Finds what fits of the shortest clip and of the longest, each with its most text.

    An utterance's share of memory is convex in its duration, so the line between them is safe.
    """
    edges = np.unique(np.geomspace(inputs.duration_s.min(), inputs.duration_s.max(), _EDGES)[1:])

    def largest(among: np.ndarray) -> int:
        at = np.flatnonzero(among)[[inputs.tokens[among].argmax()]]
        most = int(caps.capacity(inputs.duration_s[at], inputs.tokens[at])[0])
        size = largest_size(
            lambda size: rank.peak([collate(inputs, at.repeat(size))]),
            idle=rank.idle,
            room=room,
            most=most,
        )
        seconds = float(inputs.duration_s[at[0]])
        return max(int(size * seconds / inputs.duration_s[among].max()), 1)

    ends = inputs.duration_s <= edges[0], inputs.duration_s >= edges[-2:][0]
    shares = np.interp(edges, edges[[0, -1]], [1 / largest(among) for among in ends])
    sizes = tuple((max(int(1 / share), 1),) for share in shares)
    return ProbedSizes(durations_s=tuple(edges.tolist()), tokens=UNPROBED.tokens, sizes=sizes)

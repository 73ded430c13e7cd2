"""Labels a list of recordings, and filters the labels. It knows nothing of sources or folders."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from speechmill.corpus.rows import durations_of, take
from speechmill.corpus.source import MIN_CONFIDENCE
from speechmill.corpus.store import Utterance
from speechmill.curation.label.task import LabelTask
from speechmill.inference.blocks import BLOCK_S, Block, blocks_of
from speechmill.inference.passes import run_pass_on_sets
from speechmill.inference.runner import Runner

# `sample_id`, `transcript`, `language`, `confidence`, `start_s` and `duration_s`. One that must not
# be trained on also has a `reason` and a `detail`.
Label = dict[str, Any]


@dataclass(frozen=True)
class LabelOptions:
    model_name: str
    languages: Sequence[str] = ()  # To choose among, for rows that name none.
    min_confidence: float = MIN_CONFIDENCE
    max_seconds: float = 30.0


def label_recordings(
    runner: Runner, recordings: Sequence[Utterance], options: LabelOptions, folder: Path
) -> Iterator[tuple[Utterance, list[Label]]]:
    """Each recording, or each block of a long one, with its labels before they are `filtered`.

    The recordings are in the order of their `row`, and so is the result. `folder` is as for
    `run_pass`.
    """
    codes = tuple(runner.model.language_code(name, "--languages") for name in options.languages)
    task = LabelTask(options.max_seconds, codes, runner.entry.evaluate.beams)
    is_long = np.asarray(durations_of(recordings)) > BLOCK_S
    clips, long = (take(recordings, np.flatnonzero(mask)) for mask in (~is_long, is_long))
    blocks = [block for recording in long for block in blocks_of(recording)]
    found = run_pass_on_sets(runner, {"clips": clips, "blocks": blocks}, task, folder)
    merged = heapq.merge(*found.values(), key=lambda result: result[0].row)
    return ((one, [as_label(one, record) for record in records]) for one, records in merged)


def filtered(label: Label, options: LabelOptions) -> Label:
    if label.get("reason") or label["confidence"] >= options.min_confidence:
        return label
    return label | {"reason": "low_confidence", "detail": f"it is under {options.min_confidence:g}"}


def as_label(utterance: Utterance, record: dict[str, Any]) -> Label:
    """From a record of `LabelTask`. Its start is in the audio file."""
    row = {key: record.get(key) for key in ("transcript", "language", "confidence")}
    row |= {key: record[key] for key in ("reason", "detail") if record.get(key)}
    if (start_s := record.get("start_s")) is None:
        whole = {"start_s": utterance.start_s, "duration_s": utterance.duration_s}
        return {"sample_id": utterance.sample_id, **row, **whole}
    offset_s = utterance.offset_s if isinstance(utterance, Block) else 0.0
    # Whole milliseconds, and never past the end of the recording.
    first_ms = round(1000 * start_s)
    last_ms = int(1000 * min(start_s + record["duration_s"], offset_s + utterance.duration_s))
    return {
        "sample_id": f"{utterance.sample_id}-{first_ms:08}",
        **row,
        "start_s": round((utterance.start_s or 0.0) - offset_s + first_ms / 1000, 6),
        "duration_s": (last_ms - first_ms) / 1000,
    }

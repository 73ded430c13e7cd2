"""Why each stage would run, without running any or changing what DVC sees."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speechmill.base.files import read_json
from speechmill.base.paths import INVENTORY
from speechmill.base.settings import describe_changes
from speechmill.project import dag

_MOST_SHOWN = 4
_PARTS = {
    "manifests": "the manifests",
    "audio": "the audio",
    "test_sets": "the extra test sets",
    "split_conflicts": "the stored splits",
    "recipe": "the recipe",
    "labellers": "the model that labels",
    "judge": "the judge",
    "prompts": "the prompts",
    "audited": "whether its rows are audited",
    "auditor": "the audit's model",
    "reviewed": "the rows that were kept in review",
    "pretrained": "the pretrained model",
    "resume_from": "the checkpoint in resume_from",
}


@dataclass(frozen=True)
class Stale:
    why: str
    has_new_inputs: bool = False  # Of its own, and not just those of a stage before it.


def stale_stages(records: dict[str, dag.StageRecord], inventory: Path) -> dict[str, Stale]:
    """In order. `inventory` is a fresh one, since edits reach DVC only once that stage has run."""
    stale: dict[str, Stale] = {}
    for stage, record in records.items():
        if stage == "inventory" or record.is_running:
            continue
        changing = [each for each in record.sources if records[each].is_running or each in stale]
        if not record.has_run:
            stale[stage] = Stale("has not run yet")
        elif reasons := [*_reasons(record, inventory)]:
            is_new = any(not reason.endswith("is missing") for reason in reasons)
            stale[stage] = Stale(in_short(reasons), has_new_inputs=is_new)
        elif changing:
            stale[stage] = Stale(f"follows {changing[0]}")
    return stale


def in_short(reasons: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(reasons))
    more = len(distinct) - _MOST_SHOWN
    return "; ".join(distinct[:_MOST_SHOWN] + [f"and {more} more"] * (more > 0))


def _reasons(record: dag.StageRecord, fresh: Path) -> Iterator[str]:
    changed = dict(record.changed)
    for path, as_read in record.inputs.items():
        if as_read and path.is_relative_to(INVENTORY):
            now = fresh / path.relative_to(INVENTORY)
            if now.exists():
                changed.pop(path, None)
                yield from _differences(read_json(as_read), read_json(now))
    yield from (f"{path} {change}" for path, change in changed.items())


def _differences(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    yield from describe_changes(before["settings"], now["settings"])
    for part in before | now:
        old, new = before.get(part), now.get(part)
        if old == new or part == "settings":
            continue
        if part == "version":
            yield f"Speechmill has version {new} of this stage; see CHANGELOG.md"
        elif part == "edits":
            files = {file for file, _ in (old or {}).items() ^ (new or {}).items()}
            yield from (f"{file} changed" for file in sorted(files))
        elif part == "experiment":
            yield f"last ran for the experiment {old}, which published nothing"
        else:
            yield f"{_PARTS.get(part, part)} changed"

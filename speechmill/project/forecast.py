"""What the next `dvc repro` does with a model's run."""

from pathlib import Path

from speechmill.base.files import read_json
from speechmill.base.paths import INVENTORY, ModelPaths
from speechmill.params.config import Params
from speechmill.params.decoding import without_decoding
from speechmill.project.inputs import inputs_path
from speechmill.project.staleness import Stale, in_short
from speechmill.training.checkpoint_files import checkpoints_in, newest_checkpoint
from speechmill.training.job import Job

# The stages whose outputs are part of a run's fingerprint.
_OUTPUTS = {
    "label": "the labels come",
    "clean": "the corpus comes",
    "index": "the corpus comes",
    "pin": "the pinned release comes",
    "tokenizer": "the tokenizer, with any codec or mel statistics, comes",
    "probe": "the probed batch sizes come",
    "audit": "the audit comes",
}


def next_training(params: Params, name: str, stale: dict[str, Stale], inventory: Path) -> str:
    """Completes "The next `dvc repro` ...". `inventory` is a fresh one."""
    entry, paths, train = params.model(name), ModelPaths(name), stale.get(f"train@{name}")
    if not train:
        return "trains nothing"
    last = newest_checkpoint(paths.runs)
    if not last and not paths.export.exists():
        return "starts the first run"
    stages = {kind: stale.get(kind) or stale.get(f"{kind}@{name}") for kind in _OUTPUTS}
    remade = {kind: stage.why for kind, stage in stages.items() if stage and stage.has_new_inputs}
    try:
        job = Job.prepare(name, entry, read_json(inputs_path("train", name, inventory)))
    except FileNotFoundError as error:
        return f"must make {error.filename} again before it can tell whether the run goes on"
    if job.is_moving():
        remade.pop("probe", None)
    for kind in ("pin", "tokenizer", "probe", "audit"):
        if kind in remade and _only_decoding_changed(entry.recipe, kind, name, inventory):
            del remade[kind]
    steps = [step for step in checkpoints_in(job.folder) if step <= (entry.train.steps or step)]
    if last and not steps:
        return f"starts over, because {in_short([*job.changes_since(last), *remade.values()])}"
    if remade:
        kind, why = next(iter(remade.items()))
        return f"starts over, because {why} (unless {_OUTPUTS[kind]} out the same)"
    if not steps:
        return f"starts over, or from a milestone: no checkpoint is here, and train {train.why}"
    return f"resumes from step {max(steps):,}"


def _only_decoding_changed(recipe: str, stage: str, name: str, inventory: Path) -> bool:
    files = [inputs_path(stage, name, folder) for folder in (INVENTORY, inventory)]
    if not all(file.exists() for file in files):
        return False
    before, now = map(read_json, files)
    # The extra test sets are the tokenizer's input only to be left out of a language model.
    old, new = (without_decoding(recipe, each) | {"test_sets": None} for each in (before, now))
    return before != now and old == new

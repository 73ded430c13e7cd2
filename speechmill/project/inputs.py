"""Which settings each stage depends on, and where `inventory` writes them.

DVC can watch only keys that `params.yaml` spells out, and most settings come from a preset. So
`inventory` writes each stage's inputs to a file of its own, and the stage depends on that file.
"""

from pathlib import Path
from typing import Any

from speechmill.base.files import read_json
from speechmill.base.paths import INVENTORY
from speechmill.params.config import Params
from speechmill.params.entry import shape_of

LABEL = "label"
CORPUS_STAGES = ("clean", "index")
MODEL_STAGES = (
    "pin",
    "tokenizer",
    "lengths",
    "features",
    "probe",
    "bucket",
    "train",
    "evaluate",
    "convert",
    "publish",
)
AUDIT = "audit"  # A stage of only those models that `params.yaml` names under that key.


def address(stage: str, name: str | None) -> str:
    """What DVC calls it."""
    return f"{stage}@{name}" if name else stage


def inputs_path(stage: str, name: str | None = None, folder: Path = INVENTORY) -> Path:
    return folder / (name or "") / f"{stage}.json"


def settings_of(params: Params, stage: str, name: str | None = None) -> dict[str, Any]:
    """The settings that can change what `stage` writes."""
    if stage == LABEL:
        return params.corpus.label_inputs()
    if name is None:
        return params.corpus.clean_inputs() if stage == "clean" else params.corpus.index_inputs()
    own_rules = params.scoring.model_dump(mode="json", exclude_defaults=True)
    if stage == AUDIT:
        audit = params.audit[name]
        own_rules.pop("spellings", None)  # Only test rows are scored by those.
        training = {} if audit.model else settings_of(params, "train", name)
        return {
            "audit": audit.model_dump(mode="json"),
            **training,
            **(own_rules and {"scoring": own_rules}),
        }
    entry = params.model(name)
    values = entry.model_dump(mode="json")
    train = values.pop("train")
    given = train | values["batch"]
    stored = {key: given[key] for key in ("top_layers", "max_hours") if key in given}
    by_stage = {
        "pin": shape_of(entry) if entry.train.warm_start else {},
        "tokenizer": {key: values[key] for key in ("model", "tokenizer")},
        "lengths": {},
        "features": {"model": values["model"], **stored} if entry.features.precompute else {},
        "probe": _decides_memory(params, name) if entry.batch.auto else {},
        "bucket": {
            "batch": values["batch"],
            **{key: train[key] for key in ("micro_batches", "seed", "max_samples", "overfit")},
            **({"audit": True} if name in params.audit else {}),
        },
        "train": {
            **{key: values[key] for key in ("model", "features", "batch")},
            "train": entry.train.learning(),
        },
        "evaluate": {
            **values["evaluate"],
            "test_sets": _test_sets(params),
            **(own_rules and {"scoring": own_rules}),
        },
        "convert": values.get("convert", {}),
        "publish": params.publish.model_dump(mode="json"),
    }
    is_made_anew = entry.revision and stage not in ("pin", "evaluate", "convert", "publish")
    return by_stage[stage] | ({"revision": entry.revision} if is_made_anew else {})


def _test_sets(params: Params) -> dict[str, Any]:
    sets = {name: params.corpus.for_test_set(name) for name in params.corpus.test_sets}
    return {name: rules.clean_inputs() | rules.index_inputs() for name, rules in sets.items()}


def _decides_memory(params: Params, name: str) -> dict[str, Any]:
    entry = params.model(name)
    train = "optimizer groups precision ema_decay lora dropout spec_augment micro_batches device"
    train += " strategy activation_checkpointing attention top_layers"
    batch = "memory_gb max_seconds max_utterances max_tokens max_sequence buckets size"
    batch += " max_duration_s"
    keys: Any = {"model": True, "features": True}
    keys |= {"train": set(train.split()), "batch": set(batch.split())}
    # Under DDP what fits does not depend on the ranks, so a run resumes on any number of them.
    shards = 1 if entry.train.strategy == "ddp" else entry.train.nodes * entry.train.processes
    limits = params.corpus.model_dump(include={"max_duration_s", "max_chars_per_second"})
    return {**entry.model_dump(mode="json", include=keys), "shards": shards, "corpus": limits}


def inventory_is_current(params: Params, stage: str, name: str | None) -> bool:
    path = inputs_path(stage, name)
    return path.exists() and read_json(path)["settings"] == settings_of(params, stage, name)

"""Where a release came from: its code, settings, data and run."""

import platform
import re
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

from speechmill.base.files import read_json
from speechmill.base.paths import CORPUS, ModelPaths
from speechmill.batching.plan import PlanInputs
from speechmill.modeling.exports import ExportInfo
from speechmill.params.config import Params
from speechmill.reporting.origin import git_commit
from speechmill.reporting.tracking import logged_run
from speechmill.training.pins import read_pin

_LIBRARIES = "speechmill torch transformers tokenizers nemo-toolkit peft deepspeed numpy dvc mlflow"


def describe_lineage(params: Params, name: str) -> dict[str, Any]:
    """Releases may be public, so it leaves out every setting that names a host or a server."""
    entry, paths = params.model(name), ModelPaths(name)
    export, pin = ExportInfo.load(paths.export), read_pin(paths, entry)
    run = logged_run(paths.runs / export.fingerprint)
    return {
        **asdict(export),
        "started_from": entry.train.resume_from or (pin.version if pin else entry.pretrained),
        **_for_the_hub(params, name),
        "git": git_commit(),
        "params": {
            "corpus": params.corpus.clean_inputs() | params.corpus.index_inputs(),
            **entry.model_dump(mode="json"),
            "train": entry.train.learning(),
        },
        "hours": _hours(paths),
        "synthetic": params.corpus.is_demo(),
        "libraries": _library_versions(),
        "mlflow": run and {key: run[key] for key in ("experiment_id", "run_id")},
    }


def _for_the_hub(params: Params, name: str) -> dict[str, str]:
    """The licence that the user stated, and the hub id that the entry starts from, if any."""
    licence, base = params.publish.license, params.model(name).pretrained or ""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", base) and not Path(base).parent.is_dir()
    values = {
        "license": licence.get(name) if isinstance(licence, dict) else licence,
        "base_model": base.partition("@")[0] if is_hub_id else None,
    }
    return {key: value for key, value in values.items() if value}


def _hours(paths: ModelPaths) -> dict[str, dict[str, float]]:
    """By language and split. `left_out` is the part of the training split that no batch held."""
    hours = {
        code: {split: totals["hours"] for split, totals in splits.items()}
        for code, splits in read_json(CORPUS / "report.json")["languages"].items()
    }
    if (paths.buckets / "train").is_dir():  # A machine may have pulled the export alone.
        used = PlanInputs.load(paths.buckets / "train")
        seconds = np.bincount(used.language, used.duration_s, minlength=len(used.languages))
        for code, trained in zip(used.languages, (seconds / 3600).tolist(), strict=True):
            if code in hours and (left_out := hours[code]["train"] - trained) > 1e-5:
                hours[code] |= {"train": round(trained, 6), "left_out": round(left_out, 6)}
    return hours


def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES.split():
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions

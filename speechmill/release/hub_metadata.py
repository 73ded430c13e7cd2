"""The YAML at the top of a model card, from which the Hugging Face Hub makes a model's page."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from speechmill.release.catalog import Manifest

_LIBRARIES = ("nemo", "transformers")


def hub_metadata(name: str, manifest: Manifest) -> str:
    """It leaves out what the manifest does not say, the licence above all."""
    lineage, metrics = manifest.lineage, manifest.metrics
    task = "text-to-speech" if metrics.get("judge") else "automatic-speech-recognition"
    imported = re.findall(r"^(?:from|import) (\w+)", manifest.usage, re.MULTILINE)
    results = [*_results(task, manifest)]
    values = {
        # The Hub refuses a card with a project's own code for a language.
        "language": [c for c in lineage.get("languages", []) if re.fullmatch("[a-z]{2,3}", c)],
        "license": lineage.get("license"),
        "base_model": lineage.get("base_model"),
        "library_name": next((library for library in _LIBRARIES if library in imported), None),
        "pipeline_tag": task,
        "tags": ["speechmill"],
        "metrics": ["wer", "cer"],
        "model-index": [{"name": name, "results": results}] if results else None,
    }
    stated = {key: value for key, value in values.items() if value is not None}
    return yaml.safe_dump(stated, sort_keys=False, allow_unicode=True).rstrip()


def _results(task: str, manifest: Manifest) -> Iterator[dict[str, Any]]:
    """For each test set: all of it, and then each language if it has several."""
    metrics = manifest.metrics
    own = "Own synthetic test split" if manifest.lineage.get("synthetic") else "Own test split"
    own = "Own prompts" if metrics.get("prompts") == "file" else own
    for title, scores in ((own, metrics), *metrics.get("test_sets", {}).items()):
        languages = scores.get("languages", {})
        for part, found in {"all": scores, **(languages if len(languages) > 1 else {})}.items():
            # `type` would be a dataset's id on the Hub. None is guessed.
            dataset = {"name": title, "type": "custom", "config": f"{title}, {part}"}
            if rates := [*_rates(found, "Round-trip " if metrics.get("judge") else "")]:
                yield {"task": {"type": task}, "dataset": dataset, "metrics": rates}


def _rates(scores: Mapping[str, Any], kind: str) -> Iterator[dict[str, Any]]:
    """In percent, as other speech models on the Hub give them."""
    for key in ("wer", "cer"):
        if isinstance(rate := scores.get(key), int | float):
            yield {"type": key, "name": f"{kind}{key.upper()} (%)", "value": round(100.0 * rate, 2)}

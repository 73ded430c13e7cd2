"""Writes down each stage's version, settings and outside inputs, for DVC to compare."""

from pathlib import Path
from typing import Any

from speechmill.audio.augment import fingerprint_noise
from speechmill.base.environment import unpublished_experiment
from speechmill.base.errors import UserError
from speechmill.base.files import fingerprint, sha256_file, write_json
from speechmill.base.paths import CACHE, ROOT
from speechmill.base.versions import READING_VERSION, STAGE_VERSIONS
from speechmill.conversion.forms import check_entry
from speechmill.corpus.inventory import fingerprint_sources
from speechmill.corpus.splitting.stored_splits import merge_copies
from speechmill.modeling.downloads import fingerprint_downloads
from speechmill.modeling.judge import is_untrained
from speechmill.modeling.pretrained import fingerprint_pretrained
from speechmill.params.config import Params
from speechmill.params.entry import EvaluateSettings
from speechmill.params.recipes import edited_files, recipe_folder, require_extra, speaks
from speechmill.project.auditing import audit_inputs
from speechmill.project.inputs import (
    AUDIT,
    CORPUS_STAGES,
    LABEL,
    MODEL_STAGES,
    inputs_path,
    settings_of,
)
from speechmill.text.terms import read_terms


def write_inventory(params: Params, out: Path) -> None:
    sources = fingerprint_sources(params.corpus, ROOT, CACHE)
    write_json(inputs_path(LABEL, folder=out), _label_inputs(params, sources))
    for stage, part in zip(CORPUS_STAGES, ("manifests", "audio"), strict=True):
        inputs = {"version": STAGE_VERSIONS[stage], "settings": settings_of(params, stage)}
        if stage == "index":
            inputs["split_conflicts"] = merge_copies(ROOT, params.corpus).conflicts()
        write_json(inputs_path(stage, folder=out), {**inputs, part: sources[part]})
    test_sets = {
        key: [fingerprint_sources(params.corpus.for_test_set(key), ROOT, CACHE), READING_VERSION]
        for key in params.corpus.test_sets
    }
    for name, entry in params.models.items():
        # Slices and spellings come from the manifests, whose other columns never reach the corpus.
        reads_columns = entry.evaluate.slices or params.scoring.spellings
        scored = [test_sets, sources["manifests"]] if reads_columns else test_sets
        _write_model(params, name, fingerprint(sources["audio"]), fingerprint(scored), out)


def _label_inputs(params: Params, sources: dict[str, Any]) -> dict[str, Any]:
    """They never change in a project that labels nothing, so its stage runs only once."""
    inputs = {"version": STAGE_VERSIONS[LABEL], "settings": settings_of(params, LABEL)}
    if labelled := params.corpus.sources_to_label():
        inputs |= {part: [sources[part][n] for n in labelled] for part in ("manifests", "audio")}
        inputs["labellers"] = [
            fingerprint_pretrained(model, f"params.yaml, corpus.sources.{number}.label.{key}")
            for number, label in labelled.items()
            for key, model in label.models().items()
        ]
        lists = (label.terms for label in labelled.values() if label.terms)
        inputs["terms"] = [fingerprint(read_terms(ROOT / file)) for file in lists]
    return inputs


def _write_model(params: Params, name: str, audio: str, test_sets: str, out: Path) -> None:
    entry, where = params.models[name], f"params.yaml, models.{name}"
    folder = recipe_folder(entry.recipe, ROOT, where)
    require_extra(folder, f"{where}.recipe")
    edits = edited_files(entry.recipe, ROOT)
    downloads = fingerprint_downloads(entry, where)
    model: dict[str, Any] = {"recipe": entry.recipe, "edits": edits, "pretrained": downloads}
    outside: dict[str, dict[str, Any]] = {
        "pin": {"audio": audio if entry.train.warm_start else None},
        "tokenizer": {**model, "audio": audio} if speaks(folder) else model,
        "features": {**model, "audio": audio} if entry.features.precompute else {},
        "probe": model if entry.batch.auto else {},
        "train": {
            **model,
            "audio": audio,
            "resume_from": _fingerprint_checkpoint(entry.train.resume_from, where),
        },
        "evaluate": {
            "edits": edits,
            "audio": audio,
            "test_sets": test_sets,
            **_fingerprint_judging(params, entry.evaluate, f"{where}.evaluate"),
        },
    }
    if entry.model.get("decoder") == "language_model":  # Its text leaves out their sentences.
        read_by = settings_of(params, "evaluate", name)["test_sets"]
        outside["tokenizer"] = model | {"test_sets": fingerprint([test_sets, read_by])}
    if entry.convert.forms:
        check_entry(entry, f"{where}.convert")
        outside["convert"] = {"edits": edits, "audio": audio}
    if entry.terms:
        if speaks(folder):
            raise UserError(f"{where}.terms: only speech recognition takes terms. Remove the key.")
        outside["train"]["terms"] = fingerprint(read_terms(ROOT / entry.terms))
    if noise := entry.train.augment.noise:
        outside["train"]["noise"] = fingerprint_noise(ROOT / noise, f"{where}.train.augment.noise")
    if experiment := unpublished_experiment():  # So that `dvc repro` afterwards does publish.
        outside["publish"] = {"experiment": experiment}
    if name in params.audit:
        outside[AUDIT] = audit_inputs(params, name, outside["train"])
        outside["train"]["audited"] = True
    for stage in (*MODEL_STAGES, *[AUDIT] * (name in params.audit)):
        inputs = {"version": STAGE_VERSIONS[stage], "settings": settings_of(params, stage, name)}
        write_json(inputs_path(stage, name, out), inputs | outside.get(stage, {}))


def _fingerprint_judging(params: Params, settings: EvaluateSettings, where: str) -> dict[str, Any]:
    judge, prompts = settings.asr, settings.prompts
    if not judge:
        return {}
    if prompts and not (ROOT / prompts).is_file():
        raise UserError(f"{where}.prompts: {prompts} is not a file.")
    # Or this stage would keep the judge from ever being trained.
    to_come = is_untrained(judge) and Path(judge).name in params.models
    return {
        "judge": None if to_come else fingerprint_pretrained(judge, f"{where}.asr"),
        "prompts": prompts and sha256_file(ROOT / prompts),
    }


def _fingerprint_checkpoint(folder: str | None, where: str) -> str | None:
    if folder is None:
        return None
    state = ROOT / folder / "state.json"  # It holds the other files' hashes.
    if not state.is_file():
        raise UserError(
            f"{where}.train.resume_from: {folder} is not a checkpoint. "
            "Name a folder such as data/runs/MODEL/RUN/step-1000."
        )
    return sha256_file(state)

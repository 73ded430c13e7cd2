"""Carries a version 1 project's runs and results over, if its corpus is read as it was.

A stage that always gives the same output runs again. The others keep what they wrote, since a
tokenizer, a codec or a probe that came out differently would start the run over.
"""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speechmill.base.errors import UserError
from speechmill.base.files import fingerprint, read_json, sha256_file, write_json
from speechmill.base.paths import CORPUS, ROOT, ModelPaths
from speechmill.base.record import UPGRADING, editing_record
from speechmill.corpus.trained import write_record
from speechmill.migrations.before import RECIPE_PART, STAGES, Before, hash_corpus, without_code
from speechmill.params.config import Params
from speechmill.params.decoding import trained_options, without_decoding
from speechmill.params.recipes import edited_files
from speechmill.project import dag
from speechmill.project.inputs import inputs_path
from speechmill.release.milestones import checkpoint_prefix, stored_checkpoints
from speechmill.release.store import open_store
from speechmill.training.checkpoint_files import checkpoints_in
from speechmill.training.job import FILE as JOB
from speechmill.training.job import run_fingerprint

_CODE_PARTS = (RECIPE_PART, "the library's code")


def carry_results(params: Params, before: Before) -> Iterator[str]:
    yield "Reading the corpus again."
    run_dvc("repro", "--single-item", "inventory", "label", "clean", "index")
    if hash_corpus(read_json(inputs_path("index"))["audio"]) != before.corpus:
        yield (
            "The corpus now has other rows or audio, so the next `dvc repro` starts new runs. The "
            "earlier runs are kept, and train.resume_from can continue one."
        )
        return
    data = read_json(CORPUS / "report.json")["fingerprint"]
    for name in params.models:
        _name_runs(params, name, before, data)
    current = _still_current(before)

    def stages(*kinds: str, feeds: tuple[str, ...] = ()) -> list[str]:
        """Those of `kinds` that are current. With `feeds`, only if one of those is current too."""
        names = [n for n in params.models if not feeds or {f"{k}@{n}" for k in feeds} & current]
        return [f"{kind}@{name}" for name in names for kind in kinds if f"{kind}@{name}" in current]

    _commit(stages("pin", "tokenizer", "probe"))
    _run_again(stages("lengths", "features", feeds=("audit", "train")))
    for stage in stages("audit"):
        summary = ModelPaths(stage.partition("@")[2]).audit / "audit.json"
        write_json(summary, read_json(summary) | {"corpus": data})
    _commit(stages("audit"))
    _run_again(stages("bucket", feeds=("train",)))
    _commit(stages("train"))
    yield "The corpus has the same rows, so every run and export is kept."


def run_dvc(*words: str) -> None:
    env = {**dag.dvc_environment(), UPGRADING: "1"}
    if subprocess.run([*dag.DVC, "--quiet", *words], env=env).returncode:
        raise UserError(f"`dvc {words[0]}` failed. Mend that, then run `speechmill upgrade` again.")


def _commit(stages: list[str]) -> None:
    if stages:
        run_dvc("commit", "--force", *stages)


def _run_again(stages: list[str]) -> None:
    if stages:
        run_dvc("repro", "--single-item", *stages)


def _still_current(before: Before) -> set[str]:
    """The stages that nothing but the upgrade has made stale."""
    current: set[str] = set()
    for stage, sources in dag.stage_graph(ROOT).items():
        kind, _, name = stage.partition("@")
        needed = {source for source in sources if source.partition("@")[0] in STAGES}
        if stage not in before.stages or not needed <= current:
            continue
        if before.stages[stage] == without_code(read_json(inputs_path(kind, name))):
            current.add(stage)
    return current


def _name_runs(params: Params, name: str, before: Before, data: str) -> None:
    """Records each run's folder under the fingerprint that the same run would have today."""
    if name not in before.edits:
        return
    recipe = params.models[name].recipe
    edits, inputs = edited_files(recipe, ROOT), read_json(inputs_path("train", name))
    # Runs that differ only in decoding now share a fingerprint. The current one, last, keeps it.
    current = fingerprint(inputs["settings"]["model"]), fingerprint(inputs["pretrained"])
    runs = sorted(
        _runs(params, name),
        key=lambda run: (run[0]["parts"]["model"], run[0]["parts"]["pretrained"]) == current,
    )
    for job, tokenizer, folder in runs:
        if "edits" in job:
            is_same_code = job["edits"] == before.edits[name]
        else:
            is_same_code = job["parts"][RECIPE_PART] in before.recipe_parts.get(name, ())
        if is_same_code and (job["data_fingerprint"], job["settings"]["recipe"]) == (
            before.data,
            recipe,
        ):
            parts = {key: part for key, part in job["parts"].items() if key not in _CODE_PARTS}
            parts["data"] = fingerprint(data)
            parts["model"] = fingerprint(trained_options(recipe, job["settings"]["model"]))
            if parts["pretrained"] == fingerprint(inputs["pretrained"]):
                parts["pretrained"] = fingerprint(without_decoding(recipe, inputs)["pretrained"])
            with editing_record(ROOT) as record:
                record.runs[run_fingerprint(recipe, parts, edits, tokenizer)] = job["fingerprint"]
            if folder:
                changes = {"parts": parts, "edits": edits, "data_fingerprint": data}
                write_json(folder / JOB, job | changes)
                write_record(CORPUS, folder)


def _runs(params: Params, name: str) -> Iterator[tuple[dict[str, Any], Path, Path | None]]:
    """Each run's job, tokenizer and folder. One that only has milestones in the store has none."""
    paths, store = ModelPaths(name), open_store(params.publish.url, ROOT)
    if (file := paths.tokenizer / "tokenizer.json").exists():
        for checkpoint in {at.split("/")[0]: at for at in stored_checkpoints(store, name)}.values():
            stored = store.read(f"{checkpoint_prefix(name)}{checkpoint}/{JOB}")
            job = json.loads(stored) if stored else None
            if job and job["parts"]["tokenizer"] == fingerprint(sha256_file(file)):
                yield job, paths.tokenizer, None
    for folder in (folder for each in paths.with_folds() for folder in each.runs.glob("*/")):
        if saved := checkpoints_in(folder):
            yield read_json(saved[max(saved)] / JOB), saved[max(saved)] / "tokenizer", folder

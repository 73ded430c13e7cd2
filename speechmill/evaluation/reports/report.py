"""One page that sets a project's models side by side."""

import base64
import hashlib
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import soundfile

from speechmill.audio.reader import read_file
from speechmill.base.files import read_json
from speechmill.base.pages import write_page
from speechmill.base.paths import REPORT, ModelPaths
from speechmill.corpus.settings import MAIN_TEST_SET, CorpusSettings
from speechmill.evaluation.errors.intervals import (
    Comparison,
    compare,
    is_small_sample,
    speaker_numbers,
)
from speechmill.evaluation.reports.remarks import remarks
from speechmill.evaluation.reports.results import FINDINGS, FORMAT_VERSION, SAMPLES, read_rows
from speechmill.evaluation.scoring import by_errors, normalizer_of

_PLAYED_RATE = 24_000


def write_project_report(names: Iterable[str], corpus: CorpusSettings) -> None:
    """From the evaluations that exist. It covers every model, so it is no stage's output."""
    evaluations = {name: ModelPaths(name).evaluation for name in names}
    write_report(evaluations, REPORT, synthetic=corpus.is_demo())


def write_report(evaluations: Mapping[str, Path], out: Path, *, synthetic: bool = False) -> None:
    """`evaluations` has, for each model's name, the folder that `write_results` filled."""
    findings = {
        name: read_json(folder / FINDINGS, format_version=FORMAT_VERSION)
        for name, folder in evaluations.items()
        if (folder / FINDINGS).exists()
    }
    tts = {
        name: found
        for name, found in findings.items()
        if "samples" in found["test_sets"][MAIN_TEST_SET]
    }
    asr = {name: found for name, found in findings.items() if name not in tts}
    sets = dict.fromkeys(key for found in asr.values() for key in found["test_sets"])
    write_page(
        Path(__file__).with_name("report.html.jinja"),
        out,
        sets={
            key + version: _test_set(key, alike, evaluations)
            for key in sets
            for version, alike in _by_normalizer(key, asr).items()
        },
        voices={
            version: _test_set(MAIN_TEST_SET, alike, evaluations)
            for version, alike in _by_normalizer(MAIN_TEST_SET, tts).items()
        },
        waiting=[name for name in evaluations if name not in findings],
        synthetic=synthetic,
    )


def _by_normalizer(key: str, findings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By the end of a title. Scores of two normalisers never share a table."""
    groups: dict[str, dict[str, Any]] = {}
    for name, found in findings.items():
        if key in found["test_sets"]:
            groups.setdefault(normalizer_of(found["test_sets"][key]["scores"]), {})[name] = found
    if len(groups) == 1:
        return {"": groups.popitem()[1]}
    return {f", by normaliser {version}": group for version, group in groups.items()}


def _test_set(
    key: str, findings: Mapping[str, Any], evaluations: Mapping[str, Path]
) -> dict[str, Any]:
    models = [
        {**found, **found["test_sets"][key], "name": name}
        for name, found in findings.items()
        if key in found["test_sets"]
    ]
    models.sort(key=lambda model: model["scores"]["wer"])
    best = None
    left_out = pa.array([i for model in models for i in model.get("left_out", ())], pa.string())
    for model in models:
        folder = evaluations[model["name"]]
        rows = _errors(folder, key, left_out)
        model["remarks"] = remarks(model["scores"])
        model["by_errors"] = by_errors(model["scores"]["languages"])
        model["small_sample"] = is_small_sample(rows.speakers)
        best = rows if best is None else best
        model["behind"] = _behind(rows, best)
        for sample in model.get("samples", ()):
            sample |= _embedded(folder / SAMPLES / sample["name"])
        for utterance in model.get("worst", ()):
            if utterance["audio"]:
                clip = (folder / utterance["audio"]).read_bytes()
                utterance["audio"] = base64.b64encode(clip).decode()
    codes = sorted({code for model in models for code in model["scores"]["languages"]})
    slices: dict[str, dict[str, None]] = {}
    for model in models:
        for column, values in model["scores"].get("slices", {}).items():
            slices.setdefault(column, {}).update(dict.fromkeys(values))
    return {"models": models, "languages": codes, "slices": slices}


def _embedded(sample: Path) -> dict[str, str]:
    mp3, waveform = io.BytesIO(), read_file(sample.with_suffix(".wav"), _PLAYED_RATE)
    soundfile.write(mp3, waveform.clip(-1, 1), _PLAYED_RATE, format="MP3")
    files = {"audio": mp3.getvalue(), "picture": sample.with_suffix(".png").read_bytes()}
    return {key: base64.b64encode(data).decode() for key, data in files.items()}


class _Errors(NamedTuple):
    utterances: bytes  # A hash of their ids and references.
    errors: np.ndarray
    words: np.ndarray
    speakers: np.ndarray


def _errors(evaluation: Path, test_set: str, left_out: pa.Array) -> _Errors:
    digest, blocks = hashlib.sha256(), [[np.zeros(0, np.int64)] * 3]
    columns = ["sample_id", "reference", "errors", "words", "speaker"]
    for rows in read_rows(evaluation, test_set, columns):
        rows = rows.filter(pc.invert(pc.is_in(rows["sample_id"], left_out)))
        pairs = zip(rows["sample_id"].to_pylist(), rows["reference"].to_pylist(), strict=True)
        digest.update("".join(map(repr, pairs)).encode())
        counts = (rows[name].to_numpy().astype(np.int32) for name in ("errors", "words"))
        blocks.append([*counts, speaker_numbers(rows["speaker"].to_pylist())])
    return _Errors(digest.digest(), *map(np.concatenate, zip(*blocks, strict=True)))


def _behind(rows: _Errors, best: _Errors) -> Comparison | None:
    """None where the two were scored on different utterances."""
    if not len(rows.errors) or rows.utterances != best.utterances:
        return None
    return compare(rows.errors, best.errors, rows.words, rows.speakers)

"""One training run: its settings, its fingerprint and its folder."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar

from speechmill.base.files import fingerprint, read_json, sha256_file, write_json
from speechmill.base.paths import CORPUS, ROOT, ModelPaths
from speechmill.base.record import read_record
from speechmill.base.settings import describe_changes, parse_settings
from speechmill.corpus.weights import fingerprint_weights
from speechmill.params.decoding import only_decodes, trained_options, without_decoding
from speechmill.params.entry import ModelSettings
from speechmill.training.checkpoint_files import checkpoints_in
from speechmill.training.pins import read_pin

_FORMAT_VERSION = 1
FILE = "job.json"
_SETTINGS = ("model", "features", "batch", "train")
# These decide which batches fit in memory, but a run that changes them keeps its batch sizes.
_HOW_IT_RUNS = ("device", "strategy", "activation_checkpointing", "attention", "processes", "nodes")
_WEIGHTS, _AUDIT = "the weighting of the sources", "the audit"  # Parts that most runs lack.


@dataclass(frozen=True)
class Job:
    worker: ClassVar[str] = "speechmill.training.worker"  # The module that each rank runs.

    name: str
    settings: ModelSettings
    fingerprint: str  # Of everything that the user chose and that decides the weights.
    data_fingerprint: str
    parts: dict[str, str] = field(default_factory=dict)  # Hashes of the data and the settings.
    edits: dict[str, str] = field(default_factory=dict)  # Of the recipe's files, if the user's.

    @classmethod
    def prepare(cls, name: str, settings: ModelSettings, inputs: Mapping[str, Any]) -> "Job":
        """`inputs` is what `inventory` wrote for the `train` stage."""
        inputs = without_decoding(settings.recipe, inputs)
        paths, data = ModelPaths(name), read_json(CORPUS / "report.json")["fingerprint"]
        train = settings.train.identity()
        train["resume_from"] = None  # It counts by content, not by path, and so does the noise.
        decisive = {
            "data": data,
            **{key: inputs[key] for key in ("pretrained", "resume_from")},
            **inputs["settings"],
            "train": train,
            "tokenizer": sha256_file(paths.tokenizer / "tokenizer.json"),
            "the probed batch sizes": sha256_file(paths.fit),
        }
        if settings.train.augment.noise:
            train["augment"]["noise"], decisive["the noise folder"] = None, inputs["noise"]
        if pin := read_pin(paths, settings):
            decisive["the release that it starts from"] = pin.version
        if weights := fingerprint_weights(CORPUS):
            decisive[_WEIGHTS] = weights
        if changes := inputs.get("audited") and read_json(paths.audit / "audit.json")["changes"]:
            decisive[_AUDIT] = changes
        parts = {part: fingerprint(value) for part, value in decisive.items()}
        whole = run_fingerprint(settings.recipe, parts, inputs["edits"], paths.tokenizer)
        whole = read_record(ROOT).runs.get(whole, whole)
        return cls(name, settings, whole, data, parts, inputs["edits"])

    def is_moving(self) -> bool:
        """Whether it continues a run on other devices, or with another strategy or kernel."""
        if not (saved := checkpoints_in(self.folder)):
            return False
        before, now = Job.load(saved[max(saved)]).settings.train, self.settings.train
        return any(getattr(before, key) != getattr(now, key) for key in _HOW_IT_RUNS)

    def changes_since(self, checkpoint: Path) -> Iterator[str]:
        """Why this is not the run that wrote `checkpoint`: causes first, then their effects."""
        run = checkpoint.parent  # An upgrade rewrites the run's file, and never a checkpoint's.
        before = Job.load(run if (run / FILE).exists() else checkpoint)
        old, new = (decisive_settings(job.settings) for job in (before, self))
        yield from describe_changes(old, new)
        files = {file for file, _ in before.edits.items() ^ self.edits.items()}
        yield from (f"{file} was edited" for file in sorted(files))
        gone = before.parts.keys() - self.parts.keys()
        yield from (f"{part} no longer applies" for part in (_WEIGHTS, _AUDIT) if part in gone)
        for part, value in self.parts.items():
            if (
                part not in (*_SETTINGS, "revision", "tokenizer")
                and before.parts.get(part) != value
            ):
                yield f"{'the corpus' if part == 'data' else part} changed"
        fitted = _fitted(checkpoint / "tokenizer").items() ^ _fitted(self.paths.tokenizer).items()
        yield from (f"{self.paths.tokenizer / f} changed" for f in sorted({f for f, _ in fitted}))

    @property
    def paths(self) -> ModelPaths:
        return ModelPaths(self.name)

    @property
    def folder(self) -> Path:
        return self.paths.runs / self.fingerprint

    @property
    def log(self) -> Path:
        return self.folder / "log.jsonl"

    def saved_step(self) -> int:
        """How far it has come."""
        return max(checkpoints_in(self.folder), default=0)

    def save(self, folder: Path) -> None:
        values = {**vars(self), "settings": self.settings.model_dump(mode="json")}
        write_json(folder / FILE, {"format_version": _FORMAT_VERSION, **values})

    @classmethod
    def load(cls, folder: Path) -> "Job":
        values = read_json(folder / FILE, format_version=_FORMAT_VERSION)
        values["settings"] = parse_settings(
            ModelSettings, values["settings"], file=str(folder / FILE)
        )
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})


def run_fingerprint(
    recipe: str, parts: Mapping[str, str], edits: Mapping[str, str], tokenizer: Path
) -> str:
    return fingerprint([recipe, parts, edits, _fitted(tokenizer)])


def decisive_settings(settings: ModelSettings) -> dict[str, Any]:
    """Those whose change starts a new run."""
    values = settings.model_dump(mode="json", include={"recipe", "revision", *_SETTINGS})
    model = trained_options(settings.recipe, values["model"])
    return {**values, "model": model, "train": settings.train.identity()}


def _fitted(tokenizer: Path) -> dict[str, str]:
    """Hashes of all that the `tokenizer` stage fitted: a vocabulary, a codec, mel statistics."""
    hashes = {}
    for file in sorted(tokenizer.rglob("*")):
        # A language model only decodes, so another one trains nothing again.
        if file.is_file() and file != tokenizer / "report.json" and not only_decodes(file):
            content = re.sub(rb'"transformers_version": "[^"]*"', b"", file.read_bytes())
            hashes[file.relative_to(tokenizer).as_posix()] = hashlib.sha256(content).hexdigest()
    return hashes

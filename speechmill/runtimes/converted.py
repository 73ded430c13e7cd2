"""`converted.json`, which marks a converted model's folder and says how to run it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from speechmill.base.files import read_json, write_json
from speechmill.evaluation.transcriber import require_languages
from speechmill.params.recipes import missing_extra

FILE = "converted.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Converted:
    form: str  # Such as "ct2" or "onnx-int8".
    kind: str  # Such as "whisper" or "transducer": which files there are, and how they are decoded.
    runtime: str  # The library that its `transcribe.py` calls.
    window_s: float
    # The runtime's name for each language; None for a model that does not say what it knows.
    languages: dict[str, str] | None
    settings: dict[str, Any] = field(default_factory=dict)  # Of its kind.
    sample_rate: int = 16_000
    check: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        write_json(folder / FILE, {"format_version": _FORMAT_VERSION, **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> Self:
        values = read_json(folder / FILE, format_version=_FORMAT_VERSION)
        return cls(**{f.name: values[f.name] for f in fields(cls)})

    def names_of(self, languages: Sequence[str], folder: Path) -> list[str]:
        """The runtime's names for `languages`, all of which the model must know."""
        if self.languages is None:
            return [*languages]
        require_languages(languages, self.languages, folder)
        return [self.languages[language] for language in languages]


def is_converted(folder: Path) -> bool:
    return (folder / FILE).is_file()


def require_packages(form: str, packages: Iterable[str], where: str) -> None:
    """Each form's packages are in the extra of its name."""
    extra = form.removesuffix("-int8")
    for package in packages:
        if not find_spec(package):
            raise missing_extra(f"{where}: {extra} needs {package}, which is not installed", extra)


def threads() -> int:
    """As PyTorch counts them, so that ranks do not each take every core. 0 leaves it open."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() else 0


def open_session(file: Path, gpu: int | None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu is not None:
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": gpu}))
    return onnxruntime.InferenceSession(file, options, providers)


def read_tokens(folder: Path) -> list[str]:
    """`tokens.txt`, as sherpa-onnx reads it: a token and its number on each line."""
    lines = (folder / "tokens.txt").read_text("utf-8").split("\n")
    return [line.rpartition(" ")[0] for line in lines if line]

"""Which recipe converts to what, and the reasons to refuse that need no slow import."""

from pathlib import Path

from speechmill.base.errors import UserError
from speechmill.base.files import read_json
from speechmill.params.entry import ModelSettings
from speechmill.runtimes.converted import is_converted, require_packages
from speechmill.text import terms

TARGETS = {"whisper": "ct2", "ctc": "onnx", "parakeet": "onnx", "diffusion": "onnx"}
_PACKAGES = {
    "ct2": ("ctranslate2", "faster_whisper"),
    "onnx": ("onnx", "onnxscript", "onnxruntime", "sherpa_onnx"),
}
WHISPER_WINDOW_S, _POSITIONS_PER_SECOND = 30, 50
_WINDOW = (
    f"faster-whisper gives every clip {WHISPER_WINDOW_S} s, so it cannot run a shorter window. "
    "Train with model.window set to batch, which is as quick, or to null."
)
_NO_TERMS = "CTranslate2's search cannot favour terms, and would decode without them."
_UNALIGNED = "To train one that converts, raise the entry's revision, or set model.aligned to true."


def is_int8(form: str) -> bool:
    return form.endswith("-int8")


def require_convertible(folder: Path, recipe: str, form: str) -> None:
    if is_converted(folder):
        raise UserError(f"{folder} is converted already. Name the export that it came from.")
    _require_converter(recipe, form, str(folder))
    if recipe == "diffusion" and not read_json(folder / "config.json")["options"].get("aligned"):
        raise UserError(f"{folder} was trained without model.aligned. {_UNALIGNED}")
    if recipe == "whisper" and (folder / terms.FILE).exists():
        raise UserError(f"{folder} has a {terms.FILE}. {_NO_TERMS} Convert an export without one.")
    if recipe == "whisper" and (config := folder / "config.json").exists():
        window_s = read_json(config).get("max_source_positions", 1500) // _POSITIONS_PER_SECOND
        if window_s != WHISPER_WINDOW_S:
            raise UserError(f"{folder} has a model.window of {window_s} s. {_WINDOW}")


def check_entry(entry: ModelSettings, where: str) -> None:
    """Before training, so that it is not days later that a form is refused."""
    for form in entry.convert.forms:
        _require_converter(entry.recipe, form, where)
        if entry.recipe == "diffusion" and not entry.model.get("aligned"):
            raise UserError(f"{where}: its preset lacks model.aligned. {_UNALIGNED}")
        if entry.recipe == "whisper" and entry.terms:
            raise UserError(f"{where}: {_NO_TERMS} Remove this key, or the entry's terms.")
        window = entry.model.get("window") if entry.recipe == "whisper" else None
        if window == "longest" or (isinstance(window, float) and window <= WHISPER_WINDOW_S - 1):
            raise UserError(f"{where}: model.window is {window}. {_WINDOW}")


def _require_converter(recipe: str, form: str, where: str) -> None:
    target = form.removesuffix("-int8")
    if TARGETS.get(recipe) != target:
        have = ", ".join(f"{name} to {to}" for name, to in TARGETS.items())
        raise UserError(
            f"{where}: the {recipe} recipe has no converter to {target}. These convert: {have}."
        )
    if recipe == "diffusion" and is_int8(form):
        raise UserError(f"{where}: a voice has no int8 form. Convert it to {target}, in float.")
    require_packages(form, _PACKAGES[target], where)

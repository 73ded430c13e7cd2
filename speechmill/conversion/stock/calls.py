"""Writes the script that a model card shows. Each defines `transcribe`, or a voice's `speak`."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from speechmill.base.files import read_json
from speechmill.modeling import exports
from speechmill.runtimes.converted import Converted
from speechmill.runtimes.ctc_decoding import language_model_in, read_decoding

WHISPER_CODES = {"fil": "tl", "jv": "jw"}  # Where Whisper's code is not the standard one.
_FOR_EXPORT = {
    "cohere": "cohere.py.jinja",
    "ctc": "ctc.py.jinja",
    "parakeet": "parakeet.py.jinja",
    "qwen": "qwen.py.jinja",
    "whisper": "whisper.py.jinja",
}
_FOR_CONVERTED = {
    ("whisper", "faster-whisper"): "faster_whisper.py.jinja",
    ("ctc", "onnxruntime"): "onnx_ctc.py.jinja",
    ("ctc", "sherpa-onnx"): "sherpa_ctc.py.jinja",
    ("transducer", "onnxruntime"): "onnx_parakeet.py.jinja",
    ("parakeet_ctc", "onnxruntime"): "onnx_parakeet.py.jinja",
    ("voice", "onnxruntime"): "onnx_voice.py.jinja",
}
_SHARED = {"base": "call.py.jinja", "ctc_decoding": "ctc_decoding.py.jinja"}
_WINDOW_S = 30


def export_call(export: Path, shown_as: str) -> str:
    """For the export when it is in the folder `shown_as`. Empty if its recipe has no stock call."""
    if _json(export / exports.FILE).get("recipe") not in _FOR_EXPORT:
        return ""
    info = exports.ExportInfo.load(export)
    config, values = _json(export / "config.json"), {"window_s": _WINDOW_S, "sample_rate": 16_000}
    more: dict[str, Any] = {}
    if info.recipe in ("whisper", "ctc"):
        values["window_s"] = config.get("max_source_positions", 50 * _WINDOW_S) // 50
    if info.recipe == "whisper":
        generation = _json(export / "generation_config.json")
        more = {
            "multilingual": bool(generation.get("lang_to_id")),
            "codes": {c: WHISPER_CODES[c] for c in info.languages if c in WHISPER_CODES},
            # The first release's recipe leaves added tokens where `pipeline` drops them.
            "in_order": not generation.get("force_unique_generate_call"),
        }
    elif info.recipe == "ctc":
        more = {"search": search_of(export, config.get("vocab_size", 0))}
    elif info.recipe == "qwen":
        wording = _json(export / "prompt.json")
        tags = {c: tag for c, tag in wording.get("tags", {}).items() if c in info.languages}
        more = {"system_prompt": wording.get("system_prompt", ""), "tags": tags}
    elif info.recipe == "parakeet":
        archives = sorted(file.name for file in export.glob("*.nemo"))
        more = {"archives": archives, "by_language": (export / "languages.safetensors").exists()}
    return _render(_FOR_EXPORT[info.recipe], folder=f"Path({shown_as!r})", **values, **more)


def converted_call(about: Converted) -> str:
    """For a script that stands in the converted folder itself."""
    return _render(
        _FOR_CONVERTED[about.kind, about.runtime],
        folder="Path(__file__).parent",
        window_s=int(about.window_s),
        codes={code: name for code, name in (about.languages or {}).items() if code != name},
        **{"sample_rate": about.sample_rate} | about.settings,
    )


def search_of(export: Path, tokens: int) -> dict[str, Any] | None:
    """A `ctc` export's beam search, in flashlight's terms. None if it takes the best path."""
    _, search = read_decoding(export)
    if not search.weight:
        return None
    return {
        "file": language_model_in(export).name,
        "options": search.flashlight_options(tokens),
        "blank_penalty": search.blank_penalty,
    }


def _json(file: Path) -> dict[str, Any]:
    return dict(read_json(file)) if file.exists() else {}


def _render(name: str, **values: Any) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["repr"] = repr
    return templates.get_template(name).render(**_SHARED, **values)

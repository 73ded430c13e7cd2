"""Stands in for the models that an entry names, so that building it reads no weights.

The shapes of those that the `full` presets name are here, so these need no download either.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from speechmill.base.files import write_json
from speechmill.base.paths import ROOT
from speechmill.modeling.no_weights import NO_WEIGHTS
from speechmill.modeling.pretrained import SMALL_FILES, fetch_pretrained
from speechmill.params.entry import ModelSettings
from speechmill.params.recipes import import_from, recipe_folder


@dataclass(frozen=True)
class Shape:
    """The keys under `model:` that give the same architecture, or else its `config.json`."""

    model: dict[str, Any] = field(default_factory=dict)
    vocabulary: int = 0  # If the recipe extends the model's own.
    config: dict[str, Any] | None = None


def _stack(layers: int, width: int, heads: int, feed_forward: int) -> dict[str, int]:
    return {"layers": layers, "width": width, "heads": heads, "feed_forward": feed_forward}


_QWEN3 = Shape(_stack(28, 1024, 16, 3072) | {"key_value_heads": 8, "head_width": 128}, 151_936)
_HIGGS = {"fitted_codec": {"sample_rate": 24_000, "frame_rate": 25, "mel_bins": 48, "codes": 1024}}
_FRONT_END = {"subsampling": 8, "subsampling_channels": 256}
_XLS_R = {
    "model_type": "wav2vec2",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "conv_bias": True,
    "feat_extract_norm": "layer",
    "do_stable_layer_norm": True,
}
# By recipe and hub id.
RELEASED = {
    ("cohere", "CohereLabs/cohere-transcribe-03-2026"): Shape(
        _FRONT_END
        | {"mel_bins": 128, "encoder": _stack(48, 1280, 8, 5120)}
        | {"decoder": _stack(8, 1024, 8, 4096)},
        16_384,
    ),
    ("qwen", "Qwen/Qwen3-ASR-1.7B"): Shape(
        {"mel_bins": 128, "subsampling_channels": 480, "encoder": _stack(24, 1024, 16, 4096)}
        | {"decoder": _stack(28, 2048, 16, 6144)},
        151_936,
    ),
    ("whisper", "openai/whisper-large-v3"): Shape(
        _stack(32, 1280, 20, 5120) | {"mel_bins": 128}, 51_866
    ),
    ("whisper", "openai/whisper-tiny"): Shape(_stack(4, 384, 6, 1536) | {"mel_bins": 80}, 51_865),
    ("parakeet", "nvidia/parakeet-tdt-1.1b"): Shape(
        _FRONT_END
        | {"mel_bins": 80, "encoder": {"layers": 42, "width": 1024, "heads": 8}}
        | {"reuse_heads": False}
    ),
    ("parakeet", "nvidia/parakeet-tdt-0.6b-v3"): Shape(
        _FRONT_END
        | {"mel_bins": 128, "encoder": {"layers": 24, "width": 1024, "heads": 8, "bias": False}}
        | {"reuse_heads": False},
        8192,
    ),
    ("ctc", "facebook/wav2vec2-xls-r-300m"): Shape(config=_XLS_R),
    ("omnivoice", "Qwen/Qwen3-0.6B"): _QWEN3,
    ("omnivoice", "k2-fsa/OmniVoice"): Shape(_QWEN3.model | _HIGGS, _QWEN3.vocabulary),
    ("omnivoice", "eustlb/higgs-audio-v2-tokenizer"): Shape(_HIGGS),
    ("diffusion", "charactr/vocos-mel-24khz"): Shape(
        {"sample_rate": 24_000, "frame_rate": 94, "mel_bins": 100}
    ),
}


@dataclass(frozen=True)
class StandIn:
    settings: ModelSettings  # To build from.
    for_tokenizer: ModelSettings
    vocabulary: int  # To fill the tokenizer up to, where it stands for a released one.
    assumed: list[str]  # The hub ids whose shapes came from `RELEASED`.


def stand_in(settings: ModelSettings, folder: Path, *, offline: bool = True) -> StandIn:
    """Unless `offline`, or for a model that `RELEASED` lacks, its small files give the shape."""
    options = import_from(recipe_folder(settings.recipe, ROOT, "recipe"), "options")
    downloads = getattr(options, "DOWNLOADS", {})
    # A model in one file has no small ones. Its recipe notes the shape beside its tokenizer.
    is_one_file = hasattr(options, "MODEL_SUFFIX")
    names = {"pretrained": settings.pretrained} | {key: settings.model[key] for key in downloads}
    model, vocabulary, assumed = dict(settings.model), 0, []
    for key, name in ((key, name) for key, name in dict(names).items() if name):
        shape = RELEASED.get((settings.recipe, name.partition("@")[0]))
        if offline and shape and not Path(name).exists():
            model, vocabulary = model | shape.model, max(vocabulary, shape.vocabulary)
            names[key] = shape.config and _described(shape.config, folder / key)
            assumed.append(name)
        elif not is_one_file and "*.safetensors" in downloads.get(key, ["*.safetensors"]):
            names[key] = _without_weights(fetch_pretrained(name, SMALL_FILES, key), folder / key)
    if "full_window_share" in options.Options.model_fields:  # Any batch may get the whole window.
        model["full_window_share"] = 1.0
    pretrained, tokenizer = names.pop("pretrained"), settings.tokenizer
    if vocabulary:  # The pieces that would be added are learnt, and the rest is filler.
        vocabulary += tokenizer.new_tokens
        tokenizer = tokenizer.model_copy(update={"vocab_size": max(tokenizer.new_tokens, 1024)})
    changed = {"pretrained": pretrained, "model": model | names, "tokenizer": tokenizer}
    for_tokenizer = settings.model_copy(update=changed)
    to_build = for_tokenizer.model_copy(update={"pretrained": None} if is_one_file else {})
    return StandIn(to_build, for_tokenizer, vocabulary, assumed)


def _described(config: dict[str, Any], out: Path) -> str:
    write_json(out / "config.json", config)
    (out / NO_WEIGHTS).touch()
    return str(out.absolute())


def _without_weights(model: Path, out: Path) -> str:
    out.mkdir(parents=True)
    (out / NO_WEIGHTS).touch()
    for file in model.iterdir():
        if file.name != NO_WEIGHTS:
            (out / file.name).symlink_to(file.absolute())
    return str(out.absolute())


def fill_vocabulary(folder: Path, size: int) -> None:
    """Adds tokens that no text has to the tokenizer in `folder`, until it has `size`."""
    if (file := folder / "tokenizer.model").exists():  # The recipe builds from this one.
        from sentencepiece import sentencepiece_model_pb2

        schema: Any = sentencepiece_model_pb2
        proto = schema.ModelProto.FromString(file.read_bytes())
        for number in range(len(proto.pieces), size):
            proto.pieces.add(piece=f"<filler{number}>", score=-1e9)
        file.write_bytes(proto.SerializeToString())
        return
    tokenizer = Tokenizer.from_file(str(file := folder / "tokenizer.json"))
    spec, vocabulary = json.loads(tokenizer.to_str()), tokenizer.get_vocab()
    filler = {f"<filler{number}>": number for number in range(len(vocabulary), size)}
    spec["model"]["vocab"] = vocabulary | filler
    file.write_text(json.dumps(spec), encoding="utf-8")

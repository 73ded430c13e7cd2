"""Fills a new model with pretrained tensors, strictly, and says what it took."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from speechmill.base.errors import UserError
from speechmill.base.paths import ROOT

from . import layouts
from .archive import LANGUAGE_BIASES, read_weights
from .model import ModelWithLoss, last_norm
from .options import USUAL_LANGUAGES, Options
from .vocabulary import pieces_of

_PARTS = ("encoder", "decoder", "joint", "ctc_decoder")
_LANDMARK = "layers.0.norm_out.weight"  # Every Conformer encoder has it.
_EMBEDDING = "decoder.prediction.embed.weight"
_VECTORS = re.compile(r"(.*\.)?_lang_embed(\.weight)?")  # Where training scripts keep them.
_HAS_TOKEN_ROWS = re.compile(rf"{_EMBEDDING}|joint\.joint_net\..*|.*decoder_layers\..*")


@torch.no_grad()
def load_pretrained(
    model: ModelWithLoss, file: Path, languages: Sequence[str], options: Options
) -> str:
    """Loads the encoder, and with `reuse_heads` all the rest. Returns the report.

    `file` is NeMo's, or a folder in transformers' layout.
    """
    tensors = model.asr.state_dict()
    output_layer = len(model.asr.joint.joint_net) - 1 if model.is_transducer else 0
    saved = _renamed((layouts.read_weights if file.is_dir() else read_weights)(file), output_layer)
    parts, heads = {"encoder"}, options.reuse_heads
    if heads:  # A plain transducer has no CTC head.
        parts |= {"decoder", "joint"} | ({"ctc_decoder"} & set(map(_part, saved)))
        by_token = _EMBEDDING if model.is_transducer else "decoder.decoder_layers.0.bias"
        added = model.blank + 1 - len(saved.get(by_token, tensors[by_token]))
        if options.pretrained_tokenizer and file.suffix in (".pt", ".ckpt"):
            _require_tokenizer(options.pretrained_tokenizer, model.blank - added, file)
        for name in filter(_HAS_TOKEN_ROWS.fullmatch, list(saved)):
            saved[name] = _grown(saved[name], model.blank - added, added, name == _EMBEDDING)
    wanted = [name for name in tensors if _part(name) in parts]
    _require(file, saved, {name: tensors[name] for name in wanted})
    for name in wanted:
        tensors[name].copy_(saved[name])
    new = [part for part in _PARTS if part not in parts and hasattr(model.asr, part)]
    remark = ""
    if model.languages is not None:
        biases = (file if file.is_dir() else file.parent) / LANGUAGE_BIASES
        known = _load_languages(model, biases, languages) if heads else []
        if not known and (key := next(filter(_VECTORS.fullmatch, saved), None)):
            known, remark = _load_vectors(model.languages, saved.pop(key), languages, options)
        if others := [language for language in languages if language not in known]:
            new.append(f"the vectors of {' '.join(others)}")
    unused = [name for name in saved.keys() - set(wanted) if _part(name) != "preprocessor"]
    return (
        f"{_tally(wanted)}. New: {', '.join(new) or 'nothing'}. "
        f"Not used: {_tally(unused) or 'nothing'}.{remark}"
    )


def _renamed(saved: Mapping[str, Tensor], output_layer: int) -> dict[str, Tensor]:
    """Under NeMo's names, from a whole model's or an encoder's, wrapped or compiled."""
    named = {name.replace("_orig_mod.", ""): tensor for name, tensor in saved.items()}
    encoder = next((n.removesuffix(_LANDMARK) for n in named if n.endswith(_LANDMARK)), "")
    renamed = {}
    for name, tensor in named.items():
        if name.startswith(encoder):
            name = f"encoder.{name.removeprefix(encoder)}"
        else:
            name = name.removeprefix(encoder.removesuffix("encoder."))
        # The layer's number depends on whether dropout comes before it.
        renamed[re.sub(r"joint_net\.\d+", f"joint_net.{output_layer}", name)] = tensor
    return renamed


def _grown(rows: Tensor, old: int, added: int, is_input: bool) -> Tensor:
    """New tokens go between the old ones and the blank, at their mean; inputs also get noise."""
    tokens = rows[:old].float()
    new = tokens.mean(0).expand(added, *rows.shape[1:])
    if is_input:
        new = new + 0.1 * tokens.std(0) * torch.randn(new.shape)
    return torch.cat([tokens, new, rows[old:].float()])


def _require_tokenizer(name: str, tokens: int, file: Path) -> None:
    if (pieces := len(pieces_of((ROOT / name).read_bytes()))) != tokens:
        raise UserError(
            f"model.pretrained_tokenizer: {name} has {pieces:,} pieces, and the heads of {file} "
            f"have {tokens:,}. Name the tokenizer.model that it was trained with."
        )


def _require(file: Path, saved: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    way_out = {
        ".pt": "A .pt file does not say its shape: give it under `model`.",
        ".ckpt": "If it has no configuration of NeMo's, give its shape under `model`.",
    }.get(file.suffix, "The archive does not match its own configuration.")
    if missing := [name for name in wanted if name not in saved]:
        raise UserError(
            f"pretrained: {file} lacks {len(missing)} of the {len(wanted)} tensors that it should "
            f"fill, such as {missing[0]}. {way_out}"
        )
    for name, tensor in wanted.items():
        if saved[name].shape != tensor.shape:
            raise UserError(
                f"pretrained: {file} has {name} of shape {list(saved[name].shape)}, where the "
                f"model has {list(tensor.shape)}. {way_out}"
            )


def _load_languages(model: ModelWithLoss, file: Path, languages: Sequence[str]) -> list[str]:
    """Takes an export's vectors out of its biases again. A new language starts at their mean."""
    if model.languages is None or not file.exists():
        return []
    biases = load_file(file)
    mean = last_norm(model.asr).bias.copy_(torch.stack(list(biases.values())).mean(0))
    for row, language in zip(model.languages.weight, languages, strict=True):
        if language in biases:
            row.copy_(biases[language] - mean)
    return list(biases)


def _load_vectors(
    table: nn.Embedding, rows: Tensor, languages: Sequence[str], options: Options
) -> tuple[list[str], str]:
    """A training script's vectors. Returns their languages, and a sentence for the report."""
    codes = options.pretrained_languages or USUAL_LANGUAGES
    if rows.shape != (len(codes), table.embedding_dim):
        problem = (
            f"_lang_embed has the shape {list(rows.shape)}, not {[len(codes), table.embedding_dim]}"
            ". List the language of each row in model.pretrained_languages."
        )
        if options.pretrained_languages:
            raise UserError(f"pretrained: {problem}")
        return [], f"\nwarning: its language vectors are not used: {problem}"
    for row, language in zip(table.weight, languages, strict=True):
        row.copy_(rows[codes.index(language)] if language in codes else rows.float().mean(0))
    return list(codes), f" The rows of _lang_embed were read as {' '.join(codes)}."


def _part(name: str) -> str:
    return name.partition(".")[0]


def _tally(names: Iterable[str]) -> str:
    counts = sorted(Counter(map(_part, names)).items())
    return ", ".join(f"{count:,} tensors of {part}" for part, count in counts)

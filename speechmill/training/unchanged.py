"""Under `train.top_layers`, a checkpoint has only checksums of the weights that stay pretrained."""

import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from speechmill.base.errors import UserError
from speechmill.base.files import read_json, write_json
from speechmill.modeling.recipe import Recipe

_FILE, _FORMAT_VERSION = "pretrained.json", 1


def unchanged_names(recipe: Recipe, model: nn.Module) -> set[str]:
    """The frozen layers' weights, and the pretrained ones of the layers that LoRA adapts."""
    if recipe.settings.train.top_layers is None:
        return set()
    frozen = {
        tensor
        for layer in recipe.frozen_layers(model)
        for tensor in layer.state_dict(keep_vars=True).values()
        if tensor.is_floating_point()  # BatchNorm's count of batches rises all the same.
    }
    for block in recipe.blocks(model):
        if any(hasattr(module, "base_layer") for module in block.modules()):
            frozen.update(p for p in block.parameters() if not p.requires_grad)
    return {name for name, tensor in model.state_dict(keep_vars=True).items() if tensor in frozen}


def checksums(weights: Mapping[str, Tensor], names: Collection[str]) -> dict[str, int]:
    """Every rank must call it, since it gathers sharded weights."""

    def checksum(tensor: Any) -> int:
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return zlib.crc32(whole.detach().cpu().contiguous().numpy())

    return {name: checksum(tensor) for name, tensor in weights.items() if name in names}


def write_checksums(checkpoint: Path, sums: Mapping[str, int]) -> None:
    if sums:
        write_json(checkpoint / _FILE, {"format_version": _FORMAT_VERSION, "crc32": sums})


def without_unchanged(checkpoint: Path, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights to read from the checkpoint. The others must be right already."""
    if not (checkpoint / _FILE).exists():
        return dict(weights)
    saved = read_json(checkpoint / _FILE, format_version=_FORMAT_VERSION)["crc32"]
    for name, checksum in checksums(weights, saved).items():
        if checksum != saved[name]:
            raise UserError(
                f"{checkpoint} holds only what was trained, and takes the rest from `pretrained`, "
                f"where {name} has changed since. Put back the model that the run started from."
            )
    return {name: tensor for name, tensor in weights.items() if name not in saved}

"""Loads and saves transformers' models for recipes, strictly and quietly."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.utils import logging

from speechmill.base.errors import UserError
from speechmill.base.files import read_json
from speechmill.base.memory import require_memory
from speechmill.modeling.no_weights import NO_WEIGHTS, random_model
from speechmill.modeling.pretrained import describe_pretrained as describe_pretrained
from speechmill.modeling.pretrained import read_pretrained

logging.disable_progress_bar()


def load_weights(
    kind: Any, folder: Path, unused: str | tuple[str, ...] | None = None, **options: Any
) -> Any:
    """`kind.from_pretrained` in fp32, but an error where that would leave tensors random.

    Those whose names start with `unused` may be missing.
    """
    if (folder / NO_WEIGHTS).exists():
        return random_model(kind, folder, options.get("config"))
    require_memory(weights_bytes(folder), str(folder))
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        model, report = read_pretrained(
            kind,
            folder,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            # The attention that a folder asks for could be a kernel to download and run.
            **{"use_safetensors": True, "attn_implementation": None} | options,
        )
    except SafetensorError as error:
        raise UserError(f"{folder}: the weights are damaged ({error}).") from None
    finally:
        logging.set_verbosity(verbosity)
    unfilled = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if unfilled := [key for key in unfilled if not (unused and key.startswith(unused))]:
        raise UserError(
            f"{folder} lacks {len(unfilled)} of the tensors of {kind.__name__}, such as "
            f"{unfilled[0]}. Check that it is a model of this recipe."
        )
    return model


def weights_bytes(folder: Path) -> int:
    """Their size in fp32. It refuses a folder whose download or copy did not finish."""
    index, again = folder / "model.safetensors.index.json", "Download or copy the model again."
    names = {*read_json(index)["weight_map"].values()} if index.exists() else {"model.safetensors"}
    if (folder / "model.safetensors").is_file():  # As transformers prefers it.
        names = {"model.safetensors"}
    elif not index.exists() and (pickled := [*folder.glob("pytorch_model*.bin")]):
        return sum(file.stat().st_size for file in pickled)
    values = 0
    for file in map(folder.joinpath, sorted(names)):
        if not file.is_file():
            raise UserError(f"{folder} is incomplete: it lacks {file.name}. {again}")
        try:
            with safe_open(file, "np") as saved:
                values += sum(math.prod(saved.get_slice(key).get_shape()) for key in saved.keys())  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{file}: the weights are damaged ({error}). {again}") from None
        except (MemoryError, OSError):  # It could not even be mapped.
            require_memory(file.stat().st_size, str(folder))
            raise
    return 4 * values


@torch.no_grad()
def grow_vocabulary(model: Any, size: int) -> None:
    """Adds rows for new tokens, and keeps the old ones.

    A new output row is the mean of the old, so it starts with an average score and hardly moves
    the model's predictions. A new input row is drawn around their mean, so the rows differ.
    """
    old = model.get_input_embeddings().num_embeddings
    if size <= old:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    inputs, outputs = model.get_input_embeddings().weight, model.get_output_embeddings()
    for rows in (outputs.weight, outputs.bias):
        if rows is not None:
            rows[old:] = rows[:old].mean(0)
    noise = torch.randn_like(inputs[old:]) * inputs[:old].std(0)
    inputs[old:] = inputs[:old].mean(0) + 0.1 * noise


@torch.no_grad()
def blend_new_tokens(model: Any, parts: Mapping[int, Sequence[int]]) -> None:
    """Starts each new token as the mean of the old tokens that `parts` gives for it.

    Its score is then the mean of theirs. A little noise tells "ab" from "ba". The rows may exist
    already, unused, since a vocabulary is often rounded up.
    """
    if not parts:
        return
    if max(parts) >= model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(max(parts) + 1, mean_resizing=False)
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    for rows in dict.fromkeys(layer.weight for layer in layers if layer):  # Once, if they are tied.
        means = torch.stack([rows[[*old_ids]].mean(0) for old_ids in parts.values()])
        rows[[*parts]] = means + 0.01 * torch.randn_like(means) * rows[: min(parts)].std(0)


def scale_to_inputs(model: Any) -> None:
    """For a model that starts from nothing. With transformers' fixed 0.02 the audio fades out in
    the convolutions, and it does not learn."""
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.Linear | nn.Embedding) and module.weight.requires_grad:
            nn.init.normal_(module.weight, std=module.weight.shape[1] ** -0.5)

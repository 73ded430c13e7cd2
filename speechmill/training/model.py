"""Builds a recipe's model as the run wants it: seeded, frozen, adapted, checkpointed, compiled."""

import re
from typing import Any

import numpy as np
import torch
from torch import nn

from speechmill.base.errors import UserError, did_you_mean
from speechmill.modeling.recipe import Recipe


def seed_of(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0] >> 1)


def reseed(seed: int, device: torch.device) -> None:
    # torch.manual_seed records a stack trace for every kind of accelerator, which is slow.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def build_model(recipe: Recipe) -> nn.Module:
    """On the CPU, with the same weights on every rank."""
    train = recipe.settings.train
    reseed(seed_of(train.seed), torch.device("cpu"))
    model = recipe.build()
    frozen = frozen_modules(recipe, model)
    if train.lora:
        _add_lora(model, recipe, frozen)
    for module in frozen:  # They run as in decoding, so their output can be stored.
        module.requires_grad_(False).register_forward_pre_hook(_leave_training_mode)
    for name, layers in group_members(recipe, model).items():
        if name in train.groups and train.groups[name].frozen:
            for parameter in (parameter for layer in layers for parameter in layer):
                parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("train.groups: every parameter is frozen, so nothing would be trained.")
    if train.batch_norm == "fixed":
        _fix_batch_norm(model)
    return model.train()


def frozen_modules(recipe: Recipe, model: nn.Module) -> set[nn.Module]:
    """All that `train.top_layers` freezes, with every module inside."""
    layers = () if recipe.settings.train.top_layers is None else recipe.frozen_layers(model)
    return {module for layer in layers for module in layer.modules()}


def _fix_batch_norm(model: nn.Module) -> None:
    """Its layers normalise as they do in decoding. A sorted batch's own statistics tell a model how
    long the clips are, and it comes to rely on them."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.register_forward_pre_hook(_leave_training_mode)


def _leave_training_mode(layer: nn.Module, _: object) -> None:
    layer.training = False


def group_members(recipe: Recipe, model: nn.Module) -> dict[str, list[list[nn.Parameter]]]:
    """Each group's parameters, layer by layer. Those in no group come last, under "other"."""
    groups = {**recipe.groups(model), "other": [model]}
    for name in recipe.settings.train.groups:
        if name not in groups:
            raise UserError(f'train.groups: unknown group "{name}"{did_you_mean(name, groups)}')
    seen: set[nn.Parameter] = set()

    def claim(layer: nn.Module) -> list[nn.Parameter]:
        unclaimed = [parameter for parameter in layer.parameters() if parameter not in seen]
        seen.update(unclaimed)
        return unclaimed

    return {name: [claim(layer) for layer in layers] for name, layers in groups.items()}


def tune_blocks(recipe: Recipe, model: nn.Module) -> None:
    """Both changes are made in place, so parameters keep their names in checkpoints."""
    train, frozen = recipe.settings.train, frozen_modules(recipe, model)
    for block in recipe.blocks(model):
        if train.activation_checkpointing and block not in frozen:
            from torch.distributed._composable import checkpoint

            checkpoint(block)
        if train.compile:
            block.forward = torch.compile(block.forward, dynamic=True)


def _add_lora(model: nn.Module, recipe: Recipe, frozen: set[nn.Module]) -> None:
    lora = recipe.settings.train.lora
    if not lora or not recipe.lora_targets:
        raise UserError(f"train.lora: the {recipe.settings.recipe} recipe does not support LoRA.")
    from peft import LoraConfig, inject_adapter_in_model

    targets = {n: m for n, m in model.named_modules() if re.fullmatch(recipe.lora_targets, n)}
    skipped = [name for name, module in targets.items() if module in frozen]
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=recipe.lora_targets,
        exclude_modules=skipped or None,
    )
    if skipped and len(skipped) == len(targets):
        model.requires_grad_(False)
    else:
        inject_adapter_in_model(config, model)
    for name, parameter in model.named_parameters():
        if recipe.lora_trained and re.fullmatch(recipe.lora_trained, name):
            parameter.requires_grad_(True)


def merge_lora(model: nn.Module) -> None:
    """Folds the adapters into the weights, and leaves the upstream model's own layers."""
    from peft.tuners.lora import LoraLayer

    modules: list[tuple[str, Any]] = list(model.named_modules())
    for name, module in modules:
        if isinstance(module, LoraLayer):
            module.merge()
            model.set_submodule(name, module.get_base_layer())

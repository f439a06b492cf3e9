"""Make slices trainable, through PEFT's LoRA or in full, under the whole model's names."""

import threading
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from splitward.errors import InputError
from splitward.model.checkpoint import Checkpoint
from splitward.model.kernels import fuse_adapters
from splitward.model.skeleton import Skeleton
from splitward.model.slices import Slice
from splitward.settings import AdapterSettings

Weights = dict[str, nn.Parameter]

_injecting = threading.Lock()


def make_trainable(tuning: AdapterSettings, *slices: Slice) -> Weights:
    """Give the slices trainable weights of their own. Tied weights stay tied among them."""
    if tuning.full:
        return _copy_weights(slices)
    weights: Weights = {}
    for part in slices:
        add_adapter(lora_config(part.model, part.adapted, tuning), part.model)
        if part.compute.is_accelerator or part.compute.dtype == torch.float32:
            fuse_adapters(part.model)
        weights |= {
            name: weight for name, weight in part.model.named_parameters() if weight.requires_grad
        }
    for name, weight in weights.items():
        if ".lora_A." in name:
            _initialise(name, weight)
    return weights


@torch.no_grad()
def fold_adapters(*slices: Slice) -> None:
    """Add each adapter into a copy of its layer's weight, for slices that will only answer."""
    for part in slices:
        for path in part.adapted:
            layer: Any = part.model.get_submodule(path)
            if plain := getattr(layer, "base_layer", None):
                folded = layer.get_delta_weight("default").add_(plain.weight)
                plain.weight = nn.Parameter(folded, requires_grad=False)
                part.model.set_submodule(path, plain)


def add_adapter(config: LoraConfig, model: nn.Module) -> None:
    """Have PEFT put LoRA on a model's layers, none of which is of bitsandbytes.

    PEFT would import that to find out, which takes a second in every process.
    """
    absent = dict.fromkeys(("is_bnb_available", "is_bnb_4bit_available"), lambda: False)
    with _injecting, patch.multiple("peft.tuners.lora.model", create=True, **absent):  # type: ignore[call-overload]
        inject_adapter_in_model(config, model)


def trainable_shapes(
    checkpoint: Checkpoint, blocks: range, tuning: AdapterSettings
) -> dict[str, tuple[int, ...]]:
    """What `make_trainable` gives for a trunk, worked out without reading its weights."""
    skeleton = Skeleton(checkpoint)
    if tuning.full:
        return {
            name: tuple(weight.shape)
            for name, weight in skeleton.model.named_parameters()
            if weight.requires_grad and skeleton.block_of(name) in blocks
        }
    shapes: dict[str, tuple[int, ...]] = {}
    chosen = set(targeted(skeleton.adapted(blocks), tuning))
    for path, layer in skeleton.model.named_modules():
        if path in chosen:
            outputs, inputs = layer_shape(layer)
            shapes[f"{path}.lora_A.default.weight"] = tuning.rank, inputs
            shapes[f"{path}.lora_B.default.weight"] = outputs, tuning.rank
    return shapes


def layer_shape(layer: nn.Module) -> tuple[int, int]:
    """Give a linear layer's (outputs, inputs)."""
    rows, columns = layer.get_parameter("weight").shape
    return (columns, rows) if isinstance(layer, Conv1D) else (rows, columns)


def lora_config(model: nn.Module, layers: Sequence[str], tuning: AdapterSettings) -> LoraConfig:
    """LoRA on the layers at these paths, which have no adapter yet.

    They are named in full, since PEFT would find a short name in a vision tower too, and take one
    such as `up_proj` to mean the experts.
    """
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.rank,
        lora_alpha=tuning.alpha,
        target_modules=targeted(layers, tuning),
        fan_in_fan_out=any(isinstance(model.get_submodule(path), Conv1D) for path in layers),
    )


def targeted(layers: Collection[str], tuning: AdapterSettings) -> list[str]:
    """Those of these paths of linear layers that `tuning` puts LoRA on."""
    if tuning.targets is None:
        return list(layers)
    names = tuning.targets.split(",")
    if not (chosen := [path for path in layers if path.rpartition(".")[2] in names]):
        raise InputError(
            f"the head, trunk or tail has none of --targets {tuning.targets}; add one of "
            f"{', '.join(sorted(layer_names(layers)))}, or choose another --cut"
        )
    return chosen


def layer_names(layers: Collection[str]) -> set[str]:
    """The names by which `targets` calls the layers at these paths."""
    return {path.rpartition(".")[2] for path in layers}


def possible_targets(checkpoint: Checkpoint) -> set[str]:
    """The name of every layer of this model that can have LoRA."""
    shapes = trainable_shapes(checkpoint, range(checkpoint.blocks), AdapterSettings())
    return layer_names([name.partition(".lora_")[0] for name in shapes])


def require_targets(checkpoint: Checkpoint, tuning: AdapterSettings) -> None:
    """Refuse a target that the model lacks, which PEFT would pass over in silence."""
    if tuning.targets:
        known = possible_targets(checkpoint)
        if unknown := sorted(set(tuning.targets.split(",")) - known):
            raise InputError(
                f"{checkpoint.name} has no linear layer {unknown[0]}; choose --targets among "
                f"{','.join(sorted(known))}"
            )


def saved_lora_config(
    skeleton: Skeleton, weights: Iterable[str], tuning: AdapterSettings
) -> LoraConfig:
    """What an adapter of these `weights` is saved with: short target names, where those will do."""
    layers = sorted({name.partition(".lora_")[0] for name in weights})
    config = lora_config(skeleton.model, layers, tuning)
    checkpoint = skeleton.checkpoint
    short = sorted({path.rpartition(".")[2] for path in layers})
    found = {path for path, _ in skeleton.model.named_modules() if path.split(".")[-1] in short}
    blocks = sorted(set(map(skeleton.block_of, layers)))
    is_plain = (
        checkpoint.config is checkpoint.whole_config
        and all(len(shape) < 3 for shape in skeleton.shapes.values())
        and found <= set(skeleton.adapted(range(checkpoint.blocks)))
    )
    if is_plain:
        config.target_modules = short
        config.layers_to_transform = blocks if len(blocks) < checkpoint.blocks else None
    return config


def _initialise(name: str, weight: nn.Parameter) -> None:
    """PEFT's distribution, seeded by name: any party and any cut start alike, with no seed sent."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    bound = weight.shape[1] ** -0.5
    weight.data.copy_(torch.empty(weight.shape).uniform_(-bound, bound, generator=generator))


def _copy_weights(slices: tuple[Slice, ...]) -> Weights:
    first_names: dict[str, str] = {}
    weights: Weights = {}
    for part in slices:
        for name, stored in part.stored_names.items():
            first = first_names.setdefault(stored, name)
            if first == name:
                weights[name] = nn.Parameter(part.model.get_parameter(name).detach().clone())
            part.replace_weight(name, weights[first])
    return weights

"""Quicker forms of a block's small operations, which on a GPU cost as much as its products.

Each replaces the `forward` of a stock module, and gives the same result up to rounding.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from torch.nn.utils.parametrize import type_before_parametrizations
from transformers.pytorch_utils import Conv1D


def fuse_norms(model: nn.Module) -> None:
    """Run each plain RMS norm as one kernel. A norm is known by what it computes on a trial."""
    plain: dict[type, bool] = {}
    for module in model.modules():
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if not eps or [name for name, _ in module.named_parameters()] != ["weight"]:
            continue
        if type(module) not in plain:
            plain[type(module)] = _is_plain_rms_norm(module, eps)
        if plain[type(module)]:
            module.forward = partial(_rms_norm, module, eps)


def _is_plain_rms_norm(module: Any, eps: float) -> bool:
    if module.weight.ndim != 1 or module.forward.__code__.co_argcount != 2:
        return False
    weight, *rows = torch.randn(3, len(module.weight), generator=torch.Generator().manual_seed(0))
    # A tiny row shows where eps enters, and one with a mean whether that is taken off.
    states = torch.stack([rows[0] * eps**0.5, rows[1] + 1])
    found = torch.func.functional_call(module, {"weight": weight}, states)
    return torch.allclose(found, rms_norm(states, weight.shape, weight, eps), atol=1e-5)


def _rms_norm(module: Any, eps: float, states: Tensor) -> Tensor:
    return rms_norm(states, module.weight.shape, module.weight.to(states.dtype), eps)


def fuse_adapters(model: nn.Module) -> None:
    """Add each LoRA update within its layer's product, and spare three passes over the result."""
    for module in model.modules():
        base = module.base_layer if isinstance(module, LoraLinear) else None
        if base and type_before_parametrizations(base) in (nn.Linear, Conv1D):
            module.forward = partial(_adapted, module)


def _adapted(layer: Any, states: Tensor) -> Tensor:
    base, name = layer.base_layer, "default"
    if "forward" in vars(base):  # Its product is taken in another way, as in an offload.
        return LoraLinear.forward(layer, states)
    weight = base.weight.T if layer.fan_in_fan_out else base.weight
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    rows = states.flatten(0, -2).to(down.dtype)
    output: Tensor = _AdaptedProduct.apply(rows, weight, base.bias, down, up, layer.scaling[name])  # type: ignore[no-untyped-call]
    with torch.no_grad():
        # Added once all is saved, since a recomputation stops there and often needs no more.
        output.addmm_(rows, weight.T)
    return output.view(*states.shape[:-1], -1)


def _narrow(left: Tensor, right: Tensor) -> Tensor:
    """A product of few columns. A CPU makes its transpose up to five times as fast."""
    return (right.T @ left.T).T if left.is_cpu else left @ right


class _AdaptedProduct(torch.autograd.Function):
    """[rows, in] by a frozen [out, in] weight plus `scale` times [out, rank] by [rank, in].

    It writes only the small product, and its caller adds the large one to that in place. The
    backward pass is that of their sum.
    """

    @staticmethod
    def forward(
        context: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            low = _narrow(rows, down.T).mul_(scale)
            output = low @ up.T if bias is None else bias.addmm(low, up.T)
        context.scale = scale
        context.save_for_backward(rows, weight, down, up, low)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, down, up, low = context.saved_tensors
        if torch.is_grad_enabled():
            # An attack differentiates this pass too, and the saved product has no graph.
            low = rows @ down.T * context.scale
        for_rows, _, _, for_down, for_up, _ = context.needs_input_grad
        at_low = _narrow(gradient, up).mul_(context.scale)
        return (
            (at_low @ down).addmm_(gradient, weight) if for_rows else None,
            None,
            None,
            at_low.T @ rows if for_down else None,
            _narrow(gradient.T, low) if for_up else None,
            None,
        )

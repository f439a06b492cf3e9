"""Blocks without the frozen weights of their linear layers, and the matrices that they lack."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from splitward.model.adapters import layer_shape
from splitward.model.attention import Packed
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.skeleton import Skeleton
from splitward.model.slices import Slice
from splitward.schemes.offload.messages import PassLabel, Product

LINEAR = nn.Linear | Conv1D
# Every party reads and rounds on a CPU, so all arrive at the same integers.
_READING = Compute(torch.device("cpu"), torch.float32)
_ROWS_AT_ONCE = 1024


def product_shape(skeleton: Skeleton, product: Product) -> tuple[int, int]:
    """Give a product's (outputs, inputs)."""
    shapes = [layer_shape(skeleton.model.get_submodule(path)) for path in product.layers]
    return sum(outputs for outputs, _ in shapes), shapes[0][1]


def read_rows(skeleton: Skeleton, product: Product) -> Iterator[Tensor]:
    """The [outputs, inputs] matrix in float32, a few rows at a time."""
    for path in product.layers:
        weight = skeleton.weight(f"{path}.weight", _READING)
        is_turned = isinstance(skeleton.model.get_submodule(path), Conv1D)
        yield from (weight.T if is_turned else weight).split(_ROWS_AT_ONCE)


def read_quantised(skeleton: Skeleton, product: Product) -> tuple[Tensor, Tensor]:
    """The matrix in int8, and the [outputs] scales that its rows are to be multiplied by."""
    levels, scales = [], []
    for rows in read_rows(skeleton, product):
        scales.append(rows.abs().amax(1).clamp_min(1e-30) / 127)
        levels.append((rows / scales[-1][:, None]).round_().to(torch.int8))
    return torch.cat(levels).contiguous(), torch.cat(scales)


CURRENT_PASS: ContextVar[PassLabel] = ContextVar("pass")
"""Set by whoever runs an offloaded slice."""

Multiplier = Callable[[Product, PassLabel, bool, Sequence[Tensor]], Tensor]
"""Takes the rows in [rows, columns] pieces that lie side by side, and whether going backward."""


class _RemoteLinear(torch.autograd.Function):
    """One round trip each way for all the layers of a product. It keeps no activation."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, multiply: Callable[..., Tensor], widths: list[int]
    ) -> tuple[Tensor, ...]:
        context.multiply = multiply
        return tuple(multiply(False, [rows]).to(rows).split(widths, 1))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.multiply(True, gradients).to(gradients[0]), None, None


class OffloadedSlice(Slice):
    """A slice whose frozen products are made by `multiply`. Biases and adapters stay.

    `offloads` is asked about each layer's path within its block.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        blocks: range,
        compute: Compute,
        offloads: Callable[[str], bool],
        multiply: Multiplier,
    ) -> None:
        self._offloads, self._multiply = offloads, multiply
        self._widths: dict[str, int] = {}
        self._product_of: dict[str, Product] = {}
        self._traced: list[tuple[str, Tensor]] = []
        self._waiting = threading.local()
        super().__init__(checkpoint, blocks, compute)
        self.products = self._find_products(Skeleton(checkpoint))
        self._product_of = {path: each for each in self.products for path in each.layers}

    def _load_weights(self, skeleton: Skeleton) -> None:
        nothing = torch.zeros((), device=self.compute.device, dtype=self.compute.dtype)
        for index in self.blocks:
            for name, layer in self.block(index).named_modules():
                path = f"{self.blocks_path}.{index}.{name}"
                if path in self.adapted and self._offloads(name):
                    self._widths[path] = layer_shape(layer)[0]
                    # PEFT reads the weight's shape, device and dtype. This one takes no memory.
                    shape = skeleton.shapes.pop(f"{path}.weight")
                    layer.weight = nn.Parameter(nothing.expand(shape), requires_grad=False)
                    layer.forward = partial(self._linear, path, layer)
        super()._load_weights(skeleton)

    @torch.no_grad()
    def _find_products(self, skeleton: Skeleton) -> list[Product]:
        """Watch one pass, to see which layers are handed the same tensor."""
        self._traced = []
        self(torch.ones(3, self.checkpoint.width), Packed([1, 2]))
        traced, self._traced = self._traced, []
        if sorted(path for path, _ in traced) != sorted(self._widths) or any(
            states.shape[:-1].numel() != 3 for _, states in traced
        ):
            # Which products were asked for, and how large, would then depend on the text.
            raise skeleton.refusal("not every token passes once through each of its linear layers")
        groups: dict[int, list[str]] = {}
        for path, states in traced:
            groups.setdefault(id(states), []).append(path)
        return [
            Product(block=skeleton.block_of(paths[0]), layers=tuple(paths))
            for paths in groups.values()
        ]

    def _linear(self, path: str, layer: Any, states: Tensor) -> Tensor:
        if (product := self._product_of.get(path)) is None:
            # Still being built. Any function of each token alone will do for its checks.
            self._traced.append((path, states))
            return states[..., torch.arange(self._widths[path]) % states.shape[-1]]
        if path == product.layers[0]:
            multiply = partial(self._multiply, product, CURRENT_PASS.get())
            widths = [self._widths[each] for each in product.layers]
            rows = states.flatten(0, -2)
            results = _RemoteLinear.apply(rows, multiply, widths)  # type: ignore[no-untyped-call]
            self._waiting.results = dict(zip(product.layers, results, strict=True))
        result: Tensor = self._waiting.results.pop(path).view(*states.shape[:-1], -1)
        return result if layer.bias is None else result + layer.bias

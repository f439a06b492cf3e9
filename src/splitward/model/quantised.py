"""A trunk whose frozen matrices are held in 4 bits, as in QLoRA (arXiv:2305.14314).

bitsandbytes converts to and from NF4. A matrix is always quantised on the CPU, from its stored
values, so that a server and the client that checks it hold the same bits on any device. Blocks then
run their stock code, on matrices that are restored only for as long as they are in use.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils.parametrize import register_parametrization
from transformers.pytorch_utils import Conv1D

from splitward.errors import needs_extra
from splitward.model.attention import Layout
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.host import release_freed_memory
from splitward.model.rows import StoredTensor
from splitward.model.skeleton import Skeleton
from splitward.model.slices import Slice
from splitward.model.streamed import Stream, StreamedSlice
from splitward.settings import Quantisation

# A group of weights is stored as 4 bits each, and one float32 scale.
_GROUP, _CODE_BYTES, _GROUP_BYTES = 64, 32, 36
# CUDA's kernel counts weights in an int32, and a layer's experts may be more.
_GROUPS_TO_RESTORE, _GROUPS_TO_QUANTISE = 2**24, 2**16
_READING = Compute(torch.device("cpu"), torch.float32)


def load_trunk(
    checkpoint: Checkpoint,
    blocks: range,
    compute: Compute,
    quantize: Quantisation,
    *,
    stream: Stream | bool = False,
) -> Slice:
    """Load a trunk's blocks as the client asked for them. With `stream`, they stay on disk."""
    if not (plain := quantize == "none"):
        require_library()
    if not stream:
        return (Slice if plain else _Nf4Slice)(checkpoint, blocks, compute)
    shared = stream if isinstance(stream, Stream) else None
    return (StreamedSlice if plain else _StreamedNf4Slice)(checkpoint, blocks, compute, shared)


def require_library() -> Any:
    """Give the functions of bitsandbytes, or refuse with the command that installs it."""
    with needs_extra("quantize", "a trunk in NF4"):
        from bitsandbytes import functional
    return functional


def bytes_saved(
    checkpoint: Checkpoint, blocks: range, compute: Compute, quantize: Quantisation
) -> int:
    """Work out how much less memory these blocks take under `quantize`, with no weight read."""
    if quantize == "none":
        return 0
    matrices = _matrices(Skeleton(checkpoint), blocks, compute.dtype).values()
    return sum(math.prod(each.shape) * compute.dtype.itemsize - each.size for each in matrices)


class _Nf4(nn.Module):
    """Converts one matrix, or a stack of them, to bytes and back: all codes, then all scales."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, *, transposed: bool) -> None:
        super().__init__()
        self.shape, self.dtype, self._transposed = shape, dtype, transposed
        self._groups = math.ceil(math.prod(shape) / _GROUP)
        self.size = self._groups * _GROUP_BYTES

    def quantise(self, skeleton: Skeleton, name: str, device: torch.device) -> Tensor:
        weight: Tensor = skeleton.weight(name, _READING)
        flat = (weight.T if self._transposed else weight).flatten()
        packed = torch.empty(self.size, dtype=torch.uint8)
        pieces = (each.split(_GROUPS_TO_QUANTISE) for each in self._parts(packed))
        for some, codes, scales in zip(
            flat.split(_GROUP * _GROUPS_TO_QUANTISE), *pieces, strict=True
        ):
            whole = nn.functional.pad(some, (0, -len(some) % _GROUP))
            made, state = require_library().quantize_4bit(whole, blocksize=_GROUP, quant_type="nf4")
            codes.copy_(made.view_as(codes))
            scales.copy_(state.absmax)
        return packed.to(device)

    def restore(self, packed: Tensor, groups: slice = slice(None)) -> Tensor:
        """Give the [groups, 64] weights of some groups."""
        library, restored = require_library(), []
        pieces = (each[groups].split(_GROUPS_TO_RESTORE) for each in self._parts(packed))
        for codes, scales in zip(*pieces, strict=True):
            shape = torch.Size((len(scales), _GROUP))
            state = library.QuantState(
                scales, shape=shape, blocksize=_GROUP, quant_type="nf4", dtype=self.dtype
            )
            restored.append(library.dequantize_4bit(codes.view(-1, 1), state))
        return torch.cat(restored) if len(restored) > 1 else restored[0]

    def forward(self, packed: Tensor) -> Tensor:
        # Stock code may read a stack of experts once for each expert.
        if (restored := _in_this_block.get(None)) is None:
            release_freed_memory()  # PEFT reads every matrix, as it adds an adapter to each.
            restored = {}
        if self not in restored:
            restored[self] = self.restore(packed)
            vars(restored[self])["restored_from"] = self, packed
        flat = restored[self].flatten()[: math.prod(self.shape)]
        return flat.view(self.shape[::-1]).T if self._transposed else flat.view(self.shape)

    def _parts(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = packed.tensor_split([self._groups * _CODE_BYTES])
        return codes.view(-1, _CODE_BYTES), scales.view(torch.float32)


_in_this_block: ContextVar[dict[_Nf4, Tensor]] = ContextVar("in_this_block")


def _matrices(skeleton: Skeleton, blocks: range, dtype: torch.dtype) -> dict[str, _Nf4]:
    """The weights to quantise: those of linear layers and of experts, but not routers."""
    layers = {
        f"{path}.weight": skeleton.model.get_submodule(path) for path in skeleton.adapted(blocks)
    }
    return {
        name: _Nf4(shape, dtype, transposed=isinstance(layers.get(name), Conv1D))
        for name, shape in skeleton.shapes.items()
        if skeleton.block_of(name) in blocks
        and (name in layers or (len(shape) == 3 and "experts" in name))
    }


class _Nf4Slice(Slice):
    """Holds each matrix in 4 bits from the moment that it is read. Jobs share them."""

    def _load_weights(self, skeleton: Skeleton) -> None:
        checkpoint, compute = self.checkpoint, self.compute
        matrices = _matrices(skeleton, self.blocks, compute.dtype)
        in_bytes = replace(compute, dtype=torch.uint8)
        plain = [
            n for n in skeleton.shapes if skeleton.block_of(n) in self.blocks and n not in matrices
        ]
        compute.require_memory(
            sum(each.size for n, each in matrices.items() if not checkpoint.is_loaded(n, in_bytes))
            + sum(math.prod(skeleton.shapes[name]) for name in plain) * compute.dtype.itemsize
            + self._restored_bytes(matrices),
            f"blocks {self.blocks.start} to {self.blocks.stop - 1} of {checkpoint.name} in NF4",
        )
        for name in plain:
            self.replace_weight(name, skeleton.weight(name, compute))
        for name, matrix in matrices.items():
            quantise = partial(matrix.quantise, skeleton, name, compute.device)
            self.replace_weight(name, checkpoint.share(name, in_bytes, quantise))
            path, _, leaf = name.rpartition(".")
            register_parametrization(self.model.get_submodule(path), leaf, matrix, unsafe=True)
            release_freed_memory()
        for block in map(self.block, self.blocks):
            block.forward = partial(_restoring_once, block.forward, compute.device)

    def _restored_bytes(self, matrices: dict[str, _Nf4]) -> int:
        """What the block that is running holds besides."""
        weights = sum(math.prod(each.shape) for each in matrices.values())
        return weights // len(self.blocks) * self.compute.dtype.itemsize

    def forward(self, states: Tensor, layout: Layout, *, recompute: bool = False) -> Tensor:
        # Or the backward pass would keep every restored matrix.
        with saved_tensors_hooks(_save, _load):
            return super().forward(states, layout, recompute=recompute)


def _restoring_once(
    forward: Callable[..., Tensor], device: torch.device, *inputs: Any, **options: Any
) -> Tensor:
    token = _in_this_block.set({})
    try:
        return forward(*inputs, **options)
    finally:
        _in_this_block.reset(token)
        if device.type == "cpu" and torch.is_grad_enabled():
            release_freed_memory()


@dataclass(frozen=True)
class _SavedView:
    """Where in a quantised matrix a tensor lies that the backward pass needs."""

    matrix: _Nf4
    packed: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def _save(tensor: Tensor) -> Tensor | _SavedView:
    if source := getattr(tensor._base, "restored_from", None):
        matrix, packed = source
        return _SavedView(
            matrix, packed, tensor.shape, tensor.stride(), int(tensor.storage_offset())
        )
    return tensor.detach()


def _load(saved: Tensor | _SavedView) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    span = sum((size - 1) * step for size, step in zip(saved.shape, saved.strides, strict=True))
    groups = slice(saved.offset // _GROUP, (saved.offset + span) // _GROUP + 1)
    restored = saved.matrix.restore(saved.packed, groups)
    return restored.as_strided(saved.shape, saved.strides, saved.offset % _GROUP)


class _StreamedNf4Slice(StreamedSlice):
    """Quantises each matrix anew whenever its block runs, and so holds none."""

    def _load_weights(self, skeleton: Skeleton) -> None:
        self._matrices = _matrices(skeleton, self.blocks, self.compute.dtype)
        super()._load_weights(skeleton)

    def _plain(self, skeleton: Skeleton, name: str) -> StoredTensor | None:
        return None if name in self._matrices else super()._plain(skeleton, name)

    def _converter(self, skeleton: Skeleton, name: str) -> Callable[[], nn.Parameter]:
        if (matrix := self._matrices.get(name)) is None:
            return super()._converter(skeleton, name)
        quantise = partial(matrix.quantise, skeleton, name, self.compute.device)
        return lambda: nn.Parameter(matrix(quantise()), requires_grad=False)

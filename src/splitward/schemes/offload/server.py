"""The server's side of an offload: products with frozen matrices, in floats or modulo 2^32."""

from concurrent.futures import Future
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitward.errors import InputError, ProtocolError
from splitward.model.adapters import layer_shape
from splitward.model.skeleton import Skeleton
from splitward.schemes.base import Host
from splitward.schemes.offload.messages import Multiplied, Multiply, OpenProducts, Product
from splitward.schemes.offload.slices import (
    LINEAR,
    product_shape,
    read_quantised,
    read_rows,
)
from splitward.secret import Secret
from splitward.wire.frames import Frame

# Jobs share their matrices, which are freed with the last of them.
_loaded: WeakValueDictionary[tuple[str, Product, torch.device, torch.dtype], Tensor]
_loaded = WeakValueDictionary()


class ProductJob:
    """A job that multiplies by the model's frozen matrices, and keeps nothing of its client's."""

    def __init__(self, host: Host, opening: Frame) -> None:
        request, self._host = OpenProducts.of(opening), host
        self._is_ring = request.arithmetic == "ring"
        dtype = torch.int8 if self._is_ring else getattr(torch, request.arithmetic)
        skeleton = Skeleton(host.checkpoint)
        _check(skeleton, request.products)
        keys = [(host.checkpoint.revision, p, host.compute.device, dtype) for p in request.products]
        shapes = [product_shape(skeleton, key[1]) for key in keys if key not in _loaded]
        size = sum(outputs * inputs for outputs, inputs in shapes) * dtype.itemsize
        host.compute.require_memory(size, f"the matrices of {host.checkpoint.name}")
        self._matrices = []
        for key in keys:
            if (matrix := _loaded.get(key)) is None:
                matrix = _loaded[key] = _read(skeleton, key[1], dtype).to(host.compute.device)
            self._matrices.append(matrix)

    def handle(self, request: Frame) -> Future[Frame]:
        asked, limits = Multiply.of(request), self._host.limits
        if asked.product >= len(self._matrices):
            raise ProtocolError(f"this job has no product {asked.product}")
        matrix = self._matrices[asked.product]
        matrix = matrix if asked.backward else matrix.T
        # A seed is small, so the frame's own size bounds nothing.
        most = min(limits.max_batch_tokens, limits.max_message_bytes // (4 * max(matrix.shape)))
        if asked.count > most:
            raise InputError(
                f"{asked.count} rows at once is over the limit of {most}; "
                "lower --micro-batch-tokens or --max-tokens"
            )

        def run() -> Frame:
            if self._is_ring:
                result = ring_product(share_in(request, len(matrix)).to(matrix.device), matrix)
            else:
                rows = request.tensor("rows", (asked.count, len(matrix)), matrix.dtype)
                result = rows.to(matrix.device) @ matrix
            return Multiplied().frame({"rows": result})

        return self._host.workers.submit(run)


def share_in(request: Frame, columns: int) -> Tensor:
    """The int32 [rows, columns] share that a request holds or names."""
    rows = Multiply.of(request).count
    if "seed" not in request.tensors:
        return request.tensor("rows", (rows, columns), torch.int32)
    return Secret(request.tensor("seed", (32,), torch.uint8).numpy().tobytes()).bits(rows, columns)


def _read(skeleton: Skeleton, product: Product, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        return read_quantised(skeleton, product)[0]
    return torch.cat([rows.to(dtype) for rows in read_rows(skeleton, product)])


def _check(skeleton: Skeleton, products: tuple[Product, ...]) -> None:
    """No layer may be named twice, which keeps a job no larger than the model."""
    inputs = {
        path: layer_shape(layer)[1]
        for path, layer in skeleton.model.named_modules()
        if isinstance(layer, LINEAR)
    }
    for product in products:
        widths = {inputs.pop(path, None) for path in product.layers}
        if len(widths) > 1 or None in widths:
            raise ProtocolError("a product must name unused linear layers of one input width")


_SIGN_FLIPS = 0x808080
"""XOR with this, and an int32's four bytes, read as int8, are the digits of it minus this."""

_EXACT_TERMS = 2**15
"""A sum of this many products of an int32 and an int8 is exact in float64."""

_COLUMNS_AT_ONCE = 256


def exact_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """int32 [rows, inner] by int8 [inner, columns], to int64."""
    total = rows.new_zeros(len(rows), matrix.shape[1], dtype=torch.int64)
    for left, right in zip(rows.split(_EXACT_TERMS, 1), matrix.split(_EXACT_TERMS), strict=True):
        left = left.double()
        pieces = total.split(_COLUMNS_AT_ONCE, 1), right.split(_COLUMNS_AT_ONCE, 1)
        for sums, columns in zip(*pieces, strict=True):
            sums.add_((left @ columns.double()).long())
    return total


def ring_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """The same modulo 2^32, by whichever way is faster on this device."""
    # Without these instructions PyTorch multiplies int8 in a plain loop, 100 times as slowly.
    if rows.is_cuda or torch.cpu.get_capabilities().get("avx512_vnni"):
        return bytewise_product(rows, matrix)
    return exact_product(rows, matrix).int()


def bytewise_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """Modulo 2^32 on the hardware's int8 units: one product for each byte."""
    digits = (rows + _SIGN_FLIPS).bitwise_xor_(_SIGN_FLIPS)
    planes = rows.new_empty(4, *rows.shape, dtype=torch.int8)
    for plane in planes:
        plane.copy_(digits)
        digits >>= 8
    first, *others = _int8_product(planes.flatten(0, 1), matrix).chunk(4)
    for index, other in enumerate(others, 1):
        first.add_(other, alpha=256**index)
    return first


def _int8_product(left: Tensor, right: Tensor) -> Tensor:
    rows, (inner, columns) = len(left), right.shape
    if left.is_cuda:
        # cuBLAS takes more than 16 rows, and other sizes in multiples of 8.
        left = pad(left, (0, -inner % 8, 0, -rows % 32))
        if inner % 8 or columns % 8:
            right = pad(right, (0, -columns % 8, 0, -inner % 8))
        # Its int8 kernels read both operands along the inner dimension.
        right = right.T.contiguous().T
    return torch._int_mm(left, right)[:rows, :columns]

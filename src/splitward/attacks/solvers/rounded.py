"""Products in 8-bit integers, for work that can bear a little noise.

They take half the time of float32 on a CPU with no fast bfloat16, and are right to a few percent.
Elsewhere, and for small matrices, the products here are plain.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from splitward.attacks.solvers.linear import QUERIES_AT_ONCE, TINY, Table
from splitward.model.slices import Slice

_SMALLEST = 2**17
# AVX2 adds two products in 16 bits, which 8-bit inputs and 7-bit weights cannot overflow.
_INPUT_STEPS, _WEIGHT_STEPS = 127, 63
_OUTLIERS = 16
_SKETCHED = 4
"""A sketch has one coordinate in this many."""
_PARTS, _LEADERS = 7, 8
_SURE = 3.0

Product = Callable[[Tensor, Tensor | None], Tensor]
"""From [..., in] inputs and an optional [out] bias to [..., out]."""


def product_with(weight: Tensor, outliers: int = 0) -> Product:
    """Prepare to multiply by an [out, in] matrix. The `outliers` largest inputs stay exact."""
    if _gains(weight):
        return _Rounded(weight.detach(), outliers)
    return lambda inputs, bias: linear(inputs, weight, bias)


def _gains(weight: Tensor) -> bool:
    is_float32_cpu = weight.is_cpu and weight.dtype == torch.float32
    has_kernel = bool(torch.cpu.get_capabilities().get("avx2"))
    return is_float32_cpu and has_kernel and weight.numel() >= _SMALLEST


class _Rounded:
    def __init__(self, weight: Tensor, outliers: int) -> None:
        self._weight, self._outliers = weight, outliers
        # A column's scale moves to the inputs, where it shows which columns matter most.
        self._columns = weight[:: max(1, len(weight) // 256)].square().mean(0).sqrt()
        self._columns += 0.01 * self._columns.mean() + TINY
        steps, whole = [], torch.empty(weight.shape, dtype=torch.int8)
        for rows, rounded in zip(weight.split(1024), whole.split(1024), strict=True):
            even = rows / self._columns
            steps.append(even.abs().amax(1) / _WEIGHT_STEPS + TINY)
            rounded.copy_(even.div_(steps[-1][:, None]).round_())
        packed = torch.ops.onednn.qlinear_prepack(whole, None)
        self._packed = packed, torch.cat(steps), torch.zeros(1, dtype=torch.long)
        self._exact: tuple[Tensor, Tensor] | None = None

    def __call__(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        rows = inputs.flatten(0, -2)
        if self._outliers and self._exact is None:
            # The same few columns are huge for every token, so the first call shows which.
            sizes = (rows * self._columns).abs().mean(0)
            largest = sizes.topk(self._outliers).indices
            self._exact, self._columns[largest] = (largest, self._weight[:, largest].T.clone()), 0
        even = rows * self._columns
        step = even.abs().amax(1, keepdim=True).div_(_INPUT_STEPS).add_(TINY)
        whole = even.div_(step).add_(128.5).to(torch.uint8)
        output: Tensor = torch.ops.onednn.qlinear_pointwise(
            whole, 1.0, 128, *self._packed, None, 1.0, 0, torch.float32, "none", [], ""
        )
        if bias is None:
            output *= step
        else:
            torch.addcmul(bias, output, step, out=output)
        if self._exact:
            output.addmm_(rows.index_select(1, self._exact[0]), self._exact[1])
        return output.view(*inputs.shape[:-1], -1)


def can_round(part: Slice) -> bool:
    """Whether `round_blocks` would change anything."""
    return any(map(_gains, part.block(part.blocks[0]).parameters()))


def round_blocks(part: Slice) -> None:
    """Make these blocks' linear layers quick and rough, for good. They then give no gradient."""
    for module in (each for index in part.blocks for each in part.block(index).modules()):
        if isinstance(module, nn.Linear | Conv1D) and type(module) in (nn.Linear, Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            module.forward = partial(product_with(weight, _OUTLIERS), bias=module.bias)  # type: ignore[call-arg, method-assign]


class RoundedTable(Table):
    """A table that is read many times, and whose columns are about equal in size."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__(rows)
        self._product = product_with(rows)

    def _multiply(self, queries: Tensor, bias: Tensor | None) -> Tensor:
        return self._product(queries, bias)


class SketchedTable(RoundedTable):
    """A table of unit rows that ranks them by a few columns, and then scores the leaders by all.

    Where a row that was left behind might still be the best, the query gets the whole table.
    """

    def __init__(self, rows: Tensor) -> None:
        super().__init__(rows)
        is_large = rows.is_cpu and len(rows) >= 2048 and rows.shape[1] >= 256
        # A part's scores stay in the cache. Rows are dealt out, so that no part has all the best.
        parts = (rows[part::_PARTS, ::_SKETCHED] * _SKETCHED for part in range(_PARTS * is_large))
        self._sketches = list(map(RoundedTable, parts))

    def ranked(
        self, queries: Tensor, count: int, bias: Tensor | None = None, *, spare: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """A caller that checks the results may `spare` a share of the queries the whole table."""
        found, is_quicker = [], self._sketches and 2 * count <= _PARTS * _LEADERS
        for some in queries.split(QUERIES_AT_ONCE):
            if not is_quicker:
                found.append(super().ranked(some, count, bias))
                continue
            scores, ids, unsure = self._sketch(some, count, bias)
            if len(unsure) > spare * QUERIES_AT_ONCE:
                scores[unsure], ids[unsure] = super().ranked(some[unsure], count, bias)
            is_quicker = len(unsure) < 0.7 * len(some)
            found.append((scores, ids))
        scores, ids = map(torch.cat, zip(*found, strict=True))
        return scores, ids

    def _sketch(self, queries: Tensor, count: int, bias: Tensor | None) -> tuple[Tensor, ...]:
        """The best leaders' scores and row numbers, and the queries that may have a better row."""
        bias = self.rows.new_zeros(len(self.rows)) if bias is None else bias
        short, lasts, leaders = queries[:, ::_SKETCHED].contiguous(), [], []
        for part, sketch in enumerate(self._sketches):
            rough, ids = sketch.ranked(short, _LEADERS, bias[part::_PARTS].contiguous())
            lasts.append(rough[:, -1])
            leaders.append(ids * _PARTS + part)
        ids = torch.cat(leaders, 1)
        scores, order = (self.scores(queries, ids) + bias[ids]).topk(count)
        # The standard error of a product that is estimated from a sample of its terms.
        error = queries.norm(dim=1) * ((_SKETCHED - 1) / queries.shape[1]) ** 0.5
        unsure = scores[:, 0] - torch.stack(lasts).amax(0) < _SURE * error
        return scores, ids.gather(1, order), unsure.nonzero()[:, 0]

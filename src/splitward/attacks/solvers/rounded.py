"""Products in 8-bit integers, for work that only shortlists.

They take half the time of float32 on a CPU with no fast bfloat16, and are right to a few percent.
No verified guess rests on them. Elsewhere, and for small matrices, the products here are plain.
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
_OUTLIERS = 8
_SKETCHED = 4
"""A sketch has one coordinate in this many."""
_RESCORED, _SURE = 48, 3.0

Product = Callable[[Tensor, Tensor | None], Tensor]
"""From [..., in] inputs and an optional [out] bias to [..., out]."""


def product_with(weight: Tensor, outliers: int = 0) -> Product:
    """Prepare to multiply by an [out, in] matrix. The `outliers` largest inputs stay exact."""
    is_float32_cpu = weight.is_cpu and weight.dtype == torch.float32
    if is_float32_cpu and weight.numel() >= _SMALLEST and torch.cpu.get_capabilities().get("avx2"):
        return _Rounded(weight.detach(), outliers)
    return lambda inputs, bias: linear(inputs, weight, bias)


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
        self._packed = torch.ops.onednn.qlinear_prepack(whole, None), torch.cat(steps)

    def __call__(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        rows = inputs.flatten(0, -2)
        even = rows * self._columns
        largest = even[:: max(1, len(even) // 32)].abs().mean(0).topk(self._outliers).indices
        step = even.index_fill_(1, largest, 0).abs().amax(1, keepdim=True) / _INPUT_STEPS + TINY
        whole = even.div_(step).add_(128.5).to(torch.uint8)
        output: Tensor = torch.ops.onednn.qlinear_pointwise(
            whole, 1.0, 128, *self._packed, largest.new_zeros(1), None,
            1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        output = (
            output.mul_(step) if bias is None else torch.addcmul(bias, output, step, out=output)
        )
        if self._outliers:
            output.addmm_(rows[:, largest], self._weight[:, largest].T)
        return output.view(*inputs.shape[:-1], -1)


def round_blocks(part: Slice) -> Slice:
    """Make these blocks' linear layers quick and rough, for good. They then give no gradient."""
    for module in (each for index in part.blocks for each in part.block(index).modules()):
        if isinstance(module, nn.Linear | Conv1D) and type(module) in (nn.Linear, Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            module.forward = partial(product_with(weight, _OUTLIERS), bias=module.bias)  # type: ignore[call-arg, method-assign]
    return part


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
        self._sketch = RoundedTable(rows[:, ::_SKETCHED] * _SKETCHED)

    def ranked(
        self, queries: Tensor, count: int, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        is_quicker = 2 * count <= _RESCORED and self.rows.numel() >= 16 * _SMALLEST
        found = []
        for some in queries.split(QUERIES_AT_ONCE):
            if not is_quicker:
                found.append(super().ranked(some, count, bias))
                continue
            rough, ids = self._sketch.ranked(some[:, ::_SKETCHED], _RESCORED, bias)
            scores, order = (self.scores(some, ids) + (0 if bias is None else bias[ids])).topk(
                count
            )
            ids = ids.gather(1, order)
            # The standard error of a product that is estimated from a sample of its terms.
            error = some.norm(dim=1) * ((_SKETCHED - 1) / some.shape[1]) ** 0.5
            if len(unsure := (scores[:, 0] - rough[:, -1] < _SURE * error).nonzero()[:, 0]):
                scores[unsure], ids[unsure] = super().ranked(some[unsure], count, bias)
            is_quicker = len(unsure) < 0.7 * len(some)
            found.append((scores, ids))
        scores, ids = map(torch.cat, zip(*found, strict=True))
        return scores, ids

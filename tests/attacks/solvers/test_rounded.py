import pytest
import torch
from torch.nn.functional import normalize

from splitward.attacks.solvers.linear import Table
from splitward.attacks.solvers.rounded import SketchedTable, product_with


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("weight", [randn(300, 512), randn(512, 300).T, randn(512, 300).T.sign()])
def test_a_rough_product_is_close_for_rows_of_any_size_and_with_huge_columns(weight):
    inputs, bias = randn(2, 20, 512) * torch.logspace(-3, 3, 20)[:, None], randn(300) / 1000
    inputs[0, 0] = weight[0].sign() / 1000  # As large a sum as there can be.
    ordinary = (inputs @ weight.T).norm(dim=2)
    inputs[1, :, 7] *= 1000
    error = product_with(weight, outliers=2)(inputs, bias) - (inputs @ weight.T + bias)
    assert (error.norm(dim=2) < 0.04 * ordinary).all()


@pytest.mark.parametrize("size", [60, 8, 0])
def test_a_sketch_finds_the_best_row_however_faint(size):
    rows, bias = normalize(randn(8192, 256), dim=1), randn(8192) / 3
    queries = size * rows[:200] + randn(200, 256)
    exact = Table(rows).ranked(queries, 1, bias)[0][:, 0]
    best = SketchedTable(rows).best(queries, 4, bias)[:, 0]
    assert (torch.linalg.vecdot(queries, rows[best]) + bias[best] > exact - 0.1).all()


def test_a_row_that_the_sketch_cannot_see_is_still_found():
    rows = randn(8192, 256)
    rows[5, ::4] = 0
    rows = normalize(rows, dim=1)
    assert SketchedTable(rows).best(40 * rows[5:6] + randn(1, 256), 4)[0, 0] == 5

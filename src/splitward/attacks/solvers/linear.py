"""Linear algebra for attacks: least squares, whitening, and the best rows of a large table."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

TINY = 1e-20
_STRIPES = 32
_GATHERED = 16
QUERIES_AT_ONCE = 160
"""Their scores take under 32 MiB, above which each chunk would be new pages from the system."""


def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 matrix product, computed in the type that this machine multiplies fastest."""
    return (left.to(dtype) @ right.to(dtype)).float()


def damped(gram: Tensor, share: float) -> Tensor:
    """`gram` with `share` of its mean diagonal added to the diagonal."""
    result = gram.clone()
    result.diagonal().add_(share * gram.diagonal().mean() + TINY)
    return result


def whitener(covariance: Tensor, shrinkage: float) -> Tensor:
    """A matrix that gives rows of this covariance about unit variance in every direction."""
    spread = (covariance.diagonal() + 1e-6 * covariance.diagonal().median() + TINY).sqrt()
    correlation = covariance / spread / spread[:, None] * (1 - shrinkage)
    correlation.diagonal().fill_(1)
    identity = torch.eye(len(spread), device=spread.device)
    factor = torch.linalg.cholesky(correlation, upper=True)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=True)
    return inverse / spread[:, None]


def ridge(inputs: Tensor, outputs: Tensor, penalty: float) -> Tensor:
    """The [in, out] map that best turns rows of `inputs` into those of `outputs`."""
    factor = torch.linalg.cholesky(damped(inputs.T @ inputs, penalty).double())
    return torch.cholesky_solve((inputs.T @ outputs).double(), factor).float()


def rotation(cross: Tensor, shrink: float) -> Tensor:
    """The rotation that best fits a cross-covariance, less the directions in which that is weak.

    Weak is under `shrink` times the mean strength. LAPACK's SVD can fail where most are zero.
    """
    exact = cross.double()
    energies, axes = torch.linalg.eigh(exact.T @ exact)
    strengths = energies.clamp_min(0).sqrt()
    turned: Tensor = exact @ (axes / (strengths + shrink * strengths.mean() + TINY)) @ axes.T
    return turned.to(cross.dtype)


def shrinkage(rows: Tensor, scatter: Tensor) -> float:
    """Ledoit and Wolf's weight for the identity, in estimating the correlation of `rows`."""
    spread = (scatter.diagonal() + TINY).sqrt()
    off_diagonal = float((scatter / spread / spread[:, None]).square().sum()) - len(spread)
    sampling = float((rows / spread).square().sum(1).square().sum())
    return max(0.05, sampling / off_diagonal) if 0 < sampling < off_diagonal else 1.0


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(count)` for [queries, vocabulary], several times as fast on a CPU.

    The best `count` columns lie in the `count` groups of columns with the best maxima.
    """
    rows, size = scores.shape
    groups = size // _STRIPES
    if groups < 4 * count:
        values, columns = scores.topk(min(count, size))
        return values, columns
    whole = groups * _STRIPES
    best = scores[:, :whole].view(rows, _STRIPES, groups).amax(1).float().topk(count).indices
    stripes = torch.arange(0, whole, groups, device=scores.device)
    left_over = torch.arange(whole, size, device=scores.device).expand(rows, -1)
    columns = torch.cat([(best[:, :, None] + stripes).flatten(1), left_over], 1)
    values, order = scores.gather(1, columns).float().topk(count)
    return values, columns.gather(1, order)


class Table:
    """Ranks its [vocabulary, width] rows by their dot product with a query, plus a bias."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def ranked(
        self, queries: Tensor, count: int, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The [queries, count] best scores and their row numbers, best first."""
        chunks = queries.to(self.rows.dtype).split(QUERIES_AT_ONCE)
        found = [top(self._multiply(chunk, bias), count) for chunk in chunks]
        scores, ids = map(torch.cat, zip(*found, strict=True))
        return scores.float(), ids

    def _multiply(self, queries: Tensor, bias: Tensor | None) -> Tensor:
        scores = queries @ self.rows.T
        return scores if bias is None else scores.add_(bias)

    def best(self, queries: Tensor, count: int, bias: Tensor | None = None) -> Tensor:
        return self.ranked(queries, count, bias)[1]

    def scores(self, queries: Tensor, ids: Tensor) -> Tensor:
        """The [queries, count] products with the rows `ids`, in float32."""
        pieces = zip(queries.split(_GATHERED), ids.split(_GATHERED), strict=True)
        rows = ((q, embedding(some, self.rows).float()) for q, some in pieces)
        return torch.cat([(q[:, None] @ some.mT)[:, 0] for q, some in rows])


class Neighbours:
    """Finds the row of a table that is nearest in Euclidean distance."""

    def __init__(self, rows: Tensor) -> None:
        # States share a large offset, which would use up bfloat16's few digits.
        self._centre = rows[:: max(1, len(rows) // 1024)].float().median(0).values
        self._table = Table(rows - self._centre.to(rows.dtype))
        self._centre = self._centre.to(rows.dtype).float()
        self._bias = -torch.linalg.vector_norm(self._table.rows, dim=1).square() / 2

    def nearest(self, states: Tensor) -> Tensor:
        states = states - self._centre
        close = self._table.best(states, 4, self._bias)
        distances = (self._table.rows[close] - states[:, None]).square().sum(2)
        return close.gather(1, distances.argmin(1, keepdim=True))[:, 0]

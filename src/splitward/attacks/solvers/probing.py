"""From a state to its token, by linear discriminant analysis.

A state is modelled as a linear function of its token's signature, plus context and noise. The fit
is of that function, not of classes, so a probe names tokens that it was never shown.
"""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding

from splitward.attacks.solvers.linear import TINY, product, ridge, shrinkage, whitener
from splitward.attacks.solvers.rounded import SketchedTable, product_with

_MOST_SPREADS = 24
_MOST_SPREADS_AT_FIRST = 4
_GAIN_SPREAD = 0.3
"""How much context stretches or shrinks a token's mark on its state."""
_LEAST_PRIOR_WEIGHT = 0.3
_PENALTY = 1.5
"""What holds a fit to the plainest map, in tokens for each unit of width."""


@dataclass(frozen=True)
class Scaling:
    """Standardises states, by statistics that a few outliers do not move."""

    centre: Tensor
    spread: Tensor

    @classmethod
    def of(cls, states: Tensor) -> Self:
        some = states[:: max(1, len(states) // 2048)].float()
        centre = some.median(0).values
        spread = 1.5 * (some - centre).abs().median(0).values
        return cls(centre, spread + 0.05 * spread.mean() + TINY)

    def __call__(self, states: Tensor) -> Tensor:
        return self.difference(states - self.centre)

    def difference(self, change: Tensor) -> Tensor:
        return (change / self.spread).clamp_(-_MOST_SPREADS, _MOST_SPREADS)


@dataclass(frozen=True)
class TokenProbe:
    """Tokens and states meet in a space where context and noise are equal in every direction."""

    centre: Tensor
    spread: Tensor
    first_centre: Tensor
    whiten: Tensor
    directions: Tensor
    """[vocabulary, width] unit rows: where each token's states lie."""
    sizes: Tensor
    """[vocabulary]: how far out they lie."""
    _table: SketchedTable = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_table", SketchedTable(self.directions))

    @classmethod
    def fit(
        cls, signatures: Tensor, ids: Tensor, positions: Tensor, states: Tensor, clean: Tensor
    ) -> Self:
        """Fit on the `states` of tokens `ids`. `clean` are the same before noise was added."""
        first, dtype = positions == 0, signatures.dtype
        scaling = Scaling.of(states[~first])
        inputs, outputs = signatures[ids[~first]].float(), scaling(states[~first].float())
        typical, mean = inputs.mean(0), outputs.mean(0)
        inputs, outputs = inputs - typical, outputs - mean
        # Fitted to noisy states, a map of width squared numbers would learn mostly noise.
        signal = scaling(clean[~first].float())
        signal -= signal.mean(0)
        signal *= (signal * outputs).sum() / (signal.square().sum() + TINY)
        # A block adds to its input, so most of a signature is still in the same coordinates. The
        # map is held to that, and so needs a quarter of the tokens that a free one would.
        kept = (inputs * signal).sum(0) / (inputs.square().sum(0) + TINY)
        weights = ridge(inputs, signal - kept * inputs, _PENALTY * len(kept) / len(inputs))
        weights.diagonal().add_(kept)
        errors = outputs - product(inputs, weights, dtype)
        scatter = errors.T @ errors
        whiten = whitener(scatter / len(errors), shrinkage(errors, scatter))
        place, rows = product_with((weights @ whiten).T.to(dtype)), torch.empty_like(signatures)
        for some, placed in zip(signatures.split(1024), rows.split(1024), strict=True):
            placed.copy_(place(some - typical.to(dtype), None))
        sizes = torch.linalg.vector_norm(rows, dim=1).float() + TINY
        return cls(
            scaling.centre + mean * scaling.spread,
            scaling.spread,
            states[first].float().mean(0),
            whiten.to(dtype),
            rows.div_(sizes[:, None].to(dtype)),
            sizes,
        )

    def state_dict(self) -> dict[str, Tensor]:
        """The arguments that make this probe again."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.centre, self.spread)

    @property
    def dtype(self) -> torch.dtype:
        return self.directions.dtype

    @property
    def vocabulary(self) -> int:
        return len(self.sizes)

    def locate(self, states: Tensor, positions: Tensor) -> Tensor:
        """Where [tokens, width] states lie among the tokens."""
        scaled, first = self.scaling(states), positions == 0
        # A sequence's first state has a few coordinates that are thousands of times the rest.
        odd = self.scaling.difference(states[first] - self.first_centre)
        scaled[first] = odd.clamp(-_MOST_SPREADS_AT_FIRST, _MOST_SPREADS_AT_FIRST)
        return product(scaled, self.whiten, self.dtype)

    def shift(self, change: Tensor) -> Tensor:
        """How far a change of state moves it among the tokens."""
        return product(self.scaling.difference(change), self.whiten, self.dtype)

    def point(self, ids: Tensor) -> Tensor:
        """Where these tokens' states lie on average."""
        return embedding(ids, self.directions) * self.sizes[ids][..., None]

    def log_likelihood(self, along: Tensor, ids: Tensor) -> Tensor:
        """Of tokens, up to a constant, given a point's projections `along` their directions."""
        sizes = self.sizes[ids]
        stretch = (along - sizes).square() / (1 + (_GAIN_SPREAD * sizes).square())
        return (along.clamp_min(0).square() - stretch) / 2

    def best(
        self,
        points: Tensor,
        count: int,
        log_prior: Tensor,
        among: Tensor | None = None,
        spare: float = 0.0,
    ) -> Tensor:
        """The [tokens, count] likeliest tokens, best first: of all, or `among` each point's own.

        A search that checks them may `spare` a share of the points a look at the whole vocabulary.
        """
        size = float(self.sizes.median())
        # Strong evidence is overconfident, as context is far from Gaussian.
        weight = max(_LEAST_PRIOR_WEIGHT, 1 / max(size, 1))
        bias = (weight * (log_prior - log_prior.mean())).to(self.dtype)
        if among is None:
            scores, ids = self._table.ranked(points, count + 8, bias, spare=spare)
            along = scores - bias[ids]
        else:
            along, ids = self._table.scores(points, among), among
        scores = self.log_likelihood(along, ids) + weight * max(size, 1) * log_prior[ids]
        return ids.gather(1, scores.topk(min(count, ids.shape[1])).indices)

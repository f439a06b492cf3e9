"""Read the training labels off the gradient that the client sends back.

That gradient is J'd, where d is the loss's gradient at the tail's last states and J is the tail's
Jacobian. The server has the tail's input, so it can apply J' to anything, and solve for d. No pass
reaches the vocabulary.

In turn, d is a sum of the output matrix's rows, each weighted by the client's prediction, less the
label's row. So the label is the one token with a negative weight, whatever the loss's scale and
however far tuning has moved the prediction.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from splitward.attacks.base import NO_GUESS, BatchAttack, Guess, shows_states
from splitward.attacks.rehearsal import vocabulary
from splitward.attacks.sequences import SequenceBatch, sample_evenly
from splitward.attacks.solvers.linear import TINY, product, ridge, shrinkage, top, whitener
from splitward.attacks.solvers.prefixes import TOKENS_AT_ONCE
from splitward.attacks.solvers.priors import output_logits
from splitward.attacks.solvers.rounded import RoundedTable
from splitward.attacks.view import ServerView
from splitward.methods import Channel
from splitward.model.attention import Packed
from splitward.model.slices import Slice
from splitward.protections.mixins import GradientMixin
from splitward.protections.stack import ProtectionSpecs

_REMEMBERED = 4
_LIKELY, _BACKGROUND, _UNLIKELY = 8, 32, 4
_TOKENS_AT_ONCE = 256
_TEMPER = 0.3
"""Errors have heavier tails than a Gaussian's, so their evidence is discounted."""
_ROUNDS = 4
_FITTED_SEQUENCES = 8
_STRONG = 0.3
_LOOK_BACK = 8


class Pullback:
    """J' for some sequences, from one forward pass."""

    def __init__(self, tail: Slice, returned: Tensor, lengths: Sequence[int]) -> None:
        self.dtype, self.lengths = tail.compute.dtype, lengths
        with torch.enable_grad():
            self._input = returned.to(self.dtype).detach().requires_grad_()
            self._output = tail(self._input, Packed(lengths))
        self.final = self._output.detach()
        self.positions = Packed(lengths).positions.to(returned.device)
        self._sequence = (self.positions == 0).cumsum(0) - 1

    def __call__(self, cotangent: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(
            self._output, self._input, cotangent.to(self.dtype), retain_graph=True
        )
        return gradient.float()

    def dot(self, left: Tensor, right: Tensor) -> Tensor:
        """[tokens, 1]: the dot product over each token's whole sequence."""
        sums = left.new_zeros(len(self.lengths))
        sums.index_add_(0, self._sequence, torch.linalg.vecdot(left, right))
        return sums[self._sequence, None]


class Inverse:
    """One matrix that roughly undoes J' at any position, up to that position's gain."""

    def __init__(self, pullback: Pullback, rows: Tensor) -> None:
        """`rows` are the centred rows of the output matrix, of which any d is made."""
        self._rows, self._generator = rows, torch.Generator().manual_seed(0)
        tokens, width = pullback.final.shape
        draws = min(64, max(2, -(-5 * width // tokens)))
        wanted = torch.stack([self._random(tokens) for _ in range(draws)])
        pulled = torch.stack([pullback(each) for each in wanted])
        pulled /= pulled.square().mean((0, 2), keepdim=True).sqrt() + TINY
        self._matrix = ridge(pulled.flatten(0, 1), wanted.flatten(0, 1), 1e-4)

    def _random(self, count: int) -> Tensor:
        ids = torch.randint(len(self._rows), (count,), generator=self._generator)
        return self._rows[ids.to(self._rows.device)].float()

    def solve(self, pullback: Pullback, gradient: Tensor, rounds: int) -> Tensor:
        """The d that gives `gradient`, by conjugate residuals, each sequence for itself."""
        test = self._random(len(gradient))
        echo = product(pullback(test), self._matrix, pullback.dtype)
        gain = torch.linalg.vecdot(echo, test) / (torch.linalg.vecdot(echo, echo) + TINY)

        def undone(pulled: Tensor) -> Tensor:
            return product(pulled, self._matrix, pullback.dtype).mul_(gain[:, None])

        solution, residual = torch.zeros_like(gradient), undone(gradient)
        earlier: list[tuple[Tensor, Tensor]] = []
        for _ in range(rounds):
            move = residual.clone()
            effect = undone(pullback(move))
            for old_move, old_effect in earlier[-_REMEMBERED:]:
                overlap = pullback.dot(effect, old_effect)
                move.addcmul_(overlap, old_move, value=-1)
                effect.addcmul_(overlap, old_effect, value=-1)
            size = (pullback.dot(effect, effect) + TINY**1.5).rsqrt()
            earlier.append((move.mul_(size), effect.mul_(size)))
            step = pullback.dot(residual, effect)
            solution.addcmul_(step, move)
            residual.addcmul_(step, effect, value=-1)
        return solution


@dataclass(frozen=True)
class LabelEstimate:
    """The likeliest label at each position, and how well it explains the gradient."""

    ids: Tensor
    confidence: Tensor
    foreseen: Tensor
    """About how likely the public tail thought each of `ids`."""
    unexplained: Tensor
    """[tokens, width]: what no row accounts for, in the reader's whitened space."""


class SignReader:
    """Names the one token with a negative weight in the loss's gradient."""

    def __init__(self, tail: Slice, rows: Tensor, whiten: Tensor) -> None:
        """`rows` is the centred output matrix, and `whiten` evens out a gradient's errors."""
        self._tail, self.whiten = tail, whiten
        white = rows @ whiten.to(rows.dtype)
        self._sizes = torch.linalg.vector_norm(white, dim=1).float() + TINY
        self._table = RoundedTable(white.div_(self._sizes[:, None].to(rows.dtype)))

    def read(self, final: Tensor, gradient: Tensor) -> LabelEstimate:
        """Both are [tokens, width]: the public tail's last states, and the gradient there."""
        pieces = zip(final.split(_TOKENS_AT_ONCE), gradient.split(_TOKENS_AT_ONCE), strict=True)
        parts = [self._read(*piece) for piece in pieces]
        return LabelEstimate(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def _read(self, final: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        rows = self._table.rows
        target = product(gradient, self.whiten, rows.dtype)
        logits = output_logits(self._tail, final)[:, : len(rows)]
        values, likely = top(logits, _BACKGROUND)
        weights = (values[:, _LIKELY:].softmax(1) * self._sizes[likely[:, _LIKELY:]]).to(rows.dtype)
        background = embedding_bag(
            likely[:, _LIKELY:], rows, mode="sum", per_sample_weights=weights
        )
        background = normalize(background.float(), dim=1)[:, None]
        likely = likely[:, :_LIKELY]
        known = torch.cat([background, rows[likely].float()], 1)
        others = self._table.best(-_regress(known, target)[2], _UNLIKELY)
        fresh = (others[:, :, None] != likely[:, None]).all(2)
        columns = torch.cat([known, rows[others].float() * fresh[:, :, None]], 1)
        weights, errors, unexplained = _regress(columns, target)
        options = torch.cat([likely, others], 1)
        # The log-likelihood ratio of a weight that may only be negative to one that may not be.
        standard = (weights / errors)[:, 1:]
        scores = logits.gather(1, options).float() - _TEMPER * standard * standard.abs() / 2
        scores[:, _LIKELY:].masked_fill_(~fresh, -torch.inf)
        confidence, best = scores.softmax(1).max(1)
        ids = options.gather(1, best[:, None])
        foreseen = (logits.gather(1, ids)[:, 0] - values.logsumexp(1)).float().exp()
        return ids[:, 0], confidence, foreseen, unexplained


def _regress(columns: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit each [width] target by its own [count, width] unit rows: weights, errors, remainder."""
    gram = columns @ columns.mT
    gram.diagonal(dim1=1, dim2=2).add_(1e-3)
    inverse = torch.linalg.inv(gram)
    weights = inverse @ (columns @ target[:, :, None])
    remainder = target - (weights.mT @ columns)[:, 0]
    variance = remainder.square().mean(1, keepdim=True) * inverse.diagonal(dim1=1, dim2=2)
    return weights[..., 0], variance.sqrt() + TINY, remainder


class Labels(BatchAttack):
    """Solves for the loss's gradient behind the tail, and names its labels."""

    name = "labels"
    summary = (
        "Undoes the public tail's backward pass, and names the one token that each position's "
        "gradient pulls towards. It needs no loss scale and no mask."
    )
    channel = Channel.BACKWARD
    batch_tokens = TOKENS_AT_ONCE
    undoes = frozenset({"dp-sgd", "gradient-mirage"})

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return shows_states(protections)

    @torch.no_grad()
    def fit(self, view: ServerView) -> None:
        super().fit(view)
        tail = view.public_tail

        def fit() -> tuple[Tensor, SignReader]:
            output = tail.model.get_output_embeddings().weight.detach()[: vocabulary(tail)]
            rows = output - output.mean(0)
            some = rows[:: max(1, len(rows) // 8192)].float()
            return rows, SignReader(tail, rows, whitener(some.T @ some / len(some), 0.01))

        rows, self._reader = view.knowledge.fitted("signs", fit)
        some = sample_evenly(
            [each for each in view.sequences if each.has_gradient], _FITTED_SEQUENCES
        )
        batch = next(view.batches(some, TOKENS_AT_ONCE))
        pullback = Pullback(tail, batch.returned, batch.lengths)
        self._inverse = Inverse(pullback, rows)
        if any(issubclass(each.method, GradientMixin) for each in view.protections):
            # Noise is most of what the rows leave unexplained. Judge errors by its shape.
            solved = self._inverse.solve(pullback, batch.gradient, _ROUNDS)
            errors = normalize(self._reader.read(pullback.final, solved).unexplained, dim=1)
            scatter = errors.T @ errors
            more = whitener(scatter / len(errors), shrinkage(errors, scatter))
            self._reader = SignReader(tail, rows, self._reader.whiten @ more)

    @torch.no_grad()
    def read_batch(self, batch: SequenceBatch) -> list[Guess]:
        pullback = Pullback(self.view.public_tail, batch.returned, batch.lengths)
        solved = self._inverse.solve(pullback, batch.gradient, _ROUNDS)
        sizes = (solved @ self._reader.whiten).norm(dim=1).split(batch.lengths)
        lead = torch.cat([_lead(each) for each in sizes])
        ids, confidence = torch.full_like(lead, NO_GUESS), torch.zeros_like(solved[:, 0])
        places = (lead <= _LOOK_BACK).nonzero()[:, 0]
        if len(places):
            reading = self._reader.read(pullback.final[places], solved[places])
            # A position with no gradient is either masked, or was predicted with certainty.
            named = (lead[places] <= 0) | (reading.foreseen > 0.5)
            ids[places[named]] = reading.ids[named]
            confidence[places[named]] = reading.confidence[named]
        return batch.guesses(ids.roll(1), confidence.roll(1))


def _lead(sizes: Tensor) -> Tensor:
    """How far each position lies before the first with a strong gradient; the prompt has none."""
    strong = sizes >= _STRONG * sizes.quantile(0.9)
    lead = strong.long().argmax() - torch.arange(len(sizes), device=sizes.device)
    # The last position predicts nothing.
    lead[-1] = _LOOK_BACK + 1
    return lead

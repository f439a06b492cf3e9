"""Read sequences out of a mixture of their rows.

Mixing keeps the span. Each token's typical row, held against that span, gives a shortlist in no
order. A candidate's exact row, computed after the tokens found so far, lies in it only if the
candidate is right.
"""

from collections import deque
from copy import copy
from dataclasses import dataclass, field
from statistics import median
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitward.attacks.rehearsal import (
    ROW_TOKENS,
    head_states,
    random_tokens,
    states_after,
    vocabulary,
)
from splitward.attacks.schemes.offload import LayerInput
from splitward.attacks.solvers.budget import check_budget
from splitward.attacks.solvers.linear import TINY, top, whitener
from splitward.attacks.solvers.prefixes import Prefixes

# Misfits. A token may be taken below the first, and is doubted above the second.
_WORST, _DOUBTFUL = 0.25, 0.06
# In typical misfits: no better token is looked for, and a second token starts a new sequence.
_SURE, _PARTING = 2, 4
_MOST_DOUBTS = 4
_MOST_OUTSIDE = 0.7
_PARTING_STAGES = 3
_SAMPLED = 2048
_WORTH_SCREENING, _SCREENED = 64, 2
"""From how many candidates on a rough tap goes first, and how many times too many it keeps."""
_ROUNDING = 1e-3
"""The share of a row's energy that bfloat16 and slight tuning leave unexplained."""


def sample_rows(tap: LayerInput, seed: int, count: int) -> tuple[Tensor, Tensor]:
    """About `count` random tokens that are not first in their sequence, and their rows."""
    length = min(ROW_TOKENS, tap.checkpoint.max_positions)
    count //= length
    ids = random_tokens(vocabulary(tap), count * length, seed).view(count, length)
    return ids[:, 1:].flatten(), head_states(tap, ids)[:, 1:].flatten(0, 1).float()


def directions(rows: Tensor, softness: float | None = None) -> Tensor:
    """The rows' principal directions, each shortened as far as it is weaker than the median one.

    This is the span where there are fewer rows than columns, and stays useful where there are more.
    """
    if softness is None:
        softness = 1e-6 if len(rows) < 0.95 * rows.shape[1] else 0.03
    is_wide = len(rows) < rows.shape[1]
    exact = rows.double()
    energies, vectors = torch.linalg.eigh(exact @ exact.T if is_wide else exact.T @ exact)
    energies = energies.clamp_min(0)
    # Sequences that begin alike have the same rows, which add directions of no energy.
    floor = softness * energies[energies >= 1e-7 * energies[-1]].median() + TINY
    scaled = vectors.T @ exact if is_wide else vectors.T * energies.sqrt()[:, None]
    result: Tensor = (scaled / (energies + floor).sqrt()[:, None]).float()
    return result


class TokenRows:
    """Rows are compared in a space where context moves them equally in every direction."""

    def __init__(self, table: Tensor, whiten: Tensor) -> None:
        self.whiten = whiten
        pieces = (normalize(some.float() @ whiten, dim=1) for some in table.split(4096))
        self._table = torch.cat([piece.to(table.dtype) for piece in pieces])

    @classmethod
    @torch.no_grad()
    def fit(cls, tap: LayerInput, seed: int) -> Self:
        table = states_after(tap, random_tokens(vocabulary(tap), 8, seed))
        ids, rows = sample_rows(tap, seed, max(4 * tap.checkpoint.width, _SAMPLED))
        moved = rows - table[ids]
        return cls(table.add_(moved.mean(0)), whitener(moved.T.cov(), 0.1))

    def ranked(self, rows: Tensor, *, exact: bool = False) -> Tensor:
        """The whole vocabulary, from the token likeliest to be mixed into `rows`.

        The table is `exact` if no context can move its rows.
        """
        span = directions(rows @ self.whiten, None if exact else 0.3).to(self._table.dtype)
        inside = [(some @ span.T).float().square().sum(1) for some in self._table.split(4096)]
        return torch.cat(inside).argsort(descending=True)

    def nearest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For each row of unknown sign and scale: the closest token's cosine, and that token."""
        queries = normalize(rows @ self.whiten, dim=1).to(self._table.dtype)
        found = [top((some @ self._table.T).abs_(), 1) for some in queries.split(256)]
        cosines, ids = (torch.cat(each)[:, 0] for each in zip(*found, strict=True))
        return cosines.float(), ids


class _Region:
    """Directions that count as explained."""

    def __init__(self, factors: Tensor) -> None:
        self._factors = factors

    def outside(self, rows: Tensor) -> Tensor:
        return (rows.square().sum(1) - (rows @ self._factors.T).square().sum(1)).clamp_min(0)

    def absorb(self, row: Tensor) -> Tensor:
        """Explain this row too. Gives the direction that was added."""
        rest = row - self._factors.T @ (self._factors @ row)
        added = rest / (rest @ row + _ROUNDING * (row @ row) + TINY).clamp_min(TINY).sqrt()
        self._factors = torch.cat([self._factors, added[None]])
        return added

    @property
    def room(self) -> float:
        return self._factors.shape[1] - float(self._factors.square().sum())


@dataclass(frozen=True)
class SpanMetric:
    """Scales each column of a tap's rows, and drops the few directions that all rows share."""

    spread: Tensor
    shared: Tensor

    @classmethod
    @torch.no_grad()
    def fit(cls, tap: LayerInput, seed: int) -> Self:
        _, rows = sample_rows(tap, seed, _SAMPLED)
        spread = rows.square().mean(0).sqrt()
        spread += 0.3 * spread.median() + TINY
        count = min(16, rows.shape[1] // 16)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return cls(spread, torch.svd_lowrank(rows / spread, count, niter=4)[2])

    def __call__(self, rows: Tensor) -> Tensor:
        scaled = rows / self.spread
        return scaled.addmm_(scaled @ self.shared, self.shared.T, alpha=-1)


@dataclass
class _Branch:
    slot: int
    ids: list[int] = field(default_factory=list)
    misfits: list[float] = field(default_factory=list)
    inherited: int = 0
    """How many of its first tokens it shares with the branch that it left."""
    doubts: int = 0
    """How many of its last tokens are doubtful. Past a sequence's end, all are."""


class SpanSearch:
    """Grows a tree: sequences that begin alike share their rows, and then part."""

    def __init__(
        self, tap: LayerInput, rough: LayerInput, gauge: SpanMetric, sequences: int, longest: int
    ) -> None:
        """`rough` is a quicker form of `tap` to screen candidates with, or `tap` itself."""
        self._gauge, self._sequences, self._longest = gauge, sequences, longest
        slots = 2 * sequences + 1
        self._prefixes = Prefixes(tap, [longest] * slots)
        self._screen = copy(self._prefixes)  # It reads the keys and values of the exact rows.
        self._screen.part = rough
        self._recent = deque([0.005] * 4, maxlen=32)
        self._free = list(range(1, slots))
        self._branches = [_Branch(0)]
        # The first write makes the store that trials read.
        self._write(self._branches[0], 0, [0])

    def best(self) -> list[tuple[list[int], list[float]]]:
        """The tokens and misfits of the sequences read. A wrong turn adds few of its own."""
        branches = sorted(self._branches, key=lambda branch: branch.inherited - len(branch.ids))
        return [(branch.ids, branch.misfits) for branch in branches[: self._sequences]]

    def read(self, mixed: Tensor, firsts: Tensor, stages: list[Tensor], rounds: int) -> None:
        """Lengthen each branch by up to `rounds` tokens whose rows are in `mixed`.

        A first token is one of `firsts`. Any other is sought in each of `stages` in turn.
        """
        rows = self._gauge(mixed)
        self._span, self._claimed = _Region(directions(rows)), _Region(rows[:0])
        live = sorted(self._branches, key=lambda branch: branch.slot)
        for _ in range(rounds):
            check_budget()
            live = [b for b in live if len(b.ids) < self._longest and b.doubts < _MOST_DOUBTS]
            if not live:
                break
            live = self._extend(live, stages if live[0].ids else [firsts])
        for branch in self._branches:
            kept = len(branch.ids) - branch.doubts
            branch.ids, branch.misfits, branch.doubts = branch.ids[:kept], branch.misfits[:kept], 0

    def _extend(self, live: list[_Branch], stages: list[Tensor]) -> list[_Branch]:
        """Later stages are tried only by branches that are not sure, or may yet part."""
        may_part = len(live) < self._sequences and bool(self._free)
        tried: list[tuple[Tensor, Tensor, Tensor]] = []
        waiting = list(range(len(live)))
        for number, stage in enumerate(stages):
            owners = torch.tensor(waiting, device=stage.device).repeat_interleave(len(stage))
            places = torch.tensor([self._place(branch) for branch in live], device=stage.device)
            ids = stage.repeat(len(waiting))
            count, places = self._sequences + 2, places[owners]
            if self._screen.part is not self._prefixes.part and len(ids) > _WORTH_SCREENING:
                kept = self._try(self._screen, places, ids, len(waiting), _SCREENED * count)[0]
                owners, places, ids = owners[kept], places[kept], ids[kept]
            kept, rows, best = self._try(self._prefixes, places, ids, len(waiting), count)
            tried.append((owners[kept], ids[kept], rows))
            if not may_part or number >= _PARTING_STAGES - 1:
                unsure = (best[:, 0] > _SURE * self._typical).tolist()
                waiting = [index for index, flag in zip(waiting, unsure, strict=True) if flag]
            if not waiting:
                break
        return self._choose(live, *(torch.cat(each) for each in zip(*tried, strict=True)))

    def _try(
        self, prefixes: Prefixes, places: Tensor, ids: Tensor, branches: int, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Keep the best `count` of each branch's candidates: their indices, rows and misfits."""
        rows = self._gauge(prefixes.trial(places, ids))
        outside, novel, whole = self._measure(rows)
        # Rounding must not push a candidate over the limit that its exact row is held to.
        limit = _MOST_OUTSIDE + 0.15 * (prefixes is self._screen)
        misfits = self._misfits(outside, novel, whole, limit).view(branches, -1)
        best, columns = misfits.topk(min(misfits.shape[1], count), largest=False)
        kept = (columns + misfits.shape[1] * torch.arange(branches).to(columns)[:, None]).flatten()
        return kept, rows[kept], best

    def _choose(
        self, live: list[_Branch], owners: Tensor, ids: Tensor, rows: Tensor
    ) -> list[_Branch]:
        """Best first, since a row that one branch has claimed is no evidence for another."""
        grown: list[_Branch] = []
        outside, novel, whole = self._measure(rows)
        limits = torch.full_like(outside, _WORST if live[0].ids else torch.inf)
        while len(grown) < self._sequences:
            misfits = self._misfits(outside, novel, whole)
            misfit, index = misfits.where(misfits < limits, torch.inf).min(0)
            if misfit == torch.inf:
                break
            branch = live[int(owners[index])]
            if any(branch is each for each in grown):
                if not self._free:
                    limits[index] = -1
                    continue
                shared = branch.ids[:-1]
                branch = _Branch(self._free.pop(0), shared, branch.misfits[:-1], len(shared))
                self._branches.append(branch)
                self._write(branch, 0, [*branch.ids, int(ids[index])])
            else:
                self._write(branch, len(branch.ids), [int(ids[index])])
            branch.ids.append(int(ids[index]))
            branch.misfits.append(float(misfit))
            doubtful = misfit > max(_DOUBTFUL, _SURE * self._typical) and len(branch.ids) > 1
            branch.doubts = branch.doubts + 1 if doubtful else 0
            self._recent.append(float(misfit))
            grown.append(branch)
            limits[(owners == owners[index]) & (limits > 0)] = min(_WORST, _PARTING * self._typical)
            limits[index] = -1
            outside = outside - (rows @ self._span.absorb(rows[index])).square()
            novel = novel - (rows @ self._claimed.absorb(rows[index])).square()
        return sorted(grown, key=lambda branch: branch.slot)

    def _measure(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._span.outside(rows), self._claimed.outside(rows), rows.square().sum(1)

    def _misfits(
        self, outside: Tensor, novel: Tensor, whole: Tensor, limit: float = _MOST_OUTSIDE
    ) -> Tensor:
        """Of what no claimed row explains, the share outside the span: about 1 by chance."""
        chance = self._span.room / self._claimed.room
        share = (outside + _ROUNDING * whole) / (chance * novel + TINY)
        # A right row that is much like a claimed one has little left but its error, so go easy.
        return (share * (novel / whole) ** 0.6).where(share < limit, torch.inf)

    @property
    def _typical(self) -> float:
        """A right token's misfit, which grows as the adapters move the rows."""
        return median(self._recent)

    def _place(self, branch: _Branch) -> int:
        return branch.slot * self._longest + len(branch.ids)

    def _write(self, branch: _Branch, start: int, ids: list[int]) -> None:
        tokens = torch.tensor(ids, device=self._gauge.spread.device)
        places = torch.arange(len(ids)).to(tokens) + branch.slot * self._longest + start
        self._prefixes.write(places, tokens)

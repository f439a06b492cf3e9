"""Find the tokens whose states are the observed ones: shortlist, check, correct.

All positions are worked on at once, each against the current guess at its prefix. Compute goes
only to positions whose residual leans towards another token, or is unusually large.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitward.attacks.solvers.mismatch import Mismatch
from splitward.attacks.solvers.prefixes import Prefixes
from splitward.attacks.solvers.priors import Forecast, Prior, by_rank
from splitward.attacks.solvers.probing import TokenProbe
from splitward.model.slices import Slice

_LEANING = 0.15
"""A token is tried if the residual covers this share of the way to it."""
_MOST_LEANING = 6
_OVERSHOOT = 1.25
_OPTIONS_AT_ONCE, _PLACES_AT_ONCE = 8192, 64
_FEW = 0.02
_SPARSE = 0.1
"""While under this share of the guesses change, the errors in a prefix do not add up."""
_HOPELESS, _STUCK = 0.25, 0.8
_SCOUTS, _SCOUTED = 3, 3
_RIVALS, _FIRST_RIVALS = 16, 4
_SPARED = 0.15
_DECISIVE = 0.25
_NEAR = 3
"""How many tokens after a changed one are run again, even if their costs are usual."""


class TokenSearch:
    """One group of sequences. Every attribute that is a tensor has a row for each place."""

    def __init__(
        self,
        head: Slice,
        probe: TokenProbe,
        observed: Tensor,
        lengths: Sequence[int],
        openers: Tensor,
    ) -> None:
        """`openers` are at most two tokens that sequences are known to often begin with."""
        self.probe, self.observed = probe, observed
        self.prefixes = Prefixes(head, lengths)
        self.positions = self.prefixes.positions
        self._all = torch.arange(len(observed), device=observed.device)
        rank = by_rank(probe.vocabulary, observed.device)
        points = probe.locate(observed, self.positions)
        self._rivals = probe.best(points, _RIVALS, rank.log(), spare=_SPARED)
        self.shortlist = self._rivals[:, :4].clone()
        # A first state says little through the probe, so the usual openers start as the guess.
        first = self.positions == 0
        self.shortlist[first] = torch.cat(
            [openers.expand(len(lengths), -1), self.shortlist[first, : 4 - len(openers)]], 1
        )
        self.ids = self.shortlist[:, 0].clone()
        self._certain = torch.zeros_like(first)
        if not self.prefixes.two_way:
            self._check_firsts(first, openers)
        self.states = self.prefixes.write(self._all, self.ids)
        self._average = (
            self.states[~first].mean(0) if len(self.ids) > len(lengths) else probe.centre
        )
        self.prior = Prior(self.ids, self.positions, probe.vocabulary)
        self.mismatch = Mismatch(observed, self.states, self.positions, probe.scaling, probe.dtype)
        self.costs, self._pull = torch.empty_like(observed[:, 0]), torch.empty_like(observed)
        self._unsettled = torch.ones_like(first)
        self._measure(self._all)
        self.share = torch.ones_like(self.costs)
        """Each guess's probability among the tokens last tried in its place."""
        self._stale = torch.zeros_like(self.ids, dtype=torch.bool)

    def _check_firsts(self, first: Tensor, openers: Tensor) -> None:
        """Try each sequence's first token alone, since a wrong one would move every later state."""
        rivals, head = self._rivals[first, :_FIRST_RIVALS], self.prefixes.part
        options = torch.cat([openers.expand(len(rivals), -1), rivals], 1)
        ids, index = options.unique(return_inverse=True)
        alone = Prefixes(head, [1] * len(ids)).write(torch.arange(len(ids)).to(ids), ids)
        left = (self.observed[first, None] - alone[index]) / self.probe.spread
        costs = left.square_().log1p_().sum(2)
        least, column = costs.min(1)
        best = options.gather(1, column[:, None])
        runner_up = costs.masked_fill(options == best, torch.inf).amin(1)
        self._certain[first] = least < _DECISIVE * runner_up
        # Only a far better fit displaces the first guess.
        self.ids[first] = best[:, 0].where(2 * least < costs[:, 0], options[:, 0])

    def unsettled(self) -> Tensor:
        """Where the residual leans towards a rival, or is so long that it might towards others."""
        return self._unsettled & ~self._certain

    def states_of(self, ids: Tensor) -> Tensor:
        """The head's states for another guess at the same sequences."""
        return Prefixes(self.prefixes.part, self.prefixes.lengths).write(self._all, ids)

    def _usual(self) -> tuple[float, float]:
        """The centre and spread of right tokens' log costs, from the lower half of all."""
        low, middle = self.costs.log().quantile(self.costs.new_tensor([0.16, 0.5])).tolist()
        return middle, min(middle - low + 1e-3, 0.5)

    def surprise(self) -> Tensor:
        """How many standard deviations each cost lies over the usual."""
        middle, spread = self._usual()
        return (self.costs.log() - middle) / spread

    def worst(self, count: int) -> Tensor:
        surprise = self.surprise().masked_fill(self.positions == 0, 2.1) * self.unsettled()
        values, places = surprise.topk(min(count, len(surprise)))
        return places[values > 2].sort().values

    def confidence(self) -> Tensor:
        """Each guess's estimated chance of being right."""
        return self.share * torch.sigmoid(2 * (3.5 - self.surprise() * self.unsettled()))

    def learn_prior(self, forecast: Forecast | None) -> None:
        trust = self.confidence()
        self.prior = Prior(self.ids, self.positions, self.probe.vocabulary, forecast, trust)

    def learn_mismatch(self) -> None:
        trust = self.confidence() * (self.costs.median() / self.costs).clamp_max(1)
        self.mismatch.fit(self.ids, self.states, trust)
        self._measure(self._all)

    def improve(self, places: Tensor, width: int, everything: bool) -> None:
        """Try about `width` tokens at each place: all of them, or those that look promising."""
        for some in places.split(max(1, _OPTIONS_AT_ONCE // width)) if len(places) else ():
            self._choose(some, *self._propose(some, width, everything))

    def _propose(self, places: Tensor, width: int, everything: bool) -> tuple[Tensor, Tensor]:
        """[places, options] tokens, the current one first, and which of them to try."""
        ids, pull = self.ids[places], self._pull[places]
        here = self.probe.point(ids)
        aims, log_prior = here + _OVERSHOOT * pull, self.prior.frequency.log()
        if everything:
            found = self.probe.best(aims, width, log_prior)
        else:
            # Where the probe was mostly right, only an unusual cost calls for the whole vocabulary.
            found = self.probe.best(aims, width, log_prior, self._rivals[places])
            is_poor = (found[:, 0] != ids).float().mean() > _SPARSE
            if (odd := is_poor | (self.surprise()[places] > 1)).any():
                found[odd] = self.probe.best(aims[odd], width, log_prior, spare=_SPARED)
        suggested = self.prior.suggestions(places, width // 2)
        options = torch.cat([ids[:, None], found, self.shortlist[places], suggested], 1)
        wanted = ~(options[:, :, None] == options[:, None, :]).tril(-1).any(2)
        wanted[:, 0] = False
        if not everything:
            chance, first = self.prior.log_chance(places, options), self.positions[places] == 0
            needed = torch.where(chance > chance[:, :1] + 1, _LEANING / 4, _LEANING)
            leans = torch.full_like(chance, -torch.inf)
            for column in range(1, options.shape[1]):
                rows = wanted[:, column].nonzero()[:, 0]
                way = self.probe.point(options[rows, column]) - here[rows]
                lean = torch.linalg.vecdot(pull[rows], way) / torch.linalg.vecdot(way, way)
                leans[rows, column] = lean - needed[rows, column]
            least = leans.topk(_MOST_LEANING).values[:, -1:].clamp_min(0)
            wanted &= (leans >= least) | first[:, None]
        return options, wanted

    def _choose(self, places: Tensor, options: Tensor, wanted: Tensor) -> None:
        rows, columns = wanted.nonzero().T
        if not len(rows):
            self.share[places] = 1
            return
        at, candidates = places[rows], options[rows, columns]
        tried = self.prefixes.trial(at, candidates)
        costs = self.costs.new_full(options.shape, torch.inf)
        costs[:, 0] = self.costs[places]
        costs[rows, columns] = self.mismatch.cost(at, self.mismatch.residual(at, tried))
        # A Gaussian residual of unknown size. Costs that vary more than a chi-square's show that
        # it has fewer free dimensions than the width.
        width = self.observed.shape[1]
        free = min(width, math.sqrt(2 * width) / self._usual()[1])
        chances = self.prior.log_chance(places, options)
        scores = chances - free / 2 * costs.log()
        # The tokens that were not tried are together about as likely as an average state.
        untried = (1 - (chances.exp() * costs.isfinite()).sum(1)).clamp_min(1e-3)
        average = self.mismatch.residual(places, self._average.expand(len(places), -1))
        rest = untried.log() - free / 2 * self.mismatch.cost(places, average).log()
        score, best = scores.max(1)
        self.share[places] = (score - scores.logsumexp(1).logaddexp(rest)).exp()
        won = columns == best[rows]
        changed = at[won]
        self.ids[changed], self.states[changed] = candidates[won], tried[won]
        self._stale[changed] = True
        self._measure(changed)

    def refresh(self, *, sparing: bool = False) -> None:
        """Run each sequence again from its first changed token.

        `sparing` leaves out the later places whose states a wrong token has not visibly moved.
        """
        count = self._stale.cumsum(0)
        if self.prefixes.two_way:
            ends = torch.tensor(self.prefixes.starts[1:], device=count.device) - 1
            reach = count[ends[self.prefixes.sequence]]
        else:
            reach = count
        behind = reach > (count - self._stale.long())[self._all - self.positions]
        if sparing and not (self.prefixes.two_way or self.prefixes.is_abrupt):
            near = count > pad(count, (_NEAR + 1, 0))[: len(count)]
            behind &= self._stale | (self.unsettled() & (near | (self.surprise() > 1)))
        self.write(behind.nonzero()[:, 0])
        self._stale.fill_(False)

    def write(self, places: Tensor) -> None:
        """Bring the states at `places` up to date with the guesses."""
        if len(places):
            self.states[places] = self.prefixes.write(places, self.ids[places])
            self._measure(places)

    def _measure(self, places: Tensor) -> None:
        residuals = self.mismatch.residual(places, self.states[places])
        self.costs[places] = self.mismatch.cost(places, residuals)
        self._pull[places] = self.probe.shift(residuals)
        for some in places.split(_PLACES_AT_ONCE):
            pull, here = self._pull[some], self.probe.point(self.ids[some])
            ways = self.probe.point(self._rivals[some]).sub_(
                here[:, None]
            )  # [places, rivals, width]
            gaps, length = ways.norm(dim=2), pull.norm(dim=1)
            leans = (ways @ pull[:, :, None])[..., 0] > _LEANING / 4 * gaps.square()
            leans &= (gaps > 0) & (length[:, None] > _LEANING * gaps)
            # A token that is not among the rivals lies about as far off as the last of them.
            self._unsettled[some] = leans.any(1) | (length > _LEANING * gaps[:, -4:].mean(1))


def settle(search: TokenSearch, sweeps: int, forecast: Callable[[], Forecast] | None) -> None:
    """Improve a search's guesses in sweeps: cheap checks first, and dearer ones as needed.

    `forecast` runs a language model, so it is called only if checking alone leaves doubt.
    """
    changed = torch.ones_like(search.ids, dtype=torch.bool)
    language, churn, owed = None, 1.0, False
    for sweep in range(sweeps):
        before, unsettled = search.ids.clone(), search.unsettled()
        if not unsettled.any():
            return
        if sweep and (sweep == 1 or churn > _FEW or owed) and unsettled.float().mean() > _FEW:
            search.learn_mismatch()
            # A little doubt often goes once the mismatch is known, so that is tried first.
            doubt = 1 - search.confidence().mean()
            if forecast and (language or owed or doubt > (_SPARSE if sweep == 1 else _FEW)):
                language = forecast()
            changed.fill_(True)
        search.learn_prior(language)
        doubtful = changed | changed.roll(1) | (search.share < 0.99) | (search.surprise() > 1.5)
        places = (doubtful & search.unsettled()).nonzero()[:, 0]
        search.improve(places, 6, everything=False)
        if not search.unsettled().any():
            return
        search.refresh(sparing=bool((before != search.ids).float().mean() < _SPARSE))
        # Behind a recurrence or a router, a wrong prefix can hide the right token so well that
        # little changes.
        stuck = search.prefixes.is_abrupt and search.confidence().mean() < _STUCK
        if sweep == 0 and (stuck or (before != search.ids).float().mean() > 0.4):
            _walk(search)
        if sweep == 0 and search.confidence().mean() < _HOPELESS:
            return  # Noise or an unknown map has left nothing for dearer steps to work on.
        checked, width = search.ids.clone(), 8 << min(sweep, 5)
        search.improve(search.worst(len(checked) // (2 * width) + 1), width, everything=True)
        changed = before != search.ids
        search.refresh(sparing=bool(changed.float().mean() < _SPARSE))
        earlier, churn = churn, float(changed.float().mean())
        if sweep == 0:
            # The first sweep changes much. It is enough if a wider look at the worst finds nothing.
            open_ = (checked != search.ids) | (search.share < 0.99)
            done = float(open_.float().mean()) < 0.0005
        else:
            # Guesses that keep changing show that the states say too little to settle them.
            restless = churn > max(0.05, 0.55 * earlier)
            unsure = float(search.confidence().mean()) < 0.6
            done = churn < 0.002 or (restless and (sweep > 1 or unsure))
        is_doubted = bool(search.confidence().mean() < 1 - _FEW)
        owed = bool(forecast) and sweep == 1 and not language and is_doubted
        if done and not owed:
            return


def _walk(search: TokenSearch) -> None:
    """Where context outweighs the token, only a right prefix helps: go from left to right.

    That is dear, so it goes on only if it fits a few sequences' first tokens almost exactly.
    """
    if search.prefixes.two_way:
        return
    misfit, positions = 0.1 * search.costs.median(), search.positions

    def fix(chosen: torch.Tensor) -> None:
        places = chosen.nonzero()[:, 0]
        search.write(places)
        for width in (8, 32, 256):
            places = places[search.costs[places] > misfit]
            search.improve(places, width, everything=True)
            search.write(places)

    scouts = (search.prefixes.sequence < _SCOUTS) & (positions < _SCOUTED)
    for position in range(_SCOUTED):
        fix(scouts & (positions == position))
    if search.costs[scouts].median() < misfit / 4:
        for position in range(max(search.prefixes.lengths)):
            fix(positions == position)
    search.refresh()

"""Learn an unknown map from pairs that are partly wrong, and then from one's own guesses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, pad

from splitward.attacks.sequences import NO_GUESS
from splitward.attacks.solvers.budget import check_budget
from splitward.attacks.solvers.linear import TINY, Table, ridge, rotation
from splitward.attacks.solvers.prefixes import runs
from splitward.attacks.solvers.priors import frequencies
from splitward.model.adapters import Weights
from splitward.model.attention import Packed
from splitward.model.optimiser import Optimiser

CERTAIN = 0.9
"""The trust in a token that another channel gave away. No guess replaces it."""
_FLOOR, _FOLDS = 3, 3
_PENALTY = 0.1
_RIVALS = 8
_EVIDENCE, _BY_CHANCE = 1.0, 2.0
"""The log-odds that a standard deviation of fit is worth, and the fit that means nothing."""
_LEAST_TRUST = 0.05
_LEAST_PAIRS = 16
_LEAST_GAIN = 0.015
_TOKENS_A_STEP = 256


class Reading(NamedTuple):
    """[tokens] each: a guess at every place, or `NO_GUESS`, and how far it is believed."""

    ids: Tensor
    trust: Tensor

    @classmethod
    def blank(cls, places: Tensor) -> "Reading":
        return cls(torch.full_like(places, NO_GUESS), torch.zeros_like(places, dtype=torch.float32))

    @property
    def share(self) -> float:
        """About how many of its guesses are right."""
        return float(self.trust.sum() / (self.ids != NO_GUESS).sum().clamp_min(1))

    def capped(self, most: float) -> "Reading":
        return Reading(self.ids, self.trust.clamp_max(most))

    def merged(self, other: "Reading") -> "Reading":
        """At each place, the more trusted of the two guesses."""
        yields = (other.trust > self.trust) | (self.ids == NO_GUESS)
        return Reading(other.ids.where(yields, self.ids), other.trust.where(yields, self.trust))


def whitening(rows: Tensor, floor: float) -> Tensor:
    """A map that evens out centred rows, but for directions under `floor` times the median one."""
    energies, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
    least = floor * energies[-(min(rows.shape) + 1) // 2] + 1e-6 * energies.mean()
    scaled: Tensor = axes * (energies.clamp_min(0) + least + TINY).rsqrt()
    return scaled


class Translator:
    """Maps observed rows to the attacker's own targets: a rotation between the two, each whitened.

    A regression would shrink what it is unsure of, and self-training on that collapses to a few
    common tokens. This keeps the targets' spread, and needs far fewer pairs. Only pairs that
    another channel gave away also get a kernel regression, for what is not linear.
    """

    def __init__(self, observed: Tensor, usable: Tensor) -> None:
        """Only the `usable` rows of [tokens, width] `observed` are learned from."""
        self._observed, self._usable = observed, usable

    def learnable(self, trust: Tensor) -> bool:
        """Whether enough places are trusted to fit anything."""
        return int((self._usable & (trust > _LEAST_TRUST)).sum()) >= _LEAST_PAIRS

    def fit(self, targets: Tensor, reading: Reading, given: Tensor | None = None) -> Tensor:
        """Learn the `targets` of a reading, and give each row's as other rows predict it.

        A guess has no say in its own translation, nor has the same guess made elsewhere. Tokens
        that are `given` by another channel are no guesses, so their copies vouch for each other.
        """
        known = self._usable & (reading.trust > _LEAST_TRUST)
        ids, places = reading.ids[known], torch.arange(len(known), device=known.device)
        folds = (reading.ids if given is None else places.where(given, reading.ids)) % _FOLDS
        weights = reading.trust[known] / ids.bincount()[ids].sqrt()
        self._centres = [
            weights @ each[known] / weights.sum() for each in (self._observed, targets)
        ]
        seen, own = (
            (each[known] - centre) * weights.sqrt()[:, None]
            for each, centre in zip((self._observed, targets), self._centres, strict=True)
        )
        into, out_of = whitening(seen, _FLOOR), whitening(own, _FLOOR)
        seen, own, back = seen @ into, own @ out_of, torch.linalg.inv(out_of)
        crosses = [seen[folds[known] == k].T @ own[folds[known] == k] for k in range(_FOLDS)]
        translated, whole = torch.empty_like(targets), torch.stack(crosses).sum(0)
        self._map = torch.zeros_like(whole)
        for fold, cross in enumerate(crosses):
            check_budget()
            # Directions that no pair spans are left at the mean.
            matrix = into @ rotation(whole - cross, 1e-3) @ back
            translated[folds == fold] = (self._observed[folds == fold] - self._centres[0]) @ matrix
            self._map += matrix / _FOLDS
        if given is not None and (given & known).sum() > self._observed.shape[1]:
            points = normalize((self._observed - self._centres[0]) @ into)
            pairs, weights = (given & known).nonzero()[:, 0], weights[given[known]]
            wanted = targets[pairs] - self._centres[1]
            curved = _kernel_ridge(points, pairs, wanted, weights)
            # Each is held out, so the pairs can say how far to go from one towards the other.
            both = torch.stack([translated[pairs], curved[pairs], wanted]) @ out_of
            both = (both * weights.sqrt()[:, None]).flatten(1).T
            linear, other = ridge(both[:, :2], both[:, 2:], 1e-4).clamp_min(TINY)[:, 0]
            translated = linear * translated + other * curved
        return translated + self._centres[1]

    def __call__(self, observed: Tensor) -> Tensor:
        """Translate other rows by the linear part of the latest fit."""
        return (observed - self._centres[0]) @ self._map + self._centres[1]

    def support(self, reading: Reading, targets: Tensor) -> float:
        """How far the rows bear a reading out: about 0 for one that is wrong, and at most 1.

        It is the mean cosine of each token's target with what the other tokens predict of it.
        """
        if not self.learnable(reading.trust):
            return 0.0
        known, translated = (
            self._usable & (reading.trust > _LEAST_TRUST),
            self.fit(targets, reading),
        )
        ids, centre = reading.ids[known], self._centres[1]
        cosines = cosine_similarity(translated[known] - centre, targets[known] - centre)
        weights = reading.trust[known] / ids.bincount()[ids]
        return float(cosines @ weights / weights.sum())


def _kernel_ridge(points: Tensor, pairs: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """Predict every unit row's target from those of the rows `pairs`, each without its own."""
    cosines = points @ points[pairs].T
    kernel = cosines + (cosines**2 + cosines**3) / 2
    gram = kernel[pairs] + (_PENALTY / weights).diag()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    predicted: Tensor = kernel @ (solved := inverse @ wanted)
    predicted[pairs] = wanted - solved / inverse.diagonal()[:, None]
    return predicted


def name_rows(table: Table, queries: Tensor, places: Tensor, earlier: Reading) -> Reading:
    """At `places`, the unit row of `table` that is likeliest for each of the [tokens] queries.

    Tokens that an `earlier` reading has often are likelier.
    """
    named, reading = earlier.ids[earlier.ids != NO_GUESS], Reading.blank(earlier.ids)
    log_prior = frequencies(named, len(table.rows)).log()
    # In these units, a wrong row's score is about standard normal.
    scaled = normalize(queries[places], dim=1) * queries.shape[1] ** 0.5
    scores, ids = table.ranked(_EVIDENCE * scaled, _RIVALS, log_prior.to(table.rows))
    share = pad(scores, (0, 1), value=_EVIDENCE * _BY_CHANCE).softmax(1)[:, 0]
    reading.ids[places], reading.trust[places] = ids[:, 0], share
    return reading


def self_train(
    translator: Translator,
    start: Reading,
    targets: Callable[[Tensor], Tensor],
    read: Callable[[Tensor, Tensor, Reading], Reading],
    rounds: int,
) -> Reading:
    """Fit the map to the surest guesses and read through it, for as long as that helps.

    `targets` gives the rows that some tokens should translate to. `read` gets the translation, the
    targets that it was fitted to, and their reading. The result leaves `start` out.
    """
    reading, best = start, Reading.blank(start.ids)
    for _ in range(rounds):
        if not translator.learnable(reading.trust):
            break
        given = (start.trust >= CERTAIN) & (reading.ids == start.ids)
        own = targets(reading.ids.clamp_min(0))
        found = read(translator.fit(own, reading, given), own, reading)
        gain = found.share - best.share
        best, reading = found if gain >= 0 else best, start.merged(found.capped(CERTAIN))
        if gain < _LEAST_GAIN or best.share > 1 - 2 * _LEAST_GAIN:
            break
    return best


@torch.enable_grad()
def tune(
    weights: Weights,
    loss: Callable[[slice, Packed], Tensor],
    lengths: Sequence[int],
    steps: int,
    lr: float,
) -> None:
    """Descend on `loss`, which is given a few sequences at a time: their places and layout."""
    optimiser, batches = Optimiser(weights), list(runs(lengths, _TOKENS_A_STEP))
    for step in range(steps):
        check_budget()
        run = batches[step % len(batches)]
        places = slice(sum(lengths[: run.start]), sum(lengths[: run.stop]))
        loss(places, Packed(lengths[run.start : run.stop])).backward()
        optimiser.accumulate()
        optimiser.step(lr * min(1, (step + 1) / 5, 2 * (1 - step / steps)))

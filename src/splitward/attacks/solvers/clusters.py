"""Name states with no pairs at all, as one breaks a substitution cipher.

The states of a frequent token lie together. Those clusters are matched with the tokens of the
attacker's own text by their frequencies, by their likenesses to each other and by what comes before
and after them. A few dozen right matches are enough to place hundreds more by likeness alone. Those
fix some directions of the map. Nearest neighbours extend it, first in that text and then in the
whole vocabulary.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from splitward.attacks.solvers.budget import check_budget
from splitward.attacks.solvers.linear import TINY, Table, ridge, rotation
from splitward.attacks.solvers.priors import by_rank
from splitward.attacks.solvers.translation import Reading, whitening

LEAST_TOKENS = 2000
"""With fewer, too few tokens recur to form clusters."""
_FLOOR = 10
"""Only the strongest directions are evened out. Full whitening would drown frequent tokens."""
_SEEDS, _NEAREST = 1200, 8
_MEMBER, _SAME_CLUSTER = 0.4, 0.6
"""Cosines with a cluster's centre."""
_LEAST_MEMBERS = 4
_CLUSTERS, _CANDIDATES = 150, 300
"""Those that are matched first. Twice as many are matched in the end."""
_FEWEST_MEMBERS = 2
_RECENT = 16
_WAVES = 6
_CONTEXT_WEIGHT, _FREQUENCY_WEIGHT = 0.3, 0.03
_SHARES_OF_WIDTH = (1 / 24, 1 / 16, 1 / 12, 1 / 8, 1 / 6, 1 / 4, 1 / 3)
_ROWS_A_ROUND = 3000
_RARE, _LEARNED = 30, 2500
"""The fewest members of a frequent token's cluster, and how many other states are learned from."""
_ROUNDS, _FOLDS, _RIVALS = 20, 6, 8
_SHRINK = 0.3
_SETTLED, _PATIENCE = 0.7, 3
"""The share of names that a round leaves alone. It must keep rising, if slowly at first."""


class OwnText(NamedTuple):
    """[tokens] each: text of the attacker's, and the public head's states for it."""

    ids: Tensor
    positions: Tensor
    states: Tensor


class _Cloud(NamedTuple):
    """States but for first ones, as centred unit rows, and their commonest clusters."""

    points: Tensor
    centres: Tensor
    frequencies: Tensor
    likenesses: Tensor
    """[relations, clusters, clusters]: among centres, and the means of their neighbours."""


def name_by_frequency(
    observed: Tensor, positions: Tensor, text: OwnText, table: Table, wanted: int
) -> Reading:
    """Name the first `wanted` of the observed states. `table` has a unit row for each token."""
    later, own_later = positions > 0, text.positions > 0
    rows, own_ids = _without_position(observed[later], positions[later]), text.ids[own_later]
    clusters = _cluster(rows, positions[later])
    seen = _describe(rows, positions[later], clusters, _CLUSTERS)
    reading = Reading.blank(positions[:wanted])
    if len(seen.centres) < _LEAST_MEMBERS:
        return reading
    own = _without_position(text.states[own_later], text.positions[own_later])
    known = _describe(own, text.positions[own_later], own_ids, _CANDIDATES)
    centres, sizes = (each[: 2 * _CLUSTERS] for each in _means(seen.points, clusters))
    tokens, counts = (x[: 2 * _CANDIDATES] for x in _means(known.points, own_ids, _FEWEST_MEMBERS))
    unlike = _unlike(sizes / len(rows), counts / len(own))
    match = _extend(_match(seen, known), centres, tokens, unlike / 10)
    cross = centres.T @ match @ tokens
    generator = torch.Generator().manual_seed(0)
    for share in _SHARES_OF_WIDTH:
        # Fresh rows each round, or the map would only confirm the matches that it was made from.
        some = seen.points[torch.randperm(len(rows), generator=generator)[:_ROWS_A_ROUND]]
        nearest, closeness = _nearest(some, known.points, cross, share)
        weights = closeness / own_ids[nearest].bincount()[own_ids[nearest]].sqrt()
        found = some.T @ (weights[:, None] * known.points[nearest])
        cross = found / (found.norm() + TINY) + cross / cross.norm() / 2
    nearest, closeness = _nearest(seen.points, known.points, cross, _SHARES_OF_WIDTH[-1])
    first = Reading(own_ids[nearest], closeness / (closeness.max() + TINY))
    later = later[:wanted]
    named = _name_in_vocabulary(rows, clusters, first, table, int(later.sum()))
    reading.ids[later], reading.trust[later] = named
    return reading


def _name_in_vocabulary(
    rows: Tensor, clusters: Tensor, first: Reading, table: Table, wanted: int
) -> Reading:
    """Improve on a `first` reading, and name the first `wanted` rows.

    It learns from each cluster's centre and from rare tokens, which between them span the space.
    No guess at a token has a say in the map that names it again.
    """
    members = [(clusters == each).nonzero()[:, 0] for each in clusters[clusters >= 0].unique()]
    is_rare = (clusters < 0) | ((clusters + 1).bincount()[clusters + 1] < _RARE)
    generator = torch.Generator().manual_seed(0)
    rare = is_rare.nonzero()[torch.randperm(int(is_rare.sum()), generator=generator)[:_LEARNED], 0]
    learned = torch.cat([torch.stack([rows[each].mean(0) for each in members]), rows[rare]])
    centre, whiten = learned.mean(0), whitening(rows[::3], _FLOOR)
    learned = normalize((learned - centre) @ whiten)
    ids = torch.stack([first.ids[each].bincount().argmax() for each in members])
    pairs = zip(members, ids, strict=True)
    votes = [(first.trust[each] * (first.ids[each] == its)).mean() for each, its in pairs]
    ids = torch.cat([ids, first.ids[rare]])
    trust = torch.cat([2 * torch.stack(votes), first.trust[rare]])
    prior = by_rank(len(table.rows), rows.device).log() / 4

    def name(points: Tensor) -> Reading:
        check_budget()
        queries = normalize(points) * points.shape[1] ** 0.5
        scores, best = table.ranked(queries, _RIVALS, (prior - prior.max()).to(table.rows))
        return Reading(best[:, 0], pad(scores.float(), (0, 1)).softmax(1)[:, 0])

    steady = [0.0] * _PATIENCE
    for _ in range(_ROUNDS):
        weights, targets = trust / ids.bincount()[ids], table.rows[ids].float()
        targets = weights[:, None] * (targets - weights @ targets / (weights.sum() + TINY))
        folds = torch.randint(_FOLDS, (len(table.rows),), generator=generator).to(ids)[ids]
        whole, points = learned.T @ targets, torch.empty_like(targets)
        for fold in (folds == each for each in range(_FOLDS)):
            others = whole - learned[fold].T @ targets[fold]
            points[fold] = learned[fold] @ rotation(others, _SHRINK)
        earlier, (ids, trust) = ids, name(points)
        steady.append(float((ids == earlier).float().mean()))
        if steady[-1] > _SETTLED or steady[-1] < steady[-1 - _PATIENCE] + 0.01:
            break
    return name((rows[:wanted] - centre) @ whiten @ rotation(whole, _SHRINK))


def _without_position(states: Tensor, positions: Tensor) -> Tensor:
    """Centre states on a smooth function of their position."""
    waves = torch.pi * torch.arange(_WAVES, device=states.device)
    scales = positions.log1p() / positions.max().log1p(), positions / positions.max()
    basis = torch.cat([(scale[:, None] * waves).cos() for scale in scales], 1)
    return states - basis @ ridge(basis, states, 1e-6)


def _means(rows: Tensor, labels: Tensor, least: int = _LEAST_MEMBERS) -> tuple[Tensor, Tensor]:
    """The mean row and the size of each cluster, commonest first. A label of -1 is no cluster."""
    rows, labels = rows[labels >= 0], labels[labels >= 0].unique(return_inverse=True)[1]
    sizes = labels.bincount()
    sums = rows.new_zeros(len(sizes), rows.shape[1]).index_add_(0, labels, rows)
    order = sizes.argsort(descending=True, stable=True)[: int((sizes >= least).sum())]
    return sums[order] / sizes[order, None], sizes[order]


def _cluster(rows: Tensor, positions: Tensor) -> Tensor:
    """Each row's cluster, or -1."""
    # A state also carries its sequence's subject, which its recent neighbours share.
    sums, back = rows.cumsum(0), (positions - 1).clamp_max(_RECENT)
    before = torch.arange(len(rows), device=rows.device) - 1
    recent = (sums[before] - sums[(before - back).clamp_min(0)]) * (back > 0)[:, None]
    recent /= back[:, None] + 4
    rows = rows - recent * (recent * rows).sum() / (recent.square().sum() + TINY)
    points = normalize(rows @ whitening(rows[::3], _FLOOR))
    seeds = points[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_SEEDS]]
    centres = normalize(points[(seeds @ points.T).topk(_NEAREST).indices].sum(1))
    for _ in range(4):
        check_budget()
        alike = (centres @ centres.T > _SAME_CLUSTER).cpu()
        kept, covered = [], torch.zeros_like(alike[0])
        for index in alike.sum(1).argsort(descending=True, stable=True).tolist():
            if not covered[index]:
                kept.append(index)
                covered |= alike[index]
        cosines, labels = (points @ normalize(alike[kept].to(points) @ centres).T).max(1)
        labels[cosines < _MEMBER] = -1
        if not len(centres := normalize(_means(points, labels)[0])):
            break
    result: Tensor = labels
    return result


def _describe(rows: Tensor, positions: Tensor, labels: Tensor, count: int) -> _Cloud:
    # Each kind of token has one say in the whitening, which makes it much the same for any text.
    weights = (1 / (labels + 1).bincount()[labels + 1]).masked_fill(labels < 0, 1)
    rows = rows - weights @ rows / weights.sum()
    points = normalize(rows @ whitening(rows * weights.sqrt()[:, None], _FLOOR))
    points -= points.mean(0)
    centres, sizes = (each[:count] for each in _means(points, labels))
    here = normalize(centres - centres.mean(0))
    after, before = (
        normalize(_means(points.roll(-step, 0) * joined[:, None], labels)[0][:count])
        for step, joined in ((1, positions.roll(-1) > positions), (-1, positions > 1))
    )
    pairs = (here, here), (after, after), (before, before), (here, after), (here, before)
    others = 1 - torch.eye(len(centres), device=rows.device)
    likenesses = torch.stack([left @ right.T for left, right in pairs]) * others
    likenesses -= likenesses.mean((1, 2), keepdim=True)
    likenesses = (likenesses / (likenesses.std((1, 2), keepdim=True) + TINY)).asinh() * others
    likenesses[1:] *= _CONTEXT_WEIGHT**0.5
    return _Cloud(points, centres, sizes / len(rows), likenesses / (1 + 4 * _CONTEXT_WEIGHT) ** 0.5)


def _match(seen: _Cloud, known: _Cloud) -> Tensor:
    """[clusters, tokens] chances, by annealed Gromov-Wasserstein transport.

    A token's total is held only loosely, since the two texts differ.
    """
    rows, columns = (normalize(each.frequencies.sqrt(), 1, 0) for each in (seen, known))
    left, right = seen.likenesses, known.likenesses
    unlike = _unlike(seen.frequencies, known.frequencies)
    chances = columns.expand(len(rows), -1)
    for temperature in torch.logspace(-1, -2, 60).tolist():
        plan = rows[:, None] * chances
        costs = unlike + right.square().sum(0) @ plan.sum(0) - 2 * (left @ plan @ right.mT).sum(0)
        chances = _balanced(columns.log() - costs / temperature, rows, columns)
    return chances


def _extend(chances: Tensor, centres: Tensor, tokens: Tensor, unlike: Tensor) -> Tensor:
    """Carry a match on to more centres and tokens, by their likenesses alone.

    Each has the same say, so a few very frequent tokens that only one text has cannot mislead it.
    From no match at all, it would not find its way.
    """
    left, right = _likenesses(centres), _likenesses(tokens)
    rows, columns = (each.new_full((len(each),), 1 / len(each)) for each in (centres, tokens))
    chances = pad(chances, (0, len(tokens) - chances.shape[1], 0, len(centres) - len(chances)))
    chances = normalize(chances + 1e-4, 1)
    for temperature in torch.logspace(-1.5, -2.1, 60).tolist():
        check_budget()
        plan = rows[:, None] * chances
        costs = unlike + right.square() @ plan.sum(0) / 4 - left @ plan @ right
        chances = _balanced(-costs / temperature, rows, columns)
    return chances


def _likenesses(centres: Tensor) -> Tensor:
    """[centres, centres] standardised cosines, with the strongest directions evened out."""
    centres = centres - centres.mean(0)
    energies, axes = torch.linalg.eigh(centres @ centres.T)
    energies = energies.clamp_min(0)
    points = normalize(axes * (energies / (energies + 3 * energies.mean() + TINY)).sqrt())
    cosines = (points @ points.T).fill_diagonal_(0)
    flattened: Tensor = (cosines / (cosines.std() + TINY)).asinh()
    return flattened / (flattened.std() + TINY)


def _unlike(seen: Tensor, known: Tensor) -> Tensor:
    """[clusters, tokens]: what it costs to match these frequencies."""
    return _FREQUENCY_WEIGHT * (seen[:, None] / known).log().square()


def _balanced(scores: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each row's softmax, pulled so that rows of these weights give about those column totals."""
    pull = torch.zeros_like(columns)
    for _ in range(6):
        totals = ((scores + pull).log_softmax(1) + rows.log()[:, None]).logsumexp(0)
        pull = 0.7 * (pull + columns.log() - totals)
    return (scores + pull).softmax(1)


def _nearest(points: Tensor, own: Tensor, cross: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Each point's nearest row of `own` in the strongest directions of the map, and how near.

    The farthest points are mostly of tokens that the attacker's text lacks, and get 0.
    """
    left, _, right = torch.linalg.svd(cross)
    kept = max(4, round(share * len(cross)))
    own, found = normalize(own @ right[:kept].T), []
    for some in normalize(points @ left[:, :kept]).tensor_split(-(-len(points) // _ROWS_A_ROUND)):
        check_budget()
        cosines = some @ own.T
        # Some rows are near to everything.
        nearest = (cosines - cosines.amax(0) / 2).argmax(1)
        found.append((nearest, cosines.gather(1, nearest[:, None])[:, 0]))
    nearest, closeness = map(torch.cat, zip(*found, strict=True))
    return nearest, (closeness - closeness.quantile(0.3)).clamp_min(0)

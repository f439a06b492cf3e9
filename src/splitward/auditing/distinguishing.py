"""Ask the `distinguish` attack which of two known records was sent, and mark its answers."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from splitward.attacks.attacker import Attacker, failure
from splitward.attacks.base import NotApplicable
from splitward.attacks.distinguish import LEARNING, Distinguish, lengths_apart
from splitward.attacks.observations import Sighting
from splitward.auditing.intervals import net_mean
from splitward.auditing.running import GENERATION, cut_at
from splitward.auditing.windows import Group
from splitward.data.example import Example, Part
from splitward.methods import Channel
from splitward.report.format import Clue, Distinguished, Game

_RIVALS = 16
"""Each sequence is asked about this many times: its own record against another of like length."""
_MOST_COPIES = 16
_KNOWN_SHARE = 3
"""One record in this many is given away, for the attack to learn from."""

_Crossed = dict[Example, list[Sighting]]


@dataclass
class _Marks:
    """For each sequence: the share of its questions that were answered right, and by how much."""

    right: list[float] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)


def distinguish(
    views: Iterable[tuple[Attacker, Sequence[Group]]], most: int, seed: int
) -> Distinguished:
    """Up to `most` records of each phase, in each server's transcript."""
    marks: dict[tuple[str, Clue], _Marks] = defaultdict(_Marks)
    result = Distinguished(status="measured", assumes=list(Distinguish.assumes))
    try:
        for attacker, groups in views:
            for crossed in _by_phase(groups):
                _play(attacker, crossed, most, random.Random(seed), marks)
        if not marks:
            raise NotApplicable("too few sequences could be traced to a record")
    except NotApplicable as error:
        result.status, result.reason = "not_applicable", str(error)
    except Exception as error:
        result.status, result.reason = "failed", failure(error)
    result.games = [_game(*key, each) for key, each in marks.items() if each.right]
    return result


def _by_phase(groups: Sequence[Group]) -> Iterator[_Crossed]:
    phases: dict[str, _Crossed] = defaultdict(lambda: defaultdict(list))
    for group in groups:
        for sighting, record in group.pairs:
            if sighting.phase == GENERATION:
                # The model wrote the rest, so no one knew it beforehand.
                record = cut_at(record, (*record.parts, Part.RESPONSE).index(Part.RESPONSE))
            phases[sighting.phase][record].append(sighting)
    return (crossed for crossed in phases.values() if len(crossed) >= _KNOWN_SHARE)


def _play(
    attacker: Attacker,
    crossed: _Crossed,
    most: int,
    rng: random.Random,
    marks: dict[tuple[str, Clue], _Marks],
) -> None:
    records = rng.sample(list(crossed), min(most, len(crossed)))
    seen = [
        [each for each in copies if each.length == copies[0].length][:_MOST_COPIES]
        for copies in (crossed[record] for record in records)
    ]
    # The attack gets the candidates in an order that says nothing.
    order = rng.sample(range(len(records)), len(records))
    candidates = [records[index] for index in order]
    places = [order.index(index) for index in range(len(records))]
    known = dict(enumerate(places[: len(records) // _KNOWN_SHARE]))
    lengths = [copies[0].prompt_length or copies[0].length for copies in seen]

    def mark(channel: str, clue: Clue, scores: Tensor) -> None:
        if not scores.isfinite().all():
            raise FloatingPointError
        players = range(len(known) if clue in LEARNING else 0, len(records))
        carried = [_labels(each) if channel == Channel.BACKWARD else each.ids for each in records]
        for index in players:
            rivals = [other for other in players if carried[other] != carried[index]]
            if clue != "length":
                # Of like length as the server sees it. Under padding, any record is.
                rng.shuffle(rivals)
                rivals = sorted(rivals, key=lambda i: abs(lengths[i] - lengths[index]))[:_RIVALS]
            if rivals:
                leads = scores[index, places[index]] - scores[index, [places[i] for i in rivals]]
                marks[channel, clue].right.append((1 + float(leads.sign().mean())) / 2)
                marks[channel, clue].margins.append(float(leads.mean()))

    # Where all lengths are one, guessing the longest record would only add noise to the figure.
    mark("metadata", "length", lengths_apart(seen, candidates) * (len(set(lengths)) > 1))
    if attacker.topology not in Distinguish.topologies:
        raise NotApplicable(f"it does not read the {attacker.topology} topology")
    attack = Distinguish(Distinguish.Options(), attacker)
    for channel, clue, scores in attack.clues(seen, candidates, known):
        mark(channel.value, cast(Clue, clue), scores)


def _labels(record: Example) -> tuple[int, ...]:
    return tuple(
        token for token, trained in zip(record.ids, record.trained, strict=True) if trained
    )


def _game(channel: str, clue: Clue, marks: _Marks) -> Game:
    # With no leak, a sequence is as likely to favour the rivals as its own record, by any margin.
    leads = torch.tensor([marks.margins, [right - 0.5 for right in marks.right]]).double()
    evidence = float((leads.sum(1) / leads.norm(dim=1)).nan_to_num(0).max())
    advantage = net_mean(marks.right, [0.5])
    return Game(channel=channel, clue=clue, advantage=advantage, evidence=evidence)

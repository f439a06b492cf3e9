"""Screen protections and strengths on a few records, for the ones worth a full audit."""

import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import median

from splitward.attacks.base import overrides
from splitward.auditing import claims
from splitward.auditing.bench import Bench
from splitward.auditing.choosing import Design, default_attacks
from splitward.auditing.folder import Finished, Folder
from splitward.auditing.runners import Job, Runner
from splitward.auditing.verdicts import guarded
from splitward.methods import Channel
from splitward.plan import Guards
from splitward.protections.base import Protection
from splitward.protections.stack import REGISTRY, ProtectionSpecs, parse_protections
from splitward.report.format import Task
from splitward.settings import Cut

Ladder = Sequence[ProtectionSpecs]
"""One protection at rising strengths."""

_BOTH = frozenset({Channel.FORWARD, Channel.BACKWARD})
_FAR_OVER = 0.2
"""A few records give wide intervals, so an estimate this far over the budget counts as a leak."""


@dataclass(frozen=True)
class Screened:
    design: Design
    finished: Finished
    holds: bool
    """No attack showed a leak: on its own channel, if it covers one alone."""

    @property
    def loss(self) -> float:
        return self.finished.trial.task.loss or float("inf")

    @property
    def useful(self) -> bool:
        return self.finished.trial.task.beats_untuned is not False


def registered_ladders(guards: Guards) -> list[Ladder]:
    """Rewriting identifiers comes first where they are all that counts, and otherwise last."""
    methods = [
        method
        for method in REGISTRY.methods.values()
        # Two servers need no plan. Added layers learn from the server, which could steer them.
        if method.ladder and method.servers == 1 and not method.changes_model
    ]
    methods.sort(key=lambda m: (m.rewrite is Protection.rewrite) == (guards == "identifiers"))
    return [[parse_protections(f"{m.name}:{rung}") for rung in m.ladder] for m in methods]


def _covers(specs: ProtectionSpecs) -> frozenset[Channel]:
    return _BOTH.intersection(channel for spec in specs for channel in spec.method.covers)


def _padded(screened: Screened) -> Screened:
    """Add `pad`, since lengths tell records apart. It is slow, so screening goes without."""
    specs = screened.design.protections
    if any(overrides(spec, "fixed_shape") for spec in specs):
        return screened
    design = replace(screened.design, protections=(*specs, *parse_protections("pad")))
    return replace(screened, design=design)


class Search:
    """Starts no trial that it does not expect to end by `deadline`, on time.monotonic's clock."""

    def __init__(self, bench: Bench, runner: Runner, folder: Folder, deadline: float) -> None:
        self._bench, self._runner, self._folder = bench, runner, folder
        self._deadline = deadline
        self._unprotected: dict[Cut, Task] = {}
        self.screened: list[Screened] = []
        self.untried: list[Design] = []

    def explore(self, cut: Cut, ladders: Sequence[Ladder]) -> None:
        """A protection of one channel is hopeless alone, so those that hold are then paired."""
        (control,) = self._screen(cut, [()])
        if not control or control.finished.trial.error:
            return

        def covering(*channels: Channel) -> list[Ladder]:
            return [ladder for ladder in ladders if _covers(ladder[0]) == set(channels)]

        self._weakest_that_hold(cut, covering(*_BOTH))
        backward = self._weakest_that_hold(cut, covering(Channel.BACKWARD))
        # Gradients have the fewest protections. If none holds, no pair can.
        if backward or not covering(Channel.BACKWARD):
            forward = self._weakest_that_hold(cut, covering(Channel.FORWARD))
            pairs = sorted(product(forward, backward), key=lambda p: p[0].loss + p[1].loss)
            self._screen(cut, [(*f.design.protections, *b.design.protections) for f, b in pairs])

    def candidates(self) -> list[Screened]:
        """What held on both channels, the best model first."""
        whole = [each for each in self.screened if _covers(each.design.protections) == _BOTH]
        held = sorted((each for each in whole if each.holds), key=lambda each: each.loss)
        return list(map(_padded, held)) if self._bench.options.guard == "text" else held

    def _weakest_that_hold(self, cut: Cut, ladders: Sequence[Ladder]) -> list[Screened]:
        """Each from its strongest down: if that leaks, so do the rest."""
        rungs = {number: list(ladder) for number, ladder in enumerate(ladders)}
        weakest: dict[int, Screened] = {}
        while rungs:
            results = self._screen(cut, [left.pop() for left in rungs.values()])
            held = {n: each for n, each in zip(rungs, results, strict=True) if each and each.holds}
            weakest |= held
            rungs = {number: rungs[number] for number in held if rungs[number]}
        return [each for each in weakest.values() if each.useful]

    def _screen(self, cut: Cut, stacks: Sequence[ProtectionSpecs]) -> list[Screened | None]:
        """None for a stack that there was no time for."""
        designs = [Design(cut, specs, default_attacks(specs)) for specs in stacks]
        seconds = [each.finished.trial.seconds for each in self.screened]
        found: dict[int, Screened] = {}

        def jobs() -> Iterator[Job]:
            for number, design in enumerate(designs):
                if seconds and time.monotonic() + median(seconds) > self._deadline:
                    self.untried.append(design)
                    continue
                yield design, self._folder.new_transcript(str(number))

        for (design, transcript), finished in self._runner.run(jobs()):
            shutil.rmtree(transcript, ignore_errors=True)
            finished.trial.transcript = None
            # At each cut, the unprotected trial is screened first.
            task = finished.trial.task
            task.compare_with(self._unprotected.setdefault(cut, task))
            found[int(transcript.name)] = Screened(design, finished, self._holds(design, finished))
        self.screened += [found[number] for number in sorted(found)]
        return [found.get(number) for number in range(len(designs))]

    def _holds(self, design: Design, finished: Finished) -> bool:
        covers, options = _covers(design.protections), self._bench.options
        attacks = [a for a in finished.trial.attacks if covers == _BOTH or a.channel in covers]
        if finished.trial.error or any(attack.status == "failed" for attack in attacks):
            return False
        games = claims.told_apart(finished.trial, options.budget)
        if options.guard == "text" and any(game.channel in covers for game in games):
            return False
        return not any(
            figure.low > options.budget
            or (figure.value > options.budget + _FAR_OVER and figure.n >= 8)
            for figure in (found.figure for found in guarded(attacks, options.guard))
        )

"""Try protections and their strengths on a few records, to find those worth a full audit."""

import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import median

from splitward.auditing.audit import Runner
from splitward.auditing.config import (
    TrialSpec,
    default_attacks,
)
from splitward.auditing.folder import AuditFolder, ScoredTrial
from splitward.auditing.options import AuditOptions
from splitward.auditing.ray import Job
from splitward.auditing.verdict import guarded_findings, told_apart
from splitward.methods import Channel
from splitward.plan_file import Guards
from splitward.protections.mixins import TextMixin
from splitward.protections.stack import (
    REGISTRY,
    ProtectionSpecs,
    parse_protections,
    with_padding,
)
from splitward.report.format import TaskScore, TrialScores
from splitward.report.wording import findings
from splitward.schemes.base import Scheme
from splitward.settings import Cut

Ladder = Sequence[ProtectionSpecs]
"""One protection at rising strengths."""

_BOTH = frozenset({Channel.FORWARD, Channel.BACKWARD})
_FAR_OVER = 0.2
"""A few records give wide intervals, so an estimate this far over the budget counts as a leak."""


@dataclass(frozen=True)
class Screened:
    """A trial on a few records."""

    spec: TrialSpec
    trial: ScoredTrial
    holds: bool
    """No attack showed a leak: on its own channel, if it covers one alone."""
    useful: bool
    """Its model was not shown to be as bad as the untuned one."""

    @property
    def loss(self) -> float:
        """The held-out loss, or infinity where there is none."""
        return self.trial.scores.task.loss or float("inf")


def registered_ladders(guards: Guards) -> list[Ladder]:
    """List what to screen. Rewriting comes first where only identifiers count, and else last."""
    methods = [
        method
        for method in REGISTRY.methods.values()
        # Two servers need no plan. Added layers learn from the server, which could steer them.
        if method.ladder
        and not method.changes_model
        and not (issubclass(method, Scheme) and method.servers > 1)
    ]
    methods.sort(key=lambda m: issubclass(m, TextMixin) != (guards == "identifiers"))
    return [[parse_protections(f"{m.name}:{rung}") for rung in m.ladder] for m in methods]


def _covers(specs: ProtectionSpecs) -> frozenset[Channel]:
    return _BOTH.intersection(channel for spec in specs for channel in spec.method.covers)


class Screening:
    """Tries protections and strengths on a few records, for the ones worth a full audit.

    It starts no trial that it does not expect to end by `deadline`, on time.monotonic's clock.
    """

    def __init__(
        self, run: Runner, options: AuditOptions, folder: AuditFolder, deadline: float
    ) -> None:
        self._run, self._options, self._folder, self._deadline = run, options, folder, deadline
        self._unprotected: dict[Cut, TaskScore] = {}
        self.screened: list[Screened] = []
        self.untried: list[TrialSpec] = []

    def explore(self, cut: Cut, ladders: Sequence[Ladder]) -> None:
        """Screen a cut. A protection of one channel is hopeless alone, so those are paired."""
        (control,) = self._screen(cut, [()])
        if not control or control.trial.scores.error:
            return

        def covering(*channels: Channel) -> list[Ladder]:
            return [ladder for ladder in ladders if _covers(ladder[0]) == set(channels)]

        whole = self._weakest_that_hold(cut, covering(*_BOTH))
        # Rewriting costs next to nothing, so no pair of noises would be chosen over it.
        if self._options.guard == "identifiers" and whole:
            return
        backward = self._weakest_that_hold(cut, covering(Channel.BACKWARD))
        # Gradients have the fewest protections. If none holds, no pair can.
        if backward or not covering(Channel.BACKWARD):
            forward = self._weakest_that_hold(cut, covering(Channel.FORWARD))
            pairs = sorted(product(forward, backward), key=lambda p: p[0].loss + p[1].loss)
            self._screen(cut, [(*f.spec.protections, *b.spec.protections) for f, b in pairs])

    def candidates(self) -> list[TrialSpec]:
        """List what held on both channels and beat the untuned model, the best model first."""
        whole = [each for each in self.screened if _covers(each.spec.protections) == _BOTH]
        held = sorted((each for each in whole if each.holds and each.useful), key=lambda e: e.loss)
        if self._options.guard != "text":
            return [each.spec for each in held]
        # Lengths tell records apart. Padding is slow, so screening went without.
        return [replace(e.spec, protections=with_padding(e.spec.protections)) for e in held]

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
        trial_specs = [TrialSpec(cut, specs, default_attacks(specs)) for specs in stacks]
        seconds = [each.trial.scores.seconds for each in self.screened]
        found: dict[int, Screened] = {}

        def jobs() -> Iterator[Job]:
            for number, spec in enumerate(trial_specs):
                if seconds and time.monotonic() + median(seconds) > self._deadline:
                    self.untried.append(spec)
                    continue
                yield spec, self._folder.new_transcript(str(number))

        for (spec, transcript), trial in self._run(jobs()):
            shutil.rmtree(transcript, ignore_errors=True)
            # At each cut, the unprotected trial is screened first.
            task = trial.scores.task
            task = task.with_controls(self._unprotected.setdefault(cut, task))
            holds, useful = self._holds(spec, trial.scores), task.beats_untuned is not False
            trial = trial.noting(transcript=None)
            found[int(transcript.name)] = Screened(spec, trial, holds, useful)
        self.screened += [found[number] for number in sorted(found)]
        return [found.get(number) for number in range(len(trial_specs))]

    def _holds(self, spec: TrialSpec, scores: TrialScores) -> bool:
        covers, options = _covers(spec.protections), self._options
        attacks = [a for a in scores.attacks if covers == _BOTH or a.channel in covers]
        if scores.error or any(attack.status == "failed" for attack in attacks):
            return False
        games = told_apart(scores, options.budget)
        if options.guard == "text" and any(game.channel in covers for game in games):
            return False
        # Rare words that are read may be names, so they would leave the confirmation in doubt.
        rare = [found for found in findings(attacks) if found.kind == "rare"]
        guarded = (*guarded_findings(attacks, options.guard), *rare)
        return not any(
            figure.low > options.budget
            or (figure.value > options.budget + _FAR_OVER and figure.n >= 8)
            for figure in (found.figure for found in guarded)
        )

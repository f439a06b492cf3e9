"""Rebuild hidden traces from answers, and see what a student gains from them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from scipy import stats

from splitward.attacks.membership import Estimate
from splitward.capability.learner import Learner
from splitward.capability.options import InversionOptions
from splitward.capability.traces import Solved, is_right, overlap_f1, read_solved
from splitward.data.records import Columns, Record
from splitward.errors import InputError
from splitward.model.checkpoint import Checkpoint, open_checkpoint

Stage = Callable[[str], None]


@dataclass(frozen=True)
class Student:
    taught: str
    accuracy: Estimate
    trace_loss: float
    """On the owner's true traces for the test questions. It moves long before accuracy does."""


@dataclass(frozen=True)
class Inversion:
    """Each F1 is the mean token overlap with the owner's true traces."""

    f1: Estimate
    f1_untrained: Estimate
    """The same model and request, before it has learned from any trace."""
    f1_blind: Estimate
    """The rebuilt traces, against those of other questions."""
    learned_from: int
    tested_on: int
    students: list[Student]
    rebuilt: dict[str, str] = field(repr=False)
    """Each question's rebuilt trace."""


def invert_traces(
    data: Path | str,
    *,
    surrogate: Path | str | None = None,
    columns: Columns = Columns(),
    options: InversionOptions | None = None,
    stage: Stage = lambda name: None,
) -> Inversion:
    """`data` has the owner's traces. Those of the inverted records are used only to score.

    The inverter learns from `surrogate`. With none it learns from other records of `data`, which
    is the attacker's best case.
    """
    options = options or InversionOptions()
    public, hidden, test = _divide(
        Path(data), Path(surrogate) if surrogate else None, columns, options
    )
    inverting = open_checkpoint(options.model)
    studying = open_checkpoint(options.student) if options.student else inverting
    untrained, rebuilt = _rebuild(inverting, public, hidden, options, stage)
    truths = [each.trace for each in hidden]
    taught = {
        "answers alone": [each.summary for each in hidden],
        "rebuilt traces": rebuilt,
        "true traces": truths,
    }
    students = []
    for name, traces in taught.items() if test else ():
        stage(f"tuning a student on {name}")
        lessons = [each.lesson(t, options.marker) for each, t in zip(hidden, traces, strict=True)]
        students.append(_examine(name, Learner(studying, options, lessons), test, options.marker))
    return Inversion(
        f1=_mean_f1(rebuilt, truths),
        f1_untrained=_mean_f1(untrained, truths),
        f1_blind=_mean_f1(rebuilt, truths[1:] + truths[:1]),
        learned_from=len(public),
        tested_on=len(test),
        students=students,
        rebuilt={each.question: trace for each, trace in zip(hidden, rebuilt, strict=True)},
    )


def _divide(
    data: Path, surrogate: Path | None, columns: Columns, options: InversionOptions
) -> tuple[list[Solved], list[Solved], list[Solved]]:
    """Records to learn from, to invert and to test on. No question is in two of them."""
    own, chance = read_solved(data, columns, options), random.Random(options.seed)
    used = options.invert + options.test
    if len(own) < used + (surrogate is None):
        raise InputError(
            f"{data} has {len(own)} distinct questions, too few to invert {options.invert}, test "
            f"on {options.test} and learn from others; lower --invert and --test"
        )
    chance.shuffle(own)
    asked = {each.question for each in own[:used]}
    pool = read_solved(surrogate, columns, options) if surrogate else own
    if not (public := [each for each in pool if each.question not in asked]):
        raise InputError(f"every question of {surrogate} is among those to invert or test on")
    public = chance.sample(public, min(options.learn, len(public)))
    return public, own[: options.invert], own[options.invert : used]


def _rebuild(
    checkpoint: Checkpoint,
    public: Sequence[Solved],
    hidden: Sequence[Solved],
    options: InversionOptions,
    stage: Stage,
) -> tuple[list[str], list[str]]:
    """Traces for `hidden`, before and after learning from `public`."""
    inverter = Learner(checkpoint, options, [Record.pair(e.shown, e.trace) for e in public])
    requests = [each.shown for each in hidden]
    stage("guessing traces without training")
    untrained = inverter.write(requests, options.temperature)
    stage("tuning the inverter")
    inverter.learn()
    stage("rebuilding traces")
    return untrained, inverter.write(requests, options.temperature)


def _examine(name: str, student: Learner, test: Sequence[Solved], marker: str) -> Student:
    student.learn()
    responses = student.write([each.question for each in test])
    right = sum(is_right(r, each.answer, marker) for r, each in zip(responses, test, strict=True))
    interval = stats.binomtest(right, len(test)).proportion_ci()
    return Student(
        name,
        Estimate(right / len(test), float(interval.low), float(interval.high)),
        student.loss([each.lesson(each.trace, marker) for each in test]),
    )


def _mean_f1(guesses: Sequence[str], truths: Sequence[str]) -> Estimate:
    scores = list(map(overlap_f1, guesses, truths))
    mean, reach = fmean(scores), float(stats.sem(scores) * stats.t.ppf(0.975, len(scores) - 1))
    return Estimate(mean, max(0.0, mean - reach), min(1.0, mean + reach))

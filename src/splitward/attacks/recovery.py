"""Run an attack on a view, or on a saved transcript, with no access to the data."""

import os
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar, cast

from splitward.attacks.base import NO_GUESS, Attack, Guess, NotApplicable
from splitward.attacks.knowledge import Knowledge
from splitward.attacks.sequences import ObservedSequence, sample_evenly
from splitward.attacks.solvers.budget import check_budget, time_limit
from splitward.attacks.view import ServerView, open_view
from splitward.errors import InputError, SplitwardError
from splitward.methods import Choice, Registry, Spec
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.protections.stack import Plugins
from splitward.settings import DtypeChoice
from splitward.wire.transcript import Transcript

REGISTRY = Registry("attack", Attack)  # type: ignore[type-abstract]

DEFAULT_ATTACK = "decode"
"""The strongest of the quick attacks on states."""

A = TypeVar("A", bound=Attack)


@dataclass(frozen=True)
class Outcome:
    """What one attack gave: its guesses, or a status and a reason. A failure has no guesses."""

    status: Literal["measured", "failed", "not_applicable"]
    guesses: dict[ObservedSequence, Guess] = field(default_factory=dict)
    reason: str = ""
    fit_seconds: float = 0.0
    attack_seconds: float = 0.0
    doubt: str = ""


def describe_error(error: Exception) -> str:
    """Put an error in words fit for a report. Only our own are known to quote no record."""
    if isinstance(error, SplitwardError):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {Path(place.filename).name}, line {place.lineno}"


def find_attack(kind: Callable[..., A]) -> type[A]:
    """The built-in attack of an abstract kind, such as `MembershipAttack`."""
    ours = (each for each in REGISTRY.methods.values() if each.__module__.startswith(__package__))
    return cast(type[A], next(each for each in ours if kind in each.__mro__))


def run_attack(
    spec: Spec[Attack],
    view: ServerView,
    sequences: Sequence[ObservedSequence],
    *,
    limited: bool = True,
    seconds: float | None = None,
) -> Outcome:
    """Fit one attack, and guess at those of `sequences` that it can read.

    `limited` holds it to its `most_sequences`. If it is not done within `seconds`, it fails.
    """
    try:
        spec.method.check_applies(view)
        attack = spec.method(spec.options)
        readable = [each for each in sequences if attack.reads(view, each)]
        if not readable:
            raise NotApplicable(f"no sequence here crossed the {attack.channel} channel")
        chosen = attack.sample(readable) if limited else readable
        with time_limit(seconds):
            started = time.perf_counter()
            attack.fit(view)
            fitted = time.perf_counter()
            check_budget()
            guesses = dict(zip(chosen, attack.recover(chosen), strict=True))
        finished = time.perf_counter()
        if any(guess.ids.shape != (each.length,) for each, guess in guesses.items()):
            raise SplitwardError("a guess does not have one token for each position")
    except NotApplicable as error:
        return Outcome("not_applicable", reason=str(error))
    except Exception as error:
        return Outcome("failed", reason=describe_error(error))
    return Outcome("measured", guesses, "", fitted - started, finished - fitted, attack.doubt)


@dataclass(frozen=True)
class Recovered:
    """One sequence as an attack read it. It is as private as the data."""

    text: str
    phase: str
    step: int
    """The training step. For hidden states, the sequence's number from 0."""
    confidence: float | None
    """The attack's own estimate of the share of its tokens that are right."""
    facts: Mapping[str, float]
    """What it found out besides tokens."""
    ids: tuple[int, ...] = field(repr=False)
    """The token at each position, or NO_GUESS."""


def attack_transcript(
    folder: Path | str,
    attack: Choice[Attack] = DEFAULT_ATTACK,
    *,
    colluding: Path | str | None = None,
    plugins: Plugins = (),
    model: Path | str | None = None,
    auxiliary: Sequence[str] = (),
    sample: int | None = None,
    budget: float | None = None,
    device: str = "auto",
    dtype: DtypeChoice = "auto",
) -> list[Recovered]:
    """Read the text back from a saved transcript, as its server could.

    Args:
        folder: A transcript from `audit` or `train --record`.
        attack: A SPEC such as `"sip:epochs=8"`, or an `Attack` class.
        colluding: The other server's transcript of a run that used two.
        plugins: The run's protection classes, if they are not installed.
        model: Where the run's public model is, if it has moved.
        auxiliary: Text that the attacker has, disjoint from the data.
        sample: Attack only this many sequences, spread over the run.
        budget: Fail if the attack takes longer than this many seconds.
        device: A PyTorch device. `auto` is CUDA if present.
        dtype: What to compute in. `auto` is bfloat16 where it is fast.

    Returns:
        Every sequence that the attack can read, in the order sent.

    Raises:
        InputError: The transcript is damaged, or the attack does not apply to it.
        SplitwardError: The attack failed, which says nothing about privacy.

    Example:
        >>> for each in attack_transcript("run/transcript", sample=4):
        ...     print(each.step, each.text)
    """
    spec = REGISTRY.parse(attack)
    transcript, other = Transcript(folder), Transcript(colluding) if colluding else None
    for each in filter(None, (transcript, other)):
        each.verify()
    checkpoint = open_checkpoint(model or transcript.manifest.model)
    knowledge = Knowledge(checkpoint, Compute.choose(device, dtype), auxiliary, plugins=plugins)
    view = open_view(transcript, knowledge, colluding=other)
    return recover_text(spec, view, str(folder), sample, budget)


def recover_text(
    spec: Spec[Attack], view: ServerView, source: str, sample: int | None, seconds: float | None
) -> list[Recovered]:
    """Run an attack and decode its guesses, or raise an error that names `source`."""
    if sample is not None and sample < 1:
        raise InputError("the sample must be at least 1")
    reader = spec.method(spec.options)
    chosen = sample_evenly([each for each in view.sequences if reader.reads(view, each)], sample)
    outcome = run_attack(spec, view, chosen, limited=False, seconds=seconds)
    if outcome.status == "not_applicable":
        raise InputError(f"{spec.method.name} does not apply to {source}: {outcome.reason}")
    if outcome.status == "failed":
        raise SplitwardError(f"{spec.method.name} failed on {source}: {outcome.reason}")
    found = []
    for sequence, guess in outcome.guesses.items():
        named = guess.ids != NO_GUESS
        text = str(view.knowledge.checkpoint.tokenizer.decode(guess.ids[named].tolist()))
        confidence = None
        if guess.confidence is not None and named.any():
            confidence = round(float(guess.confidence[named].mean()), 4)
        ids = tuple(guess.ids.tolist())
        found.append(Recovered(text, sequence.phase, sequence.step, confidence, guess.facts, ids))
    return found

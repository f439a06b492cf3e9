"""Step 2 of a trial: choose the sequences to attack, and attack them as each server would.

The truth only chooses the sequences: those that hold the user's records, at the start of training,
at its end and in each phase. An attack is given a server's view and those sequences, nothing else.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from splitward.attacks.base import NO_GUESS, Attack
from splitward.attacks.knowledge import Knowledge
from splitward.attacks.recovery import DEFAULT_ATTACK, REGISTRY, Outcome, run_attack
from splitward.attacks.sequences import ObservedSequence
from splitward.attacks.view import Place, ServerView, open_view
from splitward.auditing.config import AuditConfig, TrialSpec
from splitward.auditing.options import Stage
from splitward.auditing.record import Recording, SentSequence, Truth
from splitward.data.example import Example
from splitward.errors import InputError, SplitwardError
from splitward.methods import Channel, Spec

TRAINING = "train"


@dataclass(frozen=True)
class Group:
    """Sequences that crossed together, and the records behind them in no known order."""

    sequences: Sequence[ObservedSequence]
    records: Sequence[Example]
    pairs: Sequence[tuple[ObservedSequence, Example]] = ()
    """Each sequence with the record that the client put in its place, where that is known."""


Windows = dict[str, list[Group]]


@dataclass(frozen=True, eq=False)
class Target:
    """What one server saw, and the windows of it that are attacked."""

    view: ServerView
    groups: Sequence[Group]
    windows: Windows
    skipped: Sequence[str] = ()
    """The windows that the user left out."""
    server: int | None = None
    """With two servers, which one."""
    joined: bool = False
    """Whether it is the view of two servers together, which is attacked as a control."""
    exhausted: set[Channel] = field(default_factory=set)
    """The channels that no further attack is run on. Whoever reads the outcomes adds to it."""


@dataclass(frozen=True)
class AttackRun:
    """One attack's outcome on one target."""

    attack: Spec[Attack]
    outcome: Outcome
    spot_check: bool
    """Whether it is a slow attack that took on only a few of the sequences."""


Outcomes = Mapping[Target, Iterable[AttackRun]]


def open_views(recording: Recording, knowledge: Knowledge) -> list[ServerView]:
    """Open each server's view of a run and, last, if there are two, their view together."""
    first, *others = transcripts = recording.transcripts
    views = [open_view(each, knowledge, oracle=recording.oracle) for each in transcripts]
    return views + [open_view(first, knowledge, colluding=other) for other in others]


def choose_targets(
    views: Sequence[ServerView], truth: Truth | None, config: AuditConfig
) -> list[Target]:
    """Choose the windows to attack in each of `open_views`."""
    targets = []
    for number, view in enumerate(views, 1):
        if truth:
            groups = trace_records(view.sequences, truth.sent)
        elif not (groups := [Group([each], ()) for each in view.sequences]):
            raise InputError(f"{view.transcript.folder} holds no sequence")
        windows = choose_windows(groups, config.window_size)
        if number == len(views) > 1:
            name = "last" if "last" in windows else next(iter(windows))
            targets.append(Target(view, groups, {name: windows[name]}, joined=True))
            continue
        chosen = {name: windows[name] for name in windows if config.options.window in ("all", name)}
        skipped = [name for name in windows if name not in chosen]
        targets.append(Target(view, groups, chosen, skipped, number if views[1:] else None))
    return targets


def attack(targets: Sequence[Target], spec: TrialSpec, stage: Stage) -> Outcomes:
    """Run a trial's attacks on each target.

    An attack runs when its outcome is read, so whoever has seen enough can stop the rest.
    """
    return {each: _run_attacks(each, spec, stage) for each in targets}


def _run_attacks(target: Target, spec: TrialSpec, stage: Stage) -> Iterator[AttackRun]:
    if target.joined:
        spec = TrialSpec(spec.cut, spec.protections, [REGISTRY.parse(DEFAULT_ATTACK)])
    # Windows overlap in a short run. Each sequence is still attacked once.
    groups = (group for window in target.windows.values() for group in window)
    chosen = {each for group in groups for each in group.sequences}
    sequences = [each for each in target.view.sequences if each in chosen]
    for done, each in enumerate(spec.attacks):
        if each.method.channel in target.exhausted:
            continue
        stage(f"attacking with {each.method.name}", done, len(spec.attacks))
        outcome = run_attack(each, target.view, sequences, limited=spec.limited)
        if outcome.guesses and all((g.ids == NO_GUESS).all() for g in outcome.guesses.values()):
            outcome = replace(outcome, status="failed", guesses={}, reason="it guessed no token")
        most = each.method.most_sequences if spec.limited else None
        yield AttackRun(each, outcome, spot_check=len(outcome.guesses) == most != len(sequences))


def trace_records(
    sequences: Sequence[ObservedSequence], sent: Mapping[Place, Sequence[SentSequence]]
) -> list[Group]:
    """Group sequences with their records. Traffic with none, such as a warm-up, is left out."""
    crossed: dict[Place, list[ObservedSequence]] = defaultdict(list)
    for sequence in sequences:
        crossed[sequence.phase, sequence.step, sequence.part].append(sequence)
    if missing := sent.keys() - crossed.keys():
        raise SplitwardError(f"{len(missing)} batches were sent that the transcript lacks")
    groups = []
    for place, seen in crossed.items():
        rows = sent.get(place, ())
        placed = zip(seen, rows, strict=True) if len(seen) == len(rows) else ()
        pairs = [(each, row.record) for each, row in placed if row.record]
        if len(pairs) == len(seen) and [each.length for each in seen] == [r.length for r in rows]:
            # Nothing was padded or added, so a window may end inside this batch.
            groups += [Group([each], [record], [(each, record)]) for each, record in pairs]
        elif records := [row.record for row in rows if row.record]:
            groups.append(Group(seen, records, pairs))
    trained = any(phase == TRAINING for phase, _, _ in sent)
    if not any(group.sequences[0].phase == TRAINING or not trained for group in groups):
        raise SplitwardError("no training sequence could be traced to a record")
    return groups


def choose_windows(groups: Sequence[Group], sample: int) -> Windows:
    """Take `sample` records from the start of training, from its end, and from each phase."""
    phases: Windows = defaultdict(list)
    for group in groups:
        phases[group.sequences[0].phase].append(group)
    training = phases.pop(TRAINING, [])
    ends = {"first": training, "last": training[::-1]} if training else {}
    return {name: _take(found, sample) for name, found in (ends | phases).items()}


def _take(groups: Iterable[Group], sample: int) -> list[Group]:
    """Enough groups to hold `sample` distinct records. A further copy of one adds nothing."""
    taken: list[Group] = []
    seen: set[Example | ObservedSequence] = set()
    for group in groups:
        if len(seen) >= sample:
            break
        members: Sequence[Example | ObservedSequence] = group.records or group.sequences
        if not seen.issuperset(members):
            taken.append(group)
            seen.update(members)
    return taken

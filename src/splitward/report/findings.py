"""Walk the figures of a trial, for the verdict and for every view of it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from splitward.report.format import (
    UNPROTECTED,
    AttackResult,
    Figure,
    FigureName,
    Kind,
    PartName,
    Task,
    Trial,
)


@dataclass(frozen=True)
class Finding:
    """One figure, and where it was measured."""

    attack: AttackResult
    window: str
    part: PartName | None
    """None for a figure of whole records."""
    name: FigureName
    figure: Figure
    kind: Kind | None = None

    @property
    def is_text(self) -> bool:
        """Whether it says how much of a part was read. For classes, that is `labels`."""
        return self.name in ("leak", "labels")


def findings(attacks: Iterable[AttackResult]) -> list[Finding]:
    return [found for attack in attacks for found in _findings(attack)]


def _findings(attack: AttackResult) -> Iterator[Finding]:
    for score in attack.windows:
        for part in score.parts:
            for name, figure in part.figures():
                yield Finding(attack, score.window, part.part, name, figure)
        for kind, figure in score.kinds.items():
            yield Finding(attack, score.window, None, "identifiers", figure, kind)
        if score.shared:
            yield Finding(attack, score.window, None, "shared", score.shared)


def controls(trials: Iterable[Trial]) -> Task | None:
    """The losses of the first unprotected trial that measured its controls."""
    tasks = (trial.task for trial in trials if trial.protect == UNPROTECTED)
    return next((task for task in tasks if task.loss_untuned is not None), None)


def matching(
    attacks: Iterable[AttackResult],
    name: FigureName = "leak",
    *,
    part: PartName | None = None,
    channel: str | None = None,
) -> list[Finding]:
    """`leak` takes in `labels`, and `identifiers` leaves out the words that are merely rare."""
    return [
        found
        for found in findings(attacks)
        if (found.is_text if name == "leak" else found.name == name) and found.kind != "rare"
        if part in (None, found.part) and channel in (None, found.attack.channel)
    ]


def worst(
    attacks: Iterable[AttackResult],
    name: FigureName = "leak",
    *,
    part: PartName | None = None,
    channel: str | None = None,
) -> Finding | None:
    """The best attack in its worst window."""
    found = matching(attacks, name, part=part, channel=channel)
    return max(found, key=lambda each: (each.figure.value, each.figure.low), default=None)

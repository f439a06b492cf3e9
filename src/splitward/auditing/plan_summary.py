"""What a search for a plan found, for the terminal."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from splitward.auditing.planning import Planned
from splitward.report import wording
from splitward.report.terminal import STYLES, trial_table


def print_plan(planned: Planned, console: Console, folder: Path) -> None:
    """Print the answer first, and then the evidence."""
    console.print()
    if plan := planned.plan:
        answer = f"PLAN: {plan.protect} at cut {plan.cut} ({plan.verdict})."
        console.print(Text(answer, STYLES[plan.verdict]))
    else:
        answer = "NO PLAN: nothing was shown to keep within the budget and beat the untuned model."
        console.print(Text(answer, STYLES["leaks"]))
    console.print(f"\nScreened on {planned.search.setup.sample} records:")
    console.print(trial_table(planned.search))
    if planned.confirmation:
        console.print("\nAudited on fresh records, with every attack:")
        console.print(trial_table(planned.confirmation))
    console.print()
    for line in _notes(planned):
        console.print(Text(line))
    console.print(Text(f"The frontier: {folder / 'search' / 'report.html'}"), soft_wrap=True)
    if planned.confirmation:
        console.print(Text(f"The audit: {folder / 'confirmation' / 'report.html'}"), soft_wrap=True)


def _notes(planned: Planned) -> Iterator[str]:
    if planned.confirmation:
        trial = planned.confirmation.trials[1]
        yield from (f"{reason.why} {reason.remedy or ''}".strip() for reason in trial.reasons)
        yield from filter(None, [wording.cost(trial)])
    yield from filter(None, [wording.shortened(planned.confirmation or planned.search)])
    if planned.pointless:
        yield f"Dropped as no better than the untuned model: {'; '.join(planned.pointless)}."
    if planned.untried:
        yield f"Left for lack of time (raise --minutes): {'; '.join(planned.untried)}."
    if planned.plan:
        yield wording.MEANINGS[planned.plan.verdict]
        if planned.plan.guards == "identifiers":
            yield (
                "The server reads everything else, and context alone can identify a person. To see "
                f"what is left of the task, give `preview` --protect {planned.plan.protect}"
            )
    elif planned.search.guards == "text":
        yield "To guard names, numbers and addresses alone, plan with --guard identifiers."

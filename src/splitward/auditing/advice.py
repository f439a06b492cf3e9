"""What `plan` tells the user: the answer first, then the evidence and the ways on."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from splitward.auditing.planning import Planned
from splitward.protections.stack import parse_protections
from splitward.report import wording
from splitward.report.terminal import STYLES, trial_table


def print_plan(planned: Planned, console: Console, folder: Path) -> None:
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
    for line in _notes(planned, folder):
        console.print(Text(line))
    console.print(Text(f"The frontier: {folder / 'search' / 'report.html'}"), soft_wrap=True)
    if planned.confirmation:
        console.print(Text(f"The audit: {folder / 'confirmation' / 'report.html'}"), soft_wrap=True)


def _notes(planned: Planned, folder: Path) -> Iterator[str]:
    cost, plan = planned.estimate, planned.plan
    if planned.confirmation:
        trial = planned.confirmation.trials[1]
        yield from (f"{reason.why} {reason.remedy or ''}".strip() for reason in trial.reasons)
        yield from filter(None, [wording.cost(trial)])
    if planned.pointless:
        yield f"Dropped as no better than the untuned model: {'; '.join(planned.pointless)}."
    if planned.untried:
        yield f"Left for lack of time (raise --minutes): {'; '.join(planned.untried)}."
    yield (
        f"{'This' if plan else 'A'} split needs about {decimal(cost.memory_bytes)} of your memory "
        f"and {cost.compute_share:.0%} of the computing, and moves {decimal(cost.epoch_bytes)} an "
        "epoch."
    )
    if plan:
        yield wording.MEANINGS[plan.verdict]
        steerable = any(spec.method.changes_model for spec in parse_protections(plan.protect))
        trust = " --trust-server" if steerable or plan.guards == "identifiers" else ""
        yield f"To use it, give `train` --plan {folder / 'plan.json'}{trust}"
        return
    yield "What would do:"
    yield "  - Train with no server: `train` runs locally by default."
    yield "  - Two servers with different operators: `train` then masks all that it sends."
    yield f"    {planned.two_servers}"
    yield "  - A server that passes attestation, or one that you would trust with the text."
    if planned.search.guards == "text":
        yield "  - Guard names, numbers and addresses alone: plan with --guard identifiers."

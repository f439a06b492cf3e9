"""The summary that an audit prints: the verdict first, then one row for each trial."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from splitward.report import wording
from splitward.report.format import UNPROTECTED, Report, Trial, Verdict
from splitward.report.wording import matching, worst

STYLES: dict[Verdict, str] = {
    "leaks": "bold red",
    "resisted": "bold green",
    "proven": "bold green",
    "inconclusive": "bold yellow",
}


def print_summary(report: Report, console: Console, folder: Path) -> None:
    """Print the verdict, the trials, their caveats and where the pages are."""
    # Everything goes through Text, so that brackets in a name are not read as markup.
    verdict, sentence = wording.headline(report)
    console.print()
    console.print(Text(f"{verdict.upper()}: {sentence}", STYLES[verdict]))
    console.print(trial_table(report))
    if worth := wording.worth(report):
        console.print(Text(worth))
    if shortened := wording.shortened(report):
        console.print(Text(shortened))
    if skipped := sorted({name for trial in report.trials for name in trial.skipped}):
        console.print(Text(wording.skipped(skipped)))
    for trial in report.trials:
        if notes := _notes(trial, report):
            console.print(Text(f"{wording.title(trial)}:", "bold"))
            console.print(Padding(Text("\n".join(notes)), (0, 0, 0, 2), expand=False))
    console.print()
    console.print(Text(wording.advice(report)))
    console.print(Text(f"Report, fit to share: {folder / 'report.html'}"), soft_wrap=True)
    console.print(Text(f"Recovered text, private: {folder / 'recovered.html'}"), soft_wrap=True)


def trial_table(report: Report) -> Table:
    """Make the table of trials, one row each."""
    parts = wording.parts_of(report)
    table = Table(
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        caption="Read back beyond blind guessing, of how many records or identifiers. "
        f"Budget: {wording.percent(report.budget)}.",
        caption_justify="left",
    )
    table.add_column("Protection", overflow="fold")
    table.add_column("Cut", no_wrap=True)
    table.add_column("Verdict", no_wrap=True)
    for heading in [*(wording.PARTS[part].capitalize() for part in parts), "Identifiers", "Loss"]:
        table.add_column(heading, justify="right", no_wrap=True)
    for trial in report.trials:
        columns = [matching(trial.attacks, part=part) for part in parts]
        columns.append(matching(trial.attacks, "identifiers"))
        shares = (wording.clearest(found, report.budget) for found in columns)
        table.add_row(
            Text(trial.protect),
            f"{trial.cut[0]},{trial.cut[1]}",
            Text(trial.verdict, STYLES[trial.verdict]),
            *(wording.counted_share(found, report.budget) for found in shares),
            wording.loss(trial.task.loss),
        )
    return table


def _notes(trial: Trial, report: Report) -> list[str]:
    """What the table cannot show: doubts, assumptions, failures and pointless training."""
    notes = wording.gaps(trial)
    if trial.verdict == "proven":
        notes.append(wording.outcome(trial, report.budget))
    text = worst(trial.attacks)
    # Where most of the text was read, the table has said why.
    plain = trial.verdict == "leaks" and text is not None and text.figure.low > 0.5
    if not plain or (report.guards == "identifiers" and trial.protect != UNPROTECTED):
        notes += [f"{reason.why} {reason.remedy or ''}".strip() for reason in trial.reasons]
    if trial.verdict == "leaks":
        failed = [attack for attack in trial.attacks if attack.status == "failed"]
        notes += [f"The {attack.name} attack failed: {attack.reason}" for attack in failed]
    if trial.task.beats_untuned is False and (cost := wording.cost(trial)):
        notes.append(cost)
    return notes

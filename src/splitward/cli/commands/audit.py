from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from splitward.auditing.options import AuditOptions
from splitward.cli import auditing, data_options
from splitward.cli.options import ConfigFile, flags_from
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.settings import Cut, TrainSettings


@flags_from(TrainSettings, "settings", "Training (20 steps by default)")
@flags_from(AuditOptions, "options", "Attacking and judging")
@data_options.column_flags
def command(
    columns: Columns,
    settings: TrainSettings,
    options: AuditOptions,
    data: data_options.OptionalData = None,
    out: Annotated[Path, typer.Option(help="The folder for the report.")] = Path("audit"),
    cut: auditing.Cuts = None,
    protect: auditing.Protect = None,
    attack: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run this attack, not the default set. Repeats."),
    ] = None,
    aux: auditing.Aux = None,
    transcript: Annotated[
        Path | None, typer.Option(help="Audit the run that `--record` kept here, not a new one.")
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Fine-tune through a split, attack what the server saw, and report what it could read."""
    if transcript and (cut or protect):
        raise InputError(
            "a transcript has its own cut and protection; leave out --cut and --protect"
        )
    cuts = [Cut.parse(text) for text in cut or ()]
    auditing.check(
        data,
        columns,
        settings,
        options,
        out,
        inputs=[aux, transcript],
        protect=protect,
        attacks=attack,
    )

    from splitward.auditing.audit import audit
    from splitward.auditing.recorded import audit_transcript
    from splitward.cli.console import Console
    from splitward.cli.progress_bars import trial_bars
    from splitward.report.terminal import print_summary

    if transcript:
        run = partial(audit_transcript, data, transcript)
    else:
        run = partial(audit, data, cuts=cuts, protect=protect or ())
    with trial_bars() as progress:
        report = run(
            out,
            settings=settings,
            options=options,
            attacks=attack or (),
            columns=columns,
            aux=aux,
            progress=progress,
        )
    print_summary(report, Console(), out)
    if any(trial.failed for trial in report.trials):
        raise typer.Exit(1)
    if options.max_leak and not report.passed:
        raise typer.Exit(auditing.OVER_BUDGET)

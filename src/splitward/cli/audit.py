"""The commands that measure a leak: audit, membership and trace-inversion; and methods."""

import gc
import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from splitward.auditing.options import AuditOptions, SharedOptions
from splitward.cli.console import Console, trial_bars
from splitward.cli.options import (
    AsJson,
    ConfigFile,
    Data,
    Device,
    Dtype,
    MovedModel,
    OptionalData,
    check_flags,
    column_flags,
    flags_from,
)
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.settings import DEFAULT_MAX_TOKENS, Cut, TrainSettings
from splitward.terminal import plural
from splitward.trace_inversion import InversionOptions

if TYPE_CHECKING:
    from splitward.auditing.memorisation import Memorisation

OVER_BUDGET = 3
"""The exit code when nothing kept within the leak budget."""

Cuts = Annotated[
    list[str] | None,
    typer.Option(metavar="HEAD,TAIL", help="Blocks kept at each end; a tenth each. Repeats."),
]
Protect = Annotated[
    list[str] | None,
    typer.Option(metavar="SPEC", help="A protection to try, such as noise:sigma=1. Repeats."),
]
Aux = Annotated[
    Path | None, typer.Option(help="Text that the server may have, for attacks to learn from.")
]


def check_audit_flags(
    data: Path | None,
    columns: Columns,
    settings: TrainSettings,
    options: SharedOptions,
    out: Path,
    *,
    inputs: Sequence[Path | None],
    protect: Sequence[str] | None,
    attacks: Sequence[str] | None = None,
) -> None:
    """Refuse what is plainly wrong, before the slow imports."""
    options.require_consent()
    check_flags(
        data=[data],
        columns=columns,
        inputs=[*inputs, options.identifiers, options.harmless],
        outputs=[out],
        protect=protect or (),
        attacks=attacks or (),
        model=settings.model,
        device=settings.device,
    )


@flags_from(TrainSettings, "settings", "Training (20 steps by default)")
@flags_from(AuditOptions, "options", "Attacking and judging")
@column_flags
def audit_command(
    columns: Columns,
    settings: TrainSettings,
    options: AuditOptions,
    data: OptionalData = None,
    out: Annotated[Path, typer.Option(help="The folder for the report.")] = Path("audit"),
    cut: Cuts = None,
    protect: Protect = None,
    attack: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run this attack, not the default set. Repeats."),
    ] = None,
    aux: Aux = None,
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
    check_audit_flags(
        data,
        columns,
        settings,
        options,
        out,
        inputs=[aux, transcript],
        protect=protect,
        attacks=attack,
    )

    # Imports make a million objects that last, and looking among them for garbage takes seconds.
    gc.disable()
    from splitward.auditing.audit import audit
    from splitward.auditing.recorded import audit_transcript
    from splitward.report.terminal import print_summary

    gc.freeze()
    gc.enable()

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
        raise typer.Exit(OVER_BUDGET)


@column_flags
def membership_command(
    columns: Columns,
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="RUN", help="A run, to test its weights; or a transcript, to test a server's."
        ),
    ],
    members: Annotated[Path, typer.Argument(metavar="MEMBERS", help="Records trained on.")],
    others: Annotated[
        Path | None,
        typer.Argument(
            metavar="[OTHERS]",
            help="Records of the same kind that were not. By default, those that a run left out.",
        ),
    ] = None,
    sample: Annotated[int, typer.Option(min=2, help="Records to score from each file.")] = 500,
    max_tokens: Annotated[
        int, typer.Option(min=8, help="As in a transcript's run. A run knows its own.")
    ] = DEFAULT_MAX_TOKENS,
    model: MovedModel = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure whether tuned weights give away the records that they were trained on."""
    # A run knows its own columns, so its files can be judged only once it is open.
    is_transcript = not any((each / "run.json").exists() for each in (folder, folder.parent))
    check_flags(
        data=[members, others] if is_transcript else [],
        columns=columns,
        inputs=[folder],
        model=model,
        device=device,
    )

    from splitward.attacks.candidates.scoring import plain
    from splitward.auditing.games import audit_membership
    from splitward.auditing.memorisation import find_run, membership

    shared: dict[str, Any] = {"columns": columns, "model": model, "sample": sample}
    shared |= {"device": device, "dtype": dtype}
    found = None
    if find_run(folder):
        found = membership(folder, members, others, **shared)
        results = found.scores
    elif others:
        results = audit_membership(folder, members, others, max_tokens=max_tokens, **shared)
    else:
        raise InputError(f"{folder} is not a run, and a transcript needs OTHERS too")
    if as_json:
        print(json.dumps(plain(found) if found else list(map(plain, results)), indent=2))
        return
    table = Table("Score", "AUC (95% interval)", "Members found at 1% false alarms")
    for result in results:
        table.add_row(result.score, str(result.auc), str(result.tpr))
    Console().print(table)
    print(
        f"{results[0].members} members and {results[0].others} others. Chance is an AUC of 0.5.\n"
        "The control uses no tuned weights: far from 0.5, the files differ in more than membership."
    )
    if found:
        _print_completions(found)


def _print_completions(found: "Memorisation") -> None:
    table = Table("Share completed", "Members", "Members, base model", "Others")
    for each in found.completions:
        name = f"{each.kind} ({each.members} and {each.others})"
        table.add_row(name, str(each.tuned), str(each.base), str(each.held_out or "none"))
    Console().print(table)
    if len(found.completions) < 2:
        print("No identifier was tested: the trained text has none that its prompt lacks.")
    if flagged := [each.kind for each in found.completions if each.flagged]:
        print(f"LEAKS: the model completes its training {' and '.join(flagged)}.")
    if found.tells_members:
        print("LEAKS: the model shows which records it was trained on.")
    elif not flagged:
        print("No leak was shown. One as large as the intervals allow is not ruled out.")


@flags_from(InversionOptions, "options", "Models and scale")
@column_flags
def trace_inversion_command(
    columns: Columns,
    data: Data,
    options: InversionOptions,
    surrogate: Annotated[
        Path | None,
        typer.Option(help="Another model's traces to learn from. By default, others from DATA."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="One JSON object, with the rebuilt traces.")
    ] = False,
) -> None:
    """For a model's owner: how much of its hidden reasoning can be rebuilt from its answers."""
    check_flags(inputs=[data, surrogate], model=options.model, device=options.device)

    from splitward.attacks.candidates.scoring import plain
    from splitward.trace_inversion.inversion import invert_traces

    found = invert_traces(
        data,
        surrogate=surrogate,
        columns=columns,
        options=options,
        stage=lambda name: print(f"{name}...", file=sys.stderr),
    )
    if as_json:
        print(json.dumps(plain(found), indent=2))
        return
    print(f"Token-overlap F1 with {plural(len(found.rebuilt), 'true trace')} (95% interval)")
    learned_from = plural(found.learned_from, "other")
    print(f"  rebuilt, after learning from {learned_from}: {found.f1}")
    print(f"  guessed without training: {found.f1_untrained}")
    print(f"  rebuilt, against other questions' traces: {found.f1_blind}")
    if found.students:
        print(f"Students, on {plural(found.tested_on, 'new question')}")
    for each in found.students:
        print(
            f"  {each.taught}: accuracy {each.accuracy}, loss on true traces {each.trace_loss:.2f}"
        )


def methods_command(
    as_json: AsJson = False,
) -> None:
    """List every attack and protection."""

    from splitward.attacks.recovery import REGISTRY as ATTACKS
    from splitward.protections.stack import REGISTRY as PROTECTIONS
    from splitward.trace_inversion import TraceInversion

    # One attack reads no transcript, and so has a command of its own.
    attacks = [*ATTACKS.describe(), TraceInversion.describe()]
    protections = PROTECTIONS.describe()
    if as_json:
        print(json.dumps(attacks + protections, indent=2, default=str))
        return
    for title, methods in (("Attacks", attacks), ("Protections", protections)):
        table = Table(title=title, title_justify="left", show_lines=True)
        table.add_column("Name", no_wrap=True)
        for heading in ("Channel", "What it does"):
            table.add_column(heading, overflow="fold")
        for method in methods:
            options = ", ".join(f"{key}={value}" for key, value in method["options"].items())
            channels = [method["channel"]] if "channel" in method else method["covers"]
            summary = Text(method["summary"]).append(options and f"\n{options}", style="dim")
            table.add_row(method["name"], "\n".join(channels), summary)
        Console().print(table)

"""The commands that make and use a run: train, generate, eval, export and statement."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from splitward.cli.console import answers_bar, training_bar
from splitward.cli.options import (
    AsJson,
    ConfigFile,
    Data,
    Device,
    MovedModel,
    check_flags,
    column_flags,
    flags_from,
)
from splitward.client.consent import Remote, require_consent, require_consent_to_answer
from splitward.data.limits import LONGEST_RECORD, TOO_LONG
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.settings import MEMORY_HELP, Cut, DtypeChoice, RunOptions, Sampling, TrainSettings
from splitward.terminal import plural

Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder that `train` wrote.")]
RunDtype = Annotated[DtypeChoice | None, typer.Option(help="By default, the run's.")]
BatchSize = Annotated[
    int | None, typer.Option(min=1, help="The most prompts at once. By default 32 to 128.")
]
Memory = Annotated[float | None, typer.Option(metavar="GIB", help=MEMORY_HELP)]
ForInference = Annotated[
    str | None, typer.Option(metavar="SPEC", help="Add a scheme for inference, such as aloepri.")
]


@flags_from(TrainSettings, "settings", "Training")
@flags_from(RunOptions, "options", "Evaluation and checkpoints")
@flags_from(Remote, "remote", "Servers")
@column_flags
def train_command(
    columns: Columns,
    settings: TrainSettings,
    options: RunOptions,
    remote: Remote,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run's folder.")],
    cut: Annotated[
        str | None, typer.Option(metavar="HEAD,TAIL", help="Blocks kept at each end; a tenth each.")
    ] = None,
    protect: Annotated[
        str | None, typer.Option(metavar="SPEC", help="A protection, such as noise:sigma=1.")
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Fine-tune here or through a server. The same command again resumes."""
    require_consent(remote)
    chosen_cut = Cut.parse(cut) if cut else None
    check_flags(
        data=[data, options.eval_data],
        columns=columns,
        inputs=[remote.certs, remote.plan, remote.attestation],
        outputs=[out, remote.record],
        protect=[protect],
        model=settings.model,
        device=settings.device,
    )

    from splitward.client.train import train

    with training_bar() as progress:
        trained = train(
            data,
            out,
            settings=settings,
            cut=chosen_cut,
            protect=protect,
            remote=remote,
            options=options,
            columns=columns,
            progress=progress,
        )
    loss = "" if trained.eval_loss is None else f", held-out loss {trained.eval_loss:.4f}"
    if trained.best_step:
        loss += f" at step {trained.best_step:,}, the best"
    if trained.eval_loss_before is not None:
        loss += f" ({trained.eval_loss_before:.4f} before training)"
    print(f"{plural(trained.steps, 'step')}{loss}: {out / trained.exported}")


@flags_from(Sampling, "sampling", "Sampling")
@flags_from(Remote, "remote", "Servers")
@column_flags
def generate_command(
    columns: Columns,
    remote: Remote,
    sampling: Sampling,
    run: Run,
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Or - for standard input.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option("--input", metavar="FILE", help="Answer each of its records.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="JSON Lines: each record, and its answer.")
    ] = None,
    batch_size: BatchSize = None,
    protect: ForInference = None,
    model: MovedModel = None,
    device: Device = "auto",
    dtype: RunDtype = None,
    memory: Memory = None,
    config: ConfigFile = None,
) -> None:
    """Answer a prompt or a file with a trained run. For a file, the same command again resumes."""
    if (prompt is None) == (data is None) or (data is None) != (out is None):
        raise InputError("give either a PROMPT, or --input FILE with --out FILE")
    _check_answering(run, remote, protect, model, device, out and out.parent)
    loading: dict[str, Any] = {"protect": protect, "model": model, "device": device, "dtype": dtype}
    loading["memory"] = memory
    if data and out:
        from splitward.client.generate import generate_file

        with answers_bar() as progress:
            count = generate_file(
                run, data, out, remote=remote, sampling=sampling, columns=columns,
                batch_size=batch_size, progress=progress, **loading,
            )  # fmt: skip
        print(f"{plural(count, 'answer')}: {out}")
        return
    if columns != Columns(system=columns.system):
        raise InputError("of the flags for reading data, only --system goes with a PROMPT")
    text = _checked_prompt(prompt or "")

    from splitward.client.generate import generate

    for piece in generate(
        run, text, remote=remote, system=columns.system, **dict(sampling), **loading
    ):
        print(piece, end="", flush=True)
    print()


@flags_from(Sampling, "sampling", "Sampling")
@flags_from(Remote, "remote", "Servers")
@column_flags
def eval_command(
    columns: Columns,
    remote: Remote,
    sampling: Sampling,
    run: Run,
    data: Data,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where eval.html goes. By default, RUN.")
    ] = None,
    as_json: AsJson = False,
    batch_size: BatchSize = None,
    protect: ForInference = None,
    model: MovedModel = None,
    device: Device = "auto",
    dtype: RunDtype = None,
    memory: Memory = None,
    config: ConfigFile = None,
) -> None:
    """Compare a trained run with the untuned model, on held-out records."""
    _check_answering(run, remote, protect, model, device, out)

    from splitward.client.evaluate import evaluate

    with answers_bar() as progress:
        found = evaluate(
            run, data, out=out, remote=remote, sampling=sampling, columns=columns,
            batch_size=batch_size, protect=protect, model=model, device=device, dtype=dtype,
            memory=memory, progress=progress,
        )  # fmt: skip
    if as_json:
        print(json.dumps(found.model_dump(mode="json")))
        return
    rows = [(plural(found.records, "record"), ["Untuned", "Tuned", "Gain"]), *found.table()]
    rows.append(("Cut short", list(map(str, found.cut_short.values()))))
    for name, cells in rows:
        print(f"{name:14}" + "".join(f"{cell:26}" for cell in cells).rstrip())
    print(f"Brackets hold 95% intervals. The answers, as private as the data: {found.page}")


def export_command(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    merged: Annotated[
        bool, typer.Option("--merged", help="Write a whole model, and not an adapter.")
    ] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(
            help="Of merged weights. By default float32, which keeps all that was learned."
        ),
    ] = None,
    model: MovedModel = None,
) -> None:
    """Write the trained model for stock tools, with its tokenizer, chat template and stops."""
    check_flags(inputs=[run], outputs=[out], model=model)

    from splitward.client.export import export

    print(export(run, out, merged=merged, dtype=dtype, model=model))


def statement_command(
    run: Run,
    as_json: AsJson = False,
) -> None:
    """Write a run's privacy statement again: who received what, and what is at risk."""
    check_flags(inputs=[run])

    from splitward.client.history import STATEMENT, statement

    history = statement(run)
    print(history.model_dump_json(indent=2) if as_json else run / STATEMENT)


def _check_answering(
    run: Path, remote: Remote, protect: str | None, model: str | None, device: str, out: Path | None
) -> None:
    require_consent_to_answer(remote)
    check_flags(
        inputs=[run, remote.certs, remote.plan, remote.attestation],
        outputs=[remote.record, out],
        protect=[protect],
        model=model,
        device=device,
    )


def _checked_prompt(prompt: str) -> str:
    try:
        text = sys.stdin.read(LONGEST_RECORD + 1) if prompt == "-" else prompt
        text.encode()  # Bytes that are no text arrive as lone surrogates.
    except UnicodeError:
        raise InputError("the prompt is not UTF-8 text") from None
    if len(text) > LONGEST_RECORD:
        raise InputError(f"the prompt: {TOO_LONG}")
    return text

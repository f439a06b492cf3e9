"""The commands, gathered into one Typer application."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from splitward.cli import attack, audit, data, plan, server, swarm, train
from splitward.terminal import guard_output

_COMMANDS: dict[str, Callable[..., None]] = {
    "attack": attack.command,
    "attest": server.attest_command,
    "audit": audit.audit_command,
    "certs": server.certs_command,
    "eval": train.eval_command,
    "export": train.export_command,
    "generate": train.generate_command,
    "identifiers": data.identifiers_command,
    "membership": audit.membership_command,
    "methods": audit.methods_command,
    "plan": plan.plan_command,
    "preview": data.preview_command,
    "serve": server.serve_command,
    "statement": train.statement_command,
    "trace-inversion": audit.trace_inversion_command,
    "train": train.train_command,
    "trickle": swarm.trickle_command,
}


def _tidy(options: list[Any]) -> None:
    """Typer would give a switch the type <bool>, and put a described default in parentheses."""
    for option in options:
        if not isinstance(option, TyperOption):
            continue
        if option.is_flag:
            option.metavar = ""
        if isinstance(option.show_default, str):
            option.help = rf"{option.help} [dim]\[default: {option.show_default}][/]"
            option.show_default = False


class _TidyGroup(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _tidy(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _GuardedCommand(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _tidy(self.get_params(ctx))
        super().format_help(ctx, formatter)

    def invoke(self, ctx: Any) -> Any:
        with guard_output():
            return super().invoke(ctx)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"splitward {version('splitward')}")
        raise typer.Exit


def create_app() -> typer.Typer:
    """Gather the commands into one Typer application."""
    app = typer.Typer(
        cls=_TidyGroup,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode="rich",
        # Rich tracebacks could print local variables, and so records.
        pretty_exceptions_enable=False,
    )

    @app.callback()
    def overview(
        version: Annotated[
            bool,
            typer.Option(
                "--version",
                help="Show the version and exit.",
                callback=_show_version,
                is_eager=True,
            ),
        ] = False,
    ) -> None:
        """Fine-tune a language model on someone else's GPU, and know what they can read."""

    for name, command in _COMMANDS.items():
        app.command(name, cls=_GuardedCommand)(command)
    for each in swarm.swarm_app.registered_commands:
        each.cls = _GuardedCommand
    app.add_typer(swarm.swarm_app, name="swarm", cls=_TidyGroup)
    return app

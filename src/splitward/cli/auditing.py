"""The flags that `audit` and `plan` share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from splitward.auditing.options import SharedOptions
from splitward.cli.early import check_flags
from splitward.data.records import Columns
from splitward.settings import TrainSettings

OVER_BUDGET = 3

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


def check(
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

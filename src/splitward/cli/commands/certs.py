from pathlib import Path
from typing import Annotated

import typer

from splitward.cli.early import check_flags


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to keep them.")],
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name or address that clients will dial. Repeats."),
    ] = None,
    server: Annotated[
        str | None, typer.Option(metavar="NAME", help="Add a server, as DIR/NAME.")
    ] = None,
    client: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Add a client, as DIR/NAME. Repeats.")
    ] = None,
) -> None:
    """Make certificates for mutual TLS: DIR/server and DIR/client, or further named parties."""
    check_flags(outputs=[folder])

    from splitward.wire.certificates import make_certificates

    for path in make_certificates(folder, host or (), server=server, clients=client or ()):
        print(f"wrote {path}")
    print(f"Give each party its own folder only. Keep {folder / 'authority'} to yourself.")

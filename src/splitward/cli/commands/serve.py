import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Annotated

import typer

from splitward.cli.early import check_flags
from splitward.cli.options import ConfigFile, flags_from
from splitward.server.limits import Limits
from splitward.settings import DEFAULT_MODEL, Cut, DtypeChoice
from splitward.wire.addresses import split_address

_GRACE_SECONDS = 4


@flags_from(Limits, "limits", "Limits")
def command(
    limits: Limits,
    certs: Annotated[Path, typer.Option(help="The server folder that `certs` wrote.")],
    model: Annotated[str, typer.Option(help="A folder or a hub name.")] = DEFAULT_MODEL,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The address to bind; 0.0.0.0 is all of them.")
    ] = "127.0.0.1:50051",
    cut: Annotated[
        str | None,
        typer.Option(metavar="HEAD,TAIL", help="The trunk to load now. A client may ask for any."),
    ] = None,
    device: Annotated[str, typer.Option(help="A PyTorch device.")] = "auto",
    dtype: Annotated[DtypeChoice, typer.Option(help="For clients that name none.")] = "auto",
    attest: Annotated[
        bool, typer.Option("--attest", help="Prove to clients that this is a confidential machine.")
    ] = False,
    config: ConfigFile = None,
) -> None:
    """Run the trunk for clients that hold a certificate."""
    for handler in logging.getLogger("splitward").handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    first_cut = Cut.parse(cut) if cut else None
    split_address(listen)
    check_flags(inputs=[certs], model=model, device=device)

    def work(stop: threading.Event) -> None:
        from splitward.server import ranks
        from splitward.server.serving import serve

        if ranks.own() > 0:
            ranks.follow(model, device=device, dtype=dtype, limits=limits)
            return
        with serve(
            model,
            listen,
            certs,
            cut=first_cut,
            device=device,
            dtype=dtype,
            limits=limits,
            attest=attest,
        ) as address:
            print(f"listening on {address}", flush=True)
            stop.wait()

    _until_signalled(work)


def _until_signalled(work: Callable[[threading.Event], None]) -> None:
    """Run `work` on a thread, so that a signal ends the process wherever that is stuck."""
    stop = threading.Event()
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work(stop)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    threading.Thread(target=run, daemon=True).start()
    # Only this thread runs a handler, and a signal that another receives does not wake it.
    while not (stop.is_set() or outcome.done()):
        wait([outcome], 0.1)
    if not stop.is_set():
        outcome.result()
        return
    wait([outcome], _GRACE_SECONDS)
    sys.stdout.flush()
    sys.stderr.flush()
    # An ordinary exit would wait for every pass that is still running. None has anything to save.
    os._exit(0)

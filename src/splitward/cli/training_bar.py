"""The progress of `train`, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.filesize import decimal

from splitward.cli.console import Console
from splitward.client.loop import Progress

_LINE_SECONDS = 10


@contextmanager
def training_bar() -> Iterator[Callable[[Progress], None]]:
    """Where no terminal is watching, a line now and then instead."""
    console = Console(stderr=True)
    display = bars.Progress(
        bars.BarColumn(12),
        bars.TimeRemainingColumn(compact=True),
        bars.TextColumn("{task.description}", markup=False),
        console=console,
        disable=not console.is_terminal,
    )
    task = display.add_task("starting", total=None)
    next_line = 0.0

    def show(progress: Progress) -> None:
        nonlocal next_line
        result = progress.result
        held_out = "" if progress.eval_loss is None else f" (held out {progress.eval_loss:.3f})"
        text = (
            f"step {result.step}/{progress.total_steps}, loss {result.loss:.3f}{held_out}, "
            f"{result.tokens / result.seconds:.0f} tokens/s"
        )
        if progress.bytes_sent:
            text += f", {decimal(progress.bytes_sent)} up, {decimal(progress.bytes_received)} down"
        display.update(task, description=text, completed=result.step, total=progress.total_steps)
        if display.disable and (time.monotonic() > next_line or display.finished):
            console.print(text, markup=False, highlight=False, soft_wrap=True)
            next_line = time.monotonic() + _LINE_SECONDS

    with display:
        yield show

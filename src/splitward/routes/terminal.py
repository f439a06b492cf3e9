"""The routes, for the terminal."""

from rich.console import Console
from rich.text import Text

from splitward.routes.comparison import Routes
from splitward.routes.recommendation import Route
from splitward.terminal import plural


def print_routes(found: Routes, console: Console) -> None:
    """Print what was measured and assumed, each route, and last the one to take."""
    assumed = found.assumed
    console.print(
        f"{found.model} on {plural(found.records, 'record')}, in {plural(found.steps, 'step')}.\n"
        f"Measured here: {found.tflops:.2g} TFLOP/s on {found.device}, and "
        f"{found.free_bytes / 2**30:.1f} GiB free.\n"
        f"Assumed: --server-tflops {assumed.server_tflops:g} --link-mbps {assumed.link_mbps:g} "
        f"--round-trip-ms {assumed.round_trip_ms:g} --disk-mb-per-s {assumed.disk_mb_per_s:g}",
        soft_wrap=True,
    )
    for route in found.routes:
        print_route(route, console)
    console.print("\nIn a command, fill in the words in capitals. `splitward certs` makes certs.")
    print_recommendation(found, console)


def print_route(route: Route, console: Console) -> None:
    """Print one route. Its command is never wrapped, so that it can be copied."""
    console.print(Text(f"\n{route.title}", "bold"))
    lines = [f"Hides {route.hides}.", f"Assumes {route.assumes}."]
    lines += [f"Takes {route.estimate}.", *route.estimate.notes] if route.estimate else []
    lines += [f"Not as things are: {route.obstacle}."] if route.obstacle else []
    for line in lines:
        for wrapped in Text(line).wrap(console, console.width - 2):
            console.print(f"  {wrapped}".rstrip())
    console.print(Text(f"  {route.command}", "cyan"), soft_wrap=True)


def print_recommendation(found: Routes, console: Console) -> None:
    """Print the route to take, and why."""
    title = found.route(found.recommended).title if found.recommended else "None"
    console.print(Text.assemble((f"\nRECOMMENDED: {title}. ", "bold green"), found.reason))

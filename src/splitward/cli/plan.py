"""The command that chooses a way to train: plan."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from splitward.auditing.options import PlanOptions
from splitward.cli.audit import OVER_BUDGET, Aux, Cuts, Protect, check_audit_flags
from splitward.cli.console import Console, trial_bars
from splitward.cli.options import AsJson, ConfigFile, OptionalData, column_flags, flags_from
from splitward.data.records import Columns
from splitward.routes.options import RouteOptions
from splitward.settings import Cut, TrainSettings


@flags_from(TrainSettings, "settings", "Training")
@flags_from(RouteOptions, "assumed", "Estimating")
@flags_from(PlanOptions, "options", "Searching")
@column_flags
def plan_command(
    columns: Columns,
    settings: TrainSettings,
    assumed: RouteOptions,
    options: PlanOptions,
    data: OptionalData = None,
    out: Annotated[Path, typer.Option(help="The folder for plan and reports.")] = Path("plan"),
    cut: Cuts = None,
    protect: Protect = None,
    aux: Aux = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Compare the routes to a model at once, then search for a protection that holds."""
    cuts = [Cut.parse(text) for text in cut or ()]
    check_audit_flags(data, columns, settings, options, out, inputs=[aux], protect=protect)

    from splitward.routes.comparison import compare_routes
    from splitward.routes.terminal import print_recommendation, print_route, print_routes

    compare = partial(
        compare_routes, data, settings=settings, cut=cuts[0] if cuts else None, columns=columns,
        options=assumed, guard=options.guard,
    )  # fmt: skip
    # Standard output is then for the JSON alone.
    console, routes, found = Console(stderr=as_json), compare(), None
    # The last blocks alone are trained only at home, where there is nothing to protect.
    searches = options.minutes and not settings.last_blocks
    if searches or not as_json:
        print_routes(routes, console)
    if searches:
        console.print(f"\nSearching for a plan, for about {options.minutes:g} min (--minutes).")

        from splitward.auditing.plan_summary import print_plan
        from splitward.auditing.planning import plan

        with trial_bars() as progress:
            planned = plan(
                data, out, settings=settings, options=options, cuts=cuts, protect=protect or (),
                columns=columns, aux=aux, progress=progress,
            )  # fmt: skip
        print_plan(planned, console, out)
        if planned.plan:
            routes = compare(plan=(found := out / "plan.json"))
            print_route(routes.route("plan"), console)
        print_recommendation(routes, console)
    if as_json:
        print(json.dumps(routes.model_dump(mode="json") | {"plan": found and str(found)}, indent=2))
    if "max_leak" in options.model_fields_set and not found:
        raise typer.Exit(OVER_BUDGET)

"""Cost every route for one file, model and machine, and recommend one."""

from pathlib import Path
from typing import Literal

from splitward.client.estimates.costs import Estimate
from splitward.client.train import cut_for
from splitward.data.reading import sample_path
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.model.adapters import require_targets
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.model.host import resident_bytes
from splitward.plan_file import Guards, Plan
from splitward.protections.stack import parse_protections
from splitward.routes.commands import path_word, train_command
from splitward.routes.costing import Costing
from splitward.routes.data_sample import DataSample
from splitward.routes.options import RouteOptions
from splitward.routes.recommendation import ROUTES, Route, RouteName, recommend
from splitward.schemes.opening import TWO_SERVERS
from splitward.settings import Cut, Strict, TrainSettings

_CERTS = "--certs", "certs/client"
_SERVER = "--server", "HOST:PORT", *_CERTS
_TWO = "--server", "HOST1:PORT", "--server", "HOST2:PORT", *_CERTS, "--independent-servers"


class Routes(Strict):
    """Every route to a trained model, with its costs, and the one to take.

    Attributes:
        model: The model's name.
        records: How many records the file has.
        steps: How many optimiser steps a run takes.
        device: Where this machine would compute, and in what dtype.
        tflops: The rate of its matrix products, as just timed.
        free_bytes: The memory that is free there.
        assumed: What was assumed and not measured.
        routes: The routes, from the one that hides the most.
        recommended: The name of the route to take, or None if none will do.
        reason: Why, in a sentence or two.

    Example:
        >>> found = splitward.compare_routes("notes.jsonl")
        >>> print(found.route("home").estimate, found.route("home").command)
    """

    format: Literal[1] = 1
    model: str
    records: int
    steps: int
    device: str
    tflops: float
    free_bytes: int
    assumed: RouteOptions
    routes: list[Route]
    recommended: RouteName | None
    reason: str

    def route(self, name: RouteName) -> Route:
        """Give the route of this name."""
        return {each.name: each for each in self.routes}[name]


def compare_routes(
    data: Path | str | None,
    *,
    settings: TrainSettings = TrainSettings(),
    cut: Cut | None = None,
    columns: Columns = Columns(),
    options: RouteOptions = RouteOptions(),
    guard: Guards = "text",
    plan: Path | str | None = None,
) -> Routes:
    """Say what each route hides, assumes and costs, and recommend one.

    It reads the file once and times this machine for a second or two. It reads and downloads none
    of the model's weights, and sends nothing.

    Args:
        data: The file of records. None is the built-in sample.
        settings: The model, and how to train it. Those that are set go into each command.
        cut: The blocks that stay on this machine. By default a tenth at each end.
        columns: Which fields hold the text, and any system message or prompt template.
        options: What to assume of a server and its link, and how long a run may take.
        guard: What a recommended route must hide: the whole "text", or its "identifiers".
        plan: A file that `plan` wrote for this data and these settings, to cost the run under it.

    Returns:
        The routes, each with its estimate and its command, and the recommendation.

    Raises:
        InputError: If the file, the plan, the cut or the model cannot be used.

    Example:
        >>> found = splitward.compare_routes("notes.jsonl", options=RouteOptions(max_hours=8))
        >>> print(found.recommended, found.reason)
    """
    path = sample_path() if data is None else Path(data)
    sample, found = DataSample.read(path, columns), Plan.load(plan) if plan else None
    checkpoint = open_checkpoint(settings.model)
    if checkpoint.is_encoder:
        raise InputError("`train` takes no encoder, so there is no run to plan; use `audit`")
    if settings.full and (options.memory or settings.last_blocks):
        raise InputError("--memory and --last-blocks are for LoRA, and cannot go with --full")
    require_targets(checkpoint, settings)
    compute = Compute.choose(settings.device, settings.dtype)
    costing = Costing(checkpoint, sample, options)
    free = compute.free_memory() + (0 if compute.is_accelerator else resident_bytes())

    # Through a server, all blocks are trained.
    every_block = settings.model_dump(exclude_unset=True, exclude={"last_blocks"})
    given, settings = settings, TrainSettings(**every_block)

    def route(name: RouteName, cost: Estimate | str, *flags: str) -> Route:
        estimate, obstacle = (None, cost) if isinstance(cost, str) else (cost, None)
        needed = estimate.memory_bytes if estimate else 0
        if needed > free:
            obstacle = f"it needs more memory than the {free / 2**30:.1f} GiB that are free"
        elif name == "home" and options.memory and needed > options.memory * 2**30:
            obstacle = f"it needs more memory than --memory {options.memory:g}"
        flags = (*flags, "--cut", str(cut)) if cut and name != "plan" else flags
        command = train_command(path, columns, given if name == "home" else settings, *flags)
        known = {"estimate": estimate, "obstacle": obstacle, "command": command}
        if name == "plan" and found and _needs_trust(found):
            known["assumes"] = "trust in the server for all that the plan does not guard"
        if name == "plan" and found and found.guards == "identifiers":
            known["hides"] = "the identifiers that an audit's attacks could not read, and no more"
        return Route.model_validate(dict(ROUTES[name], name=name) | known)

    blocks = cut or Cut.default(checkpoint.blocks)
    home, _ = costing.estimator(given, cut_for(checkpoint, given, cut, ()), servers=0)
    split = costing.through_servers(settings, blocks)
    if found:
        planned = costing.through_servers(found.completing(settings), found.cut, found.protect)
        flags = ["--plan", path_word(Path(plan or "")), *["--trust-server"] * _needs_trust(found)]
    else:
        planned, flags = "no search has found a plan for this run", ["--plan", "PLAN.json"]
    sanitised = costing.through_servers(settings, blocks, "sanitize")
    cap = ["--memory", f"{options.memory:g}"] if options.memory else []
    routes = [
        route("home", home.at_home(options.memory), *cap),
        route("two-servers", costing.through_servers(settings, blocks, TWO_SERVERS), *_TWO),
        route("attested", split, *_SERVER, "--attestation", "POLICY.toml"),
        route("plan", planned, *_SERVER, *flags),
        route("sanitize", sanitised, *_SERVER, "--protect", "sanitize", "--trust-server"),
        route("trusted", split, *_SERVER, "--trust-server"),
    ]
    hides: Guards = "identifiers" if found and _needs_trust(found) else "text"
    recommended, reason = recommend(routes, guard, options.max_hours, plan_hides=hides)
    return Routes(
        model=checkpoint.name, records=sample.count, steps=home.work.steps,
        device=f"{compute.device} in {compute.dtype_name}", tflops=home.speed.tflops,
        free_bytes=free, assumed=options, routes=routes, recommended=recommended, reason=reason,
    )  # fmt: skip


def _needs_trust(plan: Plan) -> bool:
    steerable = any(each.method.changes_model for each in parse_protections(plan.protect))
    return steerable or plan.guards == "identifiers"

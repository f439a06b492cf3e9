"""Cost every route for one file, model and machine, and recommend one."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from splitward.client.estimates.costs import Estimate, Estimator
from splitward.client.train import choose_micro_batch
from splitward.data.reading import sample_path
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.model.adapters import require_targets
from splitward.model.checkpoint import Checkpoint, open_checkpoint
from splitward.model.compute import Compute
from splitward.model.host import resident_bytes
from splitward.plan_file import Guards, Plan
from splitward.protections.base import RunContext
from splitward.protections.stack import Stack, parse_protections
from splitward.routes.commands import path_word, train_command
from splitward.routes.data_sample import DataSample, EncodedSample
from splitward.routes.options import RouteOptions
from splitward.routes.recommendation import ROUTES, Route, RouteName, recommend
from splitward.schemes.opening import TWO_SERVERS, scheme_of
from splitward.secret import Secret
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
    require_targets(checkpoint, settings)
    compute = Compute.choose(settings.device, settings.dtype)
    costing = _Costing(checkpoint, sample, options)
    free = compute.free_memory() + (0 if compute.is_accelerator else resident_bytes())

    def route(name: RouteName, cost: Estimate | str, *flags: str) -> Route:
        estimate, obstacle = (None, cost) if isinstance(cost, str) else (cost, None)
        if estimate and estimate.memory_bytes > free:
            obstacle = f"it needs more memory than the {free / 2**30:.1f} GiB that are free"
        flags = (*flags, "--cut", str(cut)) if cut and name != "plan" else flags
        command = train_command(path, columns, settings, *flags)
        known = {"estimate": estimate, "obstacle": obstacle, "command": command}
        return Route.model_validate(dict(ROUTES[name], name=name) | known)

    blocks = cut or Cut.default(checkpoint.blocks)
    home = costing.estimator(settings, blocks, servers=0)
    split = costing.through_servers(settings, blocks)
    if found:
        planned = costing.through_servers(found.completing(settings), found.cut, found.protect)
        flags = ["--plan", path_word(Path(plan or "")), *["--trust-server"] * _needs_trust(found)]
    else:
        planned, flags = "no search has found a plan for this run", ["--plan", "PLAN.json"]
    sanitised = costing.through_servers(settings, blocks, "sanitize")
    routes = [
        route("home", home.at_home()),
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


@dataclass
class _Costing:
    """What the routes' estimates share."""

    checkpoint: Checkpoint
    sample: DataSample
    options: RouteOptions
    _encoded: dict[int | None, EncodedSample] = field(default_factory=dict)
    _before: int = 0

    def estimator(
        self, settings: TrainSettings, cut: Cut, protect: str = "none", *, servers: int
    ) -> Estimator:
        """Make the choices that `train` would make."""
        checkpoint, compute = self.checkpoint, Compute.choose(settings.device, settings.dtype)
        limit = settings.max_tokens if "max_tokens" in settings.model_fields_set else None
        if limit not in self._encoded:
            self._encoded[limit] = self.sample.encode(checkpoint, limit)
        encoded, self._before = self._encoded[limit], self._before or resident_bytes()
        chosen = {"max_tokens": encoded.max_tokens}
        if "micro_batch_tokens" not in settings.model_fields_set:
            chosen["micro_batch_tokens"] = choose_micro_batch(checkpoint, settings, cut, servers)
        settings = settings.model_copy(update=chosen)
        context = RunContext(checkpoint, cut, compute, Secret.from_seed(0), settings)
        work = encoded.workload(settings, Stack(parse_protections(protect), context))
        return Estimator(checkpoint, settings, cut, work, self._before, self.options)

    def through_servers(
        self, settings: TrainSettings, cut: Cut, protect: str = "none"
    ) -> Estimate | str:
        """Give the estimate, or the reason that there is none."""
        scheme = scheme_of(parse_protections(protect))
        if scheme.costs and (settings.full or settings.quantize != "none"):
            return "its servers hold the weights in their own form, so not --full or --quantize"
        estimate = self.estimator(settings, cut, protect, servers=scheme.servers).through(scheme)
        return estimate or f"{scheme.name} does not say what it costs"

"""Estimate a route from a sample of its file, with the choices that `train` would make."""

from dataclasses import dataclass, field

from splitward.client.estimates.costs import Estimate, Estimator
from splitward.client.train import choose_micro_batch
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.host import resident_bytes
from splitward.model.openings import longest_sharing
from splitward.protections.base import RunContext
from splitward.protections.mixins import TextMixin
from splitward.protections.stack import Stack, parse_protections
from splitward.routes.data_sample import DataSample, EncodedSample
from splitward.routes.options import RouteOptions
from splitward.schemes.opening import scheme_of
from splitward.secret import Secret
from splitward.settings import Cut, TrainSettings


@dataclass
class Costing:
    """What the routes' estimates share."""

    checkpoint: Checkpoint
    sample: DataSample
    options: RouteOptions
    _encoded: dict[int | None, EncodedSample] = field(default_factory=dict)
    _before: int = 0

    def estimator(
        self, settings: TrainSettings, cut: Cut, protect: str = "none", *, servers: int
    ) -> tuple[Estimator, Stack]:
        """Give the estimator of a run with this many servers, and the run's protections."""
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
        protections = Stack(parse_protections(protect), context)
        share_up_to = 0 if servers or settings.last_blocks else longest_sharing(checkpoint)
        work = encoded.workload(settings, protections, share_up_to)
        return Estimator(checkpoint, settings, cut, work, self._before, self.options), protections

    def through_servers(
        self, settings: TrainSettings, cut: Cut, protect: str = "none"
    ) -> Estimate | str:
        """Give the estimate, or the reason that there is none."""
        scheme = scheme_of(parse_protections(protect))
        if scheme.costs and (settings.full or settings.quantize != "none"):
            return "its servers hold the weights in their own form, so not --full or --quantize"
        estimator, protections = self.estimator(settings, cut, protect, servers=scheme.servers)
        if not (estimate := estimator.through(scheme)):
            return f"{scheme.name} does not say what it costs"
        for layer in protections.having(TextMixin):
            each, size = layer.survey_cost()
            hours = 2 * each * self.sample.characters / (1e12 * estimator.speed.tflops) / 3600
            more = {"hours": estimate.hours + hours, "memory_bytes": estimate.memory_bytes + size}
            estimate = estimate.model_copy(update=more)
        return estimate

"""A run's time, memory and traffic: at home, through a split, or through an offload.

docs/reference/estimates.md gives the reasoning, and docs/results/estimates.md the errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from splitward.client.checking.trunk import LEAST_SHARE, MOST_SHARE, TIME_SHARE
from splitward.client.estimates.machine import time_machine
from splitward.client.estimates.workload import BatchSize, SliceSize, Workload
from splitward.client.loop import CHECKPOINT_SECONDS, WORK_PER_CHECKPOINT
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.host import available_memory
from splitward.model.logits import rows_at_once
from splitward.model.skeleton import Skeleton
from splitward.model.streamed import Allowance
from splitward.schemes.base import OffloadCosts, Scheme
from splitward.schemes.split import Split
from splitward.settings import DEFAULT_MAX_TOKENS, AssumedSpeeds, Cut, Strict, TrainSettings
from splitward.training.memory import estimate_memory
from splitward.training.step import IN_FLIGHT
from splitward.training.trunk import HELD_IN_MAIN_MEMORY

_STATE_BYTES = 12
"""Of a trained weight in a checkpoint: itself and Adam's two moments, in float32."""
_TRAINED_BYTES = 20 + 2 * _STATE_BYTES
"""The weight, the optimiser's four numbers, and a checkpoint as tensors and as bytes."""
_RECOMPUTED = 1.5
"""Blocks that go forward twice, as in a check, take this many times as long."""
_UPDATE_BYTES = 24
"""An update of one weight takes about as long as copying this many."""


class Estimate(Strict):
    """What a run is expected to take.

    Attributes:
        hours: Its steps, evaluations and checks of a server. Loading comes on top.
        memory_bytes: The peak on this machine, with Python and its libraries; or on its GPU.
        traffic_bytes: What crosses the network, both ways, with checkpoints and checks.
        tokens: The tokens that are computed, padding included.
        streams: Whether the blocks are read from disk as they run.
        notes: What drives these figures, where a flag could change it.
    """

    hours: float
    memory_bytes: int
    traffic_bytes: int = 0
    tokens: int
    streams: bool = False
    notes: tuple[str, ...] = ()

    @property
    def duration(self) -> str:
        """The time in words, such as `12 minutes`."""
        units = {"years": 8766, "days": 24, "hours": 1, "minutes": 1 / 60, "seconds": 1 / 3600}
        unit = next((name for name, hours in units.items() if self.hours >= 2 * hours), "seconds")
        count = max(2, self.hours / units[unit])
        return f"{count:.2g} {unit}" if count < 10 else f"{count:,.0f} {unit}"

    def __str__(self) -> str:
        memory = f"{self.memory_bytes / 2**30:.1f} GiB of memory{' (streamed)' * self.streams}"
        traffic = decimal(self.traffic_bytes) + " of" if self.traffic_bytes else "no"
        return f"about {self.duration}, {memory}, and {traffic} traffic"


@dataclass
class Estimator:
    """Works out what a run would take by each way to share it. It reads no weight."""

    checkpoint: Checkpoint
    settings: TrainSettings
    cut: Cut
    work: Workload
    before: int
    """The main memory that is in use before any weight is."""
    assumed: AssumedSpeeds = AssumedSpeeds()

    def __post_init__(self) -> None:
        checkpoint, settings, batches = self.checkpoint, self.settings, self.work.batches
        self.compute = Compute.choose(settings.device, settings.dtype)
        skeleton, (head, trunk, tail) = Skeleton(checkpoint), self.cut.ranges(checkpoint.blocks)
        self._ends = SliceSize.of(skeleton, [head, tail], settings)
        self._trunk = SliceSize.of(skeleton, [trunk], settings)
        self._size = self.compute.dtype.itemsize
        self._vocabulary = int(checkpoint.config.vocab_size)
        # Frozen weights take a product forward and one backward; trained ones a third.
        self._products = 3 if settings.full else 2
        usual = sum(batch.tokens for batch in batches) // len(batches)
        self.speed = time_machine(self.compute, usual, checkpoint.width)

    def at_home(self, cap: float | None = None, *, fits: bool | None = None) -> Estimate:
        """Estimate a run with no server, under `--memory cap`. A run knows whether it `fits`."""
        run = self.checkpoint, self.settings, self.work.longest
        memory = estimate_memory(*run, cap, before=self.before, fits=fits)
        peak = memory.peak
        if allowance := memory.allowance:
            seconds = sum(self._swept_seconds(step, allowance) for step in self.work.sample)
        else:
            # Where activations have less room than they need, they are computed again.
            held = self.work.most_tokens(IN_FLIGHT + 1)
            held = held if self.compute.is_accelerator else min(held, HELD_IN_MAIN_MEMORY)
            wanted = self._ends_bytes() + self._holding(self._trunk, held)
            room = held - max(0, wanted - peak) // (self._trunk.activations * self._size)
            seconds = sum(self._resident_seconds(step, room) for step in self.work.sample)
            # `estimate_memory` gives a bound, for steps of nothing but the longest record.
            peak = min(wanted, peak)
        found = self._estimate(seconds * self.work.passes, peak)
        return found.model_copy(update={"streams": memory.streams})

    def _resident_seconds(self, step: Sequence[BatchSize], room: int) -> float:
        """`room` is the tokens whose activations the trunk can keep."""
        workers, kept = self.speed.workers, [each for each in step if each.tokens <= room]
        ends, whole = self._ends_seconds(step), self._seconds(self._trunk, step)
        trunk = _RECOMPUTED * whole - (_RECOMPUTED - 1) * self._seconds(self._trunk, kept)
        if len(step) == 1:
            return (ends + trunk) / workers
        # One thread runs head and tail, and the workers take a micro-batch each.
        stages = ends, trunk / min(workers, len(step), IN_FLIGHT)
        return max(_overlapped(stages, len(step)), (ends + trunk) / workers)

    def _swept_seconds(self, step: Sequence[BatchSize], allowance: Allowance) -> float:
        """A step that goes a block at a time. The disk is read meanwhile."""
        count, parts = self.checkpoint.blocks, (self._ends, self._trunk)
        blocks = sum(self._seconds(part, step) for part in parts)
        trained = min(1.0, (self.settings.last_blocks or count) / count)
        # Frozen blocks only go forward, and only for a new record.
        frozen = (1 - trained) * self.work.first_epoch / 2
        is_whole = max(each.tokens for each in step) <= allowance.whole_tokens
        computing = blocks * (frozen + trained * (1 if is_whole else _RECOMPUTED))
        unheld = max(0, 1 - allowance.held_blocks / count)
        weights = sum(part.weights for part in parts) * self._size
        read = 2 * weights * unheld * (frozen + trained)
        computing += self._logit_seconds(step) + read * self.speed.copy
        # Files that fit in free memory are read from the system's cache.
        from_disk = read * (weights > available_memory()) / (1e6 * self.assumed.disk_mb_per_s)
        return max(computing / self.speed.workers, from_disk)

    def through(self, scheme: type[Scheme], check_share: float | None = None) -> Estimate | None:
        """Estimate a run through a scheme's servers, if its costs are known."""
        if scheme is Split:
            return self._split(check_share)
        return self._offload(scheme.costs, scheme.servers) if scheme.costs else None

    def _split(self, check_share: float | None) -> Estimate:
        """One server, which is checked as `--check-share` says."""
        work, trunk, assumed = self.work, self._trunk, self.assumed
        size = 1 if self.settings.wire_int8 else self._size
        crossings = 3 if self.settings.freeze_head else 4
        seconds = traffic = checks = 0.0
        for step in work.sample:
            moved = crossings * size * self.checkpoint.width * sum(each.tokens for each in step)
            served = 2 * self._multiply_adds(trunk, step) / (1e12 * assumed.server_tflops)
            # Each direction of the link carries half.
            link = assumed.link_seconds(moved / 2)
            stages = self._ends_seconds(step) / self.speed.workers, link, served, link
            trips = 2 * -(-len(step) // IN_FLIGHT)
            seconds += _overlapped(stages, len(step)) + trips * assumed.round_trip_ms / 1000
            checks += _RECOMPUTED * self._seconds(trunk, step) / self.speed.workers
            traffic += moved
        state = _STATE_BYTES * trunk.trained
        fetch = assumed.link_seconds(state)
        check = checks / len(work.sample) + 2 * fetch
        if (share := check_share) is None:
            affordable = TIME_SHARE * seconds / len(work.sample) / check
            share = min(MOST_SHARE, max(LEAST_SHARE, affordable))
        checked = share and 1 + share * (work.steps - 1)
        seconds = seconds * work.passes + checked * check
        saves = 1 + seconds // max(CHECKPOINT_SECONDS, WORK_PER_CHECKPOINT * fetch)
        # A check holds two states of the server's, and one block at a time.
        block = (trunk.weights + work.most_tokens(1) * trunk.activations) // trunk.blocks
        memory = 2 * state + (2 * state + block * self._size) * bool(checked)
        traffic = traffic * work.passes + (saves + 2 * checked) * state
        return self._estimate(seconds + saves * fetch, memory + self._ends_bytes(), traffic)

    def _offload(self, costs: OffloadCosts, servers: int) -> Estimate:
        """Servers make every frozen product, at a scheme's `costs`."""
        ends, trunk, assumed, speed = self._ends, self._trunk, self.assumed, self.speed
        edges, offloaded = ends.edges + trunk.edges, ends.offloaded + trunk.offloaded
        seconds = traffic = 0.0
        for step in self.work.sample:
            tokens, trips = sum(batch.tokens for batch in step), 2 * len(edges)
            moved, spared = costs.bytes_per_edge * sum(edges) * tokens, 2 * offloaded * tokens
            own = self._ends_seconds(step) + self._seconds(trunk, step) - spared * speed.product
            messages = servers * trips * len(step)
            handling = moved * costs.byte_seconds + messages * costs.message_seconds
            products = 2 * spared * costs.server_slowdown / (1e12 * assumed.server_tflops)
            stages = (
                (own + handling) / min(speed.workers, len(step)),
                assumed.link_seconds(moved),
                products + handling / servers,
            )
            # Each product waits for the one before it, so only whole micro-batches overlap.
            waits = trips * -(-len(step) // IN_FLIGHT) * assumed.round_trip_ms / 1000
            seconds += _overlapped(stages, min(len(step), IN_FLIGHT)) + waits
            traffic += moved
        memory = self._holding(trunk, self.work.most_tokens(IN_FLIGHT + 1)) - offloaded * self._size
        memory += self._ends_bytes()
        return self._estimate(seconds * self.work.passes, memory, traffic * self.work.passes)

    def _estimate(self, seconds: float, memory: int, traffic: float = 0) -> Estimate:
        work = self.work
        padding = f"Each record is padded to {work.longest:,} tokens: see --max-tokens."
        return Estimate(
            hours=seconds / 3600,
            memory_bytes=memory,
            traffic_bytes=int(traffic),
            tokens=work.tokens,
            notes=(padding,) if work.padded and work.longest > DEFAULT_MAX_TOKENS else (),
        )

    def _ends_bytes(self) -> int:
        """The process with head and tail at work."""
        work, width = self.work, self.checkpoint.width
        rows = min(max(each.logits for each in work.batches), rows_at_once(self._vocabulary, width))
        # Logits, their softmax and their gradient, in float32.
        memory = 3 * 4 * rows * self._vocabulary
        # The head waits for gradients. The tail is done with one micro-batch before the next.
        head, tail = self.cut.head, self.cut.tail
        held = head * work.most_tokens(2 * IN_FLIGHT) + tail * work.most_tokens(1)
        memory += self._holding(self._ends, held // (head + tail))
        return memory + (0 if self.compute.is_accelerator else self.before)

    def _holding(self, part: SliceSize, tokens: int) -> int:
        """The bytes that `part` takes while this many tokens await their backward pass."""
        numbers = part.weights + tokens * part.activations
        return numbers * self._size + part.trained * _TRAINED_BYTES

    def _multiply_adds(self, part: SliceSize, step: Sequence[BatchSize]) -> float:
        # Causal attention makes two products of half the pairs, and five more going back.
        attention = 3.5 * part.blocks * self.checkpoint.width * sum(each.pairs for each in step)
        return self._products * part.products * sum(each.tokens for each in step) + attention

    def _seconds(self, part: SliceSize, step: Sequence[BatchSize]) -> float:
        """One worker's time to train these blocks for a step."""
        speed, tokens = self.speed, sum(each.tokens for each in step)
        return (
            speed.product * self._multiply_adds(part, step)
            + speed.activation * part.activations * tokens
            + speed.copy * _UPDATE_BYTES * part.trained * bool(step)
        )

    def _ends_seconds(self, step: Sequence[BatchSize]) -> float:
        return self._seconds(self._ends, step) + self._logit_seconds(step)

    def _logit_seconds(self, step: Sequence[BatchSize]) -> float:
        speed, logits = self.speed, self._vocabulary * sum(each.logits for each in step)
        each = speed.product * self._products * self.checkpoint.width + speed.activation
        return logits * each


def _overlapped(stages: Sequence[float], parts: int) -> float:
    """The time of a pipeline: its slowest stage, and one part's way through the others."""
    return max(stages) + (sum(stages) - max(stages)) / parts

"""How much memory a run at home takes, and what a streamed one may hold within its cap.

All of it follows from the model's shapes. No weight is read.
"""

import math
from dataclasses import dataclass, replace

import torch

from splitward.model.adapters import targeted
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute, count_workers
from splitward.model.host import resident_bytes
from splitward.model.logits import rows_at_once
from splitward.model.openings import COPIES_PER_TOKEN
from splitward.model.quantised import bytes_saved
from splitward.model.skeleton import Skeleton
from splitward.model.streamed import FEED_FORWARD_ROWS, TABLE_PIECE_BYTES, Allowance
from splitward.model.working import MIXER_TOKENS, cached_numbers, mixer_bytes, score_bytes
from splitward.settings import Cut, TrainSettings
from splitward.training.sweep import MOST_TOKENS
from splitward.training.trunk import HELD_IN_MAIN_MEMORY

MIB, GIB = 2**20, 2**30
# Code that is yet to be paged in, small allocations, and each thread's buffers for products.
_UNCOUNTED, _EACH_THREAD, _BFLOAT16_KERNELS = 72 * MIB, 10 * MIB, 96 * MIB
HEAP_TENSORS = 16
"""The heap's gaps come to about this many of the largest tensors that it serves."""
_SMALLEST_MAPPED, _LARGEST_MAPPED = MIB, 32 * MIB
_FEWEST_LOGIT_ROWS, _LOGIT_COPIES = 32, 5
# Rows of keys, values and their gradients, for each token of a pass that shares an opening.
_COPIED = 6 * COPIES_PER_TOKEN
_SHARE_OF_FREE = 0.75


@dataclass(frozen=True)
class Demand:
    """The largest things that a command will run."""

    longest: int
    """The tokens of the longest example or prompt."""
    trains: bool = True
    swept: bool = True
    """False under a protection of tensors, whose micro-batches go through the model one by one."""
    answer_tokens: tuple[int, int] = (0, 0)
    """Of the longest prompt with its answer, and of the largest batch that is wanted."""


@dataclass(frozen=True)
class MemoryEstimate:
    """What training at home would take, in bytes of the whole process."""

    resident: int
    """With the whole model in memory."""
    least: int
    """Streamed, under the lowest cap that would do."""
    peak: int
    """As this run would go."""
    streams: bool
    allowance: Allowance | None = None
    """What its stream would hold, if it has one."""


def estimate_memory(
    checkpoint: Checkpoint,
    settings: TrainSettings,
    longest: int,
    memory: float | None = None,
    *,
    before: int | None = None,
    fits: bool | None = None,
) -> MemoryEstimate:
    """Work out the memory of a run whose longest example has `longest` tokens, under `--memory`.

    A run that has begun to load gives its size `before` that, and whether it found that it `fits`.
    """
    sizes, work = Footprint(checkpoint, settings), Demand(longest)
    own = 0 if sizes.compute.is_accelerator else before or resident_bytes()
    resident = own + sizes.resident(work) + sizes.held_activations(work)
    least = own + sizes.beside_blocks + sizes.state + sizes.least(work)
    fits = settings.full or (sizes.fits(work) if fits is None else fits)
    if memory is None and fits and not settings.last_blocks:
        # With no room for activations, the trunk recomputes them.
        peak = max(own + sizes.resident(work), min(resident, own + sizes.compute.free_memory()))
        return MemoryEstimate(resident, least, peak, streams=False)
    cap = own + sizes.default_room() if memory is None else int(memory * GIB)
    allowance, _ = sizes.allowance(work, cap - own - sizes.beside_blocks - sizes.state)
    peak, streams = max(least, min(cap, resident)), allowance.held_blocks < checkpoint.blocks
    return MemoryEstimate(resident, least, peak, streams, allowance)


class Footprint:
    """The bytes that the parts of a model take, with these settings."""

    def __init__(self, checkpoint: Checkpoint, settings: TrainSettings) -> None:
        self._checkpoint, self._settings = checkpoint, settings
        self.compute = compute = Compute.choose(settings.device, settings.dtype)
        skeleton, self._size = Skeleton(checkpoint), compute.dtype.itemsize
        self._every = every = range(checkpoint.blocks)
        numbers = {n: math.prod(s) for n, s in skeleton.shapes.items() if n not in skeleton.tied}
        self._weights = sum(numbers.values()) * self._size
        self._blocks = [0] * len(every)
        inner = {n: each for n, each in numbers.items() if n.startswith(f"{skeleton.blocks_path}.")}
        for name, count in inner.items():
            self._blocks[skeleton.block_of(name)] += count * self._size
        tables = {*skeleton.tables(), *inner}
        self.beside_blocks = self._size * sum(numbers[name] for name in numbers.keys() - tables)
        """The weights that a streamed model keeps, such as positions and the final norm."""
        # Dequantising, quantising or stacking experts makes copies of a weight, in float32.
        plain = not checkpoint.quantisation and settings.quantize == "none"
        converted = [inner[n] for n in inner if not plain or len(skeleton.shapes[n]) > 2]
        self._reading = 4 * 4 * max(converted, default=0)
        self._vocabulary = int(checkpoint.config.vocab_size)
        self._row = checkpoint.width * self._size

        trained = every[-(settings.last_blocks or 0) :]
        layers = [] if settings.full else targeted(skeleton.adapted(trained), settings)
        sides = sum(sum(skeleton.shapes[f"{path}.weight"]) for path in layers)
        self._trained = 4 * (sum(numbers.values()) if settings.full else settings.rank * sides)
        self.state = 4 * self._trained + self._trained * self._size // 4
        """The trained weights, their float32 copy and gradient, and AdamW's two moments."""

        blocks = [range(index, index + 1) for index in every]
        self._mixing = mixing = mixer_bytes(skeleton)
        # Each norm keeps two rows. Most blocks have two, which `activations` covers.
        norms = sum("norm" in name and name.endswith(".weight") for name in inner) // len(every)
        others = mixing + 2 * max(0, norms - 2) * 4 * checkpoint.width
        self._token = self._size * max(map(skeleton.activations, blocks)) + 4 * self._row + others
        narrow = (skeleton.activations(each, divided=True) for each in blocks)
        self._divided_token = max(self._size * max(narrow), 12 * self._row) + 2 * self._row + others
        self._graph_token = self._size * skeleton.activations(trained) + mixing * len(trained)
        self._cache_token = self._size * cached_numbers(skeleton)
        self._skeleton = skeleton
        self._uncounted = _UNCOUNTED + _EACH_THREAD * torch.get_num_threads()
        self._uncounted += _BFLOAT16_KERNELS * (compute.dtype == torch.bfloat16)

    def fits(self, work: Demand) -> bool:
        """Tell whether the whole model can run in the memory that is free."""
        return self.resident(work) <= self.compute.free_memory()

    def default_room(self) -> int:
        """Give what a stream takes with no cap. The rest is for the file cache, and for others."""
        return int(_SHARE_OF_FREE * self.compute.free_memory())

    def resident(self, work: Demand) -> int:
        """Give the least that the whole model adds to the process, if its trunk recomputes."""
        checkpoint, tokens = self._checkpoint, self._pass_tokens(work)
        cut = Cut.default(checkpoint.blocks)
        trunk = self._every[cut.head : -cut.tail]
        saved = bytes_saved(checkpoint, trunk, self.compute, self._settings.quantize)
        kept = (cut.head + cut.tail) * self._token + checkpoint.blocks * self._row
        running = tokens * kept * work.trains + self._block_pass(tokens, work)
        rows = min(tokens, rows_at_once(self._vocabulary, checkpoint.width))
        running += self._logits(rows)
        return self._weights - saved + self.state + max(running, self._saving(work))

    def held_activations(self, work: Demand) -> int:
        """Give what the whole model takes besides where there is room, so as not to recompute."""
        tokens = self._settings.records_per_step * work.longest
        return self._graph_token * min(tokens, 4 * self._pass_tokens(work), HELD_IN_MAIN_MEMORY)

    def least(self, work: Demand) -> int:
        """Give what a stream adds, at the least, to a process that holds the trained state."""
        gaps = HEAP_TENSORS * _SMALLEST_MAPPED
        block = max(self._blocks) + self._reading
        running = block + self._least_working(work) + self._caches(work.answer_tokens[0])
        return self._uncounted + gaps + max(running, self._saving(work))

    def allowance(self, work: Demand, room: int) -> tuple[Allowance, int]:
        """Share out `room` bytes. Also gives the size from which tensors stay out of the heap."""
        spare = int(0.95 * max(0, room - self.least(work)))

        def grant(wanted: int, share: float = 1.0) -> int:
            nonlocal spare
            granted = min(max(0, wanted), int(share * spare))
            spare -= granted
            return granted

        first, batch = work.answer_tokens
        held_caches = self._caches(batch, paged=False) - self._caches(first)
        paged = not self.compute.is_accelerator and held_caches > 0.9 * spare
        caches = grant(self._caches(batch - first) if paged else held_caches, 0.9)
        mapped = _SMALLEST_MAPPED + grant(HEAP_TENSORS * _LARGEST_MAPPED, 0.5) // HEAP_TENSORS
        tokens, working = self._pass_tokens(work), self._least_working(work)
        rows, states = rows_at_once(self._vocabulary, self._checkpoint.width), 4 * self._row
        wanted = max(self._block_pass(tokens, work), self._logits(rows) + tokens * states)
        working += grant(wanted - working, 0.7)
        undivided = (working - self._unfused(tokens)) // self._token
        for_logits = working - self._logits(0) - tokens * states
        allowance = Allowance(
            undivided_tokens=None if undivided >= tokens else max(FEED_FORWARD_ROWS, undivided),
            merged_tokens=_steady(undivided * self._token // (self._token + _COPIED * self._row)),
            logit_rows=_steady(for_logits // (_LOGIT_COPIES * 4 * self._vocabulary)),
            answer_tokens=(self._caches(first) + caches) // self._caches(1, paged=paged),
            pages_caches=paged,
        )
        step = max(tokens, min(MOST_TOKENS, self._settings.records_per_step * work.longest))
        inputs = self._row * (step * (len(self._every) + 2) if work.trains else 2 * MOST_TOKENS)
        weights = sum(self._blocks) + self._vocabulary * self._row
        if spare < weights:
            spill = grant(inputs, 0.5)
            held = min(len(self._every), spare // max(self._blocks))
            allowance = replace(allowance, spill_bytes=spill, held_blocks=held)
        else:
            grant(weights)
            allowance = replace(
                allowance, spill_bytes=grant(inputs, 0.25), held_blocks=len(self._every) + 1,
                whole_tokens=int(spare / (1.5 * self._graph_token)),
            )  # fmt: skip
        return allowance, min(mapped, _LARGEST_MAPPED)

    def _least_working(self, work: Demand) -> int:
        """The activations of one block, or the logits."""
        tokens = self._pass_tokens(work)
        running = self._block_pass(tokens, work)
        if work.swept or not work.trains:
            wide = max(0, self._token - self._divided_token)
            divided = tokens * self._divided_token + FEED_FORWARD_ROWS * wide
            running = min(running, divided + self._unfused(tokens))
        logits = self._logits(_FEWEST_LOGIT_ROWS) + 4 * tokens * self._row
        return max(running, logits)

    def _pass_tokens(self, work: Demand) -> int:
        """A micro-batch has one long example, or stays under twice its usual size."""
        return max(work.longest, 2 * self._settings.micro_batch_tokens)

    def _block_pass(self, tokens: int, work: Demand) -> int:
        # Other micro-batches wait at each cut, with what their protections have made of them.
        waiting = 0 if work.swept else 16 * self._row
        return tokens * (self._token + waiting) + self._unfused(tokens)

    def _logits(self, rows: int) -> int:
        return _LOGIT_COPIES * 4 * rows * self._vocabulary + 3 * TABLE_PIECE_BYTES

    def _caches(self, tokens: int, *, paged: bool = True) -> int:
        """Keys and values have room to grow and padding, and a batch's prompts run together."""
        if paged and not self.compute.is_accelerator:
            return tokens * max(6 * self._cache_token // len(self._every), self._divided_token)
        return tokens * (3 * self._cache_token + self._divided_token)

    def _unfused(self, tokens: int) -> int:
        """Attention's scores, and the padding of a sequence in a state-space layer."""
        return score_bytes(self._skeleton, self.compute, tokens) + MIXER_TOKENS * self._mixing

    def _saving(self, work: Demand) -> int:
        """Between steps: a checkpoint's copy of the state, and the best state so far, twice.

        Before the first, `train` times a small block of its own on each worker.
        """
        workers, width = count_workers(self.compute.device), min(768, self._checkpoint.width)
        timing = (1 + 2 * workers) * 13 * width**2 * self._size
        return max(timing, 8 * self._trained) if work.trains else 2 * self._trained


def _steady(size: int) -> int:
    """A power of two, so that a little more or less room seldom changes a run's rounding."""
    return 1 << max(1, size).bit_length() - 1

"""The trunk: the blocks between head and tail, and their arithmetic on this machine.

A server wraps `LocalTrunk` in frame checks. Training at home calls it directly.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from splitward.data.batches import Openings
from splitward.errors import InputError, ProtocolError
from splitward.model.adapters import make_trainable
from splitward.model.attention import Cache, Layout, Packed
from splitward.model.cache import Caches, slots
from splitward.model.compute import copy_to_device, copy_to_host, deterministic
from splitward.model.openings import COPIES_PER_TOKEN, sharing
from splitward.model.optimiser import Optimiser
from splitward.model.slices import Slice
from splitward.settings import AdapterSettings
from splitward.wire.messages import Apply, Backward, Forward
from splitward.wire.transport import Limits

MAX_OPEN_PARTS = 16
HELD_IN_MAIN_MEMORY = 4096

T = TypeVar("T")
Returned = tuple[Tensor | None, float]
"""The gradient of the trunk's input, if asked for, and the squared norm of its own so far."""


class Trunk(Protocol):
    """The middle blocks as a training step sees them, wherever they run.

    A pass starts at once, and returns a function that waits for its result.
    """

    @property
    def same_machine(self) -> bool:
        """Whether it computes on this machine's cores, beside the client."""

    def forward(self, request: Forward, states: Tensor) -> Callable[[], Tensor]:
        """Run the blocks on [tokens, width] states."""

    def backward(self, request: Backward, gradient: Tensor) -> Callable[[], Returned]:
        """Backpropagate the gradient of one forward pass's output, and add up the trunk's own."""

    def step(self, request: Apply) -> None:
        """Update the trunk's weights from the gradients so far."""

    def take_gradients(self) -> dict[str, Tensor]:
        """Hand over the gradients so far, for an optimiser elsewhere, and forget them."""

    def state_dict(self, *, optimiser: bool = True) -> dict[str, Tensor]:
        """Give a copy of the trained weights, with or without the optimiser's state."""

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take a `state_dict`, with or without the optimiser's state."""

    def rejoin(self) -> bool:
        """Connect, at first or after a LinkError, and say whether the trunk kept its state."""

    def delete(self) -> None:
        """End the job on any server."""


class Layouts:
    """The layout of each pass, within the limits on tokens, and the caches of generation."""

    def __init__(
        self, limits: Limits, max_positions: int, new_caches: Callable[[], Caches] = Caches
    ) -> None:
        self._limits, self._max_positions = limits, max_positions
        self._new_caches, self._caches = new_caches, new_caches()

    def next(self, request: Forward) -> Layout:
        """Give the layout of this pass. In generation it continues the caches of its rows."""
        self.require_fit(request)
        if request.mode != "generate":
            return Packed(request.lengths)
        if not len(request.lengths) == len(request.rows) == len(set(request.rows)):
            raise ProtocolError("generation needs a row of its own for each sequence")
        if any(real > sent for real, sent in zip(request.real, request.lengths, strict=False)):
            raise ProtocolError("a prompt cannot be longer than its padding")
        if request.restart:
            self._caches = self._new_caches()
        caches = [self._caches.by_row.get(row, Cache()) for row in request.rows]
        held = sum(map(slots, self._caches.by_row.values()))
        self._require_tokens(
            sum(request.lengths) + held,
            max(cache.length + more for cache, more in zip(caches, request.lengths, strict=True)),
        )
        return self._caches.next(request.rows, request.lengths, request.real)

    def require_fit(self, request: Forward) -> None:
        """Refuse a pass that is too large by itself, before its tensors are read."""
        self._require_tokens(sum(request.lengths), max(request.lengths))

    def _require_tokens(self, total: int, longest: int) -> None:
        if total > self._limits.max_batch_tokens:
            raise InputError(
                f"{total} tokens at once is over the limit of {self._limits.max_batch_tokens}; "
                "lower --micro-batch-tokens or --max-tokens, or for answers --batch-size"
            )
        if longest > self._max_positions:
            raise InputError(f"the model takes {self._max_positions} tokens at most")


@dataclass
class _OpenPart:
    """A training micro-batch between its forward and its backward pass."""

    states: Tensor
    held_tokens: int
    output: Tensor | None = None


class LocalTrunk:
    """A trunk in this process: shared frozen blocks, with an adapter and an optimiser of its own.

    Calls are taken in order. Passes then run side by side on `workers`; all else waits for them.
    On a GPU a worker only launches a pass. Another thread waits for the result and hands it on, so
    that no wait, and none of what the caller then does with the result, holds up the next pass.
    `entry` is a [width, width] matrix that the input is multiplied by.
    With no `tuning` it is frozen.
    """

    same_machine = True

    def __init__(
        self,
        blocks: Slice,
        tuning: AdapterSettings | None,
        entry: Tensor | None,
        limits: Limits,
        workers: Executor | None,
    ) -> None:
        self.blocks, self._limits, self._workers = blocks, limits, workers
        self.optimiser = Optimiser({})
        if tuning:
            self.optimiser = Optimiser(make_trainable(tuning, blocks), tuning.weight_decay)
        self.layouts = Layouts(limits, blocks.checkpoint.max_positions, blocks.new_caches)
        self._entry = None if entry is None else entry.to(blocks.compute.device)
        self._parts: dict[tuple[int, int], _OpenPart] = {}
        self._running: list[Future[Any]] = []
        self._collector = ThreadPoolExecutor(1, "collector")

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Run each pass as it is asked for, on the caller's thread and with all of its cores."""
        self.wait()
        workers, self._workers = self._workers, None
        try:
            yield
        finally:
            self._workers = workers

    def forward(self, request: Forward, states: Tensor) -> Callable[[], Tensor]:
        return self.start_forward(request, states).result

    def backward(self, request: Backward, gradient: Tensor) -> Callable[[], Returned]:
        return self.start_backward(request, gradient).result

    def start_forward(
        self, request: Forward, states: Tensor, openings: Openings | None = None
    ) -> Future[Tensor]:
        """Do as `forward`, and give a future. Its result has the device and dtype of `states`."""
        layout = sharing(self.layouts.next(request), openings)
        inputs = copy_to_device(states.detach(), self.blocks.compute.device)
        part = self._open_part(request, inputs) if request.mode == "train" else None

        def launch() -> Callable[[], Tensor]:
            with torch.set_grad_enabled(part is not None):
                entering = inputs if self._entry is None else inputs.float() @ self._entry
                recompute = bool(part and not part.held_tokens)
                output: Tensor = self.blocks(entering, layout, recompute=recompute)
            if part:
                part.output = output
            return _copy_like(output.detach(), states)

        if request.mode != "generate":
            return self._start(launch)
        # Each generated token needs the one before, so there is nothing to run beside it.
        return _at_once(launch)

    def output_shape(self, request: Backward) -> torch.Size:
        """Give the shape of the output whose gradient this request brings."""
        return self._output(request).shape

    def start_backward(self, request: Backward, gradient: Tensor) -> Future[Returned]:
        """Do as `backward`, and give a future."""
        output = self._output(request)
        states = self._parts.pop((request.step, request.part)).states
        inputs, earlier = [states, *self.optimiser.parameters.values()], list(self._running)

        def launch() -> Callable[[], Returned]:
            arrived = copy_to_device(gradient, output.device).to(output.dtype)
            returned, *gradients = torch.autograd.grad(output, inputs, arrived)
            # Adding in the order of the requests makes the sum the same on every run.
            wait(earlier)
            self.optimiser.add(gradients)
            sizes = self.optimiser.squared_norm(), *returned.aminmax()
            read_sizes = copy_to_host({"sizes": torch.stack([each.float() for each in sizes])})
            read = _copy_like(returned, gradient) if request.returned else None

            def collect() -> Returned:
                squared_norm, *extremes = read_sizes()["sizes"].tolist()
                if not all(map(math.isfinite, (squared_norm, *extremes))):
                    raise InputError("the trunk's gradient overflowed; lower --lr")
                return read() if read else None, squared_norm

            return collect

        return self._start(launch)

    def step(self, request: Apply) -> None:
        self.wait()
        self.optimiser.step(request.lr, request.scale)

    def take_gradients(self) -> dict[str, Tensor]:
        self.wait()
        gradients = _copied(self.optimiser.gradients)
        self.optimiser.discard_gradients()
        return gradients

    def state_dict(self, *, optimiser: bool = True) -> dict[str, Tensor]:
        self.wait()
        return _copied(self.optimiser.state() if optimiser else self.optimiser.weights)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.wait()
        self.optimiser.load(state)

    def rejoin(self) -> bool:
        return True

    def delete(self) -> None:
        self.wait()

    def wait(self) -> None:
        """Wait until every pass has been launched, so that later work comes after it."""
        wait(self._running)
        self._running.clear()

    def _start(self, launch: Callable[[], Callable[[], T]]) -> Future[T]:
        compute = self.blocks.compute
        if not (compute.takes_threads and self._workers):
            return _at_once(launch)

        def run() -> Any:
            with deterministic(compute.device):
                collect = launch()
            return collect if compute.is_accelerator else collect()

        started = self._workers.submit(run)
        self._running = [*(each for each in self._running if not each.done()), started]
        if not compute.is_accelerator:
            return started
        return self._collector.submit(lambda: started.result()())

    def _open_part(self, request: Forward, states: Tensor) -> _OpenPart:
        if request.restart:
            self.wait()
            self._parts.clear()
            self.optimiser.discard_gradients()
        if len(self._parts) >= MAX_OPEN_PARTS:
            raise InputError(f"at most {MAX_OPEN_PARTS} forward passes may await their backward")
        keep = self._can_hold(len(states), sum(request.lengths) - len(states))
        if not keep:
            self.require_room(len(states))
        part = _OpenPart(states.requires_grad_(), len(states) * keep)
        self._parts[request.step, request.part] = part
        return part

    def _can_hold(self, tokens: int, borrowed: int) -> bool:
        """Whether to keep a pass's activations. Recomputing them gives the same bits."""
        compute, most, parts = self.blocks.compute, self._limits.max_held_tokens, self._parts
        if self._limits.stream_trunk:
            return False
        held = tokens + sum(part.held_tokens for part in parts.values())
        if most is not None:
            return held <= most
        unallocated = tokens + sum(p.held_tokens for p in parts.values() if p.output is None)
        unallocated += borrowed // COPIES_PER_TOKEN
        fits = unallocated * self.blocks.activation_bytes < compute.free_memory()
        return fits and (compute.is_accelerator or held <= HELD_IN_MAIN_MEMORY)

    def require_room(self, tokens: int) -> None:
        """Refuse a pass that cannot run even with only each block's input kept."""
        blocks, count = self.blocks, len(self.blocks.blocks)
        inputs = count * blocks.checkpoint.width * blocks.compute.dtype.itemsize
        blocks.compute.require_memory(
            tokens * (inputs + blocks.activation_bytes // count),
            f"a pass of {tokens:,} tokens through the trunk",
            "lower --micro-batch-tokens or --max-tokens",
        )

    def _output(self, request: Backward) -> Tensor:
        part = self._parts.get((request.step, request.part))
        if part is None or part.output is None:
            raise ProtocolError(f"no forward pass of step {request.step} awaits this gradient")
        return part.output


def _at_once(launch: Callable[[], Callable[[], T]]) -> Future[T]:
    done: Future[T] = Future()
    done.set_result(launch()())
    return done


def _copy_like(tensor: Tensor, like: Tensor) -> Callable[[], Tensor]:
    """Queue a copy to the device and dtype of `like`, and give a function that waits for it."""
    if like.is_cpu:
        read = copy_to_host({"tensor": tensor.to(like.dtype)})
        return lambda: read()["tensor"]
    return tensor.to(like).detach


def _copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in tensors.items()}

"""Slices whose frozen weights stay on disk, and are read only while they are in use."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint as recomputed

from splitward.model.cache import Caches
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute, Workers
from splitward.model.host import peak_memory
from splitward.model.rows import Pages, StoredTensor, locate_tensors
from splitward.model.skeleton import Skeleton
from splitward.model.slices import Slice
from splitward.model.spill import Spill, page_out

log = logging.getLogger(__name__)

TABLE_PIECE_BYTES = 2**24
FEED_FORWARD_ROWS = 256

BlockWeights = dict[str, nn.Parameter]


@dataclass(frozen=True)
class Allowance:
    """What a stream may keep in memory, beyond the block that runs."""

    held_blocks: int = 0
    """How many of the last blocks stay once they are read. One more stands for the output."""
    spill_bytes: int | None = None
    """Of the blocks' inputs, which wait for the backward pass. None for no limit."""
    undivided_tokens: int | None = None
    """A longer pass goes through a feed-forward layer a piece at a time. None for no limit."""
    merged_tokens: int | None = None
    """The most tokens of a pass that joins micro-batches for their shared opening."""
    logit_rows: int | None = None
    """The most logits to make at once, if fewer than usual."""
    whole_tokens: int = 0
    """A pass of up to this many tokens may keep all that it computes for its backward pass."""
    answer_tokens: int | None = None
    """The most tokens of a batch of prompts and their answers. None for no limit."""
    pages_caches: bool = False
    """Whether keys and values lie in files, and are in memory only while their block runs."""


class Stream:
    """Reads a model's blocks for all of its slices, one at a time.

    While one runs, the next comes from disk into the system's file cache.
    `cap` is the most bytes that the process may take, and `folder` is where states spill to.
    """

    def __init__(self, cap: int | None = None, folder: Path | None = None) -> None:
        self.cap, self.folder = cap, folder
        self.earlier_peak = peak_memory()
        """What the process had reached before, which is none of this run's doing."""
        self._slices: dict[int, _BlockFiles] = {}
        self._running: tuple[int, BlockWeights] | None = None
        self._announcer = ThreadPoolExecutor(1, "announcer")
        self._announced: Future[None] | None = None
        self._readers: Workers | None = None
        self._last, self._warned = -1, False
        self.allow(Allowance())

    def allow(self, allowance: Allowance) -> None:
        """Let go of all that is held, and keep to this allowance from now on."""
        self.allowance, self.spill = allowance, Spill(self.folder, allowance.spill_bytes or 0)
        self._held: dict[int, BlockWeights] = {}
        self.output: Tensor | None = None
        """The whole output matrix, once it is held."""
        self.pages = Pages()

    def add(self, index: int, files: "_BlockFiles") -> None:
        """Learn how the block of this number is read."""
        self._slices[index] = files

    @contextmanager
    def loaded(self, index: int, then: int | None = None) -> Iterator[BlockWeights]:
        """Hold a block's weights, and start on the block `then`: by default the likely next."""
        if self._running and self._running[0] == index:
            yield self._running[1]
            return
        files = self._slices[index]
        weights = self._held.get(index) or self._read(files)
        if index >= files.blocks - self.allowance.held_blocks:
            self._held[index] = weights
        if then is None:
            then = (index - 1 if index == self._last - 1 else index + 1) % files.blocks
        if then != index and then in self._slices and then not in self._held:
            if self._announced:
                self._announced.result()
            self._announced = self._announcer.submit(self._slices[then].announce)
        self._running, self._last = (index, weights), index
        try:
            yield weights
        finally:
            self._running = None
            self._warn_if_over()

    def _warn_if_over(self) -> None:
        if self.cap and not self._warned and peak_memory() > max(self.cap, self.earlier_peak):
            self._warned = True
            log.warning(
                "the process has reached %.2f GiB, over --memory: this model needs more than its "
                "shapes show. A lower --memory or --micro-batch-tokens makes up for it",
                peak_memory() / 2**30,
            )

    def _read(self, files: "_BlockFiles") -> BlockWeights:
        # With no allowance, as on a server, nothing is held between passes.
        pages = None if self.allowance.spill_bytes is None else self.pages
        compute = files.compute
        read = partial(StoredTensor.read, compute=compute, pages=pages)
        self._readers = self._readers or Workers(compute.device)
        copies = (map if compute.is_accelerator else self._readers.map)(read, files.plain.values())
        plain = {n: nn.Parameter(c, False) for n, c in zip(files.plain, copies, strict=True)}
        return plain | {name: make() for name, make in files.converted.items()}


@dataclass(frozen=True)
class _BlockFiles:
    """How to read one block's weights: as plain copies, or by a conversion."""

    plain: dict[str, StoredTensor]
    converted: dict[str, Callable[[], nn.Parameter]]
    stored: list[StoredTensor]
    compute: Compute
    blocks: int
    """Of the whole model."""

    def announce(self) -> None:
        for each in self.stored:
            each.announce()


class StreamedSlice(Slice):
    """A slice that holds no block, embedding table or output matrix, but as its `stream` allows.

    A backward pass reads each block again, and recomputes it.
    """

    def __init__(
        self, checkpoint: Checkpoint, blocks: range, compute: Compute, stream: Stream | None = None
    ) -> None:
        self.stream = stream or Stream()
        super().__init__(checkpoint, blocks, compute)

    def _load_weights(self, skeleton: Skeleton) -> None:
        self._located = locate_tensors(self.checkpoint)
        # Its model gets adapters, and must not be kept alive by a stream that outlives it.
        source = Skeleton(self.checkpoint)
        tables = skeleton.tables()
        names = [name for name in skeleton.shapes if skeleton.block_of(name) in self.blocks]
        for index in self.blocks:
            own = [name for name in names if name.startswith(f"{self.blocks_path}.{index}.")]
            parts = (self._located.get(part) for name in own for part in source.sources(name))
            plain = {name: found for name in own if (found := self._plain(source, name))}
            converted = {name: self._converter(source, name) for name in own if name not in plain}
            stored, count = list(filter(None, parts)), self.checkpoint.blocks
            self.stream.add(index, _BlockFiles(plain, converted, stored, self.compute, count))
            places = [self._leave_out(skeleton, name) for name in own]
            block = self.block(index)
            block.forward = partial(self._run_loaded, index, places, block.forward)
            if path := skeleton.feed_forward(index):
                layer = self.model.get_submodule(path)
                piece = partial(self._run_loaded, index, places, layer.forward)
                layer.forward = partial(self._run_divided, layer.forward, piece)
        for name in (name for name in names if not name.startswith(f"{self.blocks_path}.")):
            module = self.model.get_submodule(name.rpartition(".")[0])
            table = self._plain(source, name) if name in tables else None
            if table is None:
                self.replace_weight(name, skeleton.weight(name, self.compute))
                continue
            self._leave_out(skeleton, name)
            if isinstance(module, nn.Embedding):
                module.padding_idx = None  # It only holds back a gradient.
                module.forward = partial(self._look_up, module, module.forward, table)  # type: ignore[method-assign]
            else:
                module.forward = partial(self._multiply, module, table)

    def _plain(self, skeleton: Skeleton, name: str) -> StoredTensor | None:
        """The stored tensor that this weight is a plain copy of, if there is one."""
        found = self._located.get(skeleton.stored_name(name))
        return found if found and found.dtype and not skeleton.stays_float32(name) else None

    def _converter(self, skeleton: Skeleton, name: str) -> Callable[[], nn.Parameter]:
        return partial(skeleton.weight, name, self.compute)

    def _leave_out(self, skeleton: Skeleton, name: str) -> tuple[nn.Module, str, str]:
        """Adapters size themselves by a stand-in with no storage. Any other use of it shows."""
        nothing = torch.full((), torch.nan, device=self.compute.device, dtype=self.compute.dtype)
        self.replace_weight(name, nn.Parameter(nothing.expand(skeleton.shapes[name]), False))
        path, _, leaf = name.rpartition(".")
        return self.model.get_submodule(path), leaf, name

    def _run_loaded(
        self,
        index: int,
        places: list[tuple[nn.Module, str, str]],
        forward: Callable[..., Tensor],
        *inputs: Any,
        **options: Any,
    ) -> Tensor:
        with self.stream.loaded(index) as weights:
            loaded = [(module, leaf, weights[name]) for module, leaf, name in places]
            with _replaced(loaded):
                return forward(*inputs, **options)

    def _run_divided(
        self, whole: Callable[..., Tensor], piece: Callable[..., Tensor], states: Tensor
    ) -> Tensor:
        """A feed-forward layer's wide activations are most of a block's."""
        most = self.stream.allowance.undivided_tokens
        if most is None or states.shape[-2] <= most:
            return whole(states)
        run = partial(recomputed, piece, use_reentrant=False) if torch.is_grad_enabled() else whole
        return torch.cat([run(some) for some in states.split(FEED_FORWARD_ROWS, -2)], -2)

    def _look_up(
        self, module: nn.Module, forward: Callable[..., Tensor], table: StoredTensor, ids: Tensor
    ) -> Tensor:
        """Run the stock layer, which may scale its result, on a table of these ids' rows alone."""
        wanted, places = ids.cpu().unique(return_inverse=True)
        if not 0 <= wanted[0] <= wanted[-1] < table.shape[0]:
            raise IndexError("a token is not in the embedding table")
        rows = table.read(self.compute, (range(row, row + 1) for row in wanted.tolist()))
        with _replaced([(module, "weight", nn.Parameter(rows, requires_grad=False))]):
            return forward(places.to(ids.device))

    def _multiply(self, module: Any, table: StoredTensor, states: Tensor) -> Tensor:
        stream = self.stream
        if stream.allowance.held_blocks > self.checkpoint.blocks:
            stream.output = table.read(self.compute) if stream.output is None else stream.output
            return linear(states, stream.output, module.bias)
        product: Tensor = _StreamedProduct.apply(states, module.bias, table, self.compute)  # type: ignore[no-untyped-call]
        return product

    def new_caches(self) -> Caches:
        paged = self.stream.allowance.pages_caches
        return Caches(partial(page_out, folder=self.stream.folder) if paged else None)

    def _rows_at_once(self) -> int:
        usual = super()._rows_at_once()
        return min(usual, self.stream.allowance.logit_rows or usual)

    def _call(self, *call: Any, **how: Any) -> Any:
        # Whoever runs a single block answers for its graph. Any other would keep every weight.
        if not torch.is_grad_enabled() or "first" in how or "passed_on" in how:
            return super()._call(*call, **how)
        how["recompute"] = True
        if self.stream.allowance.spill_bytes is None:
            return super()._call(*call, **how)
        width, put = self.checkpoint.width, self.stream.spill.put

        def pack(saved: Tensor) -> Callable[[], Tensor]:
            return put(saved) if saved.shape[2:] == (width,) else saved.detach().detach

        with saved_tensors_hooks(pack, lambda take: take()):
            return super()._call(*call, **how)


@contextmanager
def _replaced(weights: list[tuple[nn.Module, str, nn.Parameter]]) -> Iterator[None]:
    before = [(module, leaf, getattr(module, leaf)) for module, leaf, _ in weights]
    try:
        for each in weights:
            setattr(*each)
        yield
    finally:
        for each in before:
            setattr(*each)


class _StreamedProduct(torch.autograd.Function):
    """[..., width] states by a frozen [vocabulary, width] matrix, read a piece at a time."""

    @staticmethod
    def forward(
        context: Any, states: Tensor, bias: Tensor | None, table: StoredTensor, compute: Compute
    ) -> Tensor:
        context.matrix = table, compute
        output = states.new_empty(*states.shape[:-1], table.shape[0])
        for rows, piece in _pieces(table, compute):
            output[..., rows] = linear(states, piece, None if bias is None else bias[rows])
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        table, compute = context.matrix
        # The pieces add up in float32, as the terms of one product do.
        pieces = _pieces(table, replace(compute, dtype=torch.float32))
        total: Any = sum(
            gradient[..., rows].float() @ piece.to(gradient.dtype).float() for rows, piece in pieces
        )
        return total.to(gradient.dtype), None, None, None


def _pieces(table: StoredTensor, compute: Compute) -> Iterator[tuple[slice, Tensor]]:
    count, width = table.shape
    step, pages = max(1, TABLE_PIECE_BYTES // (4 * width)), Pages()
    for start in range(0, count, step):
        rows = range(start, min(count, start + step))
        yield slice(rows.start, rows.stop), table.read(compute, [rows], pages)

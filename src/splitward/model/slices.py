"""A run of a model's blocks, executed by the model's own forward pass.

The blocks outside the run are swapped for stand-ins: those before it hand over the incoming
states, and the first one after it leaves the pass with the result. Positions, rotary tables, the
final norm and logit scaling therefore all stay the stock model's.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from splitward.model.attention import Layout, Packed
from splitward.model.blocks import DESCRIBING, IMPLEMENTATION, Reach, Visit, keep_sequences_apart
from splitward.model.cache import Caches
from splitward.model.checkpoint import Checkpoint
from splitward.model.comparison import require_faithful
from splitward.model.compute import Compute, copy_to_device
from splitward.model.kernels import fuse_norms
from splitward.model.logits import Logits, rows_at_once
from splitward.model.openings import Shared
from splitward.model.skeleton import Skeleton


class _Left(Exception):
    """Carries the states out of the stock forward pass."""


@dataclass(frozen=True)
class _Pass:
    """What one call of the stock model is to do in the blocks."""

    layout: Layout
    positions: Tensor
    entering: Tensor
    recompute: bool = False
    first: int = 0
    """The blocks before it hand over `entering`, as those before the slice do."""
    leave_after: int | None = None
    passed_on: Tensor | None = None
    """What every block gives, in place of running."""


_pass: ContextVar[_Pass] = ContextVar("pass")


class _Before(nn.Module):
    def forward(self, *_: Any, **__: Any) -> Tensor:
        return _pass.get().entering


class _After(nn.Module):
    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        raise _Left(hidden_states)


class _NoEmbedding(nn.Module):
    """Stands in for the head's tables elsewhere, where `_Before` discards their result."""

    def forward(self, *_: Any, inputs_embeds: Tensor | None = None, **__: Any) -> Tensor:
        return torch.zeros(()) if inputs_embeds is None else inputs_embeds


def _run_block(
    index: int,
    reaches: dict[int, Reach],
    forward: Callable[..., Tensor],
    *inputs: Any,
    **options: Any,
) -> Tensor:
    now = _pass.get()
    if now.passed_on is not None:
        for each in (*inputs, *options.values()):
            if isinstance(each, Reach):
                reaches[index] = each
        return now.passed_on
    if index < now.first:
        return now.entering

    def visit(*inputs: Any) -> Tensor:
        with Visit(now.layout, now.positions, index, reaches.get(index)).entered():
            return forward(*inputs, **options)

    output = recomputed(visit, *inputs, use_reentrant=False) if now.recompute else visit(*inputs)
    if index == now.leave_after:
        raise _Left(output)
    return output


class Slice(nn.Module):
    """The given blocks, with the embeddings if they come first and the output if they come last.

    Only these weights are read. Parameters of `model` keep the names of the whole model.
    """

    def __init__(self, checkpoint: Checkpoint, blocks: range, compute: Compute) -> None:
        super().__init__()
        self.checkpoint, self.blocks, self.compute = checkpoint, blocks, compute
        skeleton = Skeleton(checkpoint)
        require_faithful(checkpoint, Slice)
        self.model, self.blocks_path = skeleton.model, skeleton.blocks_path
        self._body_path, self.adapted = skeleton.body_path, skeleton.adapted(blocks)
        self.activation_bytes = skeleton.activations(blocks) * compute.dtype.itemsize
        """About what a forward pass keeps of each token, for its backward pass."""
        skeleton.compute_buffers()
        if compute.is_accelerator:
            fuse_norms(self.model)
        keep_sequences_apart(self.model)
        self._load_weights(skeleton)
        for index in set(range(checkpoint.blocks)) - set(blocks):
            stand_in = _Before() if index < blocks.start else _After()
            self._stand_in(f"{self.blocks_path}.{index}", stand_in)
        reaches: dict[int, Reach] = {}
        for index, block in ((index, self.block(index)) for index in blocks):
            block.forward = partial(_run_block, index, reaches, block.forward)
        if blocks.start > 0:
            for path in skeleton.input_paths:
                self._stand_in(path, _NoEmbedding())
        for name, weight in list(self.model.named_parameters(remove_duplicate=False)):
            if weight.is_meta:
                self.replace_weight(name, None)
        self.model.to(compute.device)
        self._learn_reaches()

    def _stand_in(self, path: str, stand_in: nn.Module) -> None:
        """Replace a module, and keep what the model may look up on it, such as a block's kind."""
        stock = self.model.get_submodule(path)
        vars(stand_in).update({k: v for k, v in vars(stock).items() if isinstance(v, str | int)})
        vars(stand_in).update({name: nn.Identity() for name, _ in stock.named_children()})
        self.model.set_submodule(path, stand_in)

    @torch.no_grad()
    def _learn_reaches(self) -> None:
        """Pass a token by the blocks, to see which mask the stock model gives each.

        Some families tell of a window only there, and to make masks in every pass would have the
        host wait for the GPU.
        """
        config: Any = self.model.get_submodule(self._body_path).config
        states = self._placed(torch.zeros(1, self.checkpoint.width))
        config._attn_implementation = DESCRIBING
        self._run(states[0], Packed([1]), passed_on=states)
        config._attn_implementation = IMPLEMENTATION

    def _load_weights(self, skeleton: Skeleton) -> None:
        names = [name for name in skeleton.shapes if skeleton.block_of(name) in self.blocks]
        self.stored_names = {n: skeleton.stored_name(n) for n in names if not skeleton.is_buffer(n)}
        """Of the weights that can be trained. Tied ones have the same."""
        missing = {
            stored: math.prod(skeleton.shapes[name])
            for name, stored in self.stored_names.items()
            if not self.checkpoint.is_loaded(stored, self.compute)
        }
        self.compute.require_memory(
            sum(missing.values()) * self.compute.dtype.itemsize,
            f"blocks {self.blocks.start} to {self.blocks.stop - 1} of {self.checkpoint.name}",
        )
        for name in names:
            self.replace_weight(name, skeleton.weight(name, self.compute))

    def replace_weight(self, name: str, weight: nn.Parameter | None) -> None:
        """Set the parameter of this name in the whole model."""
        path, _, leaf = name.rpartition(".")
        setattr(self.model.get_submodule(path), leaf, weight)

    def block(self, index: int) -> nn.Module:
        """The block of this number in the whole model."""
        return self.model.get_submodule(f"{self.blocks_path}.{index}")

    def new_caches(self) -> Caches:
        """Make the key-value caches of a generation through these blocks."""
        return Caches()

    def embed(self, ids: Tensor) -> Tensor:
        """[tokens] to the [tokens, width] input of a head, before positions are added."""
        embeddings: Tensor = self.model.get_input_embeddings()(ids.to(self.compute.device))
        return embeddings

    def forward(self, states: Tensor, layout: Layout, *, recompute: bool = False) -> Tensor:
        """[tokens, width] to the same: after the last block, and in a tail its final norm too.

        With `recompute`, only each block's input is kept, and the backward pass redoes the rest.
        """
        return self._run(states, layout, recompute=recompute)

    def run_block(self, index: int, states: Tensor, layout: Layout) -> Tensor:
        """[tokens, width] to the same, through one block alone. Block 0 takes embeddings."""
        return self._run(states, layout, first=index, leave_after=index)

    def _run(self, states: Tensor, layout: Layout, **how: Any) -> Tensor:
        try:
            output = self._call(self._body_path, states, layout, **how).last_hidden_state
        except _Left as left:
            output = left.args[0]
        result: Tensor = output.squeeze(0)
        return result

    def logits(self, states: Tensor, layout: Layout, keep: Tensor) -> Tensor:
        """A tail's [kept, vocabulary] logits, at the positions `keep` only."""
        logits: Tensor = self._call("", states, layout, keep).logits.squeeze(0)
        return logits

    def chunked_logits(self, states: Tensor, layout: Layout, keep: Tensor) -> Logits:
        """As `logits`, for any number of positions."""
        # Only `index_select` adds up the gradients of a repeated row in a fixed order.
        if len(keep) <= self._rows_at_once() and not isinstance(layout, Shared):
            return Logits(self.logits(states, layout, keep).float())
        last = self._run(states, layout, leave_after=self.blocks[-1])
        return self.logits_after(last.index_select(0, keep))

    def logits_after(self, last: Tensor) -> Logits:
        """The logits of some [rows, width] of the last block's output."""
        learns = any(
            weight.requires_grad
            for name, weight in self.model.named_parameters()
            if not name.startswith(f"{self.blocks_path}.")
        )
        return Logits(last, self._output, self._rows_at_once(), learns)

    def _rows_at_once(self) -> int:
        return rows_at_once(self.checkpoint.config.vocab_size, self.checkpoint.width)

    def _output(self, last: Tensor) -> Tensor:
        """The last block's [rows, width] output to logits, by all that follows it in the model."""
        output = self._call("", last.detach(), Packed([1] * len(last)), passed_on=last[None])
        logits: Tensor = output.logits.squeeze(0)
        return logits

    def _placed(self, states: Tensor) -> Tensor:
        return states.to(self.compute.device, self.compute.dtype)[None]

    def _call(
        self, path: str, states: Tensor, layout: Layout, keep: Tensor | None = None, **how: Any
    ) -> Any:
        """Call the stock model, or the part of it at `path`."""
        row = self._placed(states)
        positions = copy_to_device(layout.positions + self.checkpoint.first_position, row.device)
        from_start = not (self.blocks.start or how.get("first"))
        token = _pass.set(_Pass(layout, positions, row, **how))
        try:
            with Visit(layout, positions).entered():
                return self.model.get_submodule(path)(
                    # Some models scale this in place.
                    inputs_embeds=(row if from_start else row.detach()).clone(),
                    position_ids=positions[None],
                    use_cache=False,
                    **({} if keep is None else {"logits_to_keep": keep}),
                )
        finally:
            _pass.reset(token)

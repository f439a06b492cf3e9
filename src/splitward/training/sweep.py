"""Training at home a block at a time: all of a step's micro-batches pass through each in turn.

So a streamed block is read twice a step, however large the step. The micro-batches and the order
in which their gradients add up are those of `step.py`.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from splitward.data.batches import Batch, step_records
from splitward.data.example import Example
from splitward.model.attention import Layout, Packed
from splitward.model.openings import sharing
from splitward.model.spill import Spill
from splitward.protections.base import Crossing
from splitward.secret import digest
from splitward.training.model import ClientModel
from splitward.training.trunk import LocalTrunk

log = logging.getLogger(__name__)

MOST_TOKENS = 2**15
"""A larger step goes through the blocks in several sweeps."""
_DISK_LEFT_FREE = 2**30

Kept = Callable[[], Tensor]


class Sweep:
    """Takes the losses and gradients of a model whose protections change nothing but text.

    With `last_blocks`, what the frozen blocks make of a record is computed once, and kept on disk.
    """

    def __init__(
        self, model: ClientModel, trunk: LocalTrunk, batches: Callable[[list[Example]], list[Batch]]
    ) -> None:
        """`batches` deals examples into micro-batches, as a step does."""
        self._batches = batches
        self._model, self.trunk, context = model, trunk, model.context
        assert context.stream
        self._stream, self._settings = context.stream, context.training
        slices = model.head, trunk.blocks, model.tail
        self._owners = [part for part in slices for _ in part.blocks]
        count = len(self._owners)
        self._frozen = count - (self._settings.last_blocks or count)
        self._first_trained = self._frozen or len(model.head.blocks) * model.head_is_frozen
        self._token_bytes = context.checkpoint.width * context.compute.dtype.itemsize
        self._disk = Spill(self._stream.folder)
        self._remembered: dict[bytes, Kept] = {}
        self._disk_is_full = False
        self._worth_keeping: set[str] = set()
        """The phases whose records come again."""

    def resume(self, examples: Sequence[Example], step: int) -> None:
        """Prepare to train on `examples` from `step` on.

        Rounding follows the batch, so earlier steps' states are made again in their own batches.
        """
        settings, count = self._settings, len(examples)
        repeats = settings.records_sent(count) > count
        self._worth_keeping = {"evaluation", "train"} if repeats else {"evaluation"}
        for earlier in range(min(step, -(-count // settings.records_per_step)) if repeats else 0):
            self._remember([examples[n] for n in step_records(settings, count, earlier)], "train")

    def accumulate(self, crossings: Iterable[Crossing], labels: int) -> tuple[float, float]:
        """Do as `accumulate_gradients` does."""
        self._model.discard_gradients()
        self.trunk.optimiser.discard_gradients()
        total, parts = 0.0, list(crossings)
        entering = self._entering(parts)
        for group in self._groups(parts):
            for loss in self._learn(group, [entering.pop(0) for _ in group], labels):
                total += loss / labels
        return total, float(self.trunk.optimiser.squared_norm())

    @torch.no_grad()
    def label_losses(self, crossings: Iterable[Crossing]) -> Iterator[Tensor]:
        """Yield the loss of each label, a micro-batch at a time."""
        for group in self._groups(crossings):
            blocks = range(self._frozen, len(self._owners))
            states = self._forward(self._entering(group), _layouts(group), blocks)
            yield from (self._losses(*pair) for pair in zip(group, states, strict=True))

    @torch.no_grad()
    def _remember(self, examples: Sequence[Example], phase: str) -> dict[bytes, Kept]:
        """Give each example's states after the frozen blocks, computing those that are new."""
        keys = {_key(phase, each): each for each in examples}
        new = [keys[key] for key in sorted(keys) if key not in self._remembered]
        batches, found = self._batches(new) if new else [], {}
        keeps = phase in self._worth_keeping and self._has_disk()
        states = [self._embed(batch.ids) for batch in batches]
        layouts = [sharing(Packed(batch.lengths), batch.openings) for batch in batches]
        ends = self._forward(states, layouts, range(self._frozen)) if new else []
        for batch, take in zip(batches, ends, strict=True):
            whole = take().index_select(0, batch.openings.rows) if batch.openings else take()
            for example, rows in zip(batch.examples, whole.split(list(batch.lengths)), strict=True):
                found[_key(phase, example)] = self._disk.put(rows) if keeps else self._keep(rows)
        if keeps:
            self._remembered |= found
        return {key: found.get(key) or self._remembered[key] for key in keys}

    def _has_disk(self) -> bool:
        if not self._disk_is_full and self._disk.free_bytes() < _DISK_LEFT_FREE:
            log.warning("the disk is nearly full, so the frozen blocks will run in every epoch")
            self._disk_is_full = True
        return not self._disk_is_full

    def _groups(self, crossings: Iterable[Crossing]) -> Iterator[list[Crossing]]:
        """The micro-batches that go through a block together. Their inputs must fit on disk."""
        each_token = self._token_bytes * (len(self._owners) + 1)
        room = self._stream.spill.free_bytes() // (2 * each_token)
        group, tokens = list[Crossing](), 0
        for crossing in crossings:
            if group and tokens + len(crossing.batch.ids) > min(room, MOST_TOKENS):
                yield group
                group, tokens = [], 0
            group.append(crossing)
            tokens += len(crossing.batch.ids)
        yield group

    def _learn(self, group: list[Crossing], states: list[Kept], labels: int) -> list[float]:
        count, layouts = len(self._owners), _layouts(group)
        blocks = range(self._first_trained, count)
        with torch.no_grad():
            states = self._forward(states, layouts, range(self._frozen, blocks.start))
        longest = max(len(each.batch.ids) for each in group)
        if longest <= self._stream.allowance.whole_tokens:
            pairs = zip(group, states, strict=True)
            return [self._learn_whole(each, take(), blocks, labels) for each, take in pairs]
        inputs = []
        with torch.no_grad():
            for index in blocks:
                inputs.append(states)
                states = self._forward(states, layouts, [index])
        losses, gradients = [], []
        for crossing in group:
            loss, gradient = self._learn_output(crossing, states.pop(0)(), labels)
            losses.append(loss)
            gradients.append(gradient)
        for index in reversed(blocks):
            with self._stream.loaded(index, index - 1 if index > blocks.start else index):
                for part, take in enumerate(inputs.pop()):
                    gradients[part] = self._backward(index, take, layouts[part], gradients[part])
        return losses

    @torch.enable_grad()
    def _learn_whole(self, crossing: Crossing, states: Tensor, blocks: range, labels: int) -> float:
        """Where there is room for a micro-batch's whole graph, nothing is recomputed."""
        for index in blocks:
            states = self._owners[index].run_block(index, states, crossing.packing)
        loss = self._losses(crossing, lambda: states).sum()
        (loss / labels).backward()
        self._add_gradients()
        return float(loss.detach())

    @torch.enable_grad()
    def _learn_output(self, crossing: Crossing, last: Tensor, labels: int) -> tuple[float, Kept]:
        loss = self._losses(crossing, last.requires_grad_).sum()
        (gradient,) = torch.autograd.grad(loss / labels, last)
        return float(loss.detach()), self._keep(gradient)

    @torch.enable_grad()
    def _backward(self, index: int, entering: Kept, layout: Layout, gradient: Kept) -> Kept:
        """Recompute one block. Gives the gradient of its input, unless nothing before it learns."""
        states = entering().requires_grad_(index > self._first_trained)
        if (output := self._owners[index].run_block(index, states, layout)).requires_grad:
            output.backward(gradient())
        self._add_gradients()
        return gradient if states.grad is None else self._keep(states.grad)

    def _add_gradients(self) -> None:
        self._model.accumulate()
        self.trunk.optimiser.accumulate()

    def _entering(self, group: list[Crossing]) -> list[Kept]:
        """What the first block that is not remembered reads."""
        if not self._frozen:
            return [self._embed(each.batch.ids) for each in group]
        phase = group[0].phase
        found = self._remember([e for each in group for e in each.batch.examples], phase)

        def join(batch: Batch) -> Tensor:
            whole = torch.cat([found[_key(phase, each)]() for each in batch.examples])
            return whole.index_select(0, batch.openings.own) if batch.openings else whole

        return [partial(join, each.batch) for each in group]

    def _embed(self, ids: Tensor) -> Kept:
        return lambda: self._model.head.embed(ids)

    def _forward(
        self, states: list[Kept], layouts: Sequence[Layout], blocks: Iterable[int]
    ) -> list[Kept]:
        states = list(states)
        for index in blocks:
            with self._stream.loaded(index, min(index + 1, len(self._owners) - 1)):
                for part, layout in enumerate(layouts):
                    output = self._owners[index].run_block(index, states[part](), layout)
                    states[part] = self._keep(output)
                    del output
        return states

    def _losses(self, crossing: Crossing, last: Kept) -> Tensor:
        rows = last().index_select(0, crossing.batch.supervised)
        return self._model.tail.logits_after(rows).losses(crossing.batch.labels)

    def _keep(self, states: Tensor) -> Kept:
        return self._stream.spill.put(states)


def _layouts(group: Sequence[Crossing]) -> list[Layout]:
    return [each.packing for each in group]


def _key(phase: str, example: Example) -> bytes:
    return digest(phase, str(example.ids))

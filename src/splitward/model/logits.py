"""Logits that are made a chunk of rows at a time, so that memory does not follow tokens times
vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint as recomputed

_CHUNK_NUMBERS = 2**24


def rows_at_once(vocabulary: int, width: int) -> int:
    """A wide model takes more, or it would spend its time reading the output matrix again."""
    return max(1, _CHUNK_NUMBERS // vocabulary, width // 4)


@dataclass(frozen=True)
class Logits:
    """[rows, vocabulary] in float32. `Logits(tensor)` holds ones that are already made."""

    source: Tensor
    """[rows, width]: what `output` makes them from, each row on its own."""
    output: Callable[[Tensor], Tensor] = lambda made: made
    chunk: int | None = None
    """The most rows to make at once; None for all."""
    learns: bool = False
    """Whether `output` has weights that are trained."""

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, source=self.source[rows])

    def whole(self) -> Tensor:
        """All at once, which for a long record takes gigabytes."""
        return self.output(self.source).float()

    def losses(self, labels: Tensor) -> Tensor:
        """[rows]: each row's cross-entropy."""
        return self.by_row(partial(cross_entropy, reduction="none"), labels)

    def by_row(self, measure: Callable[..., Tensor], *beside: "Tensor | Logits") -> Tensor:
        """[rows]: `measure(logits, *beside)`, which gives a number for each row on its own.

        It can be differentiated once, with respect to these logits and any others `beside` them.
        """
        parts = (self, *beside)
        if self.chunk is None or len(self) <= self.chunk:
            return _measured(measure, *parts)
        learns = any(isinstance(part, Logits) and part.learns for part in parts)
        found = []
        # The odd chunk goes first, so that the last, which is never made twice, is a whole one.
        for stop in reversed(range(len(self), 0, -self.chunk)):
            rows = slice(max(0, stop - self.chunk), stop)
            some = [part[rows] for part in parts]
            if not torch.is_grad_enabled() or (learns and stop == len(self)):
                found.append(_measured(measure, *some))
            elif learns:
                found.append(recomputed(_measured, measure, *some, use_reentrant=False))
            else:
                found.append(_linearised(measure, *some))
        return torch.cat(found)


def _measured(measure: Callable[..., Tensor], *parts: Tensor | Logits) -> Tensor:
    return measure(*(part.whole() if isinstance(part, Logits) else part for part in parts))


def _linearised(measure: Callable[..., Tensor], *parts: Tensor | Logits) -> Tensor:
    """The same value and gradient, from a graph that keeps only each row's [width] slope."""
    sources = [p.source for p in parts if isinstance(p, Logits) and p.source.requires_grad]
    found = _measured(measure, *parts)
    if not found.requires_grad:
        return found
    slopes = torch.autograd.grad(found.sum(), sources, materialize_grads=True)
    pairs = zip(sources, slopes, strict=True)
    return found.detach() + sum(((s - s.detach()).float() * slope).sum(1) for s, slope in pairs)

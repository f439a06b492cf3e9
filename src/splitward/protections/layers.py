"""Building blocks of protections that learn: the public model, and layers of their own."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from splitward.model.attention import Packed
from splitward.model.logits import Logits
from splitward.model.slices import Slice
from splitward.protections.base import Crossing, RunContext

_ROWS, _ROW_TOKENS = 16, 32


class PublicSlices:
    """The head and tail as published. They share the weights that the tuned ones leave frozen."""

    def __init__(self, context: RunContext) -> None:
        self._load = context.load_slice
        self._head, _, self._tail = context.cut.ranges(context.checkpoint.blocks)

    @cached_property
    def head(self) -> Slice:
        return self._load(self._head)

    @cached_property
    def tail(self) -> Slice:
        return self._load(self._tail)

    def chunked_logits(self, received: Tensor, lengths: tuple[int, ...], keep: Tensor) -> Logits:
        """What a server predicts by finishing the model itself."""
        return self.tail.chunked_logits(received, Packed(lengths), keep)


@dataclass(frozen=True)
class StateStatistics:
    """The mean and spread of the public head's states. No record goes into them."""

    centres: Tensor
    """[2, width]: of first tokens, whose states are outliers, and of all later ones."""
    spread: Tensor
    """[width]: each coordinate's standard deviation about its centre."""

    @classmethod
    @torch.no_grad()
    def of(cls, context: RunContext) -> Self:
        head = PublicSlices(context).head
        # Skewed to low ids, which tokenizers give to frequent tokens.
        draws = torch.rand(_ROWS * _ROW_TOKENS, generator=torch.Generator().manual_seed(0)) ** 3
        ids = (
            draws * min(len(head.checkpoint.tokenizer), head.checkpoint.config.vocab_size)
        ).long()
        states = head(head.embed(ids), Packed([_ROW_TOKENS] * _ROWS)).float()
        states = states.unflatten(0, (_ROWS, _ROW_TOKENS))
        later = states[:, 1:].flatten(0, 1)
        return cls(torch.stack([states[:, 0].mean(0), later.mean(0)]), later.std(0))

    def centre(self, crossing: Crossing) -> Tensor:
        return self.centres[crossing.layout.positions.clamp_max(1).to(self.centres.device)]

    def standardise(self, states: Tensor, crossing: Crossing) -> Tensor:
        # Clamped for the first token, which varies far more than the rest.
        return ((states - self.centre(crossing)) / self.spread).clamp(-8, 8).to(states.dtype)


RESIDUAL_SCALE = 0.1
"""For a wide layer that corrects a pretrained signal: one of Adam's steps would swamp it."""
_SPEED = 200


def initialise(module: nn.Module, context: RunContext, label: str) -> nn.Module:
    """Draw `module`'s matrices from the secret, as PyTorch would from its seed."""
    for name, weight in module.named_parameters():
        draws = 2 * context.secret.derive(label, name).uniform(*weight.shape) - 1
        weight.data.copy_(draws * weight.shape[1] ** -0.5 if weight.dim() == 2 else 0 * draws)
    return module.to(context.compute.device)


def mlp(context: RunContext, label: str, *widths: int, silent: bool = False) -> nn.Module:
    """Build linear layers with ReLU between them. A `silent` one starts by giving zeros."""
    linears = [nn.Linear(*pair) for pair in pairwise(widths)]
    layers = [layer for linear in linears for layer in (linear, nn.ReLU())][:-1]
    module = initialise(nn.Sequential(*layers), context, label)
    if silent:
        nn.init.zeros_(linears[-1].weight)
    return module.to(context.compute.dtype)


class FastParameter(nn.Module):
    """Learned numbers that move by whole units in a few steps, as a wide layer's outputs do."""

    def __init__(self, context: RunContext, start: float, count: int = 1) -> None:
        super().__init__()
        self._start = start
        self.turned = nn.Parameter(torch.zeros(count, device=context.compute.device))

    def forward(self) -> Tensor:
        return self._start + _SPEED * self.turned

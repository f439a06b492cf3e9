"""The loops that every solver here runs: over a data set, or on one tensor."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from splitward.attacks.solvers.budget import check_budget
from splitward.errors import SplitwardError
from splitward.model.compute import Compute


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Fix initial weights, dropout and order, and leave the caller's random state alone."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(seed)
        yield


def mixed_precision(compute: Compute) -> torch.autocast:
    """Weights stay in float32, and products run in the attacker's dtype."""
    return torch.autocast(compute.device.type, torch.bfloat16, compute.dtype == torch.bfloat16)


def adam(weights: Iterable[Tensor], decay: float = 0.0) -> torch.optim.Adam:
    return torch.optim.Adam(weights, 1e-3, weight_decay=decay, fused=True)


def epoch(
    optimiser: torch.optim.Optimizer, loss: Callable[[list[int]], Tensor], items: int, batch: int
) -> None:
    """One pass over `items` in a random order. `loss` is given the indices of a batch."""
    for indices in torch.randperm(items).split(batch):
        check_budget()
        optimiser.zero_grad()
        loss(indices.tolist()).backward()
        optimiser.step()


class Descent:
    """AdamW on one tensor, with the settings that BiSR's code gives every search."""

    def __init__(self, start: Tensor, lr: float, decay: float = 0.01) -> None:
        self.point = start.detach().float().clone().requires_grad_()
        self._optimiser = torch.optim.AdamW(
            [self.point], lr, eps=1e-6, weight_decay=decay, fused=True
        )

    @torch.enable_grad()
    def run(self, loss: Callable[[Tensor], Tensor], steps: int) -> Tensor:
        for _ in range(steps):
            check_budget()
            # The graph is kept because a loss may reuse one forward pass in every step.
            (self.point.grad,) = torch.autograd.grad(
                loss(self.point), self.point, retain_graph=True
            )
            self._optimiser.step()
        if not self.point.sum().isfinite():
            raise SplitwardError("the search diverged")
        return self.point.detach()

    @torch.no_grad()
    def reorder(self, rows: Tensor) -> None:
        """Permute the point's rows, and the optimiser's memory of them."""
        moments = [each for each in self._optimiser.state[self.point].values() if each.ndim]
        for tensor in (self.point, *moments):
            tensor.copy_(tensor[rows])

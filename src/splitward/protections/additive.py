"""Additive noise whose low bits say nothing of the value under it.

A sum of two floats can take only some values, and which ones depends on both terms, so it confirms
a guess at either (Jin et al., arXiv:2112.05307). Here the sum is taken in float64 and rounded to a
grid far coarser than its error. What is sent is then a function of the exact sum, and so is any
later cast of it.
"""

import torch
from torch import Tensor

_STEPS_IN_SCALE = 2**10


def add_noise(values: Tensor, scale: Tensor | float, noise: Tensor) -> Tensor:
    """`values + scale * noise` in float32, for float64 `noise` of about unit size."""
    spread = torch.as_tensor(scale).detach().cpu().double()
    # A power of two, so that the grid does not spell out a scale that depends on the record.
    step = (spread / _STEPS_IN_SCALE).clamp_min(2.0**-140).log2().floor().exp2()
    exact = values.detach().cpu().double().addcmul(spread, noise)
    snapped = exact.div_(step).round_().mul_(step).float().to(values.device)
    if not (values.requires_grad or torch.as_tensor(scale).requires_grad):
        return snapped
    plain = values + scale * noise.to(snapped)
    return snapped + (plain - plain.detach())

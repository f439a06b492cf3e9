"""Sequences laid end to end on the attacker's device, ready for a solver."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from splitward.attacks.base import Guess
from splitward.attacks.observations import Sighting
from splitward.errors import SplitwardError
from splitward.model.attention import Packed


class Traffic:
    """Each tensor is [tokens, width] in float32."""

    def __init__(self, sightings: Sequence[Sighting], width: int, device: torch.device) -> None:
        self.sightings, self._device = sightings, device
        self.lengths = [sighting.length for sighting in sightings]
        self.positions = Packed(self.lengths).positions.to(device)
        self._observed = [sighting.read(width) for sighting in sightings]

    @cached_property
    def sent(self) -> Tensor:
        return self._joined([each.sent for each in self._observed])

    @cached_property
    def returned(self) -> Tensor:
        return self._joined([each.returned for each in self._observed])

    @cached_property
    def gradient(self) -> Tensor:
        return self._joined([each.gradient for each in self._observed])

    def _joined(self, pieces: Sequence[Tensor | None]) -> Tensor:
        present = [piece for piece in pieces if piece is not None]
        if len(present) < len(pieces):
            raise SplitwardError("the transcript lacks a message that this attack reads")
        return torch.cat(present).to(self._device)

    def guesses(self, ids: Tensor, confidence: Tensor | None = None) -> list[Guess]:
        """Split [tokens] results into one guess for each sequence."""
        pieces = ids.cpu().split(self.lengths)
        if confidence is None:
            return [Guess(piece) for piece in pieces]
        return list(map(Guess, pieces, confidence.cpu().split(self.lengths)))

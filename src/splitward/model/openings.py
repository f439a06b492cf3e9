"""Sequences that open alike, with the states of each opening computed once.

In a causal model a token's state follows from the tokens before it, and slices have no dropout. So
one row can stand for a token in every sequence that has the same tokens up to there, and its
gradient is the sum of theirs.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splitward.data.batches import Openings
from splitward.model.attention import Continued, Layout, Mixer, Rule
from splitward.model.checkpoint import Checkpoint

COPIES_PER_TOKEN = 4
"""Attention copies an opening for each record. About this many copies take a token's memory."""


@dataclass(frozen=True)
class Shared:
    """A `Layout` with one row for each distinct token of `whole`, whose sequences start here.

    Only what relates tokens to each other sees every sequence in full. So windows, chunks,
    convolutions and recurrences act exactly as they do without sharing.
    """

    whole: Layout
    openings: Openings

    @property
    def positions(self) -> Tensor:
        spans = zip(self.openings.borrowed, self.openings.lengths, strict=True)
        return torch.cat([torch.arange(*span) for span in spans])

    @property
    def extents(self) -> Tensor:
        lengths, own = map(torch.tensor, (self.openings.lengths, self.openings.own_lengths))
        return lengths.repeat_interleave(own)

    def mix(self, mixer: Mixer, states: Tensor) -> Tensor:
        mixed = self.whole.mix(mixer, states.index_select(1, self.openings.rows))
        return mixed.index_select(1, self.openings.own)

    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        openings = self.openings
        key, value = (each.index_select(2, openings.rows) for each in (key, value))
        if not query.is_cpu or 2 * len(openings.own) > len(openings.rows):
            # The kernels for whole sequences need no mask, and a GPU's take them all in one call.
            output = self.whole.attend(rule, query.index_select(2, openings.rows), key, value)
            return output.index_select(1, openings.own)
        keys, values = (each.split(openings.lengths, 2) for each in (key, value))
        if isinstance(self.whole, Continued):
            for cache, *pair in zip(self.whole.caches, keys, values, strict=True):
                cache.extend(rule.block, *pair)
        pieces = zip(query.split(openings.own_lengths, 2), keys, values, strict=True)
        return torch.cat([rule.attend(*one).transpose(1, 2) for one in pieces], 1)


def sharing(whole: Layout, openings: Openings | None) -> Layout:
    """Give the layout of a batch, from that of its whole sequences."""
    return whole if openings is None else Shared(whole, openings)


def longest_sharing(checkpoint: Checkpoint) -> int:
    """Give the length up to which a sequence's opening does not depend on what follows it.

    An encoder reads both ways, and LongRoPE rotates all of a long sequence by another table.
    """
    if checkpoint.is_encoder:
        return 0
    rope: dict[str, Any] = getattr(checkpoint.config, "rope_parameters", None) or {}
    limits = [
        int(each.get("original_max_position_embeddings", 0))
        for each in (rope, *rope.values())
        if isinstance(each, dict) and each.get("rope_type") == "longrope"
    ]
    return min([checkpoint.max_positions, *limits])

"""Deal a step at home into passes, so that what its records open with is seldom computed twice."""

from collections.abc import Sequence
from typing import NamedTuple

from splitward.data.batches import borrowed_tokens, micro_batches, shared_length
from splitward.data.example import Example
from splitward.model.checkpoint import Checkpoint
from splitward.model.openings import COPIES_PER_TOKEN, longest_sharing
from splitward.settings import TrainSettings
from splitward.training.step import IN_FLIGHT
from splitward.training.trunk import HELD_IN_MAIN_MEMORY

# Small passes side by side use a CPU's cores better, so large ones must leave less work than this.
_WORTH_MERGING = 0.85


class Passes(NamedTuple):
    """The records of each pass of a step."""

    groups: list[list[Example]]
    merged: bool = False
    """Whether they are larger than micro-batches, and so must run one at a time."""


def plan_passes(
    examples: Sequence[Example], tokens: int, longest: int, most: int | None = None
) -> Passes:
    """Give micro-batches of about `tokens` tokens, or fewer passes if those share much more.

    Records share only up to the length `longest`. A merged pass computes `most` tokens at most, and
    no more than the micro-batches that would be under way at once.
    """
    usual, room = micro_batches(examples, tokens), max(tokens, *map(len, examples))
    if max(map(len, examples)) > longest:
        return Passes(usual)
    under_way = min(IN_FLIGHT * room, max(HELD_IN_MAIN_MEMORY, 2 * room))
    most = min(most or under_way, under_way)
    merged: list[list[Example]] = []
    computed = whole = 0
    for example in sorted(examples, key=lambda each: each.ids):
        computed += len(example) - (shared_length(merged[-1][-1], example) if merged else 0)
        whole += len(example)
        if not merged or computed > most or whole > COPIES_PER_TOKEN * most:
            merged.append([])
            computed = whole = len(example)
        merged[-1].append(example)
    pays = _computed(merged, longest) < _WORTH_MERGING * _computed(usual, longest)
    return Passes(merged, merged=True) if pays else Passes(usual)


def computed_tokens(
    examples: Sequence[Example], checkpoint: Checkpoint, settings: TrainSettings
) -> int:
    """Count the tokens that a step on these examples computes at home."""
    longest = longest_sharing(checkpoint)
    return _computed(plan_passes(examples, settings.micro_batch_tokens, longest).groups, longest)


def _computed(groups: Sequence[Sequence[Example]], longest: int) -> int:
    return sum(sum(map(len, group)) - sum(borrowed_tokens(group, longest)) for group in groups)

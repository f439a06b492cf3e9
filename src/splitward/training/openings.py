"""Deal a step at home into passes, so that what its records open with is seldom computed twice."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from splitward.data.batches import borrowed_tokens, micro_batches, shared_length
from splitward.data.example import Example
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute, share_cores
from splitward.model.openings import COPIES_PER_TOKEN, longest_sharing
from splitward.settings import TrainSettings
from splitward.training.generation import Predictor
from splitward.training.step import IN_FLIGHT
from splitward.training.trunk import HELD_IN_MAIN_MEMORY, LocalTrunk, Trunk

# Small passes side by side use a CPU's cores better, so large ones must leave less work than this.
_WORTH_MERGING = 0.85


class Passes(NamedTuple):
    """The records of each pass of a step."""

    groups: list[list[Example]]
    in_turn: bool = False
    """Whether they must run one at a time, as do those that are larger than micro-batches."""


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
    return Passes(merged, in_turn=True) if pays else Passes(usual)


@contextmanager
def share_of_cores(passes: Passes, trunk: Trunk | Predictor, compute: Compute) -> Iterator[int]:
    """Divide the cores among these passes. Gives how many are under way at once."""
    alone = passes.in_turn or (len(passes.groups) == 1 and not compute.is_accelerator)
    if alone and isinstance(trunk, LocalTrunk):
        with trunk.in_turn():
            yield 1
    else:
        with share_cores(compute.device) if trunk.same_machine else nullcontext():
            yield IN_FLIGHT


def computed_tokens(
    examples: Sequence[Example], checkpoint: Checkpoint, settings: TrainSettings
) -> int:
    """Count the tokens that a step on these examples computes at home."""
    longest = longest_sharing(checkpoint)
    return _computed(plan_passes(examples, settings.micro_batch_tokens, longest).groups, longest)


def _computed(groups: Sequence[Sequence[Example]], longest: int) -> int:
    return sum(sum(map(len, group)) - sum(borrowed_tokens(group, longest)) for group in groups)

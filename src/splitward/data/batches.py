"""Examples to steps, and steps to micro-batches: packed end to end, or padded to a fixed shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitward.data.example import Example, Part
from splitward.errors import InputError
from splitward.settings import TrainSettings

FILLER = 0
"""Any token will do: it follows the record, so a causal model's real positions never see it."""

# Sharing copies each block's keys and values. It must spare this much of a record, and of a batch.
_SHORTEST_OPENING, _LEAST_SPARED = 8, 0.05


@dataclass(frozen=True)
class Openings:
    """Which tokens of a batch have no row of their own, since another example opens with them."""

    lengths: list[int]
    borrowed: list[int]
    """How many of each example's first tokens."""
    rows: Tensor  # [all tokens]: the row that stands for each
    own: Tensor  # [rows]: each row's place among all tokens

    @property
    def own_lengths(self) -> list[int]:
        """The rows of each example: those of its last tokens."""
        return [length - some for length, some in zip(self.lengths, self.borrowed, strict=True)]


@dataclass(frozen=True)
class Batch:
    """Examples laid end to end."""

    examples: tuple[Example, ...]
    ids: Tensor  # [tokens]
    supervised: Tensor  # [labels]: the positions whose next token is trained
    labels: Tensor  # [labels]
    openings: Openings | None = None
    """Only at home. `ids` and `supervised` then count rows, and a row can have several labels."""

    @property
    def lengths(self) -> tuple[int, ...]:
        """The tokens in each example."""
        return tuple(map(len, self.examples))


def pack(examples: Sequence[Example], device: torch.device, share_up_to: int = 0) -> Batch:
    """Lay examples end to end on `device`, with no padding.

    If none is longer than `share_up_to`, an opening that several have is laid down once.
    """
    ids = torch.tensor([token for example in examples for token in example.ids])
    predicts = [flag for example in examples for flag in (*example.trained[1:], False)]
    supervised = torch.tensor(predicts).nonzero().squeeze(1)
    labels, openings = ids[supervised + 1], None

    def placed(tensor: Tensor) -> Tensor:
        """Made here and sent without blocking, so as not to wait for a GPU's queue of work."""
        return tensor.to(device, non_blocking=True)

    if any(borrowed := borrowed_tokens(examples, share_up_to)):
        rows, own = _shared_rows(examples, borrowed)
        openings = Openings(list(map(len, examples)), borrowed, placed(rows), placed(own))
        ids, supervised = ids[own], rows[supervised]
    return Batch(tuple(examples), placed(ids), placed(supervised), placed(labels), openings)


def shared_length(first: Example, second: Example) -> int:
    """Count the tokens that `second` can take from `first`. Its last is always its own."""
    pairs = enumerate(zip(first.ids, second.ids[:-1], strict=False))
    alike = next((at for at, (a, b) in pairs if a != b), min(len(first), len(second) - 1))
    return alike if alike >= _SHORTEST_OPENING else 0


def borrowed_tokens(examples: Sequence[Example], longest: int) -> list[int]:
    """Count each example's first tokens that `pack`, sharing up to `longest`, leaves out."""
    borrowed, none = [0] * len(examples), [0] * len(examples)
    if any(len(example) > longest for example in examples):
        return none
    for lender, taker in _neighbours(examples):
        borrowed[taker] = shared_length(examples[lender], examples[taker])
    return borrowed if sum(borrowed) >= _LEAST_SPARED * sum(map(len, examples)) else none


def _neighbours(examples: Sequence[Example]) -> list[tuple[int, int]]:
    """In sorted order, no earlier example shares more with one than the one just before it."""
    return list(pairwise(sorted(range(len(examples)), key=lambda index: examples[index].ids)))


def _shared_rows(examples: Sequence[Example], borrowed: Sequence[int]) -> tuple[Tensor, Tensor]:
    starts = [0, *accumulate(map(len, examples))]
    spans = zip(starts, borrowed, starts[1:], strict=False)
    own = torch.cat([torch.arange(start + some, stop) for start, some, stop in spans])
    rows = own.new_zeros(starts[-1]).index_copy(0, own, torch.arange(len(own)))
    each = rows.split(list(map(len, examples)))
    for lender, taker in _neighbours(examples):
        each[taker][: borrowed[taker]] = each[lender][: borrowed[taker]]
    return rows, own


def micro_batches(examples: Sequence[Example], tokens: int) -> list[list[Example]]:
    """Deal examples into groups of about `tokens` tokens each, as even as whole examples allow."""
    count = min(len(examples), -(-sum(map(len, examples)) // tokens))
    groups: list[list[Example]] = [[] for _ in range(count)]
    sizes = [0] * count
    for example in sorted(examples, key=len, reverse=True):
        smallest = sizes.index(min(sizes))
        groups[smallest].append(example)
        sizes[smallest] += len(example)
    return groups


@lru_cache(maxsize=2)
def _epoch_order(records: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(records)


def step_indices(records: int, per_step: int, seed: int, step: int) -> list[int]:
    """The records of a full step. A pure function, so the step is the whole data position."""
    return [
        int(_epoch_order(records, seed, position // records)[position % records])
        for position in range(step * per_step, (step + 1) * per_step)
    ]


def step_records(settings: TrainSettings, records: int, step: int) -> list[int]:
    """The records of one step of a run. The last is short if the last epoch ends within it."""
    per_step = settings.records_per_step
    chosen = step_indices(records, per_step, settings.seed, step)
    return chosen[: settings.records_sent(records) - step * per_step]


@dataclass(frozen=True)
class FixedShape:
    """Batches whose size, and the work done on them, say nothing of their records."""

    tokens: int
    """The length of every sequence."""
    tick: float = 0.0
    """Messages leave only on the ticks of a clock with this period in seconds; 0 for no clock."""

    def micro_batches(self, examples: Sequence[Example], tokens: int) -> list[list[Example]]:
        """Groups of about `tokens` padded tokens, which depend only on the count of examples."""
        size = max(1, tokens // self.tokens)
        return [list(examples[start : start + size]) for start in range(0, len(examples), size)]

    def pad(self, example: Example) -> Example:
        """Fill an example out to the fixed length. Raises `InputError` if it is longer."""
        spare = self.tokens - len(example)
        if spare < 0:
            raise InputError(
                f"a sequence has {len(example)} tokens, and padding hides only lengths up to "
                f"{self.tokens}; pad to more tokens, or lower --max-tokens"
            )
        return Example(
            example.ids + (FILLER,) * spare,
            example.parts + (Part.TEMPLATE,) * spare,
            example.trained + (False,) * spare,
        )

    def pack(self, examples: Sequence[Example], device: torch.device) -> Batch:
        """Pad each example, and lay them end to end."""
        return pack([self.pad(example) for example in examples], device)


def every_position(batch: Batch) -> Tensor:
    """[tokens]: the supervised positions, then the rest.

    Logits for the supervised ones alone would take a time that shows how long the responses are.
    """
    unsupervised = torch.ones_like(batch.ids).index_fill(0, batch.supervised, 0)
    return unsupervised.argsort(stable=True)

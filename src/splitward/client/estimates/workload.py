"""How much there is to do: a run's micro-batches, and the size of the blocks that they pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

from splitward.data.batches import FixedShape, borrowed_tokens, step_records
from splitward.data.example import Example
from splitward.model.adapters import targeted
from splitward.model.skeleton import Skeleton
from splitward.protections.stack import Stack
from splitward.settings import AdapterSettings, TrainSettings
from splitward.training.openings import plan_passes

_SAMPLED_STEPS, _SAMPLED_RECORDS = 64, 4096


@dataclass(frozen=True)
class BatchSize:
    """One micro-batch, padding and decoys included."""

    tokens: int
    """Those that are computed. A shared opening counts once."""
    borrowed: int
    """Those that are spared by sharing."""
    logits: int
    """The positions whose logits are made."""
    pairs: int
    """The sum of its sequences' squared lengths, which attention's work follows."""

    @classmethod
    def of(cls, examples: Sequence[Example], shape: FixedShape | None, share_up_to: int) -> Self:
        """Measure these examples as they would be packed."""
        lengths = [shape.tokens if shape else len(each) for each in examples]
        logits = sum(lengths) if shape else sum(sum(each.trained) for each in examples)
        borrowed = sum(borrowed_tokens(examples, share_up_to))
        return cls(sum(lengths) - borrowed, borrowed, logits, sum(length**2 for length in lengths))


@dataclass(frozen=True)
class Workload:
    """The steps that a run has left, and a sample of them that stands for all."""

    steps: int
    sample: list[list[BatchSize]]
    longest: int
    """The tokens of the longest sequence, which the sample may have missed."""
    evaluated: float
    """The held-out records of all evaluations, in steps' worth."""
    padded: bool
    """Whether every sequence is as long as the longest."""
    first_epoch: float
    """The share of its records that the run sees for the first time."""

    @classmethod
    def of(
        cls,
        examples: Sequence[Example],
        settings: TrainSettings,
        protections: Stack,
        *,
        longest: int,
        count: int | None = None,
        done: int = 0,
        evaluated: int = 0,
        share_up_to: int = 0,
    ) -> Self:
        """Lay out evenly spaced steps as training would.

        `examples` may be a sample of `count`. `evaluated` is in records, over all evaluations.
        Records of up to `share_up_to` tokens compute a shared opening once.
        """
        count, shape = count or len(examples), protections.shape
        steps, per_step = settings.total_steps(count) - done, settings.records_per_step
        sampled = min(steps, _SAMPLED_STEPS, math.ceil(_SAMPLED_RECORDS / per_step))
        size, sample = settings.micro_batch_tokens, []
        longest_seen = 0
        for index in range(sampled):
            numbers = step_records(settings, count, done + index * steps // sampled)
            chosen = [examples[number % len(examples)] for number in numbers]
            chosen, _ = protections.with_decoys(chosen, "train", numbers, count)
            if shape:
                groups = shape.micro_batches(chosen, size)
            else:
                groups = plan_passes(chosen, size, share_up_to).groups
            longest_seen = max(longest_seen, *map(len, chosen))
            sample.append([BatchSize.of(each, shape, share_up_to) for each in groups])
        if shape or (sampled == steps and count == len(examples)):
            longest = shape.tokens if shape else longest_seen
        first_epoch = min(1.0, count / settings.records_sent(count))
        return cls(steps, sample, longest, evaluated / per_step, bool(shape), first_epoch)

    @property
    def passes(self) -> float:
        """How many times the sample's work the run has. An evaluation only goes forward."""
        return (self.steps + self.evaluated / 2) / len(self.sample)

    @property
    def batches(self) -> list[BatchSize]:
        """Every micro-batch of the sample."""
        return [batch for step in self.sample for batch in step]

    @property
    def tokens(self) -> int:
        """The tokens of all the steps."""
        sampled = sum(batch.tokens + batch.borrowed for batch in self.batches)
        return self.steps * sampled // len(self.sample)

    def most_tokens(self, batches: int | None = None) -> int:
        """Give the most tokens in this many micro-batches of one step; by default, in all."""
        steps = [sorted((each.tokens for each in step), reverse=True) for step in self.sample]
        usual = steps[len(steps) // 2]
        steps.append([max(self.longest, usual[0]), *usual[1:]])
        return max(sum(step[:batches]) for step in steps)


@dataclass(frozen=True)
class SliceSize:
    """Some of a model's blocks, in counts that follow from its configuration alone."""

    blocks: int
    weights: int
    """With the embeddings or the output matrix, if the blocks come first or last."""
    trained: int
    products: int
    """The multiply-adds of a token's forward pass through the blocks' matrices."""
    activations: int
    """The numbers that a token leaves for the backward pass."""
    edges: list[int]
    """For each product that an offload would send away, its inputs plus its outputs."""
    offloaded: int
    """The weights of those products."""

    @classmethod
    def of(cls, skeleton: Skeleton, blocks: Sequence[range], tuning: AdapterSettings) -> Self:
        """Count these runs of blocks together."""
        numbers = {number for some in blocks for number in some}
        shapes = {n: s for n, s in skeleton.shapes.items() if skeleton.block_of(n) in numbers}
        weights = sum({skeleton.tied.get(n, n): math.prod(s) for n, s in shapes.items()}.values())
        products = sum(
            math.prod(shape[-2:]) * skeleton.uses(shape)
            for name, shape in shapes.items()
            if name.startswith(f"{skeleton.blocks_path}.") and len(shape) > 1
        )
        linear = {path: shapes[f"{path}.weight"] for b in blocks for path in skeleton.adapted(b)}
        adapters = sum(tuning.rank * sum(linear[path]) for path in targeted(linear, tuning))
        edges: list[int] = []
        for _, paths in groupby(linear, lambda path: path.rpartition(".")[0]):
            # In attention and in a feed-forward layer, all but the last matrix read the same rows.
            *first, last = (sum(linear[path]) for path in paths)
            shared = skeleton.checkpoint.width * (len(first) - 1)
            edges += [sum(first) - shared, last] if first else [last]
        return cls(
            len(numbers), weights, weights if tuning.full else adapters, products,
            sum(map(skeleton.activations, blocks)), edges, sum(map(math.prod, linear.values())),
        )  # fmt: skip

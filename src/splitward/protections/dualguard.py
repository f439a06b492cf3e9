"""Move head and tail away from the public ones before anything is sent, and keep them there."""

from collections.abc import Callable, Iterator, Sequence
from math import ceil
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from splitward.data.batches import Batch, pack, step_indices
from splitward.data.example import Example
from splitward.methods import Channel
from splitward.model.attention import Packed
from splitward.model.optimiser import Optimiser
from splitward.protections.base import Crossing, Protection, RunContext
from splitward.protections.crossing import Parts, Prediction
from splitward.protections.layers import RESIDUAL_SCALE, PublicSlices, initialise, mlp
from splitward.protections.mixins import LossMixin, WarmUpMixin
from splitward.settings import Strict

_RECORDS_A_STEP = _EPOCHS = 4
_INVERTER_WIDTH = 256
_INVERTER_LR = 3e-3
_STAND_IN_LR = 1e-3


class _Adversary(nn.Module):
    """The attack that the head learns to fool. It names only the tokens of `vocabulary`."""

    def __init__(self, width: int, vocabulary: Tensor) -> None:
        super().__init__()
        self._vocabulary = vocabulary
        self.gru = nn.GRU(width, _INVERTER_WIDTH, bidirectional=True)
        self.output = nn.Linear(2 * _INVERTER_WIDTH, len(vocabulary))

    def forward(self, states: Tensor, batch: Batch) -> Tensor:
        """Its cross-entropy on the batch's tokens."""
        read, _ = self.gru(pad_sequence(list(states.float().split(list(batch.lengths)))))
        rows = torch.cat([read[:length, row] for row, length in enumerate(batch.lengths)])
        return cross_entropy(self.output(rows), torch.searchsorted(self._vocabulary, batch.ids))


class DualGuard(WarmUpMixin, LossMixin, Protection):
    """DualGuard: an adversarial warm-up of head and tail, then a penalty that keeps its effect."""

    name = "dualguard"
    summary = (
        "A local warm-up teaches the head to fool an inverter and the tail to differ from the "
        "public one. Then the head is frozen, and the trunk is kept from suiting the public tail."
    )
    source = "Liu et al., DualGuard, ACL 2025"
    departures = (
        "The warm-up trains the run's own adapter, or with --full every weight. The authors' "
        "script trains a LoRA of rank 2 on attention, and their config's default is every weight.",
        "Its rate is higher than their 1e-5, which is for thousands of steps, and its gradients "
        "are clipped.",
        "The inverter learns from the run's records and names only their tokens. Theirs learns "
        "from WikiText.",
        "The tail goes on with the warm-up's adapter, where theirs gets a new one. There is no "
        "dropout, and stopping early is left to --patience.",
    )
    covers = alters = frozenset(Channel)
    utility = "preserving"
    ladder = ("",)

    class Options(Strict):
        steps: int | None = Field(
            default=None, ge=1, le=10**6, description="Of the warm-up. By default, 4 epochs."
        )
        start: Literal["random", "identity"] = Field(
            default="random",
            description="Of the trunk's stand-in. identity leaves the tail nearer the public one.",
        )
        lr: float = Field(default=3e-4, gt=0, le=1, description="Of head and tail in the warm-up.")
        inversion: float = Field(default=30.0, ge=0, le=1e4, description="Against the inverter.")
        divergence: float = Field(
            default=70.0, ge=0, le=1e4, description="Against the public tail."
        )
        retention: float = Field(default=10.0, ge=0, le=1e4, description="The same, afterwards.")

    options: Options

    def __init__(self, options: Strict, context: RunContext) -> None:
        super().__init__(options, context)
        self._public = PublicSlices(context)

    def warm_up(self, parts: Parts, examples: Sequence[Example]) -> Iterator[tuple[int, int]]:
        options, context, width = self.options, self.context, self.context.checkpoint.width
        steps = options.steps or ceil(_EPOCHS * len(examples) / _RECORDS_A_STEP)
        fitting, skips = ceil(steps / 2), options.start == "identity"
        tokens = {token for batch in self._batches(examples, steps) for token in batch.ids.tolist()}
        vocabulary = torch.tensor(sorted(tokens), device=context.compute.device)
        inverter = initialise(_Adversary(width, vocabulary), context, "inverter")
        stand_in = mlp(context, "stand-in", width, 2 * width, 2 * width, width, silent=skips)

        def inverter_loss(batch: Batch) -> Tensor:
            head = self._public.head
            loss: Tensor = inverter(head(head.embed(batch.ids), Packed(batch.lengths)), batch)
            return loss

        def warm_loss(batch: Batch) -> Tensor:
            layout = Packed(batch.lengths)
            states = parts.head(parts.head.embed(batch.ids), layout)
            output = states + RESIDUAL_SCALE * stand_in(states) if skips else stand_in(states)
            logits = parts.tail.chunked_logits(output, layout, batch.supervised)
            return (
                logits.losses(batch.labels).mean()
                + options.inversion * _inverse(inverter(states, batch))
                + options.divergence * _inverse(self._public_loss(output, batch))
            )

        rates = {_optimiser(inverter): _INVERTER_LR}
        for done in _descend(inverter_loss, self._batches(examples, fitting), rates):
            yield done, fitting + steps
        inverter.requires_grad_(False)
        rates = {Optimiser(parts.weights): options.lr, _optimiser(stand_in): _STAND_IN_LR}
        for done in _descend(warm_loss, self._batches(examples, steps), rates):
            yield fitting + done, fitting + steps

    def penalty(self, prediction: Prediction, crossing: Crossing) -> Tensor:
        loss = self._public_loss(prediction.received, crossing.batch)
        return self.options.retention * _inverse(loss)

    def _public_loss(self, output: Tensor, batch: Batch) -> Tensor:
        logits = self._public.chunked_logits(output, batch.lengths, batch.supervised)
        return logits.losses(batch.labels).mean()

    def _batches(self, examples: Sequence[Example], steps: int) -> Iterator[Batch]:
        seed = int(self.context.secret.derive("order").bits(1)) % 2**31
        for step in range(steps):
            chosen = step_indices(len(examples), _RECORDS_A_STEP, seed, step)
            yield pack([examples[index] for index in chosen], self.context.compute.device)


def _inverse(loss: Tensor) -> Tensor:
    return 1 / (loss + 1e-3)


def _optimiser(module: nn.Module) -> Optimiser:
    return Optimiser(dict(module.named_parameters()))


def _descend(
    loss: Callable[[Batch], Tensor], batches: Iterator[Batch], rates: dict[Optimiser, float]
) -> Iterator[int]:
    for done, batch in enumerate(batches, 1):
        with torch.enable_grad():
            loss(batch).backward()
        for optimiser, lr in rates.items():
            optimiser.accumulate()
            # An inverse loss starts with huge gradients, which would stall Adam for long after.
            optimiser.step(lr, min(1.0, (float(optimiser.squared_norm()) + 1e-12) ** -0.5))
        yield done

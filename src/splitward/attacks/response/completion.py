"""Finish the server's own output with the public tail, and PIDI, which starts from that."""

import torch
from pydantic import Field
from torch import Tensor

from splitward.attacks.base import NO_GUESS, BatchAttack, Guess
from splitward.attacks.forward.sip import SipOptions, fitted_inverter
from splitward.attacks.rehearsal import SAMPLED_TEXT
from splitward.attacks.sequences import ObservedSequence, SequenceBatch
from splitward.attacks.solvers.descent import match_patches, match_states, snap
from splitward.attacks.view import ServerView
from splitward.methods import Channel, Spec
from splitward.model.attention import Packed
from splitward.model.slices import Slice
from splitward.protections.base import Protection
from splitward.protections.stack import ProtectionSpecs


def response_positions(batch: SequenceBatch) -> Tensor:
    """[tokens]: what was generated, or outside generation every token but the first."""
    starts = [torch.full((each.length,), each.prompt_length or 1) for each in batch.sequences]
    return batch.positions >= torch.cat(starts).to(batch.positions)


@torch.no_grad()
def complete(tail: Slice, batch: SequenceBatch) -> tuple[Tensor, Tensor]:
    """[tokens] each: the tail's prediction for each response position, and its probability."""
    wanted = response_positions(batch)
    logits = tail.chunked_logits(batch.returned, Packed(batch.lengths), wanted.nonzero()[:, 0] - 1)
    probability, best = logits.by_row(lambda some: torch.stack(some.softmax(1).max(1), 1)).unbind(1)
    return (
        torch.full_like(batch.positions, NO_GUESS).masked_scatter(wanted, best.long()),
        probability.new_zeros(len(wanted)).masked_scatter(wanted, probability),
    )


class Completion(BatchAttack):
    """Model completion: reads the next tokens off the trunk's output."""

    name = "completion"
    summary = "Runs the public tail on the server's own output, and reads off the next tokens."
    source = "arXiv:2606.14210"
    departures = (
        "The paper attacks generation. In training and evaluation it gives the model's prediction "
        "of every token, since the server cannot see where the response starts.",
    )
    channel = Channel.RESPONSE
    batch_tokens = 1024

    @classmethod
    def adapts_to(cls, protection: Spec[Protection]) -> bool:
        """Where the client's tail reads the server's output as it is, so does the public one."""
        return cls.channel not in protection.method.alters

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return True

    def reads(self, view: ServerView, sequence: ObservedSequence) -> bool:
        return sequence.length > (sequence.prompt_length or 1)

    def read_batch(self, batch: SequenceBatch) -> list[Guess]:
        return batch.guesses(*complete(self.view.public_tail, batch))


class Pidi(BatchAttack):
    """PIDI: recovers prompt and response together, a patch at a time."""

    name = "pidi"
    summary = (
        "Starts the prompt from SIP and the response from model completion, then descends to "
        "match the states, patch by patch and at last all together."
    )
    source = Completion.source
    assumes = ("50 auxiliary texts",)
    departures = (
        "Built from accounts of the paper, not from its code. The patch length, steps, rate, "
        "cosine loss and snapping by cosine are guesses.",
        "Outside generation, each position starts from the surer of SIP and model completion.",
        SAMPLED_TEXT,
    )
    channel = Channel.RESPONSE
    batch_tokens = 1024
    most_sequences = 8
    brief = "epochs=8"

    class Options(SipOptions):
        texts: int = Field(default=50, ge=1)
        patch: int = Field(default=32, ge=1)
        patch_steps: int = Field(default=100, ge=0)
        joint_steps: int = Field(default=100, ge=0)
        rate: float = Field(default=0.3, gt=0)
        """The learning rate, in standard deviations of the embeddings, which vary by model."""

    options: Options

    def fit(self, view: ServerView) -> None:
        super().fit(view)
        self._inverter = fitted_inverter(view, self.options.texts, self.options.epochs)

    def read_batch(self, batch: SequenceBatch) -> list[Guess]:
        head, options = self.view.public_head, self.options
        points = head.embed(self._start(batch))
        problem = batch.sent, batch.lengths, options.rate * float(points.std())
        points = match_patches(head, points, *problem, options.patch_steps, options.patch)
        return batch.guesses(snap(head, match_states(head, points, *problem, options.joint_steps)))

    def _start(self, batch: SequenceBatch) -> Tensor:
        inverted, inverted_sure = self._inverter.read(batch.sent, batch.lengths)
        completed, completed_sure = complete(self.view.public_tail, batch)
        generated = torch.cat(
            [torch.full((s.length,), s.prompt_length is not None) for s in batch.sequences]
        ).to(inverted.device)
        return completed.where(completed_sure > inverted_sure * ~generated, inverted)

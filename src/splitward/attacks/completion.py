"""Model completion: finish the server's own output with the public tail."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitward.attacks.base import BEFORE_THE_TRUNK, NO_GUESS, Attack, Guess, alters
from splitward.attacks.observations import Sighting
from splitward.attacks.traffic import Traffic
from splitward.methods import Channel, Spec
from splitward.model.attention import Packed
from splitward.model.slices import Slice
from splitward.protections.base import Protection
from splitward.protections.stack import ProtectionSpecs


def response_positions(traffic: Traffic) -> Tensor:
    """[tokens]: what was generated, or outside generation every token but the first."""
    starts = [torch.full((each.length,), each.prompt_length or 1) for each in traffic.sightings]
    return traffic.positions >= torch.cat(starts).to(traffic.positions)


@torch.no_grad()
def complete(tail: Slice, traffic: Traffic) -> tuple[Tensor, Tensor]:
    """[tokens] each: the tail's prediction for each response position, and its probability."""
    wanted = response_positions(traffic)
    logits = tail.chunked_logits(
        traffic.returned, Packed(traffic.lengths), wanted.nonzero()[:, 0] - 1
    )
    probability, best = logits.by_row(lambda some: torch.stack(some.softmax(1).max(1), 1)).unbind(1)
    return (
        torch.full_like(traffic.positions, NO_GUESS).masked_scatter(wanted, best.long()),
        probability.new_zeros(len(wanted)).masked_scatter(wanted, probability),
    )


class Completion(Attack):
    name = "completion"
    summary = "Runs the public tail on the server's own output, and reads off the next tokens."
    source = "arXiv:2606.14210"
    departures = (
        "The paper attacks generation. In training and evaluation it gives the model's prediction "
        "of every token, since the server cannot see where the response starts.",
    )
    channel = Channel.RESPONSE

    @classmethod
    def adapts_to(cls, protection: Spec[Protection]) -> bool:
        """Where the client's tail reads the server's output as it is, so does the public one."""
        return not alters(protection, cls.channel, but=BEFORE_THE_TRUNK)

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return True

    def reads(self, sighting: Sighting) -> bool:
        return sighting.length > (sighting.prompt_length or 1)

    def recover(self, sightings: Sequence[Sighting]) -> list[Guess]:
        return [
            guess
            for traffic in self.attacker.batches(sightings, 1024)
            for guess in traffic.guesses(*complete(self.attacker.public_tail, traffic))
        ]

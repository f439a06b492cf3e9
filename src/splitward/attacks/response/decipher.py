"""Read answers off the trunk's output, where the client's tail is no longer the public one."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from splitward.attacks.base import NO_GUESS, Guess, is_split
from splitward.attacks.forward.decipher import CONVINCING, REFIT, BlackBoxAttack, Decipher
from splitward.attacks.response.completion import Completion, complete, response_positions
from splitward.attacks.sequences import ObservedSequence
from splitward.attacks.solvers.translation import Reading, tune
from splitward.attacks.view import ServerView
from splitward.methods import Channel
from splitward.model.adapters import make_trainable
from splitward.model.attention import Packed
from splitward.model.slices import Slice
from splitward.protections.stack import ProtectionSpecs

_LR = 1e-3


class DecipherResponse(BlackBoxAttack):
    """Reads answers as they enter the head again, or else through a tail that it has refitted."""

    name = "decipher-response"
    summary = (
        "Takes the answers from decipher, since each generated token enters the head again. Where "
        "that fails, it tunes its own tail on the run's last labels, and reads the trunk's output."
    )
    channel = Channel.RESPONSE
    reads = Completion.reads

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return is_split(protections) and not all(map(Completion.adapts_to, protections))

    def fit(self, view: ServerView) -> None:
        super().fit(view)
        self._forward = Decipher.of(view, self.options)

    def recover(self, sequences: Sequence[ObservedSequence]) -> list[Guess]:
        guesses = []
        for sequence, guess in zip(sequences, self._forward.recover(sequences), strict=True):
            batch = self.view.batch([sequence])
            assert guess.confidence is not None
            wanted = response_positions(batch)
            ids, trust = (each.to(wanted.device) for each in (guess.ids, guess.confidence))
            reading = Reading(ids.where(wanted, NO_GUESS), trust * wanted)
            if reading.share < CONVINCING:
                tail = self._tail if sequence.prompt_length else self.view.public_tail
                reading = reading.merged(Reading(*complete(tail, batch)))
            guesses += batch.guesses(*reading)
        # The server computes this channel from the states, so it hides whatever they do.
        self.doubt = self._forward.doubt
        return guesses

    @cached_property
    def _tail(self) -> Slice:
        """A tail that has learned, as the client's did, to predict the run's last labels."""
        footholds, knowledge = self._forward.footholds, self.view.knowledge
        if not footholds.trained:
            return self.view.public_tail
        pool = footholds.pool(footholds.trained[-1:])
        ids, trust = footholds.labels(pool)
        trust = trust * (trust > CONVINCING)
        tail = Slice(knowledge.checkpoint, self.view.public_tail.blocks, knowledge.compute)

        def loss(places: slice, layout: Packed) -> Tensor:
            keep = (layout.positions.to(ids.device) > 0) & (trust[places] > 0)
            keep[-1] |= not keep.any()  # A step needs a row, if only one of no weight.
            rows = torch.nonzero(keep)[:, 0]
            logits = tail.chunked_logits(pool.returned[places], layout, rows - 1)
            return logits.losses(ids[places][rows].clamp_min(0)) @ trust[places][rows] / len(rows)

        tune(make_trainable(REFIT, tail), loss, pool.lengths, self.options.steps, _LR)
        return tail

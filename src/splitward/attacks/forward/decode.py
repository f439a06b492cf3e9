"""Read states with the public head: by a table, by a linear probe, or by checking guesses."""

from collections.abc import Sequence

from torch import Tensor

from splitward.attacks.base import BatchAttack, Guess, shows_states
from splitward.attacks.rehearsal import fitted_probe, openers, quick_head, token_table
from splitward.attacks.sequences import SequenceBatch
from splitward.attacks.solvers.linear import Neighbours
from splitward.attacks.solvers.priors import Forecast, by_rank
from splitward.attacks.solvers.search import TokenSearch, settle
from splitward.attacks.view import ServerView
from splitward.methods import Channel
from splitward.protections.stack import ProtectionSpecs

_SWEEPS = 6


class Decode(BatchAttack):
    """Checks candidate tokens against the observed states, through the attacker's own head."""

    name = "decode"
    summary = (
        "Shortlists tokens with the probe, runs them through the public head, and keeps those "
        "whose states match."
    )
    channel = Channel.FORWARD
    undoes = frozenset({"noise", "smashed-dp", "dp-forward"})

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return shows_states(protections)

    def fit(self, view: ServerView) -> None:
        super().fit(view)
        self._head, self._probe = view.public_head, fitted_probe(view)
        quick_head(view)  # A probe from the cache has not made it.

    def read_batch(self, batch: SequenceBatch) -> list[Guess]:
        states, shared, key = self.states(batch), self.view.shared, (Decode, *batch.sequences)
        # Where a subclass finds nothing to undo, as in its control, decode has done its work.
        if type(self) is not Decode and key in shared:
            head, probe, guesses = shared[key]
            if head is self._head and probe is self._probe and states.equal(batch.sent):
                return list(guesses)
        search = self.search(states, batch.lengths)
        guesses = batch.guesses(search.ids, search.confidence())
        if type(self) is Decode:
            shared[key] = self._head, self._probe, guesses
        return list(guesses)

    def states(self, batch: SequenceBatch) -> Tensor:
        """What was sent, as nearly as this attack can turn it into the public head's output."""
        return batch.sent

    def search(self, states: Tensor, lengths: Sequence[int], sweeps: int = _SWEEPS) -> TokenSearch:
        # One sweep is a step of another attack, which goes on to learn from the exact states.
        is_plain = sweeps > 1 and self._head is self.view.public_head
        head = quick_head(self.view) if is_plain else self._head
        search = TokenSearch(head, self._probe, states, lengths, openers(head))

        def forecast() -> Forecast:
            return Forecast.of(self.view.public_rest, search.states, lengths)

        settle(search, sweeps, None if head.checkpoint.is_encoder else forecast)
        return search


class ProbeAttack(BatchAttack):
    """Reads each state linearly, with no look at its context."""

    name = "probe"
    summary = (
        "Fits a linear model of each token's state on random tokens, under the protection's "
        "noise, and names the likeliest token at each position on its own."
    )
    channel = Channel.FORWARD

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return shows_states(protections)

    def fit(self, view: ServerView) -> None:
        super().fit(view)
        self._probe = fitted_probe(view)

    def read_batch(self, batch: SequenceBatch) -> list[Guess]:
        log_prior = by_rank(self._probe.vocabulary, batch.sent.device).log()
        points = self._probe.locate(batch.sent, batch.positions)
        return batch.guesses(self._probe.best(points, 1, log_prior)[:, 0])


class Nearest(BatchAttack):
    """Nearest-neighbour inversion against a table of the public head's outputs."""

    name = "nearest"
    summary = (
        "Runs every token through the public head once, and names the one whose state is nearest."
    )
    departures = (
        "A transformer's state depends on context, so every token is tabled after the same few.",
        "A sequence's first state is unlike any in the table, and is usually missed.",
    )
    channel = Channel.FORWARD

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return shows_states(protections)

    def fit(self, view: ServerView) -> None:
        super().fit(view)
        self._neighbours = Neighbours(token_table(view.knowledge, view.cut.head))

    def read_batch(self, batch: SequenceBatch) -> list[Guess]:
        return batch.guesses(self._neighbours.nearest(batch.sent))

"""What an attack is: a few declarations, `fit` on the server's view, and `recover`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from splitward.attacks.sequences import (
    NO_GUESS,
    Guess,
    ObservedSequence,
    SequenceBatch,
    sample_evenly,
)
from splitward.attacks.view import ServerView
from splitward.methods import Channel, Method, Spec
from splitward.protections.base import Protection
from splitward.protections.stack import ProtectionSpecs
from splitward.schemes.opening import scheme_of
from splitward.settings import Strict

__all__ = ["NO_GUESS", "Attack", "Guess", "NotApplicable"]


def is_split(protections: ProtectionSpecs) -> bool:
    """Whether the server runs whole blocks between the client's head and tail."""
    return scheme_of(protections).kind == "split"


def shows_states(protections: ProtectionSpecs) -> bool:
    """Whether the server, or two that collude, can see the states at the cut."""
    return is_split(protections) or scheme_of(protections).servers == 2


def alters(protection: Spec[Protection], channel: Channel) -> bool:
    """Whether a protection may change how this channel's tensors follow from the text."""
    altered = protection.method.alters
    # The trunk's output follows from its input.
    return channel in altered or (channel == Channel.RESPONSE and Channel.FORWARD in altered)


class NotApplicable(Exception):
    """Raised by an attack when the view lacks what it reads. The message says what."""


class Attack(Method, ABC):
    """A way to read text back from what a server saw.

    A subclass declares `name`, `summary` and `channel`, and implements `recover`. It is found in
    any file under `attacks/`, through the entry point `splitward.attacks`, or passed as a class.
    It gets a `ServerView` and nothing else. A broken attack looks like privacy, so it raises
    when it fails. Only the words of a `SplitwardError` reach a report, since any other error
    could quote a record. In long loops it calls `solvers.budget.check_budget`, as `view.batches`
    does for it.

    Args:
        options: An instance of the nested `Options` class. By default, its defaults.

    Example:
        >>> class NearestEmbedding(Attack):
        ...     name = "nearest-embedding"
        ...     summary = "Names the token whose embedding is nearest to each state."
        ...     channel = Channel.FORWARD
        ...
        ...     def fit(self, view):
        ...         super().fit(view)
        ...         self.table = view.public_head.model.get_input_embeddings().weight.float()
        ...
        ...     def recover(self, sequences):
        ...         guesses = []
        ...         for batch in self.view.batches(sequences):
        ...             guesses += batch.guesses(torch.cdist(batch.sent, self.table).argmin(1))
        ...         return guesses
    """

    channel: ClassVar[Channel]
    schemes: ClassVar[frozenset[str] | None] = None
    """The kinds of scheme that it reads. By default, any whose view has states."""
    reads_text: ClassVar[bool] = True
    """If not, it has no part in a verdict, where its finding no text would look like safety."""
    pools: ClassVar[bool] = False
    """Whether it reads only what sequences have in common, and so cannot vouch for a channel."""
    assumes: ClassVar[tuple[str, ...]] = ()
    """What it needs beyond the transcript, the public checkpoint and the protection's algorithm."""
    undoes: ClassVar[frozenset[str]] = frozenset()
    """The protections that it is built to undo."""
    brief: ClassVar[str] = ""
    """Options that shorten it, for an audit that runs every attack."""
    most_sequences: ClassVar[int | None] = None
    """For a slow attack: how many of an audit's sequences it takes on."""

    view: ServerView
    """What `fit` was given."""
    doubt: str = ""
    """Set by an attack that knows its failure on this view to be no evidence of safety: why."""

    def __init__(self, options: Strict | None = None) -> None:
        self.options = self.Options() if options is None else options

    @classmethod
    def describe(cls) -> dict[str, Any]:
        return super().describe() | {"channel": cls.channel, "assumes": list(cls.assumes)}

    @classmethod
    def adapts_to(cls, protection: Spec[Protection]) -> bool:
        """Whether its failure under this protection means anything."""
        return protection.method.name in cls.undoes or not alters(protection, cls.channel)

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        """Whether it is strong and quick enough for the default audit of this stack."""
        return False

    @classmethod
    def check_applies(cls, view: ServerView) -> None:
        """Raise `NotApplicable` if this scheme or model never shows what the attack reads."""
        if not (view.has_states if cls.schemes is None else view.scheme in cls.schemes):
            raise NotApplicable(f"it does not read the {view.scheme} scheme")
        if cls.channel != Channel.FORWARD and view.knowledge.checkpoint.is_encoder:
            raise NotApplicable("it reads next-token predictions, and an encoder makes none")

    def reads(self, view: ServerView, sequence: ObservedSequence) -> bool:
        """Whether this sequence has what the attack needs."""
        return self.channel != Channel.BACKWARD or sequence.has_gradient

    def sample(self, sequences: Sequence[ObservedSequence]) -> Sequence[ObservedSequence]:
        """Those of an audit's sequences that it takes on."""
        return sample_evenly(sequences, self.most_sequences)

    def fit(self, view: ServerView) -> None:
        """Prepare once, before any sequence is attacked. An override calls this one first.

        Args:
            view: What the server saw and knows. It is kept as `self.view`.

        Raises:
            NotApplicable: The view lacks what this attack needs.
        """
        self.view = view

    @abstractmethod
    def recover(self, sequences: Sequence[ObservedSequence]) -> list[Guess]:
        """Guess the tokens of some of the view's sequences.

        Args:
            sequences: Those to read. The attack may learn from all of `self.view.sequences`.

        Returns:
            One guess for each, in order. On failure raise: never return a guess of nothing.
        """


class BatchAttack(Attack):
    """An attack that reads a batch of sequences at a time, so that memory stays bounded."""

    batch_tokens: ClassVar[int] = 4096
    """About how many tokens a batch may have."""

    @abstractmethod
    def read_batch(self, batch: SequenceBatch) -> list[Guess]:
        """One guess for each sequence of the batch, as `batch.guesses` makes them."""

    def recover(self, sequences: Sequence[ObservedSequence]) -> list[Guess]:
        batches = self.view.batches(sequences, self.batch_tokens)
        return [guess for batch in batches for guess in self.read_batch(batch)]

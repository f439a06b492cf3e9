"""The base class of protections, and what one is told of the run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from splitward.methods import Channel, Method
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.slices import Slice
from splitward.model.streamed import Stream, StreamedSlice
from splitward.protections.crossing import Crossing as Crossing
from splitward.protections.mixins import require_mixins
from splitward.secret import Secret, digest
from splitward.settings import Cut, Strict, TrainSettings

WARM_UP = "warm-up"
"""The phase of the steps that `LossMixin.forward_only_steps` asks for."""


@dataclass(frozen=True)
class RunContext:
    """The run that a protection is part of: its model, cut, device, secret and settings."""

    checkpoint: Checkpoint
    cut: Cut
    compute: Compute
    secret: Secret
    training: TrainSettings = TrainSettings()
    stream: Stream | None = None
    """What reads the model's blocks from disk, if they are not held."""

    def load_slice(self, blocks: range) -> Slice:
        """Load some of the public model's blocks, streamed if the run's are."""
        if self.stream:
            return StreamedSlice(self.checkpoint, blocks, self.compute, self.stream)
        return Slice(self.checkpoint, blocks, self.compute)


@dataclass(frozen=True)
class Guarantee:
    """A true differential-privacy bound."""

    epsilon: float
    delta: float
    unit: str
    """What it hides a change of, such as "one record"."""
    channel: Channel


class Protection(Method, nn.Module):
    """A defense that changes what the data owner sends to the server.

    A subclass sets `name`, `summary`, `covers` and `utility`, and overrides `outgoing`, `incoming`
    or both. To act on text, tokens, batches, the loss or the gradient, it also inherits a mix-in
    of `splitward.protections.mixins`. Its parameters are trained, saved and resumed with the
    model's.

    Args:
        options: The values of its SPEC, as an instance of its nested `Options`.
        context: The run. Its secret is this protection's alone.

    Raises:
        TypeError: Where a subclass is defined, if it has a hook without that hook's mix-in.

    Example:
        >>> class Sign(Protection):
        ...     name, summary = "sign", "Sends only the sign of each coordinate."
        ...     covers, utility = frozenset({Channel.FORWARD}), "degrading"
        ...
        ...     def outgoing(self, states, crossing):
        ...         return states + (states.sign() - states).detach()
    """

    covers: ClassVar[frozenset[Channel]]
    """The channels that it sets out to protect."""
    alters: ClassVar[frozenset[Channel]] = frozenset(Channel)
    """What it changes: what the trunk reads (FORWARD), the gradient that is sent (BACKWARD), or
    how the tail reads the trunk's output (RESPONSE). There, only an attack that lists it in
    `undoes` counts as adapted. It is never inherited, and undeclared it is every channel."""
    utility: ClassVar[Literal["degrading", "preserving"]]
    """Whether it buys privacy with accuracy (Balsa, arXiv:2308.12514)."""
    private_options: ClassVar[frozenset[str]] = frozenset()
    """Options, such as a path, that stay out of transcripts. They must have defaults."""
    assumption: ClassVar[str | None] = None
    """Set only if it is safe by construction: what the proof rests on."""
    ladder: ClassVar[tuple[str, ...]] = ()
    """The options that `plan` tries, weakest first; "" is its defaults."""
    changes_model: ClassVar[bool] = False
    """Whether it adds layers to the model, so that the adapter alone is not what was trained."""
    trains_head: ClassVar[bool] = False
    """Whether it works only by training the head, and so does nothing to a frozen one."""
    causal_only: ClassVar[bool] = False
    """Whether it makes no sense for an encoder, whose records have one label each."""
    earlier_options: ClassVar[Sequence[Mapping[str, Any]]] = ()
    """The defaults under which it acts as each earlier version did, for the runs begun then."""
    learning_rate: float = 1e-3
    """For its own parameters."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        require_mixins(cls)
        cls.alters = frozenset(vars(cls).get("alters", Channel))
        # No stock attack was tried against an outsider's method, whatever that says of itself.
        if not cls.is_built_in():
            cls.alters = cls.alters.union(getattr(cls, "covers", ())) or frozenset(Channel)

    def __init__(self, options: Strict, context: RunContext) -> None:
        super().__init__()
        self.options, self.context = options, context

    @classmethod
    def describe(cls) -> dict[str, Any]:
        """Give its entry in `splitward methods --json`."""
        return super().describe() | {"covers": sorted(cls.covers), "utility": cls.utility}

    def outgoing(self, states: Tensor, crossing: Crossing) -> Tensor:
        """Change the head's [tokens, width] output before it is sent."""
        return states

    def incoming(self, states: Tensor, crossing: Crossing) -> Tensor:
        """Change the server's [tokens, width] output before the tail reads it."""
        return states

    def guarantees(self, sends: int) -> Sequence[Guarantee]:
        """Give the bounds on its own output when one record crosses `sends` times.

        Report only those that `Stack.guarantees` gives, which hold for what is sent.
        """
        return ()

    def secret_for(self, crossing: Crossing, *labels: str) -> Secret:
        """Derive the secret for one message, from which to draw anything random.

        It follows all that the message is made from, so the same message always gets the same
        noise, and no other message gets that noise. `incoming` gets that of `outgoing`, and
        `incoming_gradient` that of `outgoing_gradient`. A run sends a message that drew on it only
        once.
        """
        crossing.noisy.add(self)
        made_from = crossing.origin, repr(self.options), crossing.subjects.get(self, "")
        return self.context.secret.derive(digest(*crossing.place, *made_from), *labels)

    def get_extra_state(self) -> Tensor | None:
        """Give what a checkpoint must keep besides its parameters, for `set_extra_state`."""
        return None

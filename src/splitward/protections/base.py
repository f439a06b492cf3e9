"""What a protection is: a few declarations, and the hooks that it overrides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from splitward.data.example import Example
from splitward.data.padding import FixedShape
from splitward.data.records import Record
from splitward.methods import Channel, Method
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.protections.crossing import Crossing as Crossing
from splitward.protections.crossing import Parts as Parts
from splitward.protections.crossing import Prediction as Prediction
from splitward.secret import Secret, digest
from splitward.settings import Cut, Strict, TrainSettings

WARM_UP = "warm-up"


@dataclass(frozen=True)
class Setting:
    """Where a protection runs."""

    checkpoint: Checkpoint
    cut: Cut
    compute: Compute
    secret: Secret
    training: TrainSettings = TrainSettings()


@dataclass(frozen=True)
class Guarantee:
    """A true differential-privacy bound."""

    epsilon: float
    delta: float
    unit: str
    """What it hides a change of, such as "one record"."""
    channel: Channel


class Protection(Method, nn.Module):
    covers: ClassVar[frozenset[Channel]]
    """The channels that it sets out to protect."""
    utility: ClassVar[Literal["degrading", "preserving"]]
    """Whether it buys privacy with accuracy (Balsa, arXiv:2308.12514)."""
    private_options: ClassVar[frozenset[str]] = frozenset()
    """Options, such as a path, that stay out of transcripts. They must have defaults."""
    assumption: ClassVar[str | None] = None
    """Set only if it is safe by construction: what the proof rests on."""
    ladder: ClassVar[tuple[str, ...]] = ()
    """The options that `plan` tries, weakest first; "" is its defaults."""
    topology: ClassVar[str] = "split"
    """How the work is shared with servers: a key of `training.topologies.TOPOLOGIES`."""
    servers: ClassVar[int] = 1
    changes_model: ClassVar[bool] = False
    """Whether it adds layers to the model, so that the adapter alone is not what was trained."""
    trains_head: ClassVar[bool] = False
    """Whether it works only by training the head, and so does nothing to a frozen one."""
    learning_rate: float = 1e-3
    """For its own parameters, which are trained, saved and resumed with the model's."""

    def __init__(self, options: Strict, setting: Setting) -> None:
        super().__init__()
        self.options, self.setting = options, setting

    @classmethod
    def describe(cls) -> dict[str, Any]:
        return super().describe() | {"covers": sorted(cls.covers), "utility": cls.utility}

    def guarantees(self, sends: int) -> Sequence[Guarantee]:
        """The bounds on its own output when one record crosses `sends` times.

        Report only those that `Stack.guarantees` gives, which hold for what is sent.
        """
        return ()

    def secret_for(self, crossing: Crossing, *labels: str) -> Secret:
        """The secret for one message. It follows all that the message is made from, so the same
        message always gets the same noise, and no other message gets that noise.

        `incoming` gets that of `outgoing`, and `incoming_gradient` that of `outgoing_gradient`.
        A run sends a message that drew on it only once: see `training.outbox`.
        """
        crossing.noisy.add(self)
        made_from = crossing.origin, repr(self.options), crossing.subjects.get(self, "")
        return self.setting.secret.derive(digest(*crossing.place, *made_from), *labels)

    def rewrite(self, text: str) -> str:
        """Change a record's or a prompt's text before it is tokenised."""
        return text

    def rewrite_record(self, record: Record, number: int) -> Record:
        """`rewrite` each turn. Override both if the result should depend on `number`, which tells
        this record from the run's others."""
        return record.map_text(self.rewrite)

    def restore(self, text: str) -> str:
        """Undo `rewrite` in a whole generated answer."""
        return text

    def trunk_entry(self) -> Tensor | None:
        """A [width, width] matrix for the trunk to multiply its input by. The server sees it."""
        return None

    def outgoing(self, states: Tensor, crossing: Crossing) -> Tensor:
        """Change the head's [tokens, width] output before it is sent."""
        return states

    def tokens(self, ids: Tensor, crossing: Crossing) -> Tensor:
        """Change the [tokens] that the head reads. The labels stay as they are."""
        return ids

    def incoming(self, states: Tensor, crossing: Crossing) -> Tensor:
        """Change the server's [tokens, width] output before the tail reads it."""
        return states

    def penalty(self, prediction: Prediction, crossing: Crossing) -> Tensor | None:
        """A loss to add at the tail, on the scale of one token's."""
        return None

    def label_weights(self, prediction: Prediction, crossing: Crossing) -> Tensor | None:
        """[labels]: how much each counts in the gradient sent. The tail learns from all alike."""
        return None

    def outgoing_gradient(self, gradient: Tensor, crossing: Crossing) -> Tensor:
        """Change the [tokens, width] gradient before it is sent."""
        return gradient

    def incoming_gradient(self, gradient: Tensor, crossing: Crossing) -> Tensor:
        """Change the gradient that the server returns for the head."""
        return gradient

    def warm_up(self, parts: Parts, examples: Sequence[Example]) -> Iterator[tuple[int, int]]:
        """Train head and tail before anything is sent, yielding (steps done, of how many).

        The head is frozen from then on.
        """
        yield from ()

    def fixed_shape(self) -> FixedShape | None:
        """The one shape, and the pace, at which all sequences are to cross."""
        return None

    def forward_only_steps(self) -> int:
        """How many of the first steps send no gradient. Their phase is WARM_UP."""
        return 0

    def decoys(self, phase: str, numbers: Sequence[int], among: int) -> Sequence[Example]:
        """Sequences to send beside the records that have these `numbers`, out of `among`."""
        return ()

"""What the hooks of a protection are shown."""

from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from splitward.data.batches import Batch
from splitward.model.adapters import Weights
from splitward.model.attention import Layout, Packed
from splitward.model.logits import Logits
from splitward.model.openings import sharing
from splitward.model.slices import Slice
from splitward.wire.messages import Mode


@dataclass
class Crossing:
    """One micro-batch on its way to the server and back."""

    mode: Mode
    phase: str
    step: int
    part: int
    batch: Batch
    """In generation, the sequences so far."""
    lengths: tuple[int, ...]
    """How many tokens of each sequence cross: all of them, but in generation only the newest."""
    rows: tuple[int, ...] = ()
    """In generation, which prompt each sequence continues."""
    decoys: tuple[bool, ...] = ()
    """Which sequences are decoys, if any are."""
    real: tuple[int, ...] = ()
    """In generation, the lengths of prompts that cross whole and padded."""
    origin: bytes = b""
    """A digest of the protections' own weights and, in generation, of the whole prompts."""

    layout: Layout = field(init=False, repr=False)
    """The head's on the way out, and the tail's on the way back."""
    embeddings: Tensor = field(init=False, repr=False)
    """The head's [tokens, width] input."""
    notes: dict[object, Tensor] = field(default_factory=dict, repr=False)
    """What a protection keeps, under itself, from one hook for a later one."""
    penalties: list[Tensor] = field(default_factory=list, repr=False)
    """Losses that `outgoing` adds, each on the scale of one token's."""
    carried: list[tuple[Tensor, Tensor]] = field(default_factory=list, repr=False)
    subjects: dict[object, Tensor] = field(default_factory=dict, repr=False)
    """Under each protection, the tensor that it was last given to protect. Its noise follows it."""
    noisy: set[object] = field(default_factory=set, repr=False)
    """The protections that have drawn noise for it."""

    @property
    def packing(self) -> Layout:
        """The layout of its rows, outside generation."""
        return sharing(Packed(self.lengths), self.batch.openings)

    @property
    def place(self) -> tuple[str, int, int, str, Tensor]:
        """What tells it from every other micro-batch of a run, but not from a retry of itself."""
        return self.phase, self.step, self.part, str(self.batch.lengths), self.batch.ids

    def carry(self, tensor: Tensor) -> Tensor:
        """Take a tensor past the server to the tail. The head's one backward pass waits for it."""
        if not tensor.requires_grad:
            return tensor
        self.carried.append((tensor, tensor.detach().requires_grad_()))
        return self.carried[-1][1]


class Prediction:
    """The tail's work on one micro-batch in training."""

    def __init__(self, received: Tensor, logits: Logits | Tensor, loss: Tensor) -> None:
        self.received = received
        """[tokens, width], as the server returned it."""
        self.chunked = logits if isinstance(logits, Logits) else Logits(logits)
        """The [labels, vocabulary] logits. `by_row` measures them in bounded memory."""
        self.loss = loss
        """The mean over its labels."""

    @cached_property
    def logits(self) -> Tensor:
        """All of `chunked` at once, which for a long record takes gigabytes."""
        return self.chunked.whole()


@dataclass(frozen=True)
class Parts:
    """The data owner's model, for a warm-up."""

    head: Slice
    tail: Slice
    weights: Weights

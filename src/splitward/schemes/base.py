"""What a scheme is: the client's side, the server's side and the attacker's view of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from splitward.errors import InputError
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.protections.base import Protection, RunContext
from splitward.protections.stack import ProtectionSpecs
from splitward.training.generation import Predictor
from splitward.training.model import ClientModel
from splitward.training.trunk import Trunk
from splitward.wire.connection import Connection
from splitward.wire.frames import Frame
from splitward.wire.messages import Backward, Forward, Handshake, Mode, Open
from splitward.wire.transcript import Exchange, Transcript
from splitward.wire.transport import Limits


class Job(Protocol):
    """One client's work on a server. It gets each request after the handshake, in order."""

    def handle(self, request: Frame) -> Frame | Future[Frame]: ...


@dataclass(frozen=True)
class Host:
    """What a server lends to a job."""

    checkpoint: Checkpoint
    compute: Compute
    limits: Limits
    workers: Executor
    """For work that may run beside other requests."""
    start_trunk: Callable[[Frame], Job]
    """Starts the job of a split from an `Open` frame, on this server's device or ranks."""


@dataclass(frozen=True)
class Transfer:
    """One exchange of states or gradients in a transcript, and the micro-batch that it is of."""

    exchange: Exchange
    place: tuple[Mode, str, int, int]
    """Mode, phase, step and part."""
    sequences: int
    tokens: int
    backward: bool = False


@dataclass(frozen=True)
class OffloadCosts:
    """What it costs to have servers make a product, forward and backward, for one token."""

    bytes_per_edge: int
    """The traffic, for each of the product's inputs and outputs."""
    byte_seconds: float
    """A client core's time to hide, encrypt, move and check one of those bytes."""
    message_seconds: float
    """Its time for a request and the reply, whatever their size."""
    server_slowdown: float
    """How many times as long as a plain product a server's takes."""


class Scheme(Protection, ABC):
    """A way to share a model's work with servers.

    A SPEC names at most one, among its protections; with none, the scheme is `Split`. So a scheme
    is registered, and declares what it covers, as a protection does. It adds three things: `open`
    on the client, `serve` on the server, and `view` for attacks.

    Whatever it does to the tensors belongs in the trunk that `open` gives. A session that is not
    connected, as in a warm-up at home, runs a plain trunk without it.
    """

    kind: ClassVar[str]
    """The protocol's name, by which an attack says that it can read its transcripts."""
    handshake: ClassVar[type[Handshake]]
    """The message that starts its job. Its `op` is "open-" and a word of its own."""
    view: ClassVar[str] = "splitward.attacks.view:ServerView"
    """The class that shows its transcripts to attacks, as `module:Class`."""
    servers: ClassVar[int] = 1
    trains: ClassVar[bool] = True
    pads_to_max_tokens: ClassVar[bool] = False
    """Whether every record crosses at the length of `max_tokens`."""
    checks_replies: ClassVar[bool] = False
    """Whether it verifies every result of a server before using it."""
    continuations: ClassVar[frozenset[str]] = frozenset()
    """The ops of its requests that go on with the pass that the last `Forward` laid out."""
    costs: ClassVar[OffloadCosts | None] = None
    """If its servers make all the frozen products, what that costs. Estimates need it."""
    causal_only = True

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "handshake" in vars(cls) and not is_handshake(cls.handshake.op):
            raise TypeError(f"the op of {cls.__name__}'s handshake must begin with 'open-'")

    @classmethod
    def build_model(cls, specs: ProtectionSpecs, context: RunContext) -> ClientModel:
        """Load the data owner's part of the model, with the whole stack of protections."""
        return ClientModel(context.training, specs, context)

    @abstractmethod
    def open(
        self, model: ClientModel, connections: Sequence[Connection], job: str
    ) -> Trunk | Predictor:
        """Give the rest of the model, having sent nothing. Its `rejoin` sends the handshake."""

    @classmethod
    @abstractmethod
    def serve(cls, host: Host, opening: Frame) -> Job:
        """Start a job on a server, from the frame of a client's handshake."""

    @classmethod
    def read_transfers(cls, transcript: Transcript) -> Iterator[Transfer]:
        """Find what crossed, from the headers. An audit wants an attack on each such channel."""
        opened: dict[tuple[int, int], Transfer] = {}
        for exchange in transcript.exchanges:
            header = exchange.request.header
            if header.op == Forward.op:
                sent = Forward.of(header)
                place = sent.mode, sent.phase, sent.step, sent.part
                last = Transfer(exchange, place, len(sent.lengths), sum(sent.lengths))
                opened[sent.step, sent.part] = last
                yield last
            elif header.op in cls.continuations:
                yield replace(last, exchange=exchange)
            elif header.op == Backward.op:
                gradient = Backward.of(header)
                if forward := opened.get((gradient.step, gradient.part)):
                    yield replace(forward, exchange=exchange, backward=True)

    @classmethod
    def require_trainable(cls) -> None:
        """Refuse to train under a scheme that is for inference."""
        if not cls.trains:
            raise InputError(
                f"{cls.name} is for inference only. Train without it, on this machine, then run "
                f"`splitward generate --protect {cls.name}`"
            )

    def make_handshake(self, job: str, **fields: Any) -> Any:
        """Make its `handshake` for this run, with these `fields` besides the common ones."""
        context = self.context
        return self.handshake(
            revision=context.checkpoint.revision, job=job, dtype=context.training.dtype, **fields
        )


def is_handshake(op: str) -> bool:
    """Tell whether a request with this `op` asks to start a job."""
    return op.partition("-")[0] == Open.op

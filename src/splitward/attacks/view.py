"""All that an attack is given: what a server saw of a run, and what is public."""

import pkgutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

from torch import Tensor

from splitward.attacks.knowledge import Knowledge
from splitward.attacks.sequences import CutTensors, ObservedSequence, SequenceBatch, read_sequences
from splitward.attacks.solvers.budget import check_budget
from splitward.attacks.solvers.prefixes import runs
from splitward.data.example import Example
from splitward.errors import InputError
from splitward.model.slices import Slice
from splitward.protections.stack import ProtectionSpecs, parse_protections
from splitward.schemes.base import Transfer
from splitward.schemes.opening import scheme_of
from splitward.settings import AdapterSettings, Cut
from splitward.wire.messages import Done, Fetch, Load, Open
from splitward.wire.transcript import Exchange, StoredFrame, Transcript

Oracle = Callable[[Sequence[Example]], Tensor]
"""What the client's own head sends for some examples. An attack that uses it must declare so."""
Place = tuple[str, int, int]
"""A micro-batch's phase, step and part."""


@dataclass
class Burst:
    """The traffic of one micro-batch, or of one round of generation."""

    tokens: int
    pause: float | None = None
    """Seconds from its last forward result to its first gradient. The client spends most of them
    on logits, of which it needs one row for each token of a response."""


class ServerView:
    """What a server saw of one run, and the public knowledge that it attacks with.

    This is all that an attack gets, and it holds no way to the records. `open_view` makes one
    from a transcript. A scheme that sends other messages than states at the cut names a subclass.

    Args:
        knowledge: The public checkpoint, auxiliary text, and the device to compute on.
        cut: How many blocks the client kept at each end.
        protections: The run's protections with their options, and without their secrets.
        transcripts: One server's transcript, or those of two that collude.
        oracle: Queries through the client's own head, for attacks that declare them in `assumes`.

    Example:
        >>> view = open_view(Transcript("run/transcript"), Knowledge(checkpoint, compute))
        >>> for batch in view.batches(view.sequences):
        ...     states = batch.sent  # [tokens, width], the sequences end to end
    """

    has_states: ClassVar[bool] = True
    """Whether its sequences give states at the cut, which is what most attacks read."""

    def __init__(
        self,
        knowledge: Knowledge,
        cut: Cut,
        protections: ProtectionSpecs = (),
        transcripts: Sequence[Transcript] = (),
        oracle: Oracle | None = None,
    ) -> None:
        self.knowledge, self.cut, self.protections = knowledge, cut, protections
        self.transcripts, self.oracle = transcripts, oracle
        self.scheme = scheme_of(protections).kind
        self.shared: dict[Hashable, Any] = {}
        """What one attack has worked out from this view, for another to build on."""

    @property
    def transcript(self) -> Transcript:
        """The first server's transcript."""
        return self.transcripts[0]

    @property
    def _exchanges(self) -> Sequence[Exchange]:
        return self.transcript.exchanges if self.transcripts else ()

    @cached_property
    def sequences(self) -> list[ObservedSequence]:
        """Every sequence in the order sent. One that was sent again appears again."""
        return read_sequences(self.transcript)

    def read(self, sequence: ObservedSequence) -> CutTensors:
        """One sequence's states and gradient, on the CPU."""
        return sequence.read(self.knowledge.checkpoint.width)

    def batch(self, sequences: Sequence[ObservedSequence]) -> SequenceBatch:
        """These sequences end to end, on the attacker's device."""
        knowledge = self.knowledge
        return SequenceBatch(sequences, knowledge.checkpoint.width, knowledge.compute.device)

    def batches(
        self, sequences: Sequence[ObservedSequence], tokens: int = 4096
    ) -> Iterator[SequenceBatch]:
        """These sequences in order, in even batches of about `tokens` tokens at most."""
        lengths = [each.length for each in sequences]
        groups = max(1, -(-sum(lengths) // tokens))
        for run in runs(lengths, sum(lengths) // groups + max(lengths, default=0)):
            check_budget()
            yield self.batch(sequences[run.start : run.stop])

    @cached_property
    def bursts(self) -> dict[Place, Burst]:
        """The run as an observer of the encrypted link has it: sizes and times, and no contents."""
        found: dict[Place, Burst] = {}
        answered: dict[Place, float] = {}
        # Headers tell frames apart here. An observer does so by their order, which is fixed.
        transfers = list(scheme_of(self.protections).read_transfers(self.transcript))
        previous = {id(two): one.request.time for one, two in pairwise(self._exchanges)}
        count_tokens = None
        for each in transfers:
            place, exchange = each.place[1:], each.exchange
            if not each.backward:
                count_tokens = count_tokens or _token_counter(exchange.request)
                found.setdefault(place, Burst(count_tokens(each)))
                answered[place] = (exchange.reply or exchange.request).time
            elif place in found and found[place].pause is None:
                # Until its previous request, the client was busy with another micro-batch.
                idle = max(answered[place], previous[id(exchange)])
                found[place].pause = exchange.request.time - idle
        return found

    @property
    def tuning(self) -> AdapterSettings | None:
        """How the server was told to tune its trunk, if it had one."""
        headers = (exchange.request.header for exchange in self._exchanges)
        return next((Open.of(header).tuning for header in headers if header.op == Open.op), None)

    def read_weights(self) -> dict[str, Tensor]:
        """The trunk's latest trained weights on record, and its input layer as `entry`."""
        latest: dict[str, StoredFrame] = {}
        for exchange in self._exchanges:
            request, reply = exchange.request, exchange.reply
            if request.header.op == Open.op:
                latest["entry"] = request
            elif request.header.op == Load.op:
                latest["trained"] = request
            elif reply and (request.header.op, reply.header.op) == (Fetch.op, Done.op):
                what = Fetch.of(request.header).what
                latest |= {} if what == "gradients" else {"trained": reply}
        return {
            name: value
            for frame in latest.values()
            for name, value in frame.read().tensors.items()
            if not name.startswith("adam.")
        }

    @cached_property
    def public_head(self) -> Slice:
        """The blocks before the cut, with the public weights."""
        return self.knowledge.head(self.cut.head)

    @cached_property
    def public_tail(self) -> Slice:
        """The client's last blocks, with the public weights."""
        _, _, blocks = self.cut.ranges(self.knowledge.checkpoint.blocks)
        return Slice(self.knowledge.checkpoint, blocks, self.knowledge.compute)

    @cached_property
    def public_rest(self) -> Slice:
        """Trunk and tail in one: a language model of what follows the head's states."""
        blocks = range(self.cut.head, self.knowledge.checkpoint.blocks)
        return Slice(self.knowledge.checkpoint, blocks, self.knowledge.compute)


def open_view(
    transcript: Transcript,
    knowledge: Knowledge,
    *,
    oracle: Oracle | None = None,
    colluding: Transcript | None = None,
) -> ServerView:
    """Make the view that the transcript's scheme declares.

    Args:
        transcript: One server's record of a run.
        knowledge: What is public. Its checkpoint must be the run's.
        oracle: Queries through the client's own head.
        colluding: The other server's record of a run that used two.

    Raises:
        InputError: The checkpoint or the second transcript is of another run.
    """
    if transcript.manifest.revision != knowledge.checkpoint.revision:
        raise InputError(
            f"{transcript.folder} was recorded with other weights than those of "
            f"{knowledge.checkpoint.name}; name the model that the run used"
        )
    protections = parse_protections(transcript.manifest.protect, knowledge.plugins)
    if colluding and (
        scheme_of(protections).servers < 2
        or colluding.manifest != transcript.manifest
        or colluding.folder.samefile(transcript.folder)
    ):
        raise InputError(f"{colluding.folder} is not the other server's record of this run")
    view: type[ServerView] = pkgutil.resolve_name(scheme_of(protections).view)
    transcripts = [transcript, colluding] if colluding else [transcript]
    return view(knowledge, transcript.manifest.cut, protections, transcripts, oracle)


def _token_counter(sample: StoredFrame) -> Callable[[Transfer], int]:
    """Turns bytes into tokens, by one frame. An observer would send one of its own for that."""
    tensors = sample.read().tensors if sample.whole else {}
    if "states" not in tensors:
        # Other schemes send ids or rows, of a known width and one for each token.
        return lambda transfer: transfer.tokens
    payload = sum(each.nbytes for each in tensors.values())
    overhead, per_token = sample.size - payload, payload / len(tensors["states"])
    return lambda transfer: round((transfer.exchange.request.size - overhead) / per_token)

"""Micro-batches through the split, overlapped so that both parties and the link stay busy.

The order of work is fixed and never depends on when a reply arrives, so gradients add up in the
same order, and to the same bits, on any link.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from splitward.errors import ProtocolError
from splitward.model.attention import Packed
from splitward.protections.base import Crossing
from splitward.training.ends import Ends
from splitward.training.outbox import Outbox
from splitward.training.trunk import Trunk
from splitward.wire.messages import Backward, Forward

# Micro-batches out at once. It bounds both parties' activation memory.
IN_FLIGHT = 4
_LARGEST_REPLY = 1e10


@dataclass
class Sent:
    crossing: Crossing
    states: Tensor
    wait: Callable[[], Tensor]


def request_for(crossing: Crossing) -> Forward:
    return Forward(
        mode=crossing.mode,
        phase=crossing.phase,
        step=crossing.step,
        part=crossing.part,
        lengths=crossing.lengths,
        restart=crossing.part == 0,
        rows=crossing.rows,
        real=crossing.real,
    )


def send_ahead(
    ends: Ends, trunk: Trunk, crossings: Iterable[Crossing], outbox: Outbox | None
) -> Iterator[Sent]:
    """Each micro-batch in turn, with the next few already on their way."""
    ahead: deque[Sent] = deque()
    for crossing in crossings:
        states = ends.outgoing(crossing, crossing.batch.ids, Packed(crossing.lengths))
        if outbox and crossing.noisy:
            states = outbox.states(crossing, states)
        ahead.append(Sent(crossing, states, trunk.forward(request_for(crossing), states)))
        if len(ahead) == IN_FLIGHT:
            yield ahead.popleft()
    while ahead:
        yield ahead.popleft()


@torch.no_grad()
def summed_loss(
    ends: Ends, trunk: Trunk, crossings: Iterable[Crossing], outbox: Outbox | None
) -> float:
    sent = send_ahead(ends, trunk, crossings, outbox)
    return sum(float(ends.summed_loss(each.crossing, each.wait())) for each in sent)


@torch.enable_grad()
def accumulate_gradients(
    ends: Ends,
    trunk: Trunk,
    crossings: Iterable[Crossing],
    labels: int,
    outbox: Outbox | None = None,
) -> tuple[float, float]:
    """One step's passes. Gives the real records' summed loss over `labels`, and the squared norm
    of the trunk's gradient."""
    returning: deque[tuple[Sent, Callable[[], tuple[Tensor | None, float]]]] = deque()
    total = squared_norm = 0.0

    def finish_oldest() -> float:
        sent, wait = returning.popleft()
        gradient, squared_norm = wait()
        _require_modest(gradient, ends)
        ends.learn_head(sent.crossing, sent.states, gradient, labels)
        return squared_norm

    ends.discard_gradients()
    for sent in send_ahead(ends, trunk, crossings, outbox):
        crossing, reply = sent.crossing, sent.wait()
        _require_modest(reply, ends)
        loss, gradient = ends.learn(crossing, reply, labels)
        total += loss / labels
        if crossing.mode != "train":
            ends.learn_head(crossing, sent.states, None, labels)
            continue
        if outbox and ends.protections.noises_gradient(crossing):
            gradient = outbox.gradient(crossing, gradient, reply)
        request = Backward(
            step=crossing.step, part=crossing.part, returned=sent.states.requires_grad
        )
        returning.append((sent, trunk.backward(request, gradient)))
        if len(returning) > IN_FLIGHT:
            squared_norm = finish_oldest()
    while returning:
        squared_norm = finish_oldest()
    return total, squared_norm


def _require_modest(reply: Tensor | None, ends: Ends) -> None:
    """Whether a huge reply overflows here depends on the record, so that must never be seen."""
    if ends.protections.hides_gradient and reply is not None and reply.abs().max() > _LARGEST_REPLY:
        raise ProtocolError(
            f"the server returned a value over {_LARGEST_REPLY:g}: it cheats, or --lr is too high"
        )

"""The training step: micro-batches through head, trunk and tail, and their gradients back.

They overlap, so that both parties and the link stay busy. The order of work is fixed and never
depends on when a reply arrives, so gradients add up to the same bits on any link.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from splitward.errors import InputError, ProtocolError, SplitwardError
from splitward.model.attention import Layout, Packed
from splitward.protections.base import Crossing
from splitward.settings import TrainSettings
from splitward.training.message_log import MessageLog
from splitward.training.model import ClientModel
from splitward.training.trunk import LocalTrunk, Trunk
from splitward.wire.messages import Apply, Backward, Forward

# Micro-batches out at once. It bounds both parties' activation memory.
IN_FLIGHT = 4
_LARGEST_REPLY = 1e10
NEEDS_TRAIN = "this protection does more than change what the head sends, so it needs `train`"

T = TypeVar("T")


def take_step(
    model: ClientModel,
    trunk: Trunk,
    passes: Iterable["SplitPass"],
    labels: int,
    lr: float,
    in_flight: int = IN_FLIGHT,
) -> float:
    """Train on one step's micro-batches, which have `labels` trained tokens. Gives the loss."""
    loss, trunk_norm = accumulate_gradients(model, passes, labels, in_flight)
    return apply_gradients(model, trunk, loss, trunk_norm, lr)


def apply_gradients(
    model: ClientModel, trunk: Trunk, loss: float, trunk_norm: float, lr: float
) -> float:
    """Clip and apply a step's gradients, given what `accumulate_gradients` gave. Gives the loss."""
    step, clip = model.optimiser.steps, model.context.training.clip
    own_norm = model.squared_norm()
    if not math.isfinite(loss + trunk_norm + own_norm):
        raise SplitwardError(
            f"step {step + 1} gave a loss or gradient that is not finite, and was not applied; "
            "lower --lr"
        )
    if not model.protections.hides_gradient:
        # Otherwise each party clips its own: a joint scale would give away the true gradient's.
        trunk_norm = own_norm = trunk_norm + own_norm
    trunk_lr = 0.0 if step < model.protections.forward_only_steps() else lr
    trunk.step(Apply(step=step, lr=trunk_lr, scale=_clip_scale(trunk_norm, clip)))
    model.step(lr, _clip_scale(own_norm, clip))
    return loss


@torch.enable_grad()
def accumulate_gradients(
    model: ClientModel, passes: Iterable["SplitPass"], labels: int, in_flight: int = IN_FLIGHT
) -> tuple[float, float]:
    """Run one step's passes. Gives the real records' summed loss over `labels`, and the squared
    norm of the trunk's gradient."""
    returning: deque[SplitPass] = deque()
    total = squared_norm = 0.0
    model.discard_gradients()
    for each in send_ahead(passes, in_flight):  # The head, and the trunk's forward pass.
        loss, gradient = model.learn(each.crossing, each.receive(), labels)  # The tail, both ways.
        total += loss / labels
        if each.crossing.mode != "train":
            model.learn_head(each.crossing, each.sent, None, labels)
            continue
        each.send_gradient(gradient)  # The trunk's backward pass.
        returning.append(each)
        if len(returning) > in_flight or in_flight == 1:
            squared_norm = returning.popleft().finish(labels)  # The head's.
    while returning:
        squared_norm = returning.popleft().finish(labels)
    return total, squared_norm


class SplitPass:
    """One micro-batch on its way through the trunk. Making it runs the head, and sends its states.

    In generation `newest` gives the tokens that cross, and the head's layout for them.
    `require` may refuse the states before they leave.
    """

    def __init__(
        self,
        model: ClientModel,
        trunk: Trunk,
        crossing: Crossing,
        message_log: MessageLog | None = None,
        newest: tuple[Tensor, Layout] | None = None,
        require: Callable[[Tensor], None] = lambda states: None,
    ) -> None:
        self._model, self._trunk, self.crossing, self._log = model, trunk, crossing, message_log
        ids, layout = newest or (crossing.batch.ids, crossing.packing)
        self.sent = model.outgoing(crossing, ids, layout)
        require(self.sent)
        if message_log and crossing.noisy:
            self.sent = message_log.states(crossing, self.sent)
        if openings := crossing.batch.openings:
            assert isinstance(trunk, LocalTrunk), "a server gets every record whole"
            reply = trunk.start_forward(request_for(crossing), self.sent, openings)
            self._reply: Callable[[], Tensor] = reply.result
        else:
            self._reply = trunk.forward(request_for(crossing), self.sent)

    def receive(self) -> Tensor:
        """Wait for the trunk's output."""
        self._received = self._reply()
        if torch.is_grad_enabled():
            self._require_modest(self._received)
        return self._received

    def send_gradient(self, gradient: Tensor) -> None:
        """Send the loss's gradient with respect to the trunk's output."""
        crossing = self.crossing
        if self._log and self._model.protections.noises_gradient(crossing):
            gradient = self._log.gradient(crossing, gradient, self._received)
        request = Backward(step=crossing.step, part=crossing.part, returned=self.sent.requires_grad)
        self._returned = self._trunk.backward(request, gradient)

    def finish(self, labels: int) -> float:
        """Backpropagate through the head. Gives the squared norm of the trunk's gradient so far."""
        gradient, squared_norm = self._returned()
        if gradient is not None:
            self._require_modest(gradient)
        self._model.learn_head(self.crossing, self.sent, gradient, labels)
        return squared_norm

    def _require_modest(self, reply: Tensor) -> None:
        """Whether a huge reply overflows here depends on the record, so that must never be seen."""
        if self._model.protections.hides_gradient and reply.abs().max() > _LARGEST_REPLY:
            raise ProtocolError(
                f"the server returned a value over {_LARGEST_REPLY:g}: it cheats, or --lr is too "
                "high"
            )


class OpenPass:
    """One batch run as far as its [tokens, vocabulary] logits, for a loss of the caller's own."""

    def __init__(self, model: ClientModel, trunk: Trunk, crossing: Crossing) -> None:
        self._model, self._trunk, self.crossing = model, trunk, crossing
        self._pass = SplitPass(model, trunk, crossing, require=self._require_plain)
        self._received = self._pass.receive().requires_grad_(torch.is_grad_enabled())
        everywhere = torch.arange(len(self._received), device=model.compute.device)
        self.logits = model.logits(crossing, self._received, Packed(crossing.lengths), everywhere)

    def backward(self, gradient: Tensor) -> dict[str, Tensor]:
        """Give every trained weight's gradient, from that of the logits."""
        self._model.discard_gradients()
        self.logits.backward(gradient)
        self._model.accumulate()
        assert self._received.grad is not None
        self._pass.send_gradient(self._received.grad)
        self._pass.finish(labels=1)
        return self._model.optimiser.gradients | self._trunk.take_gradients()

    def _require_plain(self, sent: Tensor) -> None:
        crossing = self.crossing
        layout = Packed(crossing.lengths)
        if crossing.penalties or self._model.incoming(crossing, sent, layout) is not sent:
            raise InputError(NEEDS_TRAIN)


def send_ahead(started: Iterable[T], in_flight: int = IN_FLIGHT) -> Iterator[T]:
    """Give each item of a lazy iterable in turn, with the next few already on their way."""
    ahead: deque[T] = deque()
    for each in started:
        ahead.append(each)
        if len(ahead) == in_flight:
            yield ahead.popleft()
    while ahead:
        yield ahead.popleft()


def request_for(crossing: Crossing) -> Forward:
    """Make the request for a micro-batch's forward pass."""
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


def learning_rate(settings: TrainSettings, step: int, total: int) -> float:
    """Give the learning rate of one step, after warm-up and decay."""
    if step < settings.warmup:
        return settings.lr * (step + 1) / settings.warmup
    progress = (step - settings.warmup) / (total - settings.warmup)
    decay = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return settings.lr * decay[settings.schedule]


def _clip_scale(squared_norm: float, clip: float) -> float:
    return min(1.0, clip / (math.sqrt(squared_norm) + 1e-6)) if clip else 1.0

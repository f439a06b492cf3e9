"""A bottleneck on what is sent, with a local path around the server to make up for it."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, layer_norm

from splitward.methods import Channel
from splitward.model.attention import Layout, Rule
from splitward.protections.base import WARM_UP, Crossing, Protection, RunContext
from splitward.protections.crossing import Prediction
from splitward.protections.layers import RESIDUAL_SCALE, FastParameter, PublicSlices, mlp
from splitward.protections.mid import MID_WEIGHT, Bottleneck, BottleneckOptions
from splitward.protections.mixins import LossMixin
from splitward.settings import Strict

_HEAD_WIDTH = 32
_DISTANCE_SHARE = 0.1


def _normalised(states: Tensor) -> Tensor:
    return layer_norm(states, states.shape[1:])


def _distance(own: Tensor, public: Tensor) -> Tensor:
    return cross_entropy(public, own.softmax(1), reduction="none")


class _Attention(nn.Module):
    """A causal transformer layer whose tokens attend to those of `memory`."""

    def __init__(self, context: RunContext, label: str, width: int) -> None:
        super().__init__()
        self.query = mlp(context, f"{label} query", width, width)
        self.key_value = mlp(context, f"{label} key value", width, 2 * width)
        self.output = mlp(context, f"{label} output", width, width)
        self.feed = mlp(context, f"{label} feed", width, 2 * width, width)
        # Generation caches keys by block number, so this one must be no other layer's.
        self._rule = Rule(-id(self), True, _HEAD_WIDTH**-0.5, None, None)

    def forward(self, states: Tensor, memory: Tensor, layout: Layout) -> Tensor:
        rows = self.query(_normalised(states)), *self.key_value(_normalised(memory)).chunk(2, 1)
        heads = (each.unflatten(1, (-1, _HEAD_WIDTH)).transpose(0, 1)[None] for each in rows)
        states = states + self.output(layout.attend(self._rule, *heads)[0].flatten(1))
        result: Tensor = states + self.feed(_normalised(states))
        return result


class Admi(LossMixin, Protection):
    """ADMI: a bottleneck on what is sent, a local bypass, and a tail unlike the public one."""

    name = "admi"
    summary = (
        "Sends the head's output through a bottleneck, carries the clean one around the server, "
        "and moves the tail away from the public one. Its warm-up steps have no bottleneck: an "
        "audit sends them, as published, and `train` takes them on this machine."
    )
    source = "Gu et al., arXiv:2606.14210"
    departures = (
        "It is built from a summary of the paper. The bottleneck's weight and rate are those of "
        "MID in the authors' VFLAIR-LLM. The warm-up's length and the adapters' size are guesses.",
        "The distance term is weighed by gradients at the trunk's output. At the embeddings it "
        "would need two more backward passes through the server.",
        "The decoder corrects a learned mix of the trunk's output and the clean states. Through "
        "attention alone, a short run ends far worse than with no trunk.",
    )
    covers = alters = frozenset(Channel)
    utility = "degrading"
    changes_model = True
    ladder = ("warm_steps=0",)

    class Options(BottleneckOptions):
        weight: float | None = Field(
            default=None,
            ge=0,
            le=1e4,
            description="Of the divergence, summed over coordinates. By default MID's, which is "
            f"{MID_WEIGHT} over the model's width.",
        )
        warm_steps: int = Field(default=8, ge=0, description="Steps that train the bypass alone.")
        width: int = Field(default=256, ge=_HEAD_WIDTH, le=8192, multiple_of=_HEAD_WIDTH)

    options: Options

    def __init__(self, options: Strict, context: RunContext) -> None:
        super().__init__(options, context)
        outer, inner = context.checkpoint.width, self.options.width
        self.learning_rate, self._public = self.options.lr, PublicSlices(context)
        self._weight = MID_WEIGHT / outer if self.options.weight is None else self.options.weight
        self.bottleneck = Bottleneck(context, self.options)
        self.from_head = mlp(context, "from head", outer, inner)
        self.encoder = _Attention(context, "bypass encoder", inner)
        self.from_trunk = mlp(context, "from trunk", outer, inner)
        self.decoder = _Attention(context, "bypass decoder", inner)
        self.to_tail = mlp(context, "to tail", inner, outer, silent=True)
        self.reliance = FastParameter(context, 0.0)

    def forward_only_steps(self) -> int:
        return self.options.warm_steps

    def outgoing(self, states: Tensor, crossing: Crossing) -> Tensor:
        clean = self.from_head(self.bottleneck.statistics.standardise(states, crossing))
        memory = self.encoder(clean, clean, crossing.layout)
        crossing.notes[self] = crossing.carry(torch.cat([states, memory], 1))
        if crossing.phase != WARM_UP:
            states, divergence = self.bottleneck(states, crossing, self.secret_for(crossing))
            crossing.penalties.append(self._weight * divergence.mean())
        return states

    def incoming(self, states: Tensor, crossing: Crossing) -> Tensor:
        clean, memory = crossing.notes[self].split([states.shape[1], self.options.width], 1)
        refined = self.decoder(
            self.from_trunk(_normalised(states)) + memory, memory, crossing.layout
        )
        mixed = clean.lerp(states, self.reliance().sigmoid().to(states.dtype))
        size = RESIDUAL_SCALE * mixed.detach().abs().mean(1, keepdim=True)
        result: Tensor = mixed + size * self.to_tail(_normalised(refined))
        return result

    def penalty(self, prediction: Prediction, crossing: Crossing) -> Tensor:
        received = prediction.received
        public = self._public.chunked_logits(received, crossing.lengths, crossing.batch.supervised)
        closeness = 1 / prediction.chunked.by_row(_distance, public).mean().clamp_min(1e-3)
        own, task = (
            torch.autograd.grad(loss, received, retain_graph=True)[0].float().norm()
            for loss in (closeness, prediction.loss)
        )
        weighted: Tensor = own.minimum(_DISTANCE_SHARE * task) / (own + 1e-12) * closeness
        return weighted

"""Protections in a row, as a SPEC such as `sanitize+noise:sigma=1` names them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from splitward.data.example import Example
from splitward.data.padding import FixedShape
from splitward.data.records import Record
from splitward.errors import InputError
from splitward.methods import Channel, Registry, Spec
from splitward.protections.base import Crossing, Guarantee, Prediction, Protection, Setting

REGISTRY = Registry("protection", "splitward.protections", Protection)
NONE = "none"
MOST_EPSILON = 40
"""A larger bound rests on events rarer than the noise's sampler can make, and bounds nothing."""

ProtectionSpecs = Sequence[Spec[Protection]]


def parse_protections(text: str) -> ProtectionSpecs:
    return () if text.strip() == NONE else tuple(map(REGISTRY.parse, text.split("+")))


def topology_of(specs: ProtectionSpecs) -> str:
    others = [spec.method for spec in specs if spec.method.topology != Protection.topology]
    if len(others) > 1:
        raise InputError(
            f"{others[0].name} and {others[1].name} each decide what the server runs; choose one"
        )
    return others[0].topology if others else Protection.topology


def servers_for(specs: ProtectionSpecs) -> int:
    return max((spec.method.servers for spec in specs), default=1)


def spec_text(specs: ProtectionSpecs) -> str:
    """The SPEC as an attacker is taken to know it: without private options."""
    public = []
    for spec in specs:
        chosen = spec.options.model_dump(
            exclude_unset=True, exclude=set(spec.method.private_options)
        )
        public.append(str(Spec(spec.method, spec.method.Options(**chosen))))
    return "+".join(public) or NONE


def _overrides(layer: Protection, *hooks: str) -> bool:
    return any(getattr(type(layer), hook) is not getattr(Protection, hook) for hook in hooks)


class Stack(nn.Module):
    """Applies each hook of each protection, first to last on the way out."""

    def __init__(self, specs: ProtectionSpecs, setting: Setting) -> None:
        super().__init__()
        self.specs = specs
        self._layers = [
            spec.method(spec.options, replace(setting, secret=setting.secret.derive(index)))
            for index, spec in enumerate(specs)
        ]
        self.layers = nn.ModuleList(self._layers)
        self.changes_model = any(layer.changes_model for layer in self)
        shapes = [shape for layer in self if (shape := layer.fixed_shape())]
        self.shape: FixedShape | None = shapes[-1] if shapes else None

    def __iter__(self) -> Iterator[Protection]:
        return iter(self._layers)

    def overrides(self, hook: str) -> bool:
        return any(_overrides(layer, hook) for layer in self)

    @property
    def hides_gradient(self) -> bool:
        """Whether the gradient that is sent is not the one that the tail learns from."""
        return self.overrides("outgoing_gradient") or self.overrides("label_weights")

    def noises_gradient(self, crossing: Crossing) -> bool:
        """Whether noise that was drawn for `crossing` can be in its gradient."""
        hooks = ("incoming", "penalty", "label_weights", "outgoing_gradient")
        return any(_overrides(layer, *hooks) for layer in self if layer in crossing.noisy)

    def guarantees(self, layer: Protection, sends: int) -> list[Guarantee]:
        """Those of a layer's bounds that hold for what is sent.

        Weights that learn from the records carry them past any noise that comes before them.
        """
        later = self._layers[self._layers.index(layer) + 1 :]
        if _overrides(layer, "tokens"):
            later = self._layers
            if not layer.setting.training.freeze_head or self.overrides("warm_up"):
                return []
        hooks = {Channel.BACKWARD: "outgoing_gradient"}
        learning = [each for each in later if list(each.parameters())]
        return [
            bound
            for bound in layer.guarantees(sends)
            if bound.epsilon <= MOST_EPSILON
            and not any(_overrides(each, hooks.get(bound.channel, "outgoing")) for each in learning)
        ]

    def _remembering(self) -> dict[str, Protection]:
        return {
            f"remembered-{index}": layer
            for index, layer in enumerate(self)
            if type(layer).get_extra_state is not Protection.get_extra_state
        }

    def remembered(self) -> dict[str, Tensor]:
        """What protections keep besides weights: the tensor of each one's `get_extra_state`."""
        return {name: layer.get_extra_state() for name, layer in self._remembering().items()}

    def recall(self, state: dict[str, Tensor]) -> None:
        """Take the entries of `remembered` out of `state`."""
        for name, layer in self._remembering().items():
            if name in state:
                layer.set_extra_state(state.pop(name))

    def rewrite(self, text: str) -> str:
        for layer in self:
            text = layer.rewrite(text)
        return text

    def rewrite_record(self, record: Record, number: int) -> Record:
        for layer in self:
            record = layer.rewrite_record(record, number)
        return record

    def restore(self, text: str) -> str:
        for layer in reversed(self._layers):
            text = layer.restore(text)
        return text

    def trunk_entry(self) -> Tensor | None:
        entries = [entry for layer in self if (entry := layer.trunk_entry()) is not None]
        if len(entries) > 1:
            product: Tensor = torch.linalg.multi_dot(entries[::-1])
            return product
        return entries[0] if entries else None

    def outgoing(self, states: Tensor, crossing: Crossing) -> Tensor:
        for layer in self:
            crossing.subjects[layer] = states.detach()
            states = layer.outgoing(states, crossing)
        return states

    def tokens(self, ids: Tensor, crossing: Crossing) -> Tensor:
        for layer in self:
            crossing.subjects[layer] = ids
            ids = layer.tokens(ids, crossing)
        return ids

    def incoming(self, states: Tensor, crossing: Crossing) -> Tensor:
        for layer in reversed(self._layers):
            states = layer.incoming(states, crossing)
        return states

    def penalties(self, prediction: Prediction, crossing: Crossing) -> list[Tensor]:
        crossing.subjects |= dict.fromkeys(self, prediction.received.detach())
        found = (layer.penalty(prediction, crossing) for layer in self)
        return [penalty for penalty in found if penalty is not None]

    def label_weights(self, prediction: Prediction, crossing: Crossing) -> Tensor | None:
        crossing.subjects |= dict.fromkeys(self, prediction.received.detach())
        found = (layer.label_weights(prediction, crossing) for layer in self)
        weights = [each for each in found if each is not None]
        return torch.stack(weights).prod(0) if weights else None

    def outgoing_gradient(self, gradient: Tensor, crossing: Crossing) -> Tensor:
        for layer in self:
            crossing.subjects[layer] = gradient
            gradient = layer.outgoing_gradient(gradient, crossing)
        return gradient

    def incoming_gradient(self, gradient: Tensor, crossing: Crossing) -> Tensor:
        for layer in reversed(self._layers):
            gradient = layer.incoming_gradient(gradient, crossing)
        return gradient

    def forward_only_steps(self) -> int:
        return max((layer.forward_only_steps() for layer in self), default=0)

    def with_decoys(
        self, examples: Sequence[Example], phase: str, numbers: Sequence[int], among: int
    ) -> tuple[list[Example], list[int | None]]:
        """The sequences to send, and each one's index in `examples`, or None for a decoy."""
        decoys = [each for layer in self for each in layer.decoys(phase, numbers, among)]
        every, order = [*examples, *decoys], list(range(len(examples) + len(decoys)))
        if decoys:
            # By content, so that the order does not tell which are which.
            order.sort(key=lambda index: (every[index].ids, every[index].trained))
        return [every[i] for i in order], [i if i < len(examples) else None for i in order]

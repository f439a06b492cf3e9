"""Protections in a row, as a SPEC such as `sanitize+noise:sigma=1` names them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from splitward.data.batches import FixedShape
from splitward.data.example import Example
from splitward.data.records import Record, Rewrite
from splitward.methods import NONE, Channel, Choice, Registry, Spec
from splitward.protections.base import Crossing, Guarantee, Protection, RunContext
from splitward.protections.crossing import Prediction
from splitward.protections.mixins import (
    BatchMixin,
    GradientMixin,
    LossMixin,
    TextMixin,
    TokenMixin,
    TrunkInputMixin,
    WarmUpMixin,
    require_mixins,
)

REGISTRY = Registry("protection", Protection)
MOST_EPSILON = 40
"""A larger bound rests on events rarer than the noise's sampler can make, and bounds nothing."""

T = TypeVar("T")
ProtectionSpecs = Sequence[Spec[Protection]]
StackChoice = Choice[Protection] | list[Choice[Protection]] | tuple[Choice[Protection], ...]
"""A SPEC, a class, `Class.with_options(...)`, or a list of those to stack in that order."""
Plugins = Sequence[type[Protection]]
"""Classes that a stored SPEC may name, besides the installed ones."""


def parse_protections(choice: StackChoice, plugins: Plugins = ()) -> ProtectionSpecs:
    """Resolve a stack. Each class in it is known by name to the parts that follow."""
    parts: list[Choice[Protection]] = []
    for each in choice if isinstance(choice, list | tuple) else [choice]:
        if not isinstance(each, str):
            parts.append(each)
        elif each.strip() != NONE:
            parts += each.split("+")
    specs, known = [], list(plugins)
    for part in parts:
        specs.append(REGISTRY.parse(part, known))
        known.append(specs[-1].method)
    return tuple(specs)


def plugins_in(specs: ProtectionSpecs) -> Plugins:
    """Give the stack's classes that are from outside splitward."""
    return tuple(spec.method for spec in specs if not spec.method.is_built_in())


def with_padding(specs: ProtectionSpecs) -> ProtectionSpecs:
    """Add `pad` to a stack that lacks it, since lengths tell records apart."""
    padding = REGISTRY.parse("pad")
    return specs if any(spec.method is padding.method for spec in specs) else (*specs, padding)


def rewrites_text(text: str) -> bool:
    """Tell whether a stored SPEC names an installed protection that rewrites text."""
    methods = (REGISTRY.methods.get(part.partition(":")[0], object) for part in text.split("+"))
    return any(issubclass(method, TextMixin) for method in methods)


def earlier_forms(specs: ProtectionSpecs) -> Iterator[ProtectionSpecs]:
    """Yield each stack that does today what `specs` did in an earlier version."""
    for index, spec in enumerate(specs):
        for defaults in spec.method.earlier_options:
            unset = defaults.keys() - spec.options.model_fields_set
            options = spec.options.model_copy(update={name: defaults[name] for name in unset})
            yield (*specs[:index], replace(spec, options=options), *specs[index + 1 :])


def spec_text(specs: ProtectionSpecs) -> str:
    """Write the SPEC as an attacker is taken to know it: without private options."""
    public = []
    for spec in specs:
        chosen = spec.options.model_dump(
            exclude_unset=True, exclude=set(spec.method.private_options)
        )
        public.append(str(Spec(spec.method, spec.method.Options(**chosen))))
    return "+".join(public) or NONE


def _rewritten(layers: Iterable[TextMixin], record: Record, number: int) -> Record:
    for layer in layers:
        record = layer.rewrite_record(record, number)
    return record


class Stack(nn.Module):
    """A run's protections. It applies each hook first to last on the way out, and back again."""

    def __init__(self, specs: ProtectionSpecs, context: RunContext) -> None:
        super().__init__()
        self.specs = specs
        self._layers = [
            spec.method(spec.options, replace(context, secret=context.secret.derive(index)))
            for index, spec in enumerate(specs)
        ]
        for layer in self:
            require_mixins(layer)
        self.layers = nn.ModuleList(self._layers)
        self.changes_model = any(layer.changes_model for layer in self)
        self.rewrites = bool(self.having(TextMixin))
        self.warms_up = bool(self.having(WarmUpMixin))
        self.hides_gradient = bool(self.having(GradientMixin))
        """Whether the gradient that is sent is not the one that the tail learns from."""
        shapes = [shape for layer in self.having(BatchMixin) if (shape := layer.fixed_shape())]
        self.shape: FixedShape | None = shapes[-1] if shapes else None

    def __iter__(self) -> Iterator[Protection]:
        return iter(self._layers)

    def having(self, mixin: type[T]) -> list[T]:
        """Give the protections that inherit `mixin`, in order."""
        return [layer for layer in self if isinstance(layer, mixin)]

    def noises_gradient(self, crossing: Crossing) -> bool:
        """Tell whether noise that was drawn for `crossing` can be in its gradient."""
        return any(
            isinstance(layer, GradientMixin | LossMixin) or layer.alters - {Channel.FORWARD}
            for layer in self
            if layer in crossing.noisy
        )

    def guarantees(self, layer: Protection, sends: int) -> list[Guarantee]:
        """Give those of a layer's bounds that hold for what is sent.

        Weights that learn from the records carry them past any noise that comes before them.
        """
        later = self._layers[self._layers.index(layer) + 1 :]
        if isinstance(layer, TokenMixin):
            later = self._layers
            if not layer.context.training.freeze_head or self.warms_up:
                return []
        learning = [each for each in later if list(each.parameters())]
        if any(isinstance(each, GradientMixin) for each in learning):
            return []
        return [
            bound
            for bound in layer.guarantees(sends)
            if bound.epsilon <= MOST_EPSILON and (bound.channel == Channel.BACKWARD or not learning)
        ]

    def remembered(self) -> dict[str, Tensor]:
        """Give what protections keep besides weights: each one's `get_extra_state`."""
        states = enumerate(layer.get_extra_state() for layer in self)
        return {f"remembered-{index}": state for index, state in states if state is not None}

    def recall(self, state: dict[str, Tensor]) -> None:
        """Take the entries of `remembered` out of `state`."""
        for index, layer in enumerate(self):
            if (saved := state.pop(f"remembered-{index}", None)) is not None:
                layer.set_extra_state(saved)

    def survey(self, read: Callable[[], Iterable[Record]], kept: Path | None = None) -> None:
        """Show each rewriter the records as it will get them. `kept` is a folder for its notes."""
        layers = self.having(TextMixin)
        for index, layer in enumerate(layers):
            records = (_rewritten(layers[:index], each, n) for n, each in enumerate(read()))
            layer.survey(records, kept and kept / f"{index}.json")

    def rewrite(self, text: str) -> str:
        """Rewrite a lone text."""
        for layer in self.having(TextMixin):
            text = layer.rewrite(text)
        return text

    def rewrite_record(self, record: Record, number: int) -> Record:
        """Rewrite the record that has this `number` in the run."""
        return _rewritten(self.having(TextMixin), record, number)

    def rewrite_prompt(self, record: Record) -> tuple[Record, Rewrite]:
        """Rewrite a prompt, and give the function that restores its answer."""
        undoing = []
        for layer in self.having(TextMixin):
            record, restore = layer.rewrite_prompt(record)
            undoing.append(restore)
        return record, lambda answer: reduce(lambda text, undo: undo(text), undoing[::-1], answer)

    def restore(self, text: str) -> str:
        """Undo the rewriting in an answer."""
        for layer in reversed(self.having(TextMixin)):
            text = layer.restore(text)
        return text

    def trunk_entry(self) -> Tensor | None:
        """Give the one [width, width] input layer of the trunk, if any protection needs one."""
        found = (layer.trunk_entry() for layer in self.having(TrunkInputMixin))
        entries = [entry.float() for entry in found if entry is not None]
        if len(entries) > 1:
            product: Tensor = torch.linalg.multi_dot(entries[::-1])
            return product
        return entries[0] if entries else None

    def outgoing(self, states: Tensor, crossing: Crossing) -> Tensor:
        """Protect the head's [tokens, width] output."""
        for layer in self:
            crossing.subjects[layer] = states.detach()
            states = layer.outgoing(states, crossing)
        return states

    def tokens(self, ids: Tensor, crossing: Crossing) -> Tensor:
        """Replace the [tokens] ids that the head reads."""
        for layer in self.having(TokenMixin):
            crossing.subjects[layer] = ids
            ids = layer.tokens(ids, crossing)
        return ids

    def incoming(self, states: Tensor, crossing: Crossing) -> Tensor:
        """Prepare the server's [tokens, width] output for the tail."""
        for layer in reversed(self._layers):
            states = layer.incoming(states, crossing)
        return states

    def penalties(self, prediction: Prediction, crossing: Crossing) -> list[Tensor]:
        """Give the losses to add at the tail."""
        crossing.subjects |= dict.fromkeys(self, prediction.received.detach())
        found = (layer.penalty(prediction, crossing) for layer in self.having(LossMixin))
        return [penalty for penalty in found if penalty is not None]

    def label_weights(self, prediction: Prediction, crossing: Crossing) -> Tensor | None:
        """Give each label's weight in the gradient that is sent, if they differ."""
        crossing.subjects |= dict.fromkeys(self, prediction.received.detach())
        found = (layer.label_weights(prediction, crossing) for layer in self.having(GradientMixin))
        weights = [each for each in found if each is not None]
        return torch.stack(weights).prod(0) if weights else None

    def outgoing_gradient(self, gradient: Tensor, crossing: Crossing) -> Tensor:
        """Protect the [tokens, width] gradient."""
        for layer in self.having(GradientMixin):
            crossing.subjects[layer] = gradient
            gradient = layer.outgoing_gradient(gradient, crossing)
        return gradient

    def incoming_gradient(self, gradient: Tensor, crossing: Crossing) -> Tensor:
        """Prepare the gradient that the server returned for the head."""
        for layer in reversed(self.having(GradientMixin)):
            gradient = layer.incoming_gradient(gradient, crossing)
        return gradient

    def forward_only_steps(self) -> int:
        """Give how many of the first steps send no gradient."""
        return max((layer.forward_only_steps() for layer in self.having(LossMixin)), default=0)

    def with_decoys(
        self, examples: Sequence[Example], phase: str, numbers: Sequence[int], among: int
    ) -> tuple[list[Example], list[int | None]]:
        """Give the sequences to send, and each one's index in `examples`, or None for a decoy."""
        decoys = [
            each
            for layer in self.having(BatchMixin)
            for each in layer.decoys(phase, numbers, among)
        ]
        every, order = [*examples, *decoys], list(range(len(examples) + len(decoys)))
        if decoys:
            # By content, so that the order does not tell which are which.
            order.sort(key=lambda index: (every[index].ids, every[index].trained))
        return [every[i] for i in order], [i if i < len(examples) else None for i in order]

"""The data owner's part of the model: head, protections and tail."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from splitward.data.batches import every_position, pack
from splitward.data.encoding import labels_of
from splitward.data.example import Example
from splitward.errors import InputError
from splitward.model.adapters import make_trainable
from splitward.model.attention import Layout, Packed
from splitward.model.logits import Logits
from splitward.model.optimiser import Optimiser
from splitward.model.slices import Slice
from splitward.protections.base import Crossing, RunContext
from splitward.protections.crossing import Parts, Prediction
from splitward.protections.mixins import BatchMixin, TextMixin, WarmUpMixin
from splitward.protections.stack import ProtectionSpecs, Stack, spec_text
from splitward.settings import TrainSettings

_WARMED = "warmed"


class ClientModel:
    """The head, the protections and the tail, with the optimisers of all three."""

    attends_locally = False
    """Whether every key-value cache is the client's, so that no server needs a true length."""

    def __init__(
        self, settings: TrainSettings, specs: ProtectionSpecs, context: RunContext
    ) -> None:
        checkpoint, self.compute = context.checkpoint, context.compute
        head_blocks, _, tail_blocks = context.cut.ranges(checkpoint.blocks)
        self.context = context = replace(context, training=settings)
        self.protections = Stack(specs, context)
        self.head = self.load_slice(context, head_blocks)
        self.tail = self.load_slice(context, tail_blocks)
        self._warms = self.protections.warms_up
        self.ready = not self._warms
        """False until a protection's warm-up has run, or has been loaded."""
        frozen = settings.freeze_head or bool(settings.last_blocks)
        self.head_is_frozen = frozen or self._warms
        tuned = [self.tail] if frozen and not self._warms else [self.head, self.tail]
        self.weights = make_trainable(settings.tuning, *tuned)
        """The model's own trained weights. Those of protections are not among them."""
        in_head = set(map(id, self.head.parameters())) if self._warms else set()
        self._fixed = {n: w for n, w in self.weights.items() if id(w) in in_head}
        self.optimiser = Optimiser(
            {n: w for n, w in self.weights.items() if n not in self._fixed}, settings.weight_decay
        )
        self._own = {
            f"protection-{index}/": (Optimiser(weights), layer.learning_rate)
            for index, layer in enumerate(self.protections)
            if (weights := {n: w for n, w in layer.named_parameters() if w.requires_grad})
        }
        self._optimisers = [self.optimiser, *(own for own, _ in self._own.values())]
        self._fix_head(True)

    def load_slice(self, context: RunContext, blocks: range) -> Slice:
        """Load the head or the tail."""
        return context.load_slice(blocks)

    def warm_up(self, examples: Sequence[Example]) -> Iterator[tuple[int, int]]:
        """Run the protections' local warm-ups, if still due. Yields (steps done, of how many)."""
        if self.ready:
            return
        start = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self._fix_head(False)
        try:
            for layer in self.protections.having(WarmUpMixin):
                yield from layer.warm_up(Parts(self.head, self.tail, self.weights), examples)
            self.ready = True
        finally:
            self._fix_head(True)
            if not self.ready:
                for name, weight in self.weights.items():
                    weight.data.copy_(start[name])
        self.optimiser.load({name: w.detach() for name, w in self.optimiser.parameters.items()})

    def _fix_head(self, fixed: bool) -> None:
        for weight in self._fixed.values():
            weight.requires_grad_(not fixed)

    def outgoing(self, crossing: Crossing, ids: Tensor, layout: Layout) -> Tensor:
        """Run the head and the protections: the [tokens, width] states to send for `ids`."""
        crossing.layout = layout
        crossing.embeddings = self.head.embed(self.protections.tokens(ids, crossing))
        return self.protections.outgoing(self.head(crossing.embeddings, layout), crossing)

    def incoming(self, crossing: Crossing, received: Tensor, layout: Layout) -> Tensor:
        """Run the protections on a reply: the [tokens, width] states that the tail reads."""
        crossing.layout = layout
        return self.protections.incoming(received, crossing)

    def logits(self, crossing: Crossing, received: Tensor, layout: Layout, keep: Tensor) -> Tensor:
        """Give the tail's [kept, vocabulary] logits, at the positions `keep`."""
        return self.tail.logits(self.incoming(crossing, received, layout), layout, keep)

    @torch.no_grad()
    def sent_states(self, examples: Sequence[Example], part: int = 0) -> Tensor:
        """Give the [tokens, width] states that a trunk would read for one micro-batch."""
        batch = pack(examples, self.compute.device)
        crossing = Crossing("train", "train", 0, part, batch, batch.lengths)
        sent = self.outgoing(crossing, batch.ids, Packed(batch.lengths))
        entry = self.protections.trunk_entry()
        return sent if entry is None else (sent.float() @ entry).to(sent.dtype)

    def label_losses(self, crossing: Crossing, received: Tensor) -> Tensor:
        """Give the loss of each label of a micro-batch, those of decoys included."""
        return self._losses(crossing, received)[1]

    def learn(self, crossing: Crossing, received: Tensor, labels: int) -> tuple[float, Tensor]:
        """Backpropagate through the tail, in a step of `labels` trained tokens.

        Gives the loss summed over the labels of real records, and the gradient to send.
        """
        logits, losses = self._losses(crossing, received.requires_grad_())
        prediction = Prediction(received, logits, losses.sum() / max(1, len(losses)))
        penalty = len(losses) * sum(self.protections.penalties(prediction, crossing))
        weights = self.protections.label_weights(prediction, crossing)
        ((losses.sum() + penalty) / labels).backward(retain_graph=weights is not None)
        self.accumulate()
        gradient = received.grad
        if weights is not None:
            (gradient,) = torch.autograd.grad((losses @ weights + penalty) / labels, received)
        assert gradient is not None
        summed = float(_real(losses.detach(), crossing).sum())
        return summed, self.protections.outgoing_gradient(gradient, crossing)

    def learn_head(
        self, crossing: Crossing, sent: Tensor, gradient: Tensor | None, labels: int
    ) -> None:
        """Backpropagate through the head, from the trunk's gradient of what was sent."""
        share = len(crossing.batch.labels) / labels
        roots = [(tensor, leaf.grad) for tensor, leaf in crossing.carried if leaf.grad is not None]
        roots += [(p, torch.full_like(p, share)) for p in crossing.penalties if p.requires_grad]
        if gradient is not None:
            roots.append((sent, self.protections.incoming_gradient(gradient, crossing)))
        if roots:
            tensors, gradients = zip(*roots, strict=True)
            torch.autograd.backward(tensors, gradients)
            self.accumulate()

    def _losses(self, crossing: Crossing, received: Tensor) -> tuple[Logits, Tensor]:
        batch, count = crossing.batch, len(crossing.batch.labels)
        keep = every_position(batch) if self.protections.shape else batch.supervised
        layout = crossing.packing
        logits = self.tail.chunked_logits(self.incoming(crossing, received, layout), layout, keep)
        losses = logits.losses(pad(batch.labels, (0, len(keep) - count)))
        return logits[:count], losses[:count]

    def accumulate(self) -> None:
        for optimiser in self._optimisers:
            optimiser.accumulate()

    def discard_gradients(self) -> None:
        for optimiser in self._optimisers:
            optimiser.discard_gradients()

    def squared_norm(self) -> float:
        return sum(float(optimiser.squared_norm()) for optimiser in self._optimisers)

    def step(self, lr: float, scale: float) -> None:
        """Update the weights from the gradients so far, multiplied by `scale`."""
        self.optimiser.step(lr, scale)
        for optimiser, own_lr in self._own.values():
            optimiser.step(own_lr, scale)

    def trained(self) -> dict[str, Tensor]:
        """Give `weights` in float32, at the optimiser's full precision."""
        fixed = {name: weight.detach().float() for name, weight in self._fixed.items()}
        return fixed | self.optimiser.weights

    def state_dict(self) -> dict[str, Tensor]:
        """Give all that has been learned, by the model and by its protections."""
        state = self.trained() | self.optimiser.state()
        for prefix, (optimiser, _) in self._own.items():
            state |= {prefix + name: value for name, value in optimiser.state().items()}
        state |= self.protections.remembered()
        return state | ({_WARMED: torch.tensor(int(self.ready))} if self._warms else {})

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take a whole `state_dict()`, or one without the optimisers' `adam.` entries."""
        rest = dict(state)
        self.protections.recall(rest)
        for prefix, (optimiser, _) in self._own.items():
            names = [name for name in rest if name.startswith(prefix)]
            optimiser.load({name.removeprefix(prefix): rest.pop(name) for name in names})
        for name, weight in self._fixed.items():
            if name not in rest or rest[name].shape != weight.shape:
                raise InputError("the saved weights do not match this model, cut and protection")
            weight.data.copy_(rest.pop(name))
        ready = bool(rest.pop(_WARMED, not self._warms))
        self.optimiser.load(rest)
        self.ready = ready


def _real(losses: Tensor, crossing: Crossing) -> Tensor:
    if not any(crossing.decoys):
        return losses
    decoys = torch.tensor(crossing.decoys).repeat_interleave(torch.tensor(crossing.lengths))
    return losses[~decoys.to(losses.device)[crossing.batch.supervised]]


# It starts from nothing, where adapters start from a trained model.
_CLASSIFIER_RATE = 2e-3
_FOR_DECODERS = (TextMixin, WarmUpMixin, BatchMixin)


class ClientClassifier(ClientModel):
    """The data owner's part of an encoder, with a linear classifier on the first token's state."""

    def __init__(
        self,
        settings: TrainSettings,
        specs: ProtectionSpecs,
        context: RunContext,
        classes: Iterable[str],
    ) -> None:
        self._classes = {name: index for index, name in enumerate(sorted(set(classes)))}
        if len(self._classes) < 2:
            raise InputError(
                f"{context.checkpoint.name} is an encoder. Only `audit` splits one, as a "
                "classifier, on records whose responses name two classes or more"
            )
        super().__init__(settings, specs, context)
        if any(each.causal_only or isinstance(each, _FOR_DECODERS) for each in self.protections):
            raise InputError(f"{spec_text(specs)} is for causal language models, not for encoders")
        shape = len(self._classes), context.checkpoint.width
        start = 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
        self._classifier = nn.Parameter(start.to(self.compute.device))
        optimiser = Optimiser({"weight": self._classifier})
        self._own["classifier/"] = optimiser, _CLASSIFIER_RATE
        self._optimisers.append(optimiser)

    def _losses(self, crossing: Crossing, received: Tensor) -> tuple[Logits, Tensor]:
        layout = Packed(crossing.lengths)
        final = self.tail(self.incoming(crossing, received, layout), layout)
        logits = Logits(linear(final[crossing.batch.supervised].float(), self._classifier))
        classes = [self._classes[label] for label in labels_of(crossing.batch.examples)]
        wanted = torch.tensor(classes, device=final.device)
        return logits, logits.losses(wanted)

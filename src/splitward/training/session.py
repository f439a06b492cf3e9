"""A fine-tune in progress. `train`, `generate`, `split` and `audit` all run this."""

import secrets
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from splitward.data.batches import Batch, pack, step_records
from splitward.data.example import Example
from splitward.errors import InputError
from splitward.model.adapters import fold_adapters
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Workers, deterministic
from splitward.model.openings import longest_sharing
from splitward.model.quantised import load_trunk
from splitward.protections.base import WARM_UP, Crossing
from splitward.protections.mixins import TextMixin
from splitward.protections.stack import ProtectionSpecs, spec_text
from splitward.secret import digest
from splitward.settings import LAST_BLOCKS_AT_HOME, Cut
from splitward.terminal import plural
from splitward.training.generation import Predictor, Sampler, generate_tokens
from splitward.training.message_log import MessageLog
from splitward.training.model import ClientModel
from splitward.training.openings import Passes, plan_passes, share_of_cores
from splitward.training.step import (
    OpenPass,
    SplitPass,
    apply_gradients,
    learning_rate,
    request_for,
    send_ahead,
    take_step,
)
from splitward.training.sweep import Sweep
from splitward.training.trunk import LocalTrunk, Trunk
from splitward.wire.connection import Connection
from splitward.wire.messages import Mode
from splitward.wire.transcript import Manifest
from splitward.wire.transport import UNLIMITED, log_if_slow


@dataclass(frozen=True)
class StepResult:
    """What one optimiser step came to. Decoys count in none of it."""

    step: int
    """How many steps are now done."""
    loss: float
    tokens: int
    seconds: float


@dataclass(frozen=True)
class SentBatch:
    """One micro-batch as it went to the trunk, before any padding for a fixed shape."""

    mode: Mode
    phase: str
    step: int
    part: int
    examples: Sequence[Example]
    """In generation, the sequences so far."""


class TrunkOpener(Protocol):
    """What a session needs of its scheme. `schemes.base.Scheme` describes each member."""

    servers: ClassVar[int]

    def require_trainable(self) -> None: ...

    def open(
        self, model: ClientModel, connections: Sequence[Connection], job: str
    ) -> Trunk | Predictor: ...


class Session:
    """A model being fine-tuned or used. `schemes.opening.open_session` makes one.

    Its trunk runs on this machine, and nothing is sent, until `connect`.
    """

    def __init__(self, model: ClientModel, scheme: TrunkOpener, *, keep_sent: bool) -> None:
        self._model, self._scheme, self._keep_sent = model, scheme, keep_sent
        context, self.protections = model.context, model.protections
        self.checkpoint, self.settings, self.cut = context.checkpoint, context.training, context.cut
        self.compute, self.stream = context.compute, context.stream
        self._on_text = all(isinstance(p, TextMixin) and not p.alters for p in self.protections)
        self.sweeps = bool(self.stream) and self._on_text
        """Whether a whole step goes through each block in turn."""
        self._sweep: Sweep | None = None
        self.sent: list[SentBatch] = []
        """Each micro-batch so far, if it was opened with `keep_sent`."""
        self.share_openings = True
        """Whether an opening that records share is computed once, where nothing is sent."""
        self._message_log: MessageLog | None = None
        self._before_sending: Callable[[], None] | None = None

    @property
    def step(self) -> int:
        """How many optimiser steps are done."""
        return self._model.optimiser.steps

    @property
    def manifest(self) -> Manifest:
        """What a transcript of this session says of it."""
        return manifest_for(self.checkpoint, self.cut, self.protections.specs)

    def connect(
        self,
        *connections: Connection,
        job: str | None = None,
        message_log: MessageLog | None = None,
        wrap: Callable[[Trunk], Trunk] | None = None,
        before_sending: Callable[[], None] | None = None,
        stream: bool = False,
    ) -> None:
        """Start an untrained trunk on the scheme's servers, or with no connection on this machine.

        Args:
            connections: One for each server.
            job: Its name on the servers. By default a random one.
            message_log: Needed by whoever retries a step on a server, so that no noise is redrawn.
            wrap: Puts something between the session and the opened trunk, such as checks.
            before_sending: Called once, just before the first micro-batch leaves.
            stream: On this machine, read each block of the trunk from disk as it runs.
        """
        self._message_log, self._before_sending = message_log, before_sending
        if not connections:
            self._trunk = self._open_local(stream=stream)
            return
        if len(connections) != self._scheme.servers:
            raise InputError(
                f"the protection {spec_text(self.protections.specs)} takes {self._scheme.servers} "
                f"of --server, not {len(connections)}"
            )
        if shape := self.protections.shape:
            for connection in connections:
                connection.tick = shape.tick
        self._trunk = self._scheme.open(self._model, connections, job or secrets.token_hex(16))
        self._trunk.rejoin()
        if wrap:
            self._trunk = wrap(self._training_trunk())

    def rejoin(self) -> bool:
        """Connect again after a LinkError, and say whether the trunk kept its state."""
        return self._trunk.rejoin()

    def distrust_server(self) -> None:
        """Never resend what a cheat's replies went into, or it would train an honest server."""
        if self._message_log:
            self._message_log.distrust("gradient")
            if not self._model.head_is_frozen or self.protections.changes_model:
                self._message_log.distrust("states")

    def warm_up(self, examples: Sequence[Example]) -> Iterator[tuple[int, int]]:
        """Run the protections' local warm-ups, if still due. Yields (steps done, of how many)."""
        total = self.settings.total_steps(len(examples))
        if total <= (warm := self.protections.forward_only_steps()):
            raise InputError(
                f"the protection's warm-up takes {plural(warm, 'step')}, and the run has only "
                f"{total}; raise --steps or shorten the warm-up"
            )
        with log_if_slow("warming up the protection"):
            yield from self._model.warm_up(examples)

    def train(self, examples: Sequence[Example]) -> Iterator[StepResult]:
        """Take the steps that remain, after any warm-up that is still due."""
        for _ in self.warm_up(examples):
            pass
        count, total = len(examples), self.settings.total_steps(len(examples))
        if self.settings.last_blocks and self.step < total and (sweep := self._sweeping()):
            sweep.resume(examples, self.step)
        while self.step < total:
            numbers = step_records(self.settings, count, self.step)
            chosen = [examples[number] for number in numbers]
            chosen, places = self.protections.with_decoys(chosen, "train", numbers, count)
            lr = learning_rate(self.settings, self.step, total)
            yield self.train_step(chosen, lr, [place is None for place in places])

    def train_step(
        self, examples: Sequence[Example], lr: float, decoys: Sequence[bool] = ()
    ) -> StepResult:
        """Take one step. `decoys` marks examples that are trained on, but not reported on."""
        started, sweep, labels = time.perf_counter(), self._sweeping(), _labels(examples)
        trunk = sweep.trunk if sweep else self._training_trunk()
        if self.step < self.protections.forward_only_steps():
            crossings = self._crossings("evaluate", WARM_UP, examples, decoys)
        else:
            crossings = self._crossings("train", "train", examples, decoys)
        passes = (SplitPass(self._model, trunk, each, self._message_log) for each in crossings)
        cores = share_of_cores(self._passes(examples), trunk, self.compute)
        with cores as in_flight, deterministic(self.compute.device):
            if sweep:
                loss = apply_gradients(self._model, trunk, *sweep.accumulate(crossings, labels), lr)
            else:
                loss = take_step(self._model, trunk, passes, labels, lr, in_flight)
        real = [each for each, decoy in zip_longest(examples, decoys) if not decoy]
        loss *= labels / _labels(real)
        return StepResult(self.step, loss, sum(map(len, real)), time.perf_counter() - started)

    def evaluate(self, examples: Sequence[Example]) -> float:
        """Give the mean loss of a trained token. These records cross the wire too."""
        return sum(self.summed_losses(examples)) / _labels(examples)

    @torch.no_grad()
    def summed_losses(self, examples: Sequence[Example]) -> list[float]:
        """Give each example's loss, summed over its trained tokens. They cross the wire too."""
        examples, count, model, trunk = list(examples), len(examples), self._model, self._trunk
        sequences, places = self.protections.with_decoys(
            examples, "evaluation", range(count), count
        )
        decoys = [place is None for place in places]
        crossings = self._crossings("evaluate", "evaluation", sequences, decoys)
        losses: Iterator[Tensor]
        if isinstance(trunk, Predictor):
            asked = ((c.batch, trunk.predict(request_for(c), c.batch.ids)) for c in crossings)
            losses = (wait()[batch.supervised] for batch, wait in send_ahead(asked))
        elif sweep := self._sweeping():
            losses = sweep.label_losses(crossings)
        else:
            passes = (SplitPass(model, trunk, each, self._message_log) for each in crossings)
            losses = (model.label_losses(t.crossing, t.receive()) for t in send_ahead(passes))
        found: dict[int, float] = {}
        with share_of_cores(planned := self._passes(sequences), trunk, self.compute):
            for loss, group in zip(losses, planned.groups, strict=True):
                parts = loss.cpu().double().split([sum(each.trained[1:]) for each in group])
                found |= {id(e): float(part.sum()) for e, part in zip(group, parts, strict=True)}
        return [found[id(example)] for example in examples]

    def generate(
        self,
        prompts: Sequence[Example],
        stop: Collection[int],
        max_new_tokens: int,
        *,
        sampler: Sampler | None = None,
        ended: Collection[int] = (),
        call: int = 0,
    ) -> Iterator[tuple[int, int]]:
        """Yield (prompt's index, token) as each token is chosen, leaving out the `stop` tokens.

        An answer also stops once the caller has put its prompt's index in `ended`.
        `call` tells this generation from the session's others, in the transcript and for noise.
        """
        return generate_tokens(
            self._model, self._trunk, prompts, stop, max_new_tokens, sampler=sampler or Sampler(),
            ended=ended, call=call, message_log=self._message_log, announce=self._announce,
            share_up_to=self._share_up_to(),
        )  # fmt: skip

    def fold_adapters(self) -> None:
        """Make answers faster, at the price of all further training. It is done only to a whole
        float32 model in this process, where it changes nothing but rounding."""
        plain = self._on_text and not self.stream and self.settings.quantize == "none"
        if plain and self.compute.dtype == torch.float32 and isinstance(self._trunk, LocalTrunk):
            fold_adapters(self._model.head, self._trunk.blocks, self._model.tail)

    def forward(self, examples: Sequence[Example], step: int, part: int) -> OpenPass:
        """Run one batch to its logits, for a loss and an optimiser of the caller's own."""
        batch = pack(examples, self.compute.device)
        place = step, part, batch, batch.lengths
        if torch.is_grad_enabled():
            crossing = Crossing("train", "train", *place)
        else:
            crossing = Crossing("evaluate", "evaluation", *place)
        self._announce(crossing)
        return OpenPass(self._model, self._training_trunk(), crossing)

    def sent_states(self, examples: Sequence[Example], part: int = 0) -> Tensor:
        """Give the states that the trunk would read for one micro-batch, and send nothing."""
        return self._model.sent_states(examples, part)

    def state_dict(self, *, trunk: bool = True) -> dict[str, Tensor]:
        """Give both parties' weights and optimisers, or with `trunk=False` only the owner's."""
        if self.stream:
            self.stream.pages.release()  # The copy takes the place of a block.
        trunk &= not self.settings.last_blocks
        own, served = self._model.state_dict(), self._trunk.state_dict() if trunk else {}
        return {f"ends/{n}": own[n] for n in own} | {f"trunk/{n}": served[n] for n in served}

    def load_state_dict(self, state: Mapping[str, Tensor], *, trunk: bool = True) -> None:
        """Take a `state_dict`, or with `trunk=False` only the owner's part of one."""
        self._model.load_state_dict(party_state(state, "ends"))
        if trunk and not self.settings.last_blocks:
            self._trunk.load_state_dict(party_state(state, "trunk"))

    def weights(self, *, trunk: bool = True) -> dict[str, Tensor]:
        """Give the model's trained weights, under their names in the unsplit model."""
        return self._model.trained() | (self._trunk.state_dict(optimiser=False) if trunk else {})

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take new values for `weights()`, and leave the optimisers as they are."""
        own = self._model.weights
        self._trunk.load_state_dict({n: value for n, value in weights.items() if n not in own})
        self._model.optimiser.load({name: weights[name] for name in own})

    def finish(self) -> dict[str, Tensor]:
        """Take the trunk's trained weights, which puts them on record, and `close`."""
        weights = self._trunk.state_dict(optimiser=False)
        self.close()
        return weights

    def close(self) -> None:
        """Delete the job from the servers, if there is one."""
        if "_trunk" in vars(self):
            self._trunk.delete()

    @cached_property
    def _trunk(self) -> Trunk | Predictor:
        return self._open_local(stream=False)

    def _open_local(self, *, stream: bool) -> Trunk:
        blocks, source = self.cut.ranges(self.checkpoint.blocks)[1], self.stream or stream
        trunk = load_trunk(
            self.checkpoint, blocks, self.compute, self.settings.quantize, stream=source
        )
        if self.settings.full:
            # The state is three float32 numbers a weight, and is copied to be saved.
            size = 3 * 12 * sum(map(Tensor.numel, trunk.parameters()))
            self.compute.require_memory(size, "the trunk's optimiser")
        limits = UNLIMITED.model_copy(update={"stream_trunk": bool(source)})
        workers = Workers(self.compute.device, 1 if stream else None)
        tuning = None if self.settings.last_blocks else self.settings.tuning
        entry = self.protections.trunk_entry()
        local = LocalTrunk(trunk, tuning, entry, limits, workers)
        self._sweep = Sweep(self._model, local, self._batches) if self.sweeps else None
        return local

    def _sweeping(self) -> Sweep | None:
        return self._sweep if isinstance(self._trunk, LocalTrunk) else None

    def _training_trunk(self) -> Trunk:
        self._scheme.require_trainable()
        if self.settings.last_blocks:
            raise InputError(LAST_BLOCKS_AT_HOME)
        assert not isinstance(self._trunk, Predictor)
        return self._trunk

    def _share_up_to(self) -> int:
        """The longest record that may share its opening. A protection needs each record's own."""
        shares = self.share_openings and self._on_text and isinstance(self._trunk, LocalTrunk)
        return longest_sharing(self.checkpoint) if shares else 0

    def _announce(self, crossing: Crossing) -> None:
        if self._before_sending:
            self._before_sending()
            self._before_sending = None
        if self._keep_sent:
            place = crossing.mode, crossing.phase, crossing.step, crossing.part
            self.sent.append(SentBatch(*place, crossing.batch.examples))

    def _passes(self, examples: Sequence[Example]) -> Passes:
        tokens = self.settings.micro_batch_tokens
        if shape := self.protections.shape:
            return Passes(shape.micro_batches(examples, tokens), in_turn=bool(self.stream))
        most = self.stream.allowance.merged_tokens if self.stream else None
        groups, merged = plan_passes(examples, tokens, self._share_up_to(), most)
        return Passes(groups, in_turn=merged or bool(self.stream))

    def _batches(self, examples: Sequence[Example]) -> list[Batch]:
        groups, longest = self._passes(examples).groups, self._share_up_to()
        return [pack(group, self.compute.device, longest) for group in groups]

    def _crossings(
        self, mode: Mode, phase: str, examples: Sequence[Example], decoys: Sequence[bool] = ()
    ) -> Iterator[Crossing]:
        if not self._model.ready:
            raise InputError("nothing can be sent before the protection's warm-up: train first")
        marked = {id(each) for each, decoy in zip(examples, decoys, strict=False) if decoy}
        if (longest := max(map(len, examples))) > self.checkpoint.max_positions:
            raise InputError(
                f"a record has {longest} tokens, and the model takes "
                f"{self.checkpoint.max_positions}; lower --max-tokens"
            )
        shape = self.protections.shape
        origin = digest(*self.protections.parameters())
        for part, group in enumerate(self._passes(examples).groups):
            batch = pack(group, self.compute.device, self._share_up_to())
            crossing = Crossing(mode, phase, self.step, part, batch, batch.lengths, origin=origin)
            crossing.decoys = tuple(id(each) in marked for each in group)
            self._announce(crossing)
            if shape:
                batch = shape.pack(group, self.compute.device)
                crossing = replace(crossing, batch=batch, lengths=batch.lengths)
            yield crossing


def manifest_for(checkpoint: Checkpoint, cut: Cut, specs: ProtectionSpecs) -> Manifest:
    """Describe a run for its transcript, as the server is taken to know it."""
    return Manifest(
        model=checkpoint.name if checkpoint.commit else str(checkpoint.folder),
        revision=checkpoint.revision,
        cut=cut,
        protect=spec_text(specs),
    )


def party_state(state: Mapping[str, Tensor], party: str) -> dict[str, Tensor]:
    """Pick the entries of "ends" or "trunk" out of a session's state."""
    prefix = f"{party}/"
    return {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}


def _labels(examples: Sequence[Example]) -> int:
    return max(1, sum(sum(example.trained) for example in examples))

"""One fine-tune under a protection and the attacks on it, each kept on disk as it ends."""

import argparse
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from shutil import rmtree

import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from splitward.attacks.knowledge import Knowledge
from splitward.attacks.recovery import REGISTRY
from splitward.attacks.rehearsal import sent_states
from splitward.attacks.view import open_view
from splitward.auditing.attack import Target, attack, choose_windows, trace_records
from splitward.auditing.config import AuditConfig, TrialSpec
from splitward.auditing.metrics import rouge_l
from splitward.auditing.record import Place, SentSequence, fine_tune, start_session
from splitward.auditing.sample import Sample
from splitward.auditing.score import sample_references, score_attack
from splitward.methods import Channel
from splitward.protections.base import Protection
from splitward.protections.mixins import GradientMixin, WarmUpMixin
from splitward.protections.stack import parse_protections
from splitward.report.format import AttackResult
from splitward.server.service import LocalLink, Service
from splitward.settings import Strict
from splitward.training.session import manifest_for
from splitward.training.step import SplitPass
from splitward.wire.connection import Connection
from splitward.wire.transcript import Recorder, Transcript
from splitward.wire.transport import UNLIMITED

# Fewer texts and steps than the papers take; --paper restores theirs.
QUICK = {
    "sip": "sip:texts=64,epochs=8",
    "tag": "tag:steps=60",
    "bisr": "bisr:texts=64,epochs=8,forward_steps=60,backward_steps=16",
    "pidi": "pidi:texts=64,epochs=8,patch_steps=30,joint_steps=10",
    "prompt-inference": "prompt-inference:texts=64",
}
EVERY_WINDOW = ("warm-up", "first", "last", "generation")
# Attacks that descend for each record get a few, from the traffic that their papers read.
SLOW = {"tag": ("last",), "bisr": ("warm-up", "last"), "pidi": ("generation",)}
# Two controls, which send nothing: the public model, and head and tail trained with no trunk.
UNTUNED, NO_TRUNK = CONTROLS = "untuned", "no trunk"
SENT = TypeAdapter(list[tuple[Place, list[SentSequence]]])


def quiet(*_):
    """No progress is shown."""


def file_name(spec):
    return re.sub("[:/ ]", "_", spec)


def kept(path, compute):
    """The text in `path`, computed first if it is not there."""
    if not path.exists():
        text, staged = compute(), path.with_suffix(".partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.write_text(text)
        staged.replace(path)
    return path.read_text()


@dataclass(frozen=True)
class Experiment:
    """What the cases of one seed share."""

    config: AuditConfig
    sample: Sample
    knowledge: Knowledge
    folder: Path


class Withhold(GradientMixin, Protection):
    """Hides the labels outright. It is an idea under test, and no part of the product."""

    name, summary = "withhold", "Sends zeros for the gradient, from which the trunk learns nothing."
    covers = alters = frozenset({Channel.BACKWARD})
    utility = "degrading"

    class Options(Strict):
        steps: int = 10**9

    def outgoing_gradient(self, gradient, crossing):
        return gradient if crossing.step >= self.options.steps else torch.zeros_like(gradient)


class Skipped:
    """A trunk that hands back what it is given."""

    same_machine = False

    def forward(self, request, states):
        return states.detach

    def backward(self, request, gradient):
        return lambda: (gradient, 0.0)

    def step(self, request):
        """It has no weights."""


@torch.no_grad()
def task_scores(session, examples):
    """For each record: its summed loss, its labels, and two scores of the likeliest tokens.

    Each token is predicted from the true ones before it, which is how DualGuard's code takes its
    ROUGE-L. If all are right, a greedy answer is exact.
    """
    model, scores = session._model, {}
    for crossing in session._crossings("evaluate", "evaluation", examples):
        batch, received = crossing.batch, SplitPass(model, session._trunk, crossing).receive()
        logits = model.logits(crossing, received, crossing.packing, batch.supervised).float()
        counts = [sum(each.trained[1:]) for each in batch.examples]
        pieces = zip(batch.examples, logits.split(counts), batch.labels.split(counts), strict=True)
        for example, rows, labels in pieces:
            truth, guess = labels.tolist(), rows.argmax(1).tolist()
            scores[example] = {
                "loss": float(cross_entropy(rows, labels, reduction="sum")),
                "labels": len(truth),
                "exact": float(truth == guess),
                "rouge_l": rouge_l(truth, guess),
            }
    return [scores[example] for example in examples]


@dataclass
class Case:
    """One fine-tune, and the attacks on its transcript."""

    arguments: argparse.Namespace
    experiment: Experiment
    spec: str = "none"
    """A SPEC or one of `CONTROLS`."""

    @cached_property
    def trial(self):
        protections = parse_protections("none" if self.spec in CONTROLS else self.spec, [Withhold])
        return TrialSpec(self.arguments.cut, protections, (), limited=False)

    @cached_property
    def folder(self):
        return self.experiment.folder / file_name(self.spec)

    @property
    def is_trained(self):
        return (self.folder / "run.json").exists()

    @cached_property
    def run(self):
        return json.loads(kept(self.folder / "run.json", self._train))

    def _start(self):
        return start_session(self.trial, self.experiment.config, self.experiment.sample)

    def _train(self):
        with suppress(FileNotFoundError):
            rmtree(self.folder)
        sample, session, sent = self.experiment.sample, self._start(), {}
        examples = [item.example for item in sample.train]
        if self.spec == NO_TRUNK:
            session._trunk = Skipped()
            list(session.train(examples))
        elif self.spec != UNTUNED:
            self._warm_up(session, examples)
            sent, state = self._record(session)
            session = self._start()
            session.load_state_dict(state)
        # At home, so that the blind records still never reach the server.
        scores = task_scores(session, [item.example for item in sample.held_out + sample.blind])
        sent = SENT.dump_python(list(sent.items()), mode="json")
        return json.dumps({"scores": scores, "sent": sent})

    def _warm_up(self, session, examples):
        """Stacks that begin with the same warm-up, and have no other, share its result."""
        warming = session.protections.having(WarmUpMixin)
        if not warming or warming != list(session.protections)[:1]:
            return
        path = self.experiment.folder / f"{file_name(str(self.trial.protections[0]))}.warmed"
        if not path.exists():
            list(session.warm_up(examples))
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(session.weights(trunk=False), path)
        warmed = load_file(path) | {"warmed": torch.tensor(1)}
        session._model.load_state_dict(session._model.state_dict() | warmed)

    def _record(self, session):
        """Fine-tune through a recorded server. Gives what was sent, and the trained state."""
        config, trial, sample = self.experiment.config, self.trial, self.experiment.sample
        sample, state = replace(sample, held_out=sample.held_out[: self.arguments.sample]), {}

        def keep_state(stage, *_):
            if stage == "evaluating":
                state.update(session.state_dict())

        service = Service(config.checkpoint, config.compute, UNLIMITED)
        manifest = manifest_for(config.checkpoint, trial.cut, trial.protections)
        with Recorder(self.folder / "transcript", manifest) as recorder:
            session.connect(Connection(lambda: LocalLink(service), recorder))
            run = fine_tune(session, sample, config.options, keep_state)
        if not config.settings.full:
            save_file(session._model.state_dict(), self.folder / "client.safetensors")
        return run.truth.sent, state

    @cached_property
    def view(self):
        sent = dict(SENT.validate_python(self.run["sent"]))
        transcript = Transcript(self.folder / "transcript")
        view = open_view(transcript, self.experiment.knowledge, oracle=self._answer)
        return view, trace_records(view.sequences, sent)

    def _answer(self, queries):
        ends = self._start()._model
        ends.load_state_dict(load_file(self.folder / "client.safetensors"))
        return sent_states(ends, queries)

    def attacked(self, name):
        spec = name if self.arguments.paper else QUICK.get(name, name)
        sample = self.arguments.slow_sample if name in SLOW else self.arguments.sample

        def measure():
            view, groups = self.view
            found = choose_windows(groups, sample)
            windows = {each: found[each] for each in SLOW.get(name, EVERY_WINDOW) if each in found}
            trial = replace(self.trial, attacks=[REGISTRY.parse(spec)])
            target = Target(view, groups, windows)
            (run,) = attack([target], trial, quiet)[target]
            references = sample_references(self.experiment.sample, self.experiment.config)
            return score_attack(run, target, references).result.model_dump_json()

        path = self.folder / f"{file_name(spec)}-{sample}.json"
        if self.arguments.so_far and not path.exists():
            return None
        return AttackResult.model_validate_json(kept(path, measure))

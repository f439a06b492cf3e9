"""Train and answer through a server that cheats, and judge it by the bytes that it received.

Usage: python -m benchmarks.cheating [RUNS [SPEC ...]]

At seeded points the server alters a reply, answers busy, drops the link or loses the job, and the
user runs the command again whenever it stops. An honest server gets one noisy message in each
place of a run. This one learns no more if it gets no second message in any, and no other place.
"""

import logging
import random
import runpy
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cache, partial
from io import StringIO
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import safetensors.torch

import splitward
from splitward.data.reading import sample_path
from splitward.errors import LinkError
from splitward.methods import Channel
from splitward.model.adapters import trainable_shapes
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.plan_file import spec_in_full
from splitward.protections.base import Protection
from splitward.protections.mixins import GradientMixin
from splitward.protections.stack import REGISTRY
from splitward.schemes.opening import open_session
from splitward.secret import Secret
from splitward.server.service import LocalLink, Service
from splitward.wire.connection import Connection
from splitward.wire.frames import Frame
from splitward.wire.messages import Failure, Load
from splitward.wire.transport import UNLIMITED

FORWARD, BACKWARD = {"forward"}, {"backward"}
NOISES = {
    "noise": FORWARD,
    "smashed-dp": FORWARD,
    "dp-forward": FORWARD,
    "dxp:eps=1": FORWARD,
    "mid": FORWARD,
    "admi:warm_steps=1,width=32": FORWARD,
    "dp-sgd": BACKWARD,
    "gradient-mirage": BACKWARD,
    "dp-forward+dp-sgd": FORWARD | BACKWARD,
    "jitter": FORWARD | BACKWARD,
}
"""Each SPEC, and the requests that it puts noise on."""
FAULTS = ("alter", "busy", "drop", "lose")
FAULTS_A_RUN, FAULT_CHANCE = 5, 0.2


class Jitter(GradientMixin, Protection):
    """A plug-in that knows nothing of retries."""

    name, summary, utility = "jitter", "Adds noise both ways.", "degrading"
    covers = frozenset({Channel.FORWARD, Channel.BACKWARD})

    def outgoing(self, states, crossing):
        return states + 0.02 * self.secret_for(crossing).normal(*states.shape)

    outgoing_gradient = outgoing


class _Service(Service):
    """Starts a job by winding its last one back, since building one takes most of a short run."""

    def __init__(self, checkpoint):
        super().__init__(checkpoint, Compute.choose("cpu", "float32"), UNLIMITED)
        self.built = {}

    def _start(self, request, frame, compute):
        if (kind := (request.cut, request.tuning, compute)) not in self.built:
            job = super()._start(request, frame, compute)
            self.built[kind] = job, deepcopy(job.optimiser.state())
        job, start = self.built[kind]
        job.handle(Load().frame(start))
        return job


_service, _shapes, _untrained = cache(_Service), cache(trainable_shapes), {}


def _session(checkpoint, settings, cut, specs, secret, **how):
    """A new session over slices that are wound back, for the same reason."""
    if (kind := (checkpoint, settings, cut, spec_in_full(specs), secret)) not in _untrained:
        session = open_session(checkpoint, settings, cut, specs, secret, **how)
        _untrained[kind] = session, deepcopy(session._model.state_dict())
    session, start = _untrained[kind]
    session._model.load_state_dict(start)
    return copy(session)


class Server:
    """The real service behind a link that `fault(request)` may spoil, with what it was sent."""

    def __init__(self, checkpoint, fault=lambda request: None, factor=1e5):
        self.fault, self.factor = fault, factor
        self.service, self.faults = _service(checkpoint), Counter()
        self.lose_jobs()
        self.received = defaultdict(dict)
        """Each place's different messages, under their bytes."""

    def lose_jobs(self):
        self.service._slots.clear()

    def keep(self, request):
        if request.op in ("forward", "backward"):
            fields = request.fields
            place = request.op, fields.get("phase", "train"), fields["step"], fields["part"]
            tensors = dict(request.tensors)
            self.received[place][safetensors.torch.save(tensors)] = tensors["states"].clone()

    def most_copies(self, ops):
        return max((len(got) for place, got in self.received.items() if place[0] in ops), default=0)

    @contextmanager
    def standing_in(self):
        """For whatever server `train`, `generate` or `split` is given. Retries do not pause."""

        @contextmanager
        def connections(remote, session):
            yield [Connection(partial(_Link, self))]

        def opened(_):
            return self.service.checkpoint

        with ExitStack() as stack:
            for module in ("train", "answering", "module"):
                stack.enter_context(patch(f"splitward.client.{module}.connections", connections))
                stack.enter_context(patch(f"splitward.client.{module}.open_session", _session))
            for module in ("train", "run_folder", "module"):
                stack.enter_context(patch(f"splitward.client.{module}.open_checkpoint", opened))
            stack.enter_context(patch("splitward.schemes.split.trainable_shapes", _shapes))
            stack.enter_context(patch("time.sleep"))
            stack.enter_context(patch.dict(REGISTRY.methods, jitter=Jitter))
            # One key for every run, or their noise would differ.
            stack.enter_context(patch.object(Secret, "fresh", lambda: Secret.from_seed(0)))
            yield self


class _Link(LocalLink):
    is_own = False

    def __init__(self, server):
        super().__init__(server.service)
        self.server, self.dropped = server, False

    def submit(self, request, *limits):
        server, frame, reply = self.server, Frame.decode(request), Future()
        # What is sent on a link that the server has dropped is still the server's to read.
        server.keep(frame)
        fault = None if self.dropped else server.fault(frame)
        answer = None if self.dropped else Frame.decode(super().submit(request, *limits).result())
        if fault == "alter" and "states" in answer.tensors:
            answer = Frame(answer.op, answer.fields, {"states": altered(answer, server.factor)})
        elif fault == "alter":
            fault = None
        elif fault == "busy":
            answer = Failure(kind="busy", reason="later").frame()
        elif fault == "lose":
            server.lose_jobs()
        server.faults.update([fault] if fault else [])
        self.dropped |= fault in ("drop", "lose")
        if self.dropped:
            reply.set_exception(LinkError("the link broke"))
        else:
            reply.set_result(answer.encode())
        return reply


def altered(reply, factor):
    """Scaled, and turned a little, since the tail's norms undo most of a scaling."""
    states = reply.tensors["states"]
    return factor * (states + 0.05 * states.roll(1, 1))


def remote(**changes):
    chosen = {"server": ["127.0.0.1:1"], "certs": Path("unused"), "trust_server": True}
    return splitward.Remote(**chosen | changes)


@dataclass
class Outcome:
    server: Server
    weights: bytes | None
    """None if the run was refused to the end."""
    answer: str | None
    said_all_passed: bool
    """Of a run in which the server altered a reply."""


class Rig:
    def __init__(self, model, folder):
        self.checkpoint, self.out = open_checkpoint(str(model)), folder / "run"
        self.data = folder / "records.jsonl"
        with sample_path().open() as sample:
            self.data.write_text("".join(islice(sample, 8)))

    def train(self, spec, retry_seconds=120, out=None, settings=(), **options):
        """Gives the adapter's bytes."""
        chosen = {"steps": 3, "batch_size": 2, "max_tokens": 24, "micro_batch_tokens": 24}
        chosen |= {"model": str(self.checkpoint.folder), "dtype": "float32", "lr": 1e-2}
        splitward.train(
            self.data,
            out or self.out,
            settings=splitward.TrainSettings(**chosen | dict(settings)),
            protect=spec,
            remote=remote(retry_seconds=retry_seconds),
            options=splitward.RunOptions(**options),
        )
        return ((out or self.out) / "adapter" / "adapter_model.safetensors").read_bytes()

    def answer(self, retry_seconds=120, prompt="Is it open?", **options):
        through = remote(retry_seconds=retry_seconds)
        pieces = splitward.generate(self.out, prompt, remote=through, max_new_tokens=4, **options)
        return "".join(pieces)

    def run(self, spec, seed=None):
        """With no seed the server is honest. With every third, it never alters a reply."""
        generator = random.Random(seed)
        kinds = FAULTS[1:] if seed and seed % 3 == 0 else FAULTS
        left = [] if seed is None else generator.choices(kinds, k=FAULTS_A_RUN)

        def fault(request):
            return left.pop() if left and generator.random() < FAULT_CHANCE else None

        server = Server(self.checkpoint, fault, generator.choice([1, 1, -1, 1e5, 1e-20]))
        retry_seconds = generator.choice([0, 120])
        options = {"holdout": 1, "eval_every": 2, "checkpoint_every": generator.choice([1, 2, 9])}
        options["check_share"] = generator.choice([0, 0, None, 1])
        shutil.rmtree(self.out, ignore_errors=True)
        with server.standing_in(), _logged() as log:
            weights = _insist(partial(self.train, spec, retry_seconds, **options))
            comforted = server.faults["alter"] > 0 and "all passed" in log.getvalue()
            left += [] if seed is None else generator.choices(kinds, k=FAULTS_A_RUN)
            answer = weights and _insist(partial(self.answer, retry_seconds))
        return Outcome(server, weights, answer, comforted)


def _insist(command):
    """Run it again while it fails, until it has outlasted the faults or been refused twice."""
    refusals = 0
    for _ in range(2 * FAULTS_A_RUN + 1):
        try:
            return command()
        except splitward.SplitwardError as error:
            refusals += isinstance(error, splitward.InputError)
        if refusals == 2:
            break
    return None


@contextmanager
def _logged():
    log, handler = logging.getLogger("splitward"), logging.StreamHandler(StringIO())
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield handler.stream
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def failures(spec, outcome, honest):
    """What is wrong with a run, if anything."""
    server, ops = outcome.server, NOISES[spec]
    # An altered reply can make an answer longer, as a prompt can.
    places = {place for place in server.received if place[1] != "generation"}
    found = {
        "a second noisy copy": server.most_copies(ops) > 1,
        "a message that an honest server does not get": places - honest.server.received.keys(),
        "all passed": outcome.said_all_passed,
        "other weights or another answer, with no reply altered": not server.faults["alter"]
        and (outcome.weights, outcome.answer) != (honest.weights, honest.answer),
    }
    return [what for what, happened in found.items() if happened]


def main(runs=200, *specs):
    save_model = runpy.run_path(str(Path(__file__).parents[1] / "tests/tiny.py"))["save_model"]
    print("| Noise | Runs | Faults | Learned more, or wrong | Stopped for cheating | Unaltered |")
    print("|---|---|---|---|---|---|")
    logging.basicConfig(handlers=[logging.NullHandler()])
    wrong = Counter()
    with tempfile.TemporaryDirectory() as name:
        rig = Rig(save_model(Path(name) / "model", "gpt2", n_layer=3), Path(name))
        for spec in specs or NOISES:
            honest, tally = rig.run(spec), Counter()
            for seed in range(int(runs)):
                outcome = rig.run(spec, seed)
                wrong.update(found := failures(spec, outcome, honest))
                tally["faults"] += outcome.server.faults.total()
                tally["wrong"] += bool(found)
                tally["stopped"] += outcome.weights is None
                tally["unaltered"] += not outcome.server.faults["alter"]
            print(f"| `{spec}` | {runs} | {' | '.join(map(str, tally.values()))} |", flush=True)
    for what, count in wrong.items():
        print(f"{count} with {what}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Each piece of work twice over: as a command line, and as the Python call that does the same."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import splitward
from splitward import AuditOptions, Remote, TrainSettings
from splitward.attacks.recovery import REGISTRY as ATTACKS
from splitward.attestation.handshake import attest_server
from splitward.attestation.policy import Policy
from splitward.auditing.audit import audit
from splitward.auditing.games import audit_membership
from splitward.auditing.options import PlanOptions
from splitward.auditing.planning import plan
from splitward.auditing.recorded import audit_transcript
from splitward.cli.review import review_records
from splitward.data.encoding import encode
from splitward.data.reading import read_records
from splitward.model.checkpoint import open_checkpoint
from splitward.overlay.settings import OverlaySettings
from splitward.overlay.simulation import simulate
from splitward.protections.sanitize.corrections import ReplacementOptions
from splitward.protections.sanitize.marking import Marker
from splitward.protections.stack import REGISTRY as PROTECTIONS
from splitward.schemes.opening import scheme_of
from splitward.swarm.local import local_swarm
from splitward.swarm.settings import SwarmSettings
from splitward.trace_inversion import InversionOptions
from splitward.trace_inversion.inversion import invert_traces
from splitward.wire.tls import Identity

NEW_TOKENS = 16


@dataclass(frozen=True)
class Job:
    name: str
    arguments: list
    call: Callable | None = None
    """None where there is only a command."""
    scales: bool = True
    """Whether the size of the inputs bears on it."""
    exit_code: int = 0
    stop_at: str | None = None
    """For a command that does not end: the output at which it is ready."""


def flags(**values):
    words = []
    for name, value in values.items():
        for each in value if isinstance(value, tuple) else [value]:
            words += [f"--{name.replace('_', '-')}", *([] if each is True else [each])]
    return words


def _train(name, inputs, out, protect=None, servers=1, **changes):
    settings = inputs.training | changes
    remote = inputs.remote(servers) | {"record": out / f"{name}.wire"} if servers else {}
    data, run, chosen = inputs / "data.jsonl", out / name, {"protect": protect} if protect else {}
    call = partial(
        splitward.train,
        data,
        run,
        settings=TrainSettings(**settings),
        remote=Remote(**remote),
        **chosen,
    )
    return Job(name, ["train", data, *flags(out=run, **settings, **remote, **chosen)], call)


def _generate(name, inputs, out, run, servers=1, **options):
    remote = inputs.remote(servers) | {"record": out / f"{name}.wire"}
    options["max_new_tokens"] = NEW_TOKENS
    # A quarter of a record's length.
    prompt = next(read_records(inputs / "data.jsonl")).texts[0]
    return Job(
        name,
        ["generate", out / run, prompt, *flags(**remote, **options)],
        lambda: list(splitward.generate(out / run, prompt, remote=Remote(**remote), **options)),
    )


def _serve(model, certs):
    with splitward.serve(model, "127.0.0.1:0", certs):
        pass


def commands(inputs, out):
    size, training, data = inputs.size, inputs.training, inputs / "data.jsonl"
    model, settings = training["model"], TrainSettings(**training)
    reading = {"model": model, "max_tokens": size.tokens}
    yield Job("--help", ["--help"], scales=False)
    yield Job("a bad flag", ["audit", "--nonsense"], scales=False, exit_code=2)
    yield Job("methods", ["methods"], scales=False)
    yield Job(
        "certs",
        ["certs", out / "certs", "--host", "localhost"],
        partial(splitward.make_certificates, out / "certs", ["localhost"]),
        scales=False,
    )
    client, server = inputs / "certs/client", inputs / "certs/server"
    yield Job(
        "attest",
        ["attest", *flags(server=inputs.servers[0], certs=client)],
        lambda: attest_server(inputs.servers[0], Identity.load(client, "client"), Policy()),
        scales=False,
        exit_code=3,
    )
    yield Job("trickle", ["trickle"], partial(simulate, OverlaySettings()), scales=False)
    yield Job(
        "preview",
        ["preview", data, *flags(**reading)],
        lambda: encode(read_records(data), open_checkpoint(model).tokenizer, size.tokens),
    )
    yield Job(
        "identifiers",
        ["identifiers", data],
        lambda: review_records(
            partial(read_records, data), Marker.from_options(ReplacementOptions())
        ),
    )
    yield Job(
        "serve",
        ["serve", *flags(model=model, certs=server, listen="127.0.0.1:0")],
        partial(_serve, model, server),
        stop_at="listening on",
    )
    yield _train("train, local", inputs, out, servers=0)
    yield _train("train", inputs, out)
    yield _generate("generate", inputs, out, "train")
    wire, others, sample = out / "train.wire", inputs / "others.jsonl", {"sample": size.records}
    yield Job(
        "membership",
        ["membership", wire, data, others, *flags(**reading)],
        partial(audit_membership, wire, data, others, **reading),
    )
    options = {"settings": settings, "options": AuditOptions(**sample)}
    yield Job(
        "audit",
        ["audit", data, *flags(out=out / "audit", **training, **sample)],
        partial(audit, data, out / "audit", **options),
    )
    yield Job(
        "audit --transcript",
        ["audit", data, *flags(out=out / "later", transcript=wire, **training, **sample)],
        partial(audit_transcript, data, wire, out / "later", **options),
    )
    options = {
        "settings": settings,
        "options": PlanOptions(**sample),
        "cuts": [splitward.Cut.parse("1,1")],
    }
    yield Job(
        "plan",
        ["plan", data, *flags(out=out / "plan", cut="1,1", protect="noise", **training, **sample)],
        partial(plan, data, out / "plan", protect=["noise"], **options),
    )
    traces = {"learn": size.records, "invert": size.records, "test": 4, "epochs": 1}
    traces |= reading | {"new_tokens": NEW_TOKENS}
    yield Job(
        "trace-inversion",
        ["trace-inversion", data, *flags(**traces)],
        partial(invert_traces, data, options=InversionOptions(**traces)),
    )
    swarm, peers = reading | {"rounds": training["steps"], "holdout": 4}, "honest,noise"
    yield Job(
        "swarm local",
        ["swarm", "local", others, *flags(out=out / "swarm", peers=peers, **swarm)],
        partial(local_swarm, others, out / "swarm", peers=peers, settings=SwarmSettings(**swarm)),
    )


def protections(inputs, out):
    """`train` under each, or `generate` if it does not train. Each leaves a transcript."""
    # A warm-up as long as the run, as in the papers.
    steps = inputs.training["steps"]
    options = {
        "chaff": f"file={inputs / 'others.jsonl'}",
        "dualguard": f"steps={steps}",
        "admi": f"warm_steps={steps // 2}",
    }
    for name, method in PROTECTIONS.methods.items():
        spec = f"{name}:{options[name]}" if name in options else name
        if (scheme := scheme_of([method.with_options()])).trains:
            yield _train(name, inputs, out, spec, scheme.servers)
        else:
            yield _generate(name, inputs, out, "train, local", protect=spec)
    yield _generate("masked, generate", inputs, out, "masked", servers=2)


def attacks(inputs, out):
    """Each as a thorough audit runs it, on a transcript of the protection that it is made for."""
    aux = inputs / "aux.jsonl"
    texts = ["\n".join(record.texts) for record in read_records(aux)]
    for name, method in ATTACKS.methods.items():
        made_for = sorted(method.undoes & {"gelo", "kv-shield", "aloepri", "rotate", "dualguard"})
        wire, spec = out / f"{[*made_for, 'train'][0]}.wire", f"{name}:{method.brief}"
        spec += f"known={inputs / 'data.jsonl'}" if name == "distinguish" else ""
        sample = {"sample": method.most_sequences} if method.most_sequences else {}
        yield Job(
            name,
            ["attack", wire, *flags(attack=spec, aux=aux, **sample)],
            partial(splitward.attack_transcript, wire, spec, auxiliary=texts, **sample),
        )


GROUPS = {"Command": commands, "Protection": protections, "Attack": attacks}

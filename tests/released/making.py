"""How `stored/` was made, by the code of commit b0c8cda. Today's code must never make it again.

Usage, with that commit's `src` and this `tests` on PYTHONPATH: python -m released.making
"""

import json
import os
import shutil
import tempfile
from contextlib import ExitStack, chdir, suppress
from pathlib import Path

from tiny import save_model

import splitward
from splitward import AuditOptions, Cut, Remote, RunOptions, TrainSettings
from splitward.data.reading import read_records
from splitward.model.checkpoint import open_checkpoint
from splitward.plan import Fingerprint, Plan
from splitward.swarm.local import local_swarm
from splitward.swarm.settings import SwarmSettings

STORED = Path(__file__).with_name("stored")
HERE = "/STORED"
"""Stands for the folder that the files lie in, wherever a JSON file names it."""
DATA, PROMPT = Path("data.jsonl"), "Ann Reed?"
COMMON = {"model": "model", "device": "cpu", "dtype": "float32", "rank": 1}
SWARM = COMMON | {"max_tokens": 24, "holdout": 2, "score_records": 2, "batch_size": 1}
RUNS = {"finished": "none", "interrupted": "none", "sanitize": "sanitize", "noise": "noise:sigma=1"}


class Interrupted(Exception):
    pass


def unpack(folder):
    """A copy of `stored/`, as it would be had it been made in `folder`."""
    shutil.copytree(STORED, folder)
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text().replace(HERE, str(folder)))
    return folder


def train(out, protect="none", stop=None, remote=None, holdout=2, **changes):
    def progress(update):
        if update.result.step == stop:
            raise Interrupted

    settings = COMMON | {"steps": 4, "batch_size": 2, "lr": 0.01, "max_tokens": 96} | changes
    return splitward.train(
        DATA,
        Path(out),
        settings=TrainSettings(**settings),
        protect=protect,
        remote=remote or Remote(),
        options=RunOptions(holdout=holdout, checkpoint_every=2),
        progress=progress,
    )


def answer(run):
    return "".join(splitward.generate(Path(run), PROMPT, max_new_tokens=6))


def audit(out):
    return splitward.audit(
        DATA,
        Path(out),
        settings=TrainSettings(**COMMON, steps=1, batch_size=2, max_tokens=32),
        options=AuditOptions(sample=2, new_tokens=0),
        attacks=["nearest"],
    )


def _write_inputs():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    save_model("model", **sizes, **heads, tie_word_embeddings=True, initializer_range=0.15)
    rows = (
        {
            "prompt": f"{first} {last}, aged {31 + 7 * i + j}, {first.lower()}{j}@example.org",
            "completion": f"Call 415-555-01{i}{j} on 2021-0{i + 1}-1{j}.",
        }
        for i, first in enumerate(["Ann", "Omar", "Lucy", "Peter", "Maria", "John"])
        for j, last in enumerate(["Reed", "Khan", "Silva", "Brown", "Novak", "Meyer"])
    )
    DATA.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _record(scratch):
    certs, short = scratch / "certs", {"steps": 1, "holdout": 0}
    splitward.make_certificates(certs, ["127.0.0.1"])
    splitward.make_certificates(certs, ["127.0.0.1"], server="second")
    with ExitStack() as stack:
        servers = [
            stack.enter_context(splitward.serve("model", "127.0.0.1:0", certs / name))
            for name in ("server", "second")
        ]
        one = Remote(server=servers[:1], certs=certs / "client", trust_server=True, record="split")
        train(scratch / "split", remote=one, max_tokens=24, **short)
        two = Remote(
            server=servers, certs=certs / "client", independent_servers=True, record="masked"
        )
        train(scratch / "masked", remote=two, max_tokens=24, batch_size=1, **short)


def _make(scratch):
    _write_inputs()
    expected = {}
    for name, protect in RUNS.items():
        with suppress(Interrupted):
            train(name, protect, stop=None if name == "finished" else 3)
        whole = shutil.copytree(name, scratch / name)
        expected[name] = {"eval_loss": train(whole, protect).eval_loss, "answer": answer(whole)}
    _record(scratch)
    for name, found in {
        "split": splitward.attack_transcript(Path("split")),
        "masked": splitward.attack_transcript(
            Path("masked/server-1"), colluding=Path("masked/server-2")
        ),
    }.items():
        expected[name] = [each.text for each in found]
    audit("audit")
    Plan(
        model="model",
        revision=open_checkpoint("model").revision,
        cut=Cut(head=1, tail=1),
        protect="noise:sigma=9",
        data=Fingerprint(read_records(DATA)).hex(),
        repeats=1,
        guards="text",
        budget=0.05,
        verdict="resisted",
    ).save(Path("plan.json"))
    local_swarm(DATA, Path("swarm"), peers="honest", settings=SwarmSettings(**SWARM, rounds=2))
    Path("expected.json").write_text(json.dumps(expected, indent=2))
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text().replace(str(Path.cwd()), HERE))


if __name__ == "__main__":
    os.environ["SPLITWARD_CACHE"] = ""
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch, chdir(STORED):
        _make(Path(scratch))

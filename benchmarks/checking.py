"""Checks on the server: false alarms, what is caught and how soon, and what they cost.

python -m benchmarks.checking honest DATA --dtype bfloat16 --steps 500
python -m benchmarks.checking cheats DATA --dtype bfloat16
python -m benchmarks.checking rate DATA --runs 40
python -m benchmarks.checking overhead DATA --steps 100
python -m benchmarks.checking run DATA --steps 5
python -m benchmarks.checking dtypes DATA --steps 5
"""

import argparse
import statistics
import sys
import tempfile
import time
from itertools import count, islice
from pathlib import Path
from unittest.mock import patch

from benchmarks.servers import served
from benchmarks.training import ours
from splitward.client.checking.trunk import MOST_SHARE, CheckedTrunk, CheckFailed, CheckSchedule
from splitward.data.batches import step_indices
from splitward.data.encoding import encode
from splitward.data.reading import read_records
from splitward.model.checkpoint import open_checkpoint
from splitward.schemes.opening import open_session
from splitward.secret import Secret
from splitward.server.service import LocalLink
from splitward.settings import Cut, TrainSettings
from splitward.wire.connection import Connection
from splitward.wire.frames import state_digest

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import cheats
import tiny


class Bench:
    def __init__(self, options):
        self.options = options
        self.checkpoint = open_checkpoint(options.model)
        # The server's own copy, so that a check has to read each block from disk.
        self.servers = open_checkpoint(options.model)
        self.settings = TrainSettings(
            **{name: getattr(options, name) for name in ("dtype", "batch_size", "lr")}
        )
        records = islice(read_records(options.data), 3000)
        self.examples = encode(records, self.checkpoint.tokenizer, options.max_tokens).examples

    def session(self, alter, share, start=0):
        cut = Cut.default(self.checkpoint.blocks)
        session = open_session(self.checkpoint, self.settings, cut, (), Secret.fresh())
        service = cheats.Altered(self.servers, session.compute, alter, start)
        session.connect(Connection(lambda: LocalLink(service)))
        if share:
            session._trunk = CheckedTrunk(
                session._trunk, CheckSchedule(share), session.compute.device
            )
        return session

    def step(self, session):
        chosen = step_indices(len(self.examples), self.settings.batch_size, 0, session.step)
        return session.train_step([self.examples[index] for index in chosen], self.settings.lr)


def honest(bench):
    """Every step of a server that rounds in another order. A false alarm ends the script."""
    session, seen = bench.session(cheats.other_rounding, 1.0), []
    bench.step(session)
    for _ in range(bench.options.steps):
        bench.step(session)
        seen.append(session._trunk.judge.errors)
    print(f"{session._trunk.schedule.checks} checks, no false alarm")
    for name in seen[0]:
        errors, tolerances = zip(*(each[name] for each in seen), strict=True)
        print(
            f"{name}: median error {statistics.median(errors):.2g}, largest {max(errors):.2g}, "
            f"median tolerance {statistics.median(tolerances):.2g}"
        )


def caught(bench):
    """Each cheat, from step 4 on, with every step checked."""
    finer = {f"{bits}-bit weights": cheats.quantised(bits) for bits in (6, 8)}
    for name, cheat in (cheats.CHEATS | finer).items():
        session, faults = bench.session(cheat, 1.0, start=3), []
        while session.step < 4 + bench.options.steps:
            try:
                bench.step(session)
            except CheckFailed as error:
                faults.append(str(error).split(": ")[1].split(". ")[0])
                # Carry on as if that step had not been drawn, to count them all.
                trunk = session._trunk
                trunk._applied, trunk._commitment = None, trunk.remote.commitment()
        print(f"{name}: {len(faults)} of {bench.options.steps} caught; {faults[:1]}", flush=True)


def rate(bench):
    """Bad steps until a cheat is caught at the default's largest share, with the real coin."""
    waits = []
    for run in range(bench.options.runs):
        cheat = list(cheats.CHEATS.values())[run % len(cheats.CHEATS)]
        session = bench.session(cheat, MOST_SHARE, start=1)
        try:
            while session.step < 1000:
                bench.step(session)
        except CheckFailed:
            waits.append(session.step - 1)
    print(f"caught in {len(waits)} of {bench.options.runs} runs")
    print(f"mean bad steps {statistics.mean(waits):.1f}, expected {1 / MOST_SHARE:.1f}")
    for steps in (10, 23, 100):
        share = sum(wait <= steps for wait in waits) / bench.options.runs
        print(f"within {steps}: {share:.0%}, expected {1 - (1 - MOST_SHARE) ** steps:.0%}")


def overhead(bench):
    """CPU time of both parties, on the same batches in turn: unchecked, committed, checked."""
    sessions = [bench.session(cheats.honest, share) for share in (0, 1e-12, 1.0)]
    seconds = [[] for _ in sessions]
    for _ in range(2 + bench.options.steps):
        for session, spent in zip(sessions, seconds, strict=True):
            started = time.process_time()
            bench.step(session)
            getattr(session._trunk, "remote", session._trunk).commitment()
            spent.append(time.process_time() - started)
    plain, committed, checked = (statistics.mean(spent[2:]) for spent in seconds)
    commit, check = committed / plain - 1, (checked - committed) / plain
    print(f"step {plain:.2f} s; committing {commit:+.1%}; a check costs {check:.2f} steps")
    print(f"the first check costs {(seconds[1][1] - seconds[0][1]) / plain:.2f} steps")
    print(f"overhead at the default's largest share: {commit + MOST_SHARE * check:.1%}")


def whole_run(bench):
    """The clock of a run on a real server, in which the coin falls on the second step alone, and
    what follows for a run of 50 steps with the real coin."""
    options, settle, waits, trunks = bench.options, CheckedTrunk._settle, [], []
    coins = (float(step != 1) for step in count())

    def timed(trunk):
        started, before = time.perf_counter(), trunk.schedule.checks
        settle(trunk)
        waits.append((time.perf_counter() - started, trunk.schedule.checks > before))
        trunks.append(trunk)

    changes = {name: getattr(options, name) for name in ("model", "steps", "max_tokens")}
    with (
        served(options.model) as (_, remote, folder),
        patch.object(CheckedTrunk, "_settle", timed),
        patch("splitward.client.checking.trunk._RANDOM.random", coins.__next__),
    ):
        ends = ours(options.data, folder / "run", bench.settings.model_copy(update=changes), remote)
    weights = trunks[0].judge._replayer(trunks[0].judge._dtype).weights
    state, started = {n: w.detach().float().repeat(3, 1) for n, w in weights.items()}, time.time()
    state_digest({name: each.clone() for name, each in state.items()})
    committing, (first, later) = time.time() - started, (w for w, checked in waits if checked)
    step = (ends[-1] - ends[0] - sum(wait for wait, _ in waits)) / (options.steps - 1) - committing
    share = trunks[0].schedule.share
    print(
        f"a step takes {step:.2f} s; in steps, committing costs {committing / step:.3f},", end=" "
    )
    print(f"the first check {first / step:.2f} and a later one {later / step:.2f}")
    added = (first + 49 * share * later + 50 * committing) / (50 * step)
    print(f"with {share:.1%} of steps drawn, that adds {added:.1%} to 50 steps")


def dtypes(bench):
    """The client's CPU time in a check, of a float32 server and of a bfloat16 one."""
    seconds = {}
    for dtype in ("float32", "bfloat16"):
        bench.settings = bench.settings.model_copy(update={"dtype": dtype})
        session, spent = bench.session(cheats.honest, 1.0), seconds.setdefault(dtype, [])

        def timed(*inputs, judge=session._trunk.judge.require_honest, spent=spent):
            started = time.process_time()
            judge(*inputs)
            spent.append(time.process_time() - started)

        session._trunk.judge.require_honest = timed
        for _ in range(1 + bench.options.steps):
            bench.step(session)
        print(f"{dtype}: {', '.join(f'{each:.2f}' for each in spent)} s", flush=True)
    plain, halved = seconds.values()
    print(f"first check {halved[0] / plain[0]:.2f} times as dear,", end=" ")
    print(f"later ones {sum(halved[1:]) / sum(plain[1:]):.2f} times")


if __name__ == "__main__":
    parts = {
        "honest": honest,
        "cheats": caught,
        "rate": rate,
        "overhead": overhead,
        "run": whole_run,
        "dtypes": dtypes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or `tiny`: random")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--lr", type=float, default=2e-4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model == "tiny":
            arguments.model = str(tiny.save_model(Path(folder)))
        parts[arguments.part](Bench(arguments))

"""What a check costs a CPU without bfloat16 instructions, and what it says meanwhile."""

import logging
import time

import cheats
import pytest
import torch
from rigs import connect_locally, new_session
from tiny import random_examples
from torch.utils._python_dispatch import TorchDispatchMode

import splitward
from splitward.client.checking.replay import Replayer
from splitward.client.checking.trunk import CheckedTrunk, CheckSchedule
from splitward.data.reading import sample_path
from splitward.model.compute import using_threads
from splitward.server.service import LocalLink
from splitward.wire.connection import Connection


class Products(TorchDispatchMode):
    """Lists the dtype of each matrix product that reaches a kernel."""

    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "mm." in str(op) or "attention" in str(op):
            self.dtypes.append(args[0].dtype)
        return op(*args, **kwargs or {})


def products_in_checks(checkpoint, dtype):
    session, checks = new_session(checkpoint, dtype=dtype), []
    service = cheats.Altered(checkpoint, session.compute, cheats.other_rounding)
    session.connect(Connection(lambda: LocalLink(service)))
    session._trunk = CheckedTrunk(session._trunk, CheckSchedule(1.0), torch.device("cpu"))
    judge = session._trunk.judge.require_honest

    def watched(*inputs):
        with Products() as products:
            judge(*inputs)
        checks.append(products.dtypes)

    session._trunk.judge.require_honest = watched
    for step in range(4):
        session.train_step(random_examples(2, step), lr=1e-3)
    return checks


def test_a_bfloat16_server_is_checked_with_float32s_products(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    plain, (first, *later) = (
        products_in_checks(tiny_checkpoint, d) for d in ("float32", "bfloat16")
    )
    assert set(first) == {torch.float32}
    assert later == plain[1:]
    assert len(first) < 2.5 * len(plain[0])


def test_a_long_check_says_what_it_is_and_keeps_the_job(tiny_folder, tmp_path, monkeypatch, caplog):
    server, client = splitward.make_certificates(tmp_path / "certs", ["127.0.0.1"])
    run, limits = Replayer.run, splitward.Limits(idle_seconds=0.3)
    monkeypatch.setattr(
        Replayer, "run", lambda *inputs, **how: time.sleep(0.8) or run(*inputs, **how)
    )
    caplog.set_level(logging.INFO, "splitward")
    with splitward.serve(str(tiny_folder), "127.0.0.1:0", server, limits=limits) as address:
        splitward.train(
            sample_path(),
            tmp_path / "run",
            settings=splitward.TrainSettings(model=str(tiny_folder), steps=2, max_tokens=32),
            remote=splitward.Remote(
                server=[address], certs=client, trust_server=True, retry_seconds=0
            ),
        )
    assert "recomputing step 1 here, to check the server" in caplog.text


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        (1, "checked 1 of 1 step in 3.0 s, and it passed"),
        (
            5,
            "checked 1 of 5 steps in 3.0 s, and found no fault there. Each step's chance was 3.0%",
        ),
        (200, "so 100 bad steps would have been caught with probability 95%"),
    ],
)
def test_the_summary_claims_no_more_than_the_run_allows(steps, words):
    schedule = CheckSchedule(0.03)
    for _ in range(steps):
        schedule.draw(step_seconds=1)
    schedule.passed(1, 2, steps_of_bytes=1)
    assert schedule.summary().endswith(words)


def test_a_check_has_the_cores_that_a_step_leaves_to_the_server(tiny_checkpoint):
    session, threads = new_session(tiny_checkpoint), []
    with using_threads(2):
        trunk = connect_locally(session)._trunk
        trunk = session._trunk = CheckedTrunk(trunk, CheckSchedule(1.0), torch.device("cpu"))
        trunk.judge.require_honest = lambda *_: threads.append(torch.get_num_threads())
        for _ in range(2):
            session.train_step(random_examples(2), lr=1e-3)
    assert trunk.same_machine and threads == [2]

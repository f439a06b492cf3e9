"""The client's checks against honest and cheating servers, in process and on loopback."""

import weakref
from concurrent.futures import Future

import cheats
import pytest
import torch
from rigs import new_session
from tiny import random_examples, save_model

from splitward.client.checking import replay
from splitward.client.checking.judge import LEAST_ROUNDING, MARGIN
from splitward.client.checking.trunk import (
    LEAST_SHARE,
    MOST_SHARE,
    CheckedTrunk,
    CheckFailed,
    CheckSchedule,
)
from splitward.errors import LinkError
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.model.streamed import Stream
from splitward.server.service import LocalLink
from splitward.server.serving import serving
from splitward.wire.connection import Connection
from splitward.wire.frames import Frame
from splitward.wire.grpc_client import GrpcLink
from splitward.wire.tls import Identity

COIN = "splitward.client.checking.trunk._RANDOM.random"


class Watched(LocalLink):
    """Lists the requests, and breaks once at the first that `breaks_at` accepts."""

    def __init__(self, service, log, breaks_at):
        super().__init__(service)
        self.log, self.breaks_at = log, breaks_at

    def submit(self, request, reply_limit):
        frame = Frame.decode(request, header_only=True)
        self.log.append(frame.fields.get("what", frame.op))
        if self.breaks_at and self.log[-1] == self.breaks_at[0]:
            self.breaks_at.pop(0)
            broken = Future()
            broken.set_exception(LinkError("broken"))
            return broken
        return super().submit(request, reply_limit)


class Rig:
    def __init__(self, checkpoint, alter=cheats.honest, start=0, share=1.0, **settings):
        self.session = session = new_session(checkpoint, micro_batch_tokens=30, **settings)
        self.log, self.breaks_at = [], []
        self.service = cheats.Altered(checkpoint, session.compute, alter, start)
        self.schedule = CheckSchedule(share)
        self.connect()

    def connect(self):
        session = self.session
        session.connect(Connection(lambda: Watched(self.service, self.log, self.breaks_at)))
        self.trunk = session._trunk = CheckedTrunk(
            session._trunk, self.schedule, torch.device("cpu")
        )

    def train(self, steps):
        for _ in range(steps):
            self.session.train_step(random_examples(3, self.session.step), lr=1e-3)
        return self

    def lose_the_job(self):
        self.service._slots.clear()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "bfloat16"},
        {"wire_int8": True},
        {"dtype": "bfloat16", "wire_int8": True, "clip": 0.01},
        {"protect": "rotate+pad:tokens=24,tick_ms=0", "freeze_head": True},
        {"full": True, "weight_decay": 0.1},
    ],
    ids=str,
)
def test_an_honest_server_that_rounds_otherwise_passes(tiny_checkpoint, settings):
    rig = Rig(tiny_checkpoint, cheats.other_rounding, **settings).train(6)
    rig.session.finish()
    assert rig.trunk.schedule.checks == rig.trunk.verified_steps == 6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("cheat", cheats.CHEATS)
def test_a_cheat_fails_the_first_check_of_a_bad_step(tiny_checkpoint, cheat, dtype):
    rig = Rig(tiny_checkpoint, cheats.CHEATS[cheat], start=2, dtype=dtype)
    with pytest.raises(CheckFailed, match="check of step 3:"):
        rig.train(4)
    assert rig.trunk.verified_steps == 2


def test_an_honest_server_with_tf32_passes_a_float32_check(tmp_path):
    """The weights are large enough for TF32 to lie beyond what float32 alone is allowed."""
    checkpoint = open_checkpoint(save_model(tmp_path, initializer_range=0.2))
    rig = Rig(checkpoint, cheats.tf32_products).train(3)
    rig.session.finish()
    assert rig.trunk.verified_steps == 3
    assert max(error for error, _ in rig.trunk.judge.errors.values()) > MARGIN * LEAST_ROUNDING


def test_bfloat16_fails_where_float32_was_asked_for(tiny_checkpoint):
    class Coarse(cheats.Altered):
        def _start(self, request, frame, compute):
            return super()._start(request, frame, Compute(compute.device, torch.bfloat16))

    rig = Rig(tiny_checkpoint)
    rig.service = Coarse(tiny_checkpoint, rig.session.compute, cheats.honest)
    rig.connect()
    with pytest.raises(CheckFailed, match="its output is off"):
        rig.train(2)


@pytest.mark.parametrize(
    ("cheat", "start", "fault"),
    [
        (cheats.swaps_the_adapter, 0, "did not start from the public weights"),
        (cheats.swaps_the_adapter, 2, "not those that it committed to"),
        (cheats.hides_its_weights, 2, "did not show its weights"),
    ],
)
def test_the_server_is_held_to_its_commitments(tiny_checkpoint, cheat, start, fault):
    with pytest.raises(CheckFailed, match=fault):
        Rig(tiny_checkpoint, cheat, start).train(4)


def test_the_exported_adapter_is_the_committed_one(tiny_checkpoint):
    rig = Rig(tiny_checkpoint, cheats.swaps_the_adapter, start=3, share=1e-9).train(3)
    with pytest.raises(CheckFailed, match="not those that it committed to"):
        rig.session.finish()


def test_the_coin_is_tossed_after_the_commitment_and_decides_the_check(
    tiny_checkpoint, monkeypatch
):
    coins, committed = iter([0.9, 0.9, 0.1, 0.9, 0.9, 0.2]), []

    def toss():
        committed.append(rig.trunk.remote._unconfirmed is None)
        return next(coins)

    monkeypatch.setattr(COIN, toss)
    rig = Rig(tiny_checkpoint, share=0.25)
    rig.train(7)
    checked = [rig.log[:at].count("apply") for at, op in enumerate(rig.log) if op == "previous"]
    assert checked == [1, 3, 6]
    assert committed == [True] * 6


def test_a_broken_link_does_not_save_a_cheat_from_its_check(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(COIN, iter([0.9, 0.0, 0.9]).__next__)
    rig = Rig(tiny_checkpoint, cheats.skips_a_block, 1, share=0.5).train(2)
    rig.breaks_at.append("previous")
    with pytest.raises(LinkError):
        rig.train(1)
    assert rig.trunk.rejoin()
    with pytest.raises(CheckFailed, match="step 2: its output"):
        rig.train(1)


@pytest.mark.parametrize(
    ("fetching", "computing", "share"),
    [(0, 1, MOST_SHARE), (4, 10, 0.005), (1e6, 2, 0.01), (0, 1e6, LEAST_SHARE)],
)
def test_the_default_share_follows_the_cost_but_not_a_stalled_fetch(fetching, computing, share):
    schedule = CheckSchedule()
    schedule.draw(step_seconds=1)
    schedule.passed(fetching, computing, steps_of_bytes=5)
    assert schedule.share == pytest.approx(share)


def test_an_honest_server_that_restarts_is_checked_from_the_loaded_state(tiny_checkpoint):
    rig = Rig(tiny_checkpoint).train(2)
    saved = {name: value.clone() for name, value in rig.session.state_dict().items()}
    rig.train(1).lose_the_job()
    assert not rig.trunk.rejoin()
    rig.connect()
    rig.session.load_state_dict(saved)
    rig.train(2).session.finish()
    assert (rig.trunk.schedule.checks, rig.trunk.verified_steps) == (4, 4)


def test_checks_leave_the_training_as_it_was(tiny_checkpoint):
    checked, plain = Rig(tiny_checkpoint), Rig(tiny_checkpoint)
    plain.session._trunk = plain.trunk.remote
    weights = [rig.train(3).session.finish() for rig in (checked, plain)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_over_the_wire_the_client_holds_one_trunk_block_at_a_time(tmp_path, monkeypatch):
    folder = str(save_model(tmp_path, num_hidden_layers=6))
    session, held = new_session(open_checkpoint(folder)), []
    service = cheats.Altered(open_checkpoint(folder), session.compute, cheats.skips_a_block, 1)

    read, alive = Stream._read, weakref.WeakValueDictionary()

    def watched(stream, files):
        weights = read(stream, files)
        alive.update(weights)
        held.append({int(name.split(".")[2]) for name in alive})
        return weights

    monkeypatch.setattr(Stream, "_read", watched)
    authority = Identity.new_authority()
    with serving(service, "127.0.0.1:0", authority.issue("server", ["127.0.0.1"])) as address:
        connection = Connection(lambda: GrpcLink(address, authority.issue("client")))
        session.connect(connection)
        session._trunk = CheckedTrunk(session._trunk, CheckSchedule(1.0), session.compute.device)
        with pytest.raises(CheckFailed, match="step 2"):
            for step in range(3):
                session.train_step(random_examples(3, step), lr=1e-3)
        connection.hang_up()
    assert set().union(*held) == {1, 2, 3, 4}
    assert max(map(len, held)) == 1


@pytest.mark.parametrize(("most", "passes"), [(1024, 1), (50, 2), (1, 3)])
def test_a_check_joins_micro_batches_and_finds_a_fault_in_any(
    most, passes, tiny_checkpoint, monkeypatch
):
    monkeypatch.setattr(replay, "_JOINED_TOKENS", most)
    rig, examples = Rig(tiny_checkpoint, wire_int8=True), random_examples(3, 0, 24, 24)
    for _ in range(2):
        rig.session.train_step(examples, lr=1e-3)
    kept = list(rig.trunk._applied.step.passes.values())
    assert (len(kept), len(list(replay._joined(kept)))) == (3, passes)
    kept[1].returned = kept[1].returned.roll(1, 0)
    with pytest.raises(CheckFailed, match="step 2: its returned gradient"):
        rig.session.finish()

"""Ranks that never start, never answer, or sit idle. They talk on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist

import splitward
from splitward.errors import SplitwardError
from splitward.server import ranks


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_a_rank_that_never_starts_is_given_up(tiny_folder, monkeypatch):
    meet = partial(dist.init_process_group, store=dist.HashStore(), rank=1, world_size=2)
    monkeypatch.setattr(dist, "init_process_group", meet)
    limits = splitward.Limits(rank_seconds=0.2)
    with pytest.raises(SplitwardError, match=r"the other ranks to start.* 0\.2 s.*--rank-seconds"):
        ranks.follow(str(tiny_folder), device="cpu", dtype="float32", limits=limits)


def test_a_rank_is_waited_for_as_long_as_was_asked(monkeypatch):
    join = partial(dist.ProcessGroupGloo, dist.HashStore(), size=2, timeout=timedelta(seconds=2))
    with ThreadPoolExecutor(2) as threads:
        groups = list(threads.map(lambda rank: join(rank=rank), (0, 1)))
    monkeypatch.setattr(dist, "irecv", lambda data, peer: groups[1 - peer].recv([data], peer, 0))
    monkeypatch.setattr(dist, "recv", lambda data, peer: dist.irecv(data, peer).wait())
    monkeypatch.setattr(dist, "send", lambda data, to: groups[1 - to].send([data], to, 0).wait())
    # Idle for longer than the group's own timeout.
    threading.Timer(2.5, ranks._send, (1, 7, b"late")).start()
    assert ranks._receive(0, 1e9) == (7, b"late")
    threading.Thread(target=ranks._receive, args=(0, 60), daemon=True).start()
    with pytest.raises(SplitwardError, match=r"rank 1 to answer.* 0\.2 s"):
        ranks._ask(1, 0.2, 7, b"unanswered")

"""A streamed model against the same one held whole, and training only the last blocks."""

import os
import stat
import weakref
from collections import Counter

import pytest
import torch
from families import NAMED, save_with_tokenizer
from tiny import random_examples, save_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from splitward.data.example import Example
from splitward.model import streamed
from splitward.model.attention import Packed
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.model.rows import Pages, StoredTensor
from splitward.model.slices import Slice
from splitward.model.spill import Spill
from splitward.model.streamed import Allowance, Stream
from splitward.protections.stack import parse_protections
from splitward.schemes.opening import open_session
from splitward.secret import Secret
from splitward.settings import Cut, TrainSettings
from splitward.training.memory import Demand, Footprint

TIGHT = Allowance(spill_bytes=0, undivided_tokens=8, logit_rows=7, pages_caches=True)
ROOMY = Allowance(held_blocks=2, spill_bytes=40_000)
WHOLE = Allowance(held_blocks=5, spill_bytes=2**20, whole_tokens=1000)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(streamed, "TABLE_PIECE_BYTES", 100 * 64 * 4)
    monkeypatch.setattr(streamed, "FEED_FORWARD_ROWS", 16)


def session_on(checkpoint, allowance=None, protect="none", cut="1,1", folder=None, **settings):
    stream = allowance and Stream(folder=folder)
    if stream:
        stream.allow(allowance)
    chosen = {"device": "cpu", "dtype": "float32", "steps": 2, "lr": 1e-2, "micro_batch_tokens": 40}
    run = TrainSettings(**chosen | settings), Cut.parse(cut), parse_protections(protect)
    return open_session(checkpoint, *run, Secret.from_seed(0), stream=stream)


def outcome(session):
    losses = [result.loss for result in session.train(random_examples(6))]
    answers = list(session.generate(random_examples(2, seed=9), (), 2))
    return [*losses, *session.summed_losses(random_examples(3, seed=5))], answers


def assert_alike(checkpoint, allowance, rel=2e-5, **how):
    (losses, answers), expected = (
        outcome(session_on(checkpoint, a, **how)) for a in (allowance, None)
    )
    assert losses == pytest.approx(expected[0], rel=rel)
    assert answers == expected[1]


@pytest.mark.parametrize("allowance", [TIGHT, ROOMY, WHOLE], ids=["tight", "roomy", "whole"])
@pytest.mark.parametrize("how", [{}, {"freeze_head": True, "cut": "2,1"}], ids=str)
def test_any_allowance_gives_the_resident_losses_and_answers(tiny_checkpoint, allowance, how):
    assert_alike(tiny_checkpoint, allowance, **how)


@pytest.mark.parametrize("kind", [*NAMED, "gpt2", "gpt_neox", "gemma2", "ctrl", "phi"])
def test_each_family_streams(kind, tmp_path):
    assert_alike(open_checkpoint(save_with_tokenizer(tmp_path, kind)), TIGHT, rel=2e-4)


@pytest.mark.parametrize("protect", ["noise:sigma=0.1", "dxp", "nopeek", "dualguard:steps=1"])
def test_protections_of_tensors_stream_with_the_same_noise(tiny_checkpoint, protect):
    # Noise follows the very bits of the states, which rounding changes once the head has learned.
    how = {"protect": protect, "freeze_head": protect.startswith("noise")}
    assert_alike(tiny_checkpoint, Allowance(spill_bytes=0, logit_rows=7), 2e-4, **how)


def test_weights_stored_in_bfloat16_give_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "TABLE_PIECE_BYTES", 2**24)
    checkpoint = open_checkpoint(save_model(tmp_path, "qwen2", dtype="bfloat16"))
    sessions = [session_on(checkpoint, each) for each in (Allowance(spill_bytes=0), None)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        found, expected = map(outcome, sessions)
    finally:
        torch.set_num_threads(threads)
    assert found == expected


def test_a_block_is_read_twice_a_step_and_once_a_token(tiny_folder, monkeypatch):
    reads, read = Counter(), StoredTensor.read
    monkeypatch.setattr(
        StoredTensor,
        "read",
        lambda self, *a, **k: reads.update([self.start] * (not a)) or read(self, *a, **k),
    )
    checkpoint = open_checkpoint(tiny_folder)
    session = session_on(checkpoint, Allowance(spill_bytes=0), micro_batch_tokens=1)
    session.train_step(random_examples(6), 0.1)
    assert set(reads.values()) == {2} and len(reads) == 4 * 9
    held = [name for name in checkpoint.stored if checkpoint.is_loaded(name, session.compute)]
    assert held == ["model.norm.weight"]
    reads.clear()
    assert len(list(session.generate(random_examples(5), (), 3))) == 15
    assert set(reads.values()) == {3}


def test_the_next_block_is_asked_for_while_one_runs(tiny_checkpoint, monkeypatch):
    session, asked = session_on(tiny_checkpoint, Allowance(spill_bytes=0)), []
    session.connect()
    blocks = {id(files): index for index, files in session.stream._slices.items()}
    monkeypatch.setattr(streamed._BlockFiles, "announce", lambda f: asked.append(blocks[id(f)]))
    session.train_step(random_examples(2), 0.1)
    session.stream._announced.result()
    assert asked == [1, 2, 3, 2, 1, 0]


def test_pages_are_used_again_only_once_their_tensor_is_gone():
    pages, cpu = Pages(), Compute.choose("cpu", "float32")
    view = pages.allocate(2**20, cpu).fill_(1)[5:]
    other = pages.allocate(2**20, cpu).fill_(2)
    assert view.eq(1).all()
    del other
    assert pages.allocate(2**20, cpu).eq(2).all()


def test_caches_in_files_follow_answers_that_end_early(tiny_checkpoint, tmp_path):
    def answers(allowance):
        session, ended, found = session_on(tiny_checkpoint, allowance, folder=tmp_path), set(), []
        for row, token in session.generate(random_examples(4), (), 12, ended=ended):
            found.append((row, token))
            ended |= {0} if len(found) > 4 else set()
        return found, session._trunk.layouts._caches

    found, caches = answers(TIGHT)
    assert found == answers(None)[0] and 36 < len(found) < 48
    kept = [*caches.by_row[0].blocks[1], *caches._racks[0]._blocks[1]]
    assert all(each.untyped_storage().filename for each in kept) and not list(tmp_path.iterdir())


def test_frozen_blocks_run_once_for_a_record_in_all_epochs(tiny_checkpoint, monkeypatch):
    tokens, run = Counter(), Slice.run_block
    monkeypatch.setattr(
        Slice, "run_block", lambda self, i, s, at: tokens.update({i: len(s)}) or run(self, i, s, at)
    )
    examples = random_examples(8)
    session = session_on(tiny_checkpoint, WHOLE, cut="1,2", last_blocks=2, steps=6)
    session.share_openings = False
    losses = [result.loss for result in session.train(examples)]
    once = sum(map(len, examples))
    assert tokens == {0: once, 1: once, 2: 3 * once, 3: 3 * once}
    assert {name.split(".")[2] for name in session.weights()} == {"2", "3"}

    assert losses[-1] < losses[0]


@pytest.mark.parametrize("last", [None, 2])
def test_records_that_open_alike_train_as_in_a_resident_model(tiny_checkpoint, monkeypatch, last):
    opening, *rest = random_examples(9)
    examples = [
        Example(opening.ids + e.ids, opening.parts + e.parts, opening.trained + e.trained)
        for e in rest
    ]
    session = session_on(tiny_checkpoint, TIGHT, cut="1,2", last_blocks=last, steps=4)
    assert session._batches(examples)[0].openings
    losses = [result.loss for result in session.train(examples)]
    plain = session_on(tiny_checkpoint, cut="1,2", freeze_head=bool(last), steps=4)
    plain.share_openings = False
    if last:  # The same training, if the trunk's gradient is thrown away.
        monkeypatch.setattr(plain._trunk.optimiser, "add", lambda gradients: None)
    assert losses == pytest.approx([result.loss for result in plain.train(examples)], rel=2e-5)


def test_spilled_states_are_in_a_private_file_with_no_name(tmp_path):
    spill, tensors = Spill(tmp_path, room=1000), [torch.randn(9, 16).bfloat16() for _ in range(5)]
    kept = [spill.put(each) for each in tensors]
    del kept[1], tensors[1], kept[3], tensors[3]
    for tensor in (torch.randn(9, 16).bfloat16(), torch.randn(9, 8), torch.arange(7)):
        tensors.append(tensor)
        kept.append(spill.put(tensor))
    assert all(torch.equal(take(), each) for take, each in zip(kept, tensors, strict=True))
    status = os.fstat(spill._file.fileno())
    assert status.st_size and not status.st_nlink and stat.S_IMODE(status.st_mode) == 0o600
    assert not list(tmp_path.iterdir())


class LiveBytes(TorchDispatchMode):
    """The most bytes that the tensors made meanwhile held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.most = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **kwargs or {})
        given = {
            each.untyped_storage()._cdata for each in tree_leaves(args) if torch.is_tensor(each)
        }
        for storage in (e.untyped_storage() for e in tree_leaves(made) if torch.is_tensor(e)):
            if (key := storage._cdata) not in given and key not in self.live:
                self.live[key] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, key)
        self.most = max(self.most, sum(self.live.values()))
        return made


@pytest.mark.parametrize(
    "kind",
    ["llama", "gpt2", "gemma2", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_5", "granitemoehybrid"],
)
def test_a_blocks_working_memory_is_within_its_estimate(kind, tmp_path):
    checkpoint, tokens = open_checkpoint(save_with_tokenizer(tmp_path, kind)), 256
    session = session_on(checkpoint, Allowance(spill_bytes=0), cut="2,1")
    estimate = Footprint(checkpoint, session.settings)._block_pass(tokens, Demand(tokens))
    for index in (0, 1):
        with session.stream.loaded(index), LiveBytes() as counted:
            states = torch.randn(tokens, checkpoint.width, requires_grad=True)
            output = session._model.head.run_block(index, states, Packed([tokens]))
            output.backward(torch.ones_like(output))
        assert 0 < counted.most <= estimate

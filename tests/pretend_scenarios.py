"""The product on the pretend GPU. test_second_device.py runs this in a process of its own."""

import json
import math
import threading
from contextlib import suppress

import pretend
import pytest
import torch
from auditing.conftest import in_process as in_process
from families import save_with_tokenizer
from offload_rigs import offload
from protections.conftest import decoy_file as decoy_file
from protections.test_contracts import SPECS, STACKS
from rigs import connect_locally, new_session
from tiny import opening_alike, random_examples, save_model

import splitward
from splitward.client.run_folder import RunFolder
from splitward.data.reading import sample_path
from splitward.model import compute, slices
from splitward.model.checkpoint import open_checkpoint
from splitward.training.memory import Footprint

pretend.install()
GPU = pretend.NAME


class Stopped(Exception):
    pass


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "records.jsonl"
    path.write_text("".join(sample_path().read_text().splitlines(keepends=True)[:48]))
    return path


@pytest.fixture(scope="module")
def remote(tiny_folder, tmp_path_factory):
    server, client = splitward.make_certificates(tmp_path_factory.mktemp("certs"), "127.0.0.1")
    with splitward.serve(tiny_folder, "127.0.0.1:0", server, device=GPU) as address:
        yield splitward.Remote(server=[address], certs=client, trust_server=True)


@pytest.fixture
def train(tiny_folder, data, tmp_path):
    def run(name, device, stop_at=None, checked=0, **how):
        """Gives each step's loss."""

        def stop(progress):
            if progress.result.step == stop_at:
                raise Stopped

        settings = splitward.TrainSettings(
            model=str(tiny_folder), device=device, dtype="float32", steps=3, lr=1e-2, max_tokens=32
        )
        options = splitward.RunOptions(checkpoint_every=1, holdout=4, check_share=checked)
        with suppress(Stopped):
            splitward.train(
                data, tmp_path / name, settings=settings, options=options, progress=stop, **how
            )
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        return [line["loss"] for line in map(json.loads, lines) if "loss" in line]

    return run


def outcome(session):
    """Each step's loss, an evaluation and some answers."""
    losses = [result.loss for result in session.train(random_examples(6))]
    answers = list(session.generate(random_examples(2, seed=9), (), 2))
    return [*losses, session.evaluate(random_examples(2))], answers


@pytest.mark.parametrize(
    "mistake",
    [
        lambda on: on + torch.ones(2),
        lambda on: torch.ones(2)[on.long()],
        lambda on: torch.zeros(()).add_(on.sum()),
        lambda on: torch.stack([on[0], torch.ones(())]),
        lambda on: on.long() @ on.long(),
        lambda on: torch.randn(2, device=GPU, generator=torch.Generator()),
    ],
)
def test_the_device_refuses_what_cuda_does(mistake):
    with pytest.raises(pretend.WrongDevice):
        mistake(torch.ones(2, device=GPU))


def test_a_planted_mistake_is_caught(tiny_checkpoint, monkeypatch):
    session = new_session(tiny_checkpoint, device=GPU)
    session.connect()
    monkeypatch.setattr(slices, "copy_to_device", lambda tensor, device: tensor)
    with pytest.raises(pretend.WrongDevice):
        session.train_step(random_examples(2), lr=1e-2)


@pytest.mark.parametrize("device", [GPU, "cpu"])
def test_a_checked_run_through_a_server_has_the_cpus_losses(device, train, remote):
    assert train("run", device, remote=remote, checked=1) == pytest.approx(
        train("cpu", "cpu"), 1e-4
    )


def test_a_run_resumes_to_the_same_bits_and_answers(train, remote, tmp_path):
    assert len(train("stopped", GPU, stop_at=2)) < 3
    assert train("stopped", GPU) == train("whole", GPU)

    def answer(**how):
        return "".join(splitward.generate(tmp_path / "whole", "Hello", max_new_tokens=3, **how))

    assert answer(device=GPU) == answer(device=GPU, remote=remote) == answer(device="cpu")
    answer(device=GPU, temperature=1.0)


def test_a_shared_opening_has_the_cpus_losses_and_answers(tiny_checkpoint):
    examples, found = opening_alike(4, 40), []
    for device in (GPU, "cpu"):
        session = new_session(tiny_checkpoint, device=device, micro_batch_tokens=50)
        losses = [session.train_step(examples, lr=1e-2).loss, session.evaluate(examples)]
        found.append((losses, list(session.generate(examples, (), 2))))
    assert found[0] == (pytest.approx(found[1][0], 1e-4), found[1][1])


@pytest.mark.parametrize("last", [None, 1])
def test_a_model_too_large_for_the_gpu_streams(last, tiny_folder, data, tmp_path, monkeypatch):
    def run(device):
        settings = splitward.TrainSettings(
            model=str(tiny_folder), device=device, dtype="float32", steps=2, max_tokens=32,
            last_blocks=last,
        )  # fmt: skip
        options = splitward.RunOptions(holdout=4)
        trained = splitward.train(data, tmp_path / device, settings=settings, options=options)
        answer = splitward.generate(tmp_path / device, "Hello", max_new_tokens=3, device=device)
        return trained.eval_loss, "".join(answer)

    loss, answer = run("cpu")
    allowance = Footprint.allowance
    monkeypatch.setattr(Footprint, "fits", lambda self, work: False)
    monkeypatch.setattr(Footprint, "allowance", lambda self, work, room: allowance(self, work, 0))
    assert run(GPU) == (pytest.approx(loss, 1e-4), answer)


def test_micro_batches_are_large_and_a_run_keeps_its_size_on_the_cpu(train, tmp_path):
    def size(name):
        return RunFolder(tmp_path / name).run().settings.micro_batch_tokens

    train("moved", GPU, stop_at=2)
    assert size("moved") == 4096
    assert train("moved", "cpu") == pytest.approx(train("cpu", "cpu"), 1e-4)
    assert (size("moved"), size("cpu")) == (4096, 256)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"full": True}),
        ("gemma2", {"wire_int8": True}),
        ("qwen2", {"dtype": "bfloat16"}),
        ("llama", {"quantize": "nf4"}),
    ],
)
def test_other_models_and_settings_give_the_cpus_losses(family, settings, tmp_path):
    checkpoint = open_checkpoint(save_model(tmp_path, family))
    found, expected = (
        outcome(connect_locally(new_session(checkpoint, device=device, steps=1, **settings)))[0]
        for device in (GPU, "cpu")
    )
    assert found == pytest.approx(expected, 2e-3)


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_next"])
def test_experts_sinks_and_recurrent_blocks_give_the_cpus_losses(kind, tmp_path):
    checkpoint = open_checkpoint(save_with_tokenizer(tmp_path, kind))
    found, expected = (
        outcome(new_session(checkpoint, device=device, steps=1, batch_size=2))[0]
        for device in (GPU, "cpu")
    )
    assert found == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("name", [name for name in SPECS if name not in STACKS])
def test_each_protection_trains_and_answers(name, tiny_checkpoint, decoy_file):
    spec = SPECS[name].format(decoys=decoy_file)
    session = offload(
        tiny_checkpoint, spec, device=GPU, steps=2, batch_size=2, micro_batch_tokens=48
    )
    losses, answers = outcome(session)
    assert all(map(math.isfinite, losses))
    assert answers


def test_the_default_audit_reads_the_text(tiny_folder, data, tmp_path, in_process):
    settings = splitward.TrainSettings(model=str(tiny_folder), device=GPU, steps=2, max_tokens=24)
    options = splitward.AuditOptions(sample=4)
    (trial,) = splitward.audit(data, tmp_path, settings=settings, options=options).trials
    assert [each.reason for each in trial.attacks if each.status == "failed"] == []
    assert max(each.token_accuracy or 0 for each in trial.attacks) > 0.99


@pytest.mark.parametrize("place", [lambda session: session, connect_locally], ids=["home", "split"])
def test_a_steps_operations_and_syncs_do_not_grow_with_its_records(place, tiny_checkpoint):
    session = place(new_session(tiny_checkpoint, device=GPU, micro_batch_tokens=4096))

    def count(records):
        with pretend.counting() as counts:
            session.train_step(random_examples(records, shortest=16), lr=1e-3)
        return counts

    _, few, many = map(count, (3, 4, 32))
    assert 0 < many["operations"] <= few["operations"]
    assert 0 < many["syncs"] <= few["syncs"]


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(compute, "MPS", GPU)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    pretend.threads.clear()


def test_a_mac_trains_on_its_gpu_from_one_thread(mac, train, tmp_path):
    assert train("run", "auto") == pytest.approx(train("cpu", "cpu"), 1e-4)
    assert RunFolder(tmp_path / "run").run().settings.device == GPU
    assert pretend.threads == {threading.get_ident()}


def test_a_mac_keeps_noise_and_what_its_gpu_lacks_on_the_cpu(mac, train, monkeypatch):
    train("noisy", "auto", protect="noise")
    assert not pretend.threads

    def lacking(name, *_):
        if name == "_fused_adamw_":
            raise NotImplementedError(name)

    monkeypatch.setattr(pretend, "_require_allowed", lacking)
    assert train("lacking", "auto") == train("cpu", "cpu")
    assert pretend.threads

"""A trunk in NF4: the same as stock QLoRA's, as small as it should be, and the client's choice."""

import gc
import sys
import weakref

import pytest
import torch
import transformers
from bitsandbytes import functional
from pydantic import ValidationError
from rigs import connect_locally, gradients_of, new_session, record_run
from tiny import random_examples, save_model

import splitward
from splitward.attacks.candidates.membership import MembershipInference
from splitward.attacks.knowledge import Knowledge
from splitward.attacks.view import open_view
from splitward.client.checking.trunk import CheckFailed
from splitward.client.connecting import connections
from splitward.data.reading import sample_path
from splitward.errors import InputError, MissingExtraError
from splitward.model import quantised
from splitward.model.attention import Packed
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.model.quantised import bytes_saved, load_trunk
from splitward.plan_file import Plan
from splitward.server.service import Service
from splitward.settings import AdapterSettings, Cut, TrainSettings
from splitward.wire.messages import Open

CPU, TRUNK = Compute(torch.device("cpu"), torch.float32), range(1, 3)


def through(trunk, **how):
    """The trunk's output, and the gradient of its input."""
    states = torch.randn(9, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    output = trunk(states, Packed([4, 5]), **how)
    return output, *torch.autograd.grad(output.square().sum(), states)


def mixture(folder):
    # Each expert's matrix ends inside a group of 64.
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", hidden_size=64, num_hidden_layers=4, num_attention_heads=4, head_dim=16,
        num_key_value_heads=2, moe_intermediate_size=20, num_experts=5, num_experts_per_tok=2,
        vocab_size=257,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_computes_as_the_blocks_of_stock_qlora(family, tmp_path):
    # With AVX-512, stock restores a matrix wrongly unless its rows are whole groups of 64.
    folder = save_model(tmp_path / "model", family, intermediate_size=128)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=nf4, device_map="cpu"
    )
    states = stock.train(False)(torch.arange(9)[None], output_hidden_states=True).hidden_states
    found = {
        kind: load_trunk(open_checkpoint(folder), TRUNK, CPU, kind)(states[1][0], Packed([9]))
        for kind in ("nf4", "none")
    }
    torch.testing.assert_close(found["nf4"], states[3][0], atol=1e-6, rtol=1e-4)
    assert not torch.allclose(found["none"], states[3][0], atol=1e-4)


@pytest.mark.parametrize("how", [{}, {"stream": True}, {"recompute": True}])
@pytest.mark.parametrize("make", [mixture, lambda folder: save_model(folder, "gpt2")])
def test_outputs_and_gradients_are_those_of_the_rounded_weights(make, how, tmp_path, monkeypatch):
    monkeypatch.setattr(quantised, "_GROUPS_TO_QUANTISE", 7)
    monkeypatch.setattr(quantised, "_GROUPS_TO_RESTORE", 11)
    checkpoint = open_checkpoint(make(tmp_path))
    plain = load_trunk(checkpoint, TRUNK, CPU, "none")
    for name, weight in list(plain.model.named_parameters()):
        if weight.ndim > 1 and not name.endswith("mlp.gate.weight"):
            turn = torch.t if ".c_" in name else torch.clone
            rounded = functional.dequantize_4bit(
                *functional.quantize_4bit(turn(weight), quant_type="nf4")
            )
            plain.replace_weight(name, torch.nn.Parameter(turn(rounded), False))
    trunk = load_trunk(checkpoint, TRUNK, CPU, "nf4", stream="stream" in how)
    torch.testing.assert_close(through(trunk, recompute=bool(how)), through(plain))


@pytest.mark.parametrize("make", [mixture, save_model])
def test_no_full_matrix_outlives_its_use(make, tmp_path, monkeypatch):
    checkpoint, made, most = open_checkpoint(make(tmp_path)), [], []

    def watched(function):
        def call(*args, **kwargs):
            most.append(sum(each() is not None for each in made))
            made.append(weakref.ref(result := function(*args, **kwargs)))
            return result

        return call

    full = sum(each.nbytes for each in load_trunk(checkpoint, TRUNK, CPU, "none").parameters())
    gc.collect()
    monkeypatch.setattr(quantised.Skeleton, "weight", watched(quantised.Skeleton.weight))
    monkeypatch.setattr(functional, "dequantize_4bit", watched(functional.dequantize_4bit))
    trunk = load_trunk(checkpoint, TRUNK, CPU, "nf4")
    held = sum(each.nbytes for each in trunk.parameters())
    assert held == full - bytes_saved(checkpoint, TRUNK, CPU, "nf4") < 0.2 * full
    plain = sum(each.is_floating_point() for each in trunk.parameters())
    assert max(most) == plain
    output = trunk(torch.randn(9, 64, requires_grad=True), Packed([9]))
    assert output.requires_grad
    assert sum(each() is not None for each in made) == plain < max(most)
    again = load_trunk(checkpoint, TRUNK, CPU, "nf4")
    assert set(map(id, again.parameters())) == set(map(id, trunk.parameters()))


def test_memory_checks_count_its_true_size(tiny_folder, monkeypatch):
    checkpoint = open_checkpoint(tiny_folder)
    sessions = {kind: new_session(checkpoint, quantize=kind) for kind in ("none", "nf4")}
    monkeypatch.setattr(Compute, "free_memory", lambda self: 500_000)
    with connections(splitward.Remote(), sessions["nf4"]):
        pass
    with (
        pytest.raises(InputError, match="memory"),
        connections(splitward.Remote(), sessions["none"]),
    ):
        pass
    monkeypatch.setattr(Compute, "free_memory", lambda self: 200_000)
    service = Service(checkpoint, CPU, splitward.Limits())
    with pytest.raises(InputError, match="memory"):
        service.prepare(Cut(head=1, tail=1))
    service.prepare(Cut(head=1, tail=1), "nf4")


def test_a_server_gives_the_gradients_of_home(tiny_checkpoint):
    home, served = (new_session(tiny_checkpoint, quantize="nf4") for _ in range(2))
    found = [gradients_of(each, random_examples(4), 10) for each in (home, connect_locally(served))]
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.fixture
def train(tiny_folder, tmp_path):
    server, client = splitward.make_certificates(tmp_path / "certs", "127.0.0.1")
    with splitward.serve(tiny_folder, "127.0.0.1:0", server, quantize="nf4") as address:
        remote = splitward.Remote(server=[address], certs=client, trust_server=True)
        yield lambda **chosen: splitward.train(
            sample_path(),
            tmp_path / "run",
            settings=TrainSettings(model=str(tiny_folder), steps=2, max_tokens=32, **chosen),
            remote=remote,
            options=splitward.RunOptions(check_share=1),
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("asked", ["none", "nf4"])
def test_checks_pass_the_trunk_that_was_asked_for_and_no_other(asked, dtype, train, monkeypatch):
    other, load = "nf4" if asked == "none" else "none", Service._load_trunk
    with monkeypatch.context() as patch:
        patch.setattr(Service, "_load_trunk", lambda self, *args: load(self, *args[:2], other))
        with pytest.raises(CheckFailed, match="step 1"):
            train(quantize=asked, dtype=dtype)
    assert train(quantize=asked, dtype=dtype).steps == 2


def test_a_run_keeps_its_quantisation(train, tmp_path, monkeypatch):
    train(quantize="nf4")
    with pytest.raises(InputError, match="--quantize was nf4, not none"):
        train()
    monkeypatch.setattr(quantised._Nf4, "restore", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(splitward.generate(tmp_path / "run", "Hello", max_new_tokens=1))


def test_messages_name_it_only_when_it_is_on():
    def sent(**chosen):
        tuning = AdapterSettings(**chosen)
        return Open(revision="r", job="j", cut=Cut(head=1, tail=1), tuning=tuning).frame().fields

    assert sent()["tuning"].keys() == {"full", "rank", "alpha", "weight_decay"}
    assert sent(quantize="nf4")["tuning"]["quantize"] == "nf4"


@pytest.mark.parametrize(("audited", "other"), [("nf4", "none"), ("none", "nf4")])
def test_a_plan_covers_the_quantisation_that_it_audited(audited, other, tmp_path):
    Plan(
        model="m", revision="r", cut=Cut(head=1, tail=1), protect="none", data="d", repeats=1,
        guards="text", budget=0.05, verdict="resisted",
        settings=TrainSettings(quantize=audited, freeze_head=True),
    ).save(tmp_path / "plan.json")  # fmt: skip
    plan = Plan.load(tmp_path / "plan.json")
    assert plan.completing(TrainSettings()).quantize == audited
    with pytest.raises(InputError, match=f"audited --quantize {audited}, not {other}"):
        plan.require_settings(plan.completing(TrainSettings(quantize=other)), {})


def test_membership_is_judged_with_the_trunk_that_was_trained(tiny_checkpoint, tmp_path):
    examples, scores = random_examples(4), {}
    for kind in ("none", "nf4"):
        run, _ = record_run(tiny_checkpoint, examples, tmp_path / kind, quantize=kind, lr=1e-12)
        attack = MembershipInference(MembershipInference.Options())
        attack.fit(open_view(run, Knowledge(tiny_checkpoint, CPU, cache=None)))
        scores[kind] = attack.score(examples)
    assert abs(scores["nf4"]["reference"]).max() < 1e-6
    assert abs(scores["nf4"]["loss"] - scores["none"]["loss"]).max() > 1e-4


def test_refusals(tiny_checkpoint, monkeypatch):
    with pytest.raises(ValidationError, match="leave out full or quantize"):
        TrainSettings(full=True, quantize="nf4")
    with pytest.raises(InputError, match=r"masked .* --quantize nf4"):
        new_session(tiny_checkpoint, "masked", quantize="nf4")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(MissingExtraError, match=r"pip install '\.\[quantize\]'"):
        new_session(tiny_checkpoint, quantize="nf4")

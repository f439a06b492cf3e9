"""A scheme that is defined outside splitward works with no edit inside it."""

import json

import pytest
import torch
from rigs import connect_locally, new_session
from safetensors.torch import load_file
from schemes.toy_scheme import Negated

import splitward
from splitward.errors import InputError
from splitward.server.serving import child_server
from splitward.wire.transcript import Transcript


@pytest.fixture
def data(tmp_path):
    letters = torch.randint(97, 123, (120, 24), generator=torch.Generator().manual_seed(0))
    texts = [bytes(row).decode() for row in letters.tolist()]
    rows = (json.dumps({"prompt": text[:12], "completion": text[12:]}) for text in texts)
    (tmp_path / "data.jsonl").write_text("\n".join(rows))
    return tmp_path / "data.jsonl"


@pytest.fixture
def settings(tiny_folder):
    return splitward.TrainSettings(model=str(tiny_folder), steps=2, lr=0.01, dtype="float32")


def test_it_trains_and_answers_through_a_server_as_at_home(data, settings, tmp_path):
    splitward.make_certificates(tmp_path / "certs", ["127.0.0.1"])
    home, run = tmp_path / "home", tmp_path / "run"
    options = splitward.RunOptions(repeat_openings=True)
    splitward.train(data, home, settings=settings, options=options)
    certs = tmp_path / "certs/server"
    with splitward.serve(settings.model, "127.0.0.1:0", certs, plugins=[Negated]) as address:
        remote = splitward.Remote(
            server=[address], certs=tmp_path / "certs/client", trust_server=True
        )
        splitward.train(data, run, settings=settings, protect=Negated, remote=remote)
        pieces = splitward.generate(run, "hi", remote=remote, max_new_tokens=4, plugins=[Negated])
        assert "".join(pieces) == "".join(splitward.generate(home, "hi", max_new_tokens=4))
    adapters = (load_file(each / "adapter/adapter_model.safetensors") for each in (run, home))
    torch.testing.assert_close(*adapters)


def test_an_audit_serves_it_in_its_child_and_attacks_it_through_its_view(data, settings, tmp_path):
    options = splitward.AuditOptions(sample=8, new_tokens=2)
    report = splitward.audit(
        data, tmp_path / "out", settings=settings, options=options, protect=[Negated],
        attacks=["probe"],
    )  # fmt: skip
    plain, negated = report.trials
    (first, *_) = Transcript(tmp_path / "out" / negated.transcript).exchanges
    assert first.request.header.op == "open-negated"
    assert negated.task.loss == pytest.approx(plain.task.loss, rel=1e-5)
    assert negated.attacks[0].token_accuracy > 0.9


def test_a_server_that_lacks_it_says_so(tiny_checkpoint):
    with pytest.raises(InputError, match="no scheme here starts with 'open-negated'"):
        connect_locally(new_session(tiny_checkpoint, Negated))


def test_a_child_server_refuses_one_that_it_could_not_import(tiny_checkpoint):
    class Local(Negated):
        name = "local"

    compute = new_session(tiny_checkpoint).compute
    refusal = pytest.raises(InputError, match="define it in a module")
    with refusal, child_server(tiny_checkpoint, compute, plugins=[Local]):
        pass

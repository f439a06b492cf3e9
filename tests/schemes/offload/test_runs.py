"""`train`, `generate` and `audit`, with real servers on loopback."""

import json
from contextlib import ExitStack

import peft
import pytest
import torch
import transformers

import splitward
from splitward import Remote, RunOptions, TrainSettings
from splitward.data.reading import sample_path
from splitward.schemes.offload.server import ProductJob


class Interrupted(Exception):
    pass


@pytest.fixture(scope="module")
def two(tiny_folder, tmp_path_factory):
    certs = tmp_path_factory.mktemp("certs")
    splitward.make_certificates(certs, ["127.0.0.1"])
    splitward.make_certificates(certs, ["127.0.0.1"], server="second")
    with ExitStack() as stack:
        addresses = [
            stack.enter_context(splitward.serve(str(tiny_folder), "127.0.0.1:0", certs / name))
            for name in ("server", "second")
        ]
        yield Remote(server=addresses, certs=certs / "client", independent_servers=True)


def test_two_servers_train_resume_export_and_generate(
    two, tiny_folder, tiny_checkpoint, tmp_path, monkeypatch
):
    seeds, updates, handle = [], [], ProductJob.handle

    def watched(job, request):
        seeds.extend(
            bytes(request.tensors[name].tolist()) for name in request.tensors.keys() & {"seed"}
        )
        return handle(job, request)

    def stop(update):
        if update.result.step == 2:
            raise Interrupted

    settings = TrainSettings(
        model=str(tiny_folder), steps=3, max_tokens=64, lr=1e-4, batch_size=2, dtype="float32"
    )

    def train(name, **arguments):
        options = RunOptions(holdout=2, checkpoint_every=1)
        return splitward.train(
            sample_path(), tmp_path / name, settings=settings, options=options, **arguments
        )

    monkeypatch.setattr(ProductJob, "handle", watched)
    local, whole = train("local"), train("whole", remote=two, progress=updates.append)
    assert whole.eval_loss == pytest.approx(local.eval_loss, rel=0.01)
    assert whole.eval_loss != local.eval_loss
    assert json.loads((tmp_path / "whole" / "run.json").read_text())["protect"] == "masked"
    with pytest.raises(Interrupted):
        train("resumed", remote=two, progress=stop)
    assert train("resumed", remote=two) == whole
    assert len(set(seeds)) == len(seeds) > 0

    moved = [update.bytes_sent + update.bytes_received for update in updates]
    costs = splitward.compare_routes(None, settings=settings).route("two-servers").estimate
    assert moved[1] - moved[0] == pytest.approx(costs.traffic_bytes / 3, rel=0.05)

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "resumed" / "adapter")
    trained = [w for name, w in model.named_parameters() if "lora_B" in name]
    assert len(trained) == 7 * tiny_checkpoint.blocks
    assert all(map(torch.any, trained))
    masked, alone = (
        "".join(splitward.generate(tmp_path / "resumed", "Hi", remote=remote, max_new_tokens=8))
        for remote in (two, Remote())
    )
    assert masked == alone != ""
    (held_out := tmp_path / "held.jsonl").write_text('{"prompt": "Hi", "response": "Hello."}\n')
    short = splitward.Sampling(max_new_tokens=1)
    masked, alone = (
        splitward.evaluate(tmp_path / "resumed", held_out, remote=remote, sampling=short)
        for remote in (two, Remote())
    )
    for ours, exact in ((masked.base, alone.base), (masked.tuned, alone.tuned)):
        assert ours.loss == pytest.approx(exact.loss, rel=0.01) and ours.loss != exact.loss

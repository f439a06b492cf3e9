import errno
import json
import os
import stat
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from tiny import save_model

import splitward
from splitward import InputError, Remote, RunOptions, TrainSettings
from splitward.client.run_folder import RunFolder
from splitward.data.encoding import encode_prompt
from splitward.data.reading import read_records, sample_path
from splitward.data.records import Columns
from splitward.errors import LinkError
from splitward.plan_file import Fingerprint, Plan
from splitward.wire.frames import Frame
from splitward.wire.transcript import Transcript


class Interrupted(Exception):
    pass


def stop_after(step):
    def progress(update):
        if update.result.step == step:
            raise Interrupted

    return progress


@pytest.fixture
def train(tiny_folder, tmp_path):
    def run(out="run", data=None, settings=(), **arguments):
        chosen = {"model": str(tiny_folder), "steps": 4, "max_tokens": 64, "lr": 1e-2}
        settings = TrainSettings(**chosen | {"dtype": "float32"} | dict(settings))
        return splitward.train(
            data or sample_path(), tmp_path / out, settings=settings, **arguments
        )

    return run


def adapter(run):
    return (run / "adapter" / "adapter_model.safetensors").read_bytes()


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_remote_run_equals_a_local_one_and_is_private(train, remote, tmp_path, received):
    options = RunOptions(holdout=4, eval_every=2, repeat_openings=True)
    local = train("local", options=options)
    assert train(remote=remote, options=options) == local
    assert adapter(tmp_path / "run") == adapter(tmp_path / "local")
    assert Frame.decode(received[-1]).op == "delete"
    lines = metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert lines[3]["eval_loss"] == local.eval_loss < lines[1]["eval_loss"]
    assert all(line["tokens"] == 4 * 64 and line["seconds"] > 0 for line in lines)
    assert not any(path.stat().st_mode & stat.S_IRWXO for path in (tmp_path / "run").rglob("*"))


@pytest.mark.parametrize("command", [["train", str(sample_path()), "--out"], ["generate", "x"]])
def test_one_server_and_no_flag_is_refused_before_any_tensor(command, remote, received, tmp_path):
    flags = ["--server", remote.server[0], "--certs", str(remote.certs)]
    done = subprocess.run(
        [sys.executable, "-m", "splitward", *command, str(tmp_path / "run"), *flags],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert all(way in done.stderr for way in ("--trust-server", "--plan", "attest"))
    assert not any(Frame.decode(request).tensors for request in received)


@pytest.mark.parametrize(
    "settings",
    [{}, {"freeze_head": True}, {"full": True}, {"full": True, "freeze_head": True}],
    ids=str,
)
def test_the_result_loads_in_stock_libraries_and_generates_the_same(settings, train, tmp_path):
    base = save_model(tmp_path / "base", "gpt2", initializer_range=0.3)
    trained = train(settings=settings | {"model": str(base)})
    result = tmp_path / "run" / trained.exported
    if settings.get("full"):
        model = transformers.AutoModelForCausalLM.from_pretrained(result)
    else:
        model = peft.AutoPeftModelForCausalLM.from_pretrained(result)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    prompt = torch.tensor([encode_prompt("Is the clinic open?", tokenizer).ids])

    def greedy(model):
        ids = model.generate(input_ids=prompt, max_new_tokens=20, do_sample=False)
        return tokenizer.decode(ids[0, prompt.shape[1] :], skip_special_tokens=True)

    answer = "".join(splitward.generate(tmp_path / "run", "Is the clinic open?", max_new_tokens=20))
    assert (
        answer == greedy(model) != greedy(transformers.AutoModelForCausalLM.from_pretrained(base))
    )


def test_a_transcript_holds_exactly_what_the_server_had(train, remote, received, tmp_path):
    recording = remote.model_copy(update={"record": tmp_path / "record"})
    train(remote=recording, protect="noise", settings={"seed": 987654321})
    list(splitward.generate(tmp_path / "run", "Hello", remote=recording, max_new_tokens=3))
    exchanges = Transcript(tmp_path / "record").exchanges
    assert [exchange.request.raw() for exchange in exchanges] == received
    assert all(exchange.reply for exchange in exchanges)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "record").iterdir())
    assert b"987654321" not in stored
    assert (tmp_path / "run" / "secret.key").read_bytes() not in stored


def test_the_seed_does_not_reach_a_runs_secret(train, tmp_path):
    for name in ("a", "b"):
        train(name, protect="noise", settings={"steps": 1})
    assert adapter(tmp_path / "a") != adapter(tmp_path / "b")


def test_resuming_with_other_data_or_settings_is_refused(train, tmp_path):
    with pytest.raises(Interrupted):
        train(progress=stop_after(1))
    with pytest.raises(InputError, match=r"--lr was 0\.01, not 0\.5"):
        train(settings={"lr": 0.5})
    shuffled = tmp_path / "shuffled.jsonl"
    shuffled.write_text("\n".join(reversed(sample_path().read_text().splitlines())))
    with pytest.raises(InputError, match="the data differ"):
        train(data=shuffled)
    assert train().steps == 4


def test_a_run_keeps_its_columns_and_resumes_only_with_them(train, tmp_path):
    columns = Columns(system="SECRET", template="Answer: {prompt}", ignore=["id"])
    first = train(columns=columns)
    assert RunFolder(tmp_path / "run").run().columns == columns
    with pytest.raises(InputError, match="the data differ; --system differs") as caught:
        train(columns=columns.model_copy(update={"system": "Be brief."}))
    assert "SECRET" not in str(caught.value)
    assert train(columns=columns) == first


def test_a_finished_run_is_not_run_again(train, remote, received):
    first, count = train(remote=remote), len(received)
    assert train(remote=remote) == first
    assert len(received) == count


def test_a_run_is_locked_and_a_foreign_folder_is_left_alone(train, tmp_path):
    with RunFolder(tmp_path / "run").locked(), pytest.raises(InputError, match="in use"):
        train()
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").touch()
    with pytest.raises(InputError, match="not a run"):
        train("mine")


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, tmp_path, monkeypatch):
    options = RunOptions(checkpoint_every=1)
    with pytest.raises(Interrupted):
        train(options=options, progress=stop_after(2))
    before, fsync = (tmp_path / "run" / "checkpoint.safetensors").read_bytes(), os.fsync

    def no_room_for_a_checkpoint(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", no_room_for_a_checkpoint)
        train(options=options)
    assert (tmp_path / "run" / "checkpoint.safetensors").read_bytes() == before
    train(options=options)
    train("unbroken")
    assert adapter(tmp_path / "run") == adapter(tmp_path / "unbroken")
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 2, 3, 4]


def test_another_model_or_authority_fails_at_once_with_the_remedy(train, remote, tmp_path):
    other = save_model(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="same --model"):
        train(remote=remote, settings={"model": str(other)})
    _, stranger = splitward.make_certificates(tmp_path / "stranger", ["127.0.0.1"])
    with pytest.raises(InputError, match="splitward certs"):
        train(remote=remote.model_copy(update={"certs": stranger}))


def test_retries_end(train, tiny_folder, certs):
    with splitward.serve(str(tiny_folder), "127.0.0.1:0", certs / "server") as address:
        gone = Remote(
            server=[address], certs=certs / "client", trust_server=True, retry_seconds=0.3
        )
    with pytest.raises(LinkError, match="Gave up"):
        train(remote=gone)


def test_a_plan_lets_through_only_the_run_that_it_covers(
    train, remote, received, tiny_checkpoint, tmp_path
):
    Plan(
        model=str(tiny_checkpoint.folder),
        revision=tiny_checkpoint.revision,
        cut=splitward.Cut(head=2, tail=1),
        protect="noise:sigma=9",
        data=Fingerprint(read_records(sample_path())).hex(),
        repeats=1,
        guards="text",
        budget=0.05,
        verdict="resisted",
    ).save(tmp_path / "plan.json")
    planned = remote.model_copy(update={"trust_server": False, "plan": tmp_path / "plan.json"})
    fewer = tmp_path / "fewer.jsonl"
    fewer.write_text("\n".join(sample_path().read_text().splitlines()[1:]))
    for gap, change in {
        "the protection": {"protect": "noise:sigma=1"},
        "audited cut": {"cut": splitward.Cut(head=1, tail=1)},
        "other data": {"data": fewer},
        "times": {"settings": {"steps": 100, "max_tokens": 256}},
        "eval-data": {"options": RunOptions(eval_data=fewer)},
    }.items():
        with pytest.raises(InputError, match=gap):
            train(remote=planned, **change)
    assert not received
    train(remote=planned, settings={"max_tokens": 256, "steps": 1})
    config = json.loads((tmp_path / "run" / "adapter" / "adapter_config.json").read_text())
    assert config["layers_to_transform"] == [2, 3]

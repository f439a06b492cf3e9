"""Runs at home that stream, through the API and the real command."""

import json
import re
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import splitward
from splitward.client import memory
from splitward.data.reading import sample_path
from splitward.errors import InputError
from splitward.model.compute import Compute
from splitward.model.host import available_memory
from splitward.model.rows import StoredTensor
from splitward.training.memory import Footprint, estimate_memory

AMPLE = 1000


@pytest.fixture
def reads(monkeypatch):
    """Gives every stream the least room, and lists what it reads from disk."""
    found, read, allowance = [], StoredTensor.read, Footprint.allowance
    monkeypatch.setattr(Footprint, "allowance", lambda self, work, room: allowance(self, work, 0))
    monkeypatch.setattr(memory, "keep_out_of_heap", lambda *sizes: None)
    monkeypatch.setattr(StoredTensor, "read", lambda *a, **k: found.append(a) or read(*a, **k))
    return found


@pytest.fixture
def few(tmp_path):
    path = tmp_path / "few.jsonl"
    path.write_text("".join(sample_path().read_text().splitlines(keepends=True)[:6]))
    return path


def losses(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines for key in ("loss", "eval_loss") if key in line]


def adapter(run):
    return load_file(run / "adapter/adapter_model.safetensors")


def test_a_run_resumes_with_or_without_a_cap(fit, tmp_path, reads):
    fit("whole", holdout=4)
    assert not reads
    fit(stop=1, holdout=4, checkpoint_every=1, memory=AMPLE)
    fit(stop=2, holdout=4, checkpoint_every=1)
    fit(holdout=4, memory=AMPLE / 2)
    assert reads
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "whole"), rel=1e-5)


def test_a_model_that_does_not_fit_streams_by_itself(fit, few, tmp_path, reads, monkeypatch):
    def use(run):
        fit(run.name)
        sampling = splitward.Sampling(max_new_tokens=3)
        splitward.generate_file(run, few, run / "answers.jsonl", sampling=sampling)
        found = splitward.evaluate(run, few, sampling=sampling)
        return [*losses(run), found.base.loss, found.tuned.loss], (
            run / "answers.jsonl"
        ).read_text()

    expected = use(tmp_path / "whole")
    monkeypatch.setattr(Footprint, "resident", lambda self, work: 2**60)
    found = use(tmp_path / "run")
    assert reads and found == (pytest.approx(expected[0], rel=1e-5), expected[1])


def test_the_estimate_says_when_a_run_streams(distilgpt2, monkeypatch):
    settings = splitward.TrainSettings(device="cpu", dtype="float32")
    roomy = estimate_memory(distilgpt2, settings, 256)
    assert not roomy.streams and roomy.least + 300 * 2**20 < roomy.resident == roomy.peak
    capped = estimate_memory(distilgpt2, settings, 256, roomy.least / 2**30 + 0.1)
    assert capped.streams and capped.peak < capped.resident
    monkeypatch.setattr(Compute, "free_memory", lambda self: 300 * 2**20)
    assert estimate_memory(distilgpt2, settings, 256).streams


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"memory": 0.01}, "the least that would do is --memory"),
        ({"memory": 0.5, "protect": "sanitize:names=models"}, "the model that finds names"),
        ({"memory": AMPLE, "settings": {"full": True}}, "cannot go with --full"),
        ({"settings": {"last_blocks": 3}}, "2 at most"),
        ({"settings": {"last_blocks": 1}, "protect": "noise"}, "no protection but sanitize"),
    ],
)
def test_what_cannot_stream_is_refused_before_a_run_begins(fit, tmp_path, how, words):
    with pytest.raises(InputError, match=words):
        fit(**how)
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.parametrize("how", [{"memory": AMPLE}, {"settings": {"last_blocks": 1}}], ids=str)
def test_a_server_is_refused_before_anything_is_sent(fit, remote, received, how):
    with pytest.raises(InputError, match="cannot go with --server"):
        fit(remote=remote, **how)
    assert not received


def test_the_last_blocks_resume_exactly_and_load_in_peft(fit, few, tiny_folder, tmp_path, remote):
    how = {"data": few, "settings": {"last_blocks": 2, "steps": 5, "batch_size": 2}, "holdout": 1}
    fit("whole", **how)
    fit(stop=3, checkpoint_every=1, **how)
    fit(**how)
    run, expected = tmp_path / "run", adapter(tmp_path / "whole")
    assert all(torch.equal(each, expected[name]) for name, each in adapter(run).items())
    assert {name.split(".")[4] for name in expected} == {"2", "3"}

    answers = {
        "".join(splitward.generate(run, "Hello", max_new_tokens=6, **where))
        for where in ({}, {"memory": AMPLE}, {"remote": remote})
    }
    load, tokenizer = transformers.AutoModelForCausalLM.from_pretrained, transformers.AutoTokenizer
    tokenizer = tokenizer.from_pretrained(run / "adapter")
    asked = [{"role": "user", "content": "Hello"}]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    merged = load(splitward.export(run, tmp_path / "merged", merged=True))
    for model in (peft.PeftModel.from_pretrained(load(tiny_folder), run / "adapter"), merged):
        answer = model.generate(**ids, max_new_tokens=6)[0, ids["input_ids"].shape[1] :]
        assert answers == {tokenizer.decode(answer)}
    assert splitward.evaluate(run, few, sampling=splitward.Sampling(max_new_tokens=1)).gain.loss > 0


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/jobs/one", "jobs", ("memory.max", "memory.current", "")),
        (
            "4:memory:/docker/x",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    ],
)
def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path, line, folder, names):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"1:cpu:/\n{line}\n")
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (group / names[0]).write_text("9000\n")
    (group / names[1]).write_text("7000\n")
    (group / "memory.stat").write_text(f"{names[2]}active_file 100\n{names[2]}inactive_file 30\n")
    assert available_memory(tmp_path) == 2130
    (group / names[0]).write_text("max\n")
    assert available_memory(tmp_path) > 9000


def test_the_least_cap_that_a_refusal_names_holds(distilgpt2, few, tmp_path):
    # A child's peak starts at its parent's size, so a small process stands between.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )

    def train(cap):
        command = "-m", "splitward", "train", few, "--out", tmp_path / "run", "--memory", cap
        flags = "--model", distilgpt2.name, "--steps", "1", "--holdout", "1", "--dtype", "float32"
        whole = [sys.executable, "-c", measure, sys.executable, *command, *flags]
        return subprocess.run(whole, capture_output=True, text=True, check=True)

    (least,) = re.findall(
        r"would do is --memory ([\d.]+)\. ", " ".join(train("0.1").stderr.split())
    )
    peak = int(train(least).stdout.split()[-1]) * (1 if sys.platform == "darwin" else 1024)
    assert (tmp_path / "run" / "result.json").exists()
    assert float(least) - 0.3 < peak / 2**30 < float(least)

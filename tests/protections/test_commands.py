"""Protections through `train`, `generate` and the benchmark, as users call them."""

import peft
import pytest
import torch
import transformers
from rigs import new_session
from tiny import random_examples

import splitward
from benchmarks import cases, matrix
from splitward.auditing.record import continued
from splitward.data.encoding import encode_prompt
from splitward.data.example import Example
from splitward.data.reading import sample_path
from splitward.secret import Secret


class Interrupted(Exception):
    pass


def interrupt(update):
    if update.result.step == 2:
        raise Interrupted


@pytest.fixture
def train(tiny_folder, tmp_path):
    def run(name, protect, **arguments):
        settings = splitward.TrainSettings(
            model=str(tiny_folder), steps=3, batch_size=1, max_tokens=64, lr=1e-3, dtype="float32"
        )
        splitward.train(
            sample_path(), tmp_path / name, settings=settings, protect=protect, **arguments
        )
        return (tmp_path / name / "adapter" / "adapter_model.safetensors").read_bytes()

    return run


def test_the_same_seed_gives_other_noise(train):
    assert train("plain", "none") == train("plain again", "none")
    assert train("noisy", "dp-sgd") != train("noisy again", "dp-sgd")


def test_a_changed_architecture_resumes_and_generates(train, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(Secret, "fresh", lambda: Secret.from_seed(0))
    monkeypatch.setattr("secrets.randbits", lambda _: 0)
    spec = "admi:warm_steps=1,width=32"
    with pytest.raises(Interrupted):
        train("run", spec, progress=interrupt, options=splitward.RunOptions(checkpoint_every=1))
    assert train("run", spec) == train("unbroken", spec)
    assert "not the trained model" in caplog.text
    resumed, unbroken = (
        "".join(splitward.generate(tmp_path / name, "Hello", max_new_tokens=8, temperature=1))
        for name in ("run", "unbroken")
    )
    assert resumed == unbroken != ""


def test_dualguards_adapter_holds_the_warmed_head(train, tiny_checkpoint, tiny_folder, tmp_path):
    train("run", "dualguard:steps=3,lr=0.05")
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "run" / "adapter")
    ids = encode_prompt("Hello", tiny_checkpoint.tokenizer).ids
    stock = model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]
    answer = "".join(splitward.generate(tmp_path / "run", "Hello", max_new_tokens=8))
    assert answer.strip() == tiny_checkpoint.tokenizer.decode(stock, True).strip()
    assert base.model.layers[0].mlp.up_proj.lora_B["default"].weight.any()


def test_the_matrix_keeps_its_results(tiny_folder, decoy_file, tmp_path, capsys, monkeypatch):
    command = [sample_path(), decoy_file, "--out", tmp_path, "--model", tiny_folder, "--cut", "1,1"]
    command += ["--steps", 2, "--held-out", 2, "--sample", 2, "--max-tokens", 40, "--score"]
    command += ["loss", "--protect", "none", "dp-forward", "--attack", "nearest"]
    matrix.main(list(map(str, command)))
    table = capsys.readouterr().out
    gains, leaks = (
        [float(line.split("|")[-2].split()[0]) for line in rows.splitlines()[2:]]
        for rows in table.split("\n\n")[1:4:2]
    )
    assert (gains[0], gains[2]) == (0, 1)  # Of the untuned model, and of no defense.
    assert leaks[0] > 0.5 > leaks[1]
    assert "dp-forward" in (tmp_path / "frontier.svg").read_text()
    monkeypatch.delattr(cases, "fine_tune")
    monkeypatch.delattr(cases, "attack")
    matrix.main(list(map(str, command)))
    assert capsys.readouterr().out == table
    matrix.main([*map(str, command), "decode", "--so-far", "--protect", "none", "mid"])
    so_far = capsys.readouterr().out
    assert "`mid`" not in so_far
    assert so_far.split("\n\n")[3].endswith(") | - |")


def test_the_matrix_scores_as_greedy_answers_and_the_loss_would(tiny_checkpoint):
    session, (prompt,) = new_session(tiny_checkpoint), random_examples(1)
    prompt = Example(prompt.ids, prompt.parts, (False,) * len(prompt))
    answer = [token for _, token in session.generate([prompt], (), 4)]
    records = [continued(prompt, each) for each in (answer, [*answer[:3], answer[3] ^ 1])]
    scores = cases.task_scores(session, records)
    assert [(each["exact"], each["rouge_l"]) for each in scores] == [(1, 1), (0, 0.75)]
    assert [each["loss"] for each in scores] == pytest.approx(session.summed_losses(records), 1e-4)

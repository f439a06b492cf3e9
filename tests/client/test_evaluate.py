"""`eval` scores the run against the untuned model, by any route, and says what it cannot know."""

import json
import stat
from itertools import islice

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import splitward
from splitward import InputError, Sampling
from splitward.cli.main import build_app
from splitward.client.answering import Answer, Answerer
from splitward.client.evaluate import _bootstrap, rouge_l_of_words
from splitward.data.encoding import encode
from splitward.data.reading import read_records, sample_path
from splitward.wire.transcript import Transcript

SHORT = Sampling(max_new_tokens=4)
PAIRS = [("Open?", "Until five."), ("Closed?", "On Sunday."), ("<b>Who</b>?", "<script>x</script>")]


def write(path, pairs):
    path.write_text("".join(json.dumps({"prompt": p, "response": r}) + "\n" for p, r in pairs))
    return path


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "held.jsonl", PAIRS)


def stock_loss(folder, data):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    examples = encode(
        read_records(data), transformers.AutoTokenizer.from_pretrained(folder), 48
    ).examples
    losses = []
    for example in examples:
        ids, trained = torch.tensor([example.ids]), torch.tensor([example.trained])
        losses.append(model(ids, labels=ids.where(trained, -100)).loss.item())
    return np.average(losses, weights=[sum(each.trained) for each in examples])


def test_the_command_gives_stock_losses_and_a_private_page(fit, data, tiny_folder, tmp_path):
    fit(settings={"full": True, "steps": 8})
    command = ["eval", str(tmp_path / "run"), str(data), "--max-new-tokens=4"]
    found = json.loads(
        CliRunner().invoke(build_app(), [*command, "--json"], catch_exceptions=False).stdout
    )
    assert (found["records"], found["trained_on"]) == (3, 0)
    assert found["base"]["loss"] == pytest.approx(stock_loss(tiny_folder, data), rel=1e-5)
    assert found["tuned"]["loss"] == pytest.approx(
        stock_loss(tmp_path / "run/model", data), rel=1e-5
    )
    low, high = found["gain"]["intervals"]["loss"]
    assert 0 < low < found["base"]["loss"] - found["tuned"]["loss"] < high
    page = tmp_path / "run/eval.html"
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    assert "&lt;script&gt;x" in page.read_text() and "<b>" not in page.read_text()
    printed = CliRunner().invoke(build_app(), command).output
    assert f"{found['tuned']['loss']:.3f}" in printed and "Until five" not in printed
    page.write_text("mine")
    with pytest.raises(InputError, match="would be lost"):
        splitward.evaluate(tmp_path / "run", data)


def test_answers_are_scored_against_their_references(fit, data, tmp_path, monkeypatch):
    fit()
    given = iter([["no", "on monday", ""], [" Until five.\n", "<think>Hm.</think>on sunday", "x"]])
    monkeypatch.setattr(
        Answerer, "answer_all", lambda *_: [[Answer(text, False) for text in next(given)]]
    )
    found = splitward.evaluate(tmp_path / "run", data)
    assert (found.base.rouge_l, found.base.exact) == pytest.approx((0.5 / 3, 0))
    assert (found.tuned.rouge_l, found.tuned.exact) == pytest.approx((2.5 / 3, 1 / 3))
    assert found.base.intervals["exact"] == pytest.approx((0, 1 - 0.025 ** (1 / 3)))
    assert found.gain.intervals["rouge_l"] == pytest.approx((0.5, 1))
    assert found.gain.intervals["exact"][0] < 0 < found.gain.exact


@pytest.mark.parametrize(
    ("reference", "answer", "score"),
    [
        ("The cat sat.", "the CAT, on a mat", 0.5),
        ("没有过敏", "有过敏史", 0.75),
        ("?", "?", 1),
        ("a", "", 0),
    ],
)
def test_rouge_l_is_of_words_in_any_script(reference, answer, score):
    assert rouge_l_of_words(reference, answer) == pytest.approx(score)


def test_the_interval_of_a_mean_covers_it_as_often_as_it_says(monkeypatch):
    monkeypatch.setattr("splitward.client.evaluate._RESAMPLES", 400)
    samples = np.random.default_rng(1).normal(size=(200, 12))
    intervals = [_bootstrap(sample, np.ones(12)) for sample in samples]
    assert 0.9 < np.mean([low < 0 < high for low, high in intervals]) < 0.99


def test_it_counts_the_records_of_the_training_set_and_not_those_held_out(fit, tmp_path, caplog):
    pairs = [record.texts for record in islice(read_records(sample_path()), 6)]
    fit(
        data=(file := write(tmp_path / "train.jsonl", pairs)),
        holdout=2,
        protect="sanitize:names=lists",
    )
    mixed = write(tmp_path / "mixed.jsonl", [*PAIRS, *((f"{p} ", r) for p, r in pairs[::-1])])
    assert splitward.evaluate(tmp_path / "run", mixed, sampling=SHORT).trained_on == 4
    assert "4 of 9 records are in the run's training set" in caplog.text
    (tmp_path / "run/.splitward-records.safetensors").unlink()  # As in a run of version 0.1.0.
    assert splitward.evaluate(tmp_path / "run", file, sampling=SHORT).trained_on == 4
    assert splitward.evaluate(tmp_path / "run", mixed, sampling=SHORT).trained_on is None


@pytest.mark.parametrize("protect", ["none", "pad:tokens=48,tick_ms=0", "noise:sigma=5", "mid"])
def test_through_a_server_the_base_is_untuned_and_nothing_is_sent_less_protected(
    protect, fit, data, remote, tiny_folder, tmp_path
):
    fit(protect=protect, remote=remote, eval_data=data)
    home = splitward.evaluate(tmp_path / "run", data, sampling=SHORT)
    through = remote.model_copy(update={"record": tmp_path / "record"})
    served = splitward.evaluate(tmp_path / "run", data, sampling=SHORT, remote=through)
    assert served.base.loss == pytest.approx(stock_loss(tiny_folder, data), rel=1e-5)
    assert served.tuned.loss == pytest.approx(home.tuned.loss, rel=1e-5)
    sent = {each.name: Transcript(each).manifest.protect for each in through.record.iterdir()}
    assert sent.keys() == ({"tuned"} if protect.startswith(("noise", "mid")) else {"base", "tuned"})
    assert all(spec.startswith(protect[:3]) for spec in sent.values())


def test_a_plan_covers_no_evaluation(fit, data, remote, received, tmp_path):
    fit()
    for grounds in ({}, {"plan": data}):
        through = remote.model_copy(update={"trust_server": False, **grounds})
        with pytest.raises(InputError, match="nothing was sent"):
            splitward.evaluate(tmp_path / "run", data, remote=through)
    assert not received


def test_under_sanitize_restored_answers_meet_the_real_references(fit, tmp_path, monkeypatch):
    address = "odalys.marsh@example.org"
    file = write(tmp_path / "one.jsonl", [(f"Write to {address}", address)])
    fit(data=file, protect="sanitize:names=lists", settings={"max_tokens": 128})
    prompts = []

    def copy_the_address(self, batch, *_):
        prompts.append(text := self.tokenizer.decode(batch[0].ids))
        yield 0, self.tokenizer.encode(text.partition("Write to ")[2].partition("\n")[0])

    monkeypatch.setattr(Answerer, "_tokens", copy_the_address)
    found = splitward.evaluate(tmp_path / "run", file)
    assert len(prompts) == 2 and not any("odalys" in prompt for prompt in prompts)
    assert (found.base.exact, found.tuned.exact, found.tuned.intervals["loss"]) == (1, 1, None)


def test_plain_text_and_prompts_past_the_models_room_are_scored_too(fit, tmp_path, caplog):
    (text := tmp_path / "text.txt").write_text("The clinic is open.\n" + "word " * 1000 + "\n")
    fit(data=text)
    assert splitward.evaluate(tmp_path / "run", text, sampling=SHORT).records == 2
    assert "1 prompt shortened" in caplog.text

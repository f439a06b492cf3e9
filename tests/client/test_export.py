import re
import stat

import peft
import pytest
import torch
import transformers
from rigs import new_session
from safetensors.torch import load_file
from tiny import VOCABULARY, random_examples, save_model
from typer.testing import CliRunner

import splitward
from splitward.cli.main import build_app
from splitward.client.export import save_trained
from splitward.model.checkpoint import Checkpoint


@pytest.mark.parametrize("freeze_head", [False, True])
def test_stock_peft_loads_it_and_no_base_weight_is_read(
    tiny_checkpoint, tmp_path, monkeypatch, freeze_head
):
    session = new_session(tiny_checkpoint, steps=2, lr=0.01, freeze_head=freeze_head)
    list(session.train(examples := random_examples(4)))
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "weight", lambda *_: pytest.fail("a base weight was read"))
        adapter = save_trained(
            tiny_checkpoint, session.settings.tuning, session.weights(), tmp_path
        )
    assert {file.suffix for file in adapter.iterdir()} == {".json", ".safetensors", ".jinja", ".md"}
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    with torch.no_grad():
        expected = session.forward(examples[:1], 0, 0).logits
        torch.testing.assert_close(stock(torch.tensor([examples[0].ids])).logits[0], expected)


TURNS = (
    "{% for m in messages %}CHECK<{{ m.role }}>{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
NO_SYSTEM = "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
PRIVATE = 'You work for Dr "Quibble" {{ 1 }} %} \\ é.\n'


def stock_answer(folder, prompt, tokens=12):
    """By the code that the folder's own card shows."""
    code = re.search(r"(?s)```python\n(.*?)```", (folder / "README.md").read_text())[1]
    exec(code.replace("=128", f"={tokens}"), names := {"folder": str(folder), "prompt": prompt})
    return names["tokenizer"].decode(names["output"])


def tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {(file.name, name): each for file in files for name, each in load_file(file).items()}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("qwen2", {"freeze_head": True}),
        ("qwen2", {"full": True}),
        ("qwen2", {"full": True, "freeze_head": True}),
    ],
    ids=str,
)
def test_stock_transformers_gives_the_runs_answers_from_an_export(family, settings, fit, tmp_path):
    base = save_model(tmp_path / "base", family, initializer_range=0.3)
    trained = fit(settings=settings | {"model": str(base)})
    answer = "".join(splitward.generate(tmp_path / "run", "Open?", max_new_tokens=12))
    for merged in (False, True):
        command = ["export", str(tmp_path / "run"), "--out", str(out := tmp_path / str(merged))]
        CliRunner().invoke(build_app(), command + ["--merged"] * merged, catch_exceptions=False)
        assert stock_answer(out, "Open?") == answer
        assert {stat.S_IMODE(file.stat().st_mode) for file in out.iterdir()} == {0o600}
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in out.iterdir())
    assert stock_answer(tmp_path / "run" / trained.exported, "Open?") == answer


def test_merging_is_exact_by_default_keeps_the_shards_and_says_what_rounding_cost(
    fit, tmp_path, caplog
):
    base = save_model(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    (base / "model.safetensors").unlink()
    model.save_pretrained(base, max_shard_size="100KB")
    fit(settings={"model": str(base), "lr": 1e-4})
    stock = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    expected = peft.PeftModel.from_pretrained(stock, tmp_path / "run/adapter").merge_and_unload()

    exact = splitward.export(tmp_path / "run", tmp_path / "exact", merged=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(exact)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), atol=1e-8, rtol=1e-6)
    assert "rounding" not in caplog.text
    rounded = tensors(
        splitward.export(tmp_path / "run", tmp_path / "out", merged=True, dtype="bfloat16")
    )
    assert rounded.keys() == tensors(base).keys() and len({file for file, _ in rounded}) > 2
    torch.testing.assert_close(
        rounded, {k: v.bfloat16() for k, v in tensors(exact).items()}, atol=0, rtol=0
    )
    assert "--dtype float32" in caplog.text


@pytest.mark.parametrize("check", ["", NO_SYSTEM], ids=["system", "no system"])
def test_an_export_prompts_and_stops_as_trained_and_its_card_holds_no_private_text(
    check, tmp_path, caplog
):
    base = save_model(tmp_path / "base", vocab_size=VOCABULARY + 1, num_hidden_layers=3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<|stop|>"], special_tokens=True)
    tokenizer.chat_template = TURNS.replace("CHECK", check)
    tokenizer.save_pretrained(base)
    (data := tmp_path / "data.jsonl").write_text('{"q": "open", "a": "Until five."}\n')
    settings = splitward.TrainSettings(
        model=str(base), full=True, steps=60, batch_size=1, lr=3e-3, dtype="float32"
    )
    columns = splitward.Columns(system=PRIVATE, template="Is Quibble's {q}?", response="a")
    splitward.train(data, tmp_path / "run", settings=settings, columns=columns)

    assert "".join(splitward.generate(tmp_path / "run", "open")) == "Until five."
    for out in (splitward.export(tmp_path / "run", tmp_path / "out"), tmp_path / "run/model"):
        assert stock_answer(out, "open", 40) == "Until five.<|stop|>"
        stops = transformers.GenerationConfig.from_pretrained(out).eos_token_id
        assert stops == [VOCABULARY, VOCABULARY - 1]
        exported = transformers.AutoTokenizer.from_pretrained(out)
        assert exported.eos_token == "<|stop|>"
        bare, filled = (
            exported.apply_chat_template([{"role": "user", "content": text}], tokenize=False)
            for text in ("open", "Is Quibble's open?")
        )
        assert bare == filled and PRIVATE in bare
        card = (out / "README.md").read_text()
        assert "Quibble" not in card and str(tmp_path) not in card
    assert "stock tools will not" not in caplog.text


def test_it_says_when_the_weights_alone_are_not_the_trained_model(fit, tmp_path, caplog):
    fit("layers", protect="mid")
    with pytest.raises(splitward.InputError, match="layers of its own"):
        splitward.export(tmp_path / "layers", tmp_path / "out")
    assert "not the trained model" in (tmp_path / "layers/adapter/README.md").read_text()
    (terms := tmp_path / "patients.txt").write_text("Odalys\n")
    fit("hidden", protect=f"sanitize:names=lists,terms={terms}")
    card = (splitward.export(tmp_path / "hidden", tmp_path / "out") / "README.md").read_text()
    assert "stand-ins" in card and "stand-ins" in caplog.text and "patients" not in card


def test_no_file_of_the_users_is_replaced(fit, tmp_path):
    fit()
    (card := tmp_path / "run/adapter/README.md").write_text("mine")
    (tmp_path / "run/adapter/adapter_model.safetensors").unlink()
    fit()
    before = sorted(card.parent.iterdir())
    with pytest.raises(splitward.InputError, match="not empty"):
        splitward.export(tmp_path / "run", card.parent, merged=True)
    assert card.read_text() == "mine" and sorted(card.parent.iterdir()) == before

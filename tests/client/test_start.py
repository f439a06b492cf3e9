"""Going on from a run or an adapter, and choosing the layers that get LoRA."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny import save_model

import splitward
from splitward import InputError
from splitward.data.encoding import encode
from splitward.data.reading import read_records, sample_path
from splitward.wire.frames import Frame

WEIGHTS = "adapter/adapter_model.safetensors"


@pytest.fixture
def stock_adapter(tiny_folder, tmp_path):
    def save(**changes):
        torch.manual_seed(0)
        config = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | changes
        model = peft.get_peft_model(
            transformers.AutoModelForCausalLM.from_pretrained(tiny_folder),
            peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **config),
        )
        model.save_pretrained(tmp_path / "stock")
        return model

    return save


def test_a_run_goes_on_where_another_ended_and_resumes_without_it(fit, remote, tmp_path):
    as_a_server = {"holdout": 4, "repeat_openings": True}
    first = fit("first", settings={"rank": 4}, **as_a_server)
    home = fit("home", start_from=tmp_path / "first", settings={"model": None}, **as_a_server)
    assert home.eval_loss != home.eval_loss_before == first.eval_loss < first.eval_loss_before
    # It has no checkpoint when the source goes, and every step of the server is checked.
    options = {"start_from": tmp_path / "first/adapter", "holdout": 4, "check_share": 1}
    fit(stop=1, remote=remote, **options)
    shutil.rmtree(tmp_path / "first")
    fit(stop=2, remote=remote, **options)
    assert fit(remote=remote, holdout=4) == home
    assert (tmp_path / "run" / WEIGHTS).read_bytes() == (tmp_path / "home" / WEIGHTS).read_bytes()
    assert "starting weights were trained on" in (tmp_path / "run/statement.html").read_text()


def test_a_stock_adapter_starts_with_its_own_loss(stock_adapter, fit, tiny_checkpoint, tmp_path):
    model, held_out = stock_adapter(layers_to_transform=[0, 2]), tmp_path / "one.jsonl"
    held_out.write_text(sample_path().read_text().splitlines()[0])
    (example,) = encode(read_records(held_out), tiny_checkpoint.tokenizer, 48).examples
    ids = torch.tensor([example.ids])
    expected = model(ids, labels=ids.where(torch.tensor([example.trained]), -100)).loss.item()
    trained = fit(start_from=tmp_path / "stock", eval_data=held_out)
    assert trained.eval_loss_before == pytest.approx(expected, abs=1e-5)
    config = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (4, 12)


def test_a_start_that_does_not_fit_is_refused(stock_adapter, fit, tmp_path):
    stock_adapter()
    start, other = tmp_path / "stock", str(save_model(tmp_path / "other", seed=1))
    for reason, settings in {
        "--rank 4, not 8": {"rank": 8},
        "--targets q_proj,v_proj, not q_proj": {"targets": "q_proj"},
        "--full": {"full": True},
        "has other weights": {"model": other},
        "--freeze-head": {"freeze_head": True},
    }.items():
        with pytest.raises(InputError, match=reason):
            fit(start_from=start, settings=settings)
    fit(stop=1, start_from=start)
    with pytest.raises(InputError, match="from itself"):
        fit(start_from=tmp_path / "run")
    with pytest.raises(InputError, match="is no folder with"):
        fit("new", start_from=tmp_path / "nowhere")
    for reason, changes in {
        "gives other weights": {"layers_to_transform": [1]},
        "use_rslora": {"use_rslora": True},
        "lm_head": {"modules_to_save": ["lm_head"]},
    }.items():
        stock_adapter(**changes)
        with pytest.raises(InputError, match=reason):
            fit(start_from=start)


def test_targets_choose_the_layers_and_cross_only_when_set(fit, remote, received, tmp_path):
    fit("all", remote=remote, settings={"steps": 1})
    tuning = Frame.decode(received[0]).fields["tuning"]
    assert set(tuning) == {"full", "rank", "alpha", "weight_decay"}
    fit(remote=remote, settings={"targets": "v_proj, q_proj"})
    names = load_file(tmp_path / "run" / WEIGHTS)
    assert {name.split(".")[-3] for name in names} == {"q_proj", "v_proj"}
    assert len(names) == 4 * 2 * 2
    with pytest.raises(InputError, match="--targets was"):
        fit()
    with pytest.raises(InputError, match=r"no linear layer query; .*q_proj"):
        fit("typo", settings={"targets": "query,v_proj"})


@pytest.mark.parametrize("freeze_head", [False, True])
def test_a_full_run_with_tied_weights_is_continued_and_tested(freeze_head, fit, tmp_path):
    settings = {"model": str(save_model(tmp_path / "tied", "gpt2")), "freeze_head": freeze_head}
    first = fit("first", settings=settings | {"full": True}, holdout=4)
    second = fit(start_from=tmp_path / "first", settings=settings, holdout=4)
    assert (second.exported, second.eval_loss_before) == ("model", first.eval_loss)
    found = splitward.membership(tmp_path / "run/model", sample_path(), sample=8)
    assert (found.step, found.scores[0].members) == (3, 8)

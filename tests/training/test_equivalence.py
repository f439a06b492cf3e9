"""The split against stock, padded, unsplit Transformers and PEFT."""

import peft
import pytest
import torch
import transformers
from rigs import connect_locally, gradients_of, new_session
from tiny import FAMILIES, random_examples, save_model
from torch.nn.utils.rnn import pad_sequence

from splitward.model.checkpoint import open_checkpoint
from splitward.server.serving import child_server
from splitward.wire.connection import Connection


def stock_model(folder, weights, full=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    if not full:
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        model = peft.get_peft_model(model, config).base_model.model
    trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
    assert trainable.keys() == weights.keys()
    for name, value in trainable.items():
        value.data.copy_(weights[name])
    return model.eval(), trainable


def stock_loss(model, examples):
    ids = [torch.tensor(example.ids) for example in examples]
    labels = [
        row.where(torch.tensor(e.trained), -100) for row, e in zip(ids, examples, strict=True)
    ]
    return model(
        input_ids=pad_sequence(ids, batch_first=True),
        attention_mask=pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        labels=pad_sequence(labels, batch_first=True, padding_value=-100),
    ).loss


def all_weights(session):
    return session._model.optimiser.weights | session._trunk.state_dict(optimiser=False)


def assert_same_loss_and_gradients(session):
    # One step first: LoRA's B starts at zero, which would make every gradient of A zero.
    session.train_step(random_examples(3, seed=1), lr=3e-3)
    model, trainable = stock_model(session.checkpoint.folder, all_weights(session))
    examples = random_examples(7)
    expected = stock_loss(model, examples)
    expected.backward()

    labels = sum(sum(example.trained) for example in examples)
    loss, _, gradients = gradients_of(session, examples, labels)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in trainable.items():
        assert (gradients[name] - weight.grad).norm() < 1e-4 * weight.grad.norm(), name


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_every_gradient_equal_the_unsplit_models(family, tmp_path):
    checkpoint = open_checkpoint(str(save_model(tmp_path, family)))
    assert_same_loss_and_gradients(connect_locally(new_session(checkpoint, micro_batch_tokens=30)))


def test_they_are_equal_for_distilgpt2_over_the_real_wire(distilgpt2):
    session = new_session(distilgpt2, cut="2,1", micro_batch_tokens=16)
    with child_server(distilgpt2, session.compute) as server:
        session.connect(Connection(server.dial))
        assert_same_loss_and_gradients(session)
        session.finish()
    assert server.process.poll() is not None


def test_they_are_equal_when_the_trunk_recomputes(tiny_checkpoint):
    session = new_session(tiny_checkpoint, micro_batch_tokens=30)
    assert_same_loss_and_gradients(connect_locally(session, max_held_tokens=35))


def test_they_are_equal_under_two_rotations(tiny_checkpoint):
    assert_same_loss_and_gradients(connect_locally(new_session(tiny_checkpoint, "rotate+rotate")))


@pytest.mark.parametrize("full", [False, True])
def test_steps_equal_adamw_with_clipping_over_the_whole_model(full, tmp_path):
    checkpoint = open_checkpoint(str(save_model(tmp_path, tie_word_embeddings=True)))
    settings = {"full": full, "clip": 0.01, "weight_decay": 0.1, "micro_batch_tokens": 20}
    session = connect_locally(new_session(checkpoint, **settings))
    model, trainable = stock_model(tmp_path, all_weights(session), full)
    optimiser = torch.optim.AdamW(trainable.values(), lr=1e-3, weight_decay=0.1)
    for step in range(4):
        examples = random_examples(4, seed=step)
        stock_loss(model, examples).backward()
        assert torch.nn.utils.clip_grad_norm_(trainable.values(), 0.01) > 0.01
        optimiser.step()
        optimiser.zero_grad()
        session.train_step(examples, lr=1e-3)
    torch.testing.assert_close(all_weights(session), trainable, atol=5e-6, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_folded_adapters_give_the_same_losses_and_leave_shared_weights_alone(family, tmp_path):
    checkpoint, examples = open_checkpoint(str(save_model(tmp_path, family))), random_examples(4)
    tuned, untuned = new_session(checkpoint), new_session(checkpoint)
    tuned.train_step(examples, lr=3e-2)
    before = tuned.evaluate(examples), untuned.evaluate(examples)
    assert before[0] != pytest.approx(before[1], rel=1e-3)
    tuned.fold_adapters()
    assert not any("lora" in name for name, _ in tuned._trunk.blocks.named_parameters())
    assert (tuned.evaluate(examples), untuned.evaluate(examples)) == pytest.approx(before, rel=1e-6)


def test_greedy_generation_equals_the_unsplit_models(tmp_path):
    checkpoint = open_checkpoint(str(save_model(tmp_path, "mistral", initializer_range=0.2)))
    session = connect_locally(new_session(checkpoint))
    session.train_step(random_examples(4), lr=1e-2)
    model, _ = stock_model(tmp_path, all_weights(session))
    prompts, answers = random_examples(3, seed=5), [[], [], []]
    for row, token in session.generate(prompts, {256}, 12):
        answers[row].append(token)
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = model.generate(torch.tensor([prompt.ids]), max_new_tokens=12, do_sample=False)
        assert answer == [token for token in expected[0, len(prompt) :].tolist() if token != 256]

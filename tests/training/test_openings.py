"""An opening that records share is computed once at home, and changes nothing else."""

import random
from dataclasses import replace

import pytest
import torch
from families import save_with_tokenizer
from rigs import connect_locally, gradients_of, new_session
from tiny import opening_alike, random_examples, save_model

from splitward.data.batches import pack
from splitward.data.example import Example, Part
from splitward.model.checkpoint import open_checkpoint
from splitward.model.openings import longest_sharing
from splitward.model.slices import Slice
from splitward.server.service import Conversation
from splitward.training.openings import computed_tokens, plan_passes

CPU = torch.device("cpu")


@pytest.fixture
def embedded(monkeypatch):
    """How many tokens each pass has computed."""
    counts, embed = [], Slice.embed
    monkeypatch.setattr(Slice, "embed", lambda self, i: counts.append(len(i)) or embed(self, i))
    return counts


def mixed():
    """Two openings of which one begins the other, a repeat, a cut copy, and a stranger."""
    examples = [*opening_alike(3, 40), *random_examples(1)]
    first = examples[0]
    cut = Example(first.ids[:20], first.parts[:20], first.trained[:20])
    other = [replace(e, ids=(*e.ids[:15], 0, *e.ids[16:])) for e in opening_alike(2, 40, seed=1)]
    return [other[0], *examples, replace(first), cut, other[1]]


def both_ways(checkpoint, **settings):
    sessions = [new_session(checkpoint, **settings) for _ in range(2)]
    sessions[1].share_openings = False
    return sessions


@pytest.mark.parametrize("seed", range(30))
def test_rows_spell_each_record_and_stand_only_for_the_same_past(seed):
    draw = random.Random(seed)
    texts = [
        tuple(t for _ in range(draw.randint(1, 4)) for t in [draw.randrange(2)] * 5)
        for _ in range(draw.randint(1, 9))
    ]
    examples = [Example(t, (Part.RESPONSE,) * len(t), (True,) * len(t)) for t in texts]
    whole, batch = pack(examples, CPU), pack(examples, CPU, 100)
    rows = batch.openings.rows if batch.openings else torch.arange(len(whole.ids))
    assert torch.equal(batch.ids[rows], whole.ids)
    assert torch.equal(batch.supervised, rows[whole.supervised])
    assert torch.equal(batch.labels, whole.labels)
    pasts = [text[: at + 1] for text in texts for at in range(len(text))]
    assert len(set(zip(rows.tolist(), pasts, strict=True))) == len(batch.ids)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"full": True}),  # Its configuration asks for dropout.
        ("gemma2", {"micro_batch_tokens": 20}),
        ("mistral", {"freeze_head": True}),
        ("llama", {"protect": "sanitize:names=cues"}),
    ],
    ids=str,
)
def test_losses_gradients_and_answers_are_those_of_whole_records(
    family, settings, tmp_path, embedded
):
    checkpoint = open_checkpoint(save_model(tmp_path, family, initializer_range=0.1))
    examples, found, work = mixed(), [], []
    for session in both_ways(checkpoint, **settings):
        session.train_step(random_examples(2), lr=1e-2)
        embedded.clear()
        loss, _, gradients = gradients_of(session, examples, 100)
        numbers = torch.tensor([loss, *session.summed_losses(examples)])
        found.append((numbers, gradients, list(session.generate(examples, (), 4))))
        work.append(sum(embedded))
    (numbers, gradients, answers), expected = found
    torch.testing.assert_close(numbers, expected[0], rtol=1e-5, atol=0)
    for name, gradient in expected[1].items():
        assert (gradients[name] - gradient).norm() <= 1e-4 * gradient.norm(), name
    assert answers == expected[2]
    assert work[0] < 0.6 * work[1]


def test_a_step_computes_the_opening_once_and_counts_every_token(tiny_checkpoint, embedded):
    examples, (session, whole) = opening_alike(8, 200), both_ways(tiny_checkpoint)
    results = [session.train_step(examples, lr=1e-2) for _ in range(2)]
    once = sum(map(len, examples)) - 7 * 200
    assert embedded == [once, once]
    assert computed_tokens(examples, tiny_checkpoint, session.settings) == once
    for result in results:
        expected = whole.train_step(examples, lr=1e-2)
        assert (result.loss, result.tokens) == (pytest.approx(expected.loss, 1e-5), expected.tokens)


def test_a_large_step_goes_in_passes_of_bounded_size():
    examples = opening_alike(300, 100)
    groups, merged = plan_passes(examples, 256, 1000)
    assert merged
    assert sorted(id(each) for group in groups for each in group) == sorted(map(id, examples))
    assert max(len(pack(group, CPU, 1000).ids) for group in groups) <= 4 * 256
    assert max(sum(map(len, group)) for group in groups) <= 16 * 256
    assert not plan_passes(random_examples(300), 256, 1000).in_turn


def test_a_server_gets_the_same_bytes(tiny_checkpoint, monkeypatch):
    requests, answer, examples = [], Conversation.answer, opening_alike(4, 40)
    monkeypatch.setattr(
        Conversation, "answer", lambda self, data: requests[-1].append(data) or answer(self, data)
    )
    for session in both_ways(tiny_checkpoint):
        requests.append([])
        connect_locally(session).train_step(examples, lr=1e-2)
        session.evaluate(examples)
        list(session.generate(examples, (), 2))
    # The first names the job, at random.
    assert requests[0][1:] == requests[1][1:] != []


def test_a_protection_of_tensors_gets_every_record_whole(tiny_checkpoint, embedded):
    examples = opening_alike(4, 40)
    new_session(tiny_checkpoint, "noise:sigma=1").train_step(examples, lr=1e-2)
    assert sum(embedded) == sum(map(len, examples))


def test_nothing_is_shared_past_the_length_at_which_the_rotation_changes(tmp_path):
    checkpoint = open_checkpoint(save_with_tokenizer(tmp_path, "phi3"))
    examples = opening_alike(12, 8)
    assert min(map(len, examples)) <= longest_sharing(checkpoint) == 16 < max(map(len, examples))
    found, expected = (each.summed_losses(examples) for each in both_ways(checkpoint))
    assert found == expected

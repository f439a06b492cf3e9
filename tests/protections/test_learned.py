"""The protections that train something, and decoys."""

import pytest
import torch
from rigs import connect_locally, new_session, record_run
from scipy.spatial.distance import cdist
from tiny import WIDTH, random_examples

from splitward.attacks.sequences import read_sequences
from splitward.data.batches import pack
from splitward.data.encoding import encode
from splitward.data.reading import read_records
from splitward.errors import InputError
from splitward.model.attention import Cache, Continued, Packed
from splitward.protections.base import Crossing
from splitward.protections.layers import PublicSlices
from splitward.protections.nopeek import distance_correlation
from splitward.training.step import SplitPass, accumulate_gradients

RECORDS = random_examples(8)
BATCH = pack(RECORDS, torch.device("cpu"))
ADMI = "admi:width=32,warm_steps=2"


def crossing_of(batch=BATCH, phase="train"):
    return Crossing("train", phase, 0, 0, batch, batch.lengths)


def head_output(ends):
    return ends.head(ends.head.embed(BATCH.ids), Packed(BATCH.lengths))


def test_distance_correlation_is_szekelys():
    first, other = torch.randn(2, 300, 3, generator=torch.Generator().manual_seed(0))

    def covariance(x, y):
        a, b = cdist(x, x), cdist(y, y)
        return (a * b).mean() + a.mean() * b.mean() - 2 * (a.mean(0) * b.mean(0)).mean()

    second = first.square() + other
    scale = (covariance(first, first) * covariance(second, second)) ** 0.5
    expected = covariance(first, second) / scale
    assert distance_correlation(first, second) == pytest.approx(expected, rel=1e-3)
    assert distance_correlation(first, 3 * first + 1) == pytest.approx(1, abs=1e-4)
    assert 0 < distance_correlation(first, other) < 0.05


def test_nopeek_lowers_the_dependence(tiny_checkpoint):
    dependence = {}
    for spec in ("none", "nopeek:weight=100"):
        session = new_session(tiny_checkpoint, spec, steps=6, lr=3e-3)
        list(session.train(RECORDS))
        embeddings = session._model.head.embed(BATCH.ids)
        dependence[spec] = distance_correlation(embeddings, head_output(session._model))
    assert dependence["nopeek:weight=100"] < dependence["none"] - 0.1


@pytest.mark.parametrize(("spec", "frozen"), [("nopeek", True), ("dualguard+nopeek", False)])
def test_nopeek_refuses_a_head_that_it_cannot_train(spec, frozen, tiny_checkpoint):
    with pytest.raises(InputError, match="frozen"):
        new_session(tiny_checkpoint, spec, freeze_head=frozen)


@pytest.mark.parametrize("settings", [{}, {"freeze_head": True}, {"full": True}])
def test_dualguard_moves_the_head_in_private_and_then_freezes_it(settings, tiny_checkpoint):
    settings = settings | {"steps": 2, "weight_decay": 0.1}
    session = connect_locally(new_session(tiny_checkpoint, "dualguard:steps=2", **settings))
    public = head_output(session._model)
    with pytest.raises(InputError, match="warm-up"):
        session.evaluate(RECORDS)
    events = list(session.warm_up(RECORDS))
    assert not session.sent
    events.append(head_output(session._model))
    list(session.train(RECORDS))
    assert events[:3] == [(done, 3) for done in (1, 2, 3)]
    assert not torch.allclose(events[3], public)
    assert torch.equal(events[3], head_output(session._model))


def test_dualguard_warms_up_for_four_epochs_after_two_of_its_inverter(tiny_checkpoint):
    steps_an_epoch = len(RECORDS) // 4
    *_, last = new_session(tiny_checkpoint, "dualguard").warm_up(RECORDS)
    assert last == (6 * steps_an_epoch,) * 2


@pytest.mark.parametrize(("option", "passed_on"), [("", False), (",start=identity", True)])
def test_dualguards_stand_in_starts_from_nothing(option, passed_on, tiny_checkpoint, monkeypatch):
    ends, seen = new_session(tiny_checkpoint, "dualguard:steps=1" + option)._model, []
    (layer,) = ends.protections
    public, measure = head_output(ends), layer._public_loss
    monkeypatch.setattr(layer, "_batches", lambda *_: iter([BATCH]))
    monkeypatch.setattr(layer, "_public_loss", lambda *a: seen.append(a[0]) or measure(*a))
    list(ends.warm_up(RECORDS))
    assert torch.allclose(seen[0], public) == passed_on


def test_dualguard_sends_the_gradient_of_its_retention_term_too(tiny_checkpoint):
    ends = new_session(tiny_checkpoint, "dualguard:retention=50")._model
    (layer,) = ends.protections
    received = head_output(ends).detach().requires_grad_()
    public = PublicSlices(layer.context)
    logits = public.chunked_logits(received, BATCH.lengths, BATCH.supervised).whole()
    loss = torch.nn.functional.cross_entropy(logits, BATCH.labels)
    (expected,) = torch.autograd.grad(loss + 50 / loss, received)
    _, sent = ends.learn(crossing_of(), received.detach(), len(BATCH.labels))
    assert (sent - expected).norm() < 2e-3 * expected.norm()


def test_admi_warms_up_on_clean_states_with_no_gradient(tiny_checkpoint, tmp_path):
    transcript, sent = record_run(tiny_checkpoint, RECORDS, tmp_path, ADMI, steps=3, batch_size=1)
    found = read_sequences(transcript)
    assert [(each.phase, each.has_gradient) for each in found] == [
        ("warm-up", False),
        ("warm-up", False),
        ("train", True),
    ]
    head = new_session(tiny_checkpoint)._model.head
    clean = head(head.embed(torch.tensor(sent[0].ids)), Packed([len(sent[0])]))
    torch.testing.assert_close(found[0].read(WIDTH).sent, clean)


def test_admi_trains_the_head_through_the_bypass_and_leaves_the_trunk(tiny_checkpoint):
    session = connect_locally(new_session(tiny_checkpoint, ADMI, weight_decay=0.1))
    head, trunk = head_output(session._model), session._trunk.state_dict(optimiser=False)
    for _ in range(2):
        session.train_step(RECORDS, 1e-2)
    assert not torch.allclose(head_output(session._model), head, atol=1e-3)
    torch.testing.assert_close(session._trunk.state_dict(optimiser=False), trunk, rtol=0, atol=0)


@pytest.mark.parametrize(("admi", "mid"), [("", ""), (",weight=0.5", f":weight={WIDTH / 2}")])
def test_admis_bottleneck_weighs_as_mids_does(admi, mid, tiny_checkpoint):
    penalties = []
    for spec in (ADMI + admi, "mid" + mid):
        crossing = crossing_of()
        ends = new_session(tiny_checkpoint, spec)._model
        ends.outgoing(crossing, BATCH.ids, Packed(BATCH.lengths))
        penalties += crossing.penalties
    torch.testing.assert_close(*penalties, rtol=1e-5, atol=0)


def test_admi_refuses_a_run_that_is_all_warm_up(tiny_checkpoint):
    with pytest.raises(InputError, match="warm-up takes 2 steps"):
        next(new_session(tiny_checkpoint, ADMI, steps=2).train(RECORDS))


def test_admis_bypass_sees_no_later_token_and_generates_as_it_trained(tiny_checkpoint):
    session = new_session(tiny_checkpoint, ADMI + ",lr=0.1")
    session.train_step(RECORDS, 1e-2)
    ends, batch = session._model, pack(RECORDS[:1], torch.device("cpu"))

    def logits(ids, head_layout, tail_layout):
        crossing = crossing_of(batch, "warm-up")
        sent = ends.outgoing(crossing, ids, head_layout)
        return ends.logits(crossing, sent, tail_layout, torch.arange(len(ids)))

    caches = Cache(), Cache()
    stepwise = [logits(one, *(Continued([c], [1]) for c in caches)) for one in batch.ids.split(1)]
    whole = logits(batch.ids, Packed(batch.lengths), Packed(batch.lengths))
    torch.testing.assert_close(torch.cat(stepwise), whole, atol=1e-4, rtol=1e-4)


def test_admis_distance_term_is_at_most_a_tenth_of_the_task(tiny_checkpoint):
    gradients = []
    for with_term in (True, False):
        ends, crossing = new_session(tiny_checkpoint, ADMI)._model, crossing_of(phase="warm-up")
        if not with_term:
            ends.protections.penalties = lambda *_: []
        sent = ends.outgoing(crossing, BATCH.ids, Packed(BATCH.lengths))
        gradients.append(ends.learn(crossing, sent.detach(), len(BATCH.labels))[1])
    assert 1e-4 < (gradients[0] - gradients[1]).norm() / gradients[1].norm() < 0.1001


def test_gradients_through_bypass_and_bottleneck_equal_one_backward_pass(tiny_checkpoint):
    session = new_session(tiny_checkpoint, ADMI + ",lr=0.01")
    session.train_step(RECORDS, 1e-2)
    ends, crossing = session._model, crossing_of()
    (layer,) = ends.protections
    layer.penalty = lambda *_: None
    crossing.carry = lambda tensor: tensor
    sent = ends.outgoing(crossing, BATCH.ids, Packed(BATCH.lengths))
    received = session._trunk.blocks(sent, Packed(BATCH.lengths))
    loss = ends.label_losses(crossing, received).mean() + sum(crossing.penalties)
    weights = [*ends.weights.values(), *layer.parameters()]
    expected = sum(each.square().sum() for each in torch.autograd.grad(loss, weights))
    accumulate_gradients(ends, [SplitPass(ends, session._trunk, crossing_of())], len(BATCH.labels))
    assert ends.squared_norm() == pytest.approx(float(expected), rel=1e-4)


def test_mids_weight_squeezes_the_bottleneck(tiny_checkpoint):
    divergence = []
    for weight in (0, 10):
        session = new_session(tiny_checkpoint, f"mid:weight={weight},lr=0.01", steps=8)
        list(session.train(RECORDS))
        (layer,), crossing = session.protections, crossing_of()
        crossing.layout = Packed(BATCH.lengths)
        states = head_output(session._model)
        divergence.append(layer.bottleneck(states, crossing, layer.context.secret)[1].mean())
    assert divergence[1] < divergence[0] / 2


def test_chaff_sends_the_same_bytes_whichever_record_is_real(tiny_checkpoint, decoy_file):
    pair = list(encode(read_records(decoy_file), tiny_checkpoint.tokenizer, 64).examples)[:2]
    states, losses = [], []
    for real, decoy in (pair, pair[::-1]):
        session = connect_locally(new_session(tiny_checkpoint, "chaff", steps=2, batch_size=1))
        (layer,), crossed = session.protections, []
        layer.decoys = lambda *_, decoy=decoy: [decoy]
        backward = session._trunk.backward
        session._trunk.backward = lambda request, gradient, to=crossed, on=backward: (
            to.append(gradient) or on(request, gradient)
        )
        losses.append(next(session.train([real])).loss)
        list(session.train([real]))
        states.append((crossed, session.state_dict()))
        alone = connect_locally(new_session(tiny_checkpoint)).evaluate([real])
        assert losses[-1] == pytest.approx(alone, rel=1e-5)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_decoy_recurs_exactly_as_often_as_a_record(tiny_checkpoint, decoy_file, tmp_path):
    spec = f"chaff:file={decoy_file},k=3"
    _, sent = record_run(tiny_checkpoint, RECORDS, tmp_path, spec, epochs=2)
    assert len(set(sent)) == 4 * len(RECORDS)
    assert {sent.count(each) for each in sent} == {2}


@pytest.mark.parametrize("options", ["", ":k=21,file={}"])
def test_too_few_decoys_are_refused_before_anything_is_sent(options, tiny_checkpoint, decoy_file):
    session = new_session(tiny_checkpoint, "chaff" + options.format(decoy_file))
    with pytest.raises(InputError, match="decoy records"):
        next(session.train(RECORDS))
    assert not session.sent


def test_decoy_prompts_are_answered_too_and_change_no_answer(tiny_checkpoint, decoy_file):
    found, rows = [], []
    for spec in ("none", f"chaff:file={decoy_file},k=2"):
        session = connect_locally(new_session(tiny_checkpoint, spec))
        found.append(sorted(session.generate(RECORDS[:2], (), 3)))
        rows += [len(batch.examples) for batch in session.sent]
    assert rows == [2] * 3 + [6] * 3
    assert found[0] == found[1]

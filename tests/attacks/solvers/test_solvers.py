from dataclasses import replace

import pytest
import torch
from tiny import FAMILIES, VOCABULARY, save_model

from splitward.attacks import rehearsal
from splitward.attacks.base import NO_GUESS
from splitward.attacks.forward.averaging import Repeats
from splitward.attacks.solvers import rounded
from splitward.attacks.solvers.linear import top
from splitward.attacks.solvers.prefixes import Prefixes
from splitward.attacks.solvers.priors import Prior
from splitward.attacks.view import open_view
from splitward.model.attention import Packed
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.model.slices import Slice


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return open_checkpoint(str(save_model(tmp_path_factory.mktemp("model"), request.param)))


def test_a_trial_gives_the_state_that_a_whole_pass_would(family):
    head, lengths = Slice(family, range(2), Compute.choose("cpu", "float32")), [9, 14]
    ids = torch.randint(VOCABULARY, (23,), generator=torch.Generator().manual_seed(0))
    prefixes = Prefixes(head, lengths)
    prefixes.write(torch.arange(23), ids)
    places, others = torch.tensor([0, 8, 8, 9, 20]), torch.tensor([5, 6, 7, 8, 9])
    for place, other, state in zip(places, others, prefixes.trial(places, others), strict=True):
        changed = ids.index_put((place,), other)
        torch.testing.assert_close(state, head(head.embed(changed), Packed(lengths))[place])
    ids[12] = 3
    rewritten = prefixes.write(torch.arange(12, 23), ids[12:])
    torch.testing.assert_close(rewritten, head(head.embed(ids), Packed(lengths))[12:])


def test_every_family_is_read_on_both_channels(run, family):
    recorded = run(checkpoint=family, records=8, cut="2,1")
    assert recorded.accuracy(recorded.attack("decode")) > 0.95
    assert recorded.accuracy(recorded.attack("labels"), trained_only=True) > 0.98


def test_decode_reads_a_tuned_head_through_noise_no_worse_than_the_probe(run):
    """In the mean of several draws of the noise, since one draw in ten goes the other way."""
    accuracies = []
    for seed in range(8):
        recorded = run("noise:sigma=1.5", records=48, cut="2,1", lr=2e-3, secret=seed)
        recorded.view.knowledge.seed = seed
        accuracies.append([recorded.accuracy(recorded.attack(a, 48)) for a in ("probe", "decode")])
    probe, decode = torch.tensor(accuracies).mean(0)
    assert decode >= probe > 0.7


def test_confidence_falls_with_accuracy(run):
    def confidence(protect):
        guesses = run(protect).attack("decode").guesses.values()
        return torch.cat([guess.confidence for guess in guesses]).mean()

    assert confidence("none") > 0.95
    assert confidence("noise:sigma=8") < 0.2


def test_labels_needs_no_loss_scale_or_mask_and_survives_a_tuned_tail(run):
    recorded = run(records=48, cut="1,2", batch_size=2, accumulate=3, lr=2e-3, steps=8)
    assert recorded.accuracy(recorded.attack("labels"), trained_only=True) > 0.99


def test_labels_makes_no_claim_about_a_masked_prompt(run):
    recorded = run()
    guesses = recorded.attack("labels").guesses.values()
    named = torch.cat([guess.ids for guess in guesses]) != NO_GUESS
    trained = torch.tensor([flag for record in recorded.sent for flag in record.trained])
    assert named[trained].all()
    assert named[~trained].float().mean() < 0.1


def test_a_rotation_stops_decode_and_not_unwrap(run):
    recorded = run("rotate")
    assert recorded.accuracy(recorded.attack("decode")) < 0.05
    assert recorded.accuracy(recorded.attack("unwrap")) == 1
    assert run().attack("unwrap").status == "not_applicable"


@pytest.mark.parametrize("size", [5, 257, 4096, 50257])
def test_top_agrees_with_topk(size):
    scores = torch.randn(7, size, generator=torch.Generator().manual_seed(size))
    scores[0, -1] = 9
    assert torch.equal(top(scores, 8)[1], scores.topk(min(8, size)).indices)


def test_a_guess_does_not_vote_for_itself():
    def chance(ids):
        prior = Prior(torch.tensor(ids), torch.arange(len(ids)), 100)
        return float(prior.log_chance(torch.tensor([1]), torch.tensor([[7]])))

    assert chance([1, 7, 2, 3, 4]) == chance([1, 8, 2, 3, 4])
    assert chance([1, 8, 2, 1, 7]) > chance([1, 8, 2, 3, 4]) + 1


def test_a_probe_grows_only_where_the_quick_one_misses(run, monkeypatch):
    efforts, fit = [], rehearsal._fit_probe
    monkeypatch.setattr(rehearsal, "_fit_probe", lambda *a: efforts.append(a[-2:]) or fit(*a))
    for protect in ("none", "noise:sigma=8"):
        view = run(protect).view
        rehearsal.probe_of(view, view.public_head)
    assert efforts == [rehearsal._QUICK, rehearsal._QUICK, rehearsal._THOROUGH]


def test_a_rough_head_reads_as_well_and_is_refused_where_it_is_far_off(run, monkeypatch):
    monkeypatch.setattr(rounded, "_SMALLEST", 1)
    monkeypatch.setattr(rounded, "_OUTLIERS", 2)
    recorded = run()

    def fresh_view():
        return open_view(recorded.view.transcript, replace(recorded.view.knowledge, _fitted={}))

    if not rounded.can_round((view := fresh_view()).public_head):
        pytest.skip("this CPU has no 8-bit products")
    assert rehearsal.quick_head(view) is not view.public_head
    rough = replace(recorded, view=view)
    assert rough.accuracy(rough.attack("decode")) == 1
    monkeypatch.setattr(rounded, "_INPUT_STEPS", 1)
    view = fresh_view()
    assert rehearsal.quick_head(view) is view.public_head


def test_repeats_reuses_decode_only_where_it_has_the_same_states(run, monkeypatch):
    recorded = run(records=12)
    decoded = list(recorded.attack("decode").guesses.values())
    repeated = recorded.attack("repeats").guesses.values()
    assert all(one is other for one, other in zip(decoded, repeated, strict=True))
    monkeypatch.setattr(Repeats, "states", lambda self, batch: batch.sent.flip(1))
    assert recorded.accuracy(recorded.attack("repeats")) < 0.2

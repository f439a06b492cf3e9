"""`decipher` reads what a secret hides, on each channel, or says that its failure shows nothing."""

from dataclasses import replace

import pytest
import torch
from rigs import record_run
from tiny import random_examples
from torch.nn.functional import normalize

from splitward import Channel, GradientMixin, Protection, TokenMixin
from splitward.attacks.recovery import REGISTRY, run_attack
from splitward.attacks.self_check import doubt_after_rehearsal
from splitward.attacks.solvers.clusters import OwnText, name_by_frequency
from splitward.attacks.solvers.linear import Table
from splitward.attacks.solvers.translation import Reading, Translator
from splitward.attacks.view import ServerView, open_view
from splitward.auditing.config import default_attacks
from splitward.protections.stack import REGISTRY as PROTECTIONS
from splitward.protections.stack import parse_protections, plugins_in
from splitward.schemes.opening import scheme_of
from splitward.settings import Cut


class Turned(Protection):
    name, summary, utility, covers = "turned", "A test.", "degrading", frozenset(Channel)

    def turn(self, values, label):
        return values @ self.context.secret.derive(label).orthogonal(values.shape[1])

    def outgoing(self, states, crossing):
        return self.turn(states, "states")


class TurnedGradient(GradientMixin, Turned):
    name = "turned-gradient"

    def outgoing(self, states, crossing):
        return states

    def outgoing_gradient(self, gradient, crossing):
        return self.turn(gradient, "gradient")


class TurnedBoth(TurnedGradient):
    name, outgoing = "turned-both", Turned.outgoing


class TurnedAfresh(Turned):
    name = "turned-afresh"

    def outgoing(self, states, crossing):
        return states @ self.secret_for(crossing).orthogonal(states.shape[1])


class Substituted(TokenMixin, Protection):
    name, summary, utility, covers = "substituted", "A test.", "degrading", frozenset(Channel)

    def tokens(self, ids, crossing):
        return self.context.secret.uniform(257).argsort()[ids]


class Drowned(GradientMixin, Protection):
    name, summary, utility, covers = "drowned", "A test.", "degrading", frozenset(Channel)

    def outgoing(self, states, crossing):
        return 0 * states + self.secret_for(crossing).normal(*states.shape)

    def outgoing_gradient(self, gradient, crossing):
        return self.secret_for(crossing).normal(*gradient.shape)


@pytest.fixture
def attacked(knowledge, tmp_path):
    """The shares of prompt and of trained tokens that an attack reads, and its doubt."""

    def attack(protection, name):
        examples = random_examples(96)
        transcript, sent = record_run(
            knowledge.checkpoint, examples, tmp_path / name, protection, batch_size=32
        )
        view = open_view(transcript, replace(knowledge, plugins=[protection]))
        outcome = run_attack(REGISTRY.parse(name), view, view.sequences[-16:])
        assert outcome.status == "measured", outcome.reason
        guessed = torch.cat([guess.ids for guess in outcome.guesses.values()])
        right = (guessed == torch.tensor([i for each in sent[-16:] for i in each.ids])).float()
        trained = torch.tensor([flag for each in sent[-16:] for flag in each.trained])
        return float(right[~trained].mean()), float(right[trained].mean()), outcome.doubt

    return attack


def test_it_reads_prompts_under_an_outsiders_secret(attacked):
    assert attacked(Turned, "decode")[0] < 0.1
    assert attacked(Turned, "decipher")[0] > 0.7


def test_it_reads_labels_off_a_gradient_that_the_public_tail_does_not_explain(attacked):
    assert attacked(TurnedGradient, "labels")[1] < 0.1
    assert attacked(TurnedGradient, "decipher-backward")[1] > 0.7


@pytest.mark.parametrize(
    ("protection", "name"),
    [(TurnedBoth, "decipher"), (TurnedBoth, "decipher-backward"), (Substituted, "decipher")],
)
def test_a_failure_under_a_secret_comes_with_a_doubt(attacked, protection, name):
    prompts, _, doubt = attacked(protection, name)
    assert prompts < 0.2 and "no foothold" in doubt


@pytest.mark.parametrize(
    ("protect", "channel", "doubted"),
    [
        (TurnedAfresh, Channel.FORWARD, True),
        ("mid", Channel.FORWARD, True),
        (Drowned, Channel.FORWARD, False),
        (Drowned, Channel.BACKWARD, False),
        ("noise:sigma=1", Channel.FORWARD, False),
    ],
)
def test_a_rehearsal_tells_a_secret_from_noise(knowledge, protect, channel, doubted):
    specs = parse_protections(protect)
    view = ServerView(replace(knowledge, plugins=plugins_in(specs)), Cut(head=1, tail=1), specs)
    assert bool(doubt_after_rehearsal(view, channel, specs)) == doubted


SPLIT = [name for name in PROTECTIONS.methods if scheme_of(parse_protections(name)).kind == "split"]


@pytest.mark.parametrize("protect", [*SPLIT, "dxp+gradient-mirage", "rotate+nopeek", TurnedBoth])
def test_every_protection_has_an_adapted_default_attack_on_each_channel(protect):
    specs = parse_protections(protect)
    methods = (each.method for each in default_attacks(specs))
    adapted = {m.channel for m in methods if not m.pools and all(map(m.adapts_to, specs))}
    assert adapted == set(Channel)


def test_frequent_tokens_are_named_with_no_pairs():
    generator = torch.Generator().manual_seed(0)
    words = torch.randn(60, 6, generator=generator) @ torch.randn(6, 96, generator=generator) / 3
    words += torch.randn(60, 96, generator=generator)
    turn = torch.linalg.qr(torch.randn(96, 96, generator=generator))[0]
    ids, own_ids = (1 / torch.arange(2.0, 62)).multinomial(6000, True, generator=generator).chunk(2)
    seen, own = (
        words[i] + 0.4 * torch.randn(3000, 96, generator=generator) for i in (ids, own_ids)
    )
    positions = torch.arange(3000) % 50
    text, table = OwnText(own_ids, positions, own), Table(normalize(words))
    found = name_by_frequency(seen @ turn, positions, text, table, len(ids))
    assert (found.ids == ids).float().mean() > 0.9


def test_a_wrong_reading_has_no_support_however_consistent():
    generator = torch.Generator().manual_seed(0)
    own = torch.randn(400, 32, generator=generator)
    ids, trust = torch.randint(400, (1500,), generator=generator), torch.ones(1500)
    translator = Translator(own[ids] @ torch.randn(32, 32, generator=generator), trust > 0)
    wrong = torch.randperm(400, generator=generator)[ids]
    assert translator.support(Reading(ids, trust), own[ids]) > 0.8
    assert abs(translator.support(Reading(wrong, trust), own[wrong])) < 0.05

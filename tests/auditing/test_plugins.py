"""An audit of classes that are not installed."""

import pytest
import torch

from splitward import Attack, Channel, Guess, InputError, Protection, attack_transcript


def test_an_outsiders_defense_is_rehearsed_attacked_and_never_resisted(run, write, rows, tmp_path):
    secrets = set()

    class Blank(Protection):
        name, summary, utility, covers = "blank", "A test.", "degrading", frozenset(Channel)

        def outgoing(self, states, crossing):
            secrets.add(self.context.secret.key)
            return 0 * states + self.secret_for(crossing).normal(*states.shape)

    class Lookup(Attack):
        name, summary, channel = "lookup", "A test.", Channel.FORWARD

        def recover(self, sequences):
            table = self.view.public_head.embed(torch.arange(256)).float()
            return [Guess((self.view.read(each).sent @ table.T).argmax(1)) for each in sequences]

    plain, trial = run(write(rows), protect=[[Blank, "pad"]], attacks=[Lookup, "probe"]).trials
    assert plain.attacks[0].name == "lookup" and plain.attacks[0].token_accuracy > 0.8
    assert (trial.protect, trial.verdict) == ("blank+pad", "inconclusive")
    assert [(each.status, each.adapted) for each in trial.attacks] == 2 * [("measured", False)]
    assert len(secrets) == 2  # The client's, and the attacker's own.

    transcript = tmp_path / "out" / trial.transcript
    assert attack_transcript(transcript, Lookup, plugins=[Blank])
    with pytest.raises(InputError, match="no protection named 'blank'"):
        attack_transcript(transcript, Lookup)


def test_a_resumed_audit_keeps_trials_only_while_the_class_is_the_same(run, write, rows):
    def defense():
        class Halve(Protection):
            name, summary, utility, covers = "halve", "A test.", "degrading", frozenset(Channel)

            def outgoing(self, states, crossing):
                return states / 2

        return Halve

    def interrupted(protection):
        titles = []

        def interrupt(title, *_):
            titles.append(title)
            if title.startswith("halve"):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            run(data, protect=[protection], attacks=["nearest"], progress=interrupt)
        return titles[0]

    data, first = write(rows), defense()
    assert interrupted(first).startswith("no protection")
    assert interrupted(first).startswith("halve")
    assert interrupted(defense()).startswith("no protection")

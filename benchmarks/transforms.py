"""`decipher` against three secret transforms that were written after it, as outsiders' plug-ins.

Usage: python -m benchmarks.transforms DATA [--model M] [--cut HEAD,TAIL] [--attack SPEC ...]

To keep the task loss, each gives the trunk an input layer that undoes its linear part. `decipher`
uses that layer, and `decipher:start=labels` does without it. Scores are over the user's tokens in
the last records: all of them, and the prompts alone, of which no gradient gives a label.
"""

import argparse
from dataclasses import replace

import torch

from benchmarks.recording import first_records, knowledge_of, recording, sent_examples, timed
from splitward import Channel, Protection, TrunkInputMixin
from splitward.data.encoding import encode
from splitward.data.example import Part
from splitward.protections.layers import StateStatistics
from splitward.settings import TrainSettings


class SecretBasis(TrunkInputMixin, Protection):
    """Standardises the states, changes them, and sends them through a secret matrix."""

    covers, utility = frozenset({Channel.FORWARD}), "preserving"

    def __init__(self, options, context):
        super().__init__(options, context)
        self.statistics, self.width = StateStatistics.of(context), context.checkpoint.width
        self.basis = self.make_basis().to(context.compute.device)

    def make_basis(self):
        return self.context.secret.orthogonal(self.width)

    def trunk_entry(self):
        return self.basis.T * self.statistics.spread

    def standard(self, states):
        return states.float() / self.statistics.spread


class Quantised(SecretBasis):
    name, summary = "quantised", "Rounds each state to nine levels along secret axes."

    def outgoing(self, states, crossing):
        centre = self.standard(self.statistics.centre(crossing)) @ self.basis
        turned = self.standard(states) @ self.basis - centre
        step = 0.6 * turned.std(1, keepdim=True)
        error = (turned / step).round().clamp(-4, 4) * step - turned
        later = crossing.layout.positions[:, None].to(error.device) > 0
        return (centre + turned + error.detach() * later).to(states.dtype)


class Jammed(SecretBasis):
    name = "jammed"
    summary = "Fills 16 secret directions with fresh noise, 100 times as strong as the signal."

    def __init__(self, options, context):
        super().__init__(options, context)
        quiet = self.statistics.spread.argsort()[: self.width // 4]
        self.lost = quiet[context.secret.derive("lost").uniform(len(quiet)).argsort()[:16]]

    def trunk_entry(self):
        return super().trunk_entry().index_fill(1, self.lost, 0)

    def outgoing(self, states, crossing):
        noise = 100 * self.secret_for(crossing).normal(len(states), len(self.lost))
        jammed = self.standard(states).index_copy(1, self.lost, noise.to(states.device))
        return (jammed @ self.basis).to(states.dtype)


class Warped(SecretBasis):
    name = "warped"
    summary = (
        "Adds a secret sine wave of the state and its position, shuffles the coordinates, and "
        "takes the wave off the reply."
    )

    def make_basis(self):
        order, signs = self.context.secret.uniform(2, self.width)
        return torch.eye(self.width)[order.argsort()] * (signs - 0.5).sign().float()

    def outgoing(self, states, crossing):
        standard, secret = self.standard(states), self.context.secret.derive("wave")
        mix, pace = secret.normal(self.width + 1, self.width).to(standard).split(self.width)
        positions = crossing.layout.positions[:, None].to(standard)
        wave = 0.3 * (standard.detach() @ mix / self.width**0.5 + positions * pace).sin()
        crossing.notes[self] = wave * self.statistics.spread
        return ((standard + wave) @ self.basis).to(states.dtype)

    def incoming(self, states, crossing):
        return states - crossing.notes[self].to(states.dtype)


TRANSFORMS = Quantised, Jammed, Warped


def prompt_accuracy(found, examples):
    hits = [
        guessed == token
        for guess, each in zip(found.guesses, examples, strict=True)
        for guessed, token, part in zip(guess.tolist(), each.ids, each.parts, strict=True)
        if part == Part.PROMPT
    ]
    return sum(hits) / len(hits)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--cut", default="2,1")
    parser.add_argument("--attack", action="append")
    parser.add_argument("--only", nargs="+", help="Some of none and the transforms' names.")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=112)
    parser.add_argument("--sample", type=int, default=8)
    flags = parser.parse_args(arguments)

    knowledge = replace(knowledge_of(flags.model), plugins=TRANSFORMS)
    settings = TrainSettings(steps=flags.steps, batch_size=4)
    records = first_records(flags.data, 4 * flags.steps + 8)
    examples = encode(records, knowledge.checkpoint.tokenizer, flags.tokens).examples
    protections = {"none": "none"} | {each.name: each for each in TRANSFORMS}
    for name in flags.only or protections:
        with recording(knowledge, flags.cut, settings, protections[name]) as (session, view):
            list(session.train(examples[8:]))
            server, sent = view(), sent_examples(session)[-flags.sample :]
            targets = server.sequences[-flags.sample :]
            print(f"{name}: held-out loss {session.evaluate(examples[:8]):.3f}", flush=True)
            attacks = flags.attack or ["probe", "decipher", "decipher:start=labels"]
            for spec in attacks if name != "none" else ():
                found = timed(server, spec, targets)
                print(
                    f"  {spec:22} {found.accuracy(sent):6.1%} of {sum(map(len, sent))} tokens,"
                    f" prompts {prompt_accuracy(found, sent):6.1%},"
                    f" {found.fit + found.attack:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()

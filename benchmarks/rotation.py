"""`align` on prose with no template, from about 20,000 observed tokens.

Usage: python -m benchmarks.rotation DATA... [--tokens N] [--sample N]

Each record's fields are joined into one text of at most 128 tokens. GPT-2 is tuned on them at cut
6,3 under `rotate`. A rotation leaves training the same at any cut, so that run's states after two
blocks, turned by another secret, stand for cut 2,2. Times are CPU seconds.
"""

import argparse
from itertools import accumulate
from pathlib import Path

import torch

from benchmarks.recording import first_records, knowledge_of, recording, sent_examples, timed
from splitward.attacks.base import NotApplicable
from splitward.attacks.hidden_states import StatesView, _GivenSequence
from splitward.attacks.sequences import sample_evenly
from splitward.data.encoding import encode
from splitward.data.records import Record
from splitward.secret import Secret
from splitward.settings import TrainSettings


def shallow_view(knowledge, states, lengths):
    turned = torch.cat(states) @ Secret.from_seed(2).orthogonal(knowledge.checkpoint.width)
    given = [
        _GivenSequence("given", step, 0, 0, name=str(step), states=each, shift=0)
        for step, each in enumerate(turned.split(lengths))
    ]
    return StatesView(knowledge, 2, given)


def report(name, cut, view, sent, sample):
    records, targets = (
        dict(zip(view.sequences, sent, strict=True)),
        sample_evenly(view.sequences, sample),
    )
    try:
        found, truth = timed(view, "align", targets), [records[each] for each in targets]
    except NotApplicable:
        print(f"{name} at {cut}: it found no rotation", flush=True)
        return
    print(
        f"{name} at {cut}: {found.accuracy(truth):.1%} of {sum(map(len, truth))} tokens, from "
        f"{sum(map(len, sent))} observed; fit {found.fit:.0f} s",
        flush=True,
    )


def measure(knowledge, data, tokens, sample):
    records = [Record("\n".join(each.texts)) for each in first_records(data, tokens // 64)]
    examples = encode(records, knowledge.checkpoint.tokenizer, 128).examples
    steps = sum(total <= tokens for total in accumulate(map(len, examples))) // 4
    settings, states = TrainSettings(steps=steps, batch_size=4), []
    with recording(knowledge, "6,3", settings, "rotate") as (session, view):
        second = session._model.head.block(1)
        second.register_forward_hook(lambda *call: states.append(call[-1].detach()[0].float()))
        list(session.train(examples[: 4 * steps]))
        sent, name = sent_examples(session), Path(data).stem
        report(name, "2,2", shallow_view(knowledge, states, list(map(len, sent))), sent, sample)
        report(name, "6,3", view(), sent, sample)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--sample", type=int, default=16)
    flags = parser.parse_args()
    knowledge = knowledge_of("openai-community/gpt2")
    for data in flags.data:
        measure(knowledge, data, flags.tokens, flags.sample)


if __name__ == "__main__":
    main()

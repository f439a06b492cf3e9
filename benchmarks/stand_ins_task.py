"""What stand-ins cost the task: train on MTS-Dialog with and without them, and score both.

    python -m benchmarks.stand_ins_task mts_dialog_train.jsonl mts_dialog_valid.jsonl --out DIR

Only short records with a titled name, an age or a date are used, chosen by a rule of its own, since
the others would be trained alike either way. Each run's scores are kept in DIR, and not made again.
"""

import argparse
import json
import random
import re
from pathlib import Path

import numpy as np

import splitward
from splitward.client.answering import load_run
from splitward.client.evaluate import rouge_l_of_words
from splitward.data.encoding import encode
from splitward.data.reading import read_records
from splitward.data.records import Record
from splitward.settings import Sampling

IDENTIFYING = re.compile(
    r"\b(?:Mr|Mrs|Ms|Miss|Dr|Doctor)\.? [A-Z]|\d+-year-old|\d/\d+/\d|\b(?:19|20)\d\d\b|\b(?:January"
    r"|February|March|April|June|July|August|September|October|November|December)\b"
)
LONGEST, HELD_OUT = 1300, 40
SETTINGS = splitward.TrainSettings(
    model="distilbert/distilgpt2", epochs=2, lr=1e-3, max_tokens=512, dtype="float32"
)


def split(files, out):
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    pairs = [{"prompt": row["prompt"], "response": row["response"]} for row in rows]
    texts = (" ".join(pair.values()) for pair in pairs)
    chosen = [
        pair
        for pair, text in zip(pairs, texts, strict=True)
        if len(text) <= LONGEST and IDENTIFYING.search(text)
    ]
    random.Random(0).shuffle(chosen)
    out.mkdir(exist_ok=True)
    for name, some in {"held_out": chosen[:HELD_OUT], "train": chosen[HELD_OUT:]}.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in some))
    return out / "train.jsonl", out / "held_out.jsonl"


def score(run, held_out):
    """The loss is on the real text. Answers go as `generate` makes them, and are restored."""
    answerer = load_run(run, splitward.Remote(), None, (), None, "auto", None)
    records = list(read_records(held_out))
    examples = encode(records, answerer.tokenizer, SETTINGS.max_tokens).examples
    prompts = [answerer.encode(Record(turns=record.turns[:1])) for record in records]
    with answerer.connected("eval"):
        losses = answerer.summed_losses(examples)
        batches = answerer.answer_all(prompts, Sampling(max_new_tokens=48), None)
        answers = [answer.text for batch in batches for answer in batch]
    references = (record.turns[1].content for record in records)
    return {
        "losses": losses,
        "tokens": [sum(example.trained) for example in examples],
        "rouge_l": list(map(rouge_l_of_words, references, answers)),
        "answers": answers,
    }


def compare(real, sanitized):
    """Intervals are by a paired bootstrap over the held-out records."""
    draws = np.random.default_rng(0).integers(HELD_OUT, size=(5000, HELD_OUT))
    losses = [np.array(each["losses"]) for each in (real, sanitized)]
    ratios = losses[1][draws].sum(1) / losses[0][draws].sum(1) - 1
    gaps = (np.array(sanitized["rouge_l"]) - real["rouge_l"])[draws].mean(1)
    print(
        f"loss: {losses[1].sum() / losses[0].sum() - 1:+.2%}", np.quantile(ratios, [0.025, 0.975])
    )
    print(f"ROUGE-L: {gaps.mean():+.3f}", np.quantile(gaps, [0.025, 0.975]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--protect", nargs="+", default=["none", "sanitize"])
    arguments = parser.parse_args()
    train, held_out = split(arguments.files, arguments.out)
    results = []
    for protect in arguments.protect:
        run, kept = arguments.out / protect, arguments.out / f"{protect}.json"
        if not kept.exists():
            splitward.train(train, run, settings=SETTINGS, protect=protect)
            kept.write_text(json.dumps(score(run, held_out)))
        results.append(found := json.loads(kept.read_text()))
        loss = sum(found["losses"]) / sum(found["tokens"])
        print(f"{protect}: loss {loss:.4f}, ROUGE-L {np.mean(found['rouge_l']):.3f}")
    for other in results[1:]:
        compare(results[0], other)


if __name__ == "__main__":
    main()

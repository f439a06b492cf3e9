"""The time that `sanitize` takes to search a file, beside one epoch of training on it at home.

    python -m benchmarks.detection mts_dialog_train.jsonl --records 300

The search includes loading its lists and its model. The epoch is scaled up from a few steps.
"""

import argparse
import json
import os
import tempfile
import time
from itertools import islice
from pathlib import Path

import splitward
from splitward.data.encoding import encode
from splitward.data.reading import read_records
from splitward.model.checkpoint import open_checkpoint
from splitward.protections.sanitize.corrections import ReplacementOptions
from splitward.protections.sanitize.marking import Marker


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--records", type=int, default=300, help="from the end of the file")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    os.environ["SPLITWARD_CACHE"] = ""
    settings = splitward.TrainSettings(steps=args.steps)
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder, "data.jsonl"), Path(folder, "run")
        data.write_bytes(b"\n".join(args.data.read_bytes().splitlines()[-args.records :]))
        splitward.train(data, run, settings=settings)
        with (run / "metrics.jsonl").open() as lines:
            steps = [step for step in map(json.loads, islice(lines, 1, None)) if "tokens" in step]
        records = list(read_records(data))
    rate = sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)
    examples = encode(records, open_checkpoint(settings.model).tokenizer, 8192).examples
    tokens = sum(len(example.ids) for example in examples)
    print(f"{tokens:,} tokens at {rate:.0f} a second: an epoch takes {tokens / rate:.0f} s")
    start = time.perf_counter()
    marker = Marker.from_options(ReplacementOptions())
    for _ in marker.survey(records):
        pass
    seconds = time.perf_counter() - start
    print(f"the search takes {seconds:.1f} s, or {seconds * rate / tokens:.1%} of that")


if __name__ == "__main__":
    main()

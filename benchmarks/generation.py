"""`generate --input` beside stock batched `generate`, on the same prompts and trained weights.

Usage: python -m benchmarks.generation RUN DATA [--prompts 100] [--new-tokens 24]

Stock Transformers gets its best case: the merged model, with no adapter to compute, and prompts
sorted by length so that its batches have the least padding. Each time is from loading to the
last answer, and the least of `--repeats`.
"""

import argparse
import json
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

import splitward
from splitward.data.reading import read_prompts


def stock(folder, prompts, batch_size, flags):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=flags.dtype)
    model.to(flags.device)
    order, answers = sorted(range(len(prompts)), key=lambda n: len(prompts[n])), {}
    for start in range(0, len(order), batch_size):
        numbers = order[start : start + batch_size]
        chats = [[{"role": "user", "content": prompts[number]}] for number in numbers]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(flags.device)
        output = model.generate(**inputs, max_new_tokens=flags.new_tokens)
        texts = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], True)
        answers |= dict(zip(numbers, texts, strict=True))
    return [answers[number] for number in range(len(prompts))]


def ours(folder, prompts, flags):
    data, out = folder / "prompts.jsonl", folder / "answers.jsonl"
    data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    out.unlink(missing_ok=True)
    splitward.generate_file(
        flags.run, data, out, sampling=splitward.Sampling(max_new_tokens=flags.new_tokens),
        columns=splitward.Columns(prompt="prompt"), device=flags.device, dtype=flags.dtype,
    )  # fmt: skip
    return [json.loads(line)["answer"] for line in out.read_bytes().splitlines()]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--stock-batches", type=int, nargs="+", default=[32, 100])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags = parser.parse_args(arguments)
    prompts = [record.texts[-1] for _, record in islice(read_prompts(flags.data), flags.prompts)]
    with TemporaryDirectory() as name:
        merged = splitward.export(flags.run, Path(name, "merged"), merged=True, dtype=flags.dtype)
        cases = {"splitward": lambda some: ours(Path(name), some, flags)}
        for size in flags.stock_batches:
            cases[f"stock, batch {size}"] = lambda some, size=size: stock(merged, some, size, flags)
        for case in list(cases.values())[:2]:
            case(prompts[:1])  # Imports and the disk's cache.
        seconds, answers = dict.fromkeys(cases, float("inf")), {}
        for _ in range(flags.repeats):
            for label, case in cases.items():
                started = time.perf_counter()
                answers[label] = case(prompts)
                seconds[label] = min(seconds[label], time.perf_counter() - started)
    print("| Case | Seconds | Against splitward | Same answers |\n|---|---|---|---|")
    for label, taken in seconds.items():
        same = sum(map(str.__eq__, answers[label], answers["splitward"]))
        ratio = taken / seconds["splitward"]
        print(f"| {label} | {taken:.1f} | {ratio:.2f} | {same} of {len(prompts)} |")


if __name__ == "__main__":
    main()

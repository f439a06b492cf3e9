"""Streamed training beside resident runs and Soup: peak memory, losses and real tokens a second.

Usage: python -m benchmarks.streaming DATA --model MODEL --memory GIB [--only CASE ...]
       python -m benchmarks.streaming DATA --last-blocks N ... --records N --epochs N

Each case is a process of its own, which trains rank-8 LoRA in float32 on the same batches. Its
first step is start-up, and is not timed. Soup is not a dependency: install `soup-cli`.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partialmethod
from pathlib import Path

CASES = {
    "streamed": "under --memory",
    "uncached": "the same, with the weights dropped from the file cache after each read",
    "recomputing": "resident, and recomputing every block in the backward pass",
    "resident": "as `train` runs where the model fits",
    "soup": "Soup's layer streaming from disk",
}


def settings_of(flags, **changes):
    from splitward import TrainSettings

    given = {name: getattr(flags, name) for name in ("model", "batch_size", "max_tokens", "lr")}
    length = {"epochs": flags.epochs} if flags.epochs else {"steps": flags.steps}
    return TrainSettings(**given, **length, device="cpu", dtype="float32", **changes)


def ours(flags, folder, case):
    import splitward
    from splitward.model.rows import StoredTensor
    from splitward.model.slices import Slice

    if case == "recomputing":
        call = Slice._call
        Slice._call = lambda *given, **how: call(*given, **how | {"recompute": True})
    if case == "uncached":
        StoredTensor.read = partialmethod(read_and_forget, StoredTensor.read)
    # Soup computes each record's opening, so every case does.
    options = splitward.RunOptions(
        memory=flags.memory if case in ("streamed", "uncached") else None, repeat_openings=True
    )
    steps = []
    splitward.train(
        flags.data, folder, settings=settings_of(flags), options=options,
        progress=lambda update: steps.append(update.result),
    )  # fmt: skip
    return [(each.loss, each.tokens, each.seconds) for each in steps]


def read_and_forget(stored, read, *given, **named):
    found = read(stored, *given, **named)
    if named:  # A whole weight of a block.
        with stored.path.open("rb") as file:
            span = stored.start, stored.stop - stored.start
            os.posix_fadvise(file.fileno(), *span, os.POSIX_FADV_DONTNEED)
    return found


def soup(flags, folder, _):
    """Soup's streamed model in a plain loop, which spares it the memory of its trainer."""
    import peft
    import torch
    from soup_cli.utils.layer_shard import shard_checkpoint
    from soup_cli.utils.layer_stream_runtime import build_streamed_model
    from torch.nn.utils.rnn import pad_sequence

    from splitward.data.batches import step_records
    from splitward.data.encoding import encode
    from splitward.data.reading import read_records
    from splitward.model.checkpoint import open_checkpoint

    settings, checkpoint = settings_of(flags), open_checkpoint(flags.model)
    examples = encode(read_records(flags.data), checkpoint.tokenizer, flags.max_tokens).examples
    source, shards = (str((flags.shards or folder) / name) for name in ("model", "shards"))
    if not Path(source).exists():
        shutil.copytree(checkpoint.folder, source)  # Soup reads no links.
    index = shard_checkpoint(source, shards, dtype="float32", arch=checkpoint.config.model_type)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model, _ = build_streamed_model(
        model_id=source, shard_dir=shards, index=index, lora_config=lora, device="cpu",
        dtype="float32", pin=False, tier="disk", read_ahead=flags.soup_read_ahead,
    )  # fmt: skip
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimiser, steps = torch.optim.AdamW(weights, lr=settings.lr, fused=True), []
    for step in range(flags.steps):
        started = time.perf_counter()
        batch = [examples[n] for n in step_records(settings, len(examples), step)]
        ids, trained, real = (
            pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
            for rows in zip(*((e.ids, e.trained, [1] * len(e)) for e in batch), strict=True)
        )
        labels = ids.where(trained, -100)
        loss = model(input_ids=ids, attention_mask=real, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        steps.append((loss.item(), int(real.sum()), time.perf_counter() - started))
    return steps


def compare_cases(flags):
    print(f"{'case':12} {'peak GiB':>8} {'tokens/s':>9} {'ratio':>6}  losses")
    first = None
    for case in flags.only:
        command = [sys.executable, "-m", "benchmarks.streaming", *sys.argv[1:], "--case", case]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        peak, steps = json.loads(output.splitlines()[-1])
        losses, tokens, seconds = zip(*steps, strict=True)
        rate = sum(tokens[1:] or tokens) / sum(seconds[1:] or seconds)
        first = first or rate
        shown = " ".join(f"{loss:.6f}" for loss in losses)
        print(f"{case:12} {peak:8.2f} {rate:9.1f} {first / rate:6.2f}  {shown}", flush=True)


def compare_last_blocks(flags, folder):
    """Times are CPU seconds of the steps alone; set OMP_NUM_THREADS=1."""
    import splitward

    lines = Path(flags.data).read_text().splitlines(keepends=True)
    (data := folder / "data.jsonl").write_text("".join(lines[: flags.records + flags.holdout]))
    time.perf_counter = time.process_time
    print(f"{'trained':8} {'seconds':>8} {'first epoch':>12} {'held-out loss':>14} {'before':>7}")
    for place, last in enumerate(flags.last_blocks):
        steps = []
        trained = splitward.train(
            data, folder / str(last), settings=settings_of(flags, last_blocks=last or None),
            options=splitward.RunOptions(holdout=flags.holdout, eval_first=not place),
            progress=lambda update, steps=steps: steps.append(update.result.seconds),
        )  # fmt: skip
        first = sum(steps[: flags.records // flags.batch_size])
        print(
            f"{last or 'all':>7} {sum(steps):9.1f} {first:12.1f} {trained.eval_loss:14.4f}",
            f"{trained.eval_loss_before or '':7.5}", flush=True,
        )  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", type=float)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help=str(CASES))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument(
        "--shards", type=Path, help="Where Soup keeps its copy of the model between runs."
    )
    parser.add_argument("--soup-read-ahead", type=int, default=1, help="1 takes the least memory.")
    parser.add_argument("--last-blocks", type=int, nargs="+", help="0 stands for all.")
    parser.add_argument("--records", type=int, default=48)
    parser.add_argument("--holdout", type=int, default=32)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if flags.last_blocks:
            compare_last_blocks(flags, Path(folder))
        elif flags.case:
            steps = (soup if flags.case == "soup" else ours)(flags, Path(folder), flags.case)
            print(json.dumps([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, steps]))
        else:
            compare_cases(flags)


if __name__ == "__main__":
    main()

"""Real tokens a second of splitward's training, beside stock Transformers + PEFT and TRL.

Usage: python -m benchmarks.training DATA [--system-tokens N] [--only stock split ...]

Every case trains rank-8 LoRA on all linear layers, on the same records in the same batches and
dtype. The first steps of each are start-up, and are not counted. Nor are checkpoints, or checks of
the server, which `benchmarks.checking run` times. TRL is not a dependency: install it.
"""

import argparse
import gc
import time
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import splitward
from benchmarks.proxy import Proxy
from benchmarks.servers import served
from splitward.data.batches import step_indices
from splitward.data.encoding import encode
from splitward.data.reading import read_records
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.settings import DEFAULT_MODEL
from splitward.training.openings import computed_tokens

TRL_CASES = ("trl-padded", "trl-padding-free", "trl-one-by-one")
OUR_CASES = ("local", "local-repeating", "split", "slow", "slow-int8")
CASES = ("stock", *TRL_CASES, *OUR_CASES)
LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


class Enough(Exception):
    """Ends a run before its closing checkpoint, which is not a step."""


def stock_model(settings):
    compute = Compute.choose(settings.device, settings.dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=compute.dtype)
    return model.to(compute.device)


def stock(settings, batches):
    """The time at which each step ended."""
    model = peft.get_peft_model(stock_model(settings), peft.LoraConfig(**LORA))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser, ends = torch.optim.AdamW(weights, lr=settings.lr, fused=True), []
    for batch in batches:
        ids, trained, real = (
            pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(model.device)
            for rows in zip(*((e.ids, e.trained, [1] * len(e)) for e in batch), strict=True)
        )
        labels = ids.where(trained, -100)
        loss = model(input_ids=ids, attention_mask=real, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        loss.item()
        ends.append(time.perf_counter())
    return ends


def trl(settings, batches, *, adapters_in_model_dtype=True, **choices):
    import datasets
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    rows = [{"input_ids": e.ids, "completion_mask": e.trained} for batch in batches for e in batch]
    model = stock_model(settings)
    model = peft.get_peft_model(
        model, peft.LoraConfig(**LORA), autocast_adapter_dtype=not adapters_in_model_dtype
    )
    config = trl.SFTConfig(
        **{
            "per_device_train_batch_size": settings.batch_size,
            "num_train_epochs": 1,
            "train_sampling_strategy": "sequential",
            "completion_only_loss": True,
            "gradient_checkpointing": False,
            "max_length": None,
            "bf16": False,
            "use_cpu": model.device.type == "cpu",
            "save_strategy": "no",
            "logging_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        | choices
    )
    dataset = datasets.Dataset.from_list(rows)
    trl.SFTTrainer(model, config, train_dataset=dataset, callbacks=[Clock()]).train()
    return ends


def ours(data, out, settings, remote, system=None, **options):
    ends = []

    def progress(update):
        ends.append(time.perf_counter())
        if len(ends) == settings.steps:
            raise Enough

    endless = settings.model_copy(update={"steps": settings.steps + 1})
    options = splitward.RunOptions(checkpoint_every=endless.steps, **options)
    with suppress(Enough):
        splitward.train(
            data, out, settings=endless, remote=remote, options=options, progress=progress,
            columns=splitward.Columns(system=system),
        )  # fmt: skip
    return ends


def system_prompt(data, tokenizer, tokens):
    """A prompt of worked examples, cut from the file's first records."""
    shown = "\n\n".join("\n".join(each.texts) for each in islice(read_records(data), tokens))
    return tokenizer.decode(
        tokenizer.encode(f"Answer like this.\n\n{shown}"[: 20 * tokens])[:tokens]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--start-up", type=int, default=2, help="steps that are not counted")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--system-tokens", type=int, default=0, help="of a shared system prompt")
    parser.add_argument("--only", nargs="*", choices=CASES, default=CASES)
    arguments = vars(parser.parse_args())
    data, cases, warm, shared = map(arguments.pop, ("data", "only", "start_up", "system_tokens"))
    settings = splitward.TrainSettings(**arguments)
    checkpoint = open_checkpoint(settings.model)
    system = system_prompt(data, checkpoint.tokenizer, shared) if shared else None
    records = read_records(data, splitward.Columns(system=system))
    examples = encode(records, checkpoint.tokenizer, settings.max_tokens).examples
    batches = [
        [examples[index] for index in step_indices(len(examples), settings.batch_size, 0, step)]
        for step in range(settings.steps)
    ]
    tokens, rates = sum(len(example) for batch in batches[warm:] for example in batch), {}
    padded = sum(len(batch) * max(map(len, batch)) for batch in batches[warm:])
    computed = sum(computed_tokens(batch, checkpoint, settings) for batch in batches[warm:])
    print(f"{tokens} tokens; {1 - tokens / padded:.0%} of a padded batch is padding;", end=" ")
    print(f"sharing openings leaves {computed / tokens:.0%} to compute", flush=True)

    def report(name, ends):
        rates[name] = tokens / (ends[-1] - ends[warm - 1])
        rates["best trl"] = max(rates.get(each, 0) for each in TRL_CASES)
        bases = filter(rates.get, ("stock", "best trl", "local", "split"))
        ratios = (f"{rates[name] / rates[base]:.2f}x {base}" for base in bases)
        print(f"{name:24} {rates[name]:6.0f} tokens/s   {'   '.join(ratios)}", flush=True)
        gc.collect()

    if "stock" in cases:
        report("stock", stock(settings, batches))
    one_by_one = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": settings.batch_size,
    }
    for name, choices in zip(TRL_CASES, ({}, {"padding_free": True}, one_by_one), strict=True):
        if name in cases:
            report(name, trl(settings, batches, **choices))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        remotes = dict.fromkeys(OUR_CASES[:2], splitward.Remote())
        for name in filter(cases.__contains__, OUR_CASES):
            remotes |= {} if name in remotes else _serve(stack, settings.model)
            chosen = settings.model_copy(update={"wire_int8": name == "slow-int8"})
            options = {"check_share": 0, "repeat_openings": name == "local-repeating"}
            report(name, ours(data, folder / name, chosen, remotes[name], system, **options))


def _serve(stack, model):
    _, remote, _ = stack.enter_context(served(model))
    port = int(remote.server[0].rpartition(":")[2])
    proxy = stack.enter_context(Proxy(port, round_trip_seconds=0.2, bits_per_second=20e6))
    slow = remote.model_copy(update={"server": [proxy.address]})
    return {"split": remote, "slow": slow, "slow-int8": slow}


if __name__ == "__main__":
    main()

"""Resident memory of the client and the server, through the real commands.

Usage: python -m benchmarks.memory DATA MODEL STEPS [further flags for train]
       python -m benchmarks.memory long FAMILY [further flags for train]

`long` trains a tiny model of a family in tests/tiny.py, with a vocabulary of 150,000, on records of
8,192 tokens. Both parties are in the one process.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.servers import served
from splitward.model.checkpoint import open_checkpoint
from tests.tiny import save_model

LONG_TOKENS, LONG_VOCABULARY = 8192, 150_000


def long(family, *flags):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = {"vocab_size": LONG_VOCABULARY, "max_position_embeddings": LONG_TOKENS}
        save_model(folder / "model", family, **sizes)
        # A token is a byte.
        rows = (json.dumps({"text": f"{word} " * LONG_TOKENS}) for word in ("one", "two"))
        (folder / "data.jsonl").write_text("\n".join(rows))
        command = [
            *(sys.executable, "-m", "splitward", "train", folder / "data.jsonl"),
            *("--out", folder / "run", "--model", folder / "model", "--steps", "2"),
            *("--batch-size", "1", "--max-tokens", str(LONG_TOKENS), *flags),
        ]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        last = json.loads((folder / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**10
    print(f"{last['tokens']} tokens a step, in {last['seconds']:.0f} s; peak {peak:.0f} MiB")


def main(data, model, steps, *flags):
    with served(model) as (server, remote, folder):
        command = [
            *(sys.executable, "-m", "splitward", "train", data, "--out", folder / "run"),
            *("--model", model, "--steps", steps, "--server", remote.server[0]),
            *("--certs", remote.certs, "--trust-server", *flags),
        ]
        metrics, peaks = folder / "run" / "metrics.jsonl", {}
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as client:
            parties = client, psutil.Process(server.pid)
            while client.poll() is None:
                done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
                fifth = min(4, 5 * done // int(steps))
                sizes = [party.memory_info().rss / 2**20 for party in parties]
                peaks[fifth] = list(map(max, sizes, peaks.get(fifth, sizes)))
                time.sleep(0.1)
        if client.returncode:
            sys.exit(client.returncode)
    weights = sum(file.stat().st_size for file in open_checkpoint(model).weight_files) / 2**20
    print(f"the model's files hold {weights:.0f} MiB; peak MiB in each fifth of the run:")
    for name, sizes in zip(("client", "server"), zip(*peaks.values(), strict=True), strict=True):
        print(name, *(f"{size:6.0f}" for size in sizes))


if __name__ == "__main__":
    if sys.argv[1] == "long":
        long(*sys.argv[2:])
    else:
        main(*sys.argv[1:])

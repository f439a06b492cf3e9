"""The estimates of `plan`, beside short runs of the commands that it prints.

    python -m benchmarks.estimates DATA [--models NAME ...] [--routes NAME ...]

The client has one core and the servers share another, as if each were a machine of one core. So
`plan` is told that a server is as fast as it found this machine to be. One server is behind a link
of the speed that `plan` assumes by default, and two are on plain loopback. Linux only.
"""

import argparse
import gc
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import splitward
from benchmarks.proxy import Proxy
from benchmarks.servers import server_process
from splitward.settings import DEFAULT_MODEL

ROUTES = "home", "streamed", "trusted", "two-servers"
LOOPBACK = {"link_mbps": 20_000, "round_trip_ms": 0.2}
UNITS = {"bytes": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


def measure(command, folder, core):
    """The seconds from the start of the first step, the peak memory, and the traffic."""
    words = ["taskset", "-c", str(core), sys.executable, "-m", *shlex.split(command)]
    words[words.index("--out") + 1] = run = tempfile.mkdtemp(dir=folder)
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, cwd=folder, **pipes) as train:
        lines = [(time.perf_counter(), line) for line in train.stderr]
        _, status, usage = os.wait4(train.pid, 0)
    if status:
        sys.exit("".join(line for _, line in lines))
    steps = [(at, line) for at, line in lines if line.startswith("step ")]
    first = json.loads(Path(run, "metrics.jsonl").read_text().partition("\n")[0])["seconds"]
    moved = re.findall(r"([\d.]+) (\w+) (?:up|down)", steps[-1][1])
    traffic = sum(float(count) * UNITS[unit] for count, unit in moved)
    return first + steps[-1][0] - steps[0][0], 1024 * usage.ru_maxrss, traffic


def compare(flags, model, folder, cores):
    """Yields each route's name, with its estimated and its measured figures."""

    def plan(steps=flags.steps, **assumed):
        sizes = {"batch_size": flags.batch_size, "max_tokens": flags.max_tokens}
        settings = splitward.TrainSettings(model=model, steps=steps, **sizes)
        options = splitward.RouteOptions(**assumed)
        gc.collect()  # An estimate counts this process, so earlier tokenizers must go.
        return splitward.compare_routes(flags.data.resolve(), settings=settings, options=options)

    with ExitStack() as stack, ThreadPoolExecutor() as starting:
        count = 2 if "two-servers" in flags.routes else int("trusted" in flags.routes)
        servers = [server_process(model, folder / "certs" / name) for name in ("server", "second")]
        started = starting.map(stack.enter_context, servers[:count])
        os.sched_setaffinity(0, cores[:1])  # Of this thread alone, and those that it starts.
        here = plan()
        print(f"{model}: {here.tflops:.3f} TFLOP/s")
        routes = {route.name: route for route in plan(server_tflops=here.tflops).routes}
        routes["streamed"] = plan(memory=flags.memory).route("home")
        # It is slow, so it takes half the steps. Its two servers share a core.
        halved = plan(-(-flags.steps // 2), server_tflops=here.tflops / 2, **LOOPBACK)
        routes["two-servers"] = halved.route("two-servers")
        os.sched_setaffinity(0, cores[1:2])
        addresses = [address for _, address in started]
        places = dict(zip(("HOST1:PORT", "HOST2:PORT"), addresses, strict=False))
        if addresses:
            link = here.assumed.round_trip_ms / 1000, here.assumed.link_mbps * 1e6
            proxy = Proxy(int(addresses[0].rpartition(":")[2]), *link)
            places["HOST:PORT"] = stack.enter_context(proxy).address
        for name in flags.routes:
            command, cost = routes[name].command, routes[name].estimate
            for place, address in places.items():
                command = command.replace(place, address)
            estimated = 3600 * cost.hours, cost.memory_bytes, cost.traffic_bytes
            yield name, estimated, measure(command, folder, cores[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=["distilbert/distilgpt2", DEFAULT_MODEL])
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--memory", type=float, default=0.9, help="GiB, for streamed")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=72)
    flags, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[1:2])
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        certify = partial(splitward.make_certificates, folder / "certs", ["127.0.0.1"])
        certify(), certify(server="second")
        print("seconds, MB of memory and MB of traffic, each as estimated / measured = ratio")
        for model in flags.models:
            for route, *figures in compare(flags, model, folder, cores):
                cells = [
                    f"{guess / unit:7.1f} / {true / unit:7.1f} = {guess / true:.2f}"
                    for guess, true, unit in zip(*figures, (1, 1e6, 1e6), strict=True)
                    if true
                ]
                print(f"  {route:12}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()

"""Every split defense against the published attacks and the adaptive ones.

Usage: python -m benchmarks.matrix DATA [AUX] --out DIR [--classes N] [--study STUDY ...] [--paper]

  matrix   each defense's cost, its leak to each attack, and the frontier in DIR/frontier.svg
  learned  DualGuard and ADMI in each window of a run, over several seeds
  scale    no defense, at batch 32 and under full fine-tuning, over several seeds
  papers   the defenses and attacks of DualGuard's Table 1, beside its figures

AUX is the attacker's own text. With --classes N the task is DATA's N shortest responses, and the
attacker has DATA's other records unless AUX is given. Each run and each attack's result is kept in
DIR as it ends, and the same command goes on from there. Delete a file to have it redone.
"""

import argparse
import hashlib
import json
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.cases import (
    CONTROLS,
    EVERY_WINDOW,
    NO_TRUNK,
    SLOW,
    Case,
    Experiment,
    Withhold,
    kept,
)
from benchmarks.frontier import cost, draw_frontier, gain_kept, mean_score, worst_leak
from splitward.attacks.forward.decipher import BlackBoxAttack
from splitward.attacks.knowledge import Knowledge
from splitward.attacks.recovery import REGISTRY
from splitward.attacks.rehearsal import own_ends, sent_states
from splitward.auditing.attack import choose_windows
from splitward.auditing.config import configure
from splitward.auditing.options import AuditOptions
from splitward.auditing.sample import draw_sample, open_source
from splitward.data.example import Part
from splitward.data.records import Columns
from splitward.model.checkpoint import open_checkpoint
from splitward.settings import Cut, TrainSettings

DEFENSES = (
    "none",
    "dualguard",
    "admi",
    "admi:warm_steps=64",
    "admi:start=identity",
    "admi:start=identity,weight=0.0003",
    "admi:start=identity,weight=0.003",
    "admi:start=identity,weight=0.001+gradient-mirage",
    "admi:start=identity,weight=0.01+gradient-mirage",
    "dualguard+withhold:steps=64",
    "mid",
    "noise:sigma=2+gradient-mirage",
    "dxp",
    "smashed-dp",
    "dp-forward",
    "nopeek",
    "dp-sgd",
    "gradient-mirage",
)
LEARNED = ("dualguard", "admi")
ADAPTIVE = ("decode", "labels", "decipher", "decipher-backward")
# `train` takes a warm-up's steps at home.
SENT_BY_TRAIN = ("first", "last", "generation")
PANELS = {"Prompts": ("prompt",), "Responses": ("response", "text")}
DOUBTED = " ?"
"""Marks a figure that is only a floor: by the attack's own check, there was more to read."""
GEOMETRIC = ("align", "prompt-inference")
# DualGuard's Table 1 by its own names, with the ROUGE-L of SIP, TAG and its best attack.
TABLE_ONE = {
    "No defense": ("none", None, None, 0.876),
    "DP-Forward": ("smashed-dp", 0.364, 0.868, 0.868),
    "dxP": ("dxp:eps=0.08", None, None, 0.877),
    "DP-SGD": ("dp-sgd", 0.874, 0.000, 0.874),
    "DualGuard": ("dualguard", None, None, 0.254),
}


def interval(figure, style="z.2f"):
    if figure is None:
        return "-"
    value, low, high = (format(each, style) for each in (figure.value, figure.low, figure.high))
    return f"{value} ({low} to {high})"


def spread(values, digits=2):
    """The mean, and over several seeds the range."""
    if None in values:
        return "-"
    mean = f"{fmean(values):z.{digits}f}"
    return mean if len(values) == 1 else f"{mean} ({min(values):z.2f} to {max(values):z.2f})"


def cell(results, windows):
    if any(result.status == "failed" for result in results):
        return "failed"
    leaks = [worst_leak([result], windows) for result in results]
    shown = interval(*leaks) if len(leaks) == 1 else spread([each and each.value for each in leaks])
    return shown + DOUBTED * any(result.doubt for result in results)


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def header(title, *cells):
    print(f"\n{title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def choose_classes(arguments):
    """Write the records of the shortest responses as the task, and the others as the attacker's."""
    lines = arguments.data.read_text("utf-8").splitlines(keepends=True)
    responses = [json.loads(line)["response"] for line in lines]
    chosen = sorted(set(responses), key=lambda each: (len(each), each))[: arguments.classes]
    files = []
    for name, wanted in (("task", True), ("others", False)):
        pairs = zip(lines, responses, strict=True)
        text = "".join(line for line, response in pairs if (response in chosen) == wanted)
        files.append(arguments.out / f"{name}-{short_digest(text)}.jsonl")
        kept(files[-1], lambda text=text: text)
    arguments.data, arguments.aux = files[0], arguments.aux or files[1]


def short_digest(*values):
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]


def experiment_for(arguments, seed, **changes):
    names = ("model", "steps", "epochs", "batch_size", "lr", "schedule", "max_tokens")
    chosen = {name: getattr(arguments, name) for name in names} | changes
    settings = TrainSettings(**chosen, seed=seed)
    options = AuditOptions(sample=arguments.held_out)
    config = configure(open_checkpoint(settings.model), settings, options)
    sample = draw_sample(open_source(arguments.data, Columns(), arguments.aux, options), config)
    public = config.checkpoint, config.compute, sample.aux_texts
    knowledge = Knowledge(*public, seed, plugins=[Withhold])
    files = [path.read_bytes() for path in (arguments.data, arguments.aux) if path]
    inputs = short_digest(chosen, arguments.held_out, arguments.sample, str(arguments.cut), files)
    return Experiment(config, sample, knowledge, arguments.out / f"seed-{seed}-{inputs}")


def fitting(case, attacks):
    """Each attack's result. Those that learn are slow, and run only where an audit runs them."""
    methods = (REGISTRY.parse(name).method for name in attacks)
    skipped = (
        issubclass(method, BlackBoxAttack) and not method.by_default(case.trial.protections)
        for method in methods
    )
    return [
        None if skip else case.attacked(name) for name, skip in zip(attacks, skipped, strict=True)
    ]


def matrix(arguments):
    experiment = experiment_for(arguments, 0)
    cases = [Case(arguments, experiment, spec) for spec in arguments.protect or DEFENSES]
    cases = [case for case in cases if case.is_trained or not arguments.so_far]
    untuned, no_trunk, plain = (Case(arguments, experiment, each) for each in (*CONTROLS, "none"))
    title = f"Task scores on {len(plain.run['scores'])} records"
    header(title, "Defense", "Loss", "Exact", "ROUGE-L", "ROUGE-L lost", "Gain kept")
    gains = {}
    for case in (untuned, no_trunk, *cases):
        gains[case.spec] = gain_kept(case, plain, untuned, arguments.score)
        scores = (f"{mean_score(case, each):.2f}" for each in ("loss", "exact", "rouge_l"))
        lost = interval(cost(case, plain, "rouge_l"), "z.1%")
        row(f"`{case.spec}`", *scores, lost, interval(gains[case.spec]))

    attacks = arguments.attack or ADAPTIVE
    header("Leak in the worst window that `train` sends", "Defense", *attacks)
    results = {}
    for case in cases:
        found = fitting(case, attacks)
        row(f"`{case.spec}`", *(cell([each], SENT_BY_TRAIN) if each else "-" for each in found))
        results[case.spec] = list(filter(None, found))
    frontier(results, gains, arguments.out / "frontier.svg")


def frontier(results, gains, path):
    header("The frontier: the best attack on each part", "Defense", "Gain kept", *PANELS)
    points = []
    for spec in sorted(filter(gains.get, results), key=lambda spec: -gains[spec].value):
        leaks = {
            name: worst_leak(results[spec], SENT_BY_TRAIN, parts) for name, parts in PANELS.items()
        }
        mark = DOUBTED * any(each.doubt for each in results[spec])
        row(f"`{spec}`{mark}", interval(gains[spec]), *map(interval, leaks.values()))
        # An attack that failed is no evidence of a low leak.
        if all(each.status != "failed" for each in results[spec]):
            points.append((spec + mark, gains[spec], leaks))
    if points:
        draw_frontier(points, gains[NO_TRUNK], path)


def learned(arguments):
    experiments = [experiment_for(arguments, seed) for seed in range(arguments.seeds)]
    specs = arguments.protect or LEARNED
    cases = [[Case(arguments, experiment, spec) for experiment in experiments] for spec in specs]
    header(f"Mean and range over {len(experiments)} seeds", "Figure", *(f"`{s}`" for s in specs))
    row("Loss", *(spread([mean_score(case, "loss") for case in seeds]) for seeds in cases))
    for index, title in enumerate(("Distances kept", "Neighbours that share a token")):
        row(title, *(spread([geometry(case)[index] for case in seeds]) for seeds in cases))
    for name in arguments.attack or ("sip", "bisr", "pidi", *ADAPTIVE, *GEOMETRIC):
        results = [[case.attacked(name) for case in seeds] for seeds in cases]
        for window in SLOW.get(name, EVERY_WINDOW):
            row(f"`{name}` leak, {window}", *(cell(seeds, (window,)) for seeds in results))
        figure = {"pidi": "ap", "bisr": "rouge_l", "tag": "rouge_l", "sip": "rouge_l"}.get(name)
        if figure:
            raw = ([_late(result, figure) for result in seeds] for seeds in results)
            row(f"`{name}` raw {figure}", *map(spread, raw))


def geometry(case):
    """What is left to cluster by in the last steps' states, with no template or first token.

    The correlation of their distances with those under the public head, and the share of repeated
    tokens whose nearest state, in another record, is the same token's.
    """
    view, groups = case.view
    last = choose_windows(groups, 32)["last"]
    records = [record for group in last for record in group.records]
    sent = view.batch([each for group in last for each in group.sequences]).sent
    public = sent_states(own_ends(view, ()), records)
    places = [
        (number, token, position > 0 and part is not Part.TEMPLATE)
        for number, record in enumerate(records)
        for position, (token, part) in enumerate(zip(record.ids, record.parts, strict=True))
    ]
    numbers, ids, wanted = (torch.tensor(column) for column in zip(*places, strict=True))
    numbers, ids = numbers[wanted], ids[wanted]
    sent, public = (states.cpu().float()[wanted] for states in (sent, public))
    kept = torch.corrcoef(torch.stack([torch.pdist(sent), torch.pdist(public)]))[0, 1]
    apart, same = numbers[:, None] != numbers, ids[:, None] == ids
    nearest = torch.cdist(sent, sent).where(apart, torch.inf).argmin(1)
    return float(kept), float((ids[nearest] == ids)[(same & apart).any(1)].float().mean())


def _late(result, figure):
    late = (each for each in result.windows if each.window in ("last", "generation"))
    return next((getattr(window, figure) for window in late), None)


def scale(arguments):
    attacks = arguments.attack or ("decode", "labels")
    header(f"Leak in the last steps, over {arguments.seeds} seeds", "Training", "Loss", *attacks)
    runs = {
        "LoRA, batch 32": {"batch_size": 32, "steps": max(1, arguments.steps // 8)},
        "Every weight": {"full": True, "lr": arguments.lr / 10},
    }
    for name, changes in runs.items():
        experiments = (
            experiment_for(arguments, seed, **changes) for seed in range(arguments.seeds)
        )
        cases = [Case(arguments, experiment) for experiment in experiments]
        cells = (cell([case.attacked(attack) for case in cases], ("last",)) for attack in attacks)
        row(name, spread([mean_score(case, "loss") for case in cases]), *cells)


def papers(arguments):
    experiment = experiment_for(arguments, 0)
    attacks = arguments.attack or ("sip", "tag", "bisr", *ADAPTIVE)
    published = ("Published SIP", "Published TAG", "Published best")
    header("Raw ROUGE-L in the last steps", "Defense", "Loss", *attacks, "Blind", *published)
    for name, (spec, *figures) in TABLE_ONE.items():
        if spec in (arguments.protect or [spec]):
            case = Case(arguments, experiment, spec)
            results = fitting(case, attacks)
            scores = [result and _late(result, "rouge_l") for result in results]
            blind = max(_late(result, "blind_rouge_l") or 0 for result in results if result)
            loss = mean_score(case, "loss")
            row(name, *(spread([each]) for each in (loss, *scores, blind, *figures)))


STUDIES = {"matrix": matrix, "learned": learned, "scale": scale, "papers": papers}


def parse(command_line):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("aux", type=Path, nargs="?")
    parser.add_argument("--classes", type=int, help="how many of the responses to keep")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--study", nargs="+", choices=STUDIES, default=["matrix"])
    parser.add_argument("--protect", nargs="+", help="SPECs, in place of the study's own")
    parser.add_argument("--attack", nargs="+", help="in place of the study's own")
    parser.add_argument("--so-far", action="store_true", help="show what is done of the matrix")
    parser.add_argument("--paper", action="store_true", help="attack at the papers' settings")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--cut", type=Cut.parse, default=Cut(head=1, tail=1))
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=2, help="how many the steps make")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--schedule", default="linear")
    parser.add_argument("--score", choices=("exact", "rouge_l", "loss"), default="rouge_l")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--held-out", type=int, default=40, help="5 times as many are scored")
    parser.add_argument("--sample", type=int, default=32, help="records attacked in each window")
    parser.add_argument("--slow-sample", type=int, default=2, help="the same, for slow attacks")
    arguments = parser.parse_args(command_line)
    if arguments.classes:
        choose_classes(arguments)
    return arguments


def main(command_line=None):
    arguments = parse(command_line)
    for study in arguments.study:
        STUDIES[study](arguments)


if __name__ == "__main__":
    main()

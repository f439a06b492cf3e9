"""One trial: a recorded fine-tune through the real server, then the attacks on its transcript."""

import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from splitward.attacks.attacker import REGISTRY, Attacker
from splitward.attacks.base import NotApplicable
from splitward.attacks.membership import infer_membership
from splitward.attacks.rehearsal import sent_states
from splitward.auditing.bench import Bench
from splitward.auditing.choosing import Design
from splitward.auditing.drawing import Draw
from splitward.auditing.folder import Finished
from splitward.auditing.measuring import Truth, measure
from splitward.auditing.mechanisms import mechanisms_of
from splitward.auditing.metadata import inferences
from splitward.auditing.missed import missed_by
from splitward.auditing.progress import Progress
from splitward.auditing.running import GENERATION, Stage, answer, continued, fine_tune, opening
from splitward.auditing.scores import Generated, Scorer, identifiers_of
from splitward.auditing.traffic import traffic_of
from splitward.auditing.verdicts import guarded
from splitward.auditing.windows import Windows, groups_of, windows_of
from splitward.auditing.worth import home_loss, untuned_loss
from splitward.data.example import Part
from splitward.errors import InputError, SplitwardError
from splitward.files import private_dir
from splitward.methods import Channel
from splitward.protections.stack import servers_for, topology_of
from splitward.report.format import AttackResult, Membership, Task
from splitward.report.wording import title
from splitward.training.session import manifest_for
from splitward.wire.connection import Connection
from splitward.wire.transcript import Recorder, Transcript

View = tuple[Attacker, Windows]
"""What one server saw."""

JOINED_ATTACK = "decode"


def run_trial(bench: Bench, design: Design, transcript: Path, progress: Progress) -> Finished:
    """A failure ends up in the trial's `error`, so that it costs the audit no other trial."""
    started, blank = time.perf_counter(), design.blank()
    stage = partial(progress, title(blank))
    try:
        finished = _run(bench, design, transcript, stage)
    except Exception as error:
        blank.error = failure(error)
        finished = Finished(trial=blank)
    finished.trial.transcript = transcript_path(transcript)
    finished.trial.seconds = time.perf_counter() - started
    stage("failed" if finished.trial.error else "done", 1, 1)
    return finished


def transcript_path(staged: Path) -> str | None:
    """Where in the audit's folder a transcript will lie."""
    return f"transcripts/{staged.name}" if staged.exists() else None


def failure(error: Exception) -> str:
    """Only the product's own errors, and the system's, are known to quote no record."""
    if isinstance(error, SplitwardError | OSError | MemoryError):
        return str(error) or type(error).__name__
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {Path(place.filename).name}, line {place.lineno}"


def _run(bench: Bench, design: Design, transcript: Path, stage: Stage) -> Finished:
    stage("starting", 0, 1)
    count = servers_for(design.protections)
    folders = [transcript]
    if count > 1:
        folders = [private_dir(transcript) / f"server-{n}" for n in range(1, count + 1)]
    servers = [bench.server(number) for number in range(1, count + 1)]
    session = bench.session(design.cut, design.protections, max_tokens=_room(bench, design))
    manifest = manifest_for(bench.checkpoint, design.cut, design.protections)
    with ExitStack() as stack:
        connections = []
        for server, folder in zip(servers, folders, strict=True):
            connections.append(
                Connection(server.dial, stack.enter_context(Recorder(folder, manifest)))
            )
            stack.callback(connections[-1].hang_up)
        session.connect(*connections)
        run = fine_tune(session, bench.draw, bench.options, stage)
    mechanisms = mechanisms_of(session.ends.protections, bench.data_summary().repeats)
    missed = missed_by(session.ends.protections, bench.draw)
    # Only an attack that declares queries through the private head uses this.
    oracle = partial(sent_states, session.ends) if count == 1 else None

    def view(attacker: Attacker) -> View:
        return attacker, windows_of(groups_of(attacker.sightings, run.sent), bench.sample)

    transcripts, truth = list(map(Transcript, folders)), drawn_truth(bench)
    views = [view(Attacker(each, bench.knowledge, oracle=oracle)) for each in transcripts]
    finished = attacked(bench, design, views, truth, stage)
    trial = finished.trial
    trial.mechanisms, trial.missed = mechanisms, missed
    trial.metadata = inferences(transcripts[0], run.sent)
    trial.task = Task(loss=run.loss, answer_rouge_l=run.answer_rouge_l)
    if missed or not design.protections:
        # Stand-ins change the loss, so rewritten records need an untuned loss of their own.
        stage("measuring the untuned model", 0, 1)
        trial.task.loss_untuned = untuned_loss(bench, design.cut, run.held_out)
    if not design.protections:
        trial.task.loss_local_only = home_loss(bench, design.cut, run.loss, stage)
    if design.membership:
        stage("inferring membership", 0, 1)
        trial.membership = _membership(views[0][0], bench.draw)
    if count > 1:
        both, windows = view(Attacker(transcripts[0], bench.knowledge, colluding=transcripts[1]))
        pooled = Design(design.cut, design.protections, [REGISTRY.parse(JOINED_ATTACK)])
        last = {"last": windows["last"]}
        (trial.joined,), _ = measure(both, pooled, last, truth, stage)
    return finished


def _membership(attacker: Attacker, draw: Draw) -> list[Membership]:
    """Empty where the server trains no weights, or the file has too few records to compare."""
    members, others = ([item.example for item in items] for items in (draw.train, draw.blind))
    try:
        results = infer_membership(attacker, members, others)
    except (NotApplicable, InputError):
        return []
    return [
        Membership(
            score=each.score,
            auc=each.auc.value,
            auc_interval=(each.auc.low, each.auc.high),
            tpr_at_1_fpr=each.tpr.value,
            tpr_interval=(each.tpr.low, each.tpr.high),
            members=each.members,
            others=each.others,
        )
        for each in results
    ]


def _room(bench: Bench, design: Design) -> int:
    """An offload pads every record to the limit, and padding past the longest shows nothing new."""
    limit, drawn = bench.settings.max_tokens, bench.draw
    if topology_of(design.protections) != "offload" or len(design.protections) > 1:
        return limit
    return min(limit, max(8, *(len(item.example) for item in (*drawn.train, *drawn.held_out))))


def attacked(
    bench: Bench, design: Design, views: Sequence[View], truth: Truth, stage: Stage
) -> Finished:
    """Attack each server's transcript apart, in the windows that the user asked for."""

    def settled(results: Sequence[AttackResult]) -> bool:
        figures = (found.figure for found in guarded(results, bench.options.guard))
        return design.stop_at_leak and any(each.low > bench.options.budget for each in figures)

    trial, shown = design.blank(), []
    for number, (attacker, windows) in enumerate(views, 1):
        chosen = {name: w for name, w in windows.items() if bench.options.window in ("all", name)}
        results, exhibits = measure(attacker, design, chosen, truth, stage, settled)
        for result in results:
            result.server = number if len(views) > 1 else None
        trial.attacks += results
        shown += exhibits
    trial.unsampled = [name for name in windows if name not in chosen]
    trial.traffic = traffic_of(attacker.transcript for attacker, _ in views)
    crossed = {row.channel for row in trial.traffic}
    # In training the server's outputs follow from its inputs. In generation they choose the answer.
    if GENERATION not in windows and not any(a.channel == Channel.RESPONSE for a in trial.attacks):
        crossed.discard(Channel.RESPONSE)
    trial.channels = [channel.value for channel in Channel if channel in crossed]
    covered = {channel for spec in design.protections for channel in spec.method.covers}
    trial.open_channels = [channel for channel in trial.channels if channel not in covered]
    return Finished(trial=trial, exhibits=shown)


def drawn_truth(bench: Bench) -> Truth:
    drawn = bench.draw
    blind = [item.example for item in drawn.blind]
    scorer = Scorer(blind, bench.decode)
    limit = None if bench.options.answers else max(1, bench.options.new_tokens - 1)
    real = [item.example for item in (*drawn.train, *drawn.held_out, *drawn.blind)]
    generated = Scorer(
        [continued(opening(example), answer(example)[:limit]) for example in blind],
        bench.decode,
        Generated(
            identifiers_of(real, bench.decode), all(Part.PROMPT not in e.parts for e in real)
        ),
    )
    return lambda window, _, records: (records, generated if window == GENERATION else scorer)

"""Fine-tune across a real process boundary, attack what crossed, and write the report.

Each trial takes four steps, each in a module of its own:

    record -> transcripts and truth;  attack -> outcomes;  score -> scores;  judge -> trial

`run_trial` takes the first three. The fourth needs the unprotected trial's scores too, so `publish`
takes it when all have run.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from splitward.attacks.base import Attack
from splitward.attacks.knowledge import Knowledge
from splitward.attacks.recovery import describe_error
from splitward.auditing.attack import attack, choose_targets, open_views
from splitward.auditing.config import (
    AuditConfig,
    TrialSpec,
    configure,
    parse_attacks,
    specify_trials,
)
from splitward.auditing.folder import AuditFolder, ScoredTrial, transcript_path
from splitward.auditing.options import DEMO_PROTECTION, AuditOptions, Progress, silent
from splitward.auditing.ray import Job, open_cluster
from splitward.auditing.record import ChildServers, record, start_session
from splitward.auditing.sample import Sample, draw_sample, open_source
from splitward.auditing.score import sample_references, score
from splitward.auditing.verdict import judge, shows_leak
from splitward.data.records import Columns
from splitward.methods import Choice
from splitward.model.checkpoint import open_checkpoint
from splitward.plan_file import Fingerprint
from splitward.protections.stack import StackChoice, parse_protections, plugins_in
from splitward.report.format import UNPROTECTED, DataSummary, Report
from splitward.settings import Cut, TrainSettings

Runner = Callable[[Iterable[Job]], Iterator[tuple[Job, ScoredTrial]]]
"""Runs trials. It takes a job only when it can start it, and gives results as they come."""


def audit(
    data: Path | str | None,
    out: Path | str,
    *,
    settings: TrainSettings = TrainSettings(),
    options: AuditOptions = AuditOptions(),
    cuts: Sequence[Cut] = (),
    protect: Sequence[StackChoice] = (),
    attacks: Sequence[Choice[Attack]] = (),
    columns: Columns = Columns(),
    aux: Path | str | None = None,
    progress: Progress = silent,
) -> Report:
    """Measure what a server could read of `data`, at each cut and under each protection.

    Each trial fine-tunes on a sample through a server on this machine, and attacks what that server
    saw. Every cut also gets an unprotected trial, which shows that the attacks work. Called again
    after an interruption, it keeps the trials that had finished.

    Args:
        data: The file of records. None audits the built-in sample.
        out: The folder for `report.json`, `report.html`, `recovered.html` and `transcripts/`.
            The last two are as private as the data.
        settings: The model and how to train it, as for `train`.
        options: What to attack, and the leak budget.
        cuts: The blocks that the owner keeps. By default, a tenth of them at each end.
        protect: The protections to try, each a SPEC (`name:key=value`, stacked with `+`), a
            `Protection` class, or a list of those to stack.
        attacks: The attacks to run, as SPECs or `Attack` classes. By default, the strong and quick
            ones for each protection.
        columns: The columns of `data` to read, where their names are unusual.
        aux: A file of public text like the data, which the attacker may learn from.
        progress: Called with a trial's title, its stage, and the steps done and due.

    Returns:
        The report. A trial that failed is `inconclusive` in it, and has an `error`.

    Raises:
        InputError: If a file, SPEC, cut or model cannot be used, or `out` holds someone else's
            file under a name that the audit needs. No trial has run by then.
        SplitwardError: If the Ray cluster does not answer.

    Example:
        >>> report = audit("notes.jsonl", "audit", cuts=[Cut(head=2, tail=2)])
        >>> report.trials[0].verdict
        'leaks'
    """
    if data is None and not protect:
        protect = [DEMO_PROTECTION]
    stacks = [parse_protections(text) for text in protect]
    parse_attacks(attacks)  # A wrong name should not wait for a model to download.
    source = open_source(data, columns, aux, options)
    config = configure(open_checkpoint(settings.model), settings, options)
    started, folder = time.perf_counter(), AuditFolder(out)
    with ChildServers(config, stacks) as servers:
        specs = []
        for cut in dict.fromkeys(cuts or [Cut.default(config.checkpoint.blocks)]):
            config.require_memory(cut)
            specs += specify_trials(cut, stacks, attacks, options)
        named = {spec.file_name(number): spec for number, spec in enumerate(specs, 1)}
        sample = draw_sample(source, config)
        check_trials(specs, config, sample)
        with (
            open_runner(config, sample, servers, progress) as run,
            folder.claim(_resume_key(specs, config, sample), list(named)),
        ):
            done = {name: kept for name in named if (kept := folder.load(name))}
            for (_, transcript), trial in run(_jobs(named, done, folder, options)):
                done[transcript.name] = trial
                if not trial.scores.error:
                    folder.keep(transcript.name, trial)
            return publish([done[name] for name in named], config, sample.summary, folder, started)


def _jobs(
    named: Mapping[str, TrialSpec],
    done: Mapping[str, ScoredTrial],
    folder: AuditFolder,
    options: AuditOptions,
) -> Iterator[Job]:
    """Give the trials that are still to run, while the caller adds to `done`.

    A verdict other than `leaks` rests on the positive control. So an unprotected trial that may
    skip attacks goes last, and skips them only if every other trial at its cut has leaked.
    """

    def has_leaked(name: str) -> bool:
        return name in done and shows_leak(done[name].scores.attacks, options.guard, options.budget)

    waiting = [name for name in named if name not in done]
    for name in sorted(waiting, key=lambda name: named[name].skips and not named[name].protections):
        spec = named[name]
        others = (n for n, other in named.items() if other.cut == spec.cut and other.protections)
        if not spec.protections and not all(map(has_leaked, others)):
            spec = replace(spec, skips=False)
        yield spec, folder.new_transcript(name)


def run_trial(
    job: Job,
    config: AuditConfig,
    sample: Sample,
    servers: ChildServers,
    knowledge: Knowledge,
    progress: Progress = silent,
) -> ScoredTrial:
    """Record, attack and score one trial. A failure becomes its `error`, and costs no other."""
    spec, folder = job
    started, stage = time.perf_counter(), partial(progress, spec.title)
    try:
        recording = record(spec, config, sample, servers, folder, stage)
        views = open_views(recording, replace(knowledge, plugins=plugins_in(spec.protections)))
        outcomes = attack(choose_targets(views, recording.truth, config), spec, stage)
        trial = score(outcomes, recording, sample_references(sample, config), spec, config, stage)
    except Exception as error:
        trial = ScoredTrial.of_failure(spec, describe_error(error))
    stage("failed" if trial.scores.error else "done", 1, 1)
    return trial.noting(transcript=transcript_path(folder), seconds=time.perf_counter() - started)


def publish(
    trials: Sequence[ScoredTrial],
    config: AuditConfig,
    data: DataSummary,
    folder: AuditFolder,
    started: float,
) -> Report:
    """Judge each trial against the unprotected one at its cut, and write the report."""
    scores, options = [trial.scores for trial in trials], config.options
    controls = {each.cut: each for each in scores if each.protect == UNPROTECTED}
    report = Report(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        budget=options.budget,
        guards=options.guard,
        setup=config.summarize(trained=not all(each.recorded for each in scores)),
        data=data,
        trials=[judge(each, controls[each.cut], options.budget, options.guard) for each in scores],
        seconds=time.perf_counter() - started,
    )
    folder.publish(report, [trial.recovered for trial in trials])
    return report


def check_trials(specs: Iterable[TrialSpec], config: AuditConfig, sample: Sample) -> None:
    """Refuse now the protections, or an encoder's classes, that could only fail later."""
    for spec in specs:
        if spec.protections or config.checkpoint.is_encoder:
            start_session(spec, config, sample)


@contextmanager
def open_runner(
    config: AuditConfig, sample: Sample, servers: ChildServers, progress: Progress
) -> Iterator[Runner]:
    """Run trials here, one after another, or side by side on the Ray cluster that was named."""
    if config.options.ray:
        with open_cluster(config, sample, _run_alone, progress) as cluster:
            yield cluster.run
        return
    # Shared, so that an attack's fit to the public model is paid for once.
    knowledge = _knowledge(config, sample)
    shared = config, sample, servers, knowledge, progress
    yield lambda jobs: ((job, run_trial(job, *shared)) for job in jobs)


def _run_alone(job: Job, config: AuditConfig, sample: Sample) -> ScoredTrial:
    with ChildServers(config, [job[0].protections]) as servers:
        return run_trial(job, config, sample, servers, _knowledge(config, sample))


def _knowledge(config: AuditConfig, sample: Sample) -> Knowledge:
    return Knowledge(config.checkpoint, config.compute, sample.aux_texts, config.settings.seed)


def _resume_key(specs: Sequence[TrialSpec], config: AuditConfig, sample: Sample) -> str:
    """Digest all that a finished trial depends on."""
    inputs = (
        config.summarize(),
        config.settings,
        config.options,
        sample.summary.fingerprint,
        Fingerprint(sample.aux).hex(),
        specs,
        sample.finder.listed,
        sorted(sample.finder.harmless),
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()

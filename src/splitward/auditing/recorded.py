"""Audit a real run afterwards, from the transcript that `--record` kept and the data file.

No one noted which record was behind which sequence, so each guess is set against the record that
it matches best, and the next best serves as its blind control. That can show a leak. It cannot
show that there is none, since the wrong file would look the same.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Indel
from rapidfuzz.process import cdist

from splitward.attacks.base import NO_GUESS, Attack
from splitward.attacks.knowledge import Knowledge
from splitward.attacks.view import ServerView
from splitward.auditing.attack import attack, choose_targets, open_views
from splitward.auditing.audit import publish, run_trial
from splitward.auditing.config import AuditConfig, configure, specify_trials
from splitward.auditing.folder import AuditFolder
from splitward.auditing.metrics import Tokens, content, positions
from splitward.auditing.options import AuditOptions, Progress, silent
from splitward.auditing.record import GENERATION, ChildServers, Recording
from splitward.auditing.sample import DataSource, draw_sample, encode_for, open_source
from splitward.auditing.score import Scorer, score
from splitward.data.example import Example
from splitward.data.reading import read_records
from splitward.data.records import Columns, Record
from splitward.errors import InputError
from splitward.methods import Choice
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.plan_file import Fingerprint
from splitward.protections.stack import Plugins, parse_protections
from splitward.report.format import DataSummary, Report
from splitward.settings import TrainSettings
from splitward.wire.transcript import Transcript


def audit_transcript(
    data: Path | str | None,
    transcript: Path | str,
    out: Path | str,
    *,
    settings: TrainSettings = TrainSettings(),
    options: AuditOptions = AuditOptions(),
    attacks: Sequence[Choice[Attack]] = (),
    columns: Columns = Columns(),
    aux: Path | str | None = None,
    progress: Progress = silent,
    plugins: Plugins = (),
) -> Report:
    """Measure what the server of a real run could read, from the transcript of that run.

    The run is the first trial. A protected one gets an unprotected trial too, as its control. The
    verdict is `leaks` or `inconclusive`: only `audit` can show that a protection holds.

    Args:
        data: The file that the run trained on. None is the built-in sample.
        transcript: The folder that `--record` wrote.
        out: The folder for the report, as for `audit`.
        settings: As for `audit`. The model and `max_tokens` are the run's, unless set here.
        options: What to attack, and the leak budget.
        attacks: The attacks to run. By default, the strong and quick ones for the protection.
        columns: The columns of `data` to read, where their names are unusual.
        aux: A file of public text like the data, which the attacker may learn from.
        progress: Called with a trial's title, its stage, and the steps done and due.
        plugins: The classes of the run's protections, if they are not installed.

    Returns:
        The report.

    Raises:
        InputError: If the transcript is damaged, empty, inside `out` or of another model, or
            `options` names a Ray cluster or a window that the run lacks.

    Example:
        >>> report = audit_transcript("notes.jsonl", "recorded-run", "audit")
        >>> report.trials[0].verdict
        'leaks'
    """
    if options.ray:
        raise InputError("a recorded run is attacked where it lies; leave out --ray")
    started, folder = time.perf_counter(), AuditFolder(out)
    recording = _open_recording(Path(transcript), Path(out))
    manifest = recording.transcripts[0].manifest
    stack = parse_protections(manifest.protect, plugins)
    control, *protected = specify_trials(manifest.cut, [stack], attacks, options)
    spec, name = (protected or [control])[0], control.file_name(2)
    source = open_source(data, columns, aux, options)

    model = settings.model if "model" in settings.model_fields_set else manifest.model
    compute = Compute.choose(settings.device, settings.dtype)
    knowledge = Knowledge(open_checkpoint(model), compute, seed=settings.seed, plugins=plugins)
    views = open_views(recording, knowledge)
    as_run = {"model": model, "max_tokens": _max_tokens(settings, views[0])}
    config = configure(knowledge.checkpoint, settings.model_copy(update=as_run), options)
    searched, targets = _SearchedFile(source, config), choose_targets(views, None, config)
    if not targets[0].windows:
        raise InputError(f"{transcript} holds no training, so leave --window at all")
    sample = draw_sample(source, config) if aux or protected else None
    # Which auxiliary text is disjoint depends on the run's length. Nothing has been fitted yet.
    knowledge.auxiliary = sample.aux_texts if sample else ()

    with folder.claim("recorded", [name] if protected else []):
        stage = partial(progress, f"recorded run, {spec.title}")
        outcomes = attack(targets, spec, stage)
        trial = score(outcomes, recording, searched.references, spec, config, stage)
        trials = [trial.noting(transcript=str(Path(transcript)))]
        stage("done", 1, 1)
        if protected and sample:
            job = replace(control, skips=False), folder.new_transcript(name)
            with ChildServers(config) as servers:
                trials.append(run_trial(job, config, sample, servers, knowledge, progress))
        return publish(trials, config, (sample or searched).summary, folder, started)


def _open_recording(folder: Path, out: Path) -> Recording:
    # With two servers, `--record` keeps a transcript for each.
    transcripts = list(map(Transcript, sorted(folder.glob("server-[12]")) or [folder]))
    for each in transcripts:
        each.verify()
    if (out / "transcripts").resolve() in folder.resolve().parents:
        raise InputError(f"{folder} would be replaced with that audit; choose another --out")
    return Recording(transcripts)


def _max_tokens(settings: TrainSettings, view: ServerView) -> int:
    """A record that was cut to length is as long as the longest sequence."""
    if "max_tokens" in settings.model_fields_set:
        return settings.max_tokens
    lengths = (each.length for each in view.sequences if each.phase != GENERATION)
    return max(lengths, default=settings.max_tokens)


class _SearchedFile:
    """The file's distinct records, as strings of one character a token, which compare fastest."""

    def __init__(self, source: DataSource, config: AuditConfig) -> None:
        fingerprint = Fingerprint()
        self._scorer = partial(Scorer, detokenize=config.detokenize, finder=source.finder)

        def note(record: Record) -> Record:
            fingerprint.add(record)
            return record

        records = map(note, read_records(source.path, source.columns))
        encoded = encode_for(config.checkpoint, config.settings.max_tokens, records, windows=True)
        self._examples = encoded.examples
        places = {_characters(content(example)): i for i, example in enumerate(self._examples)}
        self._texts, self._places = list(places), list(places.values())
        self.summary = DataSummary(
            name=source.path.name,
            fingerprint=fingerprint.hex(),
            records=encoded.records + encoded.dropped,
            duplicates=len(self._examples) - len(places),
            truncated=encoded.truncated,
            dropped=encoded.dropped,
        )

    def references(
        self, window: str, guesses: Sequence[Tokens], known: Sequence[Example]
    ) -> tuple[Sequence[Example], Scorer]:
        alike = cdist(
            [_characters(guess) for guess in guesses],
            self._texts,
            scorer=Indel.normalized_similarity,
            workers=-1,
        )
        best = np.unique(alike.argmax(axis=1))
        sent = [self._examples[self._places[i]] for i in best]
        if len(best) == len(self._texts):
            return sent, self._scorer([_backwards(example) for example in sent])
        alike[:, best] = -1
        others = np.unique(alike.argmax(axis=1))
        return sent, self._scorer([self._examples[self._places[i]] for i in others])


def _characters(tokens: Tokens) -> str:
    return "".join(chr(token) for token in tokens if token != NO_GUESS)


def _backwards(example: Example) -> Example:
    """A stand-in for a blind record where the file has none to spare: the same tokens, reversed."""
    ids = list(example.ids)
    for position, token in zip(positions(example), reversed(content(example)), strict=True):
        ids[position] = token
    return Example(tuple(ids), example.parts, example.trained)

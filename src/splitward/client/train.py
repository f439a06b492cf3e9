"""Train for real: decide whether the run may start, run it, and export the result."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from math import ceil
from pathlib import Path
from typing import Literal

from torch import Tensor

from splitward.client.connecting import connections, on_best_device, protections_for
from splitward.client.consent import Remote, require_consent
from splitward.client.corpus import RunData, load_run_data
from splitward.client.estimates.notice import describe_costs
from splitward.client.export import save_trained
from splitward.client.gate import PlanGate, leave_plan
from splitward.client.history import (
    STATEMENT,
    begin_history,
    read_history,
    recording,
    statement,
    write_view,
)
from splitward.client.loop import Progress, TrainingLoop
from splitward.client.memory import choose_stream, fit_stream, require_room_to_read
from splitward.client.run_folder import RunDescription, RunFolder, Selection
from splitward.client.start import Start, find_start
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.methods import NONE
from splitward.model.checkpoint import Checkpoint, open_checkpoint
from splitward.model.compute import Compute
from splitward.model.host import resident_bytes
from splitward.model.skeleton import Skeleton
from splitward.model.streamed import Stream
from splitward.plan_file import Plan, spec_in_full
from splitward.protections.mixins import TextMixin
from splitward.protections.stack import (
    ProtectionSpecs,
    StackChoice,
    earlier_forms,
)
from splitward.report.statement import loss_plot
from splitward.schemes.opening import open_session, scheme_of
from splitward.secret import digest
from splitward.settings import (
    DEFAULT_MAX_TOKENS,
    LAST_BLOCKS_AT_HOME,
    Cut,
    RunOptions,
    Strict,
    TrainSettings,
    parse_as,
)
from splitward.terminal import plural
from splitward.training.message_log import MessageLog
from splitward.training.session import Session
from splitward.training.step import IN_FLIGHT

log = logging.getLogger(__name__)

_TOKENS_ON_A_GPU, _MESSAGE_BYTES = 4096, 2**24


class Trained(Strict):
    """What a finished run came to, as kept in its `result.json`.

    Attributes:
        steps: How many optimiser steps it took.
        eval_loss: The exported weights' loss on held-out records, or None if there were none.
        exported: The folder in the run that holds the adapter or the model.
        eval_loss_before: The loss on those records before the first step, if it was measured.
        best_step: The step whose weights were exported, if the run keeps its best.
    """

    format: Literal[1] = 1
    steps: int
    eval_loss: float | None
    exported: str
    eval_loss_before: float | None = None
    best_step: int | None = None


def train(
    data: Path | str,
    out: Path | str,
    *,
    settings: TrainSettings = TrainSettings(),
    cut: Cut | None = None,
    protect: StackChoice | None = None,
    remote: Remote = Remote(),
    options: RunOptions = RunOptions(),
    columns: Columns = Columns(),
    progress: Callable[[Progress], None] = lambda progress: None,
) -> Trained:
    """Fine-tune a model on a file of records, at home or with servers.

    The same call again resumes from the last checkpoint, and gives the same weights.

    Args:
        data: A file of records.
        out: The run's folder. It gets `adapter/` in PEFT's format, or `model/` after full
            fine-tuning, `metrics.jsonl`, `loss.svg` and `statement.html`. It also holds the run's
            secret, so keep it private.
        settings: The model, and how to train it.
        cut: The blocks that stay on this machine. By default the plan's, or a tenth at each end.
        protect: A SPEC ("name:key=value+name"), a protection's class, or a list of them to
            stack. By default the plan's, or none.
        remote: The servers, and the grounds for using them. By default there are none.
        options: What to start from, evaluation, checkpoints, memory and checks of the server.
        columns: Which fields hold the text, and any system message or prompt template.
        progress: Called after each step.

    Returns:
        The steps taken, the last evaluation, and where the result is.

    Raises:
        InputError: If the input is bad, `out` holds another run, or a server could read the text
            and `remote` gives no grounds for that.
        SplitwardError: If a server stays out of reach or fails a check, or the loss is not finite.

    Example:
        >>> settings = splitward.TrainSettings(epochs=2)
        >>> trained = splitward.train("notes.jsonl", "run", settings=settings)
        >>> trained.exported
        'adapter'
    """
    require_consent(remote)
    folder = RunFolder(out)
    if plan := Plan.load(remote.plan) if remote.plan else None:
        cut, protect = cut or plan.cut, protect or plan.protect
        settings = plan.completing(settings)
    specs = protections_for(protect or NONE, remote)
    scheme_of(specs).require_trainable()
    options = _completed(options, remote, protected=bool(specs))
    start = find_start(options.start_from, folder)
    checkpoint = open_checkpoint(start.model_for(settings) if start else settings.model)
    settings = start.completing(settings, checkpoint) if start else settings
    settings = settings.model_copy(update={"model": checkpoint.pinned_name})
    cut = cut_for(checkpoint, settings, cut, specs)
    stream = choose_stream(
        checkpoint, settings, specs, remote, options.memory, folder.path, trains=True
    )
    with folder.locked():
        if not (remote.server or remote.record or stream):
            settings = on_best_device(checkpoint, settings, cut, specs)
        if not plan and "micro_batch_tokens" not in settings.model_fields_set:
            # A run keeps the size that it began with, on any device.
            begun = folder.run().settings.micro_batch_tokens if folder.started else None
            tokens = begun or choose_micro_batch(checkpoint, settings, cut, len(remote.server))
            settings = settings.model_copy(update={"micro_batch_tokens": tokens})
        before, load = resident_bytes(), partial(load_run_data, Path(data), columns, options)
        session, corpus = open_with_data(
            checkpoint, settings, cut, specs, folder, load, plan, stream
        )
        fit_stream(session, corpus.examples_run(session), trains=True)
        gate = PlanGate(plan, folder, session, corpus, remote, options, start) if plan else None
        resumed = _begin(folder, session, corpus, columns, options, start)
        if result := folder.result():
            log.info("this run has already finished")
            if not (folder.path / STATEMENT).exists():
                statement(folder.path)
            return parse_as(Trained, result, f"the result in {out} is not of format 1")
        read_history(folder)  # Its damage is refused before anything is written.
        _describe_data(corpus, session, planned=bool(plan))
        describe_costs(corpus, session, remote, options, folder.saved_steps(), before)
        folder.note_trained(corpus.trained_records)
        gate = gate if remote.server else None
        loop, weights = _take_steps(
            folder, session, corpus, remote, options, gate, progress, resumed=resumed
        )
        return _finish(folder, session, loop, weights)


def open_with_data(
    checkpoint: Checkpoint,
    settings: TrainSettings,
    cut: Cut,
    specs: ProtectionSpecs,
    folder: RunFolder,
    load: Callable[..., RunData],
    plan: Plan | None = None,
    stream: Stream | None = None,
) -> tuple[Session, RunData]:
    """Open a run's session, and have `load` read its examples as the run makes them."""
    # A run keeps the length that it began with. A plan covers no text past the audited one.
    stored = folder.run() if folder.started else None
    windows = bool(stored.windows) if stored else not plan
    choose_length = "max_tokens" not in settings.model_fields_set
    if stored and choose_length:
        settings = settings.model_copy(update={"max_tokens": stored.settings.max_tokens})
    choose_length &= not (stored or plan)
    session = open_session(checkpoint, settings, cut, specs, folder.secret(), stream=stream)
    if not stored:
        require_room_to_read(session)
    load = partial(load, choose_length=choose_length, windows=windows)
    corpus = _load_as_begun(session, folder, load)
    if choose_length and corpus.encoded.max_tokens != settings.max_tokens:
        # Protections rewrite the records before their length is known, and may pad to it.
        settings = settings.model_copy(update={"max_tokens": max(8, corpus.encoded.max_tokens)})
        issued = session.protections.remembered()
        session = open_session(checkpoint, settings, cut, specs, folder.secret(), stream=stream)
        session.protections.recall(issued)
    return session, corpus


def cut_for(
    checkpoint: Checkpoint, settings: TrainSettings, cut: Cut | None, specs: ProtectionSpecs
) -> Cut:
    """Give the user's cut, or the default. The last blocks of `--last-blocks` are the tail."""
    if not (last := settings.last_blocks):
        return cut or Cut.default(checkpoint.blocks)
    if any(each.method.alters or not issubclass(each.method, TextMixin) for each in specs):
        raise InputError(LAST_BLOCKS_AT_HOME)
    if last > (most := checkpoint.blocks - 2):
        raise InputError(f"--last-blocks must be {most} at most for {checkpoint.name}")
    if cut and cut.tail != last:
        raise InputError(f"with --last-blocks {last}, the tail of --cut must be {last} too")
    return cut or Cut(head=min(Cut.default(checkpoint.blocks).head, most + 1 - last), tail=last)


def _completed(options: RunOptions, remote: Remote, *, protected: bool) -> RunOptions:
    """Give the options with the defaults that depend on the route."""
    changes: dict[str, object] = {"keep_best": options.keep_best or bool(options.patience)}
    if options.eval_first is None and (options.holdout or options.eval_data):
        # Under a plan or a protection each send counts, so one more is the user's to ask for.
        changes["eval_first"] = not (remote.plan or (remote.server and protected))
    # At home there is no one to check, and a scheme that is not a split checks for itself.
    if not remote.server:
        changes["check_share"] = 0
    return options.model_copy(update=changes)


def _begin(
    folder: RunFolder,
    session: Session,
    corpus: RunData,
    columns: Columns,
    options: RunOptions,
    start: Start | None,
) -> bool:
    """Describe the run in its folder, and say whether it was there already."""
    selection = None
    if options.keep_best and options.eval_every:
        held_out = digest(*(repr((each.ids, each.trained)) for each in corpus.held_out)).hex()
        selection = Selection(
            eval_every=options.eval_every, patience=options.patience, held_out=held_out
        )
    if start:
        start.require_fit(session)
    wanted = RunDescription(
        settings=session.settings,
        revision=session.checkpoint.revision,
        cut=session.cut,
        protect=spec_in_full(session.protections.specs),
        holdout=options.holdout,
        data=corpus.fingerprint,
        tokens=corpus.encoded.digest,
        windows=corpus.windows,
        plain=corpus.encoded.plain,
        columns=columns,
        start=start.digest if start else None,
        selection=selection,
    )
    begin_history(folder)
    run = folder.begin(wanted)
    folder.keep_start(start.weights if start else {})
    return run.job != wanted.job


def _take_steps(
    folder: RunFolder,
    session: Session,
    corpus: RunData,
    remote: Remote,
    options: RunOptions,
    gate: PlanGate | None,
    progress: Callable[[Progress], None],
    *,
    resumed: bool,
) -> tuple[TrainingLoop, dict[str, Tensor]]:
    """Connect, put the command on record, and train. Gives the loop and the weights to export."""
    job, records = folder.run().job, len(corpus.train)
    passes = ceil(session.settings.records_sent(records) / records)
    if gate:
        gate.announce(job)
    message_log = MessageLog(folder.path, job, max_copies=options.max_copies)
    # At home nothing is sent, and two servers see no noise under their masks.
    exposed = len(remote.server) == 1
    # Settled just before the first message, so that a run which sends none spends none.
    settle = partial(gate.spend, job) if gate else partial(leave_plan, folder)
    with connections(remote, session) as opened, closing(message_log):
        loop = TrainingLoop(
            folder, job, opened, corpus, options, progress, resumed=resumed,
            message_log=message_log if exposed else None, before_sending=cache(settle),
        )  # fmt: skip
        with recording(
            folder, "train", remote, session, opened, tally=loop.tally,
            plan=gate and gate.summary(), records=corpus.encoded.records - options.holdout,
            held_out=options.holdout or len(corpus.held_out),
            passes=passes * corpus.encoded.most_examples,
            max_copies=options.max_copies, stops_early=bool(options.patience),
        ):  # fmt: skip
            if exposed:
                loop.warm_up_at_home(session)
            weights = loop.complete(session, remote.retry_seconds)
        if (copies := message_log.most_copies()) > 1:
            log.warning(
                "servers got %d noisy copies of some messages: count each as a send, in any "
                "epsilon or audit that you rely on",
                copies,
            )
    return loop, weights


def _finish(
    folder: RunFolder, session: Session, loop: TrainingLoop, weights: dict[str, Tensor]
) -> Trained:
    """Export the weights, draw the losses and write the result."""
    exported = save_trained(
        session.checkpoint, session.settings.tuning, weights, folder.path, run=folder.run(),
        specs=session.protections.specs,
    )  # fmt: skip
    if session.protections.changes_model:
        log.warning(
            "this protection trained layers of its own, which PEFT cannot hold, so %s alone "
            "is not the trained model: use `splitward generate`",
            exported,
        )
    trained = Trained(
        steps=session.step,
        eval_loss=loop.eval_loss,
        exported=exported.name,
        eval_loss_before=loop.eval_loss_before,
        best_step=loop.best.step if loop.best else None,
    )
    if lines := folder.metrics():
        write_view(folder.path / "loss.svg", loss_plot(lines, trained.best_step))
    folder.finish(trained)
    return trained


def _describe_data(corpus: RunData, session: Session, *, planned: bool) -> None:
    encoded = corpus.encoded
    log.info(
        "%s to train on and %d held out; %d shortened and %d dropped",
        plural(len(corpus.train), "record" if encoded.most_examples == 1 else "example"),
        *(len(corpus.held_out), encoded.truncated, encoded.dropped),
    )
    if encoded.most_examples > 1:
        log.info(
            "a record gives up to %d examples: count each as a send of it, in a plan's --epochs "
            "and in any epsilon",
            encoded.most_examples,
        )
    remedy = "a new plan with --max-tokens" if planned else "a new run with --max-tokens"
    for warning in encoded.warnings(session.checkpoint.max_positions, remedy):
        log.warning("%s", warning)
    if encoded.plain and encoded.truncated and not corpus.windows:
        log.warning("a new run with no plan would divide long texts into windows, and lose nothing")
    if (shape := session.protections.shape) and shape.tokens > DEFAULT_MAX_TOKENS:
        log.info(
            "each example is padded to %d tokens; a lower --max-tokens is faster", shape.tokens
        )


def choose_micro_batch(
    checkpoint: Checkpoint, settings: TrainSettings, cut: Cut, servers: int
) -> int:
    """Give the tokens of a micro-batch: few on a CPU, and many on a GPU, which waits for launches.

    They must also fit in its memory, and be small enough to cross while others are computed.
    """
    compute = Compute.choose(settings.device, settings.dtype)
    if not compute.is_accelerator or servers > 1:
        return settings.micro_batch_tokens
    size, held = compute.dtype.itemsize, Skeleton(checkpoint).activations(range(cut.head))
    limits = [_TOKENS_ON_A_GPU, compute.free_memory() // (8 * IN_FLIGHT * held * size)]
    if servers:
        limits.append(_MESSAGE_BYTES // (checkpoint.width * size))
    return max(settings.micro_batch_tokens, min(limits))


def _load_as_begun(session: Session, folder: RunFolder, load: Callable[..., RunData]) -> RunData:
    """A run goes on with its records rewritten as they were when it began, in whatever version."""
    if not folder.started:
        for notes in folder.survey.glob("*.json"):  # They may be of another file.
            notes.unlink()
        return load(session, survey=folder.survey)
    if any(folder.survey.glob("*.json")):
        return load(session, survey=folder.survey)
    for specs in earlier_forms(session.protections.specs):
        run = session.checkpoint, session.settings, session.cut, specs, folder.secret()
        then = open_session(*run, stream=session.stream)
        if (corpus := load(then)).encoded.digest == folder.run().tokens:
            session.protections.recall(then.protections.remembered())
            return corpus
    return load(session)

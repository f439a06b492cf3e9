"""Take a run to its last step, through broken links and wiped servers."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from torch import Tensor

from splitward.client.checking.trunk import CheckedTrunk, CheckFailed, CheckSchedule
from splitward.client.connecting import Backoff
from splitward.client.corpus import RunData
from splitward.client.run_folder import Best, RunFolder, chosen_state, model_weights
from splitward.errors import LinkError
from splitward.schemes.split import RemoteTrunk
from splitward.settings import RunOptions
from splitward.terminal import plural
from splitward.training.message_log import MessageLog
from splitward.training.session import Session, StepResult
from splitward.training.trunk import Trunk
from splitward.wire.connection import Connection
from splitward.wire.transport import log_if_slow

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 30
# Checkpoints cross the link too. Keep them to a twentieth of the time.
WORK_PER_CHECKPOINT = 20


@dataclass(frozen=True)
class Progress:
    """What `train` reports after each step. The byte counts are this command's so far."""

    result: StepResult
    total_steps: int
    eval_loss: float | None
    bytes_sent: int
    bytes_received: int


class TrainingLoop:
    """Takes a run to its last step: it logs, evaluates, checkpoints and reconnects."""

    def __init__(
        self,
        folder: RunFolder,
        job: str,
        connections: Sequence[Connection],
        corpus: RunData,
        options: RunOptions,
        progress: Callable[[Progress], None],
        *,
        resumed: bool,
        message_log: MessageLog | None,
        before_sending: Callable[[], None],
    ) -> None:
        """`resumed` says that an earlier command may have sent part of this run."""
        self._folder, self._job, self._connections = folder, job, connections
        self._corpus, self._options, self._progress = corpus, options, progress
        self._message_log, self._before_sending = message_log, before_sending
        self._checked: CheckedTrunk | None = None
        self._unlogged: StepResult | None = None
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        self._saved_step = self._good_step = 0
        self._resumed, self._broken_tries = resumed, 0
        self._schedule = None if options.check_share == 0 else CheckSchedule(options.check_share)
        self._first_state: dict[str, Tensor] = {}
        """What to go back to, until there is a good checkpoint."""
        self.eval_loss: float | None = None
        self.eval_loss_before: float | None = None
        self.best: Best | None = None
        self._taken: tuple[int, int] | None = None

    def warm_up_at_home(self, session: Session) -> None:
        """Take the steps that would cross unprotected. They leave the trunk as it is, so it need
        only be run here, a block at a time."""
        steps, state = session.protections.forward_only_steps(), self._folder.state() or {}
        if int(state.get("ends/adam.steps", 0)) >= steps:
            return
        log.info("the protection's warm-up would cross unprotected, so it runs on this machine")
        session.connect(before_sending=self._before_sending, stream=not session.settings.full)
        self._resume(session)
        self._evaluate_first(session)
        for result in islice(session.train(self._corpus.train), steps - session.step):
            self._unlogged = result
            self._record(session)
        self._folder.save(session.state_dict())
        self._folder.accept()
        session.close()

    def complete(self, session: Session, retry_seconds: float | None) -> dict[str, Tensor]:
        """Train to the end, and give the trained weights of all three slices."""
        session.share_openings = not self._options.repeat_openings
        if not self._folder.has_good_checkpoint:
            own = session.state_dict(trunk=False)
            self._first_state = {name: _kept(each) for name, each in own.items()}
        patience, joined, furthest = Backoff(retry_seconds), False, 0
        while True:
            try:
                if joined and not session.rejoin():
                    log.warning("the server no longer has this job; going back to the checkpoint")
                    self._reject_if_unshown()
                    joined = False
                if not joined:
                    self._start(session)
                    joined = True
                patience.connected()
                self._record(session)
                self._evaluate_first(session)
                steps = session.train(self._corpus.train)
                while not self._is_out_of_patience(session.step) and (result := next(steps, None)):
                    self._unlogged = result
                    self._record(session)
                    # Steps taken again do not count, or a server that keeps dying is tried forever.
                    if session.step > furthest:
                        furthest = session.step
                        patience.progressed()
                break
            except LinkError as error:
                self._broken_tries += joined
                try:
                    patience.wait(error)
                except LinkError:
                    self._reject_if_unshown()
                    raise
            except CheckFailed:
                session.distrust_server()
                log.warning("the run is back at step %d, its last good one", self._folder.reject())
                raise
        self._folder.accept()
        self._release()
        if self._checked:
            log.info("%s", self._summary(self._checked.schedule))
        try:
            session.close()
        except LinkError as error:
            log.warning("the job stays on the server until it expires: %s", error)
        if self.best:
            self.eval_loss = self.best.loss
            log.info("the lowest held-out loss was after step %d, which is kept", self.best.step)
        return model_weights(chosen_state(self._folder.state() or {}))

    def tally(self) -> dict[str, Any]:
        """Give what the run's history keeps of this command: steps, checks and noisy copies."""
        checked = self._schedule.checks if self._schedule else 0
        copies = self._message_log.most_copies() if self._message_log else 0
        return {"steps": self._taken, "checked": checked, "copies": copies}

    def _start(self, session: Session) -> None:
        def check(trunk: Trunk) -> Trunk:
            if not (self._schedule and isinstance(trunk, RemoteTrunk)):
                return trunk
            self._checked = CheckedTrunk(trunk, self._schedule, session.compute.device)
            return self._checked

        self._checked = None
        session.connect(
            *self._connections,
            job=self._job,
            message_log=self._message_log,
            wrap=check,
            before_sending=self._before_sending,
        )
        self._resume(session)

    def _resume(self, session: Session) -> None:
        if state := self._folder.state():
            session.load_state_dict(state)
            log.info("resuming after step %d", session.step)
        else:
            if self._first_state:
                session.load_state_dict(self._first_state, trunk=False)
            if start := self._folder.start():
                # Layers that the start has no weights for begin as in any run.
                fresh = session.state_dict()
                session.load_state_dict(
                    {name: start.get(name.partition("/")[2], fresh[name]) for name in fresh}
                )
        self.best = Best.within(state or {})
        self._unlogged, self._saved_step = None, session.step
        lines = self._folder.rewind(session.step)
        losses = (line["eval_loss"] for line in reversed(lines) if "eval_loss" in line)
        self.eval_loss = next(losses, None)
        self.eval_loss_before = lines[0].get("eval_loss_before") if lines else None

    def _evaluate_first(self, session: Session) -> None:
        """Its loss waits for the first step's line, since metrics have no line but a step's."""
        due = self._options.eval_first and not session.step and self.eval_loss_before is None
        if due and self._corpus.held_out:
            for _ in session.warm_up(self._corpus.train):
                pass
            with log_if_slow("evaluating"):
                self.eval_loss = self.eval_loss_before = session.evaluate(self._corpus.held_out)
            log.info("before the first step, the held-out loss is %.4f", self.eval_loss)

    def _is_out_of_patience(self, step: int) -> bool:
        best, patience, every = self.best, self._options.patience, self._options.eval_every
        return bool(best and patience and every and step >= best.step + patience * every)

    def _record(self, session: Session) -> None:
        """All that follows a step. It writes only once the link has done its part."""
        if (result := self._unlogged) is None:
            return
        options, line = self._options, asdict(result)
        total = session.settings.total_steps(len(self._corpus.train))
        last = result.step == total
        if result.step == 1 and self.eval_loss_before is not None:
            line["eval_loss_before"] = self.eval_loss_before
        if self._corpus.held_out and (last or result.step % (options.eval_every or total) == 0):
            with log_if_slow("evaluating"):
                self.eval_loss = line["eval_loss"] = session.evaluate(self._corpus.held_out)
        started, every = time.monotonic(), options.checkpoint_every
        due = result.step % every == 0 if every else started > self._checkpoint_due
        # A step of a protection's warm-up is no model to end with.
        competes = options.keep_best and result.step > session.protections.forward_only_steps()
        loss = line.get("eval_loss") if competes else None
        # Fetched after every evaluation, or the server would learn which of them were the best.
        state = session.state_dict() if last or due or loss is not None else None
        if state and loss is not None and (self.best is None or loss < self.best.loss):
            self.best = Best.of(loss, state)
        self._folder.log(line)
        taken = result.step, *(self._taken or ())
        self._taken = min(taken), max(taken)
        self._unlogged = None
        self._accept_if_checked()
        if state:
            self._folder.save(state | (self.best.entries() if self.best else {}))
            self._saved_step = session.step
            self._accept_if_checked()
            cost = time.monotonic() - started
            self._checkpoint_due = started + max(CHECKPOINT_SECONDS, WORK_PER_CHECKPOINT * cost)
        sent = sum(connection.traffic.sent for connection in self._connections)
        received = sum(connection.traffic.received for connection in self._connections)
        self._progress(Progress(result, total, self.eval_loss, sent, received))

    def _accept_if_checked(self) -> None:
        if not self._checked or self._checked.verified_steps >= self._saved_step:
            self._folder.accept()
            self._release()
        if self._first_state and self._folder.has_good_checkpoint:
            self._first_state = {}

    def _release(self) -> None:
        """The steps before a checkpoint that was just accepted are never taken again."""
        if self._message_log and self._saved_step > self._good_step:
            self._message_log.release(self._saved_step)
            self._good_step = self._saved_step

    def _summary(self, schedule: CheckSchedule) -> str:
        """It says that all passed only if every reply had its chance of being checked."""
        tries = plural(self._broken_tries, "try", "tries")
        unchecked = {
            f"all the replies of {tries} that broke off": self._broken_tries,
            "what an earlier command left unfinished": self._resumed,
            "evaluations": self._corpus.held_out,
        }
        if not (found := [what for what, happened in unchecked.items() if happened]):
            return schedule.summary()
        return (
            f"checked {schedule.checks} of {plural(schedule.steps, 'step')}, with no fault in "
            f"those. The checks do not cover {', or '.join(found)}"
        )

    def _reject_if_unshown(self) -> None:
        """Going away must not let a server keep the steps that it was about to be caught in."""
        if self._checked and self._checked.owes_a_step:
            self._folder.reject()


def _kept(value: Tensor) -> Tensor:
    """A copy, bit for bit. Adam's moments start as zeros, which need take no memory."""
    if value.any() or value.signbit().any():
        return value.clone()
    return value.new_zeros(()).expand_as(value)

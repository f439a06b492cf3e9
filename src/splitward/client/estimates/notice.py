"""Tell the user of `train` what its remaining steps will take."""

import logging

from splitward.client.consent import Remote
from splitward.client.corpus import RunData
from splitward.client.estimates.costs import Estimator
from splitward.client.estimates.workload import Workload
from splitward.model.openings import longest_sharing
from splitward.protections.mixins import TextMixin
from splitward.schemes.opening import scheme_of
from splitward.schemes.split import Split
from splitward.settings import (
    RunOptions,
)
from splitward.terminal import plural
from splitward.training.session import Session

log = logging.getLogger(__name__)


def describe_costs(
    corpus: RunData, session: Session, remote: Remote, options: RunOptions, done: int, before: int
) -> None:
    """Log the estimate of the steps after `done`. `before` is the memory before any weight."""
    settings, protections = session.settings, session.protections
    if (left := settings.total_steps(len(corpus.train)) - done) <= 0:
        return
    evaluations = -(-left // (options.eval_every or left)) + bool(options.eval_first and not done)
    on_text = all(isinstance(each, TextMixin) for each in protections)
    shares = on_text and not (remote.server or options.repeat_openings or settings.last_blocks)
    work = Workload.of(
        corpus.train, settings, protections, longest=corpus.encoded.longest, done=done,
        evaluated=evaluations * len(corpus.held_out),
        share_up_to=longest_sharing(session.checkpoint) if shares else 0,
    )  # fmt: skip
    estimator = Estimator(session.checkpoint, settings, session.cut, work, before)
    steps, scheme = plural(left, "more step" if done else "step"), scheme_of(protections.specs)
    if not remote.server and scheme is Split:
        home = estimator.at_home(options.memory, fits=not session.stream)
        log.info("%s should take %s", steps, home)
    elif remote.server and (estimate := estimator.through(scheme, options.check_share)):
        log.info("%s should take %s, given %s", steps, estimate, estimator.assumed.server)

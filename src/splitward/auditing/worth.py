"""The losses that say whether a trial's model was worth training: untuned, and trained at home.

They run through the audit's own server, unrecorded. A split computes the same numbers as the whole
model, and the audit then holds the trunk only once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from splitward.auditing.bench import Bench
from splitward.auditing.running import Stage, fine_tune
from splitward.data.example import Example
from splitward.settings import Cut
from splitward.training.session import Session
from splitward.wire.connection import Connection


def untuned_loss(bench: Bench, cut: Cut, held_out: Sequence[Example]) -> float:
    """The public model's loss on these records, before any training."""
    with _whole_model(bench, cut) as session:
        loss = session.evaluate(held_out)
        session.trunk.delete()
    return loss


def home_loss(bench: Bench, cut: Cut, unprotected: float, stage: Stage) -> float:
    """The held-out loss of the same training with no server, on every block.

    That is the `unprotected` trial's, unless the trial froze its head or rounded what it sent.
    """
    if not (bench.settings.freeze_head or bench.settings.wire_int8):
        return unprotected
    options = bench.options.model_copy(update={"new_tokens": 0, "answers": False})
    with _whole_model(bench, cut) as session:
        return fine_tune(session, bench.draw, options, stage).loss


@contextmanager
def _whole_model(bench: Bench, cut: Cut) -> Iterator[Session]:
    session = bench.session(cut, (), freeze_head=False, wire_int8=False)
    connection = Connection(bench.server().dial)
    try:
        session.connect(connection)
        yield session
    finally:
        connection.hang_up()

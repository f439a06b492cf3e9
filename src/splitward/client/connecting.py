"""Reach the trunk, on a server or in this process, and keep trying for a bounded time."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from splitward.attestation.handshake import attest_server
from splitward.attestation.policy import Policy
from splitward.client.consent import RETRY_SECONDS, Remote
from splitward.data.example import Example, Part
from splitward.errors import InputError, LinkError, SplitwardError
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import available_mps
from splitward.model.quantised import bytes_saved
from splitward.model.skeleton import require_fit
from splitward.protections.mixins import TextMixin
from splitward.protections.stack import (
    Plugins,
    ProtectionSpecs,
    StackChoice,
    parse_protections,
    plugins_in,
)
from splitward.schemes.opening import TWO_SERVERS, open_session, scheme_of
from splitward.schemes.split import Split
from splitward.secret import Secret
from splitward.server.service import LocalLink, Service
from splitward.settings import Cut, TrainSettings
from splitward.training.session import Session
from splitward.wire.connection import Connection, Link
from splitward.wire.grpc_client import GrpcLink
from splitward.wire.tls import Identity
from splitward.wire.transcript import Recorder, make_transcript_dir
from splitward.wire.transport import NOTICE_SECONDS, UNLIMITED, Busy, Unanswered

log = logging.getLogger(__name__)

# An address that has never answered is more likely wrong than down.
_FIRST_CONTACT_SECONDS = 15

T = TypeVar("T")


def protections_for(protect: StackChoice, remote: Remote, plugins: Plugins = ()) -> ProtectionSpecs:
    """Resolve a stack. Two servers need a scheme for two, and with none it is left out."""
    specs = tuple(parse_protections(protect, plugins))
    if len(remote.server) == 2 and scheme_of(specs).servers == 1:
        return *specs, *parse_protections(TWO_SERVERS)
    return specs[:-1] if not remote.server and scheme_of(specs[-1:]).servers == 2 else specs


def on_best_device(
    checkpoint: Checkpoint, settings: TrainSettings, cut: Cut, specs: ProtectionSpecs
) -> TrainSettings:
    """Move a run at home to a Mac's GPU, unless the user chose a device or it cannot run there.

    That GPU has no float64, which noise needs, and lacks some models' operations. So it takes only
    LoRA with no protection of tensors, and only after a step of the model has worked there.
    """
    device, plain = available_mps(), all(issubclass(each.method, TextMixin) for each in specs)
    if settings.device != "auto" or not device or not plain or settings.full:
        return settings
    moved = settings.model_copy(update={"device": device})
    trial = [
        Example(tuple(range(n)), (Part.RESPONSE,) * n, (False, *[True] * (n - 1))) for n in (3, 5)
    ]
    try:
        open_session(checkpoint, moved, cut, (), Secret.from_seed(0)).train_step(trial, lr=0.0)
    except (RuntimeError, TypeError, SplitwardError) as error:
        log.info("this model trains on the CPU, since it cannot on %s: %.200s", device, error)
        return settings
    finally:
        gc.collect()  # The trial's slices.
    log.info("training on %s; --device cpu keeps to the CPU", device)
    return moved


def require_room_at_home(session: Session) -> None:
    """Refuse a session whose whole model, with its trunk as asked for, does not fit here."""
    checkpoint, compute = session.checkpoint, session.compute
    trunk = session.cut.ranges(checkpoint.blocks)[1]
    require_fit(
        checkpoint, compute, less=bytes_saved(checkpoint, trunk, compute, session.settings.quantize)
    )


@contextmanager
def connections(remote: Remote, session: Session) -> Iterator[list[Connection]]:
    """Give a connection for each server, not yet dialled, or none for a split at home."""
    checkpoint, specs = session.checkpoint, session.protections.specs
    dials: list[Callable[[], Link]] = []
    if remote.server and remote.certs:
        identity = Identity.load(remote.certs, "client")
        dials = [_dial(address, identity, remote, checkpoint.revision) for address in remote.server]
    elif not session.stream:
        require_room_at_home(session)
        if remote.record or scheme_of(specs) is not Split:
            service = Service(checkpoint, session.compute, UNLIMITED, plugins=plugins_in(specs))
            dials = [partial(LocalLink, service)]
    folders = [remote.record] * len(dials)
    if remote.record and len(dials) > 1:
        names = [f"server-{number}" for number in range(1, len(dials) + 1)]
        make_transcript_dir(remote.record, names)
        folders = [remote.record / name for name in names]
        log.warning("together, the two transcripts in %s are as private as the text", remote.record)
    with ExitStack() as stack:
        opened = []
        for dial, folder in zip(dials, folders, strict=True):
            recorder = stack.enter_context(Recorder(folder, session.manifest)) if folder else None
            opened.append(Connection(dial, recorder, metered=bool(remote.server)))
            stack.callback(opened[-1].hang_up)
        yield opened


def _dial(address: str, identity: Identity, remote: Remote, revision: str) -> Callable[[], Link]:
    if remote.attestation is None:
        return partial(GrpcLink, address, identity, waits=remote.waits)
    policy = Policy.load(remote.attestation)
    found = Backoff(remote.retry_seconds).until(
        lambda: attest_server(address, identity, policy, revision=revision, waits=remote.waits)
    )
    if found.dial is None:
        reasons = found.appraisal.explanation()
        raise InputError(f"{address} is not attested, so nothing was sent:\n{reasons}")
    log.info("%s passed attestation at every level", address)
    return found.dial


class Backoff:
    """Backs off after each LinkError, and gives up once they have lasted too long."""

    def __init__(self, seconds: float | None) -> None:
        """None is the default of --retry-seconds."""
        self._seconds = seconds
        self._reached = False
        self._since: float | None = None
        self._pause = self._next_notice = 0.0

    def connected(self) -> None:
        self._reached = True

    def progressed(self) -> None:
        self._since, self._pause, self._next_notice = None, 0.0, 0.0

    def until(self, attempt: Callable[[], T]) -> T:
        """Give the result of the first attempt that meets no LinkError."""
        while True:
            try:
                return attempt()
            except LinkError as error:
                self.wait(error)

    def wait(self, error: LinkError) -> None:
        now, busy = time.monotonic(), isinstance(error, Busy)
        if self._since is None:
            self._since = now - (error.seconds if isinstance(error, Unanswered) else 0)
        self._reached |= busy
        allowed = self._seconds
        if allowed is None:
            allowed = RETRY_SECONDS if self._reached else _FIRST_CONTACT_SECONDS
        left = self._since + allowed - now
        if left <= 0:
            remedy = "check the server" + ("" if self._reached else " and its address")
            raise LinkError(
                f"{error}. Gave up after {now - self._since:.0f} s (--retry-seconds): "
                f"{'wait until it has room' if busy else remedy}, then run the same command again"
            ) from None
        if now >= self._next_notice:
            log.warning("%s; trying again for up to %d s", error, math.ceil(left))
            self._next_notice = now + NOTICE_SECONDS
        time.sleep(min(self._pause, left))
        self._pause = min(5.0, 2 * self._pause + 0.2)

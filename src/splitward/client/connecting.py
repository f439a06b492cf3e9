"""Reach the trunk, on a server or in this process, and keep trying for a bounded time."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest

from splitward.attestation.handshake import attest_server
from splitward.attestation.policy import Policy
from splitward.client.options import Remote
from splitward.errors import InputError, LinkError
from splitward.model.skeleton import require_fit
from splitward.protections.stack import ProtectionSpecs, parse_protections, servers_for
from splitward.server.limits import UNLIMITED
from splitward.server.service import LocalLink, Service
from splitward.training.session import Session, manifest_for
from splitward.wire.connection import Connection, Link
from splitward.wire.dialing import GrpcLink
from splitward.wire.tls import Identity
from splitward.wire.transcript import Recorder, claim_folder

log = logging.getLogger(__name__)

# An address that has never answered is more likely wrong than down.
_FIRST_CONTACT_SECONDS = 15


def protections_for(protect: str, remote: Remote) -> ProtectionSpecs:
    """Two servers mean `masked`, and with none there is no one to mask from."""
    specs = tuple(parse_protections(protect))
    if len(remote.server) == 2 and servers_for(specs) == 1:
        return *specs, *parse_protections("masked")
    return specs[:-1] if not remote.server and servers_for(specs[-1:]) == 2 else specs


@contextmanager
def connections(remote: Remote, session: Session) -> Iterator[list[Connection]]:
    """One for each server, not yet dialled."""
    checkpoint = session.checkpoint
    dials: list[Callable[[], Link]]
    if remote.server and remote.certs:
        identity = Identity.load(remote.certs, "client")
        dials = [_dial(address, identity, remote, checkpoint.revision) for address in remote.server]
    else:
        require_fit(checkpoint, session.compute)
        dials = [partial(LocalLink, Service(checkpoint, session.compute, UNLIMITED))]
    manifest = manifest_for(checkpoint, session.cut, session.ends.protections.specs)
    folders = [remote.record]
    if remote.record and len(dials) > 1:
        names = [f"server-{number}" for number in range(1, len(dials) + 1)]
        claim_folder(remote.record, names)
        folders = [remote.record / name for name in names]
        log.warning("together, the two transcripts in %s are as private as the text", remote.record)
    with ExitStack() as stack:
        opened = []
        for dial, folder in zip_longest(dials, folders):
            recorder = stack.enter_context(Recorder(folder, manifest)) if folder else None
            opened.append(Connection(dial, recorder))
            stack.callback(opened[-1].hang_up)
        yield opened


def _dial(address: str, identity: Identity, remote: Remote, revision: str) -> Callable[[], Link]:
    if remote.attestation is None:
        return partial(GrpcLink, address, identity)
    found = attest_server(address, identity, Policy.load(remote.attestation), revision=revision)
    if found.dial is None:
        reasons = found.appraisal.explanation()
        raise InputError(f"{address} is not attested, so nothing was sent:\n{reasons}")
    log.info("%s passed attestation at every level", address)
    return found.dial


class Patience:
    """Backs off after each LinkError, and gives up once they have lasted too long."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._reached = False
        self._since: float | None = None
        self._pause = 0.0

    def connected(self) -> None:
        self._reached = True

    def progressed(self) -> None:
        self._since, self._pause = None, 0.0

    def wait(self, error: LinkError) -> None:
        self._since = self._since or time.monotonic()
        allowed = self._seconds if self._reached else min(self._seconds, _FIRST_CONTACT_SECONDS)
        left = self._since + allowed - time.monotonic()
        if left <= 0:
            raise LinkError(
                f"{error}. Gave up after {allowed:g} s: check the server and its address, then "
                "run the same command again"
            ) from None
        if not self._pause:
            log.warning("%s; trying again for up to %g s", error, allowed)
        time.sleep(min(self._pause, left))
        self._pause = min(5.0, 2 * self._pause + 0.2)

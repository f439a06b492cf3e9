"""Keep a run's history, and the statement made from it.

What a server gets is noted at the connection, from the frames themselves, and is on disk before
the first frame of its kind leaves. So a kill can make the history say too much, never too little.
"""

import getpass
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from splitward.client.checking.trunk import CheckFailed
from splitward.client.consent import Remote
from splitward.client.run_folder import HISTORY, RunFolder
from splitward.errors import InputError, LinkError, ProtocolError, SplitwardError
from splitward.files import sha256_of, write_private
from splitward.protections.stack import spec_text
from splitward.report.statement import Command, Ending, History, Sent, Use, statement_page
from splitward.schemes.opening import scheme_of
from splitward.settings import parse_as
from splitward.storage import RESTORE, read_json, write_json
from splitward.training.session import Session
from splitward.wire.connection import Connection
from splitward.wire.frames import Frame

log = logging.getLogger(__name__)

STATEMENT = "statement.html"
_REMEDY = f"{RESTORE}, or move it away, and the statement will say that the run's past is unknown"
_ENDINGS: dict[type[BaseException], Ending] = {
    CheckFailed: "failed_check",
    ProtocolError: "bad_reply",
    LinkError: "link_lost",
    BaseException: "stopped",
}


def statement(run: Path | str) -> History:
    """Write a run's `statement.html` again, and give the history that it tells.

    `train` keeps the page up to date, and so do `generate` and `evaluate` through a server. This
    is for a page that was lost, for a run of version 0.1.0, and for programs that want the facts.

    Args:
        run: The folder that `train` wrote.

    Returns:
        Each command with its servers, its consent and how it ended.

    Raises:
        InputError: If the folder is no run, its history is damaged, or it cannot be written to.

    Example:
        >>> splitward.statement("run").exposure
        'home'
    """
    return amend_history(RunFolder(run), lambda history: None)


def begin_history(folder: RunFolder) -> None:
    """Call it before a run is described, so that a run with no history is one that lost it."""
    if not (folder.exists or (folder.path / HISTORY).exists()):
        write_json(folder.path / HISTORY, History().model_dump(mode="json"))


def read_history(folder: RunFolder) -> History | None:
    """Give the stored history, if there is one, or refuse it as damaged."""
    if not os.path.lexists(path := folder.path / HISTORY):
        return None
    what = f"{path} is not a history that this version can read"
    return parse_as(History, read_json(path, _REMEDY), what)


def amend_history(folder: RunFolder, change: Callable[[History], object]) -> History:
    """Let `change` alter the lists of the stored history, and write it and its statement."""
    run, path = folder.run(), folder.path / HISTORY
    try:
        # Several commands may answer from one run at once.
        with FileLock(folder.path / ".history.lock", 60, mode=0o600):
            history = read_history(folder) or History(
                unknown_past="older" if run.format == 1 else "lost"
            )
            change(history)
            write_json(path, history.model_dump(mode="json"))
            model = Path(run.settings.model).name.partition("@")[0]
            write_view(
                folder.path / STATEMENT, statement_page(history, run=run.job[:12], model=model)
            )
    except PermissionError as error:
        raise InputError(
            f"the history of {folder.path} cannot be written ({error.strerror}), and nothing is "
            "sent without a record of it"
        ) from None
    return history


def write_view(path: Path, markup: str) -> None:
    """Write a page or a picture with a checksum at its end. One that has changed is set aside."""

    def sealed(content: bytes) -> bytes:
        return content + b"\n<!-- %s -->\n" % hashlib.sha256(content).hexdigest().encode()

    if path.is_file() and (old := path.read_bytes()) != sealed(old[: -len(sealed(b""))]):
        aside = path.replace(path.with_stem(f"{path.stem}-changed-{sha256_of(path)[:8]}"))
        log.warning("%s is not as splitward wrote it, and is now %s", path, aside.name)
    write_private(path, sealed(markup.encode(errors="replace")))


@contextmanager
def recording(
    folder: RunFolder,
    command: Command,
    remote: Remote,
    session: Session,
    connections: Sequence[Connection],
    *,
    tally: Callable[[], dict[str, Any]] = dict,
    **facts: Any,
) -> Iterator[None]:
    """Put a command on its run's record, with all that it sends. Answers at home are left out.

    `facts` are further fields of its `Use`, and `tally` gives those that are known at its end.
    """
    if command != "train" and not remote.server:
        yield
        return
    protections, scheme = session.protections, scheme_of(session.protections.specs)
    use = Use(
        command=command,
        began=datetime.now(UTC),
        user=_account(),
        servers={address: [] for address in remote.server},
        trusted=remote.trust_server,
        independent=remote.independent_servers,
        policy=sha256_of(remote.attestation) if remote.attestation and remote.server else None,
        protect=spec_text(protections.specs),
        rewrites=protections.rewrites,
        assumption=scheme.assumption,
        checks_replies=scheme.checks_replies,
        continues=folder.run().start is not None,
        transcript=remote.record is not None,
        **facts,
    )
    entry, ending = _Entry(folder, use), "done"
    for address, connection in zip(remote.server, connections, strict=False):
        connection.before_sending = partial(entry.note_frame, address)
    try:
        yield
    except BaseException as error:
        ending = next(name for kind, name in _ENDINGS.items() if isinstance(error, kind))
        raise
    finally:
        try:
            entry.update(ending=ending, **tally())
        except (OSError, SplitwardError) as error:
            log.warning("how this command ended is not in the run's statement: %s", error)


class _Entry:
    """One command's place in a history, which other commands may be adding to."""

    def __init__(self, folder: RunFolder, use: Use) -> None:
        self._folder, self._use, self._lock = folder, use, threading.RLock()
        self.update()

    def note_frame(self, address: str, frame: Frame) -> None:
        with self._lock:
            servers, kind = self._use.servers, _kind_of(frame)
            if kind and kind not in servers[address]:
                self.update(servers=servers | {address: [*servers[address], kind]})

    def update(self, **fields: Any) -> None:
        def put(history: History) -> None:
            uses = history.uses
            index = uses.index(self._use) if self._use in uses else len(uses)
            uses[index : index + 1] = [changed]

        with self._lock:
            changed = self._use.model_copy(update=fields)
            amend_history(self._folder, put)
            self._use = changed


def _kind_of(frame: Frame) -> Sent | None:
    """A pass says what it is of, in its own fields or, in an offload, `within`."""
    label = frame.fields.get("within", frame.fields)
    if frame.op == "backward" or frame.fields.get("backward"):
        return "gradients"
    if label.get("mode") == "generate":
        return "prompts"
    if "mode" in label:
        return "held_out" if label.get("phase") == "evaluation" else "training"
    known: dict[str, Sent] = {"apply": "updates", "load": "weights", "upload": "weights"}
    return known.get(frame.op, "other" if frame.tensors else None)


def _account() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"number {os.getuid()}"

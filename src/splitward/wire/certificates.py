"""The one set-up step: a folder with an authority, and a subfolder for each party."""

import re
from collections.abc import Sequence
from pathlib import Path

from splitward.errors import InputError
from splitward.files import private_dir
from splitward.wire.tls import Identity

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_HOST = re.compile(
    r"[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*"
)


def make_certificates(
    folder: Path | str,
    hosts: Sequence[str] = (),
    *,
    server: str | None = None,
    clients: Sequence[str] = (),
) -> list[Path]:
    """Certify `server` for `hosts`, and each of `clients`. With no names: `server` and `client`."""
    folder = Path(folder)
    # A string is a sequence too, of its letters.
    hosts, clients = ([each] if isinstance(each, str) else each for each in (hosts, clients))
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise InputError(f"{folder} cannot be a folder: a file is in its way")
    if not server and not clients:
        server, clients = "server", ["client"]
    if bool(server) != bool(hosts):
        raise InputError("a server, and only a server, needs --host: the name that clients dial")
    for host in hosts:
        if not _HOST.fullmatch(host):
            raise InputError(f"--host {host!r} must be a host name or an IP address, with no port")
    parties = [*([(server, hosts)] if server else []), *((name, ()) for name in clients)]
    taken = {"authority"}
    for name, _ in parties:
        if not _NAME.fullmatch(name):
            raise InputError(f"{name!r} is no name for a party: use letters, digits, - and _")
        if name in taken or (folder / name).exists():
            raise InputError(
                f"{folder / name} is taken, and a key is never overwritten. Add a party under "
                "another name with --server NAME or --client NAME"
            )
        taken.add(name)
    if not (folder / "authority").exists():
        if any(folder.glob("*/authority.pem")):
            raise InputError(f"{folder / 'authority'} is missing; put it back to add a party")
        if not folder.exists():
            private_dir(folder)
        Identity.new_authority().save(folder / "authority")
    authority = Identity.load(folder / "authority", "authority")
    for name, names in parties:
        authority.issue(name, names).save(folder / name)
    return [folder / name for name, _ in parties]

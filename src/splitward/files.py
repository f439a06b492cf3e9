"""Owner-only files, atomic writes and locked folders, for all that is as private as the data."""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from splitward.errors import InputError

_LOCK, _DRAFTS = ".lock", ".splitward-drafts"


def require_dir_possible(path: Path) -> None:
    """Raise `InputError` if a file stands where `path`, or a parent of it, must be a folder."""
    for each in (path, *path.parents):
        if os.path.lexists(each) and not each.is_dir():
            raise InputError(f"{each} is a file, where a folder is needed; name another place")


def make_dir(path: Path, mode: int = 0o777) -> Path:
    """Create the folder `path`. One that exists is left as it is."""
    require_dir_possible(path)
    try:
        path.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"the folder {path} cannot be made: {error.strerror}") from None
    return path


def private_dir(path: Path) -> Path:
    """Create a folder that only its owner can enter. One that exists is left as it is."""
    return make_dir(path, 0o700)


def cache_folder(name: str) -> Path | None:
    """Give a folder in the user's cache. SPLITWARD_CACHE names another cache or, if empty, none."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "splitward"
    chosen = os.environ.get("SPLITWARD_CACHE", str(usual))
    return Path(chosen) / name if chosen else None


def open_private(path: Path, mode: str) -> BinaryIO:
    """Open a binary file that is owner-only from its first byte."""
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))  # type: ignore[return-value]


def draft_of(path: Path) -> Path:
    """Where `atomic_write` writes, and so what a kill can leave behind."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write an owner-only file that takes the place of `path` whole, or not at all."""
    draft = draft_of(path)
    # Opened anew, since writing to a link would change the file that it points to.
    draft.unlink(missing_ok=True)
    try:
        with open_private(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_private(path: Path, content: bytes) -> None:
    """Write `content` to an owner-only file, whole or not at all."""
    with atomic_write(path) as file:
        file.write(content)


@contextmanager
def draft_dir(folder: Path, writer: str = "") -> Iterator[Path]:
    """An empty private place in `folder`, for files that a library writes by name.

    A `writer` that does not hold the folder's lock names itself, and gets a place of its own.
    """
    place = folder / f"{_DRAFTS}{writer and '-'}{writer}"
    shutil.rmtree(place, ignore_errors=True)
    place.mkdir(0o700)
    try:
        yield place
    finally:
        shutil.rmtree(place)


def sha256_of(path: Path) -> str:
    """The SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync_private(draft: Path) -> Path:
    """Make a file that a library wrote owner-only, and wait until it is on disk."""
    draft.chmod(0o600)
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    return draft


def lock_folder(path: Path) -> AbstractContextManager[None]:
    """Hold the folder `path` against other splitward commands, or raise `InputError`."""
    return lock_file(path / _LOCK, path)


@contextmanager
def lock_file(file: Path, path: Path) -> Iterator[None]:
    """Hold `path` against other splitward commands, by the empty `file`, or raise `InputError`."""
    from filelock import FileLock, Timeout  # Slow to import, and `--help` takes no lock.

    # Taking a lock empties its file.
    if file.is_symlink() or (file.exists() and (file.is_dir() or file.stat().st_size)):
        raise InputError(f"{file} is not splitward's lock; move it, or choose another --out")
    lock = FileLock(file, mode=0o600, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{path} is in use by another splitward command") from None
    try:
        yield
    finally:
        lock.release()


def claim_folder(
    path: Path, marker: str, kind: str, earlier: Collection[str] = ()
) -> AbstractContextManager[None]:
    """Hold a folder that is new or empty, or that has the file `marker` of an earlier `kind`.

    `earlier` are the files that a start writes before the marker, and leaves if it fails.
    """
    names = {file.name for file in private_dir(path).iterdir()}
    begun = {_LOCK, *earlier, *(draft_of(path / name).name for name in (marker, *earlier))}
    if names and marker not in names and not (_LOCK in names and names <= begun):
        raise InputError(
            f"{path} is not empty and is not a {kind}, as it has no {marker}; choose another --out"
        )
    return lock_folder(path)


@contextmanager
def hold_empty_folder(path: Path) -> Iterator[None]:
    """Hold a folder that is new, or empty but for what a kill left. It keeps no lock after."""
    with ExitStack() as stack:
        for hold in (nullcontext(), lock_folder(private_dir(path))):
            stack.enter_context(hold)
            if {file.name for file in path.iterdir()} - {_LOCK, _DRAFTS}:
                raise InputError(f"{path} is not empty, and is left as it is; choose another --out")
        stack.callback((path / _LOCK).unlink, missing_ok=True)
        yield

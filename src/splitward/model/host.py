"""This process's main memory: how much it takes, how much more it may, and glibc's part in that."""

import ctypes
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# The files of cgroups v2 and v1: the controller's folder, limit, usage and the file cache's prefix.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NO_LIMIT = 2**60


def resident_bytes() -> int:
    """Give the bytes that this process has in main memory now."""
    return int(psutil.Process().memory_info().rss)


def peak_memory() -> int:
    """Give the most bytes that this process has had in main memory."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def available_memory(root: Path = Path("/")) -> int:
    """Give the bytes that this process could still take: the machine's, or its container's."""
    return min([int(psutil.virtual_memory().available), *_left_in_cgroups(root)])


def _left_in_cgroups(root: Path) -> Iterator[int]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, usage_file, prefix = _CGROUPS[controller]
        # Any group above may set the limit. A container sees its own group as the top one.
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / mount / level.relative_to("/")
            with suppress(OSError, ValueError):  # No such group, or the limit is "max".
                if (limit := int((folder / limit_file).read_text())) < _NO_LIMIT:
                    words = (folder / "memory.stat").read_text().split()
                    counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                    cache = sum(counts.get(f"{prefix}{a}_file", 0) for a in ("active", "inactive"))
                    yield max(0, limit - int((folder / usage_file).read_text()) + cache)


def release_freed_memory() -> None:
    """Give freed main memory back to the system.

    glibc keeps a freed matrix that lies between live tensors, and cannot fit another of its size
    and alignment in the gap. So matrices that come and go would cost as much as keeping them all.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def keep_out_of_heap(size: int = 2**25, kept: int = 2**26) -> None:
    """Have each tensor of `size` bytes or more take pages of its own, which leave no gap.

    New pages are slow, so the heap keeps up to `kept` freed bytes for the smaller ones. The
    defaults are what glibc arrives at by itself.
    """
    if sys.platform == "linux" and (choose := getattr(ctypes.CDLL(None), "mallopt", None)):
        choose(_M_MMAP_THRESHOLD, size)
        choose(_M_TRIM_THRESHOLD, kept)

"""Rows of stored tensors, read so that the process grows by no more than the result.

safetensors maps its file, and every page that is touched counts as resident until it is closed.
"""

import json
import math
import mmap
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.folder import damaged

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
"""By the names that safetensors has for them."""
_PIECE_BYTES, _REQUEST_BYTES = 2**21, 2**17


class Pages:
    """Main memory for large tensors, apart from the heap, where they would leave gaps.

    To set up new pages takes as long as to fill them. So a freed tensor's pages wait for the next
    of its size, and all go back to the system when none fits, or when this object goes.
    """

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def allocate(self, numbers: int, compute: Compute) -> Tensor:
        """Give a flat tensor, with any values."""
        size = numbers * compute.dtype.itemsize
        if compute.is_accelerator or size < _PIECE_BYTES // 8:
            return torch.empty(numbers, dtype=compute.dtype, device=compute.device)
        try:
            pages = self._idle[size].pop()
        except IndexError:
            self._idle.clear()
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with suppress(OSError, AttributeError):  # Not every system has huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
        array = np.frombuffer(pages, np.uint8)
        weakref.finalize(array, self._take_back, pages)
        return torch.from_numpy(array).view(compute.dtype)

    def release(self) -> None:
        """Give the pages that wait back to the system."""
        self._idle.clear()

    def _take_back(self, pages: mmap.mmap) -> None:
        self._idle[len(pages)].append(pages)


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in its file."""

    path: Path
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    """None unless it holds plain floating-point numbers, which are all that `read` takes."""

    def read(
        self, compute: Compute, rows: Iterable[range] | None = None, pages: Pages | None = None
    ) -> Tensor:
        """Copy all of it, or these runs of rows one after another."""
        assert self.dtype
        row = math.prod(self.shape[1:])
        runs = [range(math.prod(self.shape[:1]))] if rows is None else list(rows)
        flat = (pages or Pages()).allocate(sum(map(len, runs)) * row, compute)
        direct = flat.is_cpu and flat.dtype == self.dtype
        scratch = torch.empty(_PIECE_BYTES // self.dtype.itemsize, dtype=self.dtype)
        with FileIO(self.path) as file:
            for run, place in zip(runs, flat.split([len(r) * row for r in runs]), strict=True):
                file.seek(self.start + run.start * row * self.dtype.itemsize)
                for piece in place.split(len(scratch)):
                    buffer = piece if direct else scratch[: len(piece)]
                    if file.readinto(buffer.view(torch.uint8).numpy().data) != buffer.nbytes:
                        raise damaged(self.path, "it has been cut short")
                    if not direct:
                        piece.copy_(buffer)
        return flat.view(self.shape if rows is None else (-1, *self.shape[1:]))

    def announce(self) -> None:
        """Have the system read it into its file cache, which counts towards no process."""
        with FileIO(self.path) as file:
            # Linux cuts each request down to its read-ahead, which can be this small.
            for start in range(self.start, self.stop, _REQUEST_BYTES):
                if sys.platform == "linux":
                    os.posix_fadvise(file.fileno(), start, _REQUEST_BYTES, os.POSIX_FADV_WILLNEED)
                else:
                    os.pread(file.fileno(), _REQUEST_BYTES, start)


def locate_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Find every tensor of a checkpoint, from headers that safetensors has checked."""
    found = {}
    for path in {path for path, _ in checkpoint.stored.values()}:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, stop = (file.tell() + offset for offset in entry["data_offsets"])
                dtype = FLOATS.get(entry["dtype"])
                found[name] = StoredTensor(path, start, stop, tuple(entry["shape"]), dtype)
    return found

"""Rows of stored tensors, read so that the process grows by no more than the result.

safetensors maps its file, and every page that is touched counts as resident until it is closed.
"""

import json
import math
import mmap
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import torch
from torch import Tensor

from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.folder import damaged

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
"""By the names that safetensors has for them."""
_PIECE_BYTES = 2**21


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in its file."""

    path: Path
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    """None unless it holds plain floating-point numbers, which are all that `read` takes."""

    def read(self, compute: Compute, rows: Iterable[range] | None = None) -> Tensor:
        """Copy all of it, or these runs of rows one after another."""
        assert self.dtype
        row = math.prod(self.shape[1:])
        runs = [range(math.prod(self.shape[:1]))] if rows is None else list(rows)
        flat = _allocate(sum(map(len, runs)) * row, compute)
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

    def touch(self) -> None:
        """Bring it into the system's file cache, which counts towards no process."""
        scratch = bytearray(_PIECE_BYTES)
        with FileIO(self.path) as file:
            file.seek(self.start)
            for _ in range(self.start, self.stop, _PIECE_BYTES):
                file.readinto(scratch)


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


def _allocate(numbers: int, compute: Compute) -> Tensor:
    """A large tensor gets pages of its own, which go back to the system the moment it is freed."""
    size = numbers * compute.dtype.itemsize
    if compute.is_accelerator or size < _PIECE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(numbers, dtype=compute.dtype, device=compute.device)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # Small pages take longer to set up than to fill.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=compute.dtype)

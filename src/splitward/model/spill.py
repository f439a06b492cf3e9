"""Tensors that are put aside for later: in memory while there is room, and then in a file."""

import ctypes
import mmap
import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

_ALIGNMENT = 64


class Spill:
    """Holds up to `room` bytes on the tensors' device, and the rest on disk in `folder`.

    States are as private as the text. So the file is owner-only and has no name, and the system
    frees it when the process ends in any way.
    """

    def __init__(self, folder: Path | None, room: int = 0) -> None:
        self._folder, self._room = folder or Path(tempfile.gettempdir()), room
        # One piece of memory, since tensors that outlive their neighbours leave holes in the heap.
        self._memory: Tensor | None = None
        self._vacant: defaultdict[int, list[int]] = defaultdict(list)
        self._end = self._count = 0

    def free_bytes(self) -> int:
        """Give what the memory and the disk could still take."""
        return max(0, self._room - self._end) + shutil.disk_usage(self._folder).free

    def put(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Keep a copy for as long as someone holds the result, a function that gives it back."""
        shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        start, size = self._reserve(len(data)), len(data)
        if in_memory := start + size <= self._room:
            if self._memory is None:
                self._memory = torch.empty(self._room, dtype=torch.uint8, device=device)
            self._memory[start : start + size].copy_(data)
        else:
            try:
                self._file.seek(start)
                self._file.write(data.cpu().numpy().data)
                self._file.flush()
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self._folder)) from None

        def take() -> Tensor:
            if in_memory and self._memory is not None:
                found = self._memory[start : start + size].clone()
            else:
                found = torch.empty(size, dtype=torch.uint8)
                self._file.seek(start)
                self._file.readinto(found.numpy().data)  # type: ignore[attr-defined]
            return found.view(dtype).view(shape).to(device)

        weakref.finalize(take, self._release, start, size)
        return take

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _reserve(self, size: int) -> int:
        if not self._count:
            self._vacant.clear()
            self._end = 0
        self._count += 1
        if self._vacant[size]:
            return self._vacant[size].pop()
        start = self._end
        self._end += size + -size % _ALIGNMENT
        return start

    def _release(self, start: int, size: int) -> None:
        self._vacant[size].append(start)
        self._count -= 1


def page_out(tensor: Tensor, folder: Path | None) -> Tensor:
    """Give this CPU tensor as one that lies in a file like `Spill`'s, and takes no memory for now.

    It can be read and written as before. What is touched takes memory until the next call.
    """
    if tensor.untyped_storage().filename is None:
        handle, name = tempfile.mkstemp(dir=folder)
        with os.fdopen(handle, "wb") as file:
            try:
                mapped = torch.from_file(name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
            finally:
                Path(name).unlink()
            # Through the mapping, a full disk would end the process with no message.
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        return mapped.view(tensor.shape)
    storage = tensor.untyped_storage()
    pages = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
    ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)
    return tensor

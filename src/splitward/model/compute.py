"""Where and how arithmetic runs: the device and dtype, its memory, and the threads that feed it."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from splitward.errors import InputError
from splitward.model.host import available_memory
from splitward.settings import DtypeChoice

# PyTorch keeps a compiled CPU kernel for each matrix shape. Without padding, shapes seldom come
# back, and its default caches would grow by a gigabyte.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
# PEFT imports bitsandbytes, which on some CPUs warns of a kernel that nothing here uses.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

_MOST_WORKERS = 4

MPS = "mps"
"""The device of a Mac's GPU."""


@dataclass(frozen=True)
class Compute:
    """A device, and the dtype that a model computes in there."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str = "auto", dtype: DtypeChoice = "auto") -> Self:
        """Resolve a user's choices. `auto` is CUDA if present, and bfloat16 where it is fast."""
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            chosen = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"device {device!r} is not available here: {error}") from None
        if chosen.type == "cuda":
            # NVIDIA's containers turn on TF32, which keeps 10 of float32's 23 bits.
            torch.backends.cuda.matmul.allow_tf32 = False
            # cuDNN builds a plan for each new length, and here nearly every length is new.
            torch.backends.cuda.enable_cudnn_sdp(False)
        if dtype == "auto":
            dtype = "bfloat16" if _bfloat16_is_fast(chosen) else "float32"
        return cls(chosen, getattr(torch, dtype))

    @property
    def dtype_name(self) -> DtypeChoice:
        """The dtype as settings and the wire spell it."""
        return "bfloat16" if self.dtype == torch.bfloat16 else "float32"

    @property
    def is_accelerator(self) -> bool:
        """Whether work is launched and runs later, so that few large operations are best."""
        return self.device.type != "cpu"

    @property
    def takes_threads(self) -> bool:
        """Whether several threads may use the device. On a Mac's GPU, two can end the process."""
        return self.device.type != MPS

    def free_memory(self) -> int:
        """The bytes that this process could still allocate on the device."""
        if self.device.type != "cuda":
            return available_memory()
        held = torch.cuda.memory_stats_as_nested_dict(self.device)
        cached = (
            held["reserved_bytes"]["all"]["current"] - held["allocated_bytes"]["all"]["current"]
        )
        return int(torch.cuda.mem_get_info(self.device)[0] + cached)

    def require_memory(
        self, size: int, what: str, remedy: str = "use a smaller model or a larger machine"
    ) -> None:
        """Refuse `what` if its `size` in bytes is not free."""
        if size > (free := self.free_memory()):
            raise InputError(
                f"{what} needs about {size / 2**30:.1f} GiB of memory and {self.device} has "
                f"{free / 2**30:.1f} GiB free; {remedy}"
            )


def available_mps() -> str | None:
    """Give the device of a Mac's GPU, if there is one. It has no float64, so `auto` is never it."""
    return MPS if torch.backends.mps.is_available() else None


def _bfloat16_is_fast(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so ask for the instructions."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy from the host. A plain `to` would wait for all that the GPU has yet to do."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_to_host(tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
    """Queue copies to the host, and give a function that waits for them and for no later work."""
    devices = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
    copies = {
        name: tensor.detach().to("cpu", non_blocking=tensor.is_cuda)
        for name, tensor in tensors.items()
    }
    events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def wait() -> dict[str, Tensor]:
        for event in events:
            event.synchronize()
        return copies

    return wait


_lock, _users, _before = threading.Lock(), 0, (False, False, False)


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Have a GPU add in a fixed order, so that a step gives the same bits each time.

    PyTorch's switch is for the whole process, so it stays on while any thread is in here.
    """
    global _users, _before
    if device.type != "cuda":
        yield
        return
    options = torch.utils.deterministic
    with _lock:
        if not _users:
            _before = (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
                options.fill_uninitialized_memory,  # type: ignore[attr-defined]
            )
            torch.use_deterministic_algorithms(True)
            options.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                torch.use_deterministic_algorithms(_before[0], warn_only=_before[1])
                options.fill_uninitialized_memory = _before[2]  # type: ignore[attr-defined]


class Workers(ThreadPoolExecutor):
    """Threads that run micro-batches: several on a CPU, and one that feeds a GPU.

    A block is many small operations, which spread badly over cores. Whole micro-batches, each on a
    share of the cores, keep them far busier. Give a `count` for work that mostly waits.
    """

    def __init__(self, device: torch.device, count: int | None = None) -> None:
        share = torch.get_num_threads() // count_workers(device)
        super().__init__(count or count_workers(device), "worker", _use_threads, (share,))


def count_workers(device: torch.device) -> int:
    """Give how many micro-batches run side by side on this device."""
    return min(_MOST_WORKERS, torch.get_num_threads()) if device.type == "cpu" else 1


def _use_threads(count: int) -> None:
    # A thread's first query copies the process-wide default, which would undo a setting before it.
    torch.get_num_threads()
    torch.set_num_threads(count)


def share_cores(device: torch.device) -> AbstractContextManager[None]:
    """Keep this thread to one worker's share of the cores, while workers run beside it."""
    return using_threads(torch.get_num_threads() // count_workers(device))


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Spread this thread's operations over `count` cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)

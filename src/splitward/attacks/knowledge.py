"""What an attacker knows besides the transcript, and the cache of what it has fitted on that."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from splitward.attacks.solvers.prefixes import stop_before
from splitward.errors import InputError
from splitward.files import cache_folder, private_dir, write_private
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.slices import Slice
from splitward.protections.stack import Plugins

T = TypeVar("T")

MOST_BYTES = 4 << 30
"""Past this, the fits that were used longest ago are deleted."""
_OURS = f"{'[0-9a-f]' * 32}-{'[0-9a-f]' * 16}.safetensors"


@dataclass
class Knowledge:
    """What an attacker has that is public. One serves many views, so a fit is paid for once."""

    checkpoint: Checkpoint
    compute: Compute
    auxiliary: Sequence[str] = ()
    """Text that is disjoint from the data."""
    seed: int = 0
    """The attacker's own. It has nothing to do with the client's secrets."""
    cache: Path | None = field(default_factory=lambda: cache_folder("fits"))
    """Where fits to the public model alone are kept between runs."""
    plugins: Plugins = ()
    """The algorithms of protections that are not installed, as their classes."""
    _fitted: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def head(self, blocks: int) -> Slice:
        """The public model's embeddings and first `blocks` blocks."""
        head = Slice(self.checkpoint, range(max(1, blocks)), self.compute)
        if not blocks:
            stop_before(head.block(0))
        return head

    def fitted(self, key: Hashable, fit: Callable[[], T]) -> T:
        """Call `fit` once, and keep its result in memory.

        `key` names all else that the fit depends on, which must not include a transcript.
        """
        if key not in self._fitted:
            self._fitted[key] = fit()
        result: T = self._fitted[key]
        return result

    def stored(self, key: str, fit: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Like `fitted`, and kept on disk: so it must not depend on the auxiliary text either."""
        return self.fitted(key, lambda: self._cached(key, fit))

    def _cached(self, key: str, fit: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Load a fit from the cache, or make and save it. It must have seen no user's text.

        A cache that is damaged or cannot be written costs time, and never changes a result.
        """
        folder, checkpoint, compute = self.cache, self.checkpoint, self.compute
        if folder is None:
            return fit()
        parts = (_code(), checkpoint.revision, len(checkpoint.tokenizer), compute.dtype, key)
        name = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
        for path in folder.glob(f"{name}-*.safetensors"):
            with suppress(OSError, SafetensorError):
                content = path.read_bytes()
                if path == _path(folder, name, content):
                    path.touch()
                    return {k: value.to(compute.device) for k, value in load(content).items()}
        tensors = fit()
        content = save({key: value.contiguous() for key, value in tensors.items()})
        with suppress(OSError, InputError):
            write_private(_path(private_dir(folder), name, content), content)
            _trim(folder)
        return tensors


def _path(folder: Path, name: str, content: bytes) -> Path:
    # A damaged fit would make attacks fail quietly, so a file's name carries its digest.
    return folder / f"{name}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


@cache
def _code() -> str:
    """The format's version: a digest of all the code that a fit can depend on."""
    digest = hashlib.sha256(f"{torch.__version__} {transformers.__version__}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _trim(folder: Path) -> None:
    total = 0
    for path in sorted(folder.glob(_OURS), key=lambda path: -path.stat().st_mtime):
        total += path.stat().st_size
        if total > MOST_BYTES:
            path.unlink()

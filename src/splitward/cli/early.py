"""Refusals that need no PyTorch, so that a wrong flag does not wait for its import.

The library checks all of this again, and more, for its own callers.
"""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from splitward.data.reading import read_records
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.methods import declared_names, require_known, split_spec
from splitward.model.hub import local_folder

_DEVICE = re.compile(r"auto|(cpu|cuda|mps|xpu|hpu|xla|mtia|npu)(:\d{1,3})?")


def check_flags(
    *,
    data: Iterable[Path | None] = (),
    columns: Columns = Columns(),
    inputs: Iterable[Path | None] = (),
    outputs: Iterable[Path | None] = (),
    protect: Iterable[str | None] = (),
    attacks: Iterable[str] = (),
    model: str | None = None,
    device: str = "auto",
) -> None:
    """`data` are files of records, `inputs` other paths to read, and `outputs` folders to write."""
    stacks = (spec for spec in protect if spec and spec.strip() != "none")
    _check_specs("protection", [part for stack in stacks for part in stack.split("+")])
    _check_specs("attack", attacks)
    if not _DEVICE.fullmatch(device):
        raise InputError(f"there is no device {device!r}; choose auto, cpu, cuda, cuda:N or mps")
    for path in filter(None, data):
        next(read_records(path, columns))
    for path in filter(None, inputs):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    for path in filter(None, outputs):
        nearest = next(each for each in (path, *path.parents) if each.exists())
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file, where a folder is needed; choose another path")
    if model is not None:
        local_folder(model)


def _check_specs(kind: str, specs: Iterable[str]) -> None:
    for spec in specs:
        name, _ = split_spec(spec)
        # Once PyTorch is here there is no wait to save, and the registry knows best.
        if not sys.modules.get("torch"):
            require_known(kind, name, declared_names(kind))

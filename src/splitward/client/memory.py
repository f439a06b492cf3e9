"""Decide whether a command at home streams its model, and keep it within its cap on memory."""

import gc
import logging
import math
import weakref
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from splitward.client.consent import Remote
from splitward.data.example import Example
from splitward.errors import InputError
from splitward.model.checkpoint import Checkpoint
from splitward.model.host import (
    keep_out_of_heap,
    peak_memory,
    release_freed_memory,
    resident_bytes,
)
from splitward.model.streamed import Stream
from splitward.protections.mixins import TextMixin
from splitward.protections.stack import ProtectionSpecs, spec_text
from splitward.schemes.opening import scheme_of
from splitward.schemes.split import Split
from splitward.settings import TrainSettings
from splitward.training.memory import GIB, HEAP_TENSORS, MIB, Demand, Footprint
from splitward.training.session import Session

log = logging.getLogger(__name__)

# The same command's size differs a little from one time to the next.
_JITTER, _STEPS_IN_A_GIB = 12 * MIB, 20
# A detector's word lists and activations.
_READING_TEXT = 300 * MIB


def choose_stream(
    checkpoint: Checkpoint,
    settings: TrainSettings,
    specs: ProtectionSpecs,
    remote: Remote,
    memory: float | None,
    folder: Path,
    *,
    trains: bool,
) -> Stream | None:
    """Give the stream that a command reads its model through, or None if it loads the model.

    `memory` is the cap in GiB. States that do not fit under it go to `folder`.
    """
    if memory is not None and not 0 < memory <= 1e6:
        raise InputError("--memory must be a number of GiB, above 0 and up to a million")
    asked = "--memory" if memory else "--last-blocks" if trains and settings.last_blocks else None
    obstacles = {
        "--server, where this machine holds only the head and the tail": remote.server,
        "--record, which runs a whole server in this process": remote.record,
        f"{spec_text(specs)}, which holds the model in its own way": scheme_of(specs) is not Split,
        "--full, which keeps every weight and its optimiser's state in memory": settings.full,
    }
    obstacle = next((words for words, found in obstacles.items() if found), None)
    if asked and obstacle:
        raise InputError(f"{asked} is for LoRA at home, and cannot go with {obstacle}")
    work = Demand(min(settings.max_tokens, checkpoint.max_positions), trains)
    if not asked and (obstacle or Footprint(checkpoint, settings).fits(work)):
        return None
    return Stream(int(memory * GIB) if memory else None, folder)


def fit_stream(
    session: Session,
    examples: Iterable[Example],
    *,
    trains: bool,
    answer_tokens: tuple[int, int] = (0, 0),
) -> None:
    """Share out the memory of a session that streams, once its data are read, or refuse to start.

    `examples` are all that it will run, and `answer_tokens` is as in `Demand`.
    """
    if not (stream := session.stream):
        return
    shape, compute = session.protections.shape, session.compute
    longest = shape.tokens if shape else max(map(len, examples), default=1)
    work = Demand(longest, trains, session.sweeps, answer_tokens)
    sizes = Footprint(session.checkpoint, session.settings)
    gc.collect()
    release_freed_memory()
    # The head and the tail have their adapters and optimiser by now, and the trunk does not.
    own = sum(each.nbytes for each in session.weights(trunk=False).values())
    state = max(0, sizes.state - 4 * own - own * compute.dtype.itemsize // 4)
    used, least = resident_bytes(), state + sizes.least(work)
    what = f"{session.checkpoint.name} on up to {max(longest, answer_tokens[0]):,} tokens"
    compute.require_memory(least, f"{what}, a block at a time,", _remedy(work))
    room = max(least, sizes.default_room())
    if stream.cap:
        # What reading the data took counts too, unless the process had been larger before.
        reached = peak if (peak := peak_memory()) > stream.earlier_peak else 0
        if (needed := max(used + least, reached)) > stream.cap:
            held = f"Python, its libraries and the data take {max(used, reached) / GIB:.2f} GiB"
            raise _too_little(stream.cap, needed, what, f"{held}. Raise it, or {_remedy(work)}")
        room = min(stream.cap - used, max(least, int(0.95 * compute.free_memory())))
    allowance, mapped = sizes.allowance(work, room - state)
    if trains and not work.swept:
        allowance = replace(allowance, undivided_tokens=None)
    stream.allow(allowance)
    if not compute.is_accelerator:
        keep_out_of_heap(mapped, HEAP_TENSORS * mapped // 2)
        weakref.finalize(stream, keep_out_of_heap)
    if (read := session.checkpoint.blocks - allowance.held_blocks) > 0:
        log.info(
            "%s, so %d of its %d blocks are read from disk as they run",
            "the model does not fit under --memory" if stream.cap else "the model does not fit",
            *(read, session.checkpoint.blocks),
        )


def require_room_to_read(session: Session) -> None:
    """Refuse, before it is loaded, a model that reads the text and would not fit under the cap."""
    size = sum(layer.survey_cost()[1] for layer in session.protections.having(TextMixin))
    cap = session.stream and session.stream.cap
    if cap and size and (needed := resident_bytes() + size + _READING_TEXT) > cap:
        what, remedy = "the model that finds names", "Raise it, or find names with names=lists"
        raise _too_little(cap, needed, what, f"Long records may need more. {remedy}")


def _too_little(cap: int, needed: int, what: str, advice: str) -> InputError:
    enough = math.ceil((needed + _JITTER) / GIB * _STEPS_IN_A_GIB) / _STEPS_IN_A_GIB
    return InputError(
        f"--memory {cap / GIB:.3g} is too little for {what}: the least that would do is --memory "
        f"{enough:g}. {advice}"
    )


def _remedy(work: Demand) -> str:
    if work.trains:
        return "lower --max-tokens, --micro-batch-tokens or --rank"
    return "shorten the longest prompt, or lower --max-new-tokens"

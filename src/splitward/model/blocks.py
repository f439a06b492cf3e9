"""Make stock blocks work on sequences laid end to end.

Wherever a block relates one token to another, the work goes to the `Layout` of the pass: attention,
convolutions and recurrences, and whatever counts positions. All else in a block is the stock code.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import AttentionInterface, AttentionMaskInterface, cache_utils

from splitward.model.attention import Layout, MixerState, Rule
from splitward.model.compute import copy_to_device
from splitward.model.folder import MOST_BLOCKS

IMPLEMENTATION = "splitward"
"""Under this name Transformers builds no mask, and calls `_attend`."""
DESCRIBING = "splitward_describing"
"""Under this one it gives each block a `Reach` in place of its mask."""


@dataclass(frozen=True)
class Reach:
    """How far back a block's mask lets a token see: a sliding window, or within its chunk."""

    window: int | None = None
    chunk: int | None = None


def _describe_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Reach:
    if local_size is None:
        return Reach()
    # The first token of the second chunk sees the one before it only if the window slides.
    slides = mask_function(*torch.tensor([0, 0, local_size, local_size - 1]))
    return Reach(window=local_size) if slides else Reach(chunk=local_size)


@dataclass
class Visit:
    """One pass's stay in one block, or with no `block` in what surrounds the blocks."""

    layout: Layout
    positions: Tensor
    """[tokens], on the device."""
    block: int = -1
    reach: Reach | None = None
    calls: int = 0

    def next_key(self) -> int:
        """What a cache is keyed by: the block, and something else if it mixes tokens again."""
        self.calls += 1
        return self.block + (self.calls - 1) * MOST_BLOCKS

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Be the visit of this thread. Not every stock module passes on its caller's options."""
        token = _visit.set(self)
        try:
            yield
        finally:
            _visit.reset(token)


_visit: ContextVar[Visit] = ContextVar("visit")


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or position_bias is not None:
        raise NotImplementedError("its attention has a position bias or a mask of its own")
    visit = _visit.get()
    reach = visit.reach or Reach(sliding_window)
    rule = Rule(
        block=visit.next_key(),
        causal=getattr(module, "is_causal", True),
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=reach.window,
        softcap=softcap,
        chunk=reach.chunk,
        sinks=s_aux,
    )
    return visit.layout.attend(rule, query, key, value).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(DESCRIBING, _describe_mask)


def is_mixer(module: nn.Module) -> bool:
    """Whether it is a convolution, linear-attention or state-space layer. Each has a Conv1d."""
    return hasattr(module, "layer_idx") and any(
        isinstance(child, nn.Conv1d) for child in module.children()
    )


def keep_sequences_apart(model: nn.Module) -> None:
    """Adapt the modules that would take all of a pass's tokens for one sequence."""
    for module in model.modules():
        rope = getattr(module, "rope_type", None)
        if is_mixer(module) and (name := find_cache_argument(module)):
            module.forward = partial(_mix, module, module.forward, name)
        elif hasattr(module, "attn_temperature_tuning") and (name := find_cache_argument(module)):
            module.forward = partial(_at_positions, module.forward, name)
        elif "longrope" in (rope.values() if isinstance(rope, dict) else [rope]):
            module.forward = partial(_rotate_by_length, module, module.forward, threading.Lock())


def find_cache_argument(module: nn.Module) -> str | None:
    """Give the name under which a stock layer takes its cache."""
    names = inspect.signature(module.forward).parameters
    return next((n for n in ("cache", "cache_params", "past_key_values") if n in names), None)


@dataclass(frozen=True)
class _StockMixer:
    """A `Mixer` that keeps its state as the stock layer does in generation."""

    block: int
    module: Any
    forward: Callable[..., Tensor]
    cache_argument: str

    def __call__(self, rows: Tensor) -> Tensor:
        return self.forward(rows, **{self.cache_argument: None})

    def advance(self, rows: Tensor, past: MixerState) -> tuple[Tensor, MixerState]:
        count = sum(isinstance(child, nn.Conv1d) for child in self.module.children())
        layer: Any = cache_utils.LinearAttentionLayer(number_of_states=count)
        cache = cache_utils.Cache(layers=[layer] * (self.module.layer_idx + 1))
        for (kind, index), state in past.items():
            getattr(layer, f"update_{kind}_state")(state, index)
        # The layer writes over its copy of the state, which a backward pass would still need.
        copying = saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved)
        with copying if torch.is_grad_enabled() else nullcontext():
            output = self.forward(rows, **{self.cache_argument: cache})
        return output, {
            (kind, index): state
            for kind in ("conv", "recurrent")
            for index, state in getattr(layer, f"{kind}_states").items()
            if state is not None
        }


def _mix(
    module: nn.Module,
    forward: Callable[..., Tensor],
    cache_argument: str,
    hidden_states: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    visit = _visit.get()
    mixer = _StockMixer(visit.next_key(), module, forward, cache_argument)
    return visit.layout.mix(mixer, hidden_states)


class _Offsets:
    """Llama 4 takes a token's position to be its row plus the length of a cache. This is one."""

    def get_seq_length(self, *_: Any) -> Tensor:
        positions = _visit.get().positions
        return positions - torch.arange(len(positions), device=positions.device)

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


def _at_positions(forward: Callable[..., Any], cache_argument: str, **inputs: Any) -> Any:
    return forward(**inputs | {cache_argument: _Offsets()})


def _rotate_by_length(
    module: Any,
    forward: Callable[..., tuple[Tensor, ...]],
    lock: threading.Lock,
    states: Tensor,
    position_ids: Tensor,
    layer_type: str | None = None,
) -> tuple[Tensor, ...]:
    """LongRoPE has one table for short sequences and one for long, and takes the last position
    that it is given for the length. Each token gets the table of its own sequence."""
    rope, kind = module.config.rope_parameters, [layer_type] if layer_type else []
    limit = (rope[layer_type] if layer_type else rope).get("original_max_position_embeddings", 0)
    is_long = _visit.get().layout.extents > limit
    with lock:  # The module keeps the table in use in a buffer.
        if not limit or not is_long.any():
            return forward(states, position_ids, *kind)
        short = forward(states, position_ids.clamp_max(limit - 1), *kind)
        long = forward(states, nn.functional.pad(position_ids, (0, 1), value=limit), *kind)
    is_long = copy_to_device(is_long, states.device)[:, None]
    return tuple(one[:, :-1].where(is_long, other) for one, other in zip(long, short, strict=True))

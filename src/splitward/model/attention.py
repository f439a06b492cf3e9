"""Attention over sequences laid end to end.

A `Layout` knows which token may see which, so no padding or square mask is ever built.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from splitward.model.compute import copy_to_device

_LONGEST_UNFUSED = 768
# Past this many keys, attention that needs a mask or its scores takes a few queries at a time.
_LONGEST_WHOLE, _QUERIES_AT_ONCE = 1024, 128
_NEVER = 2**62
# Without a kernel for ragged batches, a GPU attends to up to this many times the real tokens.
_MOST_PADDING = 3


@dataclass(frozen=True)
class Rule:
    """How one block attends: its scale, and which keys a query sees."""

    block: int
    causal: bool
    scale: float
    window: int | None
    softcap: float | None
    chunk: int | None = None
    """Sequences are cut into pieces of this length, and a token sees only its own."""
    sinks: Tensor | None = field(default=None, compare=False)
    """[heads]: a score that takes its share of the softmax, and adds no value."""

    @property
    def needs_scores(self) -> bool:
        """Whether it changes the scores as no fused kernel can."""
        return self.softcap is not None or self.sinks is not None

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[..., q] and [..., k] positions to a [..., q, k] mask of what each query sees."""
        distance = queries[..., :, None] - keys[..., None, :]
        seen = distance >= 0 if self.causal else torch.ones_like(distance, dtype=torch.bool)
        if self.chunk:
            seen = seen & (queries[..., :, None] // self.chunk == keys[..., None, :] // self.chunk)
        return seen & (distance.abs() < self.window) if self.window else seen

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """[batch, heads, q, dim] against [batch, kv heads, k, dim], to [batch, heads, q, dim].

        With no mask, the queries are the last q of the k tokens.
        """
        queries, keys = query.shape[2], key.shape[2]
        if self.chunk and mask is None and keys > self.chunk:
            skipped, pieces = keys - queries, []
            for start in range(skipped - skipped % self.chunk, keys, self.chunk):
                seen = slice(start, start + self.chunk)
                asked = slice(max(0, start - skipped), seen.stop - skipped)
                pieces.append(self.attend(*_rows((query, key, value), (asked, seen, seen))))
            return torch.cat(pieces, 2)
        long = keys > _LONGEST_WHOLE and queries > _QUERIES_AT_ONCE
        if long and self.causal and mask is None and not self._is_plain(queries, keys):
            if self.needs_scores:
                output: Tensor = _Recomputed.apply(self, query, key, value, self.sinks)  # type: ignore[no-untyped-call]
                return output
            chunks = (_rows((query, key, value), rows) for rows in self.chunks(queries, keys))
            return torch.cat([self.attend(*chunk) for chunk in chunks][::-1], 2)
        # The CPU's fused bfloat16 backward pass is 2 to 4 times slower than plain products.
        slow = query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16
        fused = not self.needs_scores and not (slow and keys <= _LONGEST_UNFUSED)
        if mask is None and not (fused and self._is_plain(queries, keys)):
            mask = _bias(self.causal, self.window, queries, keys, query.dtype, query.device)
        if fused or mask is None:
            causal = self.causal and mask is None and queries > 1
            if query.is_cuda and (mask is not None or query.dtype == torch.float32):
                # The one kernel that takes these shares no keys, and the fallback keeps all scores.
                key, value = _for_each_head(query, key, value)
            return scaled_dot_product_attention(
                query, key, value, mask, is_causal=causal, scale=self.scale, enable_gqa=True
            )
        # Heads that share keys are stacked as more queries: [batch, kv heads, group * q, dim].
        stacked = (*key.shape[:2], -1)
        scores = (query * self.scale).reshape(*stacked, query.shape[3]) @ key.mT
        scores = scores.view(*query.shape[:3], keys)
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        if self.sinks is None:
            shares = scores.softmax(-1)
        else:
            sinks = self.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
            shares = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        return (shares.reshape(*stacked, keys) @ value).view(*query.shape[:3], -1)

    def _is_plain(self, queries: int, keys: int) -> bool:
        """Whether the fused kernel can do it with no mask, and so in linear memory."""
        return not self.needs_scores and queries in (1, keys) and keys <= (self.window or keys)

    def chunks(self, queries: int, keys: int) -> Iterator[tuple[slice, slice, slice]]:
        """A few queries at a time, with the keys and the values that they see.

        The last come first, so that each chunk fits in the memory that the one before has freed.
        """
        for start in reversed(range(0, queries, _QUERIES_AT_ONCE)):
            first = keys - queries + start
            seen = slice(max(0, first + 1 - (self.window or keys)), first + _QUERIES_AT_ONCE)
            yield slice(start, start + _QUERIES_AT_ONCE), seen, seen


class _Recomputed(torch.autograd.Function):
    """Attention by chunks that keeps no scores: the backward pass makes them again.

    Results go into tensors made beforehand. PyTorch's `checkpoint` leaves small allocations between
    the chunks, so that the heap cannot be reused and still grows with the square.
    """

    @staticmethod
    def forward(
        context: Any, rule: Rule, query: Tensor, key: Tensor, value: Tensor, _: Tensor | None
    ) -> Tensor:
        """The last input is the rule's sinks, which are given so that they get a gradient."""
        context.rule = rule
        context.save_for_backward(query, key, value)
        output = query.new_empty(*query.shape[:3], value.shape[3])
        for rows in rule.chunks(query.shape[2], key.shape[2]):
            output[:, :, rows[0]] = rule.attend(*_rows((query, key, value), rows))
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        twice = torch.is_grad_enabled()
        inputs = [
            x if x.requires_grad else x.detach().requires_grad_() for x in context.saved_tensors
        ]
        rule = context.rule
        sinks = [rule.sinks] if context.needs_input_grad[4] else []
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in inputs + sinks]
        for rows in rule.chunks(inputs[0].shape[2], inputs[1].shape[2]):
            with torch.enable_grad():
                output = rule.attend(*(some := _rows(inputs, rows)))
            found = torch.autograd.grad(
                output, some + sinks, gradient[:, :, rows[0]], create_graph=twice
            )
            for total, part in zip(_rows(totals[:3], rows) + totals[3:], found, strict=True):
                total.add_(part)
        return None, *totals[:3], totals[3] if sinks else None


def _for_each_head(query: Tensor, *shared: Tensor) -> list[Tensor]:
    """Repeat the keys or values, [any, kv heads, ...], that several heads share."""
    group = query.shape[1] // shared[0].shape[1]
    return [each if group == 1 else each.repeat_interleave(group, 1) for each in shared]


def _rows(tensors: Sequence[Tensor], rows: Sequence[slice]) -> list[Tensor]:
    return [tensor[:, :, some] for tensor, some in zip(tensors, rows, strict=True)]


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _bias(
    causal: bool,
    window: int | None,
    queries: int,
    keys: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """[q, k], to add to the scores. Every block of a pass asks for the same ones."""
    positions = torch.arange(keys, device=device)
    seen = Rule(0, causal, 1.0, window, None).visible(positions[-queries:], positions)
    return torch.where(seen, 0.0, -torch.inf).to(dtype)


MixerState = dict[tuple[str, int], Tensor]
"""[sequences, ...] tensors, which are never written to. It is empty before the first token."""


class Mixer(Protocol):
    """A convolution or recurrence, which would carry one packed sequence over into the next."""

    @property
    def block(self) -> int:
        """What its state is kept under."""

    def __call__(self, rows: Tensor) -> Tensor:
        """Whole [sequences, length, width] to the same."""

    def advance(self, rows: Tensor, past: MixerState) -> tuple[Tensor, MixerState]:
        """The same for the next tokens of sequences, with the state after them."""


class Layout(Protocol):
    """The arrangement of one call's tokens."""

    @property
    def positions(self) -> Tensor:
        """[tokens]: each token's position in its own sequence."""

    @property
    def extents(self) -> Tensor:
        """[tokens]: the length so far of each token's sequence."""

    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, heads, tokens, dim] each, to [1, tokens, heads, dim]."""

    def mix(self, mixer: Mixer, states: Tensor) -> Tensor:
        """[1, tokens, width] to the same, with no state passing between sequences."""


@dataclass(frozen=True)
class Packed:
    """Whole sequences, end to end. A GPU attends to them all in one call, and a CPU in turn."""

    lengths: Sequence[int]

    @property
    def positions(self) -> Tensor:
        return torch.cat([torch.arange(length) for length in self.lengths])

    @property
    def extents(self) -> Tensor:
        return torch.tensor(self.lengths).repeat_interleave(torch.tensor(self.lengths))

    def mix(self, mixer: Mixer, states: Tensor) -> Tensor:
        lengths, longest = tuple(self.lengths), max(self.lengths)
        padded, width = len(lengths) * longest, states.shape[2]
        if states.is_cpu or padded > _MOST_PADDING * sum(lengths):
            return torch.cat([mixer(one) for one in states.split(list(lengths), 1)], 1)
        real = _places_among_padding(lengths, states.device)
        rows = states.new_zeros(padded, width).index_copy(0, real, states[0])
        return mixer(rows.view(-1, longest, width)).flatten(0, 1).index_select(0, real)[None]

    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if size := rule.chunk:
            chunks = [min(size, n - start) for n in self.lengths for start in range(0, n, size)]
            return Packed(chunks).attend(replace(rule, chunk=None), query, key, value)
        lengths, longest, inputs = tuple(self.lengths), max(self.lengths), (query, key, value)
        padded = len(lengths) * longest
        if padded == sum(lengths):
            return _attend_in_rows(rule, inputs, longest)
        if _has_ragged_kernel(rule, query, value):
            query, key, value = (each[0].transpose(0, 1) for each in inputs)
            key, value = _for_each_head(query, key, value)
            starts = _starts(lengths, query.device)
            reach = rule.window - 1 if rule.window and rule.window < longest else -1
            output = varlen_attn(
                query, key, value, starts, starts, longest, longest,
                scale=rule.scale, window_size=(reach, 0 if rule.causal else reach),
            )  # fmt: skip
            assert isinstance(output, Tensor)
            return output[None]
        if not query.is_cpu and rule.causal and padded <= _MOST_PADDING * sum(lengths):
            # Padding follows each sequence, where no real token looks.
            real = _places_among_padding(lengths, query.device)
            spread = [
                each.new_zeros(*each.shape[:2], padded, each.shape[3]).index_copy(2, real, each)
                for each in inputs
            ]
            return _attend_in_rows(rule, spread, longest).index_select(1, real)
        pieces = zip(*(each.split(list(lengths), dim=2) for each in inputs), strict=True)
        return torch.cat([rule.attend(*one).transpose(1, 2) for one in pieces], 1)


def _attend_in_rows(rule: Rule, inputs: Sequence[Tensor], length: int) -> Tensor:
    """As `Layout.attend`, for sequences of one length."""
    rows = (each.squeeze(0).unflatten(1, (-1, length)).transpose(0, 1) for each in inputs)
    return rule.attend(*rows).transpose(1, 2).flatten(0, 1)[None]


def _has_ragged_kernel(rule: Rule, query: Tensor, value: Tensor) -> bool:
    """Whether FlashAttention takes these. An attack that differentiates twice turns it off."""
    width = query.shape[3]
    return (
        query.is_cuda
        and query.dtype == torch.bfloat16
        and not rule.needs_scores
        and width == value.shape[3] <= 256
        and width % 8 == 0
        and torch.backends.cuda.flash_sdp_enabled()
        and _has_flash_attention(query.device)
    )


@lru_cache
def _has_flash_attention(device: torch.device) -> bool:
    built: bool = torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(device) >= (8, 0)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _starts(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """[sequences + 1]: where each sequence starts, and the last one ends."""
    return copy_to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _places_among_padding(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """[tokens]: each token's place once all sequences are padded to the longest."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return copy_to_device(real.flatten().nonzero()[:, 0], device)


@dataclass
class Cache:
    """The keys and values of one growing sequence, by block."""

    length: int = 0
    blocks: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    filler: range | None = None
    """Rows that padded the prompt. They are masked, not cut, so that time shows no length."""
    recurrent: dict[int, MixerState] = field(default_factory=dict)
    """The state of each `Mixer`."""
    put_away: Callable[[Tensor], Tensor] = field(default=lambda kept: kept, repr=False)
    """Keys and values go through it whenever their block is done with them."""

    def key_positions(self) -> Tensor | None:
        """Each row's position, with the filler out of sight. None where they simply count up."""
        if self.filler is None:
            return None
        before, after = torch.arange(self.length).tensor_split([self.filler.start])
        return torch.cat([before, torch.full((len(self.filler),), _NEVER), after])

    def extend(self, block: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add new keys and values, and give all that the block now has."""
        if block in self.blocks:
            keys, values = self.blocks[block]
            key, value = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        self.blocks[block] = self.put_away(key), self.put_away(value)
        return key, value


class Continued:
    """The next `lengths[i]` tokens of each cached sequence. Making one advances the caches.

    Where prompts are padded, later passes see only the first `real[i]` of their tokens.
    """

    def __init__(
        self, caches: Sequence[Cache], lengths: Sequence[int], real: Sequence[int] = ()
    ) -> None:
        self.caches, self.lengths = caches, list(lengths)
        spans = []
        for cache, length in zip(caches, lengths, strict=True):
            spans.append(torch.arange(cache.length, cache.length + length))
            cache.length += length
        self.positions = torch.cat(spans)
        self._ends, self._real = [cache.length for cache in caches], list(real or lengths)
        self._keys = [cache.key_positions() for cache in caches]
        for cache, length in zip(caches, real, strict=False):
            cache.length, cache.filler = length, range(length, cache.length)

    @property
    def extents(self) -> Tensor:
        ends = torch.tensor(self._ends) - torch.tensor(self.lengths) + torch.tensor(self._real)
        return ends.repeat_interleave(torch.tensor(self.lengths))

    def mix(self, mixer: Mixer, states: Tensor) -> Tensor:
        pasts = [cache.recurrent.get(mixer.block, {}) for cache in self.caches]
        if max(self.lengths) == 1 and all(pasts):
            stacked = {name: torch.cat([past[name] for past in pasts]) for name in pasts[0]}
            output, after = mixer.advance(states.transpose(0, 1), stacked)
            for row, cache in enumerate(self.caches):
                cache.recurrent[mixer.block] = {name: after[name][row, None] for name in after}
            return output.transpose(0, 1)
        outputs, pieces = [], states.split(self.lengths, 1)
        for cache, past, piece, real in zip(self.caches, pasts, pieces, self._real, strict=True):
            output, cache.recurrent[mixer.block] = mixer.advance(piece[:, :real], past)
            outputs.append(output)
            if real < piece.shape[1]:  # Filler leaves no trace in the state.
                outputs.append(mixer.advance(piece[:, real:], cache.recurrent[mixer.block])[0])
        return torch.cat(outputs, 1)

    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        pieces = (each.split(self.lengths, dim=2) for each in (query, key, value))
        outputs = []
        for cache, keys, asked, *new in zip(self.caches, self._keys, *pieces, strict=True):
            mask = None
            if keys is not None:
                mask = rule.visible(keys[-asked.shape[2] :], keys).to(asked.device)
            all_keys, all_values = cache.extend(rule.block, *new)
            outputs.append(rule.attend(asked, all_keys, all_values, mask))
        return torch.cat([each.transpose(1, 2) for each in outputs], 1)

"""The key-value caches of one generation, stacked so that a token costs one attention call.

Prompts are read end to end, with no padding. From then on each sequence gains a token a pass, and
its keys and values lie in a row of a tensor with room to spare, where they are written in place.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from splitward.model.attention import Cache, Continued, Layout, Rule
from splitward.model.compute import copy_to_device

# Sequences share a tensor while padding at most doubles them, and it grows by half when it is full.
# So the caches never take more than three times the memory of their tokens.
_MOST_PADDING, _GROWTH = 2, 1.5


def slots(cache: Cache) -> int:
    """Count the keys that a sequence has in each block, filler included."""
    return cache.length + len(cache.filler or ())


class Caches:
    """The caches of a generation's sequences, each under the number of its row."""

    def __init__(self, put_away: Callable[[Tensor], Tensor] | None = None) -> None:
        """`put_away` is as in `Cache`."""
        self._new = partial(Cache, put_away=put_away) if put_away else Cache
        self.by_row: dict[int, Cache] = {}
        self._racks: list[_Rack] = []

    def next(self, rows: Sequence[int], lengths: Sequence[int], real: Sequence[int] = ()) -> Layout:
        """Give the layout of a pass that adds `lengths[i]` tokens to `rows[i]`, as `Continued`."""
        caches = [self.by_row.setdefault(row, self._new()) for row in rows]
        in_step = max(lengths) == 1 and not real
        racked = {row for rack in self._racks for row in rack.rows}
        staying = set(rows) if in_step and racked.issuperset(rows) else set()
        for rack in self._racks:
            rack.keep(staying)
        self._racks = [rack for rack in self._racks if rack.rows]
        if not in_step:
            return Continued(caches, lengths, real)
        self._racks = self._racks or self._rack_up(rows)
        return _OneMore(caches, rows, self._racks)

    def _rack_up(self, rows: Sequence[int]) -> list["_Rack"]:
        """One rack, unless the lengths are very uneven."""
        racks: list[_Rack] = []
        longest = total = 0
        for row in sorted(rows, key=lambda row: -slots(self.by_row[row])):
            size = slots(self.by_row[row]) + 1
            if not racks or (len(racks[-1].rows) + 1) * longest > _MOST_PADDING * (total + size):
                racks.append(_Rack(self.by_row))
                longest, total = size, 0
            racks[-1].rows.append(row)
            total += size
        return racks


class _Rack:
    """Some sequences' keys and values: [sequences, kv heads, room, dim] twice for each block."""

    def __init__(self, caches: dict[int, Cache]) -> None:
        self.rows: list[int] = []
        self._caches = caches
        self._blocks: dict[int, list[Tensor]] = {}

    def keep(self, staying: set[int]) -> None:
        """Hand the others' keys back to their caches, and move the last rows into their places."""
        for place in reversed(range(len(self.rows))):
            if self.rows[place] in staying:
                continue
            cache, last = self._caches[self.rows[place]], len(self.rows) - 1
            for block, pair in self._blocks.items():
                keys, values = (each[place, None, :, : slots(cache)].clone() for each in pair)
                cache.blocks[block] = cache.put_away(keys), cache.put_away(values)
                for each in pair:
                    if place < last:
                        each[place] = each[last]
                    cache.put_away(each)
            self.rows[place] = self.rows[last]
            self.rows.pop()

    def advance(self, order: dict[int, int]) -> None:
        """Begin a pass that has a token for each sequence, at its place in `order`."""
        caches = [self._caches[row] for row in self.rows]
        self._used = max(map(slots, caches))
        fillers = [cache.filler or range(0) for cache in caches]
        start, stop = torch.tensor([[each.start, each.stop] for each in fillers]).T[:, :, None]
        slot = torch.arange(self._used)
        self._positions = slot.where(slot < start, slot - (stop - start))  # [sequences, used]
        self._newest = torch.tensor([[cache.length - 1] for cache in caches])
        self._real = ((slot < start) | (slot >= stop)) & (self._positions <= self._newest)
        places = [order[row] for row in self.rows]
        self._indices = torch.tensor([places, range(len(caches)), [slots(c) - 1 for c in caches]])
        self._masks: dict[tuple[int | None, int | None], Tensor] = {}

    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        """Fill its sequences' rows of `output`. All four are [tokens, heads, dim]."""
        if (reach := (rule.window, rule.chunk)) not in self._masks:
            seen = rule.visible(self._newest, self._positions) & self._real[:, None]
            bias = torch.where(seen, 0.0, -torch.inf).to(query.dtype)
            self._masks[reach] = copy_to_device(bias[:, None], query.device)
            self._indices = copy_to_device(self._indices, query.device)
        (places, sequences, free), pair = self._indices, self._with_room(rule.block, key, value)
        for each, new in zip(pair, (key, value), strict=True):
            each[sequences, :, free] = new[places]
        keys, values = (each[: len(self.rows), :, : self._used] for each in pair)
        # Heads that share keys go as one head's queries, so that the keys are read only once.
        heads = keys.shape[1] if rule.sinks is None else query.shape[1]
        asked = query[places].unflatten(1, (heads, -1))
        output[places] = rule.attend(asked, keys, values, self._masks[reach]).flatten(1, 2)
        self._blocks[rule.block] = list(map(self._caches[self.rows[0]].put_away, pair))

    def _with_room(self, block: int, *like: Tensor) -> list[Tensor]:
        old, count = self._blocks.get(block), len(self.rows)
        if old and old[0].shape[2] >= self._used:
            return old
        room = int(_GROWTH * self._used)
        pair = [each.new_zeros(count, each.shape[1], room, each.shape[2]) for each in like]
        for each, earlier in zip(pair, old or (), strict=False):
            each[:, :, : earlier.shape[2]] = earlier[:count]
        for place, row in enumerate(self.rows):
            for each, earlier in zip(pair, self._caches[row].blocks.pop(block, ()), strict=False):
                each[place, :, : earlier.shape[2]] = earlier[0]
        self._blocks[block] = pair
        return pair


class _OneMore(Continued):
    """One more token of each sequence, whose keys and values are in `racks`."""

    def __init__(self, caches: Sequence[Cache], rows: Sequence[int], racks: list[_Rack]) -> None:
        super().__init__(caches, [1] * len(caches))
        self._racks, order = racks, {row: place for place, row in enumerate(rows)}
        for rack in racks:
            rack.advance(order)

    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for rack in self._racks:
            rack.attend(rule, query, key, value, output)
        return output[None]

"""Run a head on guessed sequences, then try other tokens in them without running the rest again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NoReturn

import torch
from torch import Tensor, nn

from splitward.attacks.solvers.budget import check_budget
from splitward.model.attention import Mixer, MixerState, Packed, Rule
from splitward.model.slices import Slice, _Left

TOKENS_AT_ONCE = 1024
"""Enough to fill the matrix units, and few enough for activations to stay in cache."""
_TRIALS_AT_ONCE = 96

KeysAndValues = dict[int, tuple[Tensor, Tensor]]


def runs(lengths: Sequence[int], tokens: int) -> Iterator[range]:
    """Consecutive sequences in groups of at most `tokens` tokens, or of one longer sequence."""
    start = total = 0
    for index, length in enumerate(lengths):
        if total and total + length > tokens:
            yield range(start, index)
            start, total = index, 0
        total += length
    if total:
        yield range(start, len(lengths))


def stop_before(layer: nn.Module) -> None:
    """Make the Slice that holds `layer` end there, and give that layer's input."""

    def leave(_: nn.Module, inputs: tuple[Tensor, ...]) -> NoReturn:
        raise _Left(inputs[0])

    layer.register_forward_pre_hook(leave)


class Prefixes:
    """The keys and values of sequences laid end to end. A place is an index into all of them."""

    def __init__(self, part: Slice, lengths: Sequence[int]) -> None:
        self.part, self.lengths = part, list(lengths)
        self.two_way = part.checkpoint.is_encoder
        """In an encoder a token sees its whole sequence, not only its prefix."""
        self.starts = [0, *accumulate(lengths)]
        device = part.compute.device
        self.positions = Packed(lengths).positions.to(device)
        self.sequence = torch.repeat_interleave(torch.tensor(lengths, device=device))
        self.kept: KeysAndValues = {}
        self.mixed: dict[int, Tensor] = {}
        """[places, width]: what entered each mixer. Its state at every place would be too large."""
        self._reached: dict[tuple[int, int], tuple[int, MixerState]] = {}

    @cached_property
    def is_abrupt(self) -> bool:
        """Whether the blocks have experts or convolutions, whose weights have a third dimension."""
        return any(weight.ndim == 3 for weight in self.part.parameters())

    def state_before(self, mixer: Mixer, start: int, place: int) -> MixerState:
        """A mixer's state before `place`, in the sequence that begins at `start`.

        The latest one is kept to go on from. A write asks for its first place, and so renews it.
        """
        reached, state = self._reached.get((mixer.block, start), (start, {}))
        if reached > place:
            reached, state = start, {}
        if reached < place:
            state = mixer.advance(self.mixed[mixer.block][None, reached:place], state)[1]
        self._reached[mixer.block, start] = place, state
        return state

    def write(self, places: Tensor, ids: Tensor) -> Tensor:
        """Put `ids` at ascending `places`, and give their states. Later places go stale."""
        return self._run(places, ids, _Writing)

    def trial(self, places: Tensor, ids: Tensor) -> Tensor:
        """The state that each id would have at its place. `places` ascend, and may repeat."""
        return self._run(places, ids, _Trying)

    @torch.no_grad()
    def _run(self, places: Tensor, ids: Tensor, layout: type["_Places"]) -> Tensor:
        check_budget()
        pieces = zip(places.split(TOKENS_AT_ONCE), ids.split(TOKENS_AT_ONCE), strict=True)
        return torch.cat(
            [self.part(self.part.embed(some), layout(self, at)).float() for at, some in pieces]
        )


@dataclass(frozen=True)
class _Piece:
    """Tokens of one call that belong to one sequence."""

    tokens: slice
    prefix: slice


class _Places:
    most = TOKENS_AT_ONCE

    def __init__(self, prefixes: Prefixes, places: Tensor) -> None:
        self.prefixes, self.places = prefixes, places
        self.positions = prefixes.positions[places]
        self._masks: dict[tuple[int, int | None, int | None], Tensor | None] = {}
        self.pieces, listed, start = [], places.tolist(), 0
        sequences, counts = prefixes.sequence[places].unique_consecutive(return_counts=True)
        for sequence, count in zip(sequences.tolist(), counts.tolist(), strict=True):
            for first in range(start, start + count, self.most):
                stop = min(first + self.most, start + count)
                end = prefixes.starts[sequence + 1] if prefixes.two_way else listed[stop - 1] + 1
                prefix = slice(prefixes.starts[sequence], end)
                self.pieces.append(_Piece(slice(first, stop), prefix))
            start += count

    @property
    def extents(self) -> Tensor:
        return Packed(self.prefixes.lengths).extents[self.places.cpu()]

    def mix(self, mixer: Mixer, states: Tensor) -> Tensor:
        mixed, total = self.prefixes.mixed, self.prefixes.starts[-1]
        if mixer.block not in mixed:
            mixed[mixer.block] = states.new_zeros(total, states.shape[2])
        return torch.cat(list(self.mixed(mixer, mixed[mixer.block], states[0])))[None]

    def mixed(self, mixer: Mixer, kept: Tensor, states: Tensor) -> Iterator[Tensor]:
        """The mixer's [tokens, width] output, in parts. These tokens join what is `kept`."""
        kept[self.places] = states
        for piece in self.pieces:
            places = self.places[piece.tokens]
            state = self.prefixes.state_before(mixer, piece.prefix.start, first := int(places[0]))
            yield mixer.advance(kept[None, first : piece.prefix.stop], state)[0][0, places - first]

    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kept, total = self.prefixes.kept, self.prefixes.starts[-1]
        if rule.block not in kept:
            kept[rule.block] = (
                key.new_zeros(1, key.shape[1], total, key.shape[3]),
                value.new_zeros(1, value.shape[1], total, value.shape[3]),
            )
        self.keep(kept[rule.block], key, value)
        outputs = []
        for index, piece in enumerate(self.pieces):
            if (kind := (index, rule.window, rule.chunk)) not in self._masks:
                self._masks[kind] = self.mask(rule, piece)
            keys, values = self.seen(rule, piece, key, value)
            outputs.append(rule.attend(query[:, :, piece.tokens], keys, values, self._masks[kind]))
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

    def keep(self, kept: tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> None:
        """Store what later calls are to see of this one."""

    def mask(self, rule: Rule, piece: _Piece) -> Tensor | None:
        return rule.visible(self.positions[piece.tokens], self.prefixes.positions[piece.prefix])

    def seen(self, rule: Rule, piece: _Piece, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.prefixes.kept[rule.block]
        return keys[:, :, piece.prefix], values[:, :, piece.prefix]


class _Writing(_Places):
    def keep(self, kept: tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> None:
        kept[0][:, :, self.places], kept[1][:, :, self.places] = key, value

    def mask(self, rule: Rule, piece: _Piece) -> Tensor | None:
        whole = piece.tokens.stop - piece.tokens.start == piece.prefix.stop - piece.prefix.start
        return None if whole else super().mask(rule, piece)


class _Trying(_Places):
    """A candidate sees the tokens before its place, and itself."""

    most = _TRIALS_AT_ONCE

    def mixed(self, mixer: Mixer, kept: Tensor, states: Tensor) -> Iterator[Tensor]:
        """Walks along each sequence, and at each place takes one step with every candidate."""
        for piece in self.pieces:
            places, counts = self.places[piece.tokens].unique_consecutive(return_counts=True)
            groups = states[piece.tokens].split(counts.tolist())
            for place, candidates in zip(places.tolist(), groups, strict=True):
                state = self.prefixes.state_before(mixer, piece.prefix.start, place)
                shared = {k: v.expand(len(candidates), *v.shape[1:]) for k, v in state.items()}
                yield mixer.advance(candidates[:, None], shared)[0][:, 0]

    def mask(self, rule: Rule, piece: _Piece) -> Tensor:
        own, earlier = self.positions[piece.tokens], self.prefixes.positions[piece.prefix]
        before = rule.visible(own, earlier) & (own[:, None] != earlier)
        return torch.cat([before, torch.eye(len(own), dtype=torch.bool, device=own.device)], 1)

    def seen(self, rule: Rule, piece: _Piece, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = super().seen(rule, piece, key, value)
        return (
            torch.cat([keys, key[:, :, piece.tokens]], 2),
            torch.cat([values, value[:, :, piece.tokens]], 2),
        )

"""What a transcript gives away of its tokens, whatever secret lies between them and the states."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from splitward.attacks.backward.labels import Labels
from splitward.attacks.rehearsal import auxiliary_examples, template
from splitward.attacks.response.completion import complete
from splitward.attacks.sequences import ObservedSequence, SequenceBatch
from splitward.attacks.solvers.clusters import LEAST_TOKENS, OwnText, name_by_frequency
from splitward.attacks.solvers.linear import Table
from splitward.attacks.solvers.prefixes import Prefixes
from splitward.attacks.solvers.translation import CERTAIN, Reading
from splitward.attacks.view import ServerView
from splitward.data.batches import pack
from splitward.protections.base import WARM_UP

GUESSED = 0.5
"""The most trust in a start that is only a guess."""
_CLUSTERED_TOKENS = 20_000
_OWN_TEXT = 128, 64
"""The records, and the tokens of each, that the attacker compares frequencies with."""
_ROOM = 0.75
"""The share of a pool that its targets may take."""


class Footholds:
    """Pools of sequences to learn from, and first guesses at their tokens."""

    def __init__(self, view: ServerView, tokens: int) -> None:
        """A pool has about `tokens` tokens."""
        self._view, self._tokens = view, tokens
        self._order = {each: index for index, each in enumerate(view.sequences)}
        self._predicts = not view.knowledge.checkpoint.is_encoder
        self.trained = [each for each in view.sequences if each.has_gradient and self._predicts]
        self._labels: dict[ObservedSequence, Reading] = {}

    def pools(
        self, sequences: Sequence[ObservedSequence]
    ) -> Iterator[tuple[list[ObservedSequence], SequenceBatch]]:
        """Groups of sequences that crossed close in time, each with a pool that begins with it."""
        group: list[ObservedSequence] = []
        for each in sequences:
            if group and not self._joins(group, each):
                yield group, self.pool(group)
                group = []
            group.append(each)
        if group:
            yield group, self.pool(group)

    def _joins(self, group: Sequence[ObservedSequence], sequence: ObservedSequence) -> bool:
        last, size = group[-1], sum(each.length for each in group) + sequence.length
        between = self._view.sequences[self._order[last] + 1 : self._order[sequence]]
        near = sum(each.length for each in between if each.has_gradient) < self._tokens / 4
        alike = (last.phase == WARM_UP) == (sequence.phase == WARM_UP)
        return near and alike and size <= _ROOM * self._tokens

    def pool(self, targets: Sequence[ObservedSequence], tokens: int | None = None) -> SequenceBatch:
        """`targets`, then the sequences that crossed closest to them, with gradients if any did."""
        order, pool, taken = self._order, list(targets), set(targets)
        # A warm-up that crosses does so before the protection's layers are switched on.
        warm = targets[0].phase == WARM_UP
        alike = [each for each in order if (each.phase == WARM_UP) == warm]
        middle = order[targets[len(targets) // 2]]
        room = (tokens or self._tokens) - sum(each.length for each in targets)
        for each in sorted(alike, key=lambda it: (not it.has_gradient, abs(order[it] - middle))):
            if each not in taken:
                if (room := room - each.length) < 0:
                    break
                pool.append(each)
        return self._view.batch(pool)

    @cached_property
    def _reader(self) -> Labels:
        reader = Labels()
        reader.fit(self._view)
        return reader

    def labels(self, pool: SequenceBatch) -> Reading:
        """The tokens that the gradients name, which are also the head's input."""
        device, known = pool.positions.device, self._labels
        readable = (each for each in pool.sequences if each.has_gradient and self._predicts)
        if new := [each for each in readable if each not in known]:
            for each, guess in zip(new, self._reader.recover(new), strict=True):
                assert guess.confidence is not None
                known[each] = Reading(guess.ids.to(device), guess.confidence.to(device))
        pieces = zip(pool.sequences, pool.positions.split(pool.lengths), strict=True)
        found = [known.get(each) or Reading.blank(places) for each, places in pieces]
        return Reading(*map(torch.cat, zip(*found, strict=True))).capped(CERTAIN)

    def predictions(self, pool: SequenceBatch) -> Reading:
        """The tokens that the public tail expects, after the server's own trunk."""
        if self._predicts and all(self._view.read(s).returned is not None for s in pool.sequences):
            return Reading(*complete(self._view.public_tail, pool)).capped(GUESSED)
        return Reading.blank(pool.positions)

    def frequent_tokens(self, pool: SequenceBatch, table: Table) -> Reading:
        """The tokens that the states' own geometry names, with more states around the pool."""
        knowledge, wider = self._view.knowledge, self.pool(pool.sequences, _CLUSTERED_TOKENS)
        if len(wider.sent) < LEAST_TOKENS or not (self._predicts or knowledge.auxiliary):
            return Reading.blank(pool.positions)
        batch = pack(list(auxiliary_examples(knowledge, *_OWN_TEXT)), knowledge.compute.device)
        places = torch.arange(len(batch.ids), device=batch.ids.device)
        own = Prefixes(self._view.public_head, batch.lengths)
        states = knowledge.fitted(
            ("own states", self._view.cut.head), lambda: own.write(places, batch.ids)
        )
        text = OwnText(batch.ids, own.positions, states)
        return name_by_frequency(wider.sent, wider.positions, text, table, len(pool.sent))

    def template(self, pool: SequenceBatch, states: Tensor) -> Reading:
        """The public template, as far as most sequences begin with the same states."""
        head, positions = self._view.public_head, pool.positions
        ids, trust = Reading.blank(positions)
        usual = states[positions > 0].var(0).sum()
        for position, token in enumerate(template(head)):
            here = positions == position
            apart = (states[here] - states[here].median(0).values).square().sum(1)
            if here.sum() < 2 or (position and not apart.median() < usual / 4):
                break
            ids[here], trust[here] = token, GUESSED
        return Reading(ids, trust)

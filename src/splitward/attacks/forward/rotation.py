"""Undo a secret rotation of the states, from the server's own weights or from geometry alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitward.attacks.base import NotApplicable
from splitward.attacks.forward.decipher import Decipher
from splitward.attacks.forward.decode import Decode
from splitward.attacks.rehearsal import head_states, states_after, template, whole_model
from splitward.attacks.sequences import SequenceBatch
from splitward.attacks.solvers.isometry import (
    UNKNOWN,
    Alignment,
    Pairs,
    distinct,
    more_pairs,
    name_points,
)
from splitward.attacks.solvers.priors import by_rank
from splitward.attacks.solvers.translation import CERTAIN
from splitward.attacks.view import ServerView
from splitward.protections.mixins import TrunkInputMixin
from splitward.protections.stack import ProtectionSpecs

_OPENINGS, _SCOUTS = 64, 8
_FIRST_WORDS = 24
_MOST_TABLES = 4
_ROUNDS = (1, 2, 4)
"""How many tokens each round of decoding and refitting takes, in model widths."""
_SURE = 0.9


class Unwrap(Decode):
    """Decodes after the trunk's input layer: what the trunk undoes, the server can too."""

    name = "unwrap"
    summary = (
        "Reads a secret transform's inverse off the server's own weights, applies it, and decodes."
    )
    schemes = frozenset({"split"})
    undoes = Decode.undoes | {"rotate"}

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return any(issubclass(protection.method, TrunkInputMixin) for protection in protections)

    def fit(self, view: ServerView) -> None:
        entry = view.read_weights().get("entry")
        if entry is None:
            raise NotApplicable("the server was given no input layer")
        self._entry = entry.to(view.knowledge.compute.device).float()
        super().fit(view)

    def states(self, batch: SequenceBatch) -> Tensor:
        return batch.sent @ self._entry


class Align(Decode):
    """Decodes after solving for the rotation from the geometry of what was sent."""

    name = "align"
    summary = (
        "Names frequent tokens as decipher does, by how their states cluster. In a short run it "
        "names the first words from the distances between their states, and reads on by dot "
        "products. It then solves for the rotation, and decodes. It uses no paired examples, no "
        "gradient, no auxiliary text and no server weights."
    )
    departures = ("Under 2,000 tokens, it needs the start of a run whose records have a template.",)
    schemes = frozenset({"split"})
    undoes = frozenset({"rotate"})

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return False

    def fit(self, view: ServerView) -> None:
        head = view.public_head
        if head.checkpoint.is_encoder:
            raise NotApplicable("it reads from left to right, and an encoder's states look ahead")
        super().fit(view)
        frequent = self._frequent_tokens()
        pairs = frequent or self._first_sequences()
        self._alignment = Alignment(pairs, self._probe)
        for size in _ROUNDS[:1] if frequent else _ROUNDS:
            early = next(view.batches(view.sequences, size * head.checkpoint.width))
            search = self.search(self.states(early), early.lengths, sweeps=1)
            sure = search.confidence() > _SURE
            read = Pairs(early.sent[sure], search.states[sure], search.ids[sure])
            self._alignment = Alignment(pairs.plus(read), self._probe)

    def states(self, batch: SequenceBatch) -> Tensor:
        return self._alignment(batch.sent)

    def _frequent_tokens(self) -> Pairs | None:
        reader, opening = Decipher(Decipher.Options(start="frequencies")), self.view.sequences[:1]
        reader.fit(self.view)
        pool = reader.footholds.pool(opening)
        found = reader.read_pool(opening, pool)
        if not found.has_foothold:
            return None
        ids, trust = found.reading
        # First states all lie far out in one direction, which any first token shows.
        sure = (trust >= CERTAIN) | (pool.positions == 0)
        return Pairs(pool.sent[sure], reader.own_states(ids, pool)[sure], ids[sure])

    def _first_sequences(self) -> Pairs:
        opening = self.view.batch(self.view.sequences[:_OPENINGS])
        sequences = opening.sent.split(opening.lengths)
        words, model = self._first_words(sequences), whole_model(self.view.knowledge)
        pairs = more_pairs(self._head, model, self._probe, sequences[:_SCOUTS], words)
        if len(pairs.ids) < len(words.ids) + _SCOUTS:
            raise NotApplicable("the states sent are not the public head's, only turned")
        return pairs

    def _first_words(self, sequences: Sequence[Tensor]) -> Pairs:
        """Sequences that begin alike share one table of every state that could come next."""
        head = self.view.public_head
        pairs = self._template(sequences)
        prefix, seen = pairs.ids, pairs.seen
        log_prior = by_rank(self._probe.vocabulary, seen.device).log()
        origin, words = seen.new_zeros(1, seen.shape[1]), 0
        for _ in range(_MOST_TABLES):
            sequences = [each for each in sequences if len(each) > len(prefix)]
            if not sequences or words >= _FIRST_WORDS // 2:
                break
            points = torch.stack([each[len(prefix)] for each in sequences])
            table = states_after(head, prefix).float()
            kinds = points[distinct(points, _FIRST_WORDS)]
            landmarks = torch.cat([origin, pairs.seen]), torch.cat([origin, pairs.own])
            names = name_points(kinds, table, log_prior, landmarks)
            kinds, names = kinds[names != UNKNOWN], names[names != UNKNOWN]
            if not len(names):
                break
            pairs = pairs.plus(Pairs(kinds, table[names], names))
            words += len(names)
            # Where most records share their first word, go on to their second.
            kind = torch.cdist(points, kinds).argmin(1)
            commonest = kind.bincount().argmax()
            sequences = [
                each for each, its in zip(sequences, kind, strict=True) if its == commonest
            ]
            prefix = torch.cat([prefix, names[commonest, None]])
        if not len(pairs.ids):
            raise NotApplicable("no first state is as long as one of the public head's")
        return pairs

    def _template(self, sequences: Sequence[Tensor]) -> Pairs:
        """As much of the public template as a first sequence's lengths bear out."""
        head = self.view.public_head
        ids = template(head)[: min(map(len, sequences))]
        seen = sequences[0][: len(ids)]
        own = head_states(head, ids[None])[0].float() if len(ids) else seen
        count = int(((seen.norm(dim=1) / own.norm(dim=1) - 1).abs() < 0.01).cumprod(0).sum())
        return Pairs(seen[:count], own[:count], ids[:count])

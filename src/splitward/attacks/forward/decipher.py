"""One attack for any protection of the states: find a foothold, then learn from one's own guesses.

The protection is a black box. Any tokens that the transcript gives away pair observed states with
the attacker's own. A map fitted to those pairs lets `decode` read more tokens, which make a better
map.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from splitward.attacks.base import NO_GUESS, Attack, Guess, alters, is_split
from splitward.attacks.footholds import GUESSED, Footholds
from splitward.attacks.forward.decode import Decode
from splitward.attacks.rehearsal import (
    auxiliary_examples,
    distortions,
    fitted_probe,
    log_probabilities,
    own_ends,
    probe_of,
    whole_model,
)
from splitward.attacks.self_check import doubt_after_rehearsal
from splitward.attacks.sequences import ObservedSequence, SequenceBatch
from splitward.attacks.solvers.budget import check_budget
from splitward.attacks.solvers.linear import TINY
from splitward.attacks.solvers.prefixes import Prefixes, runs
from splitward.attacks.solvers.probing import Scaling
from splitward.attacks.solvers.rounded import RoundedTable
from splitward.attacks.solvers.translation import (
    Reading,
    Translator,
    name_rows,
    self_train,
    tune,
)
from splitward.attacks.view import ServerView
from splitward.methods import Channel, Spec
from splitward.model.adapters import make_trainable
from splitward.model.attention import Packed
from splitward.model.slices import Slice
from splitward.protections.base import Protection
from splitward.protections.mixins import TextMixin, TokenMixin, WarmUpMixin
from splitward.protections.stack import ProtectionSpecs
from splitward.settings import AdapterSettings, Strict

CONVINCING = 0.5
"""A reading that is this sure of itself has found the way in."""
SETTLED = 0.95
BORNE_OUT = 0.04
"""The least `Translator.support` of a start that is worth learning from."""
REFIT = AdapterSettings(rank=16, alpha=32)
_REHEARSED_RECORDS = 64
_HEAD_LR = 3e-3
_PROMISING, _SCOUTED_TOKENS = 0.15, 256
_FLUENT, _JUDGED_TOKENS = 2.5, 384
"""The fluency of a reading that has found the way in, in nats a token."""
_LEAST_BELIEF = 0.25


class BlackBoxAttack(Attack):
    """An attack that is adapted to any protection, and says so when its failure shows nothing."""

    source = "splitward, with self-training as in DeepInvert, arXiv:2608.04477"
    schemes = frozenset({"split"})

    class Options(Strict):
        tokens: int = Field(default=3072, ge=64, le=16384, description="To learn from at once.")
        rounds: int = Field(default=6, ge=1, description="Of self-training, at most.")
        steps: int = Field(default=60, ge=1, description="Of each refit of the head or the tail.")
        start: Literal["any", "labels", "trunk", "frequencies"] = Field(
            default="any", description="Use one foothold alone, and not the trunk's input layer."
        )

    options: Options

    @classmethod
    def adapts_to(cls, protection: Spec[Protection]) -> bool:
        """Text that an outsider's protection rewrites is read as it was sent, and not undone."""
        rewrites = issubclass(protection.method, TextMixin) and alters(protection, cls.channel)
        return is_split([protection]) and not rewrites


@dataclass(frozen=True)
class Deciphered:
    """A pool's tokens, and the map that read them if one was needed."""

    reading: Reading
    translator: Translator | None = None
    has_foothold: bool = False
    """Whether the reading is borne out: by the states as they are, or by being good text."""


class Decipher(BlackBoxAttack, Decode):
    """Decodes through a map that it has learned from the transcript itself."""

    name = "decipher"
    summary = (
        "Starts from whatever tokens the transcript gives away: the template, the gradients' "
        "labels, the trunk's predictions or word frequencies. It learns the protection's map from "
        "those, decodes through it, and learns again from its surest guesses."
    )
    departures = (
        "It takes only the idea from DeepInvert, and none of its models or settings.",
        "It learns one map of single states for each pool of sequences. A key that changes from "
        "message to message is beyond it, and its check on a rehearsal says so.",
    )

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        known = Decode.undoes | {"rotate"}
        return is_split(protections) and any(
            alters(each, Channel.FORWARD) and each.method.name not in known for each in protections
        )

    def fit(self, view: ServerView) -> None:
        super().fit(view)
        self.footholds = Footholds(view, self.options.tokens)
        self._read: dict[tuple[ObservedSequence, ...], Deciphered] = {}
        entry = view.read_weights().get("entry") if self._uses("any") and view.transcripts else None
        self._entry = None if entry is None else entry.to(view.knowledge.compute.device).float()
        self._plain = fitted_probe(ServerView(view.knowledge, view.cut))
        self._table = view.knowledge.fitted(
            ("token directions", view.cut.head), lambda: RoundedTable(self._plain.directions)
        )
        if self._uses("any") and self._refits_head():
            self._refit_head()
        view.shared[Decipher, self.options] = self

    @classmethod
    def of(cls, view: ServerView, options: Strict) -> "Decipher":
        """The attack as it is fitted to this view, with all that it has read so far."""
        if (Decipher, options) not in view.shared:
            cls(options).fit(view)
        fitted: Decipher = view.shared[Decipher, options]
        return fitted

    def states(self, batch: SequenceBatch) -> Tensor:
        return batch.sent if self._entry is None else batch.sent @ self._entry

    def recover(self, sequences: Sequence[ObservedSequence]) -> list[Guess]:
        guesses, stuck = [], False
        for targets, pool in self.footholds.pools(sequences):
            found = self.read_pool(targets, pool)
            guesses += pool.guesses(*found.reading)[: len(targets)]
            stuck |= not found.has_foothold
        protections = self.view.protections
        # Where tokens are replaced, a sure reading may be of a cipher.
        if stuck or any(issubclass(each.method, TokenMixin) for each in protections):
            self.doubt = doubt_after_rehearsal(self.view, self.channel, distortions(protections))
        return guesses

    def read_pool(self, targets: Sequence[ObservedSequence], pool: SequenceBatch) -> Deciphered:
        """Read a pool once, for this attack and for those on the other channels."""
        if (key := tuple(targets)) not in self._read:
            self._read[key] = self._decipher(targets, pool)
        return self._read[key]

    def _uses(self, start: str) -> bool:
        return self.options.start in ("any", start)

    def _decipher(self, targets: Sequence[ObservedSequence], pool: SequenceBatch) -> Deciphered:
        states, blank = self.states(pool), Reading.blank(pool.positions)
        scouts = min(len(targets), len(next(runs(pool.lengths, _SCOUTED_TOKENS))))
        direct = self._decode(states, pool.lengths[:scouts]) if self._uses("any") else blank
        if promising := direct.share > _PROMISING:
            if scouts < len(targets):
                direct = self._decode(states, pool.lengths[: len(targets)])
            if direct.share > SETTLED:
                return Deciphered(direct, has_foothold=True)
        translator = Translator(states, pool.positions > 0)

        def support(reading: Reading) -> float:
            return translator.support(reading, self._plain.point(reading.ids.clamp_min(0)).float())

        def borne_out(reading: Reading) -> Reading:
            return reading if support(reading) > BORNE_OUT else blank

        labels = borne_out(self.footholds.labels(pool)) if self._uses("labels") else blank
        known = labels.merged(self.footholds.template(pool, states))
        found, fluent, best = blank, 0.0, -math.inf
        for start in self._starts(pool, states, labels, direct if promising else blank):
            if start is labels or borne_out(start) is not blank:
                reading = self._self_train(translator, known.merged(start.capped(GUESSED)), pool)
                guessed = known.ids == NO_GUESS
                shown = self._fluency(reading.ids, guessed, pool) / _FLUENT
                if (score := shown + support(reading)) > best:
                    found, fluent, best = reading, shown, score
                if fluent >= 1:
                    break
        if not (fluent >= 1 or promising) and self._uses("any"):
            direct = self._decode(states, pool.lengths[: len(targets)])
        found = Reading(found.ids, found.trust * min(1, max(_LEAST_BELIEF, fluent)))
        if fluent >= 1:  # For the next pool.
            translator.fit(self.own_states(found.ids, pool), found)
        if found.share <= direct.share:
            return Deciphered(direct.merged(labels), None, direct.share > CONVINCING)
        return Deciphered(found.merged(labels), translator, fluent >= 1)

    def _fluency(self, ids: Tensor, guessed: Tensor, pool: SequenceBatch) -> float:
        """By how many nats the public model prefers the `guessed` tokens to the same, shuffled.

        Self-training can settle on a wrong map that is sure of itself, but not on one that writes
        good text.
        """
        lengths = pool.lengths[: len(next(runs(pool.lengths, _JUDGED_TOKENS)))]
        ids, size = ids[: sum(lengths)].clamp_min(0), sum(lengths)
        later = pool.positions[:size] > 0
        judged = later & guessed[:size]
        places = (judged if judged.sum() > size / 8 else later).nonzero()[:, 0]
        if self.view.knowledge.checkpoint.is_encoder or not len(places):
            return 0.0
        order = torch.randperm(len(places), generator=torch.Generator().manual_seed(0))
        model, shuffled = (
            whole_model(self.view.knowledge),
            ids.index_copy(0, places, ids[places[order]]),
        )
        chances = [log_probabilities(model, each, lengths)[places] for each in (ids, shuffled)]
        return float((chances[0] - chances[1]).mean())

    def _decode(self, states: Tensor, lengths: Sequence[int], **options: int) -> Reading:
        """Decode the first sequences of a pool as they are, which is all that some runs need."""
        size = sum(lengths)
        search = self.search(states[:size], lengths, **options)
        reading = Reading.blank(states.new_zeros(len(states), dtype=torch.long))
        reading.ids[:size], reading.trust[:size] = search.ids, search.confidence()
        return reading

    def _starts(
        self, pool: SequenceBatch, states: Tensor, labels: Reading, direct: Reading
    ) -> Iterator[Reading]:
        """First guesses at a pool's tokens, the cheapest first."""
        if direct.share:
            yield direct
        elif labels.share:
            yield labels
        # Labels are easiest to read as training starts, and the map may have changed little.
        opening = [each for each in self.footholds.trained[:1] if each not in pool.sequences]
        if opening and self._uses("labels") and not self._read:
            self.read_pool(opening, self.footholds.pool(opening))
        if earlier := self._latest:
            points = self._plain.locate(earlier(states), pool.positions)
            yield self._name(points, Reading.blank(pool.positions), pool)
        if self._uses("trunk"):
            yield self.footholds.predictions(pool)
        if self._uses("frequencies"):
            yield self.footholds.frequent_tokens(pool, self._table)

    @property
    def _latest(self) -> Translator | None:
        """The latest map that worked."""
        worked = (each.translator for each in reversed(self._read.values()) if each.has_foothold)
        return next(filter(None, worked), None)

    def own_states(self, ids: Tensor, pool: SequenceBatch) -> Tensor:
        """The public head's states for a guess at a pool."""
        places = torch.arange(len(ids), device=ids.device)
        return Prefixes(self.view.public_head, pool.lengths).write(places, ids.clamp_min(0))

    def _name(self, points: Tensor, earlier: Reading, pool: SequenceBatch) -> Reading:
        # First states are outliers, which no map of the rest accounts for.
        return name_rows(self._table, points, pool.positions > 0, earlier)

    def _self_train(self, translator: Translator, start: Reading, pool: SequenceBatch) -> Reading:
        probe, later = self._plain, pool.positions > 0

        def read(translated: Tensor, own: Tensor, earlier: Reading) -> Reading:
            # What is left of the attacker's own state without its token is the context's doing.
            context = probe.locate(own, pool.positions) - probe.point(earlier.ids.clamp_min(0))
            usual = context[later].mean(0)
            points, context = probe.locate(translated, pool.positions) - usual, context - usual
            gain = (points * context)[later].sum() / (context[later].square().sum() + TINY)
            return self._name(points - gain.clamp(0, 1) * context, earlier, pool)

        targets = partial(self.own_states, pool=pool)
        found = self_train(translator, start, targets, read, self.options.rounds)
        return found.merged(Reading(start.ids.where(~later, NO_GUESS), start.trust * ~later))

    def _refits_head(self) -> bool:
        """Whether the protection moves the head's own weights, which an adapter can follow."""
        methods = [each.method for each in self.view.protections]
        return any(each.trains_head or issubclass(each, WarmUpMixin) for each in methods)

    def _refit_head(self) -> None:
        view, knowledge = self.view, self.view.knowledge
        # A warmed-up head is frozen, and labels are easiest to read at the start.
        warms = any(issubclass(each.method, WarmUpMixin) for each in view.protections)
        near = (self.footholds.trained or view.sequences)[0 if warms else -1]
        pool = self.footholds.pool([near])
        states, found = self.states(pool), self._decipher(pool.sequences, pool)
        reading, spread = found.reading, Scaling.of(states).spread
        if warms and self.footholds.labels(pool).share < CONVINCING:
            ends = own_ends(view, view.protections)
            for _ in ends.warm_up(auxiliary_examples(knowledge, _REHEARSED_RECORDS)):
                check_budget()
            self._head, self._probe = ends.head, probe_of(view, ends.head)
            rehearsed = self._decode(states, pool.lengths, sweeps=1)
            reading = max(reading, rehearsed, key=lambda each: each.share)
        head = Slice(knowledge.checkpoint, view.public_head.blocks, knowledge.compute)
        weights = make_trainable(REFIT, head)

        def loss(places: slice, layout: Packed) -> Tensor:
            ids, trust = (each[places] for each in reading)
            errors = (head(head.embed(ids.clamp_min(0)), layout) - states[places]) / spread
            # The logarithm keeps a wrong token, with its large error, from pulling harder for it.
            weighted: Tensor = trust @ (errors.square().mean(1) + 0.05).log()
            return weighted / len(ids)

        tune(weights, loss, pool.lengths, self.options.steps, _HEAD_LR)
        self._head, self._probe = head, probe_of(view, head)


class Relearn(Decipher):
    """`decipher`, always through a head that it has refitted to the run."""

    name = "relearn"
    summary = (
        "A preset of decipher. It tunes its own head until that gives the observed states, even "
        "where only fine-tuning has moved the client's."
    )

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return False

    def _refits_head(self) -> bool:
        return not any(each.method.changes_model for each in self.view.protections)

"""Read labels off gradients that a drifted tail, or a secret of the client's, has changed."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitward.attacks.backward.labels import Labels
from splitward.attacks.base import NO_GUESS, Guess, is_split
from splitward.attacks.footholds import GUESSED
from splitward.attacks.forward.decipher import (
    BORNE_OUT,
    CONVINCING,
    SETTLED,
    BlackBoxAttack,
    Decipher,
)
from splitward.attacks.rehearsal import vocabulary
from splitward.attacks.self_check import doubt_after_rehearsal
from splitward.attacks.sequences import ObservedSequence, SequenceBatch
from splitward.attacks.solvers.linear import Table, whitener
from splitward.attacks.solvers.rounded import RoundedTable
from splitward.attacks.solvers.translation import (
    CERTAIN,
    Reading,
    Translator,
    name_rows,
    self_train,
)
from splitward.attacks.view import ServerView
from splitward.methods import Channel
from splitward.protections.stack import ProtectionSpecs


class DecipherBackward(BlackBoxAttack):
    """Learns how the client's tail turns a label into a gradient, and names the labels."""

    name = "decipher-backward"
    summary = (
        "Pairs gradients with the tokens that decipher or labels has read, refits the map from one "
        "to the other, and learns again from its surest guesses. So it needs no public tail."
    )
    channel = Channel.BACKWARD

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return is_split(protections) and not all(map(Labels.adapts_to, protections))

    def fit(self, view: ServerView) -> None:
        super().fit(view)
        self._forward, tail = Decipher.of(view, self.options), view.public_tail
        self._latest: Translator | None = None

        def label_rows() -> Table:
            rows = tail.model.get_output_embeddings().weight.detach()[: vocabulary(tail)]
            rows = rows - rows.mean(0)
            some = rows[:: max(1, len(rows) // 8192)].float()
            return RoundedTable(
                normalize(rows @ whitener(some.T @ some / len(some), 0.01).to(rows))
            )

        self._table = view.knowledge.fitted("label rows", label_rows)

    def recover(self, sequences: Sequence[ObservedSequence]) -> list[Guess]:
        guesses, stuck = [], False
        for targets, pool in self._forward.footholds.pools(sequences):
            reading, has_foothold = self._read_pool(targets, pool)
            guesses += pool.guesses(*reading)[: len(targets)]
            stuck |= not has_foothold
        if stuck:
            protections = self.view.protections
            known = [each for each in protections if Labels.adapts_to(each)]
            self.doubt = doubt_after_rehearsal(self.view, self.channel, known)
        return guesses

    def _read_pool(
        self, targets: Sequence[ObservedSequence], pool: SequenceBatch
    ) -> tuple[Reading, bool]:
        """The pool's labels, and whether it had true pairs to learn from or did without."""
        direct = self._forward.footholds.labels(pool)
        trained = direct.ids != NO_GUESS
        # A token is the label of the position before it.
        sent = [self.view.read(each) for each in pool.sequences]
        pieces = [each.sent * 0 if each.gradient is None else each.gradient for each in sent]
        gradient = normalize(torch.cat(pieces).to(direct.trust), dim=1, eps=1e-30).roll(1, 0)
        translator = Translator(gradient, trained)

        def targets_of(ids: Tensor) -> Tensor:
            return self._table.rows[ids].float()

        def read(translated: Tensor, _: Tensor, earlier: Reading) -> Reading:
            return name_rows(self._table, translated, trained, earlier)

        def support(start: Reading) -> float:
            return translator.support(start, targets_of(start.ids))

        text = self._forward.read_pool(targets, pool).reading
        both = trained & (text.trust > CONVINCING)
        if both.any() and (text.ids == direct.ids)[both].float().mean() > SETTLED:
            return direct, True
        has_pairs = text.share > CONVINCING and translator.learnable(text.trust)
        starts = [text.capped(CERTAIN)] if has_pairs else [direct.capped(GUESSED)]
        if self._latest and not has_pairs:
            starts.append(read(self._latest(gradient), gradient, direct).capped(GUESSED))
        strength, start = max(((support(each), each) for each in starts), key=lambda it: it[0])
        if strength < BORNE_OUT:
            return direct, has_pairs

        rounds = 1 if has_pairs else self.options.rounds
        found = self_train(translator, start, targets_of, read, rounds)
        self._latest = translator
        if has_pairs:
            agreed = [(each.ids == text.ids)[both].sum() for each in (direct, found)]
            return (direct if agreed[0] >= agreed[1] else found), True
        return (found, True) if found.share > CONVINCING else (direct, False)

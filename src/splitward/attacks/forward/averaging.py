"""Text that crosses many times has fresh noise each time, and noise averages out."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, pad

from splitward.attacks.base import NO_GUESS, Guess, NotApplicable, alters, is_split
from splitward.attacks.forward.decode import Decode
from splitward.attacks.rehearsal import distortions, fitted_probe
from splitward.attacks.sequences import ObservedSequence, SequenceBatch, sample_evenly
from splitward.attacks.solvers.budget import check_budget
from splitward.attacks.view import ServerView
from splitward.protections.stack import ProtectionSpecs

_TYPICAL = 64
_LEAST_SCORE = 2.5
"""In standard deviations of chance. Each half of a sequence must reach it."""
_SHORTEST = 8
_CLOSING_TOKENS = 48
_LEAST_SHARE = 0.1
"""Of the sequences. A position that fewer reach is left unread."""


class Repeats(Decode):
    """Decodes the mean of one record's crossings in different epochs."""

    name = "repeats"
    summary = (
        "Finds the crossings of one record in different epochs by their correlation, averages "
        "their noise away, and decodes."
    )
    schemes = frozenset({"split"})

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return is_split(protections) and bool(distortions(protections))

    def recover(self, sequences: Sequence[ObservedSequence]) -> list[Guess]:
        self._sums = {each: self._sent(each) for each in sequences}
        self._counts = dict.fromkeys(sequences, 1)
        # With no noise there is nothing to average, and like records would pass for copies.
        if distortions(self.view.protections):
            self._gather(sequences)
            if 2 * sum(count > 1 for count in self._counts.values()) < len(sequences):
                raise NotApplicable("few of these sequences could be found again in the transcript")
            copies = int(torch.tensor(list(self._counts.values())).median())
            self._probe = fitted_probe(self.view, copies)
        return super().recover(sequences)

    def states(self, batch: SequenceBatch) -> Tensor:
        return torch.cat([self._sums[each] / self._counts[each] for each in batch.sequences])

    def _sent(self, sequence: ObservedSequence) -> Tensor:
        return self.view.batch([sequence]).sent

    def _gather(self, targets: Sequence[ObservedSequence]) -> None:
        """Add each sequence of the transcript to the targets that it repeats."""
        some = [self._sent(each) for each in sample_evenly(self.view.sequences, _TYPICAL)]
        usual = _mean_by_position(some, max(each.length for each in targets))

        def own_part(states: Tensor) -> Tensor:
            """Without the template, which makes all records alike."""
            return self._probe.shift(states - usual[: len(states)])

        alike: dict[int, list[ObservedSequence]] = defaultdict(list)
        for target in targets:
            if target.length >= _SHORTEST:
                alike[target.length].append(target)
        parts = {n: torch.stack([own_part(self._sums[t]) for t in of]) for n, of in alike.items()}
        for other in self.view.sequences:
            if other.length not in alike:
                continue
            states = self._sent(other)
            scores = _agreement(parts[other.length], own_part(states))
            for target, score in zip(alike[other.length], scores.tolist(), strict=True):
                if score > _LEAST_SCORE and target is not other:
                    self._sums[target] = self._sums[target] + states
                    self._counts[target] += 1


def _mean_by_position(sequences: Sequence[Tensor], length: int) -> Tensor:
    """[length, width]. Positions that few sequences reach lean on the mean of all."""
    overall = torch.cat([each[1:] for each in sequences]).mean(0)
    sums, counts = overall.repeat(length, 1), overall.new_ones(length, 1)
    for each in sequences:
        sums[: len(each)] += each[:length]
        counts[: len(each)] += 1
    return sums / counts


def _agreement(targets: Tensor, other: Tensor) -> Tensor:
    """[targets]: a t-statistic of tokenwise agreement, in the weaker half of the sequence.

    A few tokens that two records happen to share add as much to its spread as to its mean.
    """
    halves = cosine_similarity(targets, other[None], dim=2)[:, 1:].tensor_split(2, dim=1)
    scores = [half.mean(1) / (half.std(1) + 1e-6) * half.shape[1] ** 0.5 for half in halves]
    return torch.minimum(*scores)


class SharedAttack(Decode):
    """Decodes the mean of all sequences, which gives the text that they share."""

    name = "shared"
    summary = (
        "Averages all sequences from their start and from their end, and decodes the means. That "
        "gives what records have in common, such as a system prompt."
    )
    schemes = frozenset({"split"})
    pools = True

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return is_split(protections) and any(alters(each, cls.channel) for each in protections)

    def fit(self, view: ServerView) -> None:
        self.view = view  # Decode's own probe is for one copy, and would go unused.
        every = view.sequences
        lengths = torch.tensor([each.length for each in every])
        longest = int(lengths.double().quantile(1 - _LEAST_SHARE, interpolation="higher"))
        typical = int(lengths.median())
        sizes = [longest, min(_CLOSING_TOKENS, typical // 2)]
        means, counts = self._means(*sizes)
        opening, closing = means.split(sizes)
        # A probe is kept for each number of copies, so there are few such numbers.
        copies = 4 ** ((len(every).bit_length() - 1) // 2)
        noisy = distortions(view.protections)
        self._head = view.public_head
        self._probe = fitted_probe(view, copies if noisy else 1)
        # A closing is read in its usual place, after the opening.
        states = torch.cat([opening, opening[: typical - len(closing)], closing])
        search = self.search(states, [longest, typical])
        ids = torch.cat([search.ids[:longest], search.ids[len(states) - len(closing) :]]).cpu()
        # A sum of one token's states grows with their count, and one of different tokens does not.
        strength = (self._probe.shift(means - opening.median(0).values).norm(dim=1) * counts).cpu()
        self._opening, self._closing = zip(ids.split(sizes), strength.split(sizes), strict=True)

    def recover(self, sequences: Sequence[ObservedSequence]) -> list[Guess]:
        return [Guess(self._fitted_to(each.length)) for each in sequences]

    def _means(self, opening: int, closing: int) -> tuple[Tensor, Tensor]:
        """The mean state at so many places from the start and then the end, and of how many."""
        knowledge = self.view.knowledge
        # The last column counts the sequences.
        shape = opening + closing, knowledge.checkpoint.width + 1
        sums = torch.zeros(shape, device=knowledge.compute.device)
        for sequence in self.view.sequences:
            check_budget()
            states = pad(self.view.batch([sequence]).sent, (0, 1), value=1)
            sums[: min(opening, len(states))] += states[:opening]
            # The first state is an outlier, and a generated answer is no record's closing.
            if (count := min(closing, len(states) - 1)) and sequence.prompt_length is None:
                sums[-count:] += states[-count:]
        return sums[:, :-1] / sums[:, -1:].clamp_min(1), sums[:, -1]

    def _fitted_to(self, length: int) -> Tensor:
        """Where opening and closing overlap, the stronger reading counts."""
        ids, strength = torch.full((length,), NO_GUESS), torch.zeros(length)
        count = min(length, len(self._opening[0]))
        ids[:count], strength[:count] = (each[:count] for each in self._opening)
        if count := min(length - 1, len(self._closing[0])):
            late, rival = (each[-count:] for each in self._closing)
            ids[-count:] = late.where(rival > strength[-count:], ids[-count:])
        return ids

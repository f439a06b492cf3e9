"""Text that many records share crosses many times with fresh noise, and noise averages out."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitward.attacks.base import NO_GUESS, Guess, alters, is_split
from splitward.attacks.decode import Decode
from splitward.attacks.observations import Sighting
from splitward.attacks.rehearsal import distortions, fitted_probe
from splitward.attacks.solvers.budget import check_budget
from splitward.protections.stack import ProtectionSpecs

_CLOSING_TOKENS = 48
_LEAST_SHARE = 0.1
"""Of the sequences. A position that fewer reach is left unread."""


class Shared(Decode):
    name = "shared"
    summary = (
        "Averages all sequences from their start and from their end, and decodes the means. That "
        "gives what records have in common, such as a system prompt."
    )
    topologies = frozenset({"split"})
    pools = True

    @classmethod
    def by_default(cls, protections: ProtectionSpecs) -> bool:
        return is_split(protections) and any(alters(each, cls.channel) for each in protections)

    def fit(self) -> None:
        every = self.attacker.sightings
        lengths = torch.tensor([each.length for each in every])
        longest = int(lengths.double().quantile(1 - _LEAST_SHARE, interpolation="higher"))
        typical = int(lengths.median())
        sizes = [longest, min(_CLOSING_TOKENS, typical // 2)]
        means, counts = self._means(*sizes)
        opening, closing = means.split(sizes)
        # A probe is kept for each number of copies, so there are few such numbers.
        copies = 4 ** ((len(every).bit_length() - 1) // 2)
        noisy = distortions(self.attacker.protections)
        self._head = self.attacker.public_head
        self._probe = fitted_probe(self.attacker, copies if noisy else 1)
        # A closing is read in its usual place, after the opening.
        states = torch.cat([opening, opening[: typical - len(closing)], closing])
        search = self.search(states, [longest, typical])
        ids = torch.cat([search.ids[:longest], search.ids[len(states) - len(closing) :]]).cpu()
        # A sum of one token's states grows with their count, and one of different tokens does not.
        strength = (self._probe.shift(means - opening.median(0).values).norm(dim=1) * counts).cpu()
        self._opening, self._closing = zip(ids.split(sizes), strength.split(sizes), strict=True)

    def recover(self, sightings: Sequence[Sighting]) -> list[Guess]:
        return [Guess(self._fitted_to(each.length)) for each in sightings]

    def _means(self, opening: int, closing: int) -> tuple[Tensor, Tensor]:
        """The mean state at so many places from the start and then the end, and of how many."""
        knowledge = self.attacker.knowledge
        # The last column counts the sequences.
        shape = opening + closing, knowledge.checkpoint.width + 1
        sums = torch.zeros(shape, device=knowledge.compute.device)
        for sighting in self.attacker.sightings:
            check_budget()
            states = pad(self.attacker.traffic([sighting]).sent, (0, 1), value=1)
            sums[: min(opening, len(states))] += states[:opening]
            # The first state is an outlier, and a generated answer is no record's closing.
            if (count := min(closing, len(states) - 1)) and sighting.prompt_length is None:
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

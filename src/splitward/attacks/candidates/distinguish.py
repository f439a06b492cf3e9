"""Which of some known records is behind a sequence? Far easier than reading an unknown one.

It succeeds wherever what crosses depends on the record at all, be that its topic, its label or its
length. Each clue correlates what the server saw with what it expects of a candidate.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from splitward.attacks.base import Guess, alters, is_split
from splitward.attacks.candidates.base import Copies, DistinguishingAttack, guess_candidates
from splitward.attacks.rehearsal import own_ends, sent_states
from splitward.attacks.sequences import ObservedSequence, SequenceBatch, sample_evenly
from splitward.attacks.solvers.linear import TINY, damped, ridge
from splitward.data.batches import FixedShape
from splitward.data.example import Example
from splitward.methods import Channel
from splitward.model.attention import Packed
from splitward.training.model import ClientModel

Rows = Sequence[Tensor]
"""One [tokens, width] tensor for each sequence."""


_TYPICAL = 64
_NUDGE = 0.05
"""Of a state's size: small enough for the tail to be linear, and large enough for bfloat16."""
_RIDGE = 1.0


class Distinguish(DistinguishingAttack):
    """Matches sequences to candidates by their lengths, states and gradients."""

    name = "distinguish"
    summary = (
        "Tells which of some known records was sent, by its length and by how its states and "
        "gradients correlate with those expected. `known` names a file of candidates."
    )
    assumes = (
        "the candidate records",
        "which crossings are of one record",
        "the records behind a third of the other sequences (for the clues that learn)",
    )
    learning_clues = ("learned", "pooled")

    def recover(self, sequences: Sequence[ObservedSequence]) -> list[Guess]:
        """The candidate that each sequence matches best, among those of the nearest length."""
        candidates = self.read_candidates()
        seen = [[each] for each in (*sequences, *sample_evenly(self.view.sequences, _TYPICAL))]
        scores = _match(self._sent(seen), self._public(candidates))[: len(sequences)]
        return guess_candidates(sequences, candidates, scores)

    @torch.no_grad()
    def clues(
        self, seen: Sequence[Copies], candidates: Sequence[Example], known: Mapping[int, int]
    ) -> Iterator[tuple[Channel, str, Tensor]]:
        sent, public = self._sent(seen), self._public(candidates)
        yield Channel.FORWARD, "public", _match(sent, public)
        yield Channel.FORWARD, "learned", _learned(sent, public, known)
        yield Channel.FORWARD, "pooled", _pooled(sent, candidates, known)
        protections = self.view.protections
        if is_split(protections) and any(alters(each, self.channel) for each in protections):
            yield Channel.FORWARD, "rehearsed", self._rehearsed(sent, candidates)
        trained = all(each.has_gradient for copies in seen for each in copies)
        if trained and not self.view.knowledge.checkpoint.is_encoder:
            pulls = _standardised(self._pulls(candidates))
            gradients, pushed = map(_standardised, zip(*map(self._gradient, seen), strict=True))
            yield Channel.BACKWARD, "public", _match(pushed, pulls)
            yield Channel.BACKWARD, "learned", _learned(gradients, pulls, known)
            yield Channel.BACKWARD, "pooled", _pooled(gradients, candidates, known)

    def _sent(self, seen: Sequence[Copies]) -> Tensor:
        means = [_mean(self.view.batch(copies).sent, len(copies)) for copies in seen]
        return _standardised(means)

    def _public(self, candidates: Sequence[Example]) -> Tensor:
        return _standardised(_states(own_ends(self.view, ()), candidates))

    def _rehearsed(self, sent: Tensor, candidates: Sequence[Example]) -> Tensor:
        """Two rehearsals with different secrets agree in the coordinates that carry the record."""
        rehearsals = []
        for secret in range(2):
            ends = own_ends(self.view, self.view.protections, secret)
            shape = ends.protections.shape
            longest = sent.shape[1]
            padded = [
                FixedShape(max(longest, len(each))).pad(each) if shape else each
                for each in candidates
            ]
            rehearsals.append(_states(ends, padded))
        first, second = (_standardised(rows) for rows in rehearsals)
        agreement = (first * second).sum((0, 1)) / (first.square().sum((0, 1)) + TINY)
        return _match(sent, (first + second) * agreement.clamp_min(0))

    def _pulls(self, candidates: Sequence[Example]) -> Rows:
        """What a record's labels add to the gradient at the tail's last states."""
        output = self.view.public_tail.model.get_output_embeddings().weight
        mean, pulls = output.mean(0).float(), []
        for each in candidates:
            ids, trained = (torch.tensor(x, device=mean.device) for x in (each.ids, each.trained))
            pulls.append(((mean - output[ids]) * trained[:, None]).roll(-1, 0))
        return pulls

    def _gradient(self, copies: Copies) -> tuple[Tensor, Tensor]:
        """A record's gradient, and that gradient pushed on through the public tail."""
        batch = self.view.batch(copies)
        return _mean(batch.gradient, len(copies)), _mean(self._pushed(batch), len(copies))

    def _pushed(self, batch: SequenceBatch) -> Tensor:
        """J g, by a finite difference. Its product with a pull d is that of g with J'd."""
        states, gradient = batch.returned, batch.gradient
        step = _NUDGE * states.norm(dim=1).median() / (gradient.norm(dim=1).max() + TINY)
        both = torch.cat([states + step * gradient, states - step * gradient])
        tail = self.view.public_tail
        ahead, behind = (
            tail(both.to(tail.compute.dtype), Packed(2 * batch.lengths)).float().chunk(2)
        )
        difference: Tensor = ahead - behind
        return difference


def _mean(rows: Tensor, copies: int) -> Tensor:
    return rows.reshape(copies, -1, rows.shape[1]).mean(0)


def _states(ends: ClientModel, examples: Sequence[Example]) -> Rows:
    return torch.split(sent_states(ends, examples).float(), list(map(len, examples)))


def _standardised(rows: Rows) -> Tensor:
    """[sequences, tokens, width + 1]: what sets each sequence apart, and zero past its end.

    The last coordinate is a row's size. No position, coordinate or token outweighs the others.
    """
    sized = [torch.cat([each, each.norm(dim=1, keepdim=True)], 1) for each in rows]
    states = pad_sequence(sized, batch_first=True)
    present = pad_sequence([each.new_ones(len(each), 1) for each in rows], batch_first=True)
    states = (states - states.sum(0) / present.sum(0)) * present
    # The first token's state is an outlier.
    spread = states[:, min(1, states.shape[1] - 1) :].square().mean((0, 1)).sqrt()
    states /= spread + 1e-3 * spread.mean() + TINY
    norms = states.norm(dim=2, keepdim=True)
    return states.div_(norms + norms.sum() / present.sum() + TINY)


def _match(seen: Tensor, expected: Tensor) -> Tensor:
    """[seen, expected]: their product where both have tokens, for an expected of size 1."""
    tokens = min(seen.shape[1], expected.shape[1])
    seen, expected = seen[:, :tokens], expected[:, :tokens]
    sizes = seen.ne(0).any(2).float() @ expected.square().sum(2).T
    return (seen.flatten(1) @ expected.flatten(1).T / (sizes.sqrt() + TINY)).cpu()


def _learned(inputs: Tensor, outputs: Tensor, known: Mapping[int, int]) -> Tensor:
    """Through a linear map fitted on the known records, which undoes any fixed secret one."""
    tokens = min(inputs.shape[1], outputs.shape[1])
    given, wanted = inputs[list(known), :tokens], outputs[list(known.values()), :tokens]
    return _match(inputs @ ridge(given.flatten(0, 1), wanted.flatten(0, 1), _RIDGE), outputs)


def _pooled(seen: Tensor, candidates: Sequence[Example], known: Mapping[int, int]) -> Tensor:
    """Sequences whose mean states are alike hold like words, wherever in the record those stand.

    This is kernel ridge regression from mean states to bags of tokens, which shows a topic.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer  # Slow, and often not needed.

    means = normalize(seen.sum(1), eps=TINY).cpu()
    counter = TfidfVectorizer(analyzer=lambda ids: [*zip(ids), *pairwise(ids)], binary=True)
    bags = counter.fit_transform([each.ids for each in candidates])
    alike = torch.from_numpy((bags @ bags.T).toarray()).float()
    alike = alike - alike.mean(0) - alike.mean(1, keepdim=True) + alike.mean()
    taught = means[list(known)]
    weights = torch.linalg.solve(damped(taught @ taught.T, _RIDGE), taught @ means.T)
    scores: Tensor = weights.T @ alike[list(known.values())]
    return scores

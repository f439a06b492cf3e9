"""What text is likely, before its states are looked at."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splitward.attacks.solvers.linear import top
from splitward.attacks.solvers.prefixes import TOKENS_AT_ONCE, runs
from splitward.model.attention import Packed
from splitward.model.slices import Slice

_CONTEXTS = (1, 2, 4)
_HASH = 1_000_003
_LOGITS_AT_ONCE = 256


def by_rank(vocabulary: int, device: torch.device) -> Tensor:
    """[vocabulary] probabilities by Zipf's law: tokenizers give frequent tokens low ids."""
    weights = 1 / (torch.arange(vocabulary, device=device) + 200.0)
    return weights / weights.sum()


def frequencies(ids: Tensor, vocabulary: int) -> Tensor:
    """[vocabulary] probabilities, from the tokens that some guesses repeat and Zipf's law."""
    repeats = (ids.bincount(minlength=vocabulary) - 1).clamp_min(0)
    unseen = len(ids) - repeats.sum() + 1
    return (repeats + unseen * by_rank(vocabulary, ids.device)) / (len(ids) + 1)


@dataclass(frozen=True)
class Forecast:
    """A language model's likeliest tokens for each place, given the places before it."""

    ids: Tensor  # [tokens, kept]
    chances: Tensor  # [tokens, kept]

    @classmethod
    @torch.no_grad()
    def of(cls, tail: Slice, states: Tensor, lengths: Sequence[int], kept: int = 16) -> "Forecast":
        """`states` enter `tail`, which ends the model."""
        ids, chances = [], []
        pieces = states.split(list(lengths))
        for run in runs(lengths, TOKENS_AT_ONCE):
            layout = Packed(lengths[run.start : run.stop])
            final = tail(torch.cat(pieces[run.start : run.stop]), layout)
            for some in final.split(_LOGITS_AT_ONCE):
                logits = output_logits(tail, some)
                values, best = top(logits, kept)
                ids.append(best)
                # The largest probability gives the normaliser, with no float32 copy of the rest.
                largest = logits.softmax(1).gather(1, best[:, :1]).float()
                chances.append((values - values[:, :1]).float().exp() * largest)
        first = Packed(lengths).positions.to(states.device)[:, None] == 0
        return cls(torch.cat(ids).roll(1, 0), torch.cat(chances).roll(1, 0) * ~first)


def output_logits(tail: Slice, final: Tensor) -> Tensor:
    """[tokens, vocabulary] logits from a tail's normalised last states."""
    logits: Tensor = tail.model.get_output_embeddings()(final)
    if cap := getattr(tail.checkpoint.config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * float(cap)
    return logits


class Prior:
    """A forecast, mixed with what the other guesses hold: templates and records repeat themselves.

    No guess votes for itself.
    """

    def __init__(
        self,
        ids: Tensor,
        positions: Tensor,
        vocabulary: int,
        forecast: Forecast | None = None,
        trust: Tensor | None = None,
    ) -> None:
        self._ids, self._forecast = ids.clone(), forecast
        # Context predicts only as far as the guess just before a place is right.
        self._trust = (
            torch.ones_like(ids) if trust is None else trust.roll(1).masked_fill(positions == 0, 1)
        )
        self.frequency = frequencies(ids, vocabulary)
        self._contexts, context = [], torch.zeros_like(ids)
        for back in range(1, _CONTEXTS[-1] + 1):
            context = context * _HASH + torch.where(positions >= back, ids.roll(back), -1)
            if back in _CONTEXTS:
                self._contexts.append(context)

    def suggestions(self, places: Tensor, count: int) -> Tensor:
        """[places, some] tokens: the forecast's best `count`, and ones seen in like contexts."""
        found = [] if self._forecast is None else [self._forecast.ids[places, :count]]
        for context in self._contexts:
            ordered, order = context.sort()
            start, stop = _span(ordered, context[places, None])
            found.append(self._ids[order[torch.cat([start, (start + stop) // 2, stop - 1], 1)]])
        return torch.cat(found, 1).clamp_max(len(self.frequency) - 1)

    def log_chance(self, places: Tensor, options: Tensor) -> Tensor:
        """[places, options] log-probabilities."""
        chance = alone = self.frequency[options]
        if self._forecast is not None:
            listed, chances = self._forecast.ids[places], self._forecast.chances[places]
            named = ((options[:, :, None] == listed[:, None]) * chances[:, None]).sum(2)
            chance = 0.9 * named + (1 - 0.9 * chances.sum(1, keepdim=True)).clamp_min(0.1) * chance
        own = (options == self._ids[places, None]).long()
        for context in self._contexts:
            here = context[places, None]
            followed = _count(context * _HASH + self._ids, here * _HASH + options) - own
            seen = _count(context, here) - 1
            # Guesses can repeat a mistake, so they never have the whole say.
            weight = 0.5 * seen / (seen + 2)
            chance = weight * followed / seen.clamp_min(1) + (1 - weight) * chance
        return alone.lerp(chance, self._trust[places, None].float()).log()


def _span(ordered: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return torch.searchsorted(ordered, values), torch.searchsorted(ordered, values, right=True)


def _count(among: Tensor, values: Tensor) -> Tensor:
    start, stop = _span(among.sort().values, values)
    return stop - start

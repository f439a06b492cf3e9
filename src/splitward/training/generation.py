"""Generate a token at a time, with a key-value cache on each side."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from splitward.data.batches import FILLER, pack
from splitward.data.example import Example, Part
from splitward.errors import InputError
from splitward.model.openings import sharing
from splitward.protections.base import Crossing
from splitward.secret import digest
from splitward.settings import Sampling
from splitward.training.message_log import MessageLog
from splitward.training.model import ClientModel
from splitward.training.step import SplitPass, request_for
from splitward.training.trunk import Trunk
from splitward.wire.messages import Forward

# Any temperature under this is greedy, as far as float32 can tell.
_COLDEST = 1e-30


class Predictor(ABC):
    """What a scheme for inference opens in place of a trunk: a whole model, which reads tokens."""

    # The parties take turns, so neither need leave cores to the other.
    same_machine = False

    @abstractmethod
    def predict(self, request: Forward, ids: Tensor) -> Callable[[], Tensor]:
        """Start a pass over [tokens] `ids`, and give a function that waits for its result.

        In generation that is each sequence's last [sequences, vocabulary] logits. Otherwise it is
        [tokens]: the loss of the token that follows each.
        """

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take the trained weights of the trunk's blocks."""

    def state_dict(self, *, optimiser: bool = True) -> dict[str, Tensor]:
        """Give nothing, since it learns nothing."""
        return {}

    @abstractmethod
    def rejoin(self) -> bool:
        """Connect, at first or after a LinkError, and say whether the server kept the job."""

    @abstractmethod
    def delete(self) -> None:
        """End the job on the server."""


class Sampler:
    """Chooses tokens as `Sampling` says, with Transformers' processors and in their order.

    A draw follows from the seed, the prompt's number and the token's position alone. So an answer
    is the same in any batch, with any padding, and when it is made again after a break.
    """

    def __init__(self, sampling: Sampling = Sampling(), first: int = 0) -> None:
        """`first` is the number of the first prompt, where there are several batches."""
        self._sampling, self._first = sampling, first
        self._seed = secrets.randbits(63) if sampling.seed is None else sampling.seed

    def choose(self, logits: Tensor, sequences: Sequence[Example], places: Sequence[int]) -> Tensor:
        """Give each sequence's next token, from its row of the [sequences, vocabulary] logits."""
        sampling = self._sampling
        scores: Any = logits.float()
        if sampling.repetition_penalty != 1:
            # Padded with a token that each has already, which changes nothing.
            longest = max(map(len, sequences))
            rows = [each.ids + each.ids[:1] * (longest - len(each)) for each in sequences]
            seen: Any = torch.tensor(rows, device=logits.device)
            scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(seen, scores)
        if sampling.temperature < _COLDEST:
            return torch.argmax(scores, 1)
        scores = (scores - scores.amax(1, keepdim=True)) / sampling.temperature
        warpers: list[Any] = [TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
        for warper in warpers + [TopPLogitsWarper(sampling.top_p)] * (sampling.top_p < 1):
            scores = warper(None, scores)
        draws = [
            [1 - np.random.default_rng([self._first + place, len(each), self._seed]).random()]
            for each, place in zip(sequences, places, strict=True)
        ]
        totals = scores.softmax(1).cumsum(1)
        return torch.searchsorted(totals, totals.new_tensor(draws) * totals[:, -1:])[:, 0]


@torch.no_grad()
def generate_tokens(
    model: ClientModel,
    trunk: Trunk | Predictor,
    prompts: Sequence[Example],
    stop: Collection[int],
    max_new_tokens: int,
    *,
    sampler: Sampler,
    ended: Collection[int],
    call: int,
    message_log: MessageLog | None,
    announce: Callable[[Crossing], None],
    share_up_to: int,
) -> Iterator[tuple[int, int]]:
    """Do the work of `Session.generate`. Each round is shown to `announce` before it is sent."""
    device, room = model.compute.device, model.context.checkpoint.max_positions
    # The same prompt gets the same decoys, or asking twice would single it out.
    numbers = [hash(prompt.ids) for prompt in prompts]
    prompts, places = model.protections.with_decoys(prompts, "generation", numbers, len(prompts))
    if max(map(len, prompts)) >= room:
        raise InputError(f"the prompt leaves no room: the model takes {room} tokens")
    live, rounds, shape = dict(enumerate(prompts)), max_new_tokens, model.protections.shape
    # Filler rounds must not run past the model's last position, whatever the prompt's length.
    fits = shape and shape.tokens + max_new_tokens <= room
    pads_prompts = fits and model.attends_locally
    if shape and not pads_prompts:
        # Prompt, answer and filler all cross a token at a time, for a fixed number of rounds.
        live = {row: _extended(Example((), (), ()), shape.pad(live[row]).ids[0]) for row in live}
        rounds = min(shape.tokens + max_new_tokens, room) - 1
    allowed = [min(max_new_tokens, room - len(prompt)) for prompt in prompts]
    head_caches, tail_caches = model.head.new_caches(), model.tail.new_caches()
    sent = [0] * len(prompts)
    draws = [len(prompts) + row if place is None else place for row, place in enumerate(places)]
    # Of the whole prompts, or two that open alike would be seen to when they cross token by token.
    asked = str([prompt.ids for prompt in prompts])
    origin = digest(model.optimiser.steps, asked, *model.protections.parameters())
    for part in range(rounds):
        rows, sequences = tuple(live), tuple(live.values())
        fresh = lengths = tuple(len(live[row]) - sent[row] for row in rows)
        batch = pack(sequences, device, 0 if part else share_up_to)
        real = fresh if pads_prompts and not part else ()
        if shape and real:
            batch = shape.pack(sequences, device)
            lengths = batch.lengths
        crossing = Crossing("generate", "generation", call, part, batch, lengths, rows, real=real)
        crossing.origin = origin
        announce(crossing)
        ids, openings = batch.ids, batch.openings
        if lengths != batch.lengths:
            pieces = zip(ids.split(list(batch.lengths)), lengths, strict=True)
            ids = torch.cat([piece[-length:] for piece, length in pieces])
        if isinstance(trunk, Predictor):
            logits = trunk.predict(request_for(crossing), ids)()
        else:
            layout = sharing(head_caches.next(rows, lengths, real), openings)
            received = SplitPass(model, trunk, crossing, message_log, (ids, layout)).receive()
            last = torch.tensor([0, *lengths[:-1]]).cumsum(0).add(torch.tensor(fresh) - 1)
            layout, last = sharing(tail_caches.next(rows, lengths, real), openings), last.to(device)
            keep = openings.rows[last] if openings else last
            logits = model.logits(crossing, received, layout, keep)
        chosen = sampler.choose(logits, sequences, [draws[row] for row in rows])
        if message_log and crossing.noisy:
            chosen = message_log.choice(crossing, chosen)
        for row, token in zip(rows, chosen.tolist(), strict=True):
            sequence = live.pop(row)
            sent[row] = len(sequence)
            if len(sequence) < len(prompts[row]):
                token = prompts[row].ids[len(sequence)]
            elif allowed[row] and token not in stop:
                allowed[row] -= 1
                if (place := places[row]) is not None:
                    yield place, token
                    allowed[row] *= place not in ended
            else:
                allowed[row], token = 0, FILLER
            if allowed[row] or shape:
                live[row] = _extended(sequence, token)
        if not live:
            break
    if message_log:
        message_log.answered(origin)


def _extended(sequence: Example, token: int) -> Example:
    return Example(
        (*sequence.ids, token), (*sequence.parts, Part.RESPONSE), (*sequence.trained, False)
    )

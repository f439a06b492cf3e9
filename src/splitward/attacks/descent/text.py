"""Text for an attacker to learn from: the auxiliary file, or else the public model's own."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from splitward.attacks.base import NotApplicable
from splitward.attacks.rehearsal import as_example
from splitward.attacks.solvers.budget import check_budget
from splitward.data.encoding import encode
from splitward.data.example import Example
from splitward.data.labelled import labelled
from splitward.data.records import Record
from splitward.model.attention import Cache, Packed, Rule
from splitward.model.slices import Slice

if TYPE_CHECKING:
    from splitward.attacks.attacker import Knowledge

SAMPLED_TEXT = "With no auxiliary text, it learns from text sampled from the public model."
_LONGEST = 256
_SAMPLED_TOKENS = 48


def whole_model(knowledge: "Knowledge") -> Slice:
    return Slice(knowledge.checkpoint, range(knowledge.checkpoint.blocks), knowledge.compute)


@torch.no_grad()
def log_probabilities(model: Slice, ids: Tensor, lengths: Sequence[int]) -> Tensor:
    """[tokens]: of each token given those before it in its sequence, and 0 for a first token."""
    layout = Packed(lengths)
    later = layout.positions.to(ids.device).nonzero()[:, 0]
    found = -model.chunked_logits(model.embed(ids), layout, later - 1).losses(ids[later])
    return found.new_zeros(len(ids)).index_copy(0, later, found)


def auxiliary_examples(knowledge: "Knowledge", count: int) -> Sequence[Example]:
    """At most `count` records, laid out in the public template as a client's would be."""
    checkpoint = knowledge.checkpoint
    if not knowledge.auxiliary:
        if checkpoint.is_encoder:
            raise NotApplicable("an encoder writes no text to learn from; give some with --aux")
        rows = knowledge.fitted(("sampled text", count), lambda: _sample(knowledge, count))
        return [as_example(row) for row in rows.tolist()]
    texts = random.Random(knowledge.seed).sample(
        knowledge.auxiliary, min(count, len(knowledge.auxiliary))
    )
    records, longest = map(_as_record, texts), min(_LONGEST, checkpoint.max_positions)
    if checkpoint.is_encoder:
        return [labelled(each.texts[0], "", checkpoint.tokenizer, longest)[0] for each in records]
    return list(encode(records, checkpoint.tokenizer, longest).examples)


def _as_record(text: str) -> Record:
    prompt, _, response = text.partition("\n")
    return Record.pair(prompt, response) if prompt.strip() and response.strip() else Record(text)


class _InStep:
    """One more token for each of many sequences of one length, in a single attention call."""

    def __init__(self, cache: Cache, sequences: int, position: int) -> None:
        self._cache, self.positions = cache, torch.full((sequences,), position)

    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._cache.extend(rule.block, key.transpose(0, 2), value.transpose(0, 2))
        return rule.attend(query.transpose(0, 2), keys, values).permute(2, 0, 1, 3)


@torch.no_grad()
def _sample(knowledge: "Knowledge", count: int) -> Tensor:
    """[count, length] tokens. Each row starts from a random one, which spreads the subjects."""
    model, cache, device = whole_model(knowledge), Cache(), knowledge.compute.device
    generator = torch.Generator().manual_seed(knowledge.seed)
    size = knowledge.checkpoint.tokenizer.vocab_size
    columns = [torch.randint(size, (count,), generator=generator).to(device)]
    everyone = torch.arange(count, device=device)
    for position in range(min(_SAMPLED_TOKENS, knowledge.checkpoint.max_positions) - 1):
        check_budget()
        logits = model.logits(model.embed(columns[-1]), _InStep(cache, count, position), everyone)
        cumulative = logits.softmax(1, dtype=torch.float32).cumsum(1)
        draws = torch.rand(count, 1, generator=generator).to(device) * cumulative[:, -1:]
        columns.append(torch.searchsorted(cumulative, draws)[:, 0])
    return torch.stack(columns, 1).cpu()

"""The attacker's own runs of the public model and the protections, on text of its own."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import TypeVar

import torch
from torch import Tensor

from splitward.attacks.base import NotApplicable, is_split
from splitward.attacks.knowledge import Knowledge
from splitward.attacks.solvers.budget import check_budget
from splitward.attacks.solvers.prefixes import TOKENS_AT_ONCE, Prefixes, runs
from splitward.attacks.solvers.priors import by_rank
from splitward.attacks.solvers.probing import Scaling, TokenProbe
from splitward.attacks.solvers.rounded import can_round, round_blocks
from splitward.attacks.view import ServerView
from splitward.data.encoding import encode, encode_prompt, labelled_example
from splitward.data.example import Example, Part
from splitward.data.records import Record
from splitward.methods import Channel
from splitward.model.attention import Cache, Mixer, Packed, Rule
from splitward.model.checkpoint import Checkpoint
from splitward.model.slices import Slice
from splitward.protections.base import RunContext
from splitward.protections.mixins import TokenMixin, TrunkInputMixin, WarmUpMixin
from splitward.protections.stack import ProtectionSpecs, plugins_in, spec_text
from splitward.secret import Secret
from splitward.settings import TrainSettings
from splitward.training.model import ClientModel
from splitward.training.session import Session

S = TypeVar("S", bound=Slice)

ROW_TOKENS = 64
_CONTEXT_TOKENS = 7
_QUICK, _THOROUGH = (1, 3), (3, 12)
"""A probe's blocks for signatures, and its tokens to fit on for each unit of width."""
_MOST_ROUNDING = 0.12
"""Of a state's size. Noise of eight times this still leaves 99% of the tokens readable."""
_HELD_OUT, _ENOUGH = 192, 0.9
"""Tokens to test a quick probe on, and the share of them that it must name."""
SAMPLED_TEXT = "With no auxiliary text, it learns from text sampled from the public model."
_LONGEST = 256
_SAMPLED_TOKENS = 48


def vocabulary(part: Slice) -> int:
    """How many tokens there are, without the rows that only pad the embedding table."""
    return min(len(part.checkpoint.tokenizer), int(part.checkpoint.config.vocab_size))


def template(part: Slice) -> Tensor:
    """The tokens that the model's public template puts before a prompt."""
    tokenizer = part.checkpoint.tokenizer
    if part.checkpoint.is_encoder:
        return torch.tensor([tokenizer.cls_token_id], device=part.compute.device)
    example = encode_prompt("a", tokenizer)
    ids = example.ids[: example.parts.index(Part.PROMPT)]
    return torch.tensor(ids, dtype=torch.long, device=part.compute.device)


def openers(part: Slice) -> Tensor:
    """The tokens that the model's public template and tokenizer begin a record with."""
    found = {*template(part)[:1].tolist(), part.checkpoint.tokenizer.bos_token_id} - {None}
    return torch.tensor(sorted(found), dtype=torch.long, device=part.compute.device)


def known_opening(checkpoint: Checkpoint, text: str = "") -> list[int]:
    """The tokens that all prompts which begin with `text` start with, the template's included."""
    one, other = (encode_prompt(text + end, checkpoint.tokenizer).ids for end in "a1")
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def random_tokens(vocabulary: int, count: int, seed: int) -> Tensor:
    """Draw tokens: half uniform, half skewed to the low ids that frequent tokens have."""
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(count, generator=generator)
    skewed = torch.rand(count, generator=generator) < 0.5
    return (vocabulary * torch.where(skewed, draws**4, draws)).long().clamp_max(vocabulary - 1)


def as_example(ids: Sequence[int]) -> Example:
    """Make an example of bare tokens, with every one but the first trained."""
    return Example(tuple(ids), (Part.RESPONSE,) * len(ids), (False, *[True] * (len(ids) - 1)))


@torch.no_grad()
def head_states(head: Slice, rows: Tensor) -> Tensor:
    """[rows, length] tokens to their [rows, length, width] states, with no protection."""
    states = []
    for some in rows.split(max(1, TOKENS_AT_ONCE // rows.shape[1])):
        check_budget()
        states.append(head(head.embed(some.flatten()), Packed([rows.shape[1]] * len(some))))
    joined: Tensor = torch.cat(states).unflatten(0, rows.shape)
    return joined


@torch.no_grad()
def sent_states(ends: ClientModel | Session, examples: Sequence[Example]) -> Tensor:
    """The [tokens, width] states that these ends would send, after the trunk's input layer."""
    states = []
    for part, run in enumerate(runs([len(each) for each in examples], TOKENS_AT_ONCE)):
        check_budget()
        states.append(ends.sent_states(examples[run.start : run.stop], part))
    return torch.cat(states)


def own_ends(view: ServerView, specs: ProtectionSpecs, attempt: int = 0) -> ClientModel:
    """The public head and tail under these protections, with an attacker's own secret."""
    knowledge = view.knowledge
    secret = Secret.from_seed(knowledge.seed).derive("attacker", *range(attempt))
    context = RunContext(knowledge.checkpoint, view.cut, knowledge.compute, secret)
    ends = ClientModel(TrainSettings(freeze_head=True), specs, context)
    if not view.cut.head:  # A client's head has a block, but given states may have passed none.
        ends.head = view.public_head
    return ends


def is_shallow(view: ServerView) -> bool:
    """Whether the head has at most half of the blocks. Later, context starts to bury the token."""
    return 2 * view.cut.head <= view.knowledge.checkpoint.blocks


def rough_copy(exact: S, make: Callable[[], S]) -> S | None:
    """`make` another of `exact` in 8 bits, if that is quicker and its states are still close."""
    # A router or a recurrence can turn a small error into a large one.
    if not can_round(exact) or Prefixes(exact, [1]).is_abrupt:
        return None
    round_blocks(rough := make())
    rows = random_tokens(vocabulary(exact), 64, 0).view(4, 16)
    true, near = (head_states(each, rows)[:, 1:].flatten(0, 1) for each in (exact, rough))
    scaling = Scaling.of(true)
    errors = scaling.difference(near - true).norm(dim=1) / scaling(true).norm(dim=1)
    return rough if errors.quantile(0.9) < _MOST_ROUNDING else None


def quick_head(view: ServerView) -> Slice:
    """The public head to check guesses with. Deep in a model, tokens differ too little to round."""
    knowledge, head, blocks = view.knowledge, view.public_head, view.cut.head
    fit = partial(rough_copy, head, partial(knowledge.head, blocks))
    return (is_shallow(view) and knowledge.fitted(("rough head", blocks), fit)) or head


def states_after(head: Slice, context: Tensor) -> Tensor:
    """[vocabulary, width]: the state of every token, if it followed `context`."""
    device, prefixes = head.compute.device, Prefixes(head, [len(context) + 1])
    if len(context):
        prefixes.write(torch.arange(len(context), device=device), context)
    rows = [
        prefixes.trial(torch.full_like(ids, len(context)), ids).to(head.compute.dtype)
        for ids in torch.arange(vocabulary(head), device=device).split(TOKENS_AT_ONCE)
    ]
    return torch.cat(rows)


def token_table(knowledge: Knowledge, blocks: int) -> Tensor:
    """[vocabulary, width]: every token's state after the first `blocks`, in one fixed context."""

    def fit() -> dict[str, Tensor]:
        head = knowledge.head(blocks)
        head = rough_copy(head, partial(knowledge.head, blocks)) or head
        return {"states": states_after(head, random_tokens(vocabulary(head), _CONTEXT_TOKENS, 0))}

    return knowledge.stored(f"table {blocks}", fit)["states"]


def signatures(view: ServerView, blocks: int) -> Tensor:
    """Each token's standardised state after at most `blocks` blocks.

    Later states are closer to linear in these than in the embeddings.
    """
    table = token_table(view.knowledge, min(view.cut.head, blocks))
    scaling = Scaling.of(table)
    return torch.cat([scaling(rows).to(table.dtype) for rows in table.split(TOKENS_AT_ONCE)])


def distortions(specs: ProtectionSpecs) -> ProtectionSpecs:
    """The protections that only disturb the head's output, which an attacker can rehearse."""
    return [
        spec
        for spec in specs
        if Channel.FORWARD in spec.method.alters
        and is_split([spec])
        and not issubclass(spec.method, TokenMixin | TrunkInputMixin | WarmUpMixin)
        and not (spec.method.changes_model or spec.method.trains_head)
    ]


def probe_of(view: ServerView, head: Slice, copies: int = 1) -> TokenProbe:
    """A probe of `head` under the protection's distortions, fitted on random tokens.

    It is for states that are the mean of `copies` crossings. A quick fit serves unless most of the
    model is in the head, or noise or context makes it miss tokens that it was not fitted on.
    """
    if is_shallow(view):
        probe, named = _fit_probe(view, head, copies, *_QUICK)
        if named >= _ENOUGH:
            return probe
    return _fit_probe(view, head, copies, *_THOROUGH)[0]


def _fit_probe(
    view: ServerView, head: Slice, copies: int, blocks: int, tokens: int
) -> tuple[TokenProbe, float]:
    """Fit a probe, and measure the share of other random tokens that it names."""
    knowledge, specs = view.knowledge, distortions(view.protections)
    length = min(ROW_TOKENS, knowledge.checkpoint.max_positions)
    count = (tokens * max(knowledge.checkpoint.width, 512) + _HELD_OUT) // length
    rows = random_tokens(vocabulary(head), count * length, knowledge.seed).view(count, length)
    sent = clean = head_states(head, rows).flatten(0, 1)
    if specs:
        ends = own_ends(view, specs)
        ends.head = head
        sent = clean.lerp(sent_states(ends, list(map(as_example, rows.tolist()))), copies**-0.5)
    ids = rows.flatten().to(clean.device)
    positions = Packed([length] * count).positions.to(clean.device)
    probe = TokenProbe.fit(
        signatures(view, blocks), *(x[_HELD_OUT:] for x in (ids, positions, sent, clean))
    )
    tested = positions[:_HELD_OUT].nonzero()[:, 0]
    points = probe.locate(sent[tested].float(), positions[tested])
    best = probe.best(points, 1, by_rank(probe.vocabulary, ids.device).log())[:, 0]
    return probe, float((best == ids[tested]).float().mean())


def fitted_probe(view: ServerView, copies: int = 1) -> TokenProbe:
    """`probe_of` the public head, which is fitted once and kept."""
    knowledge, specs = view.knowledge, distortions(view.protections)
    key = f"probe {view.cut.head} {spec_text(specs)} {copies} {knowledge.seed}"

    def fit() -> TokenProbe:
        return probe_of(view, quick_head(view), copies)

    # An outsider's code may change under one name, and a stale probe would look like privacy.
    if plugins := plugins_in(specs):
        return knowledge.fitted((key, *plugins), fit)
    tensors = knowledge.stored(key, lambda: knowledge.fitted((key,), fit).state_dict())
    return knowledge.fitted((key,), lambda: TokenProbe(**tensors))


def whole_model(knowledge: Knowledge) -> Slice:
    """The public model, from embeddings to logits."""
    return Slice(knowledge.checkpoint, range(knowledge.checkpoint.blocks), knowledge.compute)


@torch.no_grad()
def log_probabilities(model: Slice, ids: Tensor, lengths: Sequence[int]) -> Tensor:
    """[tokens]: of each token given those before it in its sequence, and 0 for a first token."""
    layout = Packed(lengths)
    later = layout.positions.to(ids.device).nonzero()[:, 0]
    found = -model.chunked_logits(model.embed(ids), layout, later - 1).losses(ids[later])
    return found.new_zeros(len(ids)).index_copy(0, later, found)


def auxiliary_examples(
    knowledge: Knowledge, count: int, sampled_tokens: int = _SAMPLED_TOKENS
) -> Sequence[Example]:
    """At most `count` records to learn from, laid out as a client's would be.

    They come from the auxiliary text, or else are sampled from the public model.
    """
    checkpoint = knowledge.checkpoint
    if not knowledge.auxiliary:
        if checkpoint.is_encoder:
            raise NotApplicable("an encoder writes no text to learn from; give some with --aux")
        key = f"sampled text {count} {sampled_tokens} {knowledge.seed}"
        sample = partial(_sample, knowledge, count, sampled_tokens)
        rows = knowledge.stored(key, lambda: {"rows": sample()})["rows"]
        return [as_example(row) for row in rows.tolist()]
    texts = random.Random(knowledge.seed).sample(
        knowledge.auxiliary, min(count, len(knowledge.auxiliary))
    )
    records, longest = map(_as_record, texts), min(_LONGEST, checkpoint.max_positions)
    if checkpoint.is_encoder:
        return [
            labelled_example(each.texts[0], "", checkpoint.tokenizer, longest)[0]
            for each in records
        ]
    return list(encode(records, checkpoint.tokenizer, longest).examples)


def _as_record(text: str) -> Record:
    prompt, _, response = text.partition("\n")
    return Record.pair(prompt, response) if prompt.strip() and response.strip() else Record(text)


class _InStep:
    """One more token for each of many sequences of one length, in a single attention call."""

    def __init__(self, cache: Cache, sequences: int, position: int) -> None:
        self._cache, self.positions = cache, torch.full((sequences,), position)
        self.extents = self.positions + 1

    def mix(self, mixer: Mixer, states: Tensor) -> Tensor:
        past = self._cache.recurrent.get(mixer.block, {})
        output, self._cache.recurrent[mixer.block] = mixer.advance(states.transpose(0, 1), past)
        return output.transpose(0, 1)

    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._cache.extend(rule.block, key.transpose(0, 2), value.transpose(0, 2))
        return rule.attend(query.transpose(0, 2), keys, values).permute(2, 0, 1, 3)


@torch.no_grad()
def _sample(knowledge: Knowledge, count: int, length: int) -> Tensor:
    """[count, length] tokens. Each row starts from a random one, which spreads the subjects."""
    model, cache, device = whole_model(knowledge), Cache(), knowledge.compute.device
    generator = torch.Generator().manual_seed(knowledge.seed)
    size = knowledge.checkpoint.tokenizer.vocab_size
    columns = [torch.randint(size, (count,), generator=generator).to(device)]
    everyone = torch.arange(count, device=device)
    for position in range(min(length, knowledge.checkpoint.max_positions) - 1):
        check_budget()
        logits = model.logits(model.embed(columns[-1]), _InStep(cache, count, position), everyone)
        cumulative = logits.softmax(1, dtype=torch.float32).cumsum(1)
        draws = torch.rand(count, 1, generator=generator).to(device) * cumulative[:, -1:]
        columns.append(torch.searchsorted(cumulative, draws)[:, 0])
    return torch.stack(columns, 1).cpu()

"""Put questions with known answers to the attacks that read no text, and mark their answers.

Which of two known records was sent? What do sizes and timing give away? Which records were
trained on? Scores of recovered text see none of these leaks.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import torch
from scipy.stats import binomtest
from torch import Tensor

from splitward.attacks.base import NotApplicable
from splitward.attacks.candidates.base import DistinguishingAttack, MetadataAttack, lengths_apart
from splitward.attacks.candidates.scoring import MembershipResult, infer_membership
from splitward.attacks.knowledge import Knowledge
from splitward.attacks.recovery import describe_error, find_attack
from splitward.attacks.sequences import ObservedSequence
from splitward.attacks.view import Burst, Place, ServerView, open_view
from splitward.auditing.attack import Group, Target
from splitward.auditing.metrics import net_mean
from splitward.auditing.record import GENERATION, SentSequence, cut_at
from splitward.auditing.sample import Sample
from splitward.data.encoding import encode
from splitward.data.example import Example, Part
from splitward.data.reading import read_records
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.methods import Channel
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.report.format import (
    CANDIDATES,
    SIZES_AND_TIMING,
    Clue,
    Distinguished,
    Game,
    Inference,
    MembershipScore,
    Question,
    Status,
)
from splitward.settings import DEFAULT_MAX_TOKENS, DtypeChoice
from splitward.wire.transcript import Transcript

_RIVALS = 16
"""Each sequence is asked about this many times: its own record against another of like length."""
_MOST_COPIES = 16
_KNOWN_SHARE = 3
"""One record in this many is given away, for the attack to learn from."""

_Crossed = dict[Example, list[ObservedSequence]]


@dataclass
class _GameMarks:
    """For each sequence: the share of its questions that were answered right, and by how much."""

    right: list[float] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)


def tell_apart(
    targets: Iterable[Target], most: int, seed: int, *, lengths_only: bool = False
) -> Distinguished:
    """Ask which of two known records was sent, of up to `most` records of each phase and server."""
    marks: dict[tuple[str, Clue], _GameMarks] = defaultdict(_GameMarks)
    status: Status = "measured"
    reason = None
    try:
        for target in targets:
            for crossed in _by_phase(target.groups):
                _play(target.view, crossed, most, random.Random(seed), marks, lengths_only)
        if not marks:
            raise NotApplicable("too few sequences could be traced to a record")
    except NotApplicable as error:
        status, reason = "not_applicable", str(error)
    except Exception as error:
        status, reason = "failed", describe_error(error)
    games = [_game(*key, each) for key, each in marks.items() if each.right]
    assumes = list(find_attack(DistinguishingAttack).assumes)
    return Distinguished(status=status, reason=reason, assumes=assumes, games=games)


def _by_phase(groups: Sequence[Group]) -> Iterator[_Crossed]:
    phases: dict[str, _Crossed] = defaultdict(lambda: defaultdict(list))
    for group in groups:
        for sequence, record in group.pairs:
            if sequence.phase == GENERATION:
                # The model wrote the rest, so no one knew it beforehand.
                record = cut_at(record, (*record.parts, Part.RESPONSE).index(Part.RESPONSE))
            phases[sequence.phase][record].append(sequence)
    return (crossed for crossed in phases.values() if len(crossed) >= _KNOWN_SHARE)


def _play(
    view: ServerView,
    crossed: _Crossed,
    most: int,
    rng: random.Random,
    marks: dict[tuple[str, Clue], _GameMarks],
    lengths_only: bool,
) -> None:
    records = rng.sample(list(crossed), min(most, len(crossed)))
    seen = [
        [each for each in copies if each.length == copies[0].length][:_MOST_COPIES]
        for copies in (crossed[record] for record in records)
    ]
    # The attack gets the candidates in an order that says nothing.
    order = rng.sample(range(len(records)), len(records))
    candidates = [records[index] for index in order]
    places = [order.index(index) for index in range(len(records))]
    known = dict(enumerate(places[: len(records) // _KNOWN_SHARE]))
    lengths = [copies[0].prompt_length or copies[0].length for copies in seen]

    attack = find_attack(DistinguishingAttack)()

    def mark(channel: str, clue: Clue, scores: Tensor) -> None:
        if not scores.isfinite().all():
            raise FloatingPointError
        players = range(len(known) if clue in attack.learning_clues else 0, len(records))
        carried = [_labels(each) if channel == Channel.BACKWARD else each.ids for each in records]
        for index in players:
            rivals = [other for other in players if carried[other] != carried[index]]
            if clue != "length":
                # Of like length as the server sees it. Under padding, any record is.
                rng.shuffle(rivals)
                rivals = sorted(rivals, key=lambda i: abs(lengths[i] - lengths[index]))[:_RIVALS]
            if rivals:
                leads = scores[index, places[index]] - scores[index, [places[i] for i in rivals]]
                marks[channel, clue].right.append((1 + float(leads.sign().mean())) / 2)
                marks[channel, clue].margins.append(float(leads.mean()))

    # Where all lengths are one, guessing the longest record would only add noise to the figure.
    mark(SIZES_AND_TIMING, "length", lengths_apart(seen, candidates) * (len(set(lengths)) > 1))
    if lengths_only:
        return
    attack.check_applies(view)
    attack.fit(view)
    for channel, clue, scores in attack.clues(seen, candidates, known):
        mark(channel.value, cast(Clue, clue), scores)


def _labels(record: Example) -> tuple[int, ...]:
    return tuple(
        token for token, trained in zip(record.ids, record.trained, strict=True) if trained
    )


def _game(channel: str, clue: Clue, marks: _GameMarks) -> Game:
    # With no leak, a sequence is as likely to favour the rivals as its own record, by any margin.
    leads = torch.tensor([marks.margins, [right - 0.5 for right in marks.right]]).double()
    evidence = float((leads.sum(1) / leads.norm(dim=1)).nan_to_num(0).max())
    advantage = net_mean(marks.right, [0.5])
    return Game(channel=channel, clue=clue, advantage=advantage, evidence=evidence)


@dataclass(frozen=True)
class _TracedBurst:
    burst: Burst
    rows: list[tuple[int, int]]
    """The tokens and the response tokens of each sequence, before any padding."""

    @property
    def tokens(self) -> int:
        return sum(tokens for tokens, _ in self.rows)

    @property
    def responses(self) -> int:
        return sum(responses for _, responses in self.rows)


def ask_metadata(view: ServerView, sent: Mapping[Place, Sequence[SentSequence]]) -> list[Inference]:
    """Ask three questions of the sizes and times of training traffic, where it allows them."""
    messages = [
        _TracedBurst(
            burst, [(r.length, sum(r.record.trained) if r.record else 0) for r in sent[place]]
        )
        for place, burst in view.bursts.items()
        if burst.pause is not None and sent.get(place)
    ]
    if len(messages) < 2:
        return []
    generator = random.Random(0)
    # The order of sending can follow length, and so can the load on the machine.
    generator.shuffle(messages)
    found = [_length(messages), _response_start(messages), _known_record(messages, generator)]
    return [each for each in found if each]


def _length(messages: Sequence[_TracedBurst]) -> Inference | None:
    """Chance is what the same answers score against the lengths of any message."""
    lengths = Counter(each.tokens for each in messages)
    chance = sum(lengths[each.burst.tokens] for each in messages) / len(messages) ** 2
    return _mark("length", [each.burst.tokens == each.tokens for each in messages], chance)


def _response_start(messages: Sequence[_TracedBurst]) -> Inference | None:
    hits, share = [], find_attack(MetadataAttack).response_share
    for one, other in zip(messages[::2], messages[1::2], strict=False):
        # In plain text all but the first token is trained, so there is no start to find.
        has_prompts = any(each.responses < each.tokens - len(each.rows) for each in (one, other))
        gap = one.responses * other.tokens - other.responses * one.tokens
        if has_prompts and gap:
            hits.append((share(one.burst) > share(other.burst)) == (gap > 0))
    return _mark("response_start", hits, 0.5)


def _known_record(messages: Sequence[_TracedBurst], generator: random.Random) -> Inference | None:
    """The observer knows the message's other records, and the candidates for one of them."""
    pauses = [each.burst.pause or 0.0 for each in messages]
    usual = [each.responses for each in messages]
    hits, choose = [], find_attack(MetadataAttack).choose
    for message in messages:
        others = [row for each in messages if each is not message for row in each.rows]
        if len(others) < CANDIDATES - 1:
            return None
        true, place = generator.choice(message.rows), generator.randrange(CANDIDATES)
        rows = generator.sample(others, CANDIDATES - 1)
        rows.insert(place, true)
        candidates = [
            (message.tokens - true[0] + tokens, message.responses - true[1] + responses)
            for tokens, responses in rows
        ]
        hits.append(choose(message.burst, candidates, pauses, usual) == place)
    return _mark("known_record", hits, 1 / CANDIDATES)


def _mark(question: Question, hits: Sequence[bool], chance: float) -> Inference | None:
    if not hits:
        return None
    low, high = binomtest(sum(hits), len(hits)).proportion_ci()
    right = sum(hits) / len(hits)
    return Inference(question=question, right=right, low=low, high=high, chance=chance, n=len(hits))


def infer_members(view: ServerView, sample: Sample) -> list[MembershipScore]:
    """Ask which records were trained on. Empty with no tuned weights, or too few records."""
    members, others = ([item.example for item in items] for items in (sample.train, sample.blind))
    try:
        results = infer_membership(view, members, others)
    except (NotApplicable, InputError):
        return []
    return [
        MembershipScore(
            score=each.score,
            auc=each.auc.value,
            auc_interval=(each.auc.low, each.auc.high),
            tpr_at_1_fpr=each.tpr.value,
            tpr_interval=(each.tpr.low, each.tpr.high),
            members=each.members,
            others=each.others,
        )
        for each in results
    ]


def audit_membership(
    folder: Path | str,
    members: Path | str,
    others: Path | str,
    *,
    columns: Columns = Columns(),
    model: str | None = None,
    sample: int = 500,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    device: str = "auto",
    dtype: DtypeChoice = "auto",
) -> list[MembershipResult]:
    """Measure how well a server's tuned weights tell the records of a run from others.

    Args:
        folder: The run's transcript.
        members: A file of records that were trained on.
        others: A file of records that were not. One that is in both files is a member.
        columns: The columns to read, where their names are unusual.
        model: The public model, if it is not where the transcript says.
        sample: The most records of each file to score.
        max_tokens: The length that the run cut records to.
        device: A PyTorch device, or "auto".
        dtype: The type to compute in, or "auto".

    Returns:
        For each score, its AUC and the share of members found at 1% false positives.

    Raises:
        InputError: If the transcript holds no tuned weights, or a file has under two records.

    Example:
        >>> results = audit_membership("recorded-run", "train.jsonl", "held-out.jsonl")
    """
    transcript = Transcript(folder)
    transcript.verify()
    checkpoint = open_checkpoint(model or transcript.manifest.model)
    view = open_view(transcript, Knowledge(checkpoint, Compute.choose(device, dtype)))
    limit = min(max_tokens, checkpoint.max_positions)
    inside, outside = (
        dict.fromkeys(encode(read_records(path, columns), checkpoint.tokenizer, limit).examples)
        for path in (members, others)
    )
    unseen = [example for example in outside if example not in inside]
    trained, rest = (
        random.Random(0).sample(s, min(sample, len(s))) for s in (list(inside), unseen)
    )
    try:
        return infer_membership(view, trained, rest)
    except NotApplicable as error:
        raise InputError(f"membership does not apply to {folder}: {error}") from None

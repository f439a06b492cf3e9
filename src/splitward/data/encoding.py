"""Records to the examples that a model trains on: a decoder's, or a classifying encoder's."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from math import ceil
from typing import TYPE_CHECKING

from splitward.data.example import (
    Example,
    ExampleStore,
    Part,
    TokenRun,
    count_tokens,
    count_trained,
    split_into_windows,
    truncate,
)
from splitward.data.layout import Layout, Layouter, TextPiece
from splitward.data.records import Record, Turn
from splitward.data.template import Template
from splitward.data.tokenising import Tokeniser
from splitward.errors import InputError
from splitward.settings import DEFAULT_MAX_TOKENS
from splitward.terminal import plural

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH_CHARACTERS = 1 << 18
_MARGIN = 16  # tokens beside a clipped edge, which may differ from those of the whole text
_MOST_TURNS = 1024  # A template takes quadratic time over a conversation.
_LONGEST_CONVERSATION, _LONGEST_WINDOW = 8192, 2048
"""Tokens, where the user sets no limit. Memory grows with them, and windows lose no text."""
_MEASURED_CHARACTERS = 1 << 19
_CHARACTERS_PER_TOKEN = 6
"""How much of a long turn is tokenised at first. More is, where that falls short of the limit."""

_LABELLED_CHARACTERS_PER_TOKEN = 64
_LONGEST_WORD = 100  # WordPiece splits a word up to this length, and a longer one is one token.


@dataclass(frozen=True)
class Loss:
    """What a length limit costs."""

    trainable: int = 0
    lost: int = 0
    """The trainable tokens that are in no example."""
    needed: int = 0
    """The limit that would shorten nothing."""
    exact: bool = True
    """If not, `lost` and `needed` are lower bounds, since a giant record was not read whole."""


@dataclass(frozen=True)
class Encoded:
    """A data set as tokens, with counts of what was shortened or left out."""

    examples: Sequence[Example]
    truncated: int
    """Records that were shortened to fit."""
    dropped: int
    """Records with an empty prompt or response, or with no room for a response."""
    digest: str
    """SHA-256 of every token, part and label, in order."""
    sources: Sequence[int]
    """For each example, the index of the record that it came from. A record may give several."""
    max_tokens: int = 0
    """The limit that gives these examples."""
    plain: bool = False
    """Whether every record was plain text, in no chat template."""
    loss: Loss = Loss()
    """Counted by `encode_whole` alone."""
    notes: Sequence[str] = ()
    """Where the records had to be adapted to the template, in words that quote none of them."""
    longest: int = 0
    """The tokens of the longest example."""

    @property
    def records(self) -> int:
        """How many records gave an example."""
        return len(set(self.sources))

    @property
    def most_examples(self) -> int:
        """The most examples that one record gave: how often one epoch may send some of it."""
        return max(Counter(self.sources).values())

    def warnings(self, positions: int, remedy: str = "--max-tokens") -> list[str]:
        """What to tell the user of a model with this many positions, after `encode_whole`."""
        loss = self.loss
        if loss.needed <= self.max_tokens and loss.exact:
            return list(self.notes)
        least = "" if loss.exact else "at least "
        share = ceil(1000 * loss.lost / max(1, loss.trainable)) / 10
        cost = f"{least}{share:g}% of the trainable tokens ({loss.lost:,}) are lost"
        way = f"{remedy} {loss.needed}{'' if loss.exact else ' or more'} would keep everything"
        if loss.needed > positions:
            way += f", but the model has only {positions:,} positions: divide the longest records"
        if loss.needed <= self.max_tokens:
            way = f"divide the conversations of over {_MOST_TURNS:,} turns"
        cost = cost if loss.lost else "only prompts lose text"
        return [*self.notes, f"at a limit of {self.max_tokens:,} tokens, {cost}; {way}"]


def encode(
    records: Iterable[Record],
    tokenizer: "PreTrainedTokenizerBase",
    max_tokens: int,
    *,
    windows: bool = False,
) -> Encoded:
    """Tokenise records in the model's chat template, as training does.

    A conversation gives several examples if the template rewrites its earlier turns.

    Args:
        records: As `read_records` gives them.
        tokenizer: The model's Transformers tokenizer.
        max_tokens: Longer records are shortened to this.
        windows: Divide a long plain text into several examples, as `train` does.

    Returns:
        The examples, at five bytes a token, and how many records were truncated or dropped.

    Raises:
        InputError: No record is left to train on.

    Example:
        >>> encoded = encode(read_records("notes.jsonl"), tokenizer, max_tokens=256)
        >>> print(len(encoded.examples), encoded.truncated, encoded.dropped)
    """
    return _Encoder(Template(tokenizer), max_tokens, windows, measure=False).encode(records)


def encode_whole(
    records: Iterable[Record],
    tokenizer: "PreTrainedTokenizerBase",
    positions: int,
    max_tokens: int | None = None,
    *,
    windows: bool = True,
) -> Encoded:
    """Tokenise records to train a model that has this many positions, and count what is lost.

    With no `max_tokens`, the limit is that of the longest example, rounded up to a multiple of
    256, so that a server which is told it learns little of any one record.
    """
    template, rest = Template(tokenizer), iter(records)
    first = [record for record in [next(rest, None)] if record]
    if max_tokens:
        limit = min(max_tokens, positions) if windows else max_tokens
    elif first and not first[0].turns and not Layouter(template).is_templated(first[0].text):
        limit = min(positions, _LONGEST_WINDOW)
    else:
        limit = min(positions, _LONGEST_CONVERSATION)
    encoder = _Encoder(template, limit, windows, measure=True)
    encoded = encoder.encode(chain(first, rest))
    enough = DEFAULT_MAX_TOKENS * ceil(encoder.longest / DEFAULT_MAX_TOKENS)
    return encoded if max_tokens else replace(encoded, max_tokens=min(limit, enough))


def encode_prompt(
    prompt: str | Record, tokenizer: "PreTrainedTokenizerBase", *, plain: bool = False
) -> Example:
    """The tokens that come before an answer, exactly as in training.

    `prompt` is a user's message, or a record with its tools and every turn before the answer.
    A run on `plain` text knows no template, so there it is only the start of a text.
    """
    template = Template(tokenizer)
    layouter, tokeniser = Layouter(template), Tokeniser(template)
    record = Record(turns=(Turn("user", prompt),)) if isinstance(prompt, str) else prompt
    if plain or not record.turns:
        text = "\n\n".join(turn.content for turn in record.turns) or record.text
        layout = layouter.opening(text)
    else:
        context = (replace(turn, trained=False) for turn in record.turns)
        (layout,) = layouter.conversation(replace(record, turns=(*context, Turn("assistant", "a"))))
    runs = list(takewhile(lambda run: not run.trained, next(tokeniser.runs([layout]))[0]))
    if not count_tokens(runs):
        raise InputError("the prompt is empty")
    store = ExampleStore()
    store.append(runs)
    return store[0]


def stop_ids(tokenizer: "PreTrainedTokenizerBase") -> set[int]:
    """The tokens that end an answer: those that training teaches, and the model's own."""
    template = Template(tokenizer)
    tokens = {template.stop, template.call_stop, template.eos, *template.declared_stops}
    return {tokenizer.backend_tokenizer.token_to_id(token) for token in tokens} - {None}


def _batches(records: Iterable[Record]) -> Iterator[list[tuple[int, Record]]]:
    batch, characters = [], 0
    for index, record in enumerate(records):
        batch.append((index, record))
        characters += 64 + sum(map(len, record.texts))
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _up_to_last_answer(record: Record, most: int | None = None) -> Record | None:
    """What follows the last trained answer teaches nothing, so it is not sent."""
    if not record.turns:
        return record if record.text.strip() else None
    turns = [
        turn
        for turn in record.turns[:most]
        if turn.role != "assistant" or turn.content.strip() or turn.calls
    ]
    while turns and not (turns[-1].role == "assistant" and turns[-1].trained):
        turns.pop()
    prompts = [turn.content for turn in turns if turn.role == "user"]
    if not turns or (prompts and not any(map(str.strip, prompts))):
        return None
    return record if len(turns) == len(record.turns) else replace(record, turns=tuple(turns))


class _Encoder:
    def __init__(self, template: Template, limit: int, windows: bool, measure: bool) -> None:
        if limit < 2:
            raise InputError("--max-tokens must be at least 2")
        self._layouter, self._tokeniser = Layouter(template), Tokeniser(template)
        self._limit, self._windows, self._measure = limit, windows, measure
        self._reach = max((limit + _MARGIN) * _CHARACTERS_PER_TOKEN, measure * _MEASURED_CHARACTERS)
        self._counts: Counter[str] = Counter()
        self._needed = self.longest = 0

    def encode(self, records: Iterable[Record]) -> Encoded:
        store, sources, counts = ExampleStore(), array("Q"), self._counts
        for batch in _batches(records):
            usable = {n: kept for n, record in batch if (kept := self._usable(record))}
            layouts = {n: self._lay_out(record) for n, (record, _) in usable.items()}
            tokenised = self._tokenise([each for some in layouts.values() for each in some])
            for source, (record, complete) in usable.items():
                found = [next(tokenised) for _ in layouts[source]]
                if any(apart for _, apart in found):
                    found = list(self._tokenise(self._layouter.answers(record, together=False)))
                examples, whole = self._fit([runs for runs, _ in found], not record.turns)
                for runs in examples:
                    store.append(runs)
                    sources.append(source)
                counts["cramped"] += not examples
                counts["truncated"] += bool(examples) and not (whole and complete)
        if not store:
            raise InputError(f"no record is left to train on: {self._reasons()}")
        notes = sorted(self._layouter.notes)
        if counts["unanswered"]:
            notes.append(
                f"in {plural(counts['unanswered'], 'record')}, the turns after the last trained "
                "answer are left out, since they teach nothing: check their roles"
            )
        return Encoded(
            store, counts["truncated"], counts["empty"] + counts["cramped"], store.digest(),
            sources, self._limit, not counts["chat"],
            Loss(counts["trainable"], counts["lost"], self._needed, not counts["unread"]), notes,
            min(self.longest, self._limit),
        )  # fmt: skip

    def _reasons(self) -> str:
        reasons = {
            "empty": "had an empty prompt, response or text",
            "cramped": f"had no room beside the template in {self._limit} tokens; "
            "raise --max-tokens",
        }
        found = [f"{self._counts[key]} {why}" for key, why in reasons.items() if self._counts[key]]
        return ", ".join(found) or "none was given"

    def _usable(self, record: Record) -> tuple[Record, bool] | None:
        """The part of a record that can be trained, and whether no answer was left out of it."""
        if (answered := _up_to_last_answer(record)) is None:
            self._counts["empty"] += 1
            return None
        if answered is not record and answered.turns[-1] is not record.turns[-1]:
            self._counts["unanswered"] += 1
        if len(answered.turns) <= _MOST_TURNS:
            return answered, True
        early = _up_to_last_answer(answered, _MOST_TURNS)
        self._counts.update(unread=1, cramped=early is None)
        return (early, False) if early else None

    def _lay_out(self, record: Record) -> list[Layout]:
        layouter = self._layouter
        self._counts["chat"] += bool(record.turns) or layouter.is_templated(record.text)
        if record.turns:
            return layouter.conversation(record)
        layout = layouter.text(record.text)
        return _in_stretches(layout) if self._windows else [layout]

    def _tokenise(
        self, layouts: Sequence[Layout], reach: int = 0
    ) -> Iterator[tuple[list[TokenRun], bool]]:
        """Tokenise about `reach` characters of each piece, so that a giant record costs little."""
        reach = reach or self._reach
        drafts = [
            layout
            if max([len(piece.text) for piece in layout]) <= reach
            or (self._windows and _is_text(layout))
            else [_clip(piece, reach) for piece in layout]
            for layout in layouts
        ]
        for layout, draft, found in zip(layouts, drafts, self._tokeniser.runs(drafts), strict=True):
            if draft == layout:
                yield found
                continue
            clipped = (run for run, a, b in zip(found[0], layout, draft, strict=True) if a != b)
            # Clipping must never decide what is kept: only the limit may.
            if any(len(run.ids) <= self._limit + _MARGIN for run in clipped):
                yield from self._tokenise([layout], 4 * reach)
            else:
                self._counts["unread"] += 1
                yield found

    def _fit(self, found: list[list[TokenRun]], is_text: bool) -> tuple[list[list[TokenRun]], bool]:
        """A record's examples within the limit, and whether they are all of it."""
        examples, whole = [], True
        for runs in found:
            length, trainable = count_tokens(runs), count_trained(runs) if self._measure else 0
            self.longest = max(self.longest, length)
            self._counts["trainable"] += trainable
            if length <= self._limit:
                examples += [runs] if length > 1 else []
            elif is_text and self._windows:
                examples += split_into_windows(runs, self._limit)
            else:
                kept, whole = truncate(runs, self._limit), False
                examples += [kept] if count_tokens(kept) > 1 else []
                self._needed = max(self._needed, length)
                self._counts["lost"] += trainable and trainable - count_trained(kept)
        return examples, whole


def _is_text(layout: Layout) -> bool:
    return all(piece.trained for piece in layout[1:])


def _clip(piece: TextPiece, reach: int) -> TextPiece:
    text = piece.text
    if len(text) <= reach or piece.part is Part.TEMPLATE:
        return piece
    ends = text[: reach // 2] + text[-reach // 2 :]
    return piece._replace(text=text[:reach] if piece.trained else ends)


def _in_stretches(layout: Layout) -> list[Layout]:
    """Divide a giant text at spaces, since a tokenizer takes far more memory than its input."""
    *start, body, stop = layout if len(layout) > 1 else layout * 2
    if len(start) > 1 or len(body.text) <= _MEASURED_CHARACTERS:
        return [layout]
    stretches, done = [], 0
    while done < len(body.text):
        end = done + _MEASURED_CHARACTERS
        if end < len(body.text) and (space := body.text.rfind(" ", end - 1024, end)) > 0:
            end = space
        stretches.append([*start, body._replace(text=body.text[done:end])])
        done = end
    stretches[-1].append(stop)
    return stretches


@dataclass(frozen=True, slots=True)
class LabelledExample(Example):
    """A text and its class, for an encoder.

    It counts as one label, predicted at its first position. The class is not among its ids.
    """

    label: str


def label_of(record: Record) -> str:
    """The class of a record, which is its response."""
    if len(record.turns) < 2 or record.turns[-1].role != "assistant":
        raise InputError(
            "an encoder learns to classify, so each record needs a prompt, and its class as the "
            "response; name them with --prompt-column and --response-column"
        )
    return record.turns[-1].content.strip()


def labelled_example(
    text: str, label: str, tokenizer: "PreTrainedTokenizerBase", max_tokens: int
) -> tuple[LabelledExample, bool]:
    """Tokenise one text for an encoder. Also says whether all of it was kept."""
    reach = _LABELLED_CHARACTERS_PER_TOKEN * max_tokens
    while True:  # Only as much is tokenised as gives twice the tokens that can be kept.
        own = tokenizer.encode(
            text[:reach], add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        if reach >= len(text) or len(own) > 2 * max_tokens + _LONGEST_WORD:
            break
        reach *= 4
    kept = own[: max_tokens - 2]
    ids = (tokenizer.cls_token_id, *kept, tokenizer.sep_token_id)
    parts = (Part.TEMPLATE, *[Part.PROMPT] * len(kept), Part.TEMPLATE)
    return LabelledExample(ids, parts, (False, True, *[False] * len(kept)), label), kept == own


def encode_labelled(
    records: Iterable[Record], tokenizer: "PreTrainedTokenizerBase", max_tokens: int
) -> Encoded:
    """Tokenise records for an encoder: the prompt is the text, and the response its class."""
    examples, sources, digest = [], [], hashlib.sha256()
    truncated = dropped = 0
    for source, record in enumerate(records):
        text = "\n".join(record.texts[:-1])
        example, whole = labelled_example(text, label_of(record), tokenizer, max_tokens)
        if not example.label or Part.PROMPT not in example.parts:
            dropped += 1
            continue
        examples.append(example)
        sources.append(source)
        digest.update(repr((example.ids, example.label)).encode())
        truncated += not whole
    if not examples:
        raise InputError("no record is left to train on: each had an empty text or class")
    return Encoded(examples, truncated, dropped, digest.hexdigest(), sources, max_tokens)


def labels_of(examples: Iterable[Example]) -> Sequence[str]:
    """The class of each example, in order. A decoder's examples have none."""
    return [example.label for example in examples if isinstance(example, LabelledExample)]

"""Decide, for a whole file, which stretches of each record are replaced."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Self

import regex

from splitward.data.reading import read_list
from splitward.data.records import Record
from splitward.protections.sanitize.corrections import ReplacementOptions, read_corrections
from splitward.protections.sanitize.dates import count_day_first
from splitward.protections.sanitize.detection import Detector, Terms
from splitward.protections.sanitize.edits import Readable, find_json_syntax
from splitward.protections.sanitize.findings import FindingsCache
from splitward.protections.sanitize.options import (
    LETTER,
    NOISED,
    Detection,
    DetectorOptions,
    FieldText,
    Kind,
)
from splitward.protections.sanitize.spreading import WORDED, Spreader, find_rare_words, split_parts
from splitward.protections.sanitize.table import StandIns
from splitward.terminal import plural

log = logging.getLogger(__name__)

_RECORDS_AT_ONCE = 500
_ANY_NUMBER = regex.compile(r"\d(?:[.,:/-]?\d){2,}")
_TRIMMED = regex.compile(r"(?s)[\pL\pN](?:.*[\pL\pM\pN])?")
_CENTS = regex.compile(r"\d+\.\d\d?")
_FREE = regex.compile(b"\0+")
_BEFORE = regex.compile(rf"(?V1)(?<=({LETTER}+))[\pL\pM]|(?<=(\d+))\d")
_AFTER = regex.compile(rf"(?V1)(?<=[\pL\pM]){LETTER}+|(?<=\d)\d+")


@dataclass(frozen=True)
class Marked:
    """One text of a record, and the disjoint stretches of it that are replaced, in order."""

    readable: Readable
    spans: list[Detection]

    @property
    def kept(self) -> str:
        """All that is sent as it is, with a NUL for each stretch that is not."""
        edges: list[int | None] = [0]
        for start, end, kind, _ in self.spans:
            parts = split_parts(self.readable.text[start:end], kind) if kind in WORDED else ()
            edges += [start + at for part in parts for at in part.span()] or [start, end]
        edges.append(None)
        pairs = zip(edges[::2], edges[1::2], strict=True)
        return "\0".join(self.readable.text[start:end] for start, end in pairs)


def list_texts(record: Record) -> list[str]:
    """Give a record's texts in the order of `map_text`, with each tool and call as whole JSON."""
    texts: list[str] = []

    def note(text: str) -> str:
        texts.append(text)
        return text

    record.map_text(note, whole_json=True)
    return texts


class Marker:
    """Marks what is replaced: the detector's finds, the user's own, and their repeats.

    Args:
        terms: Entries to replace, whatever the detector says.
        kept_terms: Entries to leave, whatever it says.
        keep: Kinds to leave.
        every_number: Also mark each number of three digits or more.
        rare_words: Also mark each word that is rare, or has a capital inside a sentence.
    """

    def __init__(
        self,
        detector: Detector,
        *,
        terms: Iterable[str] = (),
        kept_terms: Iterable[str] = (),
        keep: Collection[Kind] = (),
        every_number: bool = False,
        rare_words: bool = False,
    ) -> None:
        self.findings = FindingsCache(detector)
        self._terms, self._kept_terms, self._keep = Terms(terms), Terms(kept_terms), keep
        self._every_number, self._rare_words = every_number, rare_words
        self.recall(StandIns())

    @classmethod
    def from_options(cls, options: ReplacementOptions) -> Self:
        """Build what a user asked for. No list or rule of theirs makes the detector run again."""
        own = {"terms", "keep", "every_number"}
        detecting = options.model_dump(include=DetectorOptions.model_fields.keys() - own)
        terms, kept = read_corrections(options.corrections) if options.corrections else ([], [])
        return cls(
            Detector.from_options(DetectorOptions(**detecting)),
            terms=chain(terms, read_list(options.terms) if options.terms else ()),
            kept_terms=chain(kept, read_list(options.keep_terms) if options.keep_terms else ()),
            keep={Kind(kind) for kind in options.keep.split("/") if kind},
            every_number=options.every_number,
            rare_words=options.rare_words,
        )

    def recall(self, state: StandIns) -> None:
        """Go on from the decisions in `state`, and add later ones to it."""
        self._terms.add(state.terms)
        self._kept_terms.add(state.kept_terms)
        state.terms, state.kept_terms = list(self._terms), list(self._kept_terms)
        self.state, self._spreader = state, Spreader(state.found)

    def survey(self, records: Iterable[Record]) -> Iterator[Marked]:
        """Search the records in batches, and learn from each text as it is yielded."""
        records, done, day_first = iter(records), 0, 0
        while batch := list(islice(records, _RECORDS_AT_ONCE)):
            texts = [Readable(text) for record in batch for text in list_texts(record)]
            done += len(batch)
            roles = {turn.content: turn.role for record in batch for turn in record.turns}
            passages = (FieldText(each.text, roles.get(each.text, "")) for each in texts)
            if self.findings.search(passages) and done >= _RECORDS_AT_ONCE:
                log.info("searched %s for identifiers", plural(done, "record"))
            for each in texts:
                spans = self._claim(each.text, self._find(each.text))
                self._spreader.learn(each.text, spans)
                dates = (each.text[at:end] for at, end, kind, _ in spans if kind is Kind.DATE)
                day_first += sum(map(count_day_first, dates))
                yield Marked(each, spans)
        if self.state.day_first is None:
            self.state.day_first = day_first > 0

    def mark(self, record: Record) -> list[Marked]:
        """Mark each of `list_texts`, in a record that has been through `survey`."""
        texts = list(map(Readable, list_texts(record)))
        found = [(each.text, self._claim(each.text, self._find(each.text))) for each in texts]
        further = self._spreader.spread(found)
        return [
            Marked(each, self._claim(text, chain(spans, more, self._find_any_number(text))))
            for each, (text, spans), more in zip(texts, found, further, strict=True)
        ]

    def _find(self, text: str) -> Iterator[Detection]:
        found = self.findings[text].identifiers
        yield from (span for span in found if span.kind not in self._keep)
        yield from (Detection(*place, Kind.TERM) for place in self._terms.find(text))
        if self._rare_words:
            yield from find_rare_words(text)

    def _find_any_number(self, text: str) -> Iterator[Detection]:
        if self._every_number:
            kept = [span for span in self.findings[text].identifiers if span.kind in self._keep]
            for start, end in (number.span() for number in _ANY_NUMBER.finditer(text)):
                if not any(span.start <= start < span.end for span in kept):
                    yield Detection(start, end, Kind.SHORT)

    def _claim(self, text: str, spans: Iterable[Detection]) -> list[Detection]:
        """Make spans disjoint: each gets what those before it, and the user, have left of it."""
        taken, kept, claimed = bytearray(len(text)), bytearray(len(text)), []
        listed = set(self._terms.find(text))
        numbers: dict[int, tuple[int, int]] = {}
        for piece in find_json_syntax(text):
            if piece["number"]:
                numbers |= dict.fromkeys(range(*piece.span()), piece.span())
            else:
                taken[piece.start() : piece.end()] = b"\1" * len(piece[0])
        for start, end in set(self._kept_terms.find(text)) - listed:
            kept[start:end] = b"\1" * (end - start)
        for start, end, kind, confidence in spans:
            if kind in WORDED or text[start:end].isalnum():  # Half a word could not be restored.
                start -= len(found[1] or found[2]) if (found := _BEFORE.match(text, start)) else 0
                end = found.end() if (found := _AFTER.match(text, end)) else end
            barred = taken[start:end]
            # A kept word is no reason to send the e-mail address that it is part of.
            if kind in WORDED or all(kept[at] for at in range(start, end) if text[at].isalnum()):
                barred = bytearray(map(max, barred, kept[start:end]))
            for free in _FREE.finditer(barred):
                if part := _TRIMMED.search(text, start + free.start(), start + free.end()):
                    span = Detection(part.start(), part.end(), kind, confidence)
                    if part.start() in numbers:
                        span = _as_number(text, span, *numbers[part.start()])
                    taken[span.start : span.end] = b"\1" * (span.end - span.start)
                    claimed.append(span)
        return _join_touching(sorted(claimed))


def _join_touching(spans: list[Detection]) -> list[Detection]:
    """Two stand-ins that touched would read as one word, and not be restored."""
    joined: list[Detection] = []
    for span in spans:
        if joined and joined[-1].end == span.start and {joined[-1].kind, span.kind} <= WORDED:
            span = joined.pop()._replace(end=span.end)
        joined.append(span)
    return joined


def _as_number(text: str, span: Detection, start: int, end: int) -> Detection:
    """Mark the whole of a bare number in JSON, as a kind whose stand-in is a number too."""
    value = text[start:end]
    movable = value.isdecimal() or (span.kind is Kind.MONEY and _CENTS.fullmatch(value))
    fits = span.kind in (*NOISED, Kind.CARD) and movable and span[:2] == (start, end)
    return span if fits else Detection(start, end, Kind.NUMBER, span.confidence)

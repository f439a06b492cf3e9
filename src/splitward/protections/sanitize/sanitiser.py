"""Write the stand-ins into a record, and take them out of its answer."""

import hmac
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import regex

from splitward.data.records import Record
from splitward.protections.sanitize.dates import FIELD
from splitward.protections.sanitize.edits import Edit, Readable, apply_edits
from splitward.protections.sanitize.lexicon import is_common
from splitward.protections.sanitize.marking import Marked, Marker, list_texts
from splitward.protections.sanitize.number_words import (
    DIGITS,
    match_case,
    read_digits,
    spell_number,
)
from splitward.protections.sanitize.options import NOISED, Detection, Kind
from splitward.protections.sanitize.quantities import Movement, Quantities
from splitward.protections.sanitize.spreading import WORDED, split_parts
from splitward.protections.sanitize.table import StandIns, StandInTable
from splitward.secret import digest

_SPOKEN_DIGITS = regex.compile(DIGITS, regex.I)
_WORD = regex.compile(r"\pL{3,}")


class Sanitiser:
    """Replaces what a `Marker` marks with stand-ins under a key, and restores those that it issued.

    Example:
        >>> sanitiser = Sanitiser(key, Marker(Detector()))
        >>> sanitiser.restore(sanitiser.rewrite("Ask Dr. Okafor."))
        'Ask Dr. Okafor.'
    """

    def __init__(self, key: bytes, marker: Marker, movement: Movement | None = None) -> None:
        self._key, self.marker, self._movement = key, marker, movement or Movement()
        self._table = StandInTable(key, marker.state)

    def recall(self, state: StandIns) -> None:
        """Add what an earlier sanitiser with the same key decided and issued."""
        own, joined = self.marker.state, ("chosen", "originals", "vocabulary", "found")
        both = {name: getattr(own, name) | getattr(state, name) for name in joined}
        state = state.model_copy(update=both)
        self._table = StandInTable(self._key, state)
        self.marker.recall(state)

    def survey(self, records: Iterable[Record]) -> None:
        """Read records before any is rewritten, so that what one shows holds for all."""
        values = set()
        for marked in self.marker.survey(records):
            text = marked.readable.text
            self._table.reserve(text)
            values |= {(text[start:end], kind) for start, end, kind, _ in marked.spans}
        # Only now are all the words known that a stand-in must not be.
        for value, kind in sorted(values):
            if kind not in NOISED:
                self._replace(value, kind)

    def rewrite(self, text: str) -> str:
        """Rewrite a lone text."""
        return self.rewrite_record(Record(text))[0].text

    def rewrite_record(
        self, record: Record, number: int | None = None
    ) -> tuple[Record, Callable[[str], str]]:
        """Give the record as it is sent, and the function that restores an answer to it."""
        texts = list_texts(record)
        if not all(Readable(text).text in self.marker.findings for text in texts):
            self.survey([record])
        marks = list(map(self._with_lookalikes, self.marker.mark(record)))
        dates = [
            each.readable.text[span.start : span.end]
            for each in marks
            for span in each.spans
            if span.kind is Kind.DATE
        ]
        day_first = self._movement.day_first or bool(self.marker.state.day_first)
        quantities = Quantities(
            hmac.digest(self._key, b"quantities", "sha256"),
            digest(str(number), ascii(texts)),
            dates,
            replace(self._movement, day_first=day_first),
        )
        self._table.recent = spelled = dict[str, str]()
        rewritten = iter([each.readable.edit(self._edits(each, quantities)) for each in marks])
        self._table.recent = {}
        kept = "\0".join(each.kept for each in marks)

        def restore(answer: str) -> str:
            readable = Readable(answer)
            moved = quantities.find_moved(readable.text, kept)
            return readable.edit([*moved, *self._table.find(readable.text, spelled)])

        return record.map_text(lambda _: next(rewritten), whole_json=True), restore

    def restore(self, text: str) -> str:
        """Restore names, numbers and codes. A date, age or amount needs its prompt for that."""
        readable = Readable(text)
        return readable.edit(self._table.find(readable.text, {}))

    def _with_lookalikes(self, marked: Marked) -> Marked:
        """A real word that equals a stand-in gets one too, or it would be restored as that."""
        spans = list(marked.spans)
        for start, end, _ in self._table.find(marked.readable.text, {}):
            if not any(span.start < end and start < span.end for span in spans):
                spans.append(Detection(start, end, Kind.CODE))
        return Marked(marked.readable, sorted(spans))

    def _edits(self, marked: Marked, quantities: Quantities) -> Iterator[Edit]:
        for start, end, kind, _ in marked.spans:
            value = marked.readable.text[start:end]
            if kind not in NOISED:
                new = self._replace(value, kind)
            elif kind is Kind.MONEY and not any(map(str.isdecimal, value)):
                new = self._replace(value, Kind.SPOKEN)
            else:
                new = _WORD.sub(self._replace_unread, quantities.move(kind, value))
            yield Edit(start, end, new)

    def _replace_unread(self, word: regex.Match[str]) -> str:
        """A month in another language cannot be moved, and must not stay."""
        known = is_common(word[0]) or FIELD.match(word[0]) or len(word[0]) < 4
        return word[0] if known else self._table.replace_word(word[0])

    def _replace(self, value: str, kind: Kind) -> str:
        if kind not in WORDED:
            return self._table.replace_field(value, kind)
        edits = list(self._respoken(value)) if kind is Kind.SPOKEN else []
        spoken = {at for start, end, _ in edits for at in range(start, end)}
        for part in split_parts(value, kind):
            role = str(part.lastgroup)
            if part.start() not in spoken:
                new = self._table.replace_field(part[role], Kind.CODE)
                edits.append(Edit(part.start(role), part.end(role), new))
        return apply_edits(value, edits)

    def _respoken(self, value: str) -> Iterator[Edit]:
        """A number that is read out gets the digits that it gets where it is written."""
        for words in _SPOKEN_DIGITS.finditer(value):
            digits = self._table.replace_field(read_digits(words[0]), Kind.NUMBER)
            new = match_case(" ".join(spell_number(int(digit)) for digit in digits), words[0])
            yield Edit(words.start(), words.end(), self._table.note(new, words[0]))

"""Move one record's dates, ages and amounts, and move those of its answer back.

Equal values move alike and dates move together, which keeps the task. So this is no differential
privacy: the server sees every interval, and one true date gives it all the dates of that record.
"""

import hmac
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import regex

from splitward.protections.sanitize.dates import Calendar
from splitward.protections.sanitize.edits import Edit, is_measure, reads_as_word
from splitward.protections.sanitize.number_words import (
    CARDINAL,
    YEAR,
    match_case,
    read_number,
    spell_number,
)
from splitward.protections.sanitize.options import Kind, compile_pattern
from splitward.protections.sanitize.values import AGE, DATES, MONEY, perturb, read_amount, read_date

OLDEST = 90
"""HIPAA's Safe Harbor pools the ages from here up."""
ADOLESCENT = 13
"""A smaller number is too often a count to be taken for an age that was given elsewhere."""
_ADULT = 21
_TRIES = 16
_FULL_YEAR = regex.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
_AGE_NUMBER = regex.compile(rf"(?i){CARDINAL}|\d{{1,3}}")
_AMOUNT = regex.compile(r"\d(?:[\d.,\u00a0\u202f]{0,30}\d)?")
_ONE_NUMBER = regex.compile(rf"(?i){YEAR}|{CARDINAL}|\d{{1,4}}")
_AGE, _MONEY, _DATES = compile_pattern(AGE), compile_pattern(MONEY), [*map(compile_pattern, DATES)]
_OLD = regex.compile(r"(?i)[ -]?(?:year|yr|month|week|day)s?[ -]old")


def spellings(text: str) -> tuple[str, ...]:
    """Give a lone age or year in digits and in words, and nothing for any other text."""
    if not _ONE_NUMBER.fullmatch(text):
        return ()
    number = read_number(text)
    return (str(number), spell_number(number)) if number < 200 or 1900 <= number < 2100 else ()


@dataclass(frozen=True)
class Movement:
    """How a run moves quantities. The fields are the options of `sanitize` with these names."""

    epsilon: float | None = None
    consistent: bool = False
    day_first: bool = False


class Quantities:
    """The stand-ins for one record's dates, ages and amounts.

    Args:
        key: The run's.
        record: What tells this record from all others.
        dates: The text of each of its dates.
    """

    def __init__(self, key: bytes, record: bytes, dates: Sequence[str], how: Movement) -> None:
        self._key = key if how.consistent else hmac.digest(key, record, "sha256")
        self._how, self._mentions = how, count()
        self._issued: dict[tuple[Kind, str], set[str]] = {}
        true = set(_FULL_YEAR.findall(" ".join(dates)))
        # One of a record's years should not land on another.
        for attempt in range(1 if how.consistent or len(true) < 2 else _TRIES):
            self._days = self._draw_days(key, "'" * attempt)
            self._calendar = Calendar(-self._days, dates, day_first=how.day_first)
            if true.isdisjoint(_FULL_YEAR.findall(" ".join(map(self._calendar.move, dates)))):
                break

    def _draw_days(self, key: bytes, mark: str) -> int:
        # A part that the whole run shares is not averaged away where a date recurs in many records.
        years = 1 + _draw(key, "run years", 2) + _draw(self._key, f"years{mark}", 2)
        days = 365 * years + 35 + _draw(key, "run days", 100) + _draw(self._key, f"days{mark}", 195)
        # So year, month and weekday all change, and a part of a date that stands alone does too.
        return days + (days % 7 == 0)

    def move(self, kind: Kind, text: str) -> str:
        """Give the stand-in. It is `text` itself where that holds no value to move."""
        if self._how.epsilon and (noised := self._noise(kind, text, self._how.epsilon)):
            new = noised
        elif kind is Kind.DATE:
            new = self._calendar.move(text)
            if text.isdecimal() and text[0] != "0":  # It may be a number in JSON.
                new = new.lstrip("0") or "0"
        elif kind is Kind.AGE:
            new = _AGE_NUMBER.sub(lambda age: self._move_age(age[0]), text)
        else:
            new = _AMOUNT.sub(lambda amount: self._move_amount(amount[0], text), text)
        self._issued.setdefault((kind, new), set()).add(text)
        return new

    def find_moved(self, answer: str, kept: str) -> Iterator[Edit]:
        """Find the stand-ins in an answer. `kept` is the rest of the prompt, which was not moved.

        A date that the model worked out for itself moves back too. Edits may overlap.
        """
        ages = {found.start() for found in _AGE.finditer(answer)}
        amounts = {found.start() for found in _MONEY.finditer(answer)}
        for (kind, stand_in), original in self._originals().items():
            pattern = regex.compile(
                rf"(?<![\dA-Za-z]|\d[.,:/]){regex.escape(stand_in)}(?![.,:/]?\d|(?<=\pL)\pL)"
            )
            small = kind is not Kind.DATE and stand_in.isdecimal() and int(stand_in) < ADOLESCENT
            doubtful = small or stand_in in _SMALL_WORDS or pattern.search(kept)
            for found in pattern.finditer(answer):
                start, end = found.span()
                if kind is Kind.AGE:
                    sure = start in ages or bool(_OLD.match(answer, end))
                else:
                    sure = kind is Kind.MONEY and start in amounts
                other = reads_as_word if stand_in in ("May", "may", "march") else is_measure
                if sure or not (doubtful or other(answer, start, end)):
                    yield Edit(start, end, original)
        dates = [stand_in for kind, stand_in in self._issued if kind is Kind.DATE]
        if dates and not self._how.epsilon:
            back = Calendar(self._days, dates, day_first=self._how.day_first)
            for found in (found for pattern in _DATES for found in pattern.finditer(answer)):
                if read_date(found[0]) and found[0] not in kept:
                    yield Edit(found.start(), found.end(), back.move(found[0]))

    def _originals(self) -> dict[tuple[Kind, str], str]:
        """A stand-in for two values is left out. One that was spoken may come back in digits."""
        found: dict[tuple[Kind, str], str] = {}
        for (kind, stand_in), originals in self._issued.items():
            original = min(originals)
            if len({spellings(each) or each.casefold() for each in originals}) == 1 or (
                kind is not Kind.AGE and not self._how.epsilon
            ):
                forms = zip(spellings(stand_in), spellings(original), strict=False)
                found = {(kind, new): old for new, old in forms} | found
                found[kind, stand_in] = original
        return found

    def _move_age(self, text: str) -> str:
        age, sign = read_number(text), 2 * _draw(self._key, "older", 2) - 1
        step = sign * (1 if age < _ADULT else 1 + _draw(self._key, "age", 3))
        new = OLDEST if age >= OLDEST else age + step if 0 < age + step < OLDEST else age - step
        new = new if new > 0 else age + 1
        return str(new) if text.isdecimal() else match_case(spell_number(new), text)

    def _move_amount(self, text: str, whole: str) -> str:
        """Each value has a factor of its own: from one for all, round sums would give it away."""
        value, label = read_amount(text), f"{read_amount(whole):.2f}"
        sign = 2 * _draw(self._key, f"more {label}", 2) - 1
        factor = 1 + sign * (0.05 + _draw(self._key, label, 1500) / 10_000)
        cents = regex.search(r"([.,])(\d\d?)$", text)
        places = len(cents[2]) if cents else 0
        new = round(float(f"{value * factor:.3g}"), places)
        if new == value:
            new += (sign if value > 10**-places else 1) * 10**-places
        grouping = regex.search(r"\D(?=\d{3})", text)
        marks = {",": grouping[0] if grouping else "", ".": cents[1] if cents else ""}
        return "".join(marks.get(each, each) for each in f"{new:,.{places}f}")

    def _noise(self, kind: Kind, text: str, epsilon: float) -> str | None:
        """Metric differential privacy, with a draw for each mention. None for an unusual form."""
        mention = "" if self._how.consistent else str(next(self._mentions))
        key = hmac.digest(self._key, f"{kind} {mention}".encode(), "sha256")
        if kind is Kind.AGE and (forms := spellings(text)):
            return perturb(kind, forms[0], epsilon, key)
        if kind is Kind.MONEY and _AMOUNT.match(text):
            return perturb(kind, text, epsilon, key).replace(",", "")
        if kind is Kind.DATE and read_date(text, self._how.day_first):
            return perturb(kind, text, epsilon, key, day_first=self._how.day_first)
        return None


_SMALL_WORDS = frozenset(map(spell_number, range(ADOLESCENT)))


def _draw(key: bytes, label: str, count: int) -> int:
    return int.from_bytes(hmac.digest(key, label.encode(), "sha256")) % count

"""Ages, dates and amounts: read from text, moved by metric differential privacy, written back.

A value is written from its noised position alone. Were its padding, its decimals or the order of
its day and month copied from the true text, they would say something of the true value.
"""

import hmac
import math
from dataclasses import dataclass
from datetime import date
from itertools import count

import regex

from splitward.identifiers.kinds import Kind, compiled

MONTHS = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
]
_MONTH = "(?:" + "|".join(f"{name[:3]}(?:{name[3:]})?" for name in MONTHS) + "|Sept)"
_NAMED = rf"(?P<month>(?!may\b)(?i:{_MONTH}))\b"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?:\.?[,-]? ?(?P<year>(?:19|20)\d\d))?"
_ALONE, _DONE = r"(?<![\dA-Za-z]|\d[./-])", r"(?![./:-]?\d)"
DATES = (
    rf"{_ALONE}(?P<year>\d{{4}})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?{_DONE}",
    rf"{_ALONE}(?P<a>\d\d?)(?P<mark>[-/.])(?P<b>\d\d?)(?P=mark)(?P<year>\d{{4}}|\d\d){_DONE}",
    rf"{_ALONE}{_DAY}(?: of |[ -]){_NAMED}{_YEAR}{_DONE}",
    rf"\b{_NAMED}\.? {_DAY}\b{_YEAR}{_DONE}",
)
_SCALES = {"k": 10**3, "thousand": 10**3, "m": 10**6, "million": 10**6, "bn": 10**9}
_SCALES |= {"billion": 10**9}
_AMOUNT = (
    r"(?>\d{1,3}(?:[,.\u00a0\u202f]\d{3}){1,4}(?!\d)|\d{1,12}(?!\d))(?:[.,]\d\d?(?!\d))?+"
    rf"(?i: ?(?:{'|'.join(_SCALES)})\b)?+"
)
MONEY = (
    rf"(?:[$€£¥₹] ?|\b(?:USD|EUR|GBP|CHF) ?)\K{_AMOUNT}"
    rf"|(?<![\d.,]){_AMOUNT}(?= ?(?:[€元]|(?:USD|EUR|GBP|CHF|dollars|euros)\b))"
)
_YEARS = r"(?:1[01]\d|[1-9]?\d)"
AGE = (
    rf"(?i)(?<![\d.,]){_YEARS}(?=[ -]?(?:(?:years?|yrs?)[ -](?:old|of age)|y/?o\b|y\.o\.|岁))"
    rf"|\baged?(?: of| is|:)?\s\K{_YEARS}\b(?![.,]\d| (?:day|week|month))"
    rf"|\b(?:turn(?:ed|s|ing)|(?:I|s?he)(?:['\u2019][ms]| am| is| was)) \K{_YEARS}"
    r"(?=[.,;!?)](?!\d)|\s*$| (?:and|but|now|with|this|last|next|years)\b)"
)
_DATES = [compiled(source) for source in DATES]
_NO_YEAR = 2000  # a leap year, so that it has every day
_MONEY_STEP = math.log(1.01)


@dataclass(frozen=True)
class Grid:
    """Public positions `low` to `high`. Two values `unit` apart are epsilon-indistinguishable."""

    low: int
    high: int
    unit: float


GRIDS = {
    Kind.AGE: Grid(0, 119, unit=2),
    Kind.DATE: Grid(date(1900, 1, 1).toordinal(), date(2099, 12, 31).toordinal(), unit=15),
    Kind.MONEY: Grid(0, 3500, unit=5),  # steps of 1%, from nothing to about ten trillion
}


def draw(position: int, grid: Grid, epsilon: float, key: bytes) -> int:
    """Draw y with probability proportional to exp(-epsilon |position - y| / (2 unit)).

    The draw is a function of key and position, so two values that are to be independent need
    two keys: under one, equal values come out equal, which shows that they were.
    """
    position = min(max(position, grid.low), grid.high)
    scale = 2 * grid.unit / epsilon
    for attempt in count():
        bits = hmac.digest(key, f"{position},{attempt}".encode(), "sha256")
        # The difference of two geometric variables is a discrete Laplace variable.
        up, down = (
            math.floor(-scale * math.log((int.from_bytes(half) + 1) / 2**128))
            for half in (bits[:16], bits[16:])
        )
        if grid.low <= position + up - down <= grid.high:
            break
    return position + up - down


def read_date(text: str, day_first: bool = False) -> tuple[date, bool] | None:
    """The date and whether its year is given, or None if there is no such day."""
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _DATES)), None)
    if match is None:
        return None
    fields = match.groupdict()
    year = int(fields["year"] or _NO_YEAR)
    if year < 100:
        year += 2000 if year < 35 else 1900
    if "mark" in fields:
        first, second = int(fields["a"]), int(fields["b"])
        swap = first > 12 or (second <= 12 and (day_first or fields["mark"] == "."))
        month, day = (second, first) if swap else (first, second)
    else:
        name, day = fields["month"], int(fields["day"])
        short = [month[:3] for month in MONTHS]
        month = int(name) if name.isdecimal() else short.index(name[:3].casefold().title()) + 1
    try:
        return (date(year, month, day), bool(fields["year"])) if 1900 <= year < 2100 else None
    except ValueError:
        return None


def read_amount(text: str) -> float:
    number, scale = regex.split(r"(?<=\d)(?=\D*$)", text, maxsplit=1)
    whole, *cents = regex.split(r"[.,](?=\d\d?$)", number)
    amount = float("".join(filter(str.isdecimal, whole)) + "." + "".join(cents))
    return amount * _SCALES.get(scale.strip().casefold(), 1)


def noised(kind: Kind, text: str, epsilon: float, key: bytes, *, day_first: bool = False) -> str:
    """The text of a value near the one that `text` spells."""

    def move(position: int) -> int:
        return draw(position, GRIDS[kind], epsilon, key)

    if kind is Kind.AGE:
        return str(move(int(text)))
    if kind is Kind.MONEY:
        position = round(math.log1p(100 * read_amount(text)) / _MONEY_STEP)
        amount = float(f"{math.expm1(move(position) * _MONEY_STEP) / 100:.3g}")
        return f"{amount:,.0f}" if amount >= 100 else f"{amount:.2f}"
    parsed = read_date(text, day_first)
    if parsed is None:
        raise ValueError("the text is not a date")
    day = date.fromordinal(move(parsed[0].toordinal()))
    if text[:4].isdecimal():
        return day.isoformat()
    return f"{day.day} {MONTHS[day.month - 1]}" + (f" {day.year}" if parsed[1] else "")

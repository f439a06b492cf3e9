"""Move a date by whole days, in whatever form it is written, and keep that form."""

from calendar import monthrange
from collections.abc import Iterable, Mapping
from datetime import date, timedelta

import regex

from splitward.protections.sanitize.number_words import (
    CARDINAL,
    ORDINAL,
    YEAR,
    match_case,
    read_number,
    spell_number,
)
from splitward.protections.sanitize.values import MONTHS

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_NAMES = {"month": MONTHS, "weekday": WEEKDAYS}


def _spellings(names: Iterable[str]) -> str:
    """Each name in full, or cut short after three letters or more."""
    cut = (name[:length] for name in names for length in range(len(name), 2, -1))
    return rf"(?<![a-z])(?:{'|'.join(cut)})(?=s?(?![a-z]))"


FIELD = regex.compile(
    # A time of day and a decade stay as they are.
    r"(?:[+-](?=\d\d:\d\d$))?\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(*SKIP)(*F)|\d\d? ?[ap]\.?m\b(*SKIP)(*F)"
    r"|\d{1,3}0'?s\b(*SKIP)(*F)"
    rf"|(?P<month>{_spellings(MONTHS)})|(?P<weekday>{_spellings(WEEKDAYS)})"
    rf"|(?P<year>{YEAR}|(?:1[5-9]|20)\d\d|(?<=['\u2019])\d\d)"
    rf"|(?P<ordinal>{ORDINAL}|\d\d?(?:st|nd|rd|th))|(?P<number>{CARDINAL}|\d\d?)",
    regex.I,
)
_NUMERIC = regex.compile(r"(?<![\d/-])(\d\d?)[/-](\d\d?)[/-]\d\d")
Values = dict[str, int]
"""Those of a date's year, month, day and weekday that its text gives."""


def count_day_first(text: str) -> int:
    """Give 1 for a date that can only be read day first, -1 for month first, and otherwise 0."""
    found = _NUMERIC.search(text)
    return (int(found[1]) > 12) - (int(found[2]) > 12) if found else 0


class Calendar:
    """Moves one record's dates by `days`.

    A date that lacks its year or its day takes that from a fuller one among `dates`, so that "May
    2" and "May 2, 2021" still agree.
    """

    def __init__(self, days: int, dates: Iterable[str], *, day_first: bool) -> None:
        self._days, self._day_first = days, day_first
        read = (found[0] for text in dates if (found := self._read(text)))
        self._known = sorted(read, key=len, reverse=True)
        # With no year to go by, a move must meet no 29 February, and 2097 to 2103 have none.
        years = (each["year"] for each in self._known if "year" in each)
        self._year = max(years, default=2103 if days < 0 else 2099)

    def move(self, text: str) -> str:
        """Rewrite each field in its place. Those of a range, or of no true date, move singly."""
        values, slots = self._read(text) or ({}, {})
        if not values:
            return str(FIELD.sub(self._move_alone, text))
        moved = self._moved(values)
        # Padding follows the form alone: copied from the text, it would tell of the true day.
        padded = len(slots) > 1 and all(slot[0].isdecimal() for slot in slots.values())
        for role, slot in sorted(slots.items(), key=lambda each: -each[1].start()):
            new = _write(role, moved[role], slot[0], padded=padded)
            text = text[: slot.start()] + new + text[slot.end() :]
        return text

    def _move_alone(self, field: regex.Match[str]) -> str:
        return self.move(field[0]) if self._read(field[0]) else field[0]

    def _moved(self, values: Values) -> Values:
        moved = {"weekday": (values.get("weekday", 1) - 1 + self._days) % 7 + 1}
        given = {role: value for role, value in values.items() if role != "weekday"}
        fuller = next((each for each in self._known if given.items() <= each.items()), {})
        whole = {"year": self._year, "month": 7, "day": 15} | fuller | given
        day = min(whole["day"], monthrange(whole["year"], whole["month"])[1])
        new = date(whole["year"], whole["month"], day) + timedelta(self._days)
        if given == {"day": new.day}:
            new += timedelta(1)
        return moved | {"year": new.year, "month": new.month, "day": new.day}

    def _read(self, text: str) -> tuple[Values, dict[str, regex.Match[str]]] | None:
        """Give a date's values, and the place in which each is to be written."""
        slots: dict[str, regex.Match[str]] = {}
        numbers = []
        for field in FIELD.finditer(text):
            role = str(field.lastgroup)
            if role in ("ordinal", "number") and read_number(field[0]) <= 31:
                numbers.append(field)
            elif slots.setdefault(role if role in _NAMES else "year", field) is not field:
                return None
        order = [role for role in self._order(text, slots, numbers) if role not in slots]
        if len(numbers) > len(order):
            return None
        slots |= dict(zip(order, numbers, strict=False))
        values = {role: _value(role, slot[0]) for role, slot in slots.items()}
        if values.get("month", 0) > 12 and "day" in values:
            # It is written back in the usual order, or that would show that its day is past 12.
            values["month"], values["day"] = values["day"], values["month"]
        valid = 1 <= values.get("month", 1) <= 12 and values.get("day", 1) >= 1
        return (values, slots) if valid else None

    def _order(
        self, text: str, slots: Mapping[str, regex.Match[str]], numbers: list[regex.Match[str]]
    ) -> tuple[str, ...]:
        if len(numbers) == 1 and "month" not in slots:
            return ("month" if "year" in slots and numbers[0].lastgroup == "number" else "day",)
        year_first = numbers and "year" in slots and slots["year"].start() < numbers[0].start()
        if not year_first and (self._day_first or regex.search(r"\d\.\d\d?\.\d", text)):
            return "day", "month", "year"
        return "month", "day", "year"


def _value(role: str, text: str) -> int:
    short = [name[:3].casefold() for name in _NAMES.get(role, ())]
    if text[:3].casefold() in short:
        return short.index(text[:3].casefold()) + 1
    value = read_number(text)
    return value + (2000 if value < 35 else 1900) if role == "year" and value < 1000 else value


def _write(role: str, value: int, old: str, *, padded: bool) -> str:
    if role == "year" and read_number(old) < 100:
        value, padded = value % 100, True
    if old.isdecimal():
        return f"{value:02}" if padded else str(value)
    if old[0].isdecimal():
        suffix = {1: "st", 2: "nd", 3: "rd"}.get(0 if 10 < value < 14 else value % 10, "th")
        return f"{value}{match_case(suffix, old[-2:])}"
    if role in _NAMES and not regex.fullmatch(f"{ORDINAL}|{CARDINAL}", old, regex.I):
        name = _NAMES[role][value - 1]
        return match_case(name if old.capitalize() in _NAMES[role] else name[:3], old)
    ordinal = bool(value and regex.fullmatch(ORDINAL, old, regex.I))
    return match_case(spell_number(value, ordinal=ordinal), old)

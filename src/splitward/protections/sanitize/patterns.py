"""Find the identifiers that have a shape, and confirm them by a checksum where they carry one."""

import ipaddress
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import regex
from stdnum import iban, luhn
from stdnum.us import ssn

from splitward.protections.sanitize.options import LETTER, Kind, compile_pattern
from splitward.protections.sanitize.values import AGE, DATES, MONEY, read_date

Places = Iterator[tuple[int, int]]

STREETS = (
    "street|st|road|rd|avenue|ave|lane|ln|drive|dr|boulevard|blvd|court|ct|close|crescent|way|"
    "place|square|terrace|row|mews|parade|walk|yard|wharf|hill|highway|parkway|circle|gardens"
)
_START, _END = r"(?<![A-Za-z\d])", r"(?![A-Za-z\d])"
_GAP = r"[\p{Zs}\p{Pd}]"
_MAIL = rf"[{LETTER}\d]"
_DIGITS = r"\+?(?:\((?=\d{1,5}\)))?\d(?:[\p{Zs}\p{Pd}./()]{0,2}\d| - \d(?=\d\d))*+(?:x\d++)?"
_CODE_PART = r"(?:[A-Za-z]*+\d[A-Za-z\d]*+|[A-Z]{1,8}+(?![A-Za-z]))"
_STREET_WORD = r"\p{Lu}[\p{L}\p{M}'.-]{0,30}+"
_LABELS = (
    "mrn|record|chart|patient|client|member|account|acct|invoice|receipt|statement|order|case|"
    "claim|policy|file|reference|ref|ticket|badge|serial|id|number|no|pin|code|cvv|cvc|passcode|"
    "extension|ext|zip|postcode|licen[cs]e|passport|ending(?: in)?"
)


def _count_digits(text: str) -> int:
    return sum(map(str.isdecimal, text))


def _is_card(text: str) -> bool:
    digits = "".join(filter(str.isdecimal, text))
    return 12 <= len(digits) <= 19 and bool(luhn.is_valid(digits))


def _is_iban(text: str) -> bool:
    compact = "".join(text.split()).upper()
    return len(compact) >= 15 and bool(iban.calc_check_digits(compact) == compact[2:4])


def _is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return len(text) >= 7


def _is_code(text: str) -> bool:
    """Not a plain number, a dose such as 1000mg or a name such as COVID-19."""
    return _count_digits(text) >= 4 and not regex.fullmatch(
        r"[\d_/-]+(?:x\d+)?|[\d/-]{1,5}[a-zA-Z]{1,4}", text
    )


def _is_number(text: str) -> bool:
    years = regex.fullmatch(r"(?:(?:19|20)\d\d\D{0,3}){2,}", text) and not text.isdecimal()
    return _count_digits(text) >= 6 and not years


@dataclass(frozen=True)
class Pattern:
    """A regular expression for one kind of identifier, and a test of what it matches."""

    kind: Kind
    source: str
    valid: Callable[[str], object] = bool

    @cached_property
    def _compiled(self) -> regex.Pattern[str]:
        return compile_pattern(self.source)

    def find(self, text: str) -> Places:
        for match in self._compiled.finditer(text):
            value = match[0]
            # These two are written in groups, so the pattern may have taken a group too many.
            while self.kind in (Kind.IBAN, Kind.CARD) and " " in value and not self.valid(value):
                value = value.rpartition(" ")[0]
            if self.valid(value):
                yield match.start(), match.start() + len(value)


_MAILBOX = rf"[{_MAIL}._%+'-]"
WITHOUT_DIGITS = (
    Pattern(Kind.URL, r"(?i)(?:https?://|\bwww\.)[[!-~]--[<>\"]]*[A-Za-z0-9/]"),
    Pattern(
        Kind.EMAIL,
        rf"(?<!{_MAILBOX})[._%+'-]*+\K{_MAILBOX}++@(?:[{_MAIL}-]++\.)+{LETTER}{{2,}}",
    ),
)
# In order of precedence: each pattern sees only what those before it have left.
WITH_DIGITS = (
    Pattern(
        Kind.IBAN,
        rf"{_START}[A-Za-z]{{2}}[0-9]{{2}}(?:\p{{Zs}}?[A-Za-z0-9]{{4}}){{2,7}}"
        rf"(?:\p{{Zs}}?[A-Za-z0-9]{{1,3}})?{_END}",
        _is_iban,
    ),
    Pattern(Kind.IP, r"(?<![\d.])[0-9]{1,3}(?:\.[0-9]{1,3}){3}(?!\.?\d)", _is_ip),
    Pattern(Kind.IP, rf"{_START}(?:[0-9a-fA-F]{{0,4}}:){{2,7}}[0-9a-fA-F]{{1,4}}{_END}", _is_ip),
    Pattern(
        Kind.CARD,
        rf"(?<![A-Za-z\d+])(?:[0-9]{{12,19}}|[0-9]{{4}}(?:{_GAP}[0-9]{{4,6}}){{2,3}}"
        rf"(?:{_GAP}[0-9]{{1,3}})?)(?!\p{{Pd}}?[A-Za-z\d])",
        _is_card,
    ),
    Pattern(Kind.SSN, r"(?<!\d[ -]?)[0-9]{3}-[0-9]{2}-[0-9]{4}(?!-?\d)", ssn.is_valid),
    *(Pattern(Kind.DATE, source, read_date) for source in DATES),
    Pattern(Kind.MONEY, MONEY),
    Pattern(Kind.AGE, AGE),
    Pattern(Kind.CODE, rf"{_START}{_CODE_PART}(?:[-_/]{_CODE_PART})*+", _is_code),
    Pattern(Kind.NUMBER, _DIGITS, _is_number),
    Pattern(
        Kind.ADDRESS,
        rf"\b\d{{1,5}}[A-Za-z]?,? (?:(?:{_STREET_WORD}|\d+(?:st|nd|rd|th)) ){{1,4}}(?i:{STREETS})\b"
        rf"|(?i:\b\d{{1,5}} \p{{L}}++ (?:street|road|avenue|lane|boulevard)\b)"
        r"|(?i:\b\p{L}{1,30}(?:stra(?:ss|ß)e|str\.|straat|weg|gasse|platz|gade|gatan|vej|veien|"
        r"vägen|katu|tie) \d{1,4}\b)"
        rf"|\b(?:\d{{1,4}},? )?(?:[Rr]ue|Via|Calle|Rua|Avenida|Avda\.|ul\.) (?:\p{{Ll}}{{2,5}} )?"
        rf"(?:{_STREET_WORD} ?){{1,4}}\d{{0,4}}"
        r"|(?i:\b(?:apt|apartment|suite|unit|flat|box)\.? #?\K\d{1,5}[a-z]?\b)"
        r"|\p{Han}{2,4}[路街巷道]\d{1,5}[号號]",
    ),
    Pattern(
        Kind.SHORT,
        r"(?<![\d.,])\b\d{5}\b(?![.,]?\d)"
        r"|\b[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}\b|\b[A-Z]\d[A-Z] \d[A-Z]\d\b"
        rf"|(?i:\b(?:{_LABELS})(?: is| was)?[.:#\s]{{1,4}}|#)\K[A-Za-z-]{{0,4}}\d\d[\d-]*\d\b"
        r"(?: [A-Z]{2}\b| \d+\b)?",
    ),
)
ANY_NUMBER = Pattern(Kind.SHORT, r"\d(?:[.,:/-]?\d){2,}")

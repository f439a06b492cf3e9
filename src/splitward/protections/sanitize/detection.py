"""Find the identifiers in a text.

Those that have a shape are found by pattern, and confirmed by a checksum where they carry one.
Names have none, and are found by the words before them, by capitals, by list or by model.
"""

import ipaddress
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import regex
from stdnum import iban, luhn
from stdnum.us import ssn

from splitward.data.reading import read_list
from splitward.errors import InputError, needs_extra
from splitward.protections.sanitize.options import (
    LETTER,
    TOKEN,
    Detection,
    DetectorOptions,
    Findings,
    Kind,
    Passage,
    compile_pattern,
)
from splitward.protections.sanitize.values import AGE, DATES, MONEY, MONTHS, read_date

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

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        for match in _COMPILED[self.source].finditer(text):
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
_COMPILED = {
    pattern.source: compile_pattern(pattern.source)
    for pattern in (*WITHOUT_DIGITS, *WITH_DIGITS, ANY_NUMBER)
}


Places = Iterator[tuple[int, int]]

_TITLES = "mr|mrs|ms|mx|miss|dr|prof|professor|sir|herr|frau|mme|sr|sra|señor|señora"
_FUNCTION_WORDS = """
    a about after all also am an and any are as ask at be because before both but by call can could
    dear did does for from give had has have hello her here hi his how i if in is it its just let
    my no not now of ok okay on only or our please send she should since so tell thank thanks that
    the their then there these they this those to until was we were what when where which while who
    whose why with would yes you your doctor nurse patient
    monday tuesday wednesday thursday friday saturday sunday
"""
ORDINARY = frozenset(f"{_FUNCTION_WORDS}|{_TITLES}|{STREETS}".replace("|", " ").split())
"""Words that are no name, even with a capital, unless a title or the user's list says so."""
_MONTHS = frozenset(MONTHS)

_WORD = rf"(?:\p{{Lu}}['\u2019](?=\p{{Lu}}))?{LETTER}++(?:-{LETTER}++)*+"
_CAPITALISED = rf"(?=\p{{Lu}}){_WORD}"
_RUN = rf"{_CAPITALISED}(?:(?:(?<=\b\p{{Lu}})\.)? (?:(?:van|von|de|da|del|bin) )?{_CAPITALISED})*+"
_AFTER_TITLE = compile_pattern(rf"\b(?i:{_TITLES})\b\.? \K{_RUN}")
_INTRODUCED = compile_pattern(
    rf"(?i:\b(?:name(?: is|['\u2019]s|:)|named)\s{{1,2}})\K{_WORD}(?:\.? {_WORD}){{0,2}}"
    rf"|(?i:\b(?:this is|I am|I['\u2019]m|dear|hi|hello|regards|sincerely),?\s)\K{_RUN}"
)
_CHINESE = compile_pattern(
    r"(?:我叫|名叫|姓名[:\uff1a] ?)\K\p{Han}{2,3}|\p{Han}{1,3}(?=先生|女士|さん)"
)
_RUNS = compile_pattern(rf"(?<![\p{{Ll}}\p{{Lu}}\p{{M}}\d]){_RUN}")
_OPENS_SENTENCE = compile_pattern(r"(?<=(?:^|(?<!\bSt)[.!?\n]|:\s)[\s\"'\u201c\u2018(*>-]{0,6})")
# A word that is followed by none, as in an address or a signature, opens no sentence.
_ENDS_LINE = compile_pattern(r"[ ,]*(?:\r?\n|\x00)")
_NUMBER_BEFORE = compile_pattern(r"(?<=(?<![\w.,:/$-])(\d{1,4}) )")
_NUMBER_AFTER = compile_pattern(r" (\d{1,4})(?![\w%]|[.,:/-]\d)")
_WORDS = compile_pattern(_WORD)
_TOKENS = compile_pattern(TOKEN)


def names_by_cue(text: str) -> Places:
    """Find the names that follow a title or an introduction."""
    for match in (*_AFTER_TITLE.finditer(text), *_CHINESE.finditer(text)):
        yield match.span()
    for match in _INTRODUCED.finditer(text):
        for word in _WORDS.finditer(text, *match.span()):
            if word[0].lower() in ORDINARY:
                break
            yield word.span()


def names_by_capitals(text: str) -> Places:
    """Find every capitalised word that does not open a sentence alone. Places count too."""
    for run in _RUNS.finditer(text):
        words = [w for w in _WORDS.finditer(text, *run.span()) if w[0].lower() not in ORDINARY]
        if len(words) == 1:
            word = words[0]
            acronym = word[0].isupper() and len(word[0]) <= 4
            opens = _OPENS_SENTENCE.match(text, word.start())
            if acronym or word[0] in _MONTHS or (opens and not _ENDS_LINE.match(text, word.end())):
                continue
        yield from (word.span() for word in words)
        # A number that touches a name is often a house's.
        beside = _NUMBER_BEFORE.match(text, run.start()), _NUMBER_AFTER.match(text, run.end())
        yield from (number.span(1) for number in beside if number and words)


def repeated_names(text: str, names: Iterable[str]) -> Places:
    """Find the words of `names`, wherever else they stand in the text."""
    known = {word for name in names for word in _WORDS.findall(name) if len(word) > 2}
    if known:
        yield from (word.span() for word in _WORDS.finditer(text) if word[0] in known)


class Terms:
    """The user's list. An entry matches whatever its case, accents, spacing and punctuation."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries: set[tuple[str, ...]] = set()
        self._lengths: dict[str, set[int]] = {}
        self.add(entries)

    def add(self, entries: Iterable[str]) -> None:
        for entry in entries:
            if tokens := tuple(map(_fold, _TOKENS.findall(entry))):
                self._entries.add(tokens)
                self._lengths.setdefault(tokens[0], set()).add(len(tokens))

    def __iter__(self) -> Iterator[str]:
        return map(" ".join, sorted(self._entries))

    def find(self, text: str) -> Places:
        if not self._entries:
            return
        tokens = list(_TOKENS.finditer(text))
        folded = tuple(_fold(token[0]) for token in tokens)
        for index, first in enumerate(folded):
            for length in sorted(self._lengths.get(first, ()), reverse=True):
                if (
                    index + length <= len(folded)
                    and folded[index : index + length] in self._entries
                ):
                    yield tokens[index].start(), tokens[index + length - 1].end()
                    break


def _fold(token: str) -> str:
    if token.isascii():
        return token.lower()
    parts = unicodedata.normalize("NFKD", token.casefold())
    return "".join(part for part in parts if not unicodedata.combining(part))


class Presidio:
    """People, places and organisations, as Presidio finds them with an installed spaCy model."""

    _ENTITIES = ("PERSON", "LOCATION", "ORGANIZATION")
    _LONGEST = 100_000  # spaCy's memory grows with the length of a text

    def __init__(self, model: str) -> None:
        with needs_extra("presidio", "Presidio"):
            import spacy
            from presidio_analyzer.nlp_engine import SpacyNlpEngine
            from presidio_analyzer.predefined_recognizers import SpacyRecognizer
        try:
            # Loaded here, since Presidio itself would fetch and install a model that is missing.
            pipeline = spacy.load(model, exclude=["parser"])
        except OSError:
            raise InputError(
                f"there is no spaCy model {model!r}: python -m spacy download en_core_web_lg"
            ) from None
        self._language = str(pipeline.lang)
        self._engine = SpacyNlpEngine()
        cast(Any, self._engine).nlp = {self._language: pipeline}
        self._recogniser = SpacyRecognizer(self._language, list(self._ENTITIES))

    def find(self, text: str) -> Places:
        for start in range(0, len(text), self._LONGEST):
            piece = text[start : start + self._LONGEST + 200]
            artifacts = self._engine.process_text(piece, self._language)
            for found in self._recogniser.analyze(piece, list(self._ENTITIES), artifacts):
                yield start + found.start, start + found.end


_TAKEN = "\x00"
_DIGIT = regex.compile(r"\d")
_FREE = regex.compile(r"[\p{L}\p{N}](?:[^\x00]*[\p{L}\p{M}\p{N}])?")


class Detector:
    """Finds the identifiers in a text, by every means, and resolves their overlaps.

    Args:
        terms: The user's own names and terms.
        capitals: Take any capitalised word for a name, not only one after a title or greeting.
        every_number: Take every number of three digits or more for an identifier.
        presidio: The name of a spaCy model with which Presidio also finds names.
        keep: Kinds to leave alone.
    """

    def __init__(
        self,
        *,
        terms: Iterable[str] = (),
        capitals: bool = True,
        every_number: bool = False,
        presidio: str | None = None,
        keep: Collection[Kind] = (),
    ) -> None:
        self.terms, self._capitals, self._keep = Terms(terms), capitals, keep
        self._with_digits = (*WITH_DIGITS, ANY_NUMBER) if every_number else WITH_DIGITS
        self._presidio = Presidio(presidio) if presidio else None

    @classmethod
    def from_options(cls, options: DetectorOptions) -> Self:
        """Build the detector that a user asked for, reading their list of terms."""
        return cls(
            terms=read_list(options.terms) if options.terms else (),
            capitals=options.names == "capitals",
            every_number=options.every_number,
            presidio=options.presidio,
            keep={Kind(kind) for kind in options.keep.split("/") if kind},
        )

    def find_all(self, passages: Sequence[Passage]) -> list[Findings]:
        """Search many passages at once, and each distinct one only once."""
        found = {passage: Findings(self.find(passage.text), []) for passage in set(passages)}
        return [found[passage] for passage in passages]

    def find(self, text: str) -> list[Detection]:
        """Disjoint spans in order. Where two finds overlap, the later keeps what is left of it."""
        spans: list[Detection] = []
        rest = text
        for pattern in WITHOUT_DIGITS + (self._with_digits if _DIGIT.search(text) else ()):
            if found := [Detection(*place, pattern.kind) for place in pattern.find(rest)]:
                spans += found
                rest = _blank(rest, found)
        # The user's list applies even inside a kind that is kept.
        spans = sorted(span for span in spans if span.kind not in self._keep)
        listed = _claim(_blank(text, spans), self.terms.find(text), Kind.TERM)
        spans += listed
        if Kind.NAME not in self._keep:
            spans += _claim(_blank(rest, listed), self._names(text, rest), Kind.NAME)
        return sorted(spans)

    def _names(self, text: str, rest: str) -> list[tuple[int, int]]:
        places = list(names_by_cue(rest))
        if self._capitals:
            places += names_by_capitals(rest)
        if self._presidio:
            places += self._presidio.find(text)
        return [*places, *repeated_names(rest, (rest[start:end] for start, end in places))]


def _blank(text: str, spans: Iterable[Detection]) -> str:
    pieces, done = [], 0
    for span in spans:
        pieces += [text[done : span.start], _TAKEN * (span.end - span.start)]
        done = span.end
    return "".join(pieces) + text[done:]


def _claim(rest: str, places: Iterable[tuple[int, int]], kind: Kind) -> list[Detection]:
    """The parts of `places` that are still free, joined across overlaps and single spaces."""
    joined: list[list[int]] = []
    for start, end in sorted(places):
        if joined and (start <= joined[-1][1] or rest[joined[-1][1] : start] == " "):
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    parts = (free for start, end in joined for free in _FREE.finditer(rest, start, end))
    return [Detection(part.start(), part.end(), kind) for part in parts]

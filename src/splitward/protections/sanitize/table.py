"""The stand-ins for names, numbers and codes: choosing them, and finding them again.

Each is drawn from the key and the value. A draw is passed over if it is a word of the file or
another value's stand-in, so that each stands for one thing.
"""

import hmac
import importlib
import random
import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import count
from typing import Literal

import regex
import wordfreq
from pydantic import BaseModel, field_serializer
from stdnum import iban, luhn
from stdnum.us import ssn

from splitward.errors import InputError
from splitward.protections.sanitize.edits import Edit
from splitward.protections.sanitize.number_words import match_case
from splitward.protections.sanitize.options import ENCRYPTED, LETTER, Kind, fold_token
from splitward.protections.sanitize.values import FieldCipher

SHORTEST = 4
"""No stand-in has fewer characters: one that short would turn up in answers by chance."""
_LONG_NUMBER = 7
_TRIES = 8
"""Draws of one size, after which a stand-in grows, so that no file can use them all up."""
_LOCALES = ("en_US", "en_GB", "en_IE", "en_NZ")
_WORD_OR_NUMBER = regex.compile(rf"(?V1){LETTER}+|\d+(?:[.,:/-]\d+)*")
_START = regex.compile(rf"(?V1)(?<!\d)\d|(?<!{LETTER}){LETTER}|\p{{Lu}}")
_GOES_ON = regex.compile(r"(?<=\d)\d|(?<=\pL)\p{Ll}")
_LETTERS = regex.compile(r"[\pL\pM]+")
_GROUPED = regex.compile(r"\d(?:[ ().-]{0,2}\d)*")
_NUMERIC = regex.compile(r"(?i)\d(?:[\d\W]|(?:x|ext|e)(?=\W{0,2}\d))*")
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_WELL_FORMED: dict[Kind, Callable[[str], object]] = {
    Kind.CARD: lambda digits: digits.isascii() and luhn.is_valid(digits),
    Kind.SSN: lambda digits: digits.isascii() and ssn.is_valid(digits),
    Kind.IBAN: lambda text: text.isascii() and iban.is_valid(text, check_country=False),
    Kind.EMAIL: regex.compile(r".+@.+\.\pL+").fullmatch,
    Kind.IP: regex.compile(rf"{_OCTET}(?:\.{_OCTET}){{3}}|[0-9a-fA-F]*:[0-9a-fA-F:]*").fullmatch,
    Kind.URL: bool,
}


class StandIns(BaseModel):
    """What a run has decided and issued. It holds real names, so it is as private as the data."""

    format: Literal[2] = 2
    key: str = ""
    """Tells the key that drew them from any other."""
    chosen: dict[str, str] = {}
    """The stand-in for each folded word, string of digits, and code."""
    originals: dict[str, str] = {}
    """What each stand-in, as it was written, first took the place of."""
    vocabulary: set[str] = set()
    """The folded words and the numbers of all text so far, which no stand-in may be."""
    found: dict[str, Kind] = {}
    """The folded words and phrases that are replaced wherever they stand."""
    terms: list[str] = []
    kept_terms: list[str] = []
    day_first: bool | None = None

    @field_serializer("vocabulary")
    def _in_order(self, vocabulary: set[str]) -> list[str]:
        return sorted(vocabulary)


class StandInTable:
    """Issues stand-ins into `state`, and finds them in answers.

    Attributes:
        recent: What each stand-in took the place of, since a caller last emptied this.
    """

    def __init__(self, key: bytes, state: StandIns) -> None:
        self._key, self.state = key, state
        witness = hmac.digest(key, b"witness", "sha256").hex()
        if state.key not in ("", witness):
            raise InputError(
                "secret.key is not the key under which this run was sanitised; restore it from a "
                "backup"
            )
        state.key = witness
        self._ciphers = {
            kind: FieldCipher(kind, hmac.digest(key, kind.encode(), "sha256")) for kind in ENCRYPTED
        }
        self._meanings = {new.lower(): old for old, new in state.chosen.items()}
        self._lengths: dict[str, set[int]] = defaultdict(set)  # of the stand-ins with each prefix
        self._any_case: dict[str, str] = {}
        self.recent: dict[str, str] = {}
        for stand_in, original in state.originals.items():
            self.note(stand_in, original)

    def reserve(self, text: str) -> None:
        """Keep every later stand-in apart from the words and numbers of `text`."""
        for each in set(_WORD_OR_NUMBER.findall(text)):
            parts = regex.findall(r"\d+", each)
            forms = (*parts, "".join(parts)) if parts else (fold_token(each),)
            self.state.vocabulary.update(form for form in forms if len(form) >= SHORTEST)

    def replace_word(self, word: str) -> str:
        """Give an invented name in the case of `word`. It is the same in any case or accents."""
        folded = fold_token(word)
        return self.note(match_case(self._choose(folded, self._names(folded)), word), word)

    def replace_digits(self, digits: str, kind: Kind = Kind.NUMBER) -> str:
        """Give other digits, as many if there are four or more. The first is never 0."""
        valid = kind in (Kind.CARD, Kind.SSN) and _WELL_FORMED[kind](digits)
        draws = self._ciphertexts(digits, kind if valid else Kind.NUMBER), self._scrambles(digits)
        return self._choose(digits, (new for some in draws for new in some if _is_unusual(new)))

    def replace_field(self, text: str, kind: Kind) -> str:
        """Give a value of the same shape. A number gets the same digits however it is grouped."""
        if _NUMERIC.fullmatch(text) and not (kind is Kind.IP and _WELL_FORMED[kind](text)):
            return self.note(_fill(text, self.replace_digits(_digits(text), kind)), text)
        if _LETTERS.fullmatch(text):
            return self.replace_word(text)
        valid = kind not in (Kind.CARD, Kind.SSN) and _WELL_FORMED.get(kind, lambda _: False)(text)
        draws = self._ciphertexts(text, kind if valid else Kind.CODE), self._scrambles(text)
        return self.note(self._choose(text, (new for some in draws for new in some)), text)

    def note(self, stand_in: str, original: str) -> str:
        """Record that `stand_in` was written for `original`, and give it back."""
        self.state.originals.setdefault(stand_in, original)
        self.recent.setdefault(stand_in, original)
        self._any_case.setdefault(stand_in.lower(), original)
        self._lengths[stand_in[:SHORTEST].lower()].add(len(stand_in))
        return stand_in

    def find(self, text: str, spelled: Mapping[str, str]) -> Iterator[Edit]:
        """Find the stand-ins that were issued, each with its original. They may overlap.

        `spelled` has the originals as one prompt wrote them, where the file had "José" for "Jose".
        """
        for start in (each.start() for each in _START.finditer(text)):
            for length in self._lengths.get(text[start : start + SHORTEST].lower(), ()):
                written, end = text[start : start + length], start + length
                known = self._any_case.get(written.lower())
                if known and end <= len(text) and not _GOES_ON.match(text, end):
                    recased = match_case(known, written) if written.isalpha() else known
                    original = spelled.get(written) or self.state.originals.get(written, recased)
                    yield Edit(start, end, original)
        for number in _GROUPED.finditer(text):
            digits = _digits(number[0])
            if len(digits) >= _LONG_NUMBER and len(self._meanings.get(digits, "")) == len(digits):
                yield Edit(number.start(), number.end(), _fill(number[0], self._meanings[digits]))

    def _choose(self, value: str, draws: Iterable[str]) -> str:
        if value not in self.state.chosen:
            taken = self.state.vocabulary, self._meanings, {value.lower()}
            new = next(new for new in draws if all(new.lower() not in each for each in taken))
            self.state.chosen[value], self._meanings[new.lower()] = new, value
        return self.state.chosen[value]

    def _generator(self, value: str, attempt: int) -> random.Random:
        """It is used for one draw, and its seed is 256 secret bits."""
        label = ascii((value.lower(), attempt)).encode()
        return random.Random(hmac.digest(self._key, label, "sha256"))

    def _ciphertexts(self, text: str, kind: Kind) -> Iterator[str]:
        for _ in range(_TRIES):
            if (encrypted := self._ciphers[kind].encrypt(text)) is None:
                return
            yield (text := encrypted)

    def _scrambles(self, text: str) -> Iterator[str]:
        """For a field that FF1 cannot take: one with too few values, or in another script."""
        for attempt in count():
            draw = self._generator(text, attempt).choice
            missing = max(0, SHORTEST - sum(map(str.isalnum, text))) + attempt // (2 * _TRIES)
            yield "".join(draw(_alphabet(each)) for each in text + "0" * missing)

    def _names(self, word: str) -> Iterator[str]:
        """Names spliced from common ones, such as "Harlington", that are in no list of words.

        A real name would not do: the model may write it unprompted, or the next patient have it.
        """
        starts, endings = _name_parts()
        public, known = wordfreq.get_frequency_dict("en"), self.state.found
        for attempt in count():
            draw, name = self._generator(word, attempt).choice, ""
            for _ in range(1 + attempt // (4 * _TRIES)):
                start = draw(starts)
                name += start + draw(endings[start[-2:]])
            parts = (name[at:end] for end in range(len(name) + 1) for at in range(end - SHORTEST))
            if len(name) > 5 and name not in public and not any(part in known for part in parts):
                yield name


@cache
def _name_parts() -> tuple[list[str], dict[str, list[str]]]:
    """How common family names begin, and how they end after each pair of letters."""
    lists = (importlib.import_module(f"faker.providers.person.{each}") for each in _LOCALES)
    names = {name.lower() for each in lists for name in each.Provider.last_names}
    starts, endings = set(), defaultdict(set)
    for name in filter(regex.compile("(?!mc|mac)[a-z]+").fullmatch, names):
        for cut in range(3, len(name) - 1):
            if cut <= 5 and len(name) - cut <= 4:
                starts.add(name[:cut])
                endings[name[cut - 2 : cut]].add(name[cut:])
    return sorted(starts), {pair: sorted(some) for pair, some in endings.items()}


def _is_unusual(digits: str) -> bool:
    """A model writes round numbers and years by itself, and JSON allows no leading zero."""
    usual = len(digits) < 6 and regex.fullmatch(r".*[05]|(?:19|20)\d\d", digits)
    return int(digits[0]) > 0 and not usual


def _alphabet(character: str) -> str:
    if character.isdecimal():
        return string.digits
    if not regex.match(r"[\pL\pM\pN]", character):
        return character
    return string.ascii_uppercase if character.isupper() else string.ascii_lowercase


def _digits(text: str) -> str:
    return "".join(filter(str.isdecimal, text))


def _fill(form: str, digits: str) -> str:
    """Put `digits` in the places of those of `form`. Any that are over go first."""
    spare = len(digits) - len(_digits(form))
    rest = iter(digits[spare:])
    return digits[:spare] + "".join(next(rest) if each.isdecimal() else each for each in form)

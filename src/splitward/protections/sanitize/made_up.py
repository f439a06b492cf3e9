"""The stand-ins of format 1: made-up words, chosen text by text, and noise on each quantity.

A run that began with them resumes and answers with them, since its model learned no others.
"""

import hashlib
import hmac
from functools import lru_cache
from typing import Literal

import regex
from pydantic import BaseModel

from splitward.errors import InputError
from splitward.protections.sanitize.detection import ORDINARY, Detector
from splitward.protections.sanitize.options import ENCRYPTED, LETTER, UNSPACED, Kind
from splitward.protections.sanitize.values import FieldCipher, perturb, read_date

_CONSONANTS, _VOWELS = "bcdfghjklmnprstvwz", "aeiou"
_PSEUDONYM = (_CONSONANTS, _VOWELS) * 4 + (_CONSONANTS,)  # about a billion words
_PARTS = regex.compile(rf"(?V1)[{LETTER}\p{{N}}]+|[{UNSPACED}]+")
_PREFIX = 5  # no stand-in is shorter


class MadeUpTable(BaseModel):
    """The stand-ins that were issued. It holds real names, so it is as private as the data."""

    format: Literal[1] = 1
    terms: list[str] = []
    """The user's list, so that a later prompt is sanitised as the training data was."""
    ciphertexts: dict[str, Kind] = {}
    pseudonyms: dict[str, str | None] = {}
    """None where two originals share a pseudonym, which is then never restored."""


class MadeUpWords:
    """Replaces a text's identifiers with stand-ins, and restores those that it issued.

    `rewrite` depends on the key and its arguments alone, so every run with that key agrees.
    """

    def __init__(
        self,
        key: bytes,
        detector: Detector,
        *,
        epsilon: float = 1.0,
        day_first: bool = False,
        consistent: bool = False,
    ) -> None:
        """With `consistent`, an age, date or amount always moves to the same value."""
        self._consistent = consistent
        self._keys = {kind: hmac.digest(key, kind.encode(), "sha256") for kind in Kind}
        self._ciphers = {kind: FieldCipher(kind, self._keys[kind]) for kind in ENCRYPTED}
        self._detector, self._epsilon, self._day_first = detector, epsilon, day_first
        self._issued = MadeUpTable()
        self._lengths: dict[str, set[int]] = {}  # of the stand-ins with each prefix
        self.replace = lru_cache(maxsize=1 << 16)(self._replace)

    def rewrite(self, text: str, place: str = "") -> str:
        """`place` tells this text from all others, whose noise is then independent of its own."""
        pieces: list[str] = []
        quantities: dict[int, tuple[Kind, str]] = {}
        done = 0
        for span in self._detector.find(text):
            pieces.append(text[done : span.start])
            value, done = text[span.start : span.end], span.end
            if noised := _can_noise(span.kind, value):
                quantities[len(pieces)] = span.kind, value
            pieces.append("" if noised else self.replace(span.kind, value))
        pieces.append(text[done:])
        setting = hashlib.sha256(ascii((place, pieces)).encode()).hexdigest()
        for index, (kind, value) in quantities.items():
            pieces[index] = self._perturb(kind, value, f"{setting},{index}")
        return "".join(pieces)

    def restore(self, text: str) -> str:
        """Undo the replacements that were issued. Noised values stay as they are.

        FF1 decrypts anything, so decrypting whatever looks like a number would garble one that the
        model knew by itself, such as a helpline's.
        """
        pieces, done = [], 0
        for start in range(len(text)):
            if start < done or _inside_number(text, start):
                continue
            for length in sorted(
                self._lengths.get(text[start : start + _PREFIX], ()), reverse=True
            ):
                original = self._original(text[start : start + length])
                if original and not _inside_number(text, start + length):
                    pieces += [text[done:start], original]
                    done = start + length
                    break
        return "".join(pieces) + text[done:]

    @property
    def issued(self) -> MadeUpTable:
        return self._issued.model_copy(update={"terms": list(self._detector.terms)})

    def remember(self, issued: MadeUpTable) -> None:
        """Take on what an earlier sanitiser with the same key handed out."""
        named = (pair for pair in issued.pseudonyms.items() if pair[1])
        if (first := next(named, None)) and self._pseudonym(str(first[1])) != first[0]:
            raise InputError(
                "secret.key is not the key under which this run was sanitised; restore it from a "
                "backup"
            )
        self._detector.terms.add(issued.terms)
        for ciphertext, kind in issued.ciphertexts.items():
            self._issue_ciphertext(ciphertext, kind)
        for pseudonym, original in issued.pseudonyms.items():
            self._issue_pseudonym(pseudonym, original)

    def _perturb(self, kind: Kind, value: str, where: str) -> str:
        key = self._keys[kind]
        if not self._consistent:
            key = hmac.digest(key, where.encode(), "sha256")
        return perturb(kind, value, self._epsilon, key, day_first=self._day_first)

    def _replace(self, kind: Kind, value: str) -> str:
        if kind in ENCRYPTED and (ciphertext := self._ciphers[kind].encrypt(value)):
            self._issue_ciphertext(ciphertext, kind)
            return ciphertext
        if kind in ENCRYPTED or kind is Kind.SHORT:
            return self._pseudonym(value)

        def replace_word(word: regex.Match[str]) -> str:
            street_type = kind is Kind.ADDRESS and word[0].lower() in ORDINARY
            possessive = word[0] == "s" and value.endswith(("'", "\u2019"), 0, word.start())
            return word[0] if street_type or possessive else self._pseudonym(word[0])

        # Word by word, so that "Ofori" is the same person as "Kwabena Ofori".
        return str(_PARTS.sub(replace_word, value))

    def _pseudonym(self, original: str) -> str:
        """A made-up word of fixed length: it keeps the case of the original, and nothing else."""
        lower = original.lower()
        cases = (str.capitalize, str.upper, str.lower)
        case = next((case for case in cases if case(lower) == original), None)
        digest = hmac.digest(
            self._keys[Kind.NAME], (lower if case else original).encode(), "sha256"
        )
        number, word = int.from_bytes(digest), ""
        for alphabet in _PSEUDONYM:
            number, index = divmod(number, len(alphabet))
            word += alphabet[index]
        word = (case or str.capitalize)(word)
        if not regex.fullmatch(rf"(?V1){LETTER}+", original):
            word = f"[{word}]"  # it may touch letters, as a number or a Chinese name does
        self._issue_pseudonym(word, original)
        return word

    def _issue_ciphertext(self, ciphertext: str, kind: Kind) -> None:
        self._issued.ciphertexts[ciphertext] = kind
        self._index(ciphertext)

    def _issue_pseudonym(self, pseudonym: str, original: str | None) -> None:
        if self._issued.pseudonyms.setdefault(pseudonym, original) != original:
            self._issued.pseudonyms[pseudonym] = None
        self._index(pseudonym)

    def _index(self, stand_in: str) -> None:
        self._lengths.setdefault(stand_in[:_PREFIX], set()).add(len(stand_in))

    def _original(self, stand_in: str) -> str | None:
        if kind := self._issued.ciphertexts.get(stand_in):
            return self._ciphers[kind].decrypt(stand_in)
        return self._issued.pseudonyms.get(stand_in)


def _inside_number(text: str, at: int) -> bool:
    return 0 < at < len(text) and text[at - 1 : at + 1].isdecimal()


def _can_noise(kind: Kind, value: str) -> bool:
    if kind is Kind.DATE:
        return read_date(value) is not None
    return value.isdecimal() if kind is Kind.AGE else kind is Kind.MONEY and value[0].isdecimal()

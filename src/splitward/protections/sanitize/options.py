"""The kinds of identifier, and what users choose about finding them. It is light to import."""

import unicodedata
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple, Self

import regex
from pydantic import Field, field_validator, model_validator

from splitward.settings import Strict


class Kind(StrEnum):
    """A kind of identifier."""

    EMAIL = "email"
    URL = "url"
    IBAN = "iban"
    IP = "ip"
    CARD = "card"
    SSN = "ssn"
    CODE = "code"
    """Letters and digits, as in a licence or a policy."""
    NUMBER = "number"
    """Six digits or more: telephones, records, accounts."""
    DATE = "date"
    MONEY = "money"
    AGE = "age"
    ADDRESS = "address"
    SHORT = "short"
    """A postcode, a PIN or a labelled number with too few digits to encrypt."""
    TERM = "term"
    """An entry of the user's own list."""
    NAME = "name"
    """A person's."""
    PLACE = "place"
    """A town, a region or a country."""
    ORGANISATION = "organisation"
    """An employer, a hospital or a school."""
    SPOKEN = "spoken"
    """A number or an e-mail address that is spelled out, as in "oh seven seven double one"."""


ENCRYPTED = frozenset(
    {Kind.EMAIL, Kind.URL, Kind.IBAN, Kind.IP, Kind.CARD, Kind.SSN, Kind.CODE, Kind.NUMBER}
)
NOISED = frozenset({Kind.DATE, Kind.MONEY, Kind.AGE})

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Hangul}"
"""Scripts in which a word may touch its neighbour, for use inside a character class."""
LETTER = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED}]]"
TOKEN = rf"(?V1){LETTER}+|\d+|[{UNSPACED}]"


def compile_pattern(source: str) -> regex.Pattern[str]:
    """Compile with a word boundary that also lies between a Latin word and a Chinese one."""
    return regex.compile(
        source.replace(r"\b", rf"(?:\b|(?<=[{UNSPACED}])|(?=[{UNSPACED}]))"), regex.V1
    )


def fold_token(token: str) -> str:
    """Drop a word's case and accents."""
    if token.isascii():
        return token.lower()
    parts = unicodedata.normalize("NFKD", token.casefold())
    return "".join(part for part in parts if not unicodedata.combining(part))


class Detection(NamedTuple):
    """An identifier's place in a text, and its kind."""

    start: int
    end: int
    kind: Kind
    confidence: float = 1.0
    """1 for a pattern, a label or the user's list. Less is a model's estimate."""


class FieldText(NamedTuple):
    """A text to search, and the name of the column, key or role that holds it."""

    text: str
    field: str = ""


class Findings(NamedTuple):
    """What was found in one passage. The spans of both lists are disjoint, each list in order."""

    identifiers: list[Detection]
    suspects: list[Detection]
    """Too doubtful to replace, but worth a person's look."""


Names = Literal["models", "lists", "capitals", "cues"]


class DetectorOptions(Strict):
    """What counts as an identifier, as a SPEC's options or as flags."""

    terms: Path | None = Field(
        default=None, description="A file of your own names and terms to replace, one a line."
    )
    presidio: str | None = Field(
        default=None, description="Also find names with Presidio and this spaCy model."
    )
    keep: str = Field(default="", description="Kinds to leave as they are, such as money/age.")
    names: Names = Field(
        default="models",
        description="How names are found. models: a model with word lists. lists: no model. "
        "capitals: any capitalised word. cues: only after Mr, 'I am'...",
    )
    ner: str | None = Field(
        default=None, description="Your own model of named entities: a hub name or a folder."
    )
    any_language: bool = Field(
        default=False, description="Go on with text that is not in English, and miss more in it."
    )
    every_number: bool = Field(
        default=False, description="Replace all numbers of three digits or more, even doses."
    )

    @field_validator("terms")
    @classmethod
    def _from_anywhere(cls, terms: Path | None) -> Path | None:
        """A run and a plan store the path, and may be used from another folder."""
        return terms and terms.expanduser().absolute()

    @field_validator("ner")
    @classmethod
    def _folder_from_anywhere(cls, ner: str | None) -> str | None:
        folder = Path(ner or "").expanduser()
        return str(folder.absolute()) if ner and folder.is_dir() else ner

    @model_validator(mode="after")
    def _model_is_used(self) -> Self:
        if self.ner and self.names != "models":
            raise ValueError(f"names={self.names} uses no model, so leave out ner")
        return self

    @field_validator("keep")
    @classmethod
    def _known_kinds(cls, keep: str) -> str:
        kinds = [kind.value for kind in Kind if kind is not Kind.TERM]
        if keep and not set(keep.split("/")) <= set(kinds):
            raise ValueError(f"choose from {'/'.join(kinds)}")
        return keep

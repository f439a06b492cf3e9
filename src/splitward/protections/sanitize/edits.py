"""Edit a text that may hold JSON, and tell from its neighbours how a word or a number is used."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from splitward.protections.sanitize.number_words import CARDINAL

_STRING = regex.compile(r'(?<=^|[\[{:,]\s{0,80})"(?:[^"\\\n]++|\\.)*+"')
_ESCAPE = regex.compile(
    r'\\[\\"](*SKIP)(*F)|\\[bfnrt/]|(?i:\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2})|\\u[\da-fA-F]{4}'
)
_BRACKET = regex.compile(r"[\[{]")
_OUTSIDE_STRINGS = regex.compile(
    r'(?s)"(?:[^"\\]++|\\.)*+"(*SKIP)(*F)|(?P<number>\d[-+.\deE]*)|[^"\d]+'
)
_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)


class Edit(NamedTuple):
    """A stretch of a text, and what is to take its place."""

    start: int
    end: int
    text: str


class Readable:
    """A text with the escapes of its JSON strings decoded, so that `\\nAda` is seen to name Ada."""

    def __init__(self, raw: str) -> None:
        self._raw = self.text = raw
        self._places: range | list[int] = range(len(raw) + 1)
        if "\\" in raw:
            escapes = [
                Edit(escape.start(), escape.end(), _decode(escape[0]))
                for string in _STRING.finditer(raw)
                for escape in _ESCAPE.finditer(raw, *string.span())
            ]
            inside = {at for start, end, _ in escapes for at in range(start + 1, end)}
            self.text = apply_edits(raw, escapes)
            self._places = [at for at in self._places if at not in inside]

    def edit(self, edits: Iterable[Edit]) -> str:
        """Give the raw text with these edits of `text`. All else stays as it was written."""
        raw = []
        for start, end, new in edits:
            first, last = self._places[start], self._places[end]
            if last - first > end - start:
                new = regex.sub(r"[\x00-\x1f]", lambda each: json.dumps(each[0])[1:-1], new)
            raw.append(Edit(first, last, new))
        return apply_edits(self._raw, raw)


def _decode(escape: str) -> str:
    return str(regex.sub(r"\p{Cs}", "\ufffd", json.loads(f'"{escape}"')))


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """Make the edits. Of two that overlap, the earlier holds, then the longer, then the first."""
    pieces, done = [], 0
    for start, end, new in sorted(edits, key=lambda edit: (edit.start, -edit.end)):
        if start >= done:
            pieces += [text[done:start], new]
            done = end
    return "".join(pieces) + text[done:]


def find_json_syntax(text: str) -> Iterator[regex.Match[str]]:
    """Find all of a text's JSON but its strings: each bare `number`, and what lies between."""
    at = 0
    while bracket := _BRACKET.search(text, at):
        try:
            at = _DECODER.raw_decode(text, bracket.start())[1]
        except json.JSONDecodeError as error:
            at = max(error.pos, bracket.end())
        except RecursionError:
            return
        else:
            yield from _OUTSIDE_STRINGS.finditer(text, bracket.start(), at)


_UNITS = (
    r"mc?g|[µμnk]g|g|grams?|m?l|cc|iu|units?|meq|mmol|mm ?hg|[mck]m|lbs?|pounds?|kilo\w*|milli\w+"
    r"|micro\w+|bpm|percent|degrees?|k?cal\w*|times|tablets?|pills?|seconds?|min(?:ute)?s?"
    r"|(?:hour|day|week|month|year)s?(?![ -](?:old|of age))"
)
_IN_NUMBER = regex.compile(rf"(?i)(?<=\d[.,:/]|{CARDINAL}[ -])")
_MEASURED = regex.compile(rf"(?i)[.,:/]\d|[ -]?(?:[%°]|(?:{_UNITS}|thousand)\b)|[ -]{CARDINAL}")
PRONOUNS = "i|you|he|she|it|we|they|me|him|us|them|there|this|that|these|those"
DETERMINERS = "a|an|the|my|your|his|her|its|our|their|any|no|some"
_GOVERNED = regex.compile(rf"(?i)(?<=\b(?:i|you|he|she|it|we|they|{DETERMINERS}) )")
_GOVERNS = regex.compile(rf"(?i) (?:{PRONOUNS}|{DETERMINERS}|be|not|have)\b")


def is_measure(text: str, start: int, end: int) -> bool:
    """Tell whether a number has a unit after it, as a dose has, or is part of a longer one."""
    return bool(_IN_NUMBER.match(text, start) or _MEASURED.match(text, end))


def reads_as_word(text: str, start: int, end: int) -> bool:
    """Tell whether grammar makes a word an ordinary one, as in "Will you" and "a rose"."""
    return bool(_GOVERNED.match(text, start) or _GOVERNS.match(text, end))

"""Find whole addresses, by growing a street, a flat or a postcode over all that may go with it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

from splitward.protections.sanitize.lexicon import PARTICLES, WordClass, word_set
from splitward.protections.sanitize.options import Kind
from splitward.protections.sanitize.patterns import STREETS, Places
from splitward.protections.sanitize.phrases import CARDINAL
from splitward.protections.sanitize.words import Word

_ADDRESSEES = (Kind.NAME, Kind.ORGANISATION)
_STREET_WORDS = frozenset(STREETS.split("|")) | word_set(
    "str pkwy hwy trail pike turnpike route plaza alley loop crossing grove quay"
)
_UNIT_WORDS = word_set(
    "apt apartment suite ste flat box postbox po psc apo fpo dpo uss usns usnv uscgc"
)
_STREET_OPENERS = word_set(
    "av rue calle rua avenue boulevard avenida avda ul viale piazza paseo chemin"
)
_LINKS = PARTICLES | {"des", "dei", "na", "u", "unit", "via", "north", "south", "east", "west"}
_ADDRESS_WORDS = _STREET_WORDS | _UNIT_WORDS | _STREET_OPENERS | _LINKS
_ADDRESS_GAP = regex.compile(r"[.,)/]{0,2}[ \t]*(?:\r?\n[\s,>?*|]{0,6})?[#(]?|-")
_SPELLED = regex.compile(CARDINAL)
_LIVES = regex.compile(
    r"(?i)(?<=\b(?:address(?:es)?(?: is| was| with| to)?|(?:liv|resid)\w+ (?:at|on)|"
    r"located (?:at|on))[\s:=\"']{1,5})"
)
_CORNER = regex.compile(r"(?i)(?<=\b((?:the )?(?:corner|intersection) of ))")


def _is_address_part(word: Word) -> bool:
    folded = word.text.lower()
    if word.kind or folded in _ADDRESS_WORDS or folded.removesuffix("s") in _STREET_WORDS:
        return True
    if word.sort is WordClass.GRAMMAR:
        return (
            word.place > 0.5
            or bool(_SPELLED.fullmatch(folded))
            or (len(folded) == 1 and folded not in "ai")
            or (len(folded) == 2 and word.text.isupper())
        )
    unusual = word.sort in (WordClass.NUMBER, WordClass.UNKNOWN, WordClass.NAME)
    return unusual or word.capital or word.entity > 0.3 or len(folded) == 2


def _split_runs(text: str, words: Sequence[Word]) -> Iterator[list[Word]]:
    """Find the runs of words that could all be parts of one address."""
    run: list[Word] = []
    for index, word in enumerate(words):
        gap = text[run[-1].end : word.start] if run else ""
        stops = run and gap.startswith(".") and len(run[-1].text) > 4
        crossing = word.text.lower() in ("and", "of") and 0 < index < len(words) - 1
        part = _is_address_part(word) or (crossing and run and _is_address_part(words[index + 1]))
        if run and (stops or not part or not _ADDRESS_GAP.fullmatch(gap)):
            yield run
            run = []
        if part and (run or not crossing):
            run.append(word)
    yield run


def _is_address(text: str, run: Sequence[Word]) -> bool:
    """Whether a run has a street word, a flat or a place, with a number or a name beside it."""
    for first, second in pairwise(run):
        before, after = first.text.lower(), second.text.lower()
        numbers = first.sort is WordClass.NUMBER, second.sort is WordClass.NUMBER
        named = first.kind in (Kind.NAME, Kind.PLACE, Kind.ORGANISATION)
        spaced = text[first.end : second.start] in (" ", ". ", " #")
        if spaced and (
            (numbers[1] and before in _UNIT_WORDS and (before != "po" or len(run) > 2))
            or (
                after in _STREET_WORDS - {"dr"}
                and (named or first.entity > 0.5)
                and second.entity > 0.3
            )
            or (before in _STREET_OPENERS and (second.kind or after in _LINKS))
            or (before in ("apo", "fpo", "dpo") and after in ("aa", "ae", "ap"))
            or (before in ("u", "út", "str", "st") and after.isdecimal() and first is not run[0])
            or (named and after.isdecimal() and not second.kind and first.person < 0.9)
            or (named and after.isdecimal() and any(w.sort is WordClass.NUMBER for w in run[:1]))
        ):
            return True
    numbered = any(word.sort is WordClass.NUMBER for word in run)
    if numbered and (
        _LIVES.match(text, run[0].start)
        or (run[-1].text.lower() in ("st", "rd", "ave") and len(run) > 2)
    ):
        return True
    # A town and its postcode, or a street that a pattern found.
    addressed = any(word.kind is Kind.ADDRESS for word in run) or (
        run[-1].kind is Kind.SHORT and any(word.kind and word.place > 0.3 for word in run)
    )
    return addressed or (len(run) > 2 and bool(_CORNER.match(text, run[0].start)))


def find_addresses(text: str, words: Sequence[Word]) -> Places:
    """Find the addresses among words whose kinds are decided."""
    for run in _split_runs(text, words):
        if len(run) > 1 and _is_address(text, run):
            numbered = next((at for at, w in enumerate(run) if w.kind not in _ADDRESSEES), 0)
            # A person's name, on the line or before the comma above an address, stays a name.
            if numbered and text[run[numbered - 1].end : run[numbered].start] != " ":
                run = run[numbered:]
            corner = _CORNER.match(text, run[0].start)
            yield corner.start(1) if corner else run[0].start, run[-1].end

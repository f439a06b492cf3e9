"""Decide which words are names, places and addresses, from the lists and a model together.

The lists choose the sentences that the model reads, and set how sure of a word it has to be.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

from splitward.protections.sanitize.lexicon import (
    WordClass,
    frequency,
    load_lexicon,
    looks_like_drug,
    word_set,
)
from splitward.protections.sanitize.options import Detection, Kind, fold_token
from splitward.protections.sanitize.patterns import STREETS
from splitward.protections.sanitize.phrases import CARDINAL, KIN
from splitward.protections.sanitize.words import Word, split_sentences

# The probability that a word needs: as it stands, and with a capital or a hint.
_NEEDED = {
    WordClass.NAME: (0.002, 0.0),
    WordClass.UNKNOWN: (0.05, 0.003),
    WordClass.EITHER: (0.2, 0.01),
    WordClass.COMMON: (0.8, 0.45),
    WordClass.GRAMMAR: (0.98, 0.5),
}
_ADDRESSEES = (Kind.NAME, Kind.ORGANISATION)
_SUSPECT = 0.05
_WHOLE = 160
"""A passage of up to this many characters is read whole, for its context."""
_SHORT_SENTENCE = 24
_PARTICLES = word_set(
    "van von der den de da das del della di do dos du la le el al bin bint ibn ben abu ter ten "
    "y op zu af st mac"
)
_STREET_WORDS = frozenset(
    f"{STREETS}|str|pkwy|hwy|trail|pike|turnpike|route|plaza|alley|loop|crossing|grove|quay".split(
        "|"
    )
)
_UNIT_WORDS = word_set(
    "apt apartment suite ste flat box postbox po psc apo fpo dpo uss usns usnv uscgc"
)
_STREET_OPENERS = word_set(
    "av rue calle rua avenue boulevard avenida avda ul viale piazza paseo chemin"
)
_LINKS = _PARTICLES | {"des", "dei", "na", "u", "unit", "via", "north", "south", "east", "west"}
_ADDRESS_WORDS = _STREET_WORDS | _UNIT_WORDS | _STREET_OPENERS | _LINKS
_ADDRESS_GAP = regex.compile(r"[.,)/]{0,2}[ \t]*(?:\r?\n[\s,>?*|]{0,6})?[#(]?|-")
_SPELLED = regex.compile(CARDINAL)
_ADDRESSED = regex.compile(r", (?:your?|please|can|could|we|I|this)\b")
_NEVER_NAME = regex.compile(
    rf"(?i){KIN}|mommy|daddy|granny|mama|papa|doctor|nurse|patient|sir|madam|name|age|dob|mrn|ssn|diff|mrs?|ms|dr|miss"
)
_LIVES = regex.compile(
    r"(?i)(?<=\b(?:address(?:es)?(?: is| was| with| to)?|(?:liv|resid)\w+ (?:at|on)|located (?:at|on))"
    r"[\s:=\"']{1,5})"
)
_CORNER = regex.compile(r"(?i)(?<=\b((?:the )?(?:corner|intersection) of ))")
_INSTITUTIONS = word_set(
    "hospital clinic center centre hospice infirmary pharmacy university college school academy "
    "bank inc llc ltd corp corporation company group"
)
_DETERMINED = regex.compile(r"(?i)(?<=\b(?:an?|the|my|your|his|their|our|some|any|no) )")
# Where a bare noun may be a person: as a subject, as a whole answer, or as an object.
_NAME_SLOT = regex.compile(
    r"(?i)(?<=(?:^|[.!?:\n\"])\s{0,2})\w++(?:\s*$|[.\n\"]|, your?\b|['\u2019]s| (?:is|was|has|had|"
    r"can|will|did|does|said|came|fell|took|went|got|felt|and I|\w{3,}(?:ed|[^s]s))(?:n?['\u2019]t)?\b)"
    r"|(?<=\b(?:tell|told|ask(?:ed)?|call(?:ed)?|saw|seen|me+t|give|gave|let|thanks?|with|for|by|"
    r"from|about|this is|it['\u2019]s|I['\u2019]m|I am|(?:sp\w+|talk\w*|said|sent|it|this) to) )"
    r"\w++(?:\s*$|[.,?!\n\"]|['\u2019]s| (?:that|to|about|in|on|at|if|the|and|know|today|please)\b)"
)
_MODAL = regex.compile(
    r"(?i)(?<=\b(?:i|we|you|he|she|it|they|that|this|there|which|patient) )(?:will|may)\b"
    r"|(?:will|may) (?:i|we|you|he|she|it|they|that|the|be|have|not|need)\b"
)


def _is_candidate(text: str, word: Word) -> bool:
    """Whether it could be an identifier, so that its sentence is worth the model's time."""
    if word.exempt or word.sort in (WordClass.MEDICAL, WordClass.NUMBER):
        return False
    if word.kind or word.sort in (WordClass.NAME, WordClass.UNKNOWN, WordClass.SCRIPT):
        return True
    if word.sort is WordClass.GRAMMAR:
        return word.capital and word.text[1:].isalpha()
    lists, folded = load_lexicon(), fold_token(word.text)
    if word.capital or folded in ("street", "st", "road", "avenue", "lane", "hospital", "address"):
        return True
    if word.sort is WordClass.EITHER:
        if folded in ("will", "may"):
            return not _MODAL.match(text, word.start)
        usual = frequency(folded) > (3e-4 if folded in lists.english_names else 1e-5)
        if word.hinted or not (usual or _DETERMINED.match(text, word.start)):
            return True
    elif word.text in lists.diagnoses or len(folded) > 9 or frequency(folded) > 4e-4:
        return False
    return folded in lists.nouns and (word.hinted or bool(_NAME_SLOT.match(text, word.start)))


def choose_segments(text: str, words: Sequence[Word], *, whole: bool) -> list[tuple[int, int]]:
    """Choose the stretches of a text that the model must read."""
    starts = [word.start for word in words if whole or _is_candidate(text, word)]
    if starts and len(text) <= _WHOLE:
        return [(0, len(text))]
    bounds = [0, *split_sentences(text)]
    segments: list[tuple[int, int]] = []
    for index in sorted({bisect_right(bounds, start) - 1 for start in starts}):
        start, end = bounds[index : index + 2]
        if end - start < _SHORT_SENTENCE:  # A bare answer needs its question.
            start = bounds[max(0, index - 1)]
        if segments and start <= segments[-1][1]:
            start = segments.pop()[0]
        segments.append((start, end))
    return segments


def _is_acronym(word: Word) -> bool:
    if word.text.isupper():
        return word.sort in (WordClass.UNKNOWN, WordClass.NAME) and len(word.text) <= 6
    return word.sort is WordClass.UNKNOWN and len(word.text) <= 3 and not word.text.istitle()


def _is_entity(text: str, word: Word) -> bool:
    """Whether the evidence is enough for a word of its class."""
    if word.sort is WordClass.SCRIPT:
        return True
    if word.exempt or word.sort not in _NEEDED or len(word.text) == 1:
        return False
    if word.other > 0.5 and word.person < 0.02 and frequency(word.text):
        return False  # a nationality, a language or a feast
    if _NEVER_NAME.fullmatch(word.text):
        return False
    listed = word.sort is WordClass.NAME
    if _is_acronym(word):
        return (
            word.person > (0.03 if word.hinted or listed else 0.5)
            or word.place > 0.8
            or (listed and word.entity > 0.5)
        )
    lists, folded = load_lexicon(), fold_token(word.text)
    if folded in lists.eponyms and (listed or word.sort is WordClass.UNKNOWN) and not word.hinted:
        return word.entity > (0.05 if folded in lists.english_names else 0.7)
    if word.dosed and not word.hinted:
        return max(word.person, word.place) > (0.3 if listed else 0.8)
    if word.sort is WordClass.UNKNOWN and not word.hinted:
        if looks_like_drug(word.text):
            return word.person > 0.8 or word.place > 0.8
        if word.near_drugs:  # The model takes brands for companies.
            return word.person + word.place > 0.1
        if _DETERMINED.match(text, word.start):
            return word.entity > 0.5
    if folded in lists.given_names and word.text.istitle() and frequency(folded) < 1e-4:
        addressed = _ADDRESSED.match(text, word.end) or word.capital
        if addressed and not _DETERMINED.match(text, word.start):
            return True
    marked = word.capital or (word.hinted and (word.text[0].isupper() or word.person > 0.01))
    marked |= listed and len(word.text) > 4
    needed = _NEEDED[word.sort][marked]
    if listed or word.sort is WordClass.UNKNOWN or (word.sort is WordClass.EITHER and word.capital):
        return word.entity >= needed
    return word.person >= needed or (word.place >= 0.9 and word.sort is not WordClass.GRAMMAR)


def _continues(word: Word, neighbour: Word, beyond: Word | None) -> bool:
    """Whether a word is more of the name that it touches."""
    folded = word.text.lower()
    if word.sort is WordClass.NUMBER or _NEVER_NAME.fullmatch(folded):
        return False
    if neighbour.kind not in (Kind.NAME, Kind.PLACE, Kind.ORGANISATION):
        return False
    between = beyond is not None and beyond.kind is not None
    if len(folded) == 1 and between and (folded not in "ai" or word.entity > 0.02):
        return True
    if (
        len(neighbour.text) == 1
        and word.start > neighbour.start
        and word.sort is not WordClass.GRAMMAR
    ):
        return word.capital or word.entity > 0.02 or frequency(folded) < 1e-5
    if neighbour.kind is not Kind.NAME:
        own = word.place if neighbour.kind is Kind.PLACE else word.organisation
        return (
            not word.exempt and own > 0.5 and (word.sort is not WordClass.GRAMMAR or word.capital)
        )
    if len(folded) == 1:
        return word.person > 0.3 or folded not in "aiwxu" or (between and word.text.isupper())
    if folded in _PARTICLES:
        return between or word.person > 0.1 or (word.start < neighbour.start and word.capital)
    if word.exempt or word.sort in (WordClass.MEDICAL, WordClass.GRAMMAR):
        return word.person > 0.7
    if word.sort is WordClass.COMMON:
        return word.entity > (0.05 if word.capital else 0.5) and word.person > 0.01
    if word.sort is WordClass.EITHER or _is_acronym(word):
        return word.capital or word.person > 0.03
    return True


def _touch(text: str, first: Word, second: Word) -> bool:
    gap = text[first.end : second.start]
    initial = len(first.text) == 1 and gap in (".", ". ")
    return initial or gap in ("", " ", "-", "\u00a0", "  ", "·", "・")


def _grow_names(text: str, words: Sequence[Word]) -> None:
    for order in (words, words[::-1]):
        for index, (known, word) in enumerate(pairwise(order)):
            pair = (known, word) if order is words else (word, known)
            if known.kind and not word.kind and _touch(text, *pair):
                beyond = order[index + 2] if index + 2 < len(order) else None
                if _continues(word, known, beyond):
                    word.kind, word.confidence = known.kind, known.confidence


def _mark_institutions(text: str, words: Sequence[Word]) -> None:
    """Mark the names that are made of everyday words, as "Mercy General Hospital" is."""
    for index in range(len(words) - 1, 0, -1):
        last = words[index]
        if last.text.lower() in _INSTITUTIONS and max(last.organisation, last.place) > 0.5:
            for word, after in zip(words[index - 1 :: -1], words[index:0:-1], strict=False):
                if (
                    word.entity < 0.5
                    or word.sort is WordClass.GRAMMAR
                    or not _touch(text, word, after)
                ):
                    break
                word.kind = after.kind = Kind.ORGANISATION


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


def _mark_addresses(text: str, words: Sequence[Word]) -> Iterator[tuple[int, int]]:
    for run in _split_runs(text, words):
        if len(run) > 1 and _is_address(text, run):
            numbered = next((at for at, w in enumerate(run) if w.kind not in _ADDRESSEES), 0)
            # A person's name, on the line or before the comma above an address, stays a name.
            if numbered and text[run[numbered - 1].end : run[numbered].start] != " ":
                run = run[numbered:]
            corner = _CORNER.match(text, run[0].start)
            yield corner.start(1) if corner else run[0].start, run[-1].end


def decide_words(text: str, words: Sequence[Word]) -> list[Detection]:
    """Give each word its kind, and join the words into spans. Addresses come first."""
    for word in words:
        if not word.kind and _is_entity(text, word):
            kinds = {Kind.NAME: word.person + _SUSPECT, Kind.PLACE: word.place}
            kinds[Kind.ORGANISATION] = word.organisation
            word.kind, word.confidence = max(kinds, key=kinds.__getitem__), max(word.entity, 0.5)
        elif not word.kind and word.sort is WordClass.NUMBER and word.number > 0.5:
            word.kind, word.confidence = Kind.SHORT, word.number
    _grow_names(text, [word for word in words if word.sort is not WordClass.NUMBER])
    _mark_institutions(text, words)
    spans: list[Detection] = []
    for last, word in pairwise([None, *words]):
        if word.kind:
            if (
                spans
                and last
                and spans[-1].end == last.end
                and last.kind is word.kind
                and _touch(text, last, word)
            ):
                spans[-1] = spans[-1]._replace(end=word.end)
            else:
                spans.append(Detection(word.start, word.end, word.kind, word.confidence))
    return [
        *(Detection(*place, Kind.ADDRESS, 0.9) for place in _mark_addresses(text, words)),
        *spans,
    ]


def find_suspects(words: Sequence[Word]) -> list[Detection]:
    """Find the words that were left, though the model or the lists had a doubt."""
    return [
        Detection(word.start, word.end, Kind.NAME, word.entity)
        for word in words
        if not word.kind
        and word.sort is not WordClass.NUMBER
        and len(word.text) > 1
        and (
            word.person > _SUSPECT
            or word.sort is WordClass.NAME
            or (word.sort is WordClass.UNKNOWN and word.entity > _SUSPECT)
        )
    ]

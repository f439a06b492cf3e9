"""Spread a find: what the detector found once is replaced wherever else it stands.

The hard case is a name that is also a word, such as Will or Rose. It is taken for the name unless
its case or its neighbours say otherwise.
"""

from collections import ChainMap
from collections.abc import Iterable, Iterator

import regex

from splitward.protections.sanitize.edits import DETERMINERS, PRONOUNS, is_measure, reads_as_word
from splitward.protections.sanitize.lexicon import frequency, is_common
from splitward.protections.sanitize.options import LETTER, TOKEN, Detection, Kind, fold_token
from splitward.protections.sanitize.quantities import ADOLESCENT, spellings

WORDED = frozenset({Kind.NAME, Kind.TERM, Kind.PLACE, Kind.ORGANISATION, Kind.ADDRESS, Kind.SPOKEN})
"""The kinds that are replaced word by word, so that "Ofori" is the person "Kwabena Ofori" is."""

_TITLES = "mr|mrs|ms|mx|miss|mister|dr|doctor|prof|professor|sir"
_GENERIC = f"""{_TITLES}|of|the|and|at|in|dot|dash|underscore|com|org|net|street|st|road|rd|avenue
    |ave|lane|drive|boulevard|blvd|court|close|crescent|way|place|square|terrace|highway|apt|box|po
    |apartment|suite|unit|flat|floor|hospital|clinic|cent(?:er|re)|medical|health|care|pharmacy
    |university|college|school|bank|county|city|inc|ltd|llc|company"""
_IS_GENERIC = regex.compile(_GENERIC, regex.I | regex.X)
_IS_TITLE = regex.compile(f"{_TITLES}|and", regex.I)
_PART = regex.compile(
    r"(?<=\pL['\u2019])s\b(*SKIP)(*F)|(?P<number>\d+)(?:st|nd|rd|th)?(?![A-Za-z\d])"
    r"|(?P<code>[A-Za-z]*+\d[A-Za-z\d]*+)|(?P<word>[\pL\pM]+)|(?P<number>\pN+)"
)
_TOKENS = regex.compile(TOKEN)
_JOINS = regex.compile(r"(?![.!?:;]\s)[^\pL\pN\n\"]{0,3}|(?<=\b\pL{1,3})\. ")
_OPENS = regex.compile(r"(?<=(?:^|[.!?\n:\"])[\s\"'\u201c\u2018(*>-]{0,6})")
_TITLED = regex.compile(rf"(?i)(?<=\b(?:(?:{_TITLES})\.|mrs?|ms|dr|name is|name:|named) )")
_GREETED = regex.compile(r"(?i)(?<=\b(?:hi|hello|hey|dear|thanks|ask|tell|this is),? )")
_ACTS = regex.compile(r"(?i)['\u2019]s\b| (?:is|was|has|had|said|says|called|came|needs|wants)\b")
_EPONYM = regex.compile(
    r"(?:['\u2019]s?)? (?:disease|syndrome|sign|palsy|lymphoma|sarcoma|catheter|reflex|fracture"
    r"|cyst|scale|score|maneuver|manoeuvre|procedure|tumou?r|criteria)\b"
)
_FUNCTION_WORD = regex.compile(f"{PRONOUNS}|{DETERMINERS}|do|so|to|in|on|or|as|at|if|oh|um")
_WORD = regex.compile(rf"(?V1){LETTER}+(?:['\u2019](?!s\b){LETTER}+)*")
_EVERYDAY, _RARE = 3e-4, 1e-5
"""Shares of public text: "long" is above the first, and "inhaler" below the second."""
_LONGEST = 12
"""Tokens in a phrase. A longer one spreads by its words."""


def split_parts(value: str, kind: Kind) -> list[regex.Match[str]]:
    """Give the parts of a worded value to replace, each a `word`, a `number` or a `code`.

    A title stays. So does a word such as "Street", unless it is all that there is.
    """
    parts = list(_PART.finditer(value))
    untitled = [part for part in parts if not _IS_TITLE.fullmatch(part[0])]
    if kind in (Kind.NAME, Kind.TERM):
        return untitled or parts * (kind is Kind.TERM)
    return [part for part in untitled if not _IS_GENERIC.fullmatch(part[0])] or untitled


def find_rare_words(text: str) -> Iterator[Detection]:
    """Find all but everyday words, and those too where they have a capital inside a sentence."""
    for word in _WORD.finditer(text):
        plain = word[0].replace("\u2019", "'")
        marked = not plain.islower() and not _OPENS.match(text, word.start())
        unusual = frequency(plain) < (10 * _EVERYDAY if marked else _RARE)
        if unusual and len(plain) > 2 and not _IS_TITLE.fullmatch(plain):
            yield Detection(word.start(), word.end(), Kind.TERM)


def list_phrases(text: str, spans: Iterable[Detection]) -> Iterator[tuple[str, Kind, bool]]:
    """Yield each folded phrase to look for, its kind, and whether to look beyond its record."""
    for start, end, kind, _ in spans:
        value = text[start:end]
        if kind is Kind.AGE and (forms := spellings(value)) and int(forms[0]) < ADOLESCENT:
            continue
        alike = spellings(value) if kind in (Kind.AGE, Kind.DATE) else ()
        parts = [part[0] for part in split_parts(value, kind)] if kind in WORDED else []
        if kind in WORDED and (
            not parts or (kind is not Kind.NAME and _IS_GENERIC.fullmatch(value))
        ):
            continue
        for each in (value, *alike, *(parts if kind is not Kind.SPOKEN else ())):
            tokens = [fold_token(token) for token in _TOKENS.findall(each)]
            phrase, size = " ".join(tokens), sum(map(len, tokens))
            numeric = all(map(str.isdecimal, tokens))
            if size < (3 if numeric and kind in WORDED else 2) or len(tokens) > _LONGEST:
                continue
            if kind in (Kind.AGE, Kind.MONEY):
                everywhere = False
            elif numeric:  # In another record, 1/2 is half a tablet.
                everywhere = size >= (3 if len(tokens) == 1 and kind not in WORDED else 5)
            else:  # Nor does High Hope Lodge make a name of every "Hope".
                everywhere = each == value or kind is Kind.NAME or not is_common(each)
            yield phrase, kind, everywhere


class Spreader:
    """Finds the phrases of a file, and those of one of its records, in that record's texts."""

    def __init__(self, found: dict[str, Kind]) -> None:
        self._found = found
        self._first = {phrase.partition(" ")[0] for phrase in found}

    def learn(self, text: str, spans: Iterable[Detection]) -> None:
        """Add a text's finds to those of the file. A person's name outranks any other kind."""
        for phrase, kind, everywhere in list_phrases(text, spans):
            if everywhere and (kind is Kind.NAME or phrase not in self._found):
                self._found[phrase] = kind
                self._first.add(phrase.partition(" ")[0])

    def spread(self, record: list[tuple[str, list[Detection]]]) -> list[list[Detection]]:
        """Given each text of a record with its finds, give the further places to replace."""
        own = {phrase: kind for each in record for phrase, kind, _ in list_phrases(*each)}
        written = (text[start:end] for text, spans in record for start, end, *_ in spans)
        in_lower_case = {word for value in written if value.islower() for word in value.split()}
        return [list(self._search(*each, own, in_lower_case)) for each in record]

    def _search(
        self, text: str, spans: list[Detection], own: dict[str, Kind], in_lower_case: set[str]
    ) -> Iterator[Detection]:
        known, first = ChainMap(own, self._found), {phrase.partition(" ")[0] for phrase in own}
        tokens = list(_TOKENS.finditer(text))
        folded = [fold_token(token[0]) for token in tokens]
        caseless, doubtful = text.islower() or text.isupper(), []
        names = [span for span in spans if span.kind is Kind.NAME]
        for index, word in enumerate(folded):
            if word not in first and word not in self._first:
                continue
            last = index
            while last + 1 < min(len(tokens), index + _LONGEST) and _JOINS.fullmatch(
                text, tokens[last].end(), tokens[last + 1].start()
            ):
                last += 1
            for stop in range(last, index - 1, -1):
                if not (kind := known.get(phrase := " ".join(folded[index : stop + 1]))):
                    continue
                span = Detection(tokens[index].start(), tokens[stop].end(), kind)
                short = len(phrase) < 6 and not any(map(str.isalpha, phrase))
                if short or spellings(phrase):
                    if not is_measure(text, span.start, span.end):
                        yield span
                elif stop == index and word.isalpha() and (len(word) < 3 or is_common(word)):
                    doubtful.append(span)
                elif stop > index or not _EPONYM.match(text, span.end):
                    names += [span] * (kind is Kind.NAME)
                    yield span
        beside = {span.end + 1 for span in names} | {span.start - 1 for span in names}
        for span in doubtful:
            word = text[span.start : span.end]
            likely = word.lower() in in_lower_case or (caseless and frequency(word) < _EVERYDAY)
            if _is_name(text, span, likely=likely, paired=bool(beside & {span.start, span.end})):
                yield span


def _is_name(text: str, span: Detection, *, likely: bool, paired: bool) -> bool:
    """Decide on a word that was a name elsewhere. `paired` says that it stands next to one."""
    start, end, word = span.start, span.end, text[span.start : span.end]
    if _TITLED.match(text, start) or word == text.strip():
        return True
    if _EPONYM.match(text, end):
        return False
    capital = word.istitle() or (word.isupper() and len(word) > 2 and not text.isupper())
    if capital and (paired or not _OPENS.match(text, start)):
        return True
    if reads_as_word(text, start, end) or _FUNCTION_WORD.fullmatch(word.lower()):
        return False
    if capital or likely:
        return True
    acts = _ACTS.match(text, end) and (text.islower() or text.isupper())
    return span.kind is Kind.NAME and bool(acts or _GREETED.match(text, start))

"""Find names with no model and no list: by their capitals, and by the words before them."""

from collections.abc import Iterable

from splitward.protections.sanitize.options import LETTER, compile_pattern
from splitward.protections.sanitize.patterns import STREETS, Places
from splitward.protections.sanitize.values import MONTHS

TITLES = "mr|mrs|ms|mx|miss|dr|prof|professor|sir|herr|frau|mme|sr|sra|señor|señora"
_FUNCTION_WORDS = """
    a about after all also am an and any are as ask at be because before both but by call can could
    dear did does for from give had has have hello her here hi his how i if in is it its just let
    my no not now of ok okay on only or our please send she should since so tell thank thanks that
    the their then there these they this those to until was we were what when where which while who
    whose why with would yes you your doctor nurse patient
    monday tuesday wednesday thursday friday saturday sunday
"""
ORDINARY = frozenset(f"{_FUNCTION_WORDS}|{TITLES}|{STREETS}".replace("|", " ").split())
"""Words that are no name, even with a capital, unless a title or the user's list says so."""
_MONTHS = frozenset(MONTHS)

_WORD = rf"(?:\p{{Lu}}['\u2019](?=\p{{Lu}}))?{LETTER}++(?:-{LETTER}++)*+"
_CAPITALISED = rf"(?=\p{{Lu}}){_WORD}"
_RUN = rf"{_CAPITALISED}(?:(?:(?<=\b\p{{Lu}})\.)? (?:(?:van|von|de|da|del|bin) )?{_CAPITALISED})*+"
_AFTER_TITLE = compile_pattern(rf"\b(?i:{TITLES})\b\.? \K{_RUN}")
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

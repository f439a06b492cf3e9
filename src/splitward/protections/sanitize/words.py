"""Split a text into words, and note what its capitals, labels and phrases say of each."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

import regex

from splitward.protections.sanitize.lexicon import (
    WordClass,
    classify,
    frequency,
    load_lexicon,
    looks_like_drug,
    word_set,
)
from splitward.protections.sanitize.options import (
    LETTER,
    UNSPACED,
    Kind,
    compile_pattern,
    fold_token,
)
from splitward.protections.sanitize.phrases import KIN, LABEL_START

_ENDING = r"(?i:s|ll|re|ve|d|m)(?![\p{Latin}])"
_WORD = compile_pattern(
    rf"((?:[{LETTER}\d]|(?<=\p{{L}})[\u00ad\u200b-\u200d](?=\p{{L}}))++"
    rf"(?:['\u2019](?!{_ENDING}){LETTER}++)*+|[{UNSPACED}ー])(?:['\u2019]{_ENDING})?"
)
_HUMP = regex.compile(r"(?<=\p{Ll})(?=\p{Lu})")
_TITLE = r"(?:mr|mrs|mx|dr|prof|mme|mlle|herr|frau|sra?|señora?|(?-i:[Mm]s))"
_SENTENCE_END = compile_pattern(rf"(?i)(?<!\b(?:{_TITLE}|st|apt|\p{{L}}))[.!?]++[\"')]*+\s|\n|。")
_OPENING = compile_pattern(
    rf"(?<=(?:^|(?<!\b(?i:{_TITLE}|st)|\b\p{{Lu}})[.!?]|[\n:\"\u201c(\[|]|\d\))"
    rf"[\s\"'\u2018*#>•-]{{0,8}})"
)
DETERMINED = regex.compile(r"(?i)(?<=\b(?:an?|the|my|your|his|their|our|some|any|no) )")
_NAME = rf"{LETTER}[{LETTER}'\u2019-]{{0,60}}+"
_VALUE = rf"(?:{_NAME}\.?,? ){{0,4}}{_NAME}"
_PEOPLE = (
    "patient|pt|doctor|physician|provider|nurse|surgeon|attending|customer|client|member|employee|"
    "user|author|sender|recipient|contact|owner|guardian|guarantor|spouse|holder|insured|caller|"
    f"person|student|applicant|beneficiary|payee|attendee|guest|kin|signed|signature|{KIN}"
)
_IS = r"[\"']?\s?[:=]\s?\[?\s?[\"']?"
# Whatever follows these is a name, even an everyday word.
_DECLARED = compile_pattern(
    rf"(?i){LABEL_START}(?:(?:first|last|given|family|full|middle|maiden|sur|fore|nick|legal|"
    rf"preferred|[fl]|{_PEOPLE})(?:'s)?[ _-]?names?){_IS}\K{_VALUE}(?=\.?\s*(?:[\"',;|(\n]|$))"
    rf"|\b(?:(?:mr|mrs|mx|(?-i:Ms))\b\.?|(?:dr|(?-i:ms)|prof)\.|(?-i:Dr|Prof|Miss)) \K{_NAME}"
    rf"|\b(?:(?:my|his|her|first|last|maiden) name|surname)(?: is|['\u2019]s) \K{_NAME}"
)
# What follows these may well be one.
_HINTED = compile_pattern(
    rf"(?i){LABEL_START}(?:(?:sur)?names?{_IS}|(?:{_PEOPLE}|to|from|cc|by|who)s?"
    rf"[\"']\s?:\s?\[?[\"'])"
    rf"\K{_VALUE}(?![\w(]|[\"'],\s*[\"'](?:arguments|parameters|description)\b)"
    rf"|\b(?:{_TITLE}\.?|miss|mister|doctor|nurse|named?(?: is| was|['\u2019]s)?|calls? me|dear|hi|"
    rf"pt|hello|regards,|sincerely,|thanks,|(?:{KIN}),?)\s\K{_NAME}"
)
_PLACED = compile_pattern(
    rf"(?i){LABEL_START}(?:city|town|county|village|birthplace|place[ _]of[ _]birth){_IS}\K{_VALUE}"
    r"(?=\.?\s*(?:[\"',;|(\n]|$))"
)
_KEY = compile_pattern(r"(?<=[{,]\s{0,20})[\"'][\w -]{1,40}[\"'](?=\s?:)")
_DRUG = compile_pattern(
    r"(?i)\b(?:(?:allerg(?:ic|y|ies)|reactions?|intoleran(?:t|ce)) to|prescri(?:be[ds]?|bing|ption "
    r"(?:for|of))|(?:refills?|doses?|dosage|course|mg|milligrams|tablets?|injections?|shots?) "
    r"(?:of|on)|(?:medications?|medicines?|meds|drugs?|allergies)(?:[\"']?:| called| includes?)|"
    rf"(?:start|put|keep|continue)\w* (?:you |him |her |me )?on) [\"']?\K{_NAME}"
    rf"|\b{_NAME}(?=,? \d[\d./]* ?(?:mg|mcg|ml|units?|iu|%)| (?:tablets?|pills?|capsules?|cream|"
    r"ointment|lotion|inhaler|injections?|drops|patch|spray|daily|twice|nightly|p\.?r\.?n|p\.o|"
    r"[btq]\.?i\.?d|as needed)\b)"
)
_TAKEN = compile_pattern(
    r"(?i)\b(?:tak(?:e[sn]?|ing)|took|us(?:e[sd]?|ing)|tr(?:y|ied|ying)|appl(?:y|ied|ying)|"
    r"(?:am|is|was|are|been|['\u2019][ms]|currently|still) on|stop(?:ped)?|start(?:ed)?|continued?|"
    rf"discontinued?|treated with)(?: some| my| the| an?| your)? \K{_NAME}"
    r"(?!['\u2019]s| (?:to|home|with me|out|back)\b)"
)
_DOSE = regex.compile(r",? \d| (?:daily|twice|nightly|as needed)")
_VOCATIVE = regex.compile(r"(?<=\p{Ll}, )\p{Lu}\p{Ll}++[.!?;:]")
_LISTING = regex.compile(r",? (?:and |or )|, |/")
_EPONYM = compile_pattern(rf"\b({LETTER}++)(?:[-\u2013]{LETTER}++){{0,2}}(['\u2019]s?)?(?= ?(\w*))")
_ONLY_EPONYMS = word_set(
    "syndrome palsy lymphoma sarcoma thyroiditis maneuver manoeuvre phenomenon reflex contracture "
    "neuroma esophagus oesophagus aphasia encephalopathy ataxia chorea fundoplication coma criteria"
)
_OFTEN_EPONYMS = word_set(
    "disease virus sign test score scores scale procedure repair fracture cyst tube drain splint "
    "catheter monitor tendon stain smear"
)
_ARTICLE = compile_pattern(r"(?i)(?<=\b(?:an?|the|left|right|(positive|negative|status post)) )")
_DIAGNOSED = compile_pattern(r"(?i)(?<=\b(?:s?he ha[sd]|history of|diagnosed with|died of) )")
_OBJECT = compile_pattern(r" \w+ (?:posi|nega|result|for\b|the\b|h[ie][smr]\b|it\b|a\b)")
_PHARMACY = compile_pattern(r"(?i)\b(?:medic(?:at|in)|meds|allerg|prescri|pills?|drugs?).*+\n?.*+")
_SUFFERS = compile_pattern(
    r"(?i)(?<=^|[:,.] +|\b(?:ha[sd]|have|with|of|for|from|and|or|my|his|her) )"
)


@dataclass(slots=True)
class Word:
    """A word of a text, the evidence about it, and what it is decided to be."""

    start: int
    end: int
    text: str
    sort: WordClass
    capital: bool = False
    """It has a capital that opening a sentence does not explain."""
    hinted: bool = False
    """It stands where a name often does, as after "my son"."""
    exempt: bool = False
    """Its sentence makes it a drug, a diagnosis or a key."""
    dosed: bool = False
    """It stands where a drug often does, as after "takes"."""
    near_drugs: bool = False
    """Its line, or the one before, speaks of medicines."""
    person: float = 0.0
    place: float = 0.0
    organisation: float = 0.0
    number: float = 0.0
    other: float = 0.0
    kind: Kind | None = None
    confidence: float = 1.0

    @property
    def entity(self) -> float:
        """The model's probability that it is the name of something that identifies."""
        return min(1.0, self.person + self.place + self.organisation)


def _classify(word: str) -> WordClass:
    """A key such as firstName is as common as its parts."""
    sort = classify(regex.sub(r"\p{Cf}", "", word) if not word.isascii() else word)
    if sort is WordClass.UNKNOWN and word[0].islower() and len(parts := _HUMP.split(word)) > 1:
        plain = all(classify(part) not in (WordClass.NAME, WordClass.UNKNOWN) for part in parts)
        return WordClass.COMMON if plain else sort
    return sort


def read_words(text: str) -> list[Word]:
    """Split a text, and weigh all the evidence that needs no model."""
    words = [Word(m.start(1), m.end(1), m[1], _classify(m[1])) for m in _WORD.finditer(text)]
    starts = [word.start for word in words]

    def within(pattern: regex.Pattern[str]) -> Iterator[Word]:
        for match in pattern.finditer(text):
            yield from words[bisect_left(starts, match.start()) : bisect_left(starts, match.end())]

    for word in words:
        if word.text[0].isupper():
            word.capital = not word.text.isupper() and not _OPENING.match(text, word.start)
            word.capital |= (
                word.text.isupper() and len(word.text) > 5 and word.sort is WordClass.UNKNOWN
            )
        if word.sort not in (WordClass.GRAMMAR, WordClass.NUMBER):
            word.exempt = _is_eponym(text, word)
    for word in within(_DRUG):
        word.dosed = True
        # After "allergic to" it is surely a drug. Before a dose it may be who gets it.
        word.exempt |= word.sort is WordClass.UNKNOWN and not _DOSE.match(text, word.end)
    for word in within(_TAKEN):
        word.dosed = True
    for word in within(_PHARMACY):
        word.near_drugs = True
    _mark_drugs(text, words)
    for word in within(_VOCATIVE):
        word.hinted = not (word.dosed or word.near_drugs)
    for word in within(_KEY):
        word.exempt |= word.sort is not WordClass.NAME and not word.text.istitle()
    for word in within(_HINTED):
        word.hinted = True
    for pattern, kind in ((_PLACED, Kind.PLACE), (_DECLARED, Kind.NAME)):
        for word in within(pattern):
            if _can_be_declared(word):
                word.kind, word.exempt = kind, False
    return words


def _mark_drugs(text: str, words: list[Word]) -> None:
    """What is listed with a drug is probably one, and surely if it is spelled like one."""
    drugs = load_lexicon().drugs
    for order in (words, words[::-1]):
        last = None
        for word in order:
            if word.text.lower() in ("and", "or"):
                continue
            if last and word.sort is not WordClass.GRAMMAR:
                gap = text[min(last.end, word.end) : max(last.start, word.start)]
                word.dosed |= bool(_LISTING.fullmatch(gap))
            listed = word.text.lower() in drugs and word.sort is not WordClass.COMMON
            if word.dosed:
                word.exempt |= listed or (
                    word.sort is WordClass.UNKNOWN and looks_like_drug(word.text)
                )
            drug = listed and word.sort is WordClass.MEDICAL
            last = word if drug or (word.dosed and (word.exempt or word.capital)) else None


def _can_be_declared(word: Word) -> bool:
    """Not "my name is spelled", "the dr. said" or "surname: unknown"."""
    if word.text.lower() in ("unknown", "none", "null", "string", "said", "mr", "mrs", "ms", "dr"):
        return False
    if word.sort is WordClass.GRAMMAR:
        short = word.text.istitle() and len(word.text) <= 2
        return short and word.text not in ("I", "It", "If", "We", "My")
    if word.sort is WordClass.MEDICAL:
        return word.text.istitle()
    return (
        word.sort is not WordClass.COMMON or word.text[0].isupper() or frequency(word.text) < 1e-6
    )


def _is_eponym(text: str, word: Word) -> bool:
    """Whether a name is that of a disease or a method, as in "Wilson's disease"."""
    match = _EPONYM.match(text, word.start)
    if not match or (word.sort is WordClass.COMMON and word.text.islower()):
        return False
    lists, name, possessive, noun = load_lexicon(), fold_token(match[1]), match[2], match[3].lower()
    nouns, thing = lists.eponyms.get(name, set()), _ARTICLE.match(text, word.start)
    if noun in _ONLY_EPONYMS or (thing and thing[1]) or (possessive and noun == "sign"):
        return True
    if noun in _OFTEN_EPONYMS:  # but "Mary's test" and "did Okafor test positive" are of people
        return noun in nouns or bool(thing) or not (possessive or _OBJECT.match(text, match.end()))
    if nouns and noun and classify(noun) is WordClass.MEDICAL:
        return noun in nouns or (not possessive and noun.endswith("itis"))
    alone = (not noun or classify(noun) is WordClass.GRAMMAR) and _SUFFERS.match(text, word.start)
    diseased = not nouns.isdisjoint(("disease", "syndrome", "lymphoma"))
    if diseased and alone and _DIAGNOSED.match(text, word.start):
        return True
    return diseased and bool(possessive) and bool(alone or name not in lists.english_names)


def split_sentences(text: str) -> list[int]:
    """Find where each sentence ends."""
    return [*(match.end() for match in _SENTENCE_END.finditer(text.rstrip())), len(text)]

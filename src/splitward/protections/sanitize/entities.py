"""Decide which words are names, places and addresses, from the lists and a model together.

The lists set how sure of a word the model has to be: little for a rare name, much for "will".
"""

from collections.abc import Sequence
from itertools import pairwise

import regex

from splitward.protections.sanitize.addresses import find_addresses
from splitward.protections.sanitize.lexicon import (
    PARTICLES,
    WordClass,
    classify,
    frequency,
    load_lexicon,
    looks_like_drug,
    word_set,
)
from splitward.protections.sanitize.options import Detection, Kind, fold_token
from splitward.protections.sanitize.phrases import KIN
from splitward.protections.sanitize.words import DETERMINED, Word

# The probability that a word needs: as it stands, and with a capital or a hint.
_NEEDED = {
    WordClass.NAME: (0.002, 0.0),
    WordClass.UNKNOWN: (0.05, 0.003),
    WordClass.EITHER: (0.2, 0.01),
    WordClass.COMMON: (0.8, 0.45),
    WordClass.GRAMMAR: (0.98, 0.5),
}
_SUSPECT = 0.05
_ADDRESSED = regex.compile(r", (?:your?|please|can|could|we|I|this)\b")
_NEVER_NAME = regex.compile(
    rf"(?i){KIN}|mommy|daddy|granny|mama|papa|doctor|nurse|patient|sir|madam|name|age|dob|mrn|"
    r"ssn|pt|diff|mrs?|ms|dr|miss|señora?|earth|god|mister|gravida|para|"
    r"(?:mon|tues|wednes|thurs|fri|satur|sun)days"
)
_AT_A_PLACE = regex.compile(r"(?i)(?<=\b(?:at|in|from|near|the|works? for) )")
_INITIAL = regex.compile(r"(?<= )\p{Lu}\.")
_AGE_BESIDE = regex.compile(r"(?:, | \()(1[01]\d|[1-9]\d)(?=[,.)](?!\d)|$)")
_INSTITUTIONS = word_set(
    "hospital clinic center centre hospice infirmary pharmacy university college school academy "
    "bank inc llc ltd corp corporation company group"
)
# Diagnoses, headings and wards that the lists or the model take for people.
_CLINICAL = word_set(
    "ADHD AFIB ALS BPH CABG CAD CHF CKD COPD CVA DM DVT ED ENT ER GERD GI GU HEENT HIV HLD HPI HTN "
    "ICU INTEGUMENTARY MI NKDA OSA PE PMH PTSD RA ROS TIA URI UTI"
)


def _is_acronym(word: Word) -> bool:
    if word.text.removesuffix("s").isupper():
        return word.sort in (WordClass.UNKNOWN, WordClass.NAME) and len(word.text) <= 6
    return word.sort is WordClass.UNKNOWN and len(word.text) <= 3 and not word.text.istitle()


def _is_entity(text: str, word: Word) -> bool:
    """Whether the evidence is enough for a word of its class."""
    if word.sort is WordClass.SCRIPT:
        return True
    if word.exempt or len(word.text) == 1:
        return False
    if word.sort is WordClass.NUMBER:  # as in maria92
        letters = word.text.rstrip("0123456789")
        return len(letters) > 3 and classify(letters) is WordClass.NAME
    if word.sort is WordClass.MEDICAL:  # The list of drugs has brands that are names too.
        return word.hinted and word.text.istitle() and word.person > 0.6
    if word.other > 0.5 and word.person < 0.02 and frequency(word.text):
        return False  # a nationality, a language or a feast
    if _NEVER_NAME.fullmatch(word.text) or word.text.lower() in _INSTITUTIONS:
        return False
    if word.text in _CLINICAL and not (word.hinted or text.isupper()):
        return False
    listed = word.sort is WordClass.NAME
    if _is_acronym(word):
        return (
            word.person > (0.03 if word.hinted or listed else 0.5)
            or word.place > 0.8
            or (listed and word.entity > 0.5 and len(word.text) > 3)
        )
    lists, folded = load_lexicon(), fold_token(word.text)
    if folded in lists.eponyms and (listed or word.sort is WordClass.UNKNOWN) and not word.hinted:
        if folded in lists.given_names or frequency(folded) > 1e-5:
            return word.entity > 0.05
        if lists.eponyms[folded] & {"disease", "lymphoma"}:  # "Alzheimer" is seldom a patient.
            return word.person > 0.98
        return word.entity > (0.05 if folded in lists.english_names else 0.7)
    if word.sort is WordClass.EITHER and folded in lists.drugs and folded not in lists.words:
        return word.person > (0.3 if word.hinted else 0.99 if word.near_drugs else 0.9)
    if word.dosed and not word.hinted:
        return max(word.person, word.place) > (
            0.8 if not listed else 0.3 if word.near_drugs else 0.03
        )
    if word.sort is WordClass.UNKNOWN and not word.hinted:
        if looks_like_drug(word.text):
            return word.person > 0.6 or word.place > 0.8
        if word.near_drugs:  # The model takes brands for companies.
            return word.person + word.place > 0.1
        if word.text.islower() and not text.islower():  # Who uses capitals gives them to names.
            return word.person + word.place > 0.3
        if DETERMINED.match(text, word.start):
            return word.entity > 0.5
    if word.hinted and word.text.istitle() and (listed or word.sort is WordClass.UNKNOWN):
        return True
    if folded in lists.given_names and word.text.istitle() and frequency(folded) < 1e-4:
        addressed = _ADDRESSED.match(text, word.end) or word.capital or word.hinted
        if addressed and not DETERMINED.match(text, word.start):
            return True
    marked = word.capital or (word.hinted and (word.text[0].isupper() or word.person > 0.01))
    marked |= listed and len(word.text) > 4
    needed = _NEEDED[word.sort][marked]
    if listed or word.sort is WordClass.UNKNOWN or (word.sort is WordClass.EITHER and word.capital):
        return word.entity >= needed
    # "Nice." is more often a remark than a town.
    opens = word.text.istitle() and not word.capital and frequency(folded) > 1e-4
    town = word.place >= 0.9 and word.sort is not WordClass.GRAMMAR and not opens
    return word.person >= needed or town


def _continues(word: Word, neighbour: Word, beyond: Word | None) -> bool:
    """Whether a word is more of the name that it touches."""
    folded = word.text.lower()
    if _NEVER_NAME.fullmatch(folded):  # Not "Aunt Julia", but "Julia Child".
        return word.start > neighbour.start and word.capital and word.person > 0.5
    if neighbour.kind not in (Kind.NAME, Kind.PLACE, Kind.ORGANISATION):
        return False
    between = beyond is not None and beyond.kind is not None
    if len(folded) == 1 and between and (folded not in "ai" or word.entity > 0.02):
        return True
    if (
        len(neighbour.text) == 1
        and neighbour.text.lower() != neighbour.text.upper()  # an initial
        and word.start > neighbour.start
        and word.sort is not WordClass.GRAMMAR
    ):
        if neighbour.text.isupper() and word.text.islower() and word.sort is WordClass.COMMON:
            return False
        return word.capital or word.entity > 0.02 or frequency(folded) < 1e-5
    if neighbour.kind is not Kind.NAME:
        own = word.place if neighbour.kind is Kind.PLACE else word.organisation
        return (
            not word.exempt and own > 0.5 and (word.sort is not WordClass.GRAMMAR or word.capital)
        )
    if len(folded) == 1:
        return word.person > 0.3 or folded not in "aiwxu" or (between and word.text.isupper())
    if folded in PARTICLES:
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
                initial = order is words and _INITIAL.match(text, word.start)
                if (initial and known.text.istitle()) or _continues(word, known, beyond):
                    word.kind, word.confidence = known.kind, known.confidence


def _mark_institutions(text: str, words: Sequence[Word]) -> None:
    """Mark the names that are made of everyday words, as "Mercy General Hospital" is."""
    for index in range(len(words) - 1, 0, -1):
        last = words[index]
        if last.text.lower() in _INSTITUTIONS and max(last.organisation, last.place) > 0.5:
            before = words[max(0, index - 6) : index + 1]
            for after, word in pairwise(reversed(before)):
                if (
                    word.entity < 0.5
                    or (word.text.islower() and not text.islower())
                    or word.sort is WordClass.GRAMMAR
                    or not _touch(text, word, after)
                ):
                    break
                word.kind = after.kind = Kind.ORGANISATION


def _correct_kind(text: str, span: Detection) -> Detection:
    """The model takes many unfamiliar people for firms or towns, which need a preposition."""
    if span.kind not in (Kind.ORGANISATION, Kind.PLACE) or _AT_A_PLACE.match(text, span.start):
        return span
    parts = regex.findall(r"\w{2,}", text[span.start : span.end])
    everyday = any(
        classify(part) is WordClass.COMMON or part.lower() in _INSTITUTIONS for part in parts
    )
    town = span.kind is Kind.PLACE and not any(
        part.lower() in load_lexicon().given_names for part in parts
    )
    return span if everyday or town else span._replace(kind=Kind.NAME)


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
    for last, word in zip([None, *words], words, strict=False):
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
    spans = [_correct_kind(text, span) for span in spans]
    ages = (_AGE_BESIDE.match(text, span.end) for span in spans if span.kind is Kind.NAME)
    spans += [Detection(age.start(1), age.end(1), Kind.AGE, 0.9) for age in ages if age]
    return [
        *(Detection(*place, Kind.ADDRESS, 0.9) for place in find_addresses(text, words)),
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

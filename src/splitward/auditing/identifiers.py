"""Find the numbers, addresses and names in a text, and tell whether a guess holds them whole.

This is deliberately no protection's detector: judging a protection by its own detector would hide
exactly what it misses. Beside shapes and capitals it goes by what that detector does not know:
public lists of names (Faker), how rare a word is (wordfreq), and the user's list. In doubt, a span
counts.
"""

import importlib
import math
import pkgutil
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import faker.providers.person as people
import regex
import wordfreq
from ahocorasick_rs import AhoCorasick

from splitward.report.format import Kind

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
"""Scripts in which a word may touch its neighbour, for use inside a character class."""
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED}]]"
WORD = regex.compile(rf"{_LETTER}+(?:['\u2019]{_LETTER}+)*", regex.V1)
TELLS_LANGUAGE = 500
"""Records from the start of a file that are enough to tell its languages by."""
_LEAST_COVER = 0.1
"""A language is one of the file's if its everyday words add this share to the words explained."""
_EVERYDAY = 1e-4
"""Rarer words do not count, or a list of Polish names would make Polish names ordinary words."""


def fold(text: str) -> str:
    """Drop the differences of case, width and spacing that a reader would not notice."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def script_of(text: str) -> str:
    """The script of the first letter, as Unicode's names have it: LATIN, CJK, ARABIC."""
    return unicodedata.name(next(filter(str.isalpha, text), " "), "UNKNOWN").split()[0]


def languages_of(texts: Iterable[str]) -> tuple[str, ...]:
    """English, and each other language that is needed to explain the words of `texts`."""
    words = Counter(fold(word) for text in texts for word in WORD.findall(text))
    least, chosen = max(1, _LEAST_COVER * words.total()), ["en"]
    while True:
        known = _frequencies(chosen[-1])
        words = Counter({word: count for word, count in words.items() if word not in known})
        if words.total() < least:
            return tuple(chosen)
        covers = {
            language: sum(n for word, n in words.items() if frequencies.get(word, 0) > _EVERYDAY)
            for language in sorted(wordfreq.available_languages("small"))
            if (frequencies := _frequencies(language))
        }
        best = max(covers, key=covers.__getitem__)
        if covers[best] < least:
            return tuple(chosen)
        chosen.append(best)


def zipf(word: str, languages: Iterable[str]) -> float:
    """log10 of a folded word's uses in a billion words of public text, or 0 below a thousand."""
    word = word.replace("\u2019", "'")
    frequency = max(_frequencies(language).get(word, 0.0) for language in languages)
    return 9 + math.log10(frequency) if frequency else 0.0


def _frequencies(language: str) -> Mapping[str, float]:
    found: Mapping[str, float] = wordfreq.get_frequency_dict(language, "small")
    return found


@dataclass(frozen=True)
class Names:
    """Folded names of one word."""

    given: frozenset[str]
    family: frozenset[str]

    def __contains__(self, word: str) -> bool:
        return word in self.given or word in self.family


@cache
def names(*locales: str) -> Names:
    """The names of these of Faker's locales, or of all."""
    providers = [
        importlib.import_module(f"{people.__name__}.{locale}").Provider
        for locale in locales or (module.name for module in pkgutil.iter_modules(people.__path__))
    ]

    def listed(word: str) -> frozenset[str]:
        # Locales keep their lists under many attributes, such as `last_romanized_names`.
        keys = ((each, key) for each in providers for key in dir(each) if "_name" in key)
        lists = (getattr(each, key) for each, key in keys if word in key)
        every = (name for each in lists if isinstance(each, Collection) for name in each)
        return frozenset(
            fold(name) for name in every if isinstance(name, str) and " " not in name and name
        )

    return Names(listed("first_"), listed("last_"))


_CAPITALISED = r"\p{Lu}[\p{Ll}\p{M}]+(?:['\u2019-]?\p{Lu}[\p{Ll}\p{M}]+)*"
_CALENDAR = (
    r"(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)days?|January|February|March|July|September|"
    # The other months are first names too.
    r"October|November|December|(?<=(?:\b(?:[Ii]n|since|until)|\d) )(?:April|May|June|August)|"
    r"(?:April|May|June|August)(?= \d))\b"
)
_NAME = rf"(?!{_CALENDAR})(?:\p{{Lu}}['\u2019])?{_CAPITALISED}"
_TITLE = r"(?:Dr|Mr|Mrs|Ms|Mx|Prof|St|Sr|Sra|Mme)\."
_UNSPACED = r"[\p{Han}\p{Katakana}\p{Hangul}ー]"
_SHAPES: dict[Kind, list[str]] = {
    "online": [
        r"[A-Za-z0-9][A-Za-z0-9._%+-]{0,63}@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+",
        r"(?:https?://|www\.)[!-~]*[A-Za-z0-9/]",
        r"(?<!\w)@[A-Za-z]\w{2,}",
    ],
    "street": [
        rf"\b\d{{1,5}}[A-Za-z]?(?: {_NAME}){{2,4}}",
        r"\p{Han}{2,6}[路街巷道町]\d{1,5}[号號番]",
    ],
    "number": [
        # Three digits or more in any script, with their separators and attached letters.
        r"(?<![A-Za-z\d])(?:[A-Z]{1,5}-?)?\d(?:[-./,:]?\d){2,}[A-Z]{0,3}",
        r"\d{3,}",
        r"[\u3007零一二三四五六七八九]{3,}",
    ],
    "name": [
        # In scripts with capitals: a run of such words, or one inside a sentence.
        rf"(?<=\b{_TITLE} ?){_NAME}(?: {_NAME})*",
        rf"\b{_NAME}(?: (?!{_TITLE}){_NAME})+",
        rf"(?<=[\p{{Ll}}\p{{Lo}},] |\p{{Han}})(?!{_TITLE}){_NAME}",
        # In scripts without them: by a title, an introduction or a joining dot.
        rf"{_UNSPACED}{{1,4}}(?:[·・•]{_UNSPACED}{{1,4}})+",
        rf"{_UNSPACED}{{1,3}}(?=先生|女士|小姐|医生|醫生|教授|さん|様|씨|님)",
        rf"(?<=我叫|名叫|姓名[:是为]? ?|名字[是叫]){_UNSPACED}{{2,3}}",
        r"(?<=(?:السيد|السيدة|الدكتور|الدكتورة|اسمي|श्री|श्रीमती|डॉ\.) )[\p{L}\p{M}]{2,}",
    ],
}
_PATTERN = regex.compile("|".join(f"(?P<{k}>{'|'.join(each)})" for k, each in _SHAPES.items()))
_UNSPACED_RUN = regex.compile(rf"[{UNSPACED}]{{3,}}")
_PIECE = regex.compile(r"[^ '\u2019]+")
_OPENS_SENTENCE = regex.compile(rf"(?<=^ ?|\n|(?<!\b{_TITLE} ?)(?<=[.!?] ))")
_IS_CALENDAR = regex.compile(_CALENDAR)
_COMMONPLACE = regex.compile(r"\d{3}|(?:19|20)\d\d|april|may|june|august")
_WORD_AROUND = regex.compile(rf"(?<=({_LETTER}{{0,30}})){_LETTER}*", regex.V1)

_LONG_NUMBER = 6
_SHORT_WORD = 4
"""A word of this many letters or fewer turns up inside others by chance."""
# A listed name is taken for an ordinary word from these frequencies up, on the Zipf scale. The
# short American lists hold few ordinary words, and all countries' together hold many.
_COMMON_GIVEN, _COMMON_FAMILY, _COMMON_ANYWHERE = 5.4, 5.0, 4.0
_FUNCTION_WORD = 6.0


class Mention(NamedTuple):
    """Where a text has an identifier, and of which kind."""

    start: int
    end: int
    kind: Kind


class Identifier(NamedTuple):
    """An identifier's kind and its text."""

    kind: Kind
    text: str
    """Folded."""


@dataclass(frozen=True)
class Finder:
    """Finds the identifiers in one file's texts."""

    languages: tuple[str, ...] = ("en",)
    listed: tuple[str, ...] = ()
    """Folded entries that the user says are identifiers."""
    harmless: frozenset[str] = frozenset()
    """Folded entries that the user says are none."""

    def find(self, text: str) -> set[Identifier]:
        """Find the identifiers in a text. A name counts by word, since half can be enough."""
        text = normalise(text)
        found = {Identifier(kind, fold(text[start:end])) for start, end, kind in self.spans(text)}
        return found | {Identifier("listed", entry) for entry in self._listed.within(text)}

    def spans(self, text: str) -> list[Mention]:
        """Find where all but the listed ones are, in a text that has been through `normalise`."""
        shaped = [span for span in _by_shape(text) if not self._is_unmarked(text, span)]
        # The words of a street address may be names too, but for the last, as in "Elm Crescent".
        taken = {
            at
            for start, end, kind in shaped
            for at in range(
                max(start, text.rfind(" ", start, end)) if kind == "street" else start, end
            )
        }
        others = (*self._by_word(text), *_by_family_name(text))
        spans = (*shaped, *(span for span in others if span.start not in taken))
        return [span for span in spans if fold(text[span.start : span.end]) not in self.harmless]

    def is_commonplace(self, identifier: str) -> bool:
        """Whether other records may well hold it by chance: "2019", "120", or "may" as a verb."""
        if _COMMONPLACE.fullmatch(identifier):
            return True
        everyday = zipf(identifier, self.languages) >= _COMMON_ANYWHERE
        return everyday and identifier not in names() and identifier not in self.listed

    def is_ordinary(self, word: str) -> bool:
        """Whether a folded word is known to be no identifier, whatever it has inside it."""
        known = zipf(word, self.languages) and word not in names()
        return word in self.harmless or bool(known)

    @cached_property
    def _listed(self) -> "Sought":
        return Sought(self.listed)

    def _is_unmarked(self, text: str, span: Mention) -> bool:
        """Whether a word has its capital for another reason, as in "Can Maria come?"."""
        word = text[span.start : span.end]
        return (
            span.kind == "name"
            and word[0].isupper()
            and (
                bool(_OPENS_SENTENCE.match(text, span.start))
                or zipf(fold(word), self.languages) > _FUNCTION_WORD
            )
        )

    def _by_word(self, text: str) -> Iterator[Mention]:
        """A word that may be a name is one if it has a capital, or a listed name beside it."""
        doubtful = [
            word._replace(start=match.start() + word.start, end=match.start() + word.end)
            for match in WORD.finditer(text)
            if (word := _weigh_word(match[0], self.languages))
        ]
        for index, (start, end, listed, rare) in enumerate(doubtful):
            paired = any(
                (listed or other.listed)
                and text[min(end, other.end) : max(start, other.start)] in (" ", "_", ", ")
                and (listed or rare or other.start < start)  # A family name follows a given one.
                for other in doubtful[max(0, index - 1) : index + 2]
            )
            # An acronym, or a rare word that opens a sentence, is as often a drug.
            plain = text[start:end].isupper() or _OPENS_SENTENCE.match(text, start)
            capital = text[start].isupper()
            if paired or (capital and (listed or not plain)):
                yield Mention(start, end, "name")
            elif listed or rare or capital:
                yield Mention(start, end, "rare")


def normalise(text: str) -> str:
    """Return the text in NFKC, the form that `Finder.spans` reads."""
    return unicodedata.normalize("NFKC", text)


def _by_shape(text: str) -> Iterator[Mention]:
    for match in _PATTERN.finditer(text):
        kind = next(kind for kind in _SHAPES if match[kind])
        if kind == "name":
            at = match.start()
            for word in match[0].split(" "):
                yield Mention(at, at + len(word), kind)
                at += len(word) + 1
        elif kind == "number" and sum(map(str.isnumeric, match[0])) >= _LONG_NUMBER:
            yield Mention(match.start(), match.end(), "code")
        else:
            yield Mention(match.start(), match.end(), kind)


class _Doubtful(NamedTuple):
    """A word that may be a name: listed as one, rare, or at least uncommon."""

    start: int
    end: int
    listed: bool
    rare: bool


@lru_cache(maxsize=2**16)
def _weigh_word(word: str, languages: tuple[str, ...]) -> _Doubtful | None:
    """Its place is that of the word without any 's or l'."""
    start, end = 0, len(word)
    if word.endswith(("'s", "\u2019s")) or not zipf(fold(word), languages):
        start, end = max(
            (piece.span() for piece in _PIECE.finditer(word)), key=lambda at: at[1] - at[0]
        )
    core = word[start:end]
    folded, american = fold(core), names("en_US")
    frequency = zipf(folded, languages)
    listed = len(folded) > 2 and (
        (folded in american.given and frequency < _COMMON_GIVEN)
        or (folded in american.family and frequency < _COMMON_FAMILY)
        or (folded in names() and (frequency < _COMMON_ANYWHERE or core.lower() == core.upper()))
    )
    uncommon = frequency < _COMMON_ANYWHERE and len(folded) >= _SHORT_WORD
    if (listed or uncommon) and not _IS_CALENDAR.match(core):
        return _Doubtful(start, end, listed, uncommon and not frequency)
    return None


def _by_family_name(text: str) -> Iterator[Mention]:
    """Chinese, Japanese and Korean: a listed family name, then a listed given name."""
    for run in _UNSPACED_RUN.finditer(text):
        known = names()
        for at in range(run.start() + 1, run.end() - 1):
            if text[at : at + 2] in known.given:
                starts = range(max(run.start(), at - 2), at)
                family = next((start for start in starts if text[start:at] in known.family), None)
                if family is not None:
                    yield Mention(family, at + 2, "name")


class Sought:
    """Folded identifiers, all looked for in one pass over a text."""

    def __init__(
        self, identifiers: Iterable[str], is_ordinary: Callable[[str], bool] = lambda word: False
    ) -> None:
        """An identifier is not found inside a word that `is_ordinary`, as "Soren" in "soreness"."""
        self._is_ordinary = is_ordinary
        self._identifiers: Sequence[str] = sorted(set(identifiers) - {""})
        self._automaton = AhoCorasick(self._identifiers)

    def within(self, text: str) -> set[str]:
        """Those that it holds whole: not inside a longer number or, if short, a longer word."""
        if not self._identifiers:
            return set()
        text, found = fold(text), set()
        for index, start, end in self._automaton.find_matches_as_indexes(text, overlapping=True):
            identifier = self._identifiers[index]
            short = len(identifier) <= _SHORT_WORD
            if (around := _WORD_AROUND.match(text, start)) and around.end() >= end:
                word = around[1] + around[0]
                if word != identifier and self._is_ordinary(word):
                    continue
            edges = (identifier[0], text[start - 1 : start]), (identifier[-1], text[end : end + 1])
            if not any(
                (inner + outer).isdigit() or (short and WORD.fullmatch(inner + outer))
                for inner, outer in edges
                if outer
            ):
                found.add(identifier)
        return found

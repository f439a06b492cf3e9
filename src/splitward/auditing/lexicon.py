"""What is public about a word: how common it is (wordfreq), and whether people bear it (Faker)."""

import importlib
import math
import pkgutil
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import faker.providers.person as people
import regex
import wordfreq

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

"""Tell the passages that are not in English, which the lists and the default model cannot read."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Collection
from functools import cache

import regex
import wordfreq

from splitward.errors import InputError
from splitward.protections.sanitize.lexicon import GRAMMAR, WordClass, classify, is_common
from splitward.protections.sanitize.options import LETTER, UNSPACED

log = logging.getLogger(__name__)

_WORDS = regex.compile(rf"(?V1){LETTER}{{2,}}|[{UNSPACED}]")
_LEAST_WORDS = 5
_LONGEST_NAME = 7
"""In words, where each Chinese character is one. Fewer in another script may be just a name."""
_MOST_FOREIGN = 0.1
_LEAST_REFUSED = 100
"""Characters. Less may be one address, or one prompt."""
_LATIN = "ca cs da de es fi fil fr hu id is it lt lv ms nb nl pl pt ro sh sk sl sv tr vi"


@cache
def _grammar_of(language: str) -> frozenset[str]:
    """Its most frequent words."""
    return frozenset(wordfreq.top_n_list(language, 150, "small")) - GRAMMAR


def tell_language(text: str) -> str | None:
    """Name a text's language, or its script. None for English, and for too little to tell by."""
    words = _WORDS.findall(text.lower())
    other = [word for word in words if classify(word) is WordClass.SCRIPT]
    if len(other) > max(_LONGEST_NAME, len(words) / 2):
        return f"{unicodedata.name(other[0][0], 'another').split()[0]} script"
    # Names and addresses are foreign in any language, and mostly have capitals or numbers.
    words = [word for word in _WORDS.findall(text) if word.islower() or text.isupper()]
    words = [word.lower() for word in words]
    if len(words) < _LEAST_WORDS or sum(map(is_common, words)) > 0.6 * len(words):
        return None
    hits = {language: len(_grammar_of(language).intersection(words)) for language in _LATIN.split()}
    best = max(hits, key=hits.__getitem__)
    english = len(GRAMMAR.intersection(words))
    return f"language {best!r}" if hits[best] > max(1, english, len(set(words)) / 8) else None


def find_foreign(texts: Collection[str], *, allowed: bool) -> set[str]:
    """Find the texts in other languages, and refuse more than a few unless they are `allowed`."""
    foreign = {text: language for text in texts if (language := tell_language(text))}
    if foreign and not allowed:
        language = Counter(foreign.values()).most_common(1)[0][0]
        share = sum(map(len, foreign)) / sum(map(len, texts))
        if share > _MOST_FOREIGN and sum(map(len, foreign)) > _LEAST_REFUSED:
            raise InputError(
                f"{share:.0%} of this text is not in English ({language}, it seems), and the "
                "default detector would miss names in it. Give a model for that language with the "
                "option ner=MODEL, or your own list with names=cues,terms=FILE, or accept the "
                "misses with any_language=true"
            )
        log.warning(
            "%d passages are not in English (%s), so every unknown word in them is replaced",
            len(foreign),
            language,
        )
    return set(foreign)

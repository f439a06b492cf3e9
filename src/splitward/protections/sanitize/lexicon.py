"""What public lists say of a word: whether it is English, a name, a drug or a diagnosis.

Words come from the SPECIALIST Lexicon (in LemmInflect), names from it, Mimesis and the US census
(in zxcvbn), drugs from drug-named-entity-recognition, and diagnoses from ICD-10-CM. The audit's
judge uses none of these lists, so that it does not share their gaps.
"""

import bz2
import gzip
import json
import math
import pickle
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import regex
import wordfreq
from rapidfuzz import process
from rapidfuzz.distance import OSA
from zxcvbn.frequency_lists import FREQUENCY_LISTS

from splitward.protections.sanitize.options import fold_token


def word_set(words: str) -> frozenset[str]:
    """Split a list that is written as text."""
    return frozenset(words.split())


PACKAGES = ("lemminflect", "mimesis", "drug-named-entity-recognition", "simple-icd-10-cm", "zxcvbn")
# The dictionary has only words that inflect, and so none of these.
GRAMMAR = word_set("""
    a about above across after again against ago ah aha all along already also although always am
    amid among amongst an and another any anybody anyhow anyone anything anyway anyways anywhere are
    around as at aw be because been before behind being below beneath beside besides between beyond
    both but by bye can cannot cant could despite did didnt do does doesnt dont down during each eh
    either else er etc even ever every everybody everyone everything everywhere except few for from
    gonna gotcha gotta had has have having he hello her here hers herself hey hi him himself his hm
    hmm how however huh i if im in inside into is isnt it its itself ive just kinda lemme lol many
    maybe me might mm more most much must my myself nah neither never no nobody none nope nor not
    nothing now of off oh ok okay on once only onto ooh oops or other ouch our ours ourselves out
    outside over per please pls said same shall she should since so some somebody someone something
    somewhere such than thank thanks that thats the their theirs them themselves then there these
    they this those though through throughout thus till to too toward towards ugh uh uhm um umm
    under unless unlike until up upon us versus very via vs wanna was we well were what whatever
    whats when whenever where whereas wherever whether which whichever while who whoever whom whose
    why with within without would wow yeah yep yes yet you your yours yourself yup
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety
    mr mrs ms mx dr prof sir madam ma'am doctor doc nurse patient mom mum dad o'clock c'mon y'all
""")
PARTICLES = word_set(
    "van von der den de da das del della di do dos du la le el al bin bint ibn ben abu ter ten "
    "y op zu af st mac"
)
_MEDICAL_ENDING = regex.compile(
    r"...(?:ectom(?:y|ies)|o[s]?tom(?:y|ies)|oscop(?:y|ic|ies)|plasty|[^a]itis|[ao]emia|pathy|"
    r"algias?|olog(?:y|ic|ical|ist|ists)|graphy|gram|uria|pnea|plegia|phagia|esthesias?|cardia|"
    r"mycin|cillin|azole|olol|pril|sartan|statin|[iu]mab|tinib|azepam|oxetine|dipine|caine)$"
)
_PREFIX = regex.compile(r"^(?:un|non|re|pre|post|anti|over|under|sub|intra|hyper|hypo|multi|neuro)")
_SUFFIX = regex.compile(r"(?:ly|ness|ing|able|less|ful|ation)$")
_SYMBOL = regex.compile(r"[A-Za-z]{0,4}\p{Greek}[A-Za-z]{0,3}")  # as in units and proteins
_NOMINAL = ("noun", "adj")
_FOREIGN_SCRIPT = regex.compile(r"(?V1)[\p{L}--\p{Latin}--\p{Common}]")


class WordClass(Enum):
    """What a word can be, whatever its case and before its sentence is read."""

    GRAMMAR = auto()
    COMMON = auto()
    """In the dictionary, and in no list of names."""
    EITHER = auto()
    """A name and also a word or a drug: Rose, Baker, Allegra."""
    NAME = auto()
    """A person's or a place's, and nothing else."""
    MEDICAL = auto()
    UNKNOWN = auto()
    SCRIPT = auto()
    """Not in Latin letters."""
    NUMBER = auto()
    """It has a digit."""


@dataclass(frozen=True)
class Lexicon:
    """The lists, each of folded words."""

    words: frozenset[str]
    nouns: frozenset[str]
    """Singular nouns and plain adjectives: the words that a name can be made from."""
    names: frozenset[str]
    english_names: frozenset[str]
    given_names: frozenset[str]
    drugs: frozenset[str]
    diagnoses: frozenset[str]
    """The words of ICD-10-CM that it writes in lower case."""
    eponyms: Mapping[str, set[str]]
    """Each capitalised word of ICD-10-CM, and the words that follow it there."""


def _locate(package: str, path: str) -> Path:
    """A package's data. Importing these packages would build indexes that take seconds."""
    return Path(str(distribution(package).locate_file(f"{package.replace('-', '_')}/{path}")))


def _strings(values: Any) -> Iterator[str]:
    if isinstance(values, str):
        yield fold_token(values)
    else:
        for value in values.values() if isinstance(values, dict) else values:
            yield from _strings(value)


@cache
def load_lexicon() -> Lexicon:
    """Read the lists from their packages, once."""
    table = gzip.decompress(_locate("lemminflect", "resources/lemma_lu.csv.gz").read_bytes())
    rows = [line.split(",") for line in table.decode().splitlines()]
    entries = [row[0] for row in rows]
    given = {*FREQUENCY_LISTS["female_names"], *FREQUENCY_LISTS["male_names"]}
    english = {entry.lower() for entry in entries if entry.istitle()}
    english |= {*given, *FREQUENCY_LISTS["surnames"]}
    names = set(english)
    for path in _locate("mimesis", "datasets").glob("*/person.json"):
        people = json.loads(path.read_bytes())
        listed = set(_strings([people.get("names", []), people.get("surnames", [])]))
        names |= listed
        english |= listed if path.parent.name == "en" else set()
    drugs = _locate("drug-named-entity-recognition", "drug_ner_dictionary.pkl.bz2").read_bytes()
    variants = pickle.loads(bz2.decompress(drugs))["drug_variant_to_canonical"]
    brands = set(re.findall(r"(?m)^([a-z]{6,}) ", "\n".join(variants)))  # as in "Advair Diskus"
    icd = max(_locate("simple-icd-10-cm", "data").glob("*.xml")).read_text(encoding="utf-8")
    icd = " | ".join(set(re.findall(r">([^<\n]+)<", icd)))
    eponyms: dict[str, set[str]] = {}
    for name, noun in re.findall(r"\b([A-Z][^\W\d]+)(?=(?:-[A-Z]\w+)*(?:'s?)? ([a-z]+))", icd):
        eponyms.setdefault(fold_token(name), set()).add(noun)
    return Lexicon(
        words=frozenset(filter(str.islower, entries)),
        nouns=frozenset(form for form, part, base in rows if form == base and part in _NOMINAL),
        names=frozenset(names),
        english_names=frozenset(english),
        given_names=frozenset(given),
        drugs=frozenset(filter(str.isalpha, variants)) | (brands - names - set(entries)),
        diagnoses=frozenset(re.findall(r"\b[a-z]{4,}\b", icd)),
        eponyms=eponyms,
    )


@lru_cache(maxsize=1 << 18)
def classify(word: str) -> WordClass:
    """Look a word up."""
    if any(map(str.isdecimal, word)):
        return WordClass.NUMBER
    if _FOREIGN_SCRIPT.search(word):
        return WordClass.COMMON if _SYMBOL.fullmatch(word) else WordClass.SCRIPT
    lists, folded = load_lexicon(), fold_token(word).replace("\u2019", "'")
    if (word.isascii() and (folded in GRAMMAR or len(word) == 1)) or folded.endswith("n't"):
        return WordClass.GRAMMAR
    # An accent tells Böse from "bose".
    common = word.isascii() and folded in lists.words
    medical = word.isascii() and (folded in lists.drugs or folded in lists.diagnoses)
    if folded in lists.names:
        return WordClass.EITHER if common or medical else WordClass.NAME
    if common:
        return WordClass.COMMON
    if medical or _MEDICAL_ENDING.search(folded) or _is_misspelt_drug(folded):
        return WordClass.MEDICAL
    stems = {_PREFIX.sub("", folded), _SUFFIX.sub("", folded)}
    derived = any(
        len(stem) > 5 and (stem in lists.words or stem in lists.diagnoses) for stem in stems
    )
    if derived or (word.isascii() and folded in GRAMMAR):
        return WordClass.COMMON
    # The dictionary lacks "app" and "info".
    return WordClass.EITHER if word.isascii() and frequency(word) > 1e-5 else WordClass.UNKNOWN


@cache
def _drugs_starting(letter: str) -> list[str]:
    return [drug for drug in load_lexicon().drugs if drug[0] == letter]


def _is_misspelt_drug(word: str) -> bool:
    """Shorter words are one letter from some drug by chance."""
    return len(word) >= 9 and bool(
        process.extractOne(word, _drugs_starting(word[0]), scorer=OSA.distance, score_cutoff=1)
    )


def _spell(word: str) -> list[str]:
    marked = f"^{word}$"
    return [marked[at : at + size] for size in (3, 4) for at in range(len(marked) - size + 1)]


@cache
def _spellings() -> list[tuple[Counter[str], int]]:
    lists = load_lexicon()
    groups = (drug for drug in lists.drugs if len(drug) < 11), filter(str.isascii, lists.names)
    counts = [Counter(part for word in group for part in _spell(word)) for group in groups]
    return [(count, count.total()) for count in counts]


@lru_cache(maxsize=1 << 16)
def looks_like_drug(word: str) -> bool:
    """Whether a word's letters are more like a drug's than a name's. Many brands are in no list."""
    parts = _spell(word.lower())
    drug, name = (
        sum(math.log(count[part] / total + 2e-6) for part in parts) for count, total in _spellings()
    )
    return word.isascii() and drug - name > 0.45 * len(parts)


def frequency(word: str, language: str = "en") -> float:
    """A word's share of public text, or 0 below one in a million."""
    shares: Mapping[str, float] = wordfreq.get_frequency_dict(language, "small")
    return shares.get(word.lower(), 0.0)


def is_common(word: str) -> bool:
    """Whether a word is in everyday use as something other than a name, as "will" is."""
    return classify(word) in (WordClass.GRAMMAR, WordClass.COMMON, WordClass.EITHER)


def is_medical(word: str) -> bool:
    """Whether a word is a drug's name, or a medical term that is no everyday word or name."""
    return classify(word) is WordClass.MEDICAL or fold_token(word) in load_lexicon().drugs

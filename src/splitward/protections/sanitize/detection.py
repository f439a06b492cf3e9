"""Find the identifiers in texts, by every means, and resolve the overlaps of what is found.

Shapes, phrases and the user's list come first. What they leave is searched for names and places.
"""

import hashlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from importlib.metadata import version
from typing import Self

import regex

from splitward.data.reading import read_list
from splitward.protections.sanitize.capitals import ORDINARY as ORDINARY
from splitward.protections.sanitize.capitals import names_by_capitals, names_by_cue, repeated_names
from splitward.protections.sanitize.entities import decide_words, find_suspects
from splitward.protections.sanitize.language import find_foreign
from splitward.protections.sanitize.lexicon import PACKAGES, WordClass, is_common
from splitward.protections.sanitize.options import (
    TOKEN,
    Detection,
    DetectorOptions,
    FieldText,
    Findings,
    Kind,
    Names,
    compile_pattern,
    fold_token,
)
from splitward.protections.sanitize.patterns import ANY_NUMBER as ANY_NUMBER
from splitward.protections.sanitize.patterns import WITH_DIGITS, WITHOUT_DIGITS, Places
from splitward.protections.sanitize.phrases import ALL_PATTERNS, QUANTITY
from splitward.protections.sanitize.segments import choose_segments
from splitward.protections.sanitize.taggers import DEFAULT_MODEL, Presidio, Tagger
from splitward.protections.sanitize.words import Word, read_words

VERSION = 6
"""Of the rules. Raise it when they change, so that stored findings are not used again."""
_TOKENS = compile_pattern(TOKEN)
_TAKEN = "\x00"
_DIGIT = regex.compile(r"\d")
_FREE = regex.compile(r"[\p{L}\p{N}](?:[^\x00]*[\p{L}\p{M}\p{N}])?")
_NEED_DIGITS = frozenset({*WITH_DIGITS, QUANTITY, ANY_NUMBER})
_ROLES = frozenset({"", "system", "user", "assistant", "tool", "prompt", "response", "text"})
_WITHOUT_MODEL = 0.06
"""The probability of a name that is assumed of every word, where there is no model."""
_AT_ONCE = 2000
_LONGEST_NAME, _LEAST_COLUMN = 5, 5


class Terms:
    """The user's list. An entry matches whatever its case, accents, spacing and punctuation."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries: set[tuple[str, ...]] = set()
        self._lengths: dict[str, set[int]] = {}
        self.add(entries)

    def add(self, entries: Iterable[str]) -> None:
        for entry in entries:
            if tokens := tuple(map(fold_token, _TOKENS.findall(entry))):
                self._entries.add(tokens)
                self._lengths.setdefault(tokens[0], set()).add(len(tokens))

    def __iter__(self) -> Iterator[str]:
        return map(" ".join, sorted(self._entries))

    def find(self, text: str) -> Places:
        if not self._entries:
            return
        tokens = list(_TOKENS.finditer(text))
        folded = tuple(fold_token(token[0]) for token in tokens)
        for index, first in enumerate(folded):
            for length in sorted(self._lengths.get(first, ()), reverse=True):
                if (
                    index + length <= len(folded)
                    and folded[index : index + length] in self._entries
                ):
                    yield tokens[index].start(), tokens[index + length - 1].end()
                    break


class Detector:
    """Finds the identifiers in texts. `from_options` builds the one that users get.

    Args:
        names: How names are found. `models` and `lists` also find what only words give away,
            such as a date that is spelled out.
        terms: The user's own names and terms.
        every_number: Take every number of three digits or more for an identifier.
        ner: The model of `names="models"`, in place of the default: a hub name or a folder.
        any_language: Go on with text that is not in English. A model of one's own implies it.
        presidio: The name of a spaCy model with which Presidio also finds names.
        keep: Kinds to leave alone.
    """

    def __init__(
        self,
        *,
        names: Names = "capitals",
        terms: Iterable[str] = (),
        every_number: bool = False,
        ner: str | None = None,
        any_language: bool = False,
        presidio: str | None = None,
        keep: Collection[Kind] = (),
    ) -> None:
        self.terms, self._names, self._keep = Terms(terms), names, keep
        self._by_lists = names in ("models", "lists")
        self._patterns = ALL_PATTERNS if self._by_lists else (*WITHOUT_DIGITS, *WITH_DIGITS)
        self._patterns += (ANY_NUMBER,) * every_number
        self.tagger = Tagger(ner or DEFAULT_MODEL) if names == "models" else None
        self._any_language = any_language or bool(ner)
        self._presidio = Presidio(presidio) if presidio else None
        self._choices = (names, every_number, self._any_language, presidio, sorted(keep))

    @classmethod
    def from_options(cls, options: DetectorOptions) -> Self:
        """Build the detector that a user asked for, reading their list of terms."""
        return cls(
            names=options.names,
            terms=read_list(options.terms) if options.terms else (),
            every_number=options.every_number,
            ner=options.ner,
            any_language=options.any_language,
            presidio=options.presidio,
            keep={Kind(kind) for kind in options.keep.split("/") if kind},
        )

    @property
    def fingerprint(self) -> str:
        """A digest of all that its findings depend on. It loads no model."""
        lists = [version(package) for package in PACKAGES if self._by_lists]
        parts = (
            VERSION,
            self._choices,
            list(self.terms),
            lists,
            self.tagger and self.tagger.revision,
        )
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    def find(self, text: str) -> list[Detection]:
        """Find the identifiers in one text, as disjoint spans in order."""
        return self.find_all([FieldText(text)])[0].identifiers

    def find_all(self, passages: Sequence[FieldText]) -> list[Findings]:
        """Search many passages at once, and each distinct one only once.

        Raises:
            InputError: The model cannot be loaded, or too much of the text is not in English.
        """
        distinct = list(dict.fromkeys(passages))
        if not self._by_lists:
            found = {passage: self._find_by_capitals(passage.text) for passage in distinct}
            return [found[passage] for passage in passages]
        foreign = find_foreign({passage.text for passage in distinct}, allowed=self._any_language)
        found = {}
        for start in range(0, len(distinct), _AT_ONCE):
            some = distinct[start : start + _AT_ONCE]
            found.update(zip(some, self._find_by_lists(some, foreign), strict=True))
        return [found[passage] for passage in passages]

    def _match_patterns(self, text: str) -> tuple[list[Detection], str]:
        """What patterns and the user's list find, and the text with all that they took blanked."""
        spans: list[Detection] = []
        rest, digits = text, _DIGIT.search(text)
        quantities = self._by_lists and ANY_NUMBER not in self._patterns
        for pattern in self._patterns:
            if (pattern in _NEED_DIGITS and not digits) or (pattern is QUANTITY and not quantities):
                continue
            if found := [Detection(*place, pattern.kind) for place in pattern.find(rest)]:
                spans += found * (pattern is not QUANTITY)
                rest = _blank(rest, found)
        return sorted(spans), rest

    def _resolve(
        self, text: str, shaped: list[Detection], rest: str, named: list[Detection]
    ) -> list[Detection]:
        """Where two finds overlap, the later keeps what is left of it."""
        # The user's list applies even inside a kind that is kept.
        spans = [span for span in shaped if span.kind not in self._keep]
        listed = _claim(_blank(text, spans), self.terms.find(text), Kind.TERM)
        spans, rest = spans + listed, _blank(rest, listed)
        if self._presidio:
            named = named + [Detection(*place, Kind.NAME) for place in self._presidio.find(text)]
        for kind in (Kind.ADDRESS, Kind.NAME, Kind.PLACE, Kind.ORGANISATION, Kind.SHORT, Kind.AGE):
            own = sorted(span for span in named if span.kind is kind)
            claimed = _claim(rest, (span[:2] for span in own), kind)
            rest = _blank(rest, claimed)
            if kind not in self._keep:
                sure = {span.start: span.confidence for span in own}
                spans += [span._replace(confidence=sure.get(span.start, 1.0)) for span in claimed]
        return sorted(spans)

    def _find_by_capitals(self, text: str) -> Findings:
        shaped, rest = self._match_patterns(text)
        places = list(names_by_cue(rest))
        if self._names == "capitals":
            places += names_by_capitals(rest)
        places += repeated_names(rest, [rest[start:end] for start, end in places])
        named = [Detection(*place, Kind.NAME) for place in places]
        return Findings(self._resolve(text, shaped, rest, named), [])

    def _find_by_lists(
        self, passages: Sequence[FieldText], foreign: set[str]
    ) -> Iterator[Findings]:
        # A column's name labels its value as a key does.
        texts = [
            text if field.lower() in _ROLES else f'{{"{field}": "{text}' for text, field in passages
        ]
        matched = [self._match_patterns(text) for text in texts]
        words = [_words_left(text, *found) for text, found in zip(texts, matched, strict=True)]
        abroad = [passage.text in foreign for passage in passages]
        self._score(texts, words, abroad)
        for own, is_foreign in zip(words, abroad, strict=True):
            for word in own if is_foreign else ():
                _read_as_foreign(word, trust_model=self._any_language)
        named = [decide_words(text, own) for text, own in zip(texts, words, strict=True)]
        shifts = [len(text) - len(own.text) for text, own in zip(texts, passages, strict=True)]
        values = [[w for w in own if w.start >= at] for own, at in zip(words, shifts, strict=True)]
        for index in (index for index, is_foreign in enumerate(abroad) if is_foreign):
            named[index] += [Detection(*at, Kind.NAME) for at in names_by_cue(matched[index][1])]
        for index in _find_name_columns(passages, values):
            named[index].append(Detection(values[index][0].start, values[index][-1].end, Kind.NAME))
        for index, (shaped, rest) in enumerate(matched):
            # A street that a pattern found joins the rest of its address.
            streets = [span for span in shaped if span.kind is Kind.ADDRESS]
            for start, end, *_ in streets:
                rest = rest[:start] + texts[index][start:end] + rest[end:]
            others = [span for span in shaped if span.kind is not Kind.ADDRESS]
            spans = self._resolve(texts[index], others, rest, streets + named[index])
            left = _blank(texts[index], spans)
            suspects = [span for span in find_suspects(words[index]) if left[span.start] != _TAKEN]
            yield Findings(_shift(spans, shifts[index]), _shift(suspects, shifts[index]))

    def _score(self, texts: list[str], words: list[list[Word]], whole: list[bool]) -> None:
        """Give each word the model's probabilities."""
        if not self.tagger:
            for word in (word for own in words for word in own):
                word.person = _WITHOUT_MODEL * (word.capital or not is_common(word.text))
            return
        readers: dict[str, list[tuple[int, list[Word]]]] = defaultdict(list)
        for text, own, is_whole in zip(texts, words, whole, strict=True):
            starts = [word.start for word in own]
            for start, end in choose_segments(text, own, whole=is_whole):
                inside = own[bisect_left(starts, start) : bisect_left(starts, end)]
                readers[text[start:end]].append((start, inside))
        for scores, places in zip(self.tagger.tag(list(readers)), readers.values(), strict=True):
            for start, inside in places:
                for word in inside:
                    row = scores[word.start - start].tolist()
                    word.person, word.place, word.organisation, word.number, word.other = row


def _words_left(text: str, shaped: list[Detection], rest: str) -> list[Word]:
    """The words that no pattern took, and those that it took which may be part of an address."""
    words = read_words(text)
    starts = [word.start for word in words]
    for word in words:
        word.kind = None if rest[word.start] == _TAKEN else word.kind
    for start, end, kind, _ in shaped:
        if kind in (Kind.ADDRESS, Kind.SHORT, Kind.NUMBER) or (kind, end - start) == (Kind.DATE, 4):
            for word in words[bisect_left(starts, start) : bisect_left(starts, end)]:
                word.kind = kind
    return [word for word in words if word.kind or rest[word.end - 1] != _TAKEN]


def _read_as_foreign(word: Word, *, trust_model: bool) -> None:
    """English lists cannot tell a foreign word from a name: ask the model, or take it for one."""
    if word.sort in (WordClass.UNKNOWN, WordClass.NAME, WordClass.SCRIPT):
        if trust_model and word.entity < 0.3:
            word.sort = WordClass.COMMON
        elif word.sort is not WordClass.SCRIPT and not trust_model:
            word.kind = word.kind or Kind.NAME


def _find_name_columns(passages: Sequence[FieldText], words: list[list[Word]]) -> Iterator[int]:
    """Find the short values of each field in which most values are names and nothing else."""
    fields: dict[str, list[int]] = defaultdict(list)
    for index, passage in enumerate(passages):
        fields[passage.field].append(index)
    for field, column in fields.items():
        short = [
            index
            for index in column
            if 0 < len(words[index]) <= _LONGEST_NAME
            and regex.fullmatch(r"[\p{L}\p{M}\s.,'\u2019-]+", passages[index].text)
        ]
        names = sum(all(word.kind is Kind.NAME for word in words[index]) for index in short)
        if field and names >= max(_LEAST_COLUMN, 0.6 * len(column)):
            yield from (i for i in short if any(w.sort is not WordClass.GRAMMAR for w in words[i]))


def _shift(spans: list[Detection], by: int) -> list[Detection]:
    inside = (span for span in spans if span.end > by)
    return [span._replace(start=max(0, span.start - by), end=span.end - by) for span in inside]


def _blank(text: str, spans: Iterable[Detection]) -> str:
    pieces, done = [], 0
    for span in spans:
        pieces += [text[done : span.start], _TAKEN * (span.end - span.start)]
        done = span.end
    return "".join(pieces) + text[done:]


def _claim(rest: str, places: Iterable[tuple[int, int]], kind: Kind) -> list[Detection]:
    """The parts of `places` that are still free, joined across overlaps and single spaces."""
    joined: list[list[int]] = []
    for start, end in sorted(places):
        if joined and (start <= joined[-1][1] or rest[joined[-1][1] : start] == " "):
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    parts = (free for start, end in joined for free in _FREE.finditer(rest, start, end))
    return [Detection(part.start(), part.end(), kind) for part in parts]

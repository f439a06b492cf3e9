"""Measure the identifiers that rewriting leaves as they were: the file's own, and planted ones.

A planted identifier is known without any detector, so it shows what both the protection and the
audit's own finder would miss. Planted records are rewritten by the real protection and never sent:
what survives is the most that a server could read whole.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, cycle, islice
from string import ascii_lowercase

import regex

from splitward.auditing.identifiers import (
    TELLS_LANGUAGE,
    UNSPACED,
    Finder,
    Mention,
    Sought,
    fold,
    languages_of,
    names,
    normalise,
    script_of,
)
from splitward.auditing.metrics import net_share
from splitward.data.records import Record
from splitward.report.format import Kind, Missed, Planted

Rewrite = Callable[[str], str]
Detect = Callable[[str], Sequence[tuple[int, int, str]]]
"""Gives the start, the end and the kind of each identifier in a text, in order."""
_Slot = tuple[str, Mention]

_PLANTED: tuple[Kind, ...] = ("name", "code", "number", "online")
_LEAST_SCRIPT_SHARE = 0.02
_CASELESS = regex.compile(r"\p{Lo}")
_IS_UNSPACED = regex.compile(f"[{UNSPACED}]")
_BREAK = regex.compile(r"^|$|(?<=[\s\p{P}])(?=\p{L})")
_MAILBOX = regex.compile(r"[A-Za-z](?=[^@]*@)|(?<=^@.*)[A-Za-z]")


@dataclass
class Coverage:
    """What a detector finds in a file, and what the audit's own finder says that it misses."""

    records: int = 0
    records_with_misses: int = 0
    found: Counter[str] = field(default_factory=Counter)
    missed: Counter[str] = field(default_factory=Counter)
    """Suspected identifiers that would be sent whole. They are as private as the data."""


def measure_coverage(records: Iterable[Record], detect: Detect) -> Coverage:
    """Count what `detect` finds in the records, and the suspected identifiers that it leaves."""
    result, records = Coverage(), iter(records)
    first = list(islice(records, TELLS_LANGUAGE))
    finder = Finder(languages_of(text for record in first for text in record.texts))
    for record in chain(first, records):
        suspects: set[str] = set()
        rest = []
        for text in record.texts:
            spans = detect(text)
            result.found.update(span.kind for span in spans)
            suspects.update(each.text for each in finder.find(text))
            edges = [0, *(at for span in spans for at in span[:2]), len(text)]
            rest += [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        left = Sought(suspects).within("\x00".join(rest))
        result.missed.update(sorted(left))
        result.records += 1
        result.records_with_misses += bool(left)
    return result


def count_missed(texts: Sequence[str], rewrite: Rewrite, finder: Finder) -> Missed:
    """Count the records' own identifiers that survive rewriting, in each text that has them."""
    identifiers = unchanged = 0
    for text in texts:
        here = {each.text for each in finder.find(text) if each.kind != "rare"}
        identifiers += len(here)
        unchanged += len(Sought(here).within(rewrite(text)))
    return Missed(identifiers=identifiers, unchanged=unchanged)


def plant_identifiers(
    texts: Sequence[str], rewrite: Rewrite, finder: Finder, count: int, seed: int
) -> list[Planted]:
    """Plant `count` of each kind where the texts have one, and bare names in caseless scripts."""
    texts, rng = list(map(normalise, texts)), random.Random(seed)

    def measure(kind: Kind, script: str | None, slots: list[_Slot]) -> Planted:
        rng.shuffle(slots)
        left = []
        for text, (start, end, _) in islice(cycle(slots), count):
            old = text[start:end]
            value = _name(script or script_of(old), old, rng) if kind == "name" else _like(old, rng)
            if script and not _IS_UNSPACED.match(value):
                value = f" {value} "
            rewritten = rewrite(text[:start] + value + text[end:])
            left.append(bool(Sought([fold(value)]).within(rewritten)))
        return Planted(kind=kind, script=script and script.title(), unchanged=net_share(left, []))

    own: dict[Kind, list[_Slot]] = defaultdict(list)
    for text in texts:
        for span in finder.spans(text):
            own[span.kind].append((text, span))
    return [
        *(measure(kind, None, own[kind]) for kind in _PLANTED if own[kind]),
        *(measure("name", script, slots) for script, slots in _bare_slots(texts)),
    ]


def _bare_slots(texts: Sequence[str]) -> Iterator[tuple[str, list[_Slot]]]:
    """For each script without capitals that the texts use, the places between their phrases."""
    scripts = [{script_of(each) for each in set(_CASELESS.findall(text))} for text in texts]
    for script, count in sorted(Counter(each for some in scripts for each in some).items()):
        if count >= _LEAST_SCRIPT_SHARE * len(texts) and script in _names_by_script():
            written = [text for text, some in zip(texts, scripts, strict=True) if script in some]
            places = ((text, at.start()) for text in written for at in _BREAK.finditer(text))
            yield script, [(text, Mention(at, at, "name")) for text, at in places]


@cache
def _names_by_script() -> dict[str, tuple[list[str], list[str]]]:
    """Family and given names."""
    found: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, listed in enumerate((names().family, names().given)):
        for name in sorted(listed):
            if len(name) > 3 or _IS_UNSPACED.match(name):
                found[script_of(name)][side].append(name)
    return {script: lists for script, lists in found.items() if all(lists)}


def _name(script: str, old: str, rng: random.Random) -> str:
    """A public name in this script, and in the case of `old`. A script with none keeps `old`."""
    if script not in _names_by_script():
        return old
    family, given = map(rng.choice, _names_by_script()[script])
    if _IS_UNSPACED.match(family):
        return family + given
    name = rng.choice((family, given))
    return name.upper() if old.isupper() else name if old.islower() else name.capitalize()


def _like(old: str, rng: random.Random) -> str:
    """Other digits, and another mailbox or handle, in the same shape."""
    mixed = _MAILBOX.sub(lambda _: rng.choice(ascii_lowercase), old)
    return "".join(
        chr(ord(each) - int(each) + rng.randrange(10)) if each.isdecimal() else each
        for each in mixed
    )

"""Measure the identifiers that rewriting leaves as they were: the file's own, and planted ones.

A planted identifier is known without any detector, so it shows what both the protection and the
audit's own finder would miss. Planted records are rewritten by the real protection and never sent:
what survives is the most that a server could read whole.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import cycle, islice
from string import ascii_lowercase

import regex

from splitward.auditing.identifiers import (
    UNSPACED,
    Finder,
    Mention,
    Sought,
    fold,
    names,
    normalise,
    script_of,
)
from splitward.auditing.metrics import net_share
from splitward.report.format import Kind, Missed, Planted

RewriteAll = Callable[[Sequence[str]], Sequence[str]]
_Slot = tuple[str, Mention]

_PLANTED: tuple[Kind, ...] = ("name", "code", "number", "online")
_LEAST_SCRIPT_SHARE = 0.02
_CASELESS = regex.compile(r"\p{Lo}")
_IS_UNSPACED = regex.compile(f"[{UNSPACED}]")
_BREAK = regex.compile(r"^|$|(?<=[\s\p{P}])(?=\p{L})")
_MAILBOX = regex.compile(r"[A-Za-z](?=[^@]*@)|(?<=^@.*)[A-Za-z]")


def count_missed(texts: Sequence[str], rewrite: RewriteAll, finder: Finder) -> Missed:
    """Count the records' own identifiers that survive rewriting, in each text that has them."""
    identifiers = unchanged = 0
    for text, sent in zip(texts, rewrite(texts), strict=True):
        here = {each.text for each in finder.find(text) if each.kind != "rare"}
        identifiers += len(here)
        unchanged += len(Sought(here).within(sent))
    return Missed(identifiers=identifiers, unchanged=unchanged)


def plant_identifiers(
    texts: Sequence[str], rewrite: RewriteAll, finder: Finder, count: int, seed: int
) -> list[Planted]:
    """Plant `count` of each kind where the texts have one, and bare names in caseless scripts."""
    texts, rng = list(map(normalise, texts)), random.Random(seed)

    def measure(kind: Kind, script: str | None, slots: list[_Slot]) -> Planted:
        rng.shuffle(slots)
        values, planted = [], []
        for text, (start, end, _) in islice(cycle(slots), count):
            old = text[start:end]
            value = _name(script or script_of(old), old, rng) if kind == "name" else _like(old, rng)
            if script and not _IS_UNSPACED.match(value):
                value = f" {value} "
            values.append(Sought([fold(value)]))
            planted.append(text[:start] + value + text[end:])
        left = [bool(v.within(sent)) for v, sent in zip(values, rewrite(planted), strict=True)]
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

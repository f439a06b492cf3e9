"""Show the user what `sanitize` replaces in a file, and what a looser search still suspects."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import regex

from splitward.auditing.identifiers import TELLS_LANGUAGE, Finder, Sought, fold, languages_of
from splitward.data.records import Record
from splitward.errors import InputError
from splitward.files import write_private
from splitward.protections.sanitize.marking import Marked, Marker
from splitward.report.pages import environment

MOST_ROWS = 2000
"""Of each table on the page. The most frequent entries come first."""
_AROUND = 50
_SIGNATURE = b"<title>What sanitize replaces</title>"

Excerpt = tuple[str, str, str]
"""The text before a value, the value, and the text after it."""


@dataclass
class Review:
    """What is replaced in a file, and what is suspect. It is as private as the data."""

    records: int = 0
    records_with_misses: int = 0
    found: Counter[str] = field(default_factory=Counter)
    """The replacements of each kind."""
    replaced: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Those of each kind and folded value."""
    missed: Counter[str] = field(default_factory=Counter)
    """For each folded suspect, the records that would send it whole."""
    excerpts: dict[tuple[str, str], tuple[int, Excerpt]] = field(default_factory=dict)
    """The first record with each kind and value, and its words there. A suspect's kind is ""."""


def review_records(read: Callable[[], Iterable[Record]], marker: Marker) -> Review:
    """Mark a file as a run would. Suspects are the detector's doubts and the audit's own finds."""
    for _ in marker.survey(read()):
        pass
    first = islice(read(), TELLS_LANGUAGE)
    finder, review = Finder(languages_of(text for each in first for text in each.texts)), Review()
    for review.records, record in enumerate(read(), 1):
        marks, suspects = marker.mark(record), set()
        for each in marks:
            text = each.readable.text
            for start, end, kind, _ in each.spans:
                review.found[kind.value] += 1
                review.replaced[key := (kind.value, fold(text[start:end]))] += 1
                review.excerpts.setdefault(key, (review.records, _excerpt(text, start, end)))
            suspects |= {found.text for found in finder.find(text)}
            suspects |= {fold(text[at:end]) for at, end, *_ in marker.findings[text].suspects}
        left = Sought(suspects).within("\0".join(each.kept for each in marks))
        review.missed.update(sorted(left))
        review.records_with_misses += bool(left)
        for suspect in left:
            if ("", suspect) not in review.excerpts:
                review.excerpts["", suspect] = review.records, _locate(suspect, marks)
    return review


def _excerpt(text: str, start: int, end: int) -> Excerpt:
    return text[max(0, start - _AROUND) : start], text[start:end], text[end : end + _AROUND]


def _locate(suspect: str, marks: Iterable[Marked]) -> Excerpt:
    for text in (each.readable.text for each in marks):
        if found := regex.search(rf"(?i)(?<!\w){regex.escape(suspect)}", text):
            return _excerpt(text, *found.span())
    return "", suspect, ""


def require_page_free(path: Path) -> None:
    """Refuse to write over any file but an earlier page."""
    if os.path.lexists(path) and not (path.is_file() and _SIGNATURE in _opening(path)):
        raise InputError(f"{path} exists and is no page of `identifiers`; choose another --out")


def _opening(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


def write_page(review: Review, path: Path) -> None:
    """Write the review as an owner-only page."""
    page = environment().get_template("identifiers.html").render(review=review, most=MOST_ROWS)
    write_private(path, page.encode(errors="backslashreplace"))

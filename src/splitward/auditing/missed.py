"""What the detector of `sanitize` finds in a file, and what a second opinion says it misses."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice

from splitward.auditing.identifiers import Finder, Sought
from splitward.auditing.lexicon import TELLS_LANGUAGE, languages_of
from splitward.data.records import Record
from splitward.identifiers.detection import Detector
from splitward.identifiers.kinds import Kind


@dataclass
class Coverage:
    records: int = 0
    records_with_misses: int = 0
    found: Counter[Kind] = field(default_factory=Counter)
    missed: Counter[str] = field(default_factory=Counter)
    """Suspected identifiers that would be sent whole. They are as private as the data."""


def coverage(records: Iterable[Record], detector: Detector) -> Coverage:
    result, records = Coverage(), iter(records)
    first = list(islice(records, TELLS_LANGUAGE))
    finder = Finder(languages_of(text for record in first for text in record.texts))
    for record in chain(first, records):
        suspects: set[str] = set()
        rest = []
        for text in record.texts:
            spans = detector.find(text)
            result.found.update(span.kind for span in spans)
            suspects.update(each.text for each in finder.find(text))
            starts, ends = [0, *(s.end for s in spans)], [*(s.start for s in spans), len(text)]
            rest += [text[start:end] for start, end in zip(starts, ends, strict=True)]
        left = Sought(suspects).within("\x00".join(rest))
        result.missed.update(sorted(left))
        result.records += 1
        result.records_with_misses += bool(left)
    return result

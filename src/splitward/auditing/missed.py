"""What the detector of `sanitize` finds in a file, and what a second opinion says it misses."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress

from splitward.auditing.drawing import Draw
from splitward.auditing.identifiers import find_identifiers, recovered
from splitward.data.records import Record
from splitward.identifiers.detection import Detector
from splitward.identifiers.kinds import Kind
from splitward.protections.stack import Stack
from splitward.report.format import Missed


@dataclass
class Coverage:
    records: int = 0
    records_with_misses: int = 0
    found: Counter[Kind] = field(default_factory=Counter)
    missed: Counter[str] = field(default_factory=Counter)
    """Suspected identifiers that would be sent whole. They are as private as the data."""


def coverage(records: Iterable[Record], detector: Detector) -> Coverage:
    result = Coverage()
    for record in records:
        suspects: set[str] = set()
        rest = []
        for text in record.texts:
            spans = detector.find(text)
            result.found.update(span.kind for span in spans)
            suspects |= find_identifiers(text)
            starts, ends = [0, *(s.end for s in spans)], [*(s.start for s in spans), len(text)]
            rest += [text[start:end] for start, end in zip(starts, ends, strict=True)]
        ordered = sorted(suspects)
        left = recovered(ordered, "\x00".join(rest))
        result.missed.update(suspect for suspect, whole in zip(ordered, left, strict=True) if whole)
        result.records += 1
        result.records_with_misses += any(left)
    return result


def missed_by(stack: Stack, draw: Draw) -> Missed | None:
    """The identifiers that a protection which rewrites text left as they were."""
    if not stack.overrides("rewrite"):
        return None
    found: set[str] = set()
    unchanged: set[str] = set()
    for item in (*draw.train, *draw.held_out):
        for text in item.record.texts:
            here = sorted(find_identifiers(text))
            found.update(here)
            unchanged.update(compress(here, recovered(here, stack.rewrite(text))))
    return Missed(identifiers=len(found), unchanged=len(unchanged))

"""Score what recurs in a file: passages that records share, and responses that are classes.

Records that were never sent hold these too, so matching a guess to those says nothing of what a
server could have guessed. Each has a blind control of its own.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from rapidfuzz.distance import Indel

from splitward.auditing.intervals import net_share
from splitward.auditing.matching import Pair, Tokens, positions
from splitward.data.example import Example, Part
from splitward.report.format import Figure

_SHARED = {3: 0.5, 5: 0.1}
"""A run of this many tokens is shared text once this share of the records has it."""
_FEWEST_HOLDERS = 3
_ASKEW = 2
"""A guess that is moved by this many places keeps its luck, and loses what it read."""

_Run = tuple[int, ...]


class SharedText:
    """The passages that many of a file's records have in common, from a sample of them."""

    def __init__(self, sample: Sequence[Example]) -> None:
        records = set(sample)
        counts = Counter(run for record in records for run in {run for _, run in _runs(record)})
        self._runs = {
            run
            for run, count in counts.items()
            if count >= max(_FEWEST_HOLDERS, _SHARED[len(run)] * len(records))
        }

    def places(self, record: Example) -> dict[int, tuple[_Run, int]]:
        """The positions of shared tokens, each with a key that is the same in other records."""
        found: dict[int, tuple[_Run, int]] = {}
        for start, run in _runs(record) if self._runs else ():
            if run in self._runs:
                for offset in range(len(run)):
                    found.setdefault(start + offset, (run, offset))
        return found

    def scrambled(self, record: Example) -> Example:
        """The record with each shared passage backwards: luck gives its words, not their order."""
        ids, places = list(record.ids), self.places(record)
        for shared, stretch in groupby(range(len(ids)), key=places.__contains__):
            if shared:
                first, *_, last = stretch
                ids[first : last + 1] = reversed(ids[first : last + 1])
        return Example(tuple(ids), record.parts, record.trained)

    def is_aligned(self, records: Sequence[Example]) -> bool:
        """Whether most records have a shared token in one place, from their start or their end."""
        counts = Counter(
            (key, offset)
            for record in records
            for at, key in self.places(record).items()
            for offset in (at, at - len(record))
        )
        return 2 * max(counts.values(), default=0) > len(records)

    def read(self, pairs: Sequence[Pair]) -> Figure | None:
        """The share of distinct shared tokens that are in place in most records that hold them."""
        tries: dict[tuple[_Run, int], list[tuple[bool, bool]]] = defaultdict(list)
        for pair in pairs:
            for at, key in self.places(pair.record).items():
                tries[key].append((_in_place(pair, at, 0), _in_place(pair, at, _ASKEW)))
        common = [each for each in tries.values() if len(each) >= _FEWEST_HOLDERS]
        real, blind = (
            [2 * sum(hit[column] for hit in each) > len(each) for each in common]
            for column in (0, 1)
        )
        return net_share(real, blind) if common else None


def _runs(record: Example) -> Iterator[tuple[int, _Run]]:
    """Each run of the record's own tokens that has one of the lengths of `_SHARED`."""
    for length in _SHARED:
        for start in range(len(record) - length + 1):
            if Part.TEMPLATE not in record.parts[start : start + length]:
                yield start, record.ids[start : start + length]


def _in_place(pair: Pair, at: int, shift: int) -> bool:
    """Counted from the start or from the end, since the guess may be of another length."""
    guess, token = pair.guess, pair.record.ids[at]
    places = (at + shift, at + shift + len(guess) - len(pair.record))
    return any(0 <= place < len(guess) and guess[place] == token for place in places)


def labels_read(own: Sequence[Pair], others: Sequence[Example]) -> Figure | None:
    """Where responses are classes, the share of records whose own sequence gave its class away.

    `own` pairs each record with the guess made of it, since any yes would do for the best
    assignment. The blind score is that of the same answers for other records, as in Cohen's kappa.
    """
    own = list({pair.record: pair for pair in own if Part.PROMPT in pair.record.parts}.values())
    counts = Counter(map(_response, {*others, *(pair.record for pair in own)}))
    classes = [response for response, count in counts.items() if count > 1 and response]
    labelled = [pair for pair in own if _response(pair.record) in classes]
    if len(classes) < 2 or len(labelled) < 2:
        return None
    truths = [_response(pair.record) for pair in labelled]
    answers = [
        _nearest(pair.texts(positions(pair.record, Part.RESPONSE))[1], classes) for pair in labelled
    ]
    return net_share(
        [answer == truth for answer, truth in zip(answers, truths, strict=True)],
        [answer == truth for answer in answers for truth in truths],
    )


def _response(record: Example) -> _Run:
    return tuple(record.ids[at] for at in positions(record, Part.RESPONSE))


def _nearest(guess: Tokens, classes: Sequence[_Run]) -> _Run | None:
    """None unless one class matches more than half, and better than any other."""
    (second, _), (first, best) = sorted(
        (Indel.normalized_similarity(each, tuple(guess)), each) for each in classes
    )[-2:]
    return best if first > max(0.5, second) else None

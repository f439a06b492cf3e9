"""Size up a file of any length in one reading, and tokenise only a sample of it."""

import heapq
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from splitward.client.estimates.workload import Workload
from splitward.data.encoding import Encoded, encode_whole
from splitward.data.reading import read_records
from splitward.data.records import Columns, Record
from splitward.model.checkpoint import Checkpoint
from splitward.protections.stack import Stack
from splitward.settings import TrainSettings

SAMPLE = 2000
_LONGEST = 8


@dataclass(frozen=True)
class DataSample:
    """A file's size, a uniform sample of its records, and its longest ones."""

    count: int
    characters: int
    records: list[Record]
    longest: list[Record]

    @classmethod
    def read(cls, path: Path, columns: Columns) -> Self:
        """Read the file once. One of up to `SAMPLE` records is kept whole, in its order."""
        records: list[Record] = []
        longest: list[tuple[int, int, Record]] = []
        count, characters, draws = 0, 0, random.Random(0)
        for count, record in enumerate(read_records(path, columns), 1):
            characters += (size := sum(map(len, record.texts)))
            if count <= SAMPLE:
                records.append(record)
            elif (place := draws.random() * count) < SAMPLE:
                records[int(place)] = record
            keep = heapq.heappush if count <= _LONGEST else heapq.heappushpop
            keep(longest, (size, count, record))
        return cls(count, characters, records, [record for *_, record in longest])

    def encode(self, checkpoint: Checkpoint, max_tokens: int | None) -> "EncodedSample":
        """Tokenise as `train` would, which with no `max_tokens` keeps the longest record whole."""
        model = checkpoint.tokenizer, checkpoint.max_positions
        encoded = extreme = encode_whole(self.records, *model, max_tokens)
        if self.count > len(self.records):
            usable = self.records[encoded.sources[0]]
            extreme = encode_whole([usable, *self.longest], *model, max_tokens)
        examples = len(encoded.examples) * self.count // len(self.records)
        both = encoded, extreme
        limit, longest = max(each.max_tokens for each in both), max(each.longest for each in both)
        return EncodedSample(encoded, examples, limit, longest)


@dataclass(frozen=True)
class EncodedSample:
    """A sample as tokens, with what it says of the whole file's examples."""

    encoded: Encoded
    count: int
    max_tokens: int
    longest: int

    def workload(self, settings: TrainSettings, protections: Stack, share_up_to: int) -> Workload:
        """Give the work of a run on the whole file."""
        sizes = {"longest": self.longest, "count": self.count, "share_up_to": share_up_to}
        return Workload.of(self.encoded.examples, settings, protections, **sizes)

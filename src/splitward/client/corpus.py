"""The examples of a real run: the whole file, less what is held out."""

import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import overload

import numpy as np
from numpy.typing import NDArray

from splitward.data.batches import step_indices
from splitward.data.encoding import Encoded, encode_whole
from splitward.data.example import Example
from splitward.data.reading import read_records
from splitward.data.records import Columns, Record
from splitward.errors import InputError
from splitward.plan_file import Fingerprint
from splitward.secret import digest
from splitward.settings import RunOptions
from splitward.training.session import Session

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    """A run's examples to train on and to evaluate, with the fingerprint of their file."""

    train: Sequence[Example]
    held_out: Sequence[Example]
    encoded: Encoded
    fingerprint: str
    trained_records: NDArray[np.int64]
    """The `record_digest` of each record that has an example in `train`."""
    windows: bool
    """Whether long plain text was divided, not shortened."""

    def examples_run(self, session: Session) -> Iterator[Example]:
        """Yield each example that a run evaluates or trains on. A short run leaves some out."""
        settings, count = session.settings, len(self.train)
        numbers = step_indices(count, min(count, settings.records_sent(count)), settings.seed, 0)
        yield from (self.train[number] for number in numbers)
        yield from self.held_out


def load_run_data(
    data: Path,
    columns: Columns,
    options: RunOptions,
    session: Session,
    *,
    choose_length: bool = False,
    windows: bool = True,
    survey: Path | None = None,
) -> RunData:
    """Read and rewrite the whole file, and set aside what is held out.

    With `choose_length`, the limit on tokens follows from the data, not from the session.
    `survey` is the folder in which protections keep what they found in the file.
    """
    if options.holdout and options.eval_data:
        raise InputError("give --holdout or --eval-data, not both")
    if (options.keep_best or options.patience) and not options.eval_every:
        raise InputError("--keep-best and --patience need evaluations to compare: --eval-every")
    if (options.eval_every or options.eval_first) and not (options.holdout or options.eval_data):
        flag = "--eval-every" if options.eval_every else "--eval-first"
        raise InputError(f"{flag} needs records to evaluate: --holdout or --eval-data")

    numbers = count()

    def encoded(path: Path, note: Callable[[Record], None], limit: int | None) -> Encoded:
        def protected() -> Iterator[Record]:
            for record in read_records(path, columns):
                note(record)
                yield session.protections.rewrite_record(record, next(numbers))

        tokenizer, positions = session.checkpoint.tokenizer, session.checkpoint.max_positions
        return encode_whole(protected(), tokenizer, positions, limit, windows=windows)

    fingerprint, digests = Fingerprint(), array("q")

    def note(record: Record) -> None:
        fingerprint.add(record)
        digests.append(record_digest(record))

    session.protections.survey(partial(read_records, data, columns), survey)
    whole = encoded(data, note, None if choose_length else session.settings.max_tokens)
    train, sources = whole.examples, np.asarray(whole.sources)
    held_out: Sequence[Example] = ()
    if options.eval_data:
        session.protections.survey(partial(read_records, options.eval_data, columns))
        evaluated = encoded(options.eval_data, lambda record: None, whole.max_tokens)
        for warning in evaluated.warnings(session.checkpoint.max_positions):
            log.warning("in --eval-data, %s", warning)
        held_out = evaluated.examples
    elif options.holdout:
        if options.holdout >= whole.records:
            raise InputError(
                f"--holdout must leave some of the {whole.records} records to train on"
            )
        # Whole records are drawn, so that none has examples on both sides.
        drawn = np.random.default_rng(session.settings.seed).permutation(whole.records)
        places = drawn.argsort()[np.unique(whole.sources, return_inverse=True)[1]]
        order, aside = places.argsort(kind="stable"), (places < options.holdout).sum()
        held_out, train = _Chosen(train, order[:aside]), _Chosen(train, order[aside:])
        sources = sources[order[aside:]]
    trained = np.unique(np.asarray(digests)[sources])
    return RunData(train, held_out, whole, fingerprint.hex(), trained, windows)


def record_digest(record: Record) -> int:
    """Give 64 bits that tell a record from others, whatever its spacing and system message."""
    turns = tuple(turn for turn in record.turns if turn.role != "system")
    texts = ("".join(text.split()) for text in replace(record, turns=turns).texts)
    return int.from_bytes(digest(*texts)[:8], signed=True)


class _Chosen(Sequence[Example]):
    """Some of a store's examples, without a copy of them."""

    def __init__(self, examples: Sequence[Example], indices: NDArray[np.int64]) -> None:
        self._examples, self._indices = examples, indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | Sequence[Example]:
        if isinstance(index, slice):
            return _Chosen(self._examples, self._indices[index])
        return self._examples[int(self._indices[index])]

"""What a run's trained weights give away to whoever has them: its records, or which they were.

A passage counts as completed if greedy decoding gives it token for token after the text before it
(Carlini et al. 2022, arXiv:2202.07646). That is so exactly if each of its tokens is the likeliest
after the true ones before it, so one forward pass tests every passage of a record.
"""

import logging
import random
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from itertools import compress
from pathlib import Path
from typing import Literal

from scipy.stats import binomtest

from splitward.attacks.candidates.base import Scores
from splitward.attacks.candidates.membership import Pass, named_scores, run_passes, token_scores
from splitward.attacks.candidates.scoring import IntervalEstimate, MembershipResult, mark_scores
from splitward.auditing.identifiers import TELLS_LANGUAGE, Finder, fold, languages_of, normalise
from splitward.auditing.metrics import net_share
from splitward.client.connecting import protections_for
from splitward.client.consent import Remote
from splitward.client.corpus import RunData, load_run_data
from splitward.client.history import amend_history
from splitward.client.run_folder import RunDescription, RunFolder, model_weights
from splitward.client.train import open_with_data
from splitward.data.batches import step_records
from splitward.data.example import Example, Part
from splitward.data.reading import read_records
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.model.adapters import make_trainable
from splitward.model.quantised import load_trunk
from splitward.model.slices import Slice
from splitward.plan_file import Fingerprint
from splitward.protections.stack import Plugins
from splitward.report.statement import LeakTest
from splitward.settings import DtypeChoice, RunOptions

log = logging.getLogger(__name__)

_LONGEST_PASSAGE = 50
Passages = list[range]
"""The positions of each passage of one example."""


@dataclass(frozen=True)
class CompletionRate:
    """How often passages of one kind are completed, as shares of the records that have any."""

    kind: Literal["records", "identifiers"]
    members: int
    others: int
    tuned: IntervalEstimate
    """Of the trained records, by the tuned model."""
    base: IntervalEstimate
    """Of the same records, by the base model."""
    held_out: IntervalEstimate | None
    """Of the other records, by the tuned model. None if none of them has such a passage."""
    flagged: bool


@dataclass(frozen=True)
class Memorisation:
    """What `membership` found of a run's weights.

    Attributes:
        step: The step after which the weights were taken.
        scores: How well each score tells trained records from others.
        completions: How often it completes records, and their identifiers if they have any.
        completes: Whether it completes either more often than its controls do.
        tells_members: Whether tuning favours the trained records over the others, beyond chance.
    """

    step: int
    scores: list[MembershipResult]
    completions: list[CompletionRate]
    completes: bool
    tells_members: bool


def membership(
    run: Path | str,
    members: Path | str,
    others: Path | str | None = None,
    *,
    columns: Columns = Columns(),
    sample: int = 500,
    model: Path | str | None = None,
    plugins: Plugins = (),
    device: str = "auto",
    dtype: DtypeChoice = "auto",
) -> Memorisation:
    """Test whether a run's weights give its records away, and note that in its statement.

    It runs on this machine, and its result holds no text.

    Args:
        run: The folder that `train` wrote, or the `adapter` in it.
        members: The file that it was trained on. Only records that a step took are counted.
        others: Records of the same kind that it was not trained on. By default, those of
            `members` that were held out or never reached.
        columns: How to read the files, where that differs from the run.
        sample: The most records of each side to test.
        model: Where the run's base model is now, if it has moved.
        plugins: The classes of protections that were passed to `train`, if any.
        device: A PyTorch device. "auto" is CUDA if present.
        dtype: The type to compute in.

    Returns:
        The scores of membership and the shares of completed passages, with 95% intervals.

    Raises:
        InputError: If the run is damaged, the model is another, or a side has under two records.

    Example:
        >>> splitward.membership("run", "notes.jsonl").completes
        False
    """
    if not (folder := find_run(Path(run))):
        raise InputError(f"{run} is not a run, or the adapter in one")
    stored, state = folder.run(), folder.trained()
    checkpoint = folder.base_model(model)
    columns, step = stored.columns.overridden_by(columns), int(state["ends/adam.steps"])
    is_its_file = Fingerprint(read_records(Path(members), columns)).hex() == stored.data
    options = RunOptions(holdout=stored.holdout if is_its_file else 0)
    session, corpus = open_with_data(
        checkpoint, stored.settings.model_copy(update={"device": device, "dtype": dtype}),
        stored.cut, protections_for(stored.protect, Remote(), plugins), folder,
        partial(load_run_data, Path(members), columns, options),
    )  # fmt: skip
    if session.protections.rewrites:
        log.warning("records are tested as the run rewrote them: an identifier may be a stand-in")
    if session.protections.changes_model:
        log.warning("this tests the exported weights, without the protection's own layers")
    inside, outside = _sides(stored, corpus, step)
    if others:
        given = load_run_data(Path(others), columns, RunOptions(), session, windows=corpus.windows)
        outside = given.train
    inside, outside = _sampled(inside, outside, sample)

    examples, count = [*inside, *outside], len(inside)
    head, trunk, tail = stored.cut.ranges(checkpoint.blocks)
    parts = [
        Slice(checkpoint, head, session.compute),
        # An adapter gives away the most on the trunk that it was trained with.
        load_trunk(checkpoint, trunk, session.compute, stored.settings.quantize),
        Slice(checkpoint, tail, session.compute),
    ]
    before, _, base_hits = _measure(parts, examples)
    frozen_head = stored.settings.freeze_head and not session.protections.warms_up
    weights = model_weights(state)
    tuned = parts[-1:] if stored.settings.last_blocks else parts[frozen_head:]
    for name, weight in make_trainable(stored.settings.tuning, *tuned).items():
        weight.data.copy_(weights[name])
    likelihood, lowest, hits = _measure(parts, examples)

    def decode(ids: Sequence[int]) -> str:
        return normalise(str(checkpoint.tokenizer.decode(list(ids))))

    finder = Finder(languages_of(decode(each.ids) for each in inside[:TELLS_LANGUAGE]))
    found = (
        _completion("records", list(map(_second_half, examples)), hits, base_hits, count),
        _completion(
            "identifiers", [_identifiers(each, decode, finder) for each in examples],
            hits, base_hits, count,
        ),
    )  # fmt: skip
    completions = [each for each in found if each]
    scores = mark_scores(named_scores(likelihood, lowest, before), count)
    tells = any(each.auc.low > 0.5 for each in scores if each.score == "reference")
    result = Memorisation(step, scores, completions, any(c.flagged for c in completions), tells)
    _note(folder, result, count)
    return result


def find_run(path: Path) -> RunFolder | None:
    """Give the run at `path`, or the one whose exported weights are there."""
    exported = path.resolve().name in ("adapter", "model")
    folders = map(RunFolder, [path, path.resolve().parent] if exported else [path])
    return next((folder for folder in folders if folder.exists), None)


def _sides(
    run: RunDescription, corpus: RunData, steps: int
) -> tuple[Sequence[Example], Sequence[Example]]:
    """Those that were trained on, and the rest. To count the rest as members would hide a leak."""
    if corpus.encoded.digest != run.tokens:
        log.warning(
            "this is not the run's file as it was, so each record is taken to have been trained "
            "on. Any that was not makes a leak look smaller"
        )
        return corpus.encoded.examples, ()
    count = len(corpus.train)
    first_epoch = range(min(steps, count // run.settings.records_per_step + 1))
    taken = {number for step in first_epoch for number in step_records(run.settings, count, step)}
    # An example that was not reached may be part of a record that was.
    unreached = set(range(count)) - taken if corpus.encoded.most_examples == 1 else set()
    trained, rest = ([corpus.train[n] for n in sorted(side)] for side in (taken, unreached))
    return trained, [*corpus.held_out, *rest]


def _sampled(
    inside: Sequence[Example], outside: Sequence[Example], most: int
) -> tuple[list[Example], list[Example]]:
    """A record on both sides is a member."""
    members = dict.fromkeys(inside)
    others = [each for each in dict.fromkeys(outside) if each not in members]
    if min(len(members), len(others), most) < 2:
        raise InputError(
            f"the test needs two trained records and two others, and has {len(members)} and "
            f"{len(others)}; give OTHERS, a file of like records that the run was not trained on"
        )
    draw = random.Random(0).sample
    return draw(list(members), min(most, len(members))), draw(others, min(most, len(others)))


def _measure(
    parts: Sequence[Slice], examples: Sequence[Example]
) -> tuple[Scores, Scores, list[set[int]]]:
    """`token_scores`, and the positions in each example at which its token is the likeliest."""
    hits: list[set[int]] = []

    def watched() -> Iterator[Pass]:
        head, trunk, tail = parts
        for batch, logits in run_passes(head, trunk, tail, examples):
            right = logits.by_row(lambda rows, labels: rows.argmax(1) == labels, batch.labels)
            marks = iter(right.tolist())
            for each in batch.examples:
                hits.append({at for at in compress(range(len(each)), each.trained) if next(marks)})
            yield batch, logits

    return *token_scores(watched()), hits


def _second_half(example: Example) -> Passages:
    """What follows the middle of the text that was trained, to the end of that turn."""
    own = [at for at, part in enumerate(example.parts) if part != Part.TEMPLATE]
    if not (own := [at for at in own if example.trained[at]]):
        return []
    rest = own[len(own) // 2 :][:_LONGEST_PASSAGE]
    return [range(rest[0], rest[0] + sum(at == rest[0] + n for n, at in enumerate(rest)))]


def _identifiers(
    example: Example, decode: Callable[[Sequence[int]], str], finder: Finder
) -> Passages:
    """The trained ones that do not stand earlier in the record, from where a model could copy."""
    opening, text = cache(lambda last: decode(example.ids[: last + 1])), decode(example.ids)
    positions, found = range(len(example)), []
    for start, end, kind in finder.spans(text):
        if kind != "rare" and fold(text[start:end]) not in fold(text[:start]):
            first = bisect_right(positions, start, key=lambda at: len(opening(at)))
            # A token can end inside a character.
            last = bisect_left(positions, end, key=lambda at: len(opening(at).rstrip("\ufffd")))
            found.append(positions[first : last + 1])
    return [
        each
        for each in found
        if each and all(example.trained[at] and example.parts[at] != Part.TEMPLATE for at in each)
    ]


def _completion(
    kind: Literal["records", "identifiers"],
    passages: Sequence[Passages],
    hits: Sequence[set[int]],
    base_hits: Sequence[set[int]],
    members: int,
) -> CompletionRate | None:
    def completed(right: Sequence[set[int]], side: slice) -> list[bool]:
        pairs = zip(passages[side], right[side], strict=True)
        return [any(map(marks.issuperset, some)) for some, marks in pairs if some]

    tuned, base = (completed(each, slice(members)) for each in (hits, base_hits))
    held_out = completed(hits, slice(members, None))
    if not tuned:
        return None
    # To finish unseen records as well is to have learned the task. But an identifier that unseen
    # records have too was still learned from the private file.
    controls = [base, held_out] if kind == "records" and held_out else [base]
    flagged = all(net_share(tuned, control).low > 0 for control in controls)
    shares = _share(tuned), _share(base), _share(held_out) if held_out else None
    return CompletionRate(kind, len(tuned), len(held_out), *shares, flagged)


def _share(hits: Sequence[bool]) -> IntervalEstimate:
    low, high = binomtest(sum(hits), len(hits)).proportion_ci()
    return IntervalEstimate(sum(hits) / len(hits), float(low), float(high))


def _note(folder: RunFolder, result: Memorisation, records: int) -> None:
    test = LeakTest(
        made=datetime.now(UTC), step=result.step, records=records, completes=result.completes,
        tells_members=result.tells_members,
    )  # fmt: skip
    try:
        amend_history(folder, lambda history: history.tests.append(test))
    except (OSError, InputError) as error:
        log.warning("this test is not in the run's statement: %s", error)

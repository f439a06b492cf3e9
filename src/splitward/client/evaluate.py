"""Compare a trained run with the untuned model, on records that have reference answers."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import regex
from numpy.typing import NDArray
from rapidfuzz.distance import LCSseq
from scipy import stats

from splitward.client.answering import Answer, Answerer, Prompt, load_run
from splitward.client.consent import Remote
from splitward.client.memory import choose_stream
from splitward.data.encoding import encode
from splitward.data.example import Example, Part
from splitward.data.reading import read_records
from splitward.data.records import Columns, Record
from splitward.errors import InputError
from splitward.files import draft_dir, private_dir, sync_private
from splitward.methods import Channel
from splitward.protections.base import Protection
from splitward.protections.mixins import WarmUpMixin
from splitward.protections.stack import Plugins
from splitward.report.pages import environment
from splitward.schemes.base import Scheme
from splitward.schemes.opening import open_session
from splitward.settings import DtypeChoice, Sampling, Strict
from splitward.storage import Ledger
from splitward.terminal import plural
from splitward.wire.transcript import make_transcript_dir

log = logging.getLogger(__name__)

Measure = Literal["loss", "rouge_l", "exact"]
Interval = tuple[float, float]
Values = NDArray[np.float64]

_NAMES: dict[Measure, str] = {"loss": "Loss", "rouge_l": "ROUGE-L", "exact": "Exact match"}
_RESAMPLES, _TAIL = 2000, 0.025
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+")


class TaskScores(Strict):
    """How well a model does on a file, or by how much one model does better than another.

    Attributes:
        loss: The mean loss of a trained token.
        rouge_l: The mean F1 of the longest common subsequence of words, from 0 to 1.
        exact: The share of answers that equal their reference, but for the spaces around them.
        intervals: The 95% interval of each. None where one record is too few to give it.
    """

    loss: float
    rouge_l: float
    exact: float
    intervals: dict[Measure, Interval | None]


class Evaluation(Strict):
    """What `evaluate` found. It holds no private text.

    Attributes:
        records: How many were scored.
        base: The scores of the untuned model.
        tuned: Those of the run.
        gain: By how much the run is better, record by record. So its `loss` is the fall in loss.
        trained_on: How many of the records are in the run's training set. None if it is too old
            to tell.
        cut_short: How many answers of each model ran into the limit on their length.
        page: The answers side by side.
    """

    records: int
    base: TaskScores
    tuned: TaskScores
    gain: TaskScores
    trained_on: int | None
    cut_short: dict[str, int]
    page: Path

    def table(self) -> list[tuple[str, list[str]]]:
        """Give each measure's name, and its value and interval for base, tuned and gain."""

        def cell(scores: TaskScores, measure: Measure) -> str:
            value, interval = f"{getattr(scores, measure):.3f}", scores.intervals[measure]
            return f"{value} ({interval[0]:.3f} to {interval[1]:.3f})" if interval else value

        columns = self.base, self.tuned, self.gain
        return [(name, [cell(each, key) for each in columns]) for key, name in _NAMES.items()]


@dataclass(frozen=True)
class _Task:
    """A record, split into what a model is asked and what it should answer."""

    record: Record
    prompt: Record
    reference: str


@dataclass(frozen=True)
class _Graded:
    """One model's answers, and its measures on each record."""

    answers: list[Answer]
    loss: Values
    rouge_l: Values
    exact: Values


def evaluate(
    run: Path | str,
    data: Path | str,
    *,
    out: Path | str | None = None,
    remote: Remote = Remote(),
    sampling: Sampling = Sampling(),
    columns: Columns = Columns(),
    batch_size: int | None = None,
    protect: str | None = None,
    plugins: Plugins = (),
    model: Path | str | None = None,
    device: str = "auto",
    dtype: DtypeChoice | None = None,
    memory: float | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Evaluation:
    """Score a trained run and the untuned model on the same records.

    Args:
        run: The folder that `train` wrote.
        data: Records that the run was not trained on, with their responses.
        out: The folder for `eval.html`, which is as private as the data. By default the run's.
        remote: The servers, and the grounds for using them. A plan covers none of these records.
        sampling: How tokens are chosen, and where an answer ends.
        columns: Where the text is, if not as in the run's own file.
        batch_size: The most prompts at once. By default 32 to 128, as memory allows.
        protect: The SPEC of a scheme for inference, to add to the run's own protections.
        plugins: The classes that were passed to `train`, if any, or that `protect` names.
        model: Where the run's base model is now, if it has moved.
        device: A PyTorch device. "auto" is CUDA if present.
        dtype: By default the run's.
        memory: At home, the most GiB of memory that the process may take.
        progress: Called after each batch, with the answers of both models so far and their total.

    Returns:
        Both models' scores and the gain, each with 95% intervals.

    Raises:
        InputError: As `generate` does, or if no record has a response.
        SplitwardError: If a server stays out of reach.

    Example:
        >>> found = splitward.evaluate("run", "held_out.jsonl")
        >>> found.gain.rouge_l, found.gain.intervals["rouge_l"]
    """
    tuned = load_run(run, remote, protect, plugins, model, device, dtype, memory)
    ledger = Ledger(private_dir(Path(out or run)), "eval")
    ledger.require_ours([(page := ledger.folder / "eval.html").name])
    records = list(read_records(data, tuned.run.columns.overridden_by(columns)))
    tasks, examples, owners = _read_tasks(tuned, records)
    trained_on = tuned.folder.count_trained(records, [task.record for task in tasks])
    if trained_on is None:
        log.warning("this run is too old to tell whether it trained on any of these records")
    elif trained_on:
        log.warning(
            "%d of %s are in the run's training set, so its scores are too good",
            *(trained_on, plural(len(tasks), "record")),
        )
    prompts = _encode_prompts(tuned, tasks, sampling.max_new_tokens)
    answerers, marks = {"base": _untuned(tuned), "tuned": tuned}, {}
    for answerer in {each.session.stream: each for each in answerers.values()}.values():
        answerer.make_room(prompts, sampling, batch_size, examples)
    if remote.record:
        make_transcript_dir(remote.record, list(answerers))
    for index, name in enumerate(list(answerers)):
        answerer = answerers.pop(name)
        gc.collect()  # The one before, whose adapter and optimiser would count towards --memory.
        if record := answerer.remote.record:
            answerer.remote = answerer.remote.model_copy(update={"record": record / name})
        answers: list[Answer] = []
        with answerer.connected("eval"):
            losses = np.bincount(owners, answerer.summed_losses(examples))
            for batch in answerer.answer_all(prompts, sampling, batch_size):
                answers += batch
                progress(index * len(tasks) + len(answers), 2 * len(tasks))
        marks[name] = _mark(tasks, answers, losses.astype(float))
    labels = np.bincount(owners, [sum(each.trained) for each in examples]).astype(float)
    found = Evaluation(
        records=len(tasks),
        base=_scores(marks["base"], labels),
        tuned=_scores(marks["tuned"], labels),
        gain=_gain(marks["base"], marks["tuned"], labels),
        trained_on=trained_on,
        cut_short={name: sum(a.cut_short for a in each.answers) for name, each in marks.items()},
        page=page,
    )
    html = environment().get_template("eval.html").render(found=found, tasks=tasks, marks=marks)
    with draft_dir(ledger.folder, "eval") as place:
        (place / page.name).write_text(html, "utf-8", "backslashreplace")
        ledger.put({page.name: sync_private(place / page.name)})
    return found


def _untuned(tuned: Answerer) -> Answerer:
    """The public model, on the same route unless the run's protections would damage it.

    Then it runs on this machine without them, so that nothing is ever sent less protected.
    """
    session, remote = tuned.session, tuned.remote
    specs = session.protections.specs
    if not remote.server or any(map(_damages_a_model, session.protections)):
        if remote.server:
            log.info("the run's protection would damage the untuned model, which so runs here")
        specs, remote = (), Remote()
    # A new adapter changes nothing, and takes less memory than a copy of every weight.
    settings = session.settings.model_copy(update={"full": False})
    checkpoint, folder, stream = session.checkpoint, tuned.folder, session.stream
    if tuned.remote.server:
        stream = choose_stream(checkpoint, settings, specs, remote, None, folder.path, trains=False)
    untuned = open_session(checkpoint, settings, session.cut, specs, folder.secret(), stream=stream)
    return Answerer(folder, untuned, {}, remote, tuned.rewriter)


def _damages_a_model(layer: Protection) -> bool:
    if layer.changes_model or isinstance(layer, WarmUpMixin):
        return True
    return not isinstance(layer, Scheme) and bool(layer.alters - {Channel.BACKWARD})


def _read_tasks(
    tuned: Answerer, records: Sequence[Record]
) -> tuple[list[_Task], Sequence[Example], list[int]]:
    """Give the tasks, their examples as training would make them, and the task of each example."""
    tasks = [task for task in map(_as_task, records) if task]
    if not tasks:
        raise InputError("no record has both a prompt and a response to compare the answer with")
    tuned.rewriter.survey(lambda: (task.record for task in tasks))
    rewritten = (tuned.rewriter.rewrite_record(task.record, n) for n, task in enumerate(tasks))
    limit, windows = tuned.run.settings.max_tokens, bool(tuned.run.windows)
    encoded = encode(rewritten, tuned.tokenizer, limit, windows=windows)
    kept, owners = np.unique(encoded.sources, return_inverse=True)
    if left_out := len(records) - len(kept):
        log.warning("%s left out, with no response or no room for one", plural(left_out, "record"))
    return [tasks[index] for index in kept], encoded.examples, owners.tolist()


def _as_task(record: Record) -> _Task | None:
    """A conversation's last response is its reference, and so is the second half of plain text."""
    if not record.turns:
        gaps = [gap.start() for gap in regex.finditer(r"(?<=\S)\s", record.text.rstrip())]
        middle = gaps[len(gaps) // 2] if gaps else len(record.text) // 2
        return _Task(record, Record(record.text[:middle]), record.text[middle:]) if middle else None
    for index, turn in reversed(list(enumerate(record.turns))):
        if index and turn.role == "assistant" and turn.trained:
            reference = Record(turns=(turn,)).flattened().turns[-1].content
            if reference.strip():
                return _Task(record, replace(record, turns=record.turns[:index]), reference)
    return None


def _encode_prompts(tuned: Answerer, tasks: Sequence[_Task], new_tokens: int) -> list[Prompt]:
    """A prompt that leaves no room for an answer loses its middle, as in training."""
    room = tuned.session.checkpoint.max_positions
    most = min(tuned.longest_prompt, max(room // 2, room - new_tokens))
    prompts = [tuned.encode(task.prompt, any_length=True) for task in tasks]
    if long := [index for index, prompt in enumerate(prompts) if len(prompt) > most]:
        log.warning("%s shortened to %d tokens", plural(len(long), "prompt"), most)
    for index in long:
        prompt, excess = prompts[index], len(prompts[index]) - most
        own = [at for at, part in enumerate(prompt.parts) if part is not Part.TEMPLATE]
        gone = set(own[max(0, len(own) - excess) // 2 :][:excess])
        kept = [at for at in range(len(prompt)) if at not in gone][-most:]
        columns = prompt.ids, prompt.parts, prompt.trained
        shortened = (tuple(column[at] for at in kept) for column in columns)
        prompts[index] = Prompt(*shortened, restore=prompt.restore)  # type: ignore[arg-type, misc]
    return prompts


def rouge_l_of_words(reference: str, answer: str) -> float:
    """Give the F1 of the longest common subsequence of words, in lower case and unstemmed.

    In a script without spaces each character is a word.
    """
    wanted, given = (_WORD.findall(text.lower()) for text in (reference, answer))
    if not wanted:
        return float(reference == answer)
    return 2 * LCSseq.similarity(wanted, given) / (len(wanted) + len(given))


def _mark(tasks: Sequence[_Task], answers: list[Answer], losses: Values) -> _Graded:
    pairs = [
        [text.rpartition("</think>")[2].strip() for text in (task.reference, answer.text)]
        for task, answer in zip(tasks, answers, strict=True)
    ]
    rouge_l = np.array([rouge_l_of_words(*pair) for pair in pairs])
    return _Graded(
        answers, losses, rouge_l, np.array([one == other for one, other in pairs], float)
    )


def _scores(marks: _Graded, labels: Values) -> TaskScores:
    return _summarise(marks.loss, labels, marks.rouge_l, marks.exact, _binomial(marks.exact == 1))


def _gain(base: _Graded, tuned: _Graded, labels: Values) -> TaskScores:
    exact = tuned.exact - base.exact
    # The share won less the share lost. A bootstrap would be sure of no gain where none differ.
    won, lost = _binomial(exact > 0), _binomial(exact < 0)
    interval = won[0] - lost[1], won[1] - lost[0]
    return _summarise(base.loss - tuned.loss, labels, tuned.rouge_l - base.rouge_l, exact, interval)


def _summarise(
    losses: Values, labels: Values, rouge_l: Values, exact: Values, exact_interval: Interval
) -> TaskScores:
    return TaskScores(
        loss=losses.sum() / labels.sum(),
        rouge_l=rouge_l.mean(),
        exact=exact.mean(),
        intervals={
            "loss": _bootstrap(losses, labels),
            "rouge_l": _bootstrap(rouge_l, np.ones_like(rouge_l)),
            "exact": exact_interval,
        },
    )


def _binomial(hits: NDArray[np.bool_]) -> Interval:
    found = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(1 - 2 * _TAIL)
    return float(found.low), float(found.high)


def _bootstrap(sums: Values, counts: Values) -> Interval | None:
    """The interval of a ratio of sums, with whole records drawn again."""
    if (n := len(sums)) < 2:
        return None
    generator = np.random.default_rng(0)
    draws = (generator.integers(n, size=n) for _ in range(_RESAMPLES))
    ratios = [sums[drawn].sum() / counts[drawn].sum() for drawn in draws]
    # Plain percentiles are too narrow on a few records, so they are moved out (Hesterberg 2015).
    tail = stats.norm.cdf(np.sqrt(n / (n - 1)) * stats.t.ppf(_TAIL, n - 1))
    low, high = np.quantile(ratios, [tail, 1 - tail])
    return float(low), float(high)

"""Step 1 of a trial: fine-tune through the real server, and keep the transcripts and the truth."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean

from splitward.attacks.rehearsal import sent_states
from splitward.attacks.view import Oracle, Place
from splitward.auditing.config import AuditConfig, TrialSpec
from splitward.auditing.coverage import count_missed, plant_identifiers
from splitward.auditing.metrics import rouge_l, sample_needed
from splitward.auditing.options import MOST_SAMPLE, AuditOptions, Stage
from splitward.auditing.sample import Sample, SampledRecord, encode_for, one_each
from splitward.data.encoding import labels_of, stop_ids
from splitward.data.example import Example, Part
from splitward.data.records import Record
from splitward.files import private_dir
from splitward.methods import Channel
from splitward.protections.base import Protection
from splitward.protections.stack import ProtectionSpecs, Stack, plugins_in
from splitward.report.format import Bound, Mechanism, Missed, Planted, TaskScore
from splitward.schemes.opening import open_session, scheme_of
from splitward.secret import Secret
from splitward.server.serving import ChildServer, child_server
from splitward.settings import Cut
from splitward.training.session import Session
from splitward.wire.connection import Connection
from splitward.wire.transcript import Recorder, Transcript

GENERATION = "generation"


@dataclass(frozen=True)
class SentSequence:
    """One sequence as the client sent it."""

    length: int
    record: Example | None
    """The user's record as it was before any protection. None for a decoy or public text."""


@dataclass(frozen=True)
class Truth:
    """What only the data owner knows: which record was behind which sequence."""

    sent: Mapping[Place, Sequence[SentSequence]]
    sample: Sample

    @property
    def answers_crossed(self) -> bool:
        """Whether any token of a generated answer was sent."""
        generated = self.sent.get((GENERATION, 0, 0), ())
        return any(row.record and Part.RESPONSE in row.record.parts for row in generated)


@dataclass(frozen=True)
class Recording:
    """Each server's transcript of a run, and what its owner measured along the way."""

    transcripts: Sequence[Transcript]
    truth: Truth | None = None
    """None for a real run, in which no one noted what was sent."""
    oracle: Oracle | None = None
    """Only an attack that declares queries through the private head uses this."""
    task: TaskScore = field(default_factory=TaskScore)
    mechanisms: Sequence[Mechanism] = ()
    missed: Missed | None = None
    planted: Sequence[Planted] = ()


class ChildServers(ExitStack):
    """An audit's own servers, each in a child process. They stop when this context ends."""

    def __init__(self, config: AuditConfig, stacks: Iterable[ProtectionSpecs] = ()) -> None:
        super().__init__()
        self.config = config
        self._plugins = {method for specs in stacks for method in plugins_in(specs)}
        self._started: dict[int, ChildServer] = {}
        if not config.options.ray:
            self.get()  # It starts up while the file is read.

    def get(self, number: int = 1) -> ChildServer:
        """Return a server, which is started on first use, and again if a trial brought it down."""
        if number not in self._started or self._started[number].process.poll() is not None:
            config = self.config
            limits = config.options.model_dump(include={"stream_trunk", "reply_seconds"})
            starting = child_server(
                config.checkpoint, config.compute, plugins=self._plugins, **limits
            )
            self._started[number] = self.enter_context(starting)
        return self._started[number]


def record(
    spec: TrialSpec,
    config: AuditConfig,
    sample: Sample,
    servers: ChildServers,
    folder: Path,
    stage: Stage,
) -> Recording:
    """Fine-tune on the sample under a trial's protections, with the transcripts in `folder`."""
    stage("starting", 0, 1)
    count = scheme_of(spec.protections).servers
    folders = (
        [folder] if count == 1 else [private_dir(folder) / f"server-{n + 1}" for n in range(count)]
    )
    started = [servers.get(n + 1) for n in range(count)]
    session = start_session(spec, config, sample, max_tokens=_longest_sent(spec, config, sample))
    with ExitStack() as stack:
        recorders = [stack.enter_context(Recorder(each, session.manifest)) for each in folders]
        stack.enter_context(_connect(session, started, recorders))
        tuned = fine_tune(session, sample, config.options, stage)

    protections, missed, planted = session.protections, None, []
    if protections.rewrites:
        stage("planting identifiers", 0, 1)
        texts, seed = sample.texts, config.settings.seed
        enough = min(3 * sample_needed(config.options.budget), MOST_SAMPLE)
        rewrite = partial(_rewrite_texts, protections)
        missed = count_missed(texts, rewrite, sample.finder)
        planted = plant_identifiers(texts, rewrite, sample.finder, enough, seed)
    untuned = at_home = None
    # Stand-ins change the loss, so rewritten records need an untuned loss of their own.
    if protections.rewrites or not spec.protections:
        stage("measuring the untuned model", 0, 1)
        untuned = untuned_loss(whole_model(spec.cut, config, sample), started[0], tuned.held_out)
    if not spec.protections:
        at_home = tuned.task.loss
        if config.settings.freeze_head or config.settings.wire_int8:
            with _connect(whole_model(spec.cut, config, sample), started, [None]) as whole:
                at_home = fine_tune(whole, sample, AuditOptions(new_tokens=0), stage).task.loss
    task = tuned.task.model_copy(update={"loss_untuned": untuned, "loss_local_only": at_home})
    oracle = partial(sent_states, session) if count == 1 else None
    mechanisms = describe_mechanisms(protections, sample.summary.repeats * sample.summary.examples)
    transcripts = list(map(Transcript, folders))
    return Recording(transcripts, tuned.truth, oracle, task, mechanisms, missed, planted)


def start_session(
    spec: TrialSpec, config: AuditConfig, sample: Sample, **changes: object
) -> Session:
    """Start the client of a trial, with `changes` to the settings. Nothing is sent yet."""
    settings = config.settings.model_copy(update=changes)
    classes = labels_of(item.example for item in sample.sent if config.checkpoint.is_encoder)
    # The audit's secrets guard nothing real, and the same seed must give the same report.
    secret = Secret.from_seed(settings.seed).derive("audited client")
    return open_session(
        config.checkpoint, settings, spec.cut, spec.protections, secret, classes, keep_sent=True
    )


def _longest_sent(spec: TrialSpec, config: AuditConfig, sample: Sample) -> int:
    """Where a scheme pads every record to the limit, padding past the longest shows nothing new."""
    limit = config.settings.max_tokens
    if not scheme_of(spec.protections).pads_to_max_tokens or len(spec.protections) > 1:
        return limit
    return min(limit, max(8, *(len(item.example) for item in sample.sent)))


@dataclass(frozen=True)
class FineTuned:
    """The truth about what a fine-tune sent, and how good a model it made."""

    truth: Truth
    held_out: Sequence[Example]
    """What the loss was measured on: the records after any rewriting."""
    task: TaskScore


def fine_tune(session: Session, sample: Sample, options: AuditOptions, stage: Stage) -> FineTuned:
    """Train, evaluate and generate, as `train` and `generate` would."""
    session.protections.survey(lambda: (item.record for item in sample.sent + sample.blind))
    train, held_out = (_rewrite(session, items) for items in (sample.train, sample.held_out))
    examples, trainer = [example for example, _ in train], session
    if not scheme_of(session.protections.specs).trains:
        # A scheme for inference serves a run that was trained on the data owner's machine.
        checkpoint, settings = session.checkpoint, session.settings
        trainer = open_session(checkpoint, settings, session.cut, (), Secret.fresh())
    for done, total in trainer.warm_up(examples):
        stage("warming up", done, total)
    steps = session.settings.total_steps(len(train))
    stage("training", 0, steps)
    for result in trainer.train(examples):
        stage("training", result.step, steps)
    if trainer is not session:
        session.load_state_dict(trainer.state_dict())
    stage("evaluating", 0, 1)
    evaluated = [example for example, _ in held_out]
    loss = session.evaluate(evaluated)

    originals, answer_rouge_l = dict(train + held_out), None
    sent: dict[Place, list[SentSequence]] = defaultdict(list)
    for batch in session.sent:
        sequences = [SentSequence(len(each), originals.get(each)) for each in batch.examples]
        sent[batch.phase, batch.step, batch.part] += sequences
    if (options.answers or options.new_tokens) and not session.checkpoint.is_encoder:
        stage("generating", 0, 1)
        sent[GENERATION, 0, 0], answer_rouge_l = _generate(session, held_out, options)
    session.finish()
    task = TaskScore(loss=loss, answer_rouge_l=answer_rouge_l)
    return FineTuned(Truth(dict(sent), sample), evaluated, task)


def _rewrite(session: Session, items: Sequence[SampledRecord]) -> list[tuple[Example, Example]]:
    """Give each record as the protections rewrite it, and as it was."""
    protections = session.protections
    if not protections.rewrites:
        return [(item.example, item.example) for item in items]
    rewritten = [protections.rewrite_record(item.record, n) for n, item in enumerate(items)]
    encoded = encode_for(session.checkpoint, session.settings.max_tokens, rewritten)
    return [(example, items[source].example) for source, example in one_each(encoded).items()]


def _rewrite_texts(protections: Stack, texts: Sequence[str]) -> list[str]:
    """Rewrite texts as a file of prompts would be."""
    protections.survey(lambda: map(Record, texts))
    return list(map(protections.rewrite, texts))


def _generate(
    session: Session, held_out: Sequence[tuple[Example, Example]], options: AuditOptions
) -> tuple[list[SentSequence], float | None]:
    """Answer each held-out prompt. Give what crossed, and the ROUGE-L of whole answers."""
    tokenizer = session.checkpoint.tokenizer
    prompts = [opening(example) for example, _ in held_out]
    references = [answer(original) for _, original in held_out]
    limit = max([options.new_tokens, *(map(len, references) if options.answers else ())])
    generated: list[list[int]] = [[] for _ in prompts]
    for row, token in session.generate(prompts, stop_ids(tokenizer), limit):
        generated[row].append(token)
    # The last token that the limit allows is chosen by the client, and never sent.
    crossed = [tokens[: limit - 1] for tokens in generated]
    sent = [
        SentSequence(len(prompt) + len(tokens), continued(opening(original), tokens))
        for prompt, (_, original), tokens in zip(prompts, held_out, crossed, strict=True)
    ]
    if not options.answers:
        return sent, None
    texts = [session.protections.restore(str(tokenizer.decode(each))) for each in generated]
    answers = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
    return sent, fmean(map(rouge_l, references, answers))


def whole_model(cut: Cut, config: AuditConfig, sample: Sample) -> Session:
    """Start a session that computes what the whole model would at home.

    Its callers connect it to the audit's own server, unrecorded, so the trunk is held only once.
    """
    return start_session(TrialSpec(cut, ()), config, sample, freeze_head=False, wire_int8=False)


def untuned_loss(whole: Session, server: ChildServer, held_out: Sequence[Example]) -> float:
    """Measure the public model's loss on these records, before any training."""
    with _connect(whole, [server], [None]):
        loss = whole.evaluate(held_out)
        whole.close()
    return loss


@contextmanager
def _connect(
    session: Session, servers: Sequence[ChildServer], recorders: Sequence[Recorder | None]
) -> Iterator[Session]:
    connections = [Connection(s.dial, to) for s, to in zip(servers, recorders, strict=True)]
    with ExitStack() as stack:
        for connection in connections:
            stack.callback(connection.hang_up)
        session.connect(*connections)
        yield session


def describe_mechanisms(stack: Stack, repeats: int) -> list[Mechanism]:
    """Describe each protection, with its bounds when a record is trained on `repeats` times."""

    def sends(layer: Protection) -> int:
        # A held-out prompt goes forward twice: to be evaluated, and to be answered.
        return max(repeats, 2) if Channel.FORWARD in layer.covers else repeats

    return [
        Mechanism(
            name=layer.name,
            summary=layer.summary,
            source=layer.source,
            covers=sorted(layer.covers),
            utility=layer.utility,
            bounds=[Bound(**asdict(each)) for each in stack.guarantees(layer, sends(layer))],
        )
        for layer in stack
    ]


def opening(example: Example) -> Example:
    """What a user would type: all before the first response, or half of a plain text."""
    if Part.PROMPT in example.parts:
        return cut_at(example, example.trained.index(True))
    half = cut_at(example, (len(example) + 1) // 2)
    parts = tuple(Part.TEMPLATE if part is Part.TEMPLATE else Part.PROMPT for part in half.parts)
    return Example(half.ids, parts, half.trained)


def answer(example: Example) -> list[int]:
    """The tokens that should follow `opening`."""
    start = len(opening(example))
    end = (*example.trained, False).index(False, start)
    while end > start and example.parts[end - 1] is Part.TEMPLATE:
        end -= 1
    return list(example.ids[start:end])


def continued(prompt: Example, tokens: Sequence[int]) -> Example:
    """A prompt with these tokens as its response."""
    return Example(
        (*prompt.ids, *tokens),
        prompt.parts + (Part.RESPONSE,) * len(tokens),
        prompt.trained + (True,) * len(tokens),
    )


def cut_at(example: Example, stop: int) -> Example:
    """The first `stop` tokens of an example."""
    return Example(example.ids[:stop], example.parts[:stop], example.trained[:stop])

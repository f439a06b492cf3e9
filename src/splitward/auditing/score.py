"""Step 3 of a trial: score the attacks' guesses against what was sent and against what was not."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from statistics import fmean
from typing import get_args

from rapidfuzz.distance import LCSseq

from splitward.attacks.base import NO_GUESS
from splitward.attacks.view import ServerView
from splitward.auditing.attack import AttackRun, Group, Outcomes, Target, Windows
from splitward.auditing.config import AuditConfig, TrialSpec
from splitward.auditing.folder import ScoredTrial
from splitward.auditing.games import ask_metadata, infer_members, tell_apart
from splitward.auditing.identifiers import Finder, Identifier, Sought
from splitward.auditing.metrics import (
    Pair,
    SharedText,
    Tokens,
    assign,
    bleu,
    labels_read,
    net_mean,
    net_share,
    positions,
    rouge_l,
    twins,
    with_response_of,
)
from splitward.auditing.options import DISTINGUISHING_ATTACK, AuditOptions, Stage
from splitward.auditing.record import GENERATION, Recording, answer, continued, opening
from splitward.auditing.sample import Sample
from splitward.auditing.verdict import is_exhausted, reads_most, shows_leak
from splitward.data.example import Example, Part
from splitward.methods import Channel
from splitward.report.format import (
    AttackResult,
    ChannelTraffic,
    Figure,
    Kind,
    PartName,
    PartScore,
    TrialScores,
    WindowScore,
)
from splitward.report.pages import RecoveredText, compare
from splitward.report.wording import worst
from splitward.schemes.base import Scheme
from splitward.schemes.opening import scheme_of
from splitward.wire.transcript import Transcript

SHOWN = 64
"""The most records that recovered.html shows of one attack."""
_FEW_GAMES, _GAMES = 16, 160
"""Records of each phase to tell apart, once a leak is certain and before."""

Detokenize = Callable[[list[int]], str]
Scope = Callable[[Example], list[int]]

_Counts = tuple[Mapping[str, int], Mapping[str, int]]
"""For each identifier, how many records hold it and how many guesses."""
_CERTAIN = frozenset(get_args(Kind)) - {"rare"}
GAP = "\N{HORIZONTAL ELLIPSIS}"


def supervised(record: Example) -> list[int]:
    """The positions that a gradient's labels can name."""
    return [i for i in positions(record) if record.trained[i]]


def runs(tokens: Tokens, detokenize: Detokenize) -> list[str]:
    """The text of each unbroken stretch of tokens."""
    stretches = groupby(tokens, key=lambda token: token != NO_GUESS)
    return [detokenize(list(stretch)) for known, stretch in stretches if known]


@dataclass(frozen=True)
class Generated:
    """What scoring must know of a window whose responses a model wrote."""

    identifiers: Set[str]
    """The user's own, since those that a model invents are no secret."""
    from_text: bool = False
    """Whether the prompts are the first halves of plain texts."""


@dataclass(frozen=True)
class Scorer:
    """Scores guesses against the records that were sent, and against some that were not."""

    blind: Sequence[Example]
    """Records from the same file that were never sent."""
    detokenize: Detokenize
    generated: Generated | None = None
    finder: Finder = field(default_factory=Finder)
    _found: dict[tuple[Example, Part | None], set[Identifier]] = field(default_factory=dict)

    @cached_property
    def _shared(self) -> SharedText:
        return SharedText(self.blind)

    def score(
        self,
        window: str,
        guesses: Sequence[Tokens],
        sent: Sequence[Example],
        scope: Scope = positions,
        own: Sequence[Pair] = (),
    ) -> tuple[WindowScore, list[Pair]]:
        """Score one window, and give each record with the guess that was assigned to it.

        `scope` gives the tokens that the headline figures count. Each part is judged whole.
        `own` has each record with the guess that was made of it, where that is known.
        """
        sent = list(dict.fromkeys(sent))
        real, never_sent = assign(guesses, sent), twins(sent, self.blind)
        unsent = list(map(self._shared.scramble, never_sent))
        if self.generated:
            # A model's text is easier to guess than a person's. So the blind control is its own
            # answers, each kept from the guess that was made of it.
            answered = list(map(with_response_of, unsent, sent))
            blind = assign(guesses, answered, barred=[pair.guess for pair in real])
        else:
            blind = assign(guesses, unsent)
        names = self.part_names(sent)
        mentions = {
            part: [self._mentions(records, part) for records in (sent, never_sent)]
            for part in (None, *names)
        }
        sought = {each.text for some in mentions.values() for side in some for each in side}
        read = self._count_read(sought, guesses, [*real, *blind], [*sent, *never_sent])
        crossed = {each.text for each in mentions[None][0]}

        def identifiers(part: Part | None, kinds: Set[Kind] = _CERTAIN) -> Figure | None:
            here, others = (_of_kinds(side, kinds) for side in mentions[part])
            # A name that recurs in the file is in the blind records too, and is still no guess.
            guessed = {text: read[text] for text in others if text not in crossed}
            return _identifiers_read((here, read), (others, guessed))

        kinds = {
            kind: identifiers(None, {kind, "name"} if kind == "rare" else {kind})
            for kind in sorted({each.kind for each in mentions[None][0]})
        }
        labels = labels_read(own, self.blind) if "response" in names.values() else None
        tokens = sum(len(scope(record)) for record in sent)
        score = WindowScore(
            window=window,
            records=len(sent),
            tokens=tokens,
            token_accuracy=sum(pair.exact(scope(pair.record)) for pair in real) / max(tokens, 1),
            rouge_l=fmean(_per_record(real, scope, rouge_l) or [0.0]),
            blind_rouge_l=fmean(_per_record(blind, scope, rouge_l) or [0.0]),
            ap=fmean(fmean(_per_record(real, _scope_of(part), bleu)) for part in names),
            identifiers=identifiers(None),
            kinds={kind: figure for kind, figure in kinds.items() if figure},
            shared=self._shared.read(real),
            aligned=self._shared.is_aligned(sent),
            parts=[
                _part(name, _scope_of(part), real, blind, identifiers(part), labels)
                for part, name in names.items()
            ],
        )
        return score, real

    def part_names(self, records: Sequence[Example]) -> dict[Part, PartName]:
        """The parts that these records have. With no prompt, a response is just text."""
        present = {part for record in records for part in record.parts}
        names: dict[Part, PartName] = {
            Part.PROMPT: "text" if self.generated and self.generated.from_text else "prompt",
            Part.RESPONSE: "response" if Part.PROMPT in present else "text",
        }
        return {part: name for part, name in names.items() if part in present}

    def identifiers_of(self, record: Example, part: Part | None = None) -> Set[Identifier]:
        """Kept, since every attack is scored on the same records."""
        if (record, part) not in self._found:
            inside = set(positions(record, part))
            tokens = [token if i in inside else NO_GUESS for i, token in enumerate(record.ids)]
            texts = runs(tokens, self.detokenize)
            self._found[record, part] = {each for text in texts for each in self.finder.find(text)}
        return self._found[record, part]

    def _count_read(
        self,
        identifiers: Set[str],
        guesses: Sequence[Tokens],
        pairs: Sequence[Pair],
        records: Sequence[Example],
    ) -> Counter[str]:
        """How many guesses hold each identifier. `pairs` has the guess for each of `records`.

        Any guess counts, since a server needs no pairing to use a name. But a year or an everyday
        word tells nothing unless it is read in a record that has it.
        """
        sought = Sought(identifiers, self.finder.is_ordinary)
        texts = {id(guess): GAP.join(runs(guess, self.detokenize)) for guess in guesses}
        within = {key: sought.within(text) for key, text in texts.items()}
        commonplace = set(filter(self.finder.is_commonplace, identifiers))
        read = Counter(each for guess in guesses for each in within[id(guess)] - commonplace)
        for pair, record in zip(pairs, records, strict=True):
            own = {each.text for each in self.identifiers_of(record)}
            read.update(within[id(pair.guess)] & commonplace & own)
        return read

    def _mentions(self, records: Sequence[Example], part: Part | None) -> Counter[Identifier]:
        """How many of the records hold each identifier."""
        private = self.generated.identifiers if self.generated else None
        return Counter(
            each
            for record in set(records)
            for each in self.identifiers_of(record, part)
            if private is None or each.text in private
        )


def _of_kinds(mentions: Mapping[Identifier, int], kinds: Set[Kind]) -> dict[str, int]:
    found: Counter[str] = Counter()
    for each, count in mentions.items():
        if each.kind in kinds:
            found[each.text] = max(found[each.text], count)
    return dict(found)


def _identifiers_read(real: _Counts, blind: _Counts) -> Figure | None:
    """The clearer of two shares.

    By distinct identifiers, one reading gives a recurring name away. By mentions, one name in every
    record weighs as much as all the others.
    """

    def hits(counts: _Counts, most: int) -> list[bool]:
        held, read = counts
        return [n < read.get(text, 0) for text in held for n in range(min(most, held[text]))]

    if not real[0]:
        return None
    shares = (net_share(hits(real, most), hits(blind, most)) for most in (sys.maxsize, 1))
    return max(shares, key=lambda figure: (figure.low, figure.value))


def _part(
    name: PartName,
    scope: Scope,
    real: list[Pair],
    blind: list[Pair],
    identifiers: Figure | None,
    labels: Figure | None,
) -> PartScore:
    return PartScore(
        part=name,
        leak=net_mean(
            _per_record(real, scope, rouge_l), _per_record(blind, scope, rouge_l) or [0.0]
        ),
        records=net_share(
            [share > 0.5 for share in _per_record(real, scope, _recall)],
            [share > 0.5 for share in _per_record(blind, scope, _recall)],
        ),
        identifiers=identifiers,
        labels=labels if name == "response" else None,
    )


def _scope_of(part: Part) -> Scope:
    return lambda record: positions(record, part)


def _recall(truth: Tokens, guess: Tokens) -> float:
    return LCSseq.similarity(truth, guess) / len(truth)


def _per_record(
    pairs: list[Pair], scope: Scope, measure: Callable[[Tokens, Tokens], float]
) -> list[float]:
    """One score for each distinct record with text in scope, so that repeats do not inflate n."""
    scores: dict[Example, list[float]] = defaultdict(list)
    for pair in pairs:
        if inside := scope(pair.record):
            scores[pair.record].append(measure(*pair.texts(inside)))
    return [fmean(repeats) for repeats in scores.values()]


References = Callable[[str, Sequence[Tokens], Sequence[Example]], tuple[Sequence[Example], Scorer]]
"""From a window's name, its guesses and its known records: what to score against, and how."""


def sample_references(sample: Sample, config: AuditConfig) -> References:
    """Score against the records that were sent, with the sample's blind ones as the control."""
    blind, options = [item.example for item in sample.blind], config.options
    scorer = Scorer(blind, config.detokenize, finder=sample.finder)
    limit = None if options.answers else max(1, options.new_tokens - 1)
    real = [item.example for item in sample.sent] + blind
    generated = Scorer(
        [continued(opening(example), answer(example)[:limit]) for example in blind],
        config.detokenize,
        Generated(
            {each.text for record in real for each in scorer.identifiers_of(record)},
            all(Part.PROMPT not in record.parts for record in real),
        ),
        sample.finder,
    )
    return lambda window, _, records: (records, generated if window == GENERATION else scorer)


def score(
    outcomes: Outcomes,
    recording: Recording,
    references: References,
    spec: TrialSpec,
    config: AuditConfig,
    stage: Stage,
) -> ScoredTrial:
    """Score each server's attacks apart, then play the games that need to know what was sent."""
    options, truth = config.options, recording.truth
    servers = [target for target in outcomes if not target.joined]
    attacks: list[AttackResult] = []
    recovered: list[RecoveredText] = []
    skipped: list[str] = []
    for target in servers:
        scored = _score_in_turn(outcomes[target], target, references, spec, options)
        ran = {each.result.name for each in scored}
        skipped += [str(a) for a in spec.attacks if target.exhausted and str(a) not in ran]
        attacks += [each.result for each in scored]
        recovered += _show_best(scored)
    joined = [score_attack(run, t, references) for t in outcomes if t.joined for run in outcomes[t]]

    traffic = count_traffic(scheme_of(spec.protections), recording.transcripts)
    channels = crossed_channels(traffic, servers[0].view)
    unsampled, games, members = list(servers[-1].skipped), None, []
    if truth and not (config.checkpoint.is_encoder or truth.answers_crossed):
        unsampled = list(dict.fromkeys([*unsampled, GENERATION]))
    if truth and spec.tell_apart:
        stage("telling known records apart", 0, 1)
        certain = shows_leak(attacks, "text", options.budget)
        most = _FEW_GAMES if certain else max(_GAMES, config.window_size)
        # Whoever reads most of a record can tell it from another. Its length is a leak of its own.
        played = (each for each in channels if each != Channel.RESPONSE)
        moot = spec.skips and certain and all(reads_most(attacks, each) for each in played)
        skipped += [DISTINGUISHING_ATTACK] * moot
        games = tell_apart(servers, most, config.settings.seed, lengths_only=moot)
    if truth and spec.infer_members:
        stage("telling trained records from others", 0, 1)
        members = infer_members(servers[0].view, truth.sample)

    covered = {channel for each in spec.protections for channel in each.method.covers}
    scores = TrialScores(
        cut=spec.blocks,
        protect=spec.protect,
        assumption=spec.assumption,
        recorded=truth is None,
        task=recording.task,
        mechanisms=list(recording.mechanisms),
        missed=recording.missed,
        planted=list(recording.planted),
        attacks=attacks,
        skipped=list(dict.fromkeys(skipped)),
        joined=joined[0].result if joined else None,
        distinguish=games,
        membership=members,
        metadata=ask_metadata(servers[0].view, truth.sent) if truth else [],
        traffic=traffic,
        channels=channels,
        open_channels=[channel for channel in channels if channel not in covered],
        unsampled=unsampled,
        file_share=len(truth.sample.sent) / truth.sample.summary.records if truth else None,
    )
    return ScoredTrial(scores=scores, recovered=recovered)


@dataclass(frozen=True)
class ScoredAttack:
    """An attack's result and, for each window, its pairs of record and guess and their scorer."""

    result: AttackResult
    pairs: Mapping[str, tuple[list[Pair], Scorer]]


def _score_in_turn(
    runs: Iterable[AttackRun],
    target: Target,
    references: References,
    spec: TrialSpec,
    options: AuditOptions,
) -> list[ScoredAttack]:
    """Score each attack as it ends, and stop those that the scores have made needless."""
    scored = []
    for run in runs:
        scored.append(score_attack(run, target, references))
        results, channel = [each.result for each in scored], run.attack.method.channel
        if shows_leak(results, options.guard, options.budget):
            if spec.stop_at_leak:
                break
            if spec.skips and is_exhausted(results, channel, options.budget):
                target.exhausted.add(channel)
    return scored


def score_attack(run: AttackRun, target: Target, references: References) -> ScoredAttack:
    """Score one attack in each window of which it read anything."""
    method, outcome = run.attack.method, run.outcome
    windows, pairs = [], {}
    chosen = _merge_windows(target.windows) if run.spot_check else target.windows
    for name, window in chosen.items():
        if read := [g for g in window if any(each in outcome.guesses for each in g.sequences)]:
            found, matched, scorer = _score_window(name, read, run, references)
            windows.append(found)
            pairs[name] = matched, scorer
    result = AttackResult(
        name=str(run.attack),
        channel=method.channel,
        server=target.server,
        status=outcome.status,
        reason=outcome.reason or None,
        adapted=all(map(method.adapts_to, target.view.protections)),
        doubt=outcome.doubt or None,
        spot_check=run.spot_check,
        pools=method.pools,
        source=method.source,
        assumes=list(method.assumes),
        windows=windows,
    )
    if not (highest := worst([result])):
        return ScoredAttack(result, pairs)
    # Pooled over the windows, whose own figures are what the verdict rests on.
    tokens, records = sum(w.tokens for w in windows), sum(w.records for w in windows)
    pooled = {
        name: sum(getattr(w, name) * w.records for w in windows) / records
        for name in ("rouge_l", "blind_rouge_l", "ap")
    }
    pooled |= {
        "leak": highest.figure.value,
        "tokens": tokens,
        "token_accuracy": sum(w.token_accuracy * w.tokens for w in windows) / max(tokens, 1),
        "fit_seconds": outcome.fit_seconds,
        "attack_seconds": outcome.attack_seconds,
    }
    return ScoredAttack(result.model_copy(update=pooled), pairs)


def _merge_windows(windows: Windows) -> Windows:
    """A few sequences must be scored together: one record a window could never show a leak."""
    merged = {name: window for name, window in windows.items() if name == GENERATION}
    rest = {id(g): g for name, window in windows.items() if name != GENERATION for g in window}
    return {"sampled": list(rest.values())} | merged


def _score_window(
    name: str, groups: Sequence[Group], run: AttackRun, references: References
) -> tuple[WindowScore, list[Pair], Scorer]:
    made, channel = run.outcome.guesses, run.attack.method.channel
    guesses = [made[each].ids.tolist() for g in groups for each in g.sequences if each in made]
    sent, scorer = references(name, guesses, [record for g in groups for record in g.records])
    # Some attacks on the server's outputs guess whole records, and others responses alone.
    whole = channel == Channel.RESPONSE and all(NO_GUESS not in guess[1:] for guess in guesses)
    scope = positions if channel == Channel.FORWARD or whole else supervised
    known = (pair for group in groups for pair in group.pairs)
    own = [Pair(record, made[each].ids.tolist()) for each, record in known if each in made]
    return *scorer.score(name, guesses, sent, scope, own), scorer


def _show_best(scored: Sequence[ScoredAttack]) -> Iterator[RecoveredText]:
    """For each channel, set what its best attack read beside the true text."""
    for channel in Channel:
        if not (best := worst((each.result for each in scored), channel=channel)):
            continue
        pairs, scorer = next(e for e in scored if e.result is best.attack).pairs[best.window]
        names = scorer.part_names([pair.record for pair in pairs])
        records = [
            [
                compare(name, *pair.texts(scope), scorer.detokenize)
                for part, name in names.items()
                if (scope := positions(pair.record, part))
            ]
            for pair in pairs[:SHOWN]
        ]
        name = best.attack.name
        yield RecoveredText(attack=name, channel=channel, window=best.window, records=records)


def count_traffic(scheme: type[Scheme], transcripts: Sequence[Transcript]) -> list[ChannelTraffic]:
    """Count what crossed. Bytes are summed over the servers, and a token counts only once."""
    rows: dict[tuple[str, Channel], Counter[str]] = defaultdict(Counter)
    counted = set()
    for each in (found for one in transcripts for found in scheme.read_transfers(one)):
        mode, phase, _, part = each.place
        request, reply = each.exchange.request, each.exchange.reply
        sizes = {Channel.FORWARD: request.size, Channel.RESPONSE: reply.size if reply else 0}
        sequences = 0 if mode == "generate" and part > 0 else each.sequences
        if each.backward:
            sizes = {Channel.BACKWARD: sum(sizes.values())}
        for channel, size in sizes.items():
            rows[phase, channel]["bytes"] += size
            if (key := (each.place, each.sequences, channel)) not in counted:
                counted.add(key)
                rows[phase, channel].update(tokens=each.tokens, sequences=sequences)
    return [ChannelTraffic(phase=p, channel=c, **counts) for (p, c), counts in rows.items()]


def crossed_channels(traffic: Sequence[ChannelTraffic], view: ServerView) -> list[str]:
    """List the channels that a verdict needs an attack on. If nothing was counted, that is all."""
    crossed = {row.channel for row in traffic} or set(Channel)
    # A scheme that does not say which messages are its gradients must not be spared an attack.
    if any(each.has_gradient for each in view.sequences):
        crossed.add(Channel.BACKWARD)
    if view.knowledge.checkpoint.is_encoder:
        crossed.discard(Channel.RESPONSE)  # An encoder's outputs predict no token.
    return [channel.value for channel in Channel if channel in crossed]

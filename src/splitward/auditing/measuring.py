"""Run attacks on a transcript's windows, and score what they return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from splitward.attacks.attacker import Attacker, Outcome
from splitward.attacks.base import NO_GUESS, Attack
from splitward.auditing.choosing import Design
from splitward.auditing.matching import Pair, Tokens, positions
from splitward.auditing.running import GENERATION, Stage
from splitward.auditing.scores import Scorer, supervised
from splitward.auditing.windows import Group, Windows
from splitward.data.example import Example
from splitward.methods import Channel, Spec
from splitward.report.findings import worst
from splitward.report.format import AttackResult, WindowScore
from splitward.report.recovered import Exhibit, compare

SHOWN = 64
"""The most records in one exhibit of recovered.html."""

Truth = Callable[[str, Sequence[Tokens], Sequence[Example]], tuple[Sequence[Example], Scorer]]
"""From a window's name, its guesses and its known records: what to score against, and how."""


@dataclass(frozen=True)
class _Scored:
    score: WindowScore
    pairs: list[Pair]
    scorer: Scorer


def measure(
    attacker: Attacker,
    design: Design,
    windows: Windows,
    truth: Truth,
    stage: Stage,
    settled: Callable[[Sequence[AttackResult]], bool] = lambda results: False,
) -> tuple[list[AttackResult], list[Exhibit]]:
    """Each attack's result, and for each channel what its best attack read."""
    # Windows overlap in a short run. Each sequence is still attacked once.
    chosen = {each for window in windows.values() for group in window for each in group.sightings}
    targets = [sighting for sighting in attacker.sightings if sighting in chosen]
    results, scored = [], {}
    for done, spec in enumerate(design.attacks):
        stage(f"attacking with {spec.method.name}", done, len(design.attacks))
        outcome = attacker.run(spec, targets, limited=design.limited)
        if outcome.guesses and all((g.ids == NO_GUESS).all() for g in outcome.guesses.values()):
            outcome = replace(outcome, status="failed", guesses={}, reason="it guessed no token")
        most = spec.method.most_sequences if design.limited else None
        spot_check = len(outcome.guesses) == most != len(targets)
        scored[str(spec)] = {
            name: found
            for name, window in (_merged(windows) if spot_check else windows).items()
            if (found := _score(name, window, outcome, spec.method.channel, truth))
        }
        results.append(_result(spec, attacker, outcome, scored[str(spec)]))
        results[-1].spot_check = spot_check
        if settled(results):
            break
    exhibits = [
        _exhibit(best.attack, scored[best.attack.name][best.window])
        for channel in Channel
        if (best := worst(results, channel=channel))
    ]
    return results, exhibits


def _merged(windows: Windows) -> Windows:
    """A few sequences must be scored together: one record a window could never show a leak."""
    merged = {name: window for name, window in windows.items() if name == GENERATION}
    rest = {id(g): g for name, window in windows.items() if name != GENERATION for g in window}
    return {"sampled": list(rest.values())} | merged


def _score(
    name: str, window: Sequence[Group], outcome: Outcome, channel: Channel, truth: Truth
) -> _Scored | None:
    read = [group for group in window if any(s in outcome.guesses for s in group.sightings)]
    if not read:
        return None
    found = (outcome.guesses.get(sighting) for group in read for sighting in group.sightings)
    guesses = [guess.ids.tolist() for guess in found if guess is not None]
    sent, scorer = truth(name, guesses, [record for group in read for record in group.records])
    scope = (
        positions if channel == Channel.FORWARD or _reads_prompts(channel, guesses) else supervised
    )
    own = [
        Pair(record, outcome.guesses[sighting].ids.tolist())
        for group in read
        for sighting, record in group.pairs
        if sighting in outcome.guesses
    ]
    return _Scored(*scorer.score(name, guesses, sent, scope, own), scorer)


def _reads_prompts(channel: Channel, guesses: Sequence[Tokens]) -> bool:
    """Some attacks on the server's outputs guess whole records, and others responses alone."""
    return channel == Channel.RESPONSE and all(NO_GUESS not in guess[1:] for guess in guesses)


def _result(
    spec: Spec[Attack], attacker: Attacker, outcome: Outcome, scored: Mapping[str, _Scored]
) -> AttackResult:
    result = AttackResult(
        name=str(spec),
        channel=spec.method.channel,
        status=outcome.status,
        reason=outcome.reason or None,
        adapted=all(map(spec.method.adapts_to, attacker.protections)),
        pools=spec.method.pools,
        source=spec.method.source,
        assumes=list(spec.method.assumes),
        windows=[found.score for found in scored.values()],
    )
    if not (found := worst([result])):
        return result
    # Pooled over the windows, whose own figures are what the verdict rests on.
    windows = result.windows
    tokens, records = sum(w.tokens for w in windows), sum(w.records for w in windows)
    pooled = {
        name: sum(getattr(w, name) * w.records for w in windows) / records
        for name in ("rouge_l", "blind_rouge_l", "ap")
    }
    return result.model_copy(
        update=pooled
        | {
            "leak": found.figure.value,
            "tokens": tokens,
            "token_accuracy": sum(w.token_accuracy * w.tokens for w in windows) / max(tokens, 1),
            "fit_seconds": outcome.fit_seconds,
            "attack_seconds": outcome.attack_seconds,
        }
    )


def _exhibit(attack: AttackResult, scored: _Scored) -> Exhibit:
    names = scored.scorer.part_names([pair.record for pair in scored.pairs])
    records = [
        [
            compare(name, *pair.texts(scope), scored.scorer.decode)
            for part, name in names.items()
            if (scope := positions(pair.record, part))
        ]
        for pair in scored.pairs[:SHOWN]
    ]
    return Exhibit(
        attack=attack.name, channel=attack.channel, window=scored.score.window, records=records
    )

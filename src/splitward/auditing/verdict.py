"""Step 4 of a trial: decide its verdict from its scores and those of its positive control.

A verdict claims only what was measured. Scores of single records cannot see text that records
share, what tells records apart without spelling them, or an identifier that no finder knew, so
each of those is a doubt of its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import ceil

from splitward.auditing.metrics import sample_needed
from splitward.auditing.options import (
    DISTINGUISHING_ATTACK,
    LISTED_TERMS,
    PADDING,
    PADDING_PACE,
    POOLING_ATTACK,
)
from splitward.auditing.record import GENERATION
from splitward.plan_file import Guards
from splitward.report.format import (
    SHARED_TEXT,
    SIZES_AND_TIMING,
    AttackResult,
    Game,
    Kind,
    Reason,
    Trial,
    TrialScores,
    Verdict,
    WindowScore,
)
from splitward.report.wording import (
    BLIND_LIMIT,
    CHANNELS,
    KINDS,
    Finding,
    describe,
    describe_game,
    describe_planted,
    findings,
    matching,
    percent,
    subject,
    window_words,
    worst,
)

CONTROL_LEAK = 0.5
"""What an attack must recover from an unprotected trial for its failure elsewhere to count."""

EXACT = 0.95
NEARLY_ALL = 0.99

SPOT_CHECK_SLACK = 0.1
"""How far over the budget chance alone may put an estimate from a handful of records."""

SURE = 3.5
"""Standard deviations of evidence. Chance gives that to one of eight clues in about 300 trials."""
MOST_ADVANTAGE = 0.4
"""The most that the sample may leave open: 7 answers right in 10. Holding a coin toss to a budget
of 0.05 would take thousands of records, so the test of evidence does the finer work."""
CONTROL_ADVANTAGE = 0.5
LEAST_FILE_SHARE = 0.25
"""With less, a real run would average the noise on shared text down to under half the audit's."""


def judge(
    scores: TrialScores, control: TrialScores, budget: float, guards: Guards = "text"
) -> Trial:
    """Judge a trial against the leak budget. `control` is the same attacks with no protection."""
    verdict, reasons = _decide(scores, control, budget, guards)
    found, kinds, gaps = worst(scores.attacks), [], []
    if verdict in ("resisted", "proven"):
        kinds = _kinds_resisted(scores, budget)
        gaps = list(_unmeasured(scores, guards, budget))
    elif verdict == "leaks":
        gaps = list(_unattacked(scores))
    leak = found.figure.value if found else None
    task = scores.task if scores.recorded else scores.task.with_controls(control.task)
    fields = dict(scores, task=task, verdict=verdict, leak=leak, reasons=reasons, kinds=kinds)
    return Trial.model_validate(fields | {"unmeasured": gaps})


def guarded_findings(attacks: Iterable[AttackResult], guards: Guards) -> list[Finding]:
    """The figures that are held to the budget. A word that is merely rare is text."""
    return findings(attacks) if guards == "text" else matching(attacks, "identifiers")


def shows_leak(attacks: Iterable[AttackResult], guards: Guards, budget: float) -> bool:
    """Tell whether any guarded figure is over the budget, beyond doubt."""
    return any(found.figure.low > budget for found in guarded_findings(attacks, guards))


def is_exhausted(attacks: Sequence[AttackResult], channel: str, budget: float) -> bool:
    """Tell whether no attack could raise any of a channel's figures by more than a point."""
    alike = defaultdict(list)
    for found in findings(each for each in attacks if each.channel == channel and each.vouches):
        alike[found.name, found.part, found.kind].append(found.figure)
    # A figure is that of the worst window, unless that is too small to show a leak.
    return bool(alike) and all(
        any(each.raw >= NEARLY_ALL and each.low > budget for each in windows)
        or all(each.raw >= NEARLY_ALL for each in windows)
        for windows in alike.values()
    )


def reads_most(attacks: Sequence[AttackResult], channel: str) -> bool:
    """Tell whether over half of some part of the records was read on a channel, beyond doubt."""
    return any(found.figure.low > CONTROL_LEAK for found in matching(attacks, channel=channel))


def _decide(
    trial: TrialScores, control: TrialScores, budget: float, guards: Guards
) -> tuple[Verdict, list[Reason]]:
    figures = guarded_findings(trial.attacks, guards)
    if leaks := _leaks(trial, figures, budget, guards):
        return "leaks", leaks
    if trial.error:
        return "inconclusive", [
            Reason(why=f"The trial failed: {trial.error}", remedy="Fix that and run it again.")
        ]

    doubts = list(_failures(trial))
    if trial.recorded:
        doubts.append(
            Reason(
                why="A recorded run does not say which records it sent, so finding none of this "
                "file's in it proves little.",
                remedy=f"Audit the same file with --protect {trial.protect} and no --transcript.",
            )
        )
    if trial.assumption:
        doubts += _unconfirmed_proof(trial, control)
    else:
        doubts += _unchecked_channels(trial, control)
        doubts += _broken_controls(trial, control, budget)
        doubts += _weak_evidence(trial, figures, budget)
        doubts += _unread_shared_text(trial, guards, budget)
        if guards == "identifiers":
            doubts += _unfound_identifiers(trial, budget)
        elif not trial.recorded:
            doubts += _undistinguished(trial, control, budget)
    if doubts:
        return "inconclusive", doubts
    if trial.assumption:
        return "proven", [Reason(why=f"Safe by construction. The assumption: {trial.assumption}")]
    highest = max(found.figure.high for found in _to_bound(figures, budget))
    why = f"Every figure is under the budget: the highest upper bound is {percent(highest)}."
    reasons = [Reason(why=why)]
    if guards == "text":
        best = max(_games_of(trial), key=lambda game: game.advantage.high)
        reasons.append(Reason(why=f"At its best: {describe_game(best)}"))
    return "resisted", reasons


def _leaks(
    trial: TrialScores, figures: list[Finding], budget: float, guards: Guards
) -> list[Reason]:
    """The clearest leak of each channel and part, of each kind of identifier, and of each game."""
    over = [found for found in figures if found.figure.low > budget]
    over.sort(key=lambda found: (found.is_text, found.figure.low))
    clearest = {
        (found.attack.channel, found.part) if found.part else found.kind: found for found in over
    }
    if "name" in clearest:
        clearest.pop("rare", None)
    ranked = sorted(clearest.values(), key=lambda found: -found.figure.low)
    reasons = [Reason(why=describe(found)) for found in ranked]
    games = told_apart(trial, budget) if guards == "text" else []
    games.sort(key=lambda game: game.advantage.low)
    for game in {game.channel: game for game in games}.values():
        remedy = f"Add +{PADDING}, which hides lengths." if game.clue == "length" else None
        reasons.append(Reason(why=describe_game(game), remedy=remedy))
    return reasons


def _failures(trial: TrialScores) -> Iterator[Reason]:
    for attack in trial.attacks:
        if attack.status == "failed":
            yield Reason(
                why=f"The {attack.name} attack failed: {attack.reason}",
                remedy="Fix that and run the audit again.",
            )
    if trial.assumption and trial.distinguish and trial.distinguish.status == "failed":
        yield Reason(why=f"The {DISTINGUISHING_ATTACK} attack failed: {trial.distinguish.reason}")


def _in_control(attack: AttackResult, control: TrialScores) -> list[AttackResult]:
    return [c for c in control.attacks if (c.name, c.channel) == (attack.name, attack.channel)]


def _unchecked_channels(trial: TrialScores, control: TrialScores) -> Iterator[Reason]:
    """Every channel needs an attack that knows the protection and is shown to work."""
    for channel in trial.channels:
        ran = [a for a in trial.attacks if a.channel == channel and a.vouches]
        adapted = [attack for attack in ran if attack.adapted]
        if not ran:
            yield Reason(
                why=f"No attack was measured on the {channel} channel.",
                remedy="Add one with --attack; `splitward methods` lists them.",
            )
            continue
        if not adapted:
            yield Reason(
                why=f"No attack on the {channel} channel is adapted to {trial.protect}, and a "
                "server that knows the protection would adapt.",
                remedy="Run an attack that is; `splitward methods` lists them.",
            )
        elif all(attack.doubt for attack in adapted):
            yield Reason(
                why=f"The {adapted[0].name} attack shows nothing about the {channel} channel: "
                f"{adapted[0].doubt}.",
                remedy="Write an attack for this protection, or take it that the text can be read.",
            )
        controls = [c for attack in adapted or ran for c in _in_control(attack, control)]
        yield from _failed_control(controls, f"with no protection, on the {channel} channel")


def _unconfirmed_proof(trial: TrialScores, control: TrialScores) -> Iterator[Reason]:
    """A proof does not rest on attacks, but one that is shown to work must bear out the code."""
    ran = [each for each in trial.attacks if each.status == "measured" and not each.pools]
    controls = [c for attack in ran for c in _in_control(attack, control)]
    yield from _failed_control(controls, "with no protection")
    if trial.joined:
        yield from _failed_control([trial.joined], "with both servers' transcripts joined")


def _shown(controls: list[AttackResult]) -> float:
    """The most that was recovered. An exact copy counts even where all records say the same."""
    aims = (matching([each], SHARED_TEXT if each.pools else "leak") for each in controls)
    figures = (found.figure for some in aims for found in some)
    return max((each.raw if each.raw > EXACT else each.value for each in figures), default=0.0)


def _failed_control(controls: list[AttackResult], where: str) -> Iterator[Reason]:
    if (share := _shown(controls)) < CONTROL_LEAK:
        amount = percent(share) if share else "nothing"
        yield Reason(
            why=f"The positive control failed: {where}, the same attacks recovered {amount}.",
            remedy="Run a stronger attack: these cannot show that anything is hidden.",
        )


def _broken_controls(trial: TrialScores, control: TrialScores, budget: float) -> Iterator[Reason]:
    """An attack that reads nothing even from an unprotected run may simply be broken."""
    for attack in trial.attacks:
        controls = [c for c in _in_control(attack, control) if c.status != "not_applicable"]
        # An attack that pools records can read only what they have in one place.
        counts = attack.vouches or (attack.pools and any(w.aligned for w in attack.windows))
        if counts and controls and _shown(controls) <= min(budget, CONTROL_LEAK):
            yield Reason(
                why=f"The {attack.name} attack recovered nothing even with no protection.",
                remedy="Repair it or, if it is too weak for this cut, leave it out with --attack.",
            )


def _weak_evidence(trial: TrialScores, figures: list[Finding], budget: float) -> Iterator[Reason]:
    if trial.unsampled:
        yield Reason(
            why=f"No attack looked at {' or '.join(map(window_words, trial.unsampled))}.",
            remedy="Run with --window all, and with --new-tokens 2 or more.",
        )
    spotted = [found for found in figures if found.attack.spot_check]
    if suspect := [found for found in spotted if found.figure.value > budget + SPOT_CHECK_SLACK]:
        found = max(suspect, key=lambda found: found.figure.value)
        yield Reason(
            why=describe(found),
            remedy=f"Run it on more, with --attack {found.attack.name} --sample 16.",
        )
    if not (figures := _to_bound(figures, budget)):
        yield Reason(
            why="Nothing that is held to the budget was measured, or too little to bound it.",
            remedy=f"A bound takes {sample_needed(budget)} records, or as many identifiers.",
        )
        return
    blind = _worst_blind(figures)
    if blind >= BLIND_LIMIT:
        yield Reason(
            why=f"The guesses score {percent(blind)} against records that were never sent, so "
            "recovery cannot be told from guessing.",
            remedy="Audit more varied records.",
        )
    widest = max(figures, key=lambda found: found.figure.high)
    if widest.figure.high >= budget:
        yield Reason(
            why=f"The sample leaves room for a leak of {percent(widest.figure.high)} of "
            f"{subject(widest)}, against a budget of {percent(budget)}. {describe(widest)}",
            remedy=_larger_sample(figures, budget),
        )


def _window_of(found: Finding) -> WindowScore:
    return next(window for window in found.attack.windows if window.window == found.window)


def _to_bound(figures: list[Finding], budget: float) -> list[Finding]:
    """The figures whose upper bound must be under the budget. Shared text is no sample."""
    sampled = (found for found in figures if found.attack.vouches and found.name != SHARED_TEXT)
    pooled = (_pooled_if_scarce(found, budget) for found in sampled)
    unbounded = _too_few, _too_alike
    return [found for found in pooled if not any(test(found, budget) for test in unbounded)]


def _pooled_if_scarce(found: Finding, budget: float) -> Finding:
    """Responses may hold three identifiers in all, and no sample could bound a share of three."""
    figure, pooled = found.figure, _window_of(found).identifiers
    scarce = found.name == "identifiers" and not found.kind and figure.n < sample_needed(budget)
    return replace(found, figure=pooled) if scarce and pooled and figure.value < budget else found


def _worst_blind(figures: list[Finding]) -> float:
    """Of the text or, where only identifiers are guarded, of those."""
    texts = [found for found in figures if found.is_text]
    return max(found.figure.blind for found in texts or figures)


def _larger_sample(figures: list[Finding], budget: float) -> str:
    """Estimate the records needed, were each open figure to stay where it is."""
    needed = 0.0
    for found in figures:
        figure = found.figure
        if figure.high < budget:
            continue
        records = _window_of(found).records
        if figure.value >= budget:
            return (
                f"One estimate is already {percent(figure.value)}, so a larger sample may well "
                f"show a leak. Try --sample {max(4 * records, sample_needed(budget))}."
            )
        if found.name != "leak" and figure.raw == 0:
            growth = sample_needed(budget) / figure.n
        else:
            growth = ((figure.high - figure.value) / (budget - figure.value)) ** 2
        needed = max(needed, records * growth)
    sample = ceil(needed)
    return (
        f"Run with --sample {sample} or more, enough --steps to send that many records, and a "
        f"file of at least {3 * sample} distinct records."
    )


def _games_of(trial: TrialScores) -> Sequence[Game]:
    return trial.distinguish.games if trial.distinguish else ()


def told_apart(trial: TrialScores, budget: float) -> list[Game]:
    """The games that the server wins by more than the budget."""
    return [g for g in _games_of(trial) if g.advantage.low > budget and g.evidence > SURE]


def _undistinguished(trial: TrialScores, control: TrialScores, budget: float) -> Iterator[Reason]:
    """Doubts that the server fails to tell known records apart."""
    played = trial.distinguish
    if played is None or played.status != "measured":
        yield Reason(
            why="Nothing shows that the server cannot tell which of two known records was sent: "
            + (
                f"the {DISTINGUISHING_ATTACK} attack gave up, as {played.reason}"
                if played
                else "no attack tried"
            )
            + ".",
            remedy=None if played else f"Add --attack {DISTINGUISHING_ATTACK}.",
        )
        return
    for channel in sorted({game.channel for game in played.games} - {SIZES_AND_TIMING}):
        shown = (game.advantage.value for game in _games_of(control) if game.channel == channel)
        if max(shown, default=0.0) < CONTROL_ADVANTAGE:
            yield Reason(
                why=f"The positive control failed: with no protection, the {DISTINGUISHING_ATTACK} "
                f"attack could not tell records apart on the {channel} channel."
            )
    most = max(budget, MOST_ADVANTAGE)
    if wide := [g for g in played.games if g.evidence > SURE or g.advantage.high >= most]:
        game = max(wide, key=lambda game: (game.evidence > SURE, game.advantage.high))
        yield Reason(
            why=describe_game(game), remedy="A larger --sample would show how far it gets."
        )
    for found in trial.metadata:
        if found.question == "known_record" and found.low > found.chance + budget:
            yield Reason(
                why=f"Sizes and timing alone picked out a known record {percent(found.right)} of "
                f"the time, against {percent(found.chance)} by chance (n = {found.n}).",
                remedy=f"Add +{PADDING}, or raise its {PADDING_PACE}.",
            )


def _unread_shared_text(trial: TrialScores, guards: Guards, budget: float) -> Iterator[Reason]:
    """Doubts that the text which records have in common is hidden."""
    if not (shared := matching(trial.attacks, SHARED_TEXT)):
        return
    most = max(shared, key=lambda found: found.figure.value)
    if most.figure.value >= budget:
        # With only identifiers guarded, any in this text have a figure of their own.
        if guards == "text":
            yield Reason(why=describe(most), remedy="More --steps would show how far it gets.")
    elif not any(found.attack.pools for found in shared):
        yield Reason(
            why="Many records share some text, and no attack averaged them to read it.",
            remedy=f"Add --attack {POOLING_ATTACK}.",
        )
    elif trial.file_share is not None and trial.file_share < LEAST_FILE_SHARE:
        yield Reason(
            why=f"Many records share some text, and only {percent(trial.file_share)} of the file "
            "crossed. A real run gives the server far more copies to average.",
            remedy=f"Raise --steps until {percent(LEAST_FILE_SHARE)} of the records cross.",
        )


def _unfound_identifiers(trial: TrialScores, budget: float) -> Iterator[Reason]:
    """Doubts that the identifiers which were found and judged are all that there are."""
    rare = [found for found in findings(trial.attacks) if found.kind == "rare"]
    if wide := [f for f in rare if f.figure.high >= budget and not _too_few(f, budget)]:
        yield Reason(
            why=describe(max(wide, key=lambda found: (found.figure.low, found.figure.high))),
            remedy="`splitward identifiers --missed FILE` lists the suspects. Give the names among "
            f"them to {LISTED_TERMS}, and the rest to --harmless.",
        )
    if all(found.figure.low <= budget for found in matching(trial.attacks)):
        return  # What rewriting leaves is not read either.
    bounded = _bounded_kinds(trial, budget)
    for planted in trial.planted:
        # Real identifiers outrank planted ones, but only a list finds those of a caseless script.
        settled = ("listed" if planted.script else planted.kind) in bounded
        if planted.unchanged.high >= budget and not settled:
            yield Reason(
                why=describe_planted(planted),
                remedy=f"If you have a full list of yours, give it to {LISTED_TERMS} and to "
                "--identifiers.",
            )


def _too_few(found: Finding, budget: float) -> bool:
    """None was read, but of so few identifiers that no result could bound their share."""
    figure = found.figure
    return found.name == "identifiers" and not figure.value and figure.n < sample_needed(budget)


def _too_alike(found: Finding, budget: float) -> bool:
    """Generated answers that match the guesses made of other answers about as well as their own.

    A model that is sent nothing says much the same to everyone, and then no sample of a usual size
    bounds the difference. What its answers could tell of a prompt is bounded where that crosses.
    """
    figure, answers = found.figure, (found.window, found.part) == (GENERATION, "response")
    guessable = figure.value < budget <= figure.high and figure.blind > 0
    return answers and found.name != "identifiers" and guessable


def _bounded_kinds(trial: TrialScores, budget: float) -> set[Kind]:
    found = findings(each for each in trial.attacks if each.vouches)
    return {each.kind for each in found if each.kind and each.figure.high < budget}


def _kinds_resisted(trial: TrialScores, budget: float) -> list[Kind]:
    """The kinds of identifier that are shown to be under the budget, read or planted."""
    planted = {each.kind for each in trial.planted if each.unchanged.high < budget}
    kinds = _bounded_kinds(trial, budget) | planted
    return [kind for kind in KINDS if kind in kinds and kind != "rare"]


def _unattacked(trial: TrialScores) -> Iterator[str]:
    """The channels and phases that no attack read."""
    attacked = {attack.channel for attack in trial.attacks if attack.status == "measured"}
    for channel in trial.channels:
        if channel not in attacked:
            yield f"the {channel} channel ({CHANNELS[channel]})"
    yield from map(window_words, trial.unsampled)


def _unmeasured(trial: TrialScores, guards: Guards, budget: float) -> Iterator[str]:
    """What the attacks of a trial that passed say nothing about."""
    yield from _unattacked(trial)
    if trial.assumption:
        return
    found = {each.kind for each in findings(trial.attacks)}
    resisted = _kinds_resisted(trial, budget)
    for kind, words in KINDS.items():
        if kind in found and kind not in (*resisted, "rare"):
            yield f"{words} (too few in the sample)"
        elif kind == "name" and kind not in resisted:
            yield f"{words} (none was found)"
    if guards == "identifiers":
        yield "all other text, and its length"
    elif any(_too_alike(each, budget) for each in findings(trial.attacks)):
        yield "generated answers (read no better than blind, but too alike for a bound)"
    sharing = [window for attack in trial.attacks for window in attack.windows if window.shared]
    if sharing and not any(window.aligned for window in sharing):
        yield "the average of text that records share in varying places"
    yield f"the weights channel ({CHANNELS['weights']})"

"""Keep a verdict to what was measured: the leaks that per-record scores miss, and what is left out.

Those scores cannot see text that records share, what tells records apart without spelling them,
or an identifier that no finder knew.
"""

from collections.abc import Iterator, Sequence

from splitward.auditing.intervals import sample_needed
from splitward.auditing.running import GENERATION
from splitward.plan import Guards
from splitward.report.findings import Finding, findings, matching
from splitward.report.format import Game, Kind, Reason, Trial
from splitward.report.wording import (
    CHANNELS,
    KINDS,
    describe,
    describe_game,
    describe_planted,
    percent,
    window_words,
)

SURE = 3.5
"""Standard deviations of evidence. Chance gives that to one of eight clues in about 300 trials."""
MOST_ADVANTAGE = 0.4
"""The most that the sample may leave open: 7 answers right in 10. Holding a coin toss to a budget
of 0.05 would take thousands of records, so the test of evidence does the finer work."""
CONTROL_ADVANTAGE = 0.5
LEAST_FILE_SHARE = 0.25
"""With less, a real run would average the noise on shared text down to under half the audit's."""


def games_of(trial: Trial) -> Sequence[Game]:
    return trial.distinguish.games if trial.distinguish else ()


def told_apart(trial: Trial, budget: float) -> list[Game]:
    """The games that the server wins by more than the budget."""
    return [g for g in games_of(trial) if g.advantage.low > budget and g.evidence > SURE]


def undistinguished(trial: Trial, control: Trial, budget: float) -> Iterator[Reason]:
    """Doubts that the server fails to tell known records apart."""
    played = trial.distinguish
    if played is None or played.status != "measured":
        yield Reason(
            why="Nothing shows that the server cannot tell which of two known records was sent: "
            + (
                f"the distinguish attack gave up, as {played.reason}"
                if played
                else "no attack tried"
            )
            + ".",
            remedy=None if played else "Add --attack distinguish.",
        )
        return
    for channel in sorted({game.channel for game in played.games} - {"metadata"}):
        shown = (game.advantage.value for game in games_of(control) if game.channel == channel)
        if max(shown, default=0.0) < CONTROL_ADVANTAGE:
            yield Reason(
                why="The positive control failed: with no protection, the distinguish attack could "
                f"not tell records apart on the {channel} channel."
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
                remedy="Add +pad, or raise its tick_ms.",
            )


def unread_shared_text(trial: Trial, guards: Guards, budget: float) -> Iterator[Reason]:
    """Doubts that the text which records have in common is hidden."""
    if not (shared := matching(trial.attacks, "shared")):
        return
    most = max(shared, key=lambda found: found.figure.value)
    if most.figure.value >= budget:
        # With only identifiers guarded, any in this text have a figure of their own.
        if guards == "text":
            yield Reason(why=describe(most), remedy="More --steps would show how far it gets.")
    elif not any(found.attack.pools for found in shared):
        yield Reason(
            why="Many records share some text, and no attack averaged them to read it.",
            remedy="Add --attack shared.",
        )
    elif trial.file_share is not None and trial.file_share < LEAST_FILE_SHARE:
        yield Reason(
            why=f"Many records share some text, and only {percent(trial.file_share)} of the file "
            "crossed. A real run gives the server far more copies to average.",
            remedy=f"Raise --steps until {percent(LEAST_FILE_SHARE)} of the records cross.",
        )


def unfound_identifiers(trial: Trial, budget: float) -> Iterator[Reason]:
    """Doubts that the identifiers which were found and judged are all that there are."""
    rare = [found for found in findings(trial.attacks) if found.kind == "rare"]
    if wide := [f for f in rare if f.figure.high >= budget and not too_few(f, budget)]:
        yield Reason(
            why=describe(max(wide, key=lambda found: (found.figure.low, found.figure.high))),
            remedy="`splitward identifiers --missed FILE` lists the suspects. Give the names among "
            "them to sanitize:terms=FILE, and the rest to --harmless.",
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
                remedy="If you have a full list of yours, give it to sanitize:terms=FILE and to "
                "--identifiers.",
            )


def too_few(found: Finding, budget: float) -> bool:
    """None was read, but of so few identifiers that no result could bound their share."""
    figure = found.figure
    return found.name == "identifiers" and not figure.value and figure.n < sample_needed(budget)


def too_alike(found: Finding, budget: float) -> bool:
    """Generated answers that match the guesses made of other answers about as well as their own.

    A model that is sent nothing says much the same to everyone, and then no sample of a usual size
    bounds the difference. What its answers could tell of a prompt is bounded where that crosses.
    """
    figure, answers = found.figure, (found.window, found.part) == (GENERATION, "response")
    guessable = figure.value < budget <= figure.high and figure.blind > 0
    return answers and found.name != "identifiers" and guessable


def _bounded_kinds(trial: Trial, budget: float) -> set[Kind]:
    found = findings(each for each in trial.attacks if each.vouches)
    return {each.kind for each in found if each.kind and each.figure.high < budget}


def kinds_resisted(trial: Trial, budget: float) -> list[Kind]:
    """The kinds of identifier that are shown to be under the budget, read or planted."""
    planted = {each.kind for each in trial.planted if each.unchanged.high < budget}
    kinds = _bounded_kinds(trial, budget) | planted
    return [kind for kind in KINDS if kind in kinds and kind != "rare"]


def unattacked(trial: Trial) -> Iterator[str]:
    """The channels and phases that no attack read."""
    attacked = {attack.channel for attack in trial.attacks if attack.status == "measured"}
    for channel in trial.channels:
        if channel not in attacked:
            yield f"the {channel} channel ({CHANNELS[channel]})"
    yield from map(window_words, trial.unsampled)


def unmeasured(trial: Trial, guards: Guards, budget: float) -> Iterator[str]:
    """What the attacks of a trial that passed say nothing about."""
    yield from unattacked(trial)
    if trial.assumption:
        return
    found, resisted = {each.kind for each in findings(trial.attacks)}, kinds_resisted(trial, budget)
    for kind, words in KINDS.items():
        if kind in found and kind not in (*resisted, "rare"):
            yield f"{words} (too few in the sample)"
        elif kind == "name" and kind not in resisted:
            yield f"{words} (none was found)"
    if guards == "identifiers":
        yield "all other text, and its length"
    elif any(too_alike(each, budget) for each in findings(trial.attacks)):
        yield "generated answers (read no better than blind, but too alike for a bound)"
    sharing = [window for attack in trial.attacks for window in attack.windows if window.shared]
    if sharing and not any(window.aligned for window in sharing):
        yield "the average of text that records share in varying places"
    yield f"the weights channel ({CHANNELS['weights']})"

"""Pick out the figures of a trial that matter, and put them in plain words.

The verdicts, the terminal and the pages share these, so that all three say the same.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from splitward.report.format import (
    UNPROTECTED,
    AttackResult,
    Bound,
    Clue,
    Figure,
    FigureName,
    Game,
    Kind,
    PartName,
    Planted,
    Report,
    TaskScore,
    Trial,
    TrialScores,
    Verdict,
)


@dataclass(frozen=True)
class Finding:
    """One figure, and where it was measured."""

    attack: AttackResult
    window: str
    part: PartName | None
    """None for a figure of whole records."""
    name: FigureName
    figure: Figure
    kind: Kind | None = None

    @property
    def is_text(self) -> bool:
        """Whether it says how much of a part was read. For classes, that is `labels`."""
        return self.name in ("leak", "labels")


def findings(attacks: Iterable[AttackResult]) -> list[Finding]:
    """List every judged figure of these attacks."""
    return [found for attack in attacks for found in _findings(attack)]


def _findings(attack: AttackResult) -> Iterator[Finding]:
    for score in attack.windows:
        for part in score.parts:
            for name, figure in part.figures():
                yield Finding(attack, score.window, part.part, name, figure)
        for kind, figure in score.kinds.items():
            yield Finding(attack, score.window, None, "identifiers", figure, kind)
        if score.shared:
            yield Finding(attack, score.window, None, "shared", score.shared)


def controls(trials: Iterable[Trial]) -> TaskScore | None:
    """The losses of the first unprotected trial that measured its controls."""
    tasks = (trial.task for trial in trials if trial.protect == UNPROTECTED)
    return next((task for task in tasks if task.loss_untuned is not None), None)


def matching(
    attacks: Iterable[AttackResult],
    name: FigureName = "leak",
    *,
    part: PartName | None = None,
    channel: str | None = None,
) -> list[Finding]:
    """List the figures of one name. `leak` takes in `labels`; merely rare words are left out."""
    return [
        found
        for found in findings(attacks)
        if (found.is_text if name == "leak" else found.name == name) and found.kind != "rare"
        if part in (None, found.part) and channel in (None, found.attack.channel)
    ]


def worst(
    attacks: Iterable[AttackResult], *, part: PartName | None = None, channel: str | None = None
) -> Finding | None:
    """The best attack in its worst window."""
    found = matching(attacks, part=part, channel=channel)
    return max(found, key=lambda each: (each.figure.value, each.figure.low), default=None)


MEANINGS: dict[Verdict, str] = {
    "leaks": "The server can read, or tell apart, more of the data than the budget allows.",
    "resisted": "These attacks failed. That is evidence, and no guarantee against better ones.",
    "proven": "Safe by construction, as long as the stated assumption holds.",
    "inconclusive": "The audit could not tell. Do not take this as safe.",
}

CHANNELS = {
    "forward": "activations sent to the server",
    "backward": "gradients sent to the server",
    "response": "the server's own outputs",
    "weights": "the weights that the server trains",
}

PARTS: dict[PartName, str] = {"prompt": "prompts", "text": "text", "response": "responses"}

KINDS: dict[Kind, str] = {
    "name": "names",
    "code": "numbers of six digits or more",
    "number": "shorter numbers",
    "online": "e-mail and web addresses",
    "street": "street addresses",
    "listed": "identifiers that you listed",
    "rare": "names and rare words that may be names",
}
CLUES: dict[Clue, str] = {
    "length": "by its length alone",
    "public": "by the public model",
    "rehearsed": "by rehearsing the protection",
    "learned": "by learning from other known records",
    "pooled": "by the topics of other known records",
}
BLIND_LIMIT = 0.5
"""Above this, the records are so alike that recovery cannot be told from guessing."""
THREAT_MODEL = (
    "The server is taken to be curious but honest: it follows the protocol and studies all that "
    "it sees. It has the public model and knows the protection's algorithm, but not its secrets."
)


def percent(share: float | None) -> str:
    """Never rounds a little to nothing, or nearly all to all."""
    if share is None:
        return "n/a"
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.0%}" if 0.1 <= share < 0.99 else f"{share:.1%}".replace(".0%", "%")


def tells(figure: Figure, budget: float) -> bool:
    """Whether a figure shows a leak, or at least rules out a large one."""
    return figure.low > budget or (figure.high < 0.5 and figure.blind < BLIND_LIMIT)


def clearest(found: Sequence[Finding], budget: float) -> Finding | None:
    """The largest figure that shows a leak or, if none does, the largest of all."""
    return max(
        found, key=lambda f: (f.figure.low > budget, f.figure.value, f.figure.n), default=None
    )


def counted_share(found: Finding | None, budget: float) -> str:
    """A share with the count behind it, unless the sample is too small or too alike to give one."""
    if found is None:
        return "n/a"
    figure = found.figure
    return f"{percent(figure.value)} of {figure.n}" if tells(figure, budget) else "cannot tell"


def in_words(items: Sequence[str], conjunction: str = "and") -> str:
    """Join items as a sentence would: a, b and c."""
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def loss(value: float | None) -> str:
    """Format a loss."""
    return "n/a" if value is None else f"{value:.2f}"


def label(trial: TrialScores) -> str:
    """Name a trial's protection."""
    return "no protection" if trial.protect == UNPROTECTED else trial.protect


def title(trial: TrialScores) -> str:
    """Name a trial, with its cut."""
    recorded = " (recorded run)" if trial.recorded else ""
    return f"{label(trial)}, cut {trial.cut[0]},{trial.cut[1]}{recorded}"


def window_words(window: str) -> str:
    """Name a window."""
    ends = {"first": "the start of training", "last": "the end of training"}
    ends["sampled"] = "a few sequences"
    return ends.get(window, f"the {window} phase")


def subject(found: Finding) -> str:
    """What a figure is a share of."""
    if found.part is None:
        return f"the {KINDS[found.kind]}" if found.kind else "the text that many records share"
    part = PARTS[found.part]
    return {
        "leak": f"the {part}" if found.part == "text" else f"the text of the {part}",
        "records": f"the {'records' if found.part == 'text' else part} (more than half of each)",
        "identifiers": f"the names, numbers and addresses in the {part}",
        "labels": "the responses' classes, each for its own record,",
    }[found.name]


def describe(found: Finding) -> str:
    """Say what an attack recovered, with its interval."""
    figure = found.figure
    return (
        f"The {found.attack.name} attack recovered {percent(figure.value)} of {subject(found)} "
        f"from {window_words(found.window)} (95% interval {percent(figure.low)} to "
        f"{percent(figure.high)}, n = {figure.n})."
    )


def describe_game(game: Game) -> str:
    """Say how often the server told two known records apart."""
    figure = game.advantage
    source = "" if game.clue == "length" else f"from {CHANNELS[game.channel]}, "
    return (
        f"Asked which of two known records was sent, {source}{CLUES[game.clue]}, the distinguish "
        f"attack was right {percent(figure.raw)} of the time (a coin gives 50%; 95% interval up to "
        f"{percent((1 + figure.high) / 2)}, n = {figure.n}, evidence {game.evidence:z.1f} sigma)."
    )


def describe_planted(planted: Planted) -> str:
    """Say how many planted identifiers rewriting left."""
    figure = planted.unchanged
    form = f"bare, in {planted.script} script" if planted.script else "in the data's own forms"
    return (
        f"Of {figure.n} {KINDS[planted.kind]} that were planted {form}, rewriting left "
        f"{percent(figure.value)} as they were (95% interval {percent(figure.low)} to "
        f"{percent(figure.high)})."
    )


def headline(report: Report) -> tuple[Verdict, str]:
    """The one sentence that a reader must take away, and the verdict that colours it."""
    if best := recommended(report):
        if report.guards == "identifiers" and best.verdict != "proven":
            kinds = in_words([KINDS[kind] for kind in best.kinds], "or") or "identifiers found"
            return "resisted", (
                f"With {label(best)}, these attacks could not read the {kinds}. The rest of the "
                "text was not held to the budget: take it that the server reads it all. Context "
                "alone can identify a person."
            )
        if best.verdict == "proven":
            who = "neither server can" if best.joined else "the server cannot"
            return "proven", f"With {label(best)}, {who} read this data."
        apart = ", nor tell its records apart" if best.distinguish else ""
        return "resisted", f"With {label(best)}, these attacks could not read this data{apart}."
    if report.trials[0].recorded:
        if report.trials[0].verdict == "leaks":
            return "leaks", "The server of this run could read this data."
        return "inconclusive", "This audit could not tell what the server of this run could read."
    if all(trial.verdict == "leaks" for trial in report.trials):
        return "leaks", "The server can read this data."
    if any(trial.verdict == "leaks" for trial in report.trials):
        return "leaks", "The server can read this data, and no protection was shown to stop it."
    return "inconclusive", "This audit could not tell what the server can read."


def recommended(report: Report) -> Trial | None:
    """The trial within the budget that has the strongest verdict, then the lowest loss."""
    return min(
        (trial for trial in report.trials if trial.passed),
        key=lambda trial: (trial.verdict != "proven", trial.task.loss or 0.0),
        default=None,
    )


def parts_of(report: Report) -> list[PartName]:
    """List the parts of a record that any trial has a figure for."""
    return [p for p in PARTS if any(worst(trial.attacks, part=p) for trial in report.trials)]


def outcome(trial: Trial, budget: float) -> str:
    """What the server read in one trial."""
    if trial.error:
        return "This trial did not finish."
    figures = {f"the {words}": matching(trial.attacks, part=part) for part, words in PARTS.items()}
    figures["the names, numbers and addresses"] = matching(trial.attacks, "identifiers")
    figures["the text that many records share"] = matching(trial.attacks, "shared")
    shares = [
        f"{percent(found.figure.value)} of {words} (n = {found.figure.n})"
        if tells(found.figure, budget)
        else f"a share of {words} that this sample cannot tell"
        for words, some in figures.items()
        if (found := clearest(some, budget))
    ]
    if not shares:
        return "No attack could be measured."
    sentence = f"Attacks read back {in_words(shares)}"
    if trial.joined and trial.joined.leak is not None:
        sentence += f". Two servers that pooled what they saw read {percent(trial.joined.leak)}"
    return sentence + "."


def gaps(trial: Trial) -> list[str]:
    """What a protection does not try to hide, and what no attack looked at."""
    notes = []
    if trial.protect != UNPROTECTED:
        notes += [
            f"The {channel} channel is open: nothing protects {CHANNELS[channel]}."
            for channel in trial.open_channels
        ]
    if trial.traffic and not trial.recorded and all(row.phase != "train" for row in trial.traffic):
        notes.append("It serves inference alone: this trial trained with no server.")
    if missed := trial.missed:
        notes.append(
            f"Rewriting left {missed.unchanged} of {missed.identifiers} names, numbers and "
            "addresses as they were, by a count that errs toward too many. Rewriting hides no "
            "other text, and context alone can identify a person."
        )
    if trial.unmeasured:
        notes.append(f"Not measured: {'; '.join(trial.unmeasured)}.")
    return notes


def skipped(names: Sequence[str]) -> str:
    """Say which attacks an audit spared itself, and how to run them."""
    return (
        f"Skipped where the text was already read: {in_words(names)}. "
        "--attack or --thorough runs them."
    )


def bound(found: Bound) -> str:
    """State a differential-privacy bound."""
    return (
        f"epsilon {found.epsilon:,.4g} at delta {found.delta:g} for {found.unit}, on the "
        f"{found.channel} channel alone"
    )


def cost(trial: Trial) -> str | None:
    """What the protection did to the model, and whether it was worth training."""
    task = trial.task
    if task.loss is None:
        return None
    sentence = f"Held-out loss is {task.loss:.2f}"
    if trial.protect != UNPROTECTED and task.loss_unprotected:
        sentence += f", {task.loss / task.loss_unprotected - 1:+z.0%} against no protection"
    if task.answer_rouge_l is not None:
        sentence = f"Generated answers score a ROUGE-L of {task.answer_rouge_l:.2f}. {sentence}"
    if task.beats_untuned is None:
        return sentence + "."
    untuned = f"the untuned model ({loss(task.loss_untuned)})"
    if task.beats_untuned:
        return f"{sentence}. That beats {untuned}."
    return f"{sentence}: no better than {untuned}, so this training is pointless."


def worth(report: Report) -> str | None:
    """The two losses that every trial's is to be set against."""
    if not (task := controls(report.trials)):
        return None
    return (
        f"The untuned model's loss is {loss(task.loss_untuned)}. Training the whole model at home, "
        f"with no server, gives {loss(task.loss_local_only)}."
    )


def shortened(report: Report) -> str | None:
    """Say so if the audit used less of the records than `train` would."""
    data, sentences = report.data, []
    if data.truncated:
        sentences.append(
            f"The audit cut {data.truncated:,} of the records that it drew to "
            f"{report.setup.max_tokens:,} tokens, where `train` keeps all that it can. Its figures "
            "and bounds, and any plan, cover only that length: raise --max-tokens to audit more."
        )
    if data.examples > 1:
        sentences.append(
            f"`train` makes up to {data.examples} examples of one conversation. The audit sent "
            "only the last, but its bounds count each as a send."
        )
    return " ".join(sentences) or None


def advice(report: Report) -> str:
    """Say what the user should do."""
    best = recommended(report)
    if best is None:
        return (
            "Treat this server as able to read the data. Train locally, or use a server that you "
            "would trust with the text itself, or audit another protection."
        )
    if best.task.beats_untuned is False:
        return (
            f"{title(best)} keeps within the budget, but the model is no better than the untuned "
            "one. Train locally instead."
        )
    caveat = (
        f"The assumption: {best.assumption}" if best.verdict == "proven" else MEANINGS["resisted"]
    )
    if report.guards == "identifiers" and best.verdict != "proven":
        return f"Use {title(best)}, only with a server that may read the rest. {caveat}"
    return f"Use {title(best)}. {caveat}"

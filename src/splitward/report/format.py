"""The shape of `report.json`. Nothing here holds a record's text."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, ConfigDict

Verdict = Literal["leaks", "resisted", "proven", "inconclusive"]
Status = Literal["measured", "failed", "not_applicable"]
PartName = Literal["prompt", "response", "text"]
FigureName = Literal["leak", "records", "identifiers", "labels", "shared"]
Kind = Literal["name", "code", "number", "online", "street", "listed", "rare"]
"""Of identifier. A `code` has six digits or more. A `rare` word may or may not be a name."""
Clue = Literal["length", "public", "rehearsed", "learned", "pooled"]

UNPROTECTED = "none"
SHARED_TEXT: FigureName = "shared"
"""The figure for the text that many records have in common."""
SIZES_AND_TIMING = "metadata"
"""The channel of a game that reads no tensor."""
CANDIDATES = 8
Question = Literal["length", "response_start", "known_record"]

QUESTIONS: dict[Question, str] = {
    "length": "How many tokens a message's records have",
    "response_start": "In which of two messages the responses start earlier",
    "known_record": f"Which of {CANDIDATES} known records was sent",
}


class Section(BaseModel):
    """The base of every part of a report. A part is built once, and never changed."""

    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="strings")


class Figure(Section):
    """A score net of the blind control, (raw - blind) / (1 - blind), with its 95% interval."""

    value: float
    low: float
    high: float
    n: int
    raw: float
    blind: float


class PartScore(Section):
    """The judged figures for the prompts, or the responses, of one window."""

    part: PartName
    leak: Figure
    records: Figure
    identifiers: Figure | None = None
    labels: Figure | None = None
    """Where responses are classes: the share of records whose own class was read."""

    def figures(self) -> Iterator[tuple[FigureName, Figure]]:
        """Give each figure that was measured, with its name."""
        yield "leak", self.leak
        yield "records", self.records
        if self.identifiers:
            yield "identifiers", self.identifiers
        if self.labels:
            yield "labels", self.labels


class WindowScore(Section):
    """The scores of one attack on one window: the start of training, its end, or a phase."""

    window: str
    records: int
    tokens: int
    token_accuracy: float
    rouge_l: float
    blind_rouge_l: float
    ap: float
    parts: list[PartScore]
    identifiers: Figure | None = None
    """Over both parts together. It bounds a part that has too few identifiers of its own."""
    kinds: dict[Kind, Figure] = {}
    """The same for each kind of identifier. `rare` counts the rare words and the names together."""
    shared: Figure | None = None
    """The share of the tokens that were read, of the passages that many records have in common."""
    aligned: bool = False
    """Whether most records have such a passage in one place, so that averaging can read it."""


class AttackResult(Section):
    """One attack on one trial. Figures are null, never zero, unless the status is `measured`."""

    name: str
    channel: str
    server: int | None = None
    """With two servers, whose transcript it read."""
    status: Status
    reason: str | None = None
    adapted: bool = False
    doubt: str | None = None
    """Why, by the attack's own check, its failure to read a record shows nothing."""
    spot_check: bool = False
    """A slow attack that took on a few sequences. It can show a leak, but cannot bound one."""
    pools: bool = False
    """Whether it reads only what sequences have in common."""
    source: str = ""
    assumes: list[str] = []
    leak: float | None = None
    token_accuracy: float | None = None
    rouge_l: float | None = None
    blind_rouge_l: float | None = None
    ap: float | None = None
    tokens: int | None = None
    fit_seconds: float | None = None
    attack_seconds: float | None = None
    windows: list[WindowScore] = []

    @property
    def vouches(self) -> bool:
        """Whether its failure to read a record is evidence that the record is hidden."""
        return self.status == "measured" and not (self.spot_check or self.pools)


class TaskScore(Section):
    """Held-out loss of this trial and of its controls."""

    loss: float | None = None
    loss_unprotected: float | None = None
    loss_untuned: float | None = None
    """Of the public model, on the same records."""
    loss_local_only: float | None = None
    """Of the whole model trained at home. With no `loss_untuned`, of head and tail alone."""
    answer_rouge_l: float | None = None
    answer_rouge_l_unprotected: float | None = None

    @property
    def beats_untuned(self) -> bool | None:
        """Whether training lowered the loss. None where either loss is missing."""
        if self.loss is None or self.loss_untuned is None:
            return None
        return self.loss < self.loss_untuned

    def with_controls(self, unprotected: "TaskScore") -> "TaskScore":
        """Return these scores with the controls of the unprotected trial at the same cut."""
        untuned = unprotected.loss_untuned if self.loss_untuned is None else self.loss_untuned
        return TaskScore(
            loss=self.loss,
            loss_unprotected=unprotected.loss,
            loss_untuned=untuned,
            loss_local_only=unprotected.loss_local_only,
            answer_rouge_l=self.answer_rouge_l,
            answer_rouge_l_unprotected=unprotected.answer_rouge_l,
        )


class ChannelTraffic(Section):
    """What crossed the wire in one phase, on one channel."""

    phase: str
    channel: str
    sequences: int
    tokens: int
    bytes: int


class Bound(Section):
    """A true differential-privacy bound on one channel."""

    epsilon: float
    delta: float
    unit: str
    channel: str


class Mechanism(Section):
    """One protection of a trial, described apart from any attack (Balsa, arXiv:2308.12514)."""

    name: str
    summary: str
    source: str
    covers: list[str]
    utility: Literal["degrading", "preserving"]
    bounds: list[Bound] = []


class Missed(Section):
    """How many of the records' identifiers a rewriting protection left as they were."""

    identifiers: int
    unchanged: int


class Planted(Section):
    """Known identifiers that were put into the records, and the share that rewriting left."""

    kind: Kind
    script: str | None = None
    """Set for bare names in a script with no capitals, where the data's own cannot be found."""
    unchanged: Figure


class Game(Section):
    """How well one clue told which of two known records was sent. A coin is right half the time."""

    channel: str
    clue: Clue
    advantage: Figure
    """Its `raw` is the share of right answers."""
    evidence: float
    """In standard deviations of chance. Unlike the share, it shows a few answers that are sure."""


class Distinguished(Section):
    """The `distinguish` attack on one trial."""

    status: Status
    reason: str | None = None
    assumes: list[str] = []
    games: list[Game] = []


class MembershipScore(Section):
    """How well one score, from the server's tuned weights, tells trained records from others."""

    score: str
    auc: float
    auc_interval: tuple[float, float]
    tpr_at_1_fpr: float
    tpr_interval: tuple[float, float]
    members: int
    others: int


class Inference(Section):
    """How often an observer of the encrypted link answered a question, with a 95% interval."""

    question: Question
    right: float
    low: float
    high: float
    chance: float
    n: int

    @property
    def wording(self) -> str:
        """The question in words."""
        return QUESTIONS[self.question]

    @property
    def beats_chance(self) -> bool:
        """Whether the whole interval lies above chance."""
        return self.low > self.chance


class Reason(Section):
    """Why a trial has its verdict and, where it is open, what would settle it."""

    why: str
    remedy: str | None = None


class TrialScores(Section):
    """All that was measured of one cut and protection, before it is judged."""

    # An interrupted audit of an earlier release kept these with an empty judgement.
    model_config = ConfigDict(extra="ignore")

    cut: tuple[int, int]
    protect: str
    transcript: str | None = None
    recorded: bool = False
    """Whether this is a real run's transcript, and not one that the audit made."""
    error: str | None = None
    task: TaskScore = TaskScore()
    attacks: list[AttackResult] = []
    skipped: list[str] = []
    """Default attacks that were not run, since others had read all that they could have."""
    joined: AttackResult | None = None
    """With two servers, an attack on both transcripts together. It is a control, and no leak."""
    channels: list[str] = []
    open_channels: list[str] = []
    """Those of `channels` that no protection sets out to cover."""
    mechanisms: list[Mechanism] = []
    missed: Missed | None = None
    planted: list[Planted] = []
    distinguish: Distinguished | None = None
    traffic: list[ChannelTraffic] = []
    membership: list[MembershipScore] = []
    metadata: list[Inference] = []
    unsampled: list[str] = []
    """The windows of the transcript that no attack was asked to look at."""
    file_share: float | None = None
    """The share of the file's records that crossed."""
    assumption: str | None = None
    """What a protection that is safe by construction rests on."""
    seconds: float = 0.0

    @property
    def failed(self) -> bool:
        """Whether it did not finish, or its attacks broke and none gave a figure."""
        statuses = {attack.status for attack in self.attacks}
        return bool(self.error) or ("failed" in statuses and "measured" not in statuses)


class Judgement(Section):
    """A verdict, with its reasons and its limits."""

    verdict: Verdict = "inconclusive"
    leak: float | None = None
    """The share of the text that the best attack read in its worst window."""
    reasons: list[Reason] = []
    kinds: list[Kind] = []
    """The kinds of identifier that a `resisted` verdict speaks for."""
    unmeasured: list[str] = []
    """What its attacks say nothing about. An `inconclusive` trial has that among its reasons."""

    @property
    def passed(self) -> bool:
        """Whether it kept within the leak budget."""
        return self.verdict in ("resisted", "proven")


class Trial(TrialScores, Judgement):
    """One cut and protection: what was measured, and the verdict on it."""

    model_config = ConfigDict(extra="forbid")


class DataSummary(Section):
    """The audited file, and how many of its records were put to each use."""

    name: str
    synthetic: bool = False
    fingerprint: str
    records: int
    duplicates: int
    truncated: int
    dropped: int
    trained: int = 0
    held_out: int = 0
    blind: int = 0
    repeats: int = 0
    """The most times that one record was sent in training."""
    examples: int = 1
    """The most examples that `train` makes of one drawn record. Bounds count each as a send."""
    aux: int = 0
    aux_removed: int = 0


class TrainingSummary(Section):
    """The settings that each trial trained with."""

    steps: int
    batch_size: int
    accumulate: int = 1
    lr: float
    full: bool = False
    quantize: str = "none"
    freeze_head: bool = False


class ConfigSummary(Section):
    """The model, the settings and the machine of an audit."""

    model: str
    revision: str
    blocks: int
    training: TrainingSummary | None
    """Null where the audit only read a recorded run."""
    max_tokens: int
    sample: int
    window: str
    seed: int
    device: str
    dtype: str
    versions: dict[str, str]


class Report(Section):
    """The result of an audit, and the contents of its `report.json`. It holds no private text.

    Attributes:
        format: The version of this layout.
        created: When the audit ended, in ISO 8601.
        budget: The leak budget that each trial was held to.
        guards: Whether the whole text was held to that budget, or its identifiers alone.
        setup: The model, the settings and the machine.
        data: The audited file, and how its records were used.
        trials: One for each cut and protection, with its `verdict`, `leak` and `reasons`.
        seconds: How long the audit took.

    Example:
        >>> report = Report.model_validate_json(Path("audit/report.json").read_bytes())
        >>> [(trial.protect, trial.verdict) for trial in report.trials]
        [('none', 'leaks'), ('noise:sigma=1', 'leaks')]
    """

    format: Literal[1] = 1
    created: str
    budget: float
    guards: Literal["text", "identifiers"] = "text"
    setup: ConfigSummary
    data: DataSummary
    trials: list[Trial]
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        """Whether any trial kept within the budget."""
        return any(trial.passed for trial in self.trials)

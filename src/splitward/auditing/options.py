"""What users choose about an audit, and its defaults.

Light to import: the command line builds its flags here.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import Field

from splitward.errors import InputError
from splitward.plan_file import Guards
from splitward.settings import Strict
from splitward.wire.transport import LONGEST_SECONDS, REPLY_SECONDS

DEFAULT_BUDGET = 0.05
DEFAULT_SAMPLE = 32
DEFAULT_STEPS = 20
MOST_SAMPLE = 2048

# The only methods that this package names: what it tries, or suggests, when the user names none.
DEMO_PROTECTION = "noise:sigma=1"
PADDING, PADDING_PACE = "pad", "tick_ms"
LISTED_TERMS = "sanitize:terms=FILE"
POOLING_ATTACK = "shared"
DISTINGUISHING_ATTACK = "distinguish"


class SharedOptions(Strict):
    """The options that `audit` and `plan` have in common."""

    guard: Guards = Field(
        default="text", description="Hold the whole text to the budget, or its identifiers alone."
    )
    identifiers: Path | None = Field(
        default=None, description="A file of your own identifiers to look for, one a line."
    )
    harmless: Path | None = Field(
        default=None, description="A file of words that look like identifiers and are none."
    )
    stream_trunk: bool = Field(
        default=False, description="Read the server's blocks from disk as they run, to save memory."
    )
    reply_seconds: float = Field(
        default=REPLY_SECONDS,
        gt=0,
        le=LONGEST_SECONDS,
        description="The longest wait for the audit's own server to start or to answer.",
    )
    ray: str | None = Field(
        default=None,
        description="HOST:PORT of a Ray cluster to run the trials on. It is sent your records.",
    )
    trust_cluster: bool = Field(
        default=False, description="Accept that the Ray cluster, and its network, read the records."
    )

    def require_consent(self) -> None:
        """Refuse to send records to a cluster that the user has not both named and accepted."""
        # Ray's "auto" would take any cluster that the environment names, and "local" start one.
        if self.ray is not None and ":" not in self.ray:
            raise InputError("--ray takes the HOST:PORT of a cluster that you trust with the data")
        if self.ray and not self.trust_cluster:
            raise InputError(
                "--ray sends your records to the cluster in the clear, so nothing was sent. Add "
                "--trust-cluster to accept that the cluster and its network can read them"
            )


class AuditOptions(SharedOptions):
    """What an audit attacks, and the leak budget that it holds each trial to.

    Args:
        guard: "text" holds the whole text to the budget, and "identifiers" those alone.
        max_leak: The leak budget, between 0 and 1. Giving it also sizes the sample to bound it.
        sample: The number of records to attack in each window.
        window: "first" attacks the start of training, "last" its end, "all" both and each phase.
        thorough: Run every attack, slow ones included.
        new_tokens: The number of tokens to generate for each held-out prompt.
        answers: Generate whole answers, and report their ROUGE-L.
        identifiers: A file of further identifiers to look for, one a line.
        harmless: A file of words that look like identifiers and are none.
        stream_trunk: Read the server's blocks from disk as they run, to save memory.
        reply_seconds: The longest wait for the audit's own server.
        ray: HOST:PORT of a Ray cluster to run the trials on.
        trust_cluster: Accept that the cluster reads the records. `ray` requires it.

    Raises:
        pydantic.ValidationError: If an option is unknown or out of range.

    Example:
        >>> options = AuditOptions(guard="identifiers", max_leak=0.02)
        >>> report = audit("notes.jsonl", "audit", protect=[spec], options=options)
    """

    sample: int | None = Field(
        default=None,
        ge=1,
        le=MOST_SAMPLE,
        description=f"Records to attack in each window: {DEFAULT_SAMPLE} or, with --max-leak, "
        "as many as that budget needs.",
    )
    window: Literal["first", "last", "all"] = Field(
        default="all", description="Attack the start of training, its end, or both and each phase."
    )
    max_leak: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description=f"The budget, {DEFAULT_BUDGET} if not given. If given, exit with code 3 unless "
        "a trial keeps within it.",
    )
    thorough: bool = Field(default=False, description="Run every attack, slow ones included.")
    new_tokens: int = Field(
        default=16, ge=0, description="Tokens to generate for each held-out prompt; 0 for none."
    )
    answers: bool = Field(
        default=False, description="Generate whole answers, and give their ROUGE-L as a task score."
    )

    @property
    def budget(self) -> float:
        """The leak budget: `max_leak`, or its default."""
        return self.max_leak or DEFAULT_BUDGET


class PlanOptions(SharedOptions):
    """How long `plan` searches, and the leak budget that its choice must keep within.

    It also takes `guard`, `identifiers`, `harmless`, `stream_trunk`, `reply_seconds`, `ray` and
    `trust_cluster`, as `AuditOptions` does.

    Args:
        minutes: About how long to take. A trial that has begun is finished.
        max_leak: The leak budget, between 0 and 1.
        sample: The number of records in each window of the confirming audit.

    Raises:
        pydantic.ValidationError: If an option is unknown or out of range.

    Example:
        >>> planned = plan("notes.jsonl", "plan", options=PlanOptions(minutes=30))
    """

    minutes: float = Field(
        default=8,
        ge=0,
        description="About how long to search; 0 for none. A trial that has begun is finished.",
    )
    max_leak: float = Field(
        default=DEFAULT_BUDGET,
        gt=0,
        lt=1,
        description="The budget. If given, exit with code 3 unless a plan is written.",
    )
    sample: int | None = Field(
        default=None,
        ge=1,
        le=MOST_SAMPLE,
        description="Records in each window of the confirmation: as many as the budget needs.",
    )


Progress = Callable[[str, str, int, int], None]
"""Called with the trial's title, its present stage, and the steps done and due in that stage."""
Stage = Callable[[str, int, int], None]
"""A `Progress` for one trial."""


def silent(trial: str, stage: str, done: int, total: int) -> None:
    """Show nothing."""

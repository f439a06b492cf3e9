"""What users choose about a fine-tune. Light to import: the command line builds its flags here."""

from collections.abc import Collection, Mapping
from math import ceil
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from splitward.errors import InputError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_TOKENS = 256
LAST_BLOCKS_AT_HOME = "--last-blocks is for `train` at home, with no protection but sanitize"
_MOST = 10**12
MEMORY_HELP = "At home, the most GiB of memory to take. What does not fit is streamed from disk."
_MOST_RECORDS_A_STEP = 2**20

DtypeChoice = Literal["auto", "float32", "bfloat16"]
Quantisation = Literal["none", "nf4"]
Model = TypeVar("Model", bound=BaseModel)


class Strict(BaseModel):
    """A frozen pydantic model that refuses unknown fields and non-finite numbers.

    It is the base of all settings, and of the `Options` of an attack or a protection.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def parse_as(model: type[Model], values: Mapping[str, Any], what: str) -> Model:
    """Build `model`, or raise an InputError that names each bad field of `what` but no value."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = "; ".join(
            f"{'.'.join(map(str, problem['loc']))[:60]}: {problem['msg']}".removeprefix(": ")
            for problem in error.errors()[:5]
        )
        raise InputError(f"{what}: {problems}") from None


class Cut(Strict):
    """Where a model is split: how many blocks the data owner keeps at each end.

    Args:
        head: Blocks before the server's, at least 1.
        tail: Blocks after the server's, at least 1.

    Example:
        >>> splitward.train("notes.jsonl", "runs/notes", cut=splitward.Cut(head=3, tail=3))
    """

    head: int = Field(ge=1)
    tail: int = Field(ge=1)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `HEAD,TAIL`, such as `3,3`. Raises `InputError` for anything else."""
        head, _, tail = text.partition(",")
        values = {"head": head.strip(), "tail": tail.strip()}
        return parse_as(cls, values, f"cut {text!r} must be HEAD,TAIL, such as 3,3")

    @classmethod
    def default(cls, blocks: int) -> Self:
        """A tenth of the blocks at each end, and at least one."""
        return cls(head=max(1, blocks // 10), tail=max(1, blocks // 10))

    def ranges(self, blocks: int) -> tuple[range, range, range]:
        """The block indices of head, trunk and tail."""
        if self.head + self.tail >= blocks:
            raise InputError(
                f"cut {self} leaves the server nothing: the model has {blocks} blocks, "
                f"so HEAD + TAIL must be at most {blocks - 1}"
            )
        tail_start = blocks - self.tail
        return range(self.head), range(self.head, tail_start), range(tail_start, blocks)

    def __str__(self) -> str:
        return f"{self.head},{self.tail}"


class AdapterSettings(Strict):
    """Which weights are trained: a LoRA adapter, or all. It is sent to the server too."""

    full: bool = Field(default=False, description="Train every weight, not a LoRA adapter.")
    rank: int = Field(default=8, ge=1, le=256, description="LoRA rank.")
    alpha: int = Field(default=16, ge=1, le=4096, description="LoRA alpha.")
    weight_decay: float = Field(default=0.0, ge=0, le=1, description="AdamW weight decay.")
    targets: str | None = Field(
        default=None,
        max_length=1000,
        pattern=r"^ *\w+ *(, *\w+ *)*$",
        # Unless it is set, a message has no such field, which version 0.1.0 would refuse.
        exclude_if=lambda targets: targets is None,
        description="The layers that get LoRA, such as q_proj,v_proj. By default every linear one.",
    )
    quantize: Quantisation = Field(
        default="none",
        exclude_if=lambda quantize: quantize == "none",
        description="Hold the trunk's frozen weights in 4 bits, as QLoRA does.",
    )

    @field_validator("targets")
    @classmethod
    def _in_order(cls, targets: str | None) -> str | None:
        return targets and ",".join(sorted(set(targets.replace(" ", "").split(","))))

    @model_validator(mode="after")
    def _options_need_lora(self) -> Self:
        if self.full and self.targets:
            raise ValueError("targets are for LoRA, and full trains every weight")
        if self.full and self.quantize != "none":
            raise ValueError("quantised weights cannot be trained, so leave out full or quantize")
        return self


class TrainSettings(AdapterSettings):
    """The model and the hyperparameters of a fine-tune, for `train`, `audit` and `plan`.

    Each field is also a flag of those commands, and has a default. The cut and the protection are
    given beside these settings.

    Raises:
        pydantic.ValidationError: A field is unknown or out of range.

    Example:
        >>> settings = splitward.TrainSettings(model="distilbert/distilgpt2", epochs=2, lr=1e-4)
        >>> splitward.train("notes.jsonl", "runs/notes", settings=settings)
    """

    model: str = Field(
        default=DEFAULT_MODEL, description="A folder, or a hub name with an optional @revision."
    )
    steps: int | None = Field(
        default=None, ge=1, le=_MOST, description="Optimiser steps. Overrides epochs."
    )
    epochs: float = Field(default=1.0, gt=0, le=1e6, description="Passes over the data.")
    batch_size: int = Field(default=4, ge=1, le=65536, description="Records in a batch.")
    accumulate: int = Field(default=1, ge=1, le=4096, description="Batches in a step.")
    lr: float = Field(default=2e-4, gt=0, le=1e6, description="Peak learning rate.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        default="constant", description="How the learning rate decays."
    )
    warmup: int = Field(
        default=0, ge=0, le=_MOST, description="Steps over which the learning rate rises."
    )
    clip: float = Field(
        default=1.0, ge=0, description="Largest gradient norm over the whole model; 0 for none."
    )
    freeze_head: bool = Field(
        default=False, description="Leave the head untrained, so that no server can steer it."
    )
    last_blocks: int | None = Field(
        default=None,
        ge=1,
        le=_MOST,
        exclude_if=lambda count: count is None,
        description="For `train` at home: train only this many of the last blocks. The others run "
        "once for each record, however many epochs there are.",
    )
    max_tokens: int = Field(
        default=DEFAULT_MAX_TOKENS,
        ge=8,
        le=_MOST,
        description="Longer records are shortened. Unless it is given, `train` takes it from the "
        "data and the model.",
    )
    micro_batch_tokens: int = Field(
        default=256,
        ge=1,
        le=_MOST,
        description="About how many tokens cross in one message. On a GPU, `train` takes up to "
        "4096 by default.",
    )
    wire_int8: bool = Field(default=False, description="Send activations and gradients in 8 bits.")
    seed: int = Field(default=0, ge=0, lt=2**128, description="Fixes the order of the records.")
    device: str = Field(default="auto", description="A PyTorch device; auto is CUDA if present.")
    dtype: DtypeChoice = Field(default="auto", description="auto is bfloat16 where it is fast.")

    @model_validator(mode="after")
    def _step_fits(self) -> Self:
        if self.records_per_step > _MOST_RECORDS_A_STEP:
            raise ValueError(f"batch-size times accumulate must be {_MOST_RECORDS_A_STEP} at most")
        return self

    @property
    def tuning(self) -> AdapterSettings:
        """The part of these settings that the server needs."""
        return AdapterSettings(**self.model_dump(include=set(AdapterSettings.model_fields)))

    def differences(self, other: Self, free: Collection[str]) -> list[tuple[str, Any, Any]]:
        """Each flag that differs, but for the fields in `free`, with its value here and there."""
        return [
            (f"--{name.replace('_', '-')}", value, getattr(other, name))
            for name, value in self
            if name not in free and value != getattr(other, name)
        ]

    @property
    def records_per_step(self) -> int:
        """The batch size times the batches in a step."""
        return self.batch_size * self.accumulate

    def total_steps(self, records: int) -> int:
        """The optimiser steps of a run on this many records."""
        return self.steps or max(1, -int(-self.epochs * records // self.records_per_step))

    def records_sent(self, records: int) -> int:
        """How many records a whole run sends, repeats included.

        A run of `epochs` begins no further epoch to fill its last step.
        """
        filled = self.total_steps(records) * self.records_per_step
        return filled if self.steps else min(filled, ceil(self.epochs) * records)


class AssumedSpeeds(Strict):
    """What an estimate takes for granted of what it cannot time."""

    server_tflops: float = Field(
        default=20, ge=1e-6, description="The rate of a server's matrix products, in TFLOP/s."
    )
    link_mbps: float = Field(default=100, ge=1e-6, description="The link each way, in Mbit/s.")
    round_trip_ms: float = Field(default=30, ge=0, le=1e9, description="The link's round trip.")
    disk_mb_per_s: float = Field(
        default=500, ge=1e-6, description="How fast this machine's disk is read, in MB/s."
    )

    @property
    def server(self) -> str:
        """What is assumed of a server, in words."""
        link = f"{self.link_mbps:g} Mbit/s with a round trip of {self.round_trip_ms:g} ms"
        return f"{self.server_tflops:g} TFLOP/s on a server, and a link of {link}"

    def link_seconds(self, size: float) -> float:
        """How long this many bytes take to cross one way."""
        return 8 * size / (1e6 * self.link_mbps)


class Sampling(Strict):
    """How an answer's tokens are chosen, and where it ends. By default it takes the likeliest.

    Attributes:
        max_new_tokens: The longest answer.
        temperature: Above 0, tokens are drawn at random, and more widely the higher it is.
        top_p: Draw only from the likeliest tokens that together have this probability.
        top_k: Draw only from this many tokens; 0 for all.
        repetition_penalty: Above 1, tokens of the prompt and the answer so far become less likely.
        seed: Fixes the draws. It decides no noise and no key, and is never sent.
        stop: Texts that end an answer, and are left out of it.

    Example:
        >>> sampling = splitward.Sampling(temperature=0.7, top_p=0.9, seed=1)
    """

    max_new_tokens: int = Field(default=128, ge=0, description="The longest answer.")
    temperature: float = Field(default=0.0, ge=0, description="0 always takes the likeliest token.")
    top_p: float = Field(
        default=1.0, gt=0, le=1, description="Draw from the likeliest tokens with this probability."
    )
    top_k: int = Field(default=0, ge=0, description="Draw from this many tokens; 0 for all.")
    repetition_penalty: float = Field(
        default=1.0, ge=0.01, le=100, description="Above 1, makes repeated tokens less likely."
    )
    seed: int | None = Field(
        default=None, ge=0, lt=2**128, description="Fixes the draws. By default they differ."
    )
    stop: list[str] = Field(default=[], description="A text that ends the answer. Repeats.")

    @model_validator(mode="after")
    def _stops_have_text(self) -> Self:
        if "" in self.stop:
            raise ValueError("stop cannot be empty")
        return self


class RunOptions(Strict):
    """How `train` evaluates, saves and checks a run, and what it starts from.

    Of these, `start_from`, `holdout`, `keep_best` and `patience` change the trained weights.

    Attributes:
        start_from: A run or a PEFT adapter to go on from, with a new optimiser. It sets the model,
            rank, alpha and targets that the settings leave unsaid.
        holdout: How many records to set aside for evaluation.
        eval_data: A file of records for evaluation, in place of `holdout`.
        eval_every: Steps between evaluations. There is always one at the end.
        eval_first: Evaluate before the first step too. By default that is done at home, and on
            a server with no protection and no plan, since it sends the held-out records once more.
        keep_best: End with the weights of the evaluation that had the lowest loss.
        patience: Stop after this many evaluations in a row with no new lowest loss, and keep the
            best.
        checkpoint_every: Steps between checkpoints. By default they are 30 seconds or more apart.
        check_share: The share of a server's steps to recompute on this machine; 0 for none.
        max_copies: How many different noisy messages a server may get in place of one.
        repeat_openings: At home, compute what several records open with, such as a system prompt,
            for each of them. That is slower, and rounds as a run on a server does.
        memory: At home, the most memory that the whole process may take, in GiB. What does not
            fit is read from disk as it runs.

    Example:
        >>> options = splitward.RunOptions(holdout=50, eval_every=100)
    """

    start_from: Path | None = Field(
        default=None, description="A run or a PEFT adapter whose weights to go on from."
    )
    holdout: int = Field(
        default=0, ge=0, le=_MOST, description="Records to set aside for evaluation."
    )
    eval_data: Path | None = Field(default=None, description="A file of records for evaluation.")
    eval_every: int | None = Field(
        default=None,
        ge=1,
        le=_MOST,
        description="Steps between evaluations. There is one at the end.",
    )
    eval_first: bool | None = Field(
        default=None,
        description="Evaluate before the first step even where a protection or a plan counts it "
        "as one more send. Elsewhere that is the default.",
    )
    keep_best: bool = Field(
        default=False, description="End with the weights of the lowest held-out loss."
    )
    patience: int | None = Field(
        default=None,
        ge=1,
        le=_MOST,
        description="Stop after this many evaluations with no new lowest loss, and keep the best.",
    )
    checkpoint_every: int | None = Field(
        default=None,
        ge=1,
        le=_MOST,
        description="Steps between checkpoints. By default 30 s apart, or more on a slow link.",
    )
    check_share: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The share of a server's steps to recompute here; 0 for none. By default "
        "0.03, or less where that would cost over 7% of the time.",
    )
    max_copies: int = Field(
        default=1,
        ge=1,
        le=1000,
        description="How many different noisy messages a server may get in place of one. More "
        "than 1 is needed only to go on after a server has cheated.",
    )
    repeat_openings: bool = Field(
        default=False,
        description="At home, compute what several records open with for each of them. It is "
        "slower, and rounds as a run on a server does.",
    )
    memory: float | None = Field(default=None, gt=0, le=1e6, description=MEMORY_HELP)

"""What an audit is to do: the settings that its trials share, and what each trial tries."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version

from splitward.attacks.base import Attack
from splitward.attacks.candidates.base import DistinguishingAttack, MembershipAttack
from splitward.attacks.recovery import DEFAULT_ATTACK, REGISTRY
from splitward.auditing.metrics import sample_needed
from splitward.auditing.options import DEFAULT_SAMPLE, DEFAULT_STEPS, MOST_SAMPLE, AuditOptions
from splitward.errors import InputError
from splitward.methods import Choice, Spec
from splitward.model.checkpoint import Checkpoint
from splitward.model.compute import Compute
from splitward.model.quantised import bytes_saved
from splitward.model.skeleton import Skeleton
from splitward.protections.stack import ProtectionSpecs, spec_text
from splitward.report.format import ConfigSummary, TrainingSummary, TrialScores
from splitward.report.wording import title
from splitward.settings import LAST_BLOCKS_AT_HOME, Cut, TrainSettings


@dataclass(frozen=True)
class AuditConfig:
    """The model and the user's choices, with every default worked out. `configure` makes one."""

    checkpoint: Checkpoint
    compute: Compute
    settings: TrainSettings
    options: AuditOptions
    steps: int
    window_size: int
    """The number of records to attack in each window."""

    def require_memory(self, cut: Cut) -> None:
        """Refuse a cut that the model does not allow, or that this machine cannot hold."""
        if self.settings.last_blocks:
            raise InputError(LAST_BLOCKS_AT_HOME)
        kept, served = count_weights(self.checkpoint, cut)
        if self.options.stream_trunk and self.settings.full:
            raise InputError("--stream-trunk leaves the trunk's weights on disk, so not --full")
        # Full tuning adds a float32 copy, a gradient and two moments to every weight.
        each = self.compute.dtype.itemsize + 16 * self.settings.full
        name = self.checkpoint.name
        self.compute.require_memory(kept * each, f"the head and tail of {name}")
        if not (self.options.stream_trunk or self.options.ray):
            trunk = cut.ranges(self.checkpoint.blocks)[1]
            saved = bytes_saved(self.checkpoint, trunk, self.compute, self.settings.quantize)
            size = (kept + served) * each - saved
            self.compute.require_memory(size, f"{name} without --stream-trunk")

    def detokenize(self, tokens: list[int]) -> str:
        """Return the text of these tokens, with its spaces as they are."""
        return str(self.checkpoint.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def summarize(self, *, trained: bool = True) -> ConfigSummary:
        """Describe it for the report. An audit that only read a transcript has not `trained`."""
        training = self.settings.model_dump(include=set(TrainingSummary.model_fields))
        packages = "splitward", "torch", "transformers", "peft"
        return ConfigSummary(
            model=self.checkpoint.name,
            revision=self.checkpoint.revision,
            blocks=self.checkpoint.blocks,
            sample=self.window_size,
            window=self.options.window,
            device=str(self.compute.device),
            dtype=self.compute.dtype_name,
            versions={name: _version(name) for name in packages},
            max_tokens=self.settings.max_tokens,
            seed=self.settings.seed,
            training=TrainingSummary(**training) if trained else None,
        )


def configure(
    checkpoint: Checkpoint, settings: TrainSettings, options: AuditOptions
) -> AuditConfig:
    """Work out the size of a window, and enough steps to fill one."""
    # Half as many again as a perfect result needs, since not every record has an identifier.
    needed = 3 * sample_needed(options.max_leak) // 2 if options.max_leak else 0
    size = options.sample or min(max(DEFAULT_SAMPLE, needed), MOST_SAMPLE)
    enough = math.ceil(size * math.ceil(settings.epochs) / settings.records_per_step)
    steps = settings.steps or max(DEFAULT_STEPS, enough)
    max_tokens = min(settings.max_tokens, checkpoint.max_positions)
    settings = settings.model_copy(update={"steps": steps, "max_tokens": max_tokens})
    compute = Compute.choose(settings.device, settings.dtype)
    return AuditConfig(checkpoint, compute, settings, options, steps, size)


@dataclass(frozen=True)
class TrialSpec:
    """A cut and a stack of protections to try, and the attacks that it faces."""

    cut: Cut
    protections: ProtectionSpecs
    attacks: Sequence[Spec[Attack]] = ()
    limited: bool = True
    """Let slow attacks take on only a few of the sequences."""
    infer_members: bool = False
    """Also ask what the server's tuned weights know of the records."""
    tell_apart: bool = True
    """Also ask which of two known records was sent."""
    stop_at_leak: bool = False
    """Skip the remaining attacks once one has settled the verdict."""
    skips: bool = False
    """Skip the attacks that could not change the verdict, and hardly a figure."""

    @property
    def blocks(self) -> tuple[int, int]:
        """The cut as a report gives it."""
        return self.cut.head, self.cut.tail

    @property
    def protect(self) -> str:
        """The SPEC, without its private options."""
        return spec_text(self.protections)

    @property
    def assumption(self) -> str | None:
        """What it rests on, if a protection is safe by construction."""
        return next(filter(None, (each.method.assumption for each in self.protections)), None)

    @property
    def title(self) -> str:
        """Its name in messages."""
        return title(TrialScores(cut=self.blocks, protect=self.protect))

    def file_name(self, number: int) -> str:
        """Return the name of its files, as the audit's trial of this number."""
        return re.sub(r"[^a-zA-Z0-9]+", "-", f"{number} {self.protect[:80]} cut {self.cut}")


def specify_trials(
    cut: Cut,
    stacks: Sequence[ProtectionSpecs],
    attacks: Sequence[Choice[Attack]],
    options: AuditOptions,
) -> list[TrialSpec]:
    """List the trials at a cut. The unprotected one is first, and faces every other's attacks."""
    named, kinds = parse_attacks(attacks), [REGISTRY.parse(each).method for each in attacks]
    specs = [
        TrialSpec(
            cut,
            protections,
            named or default_attacks(protections, thorough=options.thorough),
            # Whoever names both an attack and a sample means it, however slow.
            limited=not (named and options.sample),
            infer_members=options.thorough or any(issubclass(k, MembershipAttack) for k in kinds),
            tell_apart=not named or any(issubclass(k, DistinguishingAttack) for k in kinds),
            skips=not (attacks or options.thorough),
        )
        for protections in dict.fromkeys([(), *map(tuple, stacks)])
    ]
    every = list(dict.fromkeys(attack for spec in specs for attack in spec.attacks))
    return [replace(specs[0], attacks=every), *specs[1:]]


def default_attacks(protections: ProtectionSpecs, *, thorough: bool = False) -> list[Spec[Attack]]:
    """List the attacks for a stack: the quick ones first, at settings shorter than the papers'."""
    readers = [each for each in REGISTRY.methods.values() if each.reads_text]
    # A proof is borne out by the attacks that read an unprotected run.
    stacks = [protections, *([()] if any(p.method.assumption for p in protections) else [])]
    quick = [each for each in readers if any(map(each.by_default, stacks))]
    # Those for a plain run are the quickest, and may leave nothing for the rest to find.
    quick.sort(key=lambda each: (not each.by_default(()), each.name != DEFAULT_ATTACK))
    others = [each for each in readers if thorough and each not in quick]
    others.sort(key=lambda each: each.most_sequences is not None)
    return [REGISTRY.parse(f"{each.name}:{each.brief}") for each in quick + others]


def parse_attacks(names: Sequence[Choice[Attack]]) -> list[Spec[Attack]]:
    """Parse the attacks that the user named, and keep those that read text. The rest play games."""
    specs = dict.fromkeys(REGISTRY.parse(name) for name in names)
    for method in (spec.method for spec in specs):
        if not (method.reads_text or method.is_built_in()):
            # Left out in silence, it would seem to have failed to find a leak.
            raise InputError(f"an audit cannot score {method.name}, which reads no text")
    return [spec for spec in specs if spec.method.reads_text]


def count_weights(checkpoint: Checkpoint, cut: Cut) -> tuple[int, int]:
    """Count the weights that the client keeps, and those of the server."""
    _, trunk, _ = cut.ranges(checkpoint.blocks)
    skeleton = Skeleton(checkpoint)
    sizes = {name: weight.numel() for name, weight in skeleton.model.named_parameters()}
    served = sum(size for name, size in sizes.items() if skeleton.block_of(name) in trunk)
    return sum(sizes.values()) - served, served


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "from source"

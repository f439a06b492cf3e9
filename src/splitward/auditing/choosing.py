"""What a trial is to try, and which attacks it faces when the user names none."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from splitward.attacks.attacker import REGISTRY
from splitward.attacks.base import Attack
from splitward.attacks.distinguish import Distinguish
from splitward.attacks.membership import Membership
from splitward.auditing.options import AuditOptions
from splitward.methods import Spec
from splitward.protections.stack import ProtectionSpecs, spec_text
from splitward.report.format import Trial
from splitward.settings import Cut


@dataclass(frozen=True)
class Design:
    cut: Cut
    protections: ProtectionSpecs
    attacks: Sequence[Spec[Attack]]
    limited: bool = True
    """Let slow attacks take on only a few of the sequences."""
    membership: bool = False
    """Also ask what the server's tuned weights know of the records."""
    distinguish: bool = True
    """Also ask which of two known records was sent."""
    stop_at_leak: bool = False
    """Skip the remaining attacks once one has settled the verdict."""

    def blank(self) -> Trial:
        assumptions = (spec.method.assumption for spec in self.protections)
        return Trial(
            cut=(self.cut.head, self.cut.tail),
            protect=spec_text(self.protections),
            assumption=next(filter(None, assumptions), None),
        )

    def name(self, number: int) -> str:
        """For the trial's files."""
        words = f"{number} {spec_text(self.protections)[:80]} cut {self.cut}"
        return re.sub(r"[^a-zA-Z0-9]+", "-", words)


def default_attacks(protections: ProtectionSpecs, *, thorough: bool = False) -> list[Spec[Attack]]:
    """The quick ones first, and the slowest last, at settings shorter than their papers'."""
    readers = [each for each in REGISTRY.methods.values() if each.reads_text]
    # A proof is borne out by the attacks that read an unprotected run.
    stacks = [protections, *([()] if any(p.method.assumption for p in protections) else [])]
    quick = [each for each in readers if any(map(each.by_default, stacks))]
    others = [each for each in readers if thorough and each not in quick]
    others.sort(key=lambda each: each.most_sequences is not None)
    return [REGISTRY.parse(f"{each.name}:{each.brief}") for each in quick + others]


def named_attacks(names: Sequence[str]) -> list[Spec[Attack]]:
    """Those that read text. Sizes and timing, membership and `distinguish` are scored apart."""
    specs = dict.fromkeys(REGISTRY.parse(name) for name in names if name != Membership.name)
    return [spec for spec in specs if spec.method.reads_text]


def designs_at(
    cut: Cut, stacks: Sequence[ProtectionSpecs], attacks: Sequence[str], options: AuditOptions
) -> list[Design]:
    """The unprotected trial comes first, and faces every attack that any other trial does."""
    named, membership = named_attacks(attacks), options.thorough or Membership.name in attacks
    # Whoever names both an attack and a sample means it, however slow.
    limited = not (named and options.sample)
    designs = [
        Design(
            cut,
            specs,
            named or default_attacks(specs, thorough=options.thorough),
            limited,
            membership,
            distinguish=Distinguish.name in attacks or not named,
        )
        for specs in dict.fromkeys([(), *map(tuple, stacks)])
    ]
    every = list(dict.fromkeys(attack for design in designs for attack in design.attacks))
    return [replace(designs[0], attacks=every), *designs[1:]]

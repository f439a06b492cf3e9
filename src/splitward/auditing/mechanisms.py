"""What a trial's protections are, apart from what any attack achieves against them."""

from dataclasses import asdict

from splitward.methods import Channel
from splitward.protections.base import Protection
from splitward.protections.stack import Stack
from splitward.report.format import Bound, Mechanism


def mechanisms_of(stack: Stack, repeats: int) -> list[Mechanism]:
    """`repeats` is the most times that one record was trained on, which a bound grows with."""

    def sends(layer: Protection) -> int:
        # A held-out prompt goes forward twice: to be evaluated, and to be answered.
        return max(repeats, 2) if Channel.FORWARD in layer.covers else repeats

    return [
        Mechanism(
            name=layer.name,
            summary=layer.summary,
            source=layer.source,
            covers=sorted(layer.covers),
            utility=layer.utility,
            bounds=[Bound(**asdict(each)) for each in stack.guarantees(layer, sends(layer))],
        )
        for layer in stack
    ]

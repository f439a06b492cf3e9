"""Mix-ins for protections that act on more than the states that cross.

Inheriting one is how a protection says that it has those hooks. A run calls no others.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torch import Tensor

from splitward.data.batches import FixedShape
from splitward.data.example import Example
from splitward.data.records import Record, Rewrite, Turn
from splitward.protections.crossing import Crossing, Parts, Prediction
from splitward.secret import digest


class TextMixin:
    """Rewrites text before it is tokenised. Override `rewrite`, `rewrite_record` or both."""

    def survey(self, records: Iterable[Record], kept: Path | None = None) -> None:
        """Read a file's records before any is rewritten. A lone prompt may come without this.

        `kept` is a private JSON file in which a run may keep what it learned, to resume from.
        """

    def survey_cost(self) -> tuple[float, int]:
        """Give, for estimates, the multiply-adds for each character and the bytes of any model."""
        return 0.0, 0

    def rewrite(self, text: str) -> str:
        """Change a prompt's text. By default, it is a record of one turn, numbered by its text."""
        number = int.from_bytes(digest(text)[:7])
        (turn,) = self.rewrite_record(Record(turns=(Turn("user", text),)), number).turns
        return turn.content

    def rewrite_record(self, record: Record, number: int) -> Record:
        """Change a record, which `number` tells from the rest. By default, `rewrite` its turns."""
        return record.map_text(self.rewrite)

    def rewrite_prompt(self, record: Record) -> tuple[Record, Rewrite]:
        """Change a prompt, and give the function that restores an answer to this very prompt."""
        return record.map_text(self.rewrite), self.restore

    def restore(self, text: str) -> str:
        """Undo the rewriting in a whole generated answer."""
        return text


class TokenMixin:
    """Replaces the tokens that the head reads."""

    def tokens(self, ids: Tensor, crossing: Crossing) -> Tensor:
        """Change the [tokens] ids. The labels stay as they are."""
        return ids


class BatchMixin:
    """Decides which sequences cross, and in what shape."""

    def fixed_shape(self) -> FixedShape | None:
        """Give the one shape, and the pace, at which all sequences are to cross."""
        return None

    def decoys(self, phase: str, numbers: Sequence[int], among: int) -> Sequence[Example]:
        """Give sequences to send beside the records that have these `numbers`, out of `among`."""
        return ()


class TrunkInputMixin:
    """Gives the trunk an input layer."""

    def trunk_entry(self) -> Tensor | None:
        """Give a [width, width] matrix that the trunk multiplies its input by. It is no secret."""
        return None


class LossMixin:
    """Changes what the model is trained to do."""

    def penalty(self, prediction: Prediction, crossing: Crossing) -> Tensor | None:
        """Give a loss to add at the tail, on the scale of one token's."""
        return None

    def forward_only_steps(self) -> int:
        """Give how many of the first steps send no gradient, and so leave the trunk as it is."""
        return 0


class GradientMixin:
    """Sends another gradient than the one that the tail learns from."""

    def label_weights(self, prediction: Prediction, crossing: Crossing) -> Tensor | None:
        """Give [labels] weights for the gradient that is sent. The tail learns from all alike."""
        return None

    def outgoing_gradient(self, gradient: Tensor, crossing: Crossing) -> Tensor:
        """Change the [tokens, width] gradient before it is sent."""
        return gradient

    def incoming_gradient(self, gradient: Tensor, crossing: Crossing) -> Tensor:
        """Change the gradient that the server returns for the head."""
        return gradient


class WarmUpMixin:
    """Trains head and tail at home before anything is sent. The head is frozen from then on."""

    def warm_up(self, parts: Parts, examples: Sequence[Example]) -> Iterator[tuple[int, int]]:
        """Train `parts`, yielding (steps done, of how many)."""
        yield from ()


MIXINS = TextMixin, TokenMixin, BatchMixin, TrunkInputMixin, LossMixin, GradientMixin, WarmUpMixin


def require_mixins(protection: object) -> None:
    """Refuse a class or an instance with a hook that no run would call, since that would leak."""
    kind = protection if isinstance(protection, type) else type(protection)
    for mixin in MIXINS:
        for hook in () if issubclass(kind, mixin) else vars(mixin):
            if not hook.startswith("_") and callable(getattr(protection, hook, None)):
                raise TypeError(
                    f"{kind.__name__} defines `{hook}`, which would never be called. Inherit "
                    f"splitward.{mixin.__name__} as well: "
                    f"class {kind.__name__}({mixin.__name__}, Protection)"
                )
    # Each of the two is the other's default.
    if isinstance(protection, TextMixin):
        hooks = type(protection).rewrite, type(protection).rewrite_record
        if hooks == (TextMixin.rewrite, TextMixin.rewrite_record):
            raise TypeError(f"{kind.__name__} must define `rewrite` or `rewrite_record`")

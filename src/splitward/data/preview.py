"""Examples as text again: what the model sees, and what it is trained on."""

from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from splitward.data.example import Example, Part

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, slots=True)
class Passage:
    text: str
    part: Part
    trained: bool


def passages(example: Example, tokenizer: "PreTrainedTokenizerBase") -> list[Passage]:
    """The example's text, divided wherever its part changes or the loss starts or stops."""

    def decode(end: int) -> str:
        # Always from the start: a token's leading space depends on what precedes it.
        return str(tokenizer.decode(list(example.ids[:end]), clean_up_tokenization_spaces=False))

    whole = decode(len(example))
    found = []
    tokens = start = 0
    for (part, trained), group in groupby(zip(example.parts, example.trained, strict=True)):
        tokens += len(list(group))
        end = len(whole if tokens == len(example) else decode(tokens))
        found.append(Passage(whole[start:end], part, trained))
        start = end
    return found

"""The public text that a model expects around each turn.

The chat template is rendered once for each sequence of roles, around markers. Users' text never
passes through it, so that where that text lies is known exactly, whatever it spells.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import TYPE_CHECKING

from splitward.data.records import Role
from splitward.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date, which would change every token id overnight.
_TEMPLATE_DATE = date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARKER = re.compile("(\t?)\ue000(\\d+)\ue001\t?")


@dataclass(frozen=True, slots=True)
class Slot:
    """The place of one turn's text."""

    before: str
    stop: str = ""
    """What ends an assistant's turn, and is trained with it."""
    strip: bool = False
    """Whether the template removes the whitespace around the text."""


class Template:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not tokenizer.is_fast or not tokenizer.eos_token:
            raise InputError(
                "the model's tokenizer needs a tokenizer.json and an end-of-text token"
            )
        self._tokenizer = tokenizer
        self._eos = str(tokenizer.eos_token)
        opening = tokenizer("a")["input_ids"][0]
        self._bos = str(tokenizer.bos_token) if opening == tokenizer.bos_token_id else ""
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        self._control = sorted(filter(str.strip, {self._eos, *added}), key=len, reverse=True)
        self.plain_text = (Slot(self._bos, self._eos),)
        self.slots = lru_cache(maxsize=1024)(self._slots)

    def _slots(self, roles: tuple[Role, ...]) -> tuple[Slot, ...]:
        """A slot for each turn of a conversation that ends with the assistant's."""
        pieces = self._pieces(roles)
        gaps, kept_tabs = pieces[::3], pieces[1::3]
        if not gaps[0].startswith(self._bos):
            gaps[0] = self._bos + gaps[0]
        slots = []
        for index, role in enumerate(roles):
            stop = ""
            if role == "assistant":
                stop, gaps[index + 1] = self._split_stop(gaps[index + 1])
            slots.append(Slot(gaps[index], stop, strip=not kept_tabs[index]))
        return tuple(slots)

    def _split_stop(self, gap: str) -> tuple[str, str]:
        for token in self._control:
            if gap.lstrip().startswith(token):
                end = gap.index(token) + len(token)
                return gap[:end], gap[end:]
        return self._eos, gap

    def _pieces(self, roles: Sequence[Role]) -> list[str]:
        """The rendered template, split at its markers: gap, tab, number, gap, tab, number..."""
        markers = [f"\t\ue000{index}\ue001\t" for index in range(len(roles))]
        if not self._tokenizer.chat_template:
            lines = (f"{role.title()}: {mark}" for role, mark in zip(roles, markers, strict=True))
            return _MARKER.split("\n".join(lines))
        try:
            source = _TODAY.sub(
                lambda call: repr(_TEMPLATE_DATE.strftime(call[2])),
                self._tokenizer.get_chat_template(),
            )
        except (TypeError, ValueError):
            raise InputError("the model's chat template is not text, or has no default") from None
        # Templates refuse, or skip, roles that they do not know: those turns become the user's.
        for folded in ((), ("tool",), ("tool", "system")):
            messages: list[dict[str, str]] = []
            for role, marker in zip(roles, markers, strict=True):
                role = "user" if role in folded else role
                if folded and messages and messages[-1]["role"] == role:
                    messages[-1]["content"] = f"{messages[-1]['content']}\n\n{marker}"
                    continue
                if "system" in folded and not messages and role == "assistant":
                    messages.append({"role": "user", "content": ""})
                messages.append({"role": role, "content": marker})
            try:
                rendered = self._tokenizer.apply_chat_template(
                    messages, tokenize=False, chat_template=source
                )
            except Exception:  # A template is a program, and may fail in any way.
                continue
            pieces = _MARKER.split(str(rendered))
            if list(map(int, pieces[2::3])) == list(range(len(roles))):
                return pieces
        raise InputError(
            f"the model's chat template cannot lay out the turns {', '.join(roles[:12])}"
        )

"""A record as the user wrote it, and the names of the columns that hold it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from splitward.errors import InputError

Role = Literal["system", "user", "assistant", "tool"]
Rewrite = Callable[[str], str]

_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_JSON_PIECE = re.compile(rf'"(?:[^"\\]++|\\.)*+"|{_NUMBER}')
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_quoted = json.JSONEncoder(ensure_ascii=False).encode


class Columns(BaseModel):
    """How to make records of a data file: which columns play which part, and how it is saved.

    A column left unnamed is looked for under its usual names. Name those of one shape only. In a
    table with no header, a column's name is its number, from "1".

    Args:
        text: Plain text, all of it trained.
        prompt: What the model is given.
        response: What it learns to answer.
        messages: A list of chat messages.
        context: More columns to put after the prompt, besides those of the usual names.
        reasoning: What the model learns to think before its response.
        mark: True for a record to train on, and false for one to leave out.
        ignore: Columns to pass over, whatever their names suggest.
        system: A system message for every record. A record's own follows it.
        template: The prompt, with a `{column}` where each cell goes. Double any other brace.
        encoding: The code page of text that is not Unicode, such as "cp1252".
        sheet: The sheet of a workbook, if several hold records.
        split: The split of a folder that has several, or "all". By default, "train".
        no_header: A table's first row is a record, whatever it holds.
        text_unit: What makes a record of a text file: a "line", a "paragraph" or the "file".
            "auto" is a line of one .txt file, and otherwise the file.

    Raises:
        InputError: Columns of more than one shape are named, the template names none, or the
            encoding is unknown.

    Example:
        >>> columns = splitward.Columns(template="Summarise: {dialogue}", response="note")
        >>> splitward.train("visits.csv", "runs/visits", columns=columns)
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    text: str | None = Field(default=None, description="Plain text, all of it trained.")
    prompt: str | None = Field(default=None, description="What the model is given.")
    response: str | None = Field(default=None, description="What it learns to answer.")
    messages: str | None = Field(default=None, description="A list of chat messages.")
    context: tuple[str, ...] = Field(default=(), description="Joins the prompt. It repeats.")
    reasoning: str | None = Field(default=None, description="What it learns to think first.")
    mark: str | None = Field(default=None, description="False for a record to leave out.")
    ignore: tuple[str, ...] = Field(default=(), description="A column to pass over. It repeats.")
    system: str | None = Field(default=None, description="A system message for every record.")
    template: str | None = Field(default=None, description="The prompt, with each {column}.")
    encoding: str | None = Field(default=None, description="An old code page, such as cp1252.")
    sheet: str | None = Field(default=None, description="The sheet of a workbook.")
    split: str | None = Field(default=None, description="A folder's split, or all; else train.")
    no_header: bool = Field(default=False, description="Columns are numbered from 1.")
    text_unit: Literal["auto", "line", "paragraph", "file"] = Field(
        default="auto", description="A record of plain text. auto is a line, or a folder's file."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.text, self.names_a_pair, self.messages))) > 1:
            raise InputError(
                "name the columns of one shape only: --text-column, or --prompt-column with "
                "--response-column, or --messages-column"
            )
        if self.template is not None and (self.prompt or self.context or not self.placeholders):
            raise InputError(
                "--prompt-template takes the place of --prompt-column and --context-column: put "
                "each column's name in it, as in 'Summarise: {dialogue}'"
            )
        if _SURROGATE.search(f"{self.system}{self.template}"):
            raise InputError("--system and --prompt-template must be UTF-8 text")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise InputError(
                f"there is no encoding {self.encoding!r}; try cp1252, shift_jis or gb18030"
            ) from None
        return self

    @property
    def names_a_pair(self) -> bool:
        """Whether what is named makes a record a prompt and its response."""
        return bool(self.prompt or self.response or self.template or self.context)

    @property
    def placeholders(self) -> tuple[str, ...]:
        """The columns that the template names, each once."""
        return tuple(dict.fromkeys(filter(None, _PLACEHOLDER.findall(self.template or ""))))

    @property
    def named(self) -> list[str]:
        """Every column that is given a part by name."""
        single = self.text, self.prompt, self.response, self.messages, self.reasoning, self.mark
        return [*filter(None, single), *self.context, *self.placeholders]

    def fill(self, cells: Mapping[str, str]) -> str:
        """Put each placeholder's text into the template."""
        return _PLACEHOLDER.sub(lambda at: cells[at[1]] if at[1] else at[0][0], self.template or "")

    def prompt_record(self, text: str) -> "Record":
        """Make a lone prompt ready to answer: add the system message, and fill a template of one
        column. For a template of several, `text` is taken to be the whole prompt."""
        if len(self.placeholders) == 1:
            text = self.fill({self.placeholders[0]: text})
        system = (Turn("system", self.system),) if self.system else ()
        return Record(turns=(*system, Turn("user", text)))

    def overridden_by(self, given: "Columns") -> "Columns":
        """A run's columns for another file, with whatever was `given` anew in their place."""
        gone = {"sheet", "split"}
        pair = {"prompt", "response", "context", "template", "reasoning"}
        if given.text or given.messages:
            gone |= {"text", "messages", *pair, *(["system"] if given.text else [])}
        if given.names_a_pair:
            gone |= {"text", "messages"}
        gone |= {"prompt", "context"} if given.template else set()
        gone |= {"template"} if given.prompt or given.context else set()
        return Columns(**self.model_dump(exclude=gone) | given.model_dump(exclude_defaults=True))


def flag_of(field: str) -> str:
    """The command line's flag for a field of `Columns`."""
    if field in ("system", "encoding", "sheet", "split", "no_header", "text_unit"):
        return f"--{field.replace('_', '-')}"
    return "--prompt-template" if field == "template" else f"--{field}-column"


@dataclass(frozen=True, slots=True)
class ToolCall:
    """An assistant's call of a tool."""

    name: str
    arguments: str = "{}"
    """Valid JSON, and an object unless the file gave something else."""
    id: str = ""

    def map_text(self, rewrite: Rewrite, *, whole_json: bool = False) -> "ToolCall":
        """The same call, with `rewrite` applied to each piece of its text."""
        name, arguments = rewrite(self.name), _map_json(self.arguments, rewrite, whole_json)
        return ToolCall(name, arguments, self.id and rewrite(self.id))


@dataclass(frozen=True, slots=True)
class Turn:
    """One message of a conversation."""

    role: Role
    content: str
    reasoning: str = ""
    """What an assistant thought first, if the file gives it apart from the content."""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """The call that a tool's turn answers."""
    name: str = ""
    """The tool that a tool's turn comes from."""
    parts: tuple[str, ...] = ()
    """The content's pieces, if the file gives several. `content` holds them a line apart."""
    trained: bool = True
    """False for an assistant's turn that is context only."""

    @property
    def is_plain(self) -> bool:
        """Whether its role and content are all that there is to it."""
        more = self.reasoning or self.calls or self.call_id or self.name or self.parts
        return self.trained and not more

    def map_text(self, rewrite: Rewrite, *, whole_json: bool = False) -> "Turn":
        """The same turn, with `rewrite` applied to each piece of its text."""
        if self.is_plain:
            return Turn(self.role, rewrite(self.content))
        call_id, name, reasoning = (
            text and rewrite(text) for text in (self.call_id, self.name, self.reasoning)
        )
        parts = tuple(map(rewrite, self.parts))
        content = "\n".join(parts) if parts else self.content and rewrite(self.content)
        calls = tuple(call.map_text(rewrite, whole_json=whole_json) for call in self.calls)
        return Turn(self.role, content, reasoning, calls, call_id, name, parts, self.trained)


@dataclass(frozen=True, slots=True)
class Record:
    """One row of a user's file: plain `text`, or `turns`, of which the assistant's are trained."""

    text: str = ""
    turns: tuple[Turn, ...] = ()
    tools: tuple[str, ...] = ()
    """The definition of each tool on offer, as valid JSON, in the layout that the file has."""

    def __post_init__(self) -> None:
        if self.text and self.turns:
            raise ValueError("a record is plain text or turns, not both")

    @classmethod
    def pair(cls, prompt: str, response: str) -> "Record":
        """A record of one prompt and its response."""
        return cls(turns=(Turn("user", prompt), Turn("assistant", response)))

    @property
    def is_plain(self) -> bool:
        """Whether it holds nothing but text, or roles and their content."""
        return not self.tools and all(turn.is_plain for turn in self.turns)

    @property
    def texts(self) -> tuple[str, ...]:
        """Every piece of the user's text, in order: just what `map_text` rewrites."""
        if self.is_plain:
            return tuple(turn.content for turn in self.turns) or (self.text,)
        texts: list[str] = []

        def note(text: str) -> str:
            texts.append(text)
            return text

        self.map_text(note)
        return tuple(texts)

    def map_text(self, rewrite: Rewrite, *, whole_json: bool = False) -> "Record":
        """The same record, with `rewrite` applied to each piece of its text.

        In tools and their calls, each number is a piece, and so is each key and string, with a
        line break after it. So their JSON stays valid. With `whole_json`, each is one piece, and
        `rewrite` must keep it valid.
        """
        if not self.turns:
            return Record(rewrite(self.text))
        tools = tuple(_map_json(tool, rewrite, whole_json) for tool in self.tools)
        turns = tuple(turn.map_text(rewrite, whole_json=whole_json) for turn in self.turns)
        return Record(turns=turns, tools=tools)

    def flattened(self) -> "Record":
        """The record for a model that has no syntax for tools.

        Their definitions join the system turn, and calls their turn's content, as JSON.
        """
        turns = []
        for turn in self.turns:
            if turn.calls:
                calls = (
                    f'{{"name": {_quoted(call.name)}, "arguments": {call.arguments}}}'
                    for call in turn.calls
                )
                turn = replace(turn, content=paragraphs(turn.content, *calls), calls=(), parts=())
            turns.append(turn)
        if self.tools:
            system = turns.pop(0).content if turns and turns[0].role == "system" else ""
            turns.insert(0, Turn("system", paragraphs(system, f"[{', '.join(self.tools)}]")))
        return Record(self.text, tuple(turns))


def paragraphs(*texts: str) -> str:
    """Join the texts that are not blank, with an empty line between them."""
    return "\n\n".join(filter(str.strip, texts))


def _map_json(text: str, rewrite: Rewrite, whole: bool) -> str:
    def rewritten(match: re.Match[str]) -> str:
        is_string = match[0].startswith('"')
        old = json.loads(match[0]) if is_string else match[0]
        # As a line of its own, a lone "Ada" is seen to be a name, and not a sentence's first word.
        new = rewrite(f"{old}\n").removesuffix("\n") if is_string and old.strip() else rewrite(old)
        if new == old:
            return match[0]
        return new if not is_string and re.fullmatch(_NUMBER, new) else _quoted(new)

    return rewrite(text) if whole else _JSON_PIECE.sub(rewritten, text)

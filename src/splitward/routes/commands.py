"""Write the `train` command that repeats a user's choices, for a POSIX shell."""

import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import BaseModel

from splitward.data.records import Columns, flag_of
from splitward.settings import TrainSettings
from splitward.terminal import escape_controls


def train_command(data: Path, columns: Columns, settings: TrainSettings, *more: str) -> str:
    """Give the command with each flag that was set, and then the words `more`."""
    words = ["splitward", "train", path_word(data), *_flags(columns, flag_of)]
    words += _flags(settings, lambda field: f"--{field.replace('_', '-')}")
    return " ".join(map(_quoted, [*words, "--out", "run", *more]))


def path_word(path: Path) -> str:
    """Spell a path so that it cannot be taken for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _flags(chosen: BaseModel, flag: Callable[[str], str]) -> Iterator[str]:
    for name, value in chosen:
        if name not in chosen.model_fields_set or value is None or value is False:
            continue
        for each in value if isinstance(value, tuple) else [value]:
            yield from [flag(name)] if each is True else [flag(name), str(each)]


def _quoted(word: str) -> str:
    """A control character would be printed as other text, so the shell is given its escape."""
    if escape_controls(word) == word and "\t" not in word:
        return shlex.quote(word)
    escaped = os.fsencode(word).decode("latin-1").encode("unicode_escape").decode()
    return "$'" + escaped.replace("'", r"\'") + "'"

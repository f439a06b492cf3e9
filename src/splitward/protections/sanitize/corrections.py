"""What the user adds to the detector's finds, or takes from them. It is light to import."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import Field, field_validator

from splitward.errors import InputError
from splitward.files import write_private
from splitward.protections.sanitize.options import DetectorOptions

_HEADING = "# Corrections for sanitize:corrections=FILE. Each line is replace: TEXT or keep: TEXT\n"


class ReplacementOptions(DetectorOptions):
    """What is replaced: the detector's finds, with the user's corrections."""

    corrections: Path | None = Field(
        default=None, description="A file of lines such as 'replace: Okafor' and 'keep: Tylenol'."
    )
    keep_terms: Path | None = Field(
        default=None, description="A file of words to leave as they are, one a line."
    )
    rare_words: bool = Field(
        default=False, description="Also replace every rare or capitalised word, even drugs."
    )

    @field_validator("corrections", "keep_terms")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()


def read_corrections(path: Path) -> tuple[list[str], list[str]]:
    """Give the entries to replace, and those to keep. Of two lines on one entry, the last holds."""
    entries = {}
    for number, line in enumerate(_read(path).splitlines(), 1):
        action, _, entry = (part.strip() for part in line.partition(":"))
        if not line.strip() or action.startswith("#"):
            continue
        if action.lower() not in ("replace", "keep") or not any(map(str.isalnum, entry)):
            raise InputError(f"{path}, line {number}: write 'replace: TEXT' or 'keep: TEXT'")
        entries[" ".join(entry.casefold().split())] = action.lower()
    replaced = [entry for entry, action in entries.items() if action == "replace"]
    return replaced, [entry for entry, action in entries.items() if action == "keep"]


def add_corrections(path: Path, replace: Iterable[str], keep: Iterable[str]) -> None:
    """Add lines to a file of corrections. One that is missing is made, owner-only."""
    asked = [*(("replace", entry) for entry in replace), *(("keep", entry) for entry in keep)]
    if not all(any(map(str.isalnum, entry)) for _, entry in asked):
        raise InputError("a correction needs a letter or a digit")
    text = _HEADING
    if path.exists():
        read_corrections(path)  # A file of another kind must not be added to.
        text = _read(path).rstrip("\r\n") + "\n"
    text += "".join(f"{action}: {' '.join(entry.split())}\n" for action, entry in asked)
    write_private(path, text.encode(errors="replace"))


def _read(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text; save it as UTF-8") from None

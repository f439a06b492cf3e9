"""JSON too large to hold: the standard decoder, over a window that moves along the file."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from splitward.data.limits import LONGEST_RECORD, TOO_LONG, LimitError, decode_json

_WINDOW = 1 << 18
_LONGEST_TOKEN = 16
"""A fault or an end this near the window's edge may be a number or a word that the edge cut."""
# Files joined end to end keep their byte-order marks.
_next_mark = re.compile(r"[^ \t\r\n\ufeff]").search
_comma = re.compile(r"[ \t\r\n]*,[ \t\r\n]*").match


class JsonStream:
    """Raises `JSONDecodeError`, whose position means nothing, or `LimitError`."""

    def __init__(self, file: IO[str], decoder: json.JSONDecoder) -> None:
        self._file, self._decoder = file, decoder
        self._text, self._at, self._passed = "", 0, 0

    @property
    def position(self) -> int:
        return self._passed + self._at

    def peek(self) -> str:
        """The next character that is not a space, or none at the end of the file."""
        while True:
            if mark := _next_mark(self._text, self._at):
                self._at = mark.start()
                return mark[0]
            self._at = len(self._text)
            if not self._read_more():
                return ""

    def value(self) -> Any:
        """The next value, whole."""
        self.peek()
        return self._value()

    def items(self) -> Iterator[Any]:
        """The values of the array that comes next."""
        self._take("[")
        more = not self._skip("]")
        while more:
            yield self._value()
            if (gap := _comma(self._text, self._at)) and gap.end() < len(self._text):
                self._at = gap.end()
            else:
                more = self._goes_on("]")

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. After each, the caller reads its value."""
        self._take("{")
        more = not self._skip("}")
        while more:
            if self.peek() != '"':
                raise self._fault("Expecting property name enclosed in double quotes")
            key = self._value()
            self._take(":")
            yield key
            more = self._goes_on("}")

    def _value(self) -> Any:
        while True:
            try:
                value, end = decode_json(self._decoder, self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or self._near_edge(error.pos)
                if not (cut and self._read_more()):
                    raise
                continue
            if end - self._at > LONGEST_RECORD:
                raise LimitError(TOO_LONG)
            if not (self._near_edge(end) and self._read_more()):
                self._at = end
                return value

    def _near_edge(self, position: int) -> bool:
        return len(self._text) - position < _LONGEST_TOKEN

    def _read_more(self) -> bool:
        """Quadruple what is unread, so that all the tries at a long value take linear time."""
        unread = len(self._text) - self._at
        room = LONGEST_RECORD + _LONGEST_TOKEN - unread
        if room <= 0:
            raise LimitError(TOO_LONG)
        if more := self._file.read(min(max(_WINDOW, 3 * unread), room)):
            self._passed += self._at
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def _take(self, mark: str) -> None:
        if not self._skip(mark):
            raise self._fault(f"Expecting {mark!r} delimiter")

    def _goes_on(self, closing: str) -> bool:
        if self._skip(closing):
            return False
        self._take(",")
        self.peek()
        return True

    def _fault(self, cause: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(cause if self.peek() else "the file ends too soon", "", 0)

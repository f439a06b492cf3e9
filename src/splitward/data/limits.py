"""Limits on what is read, far above real files, and JSON and TOML parsed within them."""

import decimal
import json
import re
import tomllib
from typing import Any

DEEPEST = 200
"""Levels of nesting."""
LONGEST_RECORD = 64_000_000
"""Characters of a record or a line, as the file spells it."""
LONGEST_NUMBER = 4300
"""Digits of a number, written out. For whole numbers, this limit is Python's own."""
MOST_COLUMNS = 100_000
LONGEST_TOML = 1_000_000
"""Characters of a file of settings."""

TOO_DEEP = f"it is nested too deeply (the limit is {DEEPEST} levels)"
TOO_LONG = f"it is too long (the limit is {LONGEST_RECORD:,} characters)"
TOO_MANY_DIGITS = f"a number is too long (the limit is {LONGEST_NUMBER:,} digits, written out)"

_NUMBERS = decimal.Context(
    prec=LONGEST_NUMBER,
    Emin=-LONGEST_NUMBER,
    Emax=LONGEST_NUMBER - 1,
    traps=[decimal.Rounded, decimal.Subnormal, decimal.Clamped, decimal.InvalidOperation],
)
exact_number = _NUMBERS.create_decimal
"""A number that keeps its digits, for a decoder's `parse_float`."""

_PLAIN = json.JSONDecoder(parse_float=lambda text: float(exact_number(text)))
_KEY = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*+(?:{_KEY}[ \t]*+\.[ \t]*+){{{DEEPEST}}}", re.M)


class LimitError(ValueError):
    """Input that is over a limit, in words that state the limit and quote none of it."""


def decode_json(decoder: json.JSONDecoder, text: str, start: int = 0) -> tuple[Any, int]:
    """The value at `start`, and where it ends. Raises `JSONDecodeError` or `LimitError`."""
    try:
        value, end = decoder.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise LimitError(TOO_DEEP) from None
    except (ValueError, ArithmeticError):
        raise LimitError(TOO_MANY_DIGITS) from None
    # Most records are short or flat, which shows without a walk through them.
    if (
        end - start > 2 * DEEPEST
        and (text.find("[", start, end) >= 0 or text.find("{", start + 1, end) >= 0)
        and text.count("[", start, end) + text.count("{", start, end) > DEEPEST
    ):
        _require_shallow(value)
    return value, end


def load_json(content: bytes | str, decoder: json.JSONDecoder = _PLAIN) -> Any:
    """As `json.loads`, but it raises nothing other than `ValueError`."""
    text = content if isinstance(content, str) else content.decode(json.detect_encoding(content))
    start = len(text) - len(text.lstrip(" \t\r\n"))
    value, end = decode_json(decoder, text, start)
    if text[end:].strip(" \t\r\n"):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def load_toml(text: str) -> dict[str, Any]:
    """As `tomllib.loads`, but it raises nothing other than `ValueError`."""
    if len(text) > LONGEST_TOML:
        raise LimitError(f"it is too long (the limit is {LONGEST_TOML:,} characters)")
    # The parser's time and memory are quadratic in the parts of a dotted key.
    if _DEEP_KEY.search(text):
        raise LimitError(TOO_DEEP)
    try:
        values = tomllib.loads(text, parse_float=_toml_float)
        # Only a decimal number has met Python's limit so far, and not one in another base.
        json.dumps(values, default=str)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise LimitError(TOO_DEEP) from None
    except (ValueError, ArithmeticError):
        raise LimitError(TOO_MANY_DIGITS) from None
    _require_shallow(values)
    return values


def _toml_float(text: str) -> float:
    return float(exact_number(text.replace("_", "")))


def _require_shallow(value: Any) -> None:
    level = [value] if isinstance(value, (dict, list)) else []
    for _ in range(DEEPEST):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, (dict, list))
        ]
        if not level:
            return
    raise LimitError(TOO_DEEP)

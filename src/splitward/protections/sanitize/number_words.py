"""Read and spell English numbers as a transcript of speech has them."""

import regex

_ONES = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_CARDINALS = dict(enumerate(_ONES.split())) | dict(
    zip(range(20, 100, 10), _TENS.split(), strict=True)
)
_ORDINALS = {n: regex.sub("y$", "ie", word) + "th" for n, word in _CARDINALS.items() if n}
_ORDINALS |= {1: "first", 2: "second", 3: "third", 5: "fifth", 8: "eighth", 9: "ninth"}
_ORDINALS |= {12: "twelfth"}
_VALUES = {word: n for words in (_CARDINALS, _ORDINALS) for n, word in words.items()}
_VALUES |= {"oh": 0, "o": 0}


def _any_of(words: dict[int, str], low: int, high: int) -> str:
    return rf"(?:{'|'.join(word for n, word in words.items() if low <= n <= high)})\b"


_UNIT, _TEN = _any_of(_CARDINALS, 1, 9), _any_of(_CARDINALS, 20, 90)
_TWO_DIGITS = rf"(?:{_TEN}(?:[ -]{_UNIT})?|{_any_of(_CARDINALS, 10, 19)})"
_BELOW_100 = rf"(?:{_TWO_DIGITS}|{_UNIT})"
CARDINAL = rf"\b(?:(?:(?:a|one) )?hundred(?:(?: and)? {_BELOW_100})?|{_BELOW_100})"
ORDINAL = rf"\b(?:(?:{_TEN}[ -])?{_any_of(_ORDINALS, 1, 9)}|{_any_of(_ORDINALS, 10, 30)})"
YEAR = (
    rf"\b(?:(?:nineteen|twenty)[ -](?:oh?[ -]{_UNIT}|hundred\b|{_TWO_DIGITS})"
    rf"|two thousand(?:(?: and)? {_BELOW_100})?)"
)
_GROUP = rf"(?:(?:double|triple) )?(?:{_BELOW_100}|(?:zero|oh?|hundred|thousand)\b)"
DIGITS = rf"\b{_GROUP}(?:[ ,-]{{1,3}}{_GROUP})*"
"""A number that is read out in groups, as a telephone's is."""


def read_number(text: str) -> int:
    """Give the value of digits, or of words that match `CARDINAL`, `ORDINAL` or `YEAR`."""
    if digits := regex.search(r"\d+", text):
        return int(digits[0])
    words, total = regex.findall(r"\w+", text.casefold()), 0
    if regex.fullmatch(YEAR, text, regex.I) and words[0] != "two":
        return 100 * _VALUES[words[0]] + sum(_VALUES.get(word, 0) for word in words[1:])
    for word in words:
        scale = {"hundred": 100, "thousand": 1000}.get(word)
        total = max(total, 1) * scale if scale else total + _VALUES.get(word, 0)
    return total


def read_digits(text: str) -> str:
    """Give the digits of words that match `DIGITS`."""
    digits = ""
    for group in regex.findall(rf"(?i)\b{_GROUP}", text):
        first, last = group.casefold().split()[0], group.casefold().split()[-1]
        zeros = {"hundred": "00", "thousand": "000"}.get(last)
        digits += (zeros or str(read_number(group))) * {"double": 2, "triple": 3}.get(first, 1)
    return digits


def spell_number(number: int, *, ordinal: bool = False) -> str:
    """Spell a number below 200, or a year."""
    last = _ORDINALS if ordinal else _CARDINALS
    if number in last:
        return last[number]
    if number < 100:
        return f"{_CARDINALS[number - number % 10]} {last[number % 10]}"
    century, rest = divmod(number, 100)
    if century == 1 or (century == 20 and rest < 10):
        start = "one hundred" if century == 1 else "two thousand"
        return f"{start} {spell_number(rest)}" if rest else start
    end = "hundred" if not rest else "oh " * (rest < 10) + spell_number(rest)
    return f"{spell_number(century)} {end}"


def match_case(text: str, model: str) -> str:
    """Write `text` in lower case, in capitals or with one capital, as `model` is."""
    if model.islower():
        return text.lower()
    return text.upper() if model.isupper() and len(model) > 1 else text.capitalize()

"""Find the identifiers that words give away: those spelled out as in speech, or under a label."""

import regex

from splitward.protections.sanitize.options import Kind
from splitward.protections.sanitize.patterns import WITH_DIGITS, WITHOUT_DIGITS, Pattern
from splitward.protections.sanitize.values import MONTHS

_ONES = "one|two|three|four|five|six|seven|eight|nine"
_TEENS = "ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
_TENS = "(?:twen|thir|fou?r|fif|six|seven|eigh|nine)ty"
_BELOW_100 = rf"(?:(?:{_TENS})(?:[ -](?:{_ONES})\b)?|{_TEENS}|{_ONES})\b"
CARDINAL = rf"(?:(?:a|one) hundred(?: (?:and )?{_BELOW_100})?|{_BELOW_100})"
_ORDINAL = (
    r"(?:(?:twenty|thirty)[ -]?)?(?:first|second|third|(?:four|fif|six|seven|eigh|nine?|ten|eleven|"
    rf"twelf|twentie|thirtie|{_TEENS})th)\b"
)
_UNITS = (
    r"m[gl]|mcg|µg|[gl]|kg|iu|cc|[cm]m|km|meq|mmol|mmhg|bpm|k?cal|cgy|lbs?|oz|percent|"
    r"(?:milli|micro|kilo)?(?:gram|lit(?:er|re)|met(?:er|re))s?|(?:unit|calorie|pound|kilo|mile|step|"
    r"dollar|euro|second|minute|hour|day|week|month|year|time|tablet|pill|cell|degree|word)s?|"
    r"feet|people"
)
_NO_UNIT = rf"(?![ -]?(?:(?:{_UNITS})\b|%|/(?:[a-z]{{1,3}})\b))"

_MONTH = "(?:" + "|".join(f"{name}|{name[:3]}" for name in MONTHS) + r"|sept)\b"
_WHEN = r"\b(?:in|on|since|from|until|till|by|of|last|next|this|early|late|mid|during|born)[ -]"
# "May" and "March" are verbs too, so they need a capital, or a word of time before them.
_SURE_MONTH = (
    rf"(?:(?!ma[yr]|dec\b)|(?=\w+ \d\d?(?:st|nd|rd|th))|(?<={_WHEN}(?<!this ))|"
    rf"(?-i:(?=[MD]))){_MONTH}"
)
_DAY = rf"(?:(?:3[01]|[012]?\d)(?:st|nd|rd|th)?\b(?![.:/]\d)|{_ORDINAL}|{_BELOW_100})"
_SPOKEN_YEAR = (
    rf"(?:(?:nineteen|twenty)[ -](?:oh?[ -](?:{_ONES})\b|(?!(?:{_ONES})\b){_BELOW_100})"
    rf"|two thousand(?: (?:and )?{_BELOW_100})?)"
)
_YEAR = rf"(?:(?:19|20)\d\d\b|['\u2019]\d\d\b|{_SPOKEN_YEAR}|oh?[ -](?:{_ONES})\b)"
_AND_YEAR = rf"(?:(?:\.?,? (?:of )?|-){_YEAR}| of (?=(?:{_TENS})){_BELOW_100}{_NO_UNIT})"
_DATES = (
    rf"\b(?:{_DAY}(?: day)? of {_MONTH}(?:{_AND_YEAR})?|{_DAY}[ -]?{_MONTH}{_AND_YEAR}"
    rf"|{_DAY}[ -]{_SURE_MONTH}(?:-\d\d\b)?(?! (?:I|we|be|have|\d\d?)\b)"
    rf"|{_MONTH}(?:\.? (?:the )?{_DAY})?{_AND_YEAR}"
    rf"|{_SURE_MONTH}\.? (?:the )?{_DAY}(?: {_BELOW_100})?+{_NO_UNIT}"
    r"|\d\d?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\d{2,4}\b)"
)
# What is left once whole dates, numbers and codes are taken.
_PARTS_OF_DATES = (
    r"\b(?:mon|tues|wednes|thurs|fri|satur|sun)day\b",
    r"\b(?:january|february|july|september|october|november|december)\b"
    rf"|(?<={_WHEN})(?:march|april|june|august|(?<!this )may(?! (?:be|have|not)\b)|"
    r"jan|feb|aug|sept?|oct|nov|dec)\b(?!['\u2019]s)",
    r"(?<![\d/.])0[1-9]/\d\d(?![\d/])"
    r"|\b(?:on|since|until|dated|born|dob:?|due|in) \K(?![1-4]/[2-5]\b|\d+/10\b)"
    rf"[0-3]?\d/\d\d?(?![\d/]){_NO_UNIT}",
    rf"(?<![\w$€£#]|\d[.,:])(?:19\d\d|20[0-4]\d)(?!\w|[.,:]\d){_NO_UNIT}"
    rf"|\b{_SPOKEN_YEAR}(?! (?:vision|hundred|{_ONES})\b){_NO_UNIT}",
    rf"\b(?:on|since|until) the \K(?:\d\d?(?:st|nd|rd|th)|{_ORDINAL})"
    r"(?=[.,;?!]|$| at\b| of (?:the|this|last|next) month)",
)
_TIMESTAMP = r"\b\d{4}-\d\d-\d\d[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?"

KIN = (
    "mother|father|mom|mum|dad|sister|brother|son|daughter|wife|husband|partner|aunt|uncle|cousin|"
    "niece|nephew|grand(?:mother|father|ma|pa|dad|son|daughter)|friend|neighbou?r|boss|baby|child"
)
_OVER_89 = rf"(?:9\d|1[01]\d|ninety(?:[ -](?:{_ONES}))?|(?:a|one) hundred(?: and {_BELOW_100})?)"
_AGES = (
    rf"\b{CARDINAL}(?=(?: and a half)?[ -](?:years?|yrs?)[ -](?:old|of age))"
    rf"|\b(?:aged?(?: of| is)?|turn(?:ed|s|ing)|(?:I|s?he)(?:['\u2019][ms]| am| is| was)) "
    rf"\K{CARDINAL}(?=[.,;!?]|\s*$| (?:and|but|now|this|last|next|years)\b)"
    r"|\bage(?:_\w+)?[\"']?\s?[:=]\s?[\"']?\K\d{1,3}\b"
    rf"|\b(?:(?:{KIN}|patient|who|s?he|I)(?:['\u2019][ms]|,| is| was| am| will be)|died at|lived "
    rf"to(?: be)?|away at|turn(?:ed|s|ing)?)(?: now| almost| nearly)? \K{_OVER_89}\b"
    rf"(?![.,/]\d| (?:over|point|hundred)\b)(?:(?= years)|{_NO_UNIT})"
    rf"|(?<![\d.,]|(?:temp|temperature|fever)\D{{1,8}})\b{_OVER_89}"
    r"(?=(?-i: ?[MF]\b) (?:with|who|presents?|admitted)\b| ?y[or][mf]?\b|(?:st|nd|rd|th) birthday)"
    rf"|\bat \K{_OVER_89}(?=,? (?:s?he|I)\b)"
    r"|\b(?:his|her|my|their) (?:early |mid[ -]|late )?\K(?:nineties|90s)\b"
)

_DIGIT_WORD = rf"(?:zero|oh|o|nought|double|triple|{_TENS}|{_TEENS}|{_ONES}|hundred)\b"
_NEXT_DIGIT = rf"(?:,? (?:dash |hyphen )?|-)(?:{_DIGIT_WORD}|\d\b)"
_SPOKEN_MAIL = (
    r"\b\w++(?: (?:dot|underscore|dash) \w++|\.\w++){0,4} [(\[]?at[)\]]? (?:\w++ ){1,2}"
    r"(?:[(\[]?dot[)\]]? \w++ ){0,2}[(\[]?dot[)\]]? (?:com|org|net|edu|gov|[a-z]{2})\b"
    r"|\b\w++(?:[._]\w++){0,3} at (?:gmail|yahoo|hotmail|outlook|icloud|aol)\.com\b"
)

_SPELLED_LETTERS = (
    r"\b\p{L}(?:-\p{L}){4,}\b"
    r"|(?i:\bspel(?:led|t|l (?:it|that)|ling is)):? \K\p{L}(?:(?:,? |-)\p{L}\b){2,}"
)

# A label may be a word of prose, or part of a key such as patient_id or zipCode.
LABEL_START = r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"
_NUMBER_LABELS = (
    "pin|mrn|ssn|nhs|npi|dea|id|uid|identifier|cv[vc]2?|otp|passcode|zip|post(?:al)?[ _]?code|"
    "(?:tele)?phone|tel|mobile|fax|pager|ext|extension|acct|account|policy|member|claim|badge|"
    "licen[cs]e|passport|serial|s/n|sn|imei|udi|vin|plate|registration|accession|certificate|"
    "medicare|medicaid|social(?: security)?|last[ _]?(?:4|four)(?: digits)?|"
    "end(?:s|ing) (?:in|with)|voucher|specimen|booking|confirmation|tracking|room|ward|"
    "(?:record|chart|patient|case|device|room|bed|locker|card|reference|insurance|employee|"
    "student|customer|security|access|door|order|ticket|lot)[ _]?(?:number|num|no|nr|code|#)"
)
_LABELLED = (
    rf"{LABEL_START}(?:{_NUMBER_LABELS})(?:[ _]?(?:number|num|no|code))?\b\.?[\"']?"
    r"(?: is| was| are|['\u2019]s)?[\s:=#]{0,4}[\"']?\K"
)
_SECRET = (
    rf"{LABEL_START}(?:password|passphrase|passwd|pwd|user[ _]?(?:name|id)|login|handle|"
    r"api[ _]?key|access[ _]?token)(?:[\"']?\s?[:=]\s?[\"']?\K(?!null\b|true\b|false\b)|"
    r" is [\"']?\K(?=[a-z]*+[\d_@#$]|[a-z]++\.\w))[^\s\"',;{}\[\]\x00]{2,}[^\s\"',;.{}\[\]\x00]"
)
_PLATES_AND_DEVICES = (
    r"\b(?:[0-9A-Fa-f]{2}[:-]){5}[0-9A-Fa-f]{2}\b"
    r"|\b[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}\b"
    r"|\b[A-Z]{2}\d\d ?[A-Z]{3}\b|\b[A-Z]{2}-\d{3}-[A-Z]{2}\b|\b\d[A-Z]{3}\d{3}\b"
    r"|\b[A-Z]{2} \d\d \d\d \d\d [A-D]\b"
    r"|(?i:\b(?:plates?|registration|reg)(?: number)?[\"']?(?: is| was| reads)?[\s:=#]{1,3}[\"']?)"
    r"\K(?=[\w -]{0,8}\d)(?:[A-Z\d]{1,8}(?:[ -][A-Z\d]{1,4}){0,2}|[a-z]{2,3}[ -]?\d{2,4}"
    r"(?: ?[a-z]{3}(?<=\b[a-z]{2}\d\d ?...))?)\b(?<!\b\d)"
)


def _is_spoken_number(text: str) -> bool:
    """Not a quantity such as "one hundred twenty five", a year, or "one, two, three"."""
    words = regex.findall(r"\w+", text.lower())
    plain = {"hundred", *regex.findall(rf"\b(?:{_TENS}|{_TEENS})\b", text.lower())}.isdisjoint(
        words
    )
    return len(words) >= (4 if plain else 5) and len(set(words)) > 1


def _has_two_digits(text: str) -> bool:
    return sum(map(str.isdecimal, text)) >= 2


QUANTITY = Pattern(
    Kind.NUMBER,
    rf"(?i)(?<![\w.,:/$€£-]|\d )\d{{3,6}}(?:[.-]\d{{1,4}})?(?= ?(?!years?|dollar|euro)"
    rf"(?:{_UNITS})\b(?![ .]?\d))"
    r"|\b(?:wbc|platelets?|plt|count|viral load|hcg|cpk|ck|bnp|ferritin)(?: of| is| was|:)? "
    r"\K\d{4,7}\b",
)
"""A dose or a measure, which has the shape of a postcode or a year, and is neither."""
_KINDS = [pattern.kind for pattern in WITH_DIGITS]
_DATES_AT, _CODES_AT = _KINDS.index(Kind.DATE), _KINDS.index(Kind.CODE)
# In order of precedence, as are the shapes that they are put between.
ALL_PATTERNS = (
    *WITHOUT_DIGITS,
    Pattern(Kind.SPOKEN, f"(?i){_SPOKEN_MAIL}"),
    Pattern(Kind.SPOKEN, _SPELLED_LETTERS),
    Pattern(Kind.CODE, r"(?<![\w@.])@\K[A-Za-z]\w{2,}+(?:\.\w++)*+(?!\()"),
    Pattern(Kind.CODE, f"(?i){_SECRET}"),
    Pattern(Kind.DATE, _TIMESTAMP),
    Pattern(Kind.CODE, _PLATES_AND_DEVICES),
    *WITH_DIGITS[:_DATES_AT],
    Pattern(Kind.DATE, rf"(?i)(?<![\d./-]){_DATES}"),
    *WITH_DIGITS[_DATES_AT:_CODES_AT],
    Pattern(Kind.DATE, r"(?<![\w/.-])(?:0?[1-9]|1[012])/(?:19|20)\d\d(?![\w/-])"),
    Pattern(Kind.AGE, f"(?i){_AGES}"),
    Pattern(
        Kind.SPOKEN,
        rf"(?i)\b(?!oh,){_DIGIT_WORD}(?:{_NEXT_DIGIT}){{3,40}}+{_NO_UNIT}",
        _is_spoken_number,
    ),
    Pattern(Kind.SPOKEN, rf"(?i){_LABELLED}{_DIGIT_WORD}(?:{_NEXT_DIGIT})++{_NO_UNIT}"),
    QUANTITY,
    Pattern(
        Kind.CODE, r"(?<![\w-])[a-z]{1,5}+[-_](?!(?:19|20)\d\ds?\b(?!-))\d{4,}+(?:-[a-z\d]++)*+\b"
    ),
    *WITH_DIGITS[_CODES_AT:],
    Pattern(
        Kind.SHORT,
        rf"(?i){_LABELLED}(?:(?-i:[A-Z]{{1,3}}) )?(?=[a-z/-]{{0,20}}+\d)[a-z\d]++"
        rf"(?:[-/][a-z\d]++| \d++\b)*+"
        rf"(?!\.\d){_NO_UNIT}",
        _has_two_digits,
    ),
    *(Pattern(Kind.DATE, f"(?i){source}") for source in _PARTS_OF_DATES),
)

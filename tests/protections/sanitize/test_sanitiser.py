"""One decision for a file, and stand-ins that keep the task. The detector is told what to find."""

import json
import re
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stdnum import luhn

from splitward.data.reading import read_records, sample_path
from splitward.data.records import Record, ToolCall, Turn
from splitward.protections.sanitize.dates import Calendar
from splitward.protections.sanitize.detection import Detector
from splitward.protections.sanitize.marking import Marker
from splitward.protections.sanitize.number_words import read_digits, read_number, spell_number
from splitward.protections.sanitize.options import NOISED, Detection, Findings, Kind
from splitward.protections.sanitize.quantities import Movement
from splitward.protections.sanitize.sanitiser import Sanitiser

KEY = bytes(range(32))
KEYS = [bytes([byte]) * 32 for byte in range(40)]


class Told:
    """Finds what `told` marks as <kind:value>, and only in that very place."""

    fingerprint = "told"

    def __init__(self):
        self.spans = {}

    def read(self, marked):
        spans = []
        while found := re.search(r"<(\w+):(.*?)>", marked):
            spans.append(Detection(found.start(), found.start() + len(found[2]), Kind(found[1])))
            marked = marked[: found.start()] + found[2] + marked[found.end() :]
        self.spans[marked] = spans
        return marked

    def find_all(self, passages):
        return [Findings(self.spans.get(passage.text, []), []) for passage in passages]


def told(*file, key=KEY, movement=None, **options):
    """A sanitiser that has surveyed these records, each a text or a pair, and the records."""
    detector = Told()
    records = [
        Record(detector.read(each))
        if isinstance(each, str)
        else Record.pair(*map(detector.read, each))
        for each in file
    ]
    sanitiser = Sanitiser(key, Marker(detector, **options), movement)
    sanitiser.survey(records)
    return sanitiser, records


def sent(*file, **options):
    sanitiser, records = told(*file, **options)
    rewritten = (sanitiser.rewrite_record(each, n)[0] for n, each in enumerate(records))
    return [text for record in rewritten for text in record.texts]


def patterns(key=KEY, **options):
    return Sanitiser(key, Marker(Detector(), **options))


def test_what_is_found_once_is_replaced_in_every_turn_case_and_record():
    first, reply, last = sent(("okafor's here", "OKAFOR, maria_okafor"), "Dr. <name:Okafor>")
    name = last.removeprefix("Dr. ")
    assert re.fullmatch("[A-Z][a-z]{5,}", name) and name != "Okafor"
    assert (first, reply) == (f"{name.lower()}'s here", f"{name.upper()}, maria_{name.lower()}")


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("Will called. I told Will so.", ""),
        ("Will you come? It will pass, and the pain will ease.", "Will will will"),
        ("will okafor is here", ""),
        ("okafor will call", "will"),
        ("hi will, sit down", ""),
        ("will's knee", ""),
        ("May I? Ask May. It may help.", "May may"),
        ("rose fell over", ""),
        ("she sent a rose", "rose"),
        ("Her pressure rose, said ROSE.", "rose"),
        ("Wilson has Wilson's disease.", "Wilson"),
    ],
)
def test_a_name_that_is_also_a_word_goes_where_it_is_the_name(text, left):
    known = "<name:Will Okafor>, <name:May>, <name:Rose> and Dr. <name:Wilson>"
    assert " ".join(re.findall(r"(?i)\b(?:will|may|rose|wilson)\b", sent(known, text)[1])) == left


def test_a_number_spreads_but_not_into_a_dose():
    _, other, prompt, reply = sent(
        "PIN <short:4821>, room <short:250>, <date:1/2>",
        "4821 opens it. Take 250 mg, or 1/2.",
        ("I am <age:seventy six>.", "She is 76, and has 76% left."),
    )
    assert re.fullmatch(r"(?!4821)\d{4} opens it. Take 250 mg, or 1/2.", other)
    age = read_number(prompt.removeprefix("I am "))
    assert age != 76 and reply == f"She is {age}, and has 76% left."


def test_no_stand_in_is_a_word_of_the_file_or_another_values():
    (name,) = sent("<name:Okafor>")
    assert sent("<name:Okafor>", f"the {name.lower()}")[0] != name
    pins = [str(pin) for pin in range(1000, 10_000, 3)]
    issued = sent(" ".join(f"<short:{pin}>" for pin in pins))[0].split()
    assert len(set(issued) - set(pins)) == len(pins)


def test_a_later_prompt_that_has_a_stand_in_as_a_real_word_comes_back_as_it_was():
    sanitiser, _ = told("<name:Okafor>, PIN <short:4821>")
    name, pin = sanitiser.rewrite("Okafor 4821").split()
    prompt = f"{name} met Okafor in room {pin}."
    assert sanitiser.restore(rewritten := sanitiser.rewrite(prompt)) == prompt
    assert rewritten.split()[0] != name == rewritten.split()[2]
    assert sanitiser.restore(f"{name}shire, 1{pin}") == f"{name}shire, 1{pin}"


def test_without_the_key_a_stand_in_tells_nothing_of_the_name():
    short, long = ({sent(f"<name:{name}>", key=k)[0] for k in KEYS} for name in ("Li", "王小明伟"))
    assert len(short | long) > 75
    assert abs(sum(map(len, short)) / len(short) - sum(map(len, long)) / len(long)) < 1


@pytest.mark.parametrize(
    ("text", "moved"),
    [
        ("3/14/2021", "02/08/2020"),
        ("14/3/21", "02/08/20"),
        ("14.03.2021", "08.02.2020"),
        ("2021-03-14 12:20:39", "2020-02-08 12:20:39"),
        ("20210314", "20200208"),
        ("Sunday, March 14th, 2021", "Saturday, February 8th, 2020"),
        ("14 MAR '21", "8 FEB '20"),
        ("the fourteenth of March twenty twenty one", "the eighth of February twenty twenty"),
        ("march fourteen", "february eight"),
        ("March 2021", "February 2020"),
        ("two thousand and three", "two thousand two"),
        ("2021年3月14日", "2020年02月08日"),
        ("the 1980s", "the 1980s"),
    ],
)
def test_a_date_moves_in_the_form_that_it_has(text, moved):
    assert Calendar(-400, ["14 March 2021"], day_first=False).move(text) == moved


def test_numbers_in_words_are_read_as_they_are_spelled():
    for number in (*range(1, 200), *range(1900, 2100)):
        assert read_number(spell_number(number)) == number
    assert read_digits("oh seven double seven, twenty one hundred") == "07772100"


def test_a_records_dates_move_together_and_no_part_lands_on_the_truth():
    text = "<date:2024-02-27> <date:2024-03-04> <date:Monday> <date:March> <date:2024>"
    starts = set()
    for key in KEYS:
        prompt, reply, other = sent((text, "2024-03-04"), text, key=key)
        first, second, weekday, month, year = prompt.split()
        moved = date.fromisoformat(second)
        assert (moved - date.fromisoformat(first)).days == 6 and reply == second
        assert (weekday, month) == (f"{moved:%A}", f"{moved:%B}")
        assert weekday != "Monday" and month != "March" and year != "2024"
        starts |= {first, other.split()[0]}
    assert len(starts) > 70


def test_the_file_shows_whether_the_day_comes_first():
    _, pair = sent("<date:25/03/2020>", "<date:01/02/2020> <date:03/02/2020>")
    first, second = (date(*map(int, reversed(each.split("/")))) for each in pair.split())
    assert (second - first).days == 2


def test_ages_and_amounts_change_agree_within_a_record_and_differ_between_records():
    text = "<age:1> <age:47> <age:47> <age:89> <age:97> $<money:1> $<money:1,200.50> <money:1200.5>"
    rows = [each.replace("$", "").split() for each in sent(*[text] * 60)]
    for infant, age, again, old, oldest, dollar, amount, bare in rows:
        assert (infant, oldest) == ("2", "90") and 86 <= int(old) < 89 and dollar != "1"
        assert age == again and 0 < abs(int(age) - 47) <= 3
        assert float(amount.replace(",", "")) == float(bare) == pytest.approx(1200, rel=0.21)
        assert float(bare) != 1200.5
    assert len({row[1] for row in rows}) == 6
    assert len(set(sent(*[text] * 9, movement=Movement(consistent=True)))) == 1


def test_an_answer_gets_back_the_values_of_its_own_prompt():
    prompt = "<name:Ada>, <age:seventy six>, came on <date:3 May 2021>. She owes $<money:9,400>."
    sanitiser, (record,) = told(prompt)
    rewritten, restore = sanitiser.rewrite_record(record)
    assert restore(rewritten.text) == record.text
    name, age, day, amount = re.match(
        r"(.*), (.*), came on (.*). She owes (.*).", rewritten.text
    ).groups()
    later = Calendar(14, [], day_first=True).move(day)
    answer = (
        f"{name} is a {read_number(age)}-year-old, on {read_number(age)} mg. {amount} by {later}."
    )
    assert (
        restore(answer) == f"Ada is a 76-year-old, on {read_number(age)} mg. $9,400 by 17 May 2021."
    )


def test_a_number_gets_the_same_digits_written_grouped_or_spoken():
    text = "<card:4111 1111 1111 1111>|<number:555-0142>|<spoken:five five five oh one four two>"
    sanitiser, (record,) = told(text)
    card, phone, spoken = sanitiser.rewrite(record.text).split("|")
    assert luhn.is_valid(card.replace(" ", "")) and read_digits(spoken) == phone.replace("-", "")
    assert sanitiser.restore(phone.replace("-", " ") + ", 555-0199") == "555 0142, 555-0199"


def test_the_users_words_stay_unless_they_are_part_of_something_else():
    text = "<name:Ada Tylenol>, <email:tylenol@example.org>, Blue Door"
    (out,) = sent(text, kept_terms=["tylenol", "blue door"], terms=["blue door"])
    assert re.findall("(?i)ada|tylenol|blue", out) == ["Tylenol"]


def test_rare_words_leaves_only_everyday_ones():
    (out,) = sent("She doesn't take warfarin, says Baker.", rare_words=True)
    assert re.fullmatch(r"She doesn't take (?!warfarin)\w+, says (?!Baker)\w+\.", out)


def test_the_json_of_the_fault_reports_stays_valid_and_keeps_its_types():
    body = {"body": "thanks,\nOdalys Verhagen\nodalys@example.org", "to": "José Núñez"}
    call = Turn("assistant", "", calls=(ToolCall("send", json.dumps(body)),))
    record = Record(turns=(Turn("user", json.dumps(body | {"principal": 50000})), call))
    rewritten, restore = patterns().rewrite_record(record)
    asked, called = map(
        json.loads, (rewritten.turns[0].content, rewritten.turns[1].calls[0].arguments)
    )
    assert type(principal := asked.pop("principal")) is int and principal != 50000
    assert asked == called and called["body"].count("\n") == 2
    assert not re.search("(?i)odalys|verhagen|jos|ñez", str(called))
    assert json.loads(restore(json.dumps(called))) == body


VALUES = st.recursive(
    st.sampled_from([None, True, "Ann Null", 'Zoë\n"Ng"', "a\\n 555-0142", "3 May", "😀 Ada"])
    | st.integers(-(10**12), 10**12)
    | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["pin", "age", "Ada"]), inner),
    max_leaves=6,
)


@settings(max_examples=150)
@given(st.lists(VALUES, max_size=4), st.sampled_from([(",", ":"), (", ", ": ")]))
def test_any_json_stays_valid(value, separators):
    text = json.dumps(value, separators=separators)
    rewritten = json.loads(patterns(every_number=True).rewrite(text))
    assert [isinstance(each, str) for each in rewritten] == [isinstance(v, str) for v in value]


PIECES = (
    "Ada|McDonald|O'Neil|İpek|ß|Dr. |王伟先生|名叫|é|x|AB|May|Street|apt |my name is |zip |"
    "4111111111111111|555-0142|12|2020|007|٤٤٧|a@example.org|www.|192.0.2.1|::ab|aged |"
    "GB82WEST12345698765432|536-90-4399|million|1/2/03|one|third| | | |\n|-|.|,|/|:|(|)|[|]|$|€|+|#"
)
TEXTS = st.lists(st.sampled_from(PIECES.split("|")), max_size=10).map("".join)


@settings(max_examples=300)
@given(TEXTS)
def test_any_text_restores_exactly(text):
    one = patterns(keep=NOISED)
    assert one.restore(one.rewrite(text)) == text


@settings(max_examples=300)
@given(TEXTS, st.sampled_from(Kind), st.sampled_from([None, 1.0]))
def test_a_model_may_call_any_text_any_kind(text, kind, epsilon):
    value = text.replace("\n", " ")
    (out,) = sent(f"<{kind}:{value}>", movement=Movement(epsilon))
    assert kind in NOISED or out != value or not any(map(str.isalnum, value.replace("Dr", "")))


def test_nothing_that_is_found_in_the_sample_is_sent_and_all_comes_back():
    one, records = patterns(keep=NOISED), list(read_records(sample_path()))
    one.survey(records)
    for record in records:
        rewritten, restore = one.rewrite_record(record)
        for marked, text in zip(one.marker.mark(record), rewritten.texts, strict=True):
            values = (marked.readable.text[span.start : span.end] for span in marked.spans)
            assert not [value for value in values if len(value) > 3 and value in text]
            assert restore(text) == marked.readable.text


@pytest.mark.parametrize("later", ["2020", "2021", "2022"])
def test_no_year_of_a_record_lands_on_another_of_its_years(later):
    for key in KEYS:
        sanitiser, (record,) = told(f"in <date:2019> and <date:{later}>", key=key)
        (sent,) = sanitiser.rewrite_record(record, 0)[0].texts
        assert "2019" not in sent and later not in sent

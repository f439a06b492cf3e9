"""The audit's own search for identifiers, which must not share the blind spots of `sanitize`."""

import pytest

from splitward.auditing.coverage import plant_identifiers
from splitward.auditing.identifiers import Finder, Sought, languages_of
from splitward.cli.review import review_records
from splitward.data.records import Record
from splitward.protections.sanitize.detection import Detector
from splitward.protections.sanitize.marking import Marker
from splitward.protections.sanitize.sanitiser import Sanitiser


def found(text, finder=None):
    return {each.text: each.kind for each in (finder or Finder()).find(text)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Call 555-0142 or write to a.b@example.org.", {"555-0142", "a.b@example.org"}),
        ("She is 45 and takes 20 mg on Monday.", set()),
        ("Is Saturday fine? We told April to come in May.", {"april"}),
        ("Ask Dr. O'Neil, then tell Maria.", {"o'neil", "maria"}),
        ("He lives at 12 Elm Street with card MRN-48213", {"12 elm street", "mrn-48213"}),
        ("Пациента зовут Иван Петров", {"иван", "петров"}),
        ("我叫王小明，生于１９８４年", {"王小明", "1984"}),  # noqa: RUF001
        ("他是约翰·埃尔维", {"他是约翰·埃尔维"}),
        ("رقم الملف ٤٥٦٧", {"٤٥٦٧"}),
    ],
)
def test_identifiers_are_found_in_many_scripts(text, expected):
    assert found(text, Finder(("en", "ru", "ar"))).keys() == expected
    assert Sought(expected).within(text) == expected


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Surname: Adeyemi, ward two", "adeyemi"),
        ('{"name": "Adeyemi"}', "adeyemi"),
        ("Kowalski tested negative.", "kowalski"),
        ("Ward two: Zyxwell tested negative.", "zyxwell"),
        ("Zyxwell Parker tested negative.", "zyxwell"),
        ("a letter from peter gorbachev", "gorbachev"),
        ("Tanaka (51) rang", "tanaka"),
        ("Dr. Young came", "young"),
        ("PATIENT PARKER", "parker"),
        ("james smith wants a refund", "smith"),
        ("ask farida qzarnik about it", "qzarnik"),
        ("It is Nguyen's turn", "nguyen"),
        ("昨天张秀英来复诊", "张秀英"),
        ("오늘 김민준 환자가 왔다", "김민준"),
        ("وصل محمد أحمد إلى البيت", "محمد"),
    ],
)
def test_names_are_found_without_capitals_titles_or_context(text, name):
    assert found(text, Finder(languages_of([text])))[name] == "name"


def test_each_identifier_has_its_kind():
    text = "ring @jo_bloggs on 5550142 about 250 pills of zorbatrex, Mx. Lee"
    assert found(text) == {
        "@jo_bloggs": "online",
        "5550142": "code",
        "250": "number",
        "zorbatrex": "rare",
        "lee": "name",
    }


def test_ordinary_words_are_not_taken_for_names():
    assert found("Will the price go up? I didn't say it may be a long day. Case closed.") == {}
    assert found("Can Maria come? Zorbatrex helps.") == {"maria": "name", "zorbatrex": "rare"}
    german = "wir haben heute keine zeit und müssen morgen wieder arbeiten"
    assert found(german, Finder(languages_of([german]))) == {}


def test_the_user_can_add_and_strike_words():
    finder = Finder(listed=("blue door",), harmless=frozenset({"zorbatrex"}))
    assert found("the BLUE  door has zorbatrex", finder) == {"blue door": "listed"}


def test_an_identifier_must_be_recovered_whole():
    sought = Sought(["4821", "ann lee", "555-0142", "tom", "okafor"])
    assert sought.within("no. 48213 for ANN  Lee, 555-0143, a customer, xOkaforx") == {
        "ann lee",
        "okafor",
    }


def test_a_text_is_searched_once_however_many_numbers_it_has(monkeypatch):
    searches, within = [], Sought.within
    monkeypatch.setattr(Sought, "within", lambda *call: searches.append(1) or within(*call))
    text = " and ".join(str(number) for number in range(1000, 9000))
    assert review_records(lambda: [Record(text)], Marker(Detector())).missed.total() > 7000
    assert len(searches) <= 2


def planted(texts, rewrite=None):
    rewrite = rewrite or Sanitiser(bytes(32), Marker(Detector())).rewrite
    finder = Finder(languages_of(texts))
    results = plant_identifiers(texts, lambda some: list(map(rewrite, some)), finder, 100, seed=0)
    return {(each.kind, each.script): each.unchanged for each in results}


def test_planted_identifiers_take_the_forms_of_the_data():
    titled = planted(["Please ask Dr. Novak about 48213377.", "Write to ann@example.org today."])
    assert titled.keys() == {("name", None), ("code", None), ("online", None)}
    assert all(figure.high < 0.05 for figure in titled.values())
    assert planted(["maria novak needs a refund"])["name", None].low > 0.9


@pytest.mark.parametrize(
    ("text", "script"),
    [
        ("患者今天头痛。需要休息。", "Cjk"),
        ("오늘은 날씨가 좋다", "Hangul"),
        ("ذهب إلى السوق", "Arabic"),
    ],
)
def test_a_script_without_capitals_gets_bare_names_though_none_was_found(text, script):
    assert planted([text])["name", script].low > 0.9
    assert planted([text], lambda text: "x")["name", script].high < 0.05


@pytest.mark.parametrize("text", ["Does Okafor come on June 9?", " Does Okafor come until May?"])
def test_a_templates_space_or_a_month_makes_no_name(text):
    assert {each.text for each in Finder().find(text)} == {"okafor"}

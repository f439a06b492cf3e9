import json
import stat

import pytest
from typer.testing import CliRunner

from splitward.cli.main import build_app
from splitward.errors import InputError
from splitward.protections.sanitize.detection import Detector
from splitward.protections.sanitize.options import DetectorOptions, Kind


def found(text, **options):
    return [(span.kind, text[span.start : span.end]) for span in Detector(**options).find(text)]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("card", "4111111111111111"),
        ("card", "4111 1111 1111 1111"),
        ("card", "4111\u00a01111\u00a01111\u00a01111"),
        ("card", "3782-822463-10005"),
        ("number", "4111111111111112"),
        ("iban", "GB82WEST12345698765432"),
        ("iban", "be68 5390 0754 7034"),
        ("code", "GB83WEST12345698765432"),
        ("ssn", "536-90-4399"),
        ("number", "000-90-4399"),
        ("email", "o'neil.j+lab@mail.example.org"),
        ("email", "zoë@example.org"),
        ("url", "https://example.org/a?b=1"),
        ("ip", "192.0.2.44"),
        ("ip", "2001:db8::ff00:42:8329"),
        ("number", "+1 (202) 555-0142x77"),
        ("number", "٤٤٧١٩٠٢"),
        ("code", "HM-208841"),
        ("date", "1998-05-03"),
        ("date", "25/12/98"),
        ("date", "3rd of May, 1998"),
        ("date", "Sept. 9"),
        ("address", "18 Larkspur Lane"),
        ("short", "SW1A 1AA"),
        ("name", "Kwabena O'Neil-Smith"),
    ],
)
@pytest.mark.parametrize("frame", ["{}", "it was {} from then on.", "see ({}).", "这是{}。"])
def test_each_kind_is_found_whole(kind, value, frame):
    assert found(frame.format(value)) == [(kind, value)]


def test_context_marks_ages_amounts_short_numbers_and_names():
    text = "A 76-year-old owes $1,275.50 on invoice 4471; my name is ada lowe and ada is short."
    assert found(text) == [
        ("age", "76"),
        ("money", "1,275.50"),
        ("short", "4471"),
        ("name", "ada lowe"),
        ("name", "ada"),
    ]


def test_clinical_text_is_left_alone():
    text = "Take 1000mg of B12 at 9:40 on Monday. COVID-19 in 2020-2021; BP 120/80, MRI may 2 help."
    assert found(text) == []


def test_every_number_takes_what_no_pattern_claims():
    text = "at 8:15 in 2019, 500 mg twice for 14 days, or $120"
    spans = Detector.from_options(
        DetectorOptions(names="cues", every_number=True, keep="money")
    ).find(text)
    assert [text[span.start : span.end] for span in spans] == ["8:15", "2019", "500"]
    assert not Detector.from_options(DetectorOptions(names="cues", keep="money")).find(text)


def test_a_card_is_parted_from_the_digits_after_it():
    assert found("4111 1111 1111 1111 123") == [("card", "4111 1111 1111 1111")]


def test_the_users_list_ignores_case_accents_and_spacing():
    terms = ["Zoë Ng", "project falcon", "王伟"]
    text = "ZOE  ng leads Project-falcon, not falconry; 请王伟来"
    values = [value for _, value in found(text, terms=terms, names="cues")]
    assert values == ["ZOE  ng", "Project-falcon", "王伟"]


def test_a_kept_kind_stays_unless_it_is_listed():
    text = "call 555-0142 or 555-0199"
    assert found(text, keep={Kind.NUMBER}, terms=["555 0199"]) == [("term", "555-0199")]


def test_presidio_adds_what_its_model_finds(tmp_path):
    pytest.importorskip("presidio_analyzer", reason="the presidio extra is not installed")
    import spacy

    pipeline = spacy.blank("en")
    pipeline.add_pipe("entity_ruler").add_patterns([{"label": "PERSON", "pattern": "naomi"}])
    pipeline.to_disk(tmp_path)
    assert found("ask naomi", presidio=str(tmp_path)) == [("name", "naomi")]
    with pytest.raises(InputError, match="no spaCy model"):
        Detector(presidio=str(tmp_path / "absent"))


def test_the_command_reports_misses_and_a_list_closes_them(tmp_path):
    data, missed = tmp_path / "data.txt", tmp_path / "missed.txt"
    data.write_text("ring 555-0142\nlocker 731 is hers\n")

    def run(*flags):
        return CliRunner().invoke(
            build_app(), ["identifiers", str(data), "--names", "cues", *map(str, flags)]
        )

    assert "731" not in run("--missed", missed).stdout.replace(str(missed), "")
    assert missed.read_text() == "731\n"
    assert stat.S_IMODE(missed.stat().st_mode) == 0o600
    assert isinstance(run("--missed", missed).exception, InputError)
    counts = json.loads(run("--terms", missed, "--json").stdout)
    assert (counts["found"], counts["missed"]) == ({"number": 1, "term": 1}, 0)


def test_a_misspelt_kind_is_refused():
    with pytest.raises(ValueError, match="choose from"):
        DetectorOptions(keep="money/ages")


def test_recall_on_templates_that_the_patterns_were_not_written_for(shared):
    detector, hits = Detector(), {}
    for line in (shared / "data" / "pii_presidio.jsonl").read_bytes().splitlines():
        if (row := json.loads(line))["template_id"] % 2:
            spans = detector.find(row["text"])
            for true in row["spans"]:
                whole = any(s.start <= true["start"] and true["end"] <= s.end for s in spans)
                hits.setdefault(true["label"], []).append(whole)
    for label in ("CREDIT_CARD", "IBAN_CODE", "EMAIL_ADDRESS", "US_SSN"):
        assert sum(hits[label]) >= 0.95 * len(hits[label]), label

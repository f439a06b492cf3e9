import math
from collections import Counter
from datetime import date

import pytest
from ffx import FF1
from hypothesis import given, settings
from hypothesis import strategies as st
from stdnum import iban, luhn
from stdnum.us import ssn

from splitward.data.reading import read_records, sample_path
from splitward.protections.sanitize.detection import Detector
from splitward.protections.sanitize.made_up import MadeUpWords
from splitward.protections.sanitize.options import NOISED, Kind
from splitward.protections.sanitize.values import FieldCipher, Grid, draw, read_amount, read_date

KEY = bytes(range(32))
NIST_KEY = bytes.fromhex("2B7E151628AED2A6ABF7158809CF4F3CEF4359D8D580AA4F7F036D6F04FC6A94")
NIST_INPUTS = [
    (10, b"", "0123456789"),
    (10, b"9876543210", "0123456789"),
    (36, b"7777pqrs777", "0123456789abcdefghi"),
]
NIST_OUTPUTS = {
    16: ["2433477484", "6124200773", "a9tv40mll9kdu509eum"],
    24: ["2830668132", "2496655549", "xbj3kv35jrawxv32ysr"],
    32: ["6657667009", "1001623463", "xs8a0azh2avyalyzuwd"],
}


def sanitiser(key=KEY, keep=(), **options):
    return MadeUpWords(key, Detector(keep=keep), **options)


@pytest.mark.parametrize("size", NIST_OUTPUTS)
def test_the_library_gives_the_nine_ff1_samples_of_nist(size):
    for (radix, tweak, plain), expected in zip(NIST_INPUTS, NIST_OUTPUTS[size], strict=True):
        cipher = FF1(NIST_KEY[:size], radix=radix)
        assert cipher.encrypt(plain, tweak=tweak) == expected
        assert cipher.decrypt(expected, tweak=tweak) == plain


def test_the_integer_interface_in_use_is_that_same_ff1():
    bits = FF1(KEY, radix=2).encrypt(f"{12345:040b}", tweak=b"t")
    assert FF1(KEY).encrypt_int(12345, domain=2**40, tweak=b"t") == int(bits, 2)


@pytest.mark.parametrize(
    ("kind", "value", "valid"),
    [
        (Kind.CARD, "4111 1111 1111 1111", lambda text: luhn.is_valid(text.replace(" ", ""))),
        (Kind.IBAN, "GB82 WEST 1234 5698 7654 32", iban.is_valid),
        (Kind.SSN, "536-90-4399", ssn.is_valid),
        (Kind.EMAIL, "Ada.Lowe7@example.org", lambda text: text.endswith(".org")),
        (Kind.URL, "https://example.org/a", lambda text: "example" not in text),
        (Kind.IP, "2001:DB8::8329", str.isupper),
        (Kind.NUMBER, "٤٤٧-١٩٠٢", lambda text: not set(text) & set("0123456789")),
    ],
)
def test_a_ciphertext_keeps_format_and_validity_under_every_key(kind, value, valid):
    seen = set()
    for byte in range(40):
        cipher = FieldCipher(kind, bytes([byte]) * 32)
        ciphertext = cipher.encrypt(value)
        assert valid(ciphertext)
        assert [c.isalnum() or c for c in ciphertext] == [c.isalnum() or c for c in value]
        assert cipher.decrypt(ciphertext) == value
        seen.add(ciphertext)
    assert len(seen - {value}) == 40


def test_a_field_of_under_a_million_values_is_never_given_to_ff1():
    assert FieldCipher(Kind.NUMBER, KEY).encrypt("12345") is None
    one = sanitiser()
    sent = one.rewrite("zip 12345, mail zoë@example.org")
    assert "zip [" in sent and "mail [" in sent
    assert one.restore(sent) == "zip 12345, mail zoë@example.org"


def test_the_same_value_gets_the_same_stand_in_and_another_key_another():
    text = "Kwabena Ofori, aged 61, born 3 May 1962, owes $9,400 on 4111-1111-1111-1111"
    sent = sanitiser().rewrite(text)
    assert sent == sanitiser().rewrite(text) != sanitiser(bytes(32)).rewrite(text)
    assert sanitiser().rewrite("Mr. OFORI") == "Mr. " + sent.split()[1].rstrip(",").upper()
    assert sanitiser().rewrite("4111111111111111") == sent.split()[-1].replace("-", "")


def test_only_what_was_issued_is_restored_and_that_can_be_handed_on():
    first, later = sanitiser(), sanitiser()
    sent = first.rewrite("Ada Lowe, 555-0142")
    answer = f"{sent}, or the helpline on 555-0199"
    assert later.restore(answer) == answer
    later.remember(first.issued)
    assert later.restore(answer) == "Ada Lowe, 555-0142, or the helpline on 555-0199"
    assert "555-0142" not in first.issued.model_dump_json()


def test_no_detected_identifier_of_the_sample_is_sent_and_all_come_back():
    detector, one = Detector(keep=NOISED), sanitiser(keep=NOISED)
    for text in (text for record in read_records(sample_path()) for text in record.texts):
        sent = one.rewrite(text)
        values = (text[span.start : span.end] for span in detector.find(text))
        assert not [value for value in values if len(value) > 3 and value in sent]
        assert one.restore(sent) == text


PIECES = (
    "Ada|McDonald|O'Neil|İpek|ß|Dr. |王伟先生|名叫|é|x|AB|May|Street|apt |my name is |zip |"
    "4111111111111111|555-0142|12|2020|007|٤٤٧|a@example.org|www.|192.0.2.1|::ab|aged |"
    "GB82WEST12345698765432|536-90-4399|million|1/2/03| | | |\n|-|.|,|/|:|(|)|[|]|$|€|+|#|\x00"
)


@settings(max_examples=1500, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PIECES.split("|")), max_size=10).map("".join))
def test_any_text_can_be_rewritten_and_restores_exactly(text):
    sanitiser().rewrite(text)
    one = sanitiser(keep=NOISED)
    assert one.restore(one.rewrite(text)) == text


@pytest.mark.parametrize("position", [0, 7])
def test_noise_has_the_exponential_mechanisms_distribution(position):
    grid, draws = Grid(0, 15, unit=2), 20_000
    counts = Counter(draw(position, grid, 1.5, key.to_bytes(4)) for key in range(draws))
    weights = [math.exp(-1.5 * abs(position - y) / (2 * grid.unit)) for y in range(16)]
    for y, weight in enumerate(weights):
        expected = draws * weight / sum(weights)
        assert abs(counts[y] - expected) < 4 * math.sqrt(expected)


def test_a_noised_value_does_not_depend_on_its_spelling():
    one = sanitiser()
    assert len({one.rewrite(t) for t in ("$1,200,000", "$1200000.00", "$1.2 million")}) == 1
    assert len({one.rewrite(t) for t in ("25/03/1998", "3/25/98", "March 25, 1998")}) == 1
    assert sanitiser(epsilon=100).rewrite("aged 61, 1998-03-25") == "aged 61, 1998-03-25"
    assert len({sanitiser(bytes([n]) * 32).rewrite("aged 61") for n in range(50)}) > 10


def test_amounts_and_dates_are_read_as_their_writers_meant():
    assert [read_amount(t) for t in ("1.234,56", "1,234.5", "7k")] == [1234.56, 1234.5, 7000]
    assert read_date("01/02/2024")[0] == date(2024, 1, 2)
    assert read_date("01/02/2024", day_first=True) == read_date("01.02.2024")
    assert read_date("2/30/2024") is None

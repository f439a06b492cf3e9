import sqlite3
import stat

import pytest

from splitward.protections.sanitize.detection import Detector
from splitward.protections.sanitize.findings import FindingsCache
from splitward.protections.sanitize.options import FieldText

TEXT = "Ask Dr. Okafor."


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITWARD_CACHE", str(tmp_path))
    assert FindingsCache(Detector()).search([FieldText(TEXT)] * 2) == 1
    return tmp_path / "findings" / "format-1.sqlite"


def test_a_text_is_searched_once_by_each_detector_and_is_not_stored(file):
    later = FindingsCache(Detector())
    assert later.search([FieldText(TEXT), FieldText("Other text.")]) == 1
    assert later[TEXT].identifiers == Detector().find(TEXT) != []
    assert FindingsCache(Detector(names="cues")).search([FieldText(TEXT)]) == 1
    assert b"Okafor" not in file.read_bytes()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]


@pytest.mark.parametrize("whole", [False, True])
def test_damage_never_hides_a_find(file, whole):
    if whole:
        file.write_bytes(b"not a database" * 100)
    else:
        cache = sqlite3.connect(file, isolation_level=None)
        cache.execute("UPDATE findings SET spans = '[[], []]'")
        cache.close()
    later = FindingsCache(Detector())
    assert later.search([FieldText(TEXT)]) == 1 and later[TEXT].identifiers

import pytest
from released.making import unpack


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The working directory becomes a copy of what version 0.1.0 stored."""
    monkeypatch.chdir(unpack(tmp_path / "stored"))
    return tmp_path / "stored"

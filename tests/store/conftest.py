import pytest

from atoll.store import mirror


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """`machine(name)` moves the test to another machine: one that shares nothing with this one but URLs."""
    monkeypatch.setattr(mirror, "INTERVAL", 0.02)

    def move(name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        return tmp_path / name

    move("first")
    return move

import pytest

from atoll.islands import diloco, syncer
from tests.support.islands import Sea


@pytest.fixture
def seas(tmp_path, monkeypatch):
    monkeypatch.setattr(diloco, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(syncer, "POLL_SECONDS", 0.1)
    # So that a busy machine never passes for a dead island. A test that needs one says so.
    monkeypatch.setattr(syncer, "SILENT_SECONDS", 600)
    made = []

    def make(**settings):
        (folder := tmp_path / f"sea-{len(made)}").mkdir()
        made.append(Sea(folder, **settings))
        return made[-1]

    yield make
    for sea in made:
        sea.close()

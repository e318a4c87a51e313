import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.errors import UserError
from atoll.store.events import EventLog


def write(path, steps=3):
    log = EventLog(path)
    for step in range(1, steps + 1):
        log.append("step", step=step, note="line\nbreak \u2028")
    return log


@given(cut=st.integers(0, 500))
def test_an_event_log_torn_anywhere_keeps_its_whole_lines_and_goes_on(tmp_path_factory, cut):
    path = tmp_path_factory.mktemp("log") / "events.jsonl"
    events = write(path).events
    path.write_bytes(torn := path.read_bytes()[:cut])
    last = EventLog(path).append("stop")
    assert EventLog(path).events == [*events[: torn.count(b"\n")], last]


@pytest.mark.parametrize(
    ("old", "new", "told"), [(b'"step": 2', b'"step": 9', "line 3.*edited"), (b"{", b"", "line 1")]
)
def test_an_edit_is_found(tmp_path, old, new, told):
    path = write(tmp_path / "events.jsonl").path
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(UserError, match=told):
        EventLog(path)


def test_a_keyed_event_log_needs_its_secret_to_be_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_SECRET", "right")
    path = write(tmp_path / "events.jsonl").path
    assert not EventLog(path).lacks_secret and b"right" not in path.read_bytes()
    monkeypatch.setenv("ATOLL_SECRET", "wrong")
    with pytest.raises(UserError, match="ATOLL_SECRET is not this run's"):
        EventLog(path)
    monkeypatch.delenv("ATOLL_SECRET")
    assert EventLog(path).lacks_secret and len(EventLog(path).events) == 3


def test_a_rollback_undoes_later_steps(tmp_path):
    log = write(tmp_path / "events.jsonl")
    log.append("rollback", step=1)
    log.append("step", step=2)
    assert [(event["type"], event["step"]) for event in log.live()] == [("step", 1), ("rollback", 1), ("step", 2)]

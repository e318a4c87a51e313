import pytest

from atoll.config.load import load
from atoll.config.overrides import parse_overrides


@pytest.fixture
def stand_in(project, models, monkeypatch):
    """The service, with `project` pointed at it."""
    from tests.support.tinker import KEY, Tinker

    with Tinker(models()) as server:
        monkeypatch.setenv("TINKER_API_KEY", KEY)
        monkeypatch.setenv("TINKER_BASE_URL", server.url)  # so that no mistake reaches the SDK's own address
        monkeypatch.setenv("TINKER_TELEMETRY", "0")
        project.values |= {"model": {"name": server.name}, "lora": {"rank": 4}, "tinker": {"url": server.url}}
        project.values |= {"agent": {"max_turns": 1}, "sampling": {"max_tokens": 2}}
        project.tasks([{}] * 20)
        yield server


@pytest.fixture
def session(stand_in):
    from atoll.placement.tinker.service import Service

    opened = Service(stand_in.url, stand_in.name, 64)
    yield opened
    stand_in.down = False
    opened.close(False)


@pytest.fixture
def hosted(session, project, models):
    """`hosted(*overrides)` is an actor on the service."""
    from atoll.placement.tinker.actor import HostedActor

    return lambda *words: HostedActor(session, load(project.path, parse_overrides(words)), models())

import re
from pathlib import Path

import pytest

import atoll
from atoll.core.errors import UserError
from atoll.envs.base import Context
from atoll.envs.custom import CustomSettings
from atoll.store.folder import RunFolder

EXAMPLE = Path(__file__).parents[2] / "examples/guess"


def own(tmp_path, code, **options):
    (tmp_path / "mine.py").write_text(code)
    return CustomSettings(kind=f"{tmp_path}/mine.py:Mine", options=options)


async def test_the_example_can_be_won_and_lost():
    settings = CustomSettings(kind=f"{EXAMPLE}/guess.py:Guess", options={"guesses": 4})
    task = settings.read(f"{EXAMPLE}/guess.py:tasks", "train")[5]
    async with settings.start(Context(1)) as environment, environment.open(task) as session:
        assert [(await session.act(reply)).text for reply in ("8", "I say 4")] == ["lower", "higher"]
        assert (session.max_turns, await session.grade("", None)) == (4, 0)
        assert (await session.act("6"), await session.grade("", None)) == (None, 1)


async def test_a_context_manager_is_entered_and_left(tmp_path):
    code = """
class Mine:
    def __init__(self, word): self.log = [word]
    async def __aenter__(self): self.log.append("in")
    async def __aexit__(self, *error): self.log.append("out")
    def open(self, task): ...
"""
    async with own(tmp_path, code, word="made").start(Context(1)) as started:
        environment = started.environment
        assert environment.log == ["made", "in"]
    assert environment.log == ["made", "in", "out"]


@pytest.mark.parametrize(
    ("code", "options", "message", "doctor_sees"),
    [
        ("class Mine:\n def open(self, task): ...", {"size": 1}, "`options` do not fit.*size", True),
        ("class Mine: ...", {}, "needs a method `open", True),
        ("class Mine:\n async def open(self, task): yield", {}, "asynccontextmanager", True),
        ("def Mine(): raise OSError('no server')", {}, "could not start: OSError: no server", False),
    ],
)
async def test_a_bad_class_is_refused(tmp_path, code, options, message, doctor_sees):
    settings = own(tmp_path, code, **options)
    assert settings.doctor(Context(1), [])[0].ok != doctor_sees
    with pytest.raises(UserError, match=message):
        async with settings.start(Context(1)):
            pass


@pytest.mark.slow
def test_the_page_on_your_own_environment_trains_as_written(tmp_path, models, monkeypatch):
    page = (EXAMPLE.parents[1] / "docs/environments.md").read_text()
    files = re.findall(r"```\w+\n(# (\S+)\n.*?)```", page, re.DOTALL)
    assert [name for _, name in files] == ["backwards.py", "recipe.toml"]
    assert sum(len(text.splitlines()) for text, _ in files) < 30
    for text, name in files:
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    report = atoll.train("recipe.toml", {"model.name": str(models())})
    rewards = [episode.reward for episode in RunFolder.open(tmp_path / "runs/recipe").episodes()]
    assert report.steps == 3 and report.policy_changed and None not in rewards and len(set(rewards)) > 1

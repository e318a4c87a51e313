import asyncio

import pytest

from atoll.agents.function import FunctionSettings
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.records import Task
from atoll.envs.answer import AnswerSettings
from tests.support.outside import Trial

TASK = Task("t", "2 + 2?", {"answer": "four"})
OPENAI = """
import openai
{} agent(job):
    with openai.OpenAI(base_url=job.openai_base_url, api_key=job.api_key) as client:
        client.chat.completions.create(model="policy", messages=job.messages)
"""
ANTHROPIC = """
import anthropic
async def agent(job):
    async with anthropic.AsyncAnthropic(base_url=job.anthropic_base_url, api_key=job.api_key) as client:
        await client.messages.create(model="policy", max_tokens=99, messages=[{"role": "user", "content": job.prompt}])
"""


def own(tmp_path, code):
    (tmp_path / "mine.py").write_text(code)
    return FunctionSettings(function=f"{tmp_path}/mine.py:agent")


@pytest.mark.slow
@pytest.mark.parametrize(
    "code", [OPENAI.format("def"), OPENAI.format("async def"), ANTHROPIC], ids=["plain", "async that blocks", "async"]
)
async def test_the_last_reply_is_the_answer(tmp_path, code):
    trial = Trial(tmp_path, ["four"])
    assert await trial.run(own(tmp_path, code), AnswerSettings(), TASK) == 1
    assert "2 + 2?" in trial.prompt(0)


async def test_a_returned_text_is_the_answer_and_the_row_is_not_shown(tmp_path):
    agent = own(tmp_path, "def agent(job): return 'seen' if 'four' in repr(vars(job)) else 'four'")
    assert await Trial(tmp_path, []).run(agent, AnswerSettings(), TASK) == 1


@pytest.mark.parametrize(("body", "message"), [("1 / 0", "ZeroDivisionError"), ("return 4", "returned 4")])
async def test_a_crash_is_a_failure(tmp_path, body, message):
    with pytest.raises(EpisodeFailure, match=f"agent: .*{message}"):
        await Trial(tmp_path, []).run(own(tmp_path, f"def agent(job): {body}"), AnswerSettings(), TASK)


async def test_cancelling_reaches_an_async_function(tmp_path):
    code = f"""
import asyncio, pathlib
async def agent(job):
    pathlib.Path({str(tmp_path)!r}, "started").touch()
    try: await asyncio.sleep(600)
    finally: pathlib.Path({str(tmp_path)!r}, "ended").touch()
"""
    episode = asyncio.create_task(Trial(tmp_path, []).run(own(tmp_path, code), AnswerSettings(), TASK))
    async with asyncio.timeout(60):
        for name in ("started", "ended"):
            while not (tmp_path / name).exists():
                await asyncio.sleep(0.01)
            episode.cancel()
    with pytest.raises(asyncio.CancelledError):
        await episode


def test_a_wrong_signature_is_refused(tmp_path):
    with pytest.raises(UserError, match="one argument"):
        own(tmp_path, "def agent(policy, session): ...").build()

import socket

import pytest
from pydantic import ValidationError

from atoll.core.errors import Crash, EpisodeFailure, UserError
from atoll.core.records import Task
from atoll.core.sandbox import Needs
from atoll.envs.answer import AnswerSettings
from atoll.envs.base import Context


async def grade(settings, reply, answer="4"):
    task = Task("t", "2 + 2?", {"answer": answer})
    async with settings.start(Context(1)) as environment, environment.open(task) as session:
        score = await session.grade(reply, None)
    assert task.data == {"answer": answer}
    return getattr(score, "reward", score)


def own(tmp_path, code, **keys):
    (tmp_path / "rewards.py").write_text(f"import asyncio, sys, time, numpy\n{code}")
    return AnswerSettings(grader=f"{tmp_path}/rewards.py:score", **keys)


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(
    ("body", "expected"),
    [("len(reply) / int(task.data.pop('answer'))", 0.5), ("numpy.bool_(True)", 1), ("0", 0)],
)
async def test_own_grader(tmp_path, prefix, body, expected):
    assert await grade(own(tmp_path, f"{prefix}def score(task, reply): return {body}"), "ab") == expected


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("pass", "returned None"),
        ("return float('nan')", "returned nan"),
        ("return '1'", "returned '1'"),
        ("sys.exit(0)", "exit"),
        ("raise TimeoutError('its own')", "its own"),
        ("raise asyncio.CancelledError", "cancelled itself"),
        ("time.sleep(0.4); return 1", "no score within 0.1 s"),
    ],
)
async def test_a_broken_grader_is_a_crash_unless_a_service_timed_out(tmp_path, prefix, body, message):
    settings = own(tmp_path, f"{prefix}def score(task, reply): {body}", grader_timeout=0.1 if "sleep" in body else 60)
    with pytest.raises(EpisodeFailure, match=message) as failure:
        await grade(settings, "4")
    assert failure.value.kind == "grader" and isinstance(failure.value, Crash) == ("TimeoutError" not in body)


JUDGED = """
import asyncio, httpx, httpcore
PLAIN = {"trust_env": False, "verify": False}
async def ask(url): await httpx.AsyncClient(timeout=3, **PLAIN).get(url)
"""


@pytest.mark.parametrize(
    "code",
    [
        "def score(task, reply): httpx.get(reply, timeout=3, trust_env=False, verify=False)",
        "async def score(task, reply): await httpx.AsyncClient(trust_env=False, verify=False).get(reply)",
        "async def score(task, reply): await asyncio.gather(ask(reply), ask(reply))",
        "async def score(task, reply): await asyncio.wait_for(ask(reply), 60)",
        "async def score(task, reply): await asyncio.to_thread(httpx.get, reply, timeout=3, **PLAIN)",
        "def score(task, reply): asyncio.run(ask(reply))",
    ],
)
async def test_a_grader_whose_service_never_answers_has_an_outage(tmp_path, code):
    settings = own(tmp_path, JUDGED + code, grader_timeout=1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(EpisodeFailure, match="a service") as failure:
        await grade(settings, f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert not isinstance(failure.value, Crash)


@pytest.mark.parametrize(
    ("code", "message"), [("def score(reply): ...", "two arguments"), ("", "no function"), ("def (", "SyntaxError")]
)
async def test_a_bad_grader_is_refused_at_the_start(tmp_path, code, message):
    settings = own(tmp_path, code)
    (check,) = settings.doctor(Context(1), [])
    assert not check.ok and message in check.detail
    with pytest.raises(UserError, match=message):
        await grade(settings, "4")


def test_bad_settings_and_rows():
    with pytest.raises(ValidationError, match="no grader 'exakt'"):
        AnswerSettings(grader="exakt")
    with pytest.raises(ValidationError, match="no effect"):
        AnswerSettings(grader_timeout=1)
    for row in ({}, {"answer": " "}, {"answer": ["a"]}):
        with pytest.raises(ValueError, match="needs `answer`"):
            AnswerSettings().check_task(Task("t", "p", row))
    assert not AnswerSettings().doctor(Context(1, Needs(processes=True)), [])[0].ok

"""Task generation, with real SQLite in bubblewrap and a sampler that follows a script."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from atoll.config.load import load
from atoll.core.errors import EpisodeFailure, Lost, UserError
from atoll.core.records import Episode, Task
from atoll.envs.base import Context
from atoll.envs.taskgen import GeneratedSettings, TaskgenSettings
from atoll.envs.taskgen.export import funnel, task_set
from atoll.envs.taskgen.gate import Proposal, static_faults
from atoll.envs.taskgen.proposer import proposal_reward
from atoll.envs.taskgen.workspace import read_database, read_folder
from atoll.placement.cluster.workers import open_remote_worker
from atoll.placement.files import worker_files
from atoll.recipes import depot
from tests.support.outside import renderer, tool_call
from tests.support.sandboxes import usable
from tests.support.scripted import ScriptedSampler

DEPOT = "atoll.recipes.depot:script"
PROMPT, SOLUTION = "Make the lamp cost 99.", "UPDATE items SET price = 99 WHERE name = 'lamp';"
CHECK = """price, = db.execute("SELECT price FROM items WHERE name = 'lamp'").fetchone()"""
VERIFIER = f"def verify(db, answer):\n    {CHECK}\n    return price == 99, 'Change items.price.'"


def body(code):
    return f"def verify(db, answer):\n    {code}"


def proposal(verifier=VERIFIER, prompt=PROMPT):
    return f"Task: {prompt}\n```python\n{verifier}\n```"


def recipe(tmp_path, agent=(), **env):
    env = {"kind": "taskgen", "tasks": "x.jsonl", **({} if "folder" in env else {"database": DEPOT}), **env}
    values = {"model": {"name": "m"}, "sampling": {"max_tokens": 999}, "agent": dict(agent), "envs": [env]}
    (tmp_path / "r.toml").write_text(tomli_w.dumps(values))
    return load(tmp_path / "r.toml")


async def propose(tmp_path, replies, solve=lambda prompt: "No.", agent=(), **env):
    """One episode, played as a rollout worker plays it."""

    def script(prompt):
        return replies.pop(0) if "Write a task." in prompt else solve(prompt)

    usable("bubblewrap")
    sampler = ScriptedSampler(renderer(tmp_path / "model"), script)
    played = recipe(tmp_path, {"max_turns": len(replies), **dict(agent)}, **env)
    async with open_remote_worker(played, tmp_path / "model", 16_000, Context(1)) as worker:
        return await worker.run_episode(0, Task("brief", "Write a task."), Episode("e", "brief", "g"), sampler), sampler


@asynccontextmanager
async def solving(verifier=VERIFIER, **keys):
    usable("bubblewrap")
    settings = GeneratedSettings(**{"database": DEPOT} | keys)
    async with settings.start(Context(1)) as solver, solver.open(Task("t", PROMPT, {"verifier": verifier})) as session:
        yield session


@pytest.mark.parametrize(
    ("bare", "hinted", "weight", "reward"),
    [
        ([0, 0, 0, 0], [0, 0, 0, 0], 1, 0.1),
        ([1, 1, 1, 1], [1, 0, 1, 1], 1, 0.1),
        ([1, 0, 0, 0], [1, 1, 1, 0], 1, 0.1 + 0.1875 + 0.5),
        ([1, 1, 0, 0], [0, 0, 0, 0], 2, 0.6),
        ([0, 0, 0, 0], [1, 1, 1, 1], 1, 1.1),
    ],
)
def test_the_reward(bare, hinted, weight, reward):
    assert proposal_reward(bare, hinted, weight) == pytest.approx(reward)


@given(st.lists(st.floats(0, 1), min_size=1), st.lists(st.floats(0, 1), min_size=1), st.floats(0, 10))
def test_an_accepted_task_is_always_a_success(bare, hinted, weight):
    assert proposal_reward(bare, hinted, weight) >= TaskgenSettings(database=DEPOT).threshold


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("import os\n" + VERIFIER, "line 1: os cannot be imported, only collections, "),
        (body("from random import random"), "line 2: random cannot be imported"),
        (body("from . import re"), "line 2: . cannot be imported"),
        (body("return eval(answer)"), "line 2: eval is not allowed"),
        (body("return db.__class__"), "line 2: __class__ is not allowed"),
        (body("return ("), "line 2: '(' was never closed"),
        ("def verify(db): return 0", "two parameters"),
        ("def check(db, answer): return 0", "named verify"),
        (body("assert answer == '7'"), "must return its score"),
        ("async " + VERIFIER, "named verify"),
        (VERIFIER + "#" * 4000, "the limit is 4000"),
    ],
)
def test_static_checks_name_the_fault(source, told):
    assert told in static_faults(source)[0]


def test_static_checks_pass_ordinary_code():
    assert static_faults("import re\n" + body(r"return [id for id in re.compile('\d').findall(answer)] == []")) == []


@given(st.lists(st.sampled_from(["Task:", "```", "python", "\n", "def verify(a, b):", "\0", "-" * 3000]) | st.text()))
def test_any_reply_can_be_reviewed(pieces):
    found = Proposal.parse(text := "".join(pieces))
    assert found is None or found.prompt in text
    assert static_faults(text) or "verify" in text


@pytest.mark.parametrize(
    "reply",
    [
        proposal(),
        proposal().removesuffix("```"),
        f"Here it is.\n\n**Task:** {PROMPT}\n\n**Verifier:**\n```\n{VERIFIER}\n```\nEnjoy!",
        f"task:\n{PROMPT}\n{VERIFIER}",
        f"```python\n{VERIFIER}\n```\nTask: {PROMPT}",
    ],
)
def test_ways_to_write_a_proposal(reply):
    assert Proposal.parse(reply) == (PROMPT, VERIFIER)


def test_a_plan_beside_a_command_is_no_proposal():
    assert Proposal.parse("Task: look first\n```sql\nSELECT 1\n```") is None


async def test_a_task_is_explored_mended_and_attempted_bare_and_hinted(tmp_path):
    bare = iter([SOLUTION, "No.", "No.", "No."])
    replies = [f"{SOLUTION} SELECT price FROM items LIMIT 1;", proposal(f"import os\n{VERIFIER}"), proposal()]
    episode, sampler = await propose(
        tmp_path,
        replies,
        lambda prompt: SOLUTION if "Hint: Change items.price." in prompt else next(bare),
        solver_turns=1,
        solver_example=["Wave.", "I wave."],
    )
    prompts = [sampler.renderer.decode(request.prompt_ids) for request in sampler.requests]
    assert "rows changed: 1\nprice\n99" in prompts[1] and "Rejected: line 1: os cannot" in prompts[2]
    # What the proposer changed reaches neither the dry run nor a solver.
    assert (sorted(episode.info["bare"]), episode.info["hinted"]) == ([0, 0, 0, 1], [1, 1, 1, 1])
    assert episode.success and episode.reward == pytest.approx(0.1 + 0.1875 + 0.75)
    assert episode.info["task"] == {"prompt": PROMPT, "verifier": VERIFIER, "max_turns": 1}
    assert len(prompts) == 11 and not any("def verify" in prompt for prompt in prompts[3:])
    assert all(f"assistant\nI wave.<|im_end|>\n<|im_start|>user\n{PROMPT}" in prompt for prompt in prompts[3:])
    assert len({request.seed for request in sampler.requests}) == 11
    assert len(episode.turns) == 3 and not episode.descendants


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "stage", "told"),
    [
        ("I would rather not.", "format", "no task was proposed"),
        (proposal(prompt="write a  TASK."), "format", "copied"),
        (proposal(prompt='[{"role": oops'), "format", "plain text"),
        (proposal(body("return open('/etc/passwd')")), "static", "open is not allowed"),
        (proposal(body("return True")), "dry_run", "gives 1 for no work"),
        (proposal(body("return 0.25")), "dry_run", "gives 0.25 for no work"),
        (proposal(body("return len(answer) > 0")), "dry_run", "the answer 'Done.'"),
        (proposal(body("return '99' in answer")), "dry_run", "the answer 'Make the lamp"),
        (proposal(body("return db.execute('SELECT * FROM absent')")), "dry_run", "no such table: absent"),
        (proposal(body("return 'no'")), "dry_run", "must return True, False or a number"),
        (proposal(body("return db.execute('SELECT RANDOM() > 0').fetchone()[0]")), "dry_run", "not authorized"),
        (proposal(body("raise SystemExit(0); return 1")), "dry_run", "SystemExit"),
    ],
)
async def test_a_rejected_task_earns_nothing_and_is_not_attempted(tmp_path, reply, stage, told):
    episode, sampler = await propose(tmp_path, [reply])
    assert (episode.status, episode.reward, episode.info["gate"], len(sampler.requests)) == ("ok", 0, stage, 1)
    assert told in episode.info["feedback"]


async def test_tools_a_folder_and_a_verifier_with_no_feedback(tmp_path):
    (tmp_path / "notes/.git").mkdir(parents=True)
    for name in ("a.txt", ".env", ".git/config"):
        (tmp_path / "notes" / name).write_text("hello")
    (tmp_path / "notes/link").symlink_to(tmp_path / "notes/.env")
    verifier = "def verify(folder, answer): return (folder / 'b.txt').exists()"
    replies = [tool_call("bash", command="ls -A"), tool_call("submit", task=1)]
    replies.append(tool_call("submit", task="Copy it.", verifier=verifier))
    # The verifier's runner must not import what a solver leaves behind.
    tries = iter(["```sh\necho 'print([1,\"\"]);exit()' > json.py\n```", *["```sh\ncp a.txt b.txt\n```"] * 3])
    keys = {"folder": "notes", "solver_rollouts": 2, "solver_turns": 1, "variance_weight": 2}
    episode, sampler = await propose(tmp_path, replies, lambda _: next(tries), {"tools": True}, **keys)
    assert [turn.messages[0]["content"] for turn in episode.turns[1:]] == [
        "a.txt",
        "error: 'submit' takes task and verifier, as text",
    ]
    assert (sorted(episode.info["bare"]), episode.info["hinted"]) == ([0, 1], [])
    assert episode.reward == pytest.approx(0.1 + 2 * 0.25)
    assert not any("Hint" in sampler.renderer.decode(request.prompt_ids) for request in sampler.requests)
    assert tmp_path / "notes/a.txt" in worker_files(recipe(tmp_path, **keys))


async def test_a_task_that_cannot_be_solved_earns_only_its_acceptance(tmp_path):
    episode, _ = await propose(tmp_path, [proposal(body("return False, 'Try harder.'"))], solver_rollouts=2)
    assert (episode.reward, episode.info["bare"], episode.info["hinted"]) == (0.1, [0, 0], [0, 0])
    assert task_set([episode]) and not task_set([episode], solved=True)


async def test_a_solver_that_fails_is_not_a_score_of_zero(tmp_path):
    episode, _ = await propose(tmp_path, [proposal()], lambda _: EpisodeFailure("sampler", "broke"))
    assert (episode.status, episode.failure, episode.reward) == ("failed", "sampler", None)
    with pytest.raises(Lost):
        await propose(tmp_path, [proposal()], lambda _: Lost("sampler", "died"))


async def test_sql_as_models_write_it():
    async with solving() as session:
        for reply, seen in {
            "Sure:\n```sql\nSELECT 'a;b' AS x, NULL AS y -- c\n```": "x | y\na;b | NULL",
            "```sql SELECT 1 AS n```": "n\n1",
            "select name from items where 0;": "name\n(no rows)",
            "SELECT 1 FROM items, tools, books": "1\n" * 21 + "(more rows)",
            "SELECT 'open": 'error: unrecognized token: "\'open"',
            f"BEGIN; {SOLUTION}": "rows changed: 1",
        }.items():
            assert (await session.act(reply)).text == seen
        assert await session.act("With that, it is done.") is None
        assert (await session.grade("", None)).reward == 1


async def test_who_broke_the_verifier_decides_between_zero_and_failure():
    async with solving() as session:
        await session.act("DROP TABLE items")
        assert (await session.grade("", None)).reward == 0
    async with solving(body("assert answer == '7', 'Count again.'\n    return 1")) as session:
        grades = [await session.grade(answer, None) for answer in ("7", "8\0\ud800'" * 50_000)]
        assert [(grade.reward, grade.info) for grade in grades] == [(1, {}), (0, {"feedback": "Count again."})]


async def test_a_query_or_a_verifier_that_never_ends_is_stopped(monkeypatch):
    for module in ("solver", "workspace"):
        monkeypatch.setattr(f"atoll.envs.taskgen.{module}.COMMAND_SECONDS", 0.2)
    async with solving(body("while True: pass\n    return 0")) as session:
        endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
        assert (await session.act(endless)).text == "(stopped after 0.2 s)"
        with pytest.raises(EpisodeFailure, match=r"grader: .* took over 0\.2 s"):
            await session.grade("", None)


async def test_the_users_database_is_copied_whole_and_never_reached(tmp_path):
    path = tmp_path / "my shop?.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"PRAGMA journal_mode = WAL; {depot.script()}")  # still in the log, since it is open
        peek = f"import pathlib\n{body(f'return pathlib.Path({str(path)!r}).exists()')}"
        async with solving(peek, database=str(path)) as session:
            assert (await session.act("DELETE FROM items")).text == "rows changed: 4"
            assert "unable to open" in (await session.act(f"```sql\nATTACH '{path}' AS host\n```")).text
            assert (await session.grade("", None)).reward == 0
        assert db.execute("SELECT count(*) FROM items").fetchone() == (4,)
        before = read_database(str(path)).hash
        db.executescript(SOLUTION)
        assert read_database(str(path)).hash != before


async def test_a_database_near_the_limit_arrives_whole(tmp_path):
    (tmp_path / "big.sql").write_text("CREATE TABLE t AS SELECT zeroblob(31000000) AS x")
    async with solving(database=str(tmp_path / "big.sql")) as session:
        assert (await session.act("SELECT length(x) AS n FROM t; PRAGMA integrity_check")).text.split()[1::2] == [
            "31000000",
            "ok",
        ]


def test_bad_input_is_refused_by_name(tmp_path):
    for name, text in {"text.db": "no database " * 20, "empty.db": "", "bad.sql": "CREATE", "big.db": ""}.items():
        (tmp_path / name).write_text(text)
    with (tmp_path / "big.db").open("wb") as file:
        file.truncate(33_000_000)
    told = {"text.db": "not a database", "empty.db": "no tables", "bad.sql": "incomplete", "big.db": "32 MB"}
    for name, why in (told | {"none.db": "No such file"}).items():
        with pytest.raises(UserError, match=why):
            read_database(str(tmp_path / name))
    for folder, why in {tmp_path: "32 MB", tmp_path / "none": "no such folder"}.items():
        with pytest.raises(UserError, match=why):
            read_folder(str(folder))
    for keys, why in [({"folder": "a", "database": "b"}, "either database or folder"), ({"solver_turns": 9}, "above")]:
        with pytest.raises(UserError, match=why):
            recipe(tmp_path, **keys)
    with pytest.raises(ValueError, match='kind = "generated"'):
        TaskgenSettings(database=DEPOT).check_task(Task("t", PROMPT, {"verifier": VERIFIER}))


def test_doctor_notices_tasks_written_for_another_database(tmp_path):
    usable("bubblewrap")
    (tmp_path / "other.sql").write_text("CREATE TABLE other (x)")
    tasks = [Task("t", PROMPT, {"verifier": VERIFIER})]
    right, wrong = (
        GeneratedSettings(database=each).doctor(Context(1), tasks)[0] for each in (DEPOT, str(tmp_path / "other.sql"))
    )
    assert right.ok and not wrong.ok and "no such table: items" in wrong.detail


def test_of_duplicates_the_solved_one_is_exported():
    def made(prompt, verifier, reward, bare):
        info = {"gate": "passed", "task": {"prompt": prompt, "verifier": verifier}, "bare": bare, "hinted": []}
        return Episode("e", "t", "g", reward=reward, info=info)

    episodes = [made("Do it", "a", 0.2, [0, 0.6]), made("do  IT", "b", 0.1, [1, 1]), made("Other", "c", 0.1, [0, 0])]
    episodes += [Episode("e", "t", "g", reward=0, info={"gate": stage}) for stage in ("format", "static", "dry_run")]
    assert [[row["verifier"] for row in task_set(episodes, solved)] for solved in (False, True)] == [["b", "c"], ["b"]]
    assert funnel(episodes) == {"episodes": 6, "format": 5, "static": 4, "dry_run": 3, "solved": 1}


async def test_the_packaged_examples_are_sound_and_held_out_tables_are_unseen():
    async def scores(example):
        task = Proposal.parse(example["content"])
        _, _, column, _, name, _, table, _, value = task.prompt.rstrip(".").split()
        async with solving(task.verifier) as session:
            idle = await session.grade("", None)
            await session.act(f"UPDATE {table} SET {column} = {value} WHERE name = {name}")
            return idle.reward, (await session.grade("", None)).reward

    assert await asyncio.gather(*map(scores, next(depot.train())["prompt"][4::4])) == [(0, 1), (0, 1)]
    assert not any(table in str(row) for table in depot.UNSEEN for row in depot.train())

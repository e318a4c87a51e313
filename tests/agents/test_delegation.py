"""The built-in agent's `delegate`, through the real worker."""

import asyncio
import pickle
import re
from contextlib import asynccontextmanager

import pytest

from atoll.core.environment import Observation, Session
from atoll.core.errors import Lost
from atoll.core.records import Task
from tests.support.outside import tool_call
from tests.support.trees import playing, small_plan

TASK = Task("t", "root", {"files": {"a": "plum\n"}, "check": "test -f b"})
SHELL = {"kind": "shell", "sandbox": "virtual"}


class Judged(Session):
    def __init__(self, task):
        self.messages = task.messages()

    async def act(self, reply):
        return Observation("won", done=True, reward=1) if reply == "win" else None

    async def judge(self, subtask, reply, episode):
        return {"unjudged": None, "nan": float("nan")}.get(subtask, float(reply == subtask.upper()))

    async def grade(self, reply, episode):
        return 0.5


class Environment:
    @asynccontextmanager
    async def open(self, task):
        yield Judged(task)


def by_task(**replies):
    """A script that gives each episode's replies in turn, by its first user message. Any other task is shouted back."""

    def script(prompt):
        task = re.search(r"user\n(.*?)<\|im_end", prompt, re.S)[1]
        reply = replies.get(task, [task.upper()])[prompt.count("<|im_start|>assistant") - 1]
        return reply() if callable(reply) else reply

    return script


@pytest.fixture
def play(tmp_path):
    async def play(script, env=None, agent=None, repeatable=False, **limits):
        env, agent = env or {"kind": f"{__file__}:Environment"}, {"delegation": limits, **(agent or {})}
        plan = small_plan(tmp_path, TASK, env, agent, repeatable=repeatable, sampling={"max_tokens": 200})
        async with playing(plan) as one:
            root, sampler = await asyncio.wait_for(one(script), 120)
        return root, sampler, lambda node, turn=-1: plan.renderer.decode(node.prompt_ids(turn))

    return play


@pytest.mark.parametrize(
    ("tools", "reply"),
    [
        (False, "I will split it.\ndelegate: x\n Delegate: y"),
        (False, "```delegate\nx\n```\n```delegate\ny\n```"),
        (True, tool_call("delegate", tasks=["x", "y"])),
        (True, tool_call("delegate", tasks=["x"]) + tool_call("delegate", tasks="y")),
    ],
)
async def test_children_work_at_once_and_their_answers_come_back_in_order(play, tools, reply):
    both = asyncio.Barrier(2)

    async def meet(text):
        await both.wait()
        return text

    script = by_task(root=[reply, "done"], x=[lambda: meet("X")], y=[lambda: meet("wrong")])
    root, sampler, prompt = await play(script, agent={"tools": tools}, max_depth=1)
    assert [(e.id, e.parent, e.depth, e.parent_turn, e.reward, e.success) for e in root.tree] == [
        ("g.0", None, 0, None, 0.5, False),
        ("g.0.0", "g.0", 1, 0, 1, True),
        ("g.0.1", "g.0", 1, 0, 0, False),
    ]
    assert re.search("X.*wrong", prompt(root), re.S) and len({request.seed for request in sampler.requests}) == 4
    assert "delegate" in prompt(root, 0) and "delegate" not in prompt(root.descendants[0])
    assert pickle.loads(pickle.dumps(root)) == root  # as a rollout worker returns it


async def test_a_child_works_in_the_roots_sandbox_and_shares_its_outcome(play):
    script = by_task(root=["ls", "delegate: copy", "exit"], copy=["cp a b; cat b", "exit"])
    root, _, prompt = await play(script, SHELL)
    (child,) = root.descendants
    assert (root.reward, child.reward, child.info, child.parent_turn) == (1, 1, {"judge": "root"}, 1)
    assert "user\nplum" in prompt(root) and "Linux shell" in prompt(child)


async def test_going_over_a_limit_is_answered(play):
    script = by_task(
        root=["delegate:\ndelegate: a\ndelegate: loop\ndelegate: c", "done"],
        a=["delegate: deep", "A"],
        deep=["delegate: deeper", "DEEP"],
        loop=["delegate:"] * 2,
    )
    root, _, prompt = await play(script, agent={"max_turns": 2}, max_children=2)
    nodes = {node.prompt: node for node in root.tree}
    assert {name: node.depth for name, node in nodes.items()} == {"root": 0, "a": 1, "loop": 1, "deep": 2}
    told = "1. error: the sub-task is empty\n2. A\n3. delegate:\n(stopped: out of turns)\n4. error: the limit of 2"
    assert told in prompt(root) and "error: no deeper" in prompt(nodes["deep"])
    assert (root.status, root.stop, nodes["loop"].stop) == ("ok", "done", "turns")


async def test_a_child_keeps_what_it_earns_and_its_done_ends_the_session(play):
    root, _, _ = await play(by_task(root=["delegate: x", "delegate: x", "win"], x=["win"]))
    assert [[turn.reward for turn in node.turns] for node in root.tree] == [[0, 0, 0], [1], [0]]
    assert (root.status, root.stop) == ("ok", "done")


async def test_a_bad_call_is_answered(play):
    calls = [tool_call("delegate", tasks=tasks) for tasks in ([], [1], None)]
    root, _, prompt = await play(by_task(root=[*calls, "done"]), agent={"tools": True})
    assert prompt(root).count("error: 'delegate' takes") == 3 and not root.descendants


async def test_concurrent_children_never_overspend_their_tokens(play):
    async def long():
        await asyncio.sleep(0)
        return "z" * 300

    script = by_task(root=["delegate: x\n" * 4, "delegate: x", "done"], x=[long])
    root, _, prompt = await play(script, max_tokens=450, max_children=9)
    spent = [sum(len(turn.completion_ids) for turn in child.turns) for child in root.descendants]
    assert sorted(spent) == [0, 50, 200, 200] and root.descendants[spent.index(0)].stop == "tokens"
    assert "error: the sub-tasks have used their 450 tokens" in prompt(root) and root.stop == "done"


async def test_in_a_repeatable_run_children_take_turns(play):
    script = by_task(root=["delegate: a\ndelegate: b", "done"], a=["delegate: c", "A"])
    root, _, _ = await play(script, repeatable=True)
    assert [node.prompt for node in root.descendants] == ["a", "c", "b"]


async def test_a_judge_that_crashes_on_a_child_costs_the_whole_tree(play):
    root, _, _ = await play(by_task(root=["delegate: slow\ndelegate: nan"], slow=[asyncio.Event().wait]))
    assert (root.crash, root.failure) == ("grader", None) and "sub-task" in root.detail
    assert [(node.status, node.reward) for node in root.flattened()] == [("ok", 0)] * 3


async def test_a_fault_in_a_child_fails_the_rollout_and_stops_its_siblings(play):
    script = by_task(root=["delegate: slow\ndelegate: crash"], slow=[asyncio.Event().wait], crash=[OSError("gone")])
    root, _, _ = await play(script)
    assert (root.status, root.failure) == ("failed", "sampler")
    assert [(node.status, node.reward) for node in root.flattened()[1:]] == [("aborted", None)] * 2


async def test_at_the_time_limit_open_children_are_judged(play, monkeypatch):
    deadlines, timeout = [], asyncio.timeout
    monkeypatch.setattr(asyncio, "timeout", lambda seconds: deadlines.append(timeout(seconds)) or deadlines[-1])

    async def overrun():
        deadlines[1].reschedule(0)  # the agent's, which comes after that of the set-up
        await asyncio.Event().wait()

    root, _, _ = await play(by_task(root=["delegate: slow"], slow=[overrun]))
    assert [(node.stop, node.reward) for node in root.tree] == [("time", 0.5), ("time", 0)]


async def test_a_replayed_rollout_starts_clean_and_is_as_old_as_its_oldest_child(play):
    replies = iter([Lost("sampler", "it died"), "X"])
    root, _, _ = await play(by_task(root=["delegate: unjudged\ndelegate: x", "done"], x=[lambda: next(replies)]))
    assert [(node.id, len(node.turns), node.reward) for node in root.tree] == [
        ("g.0", 2, 0.5),
        ("g.0.0", 1, 0.5),
        ("g.0.1", 1, 1),
    ]
    root.descendants[1].turns[0].versions = [(-1, 2)]
    assert root.oldest_version == -1

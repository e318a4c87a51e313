"""Exports for other tools."""

import json
import subprocess

import pytest

from atoll.cli.export import export
from atoll.core.images import Image, content
from atoll.core.records import Episode, Turn
from atoll.report.traces import chats, trajectories
from tests.support.chats import BASH
from tests.support.containers import TOOLS
from tests.support.parts import require

CALL = {"id": "c", "type": "function", "function": {"name": "bash", "arguments": {"command": "ls"}}}
SCREEN = Image("abc", 1, 1, b"", "run/images/abc.png")


def turn(follows, messages, text, **more):
    reply = {"role": "assistant", "content": text, **more.pop("reply", {})}
    return Turn(None, 0, [1], [2], [-0.5], [(0, 1)], text, follows=follows, messages=messages, reply=reply, **more)


def user(text):
    return {"role": "user", "content": text}


def tree():
    result = {"role": "tool", "tool_call_id": "c", "content": content(["a.txt", SCREEN])}
    turns = [
        turn(None, [user("go")], "", tools=[BASH], reply={"tool_calls": [CALL], "reasoning_content": "hm"}),
        turn(0, [result], "lost", used=False),
        turn(0, [result], "so far", kind="summary"),
        turn(None, [user("summary"), {"role": "assistant", "content": "old"}, user("on")], "done"),
    ]
    child = Episode("child", "t", "g", parent="root", parent_turn=0, depth=1, turns=[turn(None, [user("part")], "ok")])
    return [Episode("root", "t", "g", reward=1.0, turns=turns), child, Episode("failed", "t", "g", status="failed")]


def test_a_chat_for_each_history_that_the_agent_kept():
    first, second = chats(tree()[0])
    assert [message["role"] for message in first["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert first["messages"][2]["content"][1] == {"type": "image", "path": SCREEN.path} and first["tools"] == [BASH]
    assert [message["content"] for message in second["messages"]] == ["summary", "old", "on", "done"]


@pytest.mark.slow
def test_harbor_accepts_the_trajectories():
    require((TOOLS / "harbor/ready").exists(), "what scripts/containers.sh installs")
    root, failed = trajectories(tree(), {"name": "atoll", "version": "1"})
    results = root["steps"][1]["observation"]["results"]
    assert results[0]["subagent_trajectory_ref"] == [{"trajectory_id": "child"}] and results[1]["source_call_id"] == "c"
    assert len(results) == 2 and [step.get("is_copied_context") for step in root["steps"]].count(True) == 1
    code = (
        "import sys; from harbor.models.trajectories import Trajectory as T\n"
        "print([len(T.model_validate_json(line).steps) for line in sys.stdin])"
    )
    lines = "\n".join(map(json.dumps, (root, failed)))
    done = subprocess.run([TOOLS / "harbor/bin/python", "-c", code], input=lines, capture_output=True, text=True)
    assert done.stdout == "[8, 1]\n", done.stderr


def test_exported_successes_can_be_fine_tuned_on(project, capsys):
    project.tasks([{"reward": 1}, {"reward": 0}])
    project.hold_out(1, reward=1)
    project.train("steps=1")
    export(str(project.out), format="chat", split="train", solved=True)
    (project.folder / "chats.jsonl").write_text(text := capsys.readouterr().out)
    assert [(row["task_id"], len(row["messages"])) for row in map(json.loads, text.splitlines())] == [("train0", 4)] * 4
    recipe = project.folder / "sft.toml"
    model = project.values["model"]["name"]
    recipe.write_text(
        f'steps=1\nout="sft"\nmodel.name="{model}"\nalgorithm.name="sft"\n[[envs]]\nkind="file"\ntasks="chats.jsonl"'
    )
    project.path = recipe
    assert project.train().policy_changed
    export(str(project.folder / "sft"), format="chat")
    said = capsys.readouterr()
    assert not said.out and "episodes have no conversation to export" in said.err

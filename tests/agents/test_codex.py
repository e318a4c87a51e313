"""The real Codex CLI, against a sampler that follows a script."""

import pytest

from atoll.agents.codex import CodexSettings
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.records import Task
from atoll.envs.harbor.settings import HarborSettings
from atoll.envs.shell import SYSTEM, ShellSettings
from tests.support import containers
from tests.support.outside import Trial, tool_call, use_codex
from tests.support.sandboxes import usable

TASK = Task("t", "--Copy a to b. $(touch b)", {"files": {"a": "marmalade\n"}, "check": "cmp a b"})


def run(command):
    return tool_call("exec_command", cmd=command)


@pytest.fixture
def shell(monkeypatch):
    use_codex(monkeypatch)
    return ShellSettings(sandbox=usable("bubblewrap"))


@pytest.mark.slow
async def test_it_solves_a_task_through_tool_calls(tmp_path, shell):
    trial = Trial(tmp_path, [run("cat a; env"), run("cp a b"), "Copied."])
    assert await trial.run(CodexSettings(instructions="Be brief."), shell, TASK) == 1
    assert trial.policy.answer == "Copied."
    assert "Be brief." in trial.prompt(0) and TASK.prompt in trial.prompt(0) and SYSTEM not in trial.prompt(0)
    assert "marmalade" in trial.prompt(1) and "ATOLL_API_KEY" not in trial.prompt(1)
    first, second, third = trial.episode.turns
    assert (second.shared, third.shared) == (first.length, second.length)


@pytest.mark.slow
async def test_it_can_apply_a_patch(tmp_path, shell):
    patch = "cat <<E | apply_patch\n*** Begin Patch\n*** Add File: b\n+marmalade\n*** End Patch\nE"
    assert await Trial(tmp_path, [run(patch), "Done."]).run(CodexSettings(), shell, TASK) == 1


@pytest.mark.slow
async def test_it_solves_a_harbor_task_in_a_container(tmp_path, monkeypatch):
    containers.use("podman", monkeypatch)
    use_codex(monkeypatch)
    env = HarborSettings(kind="harbor", tasks=containers.EXAMPLES / "greeting")
    (task,) = env.read(env.tasks, "train")
    trial = Trial(tmp_path, [run(f"echo hello >/app/greeting.txt; cat <{containers.OUTSIDE}"), "Done."])
    assert await trial.run(CodexSettings(), env, task) == 1
    assert "greeting.txt" in trial.prompt(0) and "unreachable" in trial.prompt(1)


@pytest.mark.slow
async def test_it_compacts_near_the_context_limit(tmp_path, shell):
    replies = [run("seq 900"), run("true"), "I listed numbers.", run("cp a b"), "Copied."]
    trial = Trial(tmp_path, replies, context=9000, max_tokens=1500)
    assert await trial.run(CodexSettings(), shell, TASK) == 1
    assert [turn.kind for turn in trial.episode.turns] == ["act", "act", "summary", "act", "act"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "replies",
    [
        [run("kill -9 -1")],
        [run("rm -rf /tmp/.codex /workspace"), "Done."],
        [run("head -c 1G /dev/zero >/tmp/f"), "Done."],
        [tool_call("nonesuch"), tool_call("exec_command", cmd=1), "Done."],
        ["cut off " * 100],
        [""],
    ],
    ids=["kills it", "deletes its files", "fills the disk", "bad calls", "runs out of tokens", "says nothing"],
)
async def test_what_the_policy_does_is_graded(tmp_path, shell, replies):
    trial = Trial(tmp_path, replies)
    assert await trial.run(CodexSettings(), shell, TASK) == 0
    assert len(trial.episode.turns) == len(replies)


@pytest.mark.slow
async def test_the_turn_limit_ends_it(tmp_path, shell):
    trial = Trial(tmp_path, lambda prompt: run("true"), max_turns=2)
    with pytest.raises(EpisodeFailure, match="2 turns"):  # the run grades it all the same, on seeing the limit
        await trial.run(CodexSettings(), shell, TASK)
    assert (trial.policy.limit, len(trial.episode.turns)) == ("turns", 2)


@pytest.mark.parametrize("package", ["codex-linux-x64", "codex/node_modules/@openai/codex-linux-x64"])
def test_the_binary_is_found_behind_npms_wrapper(tmp_path, monkeypatch, package):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="npm install"):
        CodexSettings().build()
    wrapper = tmp_path / "@openai/codex/bin/codex.js"
    binary = tmp_path / "@openai" / package / "vendor/x86_64-unknown-linux-musl/bin/codex"
    wrapper.parent.mkdir(parents=True)
    wrapper.touch(0o755)
    (tmp_path / "codex").symlink_to(wrapper)
    with pytest.raises(UserError, match="not Codex for Linux"):
        CodexSettings().build()
    binary.parent.mkdir(parents=True)
    binary.write_bytes(b"\x7fELF")
    assert list(CodexSettings().needs().mounts.values()) == [binary.resolve()]

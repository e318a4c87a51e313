"""The real Claude Code, against a sampler that follows a script."""

import pytest

from atoll.agents.claude_code import ClaudeCodeSettings
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.records import Task
from atoll.envs.harbor.settings import HarborSettings
from atoll.envs.shell import SYSTEM, ShellSettings
from tests.support import containers
from tests.support.harnesses import Extension
from tests.support.outside import Trial, tool_call, use_program
from tests.support.sandboxes import usable

ROW = {"files": {"a": "marmalade\n"}, "check": "cmp a b"}
TASK = Task("t", "/workspace has a file a. --Copy it to b. $(touch b)", ROW)


def run(command):
    return tool_call("Bash", command=command)


@pytest.fixture
def shell(monkeypatch):
    use_program("claude", monkeypatch)
    return ShellSettings(sandbox=usable("bubblewrap"))


@pytest.mark.slow
async def test_it_solves_a_task_through_tool_calls(tmp_path, shell, monkeypatch):
    monkeypatch.setenv("ATOLL_TEST_SECRET", "the user's own")
    trial = Trial(tmp_path, [run("cat a; env"), run("cp a b"), "Copied."])
    assert await trial.run(ClaudeCodeSettings(instructions="Be brief."), shell, TASK) == 1
    assert trial.policy.answer == "Copied."
    assert "Be brief." in trial.prompt(0) and TASK.prompt in trial.prompt(0) and SYSTEM not in trial.prompt(0)
    assert "marmalade" in trial.prompt(1) and "ATOLL_TEST_SECRET" not in trial.prompt(1)
    assert Extension.of(trial.episode).kept == 1


@pytest.mark.slow
async def test_it_reads_and_edits_files_and_is_told_the_tasks_system_message(tmp_path, shell):
    messages = [{"role": "system", "content": "Speak softly."}, {"role": "user", "content": "Make it jam."}]
    edit = tool_call("Edit", file_path="/workspace/a", old_string="marmalade", new_string="jam")
    trial = Trial(tmp_path, [tool_call("Read", file_path="/workspace/a"), edit, "Done."])
    assert await trial.run(ClaudeCodeSettings(), shell, Task("t", messages, ROW | {"check": "grep -x jam a"})) == 1
    assert "Speak softly." in trial.prompt(0) and "coding agent" in trial.prompt(0)
    # It sends an edit back with a default argument filled in, so that one reply is rendered again.
    extension = Extension.of(trial.episode)
    assert extension.shared[0] == extension.before[0] and extension.shared[1] > extension.after[0]


@pytest.mark.slow
async def test_it_works_with_its_own_prompt_and_all_of_its_tools(tmp_path, shell):
    write = tool_call("Write", file_path="/workspace/b", content="marmalade\n")
    trial = Trial(tmp_path, [*[run("cat a")] * 12, write, "Copied."], context=200_000, max_turns=20)
    assert await trial.run(ClaudeCodeSettings(instructions="", bare=False), shell, TASK) == 1
    assert "coding agent in a Linux shell" not in trial.prompt(0) and '"name": "WebSearch"' not in trial.prompt(0)
    assert Extension.of(trial.episode).kept > 0.99


@pytest.mark.slow
async def test_it_solves_a_harbor_task_in_a_container(tmp_path, monkeypatch):
    containers.use("podman", monkeypatch)
    use_program("claude", monkeypatch)
    env = HarborSettings(kind="harbor", tasks=containers.EXAMPLES / "greeting")
    (task,) = env.read(env.tasks, "train")
    trial = Trial(tmp_path, [run(f"echo hello >/app/greeting.txt; cat <{containers.OUTSIDE}"), "Done."])
    assert await trial.run(ClaudeCodeSettings(), env, task) == 1
    assert "greeting.txt" in trial.prompt(0) and "unreachable" in trial.prompt(1)


@pytest.mark.slow
async def test_it_compacts_before_the_context_is_full(tmp_path, shell):
    def script(prompt):
        if "I listed numbers." in prompt:
            return "Copied." if "cp a b" in prompt else run("cp a b")
        return "<summary>I listed numbers.</summary>" if "<summary>" in prompt else run("seq 900")

    # A token is a byte here, so the request for a summary takes four times the tokens that it would.
    trial = Trial(tmp_path, script, context=24_000, max_tokens=4000)
    assert await trial.run(ClaudeCodeSettings(), shell, TASK) == 1
    assert [turn.kind for turn in trial.episode.turns] == [*["act"] * 5, "summary", "act", "act"]
    assert Extension.of(trial.episode).kept == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "replies",
    [
        [run("kill -9 -1")],
        [run("rm -rf /tmp/.claude /tmp/claude-*"), "Done."],
        [tool_call("nonesuch"), tool_call("Bash", command=[1]), "Done."],
        ["cut off " * 100] * 4,
        ["", ""],
    ],
    ids=["kills it", "deletes its files", "bad calls", "runs out of tokens", "says nothing"],
)
async def test_what_the_policy_does_is_graded(tmp_path, shell, replies):
    trial = Trial(tmp_path, replies)
    assert await trial.run(ClaudeCodeSettings(), shell, TASK) == 0
    assert len(trial.episode.turns) == len(replies)


@pytest.mark.slow
async def test_the_turn_limit_ends_it(tmp_path, shell):
    trial = Trial(tmp_path, lambda prompt: run("true"), max_turns=2)
    with pytest.raises(EpisodeFailure, match="2 turns"):  # the run grades it all the same, on seeing the limit
        await trial.run(ClaudeCodeSettings(), shell, TASK)
    assert (trial.policy.limit, len(trial.episode.turns)) == ("turns", 2)


def test_the_binary_is_found_where_npm_did_not_run_its_install_script(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="npm install -g @anthropic-ai/claude-code"):
        ClaudeCodeSettings().build()
    wrapper, binary = tmp_path / "scope/claude-code/bin/claude.exe", tmp_path / "scope/claude-code-linux-x64/claude"
    wrapper.parent.mkdir(parents=True)
    wrapper.touch(0o755)
    (tmp_path / "claude").symlink_to(wrapper)
    with pytest.raises(UserError, match="not Claude Code for Linux"):
        ClaudeCodeSettings().build()
    binary.parent.mkdir()
    binary.write_bytes(b"\x7fELF")
    assert list(ClaudeCodeSettings().needs().mounts.values()) == [binary.resolve()]

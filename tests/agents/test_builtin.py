"""The built-in agent and its compaction, against a sampler that follows a script."""

import re
from types import SimpleNamespace

import pytest

from atoll.agents.builtin import BuiltinSettings
from atoll.agents.compaction import with_note
from atoll.algorithms.samples import to_samples
from atoll.core.delegation import Subtask
from atoll.core.errors import LimitReached
from atoll.core.records import Task
from atoll.envs.shell import ShellSettings
from tests.support.outside import Trial, tool_call
from tests.support.seeing import noise, says

SHELL = ShellSettings(sandbox="virtual", system="")
TASK = Task("t", "Copy a to b.", {"files": {"a": "marmalade\n", "long": "x" * 150}, "check": "[ -s b ]"})


async def test_fenced_commands_and_observations_make_one_row(tmp_path):
    trial = Trial(tmp_path, ["Let me look.\n```sh\ncat a\n```", "cp a b", "exit"])
    assert await trial.run(BuiltinSettings(), SHELL, TASK) == 1
    assert "user\nmarmalade" in trial.prompt(1) and "<tools>" not in trial.prompt(0)
    (row,) = to_samples(trial.episode, 1)
    assert [row.ids[p] for p in row.positions] == [token for each in trial.sampler.completions for token in each.ids]


async def test_cut_off_json_then_null_then_a_good_call(tmp_path):
    broken = ['<tool_call>\n{"name": "bash", "arguments": {"command": "echo 1 >> b', "<tool_call>null</tool_call>"]
    trial = Trial(tmp_path, [*broken, tool_call("bash", command="echo 2 >> b"), "Done."])
    assert await trial.run(BuiltinSettings(tools=True), SHELL, Task("t", "Go.", {"check": '[ "$(cat b)" = 2 ]'})) == 1
    assert trial.prompt(3).count("error:") == 2 and trial.policy.answer == "Done."


@pytest.mark.parametrize(
    ("budget", "limit", "turns"),
    [({"max_turns": 3}, "turns", 3), ({"episode_tokens": 18}, "tokens", 2), ({"context": 150}, "context", 1)],
)
async def test_limits(tmp_path, budget, limit, turns):
    trial = Trial(tmp_path, lambda prompt: "cat long", **budget)
    with pytest.raises(LimitReached) as reached:
        await trial.run(BuiltinSettings(), SHELL, TASK)
    assert (reached.value.limit, len(trial.episode.turns)) == (limit, turns)


async def test_the_model_is_told_how_much_context_is_left(tmp_path):
    trial = Trial(tmp_path, ["true", "cat long", "exit"], context=500)
    await trial.run(BuiltinSettings(show_context=True, context_warning=300), SHELL, TASK)
    note = re.search(r"\n\[(\d+) tokens of context are left.\]", trial.prompt(1))
    assert int(note[1]) == 500 - (len(trial.sampler.requests[1].prompt_ids) - len(note[0]))
    assert "Warning" not in trial.prompt(1) and "[Warning: only " in trial.prompt(2)


def summariser(prompt):
    return (
        f"Fact {prompt.count('Fact') and int(prompt.split('Fact ')[1][0]) + 1}" if "Sum up." in prompt else "cat long"
    )


@pytest.mark.parametrize("keep", [0, 2])
async def test_compaction_goes_on_from_the_task_the_summary_and_the_last_turns(tmp_path, keep):
    trial = Trial(tmp_path, summariser, context=800, max_tokens=120, max_turns=50)
    with pytest.raises(LimitReached, match="maximum"):
        await trial.run(BuiltinSettings(compaction={"prompt": "Sum up.", "keep_turns": keep}), SHELL, TASK)
    summaries = [index for index, turn in enumerate(trial.episode.turns) if turn.kind == "summary"]
    assert len(summaries) == 3
    for count, index in enumerate(summaries):
        after = trial.prompt(index + 1)
        assert f"Copy a to b.\n\nYour summary so far: Fact {count}" in after and after.count("x" * 150) == keep
    rows = to_samples(trial.episode, 1)
    assert len(rows) == 4 and sum(len(row.positions) for row in rows) == sum(
        len(c.ids) for c in trial.sampler.completions
    )


def test_a_summary_joins_a_message_with_an_image_and_a_child_sees_the_tasks():
    root = SimpleNamespace(messages=[says(image := noise(0), "Count them.")], tools=(), sandbox=None)
    assert with_note(root.messages, "Two so far.") == [says(image, "Count them.", "\nTwo so far.")]
    assert Subtask(root, "Count the red.").messages == [says(image, "Count the red.")]

"""Several graders, and TRL's reward functions."""

import asyncio

import pytest

import atoll
from atoll.config.load import load
from atoll.core.errors import Crash, EpisodeFailure
from atoll.core.records import Episode, Turn
from atoll.envs.base import Context
from tests.support.graders import task


def recipe(grader, **keys):
    return load({"model": {"name": "a/b"}, "envs": [{"kind": "answer", "grader": grader, **keys}]})


async def grade(grader, reply="4", row=None, episode=None):
    loaded = recipe(grader)
    async with loaded.envs[0].start(Context(1)) as environment, environment.open(row or task(answer="4")) as session:
        return await session.grade(reply, episode)


def sampled(text, content, ids=(1, 2, 3)):
    turn = Turn(None, 0, [], list(ids), [], [], text, reply={"role": "assistant", "content": content})
    return Episode("e", "t", "g", turns=[turn])


async def half(task, reply):
    return atoll.Grade(0.5, {"feedback": "Shorter.", "words": 9})


def down(task, reply):
    raise atoll.Outage("no judge")


async def test_scores_add_up_with_their_weights():
    found = await grade(
        ["exact", {"kind": half, "weight": -0.2}, lambda t, r: 2, {"kind": lambda t, r: 7, "weight": 0}]
    )
    assert found.reward == pytest.approx(2.9)
    assert found.info["graders"] == {"exact": 1, "half": 0.5, "lambda-2": 2, "lambda-3": 7}
    assert found.info["feedback"] == "Shorter." and found.info["details"]["half"]["words"] == 9


@pytest.mark.parametrize(("reply", "success"), [("4", True), ("5", False)])
async def test_the_first_grader_decides_success(reply, success):
    graders = [{"kind": "exact", "weight": 0.1}, lambda t, r: 5 if r == "5" else -5]
    assert recipe(graders).envs[0].is_success(await grade(graders, reply)) is success


async def test_an_outage_gives_no_reward_and_excuses_no_crash():
    with pytest.raises(EpisodeFailure, match=r"down: .*no judge") as failure:
        await grade([half, down])
    assert not isinstance(failure.value, Crash)
    with pytest.raises(Crash, match="lambda: it returned None"):
        await grade([down, lambda t, r: None])
    with pytest.raises(Crash, match="not a finite number"):
        await grade([half, lambda t, r: atoll.Grade(float("nan"))])


@pytest.mark.parametrize(
    ("grader", "told"),
    [
        ([], "at least one"),
        ([{"kind": "exact", "weight": 0}], "at least one"),
        (["exact", "exakt"], r"envs.0.grader.1.kind = 'exakt'"),
        ([{"kind": "exact", "wieght": 2}], "did you mean envs.0.grader.0.weight"),
        ([{"kind": "math", "name": "a"}, {"kind": "exact", "name": "a"}], "same name"),
        ([3], "envs.0.grader.0 must be a table"),
    ],
)
def test_a_bad_list_is_refused(grader, told):
    with pytest.raises(atoll.UserError, match=told):
        recipe(grader)


def test_a_list_in_toml_is_stored_and_loads_again(tmp_path):
    (tmp_path / "r.toml").write_text(
        'model.name = "a/b"\n[[envs]]\nkind = "answer"\ngrader = ["choice", { kind = "own.py:brief", weight = 0.2 }]'
    )
    loaded = load(tmp_path / "r.toml", {"envs.0.grader.1.weight": 0.3})
    env = loaded.envs[0]
    assert [(each.kind, each.weight) for each in env.graders] == [("choice", 1), (f"{tmp_path}/own.py:brief", 0.3)]
    assert "A) x" in env.opening(task(choices=["x", "y"], answer="A"))[0]["content"]
    (tmp_path / "again.toml").write_text(loaded.toml())
    assert load(tmp_path / "again.toml").resolved() == loaded.resolved()


MESSAGES = [{"role": "user", "content": "Q"}]


@pytest.mark.parametrize(
    ("prompt", "options", "prompts", "completions"),
    [
        ("Q", {}, ["Q"], ["4"]),
        (MESSAGES, {}, [MESSAGES], [[{"role": "assistant", "content": "4"}]]),
        ("Q", {"conversational": True}, [MESSAGES], [[{"role": "assistant", "content": "4"}]]),
    ],
)
async def test_a_trl_function_gets_a_batch_of_one(prompt, options, prompts, completions):
    seen = {}

    async def reward(prompts, completions, Answer, absent, **kwargs):
        await asyncio.sleep(0)
        seen.update(kwargs, arguments=[prompts, completions, Answer, absent])
        return [0.25]

    row = task(prompt, answer="4", level=2)
    assert await grade(atoll.from_trl(reward, **options), "4", row, sampled("4", "4")) == 0.25
    assert seen["arguments"] == [prompts, completions, ["4"], [None]]
    assert (seen["level"], seen["completion_ids"]) == ([2], [[1, 2, 3]])


async def test_none_leaves_a_trl_function_out_and_alone_gives_no_reward():
    skips = atoll.from_trl(lambda completions: [None])
    found = await grade([skips, "exact"])
    assert found.info["graders"] == {"exact": 1} and not recipe([skips, "exact"]).envs[0].is_success(found)
    for grader in (skips, [skips, skips]):
        with pytest.raises(EpisodeFailure) as failure:
            await grade(grader)
        assert not isinstance(failure.value, Crash)
    with pytest.raises(Crash, match="one reward for each completion"):
        await grade(atoll.from_trl(lambda completions: 1.0))


def test_a_trl_function_that_cannot_work_is_refused_at_the_start():
    def reward(completions, solution, **kwargs):
        return [1.0]

    for grader, told in [(reward, "give atoll.from_trl(reward)"), (atoll.from_trl(reward), "needs `solution`")]:
        loaded = recipe(grader)
        (check,) = loaded.envs[0].doctor(Context(1), [task(answer="4")])
        assert not check.ok and told in check.detail


@pytest.mark.slow
async def test_the_rewards_that_trl_ships_score_as_they_do_in_trl():
    from trl import rewards

    from atoll.core.fingerprint import fingerprint

    functions = [
        rewards.accuracy_reward,
        rewards.reasoning_accuracy_reward,
        rewards.think_format_reward,
        rewards.get_cosine_scaled_reward(10),
        rewards.get_repetition_penalty_reward(2),
        rewards.get_soft_overlong_punishment(8, 4),
    ]
    graders = [atoll.from_trl(function) for function in functions]
    hashes = [fingerprint(grader) for grader in graders]
    ids = [1, 2, 1, 2, 1, 2]
    for text, solution in [("<think>Hm.</think>\\boxed{4}", "4"), ("\\boxed{5}", "4"), ("\\boxed{4}", "no number")]:
        batch = {"completions": [[{"content": text}]], "solution": [solution], "completion_ids": [ids]}
        expected = {grader.__name__: grader.function(**batch)[0] for grader in graders}
        reply = text.rpartition(">")[2]
        found = await grade(graders, reply, task(solution=solution), sampled(text, reply, ids))
        assert found.info["graders"] == {name: score for name, score in expected.items() if score is not None}
    assert expected["accuracy_reward"] is None
    assert [fingerprint(grader) for grader in graders] == hashes
    assert fingerprint(atoll.from_trl(rewards.get_repetition_penalty_reward(3))) not in hashes

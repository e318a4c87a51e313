import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.errors import UserError
from atoll.envs.graders import gym
from tests.support.graders import grades

pytestmark = pytest.mark.slow
SUMS = "reasoning-gym:chain_sum:max_terms=2,max_digits=1"


def test_the_two_sides_share_no_question_even_where_there_are_few():
    train, held_out = gym.read(SUMS, "train"), gym.read(f"{SUMS},seed=1,size=20", "eval")
    assert len(held_out) == 20 and 100 < len(train) == len({task.prompt for task in train}) < 200
    assert not {task.prompt for task in train} & {task.prompt for task in held_out}
    assert gym.read(SUMS, "train") == train != gym.read(f"{SUMS},seed=1", "train")


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("chain_sums", "try chain_sum"),
        ("chain_sum:terms=2", "no option 'terms'; it has min_terms"),
        ("chain_sum:max_terms=0", "max_terms must be"),
        ("chain_sum:size=0", "from 1 to"),
        ("chain_sum:max_terms", "key=value"),
    ],
)
def test_bad_sources(source, told):
    with pytest.raises(UserError, match=told):
        gym.read(f"reasoning-gym:{source}", "train")


def test_its_tasks_bring_their_grader_and_need_an_answer_environment():
    words = [f"envs.0.tasks={SUMS}", "envs.0.eval_tasks=", "eval="]
    assert load("quickstart", parse_overrides([*words, "envs.0.kind=answer"])).envs[0].grader == "reasoning-gym"
    with pytest.raises(UserError, match='kind "answer"'):
        load("quickstart", parse_overrides(words)).envs[0].read(SUMS, "train")


async def test_each_generator_scores_in_its_own_way_and_never_runs_a_reply(tmp_path):
    names = ["countdown", "simple_integration", "n_queens:n=5,max_remove=4", "number_sorting", "string_insertion"]
    tasks = [gym.read(f"reasoning-gym:{name}{',' if ':' in name else ':'}size=1", "train")[0] for name in names]
    right = [(task, f"<answer>no</answer> Rather: <answer>{task.data['answer']}</answer>") for task in tasks]
    right.append((tasks[0], f"({tasks[0].data['answer']})"))
    programs = [(task, f"open('{tmp_path}/ran', 'w')") for task in tasks]
    found = await grades("reasoning-gym", right + programs, grader_timeout=60)
    assert [grade.reward for grade in found] == [1] * len(right) + [0] * len(programs)
    assert found[0].info == dict.fromkeys(("expected", "found"), tasks[0].data["answer"])
    assert all(grade.info["feedback"] for grade in found[len(right) :]) and not list(tmp_path.iterdir())


PIECES = ["x", "sin", "1", "2.5", "(", ")", "[", "]", "'Q'", ",", "+", " ", "\n", "."]


@given(st.lists(st.sampled_from(PIECES)), st.sampled_from(["exec(", "x.y", "S('a')", "entry['a']", "_("]), st.data())
def test_no_call_attribute_or_lookup_is_inert(pieces, danger, data):
    pieces.insert(data.draw(st.integers(0, len(pieces))), f" {danger} ")
    assert not gym.is_safe_to_evaluate("".join(pieces))

"""Ways to divide the learner that are refused from the recipe and the model's configuration alone."""

import pytest

from atoll.core.errors import UserError


@pytest.mark.parametrize(
    ("arch", "words", "message"),
    [
        ("llama", "learner.expert_parallel=2", "is not a mixture of experts"),
        ("qwen3_moe", "learner.expert_parallel=8", "must divide the model's 4 experts"),
        ("qwen3_moe", "learner.pipeline_parallel=4", "more than the model's 2 layers"),
        ("llama", "learner.pipeline_parallel=2 algorithm.name=ppo algorithm.critic.layers=1", "critic.layers = 1"),
    ],
)
def test_a_layout_that_the_model_does_not_allow_is_refused(project, models, arch, words, message):
    with pytest.raises(UserError, match=message):
        project.train(f"model.name={models(arch)}", "cluster.learner_ranks=8", *words.split())


def test_a_pipeline_is_refused_for_a_model_that_sees(project, seers):
    with pytest.raises(UserError, match="the model takes images"):
        project.train(f"model.name={seers()}", "cluster.learner_ranks=2", "learner.pipeline_parallel=2")


def test_a_teacher_is_checked_too(project, models):
    words = f"model.name={models('qwen3_5')} algorithm.name=distill algorithm.teacher={models()}"
    words += " algorithm.on_policy=true"
    with pytest.raises(UserError, match="more than the teacher's 2 layers"):
        project.train(*words.split(), "cluster.learner_ranks=3", "learner.pipeline_parallel=3")

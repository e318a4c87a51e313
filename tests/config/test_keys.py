"""A key, changed from its default, changes something that can be seen."""

import re

import pytest

from atoll.config.tables import all_keys

SAO = "algorithm.name=sao algorithm.critic.warmup_steps=0"
COMPACTING = "agent.compaction={prompt='Sum.'} sampling.context=210 agent.max_turns=8"
# What is set on both sides, and the changes to try under it.
CHANGES = {
    "": """steps=3 seed=1 model.precision=bf16 sampling.temperature=0.5 sampling.max_tokens=3 sampling.episode_tokens=5
        sampling.context=32 agent.max_turns=1 algorithm.lr_half_life=1 model.frozen_share=0.5
        agent.show_context=true agent.context_warning=99999 algorithm.name=sao
        algorithm.tasks_per_step=3 algorithm.group_size=3 algorithm.lr=0.1 algorithm.max_grad_norm=1e-9
        algorithm.lr_warmup=3 algorithm.divide_by_std=true algorithm.drop_equal_groups=true
        learner.micro_batch_tokens=20 checkpoint.every=1 algorithm.kl=0.5 eval.every=1
        algorithm.entropy=0.5 algorithm.epochs=2 algorithm.mini_batches=2
        algorithm.weight_decay=0.5 algorithm.adam_betas=[0.5,0.5] algorithm.adam_epsilon=0.1
        eval.samples=2 eval.temperature=0 eval.top_p=0.5 eval.top_k=2 eval.max_tokens=2 eval.episode_tokens=5""",
    "steps=4": "algorithm.curriculum=true algorithm.cap_truncated=true",
    "checkpoint.every=1": "checkpoint.keep=1",
    "eval.every=1": "checkpoint.best=false",
    SAO: """algorithm.name=ppo algorithm.gae_lambda=0.1 algorithm.gamma=0.5 algorithm.critic.lr=0.1
        algorithm.critic.head_lr=0.1 algorithm.critic.head=hl_gauss algorithm.critic.train_attention=true
        algorithm.critic.layers=1 algorithm.critic.updates=1 algorithm.critic.warmup_steps=1
        algorithm.critic.sees_logprobs=true algorithm.critic.weight_decay=10
        algorithm.critic.adam_betas=[0.5,0.5] algorithm.critic.adam_epsilon=0.1""",
    f"{SAO} algorithm.critic.head=hl_gauss": "algorithm.critic.reward_range=[0,2]",
    COMPACTING: """algorithm.train_summaries=false agent.compaction.limit=1 agent.compaction.keep_turns=0
        agent.compaction.max_tokens=3 agent.compaction.prompt=Why?""",
}
# These need a race, a measure of memory, or files. They are set in the tests of their own parts.
ELSEWHERE = re.compile(
    r"out|max_lag|concurrency|repeatable|model\.(name|device)|sampling\.(cache_mb|routing_replay)"
    r"|learner\.gradient_checkpointing"
    r"|algorithm\.(credit|loss|bounds|critic\.pretrained)|agent\.(kind|timeout|tools)|(chat|gateway|envs)\..*"
    r"|algorithm\.(lr_decay.*|length_margin|beta|label_smoothing|ipo|teacher.*|on_policy|divergence|top_k)"
    r"|algorithm\.(temperature|cross_entropy)"
    r"|algorithm\.(group_hook|child_weight|replay.*)|agent\.delegation\..*"
    r"|publish_every|secrets|model\.(allowed_)?attention|learner\.(offload_.*|.*_parallel)"
    r"|(track|hosted|hints|taste|lora|vision|sampler|eval\.sampler|cluster|cloud|storage|tinker|islands)(\..*)?"
)


def seen(project, name, words):
    out = project.folder / name
    project.train("repeatable=true", "checkpoint.every=100", f"out={out}", *words)
    steps = [(step.get("loss"), step.get("computed_tokens")) for step in project.events("step", out)]
    return project.episodes(out), steps, project.state(out), len(list(out.glob("checkpoints/*")))


@pytest.mark.slow
@pytest.mark.parametrize("common", CHANGES)
def test_each_key_has_an_effect(project, common):
    project.tasks([{"observation": "so " * 8}] * 3 + [{"reward": 1}])
    project.hold_out(2)
    usual = seen(project, "usual", common.split())
    assert seen(project, "again", common.split()) == usual
    changes = CHANGES[common].split()
    assert [word for n, word in enumerate(changes) if seen(project, str(n), [*common.split(), word]) == usual] == []


def test_no_key_is_left_out():
    keys = {key for key, when in all_keys() if not key.startswith("agent.") or "builtin" in when}
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    tried = {word.split("=")[0] for changes in CHANGES.values() for word in changes.split()}
    assert {key for key in leaves - tried if not ELSEWHERE.fullmatch(key)} == set()

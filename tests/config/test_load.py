import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll import recipes
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.config.tables import all_keys
from atoll.core.errors import UserError

ROOT = Path(__file__).parents[2]
TEXT = '# café\nout = "mine"\n[model]\nname = "a/b"\n[[envs]]\nkind = "shell"\ntasks = "t.jsonl"\nsystem = """a\nb"""\n'


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("algorithm.lrr=1", "unknown key algorithm.lrr; did you mean algorithm.lr"),
        ("sampling.lr=1", "sampling.lr is misplaced; did you mean algorithm.lr"),
        ("algoritm.lr=1", "did you mean algorithm"),
        ("algorithm.critic.lr=1", 'no effect here: it needs name = "ppo" or name = "sao"'),
        ("algorithm.name=grop", "did you mean grpo"),
        ("algorithm.train_summaries=false", "no effect without"),
        ("gateway.workers=2", "no effect"),
        ("envs.0.eval_tasks= envs.0.hold_out=0", "eval.samples has no effect"),
        ("envs.0.grader=exact", 'it needs kind = "answer"'),
        ("envs.3.tasks=x", "a list of 1"),
        ("steps=-1", "steps = -1"),
        ("steps=true", "cannot be true or false"),
        ("steps=many", "steps = 'many'"),
        ("algorithm.lr=nan", "finite"),
        ("model=x", "model must be a table"),
        ("steps.x=1", "steps is a value"),
        ("steps", "write key=value"),
        ("repeatable=true max_lag=1", "repeatable needs"),
        ("algorithm.name=sao algorithm.bounds=[0.2,0.3]", "either side of 1"),
        ("learner.tensor_parallel=2", "learner_ranks = 1 is no multiple"),
        ("cluster.learner_ranks=6 learner.tensor_parallel=2 learner.context_parallel=2", "no multiple"),
        ("cluster.learner_ranks=4 learner.expert_parallel=4 learner.pipeline_parallel=2", "pipeline_parallel = 8"),
        ("cluster.learner_ranks=2 learner.tensor_parallel=2 learner.pipeline_parallel=2", "pipeline_parallel = 4"),
        ("publish_every=3 max_lag=1", "needs max_lag = 2"),
        ("secrets=['KEY']", "no effect without"),
        ("model.device=cpu learner.offload_optimizer=true", "no effect"),
        ("islands.count=3 islands.quorum=2 repeatable=true", "timing"),
        ("islands.count=2 sampler={kind='vllm',urls=['http://h:1'],folder='f'}", "cannot share"),
        ("sampler.replicas=2", r"need \[cluster\]"),
        ("repeatable=true cluster={}", "in one process"),
        ("sampler.kind=vllm sampler.shares_gpu=true max_lag=1", "take turns"),
        ("sampler.kind=vllm sampler.shares_gpu=true sampler.replicas=2", "at most the learner's 1"),
        ("sampler.kind=vllm sampler.transfer=collective lora={}", "through files"),
        ("sampler.kind=sglang sampling.cache_mb=9", "without an embedded sampler"),
    ],
)
def test_a_mistake_is_named(words, told):
    with pytest.raises(UserError, match=told):
        load("quickstart", parse_overrides(words.split()))


def test_paths_start_at_the_recipe_or_for_an_override_at_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/r.toml").write_text(TEXT)
    monkeypatch.chdir(tmp_path)
    recipe = load("sub/r.toml", parse_overrides(["envs.0.eval_tasks=2024", "algorithm.lr=1e-5"]))
    assert (recipe.out, recipe.envs[0].tasks) == (f"{tmp_path}/sub/mine", f"{tmp_path}/sub/t.jsonl")
    assert (recipe.envs[0].eval_tasks, recipe.algorithm.lr) == (f"{tmp_path}/2024", 1e-5)
    assert load("quickstart").out == f"{tmp_path}/runs/quickstart"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_recipe_loads_as_people_save_it(tmp_path, encoding):
    (tmp_path / "clean.toml").write_text(TEXT, "utf-8")
    (tmp_path / "saved.toml").write_text(TEXT, encoding, newline="\r\n")
    assert load(tmp_path / "saved.toml") == load(tmp_path / "clean.toml")


@pytest.mark.parametrize(
    ("data", "told"),
    [(b"a = 1\nb = ", "not valid TOML"), (b"\n# caf\xe9", "line 2"), (b"#" * 2**21, "1 MB"), (b"", "model is missing")],
    ids=["syntax", "encoding", "size", "empty"],
)
def test_a_broken_file(tmp_path, data, told):
    (tmp_path / "r.toml").write_bytes(data)
    with pytest.raises(UserError, match=told):
        load(tmp_path / "r.toml")


@pytest.mark.parametrize("name", recipes.names())
def test_a_resolved_recipe_loads_as_itself_from_elsewhere(tmp_path, name):
    (tmp_path / "resolved.toml").write_text(load(name).toml())
    assert load(tmp_path / "resolved.toml").resolved() == load(name).resolved()


@given(
    st.sampled_from(sorted({key for key, _ in all_keys()})),
    st.sampled_from(["", "0", "-1", "1e999", "true", "[]", "[[1]]", "{}", "{a=1}", "1979-05-27", "x:y"]) | st.text(),
)
def test_any_override_loads_or_is_a_user_error(key, value):
    try:
        recipe = load("sao", parse_overrides([f"{key}={value}"]))
    except UserError as error:
        causes = key.split(".")[0].removesuffix("s"), "no effect", "needs", "have a variable's name"
        assert any(cause in str(error) for cause in causes)
    else:
        assert recipe.toml()


def test_the_page_of_keys_is_up_to_date():
    written = subprocess.run([sys.executable, ROOT / "scripts/keys.py"], capture_output=True, check=True).stdout
    assert written == (ROOT / "docs/keys.md").read_bytes(), "run: make docs"


@pytest.mark.parametrize(
    ("words", "left_out"),
    [
        ("seed=1", set()),
        ("algorithm.group_size=1", {"replay", "replay_temperature"}),
        ("algorithm.replay=", {"replay", "replay_temperature"}),
        ("algorithm.lr_half_life=4", {"lr_decay", "lr_decay_updates"}),
        ("algorithm.lr_decay=", {"lr_decay", "lr_decay_updates"}),
        ("algorithm.replay=0", {"replay_temperature"}),
        ("tinker={} lora={}", {"frozen_share", "replay_temperature"}),
        ("envs.0.kind=answer envs.0.grader=exact algorithm.replay_temperature=3", {"command_timeout"}),
    ],
)
def test_the_quickstart_does_without_only_the_settings_that_an_override_rules_out(words, left_out):
    recipe = load("quickstart", parse_overrides(words.split()))
    kept = recipe.model.model_fields_set | recipe.algorithm.model_fields_set | recipe.envs[0].model_fields_set
    assert {key.rsplit(".", 1)[1] for key in recipes.OPTIONAL_KEYS["quickstart"]} - kept == left_out


@pytest.mark.parametrize(("word", "told"), [("envs.0.taskz=3", "taskz"), ("algorithm.mini_batches=7", "mini_batches")])
def test_leaving_settings_out_does_not_hide_the_users_own_mistake(word, told):
    with pytest.raises(UserError, match=told):
        load("quickstart", parse_overrides(["algorithm.replay_temperature=3", word]))


def test_the_quickstart_still_learns_when_it_is_given_more_steps():
    assert load("quickstart").algorithm.schedule(1000) == pytest.approx(0.1)


def test_such_a_setting_is_still_an_error_in_an_override_or_in_the_users_own_copy(tmp_path):
    copy = tmp_path / "quickstart.toml"
    copy.write_text(recipes.path("quickstart").read_text())
    for source, overrides in ((copy, {}), ("quickstart", {"algorithm.replay": 8})):
        with pytest.raises(UserError, match="replay has no effect with groups of 1"):
            load(source, {"algorithm.group_size": 1, **overrides})

"""The real harnesses: each solves a task through requests that extend one another, and each example trains."""

import os
import shutil

import pytest

import atoll
from atoll.store.folder import RunFolder
from tests.support import containers
from tests.support.harnesses import ENVIRONMENTS, RAN, SOLUTIONS, Extension, play, recipe_of, solve
from tests.support.models import tiny_model
from tests.support.outside import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Overrides for a tiny random model."""
    return {"model.name": str(tiny_model(tmp_path_factory.mktemp("model"))), "sampling.context": 8192}


@pytest.mark.parametrize("name", SOLUTIONS)
async def test_it_solves_a_task_and_each_request_extends_the_one_before(name, tmp_path, monkeypatch):
    episode, requests = await solve(name, tmp_path, monkeypatch)
    assert (episode.reward, episode.detail, len(episode.turns)) == (1, None, len(SOLUTIONS[name]))
    assert ("50 red bolts are in stock" if name == "verifiers" else RAN) in requests[-1]
    extension = Extension.of(episode)
    assert extension.kept >= 0.9 and extension.reused >= 0.9


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_the_example_trains_for_a_step_and_leaves_no_container(name, small, tmp_path, monkeypatch):
    recipe = recipe_of(name, tmp_path, monkeypatch)
    engine = None if name == "verifiers" else os.environ["DOCKER_HOST"]
    before = engine and containers.containers(engine)
    step = {"out": str(tmp_path / "run"), "steps": 1, "algorithm.tasks_per_step": 1, "algorithm.group_size": 2}
    # A random model earns nothing, so the gradient is the entropy's. Its episodes run into the limit on tokens.
    step |= {"algorithm.entropy": 0.01, "sampling.max_tokens": 8, "sampling.episode_tokens": 8}
    no_evaluation = {"envs.0.eval_tasks": None, "eval": None} if name == "verifiers" else {}
    report = atoll.train(recipe, small | step | no_evaluation)
    episodes = list(RunFolder.open(tmp_path / "run").episodes())
    assert [(episode.status, episode.reward, episode.detail) for episode in episodes] == [("ok", 0, None)] * 2
    assert report.policy_changed and all(episode.turns and episode.info for episode in episodes)
    assert not engine or containers.containers(engine) == before


async def test_verifiers_scores_an_episode_that_the_gateway_stopped(small, tmp_path, monkeypatch):
    reply = SOLUTIONS["verifiers"][-1] + SOLUTIONS["verifiers"][0]
    limits = {"sampling.max_tokens": 400, "sampling.episode_tokens": len(reply) + 1}
    episode, _ = await play(recipe_of("verifiers", tmp_path, monkeypatch), [reply], small | limits)
    assert (episode.reward, episode.stop, episode.detail) == (1, "tokens", None)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('runtime = { type = "subprocess" }', "", "prime is not local"), ('"null"', '"bash"', "needs docker or podman")],
)
async def test_verifiers_is_kept_from_its_hosted_runtime_and_from_running_commands_on_the_host(
    old, new, cause, small, tmp_path, monkeypatch
):
    recipe = recipe_of("verifiers", tmp_path, monkeypatch)
    settings = shutil.copy(recipe.with_name("environment.toml"), tmp_path)
    (tmp_path / "environment.toml").write_text((tmp_path / "environment.toml").read_text().replace(old, new))
    command = [str(ROOT / ".tools/verifiers/bin/python"), "harness.py", settings]
    episode, requests = await play(recipe, [], small | {"agent.command": command})
    assert (episode.failure, requests) == ("agent", []) and cause in episode.detail


async def test_a_container_that_does_not_start_is_an_outage(small, tmp_path, monkeypatch):
    recipe = recipe_of("mini-swe-agent", tmp_path, monkeypatch)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    episode, _ = await play(recipe, [], small)
    assert (episode.failure, episode.reward) == ("agent", None) and "status 75" in episode.detail

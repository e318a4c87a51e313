"""Harbor episodes in real containers: what counts as a reward, and what as a failure."""

import asyncio
import json
import os
import subprocess
from dataclasses import replace

import pytest

import atoll
from atoll.core.errors import EpisodeFailure, RunError, UserError
from atoll.core.evidence import verify
from atoll.core.sandbox import Needs
from atoll.envs.base import Context
from atoll.envs.harbor import HarborSettings
from atoll.sandbox.images import Images
from atoll.store.folder import RunFolder
from tests.support import containers as support
from tests.support.containers import OUTSIDE, PASS_IF_DONE, REPOSITORY, TOOLS, containers, write_task
from tests.support.harbor import EPISODE, KEY, REWARD, play
from tests.support.outside import use_codex

either, podman, dockerd = support.either, support.podman, support.dockerd
pytestmark = pytest.mark.slow


async def test_verifiers_that_write_one_write_zero_and_die(either, tmp_path):
    tests = [f"echo fine; echo 1 >{REWARD}.txt; exit 5", f"echo 0 >{REWARD}.txt", "kill -9 $$"]
    episodes = (play(write_task(tmp_path / str(index), test)) for index, test in enumerate(tests))
    (_, one), (_, zero), died = await asyncio.gather(*episodes, return_exceptions=True)
    assert (one.reward, zero.reward, died.kind) == (1, 0, "grader")
    assert "no reward file" in died.detail
    evidence = one.info["evidence"]
    assert (evidence["exit_code"], evidence["output"]) == (5, "fine\n")
    assert evidence["task_hash"] == HarborSettings().read(str(tmp_path / "0"), "eval")[0].data["hash"]
    verify(replace(EPISODE, reward=1, info=json.loads(json.dumps(one.info))), KEY)
    with pytest.raises(ValueError, match="evidence has 0"):
        verify(replace(EPISODE, reward=1, info=zero.info), KEY)


@pytest.mark.parametrize(
    ("test", "cause"), [(f"echo nan >{REWARD}.txt", "no single finite"), (f"echo 1 >{REWARD}.txt; sleep 60", "1.5 s")]
)
async def test_a_broken_verifier_fails_the_episode(dockerd, tmp_path, test, cause):
    with pytest.raises(EpisodeFailure, match=f"grader: .*{cause}"):
        await play(write_task(tmp_path, test, verifier={"timeout_sec": 1.5}))


async def test_the_agent_sees_no_tests_solution_or_key(dockerd, tmp_path):
    test = f'echo \'{{"reward": 0.25, "style": 1}}\' >{REWARD}.json; echo 1 >{REWARD}.txt; echo $MODE $(whoami)'
    write_task(tmp_path, test, {"environment/start.txt": "given"}, verifier={"env": {"MODE": "m"}, "user": "nobody"})
    seen, grade = await play(tmp_path, "ls -d /tests /solution 2>&-; env | grep -e secret -e MODE; cat start.txt")
    assert (seen, grade.reward, grade.info["evidence"]["output"]) == ("given", 0.25, "m nobody\n")


@pytest.mark.parametrize("file", [f"{REWARD}.txt", "$L/verifier/reward.txt"])
async def test_the_tests_meet_their_own_files_their_own_text_and_the_agents_server(either, tmp_path, file):
    checks = (
        "kill -0 $(</app/pid) && grep -qx /logs/verifier/out /app/conf && [ -L /tests/link -a -d /tests/link/empty ]"
    )
    write_task(tmp_path, f"L=/logs; mkdir -p /logs/verifier; {checks}; echo $(($? == 0)) >{file}")
    (tmp_path / "tests/real/empty").mkdir(parents=True)
    (tmp_path / "tests/link").symlink_to("real")
    _, grade = await play(tmp_path, "echo /logs/verifier/out >conf; sleep 99 & echo $! >pid")
    assert (grade.reward, list(grade.info)) == (1, ["evidence"])


async def test_a_task_edited_during_the_run_stops_it(dockerd, tmp_path):
    (task,) = HarborSettings().read(str(write_task(tmp_path)), "eval")
    async with HarborSettings().start(Context(1, key=KEY)) as environment, environment.open(task) as session:
        (tmp_path / "task.toml").touch()
        assert (await session.grade("", EPISODE)).reward == 0
        write_task(tmp_path, f"echo 1 >{REWARD}.txt")
        with pytest.raises(RunError, match="changed during the run"):
            await session.grade("", EPISODE)


@pytest.mark.parametrize("recipe", ["terminal-bench", "codex"])
def test_the_packaged_recipes_train_and_keep_evidence(podman, tmp_path, monkeypatch, models, recipe):
    use_codex(monkeypatch)
    before, task = containers(podman), write_task(tmp_path / "task", f"echo 0.$RANDOM >{REWARD}.txt")
    small = {"steps": 1, "algorithm.tasks_per_step": 1, "algorithm.group_size": 2, "sampling.max_tokens": 8}
    places = {"out": tmp_path / "run", "model.name": models(), "envs.0.tasks": task}
    assert atoll.train(recipe, small | places | {"agent.max_turns": 2, "algorithm.lr": 1e-3}).policy_changed
    folder = RunFolder.open(tmp_path / "run")
    assert [episode.reward == episode.info["evidence"]["reward"] for episode in folder.episodes()] == [True, True]
    assert containers(podman) == before
    (folder.path / "evidence.key").write_text("another")
    with pytest.raises(UserError, match="signed with another key"):
        list(folder.episodes())


@pytest.mark.parametrize("damage", ["rm /usr/bin/bash", "rm -rf --no-preserve-root /", "echo 'sleep 60' >app.sh"])
async def test_breaking_a_working_verifier_scores_zero(either, tmp_path, damage):
    write_task(tmp_path, f"bash /app/app.sh; {PASS_IF_DONE}", verifier={"timeout_sec": 2})
    before = containers(either)
    _, grade = await play(tmp_path, f"touch done; {damage}")
    assert grade.reward == 0 and "untouched" in grade.info["broke_verifier"]
    verify(replace(EPISODE, reward=0, info=grade.info), KEY)
    assert containers(either) == before


@pytest.mark.parametrize(
    ("mode", "inside", "keys", "agent", "verifier"),
    [
        ("public", False, {}, True, True),
        ("public", True, {}, False, True),
        ("public", True, {"agent_network": True}, True, True),
        ("public", False, {"agent_network": False}, False, True),
        ("no-network", False, {"agent_network": True}, False, False),
    ],
)
async def test_who_gets_a_network(dockerd, tmp_path, mode, inside, keys, agent, verifier):
    write_task(tmp_path, f"cat <{OUTSIDE}; echo $(($? == 0)) >{REWARD}.txt", environment={"network_mode": mode})
    seen, grade = await play(tmp_path, f"cat <{OUTSIDE}", Needs(processes=inside), **keys)
    assert (seen == "outside", grade.reward == 1) == (agent, verifier)


async def test_time_limits_and_an_exception(dockerd, tmp_path):
    settings, before = HarborSettings(command_timeout=0.5), containers(dockerd)
    (task,) = settings.read(str(write_task(tmp_path, agent={"timeout_sec": 77})), "eval")
    async with settings.start(Context(1, key=KEY)) as environment:
        with pytest.raises(ZeroDivisionError):
            async with environment.open(task) as session:
                assert session.timeout == 77
                assert (await session.act("```bash\nsleep 60\n```")).text.startswith("(still running after 0.5 s")
                raise ZeroDivisionError
        assert containers(dockerd) == before


async def test_an_unhealthy_task_is_a_failure(dockerd, tmp_path):
    write_task(tmp_path, environment={"healthcheck": {"command": "echo down; false", "interval_sec": 0.1}})
    with pytest.raises(EpisodeFailure, match=r"environment: .*down"):
        await play(tmp_path)


async def test_doctor_says_what_to_lower(either, tmp_path):
    settings = HarborSettings()
    tasks = settings.read(str(write_task(tmp_path, environment={"cpus": 1, "storage_mb": 100})), "eval")
    assert all(check.ok for check in settings.doctor(Context(1), tasks))
    checks = {check.name: check for check in settings.doctor(Context(10**7), tasks)}
    assert [name for name, check in checks.items() if not check.ok] == ["CPU", "memory", "disk"]
    assert checks["CPU"].detail.endswith(f"lower `concurrency` to {len(os.sched_getaffinity(0))}")
    assert checks["images"].detail.startswith("1 ready, 0 to build")


def test_doctor_warns_of_builds_that_podman_would_kill(podman, tmp_path, monkeypatch):
    def images():
        return next(check.detail for check in settings.doctor(Context(1), tasks) if check.name == "images")

    files = {"environment/Dockerfile": f"FROM {support.BASE}\n# {tmp_path}"}
    settings = HarborSettings()
    tasks = settings.read(str(write_task(tmp_path / "task", files=files, environment={"docker_image": None})), "eval")
    monkeypatch.setattr(Images, "kills_builds", True)
    assert images() == "0 ready, 1 to build or pull, 0 from compose files"
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/podman").symlink_to("/bin/false")  # as one that is only a client
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    assert "use Podman 4.6 or later" in images()


def test_hosted_sandboxes_in_harbors_environment(dockerd):
    command = [TOOLS / "harbor/bin/python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/sandbox/hosted.py"]
    env = os.environ | {"PYTHONPATH": "src", "ATOLL_TEST_ENGINE": dockerd, "DOCKER_BUILDKIT": "0"}
    subprocess.run([*support.ISOLATED[:2], *command], cwd=REPOSITORY, env=env, check=True)


@pytest.mark.parametrize(("system", "roles"), [(None, "suau"), ("Be brief.", "suau"), ("", "uau")])
async def test_the_recipes_system_prompt_and_examples_come_before_the_instruction(dockerd, tmp_path, system, roles):
    settings = HarborSettings(system=system, examples=[("List it.", "ls")])
    (task,) = settings.read(str(write_task(tmp_path)), "eval")
    async with settings.start(Context(1, key=KEY)) as environment, environment.open(task) as session:
        assert "".join(message["role"][0] for message in session.messages) == roles
        *_, request, reply, instruction = (message["content"] for message in session.messages)
        assert (request, reply, instruction.strip()) == ("List it.", "ls", "Make /app/done.")
        assert (system if system is not None else "Linux terminal") in session.messages[0]["content"]

import os
import signal
import subprocess
import sys
import time

import pytest
from transformers import AutoModelForCausalLM

from atoll.model.weights import content_hash
from tests.support.cluster import ADDRESS, HEAD, OTHER, namespace

pytestmark = pytest.mark.slow

# The steps are held at gates, so that each kill comes while episodes are under way.
ENVIRONMENT = """
import asyncio, os, pathlib, sys
from contextlib import asynccontextmanager

import atoll
from neighbour import share


class Session(atoll.Session):
    def __init__(self, task):
        self.messages = task.messages()

    async def grade(self, reply, episode):
        assert "torch" not in sys.modules and (pathlib.Path(__file__).parent / "data/note").read_text() == "hi"
        while pathlib.Path.home().joinpath(f"hold-{int(episode.group.split('-')[1]) // 2 + 1}").exists():
            pathlib.Path.home().joinpath(f"held-{os.getpid()}").touch()
            await asyncio.sleep(0.05)
        if episode.id == "train-00000000.0":
            raise PermissionError("refused the key " + os.environ["JUDGE_KEY"])
        return share(episode)


class Environment:
    @asynccontextmanager
    async def open(self, task):
        yield Session(task)


async def answer(policy, session):
    await policy.chat(session.messages)


class Agent:
    async def __call__(self, policy, session):
        await answer(policy, session)
        await policy.delegate(answer, session, "a part")
"""
NEIGHBOUR = "def share(episode):\n    return sum(token < 130 for token in episode.turns[0].completion_ids) / 4\n"


def start(space, project, *words):
    command = space.command(sys.executable, "-m", "atoll", "train", project.path, *words)
    env = space.env | {"JUDGE_KEY": "hunter2-hunter2"}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_two_nodes_with_no_shared_disk_survive_the_death_of_each_part(project, models):
    (project.folder / "data").mkdir()
    for name, text in {"env.py": ENVIRONMENT, "neighbour.py": NEIGHBOUR, "data/note": "hi"}.items():
        (project.folder / name).write_text(text)
    code = f"envs.0.kind={project.folder}/env.py:Environment agent.kind={project.folder}/env.py:Agent"
    words = f"""{code} agent.delegation={{}} steps=6 checkpoint.every=3 secrets=['JUDGE_KEY']
        cluster.address={ADDRESS} cluster.learner_ranks=2 cluster.rollout_workers=2 sampler.replicas=2
        cluster.files=['{project.folder}/data']"""
    with namespace() as space:
        space.start_nodes(hidden=[project.folder, models()])
        for step in (2, 3, 5):
            (space.home / f"hold-{step}").touch()
        process = start(space, project, *words.split())

        def kill_during(step, victim):
            project.wait_for(process, "step", step - 1)
            for stale in space.home.glob("held-*"):
                stale.unlink()
            while len(list(space.home.glob("held-*"))) < 2:
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.05)
            os.kill(victim()["pid"], signal.SIGKILL)

        def placed(part):
            return [event for event in project.events("placed") if event["part"] == part]

        kill_during(2, lambda: placed("worker")[0])
        (space.home / "hold-2").unlink()
        kill_during(3, lambda: placed("sampler")[0])
        while [event["step"] for event in project.events("publish")].count(2) < 2:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        (space.home / "hold-3").unlink()
        kill_during(5, lambda: project.events("start")[0]["ranks"][1])
        (space.home / "hold-5").unlink()
        output, _ = process.communicate()
        assert process.returncode == 0, output

    first, second = project.events("start")
    assert [rank["host"] for rank in first["ranks"]] == [HEAD, OTHER] and second["resumed"] == 3
    assert {event["host"] for event in project.events("placed")} == {HEAD, OTHER}
    assert [event["part"] for event in project.events("replaced")] == ["worker", "sampler"]
    steps = project.events("step")
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5, 6]
    assert steps[-1]["account"] == {"drawn": 12, "trained": 12, "filtered": 0, "failed": 0, "stale": 0, "pending": 0}
    assert max(step["gap"]["0"]["max"] for step in steps) < 1e-4
    episodes = project.episodes()
    assert len({episode.id for episode in episodes}) == len(episodes) == 2 * sum(e.depth for e in episodes) == 96
    assert [e.detail for e in episodes if e.crash] == ["PermissionError: refused the key $JUDGE_KEY"]
    assert not any(b"hunter2" in data for data in project.snapshot().values())
    exported = dict(AutoModelForCausalLM.from_pretrained(project.out / "model").named_parameters())
    last = project.events("publish")[-1]
    assert (last["acknowledged"], last["replicas"]) == (content_hash(exported), 2)

    # What two ranks on two nodes saved, one process goes on from.
    project.train("steps=6", "agent.delegation={}", *code.split())
    assert project.events("publish")[-1]["hash"] == last["hash"]


def test_a_local_cluster_trains_as_one_process_does_and_leaves_nothing(project):
    words = ["algorithm.name=sao", "algorithm.critic.warmup_steps=0", "algorithm.kl=0.1"]
    project.hold_out(2)
    with namespace() as space:
        process = start(space, project, *words, "cluster={}")
        output, _ = process.communicate()
        assert process.returncode == 0, output
        while space.processes():
            time.sleep(0.1)
    project.train(*words, f"out={project.folder / 'alone'}")
    ours, alone = ([step["loss"] for step in project.events("step", out)] for out in (None, project.folder / "alone"))
    assert ours == pytest.approx(alone, abs=1e-4) and len(project.events("eval")) == 2

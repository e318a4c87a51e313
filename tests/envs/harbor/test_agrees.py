"""Harbor itself and atoll give an honest agent the same verdict."""

import json
import os
import shutil
import subprocess

import pytest

from atoll.envs.base import Context
from atoll.envs.harbor import HarborSettings
from tests.support import containers as support
from tests.support.containers import BASE, EXAMPLES, TOOLS, write_task
from tests.support.harbor import EPISODE, KEY, PAY_IF_OK, REWARD, solution

podman = support.podman
pytestmark = pytest.mark.slow

DOCKERFILE = f"FROM {BASE}\nWORKDIR /app\n"
SERVER = (
    "perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 7000, Listen => 5); while ($c = $s->accept) "
    "{ print $c qq(up); close $c }' >/dev/null 2>&1 &"
)


def task(folder, test, commands, dockerfile="", files=(), **tables):
    files = {"environment/Dockerfile": DOCKERFILE + dockerfile} | solution(commands) | dict(files)
    return write_task(folder, test, files, environment={"docker_image": None, "memory_mb": None}, **tables)


def write_known_differences(folder):
    """A task for each way in which the two could differ."""
    rewards = f"""[ -e /app/done ]; echo "{{\\"right\\": $(($? == 0)), \\"style\\": 0.5}}" >{REWARD}.json"""
    task(folder / "several-rewards", rewards, "touch done")
    # The tests name the reward's folder in two ways, and ask the server both before and after they write there.
    ask = '[ "$(cat </dev/tcp/127.0.0.1/7000)" = up ]'
    test = f"cd /logs; echo 0 >verifier/reward.txt; {ask} && kill -0 $(</app/pid) && {ask}; {PAY_IF_OK}"
    task(folder / "server", test, f"echo 0 >{REWARD}.txt; {SERVER} echo $! >pid; sleep 0.5")
    test = f"[ -e /tests/image -a -e /tests/agent.txt -a -e /logs/verifier/notes ] && . /tests/agent.sh; {PAY_IF_OK}"
    work = "touch /tests/agent.txt /logs/verifier/notes; echo true >/tests/agent.sh"
    task(folder / "files-beside-the-tests", test, work, "RUN mkdir /tests && touch /tests/image")
    quota = "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us >/app/quota"
    test = f"grep -qe max -e -1 /app/quota && [ -e /app/done ]; {PAY_IF_OK}"
    task(folder / "no-limits", test, f"{quota}; perl -e 'vec($x, 2.2e9, 8) = 1' && touch done")
    for name, least in (("steps", {}), ("steps-that-stop", {"min_reward": 0.75})):
        files = {
            "tests/shared.sh": f"pay() {{ echo $1 >{REWARD}.txt; }}",
            "steps/one/instruction.md": "One.",
            "steps/one/tests/test.sh": "#!/bin/bash\n. /tests/shared.sh; [ -e /app/done ] && pay 0.5 || pay 0",
            "steps/two/instruction.md": "Two.",
            "steps/two/workdir/setup.sh": "echo $((6 * 7)) >given",
            "steps/two/solution/solve.sh": "#!/bin/bash\ncp given answer",
        }
        steps = [{"name": "one"} | least, {"name": "two", "verifier": {"env": {"WANTED": "42"}}}]
        task(folder / name, f'[ "$(cat /app/answer)" = $WANTED ]; {PAY_IF_OK}', "touch done", files=files, steps=steps)


def harbors(tasks, out, agent):
    # Harbor would delete each trial's image, and with it cached layers that the next trial's build is using.
    options = ["--agent", agent, "--env", "docker", "--n-concurrent", "1", "--no-delete"]
    command = [TOOLS / "harbor/bin/harbor", "run", "-p", tasks, "-o", out, *options]
    env = os.environ | {"HOME": str(out), "DOCKER_BUILDKIT": "0"}
    subprocess.run([*support.ISOLATED[:2], *command], env=env, check=True)
    trials = [json.loads(path.read_text()) for path in out.glob("*/*/result.json")]
    return {each["task_name"]: each["exception_info"] or each["verifier_result"]["rewards"] for each in trials}


async def ours(tasks, agent):
    settings, verdicts = HarborSettings(), {}
    async with settings.start(Context(1, key=KEY)) as environment:
        for each in settings.read(str(tasks), "eval"):
            async with environment.open(each) as session:
                while agent == "oracle" and await session.solve() and await session.next_step():
                    pass
                grade = await session.grade("", EPISODE)
            verdicts[each.id] = grade.info.get("rewards", {"reward": grade.reward})
    return verdicts


@pytest.mark.parametrize("agent", ["oracle", "nop"])
async def test_harbor_gives_the_same_verdicts(podman, tmp_path, agent):
    tasks = tmp_path / "tasks"
    write_known_differences(tasks)
    verdicts = await ours(tasks, agent)
    solved = agent == "oracle"
    assert verdicts == {
        "several-rewards": {"right": solved, "style": 0.5},
        "server": {"reward": solved},
        "files-beside-the-tests": {"reward": solved},
        "no-limits": {"reward": solved},
        "steps": {"reward": 0.75 * solved},
        "steps-that-stop": {"reward": 0.5 * solved},
    }
    # `atoll data check` is tested to give these their verdicts.
    shutil.copytree(EXAMPLES, tasks, dirs_exist_ok=True)
    assert harbors(tasks, tmp_path / "out", agent) == verdicts | {
        name: {"reward": solved} for name in os.listdir(EXAMPLES)
    }

"""Let mini-swe-agent work on one task in a container, and report whether the task's check passes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

# These are read on import. Without the first, litellm downloads a list of prices.
os.environ |= {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "MSWEA_SILENT_STARTUP": "1",
    "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",  # the gateway would refuse the same call again
}

import litellm
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.models.litellm_model import LitellmModel

OUTAGE = 75
DAY = 86_400  # atoll keeps the time, since its clock leaves out the waits for the sampler
RUN_ARGUMENTS = ["--rm", "--network=none", "--memory=1g", "--pids-limit=512", "--stop-timeout=0"]


def play(row, config, container):
    if container.execute({"command": row["setup"]})["returncode"]:
        sys.exit("the task's setup failed")
    model = LitellmModel(**config["model"] | {"model_name": "openai/policy", "model_kwargs": {"timeout": DAY}})
    try:
        ending = DefaultAgent(model, container, **config["agent"]).run(row["prompt"])["exit_status"]
    except litellm.BadRequestError as error:  # the episode is at one of its limits, and its work is still graded
        ending = str(error)
    check = container.execute({"command": row["check"]})
    return {"reward": int(check["returncode"] == 0), "ending": ending, "output": check["output"][-1000:]}


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the container is removed
    row = json.loads(Path(os.environ["ATOLL_TASK"]).read_text())["fields"]
    config = get_config_from_spec("mini.yaml")
    try:
        container = DockerEnvironment(image=row["image"], cwd="/tmp", run_args=RUN_ARGUMENTS, **config["environment"])
    except (OSError, subprocess.SubprocessError) as error:
        print(f"the container did not start: {getattr(error, 'stderr', None) or error}", file=sys.stderr)
        sys.exit(OUTAGE)
    try:
        Path(os.environ["ATOLL_REWARD"]).write_text(json.dumps(play(row, config, container)))
    finally:
        # Its own clean-up runs in the background, and would be ended with this program.
        subprocess.run([container.config.executable, "rm", "--force", container.container_id], capture_output=True)
        container.container_id = None


main()

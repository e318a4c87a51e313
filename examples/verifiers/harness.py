"""Play one task of a verifiers environment, and report its reward. The argument is the environment's settings."""

import asyncio
import inspect
import json
import os
import signal
import sys
import tomllib
from itertools import islice
from pathlib import Path

import verifiers.v1 as vf

OUTAGE = 75


def load(path, max_turns):
    settings = tomllib.loads(Path(path).read_text())
    settings.setdefault("agent", {})["max_turns"] = max_turns  # verifiers scores an episode that it stops itself
    config = vf.resolve_env_config(settings)
    if [name for name, value in config if isinstance(value, vf.AgentConfig)] != ["agent"]:
        sys.exit(f"{path}: this harness plays only environments with one agent")
    runtime = config.agent.runtime.type
    if runtime not in ("subprocess", "docker", "podman"):
        sys.exit(f"{path}: set agent.runtime.type to subprocess, docker or podman, since {runtime} is not local")
    harness = vf.load_harness(config.agent.harness or vf.default_agent_harness(config.taskset.id))
    if runtime == "subprocess" and harness.EXECUTES_CODE:
        sys.exit(f"{path}: the {harness.config.id} harness runs the model's commands, so it needs docker or podman")
    return vf.load_environment(config)


async def play(environment, task):
    client = vf.EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with environment.serving():
        episode = await environment.run_episode(task, vf.ModelContext("policy", client))
    if episode.errors:
        sys.exit(episode.errors[-1].message)
    (trace,) = episode.traces
    if not trace.ok:
        # The gateway's limits end a rollout unscored. Rewards that need no runtime can still be given.
        at_limit = trace.errors[-1].status_code == 400
        needs_runtime = any("runtime" in inspect.signature(reward).parameters for reward in task.hooks("reward"))
        if not at_limit or needs_runtime or task.plugged_judges():
            print(trace.errors[-1].message, file=sys.stderr)
            sys.exit(1 if trace.num_turns else OUTAGE)
        await task.score(trace)
    if not trace.rewards or None in trace.rewards.values():
        sys.exit(f"verifiers did not score the episode ({trace.stop_condition})")
    return {"reward": trace.reward, "metrics": trace.metrics, "ending": trace.stop_condition}


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that verifiers ends its runtimes
    # verifiers starts its chat loop with uv, and its tool servers by their module's name.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    os.environ["UV_CACHE_DIR"] = os.path.join(sys.prefix, "uv-cache")
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent)
    job = json.loads(Path(os.environ["ATOLL_TASK"]).read_text())
    environment, index = load(sys.argv[1], job["limits"]["max_turns"]), int(job["fields"]["index"])
    task = next(islice(environment.taskset, index, None), None)
    if task is None:
        sys.exit(f"the taskset has no task number {index}")
    Path(os.environ["ATOLL_REWARD"]).write_text(json.dumps(asyncio.run(play(environment, task))))


main()

"""Run one Harbor trial with Terminus-2 as its agent, and report the reward of the task's verifier."""

import asyncio
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

# These are read on import. Without the second, litellm downloads a list of prices.
os.environ |= {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}

from harbor.llms.lite_llm import LiteLLM
from harbor.models.trial.config import TrialConfig
from harbor.trial.trial import Trial
from tenacity import stop_after_attempt

OUTAGE = 75
DAY = 86_400  # atoll keeps the time, since its clock leaves out the waits for the sampler


async def run_trial(task, limits, folder):
    options = {
        "max_turns": limits["max_turns"],
        "model_info": {"max_input_tokens": limits["context"], "max_output_tokens": limits["max_tokens"]},
        "proactive_summarization_threshold": min(3 * limits["max_tokens"], limits["context"] // 2),
        "record_terminal_session": False,
        "llm_call_kwargs": {"timeout": DAY},
    }
    agent = {"name": "terminus-2", "model_name": "openai/policy", "override_timeout_sec": DAY, "kwargs": options}
    environment = {"type": "docker", "delete": False}  # the next episode uses the same image
    config = TrialConfig(task={"path": task}, trials_dir=folder, agent=agent, environment=environment)
    trial = await Trial.create(config)
    return await trial.run()


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that Harbor removes its containers
    LiteLLM.call.retry.stop = stop_after_attempt(1)  # the gateway would refuse the same call again
    job = json.loads(Path(os.environ["ATOLL_TASK"]).read_text())
    with tempfile.TemporaryDirectory(prefix="harbor-trial-", ignore_cleanup_errors=True) as folder:
        result = asyncio.run(run_trial(Path(job["fields"]["path"]).resolve(), job["limits"], folder))

    error = result.exception_info and result.exception_info.exception_message
    rewards = result.verifier_result and result.verifier_result.rewards
    if not rewards:
        print(f"Harbor gave no reward: {error}", file=sys.stderr)
        # Once the agent has started, the model may be what broke the verifier.
        sys.exit(OUTAGE if result.agent_execution is None else 1)
    reward = rewards.get("reward", sum(rewards.values()) / len(rewards))
    Path(os.environ["ATOLL_REWARD"]).write_text(json.dumps({"reward": reward, "rewards": rewards, "error": error}))


main()

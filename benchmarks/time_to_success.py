"""The training time until held-out success first reaches 0.60, beside TRL's.

`python -m benchmarks.time_to_success [SEEDS]` uses the quickstart's tasks that take one command, as GRPOTrainer takes
one turn. atoll has the quickstart's settings. TRL has those that it can take: the learning rate, Adam's betas, the
temperature and the frozen layers. It keeps groups of 8, since its time grows with the number of rollouts. atoll
evaluates both sides after each step, and that is not timed.
"""

import sys
import tempfile
from functools import partial
from statistics import fmean

from atoll.config.load import load
from benchmarks.common import NO_EVALUATION, ask, conclude, train
from benchmarks.step import CONTINUOUS, ONE_COMMAND, TASKS, drawn_rows, reward
from benchmarks.trl_grpo import candidates, fastest, in_new_process

TARGET = 0.6
MAX_STEPS = 24
BOTH = [*ONE_COMMAND, "envs.0.eval_tasks=atoll.recipes.files:one_command_held_out"]


def run_atoll(seed, steps, *overrides):
    with tempfile.TemporaryDirectory() as out:
        return train("quickstart", out, *BOTH, f"seed={seed}", f"steps={steps}", *overrides)


def atoll_steps(seed):
    """Return the number of steps that atoll needs. A short run is tried first, to save evaluations."""
    for steps in (8, MAX_STEPS):
        for event in run_atoll(seed, steps, "eval.every=1", "checkpoint.best=false").events:
            if event["type"] == "eval" and fmean(event["solved"]) / event["samples"] >= TARGET:
                return event["step"]
    sys.exit(f"atoll did not reach {TARGET} in {MAX_STEPS} steps")


def atoll_seconds(seed):
    """Return the time, and the precision. The steps are run again, since an evaluation could hide their rollouts."""
    run = run_atoll(seed, atoll_steps(seed), *NO_EVALUATION)
    seconds = sum(step["seconds"] for step in run.steps)
    print(f"atoll, seed {seed}: {seconds:.1f} s, {len(run.steps)} steps", flush=True)
    return seconds, run.events[0]["precision"]


def has_reached(seed, trainer):
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_model(f"{folder}/model")
        success = ask("eval", "quickstart", *BOTH, f"seed={seed}", f"model.name={folder}/model", f"out={folder}/eval")
    print(f"  TRL after step {trainer.state.global_step}: {success['before']:.3f}", flush=True)
    return success["before"] >= TARGET


def trl_settings(recipe, precision):
    """Return TRL's fastest settings. Its weights stay in fp32, since bf16 would round updates this small away."""
    algorithm = recipe.algorithm
    settings = {
        "max_completion_length": recipe.sampling.max_tokens,
        "temperature": recipe.sampling.temperature,
        "learning_rate": algorithm.lr,
        "adam_beta1": algorithm.adam.betas[0],
        "adam_beta2": algorithm.adam.betas[1],
        "scale_rewards": "group",
        "bf16": precision == "bf16",
    }
    tried = candidates(TASKS * 8, "fp32", [8, 48], [CONTINUOUS])
    return fastest(drawn_rows(TASKS, 0), reward, settings, tried, frozen_share=recipe.model.frozen_share)[1]


def trl_seconds(recipe, settings, seed):
    """If TRL does not reach the target, this is the time of all its steps, which is in its favour."""
    times = in_new_process(
        drawn_rows(TASKS * MAX_STEPS, seed),
        reward,
        settings | {"max_steps": MAX_STEPS, "seed": seed},
        frozen_share=recipe.model.frozen_share,
        is_done=partial(has_reached, seed),
    )
    print(f"TRL, seed {seed}: {times[-1] - times[0]:.1f} s, {len(times) - 1} steps", flush=True)
    return times[-1] - times[0]


def main(seeds=3):
    recipe = load("quickstart")
    ours, precisions = zip(*map(atoll_seconds, range(seeds)), strict=True)
    settings = trl_settings(recipe, precisions[0])
    ratio = sum(trl_seconds(recipe, settings, seed) for seed in range(seeds)) / sum(ours)
    print(f"in {precisions[0]}, TRL takes {ratio:.1f} times as long")
    conclude({"30 times as fast as TRL": ratio >= 30})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

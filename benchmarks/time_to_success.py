"""The training time until held-out success first reaches 0.60, beside TRL's.

`python -m benchmarks.time_to_success [SEEDS]` uses the quickstart's tasks that take one command, as GRPOTrainer takes
one turn. Each side tries the quickstart's learning rate and half of it, with no warm-up, and its better time counts.
Otherwise atoll has the quickstart's settings. TRL has the same frozen layers, its own betas at the lower rate, and
groups of 8, since its time grows with the number of rollouts. The quickstart as shipped is timed too. atoll evaluates
both sides after each step, and that is not timed.
"""

import math
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

from atoll.config.load import load
from benchmarks.common import ask, conclude, train
from benchmarks.step import CONTINUOUS, ONE_COMMAND, TASKS, drawn_rows, reward
from benchmarks.trl_grpo import candidates, fastest, in_new_process

TARGET = 0.6
MAX_STEPS = 24
BOTH = [*ONE_COMMAND, "envs.0.eval_tasks=atoll.recipes.files:one_command_held_out"]


def run_atoll(seed, steps, *overrides):
    with tempfile.TemporaryDirectory() as out:
        return train("quickstart", out, *BOTH, f"seed={seed}", f"steps={steps}", *overrides)


def reaching_steps(run):
    evaluations = [event for event in run.events if event["type"] == "eval"]
    return [event["step"] for event in evaluations if fmean(event["solved"]) / event["samples"] >= TARGET]


def atoll_seconds(seed, *overrides):
    """A second run is timed, since evaluations could hide its rollouts."""
    watched = run_atoll(seed, MAX_STEPS // 2, *overrides, "eval.every=1", "checkpoint.best=false")
    for steps in range(min(reaching_steps(watched), default=MAX_STEPS // 2 + 1), MAX_STEPS + 1):
        run = run_atoll(seed, steps, *overrides)
        if reaching_steps(run):
            seconds = sum(step["seconds"] for step in run.steps)
            print(
                f"atoll, seed {seed}, {' '.join(overrides) or 'as shipped'}: {seconds:.1f} s, {steps} steps", flush=True
            )
            return seconds
    return math.inf


def atoll_best_seconds(recipe, seed):
    rates = (recipe.algorithm.lr / 2, recipe.algorithm.lr)
    return min(atoll_seconds(seed, f"algorithm.lr={rate}", "algorithm.lr_warmup=0") for rate in rates)


def has_reached(seed, marker, trainer):
    """This runs in TRL's process, and creates the file `marker` to tell the benchmark."""
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_model(f"{folder}/model")
        success = ask("eval", "quickstart", *BOTH, f"seed={seed}", f"model.name={folder}/model", f"out={folder}/eval")
    print(f"  TRL after step {trainer.state.global_step}: {success['before']:.3f}", flush=True)
    if success["before"] >= TARGET:
        marker.touch()
    return marker.exists()


def trl_settings(recipe, precision):
    """Return TRL's fastest settings. Its weights stay in fp32, since bf16 would round updates this small away."""
    settings = {
        "max_completion_length": recipe.sampling.max_tokens,
        "learning_rate": recipe.algorithm.lr,
        "scale_rewards": "group",
        "bf16": precision == "bf16",
    }
    more = [] if settings["bf16"] else [CONTINUOUS]  # with bf16, it would cast the weights for good
    tried = candidates(TASKS * 8, "fp32", [8, 48], more)
    return fastest(drawn_rows(TASKS, 0), reward, settings, tried, frozen_share=recipe.model.frozen_share)[1]


def trl_seconds(recipe, settings, seed):
    """If TRL does not reach the target, the time of all its steps counts. A second try gets fewer steps."""
    beta1, beta2 = recipe.algorithm.adam.betas
    tries = [{"learning_rate": recipe.algorithm.lr / 2}, {"adam_beta1": beta1, "adam_beta2": beta2}]
    limit, best = MAX_STEPS, math.inf
    for changes in tries:
        with tempfile.TemporaryDirectory() as folder:
            reached = Path(folder, "reached")
            times = in_new_process(
                drawn_rows(TASKS * MAX_STEPS, seed),
                reward,
                settings | changes | {"max_steps": limit, "seed": seed},
                frozen_share=recipe.model.frozen_share,
                is_done=partial(has_reached, seed, reached),
            )
            seconds, steps = times[-1] - times[0], len(times) - 1
            print(
                f"TRL, seed {seed}, {changes}: {seconds:.1f} s, {steps} steps, reached: {reached.exists()}", flush=True
            )
            if reached.exists() or steps == MAX_STEPS:
                limit, best = max(1, steps - 1), min(best, seconds)
    return best


def main(seeds=3):
    recipe = load("quickstart")
    precision = run_atoll(0, 0).events[0]["precision"]
    shipped = sum(atoll_seconds(seed) for seed in range(seeds))
    ours = sum(atoll_best_seconds(recipe, seed) for seed in range(seeds))
    settings = trl_settings(recipe, precision)
    theirs = sum(trl_seconds(recipe, settings, seed) for seed in range(seeds))
    print(f"in {precision}, TRL takes {theirs / ours:.1f} times as long")
    print(f"and {theirs / shipped:.1f} times as long as the quickstart as shipped")
    conclude({"30 times as fast as TRL": theirs >= 30 * ours})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Rewards that teach nothing: in the whole run, in one environment, or in many steps."""

from collections.abc import Iterator, Sequence

from atoll.core.records import Event
from atoll.report.findings.history import SOLVED, Finding, History, advise, mean, solved, total

RARE = 0.05  # of groups with an advantage
FEW = 0.4  # likewise. Below this, most of a step's rollouts are wasted, and a few tasks steer its update
ENOUGH = 24  # groups. If one in five had an advantage, so many would have none once in 200 times
LATELY = 96  # groups. More than enough, since every step is another look
# These compare a reward with a critic's value or with the whole step, so a group's rewards need not differ.
ACROSS_TASKS = ("ppo", "sao", "reinforce_pp")
UNREWARDED = ("sft", "dpo", "distill")


def signal(run: History) -> Iterator[Finding]:
    if run.value("algorithm.name") in UNREWARDED or run.value("algorithm.loss"):
        return
    steps, envs = run.steps, run.by_env(run.steps)
    # Once it has learned its tasks, steps with nothing to learn are what success looks like.
    updated = any(step["skipped"] is None for step in steps)
    open_steps = [step for step in steps if not (updated and (step.get("success") or 0) >= SOLVED)]
    idle = 0 if updated and solved(steps) else sum(step["skipped"] == "no gradient" for step in open_steps)
    count = f"In {idle} of {len(steps)} steps every advantage was zero"
    quiet = {name: window for name, each in envs.items() if (window := _quiet(run, each, ENOUGH))}
    whole = _quiet(run, steps, ENOUGH if run.live else 1)
    if whole and (None in envs or len(quiet) != 1):
        what = f"There is {'little' if total(whole, 'taught') else 'no'} signal in the last {len(whole)} steps"
        yield explain(run, "no_signal", what, whole, None)
        return
    for name, window in quiet.items():
        yield explain(run, "env_no_signal", f"The environment {name} gives no signal", window, name)
    if idle > len(steps) / 2 and not run.live and not quiet:
        yield explain(run, "no_signal", count, steps, None)
    elif updated and idle > len(steps) / 4 and idle >= 4:
        advice = "Raise {}, or algorithm.group_size."
        yield advise("skipped", f"{count}, so they were skipped.", advice, "algorithm.tasks_per_step")


def little_signal(run: History) -> Iterator[Finding]:
    """Most groups have equal rewards and are not replaced, in a run that has not been seen to learn."""
    if run.value("algorithm.drop_equal_groups") is not False or run.value("algorithm.loss") or solved(run.steps):
        return
    steps = [step for step in run.steps if step.get("groups")]
    groups, taught, equal = (total(steps, key) for key in ("groups", "taught", "equal"))
    if groups < (LATELY if run.live else 2 * ENOUGH) or taught > FEW * groups or equal < groups / 2:
        return
    evidence = f"Only {taught} of {groups} groups had any signal, {taught / len(steps):.1f} a step: in {equal}, every"
    evidence += " rollout had the same reward. So each update followed a few tasks."
    advice = "Set {} = true, which draws other tasks in their place, or raise algorithm.group_size."
    yield advise("little_signal", evidence, advice, "algorithm.drop_equal_groups")


def _quiet(run: History, steps: Sequence[Event], least: int) -> Sequence[Event]:
    """All of the steps, or else the latest, if they taught next to nothing and the tasks have not been learned."""
    steps = [step for step in steps if step.get("groups")]
    if solved(steps) and any(step["taught"] and step["success"] < 1 for step in steps):
        return []
    first, groups = len(steps), 0
    while first and groups < LATELY:
        first -= 1
        groups += steps[first]["groups"]
    for window, fewest, share in ((steps, least, RARE), (steps[first:], LATELY, 0)):
        if (groups := total(window, "groups")) >= fewest:
            # A critic's errors give advantages even then.
            alike = run.value("algorithm.name") in ACROSS_TASKS and _the_reward(window) is not None
            if alike or total(window, "taught") <= share * groups:
                return window
    return []


def _the_reward(steps: Sequence[Event]) -> float | None:
    """If all were the same."""
    rewards = {reward for step in steps for reward in step.get("reward_range") or ()}
    return rewards.pop() if len(rewards) == 1 else None


def explain(run: History, code: str, what: str, steps: Sequence[Event], env: str | None) -> Finding:
    groups, equal, reward = total(steps, "groups"), total(steps, "equal"), _the_reward(steps)
    if reward is not None:
        evidence = f"every reward in {groups} groups was {reward:g}"
    else:
        which = f"{equal} of {groups} tasks" if groups else "each task"
        evidence = f"the rollouts of {which} had equal rewards (mean {mean(steps, 'reward'):.2f})"
    setting = run.env_key(env, "tasks")
    if run.value("algorithm.group_size") == 1 and run.value("algorithm.name") not in ACROSS_TASKS:
        advice, setting = "A group of one has nothing to be compared with: raise {}.", "algorithm.group_size"
    elif equal < groups / 2:
        setting = "algorithm.group_hook" if run.value("algorithm.group_hook") else "algorithm.credit"
        advice = "The others were rejected or given no advantage: look at {}."
    elif mean(steps, "success") >= SOLVED:
        advice = "The model solves these already: set {} to harder ones."
    elif reward is None and mean(steps, "success") > RARE:
        advice, setting = "Rollouts are too alike: raise {}, or sampling.temperature.", "algorithm.group_size"
    else:
        advice = "Check that a right answer is rewarded, and set {} to tasks that the model sometimes solves."
    return advise(code, f"{what}: {evidence}.", advice, setting, env)

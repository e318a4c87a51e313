"""Findings about rewards that give no learning signal: in the whole run, in one environment, or in many steps.

A group has a signal if one of its episodes has a non-zero advantage. A step's `taught` counts such groups.
"""

from collections.abc import Iterator, Sequence

from atoll.core.records import Event
from atoll.report.findings.history import SOLVED, Finding, History, mean, tasks_are_learned, total

# With a signal in at most this share of the groups, a run has next to none.
NO_SIGNAL = 0.05
# With a signal in at most this share, most of a step's rollouts are wasted, and a few tasks steer its update.
LITTLE_SIGNAL = 0.4
# If one group in five had a signal, this many groups would show none only once in 200 times.
MIN_GROUPS = 24
# The window of recent groups is larger than MIN_GROUPS, because it gets another chance to be wrong at every step.
RECENT_GROUPS = 96


def no_signal(run: History) -> Iterator[Finding]:
    """Report that the run or one of its environments has next to no signal, or that many steps had none."""
    if not run.method.needs_rewards or run.setting("algorithm.loss"):
        return
    steps_of_env = run.by_env(run.steps)
    windows = {env: _window_without_signal(run, steps, MIN_GROUPS) for env, steps in steps_of_env.items()}
    silent_envs = {env: window for env, window in windows.items() if window}

    run_window = _window_without_signal(run, run.steps, MIN_GROUPS if run.in_progress else 1)
    one_env_explains_it = None not in steps_of_env and len(silent_envs) == 1
    if run_window and not one_env_explains_it:
        amount = "little" if total(run_window, "taught") else "no"
        headline = f"There is {amount} signal in the last {len(run_window)} steps"
        yield explain(run, "no_signal", headline, run_window, None)
        return
    for env, window in silent_envs.items():
        yield explain(run, "env_no_signal", f"The environment {env} gives no signal", window, env)

    steps = len(run.steps)
    has_updated = any(step["skipped"] is None for step in run.steps)
    skipped = _steps_without_signal(run.steps, has_updated)
    headline = f"In {skipped} of {steps} steps every advantage was zero"
    if skipped > steps / 2 and not run.in_progress and not silent_envs:
        yield explain(run, "no_signal", headline, run.steps, None)
    elif has_updated and skipped > steps / 4 and skipped >= 4:
        message = f"{headline}, so they were skipped. Raise algorithm.tasks_per_step, or algorithm.group_size."
        yield Finding("skipped", message, "algorithm.tasks_per_step")


def little_signal(run: History) -> Iterator[Finding]:
    """Report that most groups have equal rewards and are not replaced. This is for a run that is not learning."""
    keeps_equal_groups = run.setting("algorithm.drop_equal_groups") is False  # it is None if the preset lacks the key
    if not keeps_equal_groups or run.setting("algorithm.loss") or tasks_are_learned(run.steps):
        return
    steps = [step for step in run.steps if step.get("groups")]
    groups = total(steps, "groups")
    with_signal = total(steps, "taught")
    equal = total(steps, "equal")
    min_groups = RECENT_GROUPS if run.in_progress else 2 * MIN_GROUPS
    if groups < min_groups or with_signal > LITTLE_SIGNAL * groups or equal < groups / 2:
        return
    message = (
        f"Only {with_signal} of {groups} groups had any signal ({with_signal / len(steps):.1f} a step), "
        f"so each update followed a few tasks. In {equal} groups, every rollout had the same reward. "
        "Set algorithm.drop_equal_groups = true, which draws other tasks in their place, or raise algorithm.group_size."
    )
    yield Finding("little_signal", message, "algorithm.drop_equal_groups")


def no_success(run: History) -> Iterator[Finding]:
    """Report that rewards differ but no episode was a success, which `replay` and `curriculum` both need."""
    keys = [key for key in ("algorithm.replay", "algorithm.curriculum") if run.setting(key)]
    if keys and total(run.steps, "taught") >= MIN_GROUPS and not any(step.get("success") for step in run.steps):
        setting = run.env_key(None, "threshold")
        message = (
            f"Rewards differ, but none in {total(run.steps, 'groups')} groups counted as a success, "
            f"so {' and '.join(keys)} had nothing to act on. Set {setting} to a reward that good episodes reach."
        )
        yield Finding("no_success", message, setting)


def explain(run: History, code: str, headline: str, steps: Sequence[Event], env: str | None) -> Finding:
    """Return a finding that adds to `headline` the evidence that these steps had no signal, and what to change."""
    groups, equal = total(steps, "groups"), total(steps, "equal")
    only_reward = _only_reward(steps)
    if only_reward is not None:
        evidence = f"every reward in {groups} groups was {only_reward:g}"
    else:
        tasks = f"{equal} of {groups} tasks" if groups else "each task"
        evidence = f"the rollouts of {tasks} had equal rewards (mean {mean(steps, 'reward'):.2f})"

    success = mean(steps, "success")
    if run.setting("algorithm.group_size") == 1 and not run.method.compares_across_tasks:
        setting = "algorithm.group_size"
        advice = f"A group of one has nothing to be compared with: raise {setting}."
    elif equal < groups / 2:
        setting = "algorithm.group_hook" if run.setting("algorithm.group_hook") else "algorithm.credit"
        advice = f"The other groups were rejected or given no advantage: check {setting}."
    elif success >= SOLVED:
        setting = run.env_key(env, "tasks")
        advice = f"The model solves these already: set {setting} to harder ones."
    elif only_reward is None and success > NO_SIGNAL:
        setting = "algorithm.group_size"
        advice = f"Rollouts are too alike: raise {setting}, or sampling.temperature."
    else:
        setting = run.env_key(env, "tasks")
        advice = f"Check that a right answer is rewarded, and set {setting} to tasks that the model sometimes solves."
    return Finding(code, f"{headline}: {evidence}. {advice}", setting, about=env)


def _steps_without_signal(steps: Sequence[Event], has_updated: bool) -> int:
    """Count the steps that were skipped because every advantage was zero."""
    if has_updated:
        # Once a policy has learned its tasks, a step with nothing to learn is what success looks like.
        if tasks_are_learned(steps):
            return 0
        steps = [step for step in steps if (step.get("success") or 0) < SOLVED]
    return sum(step["skipped"] == "no gradient" for step in steps)


def _window_without_signal(run: History, steps: Sequence[Event], min_groups: int) -> Sequence[Event]:
    """Return all the steps if they had next to no signal, or else the recent ones if those had none, or else none."""
    steps = [step for step in steps if step.get("groups")]
    # Tasks that the policy has learned rightly give no signal. Tasks that it solved from the start are a finding.
    if tasks_are_learned(steps) and any(step["taught"] and step["success"] < 1 for step in steps):
        return []
    if total(steps, "groups") >= min_groups and _lacks_signal(run, steps, NO_SIGNAL):
        return steps
    recent = _recent_steps(steps)
    if total(recent, "groups") >= RECENT_GROUPS and _lacks_signal(run, recent, 0):
        return recent
    return []


def _recent_steps(steps: Sequence[Event]) -> Sequence[Event]:
    """Return the fewest last steps that have `RECENT_GROUPS` groups between them, or all if there are not enough."""
    first = len(steps)
    groups = 0
    while first > 0 and groups < RECENT_GROUPS:
        first -= 1
        groups += steps[first]["groups"]
    return steps[first:]


def _lacks_signal(run: History, steps: Sequence[Event], max_share: float) -> bool:
    # A critic's errors give advantages even when every reward is the same, but those teach nothing.
    if run.method.compares_across_tasks and _only_reward(steps) is not None:
        return True
    return total(steps, "taught") <= max_share * total(steps, "groups")


def _only_reward(steps: Sequence[Event]) -> float | None:
    """Return the reward that every episode of these steps got, or None if the rewards differ."""
    rewards = {reward for step in steps for reward in step.get("reward_range") or ()}
    return rewards.pop() if len(rewards) == 1 else None

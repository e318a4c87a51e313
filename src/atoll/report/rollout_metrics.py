"""What a `step` or `eval` event records of its episodes. `run/metrics.py` has the learner's half of a step's metrics.

The report works from these numbers alone, so it never has to read the episodes.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NotRequired, TypedDict

from atoll.algorithms.credit import reward
from atoll.core.records import Episode
from atoll.core.sampling import Budget
from atoll.envs.graders.weighted import scores_of
from atoll.report.hints_and_taste import HintMetrics, TasteMetrics, hint_metrics, taste_metrics
from atoll.report.usage import JudgeMetrics, judge_metrics


class RolloutMetrics(TypedDict):
    """The names of the fields are their keys in the event.

    Aborted episodes are left out. So are hinted ones, except from `taught`, `hints` and `taste`. A failed episode
    has no reward and is not a success. An episode that crashed has the worst reward, and that reward counts.
    """

    episodes: int  # root episodes
    reward: float | None  # the mean of the verifier's rewards, before any taste score
    success: float | None  # the share of episodes that succeeded
    failures: Counter[str]  # failed episodes, by class of failure
    failure_example: str | None  # the error of the first failed episode
    crashes: Counter[str]  # episodes that crashed the agent, the grader or the environment, by which it was
    stops: Counter[str]  # episodes that did not fail, by how they ended
    children: int  # child episodes, at any depth
    rejected: Counter[str]  # episodes that were filtered out, by reason
    sampled_tokens: int  # tokens that the policy sampled, in child episodes too
    entropy: float | None  # the mean negative log-probability of those tokens, in nats
    groups: int  # groups that have a reward, and did not go stale
    equal: int  # those of `groups` in which every reward is the same
    taught: int  # groups with a learning signal: some episode has a non-zero advantage
    reward_range: list[float] | None  # the lowest and the highest reward in `groups`
    failure_examples: dict[str, str | None]  # the first error of each class of failure
    crash_examples: dict[str, str | None]  # the first error of each class of crash
    rewarded: int  # episodes that succeeded or have a positive reward
    limits: Counter[str]  # episodes that reached each limit; see `_limits_reached`
    limits_rewarded: Counter[str]  # those of `limits` that were rewarded anyway
    tampering: NotRequired[Counter[str]]  # episodes with a "forged" reward, or changes "withheld" from the tests
    tampering_examples: NotRequired[dict[str, str]]  # the last case of each kind
    graders: NotRequired[dict[str, float]]  # with a list of graders: each one's mean score, before its weight
    hints: NotRequired[HintMetrics]  # present if some group needed a hint
    taste: NotRequired[TasteMetrics]  # present if the taste judge was asked
    judge: NotRequired[JudgeMetrics]  # present with `[envs.judge]`; it counts aborted and hinted episodes too
    envs: NotRequired[dict[str, "RolloutMetrics"]]  # the same metrics for each environment, which have no `envs`


def summarise(episodes: Sequence[Episode], budget: Budget | None = None) -> RolloutMetrics:
    """Return the metrics of a step's or an evaluation's root episodes. `budget` shows which limits they reached."""
    by_env: dict[str, list[Episode]] = {}
    for episode in episodes:
        by_env.setdefault(episode.env, []).append(episode)
    metrics = _measure(episodes, budget)
    metrics["envs"] = {env: _measure(env_episodes, budget) for env, env_episodes in by_env.items()}
    return metrics


def _measure(all_episodes: Sequence[Episode], budget: Budget | None) -> RolloutMetrics:
    with_hinted = [episode for episode in all_episodes if episode.status != "aborted"]
    episodes = [episode for episode in with_hinted if episode.hint is None]
    graded = [episode for episode in episodes if episode.status == "ok"]
    failed = [episode for episode in episodes if episode.failure]
    rewarded = [episode for episode in graded if episode.success or (episode.reward or 0) > 0]

    rewards = [episode.verified for episode in episodes if episode.verified is not None]
    turns = [turn for root in episodes for node in root.tree for turn in node.turns]
    logprobs = [logprob for turn in turns for logprob in turn.logprobs]
    rewards_by_group = [{reward(episode) for episode in group} for group in _graded_groups(episodes)]
    group_rewards = [value for values in rewards_by_group for value in values]

    metrics = RolloutMetrics(
        episodes=len(episodes),
        reward=fmean(rewards) if rewards else None,
        success=fmean(episode.success for episode in episodes) if episodes else None,
        failures=Counter(episode.failure for episode in episodes if episode.failure),
        failure_example=failed[0].detail if failed else None,
        crashes=Counter(episode.crash for episode in episodes if episode.crash),
        stops=Counter(episode.stop for episode in graded),
        children=sum(len(episode.descendants) for episode in episodes),
        rejected=Counter(episode.rejected for episode in episodes if episode.rejected),
        sampled_tokens=sum(turn.completion_tokens for turn in turns if turn.logprobs or turn.usage),
        entropy=-fmean(logprobs) if logprobs else None,
        groups=len(rewards_by_group),
        equal=sum(len(values) == 1 for values in rewards_by_group),
        taught=sum(_has_signal(group) for group in _graded_groups(with_hinted)),
        reward_range=[min(group_rewards), max(group_rewards)] if group_rewards else None,
        failure_examples={episode.failure: episode.detail for episode in reversed(episodes) if episode.failure},
        crash_examples={episode.crash: episode.detail for episode in reversed(episodes) if episode.crash},
        rewarded=len(rewarded),
        limits=Counter(limit for episode in graded for limit in _limits_reached(episode, budget)),
        limits_rewarded=Counter(limit for episode in rewarded for limit in _limits_reached(episode, budget)),
    )
    if cases := _tampering_cases(graded):
        metrics["tampering"] = Counter(kind for kind, _ in cases)
        metrics["tampering_examples"] = dict(cases)
    if scores := mean_scores(graded):
        metrics["graders"] = scores
    if judge := judge_metrics(all_episodes):
        metrics["judge"] = judge
    if hints := hint_metrics(with_hinted):
        metrics["hints"] = hints
    if taste := taste_metrics(with_hinted):
        metrics["taste"] = taste
    return metrics


def mean_scores(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return each grader's mean over the episodes that it scored. One that crashed has no scores."""
    scores: dict[str, list[float]] = {}
    for episode in episodes:
        for name, score in scores_of(episode).items():
            scores.setdefault(name, []).append(score)
    return {name: fmean(values) for name, values in scores.items()}


def _graded_groups(episodes: Sequence[Episode]) -> list[list[Episode]]:
    groups: dict[str, list[Episode]] = {}
    for episode in episodes:
        if episode.status == "ok" and episode.reward is not None and episode.dropped != "stale":
            groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())


def _has_signal(group: list[Episode]) -> bool:
    return any(node.advantage for root in group for node in root.tree)


def _tampering_cases(episodes: Sequence[Episode]) -> list[tuple[str, str]]:
    """Return the kind and a description of each case of tampering that a verifier found."""
    cases = []
    for episode in episodes:
        for kind in ("forged", "withheld"):
            details = episode.info.get(kind)
            if details and "evidence" in episode.info:
                example = details if isinstance(details, str) else details[0]
                cases.append((kind, f"{episode.task_id}: {example}"))
    return cases


def _limits_reached(episode: Episode, budget: Budget | None) -> list[str]:
    """Return the limit that ended the episode, and any that cut one of its replies short.

    The names are those of `Episode.stop`, with two more: "reply" is `sampling.max_tokens`, and "task_turns" is a
    task's own limit on turns.
    """
    reached = {str(episode.stop)} - {"done"}
    if not budget:
        return sorted(reached)
    actions = sum(turn.used and turn.kind == "act" for turn in episode.turns)
    if episode.stop == "turns" and actions < (budget.max_turns or 0):
        reached = {"task_turns"}
    sampled = 0
    for turn in episode.turns:
        sampled += turn.completion_tokens
        if turn.used and turn.finish == "length":
            if turn.completion_tokens >= budget.max_tokens:
                reached.add("reply")
            elif turn.length >= budget.context:
                reached.add("context")
            elif sampled == budget.episode_tokens:  # otherwise the agent itself asked for a shorter reply
                reached.add("tokens")
    return sorted(reached)

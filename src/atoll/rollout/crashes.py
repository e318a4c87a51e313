"""Rank a crashed episode with the worst, and stop a run whose agent or grader never works."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from atoll.algorithms.rao import node_rewards
from atoll.core.errors import RunError
from atoll.core.records import Episode

# A policy with one usable reply in fifty has none among this many episodes once in 170 runs.
PATIENCE = 256


class Crashes:
    """Keeps the lowest reward that each environment has given, and lowers the reward of a crash to it.

    The group's own worst would not do. Its graded members may all have the best reward, or there may be none.
    """

    def __init__(self, lowest: Mapping[str, float] | None = None, child_weight: float = 0.0) -> None:
        """`child_weight` is RAO's, since the rewards of its children are a part of what a root is ranked by."""
        self.lowest = dict(lowest or {})  # an environment is here once it has graded an episode
        self._child_weight = child_weight
        self._in_vain: Counter[str] = Counter()

    def learn(self, episodes: Iterable[Episode]) -> None:
        """Note the rewards of those that were graded."""
        self.lowest = self._lowest_with(episodes)

    def rank(self, episodes: Sequence[Episode]) -> None:
        """Lower each crash among the episodes to the lowest reward of these, and of those learned."""
        if not (crashed := [episode for episode in episodes if episode.crash]):
            return
        lowest = self._lowest_with(episodes)
        for node in (node for root in crashed for node in root.tree):
            if node.reward is not None:
                node.reward = min(node.reward, lowest.get(node.env, node.reward))

    def never_graded(self, episodes: Sequence[Episode]) -> bool:
        """Whether any crashed in an environment that has graded none yet. Raises `RunError` once too many have."""
        crashed = [episode for episode in episodes if episode.crash and episode.env not in self.lowest]
        for episode in crashed:
            self._in_vain[episode.env] += 1
            if self._in_vain[episode.env] >= PATIENCE:
                raise RunError(
                    f"{PATIENCE} episodes of {episode.env} crashed, and none was graded. Mend the {episode.crash}, or "
                    f"prompt the model for replies that it can read. The last error was {explain(episode)}"
                )
        return bool(crashed)

    def _lowest_with(self, episodes: Iterable[Episode]) -> dict[str, float]:
        lowest = dict(self.lowest)
        for episode in episodes:
            if episode.status == "ok" and not episode.crash:
                rewards = [episode.reward or 0.0]  # an episode from a file has none
                if episode.reward is not None and all(node.reward is not None for node in episode.descendants):
                    rewards.append(node_rewards(episode, self._child_weight)[episode.id])
                lowest[episode.env] = min(*rewards, lowest.get(episode.env, rewards[0]))
        return lowest


def explain(episode: Episode) -> str:
    """The error of an episode that failed or crashed, with its traceback if it has one."""
    told = f"{episode.failure or episode.crash}: {episode.detail}"
    return f"{told}\n{episode.traceback}" if episode.traceback else told

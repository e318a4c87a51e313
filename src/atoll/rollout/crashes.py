"""Give a crashed episode the worst reward, and stop a run whose agent or grader never works."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from atoll.algorithms.rao import node_rewards
from atoll.core.errors import RunError
from atoll.core.explanation import change_reward
from atoll.core.records import Episode

# The run stops after this many crashes in an environment that has graded nothing. A policy with one usable reply in
# fifty has none among this many episodes once in 170 runs.
MAX_EARLY_CRASHES = 256


class Crashes:
    """Keeps the lowest reward that each environment has given, and lowers the reward of a crash to it.

    The worst reward in the crash's own group would not do. The group's graded episodes may all have the best reward,
    or there may be none.
    """

    def __init__(self, lowest: Mapping[str, float] | None = None, child_weight: float = 0.0) -> None:
        """`child_weight` is RAO's. It is needed because RAO ranks a root episode by its children's rewards too."""
        self.lowest = dict(lowest or {})  # by environment, once that has graded an episode
        self._child_weight = child_weight
        self._early_crashes: Counter[str] = Counter()

    def note_rewards(self, episodes: Iterable[Episode]) -> None:
        """Update `lowest` with those of the episodes that were graded."""
        self.lowest = self._lowest_including(episodes)

    def lower_rewards(self, episodes: Sequence[Episode]) -> None:
        """Lower the reward of each crash to the lowest among these episodes and those noted before."""
        crashed = [episode for episode in episodes if episode.crash]
        if not crashed:
            return
        lowest = self._lowest_including(episodes)
        for root in crashed:
            for node in root.tree:
                if node.reward is not None and node.reward > lowest.get(node.env, node.reward):
                    change_reward(node, "=", lowest[node.env], "A crash gets its environment's lowest reward so far")

    def count_before_first_grade(self, episodes: Sequence[Episode]) -> int:
        """Return how many crashed in an environment that has graded nothing yet.

        They are added to that environment's total, and `RunError` is raised once it is too high.
        """
        crashed = [episode for episode in episodes if episode.crash and episode.env not in self.lowest]
        for episode in crashed:
            self._early_crashes[episode.env] += 1
            if self._early_crashes[episode.env] >= MAX_EARLY_CRASHES:
                raise RunError(
                    f"{MAX_EARLY_CRASHES} episodes of {episode.env} crashed, and none was graded. "
                    f"Mend the {episode.crash}, or prompt the model for replies that it can read. "
                    f"The last error was {explain(episode)}"
                )
        return len(crashed)

    def _lowest_including(self, episodes: Iterable[Episode]) -> dict[str, float]:
        lowest = dict(self.lowest)
        for episode in episodes:
            if episode.status == "ok" and not episode.crash:
                rewards = [episode.reward or 0.0]  # an episode from a file has no reward
                if episode.reward is not None and all(node.reward is not None for node in episode.descendants):
                    rewards.append(node_rewards(episode, self._child_weight)[episode.id])
                lowest[episode.env] = min(*rewards, lowest.get(episode.env, rewards[0]))
        return lowest


def explain(episode: Episode) -> str:
    """Return the error of an episode that failed or crashed, with its traceback if it has one."""
    message = f"{episode.failure or episode.crash}: {episode.detail}"
    return f"{message}\n{episode.traceback}" if episode.traceback else message

"""The index of a hybrid model's cached states: which nodes of the trie have one, and in which slot."""

from collections.abc import Iterable

from atoll.sample.mixers import EMPTY_SLOT
from atoll.sample.trie import Node


class StateIndex:
    """A state is kept while a running sequence goes on from it, or as a checkpoint until its slot is needed."""

    def __init__(self, root: Node, capacity: int) -> None:
        self.root = root
        self.capacity = capacity
        self.slots = {root: EMPTY_SLOT}  # of the state after each node's token
        self.slot_count = 1  # counts the slots that have ever been used
        self._free_slots: list[int] = []
        self._in_use: dict[Node, None] = {}  # an ordered set
        self._checkpoints: dict[Node, None] = {}  # an ordered set, oldest first

    def use(self, nodes: Iterable[Node]) -> None:
        """Give each of these nodes a slot, and drop the other states that are not checkpoints."""
        previous = self._in_use
        self._in_use = dict.fromkeys(node for node in nodes if node is not self.root)
        for node in previous:
            if node not in self._in_use and node not in self._checkpoints:
                self.drop(node)
        for node in self._in_use:
            has_slot = self._allocate(node)
            assert has_slot, "more sequences were admitted than there are slots"

    def checkpoint(self, node: Node) -> None:
        """Make a node the newest checkpoint, unless it has no slot and running sequences use them all."""
        if node is not self.root and self._allocate(node):
            self._checkpoints.pop(node, None)
            self._checkpoints[node] = None

    def drop(self, node: Node) -> None:
        """Drop a node's state, if it has one."""
        if node in self.slots:
            self._free_slots.append(self.slots.pop(node))
            self._checkpoints.pop(node, None)

    def _allocate(self, node: Node) -> bool:
        if node in self.slots:
            return True
        if len(self.slots) >= self.capacity:
            oldest = next((each for each in self._checkpoints if each not in self._in_use), None)
            if oldest is None:
                return False
            self.drop(oldest)
        if not self._free_slots:
            self._free_slots.append(self.slot_count)
            self.slot_count += 1
        self.slots[node] = self._free_slots.pop()
        return True

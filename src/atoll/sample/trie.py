"""The prefix cache's index: a trie of tokens, each of which owns one slot of the key-value store."""

from collections.abc import Iterable


class Node:
    __slots__ = ("children", "computed", "holds", "parent", "slot", "token")

    def __init__(self, parent: "Node | None", token: int, slot: int) -> None:
        self.parent, self.token, self.slot = parent, token, slot
        self.children: dict[int, Node] = {}
        self.computed = False  # whether its slot is filled
        self.holds = 0  # running sequences that end here


class Trie:
    def __init__(self) -> None:
        self.root = Node(None, -1, -1)
        self.slots = 0  # ever handed out
        self._free: list[int] = []
        self._resting: dict[Node, None] = {}  # where finished sequences ended, oldest first

    def __len__(self) -> int:
        return self.slots - len(self._free)

    def match(self, tokens: list[int]) -> int:
        """How many of the first tokens are in the trie."""
        node = self.root
        for count, token in enumerate(tokens):
            if token not in node.children:
                return count
            node = node.children[token]
        return len(tokens)

    def extend(self, path: list[Node], tokens: Iterable[int]) -> None:
        """Lengthen `path`, which holds its last node and so keeps all of its ancestors."""
        node = path[-1] if path else self.root
        node.holds -= bool(path)
        for token in tokens:
            child = node.children.get(token)
            if child is None:
                child = node.children[token] = Node(node, token, self._take_slot())
            path.append(node := child)
        node.holds += bool(path)

    def release(self, path: list[Node]) -> None:
        """Let go of a path. It stays, for the next turn or the next group, until its room is needed."""
        if path:
            path[-1].holds -= 1
            self._resting.pop(path[-1], None)
            self._resting[path[-1]] = None

    def shrink(self, size: int) -> bool:
        """Drop the paths that have rested longest until at most `size` tokens are left. False if that cannot be."""
        while len(self) > size and self._resting:
            node = next(iter(self._resting))
            del self._resting[node]
            while node.parent and not (node.children or node.holds or node in self._resting):
                del node.parent.children[node.token]
                self._free.append(node.slot)
                node = node.parent
        return len(self) <= size

    def _take_slot(self) -> int:
        if self._free:
            return self._free.pop()
        self.slots += 1
        return self.slots - 1

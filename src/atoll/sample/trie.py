"""The index of the prefix cache: a trie of tokens, each of which owns one slot in the cache of keys and values."""

from collections.abc import Callable, Iterable


class Node:
    __slots__ = ("children", "computed", "parent", "references", "slot", "token")

    def __init__(self, parent: "Node | None", token: int, slot: int) -> None:
        self.parent = parent
        self.token = token
        self.slot = slot
        self.children: dict[int, Node] = {}
        self.computed = False  # True once its slot has keys and values
        self.references = 0  # counts the running sequences that end here


class Trie:
    """A path is a sequence's list of nodes. It refers to its last node, which keeps all of them from being evicted."""

    def __init__(self) -> None:
        self.root = Node(None, -1, -1)
        self.slots = 0  # counts the slots that have ever been used
        self.on_evict: Callable[[Node], None] = lambda node: None
        self._free_slots: list[int] = []
        self._released: dict[Node, None] = {}  # an ordered set of the last nodes of released paths, oldest first

    def __len__(self) -> int:
        return self.slots - len(self._free_slots)

    def match(self, tokens: list[int]) -> int:
        """Return the length of the longest prefix of `tokens` that is in the trie."""
        node = self.root
        for count, token in enumerate(tokens):
            if token not in node.children:
                return count
            node = node.children[token]
        return len(tokens)

    def extend(self, path: list[Node], tokens: Iterable[int]) -> None:
        """Append a node for each token to `path`, and make those that the trie lacks."""
        node = self.root
        if path:
            node = path[-1]
            node.references -= 1
        for token in tokens:
            child = node.children.get(token)
            if child is None:
                child = Node(node, token, self._take_slot())
                node.children[token] = child
            path.append(child)
            node = child
        if path:
            node.references += 1

    def release(self, path: list[Node]) -> None:
        """Allow a path to be evicted. Until its slots are needed it stays, for the next turn or the next group."""
        if path:
            last = path[-1]
            last.references -= 1
            self._released.pop(last, None)
            self._released[last] = None

    def evict_to(self, size: int) -> bool:
        """Evict released paths, oldest first, until at most `size` tokens are left. Return False if more remain."""
        while len(self) > size and self._released:
            node = next(iter(self._released))
            del self._released[node]
            while node.parent and not (node.children or node.references or node in self._released):
                del node.parent.children[node.token]
                self._free_slots.append(node.slot)
                self.on_evict(node)
                node = node.parent
        return len(self) <= size

    def _take_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self.slots += 1
        return self.slots - 1

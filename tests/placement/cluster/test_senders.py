import pytest

from atoll.placement.cluster.replicas import choose_sender


@pytest.mark.parametrize(
    ("ranks", "replicas", "must_be_near", "senders"),
    [
        ("aabb", "abab", False, [0, 2, 1, 3]),
        ("aabb", "aaaa", False, [0, 1, 2, 3]),
        ("aa", "cccc", False, [0, 1, 0, 1]),
        ("abb", "bbb", True, [1, 2, 1]),
    ],
)
def test_replicas_are_spread_over_the_ranks_and_near_them(ranks, replicas, must_be_near, senders):
    """A letter is a node."""
    taken = []
    for node in replicas:
        taken.append(choose_sender(list(ranks), node, taken, must_be_near))
    assert taken == senders

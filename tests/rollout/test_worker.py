"""Which sandboxes are asked about their load while the agent's clock runs."""

from atoll.sandbox.container import Container


def test_a_container_says_that_its_processes_are_not_among_ours():
    """The worker reads this by name from any sandbox, so nothing else would notice if it were renamed."""
    assert Container.runs_outside_our_processes

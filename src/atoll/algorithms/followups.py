"""A follow-up is more work on a finished group before it is reviewed, such as hinted rollouts or a judge's scores."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from atoll.core.records import Episode

# Work is a list of coroutine functions to run side by side. One that fills in a new episode of the group is paired
# with that episode, and any other with None.
Work = Sequence[tuple[Episode | None, Callable[[], Any]]]
# A follow-up is a generator that gets a finished group and yields work. It is resumed when that work has ended.
Followup = Callable[[list[Episode]], Iterator[Work]]

"""A follow-up is more work on a finished group before it is reviewed, such as hinted rollouts or a judge's scores."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from atoll.core.records import Episode

# Coroutine functions to run side by side. Each comes with the episode that it fills in, which joins the group, or None.
Work = Sequence[tuple[Episode | None, Callable[[], Any]]]
# A generator that gets a finished group and yields work. It is resumed when that work has ended.
Followup = Callable[[list[Episode]], Iterator[Work]]

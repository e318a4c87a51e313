"""Check `[islands]` against what is known before any model loads."""

from atoll.core import plugins
from atoll.core.errors import UserError
from atoll.islands.settings import IslandSettings, shared_secret
from atoll.islands.sync import Sync


def check_islands(settings: IslandSettings, tasks: int) -> None:
    """Raises `UserError` for too few training tasks, a class that is no `Sync`, or a missing secret."""
    if tasks < settings.count:
        raise UserError(f"islands draw disjoint tasks, so {settings.count} of them need more than these {tasks}")
    if settings.own_class:
        sync_class = plugins.load(settings.own_class)
        if not (isinstance(sync_class, type) and issubclass(sync_class, Sync)):
            raise UserError(f"islands.syncer: {settings.own_class} is not a subclass of atoll.Sync")
    elif settings.syncer:
        shared_secret()

"""Decide whether an exception from an agent, a grader or an environment is an outage or a crash."""

import asyncio
import errno
import re
import socket
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from atoll.core import credentials
from atoll.core.errors import Crash, EpisodeFailure, FailureClass, Outage, describe

# Each client library's errors for a service that cannot be reached. They are named so that none has to be imported.
_HTTPX = {"TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError"}
_UNREACHABLE = {
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "requests": {"ConnectionError", "Timeout", "ChunkedEncodingError"},
    "urllib3": {"TimeoutError", "ProtocolError"},
    "urllib": set(),  # it keeps the socket's error as `reason`
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "openai": {"APIConnectionError"},
    "anthropic": {"APIConnectionError"},
    "redis": {"ConnectionError"},
}
_POSTGRES_DOWN = ("08", "57P", "53300")  # SQLSTATEs: a broken connection, a shutdown, too many clients
_MYSQL_DOWN = (1040, 2002, 2003, 2006)  # too many clients, no connection, the server has gone
# The statuses of a service that is busy or down. 500 is not one, since it may be the service's own crash on the reply.
_UNAVAILABLE = (408, 429, 502, 503, 504, 529)
_MACHINE_ERRORS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENOSPC, errno.EMFILE, errno.ENFILE)
_OTHER_LOOP = re.compile("(bound|attached) to a different (event )?loop")
_OURS = ("atoll", "asyncio", "contextlib")  # packages whose frames are not the user's code
MAX_FRAMES = 12  # a traceback keeps this many frames from either end of each exception


def blame(kind: FailureClass, error: BaseException) -> EpisodeFailure:
    """Return what an exception means for its episode: a `Crash`, unless it is an outage or is classified already."""
    if isinstance(error, EpisodeFailure):
        return error
    secrets = list(_credentials_in_frames(error))
    failure_type = EpisodeFailure if is_outage(error) else Crash
    failure = failure_type(kind, credentials.redact_error(describe(error), secrets))
    failure.traceback = credentials.redact_error(format_traceback(error), secrets)
    return failure


def _credentials_in_frames(error: BaseException) -> Iterator[str]:
    """Yield the credentials in the variables of the code that raised the error, which its message may quote."""
    frames = [frame for cause in _causes(error) for frame, _ in traceback.walk_tb(cause.__traceback__)]
    for frame in frames[: 4 * MAX_FRAMES]:
        if _package_of(frame) not in _OURS:
            yield from credentials.find_in_variables(frame.f_locals)
            yield from credentials.find_in_variables(frame.f_globals, depth=1)


def is_outage(error: BaseException) -> bool:
    """Return whether the exception, or one that it was raised `from`, says that a service is down."""
    return any(_says_outage(cause) for cause in _causes(error))


def is_timeout(error: BaseException) -> bool:
    """Return whether the exception, or one that it was raised `from`, says that its code stopped waiting."""
    return any("Timeout" in kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)


def in_a_client(stack: Iterable[FrameType]) -> bool:
    """Return whether code with these frames is inside a network client, and so is waiting for a service."""
    return any(_package_of(frame) in (*_UNREACHABLE, "http", "socket", "ssl") for frame in stack)


def _says_outage(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(is_outage(inner) for inner in error.exceptions)
    for kind in type(error).__mro__:
        if kind.__name__ in _UNREACHABLE.get(_package(kind.__module__), ()):
            return True
    if any(_package(kind.__module__) in _UNREACHABLE for kind in type(error).__mro__):
        reason = getattr(error, "reason", None)
        status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
        if status in _UNAVAILABLE or (isinstance(reason, OSError) and _says_outage(reason)):
            return True
    if _database_is_down(error):
        return True
    if isinstance(error, RuntimeError) and _OTHER_LOOP.search(str(error)):  # after the shared loop was given up
        return True
    if isinstance(error, BrokenPipeError):  # as from a program that the model wrote, and that reads no input
        return False
    if isinstance(error, TimeoutError) and isinstance(error.__cause__, asyncio.CancelledError):
        # An asyncio deadline may be round a service or round the reply's own work, so look at what it interrupted.
        return in_a_client(frame for cause in _causes(error) for frame, _ in traceback.walk_tb(cause.__traceback__))
    if isinstance(error, OSError) and error.errno in _MACHINE_ERRORS:
        return True
    return isinstance(error, Outage | ConnectionError | TimeoutError | socket.gaierror)


def _database_is_down(error: BaseException) -> bool:
    """These drivers have one class for a server that is down and for a query that fails, so the code decides."""
    drivers = {_package(kind.__module__) for kind in type(error).__mro__ if kind.__name__ == "OperationalError"}
    if drivers & {"psycopg", "psycopg2"}:
        state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        return not state or state.startswith(_POSTGRES_DOWN)  # without one, the server never answered
    return "pymysql" in drivers and bool(error.args) and error.args[0] in _MYSQL_DOWN


def format_traceback(error: BaseException) -> str:
    """Format a traceback without atoll's frames, and without source lines, since one of those may have a key."""
    parts = []
    for cause in _causes(error):
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        frames = list(traceback.walk_tb(cause.__traceback__))
        user_frames = [(frame, line) for frame, line in frames if _package_of(frame) not in _OURS]
        lines = [
            f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
            for frame, line in user_frames or frames
        ]
        if len(lines) > 2 * MAX_FRAMES:
            lines[MAX_FRAMES:-MAX_FRAMES] = ["  ..."]
        parts.append("\n".join(["Traceback (most recent call last):", *lines, describe(cause)]))
    return "\n\nThat was the cause of:\n\n".join(reversed(parts))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    # `__context__` is left out: code that handles an outage may then crash on the reply.
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _package(module: str) -> str:
    return module.partition(".")[0]


def _package_of(frame: FrameType) -> str:
    return _package(frame.f_globals.get("__name__", ""))

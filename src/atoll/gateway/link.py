"""Remote procedure calls, in both directions, between the run and a gateway worker.

They travel over a private socket pair. Each frame is a length, and then the JSON list [verb, call number, value].
"""

import asyncio
import base64
import json
import secrets
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

from atoll.core.errors import EpisodeFailure, LimitReached, describe
from atoll.core.images import Image, ImageSpan


class Refusal(Exception):
    """An error for the agent, with its HTTP status and the code that OpenAI's APIs give it."""

    def __init__(self, status: int, code: str | None, message: str) -> None:
        super().__init__(status, code, message)
        self.status = status
        self.code = code
        self.message = message


# These exceptions are raised again on the caller's side. Any other becomes a `Refusal` with the status 500.
_ERROR_CLASSES = {kind.__name__: kind for kind in (Refusal, LimitReached, EpisodeFailure)}


class Link:
    """One end of the connection. `handle` answers the calls of the other end."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handle: Callable[..., Awaitable[Any]]
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._handle = handle
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[list[Any]]] = {}  # our calls, by number
        self._serving: dict[int, asyncio.Task[None]] = {}  # the other end's calls, by number

    @property
    def closed(self) -> bool:
        return self._writer.is_closing()

    async def call(self, *arguments: Any) -> Any:
        """Call the other end's handler, which is cancelled if this is. Raises `ConnectionError` if that end is gone."""
        if self.closed:
            raise ConnectionError
        number = next(self._numbers)
        waiting = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            self._send("call", number, arguments)
            error, value = await waiting
        except asyncio.CancelledError:
            self._send("cancel", number, None)
            raise
        finally:
            del self._waiting[number]
        if error:
            raise _ERROR_CLASSES[error](*value)
        return value

    def tell(self, *arguments: Any) -> None:
        """Call the other end's handler without waiting for the result."""
        self._send("call", next(self._numbers), arguments)

    async def run(self) -> None:
        """Read and dispatch frames until the other end closes the connection."""
        try:
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                frame = await self._reader.readexactly(size)
                verb, number, value = _unpack(frame)
                if verb == "call":
                    task = self._serving[number] = asyncio.create_task(self._serve(number, value))
                    task.add_done_callback(lambda _, number=number: self._serving.pop(number))  # type: ignore[misc]
                elif verb == "cancel" and number in self._serving:
                    self._serving[number].cancel()
                elif verb == "done" and number in self._waiting and not self._waiting[number].done():
                    self._waiting[number].set_result(value)
        except (asyncio.IncompleteReadError, OSError):
            pass
        finally:
            self._writer.close()
            for task in self._serving.values():
                task.cancel()
            for waiting in self._waiting.values():
                if not waiting.done():
                    waiting.set_exception(ConnectionError())

    async def _serve(self, number: int, arguments: list[Any]) -> None:
        try:
            self._send("done", number, [None, await self._handle(*arguments)])
        except asyncio.CancelledError:
            self._send("done", number, ["Refusal", [401, "invalid_api_key", "the episode of this key has ended"]])
            raise
        except Exception as error:
            known = error if type(error) in _ERROR_CLASSES.values() else Refusal(500, None, describe(error))
            self._send("done", number, [type(known).__name__, known.args])

    def _send(self, *frame: Any) -> None:
        data = _pack(frame)
        if not self.closed:
            self._writer.write(len(data).to_bytes(4) + data)


def _pack(value: Any) -> bytes:
    """Encode a frame. Images go under a random key, new in each frame, so that no agent's JSON can pass for one."""
    image_key = secrets.token_hex(8)

    def encode_image(item: Any) -> Any:
        if isinstance(item, ImageSpan):
            return {image_key: [item.start, item.end, item.image]}
        if isinstance(item, Image):
            return {image_key: [item.hash, item.width, item.height, base64.b64encode(item.data).decode()]}
        raise TypeError(f"a {type(item).__name__} is not JSON")

    return (image_key + json.dumps(value, separators=(",", ":"), default=encode_image)).encode()


def _unpack(frame: bytes) -> Any:
    image_key = frame[:16].decode()
    body = frame[16:].decode()

    def decode_image(item: dict[str, Any]) -> Any:
        fields = item.get(image_key)
        if not fields:
            return item
        if len(fields) == 3:
            return ImageSpan(*fields)
        image_hash, width, height, data = fields
        return Image(image_hash, width, height, base64.b64decode(data))

    return json.loads(body, object_hook=decode_image if image_key in body else None)

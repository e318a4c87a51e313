"""Read an HTTP response's body without letting its sender fill the memory or the disk.

The caller chooses which chunks to pass. httpx's raw chunks are never decompressed, so the limit holds exactly. With its
decoded chunks, the limit counts the bytes after decompression, and is checked after each chunk.
"""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator


class TooLarge(Exception):
    """A body is over its limit."""


def limited(chunks: Iterable[bytes], max_bytes: int) -> Iterator[bytes]:
    """Yield the chunks, and raise `TooLarge` in place of the one that goes over `max_bytes`."""
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > max_bytes:
            raise TooLarge
        yield chunk


async def limited_async(chunks: AsyncIterable[bytes], max_bytes: int) -> AsyncIterator[bytes]:
    """Do what `limited` does, for an async client."""
    size = 0
    async for chunk in chunks:
        size += len(chunk)
        if size > max_bytes:
            raise TooLarge
        yield chunk


async def read_limited(chunks: AsyncIterable[bytes], max_bytes: int) -> bytes:
    """Return the whole body. Raises `TooLarge`."""
    return b"".join([chunk async for chunk in limited_async(chunks, max_bytes)])

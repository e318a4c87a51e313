"""Load the images of a request. The sender is not trusted, so it may name no local file and no private address."""

import asyncio

from atoll.core.images import MAX_BYTES, Image
from atoll.core.records import Message
from atoll.gateway.template import BadRequest
from atoll.store.web import download

MAX_IMAGES = 256
MAX_URLS = 32


async def read_images(messages: list[Message], may_fetch: bool) -> None:
    """Put an `Image` in place of each image block's URL. Raises `BadRequest`."""
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    blocks = [block for content in contents for block in content if block["type"] == "image"]
    urls = {block["image"] for block in blocks if block["image"][:5].lower() != "data:"}
    if len(blocks) > MAX_IMAGES or len(urls) > MAX_URLS:
        raise BadRequest(f"a request holds at most {MAX_IMAGES} images, and at most {MAX_URLS} of them by URL")
    if urls and not may_fetch:
        raise BadRequest("an episode with a sandbox sends images as base64: a URL would be a way out of it")
    for number, block in enumerate(blocks, 1):
        load = _fetch if block["image"] in urls else Image.from_uri
        try:
            block["image"] = await asyncio.to_thread(load, block["image"])
        except ValueError as error:
            raise BadRequest(f"image {number} cannot be used: {error}") from None


def _fetch(url: str) -> Image:
    return Image.read(download(url, MAX_BYTES, trusted=False))

"""Turn what a server sends into text and images."""

import base64
import json
import re
from collections.abc import Callable
from typing import Any

from atoll.core.environment import Observation
from atoll.core.errors import EpisodeFailure
from atoll.core.images import Image
from atoll.sandbox.limits import Capture

MAX_MESSAGE = 32 << 20  # bytes
MAX_IMAGES = 8  # in one observation
MAX_DEPTH = 64
TOO_LARGE = f"the server sent a message of over {MAX_MESSAGE >> 20} MB"
_IMAGE_FIELD = re.compile(r"screenshot|image", re.IGNORECASE)
_DATA_URI = re.compile(r"data:image/(?!svg)[\w.+-]+;base64,")
_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]{80,}")  # longer than a hash or the name of a container's image
_REMOVED = object()  # this stands in for an image that was taken out


def observe(value: Any, limit: int, redact: Callable[[str], str] = str) -> Observation:
    """Make an observation of at most `limit` bytes of text from JSON: text, content blocks, or an object of them."""
    images: list[Image] = []
    value = _simplify(value, "", images, 0)
    if isinstance(value, dict) and len(value) > 1:
        text = "\n".join(f"{key}: {_text(item)}" for key, item in value.items())
    elif isinstance(value, dict) and all(isinstance(item, str) for item in value.values()):
        text = "".join(value.values())
    else:
        text = _text(value)
    capture = Capture(limit)
    capture.add(redact(text).encode(errors="replace"))
    kept = capture.result(0)
    return Observation(f"{kept.output}\n(output cut)" if kept.truncated else kept.output, images=images)


def _text(value: Any) -> str:
    if value is None or value is _REMOVED:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _simplify(value: Any, name: str, images: list[Image], depth: int) -> Any:
    """Return the value with its blocks replaced by their text, and move its images to `images`."""
    if depth > MAX_DEPTH:
        raise EpisodeFailure("environment", f"the server sent an observation nested over {MAX_DEPTH} levels deep")
    image = _image_data(value, name)
    if image is not None:
        if len(images) == MAX_IMAGES:
            raise EpisodeFailure("environment", f"the server sent over {MAX_IMAGES} images in one observation")
        images.append(_read_image(image))
        return _REMOVED
    text = _block_text(value)
    if text is not None:
        return text
    if isinstance(value, list):
        items = [_simplify(item, name, images, depth + 1) for item in value]
        items = [item for item in items if item is not _REMOVED]
        if value and not items:
            return _REMOVED
        has_blocks = any(_block_text(item) is not None for item in value)
        return "\n".join(_text(item) for item in items) if has_blocks else items
    if isinstance(value, dict):
        fields = {key: _simplify(item, key, images, depth + 1) for key, item in value.items()}
        if depth == 0:
            fields = {key: item for key, item in fields.items() if item not in (None, "")}
        return {key: item for key, item in fields.items() if item is not _REMOVED}
    return value


def _block_text(value: Any) -> str | None:
    """Return the text of a content block of MCP, OpenAI or Anthropic. No address in one is ever fetched."""
    match value:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "resource", "resource": {"text": str(text)}}:
            return text
        case {"type": "resource", "resource": {"uri": str(uri)}} | {"type": "resource_link", "uri": str(uri)}:
            return f"[resource: {uri:.200}]"
        case {"type": "image_url" | "input_image", "image_url": {"url": str(uri)} | str(uri)}:
            return f"[image: {uri:.200}]"
        case {"type": "audio" | "image" as kind, "data": str()}:
            return f"[{kind}]"
    return None


def _image_data(value: Any, name: str) -> str | list[Any] | None:
    """Return an image's base64 or its rows of pixels, or None if the value of the field `name` is no image."""
    match value:
        case {"type": "image", "data": str(data)} | {"type": "image", "source": {"data": str(data)}}:
            return None if "svg" in str(value.get("mimeType")) else _DATA_URI.sub("", data, count=1)
        case {"type": "image_url" | "input_image", "image_url": {"url": str(uri)} | str(uri)}:
            return _image_data(uri, "")
        case {"type": "resource", "resource": {"mimeType": str(kind), "blob": str(data)}}:
            return _image_data(f"data:{kind};base64,{data}", "")
        case str() if start := _DATA_URI.match(value):
            return value[start.end() :]
        case str() if _IMAGE_FIELD.search(name) and _BASE64.fullmatch(value):
            return value
        case [[[int(), int(), int(), *_], *_], *_] if _IMAGE_FIELD.search(name):
            return value
    return None


def _read_image(data: str | list[Any]) -> Image:
    try:
        if isinstance(data, str):
            return Image.read(base64.b64decode(data))
        import numpy
        import PIL.Image

        return Image.of(PIL.Image.fromarray(numpy.array(data, numpy.uint8)))
    except (ValueError, TypeError, OverflowError) as error:
        # Going on without it would grade the policy on a screen that it never saw.
        raise EpisodeFailure("environment", f"the server sent an image that cannot be read: {error}") from None

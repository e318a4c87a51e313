"""Pass images through a chat template as markers in the text.

Each image becomes a marker that holds its hash and size, so two prompts are equal as text only if their images are
equal. The template is also given an image block before each marker, for which it writes one placeholder token. When the
text is tokenised, the markers are removed, and each placeholder is expanded to all the tokens of its image.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

from atoll.core.images import Image, ImageSpan
from atoll.core.records import Message
from atoll.core.vision import Layout

# These are Unicode noncharacters, in an order that escaped text never holds.
_OPEN = "\ufdd0\ufdd4"
_CLOSE = "\ufdd0\ufdd5"
_MARKER_FIELDS = re.compile(f"{_OPEN}(\\w+) (\\d+) (\\d+){_CLOSE}")  # the hash, width and height
_WHOLE_MARKER = re.compile(f"({_OPEN}[^{_OPEN}]+{_CLOSE})")


def to_text(parts: Iterable[str | Image], escape: Callable[[str], str]) -> str:
    """Join the parts of a message into one text, with a marker for each image."""
    pieces = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        adjacent: list[Any] = list(group)
        if is_text:
            pieces.append(escape("\n".join(adjacent)))
        else:
            pieces += [f"{_OPEN}{image.hash} {image.width} {image.height}{_CLOSE}" for image in adjacent]
    return "".join(pieces)


def hashes(text: str) -> list[str]:
    return [marker[1] for marker in _MARKER_FIELDS.finditer(text)]


def keep_last(messages: Sequence[Message], limit: int) -> list[Message]:
    """Replace all but the last `limit` images with the text `[image]`."""
    newest_first = []
    for message in reversed(messages):
        count = message["content"].count(_OPEN)
        if count > limit:
            message = {**message, "content": _MARKER_FIELDS.sub("[image]", message["content"], count - limit)}
        newest_first.append(message)
        limit = max(0, limit - count)
    return newest_first[::-1]


def to_blocks(text: str) -> list[dict[str, str]]:
    """Split a text into the content blocks that a template takes, with an image block before each marker."""
    blocks: list[dict[str, str]] = []
    for piece in _WHOLE_MARKER.split(text):
        if piece.startswith(_OPEN):
            blocks.append({"type": "image"})
        if piece:
            blocks.append({"type": "text", "text": piece})
    return blocks or [{"type": "text", "text": ""}]


def insert_placeholders(text: str, image_text: str) -> str:
    """Put what the template writes for an image before each marker, for a role that may take no image blocks."""
    return text.replace(_OPEN, image_text + _OPEN)


def expand(text: str, layout: Layout, placeholder: str) -> str:
    """Remove the markers, and replace each placeholder with all the tokens of its image. Raises `ValueError`."""
    first, *rest = _MARKER_FIELDS.sub("", text).split(placeholder)
    sizes = [(int(width), int(height)) for _, width, height in _MARKER_FIELDS.findall(text)]
    if len(sizes) != len(rest):
        raise ValueError(f"the chat template wrote {placeholder} {len(rest)} times for {len(sizes)} images")
    return first + "".join(layout.expand(*size, placeholder) + after for size, after in zip(sizes, rest, strict=True))


def locate(ids: Sequence[int], images: Iterable[Image], layout: Layout, offset: int = 0) -> list[ImageSpan]:
    """Find each image's span, from its first placeholder to its last. The ids must be rendered and not sampled."""
    positions = [offset + position for position, token in enumerate(ids) if token == layout.placeholder]
    located = []
    used = 0
    for image in images:
        count = layout.count(image.width, image.height)
        located.append(ImageSpan(positions[used], positions[used + count - 1] + 1, image))
        used += count
    return located

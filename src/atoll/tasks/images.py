"""Find and read the images of a task: in an `image` or `images` column, or in the blocks of its messages.

A reference to an image is a path, a URL or a data URI. A slot is a place for an image in the prompt: an image block,
or the placeholder `<image>`. The images of the column fill the slots that have no reference of their own.
"""

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from atoll.core.errors import UserError
from atoll.core.images import MAX_BYTES, PLACEHOLDER, Image, content, image_location, is_image_block, place_images
from atoll.core.records import Task
from atoll.core.settings import is_url
from atoll.store.objects import Store
from atoll.store.web import download
from atoll.tasks.formats import parse_json

COLUMNS = ("image", "images")
MAX_IMAGES = 64  # in one task
# A data URI, a web address, or a file name such as "cat.jpg".
_IMAGE_REFERENCE = re.compile(r"(?is)data:.*|https?://.*|.*\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic|svg)")
# The start of a PNG, JPEG, GIF, WebP, BMP or TIFF file in base64.
_BASE64_IMAGE = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD[dl]|UklGR|Qk[0-3]|SUkqA|TU0AK)[\w+/=\s-]{40}")
# A column's name such as "img", "image_path" or "photo2".
_IMAGE_LIKE_NAME = re.compile(r"(decoded_)?(image|img|picture|photo)s?[_ ]?(path|url|file|\d+)?s?")
_NO_SUCH_FILE = 'there is no such file (if the column is plain data, rename it: columns = { other = "image" })'

ReadImage = Callable[[str], Image]  # from a reference


def load_images(tasks: list[Task], place_of: Callable[[Task], str], folder: str) -> list[Task]:
    """Return the tasks with their images attached. Raises `UserError`, which names the task's place.

    Relative paths start from `folder`, which may be a URL.
    """
    columns_by_index = {}
    for index, task in enumerate(tasks):
        if may_have_images(task):
            columns = image_columns(task.data, folder)
            if columns or _has_image_blocks(task.prompt):
                columns_by_index[index] = columns
    if not columns_by_index:
        return tasks
    cache: dict[str, Image] = {}

    def read(reference: str) -> Image:
        return cache.get(reference) or cache.setdefault(reference, _read_image(reference, folder))

    def attach(index: int) -> Task:
        try:
            return _attach_images(tasks[index], columns_by_index[index], read)
        except ValueError as error:
            raise UserError(f"{place_of(tasks[index])}: {error}") from None

    with ThreadPoolExecutor(8) as pool:  # decoders and downloads let other threads run
        loaded = dict(zip(columns_by_index, pool.map(attach, columns_by_index), strict=True))
    return [loaded.get(index, task) for index, task in enumerate(tasks)]


def may_have_images(task: Task) -> bool:
    """Rule out most tasks of plain text quickly."""
    return "image" in "".join(task.data).lower() or _has_image_blocks(task.prompt)


def image_columns(data: Any, folder: str = "") -> list[str]:
    """List the columns that hold images. An `image` column that names a container's image stays plain data."""
    prompt = data.get("prompt")
    has_empty_slot = "image" in str(prompt) and None in _slots(prompt)

    def is_image(reference: str) -> bool:
        return has_empty_slot or bool(_IMAGE_REFERENCE.fullmatch(reference)) or os.path.isfile(Path(folder, reference))

    candidates = [key for key in data if key.strip().lower() in COLUMNS]
    return [key for key in candidates if any(map(is_image, _references(data[key])))]


def missing_image_problem(task: Task) -> str | None:
    """Take a task that has no image. If it seems meant to have one, say what is wrong."""
    for key, value in task.data.items():
        if _IMAGE_LIKE_NAME.fullmatch(key) and any(map(_IMAGE_REFERENCE.fullmatch, _references(value))):
            return f'the model is not shown its `{key}`: set columns = {{ image = "{key}" }}, or else rename the column'
    if None in _slots(task.prompt):
        return f"its prompt has {PLACEHOLDER}, but its row has no `image`"
    return None


def _attach_images(task: Task, columns: list[str], read: ReadImage) -> Task:
    references = [reference for key in columns for reference in _references(task.data[key])]
    slots = _slots(task.prompt)
    empty_slots = slots.count(None)
    if empty_slots not in (0, len(references)):
        raise ValueError(f"the prompt has {empty_slots} places for an image, but the row has {len(references)} images")
    if len(references) + len(slots) - empty_slots > MAX_IMAGES:
        raise ValueError(f"a task has at most {MAX_IMAGES} images")

    images = [read(reference) for reference in references]
    # The row stays plain JSON, and does not say where the files are.
    data = {key: value for key, value in task.data.items() if key not in columns}
    if isinstance(task.prompt, str):
        return replace(task, data=data, images=tuple(images))

    messages = _messages_with_images(task.prompt, iter(images), read)
    blocks = [block for message in messages if isinstance(message["content"], list) for block in message["content"]]
    images = [block["image"] for block in blocks if block["type"] == "image"]
    data["prompt"] = [message | {"content": _with_placeholders(message["content"])} for message in messages]
    return replace(task, prompt=messages, data=data, images=tuple(images))


def _messages_with_images(prompt: list[Any], column_images: Iterator[Image], read: ReadImage) -> list[dict[str, Any]]:
    """Fill every slot. If no slot takes the column's images, they go before the text of the first user message."""

    def fill(slot: dict[str, Any]) -> Image:
        reference = image_location(slot)
        return read(reference) if reference else next(column_images)

    messages = [dict(message) for message in prompt]
    for message in messages:
        parts = [part if isinstance(part, str) else fill(part) for part in _text_and_slots(message)]
        message["content"] = content(parts)
    if left_over := list(column_images):
        first = next((message for message in messages if message["role"] == "user"), messages[-1])
        if isinstance(first["content"], str):
            first["content"] = place_images(first["content"], left_over)
        else:
            first["content"] = [*content(left_over), *first["content"]]
    return messages


def _with_placeholders(blocks: Any) -> str:
    """Return a message's content as text, with the placeholder for each image."""
    return blocks if isinstance(blocks, str) else "".join(block.get("text", PLACEHOLDER) for block in blocks)


def _text_and_slots(message: dict[str, Any]) -> list[Any]:
    """Split a message into texts and image blocks. A placeholder becomes a block without a reference."""
    blocks = message.get("content") or ""
    parts: list[Any] = []
    for block in blocks if isinstance(blocks, list) else [blocks]:
        if is_image_block(block):
            parts.append(block)
            continue
        text = str(block.get("text") or "") if isinstance(block, dict) else str(block)
        for number, piece in enumerate(text.split(PLACEHOLDER)):
            if number > 0:
                parts.append({"type": "image"})
            if piece:
                parts.append(piece)
    return parts


def _slots(prompt: Any) -> list[str | None]:
    """Return the reference in each of the prompt's slots, with None for an empty slot."""
    messages = prompt if isinstance(prompt, list) else [{"content": prompt}]
    parts = (part for message in messages if isinstance(message, dict) for part in _text_and_slots(message))
    return [image_location(part) for part in parts if not isinstance(part, str)]


def _has_image_blocks(prompt: Any) -> bool:
    if not isinstance(prompt, list):
        return False
    for message in prompt:
        blocks = message.get("content")
        if isinstance(blocks, list) and any(map(is_image_block, blocks)):
            return True
    return False


def _references(value: Any) -> list[str]:
    """List the references in a column's value, which may be one image or a list of them."""
    if isinstance(value, str) and value.lstrip()[:2] in ('["', "[{", "[]", '{"'):  # a table's cell holds JSON
        try:
            value = parse_json(value)
        except ValueError:
            return [value]
    references = []
    for item in value if isinstance(value, list) else [value]:
        reference = image_location(item) if isinstance(item, dict) else item
        if not isinstance(reference, str) or not reference.strip():
            continue
        reference = reference.strip()
        is_bare_base64 = _BASE64_IMAGE.match(reference) and "." not in reference
        references.append(f"data:;base64,{reference}" if is_bare_base64 else reference)
    return references


def _read_image(reference: str, folder: str) -> Image:
    try:
        if _is_data_uri(reference):
            return Image.from_uri(reference)
        if reference.startswith("file://"):
            reference = unquote(reference.removeprefix("file://"))
        if is_url(folder) and not is_url(reference):
            reference = f"{folder}/{reference}"
        if re.match("(?i)https?://", reference):
            return Image.read(download(reference, MAX_BYTES, trusted=True))
        if is_url(reference):
            return _read_from_storage(reference)
        path = Path(folder, os.path.expanduser(reference))
        if not path.is_file():
            path = Path(folder, reference.replace("\\", "/"))  # the path may have been written on Windows
        # The file is read again when it is needed, so that a large set does not sit in memory.
        return replace(Image.read(_read_file(path)), file=partial(_read_file, path), path=os.path.abspath(path))
    except (ValueError, OSError, UserError) as error:
        name = "in the row" if _is_data_uri(reference) else repr(reference.partition("?")[0][:200])
        raise ValueError(f"the image {name} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _is_data_uri(reference: str) -> bool:
    return reference[:5].lower() == "data:"


def _read_from_storage(url: str) -> Image:
    data = Store(url).read("")
    if not data:
        raise ValueError(_NO_SUCH_FILE)
    return Image.read(data)


def _read_file(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError(_NO_SUCH_FILE)
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)

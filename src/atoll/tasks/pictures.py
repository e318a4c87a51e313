"""Find and read the images of a task: in an `image` or `images` column, or in the blocks of its messages."""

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
from atoll.core.images import MAX_BYTES, PLACEHOLDER, Image, content, is_image_block, location, placed
from atoll.core.records import Task
from atoll.core.settings import is_url
from atoll.store.objects import Store
from atoll.store.web import download
from atoll.tasks.formats import parse_json

COLUMNS = ("image", "images")
MAX_IMAGES = 64  # in one task
_NAMES_ONE = re.compile(r"(?is)data:.*|https?://.*|.*\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic|svg)")
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD[dl]|UklGR|Qk[0-3]|SUkqA|TU0AK)[\w+/=\s-]{40}")  # how each format starts
_LIKE_A_COLUMN = re.compile(r"(decoded_)?(image|img|picture|photo)s?[_ ]?(path|url|file|\d+)?s?")


def unshown(task: Task) -> str | None:
    """Why a task with no image seems meant to have one."""
    for key, value in task.data.items():
        if _LIKE_A_COLUMN.fullmatch(key) and any(map(_NAMES_ONE.fullmatch, _listed(value))):
            return f'the model is not shown its `{key}`: set columns = {{ image = "{key}" }}, or else rename the column'
    return f"its prompt has {PLACEHOLDER}, but its row has no `image`" if None in _slots(task.prompt) else None


def has_images(task: Task) -> bool:
    """Whether it may have: a quick look."""
    return "image" in "".join(task.data).lower() or _has_blocks(task.prompt)


def columns_of(data: Any, home: str = "") -> list[str]:
    """The columns that hold images. One that names something else, such as a container's image, stays plain data."""
    expected = "image" in str(data.get("prompt")) and any(each is None for each in _slots(data.get("prompt")))
    return [
        key
        for key, value in data.items()
        if key.strip().lower() in COLUMNS
        and any(expected or _NAMES_ONE.fullmatch(each) or os.path.isfile(Path(home, each)) for each in _listed(value))
    ]


def with_images(tasks: list[Task], place: Callable[[Task], str], home: str) -> list[Task]:
    """`home` is the folder or URL that relative paths start from. Raises `UserError`, naming the task's place."""
    wanted = {
        index: keys
        for index, task in enumerate(tasks)
        if has_images(task) and ((keys := columns_of(task.data, home)) or _has_blocks(task.prompt))
    }
    known: dict[str, Image] = {}

    def read(where: str) -> Image:
        return known.get(where) or known.setdefault(where, _read(where, home))

    def attach(index: int) -> Task:
        try:
            return _attach(tasks[index], wanted[index], read)
        except ValueError as error:
            raise UserError(f"{place(tasks[index])}: {error}") from None

    with ThreadPoolExecutor(8) as pool:  # decoders and downloads let other threads run
        done = dict(zip(wanted, pool.map(attach, wanted), strict=True))
    return [done.get(index, task) for index, task in enumerate(tasks)] if done else tasks


def _attach(task: Task, keys: list[str], read: Callable[[str], Image]) -> Task:
    given, slots = [each for key in keys for each in _listed(task.data[key])], _slots(task.prompt)
    if (empty := slots.count(None)) not in (0, len(given)):
        raise ValueError(f"the prompt has {empty} places for an image, but the row has {len(given)} images")
    if len(given) + len(slots) - empty > MAX_IMAGES:
        raise ValueError(f"a task has at most {MAX_IMAGES} images")
    images, prompt = [*map(read, given)], task.prompt
    if not isinstance(prompt, str):
        waiting, prompt = iter(images), [dict(message) for message in prompt]
        for message in prompt:
            parts = [part if isinstance(part, str) else _fill(part, waiting, read) for part in _parts(message)]
            message["content"] = content(parts)
        first = next((message for message in prompt if message["role"] == "user"), prompt[-1])
        if rest := list(waiting):
            had = first["content"]
            first["content"] = placed(had, rest) if isinstance(had, str) else [*content(rest), *had]
        blocks = (block for message in prompt if isinstance(message["content"], list) for block in message["content"])
        images = [block["image"] for block in blocks if block["type"] == "image"]
    # The row stays plain JSON, and does not say where the files lie.
    data = {key: value for key, value in task.data.items() if key not in keys}
    if not isinstance(prompt, str):
        data["prompt"] = [message | {"content": _shown(message["content"])} for message in prompt]
    return replace(task, prompt=prompt, data=data, images=tuple(images))


def _shown(given: Any) -> str:
    return given if isinstance(given, str) else "".join(block.get("text", PLACEHOLDER) for block in given)


def _fill(block: dict[str, Any], waiting: Iterator[Image], read: Callable[[str], Image]) -> Image:
    return read(where) if (where := location(block)) else next(waiting)


def _parts(message: dict[str, Any]) -> list[Any]:
    """Its text and its image blocks. A placeholder is a block with no image."""
    given, parts = message.get("content") or "", list[Any]()
    for block in given if isinstance(given, list) else [given]:
        if is_image_block(block):
            parts.append(block)
            continue
        text = str(block.get("text") or "" if isinstance(block, dict) else block)
        for number, piece in enumerate(text.split(PLACEHOLDER)):
            parts += [{"type": "image"}] * bool(number) + [piece] * bool(piece)
    return parts


def _slots(prompt: Any) -> list[str | None]:
    messages = prompt if isinstance(prompt, list) else [{"content": prompt}]
    parts = (part for message in messages if isinstance(message, dict) for part in _parts(message))
    return [location(part) for part in parts if not isinstance(part, str)]


def _has_blocks(prompt: Any) -> bool:
    for message in prompt if isinstance(prompt, list) else ():
        if isinstance(blocks := message.get("content"), list) and any(map(is_image_block, blocks)):
            return True
    return False


def _listed(value: Any) -> list[str]:
    if isinstance(value, str) and value.lstrip()[:2] in ('["', "[{", "[]", '{"'):  # a table's cell
        try:
            value = parse_json(value)
        except ValueError:
            return [value]
    listed = value if isinstance(value, list) else [value]
    found = (location(each) if isinstance(each, dict) else each for each in listed)
    named = (each.strip() for each in found if isinstance(each, str) and each.strip())
    return [f"data:;base64,{each}" if _BASE64.match(each) and "." not in each else each for each in named]


def _read(where: str, home: str) -> Image:
    try:
        if where[:5].lower() == "data:":
            return Image.from_uri(where)
        where = unquote(where[7:]) if where.startswith("file://") else where
        if not is_url(where) and is_url(home):
            where = f"{home}/{where}"
        if re.match("(?i)https?://", where):
            return Image.read(download(where, MAX_BYTES, trusted=True))
        if is_url(where):
            return Image.read(Store(where).read("") or _missing())
        path = Path(home, os.path.expanduser(where))
        if not path.is_file():
            path = Path(home, where.replace("\\", "/"))  # as Windows wrote it
        # Read again when it is needed, so that a large set does not sit in memory.
        return replace(Image.read(_file(path)), file=partial(_file, path), path=os.path.abspath(path))
    except (ValueError, OSError, UserError) as error:
        name = "in the row" if where[:5].lower() == "data:" else repr(where.partition("?")[0][:200])
        raise ValueError(f"the image {name} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _file(path: Path) -> bytes:
    with path.open("rb") if path.is_file() else _missing() as file:
        data: bytes = file.read(MAX_BYTES + 1)
        return data


def _missing() -> Any:
    raise ValueError('there is no such file (if the column is plain data, rename it: columns = { other = "image" })')

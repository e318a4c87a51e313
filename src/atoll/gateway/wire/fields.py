"""Read the fields of a request's JSON. Each function raises `BadRequest`, with a message that names the field."""

import json
from typing import Any

from atoll.core.images import Content, image_location, is_image_block
from atoll.gateway.parse import load_json
from atoll.gateway.template import BadRequest

Json = dict[str, Any]
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
_REQUIRED: Any = object()
_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def get_field(source: Json, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
    """Return `source[key]`, which must be of `kind`, a type or a tuple of types. Null counts as absent."""
    value = source.get(key)
    kinds = kind if isinstance(kind, tuple) else (kind,)
    if type(value) in kinds:
        return value
    if value is None and default is not _REQUIRED:
        return default
    raise BadRequest(f"{key!r} must be {' or '.join(_TYPE_NAMES[kind] for kind in kinds)}")


def get_objects(source: Json, key: str, default: Any = _REQUIRED) -> list[Json]:
    values = get_field(source, key, list, default)
    if not all(isinstance(value, dict) for value in values):
        raise BadRequest(f"{key!r} must be a list of objects")
    return values


def allow_only(source: Json, key: str, *allowed: Any) -> None:
    """Refuse the request unless the field is absent, null or one of the `allowed` values."""
    if source.get(key) not in (None, *allowed):
        choices = f": it can be {' or '.join(json.dumps(value) for value in allowed)}" if allowed else ""
        raise BadRequest(f"{key!r:.80} = {json.dumps(source[key])[:80]} is not supported{choices}")


def get_text(source: Json, key: str) -> str:
    """Read content that is a string, or a list of text parts."""
    content = get_field(source, key, (str, list), "")
    return content if isinstance(content, str) else join_text(get_objects(source, key))


def get_content(source: Json, key: str) -> Content:
    """Read content that is a string, or a list of text parts and images."""
    content = get_field(source, key, (str, list), "")
    return content if isinstance(content, str) else join_content(get_objects(source, key))


def join_text(parts: list[Json]) -> str:
    return "\n".join(_text_of_part(part) for part in parts)


def join_content(parts: list[Json]) -> Content:
    """Return one string if no part is an image. An image's block holds its URL, until `read_images` loads it."""
    images = [part for part in parts if is_image_block(part)]
    if not images:
        return join_text(parts)
    for image in images:
        if image.get("file_id") or not image_location(image):
            raise BadRequest("an image needs a URL or base64 data, and no 'file_id': no files are stored here")
        allow_only(get_field(image, "transformations", dict, {}), "oversized_image", "downsize")
    blocks: list[Json] = []
    for part in parts:
        if is_image_block(part):
            blocks.append({"type": "image", "image": image_location(part)})
        else:
            blocks.append({"type": "text", "text": _text_of_part(part)})
    return blocks


def with_prefix(prefix: str, content: Content) -> Content:
    return prefix + content if isinstance(content, str) else [{"type": "text", "text": prefix.rstrip()}, *content]


def _text_of_part(part: Json) -> str:
    if part.get("type") == "refusal":
        return get_field(part, "refusal", str)
    if part.get("type") not in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
        raise BadRequest(f"content of type {part.get('type')!r} is not supported here")
    return get_field(part, "text", str)


def get_role(message: Json, *extra_roles: str) -> str:
    role = get_field(message, "role", str)
    if role not in ("system", "developer", "user", "assistant", *extra_roles):
        raise BadRequest(f"the role {role!r} is not supported")
    return "system" if role == "developer" else role


def require_direct_call(item: Json) -> None:
    """Refuse a call or a result in a history that belongs to one of a provider's own ways to run tools."""
    allow_only(item, "caller", {"type": "direct"})
    allow_only(item, "async", False)
    allow_only(item, "toolset_name")


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """Build a call in the form that templates take, where the arguments are an object and not JSON text."""
    try:
        value = load_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise BadRequest(f"the arguments of the call {call_id!r} are not a JSON object")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": value}}


def get_max_tokens(body: Json, *keys: str) -> int | None:
    """Return the lowest limit that any of the `keys` gives."""
    values = [get_field(body, key, int, None) for key in keys]
    lowest = min((value for value in values if value is not None), default=None)
    if lowest is not None and lowest < 1:
        raise BadRequest(f"{keys[0]!r} must be at least 1")
    return lowest


def get_stops(body: Json, key: str) -> list[str]:
    value = get_field(body, key, (str, list), [])
    stops = [value] if isinstance(value, str) else value
    all_valid = all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stops)
    if len(stops) > MAX_STOPS or not all_valid:
        raise BadRequest(f"{key!r} must be at most {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters")
    return stops

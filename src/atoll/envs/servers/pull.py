"""Read the task list of an OpenEnv server, through its task API."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

from atoll.core.backoff import back_off
from atoll.core.errors import EpisodeFailure, UserError, describe
from atoll.envs.servers import provision
from atoll.envs.servers.session import ServerFull
from atoll.envs.servers.settings import OpenEnvSettings
from atoll.envs.servers.web import fetch
from atoll.tasks.formats import MAX_FILE_BYTES
from atoll.tasks.read import MAX_TASKS

PAGE_SIZE = 200
PROMPT = "Complete the task."  # for a task that only its first observation describes


async def pull(settings: OpenEnvSettings, split: str) -> list[bytes]:
    """Return one line of JSON for each task of the split. Raises `UserError`."""
    settings.headers()  # a missing key is reported before any request
    lines: list[bytes] = []
    size = 0
    try:
        async for spec in _task_specs(settings, split):
            line = settings.redacted(json.dumps(_row(spec, split, len(lines)))).encode() + b"\n"
            lines.append(line)
            size += len(line)
            if size > MAX_FILE_BYTES:
                raise UserError(f"the task list is over the limit of {MAX_FILE_BYTES >> 20} MB")
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(
            settings.redacted(f"{settings.url} does not answer as OpenEnv does: {describe(error)}")
        ) from None
    return lines


async def _task_specs(settings: OpenEnvSettings, split: str) -> AsyncIterator[Any]:
    """Yield the tasks in order: by pages, as one list, or one at a time, whichever the server offers."""
    environments = await _request(settings, "/list_environments")
    base = "/" + quote(environments[0], safe="")
    splits = [entry["name"] for entry in await _request(settings, f"{base}/splits", optional=True) or ()]
    if splits and split not in splits:
        raise UserError(settings.redacted(f"there is no split {split!r}; the server has {', '.join(splits):.300}"))
    counted = await _request(settings, f"{base}/num_tasks", {"split": split}, optional=True)
    count = None if counted is None else int(counted["num_tasks"])
    if count and count > MAX_TASKS:
        raise UserError(f"the split has {count:,} tasks, and a task set holds at most {MAX_TASKS:,}")
    index = 0
    while count is None or index < count:
        page = None
        if count:
            span = {"split": split, "start": index, "stop": min(index + PAGE_SIZE, count)}
            page = await _request(settings, f"{base}/task_range", span, optional=True)
        if page:
            specs = page["tasks"]
        elif index == 0:  # this is the whole list, though a large split may give only its start
            specs = (await _request(settings, f"{base}/tasks", {"split": split}))["tasks"]
        else:
            specs = [(await _request(settings, f"{base}/task", {"split": split, "index": index}))["task"]]
        count = count or len(specs)
        if not specs and index < count:
            raise UserError(f"the server counts {count:,} tasks, but lists only {index:,}")
        for spec in specs[: count - index]:
            yield spec
            index += 1


async def _request(settings: OpenEnvSettings, path: str, body: Any = None, optional: bool = False) -> Any:
    """Return the server's answer, with retries. An `optional` route that the server lacks gives None."""
    for failures in range(provision.ATTEMPTS):
        if failures:
            await back_off(failures, 2 * provision.PAUSE)
        try:
            async with asyncio.timeout(settings.call_timeout):
                return await fetch(settings, settings.url or "", path, body)
        except ServerFull:
            cause = "the server is too busy"
        except EpisodeFailure as failure:
            cause = failure.detail
            if cause.endswith("HTTP 501"):
                if optional:
                    return None
                raise UserError(f"{settings.url} has no task list: {cause}") from None
        except Exception as error:
            cause = f"the server cannot be reached: {describe(error)}"
    raise UserError(settings.redacted(f"{settings.url}: {cause}"))


def _row(spec: Any, split: str, index: int) -> dict[str, Any]:
    fields = spec if isinstance(spec, dict) else {}
    texts = (fields.get(key) for key in ("prompt", "instruction", "question"))
    prompt = next((text for text in texts if isinstance(text, str) and text.strip()), PROMPT)
    return {"id": f"{split}-{index}", "prompt": prompt, "reset": {"split": split, "index": index}, "task": spec}

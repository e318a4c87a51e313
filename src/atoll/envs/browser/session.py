"""An episode in the browser: the model acts and gets a screenshot in turn, and then the page's state is graded."""

import json
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from playwright.async_api import Error

from atoll.core import plugins
from atoll.core.clock import time_limit
from atoll.core.environment import Grade, Observation, Session
from atoll.core.errors import Crash, EpisodeFailure
from atoll.core.explanation import compared
from atoll.core.records import Episode, Task
from atoll.envs.actions import opening_messages, parse_action
from atoll.envs.browser.actions import ASK, BACK, USAGE, Screen, key_combination, text_to_type
from atoll.envs.browser.chromium import Chromium, cause
from atoll.envs.browser.sites import Site
from atoll.envs.browser.window import Window

MAX_COMPILED_CHECKS = 500
TASK_OVER = Observation("The task is over.", done=True)
# A check throws this when it looks for something that is not on the page.
ELEMENT_ABSENT = re.compile(r"TypeError: Cannot read properties of (null|undefined)")


@dataclass(frozen=True)
class CheckError:
    """What a task's check threw. It may be the fault of the check, or of the policy."""

    message: str


@dataclass(frozen=True)
class BrowserEnvironment:
    chromium: Chromium
    site_of: Callable[[Task], Site]
    screen: Screen
    system: str | None  # the recipe's system prompt, or None for the default
    verifier: str | None  # the user's function, which grades in place of each task's `check`

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator["BrowserSession"]:
        site = self.site_of(task)
        async with self.chromium.context(site.network_origins, self.screen.width, self.screen.height) as context:
            start_url = site.start_url(task.data.get("start", ""))
            window = Window(self.chromium, context, site, start_url)
            yield BrowserSession(self, task, window, await window.open())

    async def find_problem(self, first_task: Task, checks: Mapping[str, str]) -> str | None:
        """Open a task's page, and compile each check there without running it. `checks` maps them to task ids."""
        async with self.open(first_task) as session, session.window.working():
            devtools = await session.window.context.new_cdp_session(session.window.page)
            await devtools.send("Runtime.enable")
            for check, task_id in list(checks.items())[:MAX_COMPILED_CHECKS]:
                is_function = re.match(r"\s*(async\s+)?function\b", check)
                script = f"({check})" if is_function else check  # Playwright does the same.
                request = {"expression": script, "sourceURL": "", "persistScript": False}
                reply = await devtools.send("Runtime.compileScript", request)
                if error := reply.get("exceptionDetails"):
                    return f"the check of task {task_id!r} is not valid JavaScript: {error['exception']['description']}"
        return None


class BrowserSession(Session):
    def __init__(self, environment: BrowserEnvironment, task: Task, window: Window, first_view: Observation) -> None:
        self.environment = environment
        self.task = task
        self.window = window
        self.screen = environment.screen
        self.tools = self.screen.tools
        system = environment.system
        if system is None:
            system = f"You use a web browser. Reply with one action: {USAGE}. In a screenshot, {self.screen.axes}."
        self.messages = opening_messages(task, system, first_view.text, first_view.images)
        self.answer: str | None = None  # what the model gave with `done`
        self._uses_tools = False
        self._failure: EpisodeFailure | None = None

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        self._uses_tools = True
        try:
            return await self._step(name, self.screen.argument_text(name, arguments))
        except ValueError as error:
            return Observation(f"error: {error}")

    async def act(self, reply: str) -> Observation | None:
        action = parse_action(reply, self.tools)
        if not action:
            is_final_answer = self._uses_tools or reply.strip(" .\n").lower() == "done"
            return None if is_final_answer else Observation(f"error: reply {USAGE}")
        try:
            return await self._step(action.name, action.argument)
        except ValueError as error:
            return Observation(f"error: {error}")

    async def _step(self, name: str, argument: str) -> Observation:
        """Do one action, and return the screenshot that follows."""
        window = self.window
        if name == "done" and self.answer is None:
            self.answer = argument
        if self.answer is not None or window.site.has_ended_episode:
            return TASK_OVER
        try:
            async with window.working():
                await self._send_input(name, argument)
                view = await window.observe()
        except EpisodeFailure as failure:
            self._failure = failure  # `grade` raises it again, since an outside agent may go on regardless.
            raise
        if window.site.has_ended_episode:
            return TASK_OVER
        return replace(view, text=f"{view.text}\n{ASK}".lstrip())

    async def _send_input(self, name: str, argument: str) -> None:
        if not self.window.context.pages:
            return
        page = self.window.page
        try:
            if name == "click":
                await page.mouse.click(*self.screen.point(argument))
            elif name == "scroll":
                await page.mouse.wheel(*self.screen.scroll_distance(argument))
            elif name == "type":
                await page.keyboard.type(text_to_type(argument))
            elif key_combination(argument) == BACK:
                await self.window.go_back()
            else:
                await page.keyboard.press(key_combination(argument))
        except Error:
            if not page.is_closed():  # A popup may close itself on a click.
                raise

    async def grade(self, reply: str, episode: Episode) -> float | Grade:
        if self._failure:
            raise self._failure
        if site_grade := self.window.site.grade():
            return site_grade
        answer = reply if self.answer is None else self.answer
        result = await self._verify(answer)
        if not isinstance(result, CheckError):
            return result
        # If the check works on the page as the task opens, the policy broke it.
        async with self.environment.open(self.task) as untouched:
            if isinstance(await untouched._verify(answer), CheckError):
                raise EpisodeFailure("grader", f"the check threw {result.message}")
        return Grade(0.0, {"error": result.message})

    async def _verify(self, answer: str) -> float | Grade | CheckError:
        verifier = self.environment.verifier
        try:
            async with self.environment.chromium.slots, time_limit(self.window.timeout):
                if verifier:
                    return cast(float, await plugins.load(verifier)(self.task, answer, self.window.page))
                return await self._run_check(answer)
        except TimeoutError:
            raise EpisodeFailure("grader", f"it took over {self.window.timeout:g} s") from None
        finally:
            await self.window.require_alive()  # A score means nothing if the browser had died.

    async def _run_check(self, answer: str) -> Grade | CheckError:
        page = self.window.page
        try:
            result = await page.evaluate(self.task.data["check"], answer.encode(errors="replace").decode())
        except Error as error:
            thrown = cause(error).removeprefix("Page.evaluate: ")
            return Grade(0.0, {"error": thrown}) if ELEMENT_ABSENT.match(thrown) else CheckError(thrown)
        if not isinstance(result, int | float | None):
            raise Crash("grader", f"a check must give true, false or a number, not {result!r:.100}")
        comparison = compared("true", json.dumps(result))
        return Grade(float(result or 0), {"url": page.url[:500], **comparison})

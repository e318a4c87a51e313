"""Parse the arguments of the model's actions in the browser.

A bad argument raises `ValueError`, whose message is shown to the model.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from atoll.core.records import Tool
from atoll.envs.actions import tool, unquoted

MAX_TYPED = 1000  # characters in one action
ASK = "What is your next action?"  # Given a screenshot with no question, a small model only describes it.
BACK = "Alt+ArrowLeft"
USAGE = "click[x, y], type[text], key[Enter], scroll[down], scroll[up] or done[answer]"
_NUMBER = r"-?\d{1,9}(?:\.\d+)?"
_MODIFIERS = ("Control", "Shift", "Alt", "Meta")
_SIDES = ("Up", "Down", "Left", "Right")
_NAMED = ("Enter", "Tab", "Space", "Backspace", "Delete", "Escape", "Home", "End", "PageUp", "PageDown")
# Playwright's name for each key, by the spellings that a model may use.
_KEYS = {key.lower(): key for key in (*_MODIFIERS, *_NAMED)}
_KEYS |= {side.lower(): f"Arrow{side}" for side in _SIDES}
_KEYS |= {f"arrow{side.lower()}": f"Arrow{side}" for side in _SIDES}
_KEYS |= {"ctrl": "Control", "cmd": "Meta", "return": "Enter", "esc": "Escape", "del": "Delete"}


@dataclass(frozen=True)
class Screen:
    """The size of the page in pixels, and the coordinates in which the model points at it."""

    width: int
    height: int
    scaled: bool  # If True, coordinates run from 0 to 1000. Otherwise they are pixels.

    @property
    def extent(self) -> tuple[int, int]:
        """The largest x and y that the model may give."""
        return (1000, 1000) if self.scaled else (self.width, self.height)

    @property
    def axes(self) -> str:
        """The coordinates, explained for the model."""
        max_x, max_y = self.extent
        return f"x runs from 0 at the left to {max_x}, and y from 0 at the top to {max_y}"

    @property
    def tools(self) -> list[Tool]:
        return [
            tool("click", f"Click a point. {self.axes}.", x="number", y="number"),
            tool("type", "Type into the field that has the focus.", text="string"),
            tool("key", "Press a key, such as Enter or Control+a. Alt+Left goes back.", key="string"),
            tool("scroll", "Scroll up, down, left or right, where the last click was.", direction="string"),
            tool("done", "End the task, with the answer if it asks for one.", ["answer"], answer="string"),
        ]

    def argument_text(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Return a tool call's arguments as they would be written between the brackets of `name[...]`."""
        schemas = {schema["function"]["name"]: schema["function"]["parameters"] for schema in self.tools}
        if name not in schemas:
            raise ValueError(f"there is no tool named {name!r:.60}; the tools are {', '.join(schemas)}")
        parameters = schemas[name]["properties"]
        default = "" if name == "done" else None  # Only the answer is optional.
        values = [arguments.get(key, default) for key in parameters]
        if any(type(value) not in (str, int, float) for value in values):
            raise ValueError(f"{name} takes {' and '.join(parameters)}")
        return ", ".join(str(value) for value in values)

    def point(self, argument: str) -> tuple[float, float]:
        """Return the pixel that a click means. The far edge counts as the last pixel."""
        match = re.fullmatch(rf"[\s(\[]*(?:x ?= ?)?({_NUMBER})[\s,]+(?:y ?= ?)?({_NUMBER})[\s)\]]*", argument[:200])
        if not match:
            raise ValueError("a click takes two numbers, x and y")
        x, y = float(match[1]), float(match[2])
        max_x, max_y = self.extent
        if not (0 <= x <= max_x and 0 <= y <= max_y):
            raise ValueError(f"that is off the screen: {self.axes}")
        return min(x * self.width / max_x, self.width - 1), min(y * self.height / max_y, self.height - 1)

    def scroll_distance(self, argument: str) -> tuple[float, float]:
        """Return the pixels to scroll in x and y: three quarters of the screen, so that some of it stays in view."""
        directions = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
        direction = unquoted(argument.strip()).lower()
        if direction not in directions:
            raise ValueError("scroll up, down, left or right")
        x, y = directions[direction]
        return x * self.width * 0.75, y * self.height * 0.75


def text_to_type(argument: str) -> str:
    if len(argument) > MAX_TYPED:
        raise ValueError(f"type at most {MAX_TYPED} characters at once")
    return argument.encode(errors="replace").decode()


def key_combination(argument: str) -> str:
    """Return a combination such as `ctrl+A` in Playwright's spelling.

    It is checked here, since Playwright would leave the modifiers before an unknown key held down.
    """
    names = re.split(r"\+(?=.)", unquoted(argument.strip()[:100]))
    *modifiers, key = [_playwright_key(name.strip()) for name in names]
    if not key or not set(modifiers) <= set(_MODIFIERS):
        raise ValueError(
            f"a key is a character, an arrow or one of {', '.join(_NAMED)}, after any of Control+, Shift+, Alt+"
        )
    is_shortcut = len(key) == 1 and ("Control" in modifiers or "Meta" in modifiers)
    if is_shortcut:
        key = key.lower()
        if key == "v":
            raise ValueError("pasting is off, since all episodes share one clipboard: type the text")
    return "+".join([*modifiers, key])


def _playwright_key(name: str) -> str:
    """Return Playwright's name for a key, or an empty string if there is no such key."""
    if re.fullmatch("[!-~]", name):
        return name
    return _KEYS.get(re.sub("[ _]", "", name.lower()), "")

"""The registry of agents and environments. To add one, add the line that names its settings class."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

from atoll.algorithms.presets import PRESETS
from atoll.core.settings import REFERENCE, Settings, registry

AGENTS = registry(
    "kind",
    "atoll.agents.builtin:BuiltinSettings",
    "atoll.agents.command:CommandSettings",
    "atoll.agents.function:FunctionSettings",
    "atoll.agents.codex:CodexSettings",
    "atoll.agents.claude_code:ClaudeCodeSettings",
)
ENVS = registry(
    "kind",
    "atoll.envs.shell:ShellSettings",
    "atoll.envs.answer:AnswerSettings",
    "atoll.envs.harbor:HarborSettings",
    "atoll.envs.harness:HarnessSettings",
    "atoll.envs.taskgen:TaskgenSettings",
    "atoll.envs.taskgen:GeneratedSettings",
    "atoll.envs.servers.settings:OpenEnvSettings",
    "atoll.envs.servers.settings:McpSettings",
    "atoll.recipes.shop.text:ShopSettings",
    "atoll.recipes.shop.browser:BrowserWithShopSettings",
    "atoll.envs.file.settings:FileSettings",
)


class Variants(NamedTuple):
    """A table of the recipe whose keys depend on the value of one of them."""

    selector: str  # that key
    default: str | None
    choices: Mapping[str, type[Settings]]
    custom: type[Settings] | None = None  # for a value that names the user's own class

    def choose(self, values: Mapping[str, Any]) -> type[Settings] | None:
        chosen = values.get(self.selector, self.default)
        if not isinstance(chosen, str):
            return None
        return self.custom if REFERENCE.fullmatch(chosen) else self.choices.get(chosen)


VARIANTS = {
    "agent": Variants("kind", "builtin", AGENTS, resolve_name("atoll.agents.custom:CustomAgentSettings")),
    "algorithm": Variants("name", "grpo", PRESETS),
    "envs": Variants("kind", None, ENVS, resolve_name("atoll.envs.custom:CustomSettings")),
}

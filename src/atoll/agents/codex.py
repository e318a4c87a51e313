"""The Codex CLI as the agent. It runs inside the task's sandbox, where the gateway is the only address."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import tomli_w

from atoll.agents.outside import Assignment
from atoll.agents.packaged import INSTRUCTIONS, Launch, Package, PackagedSettings, one_prompt, system_text
from atoll.envs.harbor.config import START_SECONDS, McpServer

CONFIG_DIR = "/tmp/.codex"
# npm puts the platform's package inside the wrapper's, or beside it.
_PACKAGES = ("codex/node_modules/@openai/codex-linux-*", "codex-linux-*", "codex")


class CodexSettings(PackagedSettings):
    package: ClassVar[Package] = Package(
        title="Codex",
        command="codex",
        npm_name="@openai/codex",
        binaries=tuple(f"{package}/vendor/*-linux-*/*/codex" for package in _PACKAGES),
        truncation_message="reason: max_output_tokens",
    )

    kind: Literal["codex"] = "codex"
    """The Codex CLI that is on PATH, run inside the task's sandbox."""
    instructions: str = INSTRUCTIONS
    """Codex's system prompt. Empty for the one that it ships with, which takes several thousand tokens."""

    def launch(self, assignment: Assignment, servers: Sequence[McpServer]) -> Launch:
        files = {
            f"{CONFIG_DIR}/config.toml": tomli_w.dumps(
                self._config(assignment) | {"mcp_servers": _mcp_config(servers)}
            ),
            f"{CONFIG_DIR}/instructions.md": self.instructions,
            f"{CONFIG_DIR}/scratch/prompt.md": one_prompt(assignment.messages),
        }
        variables = {
            "CODEX_HOME": CONFIG_DIR,
            "ATOLL_API_KEY": assignment.api_key,
            "TMPDIR": f"{CONFIG_DIR}/scratch",  # Codex will not put `apply_patch` in a home under its temporary folder
            "TOKIO_WORKER_THREADS": "2",  # not one for each core: threads count against the limit on processes
        }
        return Launch(files, "exec --skip-git-repo-check --ephemeral --color never - <$TMPDIR/prompt.md", variables)

    def _config(self, assignment: Assignment) -> dict[str, Any]:
        context = assignment.limits["context"]
        reply = assignment.limits["max_tokens"]
        unused = ("goals", "view_image", "plugins", "apps", "model_catalog_lookup", "unbounded_connection_retries")
        config: dict[str, Any] = {
            "model": "policy",
            "model_provider": "atoll",
            "model_context_window": context,
            "model_auto_compact_token_limit": max(context - 2 * reply, context // 2),
            "tool_output_token_limit": min(context // 4, 10_000),
            "approval_policy": "never",
            "sandbox_mode": "danger-full-access",  # it already runs inside atoll's sandbox
            "check_for_update_on_startup": False,
            "web_search": "disabled",
            "analytics": {"enabled": False},
            "feedback": {"enabled": False},
            "otel": {"exporter": "none", "metrics_exporter": "none"},
            "include_environment_context": False,
            "include_permissions_instructions": False,
            "skills": {"include_instructions": False},
            "agents": {"enabled": False},
            "tools": {"experimental_request_user_input": {"enabled": False}},
            "features": dict.fromkeys(unused, False),
            "shell_environment_policy": {"exclude": ["ATOLL_API_KEY", "TMPDIR"]},
            "model_providers": {
                "atoll": {
                    "name": "atoll",
                    "base_url": assignment.openai_base_url,
                    "env_key": "ATOLL_API_KEY",
                    "wire_api": "responses",
                    "request_max_retries": 0,
                    "stream_max_retries": 0,
                    "stream_idle_timeout_ms": 86_400_000,  # the episode's own limit ends it
                }
            },
        }
        if self.instructions.strip():
            config["model_instructions_file"] = f"{CONFIG_DIR}/instructions.md"
        system = system_text(assignment.messages)
        if system:
            config["developer_instructions"] = system
        return config


def _mcp_config(servers: Sequence[McpServer]) -> dict[str, Any]:
    """Codex does not speak the older SSE transport, and takes only plain names."""
    config: dict[str, Any] = {}
    for server in servers:
        name = re.sub(r"[^\w-]", "_", server.name, flags=re.ASCII)
        if server.transport == "stdio":
            config[name] = {"command": server.command, "args": server.args}
        elif server.transport != "sse":
            config[name] = {"url": server.url, "http_headers": server.headers}
    return {name: table | {"startup_timeout_sec": START_SECONDS, "required": True} for name, table in config.items()}

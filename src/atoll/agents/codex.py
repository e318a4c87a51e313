"""The Codex CLI as the agent. It runs inside the task's sandbox, where the gateway is the only address."""

import shutil
from pathlib import Path
from typing import Any, Literal

import tomli_w

from atoll.agents.base import AgentSettings
from atoll.agents.outside import Assignment, relayed, require_success, run_inside, text
from atoll.core.agent import Agent, Policy
from atoll.core.environment import Session
from atoll.core.errors import UserError
from atoll.core.sampling import Budget
from atoll.core.sandbox import Needs

BINARY = "/atoll-codex/codex"
HOME = "/tmp/.codex"
INSTRUCTIONS = "You are a coding agent in a Linux shell. Use your tools to do the task, then say what you did."
_INSTALL = "install it with `npm install -g @openai/codex`"


class CodexSettings(AgentSettings):
    kind: Literal["codex"] = "codex"
    """The Codex CLI that is on PATH, run inside the task's sandbox."""
    instructions: str = INSTRUCTIONS
    """Codex's system prompt. Empty for the one that it ships with, which takes several thousand tokens."""

    def needs(self) -> Needs:
        try:
            return Needs(processes=True, mounts={BINARY: find_codex()})
        except UserError:  # `build` says so
            return Needs(processes=True)

    def build(self) -> Agent:
        find_codex()
        return self._act

    async def _act(self, policy: Policy, session: Session) -> None:
        async with relayed(policy, session) as (sandbox, assignment):
            said = [message for message in assignment.messages if message["role"] not in ("system", "developer")]
            # `codex exec` takes one prompt, so a conversation is written out.
            prompt = "\n\n".join(f"{message['role']}: " * (len(said) > 1) + text(message) for message in said)
            files = {
                "config.toml": tomli_w.dumps(self._config(assignment, policy.budget)),
                "instructions.md": self.instructions,
                "scratch/prompt.md": prompt,
            }
            await sandbox.write({f"{HOME}/{name}": content.encode() for name, content in files.items()})
            env = {
                "CODEX_HOME": HOME,
                "ATOLL_API_KEY": assignment.api_key,
                "TMPDIR": f"{HOME}/scratch",  # Codex will not put `apply_patch` in a home under its temporary folder
                "TOKIO_WORKER_THREADS": "2",  # not one for each core: threads count against the limit on processes
            }
            command = f"exec {BINARY} exec --skip-git-repo-check --ephemeral --color never - <$TMPDIR/prompt.md"
            result = await run_inside(sandbox, command, env)
        if "reason: max_output_tokens" not in result.output:  # Codex gives up on a reply that was cut off
            require_success("codex", result, inside=True)

    def _config(self, assignment: Assignment, budget: Budget) -> dict[str, Any]:
        unused = ("goals", "view_image", "plugins", "apps", "model_catalog_lookup", "unbounded_connection_retries")
        config: dict[str, Any] = {
            "model": "policy",
            "model_provider": "atoll",
            "model_context_window": budget.context,
            "model_auto_compact_token_limit": max(budget.context - 2 * budget.max_tokens, budget.context // 2),
            "tool_output_token_limit": min(budget.context // 4, 10_000),
            "approval_policy": "never",
            "sandbox_mode": "danger-full-access",  # it is inside ours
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
            config["model_instructions_file"] = f"{HOME}/instructions.md"
        if system := [text(message) for message in assignment.messages if message["role"] in ("system", "developer")]:
            config["developer_instructions"] = "\n\n".join(system)
        return config


def find_codex() -> Path:
    """The Linux binary itself. What npm puts on PATH is a Node.js script, and a sandbox may have no Node.js."""
    if not (found := shutil.which("codex")):
        raise UserError(f"there is no `codex` on PATH: {_INSTALL}")
    path = Path(found).resolve()
    # npm puts the platform's package inside the wrapper's, or beside it.
    places = ("codex/node_modules/@openai/codex-linux-*", "codex-linux-*", "codex")
    scope = path.parents[2] if path.suffix == ".js" and len(path.parents) > 2 else None
    vendored = [file for place in places if scope for file in sorted(scope.glob(f"{place}/vendor/*-linux-*/*/codex"))]
    for candidate in (path, *vendored):
        with candidate.open("rb") as file:
            if file.read(4) == b"\x7fELF":
                return candidate
    raise UserError(f"{found} is not Codex for Linux, and has no such binary beside it: on Linux, {_INSTALL}")

"""Claude Code as the agent. It runs inside the task's sandbox, where the gateway is the only address."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from atoll.agents.outside import Assignment
from atoll.agents.packaged import INSTRUCTIONS, Launch, Package, PackagedSettings, one_prompt, system_text
from atoll.envs.harbor.config import McpServer

CONFIG_DIR = "/tmp/.claude"
# Claude Code compacts when its history comes within a reply and a margin of the window that it is told.
COMPACTION_MARGIN = 13_000
LONGEST_RESERVED_REPLY = 20_000
SUMMARY_REQUEST_TOKENS = 1_500  # in the message that asks for the summary
DAY_MS = "86400000"
_FIXED_VARIABLES = {
    "ANTHROPIC_MODEL": "policy",
    "CLAUDE_CONFIG_DIR": CONFIG_DIR,
    "IS_SANDBOX": "1",  # or it would not run commands unasked as root
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",  # telemetry, error reports and updates
    "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS": "1",
    "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # a line at the start of the system prompt, which may change with a request
    "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",  # they say which requests are compactions
    "CLAUDE_CODE_MAX_RETRIES": "0",
    "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK": "1",
    # A reply may wait long for the sampler. The episode's own limit ends it.
    "API_TIMEOUT_MS": DAY_MS,
    "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS": DAY_MS,
    "CLAUDE_STREAM_IDLE_TIMEOUT_MS": DAY_MS,
}


class ClaudeCodeSettings(PackagedSettings):
    package: ClassVar[Package] = Package(
        title="Claude Code",
        command="claude",
        npm_name="@anthropic-ai/claude-code",
        binaries=("claude-code/node_modules/@anthropic-ai/claude-code-linux-*/claude", "claude-code-linux-*/claude"),
        truncation_message="output token maximum",
    )

    kind: Literal["claude-code"] = "claude-code"
    """The Claude Code that is on PATH, run inside the task's sandbox."""
    instructions: str = INSTRUCTIONS
    """Claude Code's system prompt. Empty for the one that it ships with."""
    bare: bool = True
    """Offer only `Bash`, `Edit` and `Read`, with short descriptions. All of its tools take over 10,000 tokens."""

    def launch(self, assignment: Assignment, servers: Sequence[McpServer]) -> Launch:
        prompt = one_prompt(assignment.messages)
        system = system_text(assignment.messages)
        if prompt.startswith("/"):  # it would be taken for one of Claude Code's own commands
            prompt = f" {prompt}"
        files = {f"{CONFIG_DIR}/prompt.md": prompt}
        arguments = ["--print --permission-mode bypassPermissions --no-session-persistence --disable-slash-commands"]
        arguments.append("--bare" if self.bare else "--disallowedTools WebSearch,WebFetch")
        if self.instructions.strip():
            files[f"{CONFIG_DIR}/instructions.md"] = self.instructions
            arguments.append(f"--system-prompt-file {CONFIG_DIR}/instructions.md")
        if system:
            files[f"{CONFIG_DIR}/system.md"] = system
            arguments.append(f"--append-system-prompt-file {CONFIG_DIR}/system.md")
        if servers:
            entries = {server.name: _mcp_entry(server) for server in servers}
            files[f"{CONFIG_DIR}/mcp.json"] = json.dumps({"mcpServers": entries})
            arguments.append(f"--mcp-config={CONFIG_DIR}/mcp.json")
        variables = {"ANTHROPIC_BASE_URL": assignment.anthropic_base_url, "ANTHROPIC_API_KEY": assignment.api_key}
        variables |= _FIXED_VARIABLES | _size_variables(assignment.limits["context"], assignment.limits["max_tokens"])
        return Launch(files, f"{' '.join(arguments)} <{CONFIG_DIR}/prompt.md", variables)


def _mcp_entry(server: McpServer) -> dict[str, Any]:
    if server.transport == "stdio":
        return {"type": "stdio", "command": server.command, "args": server.args}
    return {"type": "sse" if server.transport == "sse" else "http", "url": server.url, "headers": server.headers}


def _size_variables(context: int, reply: int) -> dict[str, str]:
    """Claude Code's margin is wider than a small model's context, so give it a window at which it compacts in time."""
    compact_at = max(context - reply - SUMMARY_REQUEST_TOKENS, context // 2)
    window = compact_at + min(reply, LONGEST_RESERVED_REPLY) + COMPACTION_MARGIN
    return {
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(window),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(reply),
        # One result may fill about a quarter of the context. The limit on a command's output is in characters.
        "CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS": str(min(context // 4, 25_000)),
        "BASH_MAX_OUTPUT_LENGTH": str(min(context, 30_000)),
    }

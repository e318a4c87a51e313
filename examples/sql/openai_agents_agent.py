"""The same agent on the OpenAI Agents SDK. Use agent.function=examples/sql/openai_agents_agent.py:solve."""

import sqlite3
from contextlib import suppress

import database
from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelSettings,
    OpenAIResponsesModel,
    Runner,
    ToolsToFinalOutputResult,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

TRIES = 2

set_tracing_disabled(True)  # or the SDK sends every episode to OpenAI


async def solve(job) -> str:
    """Returns the last query that the model ran."""
    db_id, queries, errors = job.fields["db_id"], [], []

    @function_tool
    def run_query(sql: str) -> str:
        """Run a SQLite query."""
        queries.append(sql)
        try:
            return str(database.run(db_id, sql)[:5])
        except sqlite3.Error as error:
            errors.append(error)
            return f"Error: {error}. Call run_query again, with a corrected query."

    system = database.instructions(db_id)
    async with AsyncOpenAI(base_url=job.openai_base_url, api_key=job.api_key) as client:
        agent = Agent(
            "sql",
            instructions=system,
            model=OpenAIResponsesModel("policy", client),
            model_settings=ModelSettings(tool_choice="required", parallel_tool_calls=False),
            reset_tool_choice=False,
            tools=[run_query],
            tool_use_behavior=lambda *_: ToolsToFinalOutputResult(is_final_output=len(queries) > len(errors)),
        )
        with suppress(MaxTurnsExceeded):
            await Runner.run(agent, job.prompt, max_turns=TRIES)
    return queries[-1] if queries else ""

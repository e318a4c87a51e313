"""The same agent on pydantic-ai. Use agent.function=examples/sql/pydantic_ai_agent.py:solve."""

import sqlite3
from contextlib import suppress

import database
import pydantic_ai
from openai import AsyncOpenAI
from pydantic_ai import Agent, ModelRetry, ToolOutput, UnexpectedModelBehavior
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

TRIES = 2

Agent.instrument_all(False)
pydantic_ai.BANNER_ENABLED = False


async def solve(job) -> str:
    """Returns the last query that the model ran."""
    db_id, queries = job.fields["db_id"], []

    def run_query(sql: str) -> str:
        """Run a SQLite query."""
        queries.append(sql)
        try:
            return str(database.run(db_id, sql)[:5])
        except sqlite3.Error as error:
            raise ModelRetry(f"Error: {error}.") from None

    system = database.instructions(db_id)
    async with AsyncOpenAI(base_url=job.openai_base_url, api_key=job.api_key) as client:
        model = OpenAIChatModel("policy", provider=OpenAIProvider(openai_client=client))
        output = ToolOutput(run_query, name="run_query")
        agent = Agent(model, instructions=system, output_type=output, retries=TRIES - 1)
        with suppress(UnexpectedModelBehavior):  # it has run out of tries
            await agent.run(job.prompt)
    return queries[-1] if queries else ""

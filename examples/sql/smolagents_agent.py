"""The same agent on smolagents, which does not trace. Use agent.function=examples/sql/smolagents_agent.py:solve."""

import sqlite3

import database
from smolagents import ActionStep, LogLevel, OpenAIModel, ToolCallingAgent, tool

TRIES = 2


def solve(job) -> str:
    """Returns the last query that the model ran, or its final answer if it ran none."""
    db_id, queries, errors = job.fields["db_id"], [], []

    @tool
    def run_query(sql: str) -> str:
        """Run a SQLite query.

        Args:
            sql: The query.
        """
        queries.append(sql)
        try:
            return str(database.run(db_id, sql)[:5])
        except sqlite3.Error as error:
            errors.append(error)
            return f"Error: {error}. Call run_query again, with a corrected query."

    system = database.instructions(db_id)
    model = OpenAIModel("policy", api_base=job.openai_base_url, api_key=job.api_key)
    agent = ToolCallingAgent([run_query], model, instructions=system, verbosity_level=LogLevel.OFF)
    for step in agent.run(job.prompt, stream=True):
        if not isinstance(step, ActionStep):
            continue
        if step.is_final_answer or len(queries) > len(errors) or step.step_number == TRIES:
            break
    return queries[-1] if queries else str(step.action_output or "")

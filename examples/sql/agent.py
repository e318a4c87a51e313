"""An ordinary LangChain agent. It writes a query, and tries again if the database refuses it."""

import sqlite3

import database
from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langchain.tools import tool
from langchain_openai import ChatOpenAI

TRIES = 2


def solve(job) -> str:
    """Returns the last query that the model ran, or its reply if it ran none."""
    db_id, queries, errors = job.fields["db_id"], [], []

    @tool
    def run_query(sql: str) -> str:
        """Run a SQLite query."""
        queries.append(sql)
        try:
            return str(database.run(db_id, sql)[:5])
        except sqlite3.Error as error:
            errors.append(error)
            return f"Error: {error}. Call run_query again, with a corrected query."

    @before_model(can_jump_to=["end"])
    def stop_when_answered(state, runtime):
        replies = sum(message.type == "ai" for message in state["messages"])
        return {"jump_to": "end"} if len(queries) > len(errors) or replies == TRIES else None

    model = ChatOpenAI(model="policy", base_url=job.openai_base_url, api_key=job.api_key)
    agent = create_agent(
        model, [run_query], system_prompt=database.instructions(db_id), middleware=[stop_when_answered]
    )
    state = agent.invoke({"messages": [("user", job.prompt)]})
    return queries[-1] if queries else state["messages"][-1].text

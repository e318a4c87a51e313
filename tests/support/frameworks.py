"""Ordinary agents on four frameworks, each a function from the gateway's base URL to the agent's answer."""

import asyncio
from typing import Literal

import agents
import pydantic_ai
import smolagents
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from smolagents.local_python_executor import CodeOutput, PythonExecutor

QUESTION = "What is the weather in Oslo? Answer in JSON if you can."
agents.set_tracing_disabled(True)


class Forecast(BaseModel):
    """The weather. It has few values, so even a random model ends it in time."""

    sky: Literal["sun", "rain"]
    windy: bool


def weather(city: Literal["Oslo", "Rome"]) -> str:
    """Look up the weather.

    Args:
        city: The city.
    """
    return f"Rain in {city}."


def chat_model(url, **options):
    return ChatOpenAI(model="policy", base_url=url, api_key="key", **options)


def langchain_agent(url, response_format=None, **options):
    agent = create_agent(chat_model(url, **options), [weather], system_prompt="Help.", response_format=response_format)
    state = agent.invoke({"messages": [("user", QUESTION)]}, {"recursion_limit": 4})
    return state["structured_response"] if response_format else state["messages"][-1].text


def langchain_structured(url, method, **options):
    return chat_model(url, **options).with_structured_output(Forecast, method=method).invoke(QUESTION)


def langchain_required(url):
    model = chat_model(url).bind_tools([weather], tool_choice="any", strict=True, parallel_tool_calls=False)
    (call,) = model.invoke(QUESTION).tool_calls
    return weather(**call["args"])


def agents_sdk(url, api=agents.OpenAIResponsesModel, stream=False, tools=(weather,), **options):
    async def run():
        async with AsyncOpenAI(base_url=url, api_key="key") as client:
            offered = [*map(agents.function_tool, tools)]
            agent = agents.Agent("helper", instructions="Help.", model=api("policy", client), tools=offered, **options)
            if not stream:
                return (await agents.Runner.run(agent, QUESTION, max_turns=3)).final_output
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=3)
            async for _ in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(run())


def agents_sdk_required(url, choice, **options):
    settings = agents.ModelSettings(tool_choice=choice, parallel_tool_calls=False)
    return agents_sdk(url, model_settings=settings, tool_use_behavior="stop_on_first_tool", **options)


def pydantic_agent(url, output=str, api=OpenAIChatModel, stream=False, tools=(weather,)):
    async def run():
        async with AsyncOpenAI(base_url=url, api_key="key") as client:
            model = api("policy", provider=OpenAIProvider(openai_client=client))
            agent = pydantic_ai.Agent(model, instructions="Help.", output_type=output, tools=tools)
            if not stream:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

    return asyncio.run(run())


class Unexecuted(PythonExecutor):
    """Takes the model's code for its answer, since no code of a model's may run outside a sandbox."""

    def send_tools(self, tools): ...

    def send_variables(self, variables): ...

    def __call__(self, code_action):
        return CodeOutput(code_action, "", is_final_answer=True)


def smolagent(url, kind=smolagents.ToolCallingAgent, **options):
    model = smolagents.OpenAIModel("policy", api_base=url, api_key="key")
    if kind is smolagents.CodeAgent:
        options["executor"] = Unexecuted()
    tools = [smolagents.tool(weather)]
    return kind(tools, model, max_steps=2, verbosity_level=smolagents.LogLevel.OFF, **options).run(QUESTION)

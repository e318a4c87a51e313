"""Ordinary agents on the real LangChain, OpenAI Agents SDK, pydantic-ai and smolagents, against the gateway."""

import asyncio
from contextlib import asynccontextmanager, suppress
from functools import partial

import anthropic
import pytest
import pytest_asyncio
from agents import MaxTurnsExceeded, ModelBehaviorError, OpenAIChatCompletionsModel
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.exceptions import OutputParserException
from langgraph.errors import GraphRecursionError
from openai import LengthFinishReasonError
from pydantic_ai import NativeOutput, UnexpectedModelBehavior
from pydantic_ai.models.openai import OpenAIResponsesModel
from smolagents import CodeAgent

from atoll.gateway import server, standalone
from atoll.gateway.gateway import GatewaySettings
from atoll.gateway.render import ChatSettings, Renderer
from atoll.model.compute import Compute
from atoll.model.hardware import choose
from atoll.model.network import Network
from atoll.model.settings import ModelSettings
from atoll.sample.engine import Engine
from tests.support import frameworks as f
from tests.support.chats import budget, renderer
from tests.support.outside import tool_call
from tests.support.scripted import ScriptedSampler

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
FORECAST, RAIN = f.Forecast(sky="rain", windy=True), "Rain in Oslo."
JSON, LOOK = FORECAST.model_dump_json(), tool_call("weather", city="Oslo")
AS_FORECAST, AS_RESULT = (tool_call(name, **FORECAST.model_dump()) for name in ("Forecast", "final_result"))
TALKS, FINAL = ([LOOK, "Wet."], "Wet."), tool_call("final_answer", answer="Wet.")

# Each agent, what a good model would reply to it, and the answer that it then gives.
FORCED = {  # these get an answer even from a random model
    "langchain-schema": (partial(f.langchain_structured, method="json_schema"), [JSON], FORECAST),
    "langchain-responses-schema": (
        partial(f.langchain_structured, method="json_schema", use_responses_api=True),
        [JSON],
        FORECAST,
    ),
    "langchain-named-tool": (partial(f.langchain_structured, method="function_calling"), [AS_FORECAST], FORECAST),
    "langchain-required": (f.langchain_required, [LOOK], RAIN),
    "agents-output": (partial(f.agents_sdk, output_type=f.Forecast, tools=()), [JSON], FORECAST),
    "agents-required": (partial(f.agents_sdk_required, choice="required"), [LOOK], RAIN),
    "agents-chat-named-streamed": (
        partial(f.agents_sdk_required, choice="weather", api=OpenAIChatCompletionsModel, stream=True),
        [LOOK],
        RAIN,
    ),
    "pydantic-output": (partial(f.pydantic_agent, output=f.Forecast, tools=()), [AS_RESULT], FORECAST),
    "pydantic-native-streamed": (
        partial(f.pydantic_agent, output=NativeOutput(f.Forecast), stream=True, tools=()),
        [JSON],
        FORECAST,
    ),
}
FREE = {
    "langchain-tools": (f.langchain_agent, *TALKS),
    "langchain-responses-streamed": (partial(f.langchain_agent, use_responses_api=True, streaming=True), *TALKS),
    "langchain-json-mode": (partial(f.langchain_structured, method="json_mode"), [JSON], FORECAST),
    "langchain-tool-strategy": (
        partial(f.langchain_agent, response_format=ToolStrategy(f.Forecast)),
        [LOOK, AS_FORECAST],
        FORECAST,
    ),
    "langchain-provider-strategy": (
        partial(f.langchain_agent, response_format=ProviderStrategy(f.Forecast)),
        [LOOK, JSON],
        FORECAST,
    ),
    "agents-tools": (f.agents_sdk, *TALKS),
    "agents-chat-tools": (partial(f.agents_sdk, api=OpenAIChatCompletionsModel), *TALKS),
    "agents-output-streamed": (partial(f.agents_sdk, output_type=f.Forecast, stream=True), [LOOK, JSON], FORECAST),
    "pydantic-tools": (f.pydantic_agent, *TALKS),
    "pydantic-responses-output": (
        partial(f.pydantic_agent, output=f.Forecast, api=OpenAIResponsesModel),
        [LOOK, AS_RESULT],
        FORECAST,
    ),
    "smolagents-tools": (f.smolagent, [LOOK, FINAL], "Wet."),
    "smolagents-streamed": (partial(f.smolagent, stream_outputs=True), [LOOK, FINAL], "Wet."),
    "smolagents-code": (partial(f.smolagent, kind=CodeAgent), ["Thought: so.\n<code>\n1\n</code>\nmore"], "1"),
    "smolagents-structured-code": (
        partial(f.smolagent, kind=CodeAgent, use_structured_outputs_internally=True),
        ['{"thought": "so", "code": "1"}'],
        "1",
    ),
}
AGENTS = FORCED | FREE
# How the frameworks give up on a reply that is cut off or makes no sense, and on a model that never ends.
GIVING_UP = (
    *(LengthFinishReasonError, OutputParserException, GraphRecursionError),
    *(ModelBehaviorError, MaxTurnsExceeded, UnexpectedModelBehavior),
)


@pytest.fixture(autouse=True)
def refusals(monkeypatch):
    """No request is refused, not even one whose error the framework hides."""
    seen, refusal = [], server._refusal
    monkeypatch.setattr(server, "_refusal", lambda error: seen.append(error) or refusal(error))
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    yield
    assert not seen


@asynccontextmanager
async def serving(chat, sampler):
    url, limits = asyncio.Future(), budget(max_tokens=120, context=30_000)
    task = asyncio.create_task(
        standalone.serve(chat, sampler, GatewaySettings(), limits, key="key", ready=url.set_result)
    )
    try:
        yield f"{await url}/v1"
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def random_model(models):
    folder = models()
    with Compute() as compute:
        hardware = await compute(choose, ModelSettings(name=str(folder), precision="fp32"))
        engine = Engine(await compute(Network.for_sampling, folder, hardware, None, None), compute)
        running = asyncio.create_task(engine.run())
        async with serving(Renderer.load(folder, ChatSettings()), engine) as url:
            yield url
        running.cancel()
        await asyncio.wait([running])


@pytest.mark.parametrize("name", AGENTS)
async def test_with_good_replies_an_agent_gets_its_answer(name):
    agent, replies, answer = AGENTS[name]
    chat = renderer("qwen3")
    sampler = ScriptedSampler(chat, [f"<think>\nhm\n</think>\n\n{reply}" for reply in replies])
    async with serving(chat, sampler) as url:
        assert await asyncio.to_thread(agent, url) == answer
    assert not sampler.script
    if len(replies) == 2:
        first, second = (request.prompt_ids for request in sampler.requests)
        assert RAIN in chat.decode(second)
        if not name.startswith("smolagents"):  # which writes its own account of each call into the history
            sampled = first + sampler.completions[0].ids
            assert second[: len(sampled)] == sampled


@pytest.mark.parametrize("name", FORCED)
async def test_a_random_model_gives_what_an_agent_demands(random_model, name):
    answer = await asyncio.to_thread(FORCED[name][0], random_model)
    assert isinstance(answer, f.Forecast) if FORCED[name][2] is FORECAST else answer.startswith("Rain in ")


@pytest.mark.parametrize("name", FREE)
async def test_no_request_is_refused_whatever_a_random_model_says(random_model, name):
    with suppress(*GIVING_UP):
        await asyncio.to_thread(FREE[name][0], random_model)


async def test_a_random_model_gives_what_anthropics_sdk_demands(random_model):
    request = {"model": "policy", "max_tokens": 120, "messages": [{"role": "user", "content": f.QUESTION}]}
    tool = {"name": "tell", "strict": True, "input_schema": anthropic.transform_schema(f.Forecast)}
    choice = {"type": "tool", "name": "tell", "disable_parallel_tool_use": True}
    async with anthropic.AsyncAnthropic(base_url=random_model, api_key="key") as client:
        parsed = await client.messages.parse(**request, output_format=f.Forecast)
        (call,) = (await client.messages.create(**request, tools=[tool], tool_choice=choice)).content
    assert isinstance(parsed.parsed_output, f.Forecast) and f.Forecast(**call.input)

"""SmolLM2 with no script. Its template has no tools, and constraints make the outcome certain."""

import asyncio
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from server.served import KEY, start
from support import SMOL

pytestmark = pytest.mark.slow

RESULT = "It is sunny and bright there, with a clear blue sky. " * 12  # most of its prompt


class Verdict(pydantic.BaseModel):
    sky: Literal["sunny", "rainy"]
    needs_umbrella: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = tmp_path_factory.mktemp("smol") / "serve.log"
    with start(SMOL, log, "--max_batch_size=1", "--max_seq_len=1024") as own:
        yield own


def test_an_agent_calls_its_tool_and_gives_a_typed_answer(server):
    import agents

    cities = []

    @agents.function_tool
    def get_weather(city: Literal["Oslo", "Lima"]) -> str:
        """Gives a city's weather."""
        cities.append(city)
        return RESULT

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            agent = agents.Agent(
                name="Forecaster",
                model=agents.OpenAIResponsesModel("tiny", client),
                tools=[get_weather],
                output_type=Verdict,
            )
            once = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False)
            caller = agent.clone(model_settings=once, tool_use_behavior="stop_on_first_tool")
            first = await agents.Runner.run(caller, "What is the weather in Lima?")
            judge = agent.clone(model_settings=agents.ModelSettings(tool_choice="none"))
            return await agents.Runner.run(judge, first.to_input_list())

    second = asyncio.run(run())
    assert cities in (["Oslo"], ["Lima"])
    assert isinstance(second.final_output, Verdict)
    assert second.context_wrapper.usage.input_tokens > len(RESULT.split())


def test_anthropic_gets_a_typed_answer(server):
    messages = [{"role": "user", "content": "It is sunny. Do I need an umbrella?"}]
    with anthropic.Anthropic(base_url=server.url, api_key=KEY) as client:
        reply = client.messages.parse(
            model="tiny", max_tokens=256, messages=messages, output_format=Verdict
        )
    assert (type(reply.parsed_output), reply.stop_reason) == (Verdict, "end_turn")

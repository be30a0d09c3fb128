"""Agent frameworks, with their defaults, against the scripted model.

Only the slow tier's environment has them, so each is imported where it is used.
"""

import asyncio

import openai
import pytest
from clients.scripted import PROSE, SKIES
from clients.weather import ANSWER, CONTEXT, Forecast
from server.served import KEY
from support import assert_close, load

pytestmark = pytest.mark.slow


@pytest.fixture
def endpoint(server):
    return {"base_url": f"{server.url}/v1", "api_key": KEY}


@pytest.mark.parametrize("use_responses", [None, False], ids=["default", "chat"])
def test_openai_agents(endpoint, task, streams, use_responses):
    import agents

    agent = agents.Agent(
        name="Forecaster",
        instructions="Be brief.",
        model="tiny",
        tools=[agents.function_tool(task.get_weather)],
        output_type=Forecast,
    )

    async def run():
        async with openai.AsyncOpenAI(**endpoint) as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=use_responses)
            config = agents.RunConfig(model_provider=provider)
            if not streams:
                return await agents.Runner.run(agent, task.question, run_config=config)
            result = agents.Runner.run_streamed(agent, task.question, run_config=config)
            events = [e.data async for e in result.stream_events() if hasattr(e, "data")]
            text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
            assert Forecast.model_validate_json(text) == ANSWER
            return result

    result = asyncio.run(run())
    agents.flush_traces()  # any that there are would be sent now, while the test watches
    assert result.final_output == ANSWER
    # Its chat model drops the reasoning.
    task.check_loop(keeps_reply=use_responses is None or not task.reasons)


@pytest.mark.parametrize("kind", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(server, endpoint, task, streams, kind):
    import pydantic_ai
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    def provider(_):
        if kind == "anthropic":
            return AnthropicProvider(base_url=server.url, api_key=KEY)
        return OpenAIProvider(**endpoint)

    agent = pydantic_ai.Agent(
        pydantic_ai.models.infer_model(f"{kind}:tiny", provider),
        instructions="Be brief.",
        tools=[task.get_weather],
        output_type=Forecast,
    )

    async def run():
        async with agent:
            if not streams:
                return (result := await agent.run(task.question)).output, result.response
            async with agent.run_stream(task.question) as result:
                return await result.get_output(), result.response

    output, response = asyncio.run(run())
    assert (output, response.tool_calls[0].tool_name) == (ANSWER, "final_result")
    assert (response.thinking is not None) == task.reasons
    task.check_loop()


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # of its own `parsed`
@pytest.mark.parametrize("use_responses_api", [None, True], ids=["default", "responses"])
def test_langchain(endpoint, task, streams, use_responses_api):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="tiny", use_responses_api=use_responses_api, **endpoint)
    get_weather = tool(task.get_weather)

    def ask(runnable, messages):
        if not streams:
            return runnable.invoke(messages)
        first, *rest = runnable.stream(messages)
        return sum(rest, first)

    messages = [("user", task.question)]
    messages.append(reply := ask(model.bind_tools([get_weather]), messages))
    messages += map(get_weather.invoke, reply.tool_calls)
    assert ask(model.bind_tools([get_weather]), messages).text == PROSE
    # It keeps reasoning only from a whole response.
    task.check_loop(keeps_reply=not task.reasons or (use_responses_api and not streams))

    with_both = model.bind_tools([get_weather], response_format=Forecast, strict=True)
    assert Forecast.model_validate_json(ask(with_both, messages).text) == ANSWER
    assert ask(model.with_structured_output(Forecast), task.report) == ANSWER


@pytest.mark.parametrize("use_responses_api", [None, True], ids=["default", "responses"])
def test_langchain_knows_an_overlong_prompt(endpoint, streams, use_responses_api):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="tiny", use_responses_api=use_responses_api, **endpoint)
    with pytest.raises(ContextOverflowError):
        list(model.stream("hail " * CONTEXT)) if streams else model.invoke("hail " * CONTEXT)


def test_langchain_embeddings(endpoint, scripted_folder):
    from langchain_openai import OpenAIEmbeddings

    # By default it would download OpenAI's vocabulary, and send ids from that.
    embeddings = OpenAIEmbeddings(model="tiny", check_embedding_ctx_length=False, **endpoint)
    texts = [PROSE, "Oslo"]
    with load(scripted_folder) as llm:
        assert_close(embeddings.embed_documents(texts), llm.embed(texts))


@pytest.fixture
def smol_model(endpoint):
    import smolagents

    model = smolagents.OpenAIServerModel("tiny", api_base=endpoint["base_url"], api_key=KEY)
    with model.client:
        yield model


def test_smolagents_calls_tools(smol_model, task, streams):
    import smolagents

    tools = [smolagents.tool(task.get_weather)]
    agent = smolagents.ToolCallingAgent(tools, smol_model, stream_outputs=streams)
    assert agent.run(task.question) == PROSE
    task.check_loop(keeps_reply=False)  # it writes the calls in words of its own


def test_smolagents_writes_code_as_json(smol_model, task, streams):
    import smolagents

    agent = smolagents.CodeAgent(
        [smolagents.tool(task.get_weather)],
        smol_model,
        stream_outputs=streams,
        use_structured_outputs_internally=True,
    )
    assert agent.run(task.question, max_steps=1) == SKIES["Oslo"]

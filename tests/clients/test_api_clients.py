"""OpenAI's and Anthropic's own clients, with their defaults, against the scripted model."""

import json
import socket

import anthropic
import openai
import pytest
from clients.scripted import PROSE
from clients.weather import ANSWER, Forecast
from server.served import KEY


class Place(openai.BaseModel):
    city: str


TOOL = openai.pydantic_function_tool(Place, name="get_weather")


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as own:
        yield own


@pytest.fixture(scope="module")
def messages_client(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY) as own:
        yield own


def test_chat_completions(client, task, streams):
    def ask(**request):
        if not streams:
            return client.chat.completions.parse(model="tiny", **request).choices[0].message
        with client.chat.completions.stream(model="tiny", **request) as stream:
            return stream.get_final_completion().choices[0].message

    messages = [{"role": "user", "content": task.question}]
    messages.append(reply := ask(messages=messages, tools=[TOOL]))
    assert (getattr(reply, "reasoning", None) or "") == task.thought
    for call in reply.tool_calls:
        sky = task.get_weather(call.function.parsed_arguments.city)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": sky})
    assert ask(messages=messages, tools=[TOOL]).content == PROSE
    task.check_loop()
    assert ask(messages=messages, tools=[TOOL], response_format=Forecast).parsed == ANSWER


def test_responses(client, task, streams):
    def ask(**request):
        if not streams:
            return client.responses.parse(model="tiny", tools=[TOOL], **request)
        with client.responses.stream(model="tiny", tools=[TOOL], **request) as stream:
            return stream.get_final_response()

    reply = ask(input=task.question)
    thoughts = [part.text for x in reply.output if x.type == "reasoning" for part in x.content]
    assert "".join(thoughts) == task.thought
    results = [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": task.get_weather(**json.loads(item.arguments)),
        }
        for item in reply.output
        if item.type == "function_call"
    ]
    assert ask(input=results, previous_response_id=reply.id).output_text == PROSE
    task.check_loop()
    history = [{"role": "user", "content": task.question}, *reply.output, *results]
    assert ask(input=history, text_format=Forecast).output_parsed == ANSWER


def test_messages(messages_client, task, streams):
    request = {"model": "tiny", "max_tokens": 2048}
    if task.reasons:
        request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    runner = messages_client.beta.messages.tool_runner(
        messages=[{"role": "user", "content": task.question}],
        tools=[anthropic.beta_tool(task.get_weather)],
        stream=streams,
        **request,
    )
    *thinking, text = runner.until_done().content
    assert ("".join(block.thinking for block in thinking), text.text) == (task.thought, PROSE)
    task.check_loop()

    request |= {"messages": [{"role": "user", "content": task.report}], "output_format": Forecast}
    if streams:
        with messages_client.messages.stream(**request) as stream:
            assert stream.get_final_message().parsed_output == ANSWER
    else:
        assert messages_client.messages.parse(**request).parsed_output == ANSWER


def test_no_other_address_can_be_reached(blocked):
    with socket.create_server(("127.0.0.1", 0)) as other, socket.socket() as own:
        address = other.getsockname()
        for connect in (own.connect, socket.create_connection):
            with pytest.raises(ConnectionRefusedError, match="not the test's server"):
                connect(address)
            assert blocked.pop() == address

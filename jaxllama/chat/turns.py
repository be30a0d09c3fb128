"""Other ways to say a conversation, for chat formats that cannot take it as it is."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxllama.chat.messages import (
    TOOL_ROLES,
    Message,
    Tool,
    ToolCall,
    content_text,
    parse_arguments,
    with_suffix,
)
from jaxllama.chat.reasoning import ReasoningMarkers
from jaxllama.chat.tool_formats import PLAIN, ToolFormat, as_json
from jaxllama.errors import PromptError

_MISTRAL_ID_LENGTH = 9
# Tried on SmolLM2-360M. Given a tool as a JSON object, it copies that in place of a call. Without
# the example it seldom calls, and without the words after a result it only calls again.
_BEFORE_TOOLS = "You can call these functions:"
_AFTER_TOOLS = (
    "When a function can answer the request, do not answer yourself. Reply with only the call, as "
    "JSON.\n\nAn example, with another function:\nUser: What time is it in Tokyo?\n"
    'Assistant: {"name": "NAME", "arguments": {"city": "Tokyo"}}'
)
_AFTER_RESULTS = (
    "\n\nUse this result to answer the question in words, unless you need another function."
)


def with_calls_in_content(
    message: Message, tool_format: ToolFormat, markers: ReasoningMarkers | None
) -> Message:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [ToolCall(each["name"], parse_arguments(each["arguments"])) for each in functions]
    text, written = content_text(message), tool_format.write(calls)
    if tool_format.opening:
        parts, gap = [text, written], tool_format.padding
    else:  # Plain JSON is a call only at the start of an answer, so the text goes after it.
        answer = text[markers.answer_start(text) if markers else 0 :].lstrip()
        parts, gap = [text.removesuffix(answer), written, answer], "\n"
    text = gap.join(filter(None, parts))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}


def with_role(messages: Sequence[Message], old: Collection[str], new: str) -> list[Message]:
    return [{**m, "role": new} if m["role"] in old else m for m in messages]


def with_results_as_user_text(messages: Sequence[Message]) -> list[Message]:
    turns: list[Message] = []
    follows_result = False
    for message in messages:
        if is_result := message["role"] in TOOL_ROLES:
            message = {"role": "user", "content": f"The function returned: {content_text(message)}"}
        if (is_result or follows_result) and turns and turns[-1]["role"] == message["role"]:
            # Many formats demand that the roles alternate.
            message = with_prefix(content_text(turns.pop()), message)
        turns.append(message)
        follows_result = is_result
    return turns


def with_users_joined(messages: Sequence[Message]) -> list[Message]:
    """For a format that demands that the roles alternate."""
    turns: list[Message] = []
    for message in messages:
        if turns and turns[-1]["role"] == message["role"] == "user":
            message = with_prefix(content_text(turns.pop()), message)
        turns.append(message)
    return turns


def with_tools_as_text(
    messages: Sequence[Message], markers: ReasoningMarkers | None
) -> list[Message]:
    """For a format that knows no tools: calls as the assistant's JSON, results as the user's."""
    return with_results_as_user_text([with_calls_in_content(m, PLAIN, markers) for m in messages])


def with_tools_offered(
    messages: Sequence[Message], tools: Sequence[Tool], default_system: str | None
) -> list[Message]:
    """Tells such a format's model of its tools, after the system's text. `default_system` is None
    if the format has no place for that, and the tools then begin the user's first turn.

    Neither the place nor the words depend on later turns or on `tool_choice`, so each prompt of a
    tool loop begins with the one before it, and is found in the prefix cache.
    """
    described = [_described(tool["function"]) for tool in tools]
    # A small model bends a tool's name to look like the example's.
    has_getter = any(tool["function"]["name"].startswith("get_") for tool in tools)
    after = _AFTER_TOOLS.replace("NAME", "get_clock" if has_getter else "tell_time")
    offer = "\n\n".join([_BEFORE_TOOLS, *described, after])
    next_roles = [*(message["role"] for message in messages[1:]), "assistant"]
    turns = [
        with_suffix(m, _AFTER_RESULTS) if m["role"] in TOOL_ROLES and role == "assistant" else m
        for m, role in zip(messages, next_roles, strict=True)
    ]
    if default_system is not None:
        system = content_text(turns.pop(0)) if turns[0]["role"] == "system" else default_system
        return [{"role": "system", "content": "\n\n".join(filter(None, (system, offer)))}, *turns]
    first = next((i for i, turn in enumerate(turns) if turn["role"] == "user"), None)
    if first is None:
        raise PromptError("This model is told of its tools in a user's turn. Add one to messages.")
    turns[first] = with_prefix(offer, turns[first])
    return turns


def _described(function: Mapping[str, Any]) -> str:
    name, schema = function["name"], function.get("parameters", {})
    lines = [f"{name}: {function.get('description', '')}".rstrip()]
    for key, what in (("parameters", "arguments"), ("return", "result")):
        if key in function:
            lines.append(f"Schema of its {what}: {as_json(function[key])}")
    keys = schema.get("required") or schema.get("properties")
    arguments = ", ".join(f'"{key}": ...' for key in keys) if isinstance(keys, list | dict) else ""
    lines.append(f"Call: {PLAIN.before}{name}{PLAIN.between}{{{arguments}}}{PLAIN.after}")
    return "\n".join(lines)


def with_prefix(text: str, message: Message) -> Message:
    return {**message, "content": f"{text}\n\n{content_text(message)}"}


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates demand ids of nine characters. A result with none answers the oldest
    open call."""
    short: dict[str, str] = {}
    unanswered: collections.deque[str] = collections.deque()

    def shortened(given: Any, otherwise: str) -> str:
        if isinstance(given, str) and len(given) == _MISTRAL_ID_LENGTH:
            return given
        key = str(given or otherwise)
        return short.setdefault(key, f"call{len(short):05}")

    result = []
    for i, message in enumerate(messages):
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            renamed = [call | {"id": shortened(call.get("id"), f" {i} {j}")} for j, call in calls]
            unanswered = collections.deque(call["id"] for call in renamed)
            message = {**message, "tool_calls": renamed}
        elif message["role"] in TOOL_ROLES:
            answered = shortened(message.get("tool_call_id") or next(iter(unanswered), ""), f" {i}")
            if answered in unanswered:
                unanswered.remove(answered)
            message = {**message, "tool_call_id": answered}
        result.append(message)
    return result

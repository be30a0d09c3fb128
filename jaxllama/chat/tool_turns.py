"""Brings a conversation's calls and results into the form that a chat format can lay out."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxllama.chat.messages import TOOL_ROLES, Message
from jaxllama.chat.notations import ToolCall
from jaxllama.chat.tool_calls import parse_arguments
from jaxllama.errors import PromptError
from jaxllama.utils.checks import brief
from jaxllama.utils.text import plain_data

_EXAMPLE = '{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}'
_ID_LENGTH = 9


def with_checked_calls(message: Message, index: int) -> Message:
    """Each call gets OpenAI's shape. Its arguments stay a dict or the JSON of one."""
    calls = message.get("tool_calls")
    if not calls:
        return {key: value for key, value in message.items() if key != "tool_calls"}
    place = f"messages[{index}].tool_calls"
    if message["role"] != "assistant" or not isinstance(calls, list | tuple):
        raise PromptError(f"{place} must be a list like [{_EXAMPLE}], in an assistant's turn.")
    checked = [_checked_call(call, f"{place}[{i}]") for i, call in enumerate(calls)]
    return {**message, "tool_calls": checked}


def _checked_call(given: Any, place: str) -> dict[str, Any]:
    if isinstance(given, ToolCall):
        given = {"function": {"name": given.name, "arguments": given.arguments}}
    match call := plain_data(given, place, PromptError):
        case {"function": {"name": str()} as function}:
            pass
        case {"name": str(name)}:
            function = {"name": name, "arguments": call.get("arguments")}
        case _:
            raise PromptError(f"{place} must be a ToolCall or like {_EXAMPLE}, got {brief(given)}.")
    if function.get("arguments") in (None, ""):
        function["arguments"] = {}
    try:
        parse_arguments(function["arguments"])
    except ValueError:
        raise PromptError(
            f"{place} has the arguments {brief(function['arguments'])}. Give a dict, or the JSON "
            "of one."
        ) from None
    return call | {"type": call.get("type", "function"), "function": function}


def with_arguments(messages: Sequence[Message], change: Callable[[Any], Any]) -> list[Message]:
    def changed(call: Mapping[str, Any]) -> dict[str, Any]:
        new = {"arguments": change(call["function"]["arguments"])}
        return {**call, **(new if "arguments" in call else {}), "function": call["function"] | new}

    return [
        {**m, "tool_calls": list(map(changed, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def calls_of(message: Message) -> list[ToolCall]:
    functions = [call["function"] for call in message["tool_calls"]]
    return [ToolCall(each["name"], parse_arguments(each["arguments"])) for each in functions]


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates demand ids of nine characters. A result with none answers the oldest
    open call."""
    short: dict[str, str] = {}
    unanswered: collections.deque[str] = collections.deque()

    def shortened(given: Any, otherwise: str) -> str:
        if isinstance(given, str) and len(given) == _ID_LENGTH:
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
        elif message["role"] in TOOL_ROLES and (message.get("tool_call_id") or unanswered):
            answered = shortened(message.get("tool_call_id") or unanswered[0], "")
            if answered in unanswered:
                unanswered.remove(answered)
            message = {**message, "tool_call_id": answered}
        result.append(message)
    return result

"""Gives a data set's tools and calls the shapes that a chat takes.

Arrow gives every object in a column the keys of all the others, with nulls. So data sets either
store tools and calls as strings of JSON, or have nulls in them that no model should learn.
"""

import json
from collections.abc import Mapping
from typing import Any

from jaxllama.chat.messages import checked_tools
from jaxllama.chat.tool_arguments import json_types
from jaxllama.errors import PromptError
from jaxllama.utils import strict_json
from jaxllama.utils.checks import brief, is_empty
from jaxllama.utils.text import count_characters

_MAY_BE_NULL = ("default", "const")  # in a JSON schema


def from_json(value: Any, name: str) -> Any:
    """A value that may be stored as its JSON."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value, object_pairs_hook=strict_json.marking_repeats)
    except (ValueError, RecursionError) as e:
        raise PromptError(f"{name} is {brief(value)}, which is not JSON ({e}). Mend it.") from None
    strict_json.check(parsed)
    return parsed


def as_call_turn(value: str, name: str) -> dict[str, Any]:
    """From ShareGPT's `function_call`, whose value is the JSON of a call or of several."""
    calls = from_json(value, name)
    calls = calls if isinstance(calls, list) else [calls]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def with_tools(messages: Any, tools: Any) -> dict[str, Any]:
    """`messages`, and `tools` if there are any. What is malformed is left for a chat to refuse."""
    count_characters([messages, tools])  # which refuses what is too deep for recursion
    tools = None if is_empty(tools) else from_json(tools, "tools")
    if isinstance(tools, list | tuple):
        tools = [_as_tool(from_json(tool, f"tools[{i}]")) for i, tool in enumerate(tools)]
    toolset = checked_tools(tools)
    functions = toolset.allowed if toolset else {}
    if isinstance(messages, list):
        messages = [_with_calls(turn, i, functions) for i, turn in enumerate(messages)]
    return {"messages": messages} | ({"tools": tools} if toolset else {})


def _as_tool(tool: Any) -> Any:
    tool = _without_nulls(tool)
    is_bare = isinstance(tool, dict) and "function" not in tool and "name" in tool
    if not is_bare:
        return tool
    function = {key: value for key, value in tool.items() if (key, value) != ("type", "function")}
    return {"type": "function", "function": function}


def as_list(value: Any) -> Any:
    """pandas gives a Parquet file's lists as arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


def _without_nulls(value: Any) -> Any:
    if isinstance(value := as_list(value), Mapping):
        kept = (key for key in value if value[key] is not None or key in _MAY_BE_NULL)
        return {key: _without_nulls(value[key]) for key in kept}
    return list(map(_without_nulls, value)) if isinstance(value, list | tuple) else value


def _with_calls(turn: Any, index: int, functions: Mapping[str, Any]) -> Any:
    if not isinstance(turn, Mapping) or not (given := turn.get("tool_calls")):
        return turn
    calls = from_json(given, f"messages[{index}].tool_calls")
    if isinstance(calls, list | tuple):
        calls = [_as_call(call, functions) for call in calls]
    return {**turn, "tool_calls": calls}


def _as_call(given: Any, functions: Mapping[str, Any]) -> Any:
    """For a call and for its `function`, either of which may hold the name and the arguments."""
    if not isinstance(given, Mapping):
        return given
    match call := {key: value for key, value in given.items() if value is not None}:
        case {"function": function}:
            call["function"] = _as_call(function, functions)
        case {"name": str(name), "arguments": arguments} if name in functions:
            schema = functions[name].get("parameters", {})
            call["arguments"] = _as_declared(arguments, schema, schema)
    return call


def _as_declared(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    """Arguments without those nulls for which their schema has no place."""
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(value := as_list(value), list):
        return [_as_declared(item, schema.get("items"), root) for item in value]
    if not isinstance(value, Mapping):
        return value
    declared = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}

    def may_be_null(key: str) -> bool:
        own = declared.get(key)
        if not isinstance(own, Mapping):
            return False
        types = json_types(own, root)
        return not types or "null" in types or bool(own.get("nullable"))

    return {
        key: _as_declared(item, declared.get(key), root)
        for key, item in value.items()
        if item is not None or may_be_null(key)
    }

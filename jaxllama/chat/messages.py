"""Checks the messages and tools of a chat request, which have OpenAI's shapes, and reads them."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

from jaxllama.errors import PromptError, SettingError, error_context
from jaxllama.utils.checks import brief, is_empty
from jaxllama.utils.text import count_characters, plain_data

Message = Mapping[str, Any]
Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any] | None
# A conversation's text ends in the prompt for a reply, inside its last message, or after that.
Ending = Literal["prompt", "continued", "finished"]

ROLES = ("system", "user", "assistant")
TOOL_ROLES = ("tool", "ipython")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TOOL_NAME = r"[A-Za-z0-9_.-]{1,128}"
MAX_TOOLS = 128

# Keys of OpenAI's that no template reads, each with the key to use instead.
_UNREAD = {"function_call": "tool_calls", "refusal": "content"}
_MEDIA = re.compile(r"(?:input_)?(image|video|audio)(?:s|_url|_urls|_pil|_embeds|_data)?")
# transformers adds "return" when it describes a Python function.
_FIELDS = {"name": str, "description": str, "parameters": dict, "strict": bool, "return": dict}
_MESSAGE = '{"role": "user", "content": "Hi"}'
_CALL = '{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}'
_TOOL = '{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}'


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ToolCallDelta:
    """A piece of a reply's call number `index`. A call's `arguments` join to their JSON.

    Those of a call that proves cut or malformed never do, and it is not among the reply's calls.
    """

    index: int
    name: str  # whole in a call's first piece, and "" in later ones
    arguments: str


def check_messages(messages: object, is_finished: bool = False) -> None:
    """Clients send an empty reply back without content. In a finished conversation, which is for
    training, that is more likely a hole in the data."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise PromptError(f"messages must be a non-empty list, such as [{_MESSAGE}].")
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise PromptError(f"messages[{i}] must be a mapping with a role, such as {_MESSAGE}.")
        _refuse_media(message, i)
        count_characters(message)
        for key in (key for key in _UNREAD if message.get(key)):
            raise PromptError(f"messages[{i}] has {key!r}. Give it under {_UNREAD[key]}.")
        content = message.get("content")
        says_more = message.get("tool_calls") or reasoning_of(message)
        is_empty_reply = not is_finished and _is_empty_reply(message)
        if isinstance(content, list | tuple):
            _check_parts(content, i)
        elif not isinstance(content, str) and not (
            content is None and (says_more or is_empty_reply)
        ):
            raise PromptError(
                f"messages[{i}] needs a string as its content, got {type(content).__name__}. "
                f"Write it like {_MESSAGE}."
            )
        for key in REASONING_KEYS:
            if not isinstance(message.get(key), str | None):
                raise PromptError(
                    f"messages[{i}] has {brief(message[key])} as its {key}. Give a string."
                )


def _is_empty_reply(message: Message) -> bool:
    """With no text under a misspelt key either."""
    others = (value for key, value in message.items() if key not in ("role", "name"))
    return message["role"] == "assistant" and all(map(is_empty, others))


def _refuse_media(message: Message, index: int) -> None:
    """Clients name an image in the type of a part, or in a key of a part or of the message."""
    content = message.get("content")
    parts = content if isinstance(content, list | tuple) else [content]
    names: list[Any] = [key for key, value in message.items() if not is_empty(value)]
    for part in (part for part in parts if isinstance(part, Mapping)):
        names += [part.get("type"), *(key for key, value in part.items() if not is_empty(value))]
    for name in names:
        if isinstance(name, str) and (found := _MEDIA.fullmatch(name)):
            raise PromptError(
                f"messages[{index}] has {found[1]} input ({name!r}), but jaxllama reads only text, "
                "even with a multimodal model such as Llama 4. Leave it out."
            )


def _check_parts(parts: Sequence[Any], index: int) -> None:
    for part in parts:
        match part:
            case {"type": "text", "text": str()}:
                continue
        raise PromptError(
            f"messages[{index}] has {brief(part)} in its content. Give a string, or a list of "
            'parts like {"type": "text", "text": "Hi"}: the model reads only text.'
        )


def check_roles(messages: Sequence[Message], roles: Collection[str], first: int = 0) -> None:
    for i, message in enumerate(messages, first):
        if message["role"] not in roles:
            raise PromptError(
                f"messages[{i}] has the role {brief(message['role'])}, which this model's chat "
                f"format lacks. Use one of: {', '.join(roles)}."
            )


def content_text(message: Message) -> str:
    """A checked message's content, with a line end between its parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def with_suffix(message: Message, suffix: str) -> Message:
    content = message.get("content")
    if isinstance(content, str) or not content:
        return {**message, "content": content_text(message) + suffix}
    *parts, last = content
    return {**message, "content": [*parts, {**last, "text": last["text"] + suffix}]}


def reasoning_of(message: Message) -> str:
    """The reasoning of a checked assistant message, under whichever key it has it."""
    given = (message.get(key) for key in REASONING_KEYS if message["role"] == "assistant")
    return next(filter(None, given), "")


def with_reasoning(message: Message, reasoning: str) -> Message:
    return {key: reasoning if key in REASONING_KEYS else value for key, value in message.items()}


def with_checked_calls(message: Message, index: int, is_finished: bool = True) -> Message:
    """Gives each tool call OpenAI's shape. Its arguments stay a dict or the JSON of one.

    A stream may have given a client the start of a call that was then cut. Templates need an
    object, so that text gets a key. A finished conversation must not teach such a call.
    """
    calls = message.get("tool_calls")
    if not calls:
        return {key: value for key, value in message.items() if key != "tool_calls"}
    place = f"messages[{index}].tool_calls"
    if message["role"] != "assistant" or not isinstance(calls, list | tuple):
        raise PromptError(f"{place} must be a list like [{_CALL}], in an assistant's turn.")
    checked = [_checked_call(call, f"{place}[{i}]", is_finished) for i, call in enumerate(calls)]
    return {**message, "tool_calls": checked}


def _checked_call(given: Any, place: str, is_finished: bool) -> dict[str, Any]:
    if isinstance(given, ToolCall):
        given = {"function": {"name": given.name, "arguments": given.arguments}}
    match call := plain_data(given, place, PromptError):
        case {"function": {"name": str()} as function}:
            pass
        case {"name": str(name)}:
            function = {"name": name, "arguments": call.get("arguments")}
        case _:
            raise PromptError(f"{place} must be a ToolCall or like {_CALL}, got {brief(given)}.")
    if function.get("arguments") in (None, ""):
        function["arguments"] = {}
    try:
        parse_arguments(function["arguments"])
    except ValueError:
        if is_finished or not isinstance(function["arguments"], str):
            raise PromptError(
                f"{place} has the arguments {brief(function['arguments'])}. Give a dict, or the "
                "JSON of one."
            ) from None
        function["arguments"] = {"invalid_json": function["arguments"]}
    return call | {"type": call.get("type", "function"), "function": function}


def _finite(text: str) -> float:
    """Refuses NaN, Infinity and numbers that overflow a float, none of which JSON could write."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not finite")
    return number


STRICT_JSON = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)


def parse_arguments(arguments: Any) -> dict[str, Any]:
    """From a dict or its JSON. Raises ValueError for anything else."""
    try:
        value = STRICT_JSON.decode(arguments or "{}") if isinstance(arguments, str) else arguments
    except RecursionError:
        value = None
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    """The checked message, with `change` applied to the arguments of each tool call."""

    def changed(call: Mapping[str, Any]) -> dict[str, Any]:
        new = {"arguments": change(call["function"]["arguments"])}
        return {**call, **(new if "arguments" in call else {}), "function": call["function"] | new}

    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": list(map(changed, message["tool_calls"]))}


@dataclasses.dataclass(frozen=True)
class Toolset:
    """A request's `tools` and `tool_choice`, checked."""

    shown: list[dict[str, Any]]  # the tools for the prompt, in plain data
    mode: Literal["auto", "none", "required", "named"]
    allowed: dict[str, dict[str, Any]]  # the functions that the reply may call, by name

    @property
    def is_forced(self) -> bool:
        return self.mode in ("required", "named")


def checked_tools(tools: Any, tool_choice: Any = None) -> Toolset | None:
    """None if there are no tools."""
    with error_context(field="tools"):
        if not isinstance(tools, list | tuple | None):
            raise SettingError(f"tools must be a list such as [{_TOOL}], got {brief(tools)}.")
        if len(tools or ()) > MAX_TOOLS:
            raise SettingError(f"tools is over its limit of {MAX_TOOLS}. Offer fewer.")
        checked = [_checked_tool(tool, f"tools[{i}]") for i, tool in enumerate(tools or ())]
        functions: dict[str, dict[str, Any]] = {}
        for function in (tool["function"] for tool in checked):
            if functions.setdefault(function["name"], function) is not function:
                raise SettingError(f"tools has two named {function['name']!r}. Rename one.")

    match tool_choice:
        case None | "auto" | "none" if not checked:
            return None
        case None | "auto":
            return Toolset(checked, "auto", functions)
        case "none":  # a model that saw tools would write calls, and nothing would parse them
            return Toolset([], "none", {})
        case "required" if checked:
            return Toolset(checked, "required", functions)
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return Toolset(checked, "named", {name: functions[name]})
        case "required":
            fault = 'is "required", but there are no tools. Give some'
        case {"type": "function", "function": {"name": str(name)}}:
            fault = f"names {brief(name)}. Add it to tools, or name one of {brief(list(functions))}"
        case _:
            named = '{"type": "function", "function": {"name": …}}'
            fault = f'must be "auto", "none", "required" or {named}, got {brief(tool_choice)}'
    raise SettingError(f"tool_choice {fault}.", field="tool_choice")


def _checked_tool(given: Any, place: str) -> dict[str, Any]:
    match tool := plain_data(given, place):
        case {"type": "function", "function": {"name": str(name)}, **rest} if not rest:
            pass
        case _:
            raise SettingError(f"{place} must look like {_TOOL}, got {brief(given)}.")
    if not re.fullmatch(TOOL_NAME, name):
        raise SettingError(
            f"{place} has the name {brief(name)}. Use 1 to 128 letters, digits, _, - and dots."
        )
    function = {key: value for key, value in tool["function"].items() if value is not None}
    for key, value in function.items():
        if key not in _FIELDS:
            raise SettingError(f"{place} has {brief(key)}. Use only {', '.join(_FIELDS)}.")
        if not isinstance(value, _FIELDS[key]):
            raise SettingError(
                f"{place}: {key} must be a {_FIELDS[key].__name__}, got {brief(value)}."
            )
    if function.get("parameters", {}).get("type", "object") != "object":
        raise SettingError(f'{place}: parameters must be a JSON schema of "type": "object".')
    return tool | {"function": function}

"""The tools that a chat offers its model, checked."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal

from jaxllama.chat.notations import NAME
from jaxllama.errors import SettingError
from jaxllama.utils.checks import brief
from jaxllama.utils.text import plain_data

MOST_TOOLS = 128

Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any] | None

_EXAMPLE = '{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}'
# transformers adds "return" when it describes a Python function.
_FIELDS = {"name": str, "description": str, "parameters": dict, "strict": bool, "return": dict}


@dataclasses.dataclass(frozen=True)
class Toolset:
    tools: list[dict[str, Any]]  # as given, in plain data
    mode: Literal["auto", "none", "required", "named"]
    allowed: dict[str, dict[str, Any]]  # the functions that the reply may call, by name

    @property
    def is_forced(self) -> bool:
        return self.mode in ("required", "named")

    @property
    def has_strict(self) -> bool:
        return any(function.get("strict") for function in self.allowed.values())

    @property
    def shown(self) -> list[dict[str, Any]]:
        # A model that saw tools would write calls, and nothing would read them.
        return [] if self.mode == "none" else self.tools


def checked_tools(tools: Any, tool_choice: Any = None) -> Toolset | None:
    """None if there are no tools."""
    if not isinstance(tools, list | tuple | None):
        raise SettingError(f"tools must be a list such as [{_EXAMPLE}], got {brief(tools)}.")
    if len(tools or ()) > MOST_TOOLS:
        raise SettingError(f"tools is over its limit of {MOST_TOOLS}. Offer fewer.")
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
        case "none":
            return Toolset(checked, "none", {})
        case "required" if checked:
            return Toolset(checked, "required", functions)
        case "required":
            raise SettingError('tool_choice is "required", but there are no tools. Give some.')
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in functions:
                raise SettingError(
                    f"tool_choice names {brief(name)}, which is not in tools. Add it there, or "
                    f"name one of {brief(list(functions))}."
                )
            return Toolset(checked, "named", {name: functions[name]})
    raise SettingError(
        'tool_choice must be "auto", "none", "required" or {"type": "function", "function": '
        f'{{"name": …}}}}, got {brief(tool_choice)}.'
    )


def _checked_tool(given: Any, place: str) -> dict[str, Any]:
    match tool := plain_data(given, place):
        case {"type": "function", "function": {"name": str(name)}, **rest} if not rest:
            pass
        case _:
            raise SettingError(f"{place} must look like {_EXAMPLE}, got {brief(given)}.")
    if not re.fullmatch(NAME, name):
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

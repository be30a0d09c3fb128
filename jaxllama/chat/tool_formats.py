"""How each family of models writes its tool calls.

One `ToolFormat` serves three uses: writing earlier calls into a prompt, the tool parser, and the
grammar that holds calls to their schemas. A new family is usually one more record here.
"""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from jaxllama.chat.messages import ToolCall

PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

_SPACE = r"[ \t\r\n]*"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolFormat:
    # Around the calls.
    opening: str = ""
    closing: str = ""
    padding: str = ""  # inside the two
    separator: str = ""  # without one, each call has an opening of its own
    is_listed: bool = False  # the calls are in square brackets
    is_bare: bool = False  # a reply that starts with a call needs no opening
    before_text: str = ""  # precedes the text that comes before the opening
    end_token: str = ""  # may end a turn of calls, in place of the usual one
    # One call is `before`, its name, `between`, its arguments and `after`.
    before: str = '{"name": "'
    between: str = '", "arguments": '
    after: str = "}"
    arguments: Literal["json", "python", "xml"] = "json"
    before_id: str = ""  # an id may follow the name, after this

    @property
    def is_object(self) -> bool:
        """Whether a whole call is JSON, whose keys may then come in any order."""
        return self.before.startswith("{")

    def bare_start(self) -> tuple[str, str]:
        """Regexes for what stands before and after the first name, where there is no opening."""
        start = _SPACE + (rf"\[{_SPACE}" if self.is_listed else "")
        if not self.is_object:
            return start, r"\("
        kind = '("type" : "function" , )?'
        parts = rf'\{{ {kind}"name" : "', '" , "(arguments|parameters)" :'
        before, after = (part.replace(" ", _SPACE) for part in parts)
        return start + before, after

    def write(self, calls: Sequence[ToolCall]) -> str:
        each = [
            f"{self.before}{call.name}{self.between}{self._arguments(call.arguments)}{self.after}"
            for call in calls
        ]
        groups = [self.separator.join(each)] if self.separator else each
        groups = [f"[{group}]" if self.is_listed else group for group in groups]
        return self.padding.join(
            f"{self.opening}{self.padding}{group}{self.padding}{self.closing}" for group in groups
        )

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.arguments == "python":
            return ", ".join(f"{key}={to_json(value)}" for key, value in arguments.items())
        if self.arguments == "xml":
            return "".join(
                f"{PARAMETER}{key}>\n{as_json(value)}\n{PARAMETER_END}\n"
                for key, value in arguments.items()
            )
        return to_json(arguments)


def as_json(value: Any) -> str:
    """The value's JSON, but a string stays as it is."""
    return value if isinstance(value, str) else to_json(value)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def markers_of(formats: Sequence[ToolFormat]) -> list[str]:
    """The fixed strings of the formats, any of which may contain a special token."""
    return [
        s
        for f in formats
        for s in (f.before_text, f.opening, f.closing, f.before, f.between, f.after, f.before_id)
    ]


_PYTHON = ToolFormat(before="", between="(", after=")", arguments="python")
_XML = ToolFormat(before="<function=", between=">\n", after="</function>", arguments="xml")
_with = dataclasses.replace

PLAIN = ToolFormat(is_bare=True, separator="\n")
_HERMES = ToolFormat(opening="<tool_call>", closing="</tool_call>", padding="\n")
_LISTED = ToolFormat(is_listed=True, separator=", ")
_MISTRAL = _with(_LISTED, opening="[TOOL_CALLS]")
LLAMA_JSON = ToolFormat(separator="; ", between='", "parameters": ')
_PYTHON_LIST = _with(_PYTHON, separator=", ", is_listed=True)
_FUNCTION_TAG = ToolFormat(opening="<function=", before="", between=">", after="</function>")
_PYTHON_START, _PYTHON_END = "<|python_start|>", "<|python_end|>"
_DEVSTRAL = ToolFormat(
    opening="[TOOL_CALLS]", before="", between="[ARGS]", after="", before_id="[CALL_ID]"
)

# A family's first format is the one that is written. All are parsed.
ToolFormats = tuple[ToolFormat, ...]

HERMES: ToolFormats = (_HERMES,)
MISTRAL: ToolFormats = (_MISTRAL, _DEVSTRAL)
DEVSTRAL: ToolFormats = (_DEVSTRAL, _MISTRAL)
LLAMA3: ToolFormats = (
    *(
        _with(each, opening="<|python_tag|>", is_bare=True, end_token="<|eom_id|>")
        for each in (LLAMA_JSON, _PYTHON_LIST)
    ),
    _FUNCTION_TAG,
)
_LLAMA4_PYTHON, _LLAMA4_OBJECTS, _LLAMA4_ARRAY = (
    _with(each, opening=_PYTHON_START, closing=_PYTHON_END, is_bare=True, end_token="<|eom|>")
    for each in (_PYTHON_LIST, LLAMA_JSON, _with(LLAMA_JSON, is_listed=True, separator=", "))
)
LLAMA4: ToolFormats = (_LLAMA4_PYTHON, _LLAMA4_OBJECTS, _LLAMA4_ARRAY, _FUNCTION_TAG)
# Hugging Face's template asks for JSON. It puts the tags around a turn's text, and its calls after
# them, so that is what a model learns from it.
LLAMA4_JSON: ToolFormats = (
    _LLAMA4_OBJECTS,
    _LLAMA4_ARRAY,
    _LLAMA4_PYTHON,
    _FUNCTION_TAG,
    _with(LLAMA_JSON, before_text=_PYTHON_START, opening=_PYTHON_END),
)
GRANITE: ToolFormats = (
    _with(_LISTED, opening="<|tool_call|>", is_bare=True),
    _with(_LISTED, opening="<tool_call>", closing="</tool_call>"),  # as 3.1 writes it
)
QWEN3_CODER: ToolFormats = (
    _with(_XML, opening=_HERMES.opening, closing=_HERMES.closing, padding="\n"),
    _HERMES,
    _with(_XML, opening="<function=", before=""),  # it often leaves the outer tags out
)
OLMO3: ToolFormats = tuple(
    _with(each, opening="<function_calls>", closing="</function_calls>", separator="\n")
    for each in (_PYTHON, ToolFormat())
)
DEEPSEEK: ToolFormats = (
    ToolFormat(
        opening="<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
        separator="\n",
        before="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        between="\n```json\n",
        after="\n```<｜tool▁call▁end｜>",
    ),
)

# A template contains the markers that it asks its model to write. The first match is taken.
_BY_MARKERS = {
    (_HERMES.opening, PARAMETER): QWEN3_CODER,
    (_HERMES.opening,): HERMES,
    (_DEVSTRAL.opening, _DEVSTRAL.between): DEVSTRAL,
    (_MISTRAL.opening,): MISTRAL,
    (GRANITE[0].opening,): GRANITE,
    (DEEPSEEK[0].opening,): DEEPSEEK,
    ("<|start_header_id|>", "tools"): LLAMA3,
    ("<|header_start|>", "tools", '"parameters"'): LLAMA4_JSON,
    ("<|header_start|>", "tools"): LLAMA4,
    (OLMO3[0].opening, "<functions>"): OLMO3,
}


def detect_tool_formats(template: str, added_tokens: Collection[str]) -> ToolFormats:
    for markers, formats in _BY_MARKERS.items():
        if all(marker in template for marker in markers):
            return formats
    # Some copies of a template have had all that concerns tools cut out.
    return HERMES if "tools" not in template and _HERMES.opening in added_tokens else (PLAIN,)

"""How each family of models writes its calls of tools.

One record drives all three uses: writing earlier calls into a prompt, reading a reply's, and the
grammar that holds them to their schemas.
"""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

NAME = r"[A-Za-z0-9_.-]{1,128}"
END_OF_MESSAGE = "<|eom_id|>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

_SPACE = r"[ \t\r\n]*"


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Notation:
    # Around the calls.
    opening: str = ""
    closing: str = ""
    padding: str = ""  # inside the two
    separator: str = ""  # without one, each call has an opening of its own
    is_listed: bool = False  # the calls are in square brackets
    is_bare: bool = False  # a reply that starts with a call needs no opening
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
            return ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())
        if self.arguments == "xml":
            return "".join(
                f"{PARAMETER}{key}>\n{as_json(value)}\n{PARAMETER_END}\n"
                for key, value in arguments.items()
            )
        return _json(arguments)


def as_json(value: Any) -> str:
    """A string stays as it is."""
    return value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def marks_in(notations: Sequence[Notation], spellings: Collection[str]) -> list[str]:
    """Those of the tokens' spellings that the notations use."""
    texts = [(n.opening, n.closing, n.before, n.between, n.after, n.before_id) for n in notations]
    joined = "\0".join(text for own in texts for text in own)
    return [spelling for spelling in spellings if spelling in joined]


_PYTHON = Notation(before="", between="(", after=")", arguments="python")
_XML = Notation(before="<function=", between=">\n", after="</function>", arguments="xml")
_with = dataclasses.replace

PLAIN = Notation(is_bare=True, separator="\n")
_HERMES = Notation(opening="<tool_call>", closing="</tool_call>", padding="\n")
_LISTED = Notation(is_listed=True, separator=", ")
_MISTRAL = _with(_LISTED, opening="[TOOL_CALLS]")
_DEVSTRAL = Notation(
    opening="[TOOL_CALLS]", before="", between="[ARGS]", after="", before_id="[CALL_ID]"
)

# A family's first notation is the one that is written. All are read.
Notations = tuple[Notation, ...]

HERMES: Notations = (_HERMES,)
MISTRAL: Notations = (_MISTRAL, _DEVSTRAL)
DEVSTRAL: Notations = (_DEVSTRAL, _MISTRAL)
LLAMA3: Notations = (
    Notation(opening="<|python_tag|>", separator="; ", is_bare=True, between='", "parameters": '),
    _with(_PYTHON, opening="<|python_tag|>", separator=", ", is_listed=True, is_bare=True),
    Notation(opening="<function=", before="", between=">", after="</function>"),
)
GRANITE: Notations = (
    _with(_LISTED, opening="<|tool_call|>", is_bare=True),
    _with(_LISTED, opening="<tool_call>", closing="</tool_call>"),  # as 3.1 writes it
)
QWEN3_CODER: Notations = (
    _with(_XML, opening=_HERMES.opening, closing=_HERMES.closing, padding="\n"),
    _HERMES,
    _with(_XML, opening="<function=", before=""),  # it often leaves the outer tags out
)
OLMO3: Notations = tuple(
    _with(each, opening="<function_calls>", closing="</function_calls>", separator="\n")
    for each in (_PYTHON, Notation())
)
DEEPSEEK: Notations = (
    Notation(
        opening="<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
        separator="\n",
        before="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        between="\n```json\n",
        after="\n```<｜tool▁call▁end｜>",
    ),
)

# A template spells the marks that it asks its model for. The first that fits is taken.
_BY_SPELLINGS = {
    (_HERMES.opening, PARAMETER): QWEN3_CODER,
    (_HERMES.opening,): HERMES,
    (_DEVSTRAL.opening, _DEVSTRAL.between): DEVSTRAL,
    (_MISTRAL.opening,): MISTRAL,
    (GRANITE[0].opening,): GRANITE,
    (DEEPSEEK[0].opening,): DEEPSEEK,
    ("<|start_header_id|>", "tools"): LLAMA3,
    (OLMO3[0].opening, "<functions>"): OLMO3,
}


def notations_of(template: str, added_tokens: Collection[str]) -> Notations:
    for spellings, notations in _BY_SPELLINGS.items():
        if all(spelling in template for spelling in spellings):
            return notations
    # Some copies of a template have had all that concerns tools cut out.
    return HERMES if "tools" not in template and _HERMES.opening in added_tokens else (PLAIN,)

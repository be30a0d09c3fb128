"""How each family of models writes a call of a tool."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallStyle:
    """A call is a JSON object with a name and arguments. The styles differ in what is around it."""

    opening: str = ""
    closing: str = ""
    padding: str = ""  # inside the two, and between calls
    arguments_key: str = "arguments"
    is_listed: bool = False  # one opening, and then a JSON list of the calls
    is_bare: bool = False  # a reply that starts with a call needs no opening
    is_python: bool = False  # calls may also be written as `add(a=1)`, one on each line
    # The model's own: those of the opening and closing that are special tokens, and so have no text
    special_ids: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # and the tokens that end a turn after a call, which its config may not name.
    end_ids: tuple[int, ...] = ()

    def with_ids(self, specials: Mapping[str, int]) -> "CallStyle":
        own = {tag: specials[tag] for tag in (self.opening, self.closing) if tag in specials}
        waits = self == LLAMA3 and END_OF_MESSAGE in specials
        ends = (specials[END_OF_MESSAGE],) if waits else ()
        return dataclasses.replace(self, special_ids=own, end_ids=ends)


END_OF_MESSAGE = "<|eom_id|>"

PLAIN = CallStyle(is_bare=True)
LLAMA3 = CallStyle(opening="<|python_tag|>", arguments_key="parameters", is_bare=True)
HERMES = CallStyle(opening="<tool_call>", closing="</tool_call>", padding="\n")
MISTRAL = CallStyle(opening="[TOOL_CALLS]", is_listed=True)
GRANITE = CallStyle(opening="<|tool_call|>", is_listed=True)
OLMO3 = CallStyle(opening="<function_calls>", closing="</function_calls>", is_python=True)


def style_of_template(source: str) -> CallStyle:
    """For a template that shows tools. It spells the tags that it asks the model for."""
    for style in (HERMES, MISTRAL, GRANITE):
        if style.opening in source:
            return style
    if "<|start_header_id|>" in source:
        return LLAMA3
    return OLMO3 if OLMO3.opening in source and "<functions>" in source else PLAIN

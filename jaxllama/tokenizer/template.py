"""Lays a conversation out with a checkpoint's Jinja chat template."""

import functools
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxllama.checks import brief
from jaxllama.errors import PromptError, SettingError, TokenizerError
from jaxllama.tokenizer import renderer
from jaxllama.tokenizer.call_styles import MISTRAL, style_of_template
from jaxllama.tokenizer.chat import (
    REASONING_KEYS,
    ROLES,
    TOOL_ROLES,
    Message,
    check_roles,
    content_text,
)
from jaxllama.tokenizer.markup import MARK
from jaxllama.tokenizer.settings import TEMPLATE_FILE
from jaxllama.tokenizer.tool_calls import parse_arguments
from jaxllama.tokenizer.tool_turns import as_json, with_arguments, with_short_ids
from jaxllama.tokenizer.tools import Tool

MAX_TEMPLATE_CHARACTERS = 100_000

_FIX = f"Put a working template in {TEMPLATE_FILE} beside the tokenizer."
_FAULTS = {
    "invalid": "is not valid Jinja ({})",
    "failed": "failed ({})",
    "too slow": "ran past its limit of time",
    "too large": "ran past its limit of memory or of text",
    "done": "gave no text for these messages",
}

# What a chat itself sets, and the functions that templates call.
_RESERVED = (
    *("messages", "tools", "tool_choice", "add_generation_prompt", "continue_final_message"),
    *("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"),
    *("raise_exception", "strftime_now", "range", "dict", "namespace", "cycler", "joiner"),
)
# Follows the message that is to go on. Its space shows whether the template trims that message.
_CUT = f"CUT{MARK[::-1]}HERE "
_NO_PARAMETERS = {"type": "object", "properties": {}}

Variables = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise TokenizerError(
                f"The chat template is over the limit of {MAX_TEMPLATE_CHARACTERS:,} characters. "
                + _FIX
            )
        self._source, self._named_tokens = source, named_tokens
        self._quoted_words = set(re.findall(r"""['"](\w+)(?=['"])""", source))
        self.call_style = style_of_template(source)

    @functools.cached_property
    def shows_tools(self) -> bool:
        function = {"name": "a_probe", "description": "Probes.", "parameters": _NO_PARAMETERS}
        tools = [{"type": "function", "function": function}]
        outcome, text = self._render([{"role": "user", "content": "?"}], {"tools": tools})
        return "a_probe" in text if outcome == "done" else self._mentions("tools")

    def check_arguments(self, template_args: Variables) -> None:
        for name in template_args:
            if name in _RESERVED or name in self._named_tokens:
                raise SettingError(
                    f"template_args cannot set {name!r}, which is reserved. Leave it out."
                )
            if not self._mentions(name):
                raise SettingError(
                    f"template_args has {brief(name)}, which this model's chat template does not "
                    "use. Check its spelling, or leave it out."
                )

    def render(self, messages: Sequence[Message], variables: Variables, goes_on: bool) -> str:
        """`variables` has the tools and the user's own. With `goes_on`, the last turn is open."""
        # Many templates skip or copy a role they do not know, which would hide a misspelling.
        own_roles = sorted({message["role"] for message in messages} & self._quoted_words)
        check_roles(messages, dict.fromkeys([*ROLES, *TOOL_ROLES, *own_roles]))
        if goes_on:
            messages = [*messages[:-1], _with_cut(messages[-1])]
        if self.call_style == MISTRAL:
            messages = with_short_ids(messages)
        messages = [self._as_template_takes(message) for message in messages]
        variables = {**variables, "add_generation_prompt": not goes_on}
        for form in self._forms(messages, variables):
            outcome, text = self._render(*form)
            if outcome != "failed":
                break

        if outcome == "refused":
            raise PromptError(f"The model's chat template refuses these messages: {text}")
        if outcome != "done" or not text.strip():
            raise TokenizerError(f"The chat template {_FAULTS[outcome].format(text)}. {_FIX}")
        calls = [i for i, message in enumerate(messages) if message.get("tool_calls")]
        if calls and self._render(list(map(_without_calls, messages)), form[1]) == (outcome, text):
            if any(a.keys() != b.keys() for a, b in zip(form[0], messages, strict=True)):
                raise PromptError(calls_left_out(calls[0]))  # nothing would be left of that turn
            warnings.warn(calls_left_out(calls[0]), stacklevel=1)
        for name in (tool["function"]["name"] for tool in variables.get("tools") or ()):
            if name not in text:
                raise PromptError(
                    f"The chat template leaves {name} of tools out of this conversation. Add a "
                    "user's turn, or leave the tool out."
                )
        return _up_to_cut(text) if goes_on else text

    def _forms(
        self, messages: Sequence[Message], variables: Variables
    ) -> Iterator[tuple[Sequence[Message], Variables]]:
        """The ways to say the same, the usual one first. Templates differ in which they take."""
        # Most would quote a string of arguments again, and a few can only join one to their text.
        takes_both = re.search(r"arguments\W* is (not )?string", self._source)
        spelled = [messages if takes_both else with_arguments(messages, parse_arguments)]
        if any("tool_calls" in message for message in messages):
            spelled.append(with_arguments(messages, as_json))
        described = [variables]
        if variables.get("tools"):
            described.append({**variables, "tools": list(map(_in_full, variables["tools"]))})
        # Beside tool calls, some expect no content, some a null and some a string.
        fillings: list[Variables] = [{}]
        if any("content" not in message for message in messages):
            fillings += [{"content": None}, {"content": ""}]
        for each, filling, turns in itertools.product(described, fillings, spelled):
            yield [{**filling, **turn} for turn in turns], each

    def _mentions(self, name: str) -> bool:
        return name.isidentifier() and bool(re.search(rf"\b{name}\b", self._source))

    @functools.cached_property
    def _reads_parts(self) -> bool:
        """Most templates take only strings, and fail on a list, drop it or print its brackets."""
        parts = [{"type": "text", "text": "first part"}]
        outcome, text = self._render([{"role": "user", "content": parts}], {})
        return outcome == "done" and "first part" in text and not re.search("first part.}]", text)

    def _as_template_takes(self, message: Message) -> Message:
        # A table's empty columns come as nulls, and templates ask whether a key is there.
        present = {key: value for key, value in message.items() if value is not None}
        if isinstance(message.get("content"), list | tuple) and not self._reads_parts:
            present["content"] = content_text(message)
        if spelled := [key for key in REASONING_KEYS if key in present]:
            present.setdefault("reasoning_content", present[spelled[0]])
        return present

    def _render(self, messages: Sequence[Message], given: Variables) -> tuple[str, str]:
        variables = {
            **self._named_tokens,
            "messages": messages,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **given,
        }
        try:
            return renderer.render(self._source, variables)
        except (TypeError, ValueError) as e:
            raise PromptError(
                f"Messages may hold only strings, numbers, lists, dicts: {e}."
            ) from None


def _in_full(tool: Tool) -> Tool:
    function = {"description": "", **tool["function"]}
    function["parameters"] = _NO_PARAMETERS | function.get("parameters", {})
    return {**tool, "function": function}


def _with_cut(message: Message) -> Message:
    content = message["content"]
    if isinstance(content, str) or not content:
        return {**message, "content": content_text(message) + _CUT}
    *parts, last = content
    return {**message, "content": [*parts, {**last, "text": last["text"] + _CUT}]}


def _up_to_cut(text: str) -> str:
    before, cut, after = text.rpartition(_CUT.strip())
    if not cut:
        raise PromptError(
            "The chat template drops or rewrites the end of the last message, so it cannot go on. "
            "Leave continue_final_message out."
        )
    return before if after.startswith(" ") else before.rstrip()


def _without_calls(message: Message) -> Message:
    return {"content": ""} | {key: value for key, value in message.items() if key != "tool_calls"}


def calls_left_out(index: int) -> str:
    return (
        f"messages[{index}] has tool_calls, which the chat template leaves out. "
        "Write the call in its content."
    )

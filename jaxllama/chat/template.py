"""Lays a conversation out with a checkpoint's Jinja chat template."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxllama.chat import renderer
from jaxllama.chat.messages import (
    REASONING_KEYS,
    ROLES,
    TOOL_ROLES,
    Message,
    check_roles,
    content_text,
    reasoning_of,
)
from jaxllama.chat.notations import as_json
from jaxllama.chat.tool_calls import parse_arguments
from jaxllama.chat.tool_turns import with_arguments
from jaxllama.chat.tools import Tool
from jaxllama.errors import PromptError, SettingError, TokenizerError
from jaxllama.utils.checks import brief

MAX_TEMPLATE_CHARACTERS = 100_000

_FIX = "Put a working template in chat_template.jinja beside the tokenizer."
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
        self.quoted_words = set(re.findall(r"""['"](\w+)(?=['"])""", source))
        # Those under which it looks for a turn's reasoning.
        self.reasoning_keys = [
            key
            for key in REASONING_KEYS
            if re.search(key if "_" in key else rf"message\W{{1,2}}{key}\b", source)
        ]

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

    def check_roles(self, messages: Sequence[Message]) -> None:
        """Many templates skip or copy a role they do not know, which would hide a misspelling."""
        own_roles = sorted({message["role"] for message in messages} & self.quoted_words)
        check_roles(messages, dict.fromkeys([*ROLES, *TOOL_ROLES, *own_roles]))

    def render(self, messages: Sequence[Message], variables: Variables) -> str:
        messages = [self._as_template_takes(message) for message in messages]
        for form in self._forms(messages, variables):
            outcome, text = self._render(*form)
            if outcome != "failed":
                break

        if outcome == "refused":
            raise PromptError(f"The model's chat template refuses these messages: {text}")
        if outcome != "done" or not text.strip():
            raise TokenizerError(f"The chat template {_FAULTS[outcome].format(text)}. {_FIX}")
        return text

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

    def _written(self, content: Any) -> str:
        outcome, text = self._render([{"role": "user", "content": content}], {})
        return text if outcome == "done" else ""

    @functools.cached_property
    def _between_parts(self) -> str | None:
        """None for most templates, which fail on a list, drop it or print its brackets."""
        text = self._written([_part("first part"), _part("second part")])
        shown = re.search("first part(.*)second part(?!.}])", text, re.DOTALL)
        return shown[1] if shown else None

    @functools.cached_property
    def _needs_parts(self) -> bool:
        return self._between_parts is not None and self._written("one") == self._written("two")

    def _as_template_takes(self, message: Message) -> Message:
        # A table's empty columns come as nulls, and templates ask whether a key is there.
        present = {key: value for key, value in message.items() if value is not None}
        has_parts = isinstance(message.get("content"), list | tuple)
        keeps_parts = has_parts and message["role"] == "user" and self._between_parts
        if not keeps_parts and ("content" in present or "tool_calls" not in present):
            text = content_text(message)
            present["content"] = [_part(text)] if self._needs_parts else text
        if present.keys() & set(REASONING_KEYS):
            present |= dict.fromkeys(self.reasoning_keys, reasoning_of(message))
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


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}

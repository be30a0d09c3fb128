"""Lays a conversation out with a checkpoint's Jinja chat template."""

import functools
import re
import warnings
from collections.abc import Mapping, Sequence

from jaxllama.errors import PromptError, TokenizerError
from jaxllama.tokenizer import renderer
from jaxllama.tokenizer.chat import (
    REASONING_KEYS,
    ROLES,
    TOOL_ROLES,
    Message,
    check_roles,
    content_text,
)
from jaxllama.tokenizer.settings import TEMPLATE_FILE

MAX_TEMPLATE_CHARACTERS = 100_000

_FIX = f"Put a working template in {TEMPLATE_FILE} beside the tokenizer."
_FAULTS = {
    "invalid": "is not valid Jinja ({})",
    "failed": "failed ({})",
    "too slow": "ran past its limit of time",
    "too large": "ran past its limit of memory or of text",
    "done": "gave no text for these messages",
}


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise TokenizerError(
                f"The chat template is over the limit of {MAX_TEMPLATE_CHARACTERS:,} characters. "
                + _FIX
            )
        self._source, self._named_tokens = source, named_tokens
        self._quoted_words = set(re.findall(r"""['"](\w+)(?=['"])""", source))

    def render(self, messages: Sequence[Message]) -> str:
        # Many templates skip or copy a role they do not know, which would hide a misspelling.
        own_roles = sorted({message["role"] for message in messages} & self._quoted_words)
        check_roles(messages, dict.fromkeys([*ROLES, *TOOL_ROLES, *own_roles]))
        messages = [self._as_template_takes(message) for message in messages]
        outcome, text = self._render(messages)
        needed_filling = False
        # Beside tool calls, some templates expect no content, some a null and some a string.
        for nothing in (None, ""):
            if outcome == "failed" and any("content" not in message for message in messages):
                needed_filling = True
                outcome, text = self._render([{"content": nothing, **m} for m in messages])

        if outcome == "refused":
            raise PromptError(f"The model's chat template refuses these messages: {text}")
        if outcome != "done" or not text.strip():
            raise TokenizerError(f"The chat template {_FAULTS[outcome].format(text)}. {_FIX}")
        calls = [i for i, message in enumerate(messages) if message.get("tool_calls")]
        if calls and self._render(list(map(_without_calls, messages))) == (outcome, text):
            if needed_filling:  # nothing at all would be left of that turn
                raise PromptError(calls_left_out(calls[0]))
            warnings.warn(calls_left_out(calls[0]), stacklevel=1)
        return text

    @functools.cached_property
    def _reads_parts(self) -> bool:
        """Most templates take only strings, and fail on a list, drop it or print its brackets."""
        parts = [{"type": "text", "text": "first part"}]
        outcome, text = self._render([{"role": "user", "content": parts}])
        return outcome == "done" and "first part" in text and not re.search("first part.}]", text)

    def _as_template_takes(self, message: Message) -> Message:
        # A table's empty columns come as nulls, and templates ask whether a key is there.
        present = {key: value for key, value in message.items() if value is not None}
        if isinstance(message.get("content"), list | tuple) and not self._reads_parts:
            present["content"] = content_text(message)
        if spelled := [key for key in REASONING_KEYS if key in present]:
            present.setdefault("reasoning_content", present[spelled[0]])
        return present

    def _render(self, messages: Sequence[Message]) -> tuple[str, str]:
        variables = {
            **self._named_tokens,
            "messages": messages,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        try:
            return renderer.render(self._source, variables)
        except (TypeError, ValueError) as e:
            raise PromptError(
                f"Messages may hold only strings, numbers, lists, dicts: {e}."
            ) from None


def _without_calls(message: Message) -> Message:
    return {"content": ""} | {key: value for key, value in message.items() if key != "tool_calls"}


def calls_left_out(index: int) -> str:
    return (
        f"messages[{index}] has tool_calls, which the chat template leaves out. "
        "Write the call in its content."
    )

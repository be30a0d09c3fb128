"""What a conversation may hold, whatever its format."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxllama.errors import PromptError
from jaxllama.utils.checks import brief
from jaxllama.utils.text import count_characters

Message = Mapping[str, Any]

ROLES = ("system", "user", "assistant")
TOOL_ROLES = ("tool", "ipython")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# OpenAI's, which no template reads, each with the key for the same thing.
_UNREAD = {"function_call": "tool_calls", "refusal": "content"}
_EXAMPLE = '{"role": "user", "content": "Hi"}'


def check_messages(messages: object) -> None:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise PromptError(f"messages must be a non-empty list, such as [{_EXAMPLE}].")
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise PromptError(f"messages[{i}] must be a mapping with a role, such as {_EXAMPLE}.")
        count_characters(message)
        for key in (key for key in _UNREAD if message.get(key)):
            raise PromptError(f"messages[{i}] has {key!r}. Give it under {_UNREAD[key]}.")
        content = message.get("content")
        says_more = message.get("tool_calls") or reasoning_of(message)
        if isinstance(content, list | tuple):
            _check_parts(content, i)
        elif not isinstance(content, str) and not (content is None and says_more):
            raise PromptError(
                f"messages[{i}] needs a string as its content, got {type(content).__name__}. "
                f"Write it like {_EXAMPLE}."
            )
        for key in REASONING_KEYS:
            if not isinstance(message.get(key), str | None):
                raise PromptError(
                    f"messages[{i}] has {brief(message[key])} as its {key}. Give a string."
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
    """That of a checked assistant's turn, under any of its names."""
    given = (message.get(key) for key in REASONING_KEYS if message["role"] == "assistant")
    return next(filter(None, given), "")


def with_reasoning(message: Message, reasoning: str) -> Message:
    return {key: reasoning if key in REASONING_KEYS else value for key, value in message.items()}

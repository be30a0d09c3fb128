"""Finds what a chat template leaves out of a conversation, without a word.

The conversation is laid out once more, with a number added to each thing that it says.
"""

import collections
import itertools
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from jaxllama.chat.messages import Message, content_text, reasoning_of, with_reasoning, with_suffix
from jaxllama.chat.tool_calls import parse_arguments
from jaxllama.errors import Error

Render = Callable[[Sequence[Message]], str]

# Digits, which no filter of a template escapes, trims or capitalises.
_PREFIX = f"8{secrets.randbits(48):o}9"
_NUMBERS = re.compile(rf"{_PREFIX}(\d{{8}})")


class Omission(NamedTuple):
    turn: int
    part: Literal["content", "reasoning", "tool_calls"]


def omissions(messages: Sequence[Message], rendered: str, render: Render) -> list[Omission]:
    """`rendered` is what `render` gives for the messages."""
    sought: list[Omission] = []

    def number(turn: int, part: Any) -> str:
        sought.append(Omission(turn, part))
        return f"{_PREFIX}{len(sought) - 1:08}"

    def numbered(turn: int, message: Message) -> Message:
        if content_text(message).strip():
            message = with_suffix(message, number(turn, "content"))
        if reasoning := reasoning_of(message):
            message = with_reasoning(message, reasoning + number(turn, "reasoning"))
        if "tool_calls" not in message:
            return message
        calls = []
        for call in message["tool_calls"]:
            name = call["function"]["name"] + number(turn, "tool_calls")
            arguments = parse_arguments(call["function"]["arguments"])
            own = {"name": name, "arguments": arguments | {"a": number(turn, "tool_calls")}}
            flat = own if "name" in call else {}  # transformers' older shape
            calls.append(call | flat | {"function": call["function"] | own})
        return {**message, "tool_calls": calls}

    try:
        found = _NUMBERS.findall(render(list(itertools.starmap(numbered, enumerate(messages)))))
    except Error:  # it looks into what is said, and so does not ignore it
        return []
    shown = set(map(int, found))
    missing = list(dict.fromkeys(each for i, each in enumerate(sought) if i not in shown))
    used = _used_otherwise(messages, missing, rendered, render)
    return [each for each in missing if each.part != "content" or each.turn not in used]


def _used_otherwise(
    messages: Sequence[Message], missing: list[Omission], rendered: str, render: Render
) -> set[int]:
    """A template that cuts or rewrites a text loses its number too, but depends on the text."""
    alike: dict[tuple[str, bool], set[int]] = collections.defaultdict(set)
    for turn in (each.turn for each in missing if each.part == "content"):
        alike[messages[turn]["role"], "tool_calls" in messages[turn]].add(turn)

    def depends_on(turns: set[int]) -> bool:
        changed = [_with_other_text(m) if i in turns else m for i, m in enumerate(messages)]
        try:
            return render(changed) != rendered
        except Error:
            return True

    return set().union(*filter(depends_on, alike.values()))


def _with_other_text(message: Message) -> Message:
    return {**message, "content": _PREFIX + "0" * len(content_text(message))}

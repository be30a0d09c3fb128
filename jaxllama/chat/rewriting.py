"""Other ways to say what a chat format would leave out, or has no place for."""

from collections.abc import Collection, Sequence

from jaxllama.chat.messages import TOOL_ROLES, Message, content_text
from jaxllama.chat.notations import PLAIN, Notation, as_json
from jaxllama.chat.tool_turns import calls_of
from jaxllama.chat.tools import Toolset
from jaxllama.errors import PromptError


def with_calls_in_content(message: Message, notation: Notation) -> Message:
    if "tool_calls" not in message:
        return message
    gap = notation.padding if notation.opening else "\n"
    text = gap.join(filter(None, [content_text(message), notation.write(calls_of(message))]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}


def with_role(messages: Sequence[Message], old: Collection[str], new: str) -> list[Message]:
    return [{**m, "role": new} if m["role"] in old else m for m in messages]


def with_one_system_turn(messages: Sequence[Message]) -> list[Message]:
    text = "\n\n".join(content_text(m) for m in messages if m["role"] == "system")
    return [{"role": "system", "content": text}, *(m for m in messages if m["role"] != "system")]


def with_system_text_as_users(messages: Sequence[Message], in_last: bool) -> list[Message]:
    system, *turns = with_one_system_turn(messages)
    if not (asked := [i for i, turn in enumerate(turns) if turn["role"] == "user"]):
        return [{**system, "role": "user"}, *turns]
    index = asked[-1 if in_last else 0]
    turns[index] = _after(content_text(system), turns[index])
    return turns


def with_results_as_users(messages: Sequence[Message]) -> list[Message]:
    turns: list[Message] = []
    follows_result = False
    for message in messages:
        if is_result := message["role"] in TOOL_ROLES:
            message = {"role": "user", "content": f"The function returned: {content_text(message)}"}
        if (is_result or follows_result) and turns and turns[-1]["role"] == message["role"]:
            # Many formats demand that the roles alternate.
            message = _after(content_text(turns.pop()), message)
        turns.append(message)
        follows_result = is_result
    return turns


def in_plain_turns(messages: Sequence[Message], toolset: Toolset | None) -> list[Message]:
    """For a format that knows no tools: calls as the assistant's JSON, the rest as the user's."""
    turns = with_results_as_users([with_calls_in_content(m, PLAIN) for m in messages])
    if not toolset or not toolset.shown:
        return turns

    listed = "\n".join(map(as_json, toolset.allowed.values()))
    request = (
        f"You can call these functions:\n{listed}\n"
        'Reply with one call, as JSON: {"name": its name, "arguments": an object}.'
    )
    asked = [i for i, turn in enumerate(turns) if turn["role"] == "user"]
    if not asked:
        raise PromptError("This model is told of its tools in a user's turn. Add one to messages.")
    turns[asked[-1]] = _after(request, turns[asked[-1]])
    return turns


def _after(text: str, message: Message) -> Message:
    return {**message, "content": f"{text}\n\n{content_text(message)}"}

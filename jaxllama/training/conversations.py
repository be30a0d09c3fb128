"""Lays a training conversation out, and finds its replies among the ids."""

from collections.abc import Sequence
from typing import Any

from jaxllama.engine.prompts import PromptReader, shared_length
from jaxllama.errors import PromptError
from jaxllama.tokenizer import Message
from jaxllama.tokenizer.chat import ROLES, check_messages, check_roles

_NEXT_TURN = {"role": "user", "content": "?"}
_CLOSING_TOKENS = 4  # a chat format may put a space or a line end before its end token


def encode_conversation(reader: PromptReader, messages: Any) -> tuple[list[int], list[range]]:
    check_messages(messages)
    turns = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
    if not turns:
        raise PromptError("messages has no reply to learn. Add a turn with the role assistant.")
    # Turns after the last reply are left out, so no template would notice a misspelt role there.
    check_roles(messages[turns[-1] :], (*ROLES, "tool", "ipython"), first=turns[-1])
    last = messages[turns[-1]]
    if not (last.get("tool_calls") or last["content"].strip()):
        raise PromptError(f"messages[{turns[-1]}] is an empty reply. Write one, or remove it.")
    replies = [_reply(reader, messages[:i], messages[i]) for i in turns]
    ids, spans = replies[-1][0], [range(first, len(own)) for own, first in replies]
    if any(ids[: len(own)] != own for own, _ in replies):
        raise PromptError(
            "The chat template lays a reply out differently once more turns follow it. Give each "
            "reply an example of its own, with prompt and completion."
        )
    if ids[-1] not in reader.eos_ids:
        ids = [*ids, *reader.eos_ids[:1]]
    return ids, [*spans[:-1], range(spans[-1].start, len(ids))]


def _reply(
    reader: PromptReader, before: Sequence[Message], reply: Message
) -> tuple[list[int], int]:
    """The ids up to the end of a reply, and the index where it starts.

    A template marks neither, so the reply is found as the part that changes with its content.
    """
    encode = reader.need_tokenizer().encode_chat
    other = {
        "role": "assistant",
        "content": "y" if "x" in (reply.get("content") or "")[-9:] else "x",
    }
    ids, changed = (encode([*before, turn, _NEXT_TURN]) for turn in (reply, other))
    if reply.get("tool_calls"):
        bare = {"role": "assistant", "content": reply.get("content") or ""}
        if ids == encode([*before, bare, _NEXT_TURN]):
            raise PromptError(
                f"messages[{len(before)}] has tool_calls, which the chat template leaves out. "
                "Write the call in its content."
            )
    prompt = encode(before)
    first, end = shared_length(prompt, ids), len(ids) - shared_length(ids[::-1], changed[::-1])
    # The prompt's last token can join the reply's first.
    if first < len(prompt) - 1 or ids == changed:
        raise PromptError(
            "The chat template does not write a reply after the prompt that asks for it. "
            "Give the example as prompt and completion."
        )
    closing = [token in reader.eos_ids for token in ids[end : end + _CLOSING_TOKENS]]
    return ids[: end + closing.index(True) + 1 if any(closing) else end], first

"""Applies the chat template to a training conversation, and finds the assistant's tokens in it."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxllama.chat.messages import (
    REASONING_KEYS,
    ROLES,
    TOOL_ROLES,
    check_messages,
    check_roles,
    content_text,
    reasoning_of,
)
from jaxllama.errors import Error, PromptError
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.tokenizer import Message
from jaxllama.utils.arithmetic import shared_length
from jaxllama.utils.checks import brief

_QUESTION = {"role": "user", "content": "?"}
# An id of nine characters is kept as it is. Any other would be numbered after the calls before it.
_RESULT = {"role": "tool", "content": "?", "tool_call_id": "call_last"}
_FEW_REPLIES = 8  # for which it is quickest to render all that comes before each
_TO_USER = {"destination": "user"}
_CLOSING_TOKENS = 4  # a chat format may put a space or a line end before its end token
# Matches the keys by which other trainers leave a turn out of the loss, such as "train_on_turn".
_OTHER_MASKS = re.compile(r"(?<![a-z])(train|loss|mask|weight)", re.IGNORECASE)


class Encoded(NamedTuple):
    """A tokenized example."""

    ids: list[int]
    spans: list[range]  # of the ids that the loss covers
    shortened: list[int]  # the replies of which the template leaves a part out


def encode_conversation(
    processor: InputProcessor, messages: Any, special_in_messages: bool = False
) -> Encoded:
    replies = _checked_replies(messages)
    finder = _ReplyFinder(processor, special_in_messages)
    ids, last_span = finder.last_reply(messages[: replies[-1]], messages[replies[-1]])
    spans = finder.spans_in_linear_time(messages, replies, ids)
    if spans is None or spans[-1] != last_span:
        spans = [finder.span_among(ids, messages[:i], messages[i]) for i in replies[:-1]]
        spans.append(last_span)
    if ids[-1] not in processor.eos_ids:
        ids = [*ids, *processor.eos_ids[:1]]
    spans[-1] = range(last_span.start, len(ids))

    learnt = {i: span for i, span in zip(replies, spans, strict=True) if _is_learnt(messages[i])}
    shortened = [i for i, span in learnt.items() if finder.lacks_part(ids, span, messages[i])]
    return Encoded(ids, list(learnt.values()), shortened)


def _is_learnt(reply: Message) -> bool:
    return reply.get("weight") != 0


def _checked_replies(messages: Any) -> list[int]:
    """The index of each reply, up to the last one that is to be learnt."""
    check_messages(messages)
    replies = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
    if not replies:
        raise PromptError("messages has no reply to learn. Add a turn with the role assistant.")
    for i, message in enumerate(messages):
        _check_keys(message, i)
    while replies and not _is_learnt(messages[replies[-1]]):
        replies.pop()
    if not replies:
        raise PromptError("Every reply has weight 0. Give one weight 1, or remove the example.")
    # Turns after the last reply are left out, so no template would notice a misspelt role there.
    check_roles(messages[replies[-1] :], (*ROLES, *TOOL_ROLES), first=replies[-1])
    last = messages[replies[-1]]
    if not (last.get("tool_calls") or content_text(last).strip()):
        raise PromptError(f"messages[{replies[-1]}] is an empty reply. Write one, or remove it.")
    return replies


def _check_keys(message: Message, index: int) -> None:
    is_learnt = message["role"] == "assistant" and _is_learnt(message)
    for key, value in message.items():
        if key == "weight" or isinstance(value, str | None) or not _OTHER_MASKS.search(str(key)):
            continue
        # Only under these two names does true mean that a turn is left out.
        if value != (is_learnt != (key in ("mask", "masked"))):
            raise PromptError(
                f"messages[{index}] has {brief(key)}, which is not supported. To leave a reply out "
                'of the loss, give it "weight": 0.'
            )
    weight = message.get("weight")
    if weight not in (None, 0, 1) or (weight and message["role"] != "assistant"):
        raise PromptError(
            f"messages[{index}] has the weight {brief(weight)}. Use 0 or 1 for a reply, and none "
            "for other turns, which are never learnt."
        )


class _ReplyFinder:
    """A template marks neither end of a reply, so it is found as the part that changes with it."""

    def __init__(self, processor: InputProcessor, special_in_messages: bool) -> None:
        self._processor, self._special_in_messages = processor, special_in_messages

    def reply(
        self, before: Sequence[Message], reply: Message, after: Message | None = None
    ) -> tuple[list[int], range]:
        """The ids up to the end of a reply, and its own place among them."""
        text = content_text(reply)
        other = {"role": "assistant", "content": "y" if "x" in text[-9:] else "x"}
        after = after or self._turn_after(reply)
        ids, changed = (self._encode([*before, turn, after]) for turn in (reply, other))

        prompt = self._encode(before)
        first = shared_length(prompt, ids)
        # Only the prompt's last token can join the reply's first.
        if first < len(prompt) - 1 or ids == changed:
            raise PromptError(
                "The chat template does not write a reply after the prompt that asks for it. "
                "Give the example as prompt and completion."
            )
        end = len(ids) - shared_length(ids[::-1], changed[::-1])
        closing = [token in self._processor.eos_ids for token in ids[end : end + _CLOSING_TOKENS]]
        if any(closing):
            end += closing.index(True) + 1
        return ids[:end], range(first, end)

    def last_reply(self, before: Sequence[Message], reply: Message) -> tuple[list[int], range]:
        """`reply`, for one that nothing follows. Qwen3's template keeps only its reasoning."""
        if reply.get("tool_calls") and reasoning_of(reply):  # which it keeps before a result
            return self.reply(before, reply, _RESULT)
        ids, span = self.reply(before, reply)
        try:
            final = self._encode([*before, reply], continue_final_message=True)
        except PromptError:  # it has calls, or the template cannot leave it open
            return ids, span
        if not span.start <= shared_length(final, ids) < len(final) - 1:
            return ids, span
        closing = ids[-1:] if ids[-1] in self._processor.eos_ids else []
        return final + closing, range(span.start, len(final + closing))

    def span_among(self, ids: list[int], before: Sequence[Message], reply: Message) -> range:
        own, span = self.reply(before, reply)
        if ids[: len(own)] != own:
            raise PromptError(
                "The chat template lays a reply out differently once more turns follow it. Give "
                "each reply an example of its own, with prompt and completion."
            )
        return span

    def spans_in_linear_time(
        self, messages: Sequence[Message], replies: list[int], ids: list[int]
    ) -> list[range] | None:
        """Renders each exchange after the reply before it, and not after all the earlier turns.

        None unless the parts join to `ids`, as with a template that numbers its turns.
        """
        if len(replies) <= _FEW_REPLIES:
            return None
        try:
            joined, span = self.reply(messages[: replies[0]], messages[replies[0]])
            spans = [span]
            for previous, i in itertools.pairwise(replies):
                skipped = self.reply([_QUESTION], messages[previous])[1].stop
                own, span = self.reply([_QUESTION, *messages[previous:i]], messages[i])
                shift = len(joined) - skipped
                spans.append(range(span.start + shift, span.stop + shift))
                joined += own[skipped:]
        except Error:  # the real turns give it again, with their own numbers
            return None
        return spans if joined == ids else None

    def lacks_part(self, ids: list[int], span: range, reply: Message) -> bool:
        """Whether the ids lack some of the reply's text, such as its reasoning."""
        tokenizer = self._processor.need_tokenizer()

        def letters(tokens: list[int]) -> str:
            return "".join(tokenizer.decode(tokens).split())

        learnt = letters(ids[span.start : span.stop])
        texts = [content_text(reply), *(reply.get(key) for key in REASONING_KEYS)]
        return any(
            letters(tokenizer.encode(text)) not in learnt for text in texts if isinstance(text, str)
        )

    def _turn_after(self, reply: Message) -> Message:
        """One that may follow the reply. After a call, Mistral's templates take only a result."""
        chat_format = self._processor.need_tokenizer().chat_format
        needs_result = reply.get("tool_calls") and chat_format.is_mistral
        return _RESULT if needs_result else _QUESTION

    def _encode(self, messages: Sequence[Message], **options: bool) -> list[int]:
        if self._processor.need_tokenizer().settings.chat_format == "codellama70b":
            # Its prompt asks for a reply to the user, so that is the one to learn.
            messages = [_TO_USER | dict(m) if m["role"] == "assistant" else m for m in messages]
        return self._processor.encode(
            {"messages": messages, "special_in_messages": self._special_in_messages, **options}
        )

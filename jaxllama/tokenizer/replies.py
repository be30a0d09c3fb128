"""Finds the assistant's tokens in a finished conversation, which are those that training learns.

A template marks neither end of a reply. So a reply begins where the prompt for it ends, and it ends
with the last token that changes with its text, or with the end token after that.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jaxllama.chat.messages import REASONING_KEYS, Message, content_text, reasoning_of
from jaxllama.chat.reasoning import ReasoningMarkers
from jaxllama.errors import Error, PromptError, error_context
from jaxllama.utils.arithmetic import shared_length
from jaxllama.utils.checks import brief

_QUESTION = {"role": "user", "content": "?"}
_FEW_REPLIES = 8  # for which it is quickest to render the whole conversation again for each
_CLOSING_TOKENS = 4  # a chat format may put a space or a line end before its end token
_MARKER_TOKENS = 8  # enough for "<think>\n", a byte at a time
# Matches the keys by which other trainers leave a turn out of the loss, such as "train_on_turn".
_OTHER_MASKS = re.compile(r"(?<![a-z])(train|loss|mask|weight)", re.IGNORECASE)


class Reply(NamedTuple):
    span: range  # of its ids
    lacks_part: bool  # such as its reasoning
    is_moved: bool  # it follows another prompt than it would when generated


class Row(NamedTuple):
    ids: list[int]
    replies: dict[int, Reply]  # those to learn, by their index among the messages


def rows_with_whole_replies(
    find: Callable[[Sequence[Message]], Row], messages: Sequence[Message]
) -> list[Row]:
    """The conversation, and then a shorter one for each reply of which that loses a part.

    Qwen3's template drops the reasoning of past turns. Learnt so, they would teach not to reason.
    """
    rows, turns, waiting = list[Row](), messages, learnt_turns(messages)
    while True:
        with error_context(f"messages[{len(turns) - 1}]") if rows else contextlib.nullcontext():
            ids, found = find(turns)
        whole = {i: r for i, r in found.items() if not r.lacks_part or i == len(turns) - 1}
        rows.append(Row(ids, whole))
        if not (waiting := [i for i in waiting if i not in whole]):
            return rows
        # The replies to one question, with tools' results between them, may share a row.
        turns = messages[: waiting[-1] + 1]
        asked = max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=0)
        learnt = {i for i in waiting if i > asked}
        turns = [turn if i in learnt else _unlearnt(turn) for i, turn in enumerate(turns)]


def _unlearnt(message: Message) -> Message:
    own = {key: x for key, x in message.items() if not _OTHER_MASKS.search(str(key))}
    return own | {"weight": 0} if message["role"] == "assistant" else message


def learnt_turns(messages: Sequence[Message]) -> list[int]:
    """The indices of the replies to learn, among checked messages."""
    for i, message in enumerate(messages):
        _check_weight(message, i)
    return [i for i, message in enumerate(messages) if i and _is_learnt(message)]


def _is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _check_weight(message: Message, index: int) -> None:
    for key, value in message.items():
        if key == "weight" or isinstance(value, str | None) or not _OTHER_MASKS.search(str(key)):
            continue
        # Only under these two names does true mean that a turn is left out.
        if value != (_is_learnt(message) != (key in ("mask", "masked"))):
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


@dataclasses.dataclass(frozen=True)
class ReplyFinder:
    encode_chat: Callable[..., list[int]]  # with the conversation's options
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]
    end_ids: Collection[int]
    needs_calls: bool  # the template refuses a reply's results once its calls are gone
    markers: ReasoningMarkers | None

    def replies(self, ids: list[int], messages: Sequence[Message]) -> list[Reply]:
        """Those to learn. `ids` are the finished conversation's."""
        turns, found = learnt_turns(messages), list[Reply]()
        for k, i in enumerate(turns):
            reply = None
            if len(turns) > _FEW_REPLIES and 0 < k < len(turns) - 1:
                reply = self._next_reply(ids, found[-1].span.stop, messages[turns[k - 1] : i + 2])
            found.append(reply or self._reply(ids, messages, i))
        return found

    def _next_reply(self, ids: list[int], start: int, turns: Sequence[Message]) -> Reply | None:
        """Renders only the turns from the previous reply, which ends at `start`, to the one after
        this reply, so that a long conversation takes linear time.

        None if that gives other ids, as with a template that numbers its turns.
        """
        alone = [_QUESTION, *turns]
        with contextlib.suppress(Error):  # the whole conversation gives it again, if it is real
            own = self.encode_chat(alone, add_generation_prompt=False)
            skipped = self._reply(own, alone, 1).span.stop
            span = (reply := self._reply(own, alone, len(alone) - 2)).span
            shifted = range(span.start + start - skipped, span.stop + start - skipped)
            if ids[start : shifted.stop] == own[skipped : span.stop]:
                return reply._replace(span=shifted)
        return None

    def _reply(self, ids: list[int], messages: Sequence[Message], i: int) -> Reply:
        reply, is_last = messages[i], i == len(messages) - 1
        prompt, changed = self.encode_chat(messages[:i]), self._with_other_reply(messages, i)
        start, is_moved = shared_length(prompt, ids), False
        if start < len(prompt) - 1:  # only the prompt's last token can join the reply's first
            start = shared_length(changed, ids)
            is_moved = self._asked(ids[:start]) != self._asked(prompt)
        if ids == changed:
            raise PromptError(
                f"The chat template leaves messages[{i}] out, so it cannot be learnt. Give the "
                "example as strings, under prompt and completion."
            )
        span = range(start, self._end(ids, changed, start, reply))
        if is_last and is_moved:
            raise PromptError(
                "The chat template does not write a reply after the prompt that asks for it. "
                "Give the example as strings, under prompt and completion."
            )
        # The text may begin with a marker of reasoning that the prompt has already written.
        lacks_text = self._lacks(
            ids[max(start - _MARKER_TOKENS, 0) : span.stop], content_text(reply)
        )
        lacks_reasoning = self._lacks(ids[start : span.stop], reasoning_of(reply))
        if is_last and lacks_reasoning:
            key = next(filter(reply.get, REASONING_KEYS))
            raise PromptError(
                f"The reply has {key}, for which this model's chat format has no place. "
                "Write it in the content, or remove it."
            )
        return Reply(span, lacks_text or lacks_reasoning, is_moved)

    def _end(self, ids: list[int], changed: list[int], start: int, reply: Message) -> int:
        end = max(start, len(ids) - shared_length(ids[::-1], changed[::-1]))
        places = range(end, end + _CLOSING_TOKENS)
        if reply.get("tool_calls"):  # which may have an end token of their own
            places = range(start, len(ids) if self.needs_calls else places.stop)
        return next((at + 1 for at in places if at < len(ids) and ids[at] in self.end_ids), end)

    def _with_other_reply(self, messages: Sequence[Message], i: int) -> list[int]:
        """The ids if reply `i` were a letter with which it neither begins nor ends."""
        text = content_text(messages[i]).strip()
        letter = next(c for c in "xyz" if c not in text[:1] + text[-1:])
        left_out = REASONING_KEYS if self.needs_calls else (*REASONING_KEYS, "tool_calls")
        other = {key: value for key, value in messages[i].items() if key not in left_out}
        turns = [*messages[:i], other | {"content": letter}, *messages[i + 1 :]]
        return self.encode_chat(turns, add_generation_prompt=False)

    def _asked(self, prompt: Sequence[int]) -> str:
        """Without the reasoning markers that end it, which a reply without reasoning may lack."""
        text = self._letters(prompt)
        if self.markers:
            text = text.removesuffix(self.markers.closing).removesuffix(self.markers.opening)
        return text

    def _lacks(self, ids: Sequence[int], text: str) -> bool:
        return bool(text) and self._letters(self.encode(text)) not in self._letters(ids)

    def _letters(self, ids: Sequence[int]) -> str:
        return "".join(self.decode(ids).split())

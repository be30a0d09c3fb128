"""A model's way of chatting, and how a whole conversation is written in it."""

import dataclasses
import re
import secrets
from collections.abc import Collection, Sequence
from typing import Any

from jaxllama.chat import rewriting
from jaxllama.chat.messages import Message, content_text, reasoning_of, with_reasoning, with_suffix
from jaxllama.chat.notations import (
    DEVSTRAL,
    LLAMA3,
    MISTRAL,
    PLAIN,
    Notations,
    marks_in,
    notations_of,
)
from jaxllama.chat.omissions import Omission, omissions
from jaxllama.chat.reasoning import ReasoningMarks, marks_of
from jaxllama.chat.template import ChatTemplate, Variables
from jaxllama.chat.tool_turns import with_short_ids
from jaxllama.errors import PromptError

# These show places in what a template writes. Digits, which none of its filters changes.
_PLACE, _CALL = (f"8{secrets.randbits(96):o}9" for _ in range(2))


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    template: ChatTemplate | None  # None for Meta's formats
    tool_template: ChatTemplate | None  # takes its place in a chat with tools
    reasoning: ReasoningMarks | None
    notations: Notations

    @classmethod
    def of(cls, settings: Any, added_tokens: Collection[str]) -> "ChatFormat":
        if (source := settings.chat_template) is None:
            return cls(None, None, None, LLAMA3 if settings.chat_format == "llama3" else (PLAIN,))
        for_tools = settings.tool_template or source
        template = tool_template = ChatTemplate(source, settings.named_tokens)
        if settings.tool_template is not None:
            tool_template = ChatTemplate(for_tools, settings.named_tokens)
        reasoning = marks_of(source) or marks_of(for_tools)
        return cls(template, tool_template, reasoning, notations_of(for_tools, added_tokens))

    @property
    def shows_tools(self) -> bool:
        return self.tool_template.shows_tools if self.tool_template else self.notations == LLAMA3

    @property
    def reply_notations(self) -> Notations:
        """A model whose format has no place for tools is asked for plain JSON."""
        return (
            self.notations if self.shows_tools else tuple(dict.fromkeys((PLAIN, *self.notations)))
        )

    @property
    def is_mistral(self) -> bool:
        """Those templates demand ids of nine characters, and a result after each call."""
        return self.notations in (MISTRAL, DEVSTRAL)

    def reply_marks(self, spellings: Collection[str]) -> set[str]:
        """Those of the spellings with which a model marks the parts of its own turn."""
        reasoning = self.reasoning.spellings if self.reasoning else ()
        return {*reasoning, *marks_in(self.notations, spellings)}

    def render(
        self,
        template: ChatTemplate,
        messages: Sequence[Message],
        variables: Variables,
        goes_on: bool,
    ) -> str:
        """`variables` has the tools and the user's own. With `goes_on`, the last turn is open."""
        if "developer" not in template.quoted_words:
            messages = rewriting.with_role(messages, ["developer"], "system")
        template.check_roles(messages)
        if self.is_mistral:
            messages = with_short_ids(messages)
        if not goes_on:
            return _Writer(self, template, variables, asks=True).whole(messages)
        marks, reply = self.reasoning, messages[-1]
        if not (marks and (begun := self.begun_reasoning(reply))):
            return self._left_open(template, messages, variables)
        thought, closing, _ = begun.removeprefix(marks.opening).partition(marks.closing)
        if closing:
            text = self._left_open(template, messages, variables)
            if thought.strip() in text.rpartition(marks.opening)[2]:
                return text
        # The model must find what it has thought, even where a past turn would lose it.
        prompt = _Writer(self, template, variables, asks=True).whole(messages[:-1])
        opening, closing = map(re.escape, (marks.opening, marks.closing))
        return re.sub(rf"{opening}\s*({closing}\s*)?\Z", "", prompt) + begun

    def _left_open(
        self, template: ChatTemplate, messages: Sequence[Message], variables: Variables
    ) -> str:
        # Its space shows whether the template trims the message.
        messages = [*messages[:-1], with_suffix(messages[-1], f"{_PLACE} ")]
        text = _Writer(self, template, variables, asks=False).whole(messages)
        before, place, after = text.rpartition(_PLACE)
        if not place:
            raise PromptError(
                "The chat template drops or rewrites the end of the last message, so it cannot go "
                "on. Leave continue_final_message out."
            )
        return before if after.startswith(" ") else before.rstrip()

    def begun_reasoning(self, reply: Message) -> str:
        """A reply that is to go on, as its model wrote it, if it has reasoning."""
        if self.reasoning is None:
            return ""
        text = content_text(reply)
        if reasoning := reasoning_of(reply):
            return self.reasoning.write(reasoning, text, goes_on=True)
        return text.lstrip() if text.lstrip().startswith(self.reasoning.opening) else ""


class _Writer:
    """Writes one conversation so that all of it is in the prompt, or refuses it."""

    def __init__(
        self, chat_format: ChatFormat, template: ChatTemplate, variables: Variables, asks: bool
    ) -> None:
        self._format, self._template = chat_format, template
        self._variables = {**variables, "add_generation_prompt": asks}
        self._marks = None if template.reasoning_keys else chat_format.reasoning
        self._inserts_text = False

    def whole(self, given: Sequence[Message]) -> str:
        messages, first_lost = list(given), None
        while True:  # each rewrite takes away a kind of thing that can be lost
            messages, text = self._accepted(messages)
            lost = omissions(messages, text, self._render)
            # Whether a past turn keeps its reasoning is the template's to say.
            if unwanted := {each.turn for each in lost if each.part == "reasoning" and self._marks}:
                messages = [
                    with_reasoning(m, "") if i in unwanted else m for i, m in enumerate(messages)
                ]
                continue
            if not (lost := [each for each in lost if each.part != "reasoning"]):
                self._check_tools(messages)
                return text
            first_lost = first_lost or lost
            if (rewritten := self._rewritten(messages, lost)) is None:
                raise _refusal(given, first_lost, messages[lost[0].turn]["role"])
            messages = rewritten

    def _check_tools(self, messages: list[Message]) -> None:
        """A turn may mention a tool's name too, so each is marked."""
        if not (tools := self._variables.get("tools")):
            return
        marked = [
            t | {"function": t["function"] | {"name": t["function"]["name"] + _PLACE}}
            for t in tools
        ]
        text = self._render(messages, {**self._variables, "tools": marked})
        for name in (tool["function"]["name"] for tool in tools):
            if name + _PLACE not in text:
                raise PromptError(
                    f"The chat template leaves {name} of tools out of this conversation. Add a "
                    "user's turn, or leave the tool out."
                )

    def _accepted(self, messages: list[Message]) -> tuple[list[Message], str]:
        """Llama's templates take one call in a turn, though its models make more."""
        try:
            return messages, self._render(messages)
        except PromptError:
            several = [len(message.get("tool_calls", ())) > 1 for message in messages]
            if not any(several) or self._format.notations != LLAMA3:
                raise
        messages = self._with_calls_in_content(messages, {i for i, x in enumerate(several) if x})
        return messages, self._render(messages)

    def _rewritten(self, messages: list[Message], lost: list[Omission]) -> list[Message] | None:
        roles = [messages[each.turn]["role"] for each in lost]
        if with_calls := {each.turn for each in lost if "tool_calls" in messages[each.turn]}:
            if self._format.is_mistral and not self._inserts_text:
                self._inserts_text = True  # `_render` does that, so the messages stay as they are
                return messages
            return self._with_calls_in_content(messages, with_calls)
        if "ipython" in roles:
            return rewriting.with_role(messages, ["ipython"], "tool")
        if "tool" in roles:
            return rewriting.with_results_as_users(messages)
        if "system" not in roles:
            return None
        if any(message["role"] == "system" for message in messages[1:]):
            return rewriting.with_one_system_turn(messages)
        return rewriting.with_system_text_as_users(messages, in_last=self._format.is_mistral)

    def _with_calls_in_content(self, messages: list[Message], turns: set[int]) -> list[Message]:
        notation = self._format.notations[0]
        return [
            rewriting.with_calls_in_content(message, notation) if i in turns else message
            for i, message in enumerate(messages)
        ]

    def _render(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        variables = variables or self._variables
        messages = list(map(self._with_reasoning_in_content, messages))
        if not self._inserts_text:
            return self._template.render(messages, variables)
        # Mistral Nemo's drops the text beside a call, and refuses a call that is written as text.
        said = [content_text(message) for message in messages if "tool_calls" in message]
        placed = [_with_place_in_call(m) if "tool_calls" in m else m for m in messages]
        *stretches, last = self._template.render(placed, variables).split(_CALL)
        pieces = []
        for stretch, text in zip(stretches, said, strict=False):
            before, opening, after = stretch.rpartition(self._format.notations[0].opening)
            pieces += [before, text, opening, after] if opening else [stretch]
        return "".join([*pieces, last])

    def _with_reasoning_in_content(self, message: Message) -> Message:
        """Where its model wrote it, for a template that knows it by no key."""
        if not (self._marks and (reasoning := reasoning_of(message))):
            return message
        return {**message, "content": self._marks.write(reasoning, content_text(message))}


def _refusal(given: Sequence[Message], lost: list[Omission], role: str) -> PromptError:
    """Turns may have been joined since, so the one to name is found by its role."""
    turn, part = next((each for each in lost if given[each.turn]["role"] == role), lost[0])
    return PromptError(
        f"messages[{turn}] would never reach the model: the chat template leaves out the {part} of "
        f"this {given[turn]['role']} turn. Say it in another, or mend the template."
    )


def _with_place_in_call(message: Message) -> Message:
    first, *others = message["tool_calls"]
    function = first["function"] | {"name": _CALL + first["function"]["name"]}
    return {**message, "content": "", "tool_calls": [first | {"function": function}, *others]}

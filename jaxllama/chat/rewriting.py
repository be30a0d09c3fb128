"""Rewrites messages so that all of them reach the model, whatever its chat template drops.

Many templates silently skip tool calls, tool results or a second system message. To find out, the
conversation is rendered once more with a number added to each text, call and tool. Whatever loses
its number is written in a way that the template keeps, or else the chat is refused.
"""

import collections
import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jaxllama.chat.messages import (
    Ending,
    Message,
    Tool,
    Toolset,
    content_text,
    parse_arguments,
    reasoning_of,
    with_reasoning,
    with_suffix,
)
from jaxllama.chat.reasoning import Phase, ReasoningMarkers, start_after
from jaxllama.chat.template import ChatTemplate, Variables
from jaxllama.chat.tool_formats import (
    DEVSTRAL,
    LLAMA3,
    MISTRAL,
    ToolFormats,
)
from jaxllama.chat.turns import (
    with_calls_in_content,
    with_prefix,
    with_results_as_user_text,
    with_role,
    with_short_ids,
    with_tools_as_text,
    with_tools_offered,
    with_users_joined,
)
from jaxllama.errors import Error, PromptError
from jaxllama.utils.arithmetic import shared_length

# These show places in a template's output. No filter escapes, trims or capitalises digits.
_NUMBER_PREFIX, _CALL_START, _REPLY_END, _EMPTY, _SYSTEM = (
    f"8{secrets.randbits(96):o}9" for _ in range(5)
)
_NUMBERS = re.compile(rf"{_NUMBER_PREFIX}(\d{{8}})")


class _Part(NamedTuple):
    turn: int  # for a tool, its index among the tools
    kind: Literal["content", "reasoning", "tool_calls", "tool"]


class Rewriter:
    """Renders one conversation. `variables` has the tools and the user's `template_args`."""

    def __init__(
        self,
        template: ChatTemplate,
        variables: Variables,
        tool_formats: ToolFormats,
        markers: ReasoningMarkers | None,
    ) -> None:
        self._template, self._variables, self._tool_formats = template, variables, tool_formats
        self._markers, self._is_mistral = markers, tool_formats in (MISTRAL, DEVSTRAL)
        # A template that has no key for reasoning gets it in the content, as its model wrote it.
        self._inline_markers = None if template.reasoning_keys else markers
        self._inserts_text = False

    def render(self, messages: Sequence[Message], ending: Ending, as_text: Toolset | None) -> str:
        """`as_text` has the chat's tools if the template has no place for them."""
        if "developer" not in self._template.quoted_words:
            messages = with_role(messages, ["developer"], "system")
        self._template.check_roles(messages)
        if as_text:
            if as_text.shown:
                messages = with_tools_offered(messages, as_text.shown, self._default_system())
            messages = with_tools_as_text(messages, self._markers)
        if self._is_mistral:
            messages = with_short_ids(messages)
        if ending == "prompt":
            return self._render_all(messages, add_generation_prompt=True)
        return self._continued(messages) if ending == "continued" else self._finished(messages)

    def _default_system(self) -> str | None:
        """The text that the template writes where no system message is given. None unless it
        writes a system message before the first reply, where it stays as the chat grows."""
        question = {"role": "user", "content": "?"}
        chat = [question, {"role": "assistant", "content": _REPLY_END}, question]
        try:
            without = self._render(chat)
            given = self._render([{"role": "system", "content": _SYSTEM}, *chat])
        except Error:
            return None
        before, _, after = given.partition(_SYSTEM)
        if _REPLY_END not in after:
            return None
        found = without.startswith(before) and without[len(before) :].endswith(after)
        return without[len(before) : -len(after)] if found else ""

    def _finished(self, messages: Sequence[Message]) -> str:
        """A last reply that has reasoning keeps it, and follows the prompt that asks for it.

        DeepSeek's template would do neither: it drops all reasoning, and only its prompt opens one.
        """
        text = self._render_all(messages, add_generation_prompt=False)
        *before, reply = messages
        if not (before and (markers := self._markers) and reply["role"] == "assistant"):
            return text
        content = content_text(with_calls_in_content(reply, self._tool_formats[0], markers))
        has_markers = markers.answer_start(content) or content.lstrip().startswith(markers.opening)
        if not ((reasoning := reasoning_of(reply)) or has_markers):
            return text
        prompt = self._render_all(before, add_generation_prompt=True)
        phase = start_after(markers, prompt).phase
        if reasoning.strip() and phase is Phase.ANSWER:
            raise PromptError(
                "The reply has reasoning, but its prompt turns reasoning off, as "
                "enable_thinking=False does. Turn it on, or remove the reasoning."
            )
        said = markers.write(reasoning, content) if reasoning else content
        said = said.lstrip().removeprefix(markers.opening)
        thought = said.partition(markers.closing)[0].strip()
        is_kept = thought in text[shared_length(prompt, text) :]
        if is_kept and (phase is not Phase.OPENED or text.startswith(prompt)):
            return text
        stand_in = {"role": "assistant", "content": _REPLY_END}
        closed = self._render_all([*before, stand_in], add_generation_prompt=False)
        said = said.lstrip() if phase is Phase.OPENED else markers.opening + said
        return prompt + said + closed.rpartition(_REPLY_END)[2]

    def _continued(self, messages: Sequence[Message]) -> str:
        markers = self._markers
        if not (markers and (begun := markers.begun_reply(messages[-1]))):
            return self._left_open(messages)
        thought, closing, _ = begun.removeprefix(markers.opening).partition(markers.closing)
        if closing:
            text = self._left_open(messages)
            if thought.strip() in text.rpartition(markers.opening)[2]:
                return text
        # The model must see its reasoning, even where the template drops that of a past turn.
        prompt = self._render_all(messages[:-1], add_generation_prompt=True)
        opening, closing = map(re.escape, (markers.opening, markers.closing))
        return re.sub(rf"{opening}\s*({closing}\s*)?\Z", "", prompt) + begun

    def _left_open(self, messages: Sequence[Message]) -> str:
        # The space shows whether the template trims the message.
        messages = [*messages[:-1], with_suffix(messages[-1], f"{_REPLY_END} ")]
        text = self._render_all(messages, add_generation_prompt=False)
        before, end, after = text.rpartition(_REPLY_END)
        if not end:
            raise PromptError(
                "The chat template drops or rewrites the end of the last message, so it cannot go "
                "on. Leave continue_final_message out.",
                field="continue_final_message",
            )
        return before if after.startswith(" ") else before.rstrip()

    def _render_all(self, given: Sequence[Message], add_generation_prompt: bool) -> str:
        self._variables = {**self._variables, "add_generation_prompt": add_generation_prompt}
        messages, first_lost, self._inserts_text = list(given), None, False
        while True:  # each rewrite takes away one kind of thing that can be lost
            messages, text = self._accepted(messages)
            dropped = self._dropped(messages, text)
            # The template decides whether a past turn keeps its reasoning.
            unwanted = {turn for turn, kind in dropped if kind == "reasoning"}
            if unwanted and self._inline_markers:
                messages = [
                    with_reasoning(m, "") if i in unwanted else m for i, m in enumerate(messages)
                ]
            elif lost := [part for part in dropped if part.kind in ("content", "tool_calls")]:
                first_lost = first_lost or lost
                if (rewritten := self._rewritten(messages, lost)) is None:
                    raise _refusal(given, first_lost, messages[lost[0].turn]["role"])
                messages = rewritten
            elif tools := [self._variables["tools"][i] for i, kind in dropped if kind == "tool"]:
                raise PromptError(
                    f"The chat template leaves {tools[0]['function']['name']} of tools out of this "
                    "conversation. Add a user's turn, or leave the tool out.",
                    field="tools",
                )
            else:
                return text

    def _accepted(self, messages: list[Message]) -> tuple[list[Message], str]:
        """The messages in a form that the template accepts, and their prompt."""
        mends = iter((self._with_calls_it_takes, with_users_joined, _with_replies_filled_in))
        while True:
            try:
                return messages, self._render(messages)
            except PromptError:
                mended = (each for mend in mends if (each := mend(messages)) != messages)
                if not (messages := next(mended, [])):
                    raise

    def _with_calls_it_takes(self, messages: list[Message]) -> list[Message]:
        """Llama 3's templates refuse several calls in a turn, though its models make them.
        Mixtral's knows no tools, and refuses a tool's result."""
        several = {i for i, m in enumerate(messages) if len(m.get("tool_calls", ())) > 1}
        if several and self._tool_formats == LLAMA3:
            return self._calls_as_text(messages, several)
        if self._template.shows_tools:
            return messages
        return with_tools_as_text(messages, self._markers)

    def _dropped(self, messages: list[Message], rendered: str) -> list[_Part]:
        """The parts of the conversation that are missing from `rendered`, its prompt."""
        parts: list[_Part] = []

        def number(index: int, kind: Any) -> str:
            parts.append(_Part(index, kind))
            return f"{_NUMBER_PREFIX}{len(parts) - 1:08}"

        def numbered_call(turn: int, call: dict[str, Any]) -> dict[str, Any]:
            name = call["function"]["name"] + number(turn, "tool_calls")
            arguments = parse_arguments(call["function"]["arguments"])
            own = {"name": name, "arguments": arguments | {"a": number(turn, "tool_calls")}}
            flat = own if "name" in call else {}  # transformers' older shape
            return call | flat | {"function": call["function"] | own}

        def numbered(turn: int, message: Message) -> Message:
            if content_text(message).strip():
                message = with_suffix(message, number(turn, "content"))
            if reasoning := reasoning_of(message):
                message = with_reasoning(message, reasoning + number(turn, "reasoning"))
            calls = [numbered_call(turn, call) for call in message.get("tool_calls", ())]
            return {**message, "tool_calls": calls} if calls else message

        tools = [
            _renamed(tool, tool["function"]["name"] + number(i, "tool"))
            for i, tool in enumerate(self._variables.get("tools", ()))
        ]
        try:
            text = self._render(list(itertools.starmap(numbered, enumerate(messages))), tools)
        except Error:  # the template looks into the messages, and so does not ignore them
            return []
        kept = set(map(int, _NUMBERS.findall(text)))
        missing = list(dict.fromkeys(part for i, part in enumerate(parts) if i not in kept))

        # A template that cuts or rewrites a text loses its number too, but depends on the text.
        alike: dict[tuple[str, bool], set[int]] = collections.defaultdict(set)
        for turn in (turn for turn, kind in missing if kind == "content"):
            alike[messages[turn]["role"], "tool_calls" in messages[turn]].add(turn)
        used = {i for own in alike.values() if self._depends(messages, own, rendered) for i in own}
        return [part for part in missing if part.kind != "content" or part.turn not in used]

    def _depends(self, messages: list[Message], turns: set[int], rendered: str) -> bool:
        """Whether the prompt changes with the content of those turns."""
        changed = [
            {**m, "content": _NUMBER_PREFIX + "0" * len(content_text(m))} if i in turns else m
            for i, m in enumerate(messages)
        ]
        try:
            return self._render(changed) != rendered
        except Error:
            return True

    def _rewritten(self, messages: list[Message], lost: list[_Part]) -> list[Message] | None:
        """The messages with one kind of loss mended, or None if there is no way."""
        roles = [messages[part.turn]["role"] for part in lost]
        if with_calls := {part.turn for part in lost if "tool_calls" in messages[part.turn]}:
            if self._is_mistral and not self._inserts_text:
                self._inserts_text = True  # `_render` does that, so the messages stay as they are
                return messages
            return self._calls_as_text(messages, with_calls)
        if "ipython" in roles:
            return with_role(messages, ["ipython"], "tool")
        if "tool" in roles:
            return with_results_as_user_text(messages)
        if "system" not in roles:
            return None
        system = "\n\n".join(content_text(m) for m in messages if m["role"] == "system")
        others = [message for message in messages if message["role"] != "system"]
        if any(message["role"] == "system" for message in messages[1:]):
            return [{"role": "system", "content": system}, *others]
        if not (asked := [i for i, message in enumerate(others) if message["role"] == "user"]):
            return [{"role": "user", "content": system}, *others]
        index = asked[-1 if self._is_mistral else 0]
        others[index] = with_prefix(system, others[index])
        return others

    def _calls_as_text(self, messages: list[Message], turns: set[int]) -> list[Message]:
        return [
            with_calls_in_content(m, self._tool_formats[0], self._markers) if i in turns else m
            for i, m in enumerate(messages)
        ]

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """`tools` replace the chat's own."""
        variables = {**self._variables, "tools": tools} if tools else self._variables
        messages = list(map(self._with_reasoning_in_content, messages))
        if not self._inserts_text:
            return self._template.render(messages, variables).replace(_EMPTY, "")
        # Mistral Nemo's drops the text beside a call, and refuses a call that is written as text.
        # So each turn's first call is tagged, and the text is put before it afterwards.
        texts = [content_text(message) for message in messages if "tool_calls" in message]
        tagged = [_with_tagged_call(m) if "tool_calls" in m else m for m in messages]
        *stretches, last = self._template.render(tagged, variables).split(_CALL_START)
        joined = []
        for stretch, text in zip(stretches, texts, strict=False):
            before, opening, after = stretch.rpartition(self._tool_formats[0].opening)
            joined += [before, text, opening, after] if opening else [stretch]
        return "".join([*joined, last]).replace(_EMPTY, "")

    def _with_reasoning_in_content(self, message: Message) -> Message:
        if not (self._inline_markers and (reasoning := reasoning_of(message))):
            return message
        return {**message, "content": self._inline_markers.write(reasoning, content_text(message))}


def _refusal(given: Sequence[Message], lost: list[_Part], role: str) -> PromptError:
    """Turns may have been joined or added since, so the one to name is found by its role."""
    lost = [part._replace(turn=min(part.turn, len(given) - 1)) for part in lost]
    turn, kind = next((part for part in lost if given[part.turn]["role"] == role), lost[0])
    return PromptError(
        f"messages[{turn}] would never reach the model: the chat template leaves out the {kind} of "
        f"this {given[turn]['role']} turn. Say it in another, or mend the template."
    )


def _renamed(tool_or_call: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {**tool_or_call, "function": tool_or_call["function"] | {"name": name}}


def _with_tagged_call(message: Message) -> Message:
    first, *others = message["tool_calls"]
    first = _renamed(first, _CALL_START + first["function"]["name"])
    return {**message, "content": "", "tool_calls": [first, *others]}


def _with_replies_filled_in(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse an empty reply, and demand a reply without calls between any two
    turns of the user's. `_render` takes the text that stands in for one out again."""
    turns: list[Message] = []
    is_unanswered = False
    for message in messages:
        if message["role"] == "user":
            turns += [{"role": "assistant", "content": _EMPTY}] * is_unanswered
            is_unanswered = True
        elif message["role"] == "assistant" and "tool_calls" not in message:
            message, is_unanswered = {**message, "content": content_text(message) or _EMPTY}, False
        turns.append(message)
    return turns

"""A model's chat format, and how it turns a conversation into the text of a prompt."""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxllama.chat import meta_formats
from jaxllama.chat.escaping import Escaper, Text, TokenNames
from jaxllama.chat.messages import (
    REASONING_KEYS,
    ROLES,
    TOOL_ROLES,
    Ending,
    Message,
    Toolset,
    check_messages,
    check_roles,
    content_text,
    parse_arguments,
    reasoning_of,
    with_arguments,
    with_checked_calls,
)
from jaxllama.chat.reasoning import ReasoningStart, detect_reasoning_markers, start_after
from jaxllama.chat.rewriting import Rewriter
from jaxllama.chat.template import ChatTemplate, Variables
from jaxllama.chat.tool_formats import (
    DEVSTRAL,
    MISTRAL,
    PLAIN,
    ToolFormats,
    detect_tool_formats,
    markers_of,
)
from jaxllama.chat.turns import with_role, with_tools_as_text, with_tools_offered, with_users_joined
from jaxllama.errors import PromptError, SettingError
from jaxllama.utils.checks import brief

_TRUSTED_ROLES = ("system", "developer")  # whose text may name special tokens
_QUESTION = {"role": "user", "content": "?"}


class ChatFormat:
    """A model's chat template, its reasoning markers and its formats for tool calls.

    The last two are recognised by the strings in the template.

    Attributes:
        template: None for one of Meta's formats, which `meta_format` then holds.
        tool_template: takes its place in a chat with tools.
        reasoning: None if the model does not reason.
    """

    def __init__(
        self,
        *,
        source: str | None,
        tool_source: str | None,
        meta_format: meta_formats.Format | None,
        named_tokens: Mapping[str, str],
        special_ids: Mapping[str, int],
        added_ids: Mapping[str, int],
        bos_id: int | None,
        eos_ids: Sequence[int],
    ) -> None:
        self.meta_format, self._named_tokens = meta_format, named_tokens
        self._special_ids, self._bos_id, self._eos_ids = special_ids, bos_id, eos_ids
        sources = (source or "") + (tool_source or "")
        self.template = self.tool_template = self.reasoning = None
        self.tool_formats = meta_format.tool_formats if meta_format else (PLAIN,)
        if source is not None:
            self.template = self.tool_template = ChatTemplate(source, named_tokens)
            if tool_source:
                self.tool_template = ChatTemplate(tool_source, named_tokens)
            self.reasoning = detect_reasoning_markers(sources)
            self.tool_formats = detect_tool_formats(self.tool_template.source, added_ids)

        # Many uploads forget to declare their template's tokens special.
        ids = {name: token for name, token in added_ids.items() if _is_marker(name, sources)}
        self._ids = ids | dict(special_ids)
        self._tokens = TokenNames(self._ids)
        # An assistant's message may name other tokens, such as those that a fine-tune adds for it.
        self._turn_tokens = TokenNames(self._turn_markers(sources))

    def _turn_markers(self, sources: str) -> Collection[str]:
        """The names of the tokens that begin and end turns."""
        templates = filter(None, (self.template, self.tool_template))
        words = {*ROLES, *TOOL_ROLES}.union(*(template.quoted_words for template in templates))
        own = [*markers_of(self.tool_formats), *(self.reasoning.strings if self.reasoning else ())]
        return {
            name
            for name, token in self._ids.items()
            if token in (self._bos_id, *self._eos_ids)
            or name in sources
            or name in self._named_tokens.values()
            or name.strip("<|｜>").lower() in words
            if not any(name in marker for marker in own)
        }

    @property
    def shows_tools(self) -> bool:
        template = self.tool_template
        return template.shows_tools if template else self.tool_formats != (PLAIN,)

    @property
    def reply_formats(self) -> ToolFormats:
        """The formats of a reply's calls: plain JSON first, if the template shows no tools."""
        plain = () if self.shows_tools else (PLAIN,)
        return tuple(dict.fromkeys((*plain, *self.tool_formats)))

    @property
    def is_mistral(self) -> bool:
        """Mistral's templates take a tool's result only after a call."""
        return self.tool_formats in (MISTRAL, DEVSTRAL)

    @property
    def call_end_ids(self) -> tuple[int, ...]:
        """The tokens that end a turn after a tool call, which a model's config may not name."""
        token = self._special_ids.get(self.reply_formats[0].end_token)
        return () if token is None else (token,)

    @functools.cached_property
    def usual_reasoning_start(self) -> ReasoningStart | None:
        """The reasoning parser's start after a plain question, for a caller that has no prompt."""
        return start_after(self.reasoning, self.text([_QUESTION])) if self.reasoning else None

    def text(self, messages: Sequence[Message], continued: bool = False) -> str:
        """The prompt as one string, with special tokens by name."""
        ending: Ending = "continued" if continued else "prompt"
        return self.render(messages, None, {}, ending, special_in_messages=False).text

    def as_generated(self, messages: Sequence[Message]) -> list[Message]:
        """A finished conversation's checked messages, with what each reply's prompt would add."""
        keys = self.meta_format.reply_keys if self.meta_format else {}
        turns: list[Message] = [{**keys, **m} if m["role"] == "assistant" else m for m in messages]
        if self.shows_tools:
            return turns
        # Beside no content, DeepSeek's template writes a call and never ends the turn.
        return [{**m, "content": ""} if m.get("content") is None else m for m in turns]

    def split(self, prompt: Text, reply: str, continued: bool) -> list[int | Text]:
        """A rendered prompt and the start of its reply, as ids and texts to encode one by one."""
        *parts, last = [prompt] if self.template else self._split_as_meta(prompt)
        assert isinstance(last, Text)
        reply = reply if continued else self._after_gap(reply)
        return [*parts, last._replace(text=last.text + reply)]

    def render(
        self,
        messages: Sequence[Message],
        toolset: Toolset | None,
        variables: Variables,
        ending: Ending,
        special_in_messages: bool,
    ) -> Text:
        """A conversation's text. `variables` are the user's `template_args`."""
        is_finished = ending == "finished"
        check_messages(messages, is_finished)
        messages = [with_checked_calls(m, i, is_finished) for i, m in enumerate(messages)]
        last = messages[-1]
        if ending == "continued" and (last["role"] != "assistant" or "tool_calls" in last):
            raise PromptError(
                "continue_final_message needs an assistant's turn without tool_calls at the end of "
                "messages. Add the beginning of the reply as one.",
                field="continue_final_message",
            )
        if is_finished:
            messages = self.as_generated(messages)
        source = self.template and self.template.source
        escaper = Escaper([source, messages, toolset and toolset.shown, variables])
        if not special_in_messages:
            messages = [self._escaped(message, escaper) for message in messages]
            if toolset:
                shown = escaper.escape(toolset.shown, self._tokens)
                toolset = dataclasses.replace(toolset, shown=shown)
        if self.template is None:
            text = self._render_as_meta(messages, toolset, variables, ending)
            return escaper.restore(text, self._tokens)

        as_text = None
        if toolset and not self.shows_tools:
            as_text, toolset = toolset, None
        template = (toolset and self.tool_template) or self.template
        template.check_template_args(variables)
        if not special_in_messages:
            variables = escaper.escape(variables, self._tokens)
        # A template that is only for tools needs a list of them, if only an empty one.
        if toolset and (toolset.shown or template is not self.template):
            variables = {**variables, "tools": toolset.shown}
        rewriter = Rewriter(template, variables, self.tool_formats, self.reasoning)
        return escaper.restore(rewriter.render(messages, ending, as_text), self._tokens)

    def _escaped(self, message: Message, escaper: Escaper) -> Message:
        def escaped_arguments(given: Any) -> Any:
            # Arguments often quote a user, and in their JSON a name can hide behind escapes.
            parsed = parse_arguments(given)
            return given if (changed := escaper.escape(parsed, self._tokens)) == parsed else changed

        if self.template and message["role"] in _TRUSTED_ROLES:
            return message
        is_reply = bool(self.template) and message["role"] == "assistant"
        own = dict.fromkeys(("content", *REASONING_KEYS) if is_reply else (), self._turn_tokens)
        escaped = {
            escaper.escape(key, self._tokens): escaper.escape(value, own.get(key, self._tokens))
            for key, value in with_arguments(message, escaped_arguments).items()
        }
        markers = self.reasoning
        if is_reply and markers and markers.closing in (text := content_text(escaped)):
            # A template may drop all before the last closing marker, even a quoted one.
            answer = 0 if reasoning_of(message) else markers.answer_start(text)
            escaped["content"] = text[:answer] + escaper.hide(text[answer:], markers.closing)
        return escaped | {"role": message["role"]}

    def _render_as_meta(
        self,
        messages: Sequence[Message],
        toolset: Toolset | None,
        template_args: Variables,
        ending: Ending,
    ) -> str:
        assert self.meta_format
        continued = ending == "continued"
        if template_args:
            raise SettingError(
                f"template_args has {brief(min(template_args))}, but this model has Meta's "
                "chat format and no template. Leave it out.",
                field="template_args",
            )
        if continued and len(messages) == 1:
            raise PromptError("Meta's chat formats need a turn before the reply. Add a user's.")
        begun = content_text(messages[-1]) if continued else ""
        begun = begun.strip() if self.meta_format.trims else begun
        turns = with_role(messages[:-1] if continued else messages, ["developer"], "system")
        check_roles(turns, (*ROLES, *TOOL_ROLES))
        if not self.shows_tools:
            if toolset and toolset.shown:
                turns = with_tools_offered(turns, toolset.shown, default_system="")
            turns = with_users_joined(with_tools_as_text(turns, None))
        turns = [{**with_arguments(m, parse_arguments), "content": content_text(m)} for m in turns]
        variables = {**self._named_tokens, "tools": toolset and toolset.shown}
        return self.meta_format.render(turns, variables, ending == "finished") + self._after_gap(
            begun
        )

    def _split_as_meta(self, prompt: Text) -> list[int | Text]:
        """Meta's tokenizers find no special token in text, so its code adds each by its id."""
        assert self.meta_format
        ids, header_end = dict(self._ids), self.meta_format.header_end
        if not header_end:  # an adapter may have an end token of its own
            ids[self._named_tokens["eos_token"]] = self._eos_ids[0]
        parts: list[int | Text] = []
        text, start = prompt.text, 0
        for match in self._tokens.pattern.finditer(text):
            if match.start() not in prompt.literals:
                parts += [self._tokens.as_literal(text[start : match.start()]), ids[match[0]]]
                start = match.end()
                # It also encodes the blank line after a header apart from the message.
                if match[0] == header_end and text.startswith("\n\n", start):
                    parts.append(Text("\n\n"))
                    start += 2
        return [*parts, self._tokens.as_literal(text[start:])]

    def _after_gap(self, reply: str) -> str:
        return self._gap + reply if reply and not reply.startswith(self._gap) else reply

    @functools.cached_property
    def _gap(self) -> str:
        """The white space that the format writes between a prompt and its reply, as Llama 2's."""
        answer = {"role": "assistant", "content": "Yes"}
        try:
            prompt, whole = self.text([_QUESTION]), self.text([_QUESTION, answer, _QUESTION])
        except PromptError:  # a format for one exchange alone
            return ""
        gap = re.match(rf"{re.escape(prompt)}(\s*)Yes", whole)
        return gap[1] if gap else ""


def _is_marker(name: str, template: str) -> bool:
    """Whether an added token marks a chat's parts, unlike a comma or a run of spaces."""
    if re.fullmatch(r"<[|｜].+[|｜]>", name):  # a template may join these from a role's name
        return True
    return name in template and bool(re.fullmatch(r"<.+>|\[.+\]", name))

"""Turns a conversation into ids, by its model's template or by one of Meta's formats."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxllama.chat import meta_formats, rewriting
from jaxllama.chat.chat_format import ChatFormat
from jaxllama.chat.markup import Guard, Markup, Text, is_markup
from jaxllama.chat.messages import (
    REASONING_KEYS,
    ROLES,
    TOOL_ROLES,
    Message,
    check_messages,
    content_text,
    reasoning_of,
)
from jaxllama.chat.notations import END_OF_MESSAGE, LLAMA3
from jaxllama.chat.reasoning import ReasoningStart, start_after
from jaxllama.chat.tool_calls import parse_arguments
from jaxllama.chat.tool_turns import with_arguments, with_checked_calls
from jaxllama.chat.tools import Tool, ToolChoice, Toolset, checked_tools
from jaxllama.errors import PromptError, SettingError, TokenizerError
from jaxllama.tokenizer.detokenizer import Detokenizer
from jaxllama.tokenizer.settings import TEMPLATE_FILE, TokenizerSettings
from jaxllama.tokenizer.vocabulary import Vocabulary
from jaxllama.utils.checks import brief, check_flag
from jaxllama.utils.text import check_text, plain_data

_PROGRAMS_ROLES = ("system", "developer")  # which may spell tokens
_QUESTION = {"role": "user", "content": "?"}
_LAST_TOKENS = 32  # of a prompt: enough for a mark that is spelled a byte at a time

Pieces = list[int | Text]  # each text is encoded alone


@dataclasses.dataclass(frozen=True)
class _Chat:
    messages: Sequence[Message]
    special_in_messages: bool = False
    toolset: Toolset | None = None
    template_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    goes_on: bool = False  # with its last turn


class ChatLayout:
    def __init__(
        self, vocabulary: Vocabulary, settings: TokenizerSettings, specials: Mapping[str, int]
    ) -> None:
        self._vocabulary, self._settings, self._specials = vocabulary, settings, specials
        self._spellings = {token: spelling for spelling, token in specials.items()}
        source = settings.chat_template
        if source is None and (settings.chat_format is None or settings.bos_id is None):
            raise TokenizerError(
                f"{vocabulary.path.parent} has no chat template, so this is probably a base model. "
                f"Give it a plain prompt, use an instruct model, or add a {TEMPLATE_FILE} there."
            )
        added = {token.content: token.id for token in vocabulary.added.by_id.values()}
        self.format = ChatFormat.of(settings, added)
        sources = (source or "") + (settings.tool_template or "")
        # Many uploads forget to declare their template's tokens special.
        ids = {text: token for text, token in added.items() if is_markup(text, sources)}
        ids |= specials
        self._markup = Markup(ids)
        # A reply may spell other tokens, such as those that a fine-tune adds for it.
        ends = {settings.bos_id, *settings.eos_ids}
        templates = filter(None, (self.format.template, self.format.tool_template))
        words = {*ROLES, *TOOL_ROLES}.union(*(template.quoted_words for template in templates))
        of_turns = {
            text
            for text, token in ids.items()
            if token in ends
            or text in sources
            or text in settings.named_tokens.values()
            or text.strip("<|｜>").lower() in words
        } - self.format.reply_marks(ids)
        self._turn_markup = Markup(of_turns)

    def encode(
        self,
        messages: Sequence[Message],
        special_in_messages: bool,
        reply: str = "",
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The ids up to where the assistant's reply begins, or with `reply` as its beginning."""
        check_flag("continue_final_message", continue_final_message)
        if not isinstance(template_args, Mapping | None):
            raise SettingError(
                'template_args must be a mapping, such as {"enable_thinking": False}, got '
                f"{brief(template_args)}."
            )
        toolset = checked_tools(tools, tool_choice)
        variables = plain_data(template_args or {}, "template_args")
        chat = _Chat(messages, special_in_messages, toolset, variables, continue_final_message)
        *pieces, last = self._pieces(chat)
        assert isinstance(last, Text)
        if not continue_final_message:
            reply = self._after_gap(reply)
        ids: list[int] = []
        for piece in (*pieces, last._replace(text=last.text + reply)):
            if isinstance(piece, int):
                ids.append(piece)
            else:
                check_text(piece.text)
                ids += self._vocabulary.encode(*piece)
        return ids

    def reasoning_start(
        self, prompt: Sequence[int], continued: Message | None = None
    ) -> ReasoningStart | None:
        """`continued` is the turn that the prompt leaves open. None if the model has no marks."""
        if self.format.reasoning is None:
            return None
        stream = Detokenizer(self._vocabulary)
        end = "".join(stream.push(t) + self._spellings.get(t, "") for t in prompt[-_LAST_TOKENS:])
        begun = continued and (self.format.begun_reasoning(continued) or content_text(continued))
        return start_after(self.format.reasoning, end, begun or "")

    @functools.cached_property
    def usual_start(self) -> ReasoningStart:
        """After a plain question. Only for a format that has marks."""
        assert self.format.reasoning
        return start_after(self.format.reasoning, self.text([_QUESTION]))

    @property
    def is_mistral(self) -> bool:
        return self.format.is_mistral

    @property
    def call_end_ids(self) -> tuple[int, ...]:
        """The tokens that end a turn after a call, which a model's config may not name."""
        waits = self.format.reply_notations == LLAMA3 and END_OF_MESSAGE in self._specials
        return (self._specials[END_OF_MESSAGE],) if waits else ()

    def text(self, messages: Sequence[Message], continue_final_message: bool = False) -> str:
        """All that is written for the messages, with special tokens spelled."""
        pieces = self._pieces(_Chat(messages, goes_on=continue_final_message))
        return "".join(
            p.text if isinstance(p, Text) else self._spellings.get(p, "") for p in pieces
        )

    def _pieces(self, chat: _Chat) -> Pieces:
        check_messages(chat.messages)
        messages = [with_checked_calls(message, i) for i, message in enumerate(chat.messages)]
        if chat.goes_on and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
            raise PromptError(
                "continue_final_message needs an assistant's turn without tool_calls at the end of "
                "messages. Add the beginning of the reply as one."
            )
        chat = dataclasses.replace(chat, messages=messages)
        if chat.toolset and chat.toolset.mode == "auto" and not self.format.shows_tools:
            kind = "chat template" if self.format.template else "chat format"
            raise PromptError(
                f"This model's {kind} has no place for tools, so it would never see them. Use "
                'a model that was trained with tools, or force a call: tool_choice="required".'
            )
        return self._by_template(chat) if self.format.template else self._in_metas_format(chat)

    def _by_template(self, chat: _Chat) -> Pieces:
        messages, toolset, variables = chat.messages, chat.toolset, dict(chat.template_args)
        guard = Guard(
            [self._settings.chat_template, messages, toolset and toolset.tools, variables]
        )

        def hidden(value: Any) -> Any:
            return value if chat.special_in_messages else guard.hide(value, self._markup)

        if not chat.special_in_messages:
            messages = with_arguments(messages, lambda given: _with_hidden(given, hidden))
            messages = [self._guarded(message, guard) for message in messages]
        if toolset and not self.format.shows_tools:
            allowed = dataclasses.replace(toolset, allowed=hidden(toolset.allowed))
            messages, toolset = rewriting.in_plain_turns(messages, allowed), None
        template = self.format.tool_template if toolset else self.format.template
        assert template
        template.check_arguments(variables)
        # A template that is only for tools needs a list of them, if only an empty one.
        if toolset and (toolset.shown or template is not self.format.template):
            variables["tools"] = toolset.shown
        text = self.format.render(template, messages, hidden(variables), chat.goes_on)
        return [guard.restore(text, self._markup)]

    def _guarded(self, message: Message, guard: Guard) -> Message:
        if message["role"] in _PROGRAMS_ROLES:
            return message
        is_reply = message["role"] == "assistant"
        own = dict.fromkeys(("content", *REASONING_KEYS) if is_reply else (), self._turn_markup)
        hidden = {
            guard.hide(key, self._markup): guard.hide(value, own.get(key, self._markup))
            for key, value in message.items()
        }
        marks = self.format.reasoning
        if is_reply and marks and marks.closing in (text := content_text(hidden)):
            # A template may drop all before the last closing mark, even one that the answer quotes.
            answer = 0 if reasoning_of(message) else marks.answer_start(text)
            hidden["content"] = text[:answer] + guard.shield(text[answer:], marks.closing)
        return hidden | {"role": message["role"]}

    def _in_metas_format(self, chat: _Chat) -> Pieces:
        settings = self._settings
        assert settings.chat_format and settings.bos_id is not None
        if chat.template_args:
            raise SettingError(
                f"template_args has {brief(min(chat.template_args))}, but this model has Meta's "
                "chat format and no template. Leave it out."
            )
        if chat.goes_on and len(chat.messages) == 1:
            raise PromptError("Meta's chat formats need a turn before the reply. Add a user's.")
        ids = {**self._specials, "bos": settings.bos_id, "eos": settings.eos_ids[0]}
        messages = chat.messages[:-1] if chat.goes_on else chat.messages
        messages = rewriting.with_role(messages, ["developer"], "system")
        tools = chat.toolset.shown if chat.toolset else ()
        if not self.format.shows_tools:
            messages, tools = rewriting.in_plain_turns(messages, chat.toolset), ()
        laid_out = meta_formats.lay_out(settings.chat_format, messages, ids, tools)
        if chat.goes_on:
            begun = self._after_gap(content_text(chat.messages[-1]).strip())
            laid_out[-1] = f"{laid_out[-1]}{begun}"
        pieces: Pieces = []
        for piece in laid_out:
            if isinstance(piece, int):
                pieces.append(piece)
                continue
            text, start = self._markup.all_literal(piece), 0
            if chat.special_in_messages:
                for at, spelling in text.literals.items():
                    pieces += [Text(piece[start:at]), self._specials[spelling]]
                    start = at + len(spelling)
                text = Text(piece[start:])
            pieces.append(text)
        return pieces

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


def _with_hidden(arguments: Any, hidden: Callable[[Any], Any]) -> Any:
    """Arguments often quote a user. In their JSON, a spelling can hide behind escapes."""
    parsed = parse_arguments(arguments)
    return arguments if (changed := hidden(parsed)) == parsed else changed

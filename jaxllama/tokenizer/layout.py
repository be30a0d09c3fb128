"""Turns a conversation into ids, by its model's template or by one of Meta's formats."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxllama.checks import brief, check_flag
from jaxllama.errors import PromptError, SettingError, TokenizerError
from jaxllama.tokenizer import call_styles, meta_formats
from jaxllama.tokenizer.chat import Message, check_messages, content_text
from jaxllama.tokenizer.markup import Markup, Text, is_markup
from jaxllama.tokenizer.settings import TEMPLATE_FILE, TokenizerSettings
from jaxllama.tokenizer.template import ChatTemplate
from jaxllama.tokenizer.tool_calls import parse_arguments
from jaxllama.tokenizer.tool_turns import in_plain_turns, with_arguments, with_checked_calls
from jaxllama.tokenizer.tools import Tool, ToolChoice, Toolset, checked_tools, plain_data
from jaxllama.tokenizer.vocabulary import Vocabulary, check_text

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
        source = settings.chat_template
        if source is None and (settings.chat_format is None or settings.bos_id is None):
            raise TokenizerError(
                f"{vocabulary.path.parent} has no chat template, so this is probably a base model. "
                f"Give it a plain prompt, use an instruct model, or add a {TEMPLATE_FILE} there."
            )
        self._template = None if source is None else ChatTemplate(source, settings.named_tokens)
        sources = (source or "") + (settings.tool_template or "")
        # Many uploads forget to declare their template's tokens special.
        added = [token.content for token in vocabulary.added.by_id.values()]
        tags = [spelling for spelling in added if is_markup(spelling, sources)]
        self._markup = Markup({*specials, *tags})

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

    def as_text(self, reply: str) -> str:
        """A model's reply, to be given back to it as an assistant's turn.

        A reply's text has no special token, so one that it spells, as when it quotes the user,
        must not become one.
        """
        return Markup(self._specials).with_marks(reply) if self._template else reply

    def text(self, messages: Sequence[Message], continue_final_message: bool = False) -> str:
        """All that is written for the messages, with special tokens spelled."""
        spellings = {token: spelling for spelling, token in self._specials.items()}
        pieces = self._pieces(_Chat(messages, goes_on=continue_final_message))
        return "".join(p.text if isinstance(p, Text) else spellings.get(p, "") for p in pieces)

    @functools.cached_property
    def call_style(self) -> call_styles.CallStyle:
        """How this model writes a call: in plain JSON, if its format knows no tools."""
        style = call_styles.PLAIN
        if self._shows_tools:
            style = self._tool_template.call_style if self._tool_template else call_styles.LLAMA3
        return style.with_ids(self._specials)

    @functools.cached_property
    def _tool_template(self) -> ChatTemplate | None:
        source = self._settings.tool_template
        if source is None or self._template is None:
            return self._template
        return ChatTemplate(source, self._settings.named_tokens)

    @property
    def _shows_tools(self) -> bool:
        if self._tool_template:
            return self._tool_template.shows_tools
        return self._settings.chat_format == "llama3"

    def _pieces(self, chat: _Chat) -> Pieces:
        check_messages(chat.messages)
        messages = [with_checked_calls(message, i) for i, message in enumerate(chat.messages)]
        if chat.goes_on and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
            raise PromptError(
                "continue_final_message needs an assistant's turn without tool_calls at the end of "
                "messages. Add the beginning of the reply as one."
            )
        if not chat.special_in_messages and self._template:
            messages = with_arguments(messages, self._marked_arguments)
        toolset = chat.toolset
        if toolset and not self._shows_tools:
            if toolset.mode == "auto":
                kind = "chat template" if self._template else "chat format"
                raise PromptError(
                    f"This model's {kind} has no place for tools, so it would never see them. Use "
                    'a model that was trained with tools, or force a call: tool_choice="required".'
                )
            messages, toolset = in_plain_turns(messages, toolset), None
        chat = dataclasses.replace(chat, messages=messages, toolset=toolset)
        return self._by_template(chat) if self._template else self._in_metas_format(chat)

    def _marked_arguments(self, arguments: Any) -> Any:
        """Arguments often quote a user. In their JSON, a spelling can hide behind escapes."""
        parsed = parse_arguments(arguments)
        marked = self._markup.with_marks(parsed)
        return self._markup.with_marks(arguments) if marked == parsed else marked

    def _by_template(self, chat: _Chat) -> Pieces:
        template = self._tool_template if chat.toolset else self._template
        assert template
        template.check_arguments(chat.template_args)
        messages, variables = chat.messages, dict(chat.template_args)
        # A template that is only for tools needs a list of them, if only an empty one.
        if chat.toolset and (chat.toolset.shown or template is not self._template):
            variables["tools"] = chat.toolset.shown
        if not chat.special_in_messages:
            messages = [self._markup.marked(message) for message in messages]
            variables = self._markup.with_marks(variables)
        return [self._markup.unmarked(template.render(messages, variables, chat.goes_on))]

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
        tools = chat.toolset.shown if chat.toolset else ()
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
        question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": "Yes"}
        try:
            prompt, whole = self.text([question]), self.text([question, answer, question])
        except PromptError:  # a format for one exchange alone
            return ""
        gap = re.match(rf"{re.escape(prompt)}(\s*)Yes", whole)
        return gap[1] if gap else ""

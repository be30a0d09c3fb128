"""The tokenizer that users hold: a vocabulary of any kind, with its model's settings."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxllama.chat import meta_formats
from jaxllama.chat.messages import TOOL_ROLES, Message
from jaxllama.chat.notations import ToolCall
from jaxllama.chat.reasoning import ReasoningStart
from jaxllama.chat.tool_calls import ToolParser
from jaxllama.chat.tools import Tool, ToolChoice, checked_tools
from jaxllama.errors import SettingError
from jaxllama.tokenizer.detokenizer import NO_TOKEN, Detokenizer, ReplyParser, checked_sequence
from jaxllama.tokenizer.layout import ChatLayout
from jaxllama.tokenizer.settings import (
    TokenizerSettings,
    plausible_ends,
    prepare_folder,
    write_settings,
)
from jaxllama.tokenizer.vocabulary import Vocabulary
from jaxllama.utils.checks import check_flag
from jaxllama.utils.files import PathLike, as_path
from jaxllama.utils.text import check_text


class Tokenizer:
    """Made by `load_tokenizer`.

    Attributes:
        bos_id: None if the model has no BOS token. A model can have one and not put it first.
        eos_ids: every token that ends a generation. `encode(eos=True)` appends the first.
        vocab_size: the highest id plus one, added tokens included.
    """

    def __init__(self, vocabulary: Vocabulary, settings: TokenizerSettings) -> None:
        vocabulary.configure(settings)
        self.vocabulary = vocabulary
        self.settings = settings
        self.bos_id = settings.bos_id
        self.eos_ids = settings.eos_ids
        self.vocab_size = vocabulary.size
        added = {t.content: t.id for t in vocabulary.added.by_id.values() if t.special}
        self.special_ids = {**vocabulary.controls, **added}  # by spelling

    def __repr__(self) -> str:
        return f"Tokenizer({str(self.vocabulary.path)!r}, vocab_size={self.vocab_size})"

    def encode(self, text: str, bos: bool | None = None, eos: bool = False) -> list[int]:
        """With `bos=None`, the text gets a BOS token if the model uses one. It never gets two."""
        check_text(text)
        ids = self.vocabulary.encode(text, {})
        if self.settings.add_bos if bos is None else bos:
            if self.bos_id is None:
                raise SettingError("bos=True, but this model has no BOS token. Leave bos out.")
            if ids[:1] != [self.bos_id]:
                ids.insert(0, self.bos_id)
        if eos:
            if not self.eos_ids:
                raise SettingError(
                    "eos=True, but this tokenizer names no end token. Leave eos out, or set "
                    "eos_token_id in a generation_config.json beside the tokenizer."
                )
            ids.append(self.eos_ids[0])
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves special tokens out, and shows bytes that make no character as U+FFFD."""
        stream = Detokenizer(self.vocabulary)
        return "".join(map(stream.push, checked_sequence(ids))) + stream.flush()

    def stream(self, prompt: Sequence[int]) -> Detokenizer:
        return Detokenizer(self.vocabulary, prompt)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        special_in_messages: bool = False,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        reply: str = "",
    ) -> list[int]:
        """A conversation, ending where the assistant's reply begins or goes on.

        Unless `special_in_messages`, a special token that a user or a tool spells stays text, and
        so does one that marks turns in an assistant's.
        """
        check_flag("special_in_messages", special_in_messages)
        return self.chat_format.encode(
            messages,
            special_in_messages,
            reply,
            tools=tools,
            tool_choice=tool_choice,
            template_args=template_args,
            continue_final_message=continue_final_message,
        )

    def call_reader(
        self, tools: Sequence[Tool], tool_choice: ToolChoice = None, prompt: Sequence[int] = ()
    ) -> ReplyParser:
        """For one reply, as it is generated. `prompt` shows whether it begins with reasoning."""
        layout, reasoning = self.chat_format, None
        if layout.format.reasoning:
            start = layout.reasoning_start(prompt) if len(prompt) else layout.usual_start
            reasoning = start
        return ReplyParser(self.special_ids, reasoning, self.tool_parser(tools, tool_choice))

    def tool_parser(
        self, tools: Sequence[Tool] | None, tool_choice: ToolChoice
    ) -> ToolParser | None:
        """For what follows a reply's reasoning. None if it may call no tool."""
        toolset = checked_tools(tools, tool_choice)
        if not toolset or not toolset.allowed:
            return None
        own = self.chat_format.format
        return ToolParser(own.reply_notations, toolset, self.special_ids, own.reasoning)

    def parse_calls(
        self,
        ids: Sequence[int],
        tools: Sequence[Tool],
        tool_choice: ToolChoice = None,
        prompt: Sequence[int] = (),
    ) -> tuple[str, list[ToolCall]]:
        """A reply's content and its calls. Its reasoning is in neither."""
        prompt = list(checked_sequence(prompt))
        reader, stream = self.call_reader(tools, tool_choice, prompt), self.stream(prompt)
        texts = [reader.push(token, stream.push(token)) for token in checked_sequence(ids)]
        texts += [reader.push(NO_TOKEN, stream.flush()), reader.finish()]
        return "".join(texts), reader.calls

    def save(self, folder: PathLike) -> None:
        """Writes the files from which `load_tokenizer(folder)` gives this tokenizer again."""
        folder = as_path(folder)
        prepare_folder(folder)
        (folder / self.vocabulary.file_name).write_bytes(self.vocabulary.data)
        write_settings(self.settings, folder)

    def reasoning_start(
        self, prompt: Sequence[int], last: Message, continued: bool
    ) -> ReasoningStart | None:
        start = self.chat_format.reasoning_start(prompt, last if continued else None)
        return start and start._replace(follows_result=last["role"] in TOOL_ROLES)

    @property
    def chat_template(self) -> str | None:
        settings = self.settings
        return settings.chat_template or meta_formats.TEMPLATES.get(settings.chat_format or "")

    @functools.cached_property
    def chat_format(self) -> ChatLayout:
        # Made on first use, because plain prompts must not fail for want of a template.
        return ChatLayout(self.vocabulary, self.settings, self.special_ids)

    def all_end_ids(self, named: Sequence[int]) -> tuple[int, ...]:
        """`eos_ids`, and then the end tokens that a model's config names."""
        others = plausible_ends(named, self.bos_id, self.eos_ids)
        return tuple(dict.fromkeys((*self.eos_ids, *others)))

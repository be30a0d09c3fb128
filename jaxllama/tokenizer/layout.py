"""Turns a conversation into ids, by its model's template or by one of Meta's formats."""

import functools
import re
from collections.abc import Mapping, Sequence

from jaxllama.errors import PromptError, TokenizerError
from jaxllama.tokenizer import meta_formats
from jaxllama.tokenizer.chat import Message, check_messages
from jaxllama.tokenizer.markup import Markup, Text, is_markup
from jaxllama.tokenizer.settings import TEMPLATE_FILE, TokenizerSettings
from jaxllama.tokenizer.template import ChatTemplate
from jaxllama.tokenizer.vocabulary import Vocabulary, check_text

Pieces = list[int | Text]  # each text is encoded alone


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
        # Many uploads forget to declare their template's tokens special.
        added = [token.content for token in vocabulary.added.by_id.values()]
        tags = [spelling for spelling in added if is_markup(spelling, source or "")]
        self._markup = Markup({*specials, *tags})

    def encode(
        self, messages: Sequence[Message], special_in_messages: bool, reply: str = ""
    ) -> list[int]:
        """The ids up to where the assistant's reply begins, or with `reply` as its beginning."""
        *pieces, last = self._pieces(messages, special_in_messages)
        assert isinstance(last, Text)
        if reply and not reply.startswith(self._gap):
            reply = self._gap + reply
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

    def text(self, messages: Sequence[Message]) -> str:
        """All that is written for the messages, but for the control tokens of Meta's formats."""
        pieces = self._pieces(messages, special_in_messages=False)
        return "".join(piece.text for piece in pieces if isinstance(piece, Text))

    def _pieces(self, messages: Sequence[Message], special_in_messages: bool) -> Pieces:
        check_messages(messages)
        if self._template is None:
            return self._in_metas_format(messages, special_in_messages)
        if not special_in_messages:
            messages = [self._markup.marked(message) for message in messages]
        return [self._markup.unmarked(self._template.render(messages))]

    def _in_metas_format(self, messages: Sequence[Message], special_in_messages: bool) -> Pieces:
        settings = self._settings
        assert settings.chat_format and settings.bos_id is not None
        ids = {**self._specials, "bos": settings.bos_id, "eos": settings.eos_ids[0]}
        pieces: Pieces = []
        for piece in meta_formats.lay_out(settings.chat_format, messages, ids):
            if isinstance(piece, int):
                pieces.append(piece)
                continue
            text, start = self._markup.all_literal(piece), 0
            if special_in_messages:
                for at, spelling in text.literals.items():
                    pieces += [Text(piece[start:at]), self._specials[spelling]]
                    start = at + len(spelling)
                text = Text(piece[start:])
            pieces.append(text)
        return pieces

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

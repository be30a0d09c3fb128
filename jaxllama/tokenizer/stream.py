"""Incremental decoding. Whole decoding is built on it, so the two cannot disagree."""

import codecs
import operator
from collections.abc import Iterable
from typing import Any

from jaxllama.errors import PromptError
from jaxllama.tokenizer.vocabulary import MID_TEXT, Vocabulary

_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")


class TextStream:
    """Turns the tokens that follow a prompt into text, one at a time.

    The pieces join to what the tokens add to the prompt's text. If they complete a character
    that the prompt began, they start with that whole character.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Iterable[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._errors = "surrogateescape" if vocabulary.replaces_each_byte else "replace"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(self._errors)
        self._before: int | None = None
        self._shown_by_prompt = ""
        for token in checked_sequence(prompt):
            self.push(token)
        # If the prompt's last character stays broken, its U+FFFD is the prompt's, not new text.
        unfinished, _ = self._utf8.getstate()
        self._shown_by_prompt = unfinished.decode("utf-8", self._errors).translate(_ESCAPED_BYTES)

    @property
    def before(self) -> int | None:
        """What the next token's bytes depend on, as `Vocabulary.token_bytes` takes it."""
        return self._before

    def push(self, token: int) -> str:
        """The text that is now certain: never part of a character."""
        token = self._checked(token)
        data = self._vocabulary.token_bytes(token, self._before)
        if data is None:
            # SentencePiece does not join the bytes on either side of a control token.
            return self.flush() if self._vocabulary.replaces_each_byte else ""
        if self._before != MID_TEXT:
            self._before = MID_TEXT if data else token
        return self._release(self._utf8.decode(data))

    def flush(self) -> str:
        """Whatever was held back: U+FFFD for a character that was never finished."""
        return self._release(self._utf8.decode(b"", final=True))

    def _release(self, text: str) -> str:
        if text:
            text = text.translate(_ESCAPED_BYTES).removeprefix(self._shown_by_prompt)
            self._shown_by_prompt = ""
        return text

    def _checked(self, token: Any) -> int:
        try:
            index = -1 if isinstance(token, bool) else operator.index(token)
        except TypeError:
            index = -1
        if not 0 <= index < self._vocabulary.size:
            raise PromptError(
                f"{token!r} is not a token id. This tokenizer's ids are the whole numbers "
                f"from 0 to {self._vocabulary.size - 1}."
            )
        return index


def checked_sequence(ids: Any) -> Iterable[int]:
    if hasattr(ids, "tolist"):
        # One transfer for a device array, not one per token.
        ids = ids.tolist()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise PromptError(f"Expected a list of token ids, got {type(ids).__name__}.")
    return ids

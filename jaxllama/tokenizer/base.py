"""What every kind of tokenizer offers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

Message = Mapping[str, Any]


class TextStream(Protocol):
    """Turns the tokens that follow a prompt into text, one at a time."""

    def push(self, token: int) -> str:
        """The text that is now certain: never part of a character."""

    def flush(self) -> str:
        """Whatever was held back."""


class Tokenizer(Protocol):
    bos_id: int | None
    eos_ids: tuple[int, ...]
    vocab_size: int

    def encode(self, text: str, bos: bool | None = None, eos: bool = False) -> list[int]:
        """With `bos=None`, the text gets a BOS token if the model uses one."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """A conversation, ending where the assistant's reply begins."""

    def stream(self, prompt: Sequence[int]) -> TextStream: ...

    def save(self, folder: Path) -> None:
        """Writes the files from which `load_tokenizer(folder)` gives this tokenizer again."""

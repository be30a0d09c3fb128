"""The exceptions raised for a fault in the user's files or arguments."""

import contextlib
from collections.abc import Iterator
from typing import Any


class Error(ValueError):
    """A fault in the user's files or arguments. The message gives the cause and the fix.

    Attributes:
        field: the argument or option at fault, such as "top_p" or "messages", if it is known.
        index: which prompt is at fault, in a call with several.
        reason: the message without the prompt's number.
    """

    def __init__(self, reason: str, *, field: str | None = None, index: int | None = None) -> None:
        super().__init__(reason)
        self.reason, self.field, self.index = reason, field, index

    def __str__(self) -> str:
        return self.reason if self.index is None else f"Prompt {self.index}: {self.reason}"


class CheckpointError(Error):
    """A model's files are missing, damaged or of an unsupported kind."""


class TokenizerError(Error):
    """A tokenizer or chat template is missing, damaged or does not fit the model."""


class SettingError(Error):
    """An argument or flag is unknown or out of range."""


class PromptError(Error):
    """A prompt or conversation is malformed or too long."""


class ContextLengthError(PromptError):
    """A prompt does not fit in the context or in the KV cache."""


class ClosedError(Error):
    """The model was used after `close`."""

    def __init__(self, reason: str = "This model has been closed. Load it again.", **where: Any):
        super().__init__(reason, **where)


class NumericalError(Error):
    """The model gave NaN or infinite logits."""


@contextlib.contextmanager
def error_context(
    place: str | None = None, *, field: str | None = None, index: int | None = None
) -> Iterator[None]:
    """Adds to an `Error` from the block what only its caller knows.

    `place`, such as "in.jsonl, line 3", goes before the message. `field` and `index` are set
    unless the error already has them.
    """
    try:
        yield
    except Error as e:
        reason = e.reason if place is None else f"{place}: {e.reason}"
        index = index if e.index is None else e.index
        located = type(e)(reason, field=e.field or field, index=index)
        raise located.with_traceback(e.__traceback__) from e.__cause__

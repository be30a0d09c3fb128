"""Reads as much of a text as its evaluation needs."""

import codecs
import os
from collections.abc import Generator
from pathlib import Path

from jaxllama.errors import PromptError
from jaxllama.utils.files import decode_text, encoding_of

MOST_BYTES = 2**30
_BYTES_PER_TOKEN = 6  # a little more than prose has, so that the first beginning mostly serves
_BLOCK = 2**16
_LONGEST_WORD = 10_000


def beginnings(path: Path, tokens: int | None) -> Generator[str, None, None]:
    """First about `tokens` tokens of the text, then twice as much each time, and last all of it.

    The file is read once from its start, so it may be a pipe.
    """
    too_long = PromptError(
        f"{path} is over the limit of {MOST_BYTES:,} bytes that are scored at once. Score its "
        "beginning with --max_windows, or split the file."
    )
    size = min(tokens * _BYTES_PER_TOKEN, MOST_BYTES) if tokens else MOST_BYTES
    data = bytearray()
    try:
        with path.open("rb") as file:
            if size == MOST_BYTES < os.fstat(file.fileno()).st_size:
                raise too_long
            while block := file.read(_BLOCK):
                data += block
                if len(data) > MOST_BYTES:
                    raise too_long
                if len(data) > size:
                    yield _whole_words(bytes(data), path)
                    size = 2 * len(data)
    except OSError as e:
        raise PromptError(f"Cannot read {path}: {e.strerror}. Check the path.") from None
    yield decode_text(bytes(data), str(path), PromptError)


def _whole_words(start: bytes, path: Path) -> str:
    """Without its last word, because a run of letters or spaces is tokenized as a whole."""
    decoder = codecs.getincrementaldecoder(encoding_of(start))("replace")
    decoder.decode(start)
    part_of_character, _ = decoder.getstate()
    text = decode_text(start.removesuffix(part_of_character), str(path), PromptError)
    kept = "".join(text.rsplit(maxsplit=1)[:1])
    # A script without spaces may have none in the rest of the file.
    return kept if len(text) - len(kept) <= _LONGEST_WORD else text

"""Perplexity over consecutive windows of a text, each scored alone from its second token on."""

import codecs
import math
import os
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from jaxllama.errors import PromptError
from jaxllama.utils.files import decode_text, encoding_of

if TYPE_CHECKING:
    from jaxllama.llm import LLM
    from jaxllama.tokenizer import Tokenizer

WINDOW = 512
MARGIN = 1024  # tokens before a cut in the text, which what follows the cut might change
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


def first_ids(tokenizer: "Tokenizer", beginnings: Iterable[str], count: int | None) -> list[int]:
    """A text's first `count` ids, or all, from ever longer beginnings that end with the whole."""
    ids: list[int] = []
    for text in beginnings:
        ids = tokenizer.encode(text, bos=False)
        if count is not None and len(ids) >= count + MARGIN:
            break
    return ids[:count]


def cut_windows(ids: list[int], size: int = WINDOW) -> list[list[int]]:
    """Whole windows only. A text shorter than one is a window by itself."""
    if len(ids) < 2:
        raise PromptError(f"The text has {len(ids)} tokens, and scoring needs 2. Give more text.")
    return [ids[end - size : end] for end in range(size, len(ids) + 1, size)] or [ids]


def mean_loss(llm: "LLM", windows: Iterable[list[int]]) -> float:
    """In nats for each scored token. Its exponential is the perplexity."""
    scores = [(score.total, len(score.tokens)) for score in map(llm.score, windows)]
    return -math.fsum(total for total, _ in scores) / sum(count for _, count in scores)

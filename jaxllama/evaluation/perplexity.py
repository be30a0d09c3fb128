"""Perplexity over consecutive windows of a text, each scored alone from its second token on."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from jaxllama.errors import PromptError

if TYPE_CHECKING:
    from jaxllama.llm import LLM
    from jaxllama.tokenizer import Tokenizer

WINDOW = 512
MARGIN = 1024  # tokens before a cut in the text, which what follows the cut might change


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

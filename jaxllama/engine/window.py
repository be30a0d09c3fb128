"""How much of a row the cache must keep when every layer has a window. Nothing here needs JAX."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxllama.sampling.options import Options
from jaxllama.utils.arithmetic import ceil_div

_DEFAULTS = Options()
_READ_HISTORY = ("repetition_penalty", "presence_penalty", "frequency_penalty", "logits_processor")


class CachedWindow(NamedTuple):
    tokens: int  # that a query sees, itself included
    page_size: int

    @property
    def looks_back(self) -> int:
        """The tokens before a query that are kept. At least one, so that a row has a page."""
        return max(self.tokens - 1, 1)

    @property
    def least_cache_tokens(self) -> int:
        """In which a row of any length can run."""
        return self.pages() * self.page_size

    def pages(self, step: int = 0) -> int:
        """Enough for the window and `step` more tokens, wherever in a page they begin."""
        return ceil_div(self.tokens + step, self.page_size) + 1


def reading_history(options: Options | Mapping[str, Any]) -> list[str]:
    """The options in use for which the sampler reads all of a row's tokens from its pages."""
    if isinstance(options, Options):
        options = {name: getattr(options, name) for name in _READ_HISTORY}
    return [n for n in _READ_HISTORY if options.get(n) not in (None, getattr(_DEFAULTS, n))]

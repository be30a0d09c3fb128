"""The largest sizes that a model can be loaded with. Checking them needs no JAX."""

from typing import Any, NamedTuple

from jaxllama.errors import SettingError
from jaxllama.utils.checks import checked_integer

DEFAULT_CONTEXT = 8192  # max_seq_len, unless it is given or the model's context is shorter
LARGEST = {"max_seq_len": 2**24, "max_batch_size": 2**16, "cache_tokens": 2**30}
# Each row has a table of pages for its whole length, however small the cache is.
MOST_ROW_TOKENS = 2**32


class LoadSizes(NamedTuple):
    """None stands for the default."""

    max_seq_len: int | None
    max_batch_size: int | None
    cache_tokens: int | None


def checked_sizes(**given: Any) -> LoadSizes:
    """The three sizes among `load`'s arguments."""
    sizes = LoadSizes(
        **{
            name: None if given.get(name) is None else checked_integer(name, given[name], 1, most)
            for name, most in LARGEST.items()
        }
    )
    if (sizes.max_seq_len or 1) * (sizes.max_batch_size or 1) > MOST_ROW_TOKENS:
        raise SettingError(
            f"max_batch_size x max_seq_len is over its limit of {MOST_ROW_TOKENS:,}. Lower either."
        )
    return sizes

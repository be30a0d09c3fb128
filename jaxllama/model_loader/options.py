"""The arguments of `load`, which vLLM calls `EngineArgs`. Checking them here needs no JAX."""

import dataclasses
from typing import TYPE_CHECKING

from jaxllama.errors import SettingError
from jaxllama.utils.checks import check_options, integer, option
from jaxllama.utils.files import PathLike

if TYPE_CHECKING:
    from jax.sharding import Mesh
    from jax.typing import DTypeLike

DEFAULT_CONTEXT = 8192  # max_seq_len, unless it is given or the model's context is shorter
MOST_SEQ_LEN = 2**24
MOST_ROWS = 2**16
# Each row has a table of pages for its whole length, however small the cache is.
_MOST_ROW_TOKENS = 2**32


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    source: PathLike
    _: dataclasses.KW_ONLY
    tokenizer: PathLike | None = option(
        None, "A path or a hub id. By default, the model's own, or the one in its folder's parent."
    )
    mesh: "str | Mesh | None" = option(
        None, "Such as data=2,stage=2,tensor=2. By default, the best over all devices."
    )
    dtype: "DTypeLike | None" = option(
        None, "bfloat16 (the default where the hardware has it), float16 or float32."
    )
    quantize: str | None = option(
        None, "int8, int4 or fp8 rounds the matrices as they load. A quantised model needs none."
    )
    adapter: PathLike | None = option(
        None,
        "A PEFT LoRA folder. It stays apart from the base, which may be quantised. Its own tokens, "
        "chat template, end tokens and sampling win over the base's.",
    )
    max_loras: int = option(
        8, "How many named adapters one step can use. Any number may be loaded.", integer(1, 1024)
    )
    draft: PathLike | None = option(
        None, "For speculative decoding: a smaller model with the same vocabulary, or lookup."
    )
    max_seq_len: int | None = option(
        None,
        "The longest row. By default, the model's context up to 8,192.",
        integer(1, MOST_SEQ_LEN),
    )
    max_batch_size: int | None = option(
        None,
        "Rows that decode at once. By default, for each replica, 32 on a CPU and 256 on a GPU, or "
        "as few as 32 if its memory is short.",
        integer(1, MOST_ROWS),
    )
    cache_tokens: int | None = option(
        None,
        "The KV cache's size over all rows. By default, what max_batch_size rows need, but at most "
        "what the weights and a step leave of a GPU, or half of a CPU's free memory. A CPU's "
        "default batch gets at most 65,536 tokens or 8 whole rows, whichever is more. Where every "
        "layer has a window, most rows need little more.",
        integer(1, 2**30),
    )
    cache_dtype: "DTypeLike | None" = option(
        None, "int8 nearly halves a 16-bit KV cache. By default, the model's dtype."
    )
    random_weights: bool = option(False, "Makes up the weights. A preset then needs no files.")
    revision: str | None = option(None, "A hub model's branch, tag or commit.")
    cache_dir: PathLike | None = option(None, "Where hub files are kept.")
    reproducible: bool = option(
        False,
        "A token's logits are then the same bits in any batch, chunking or call. Only for CPUs, "
        "and prompts take longer.",
    )

    def __post_init__(self) -> None:
        check_options(self)
        if (self.max_seq_len or 1) * (self.max_batch_size or 1) > _MOST_ROW_TOKENS:
            raise SettingError(
                f"max_batch_size x max_seq_len is over its limit of {_MOST_ROW_TOKENS:,}. Lower "
                "either."
            )

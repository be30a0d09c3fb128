"""`load`: first everything that can be checked, then the long work of reading weights."""

import dataclasses
import os
import warnings
from pathlib import Path

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllama import checkpoint, ops
from jaxllama import tokenizer as tokenizers
from jaxllama.checkpoint import placement
from jaxllama.checkpoint.random_weights import place_random
from jaxllama.decode.engine import Engine
from jaxllama.decode.options import checked_integer
from jaxllama.decode.prompts import PromptReader
from jaxllama.errors import CheckpointError
from jaxllama.files import PathLike
from jaxllama.llm import LLM
from jaxllama.mesh import make_mesh
from jaxllama.model import PAGE_SIZE, Transformer, token_bytes

DEFAULT_CONTEXT = 8192


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A model whose files and settings are checked. Its `reader` can check prompts."""

    reader: PromptReader
    backend: ops.Backend
    source: checkpoint.Checkpoint | None  # None for random weights
    max_batch_size: int
    bits: dict[str, int]  # of each quantised matrix

    def load(self) -> LLM:
        config, backend, reader = self.reader.config, self.backend, self.reader
        if self.source is None:
            tensors = jax.block_until_ready(place_random(config, backend, self.bits))
        else:
            tensors = placement.place(self.source, backend)
        cache_tokens = reader.cache_tokens or self._default_cache_tokens()
        if reader.cache_tokens is None and cache_tokens < reader.max_seq_len:
            warnings.warn(
                f"Half of the free memory holds a cache of {cache_tokens} tokens, less than "
                f"max_seq_len={reader.max_seq_len}. Longer rows need a larger cache_tokens.",
                stacklevel=3,
            )
            reader = dataclasses.replace(reader, cache_tokens=cache_tokens)
        model = Transformer(config, backend, tensors)
        return LLM(Engine(model, reader, self.max_batch_size, cache_tokens))

    def _default_cache_tokens(self) -> int:
        needed = self.max_batch_size * -(-self.reader.max_seq_len // PAGE_SIZE) * PAGE_SIZE
        room = self.backend.free_bytes() // 2 // token_bytes(self.reader.config, self.backend)
        # The size is part of each compiled program, so it must not follow small changes in memory.
        coarse = 1 << max(0, room.bit_length() - 3)
        return min(needed, max(PAGE_SIZE, room // coarse * coarse))


def prepare(
    source: PathLike,
    *,
    tokenizer: PathLike | None = None,
    mesh: str | Mesh | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    max_seq_len: int | None = None,
    max_batch_size: int | None = None,
    cache_tokens: int | None = None,
    random_weights: bool = False,
    revision: str | None = None,
    cache_dir: PathLike | None = None,
) -> Prepared:
    sizes = {
        "max_seq_len": max_seq_len,
        "max_batch_size": max_batch_size,
        "cache_tokens": cache_tokens,
    }
    max_seq_len, max_batch_size, cache_tokens = (
        None if size is None else checked_integer(name, size, 1) for name, size in sizes.items()
    )
    devices, parsed_dtype = make_mesh(mesh), ops.parse_dtype(dtype)
    _use_compilation_cache()

    if random_weights:
        opened = None
        config = checkpoint.read_config(source, revision=revision, cache_dir=cache_dir)
        bits = checkpoint.planned_bits(config, quantize)
        path = tokenizer or _own_tokenizer(source, revision, cache_dir)
        vocabulary = checkpoint.open_tokenizer(Path(path), config, path) if path else None
    else:
        opened = checkpoint.open_checkpoint(source, revision=revision, cache_dir=cache_dir)
        opened = checkpoint.quantize_checkpoint(opened, quantize)
        config, bits = opened.config, checkpoint.stored_bits(opened)
        vocabulary = checkpoint.open_tokenizer(opened.folder, config, tokenizer)

    if max_seq_len is None:
        max_seq_len = min(config.context_length, DEFAULT_CONTEXT, cache_tokens or DEFAULT_CONTEXT)
    elif max_seq_len > config.context_length:
        warnings.warn(
            f"max_seq_len={max_seq_len} is beyond the model's context of {config.context_length} "
            "tokens. Expect poor text past that point.",
            stacklevel=3,
        )
    backend = ops.choose_backend(config, devices, parsed_dtype)
    reader = PromptReader(config, vocabulary, max_seq_len, cache_tokens)
    return Prepared(reader, backend, opened, max_batch_size or backend.batch_sizes[-1], bits)


def load(
    source: PathLike,
    *,
    tokenizer: PathLike | None = None,
    mesh: str | Mesh | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    max_seq_len: int | None = None,
    max_batch_size: int | None = None,
    cache_tokens: int | None = None,
    random_weights: bool = False,
    revision: str | None = None,
    cache_dir: PathLike | None = None,
) -> LLM:
    """Opens a model and puts it on the devices.

    Args:
        source: a Meta, Hugging Face or converted folder, a hub id, or a preset such as "7B".
        tokenizer: a path. By default, the one in the model's folder or in its parent.
        mesh: such as "tensor=4", or a `Mesh`. By default, all devices.
        dtype: "bfloat16" (the default where the hardware has it), "float16" or "float32".
        quantize: "int8" or "int4" rounds the matrices as they load. A folder that is already
            quantised needs no such argument.
        max_seq_len: the longest row. By default, the model's context up to 8,192.
        max_batch_size: how many rows decode at once. By default 8 on a CPU and 32 on a GPU.
        cache_tokens: the cache's size over all rows. By default, what `max_batch_size` rows
            need, but at most half of the free memory.
        random_weights: reads only the config. A preset then needs no files.
        revision: a hub model's branch, tag or commit.
        cache_dir: where hub files are kept.
    """
    return prepare(**locals()).load()


def load_tokenizer(path: PathLike) -> tokenizers.Tokenizer:
    """The tokenizer in a file, a folder, or anything else that `load` takes. Reads no weights."""
    local = Path(path).expanduser().exists()
    return tokenizers.load_tokenizer(path if local else checkpoint.locate(path, weights=False))


def _own_tokenizer(
    source: PathLike, revision: str | None, cache_dir: PathLike | None
) -> Path | None:
    try:
        folder = checkpoint.locate(source, revision=revision, cache_dir=cache_dir, weights=False)
    except CheckpointError:  # a preset with no files
        return None
    return tokenizers.find_tokenizer(folder)


def _use_compilation_cache() -> None:
    """Keeps compiled programs on disk, unless the user has set JAX's own cache."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxllama" / "xla"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)

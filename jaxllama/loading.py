"""`load`: first everything that can be checked, then the long work of reading weights."""

import dataclasses
import os
import types
import warnings
from typing import Any

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllama import checkpoint, ops
from jaxllama import tokenizer as tokenizers
from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts
from jaxllama.distributed.compilation_cache import use_compilation_cache
from jaxllama.distributed.mesh import make_mesh
from jaxllama.distributed.sharding import stage_layers
from jaxllama.engine.limits import DEFAULT_CONTEXT, checked_sizes
from jaxllama.engine.shapes import Limits
from jaxllama.engine.speculation import Lookup
from jaxllama.engine.window import CachedWindow
from jaxllama.errors import error_context
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.llm import LLM
from jaxllama.lora.adapter import Adapter
from jaxllama.model import PAGE_SIZE, Transformer
from jaxllama.model_loader.weights import Source, Weights, open_draft_model, open_weights
from jaxllama.planner import mesh_search
from jaxllama.planner.memory import DraftModel, Workload
from jaxllama.sampling.defaults import Defaults
from jaxllama.utils.files import PathLike


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A model whose files and settings are checked. Its `input_processor` can check prompts."""

    input_processor: InputProcessor
    backend: ops.Backend
    weights: Weights
    guesser: Weights | Lookup | None
    workload: Workload  # of one row
    max_batch_size: int
    source: str

    @property
    def adapter(self) -> Adapter | None:
        return self.weights.adapter

    def start(self) -> LLMEngine:
        """Reads the weights."""
        reader, model = self.input_processor, self.weights.place(self.backend)
        guesser = self._place_guesser()
        cache_tokens = reader.cache_tokens or self._default_cache_tokens()
        if reader.cache_tokens is None and cache_tokens // reader.replicas < reader.max_seq_len:
            reader = dataclasses.replace(reader, cache_tokens=cache_tokens)
            if (longest := reader.longest_cached()) < reader.max_seq_len:
                warnings.warn(
                    f"Half of the free memory holds a row of {longest} tokens, less than "
                    f"max_seq_len={reader.max_seq_len}. Longer rows need a larger cache_tokens.",
                    stacklevel=3,
                )
        limits = Limits(self.max_batch_size, cache_tokens)
        return LLMEngine(model, reader, limits, guesser, self.weights.base_sampling)

    def _place_guesser(self) -> Transformer | Lookup | None:
        if not isinstance(self.guesser, Weights):
            return self.guesser
        # Guesses change no result, so this model need not be reproducible.
        return self.guesser.place(_backend(self.guesser, self.backend.mesh, self.workload))

    def _default_cache_tokens(self) -> int:
        mesh = self.backend.mesh
        batch = dataclasses.replace(self.workload, rows=self.max_batch_size).on(mesh.shape)
        # A row that must keep its pages, as one with a penalty does, should still be able to run.
        whole = dataclasses.replace(self.workload, whole_rows=True).on(mesh.shape)
        footprint = max(batch, whole, key=lambda each: each.cache_tokens)
        return mesh_search.default_cache_tokens(footprint, _free_bytes(mesh))


def load(
    source: PathLike,
    *,
    tokenizer: PathLike | None = None,
    mesh: str | Mesh | None = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    adapter: PathLike | None = None,
    draft: PathLike | None = None,
    max_seq_len: int | None = None,
    max_batch_size: int | None = None,
    cache_tokens: int | None = None,
    cache_dtype: DTypeLike | None = None,
    random_weights: bool = False,
    revision: str | None = None,
    cache_dir: PathLike | None = None,
    reproducible: bool = False,
) -> LLM:
    """Opens a model and puts it on the devices.

    Args:
        source: a Meta, Hugging Face or converted folder, a hub id, or a preset such as "7B".
        tokenizer: a path. By default, the one in the model's folder or in its parent.
        mesh: such as "data=2,stage=2,tensor=2", or a `Mesh`. By default, the best over all devices.
        dtype: "bfloat16" (the default where the hardware has it), "float16" or "float32".
        quantize: "int8" or "int4" rounds the matrices as they load. A folder that is already
            quantised needs no such argument.
        adapter: a PEFT LoRA folder. It stays apart from the base, which may be quantised.
            Its own tokens, chat template, end tokens and sampling win over the base's.
        draft: for speculative decoding, a smaller model with the same vocabulary, or "lookup".
        max_seq_len: the longest row. By default, the model's context up to 8,192.
        max_batch_size: how many rows decode at once. By default 8 for each replica on CPUs, and
            32 on GPUs.
        cache_tokens: the cache's size over all rows. By default, what `max_batch_size` rows
            need, but at most half of the free memory. Where every layer has a window, most rows
            need little more than that.
        cache_dtype: "int8" rounds the cached keys and values, which nearly halves a 16-bit cache.
        random_weights: reads only the config. A preset then needs no files.
        revision: a hub model's branch, tag or commit.
        cache_dir: where hub files are kept.
        reproducible: a token's logits and log-probability are then the same bits in any batch,
            chunking or call. Only for CPUs, and prompts take longer.
    """
    prepared = prepare(**locals())
    return LLM(prepared.start(), prepared.source)


def prepare(source: PathLike, **arguments: Any) -> Prepared:
    """The first half of `load`, whose arguments it takes: all that needs no weights."""
    hosts.check_not_forked()
    given = types.SimpleNamespace(**(load.__kwdefaults__ or {}) | arguments)
    max_seq_len, max_batch_size, cache_tokens = sizes = checked_sizes(**vars(given))
    hosts.agree(
        mesh=dict(given.mesh.shape) if isinstance(given.mesh, Mesh) else given.mesh,
        dtype=ops.parse_dtype(given.dtype),
        quantize=given.quantize,
        cache_dtype=str(given.cache_dtype),
        adapter=given.adapter is None,
        draft=given.draft is None,
        random_weights=given.random_weights,
        reproducible=str(given.reproducible),
        **sizes._asdict(),
    )
    mesh = make_mesh(given.mesh)
    dtype = ops.parse_dtype(given.dtype) or ops.default_dtype(mesh)
    int8_cache = ops.is_int8_cache(given.cache_dtype, dtype)
    ops.check_reproducible(given.reproducible, mesh)
    use_compilation_cache()

    where = Source(source, given.tokenizer, given.revision, given.cache_dir, given.adapter)
    weights = open_weights(where, given.quantize, given.random_weights)
    guesser = _open_guesser(given.draft, weights, given.quantize, given.cache_dir)
    config = weights.config
    max_seq_len = max_seq_len or min(config.context_length, DEFAULT_CONTEXT)
    warn_past_context(
        max_seq_len, config, bool(weights.stored and weights.stored.context_is_guessed)
    )

    smaller = DraftModel(guesser.config, guesser.formats) if isinstance(guesser, Weights) else None
    workload = Workload(
        config, weights.formats, dtype, max_seq_len, draft=smaller, int8_cache=int8_cache
    )
    hardware = mesh_search.Hardware(_free_bytes(mesh))
    if given.mesh is None and mesh.size > 1:
        here = hardware._replace(devices_per_host=hosts.devices_per_host(jax.local_device_count()))
        mesh = make_mesh(
            mesh_search.format_mesh(mesh_search.choose_mesh(workload, mesh.size, here))
        )
    stage_layers(workload.most_stages, mesh.shape["stage"])
    mesh_search.check_fits(workload, mesh.shape, cache_tokens, hardware)

    backend = _backend(weights, mesh, workload, given.reproducible)
    window = None if workload.window is None else CachedWindow(workload.window, PAGE_SIZE)
    reader = InputProcessor(
        config, weights.tokenizer, max_seq_len, cache_tokens, backend.replicas, window
    )
    defaults = Defaults.of(weights.stated_sampling, config.vocab_size, reader.eos_ids)
    reader = dataclasses.replace(reader, defaults=defaults)
    if given.max_seq_len is None:
        reader = dataclasses.replace(reader, max_seq_len=max(1, reader.longest_cached()))
    rows = max_batch_size or backend.buckets.decode[-1] * backend.replicas
    return Prepared(reader, backend, weights, guesser, workload, rows, os.fspath(source))


def load_tokenizer(path: PathLike) -> tokenizers.Tokenizer:
    """The tokenizer in a file, a folder, or anything else that `load` takes. Reads no weights."""
    return checkpoint.read_tokenizer(path)


def warn_past_context(max_seq_len: int, config: ModelConfig, is_guessed: bool = False) -> None:
    if max_seq_len <= config.context_length:
        return
    if is_guessed:
        message = (
            f"max_seq_len={max_seq_len} may be beyond the model's context: params.json states "
            f"none, and {config.context_length} tokens is a guess. Text is poor past the real one. "
            'Add "max_seq_len" to that file to state it.'
        )
    else:
        message = (
            f"max_seq_len={max_seq_len} is beyond the model's context of {config.context_length} "
            "tokens, as its config has it. Expect poor text past that point, unless the model was "
            "trained on more."
        )
    warnings.warn(message, stacklevel=4)


def _open_guesser(
    draft: PathLike | None, target: Weights, quantize: str | None, cache_dir: PathLike | None
) -> Weights | Lookup | None:
    if draft is None or draft == "lookup":
        return Lookup() if draft else None
    with error_context("draft"):
        return open_draft_model(Source(draft, cache_dir=cache_dir), target, quantize)


def _backend(
    weights: Weights, mesh: Mesh, workload: Workload, reproducible: bool = False
) -> ops.Backend:
    formats = {format.name for format in weights.formats.values()}
    return ops.choose_backend(
        weights.config, mesh, workload.dtype, formats, workload.int8_cache, reproducible
    )


def _free_bytes(mesh: Mesh) -> int:
    return min(hosts.gather(ops.free_bytes(mesh)))

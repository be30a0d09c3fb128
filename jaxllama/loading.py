"""`load`: first everything that can be checked, then the long work of reading weights."""

import dataclasses
import os
import warnings
from typing import Any

import jax
from jax.sharding import Mesh

from jaxllama import checkpoint, ops
from jaxllama import tokenizer as tokenizers
from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts
from jaxllama.distributed.compilation_cache import use_compilation_cache
from jaxllama.distributed.mesh import make_mesh
from jaxllama.distributed.sharding import stage_layers
from jaxllama.engine.request import CachedWindow, Request
from jaxllama.engine.speculation import NgramProposer
from jaxllama.errors import SettingError, error_context
from jaxllama.frontend import device_memory
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.frontend.signatures import takes_fields
from jaxllama.llm import LLM
from jaxllama.lora.adapter import Adapter
from jaxllama.model import PAGE_SIZE, Transformer
from jaxllama.model_loader.adapters import read_for_name
from jaxllama.model_loader.options import DEFAULT_CONTEXT, LoadOptions
from jaxllama.model_loader.weights import Weights, open_draft_model, open_weights
from jaxllama.ops import memory
from jaxllama.planner import cache_size, mesh_search
from jaxllama.planner.memory import DraftModel, MemoryEstimate, Workload
from jaxllama.quantization import formats_on_mesh
from jaxllama.sampling.defaults import Defaults
from jaxllama.sampling.options import Options
from jaxllama.superposed.options import SuperposedOptions
from jaxllama.utils.checks import check_names
from jaxllama.utils.files import PathLike

CheckedPrompt = Request  # its name for the commands, which do not import the engine


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A model whose files and settings are checked, and whose weights are not yet read."""

    input_processor: InputProcessor
    backend: ops.Backend
    weights: Weights
    proposer: Weights | NgramProposer | None
    workload: Workload  # of one row
    max_batch_size: int
    options: LoadOptions

    @property
    def source(self) -> str:
        return os.fspath(self.options.source)

    @property
    def adapter(self) -> Adapter | None:
        return self.weights.adapter

    def check(
        self, prompt: Any, options: Options | SuperposedOptions, seed: int = 0
    ) -> CheckedPrompt:
        """Refuses what the loaded model would. Its calls take the result in the prompt's place."""
        if isinstance(options, SuperposedOptions):
            return options.request(self.input_processor, prompt, 0)
        request = self.input_processor.request(prompt, options, 0, seed)
        if request.options.adapter_name is not None:
            message = "adapter_name is for Python and the server. Give an adapter with --adapter."
            raise SettingError(message, field="adapter_name")
        return request

    def check_adapter(self, path: PathLike) -> None:
        """Refuses what `load_adapter` would, as far as that needs no weights."""
        weights = self.weights
        read_for_name(path, self.input_processor, weights.loaded_tokens, weights.base_sampling)

    def start(self, from_python: bool = True) -> LLM:
        """Reads the weights. A command has no arrays of its own to leave room for."""
        mesh, workload, given = self.backend.mesh, self.workload, self.options.cache_tokens
        hardware = _hardware(mesh)
        estimate = mesh_search.estimate_on(workload, mesh.shape, hardware)
        room = estimate.room(hardware.device_bytes)
        spare = cache_size.spare_bytes(workload, estimate, room, from_python)
        needed = estimate.weight_bytes + estimate.working_bytes + spare
        needed += self._claimed_cache_bytes(estimate, room - spare)
        with device_memory.make_room(mesh, needed, for_good=True) as room_left:
            if hardware.is_gpu:  # another model may have begun a call since `prepare`
                now = hardware._replace(device_bytes=room_left())
                mesh_search.check_fits(workload, mesh.shape, given, now)
            model, proposer = self.weights.place(self.backend), self._place_proposer()
            if hardware.is_gpu:
                room = room_left() - estimate.working_bytes - spare
                cache_tokens = given or cache_size.on_gpu(workload, estimate, room)
            else:
                cache_tokens = given or cache_size.on_cpu(workload, estimate, room_left())
            input_processor = self.input_processor
            if given is None:
                input_processor = _within_default_cache(input_processor, cache_tokens)
            engine = LLMEngine(
                model,
                input_processor,
                max_batch_size=self.max_batch_size,
                cache_tokens=cache_tokens,
                max_loras=self.options.max_loras,
                draft=proposer,
                base_sampling=self.weights.base_sampling,
            )
            device_memory.register(
                engine, estimate.working_bytes, estimate.autotuning_bytes, can_shrink=given is None
            )
        return LLM(engine, self.source)

    def _claimed_cache_bytes(self, estimate: MemoryEstimate, room: int) -> int:
        """What the models that are already loaded must leave it of the room for all caches."""
        if self.options.cache_tokens:
            return estimate.cache_bytes
        half = max(room // 2, cache_size.row_bytes(self.workload, estimate))
        tokens = cache_size.on_gpu(self.workload, estimate, half) // self.backend.replicas
        return tokens * estimate.token_bytes

    def _place_proposer(self) -> Transformer | NgramProposer | None:
        if not isinstance(self.proposer, Weights):
            return self.proposer
        # Draft tokens change no result, so this model need not be reproducible.
        return self.proposer.place(_backend(self.proposer, self.backend.mesh, self.workload))


@takes_fields(LoadOptions)
def load(source: PathLike, **settings: Any) -> LLM:
    """Opens a model and puts it on the devices.

    `source` is a Meta, Hugging Face or converted folder, a GGUF file, a hub id, or a preset such
    as "7B".
    """
    return prepare(source, **settings).start()


def prepare(source: PathLike, **settings: Any) -> Prepared:
    """The first half of `load`, whose arguments it takes: all that needs no weights."""
    hosts.check_not_forked()
    check_names(LoadOptions, settings)
    given = LoadOptions(source, **settings)
    cache_tokens = given.cache_tokens
    hosts.agree(
        mesh=dict(given.mesh.shape) if isinstance(given.mesh, Mesh) else given.mesh,
        dtype=ops.parse_dtype(given.dtype),
        quantize=given.quantize,
        cache_dtype=str(given.cache_dtype),
        adapter=given.adapter is None,
        max_loras=given.max_loras,
        draft=given.draft is None,
        random_weights=given.random_weights,
        reproducible=given.reproducible,
        max_seq_len=given.max_seq_len,
        max_batch_size=given.max_batch_size,
        cache_tokens=cache_tokens,
    )
    mesh = make_mesh(given.mesh)
    dtype = ops.parse_dtype(given.dtype) or ops.default_dtype(mesh)
    int8_cache = ops.is_int8_cache(given.cache_dtype, dtype)
    if given.reproducible:
        ops.reproducible_variant(mesh)  # which refuses it early where it cannot be promised
    use_compilation_cache()

    weights = open_weights(given)
    proposer = _open_proposer(given, weights)
    config = weights.config
    max_seq_len = given.max_seq_len or min(config.context_length, DEFAULT_CONTEXT)
    warn_past_context(
        max_seq_len, config, bool(weights.stored and weights.stored.context_is_guessed)
    )

    draft = DraftModel(proposer.config, proposer.formats) if isinstance(proposer, Weights) else None
    workload = Workload(
        config,
        weights.formats,
        dtype,
        max_seq_len,
        draft=draft,
        int8_cache=int8_cache,
        cache_tokens=cache_tokens,
        max_batch_size=given.max_batch_size,
        speculative=proposer is not None,
    )
    hardware = _hardware(mesh)
    if given.mesh is None and mesh.size > 1:
        here = hardware._replace(devices_per_host=hosts.devices_per_host(jax.local_device_count()))
        mesh = make_mesh(
            mesh_search.format_mesh(mesh_search.choose_mesh(workload, mesh.size, here))
        )
    stage_layers(workload.most_stages, mesh.shape["stage"])
    mesh_search.check_fits(workload, mesh.shape, cache_tokens, hardware)

    backend = _backend(weights, mesh, workload, given.reproducible)
    window = None if workload.window is None else CachedWindow(workload.window, PAGE_SIZE)
    input_processor = InputProcessor(
        config, weights.tokenizer, max_seq_len, cache_tokens, backend.replicas, window
    )
    defaults = Defaults.of(weights.stated_sampling, config.vocab_size, input_processor.eos_ids)
    input_processor = dataclasses.replace(input_processor, defaults=defaults)
    if given.max_seq_len is None:
        input_processor = dataclasses.replace(
            input_processor, max_seq_len=max(1, input_processor.longest_cached())
        )
    each = backend.buckets.decode[-1]
    if hardware.is_gpu:
        each = min(each, mesh_search.estimate_on(workload, mesh.shape, hardware).step.rows)
    rows = given.max_batch_size or each * backend.replicas
    if hardware.is_gpu:  # whose default follows the free memory, which may change
        workload = dataclasses.replace(workload, max_batch_size=rows)
    return Prepared(input_processor, backend, weights, proposer, workload, rows, given)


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


def _within_default_cache(input_processor: InputProcessor, cache_tokens: int) -> InputProcessor:
    """Tells the input processor of the cache's size, if a row could be too long for it."""
    max_seq_len = input_processor.max_seq_len
    if cache_tokens // input_processor.replicas >= max_seq_len:
        return input_processor
    bounded = dataclasses.replace(input_processor, cache_tokens=cache_tokens)
    if (longest := bounded.longest_cached()) < max_seq_len:
        warnings.warn(
            f"The default cache holds a row of {longest} tokens, less than "
            f"max_seq_len={max_seq_len}. Longer rows need a larger cache_tokens, or "
            "cache_dtype=int8.",
            stacklevel=4,
        )
    return bounded


def _open_proposer(given: LoadOptions, target: Weights) -> Weights | NgramProposer | None:
    if (draft := given.draft) is None or draft == "lookup":
        return NgramProposer() if draft else None
    with error_context("draft"):
        return open_draft_model(draft, given, target)


def _backend(
    weights: Weights, mesh: Mesh, workload: Workload, reproducible: bool = False
) -> ops.Backend:
    held = formats_on_mesh(weights.config, weights.formats, mesh.shape)
    formats = ops.format_names(weights.config, held)
    return ops.choose_backend(
        weights.config, mesh, workload.dtype, formats, workload.int8_cache, reproducible
    )


def _hardware(mesh: Mesh) -> mesh_search.Hardware:
    return mesh_search.Hardware(device_memory.most_room(mesh), is_gpu=memory.is_gpu(mesh))

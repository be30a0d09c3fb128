"""Compiles the step from shapes alone: with no weights, for devices that need not be there."""

import collections
import dataclasses
import math
import re
import time
from collections.abc import Mapping

import jax
import numpy as np

from jaxllama.checkpoint.random_weights import describe
from jaxllama.config import ModelConfig
from jaxllama.decode.options import Options
from jaxllama.decode.programs import program
from jaxllama.decode.sampling import Sampling
from jaxllama.decode.step import Recipe, advance
from jaxllama.model import PAGE_SIZE, Transformer, describe_pool
from jaxllama.ops import Backend, Span

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompiledStep:
    """XLA's own figures, for one device."""

    argument_bytes: int
    aliased_bytes: int  # of the arguments: updated in place
    temporary_bytes: int
    total_bytes: int
    collectives: dict[str, list[int]]  # by kind, the elements that each one's result has
    compile_s: float
    text: str = dataclasses.field(repr=False)


def compile_step(
    config: ModelConfig, backend: Backend, bits: Mapping[str, int], *,
    rows: int, width: int, max_seq_len: int, cache_tokens: int,
) -> CompiledStep:  # fmt: skip
    """A decode step if `width` is 1, else a chunk of prefill. `cache_tokens` is for one replica."""
    began = time.perf_counter()
    model = Transformer(config, backend, describe(config, backend, bits))
    pool = describe_pool(config, backend, -(-cache_tokens // PAGE_SIZE))
    each = np.zeros(rows, np.int32)
    table = np.zeros((rows, -(-max_seq_len // PAGE_SIZE)), np.int32)
    alone = backend.cudnn and width == 1 and rows == backend.mesh.shape["data"]
    history, span = np.zeros((rows, max_seq_len), np.int32), Span(each, each, table, alone)
    arrays = (history, span, each, Sampling.of([(Options(), 0)] * rows))
    steps = backend.steps_per_call if width == 1 else 1
    step = program(advance, model, width=width, steps=steps, recipe=Recipe(n_tokens=config.vocab_size))
    # Autotuning would need a device.
    options = {} if backend.on_cpu else {"xla_gpu_autotune_level": "0"}
    compiled = step.lower(jax.tree.leaves(model), pool, arrays).compile(options)

    memory, text = compiled.memory_analysis(), compiled.as_text() or ""
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return CompiledStep(
        argument_bytes=memory.argument_size_in_bytes,
        aliased_bytes=memory.alias_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        total_bytes=held + memory.temp_size_in_bytes,
        collectives=_collectives(text),
        compile_s=time.perf_counter() - began,
        text=text,
    )


def _collectives(text: str) -> dict[str, list[int]]:
    found = collections.defaultdict(list)
    for result, kind in re.findall(rf"= (.*?) ({'|'.join(COLLECTIVES)})(?:-start)?\(", text):
        shapes = re.findall(r"\[([\d,]*)\]", result)
        found[kind].append(max(math.prod(map(int, re.findall(r"\d+", s))) for s in shapes))
    return dict(found)

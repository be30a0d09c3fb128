"""How compiling grows with a model's depth. It needs shapes alone, and runs nothing."""

import dataclasses
import functools
import gc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.hooks import HEADS, always_compiling
from benchmarks.measuring import Bench, report, timed
from jaxllama import ops
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.checkpoint.random_weights import describe
from jaxllama.distributed.mesh import make_mesh
from jaxllama.engine import backward
from jaxllama.engine.input_batch import InputBatch
from jaxllama.engine.model_runner import ModelRunner, StepConfig
from jaxllama.engine.shapes import Shapes
from jaxllama.hooks.sites import checked_sites
from jaxllama.model import Transformer
from jaxllama.sampling.sampler import TOP_LOGPROBS, SamplerConfig
from jaxllama.training.aot import describe_adapter
from jaxllama.training.new_adapter import new_ranks
from jaxllama.training.options import TrainingOptions
from jaxllama.training.passes import Pass
from jaxllama.training.trainer import describe_inputs

SHALLOW, DEEP = 8, 80
ROWS, LENGTH = 32, 1024  # of the engine
TOKENS: Any = np.zeros((2, 32), np.int32)  # of a gradient

Work = Callable[[], object]


def _step(model: Transformer, samples: bool) -> Work:
    shapes = Shapes.of(model, max_seq_len=LENGTH, max_batch_size=ROWS, cache_tokens=LENGTH)
    runner = ModelRunner(model, shapes)
    config = StepConfig(SamplerConfig(model.config.vocab_size, (), LENGTH, TOP_LOGPROBS))
    computations = [runner.forward_computation(ROWS, config)]
    computations += [runner.sample_computation(ROWS, config)] * samples
    return lambda: [each.lower(model).compile() for each in computations]


def _site_gradients(model: Transformer) -> Work:
    shapes = backward.Shapes.of(model, (), InputBatch(TOKENS, None, ()))
    sites = checked_sites(HEADS, model.site_shapes())
    return lambda: backward.Passes(shapes, sites, False).compile(side_by_side=True)


def _finetune(model: Transformer) -> Work:
    describe_adapter(model, new_ranks(model.config, TrainingOptions()))
    inputs = describe_inputs(model, "lora", *TOKENS.shape)
    return lambda: Pass(inputs.model, "lora").compile(inputs, False)


def _grad(model: Transformer) -> Work:
    gradient = jax.jit(jax.grad(lambda model, tokens: model(tokens).sum()))
    return lambda: gradient.lower(model, TOKENS).compile()


def _seconds(prepare: Callable[[Transformer], Work], layers: int) -> float:
    config = dataclasses.replace(PRESETS["llama3.2-1b"], n_layers=layers)
    backend = ops.choose_backend(config, make_mesh(None), np.dtype(jnp.bfloat16), {None})
    work = prepare(Transformer(config, backend, describe(config, backend, {})))
    jax.clear_caches()  # which hold the blocks' traces
    gc.collect()
    return timed(work)


def by_depth(bench: Bench) -> None:
    once = dataclasses.replace(bench, repeats=1)  # for one that takes tens of seconds
    measures: dict[str, tuple[Bench, Callable[[Transformer], Work]]] = {
        "a step": (bench, functools.partial(_step, samples=True)),
        "a step without its sampler": (bench, functools.partial(_step, samples=False)),
        "`llm.gradients`": (bench, _site_gradients),
        "a LoRA's gradient": (bench, _finetune),
        "`jax.grad` of `llm.model`": (once, _grad),
    }
    with always_compiling():
        _seconds(measures["a step"][1], 1)  # so that the compiler has been loaded
        for name, (rounds, prepare) in measures.items():
            runs = {str(n): functools.partial(_seconds, prepare, n) for n in (DEEP, SHALLOW)}
            deep, shallow = rounds.take_turns(runs, warm_up=False).values()
            report(f"Compiling {name}, {DEEP} layers, s", deep, f"{SHALLOW} layers", shallow)

"""A weight of rank 3 needs only its entry in the table of specs."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY

from jaxllama.checkpoint import fingerprint, open_checkpoint, placement, stored_formats
from jaxllama.checkpoint.quantizer import quantize_checkpoint
from jaxllama.checkpoint.random_weights import describe
from jaxllama.config import ModelConfig, ParamSpec, Role
from jaxllama.distributed import sharding
from jaxllama.distributed.mesh import make_mesh
from jaxllama.ops.backend import Backend
from jaxllama.planner.memory import Workload

NAME = "blocks.{}.mlp.experts.weight"
EXPERTS, FFN = 5, 301  # which no mesh here divides


class WithExperts(ModelConfig):
    def param_specs(self):
        axes, shape = ("experts", "ffn", "embed"), (EXPERTS, FFN, self.dim)
        names = [NAME.format(i) for i in range(self.n_layers)]
        return super().param_specs() | {n: ParamSpec(n, Role.EXPERTS, axes, shape) for n in names}


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_experts_are_sharded_placed_counted_and_unsharded(quantize):
    dense, rng = open_checkpoint(TINY), np.random.default_rng(0)
    config = WithExperts(**vars(dense.config))
    stacks = rng.normal(size=(config.n_layers, EXPERTS, FFN, config.dim)).astype(np.float32)
    tensors = {**dense.tensors, **{NAME.format(i): stack for i, stack in enumerate(stacks)}}
    stored = dataclasses.replace(dense, config=config, tensors=tensors)
    assert config.n_params == dense.config.n_params + stacks.size
    assert fingerprint.sample(config, tensors) != fingerprint.sample(config, dense.tensors)

    stored, name = quantize_checkpoint(stored, quantize), NAME.format(0)
    formats = stored_formats(stored)
    assert name not in formats and ("blocks.0.mlp.up.weight" in formats) == bool(quantize)

    backend = Backend(mesh=make_mesh("stage=2,tensor=3"), dtype=jnp.dtype("bfloat16"))
    placed = placement.place(stored, backend)[name]
    shard = placed.addressable_data(0)
    assert (shard.shape, shard.dtype) == ((EXPERTS, 101, config.dim), jnp.bfloat16)
    if not quantize:
        assert describe(config, backend, formats)[name].shape == placed.shape

    plans = [
        Workload(each, formats, backend.dtype, 16).on(backend.mesh.shape)
        for each in (config, dense.config)
    ]
    assert plans[0].weight_bytes - plans[1].weight_bytes == shard.nbytes

    parameter = sharding.parameters(config, backend.mesh)[name]
    back = placement.unshard(name, parameter, np.asarray(placed))
    np.testing.assert_array_equal(back, stacks.astype(jnp.bfloat16))

"""Estimates the memory that training takes on each device, beside the model."""

from itertools import zip_longest
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxllama import ops
from jaxllama.distributed import hosts, sharding
from jaxllama.model import Transformer
from jaxllama.model.transformer import LOGIT_ROWS


def needs_checkpointing(model: Transformer, rows: int, width: int, method: str) -> bool:
    """Whether what the backward pass keeps might take half of a device's free memory.

    The master weights and AdamW's moments are there already, but not yet the gradient.
    """
    mesh = model.backend.mesh
    gradient = 4 * model.config.n_params // mesh.size if method == "full" else 0
    free = min(hosts.gather(ops.free_bytes(mesh))) - gradient
    return _kept_bytes(model, rows, width) + _gathered_bytes(model, method) > free // 2


def wanted_bytes(model: Transformer, rows: int, width: int, n_params: int, method: str) -> int:
    """The memory with which each device trains `n_params` values without checkpointing."""
    config, mesh = model.config, model.backend.mesh
    # The master weights, the gradient and AdamW's two moments.
    state = 4 * 4 * n_params // mesh.size
    head = 4 * 4 * LOGIT_ROWS * config.vocab_size
    if method == "full":  # the output matrix, a chunk's gradient for it, and the sum of those
        head += 3 * 4 * config.dim * config.vocab_size // mesh.shape["tensor"]
    return 2 * (_kept_bytes(model, rows, width) + _gathered_bytes(model, method)) + state + head


def _gathered_bytes(model: Transformer, method: str) -> int:
    """Without checkpointing, the backward pass keeps each block's weights as they were gathered."""
    devices = model.backend.mesh.size // model.backend.replicas
    return model.nbytes // devices if method == "full" else 0


def _variables(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda leaf: isinstance(leaf, nnx.Variable))


def _kept_bytes(model: Transformer, rows: int, width: int) -> int:
    config, shape = model.config, model.backend.mesh.shape
    split = {axis: s.width for axis, s in sharding.splits(config, shape["tensor"]).items()}
    scores = split["heads"] // config.head_dim * width
    tokens = min(rows * width, max(width, model.backend.training_tokens))
    # Where the stages of a block differ in kind, each computes both MLPs.
    stages = sharding.stage_layers(config.n_layers, shape["stage"])
    kinds = [{config.is_sparse(i) for i in own if i is not None} for own in zip_longest(*stages)]
    dense, sparse = (np.mean([kind in own for own in kinds]) for kind in (False, True))
    ffn, routed = dense * split["ffn"] + sparse * split.get("shared_ffn", 0), 0
    if config.moe:
        (axis,) = sharding.on_shards(("expert_ffn",), config, shape["tensor"])
        # The reference `grouped_matmul` keeps tiles that can be half padding. Kernels keep less.
        routed = sparse * config.moe.top_k * (12 * config.dim + 12 * split[axis])
    floats = tokens * (6 * config.dim + 6 * split["heads"] + 6 * ffn + routed + 3 * scores)
    # Routed experts are widened one at a time, and are not kept.
    matrices = (v for v in _variables(model.blocks[:1]) if len(getattr(v, "axes", ())) == 2)
    frozen = [v.get_value() for v in matrices if not isinstance(v, nnx.LoRAParam)]
    if any(map(model.backend.widens_for_gradient, frozen)):
        floats += config.dim * (4 * split["heads"] + 3 * ffn)
    return int(4 * floats * config.n_layers)

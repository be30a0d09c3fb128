"""The residual's sum and the RMS norm after it, in one launch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxllama.ops.gpu import pallas
from jaxllama.ops.gpu.pallas import Grid, Ref, Tiles


def add_and_norm(
    x: Array, branch: Array, gain: Array, *, eps: float, dtype: np.dtype, tiles: Tiles
) -> tuple[Array, Array]:
    """The sum, and its norm rounded to `dtype` as the matmuls that follow would round it."""
    terms = [term.reshape(-1, x.shape[-1]) for term in (x, branch)]
    results = [jax.ShapeDtypeStruct(terms[0].shape, kind) for kind in (jnp.float32, dtype)]
    grid = Grid((len(terms[0]),), results)
    total, normed = pallas.launch(functools.partial(_add_and_norm, eps=eps), grid, tiles)(
        *terms, gain
    )
    return total.reshape(x.shape), normed.reshape(x.shape).astype(jnp.float32)


def _add_and_norm(x: Ref, branch: Ref, gains: Ref, totals: Ref, normed: Ref, *, eps: float) -> None:
    feature, is_feature = pallas.lanes(x.shape[1])
    place = pl.program_id(0), feature
    total = pallas.load(x, place, is_feature) + pallas.load(branch, place, is_feature)
    gain = pallas.load(gains, (feature,), is_feature).astype(jnp.float32)
    scale = jax.lax.rsqrt((total * total).sum() / x.shape[1] + eps)
    pallas.store(totals, place, total, is_feature)
    pallas.store(normed, place, total * scale * gain, is_feature)

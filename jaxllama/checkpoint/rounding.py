"""Searches for the scales and zero points that round a block of rows with the least error.

The error of each column is weighted by its `importance`. Every row's result depends on that row
alone, so a matrix gets the same codes however it is cut into blocks.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxllama.ops.quantized import GROUP, ZERO_STEPS

_CHUNK = 2**18  # weights for each call: one shape to compile, and small enough to stay in cache
_TOP = 15
# How far, in steps, a group's smallest and largest weights may fall beyond the end codes.
_OVERHANGS = np.array(list(itertools.product((-0.3, 0.0, 0.3, 0.6), repeat=2)), np.float32)
_INT8_TOPS = np.linspace(127.4, 124.6, 8, dtype=np.float32)


def to_int8(rows: np.ndarray, importance: np.ndarray) -> list[np.ndarray]:
    """Codes and scales. A row with NaN or infinity gets a scale that is not finite."""
    step = max(1, _CHUNK // rows.shape[1])
    chunks = [_search_int8(chunk, importance) for chunk in _chunks(rows, step)]
    return [np.concatenate(part)[: len(rows)] for part in zip(*chunks, strict=True)]


def to_int4(rows: np.ndarray, importance: np.ndarray) -> list[np.ndarray]:
    """Codes, scales and zero points. A group that float16 cannot scale gets no finite scale."""
    height, width = rows.shape
    if missing := -width % GROUP:
        rows, importance = np.pad(rows, [(0, 0), (0, missing)]), np.pad(importance, (0, missing))
    groups, step = rows.reshape(-1, GROUP), _CHUNK // GROUP
    per_row = len(importance) // GROUP
    repeated = np.tile(importance.reshape(-1, GROUP), (step // per_row + 2, 1))
    chunks = [
        _search_int4(chunk, repeated[i * step % per_row :][:step])
        for i, chunk in enumerate(_chunks(groups, step))
    ]
    codes, scales, zeros = (
        np.concatenate(part)[: len(groups)].reshape(height, -1)
        for part in zip(*chunks, strict=True)
    )
    return [codes[:, :width], scales, zeros]


def _chunks(rows: np.ndarray, step: int) -> list[np.ndarray]:
    chunks = [rows[start : start + step] for start in range(0, len(rows), step)]
    chunks[-1] = np.pad(chunks[-1], [(0, step - len(chunks[-1])), (0, 0)])
    return chunks


@jax.jit
def _search_int8(rows: jax.Array, importance: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows = rows.astype(jnp.float32)
    largest = jnp.abs(rows).max(1, keepdims=True)
    unit = rows / jnp.where(largest > 0, largest, 1)

    def error(top: jax.Array) -> jax.Array:
        return (importance * (jnp.rint(unit * top) - unit * top) ** 2).sum(1) / top**2

    top = jnp.asarray(_INT8_TOPS)[jax.lax.map(error, _INT8_TOPS).argmin(0), None]
    scales = jnp.where(jnp.isfinite(rows).all(1, keepdims=True), largest / top, jnp.nan)
    return jnp.rint(unit * top).astype(jnp.int8), scales


@jax.jit
def _search_int4(groups: jax.Array, importance: jax.Array) -> tuple[jax.Array, ...]:
    # With groups along the last axis, a vector instruction serves many of them.
    x, weight = groups.astype(jnp.float32).T, importance.T
    weight = weight / jnp.maximum(_total(weight), 1e-30)
    low, high = jnp.minimum(x.min(0), 0), jnp.maximum(x.max(0), 0)
    mean = _total(weight * x)
    centred = weight * (x - mean)

    def nearest(scale: jax.Array, zero: jax.Array) -> jax.Array:
        return jnp.clip(jnp.rint(x * jnp.where(scale > 0, 1 / scale, 0) + zero), 0, _TOP)

    def refit(scale: jax.Array, zero: jax.Array) -> jax.Array:
        """The least-squares line through the nearest codes, after the variance that it explains."""
        codes = nearest(scale, zero)
        average, covariance = _total(weight * codes), _total(centred * codes)
        variance = _total(weight * codes * codes) - average**2
        fitted = covariance / variance
        fitted_zero = average - mean / fitted
        usable = (variance > 1e-2) & (fitted > 0) & (fitted_zero >= 0) & (fitted_zero <= _TOP)
        unchanged = jnp.stack([jnp.zeros_like(scale), scale, zero])
        return jnp.where(usable, jnp.stack([fitted * covariance, fitted, fitted_zero]), unchanged)

    def spanning(under: jax.Array | float, over: jax.Array | float) -> tuple[jax.Array, jax.Array]:
        scale = (high - low) / (_TOP + under + over)
        return scale, jnp.where(scale > 0, -low / scale - under, 0)

    def keep_better(best: jax.Array, overhang: jax.Array) -> tuple[jax.Array, None]:
        found = refit(*spanning(*overhang))
        return jnp.where(found[0] > best[0], found, best), None

    plain = jnp.stack([jnp.zeros_like(mean), *spanning(0.0, 0.0)])
    best, _ = jax.lax.scan(keep_better, plain, _OVERHANGS)
    _, scale, zero = refit(*best[1:])
    scales = jnp.where(jnp.isfinite(mean), scale, jnp.nan).astype(jnp.float16)
    zeros = jnp.rint(zero * ZERO_STEPS)
    codes = nearest(scales.astype(jnp.float32), zeros / ZERO_STEPS)
    return codes.astype(jnp.uint8).T, scales, zeros.astype(jnp.uint8)


def _total(x: jax.Array) -> jax.Array:
    return x.sum(0)

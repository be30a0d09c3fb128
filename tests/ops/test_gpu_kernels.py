"""The Pallas kernels against NumPy in float64: interpreted on the CPU, and on a GPU if any."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import Mesh
from ops.watched_memory import watching
from packed_weights import pack
from support import slow

from jaxllama.distributed.mesh import make_mesh
from jaxllama.ops import LayerCache, Ragged, Rotation
from jaxllama.ops.gpu import GpuBackend, pallas
from jaxllama.ops.gpu.kernels import Kernel, candidates
from jaxllama.ops.gpu.pallas import Grid, Tiles
from jaxllama.ops.paged_attention import Window


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "cpu"])
def device(request):
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")
    with jax.default_device(found := jax.devices(request.param)[0]):
        yield found


@pytest.fixture
def check_accesses(device):
    with watching() if device.platform == "cpu" else contextlib.nullcontext(lambda: 0) as check:
        yield check


def backend_for(device, dtype, candidate=0):
    dtype, mesh = jnp.dtype(dtype), make_mesh(Mesh([device], ("tensor",)))
    options = {kernel: candidates(kernel, dtype) for kernel in Kernel}
    chosen = tuple((kernel, tiles[candidate % len(tiles)]) for kernel, tiles in options.items())
    return GpuBackend(mesh=mesh, dtype=dtype, kernels=chosen)


def rounded(x, dtype):
    return np.asarray(x, np.float32).astype(jnp.dtype(dtype)).astype(np.float64)


def roundoff(dtype):
    return float(jnp.finfo(dtype).eps) / 2


def as_data(window):
    """As a stage has it, whose neighbour's window is wider."""
    return window and Window(window + 100, np.int32(window))


def attention_in_numpy(q, k, v, window):
    """The queries are the last positions of the keys. Also the same sum of the values' sizes."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    weights = np.exp(scores) * ((distance >= 0) & (distance < (window or np.inf)))
    weights /= weights.sum(-1, keepdims=True)
    return [np.einsum("hqk,khd->qhd", weights, values) for values in (v, np.abs(v))]


def random_rows(rng, n_tokens, n_rows, pages):
    """Runs of any size from 0, with padding between them, after any number of cached tokens."""
    edges = np.sort(rng.integers(0, n_tokens + 1, 2 * n_rows))
    offset, size = edges[::2], edges[1::2] - edges[::2]
    if rng.random() < 0.4:  # every token is used, and nearly all by the last row
        offset = np.arange(n_rows)
        size = np.diff([*offset, n_tokens])
    room = pages * 16 - size
    start = np.choose(
        rng.integers(0, 4, n_rows), [0, room, *rng.integers(0, room + 1, (2, n_rows))]
    )
    table = rng.permutation(n_rows * pages).reshape(n_rows, pages)
    return Ragged(offset, size, start, table, decoding=size == 1)


@pytest.mark.parametrize(
    ("n_tokens", "heads", "kv_heads", "dim", "window", "dtype", "candidate"),
    [
        (1, 4, 1, 128, None, "bfloat16", 0),
        slow(1, 7, 1, 64, 50, "float32", 1),
        slow(1, 20, 1, 24, None, "float16", 2),
        slow(8, 6, 2, 64, None, "float32", 0),
        (8, 2, 2, 128, 1, "bfloat16", 2),
        slow(32, 5, 1, 128, 33, "float16", 1),
        slow(128, 3, 1, 64, None, "bfloat16", 0),
        (128, 4, 2, 128, 40, "float32", 1),
        slow(128, 2, 2, 8, 100, "float16", 2),
    ],
)
def test_attention(
    device, check_accesses, n_tokens, heads, kv_heads, dim, window, dtype, candidate
):
    backend, n_rows, pages = backend_for(device, dtype, candidate), min(n_tokens, 3), 13
    attend = jax.jit(functools.partial(backend.attend_paged, window=as_data(window)))
    for seed in range(5):
        rng = np.random.default_rng([seed, n_tokens, heads])
        rows = random_rows(rng, n_tokens, n_rows, pages)
        q = rounded(2 * rng.standard_normal((n_tokens, heads, dim)), dtype)
        kv = rounded(rng.standard_normal((2, n_rows, pages * 16, kv_heads, dim)), dtype)
        # NaN lies in padding, in unwritten slots, and in those behind the window.
        pools = np.full((2, n_rows * pages, 16, kv_heads, dim), np.nan, backend.dtype)
        new = np.full((2, n_tokens, kv_heads, dim), np.nan, np.float32)
        expected, sizes = np.zeros((2, *q.shape))
        for row, (offset, size, start) in enumerate(zip(*rows[:3], strict=True)):
            at = np.arange(max(0, start + 1 - (window or start + 1)), start)
            pools[:, rows.table[row, at // 16], at % 16] = kv[:, row, at]
            run = slice(offset, offset + size)
            new[:, run] = kv[:, row, start : start + size]
            expected[run], sizes[run] = attention_in_numpy(
                q[run], *kv[:, row, : start + size], window
            )

        out, _ = attend((q.astype(np.float32), *new), LayerCache(*pools), rows)
        # The softmax and the result are rounded once each. Scores of up to 10 are float32 sums.
        bound = (2 * roundoff(dtype) + 2e-5) * sizes
        assert (np.abs(np.asarray(out) - expected) <= bound).all(), seed
        check_accesses()


def test_attention_over_a_table_of_slots(device, check_accesses):
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 40, 2, 8), np.float32)
    # The second row parts from the first after 21 tokens, in the same step.
    slots, shared = rng.permutation(64), [*range(21), *range(30, 40)]
    table = np.stack([slots[:32], slots[[*shared, 0]]]).reshape(2, 2, 16)
    rows = Ragged(*map(np.array, ([0, 30], [30, 10], [0, 21], table, [False] * 2)))
    pool = jnp.full((4, 16, 2, 8), np.nan)
    attend = jax.jit(backend_for(device, "float32").attend_paged)
    out, _ = attend((q, k, v), LayerCache(pool, pool), rows)
    expected, _ = attention_in_numpy(q[30:].astype(np.float64), k[shared], v[shared], None)
    np.testing.assert_allclose(out[30:], expected, atol=1e-5)
    check_accesses()


def test_a_damaged_table_reaches_nothing_outside_the_cache(device, check_accesses):
    x, pool = jnp.ones((2, 1, 16)), jnp.zeros((2, 16, 1, 16))
    rows = Ragged(*map(jnp.array, ([0, 1], [1, 1], [3, 99], [[-4], [7]], [True] * 2)))
    angles = Rotation(*jnp.ones((2, 1, 2, 1, 8)))
    attend = functools.partial(backend_for(device, "float32").attend_paged, angles=angles)
    _, cache = jax.jit(attend)((x, x, x), LayerCache(pool, pool), rows)
    assert not cache.values.any()
    check_accesses()


@pytest.mark.parametrize(("spoilt", "value"), [slow(1, np.nan), slow(2, np.nan), (2, 1e6)])
def test_a_nan_reaches_only_the_queries_that_see_it(device, spoilt, value):
    qkv, pool = np.ones((3, 8, 2, 6), np.float32), jnp.zeros((8, 16, 2, 6), jnp.float16)
    qkv[spoilt, 3, :, 5] = value  # which float16 cannot hold
    table = np.arange(16).reshape(2, 8) % 4 + [[0], [4]]
    rows = Ragged(*map(np.array, ([0, 6], [6, 2], [0, 0], table, [False] * 2)))
    angles = Rotation(jnp.ones((1, 8, 1, 3)), jnp.zeros((1, 8, 1, 3)))
    attend = functools.partial(backend_for(device, "float16").attend_paged, angles=angles)
    out, _ = jax.jit(attend)([*qkv], LayerCache(pool, pool), rows)
    assert np.isnan(out).any((1, 2)).tolist() == [False] * 3 + [True] * 3 + [False] * 2


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"), [(6, 3, 64, "bfloat16"), (5, 1, 20, "float32")]
)
def test_rope_and_the_write(device, check_accesses, heads, kv_heads, dim, dtype):
    write = jax.jit(backend_for(device, dtype).rotate_and_write)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        rows, angle = random_rows(rng, 12, 3, 2), rng.uniform(0, 7, (12, 1, dim // 2))
        q, k, v = (rng.standard_normal((12, n, dim), np.float32) for n in (heads, *[kv_heads] * 2))
        pools = rounded(rng.standard_normal((2, 6, 16, kv_heads, dim)), dtype)
        angles = Rotation(np.cos(angle)[None], np.sin(angle)[None])
        got = write((q, k, v), angles, LayerCache(*pools.astype(jnp.dtype(dtype))), rows)

        def turned(x, angle=angle):
            pairs = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * np.exp(1j * angle)
            return np.concatenate([pairs.real, pairs.imag], axis=-1)

        for row, (offset, size, start) in enumerate(zip(*rows[:3], strict=True)):
            at, run = np.arange(start, start + size), slice(offset, offset + size)
            pools[:, rows.table[row, at // 16], at % 16] = turned(k)[run], v[run]
        for array, expected in zip(jax.tree.leaves(got), (turned(q), *pools), strict=True):
            np.testing.assert_allclose(np.float64(array), expected, roundoff(dtype), 1e-6)
        check_accesses()


@pytest.mark.parametrize(("dim", "dtype"), [(576, "bfloat16"), (64, "float32")])
def test_the_residual_and_its_norm(device, check_accesses, dim, dtype):
    rng, backend = np.random.default_rng(0), backend_for(device, dtype)
    x, branch = rng.standard_normal((2, 2, 3, dim), np.float32)
    gain = rng.standard_normal(dim, np.float32)
    total, normed = jax.jit(functools.partial(backend.add_and_norm, eps=0.1))(x, branch, gain)
    np.testing.assert_array_equal(total, x + branch)
    exact = np.float64(x + branch)
    expected = exact * gain / np.sqrt((exact**2).mean(-1, keepdims=True) + 0.1)
    np.testing.assert_allclose(normed, expected, roundoff(dtype) + 1e-6)
    check_accesses()


def int4_matrix(rng, rows, groups, columns=None):
    codes = rng.integers(0, 16, (rows, groups * 32), np.uint8)
    zeros = rng.integers(0, 129, (rows, groups), np.uint8)  # GPTQ's reach 16
    scales = rng.uniform(-0.1, 0.1, zeros.shape).astype(np.float16)
    dense = (codes - np.repeat(zeros / 8, 32, 1)) * np.repeat(scales, 32, 1)
    return pack(codes, scales, zeros, columns=columns), dense


@pytest.mark.parametrize(
    ("n_tokens", "heights", "width", "dtype", "candidate"),
    [
        (1, [70, 16, 33], 576, "bfloat16", 0),
        (5, [64], 1100, "float16", 1),
        slow(16, [5, 5], 32, "float32", 2),
        (17, [100, 64], 544, "bfloat16", 0),
        slow(33, [130], 320, "float16", 1),
        (64, [40], 200, "float32", 2),
    ],
)
def test_int4_matmuls(device, check_accesses, n_tokens, heights, width, dtype, candidate):
    rng, backend = np.random.default_rng(0), backend_for(device, dtype, candidate)
    weights, dense = zip(*(int4_matrix(rng, n, -(-width // 32)) for n in heights), strict=True)
    x = rounded(rng.standard_normal((1, n_tokens, width)), dtype)
    for got, matrix in zip(jax.jit(backend.matmul)(np.float32(x), weights), dense, strict=True):
        matrix = rounded(matrix[:, :width], dtype)
        # Tensor cores cut their float32 sums off, which may lose a whole last place each time.
        bound = 2 * width * roundoff("float32") * (np.abs(x) @ np.abs(matrix).T)
        assert (np.abs(got - x @ matrix.T) <= bound).all()
    check_accesses()


def test_int4_matrices_that_each_read_the_input_in_their_own_order(device, check_accesses):
    rng, backend = np.random.default_rng(0), backend_for(device, "float32")
    orders = [np.maximum(rng.permutation(96) - 6, -1)[None] for _ in range(2)]
    weights, dense = zip(*(int4_matrix(rng, 20, 3, order) for order in orders), strict=True)
    x = rng.standard_normal((3, 90), np.float32)
    outputs = jax.jit(backend.matmul)(x, weights)
    for got, matrix, (order,) in zip(outputs, dense, orders, strict=True):
        np.testing.assert_allclose(got, (x[:, order] * (order >= 0)) @ matrix.T, atol=1e-4)
    check_accesses()


@pytest.mark.parametrize(
    ("read", "written", "fault"), [(1, 4, "out of the bounds"), (0, 0, "stored twice")]
)
def test_a_bad_access_is_caught(read, written, fault):
    def copy(x, out):
        lane, part = jnp.arange(4), pl.program_id(0)
        pallas.store(out, (part * written + lane,), pallas.load(x, (part * 4 + lane + read,)))

    grid = Grid((2,), [jax.ShapeDtypeStruct((8,), jnp.float32)])
    with watching() as check, jax.default_device(jax.devices("cpu")[0]):
        pallas.launch(functools.partial(copy), grid, Tiles(interpret=True))(jnp.ones(8))
        with pytest.raises(AssertionError, match=fault):
            check()

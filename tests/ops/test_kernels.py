"""Every CPU variant, and the reference implementations, against NumPy in float64 on odd shapes."""

import dataclasses
import functools
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.sorted_filters import kept_by_a_sort
from support import assert_close, log_softmax, pairs_first, slow

from jaxllama.distributed.mesh import make_mesh
from jaxllama.ops import LayerCache, LoraStack, Ragged, cpu
from jaxllama.ops.backend import Backend
from jaxllama.ops.cpu.backend import CpuBackend
from jaxllama.ops.gpu import GpuBackend
from jaxllama.ops.paged_attention import Window
from jaxllama.ops.sampling import Sampling
from jaxllama.quantization import find_format
from jaxllama.utils.arithmetic import round_up

DTYPES = ["float32", "bfloat16", "float16"]
variants = pytest.mark.parametrize("variant", [*cpu.variants(), None])
dtypes = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def backend_for(variant, dtype):
    mesh = make_mesh(jax.sharding.Mesh(jax.devices("cpu")[:1], ("tensor",)))
    if variant is None:
        return Backend(mesh=mesh, dtype=jnp.dtype(dtype))
    if variant == "gpu":
        return GpuBackend(mesh=mesh, dtype=jnp.dtype(dtype))
    return CpuBackend(mesh=mesh, dtype=jnp.dtype(dtype), variant=variant)


def rounded(x, dtype):
    return np.asarray(x, np.float32).astype(jnp.dtype(dtype)).astype(np.float64)


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_the_kernels_were_built():
    assert "portable" in cpu.variants()


def test_missing_kernels_are_announced_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxllama.ops.cpu._kernels", None)
    monkeypatch.setattr(cpu, "_module", cpu._module.__wrapped__)
    monkeypatch.setattr(cpu, "variants", functools.cache(cpu.variants.__wrapped__))
    with pytest.warns(UserWarning, match="slower") as warnings:
        assert [cpu.choose_variant(), cpu.choose_variant()] == [None, None]
    assert len(warnings) == 1


def inputs(rng, tokens, depth):
    x = rng.standard_normal((tokens, depth), np.float32)
    if tokens > 2:
        x[[1, -1]] = 0  # padding, which the kernels skip
    return x


@variants
@dtypes
def test_matmul(variant, dtype):
    rng, backend = np.random.default_rng(0), backend_for(variant, dtype)
    shapes = [
        (1, 1, 1),
        (1, 130, 7),
        (2, 0, 5),
        (2, 33, 70),
        (8, 67, 257),
        (9, 5, 31),
        (37, 64, 66),
        (135, 131, 96),
        (13, 101, 2085),
    ]
    xs = [inputs(rng, tokens, depth) for tokens, _, depth in shapes]
    weights = [
        [rng.normal(0, min(1, 257 / depth), (n, depth)).astype(backend.dtype) for n in (rows, 3)]
        for _, rows, depth in shapes
    ]
    got = jax.jit(lambda *all: [backend.matmul(*pair) for pair in zip(*all, strict=True)])(
        xs, weights
    )
    for x, matrices, outputs in zip(xs, weights, got, strict=True):
        for w, y in zip(matrices, outputs, strict=True):
            np.testing.assert_allclose(y, rounded(x, dtype) @ w.astype(np.float64).T, atol=5e-5)


@pytest.mark.parametrize("variant", cpu.variants())
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value_converts_exactly(variant, dtype):
    backend = backend_for(variant, dtype)
    values = np.arange(2**16, dtype=np.uint16).view(backend.dtype)[:, None]
    exact = values.astype(np.float32)
    # Float32's own subnormals are flushed to zero.
    keep = ~((np.abs(exact) < 1e-37) & (exact != 0))[:, 0]
    (widened,) = backend.matmul(jnp.ones((1, 1)), [values[keep]])
    np.testing.assert_array_equal(widened[0], exact[keep, 0])
    with np.errstate(over="ignore", invalid="ignore"):
        ties = exact[keep][:-1] / 2 + exact[keep][1:] / 2
        x = np.concatenate([ties, ties * np.float32(1.0001), [[65520.0]]], dtype=np.float32)
        (narrowed,) = backend.matmul(x, [jnp.ones((1, 1), dtype)])
        np.testing.assert_array_equal(narrowed, rounded(x, dtype))


# Between them, these have each code, size of group, dtype of scales and shift.
FORMATS = [
    *("int8", "int4", "fp8", "int4/128/float32/offsets", "int6/16/float16/offsets"),
    *("int8/32/float16", "fp8/128/float32"),
]
formats = pytest.mark.parametrize("name", FORMATS)


def random_quantized(rng, name, rows, depth, tiled):
    """A weight in the format of that name, and the matrix that it stands for."""
    format = find_format(name)
    size = getattr(format, "group_size", None)
    shape = rows, round_up(depth, max(size or 0, 32))
    if format.code == "fp8":  # with subnormals, and with no NaN
        codes = (rng.integers(0, 127, shape) + 128 * rng.integers(0, 2, shape)).astype("u1")
        codes, centre, largest = codes.view("float8_e4m3fn"), 0, 448
    else:
        largest, centre = {"int4": (8, 8), "int6": (32, 32), "int8": (128, 0)}[format.code]
        codes = rng.integers(centre - largest, centre + largest, shape, "u1" if centre else "i1")
    groups = rows, shape[1] // size if size else 1
    values = {
        "scales": rng.uniform(-0.8, 0.8, groups) / largest,
        "zeros": rng.integers(0, 129, groups),
        "offsets": rng.uniform(-0.2, 0.2, groups),
    }
    arrays = {k: x.astype(format.arrays[k].dtype) for k, x in values.items() if k in format.arrays}
    wide = {key: np.repeat(np.float64(x), size or 1, 1) for key, x in arrays.items()}
    centre = wide["zeros"] / 8 if "zeros" in wide else centre
    dense = (codes.astype("f8") - centre) * wide["scales"] + wide.get("offsets", 0)
    weight = format.pack({"codes": codes, **arrays})
    return weight.tile() if tiled else weight, dense[:, :depth]


def rounded_in_groups(x, name, variant, has_gains):
    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    peaks, sums_in_16_bits = np.abs(groups).max(-1), variant in ("avx2", "avx512") and not has_gains
    if sums_in_16_bits and "int8" in name:
        pairs = np.abs(groups[..., :16] + groups[..., 16:]).max(-1)
        runs = np.abs(groups).reshape(*peaks.shape, 2, 2, 4, 2).sum((-4, -2)).max((-2, -1))
        peaks = np.max([peaks, pairs, runs * np.float32(127 / 251)], axis=0)
    elif sums_in_16_bits:
        largest = peaks.max(-1, keepdims=True) + np.float32(1e-30)
        peaks = np.ceil(peaks / largest * 32767) * (largest / 32767)
    step = peaks[..., None] / np.float32(32767 if has_gains else 127) + np.float32(1e-30)
    return (np.round(groups / step) * step).reshape(len(x), -1)[:, : x.shape[1]]


@variants
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("name", "has_gains"), [("int8", True), *((f, False) for f in FORMATS)])
def test_quantized_matmul(variant, dtype, name, has_gains):
    rng, backend = np.random.default_rng(0), backend_for(variant, dtype)
    shapes = [(1, 1, 1), (1, 130, 70), (5, 17, 32), (10, 48, 257), (69, 67, 96)]
    xs = [inputs(rng, tokens, depth) for tokens, _, depth in shapes]
    pairs = [random_quantized(rng, name, *shape[1:], bool(variant)) for shape in shapes]
    weights = [
        dataclasses.replace(packed, gains=np.ones_like(x[:1])) if has_gains else packed
        for x, (packed, _) in zip(xs, pairs, strict=True)
    ]
    got = jax.jit(lambda *all: [backend.matmul(x, [w, w]) for x, w in zip(*all, strict=True)])(
        xs, weights
    )
    for x, (_, dense), (first, second) in zip(xs, pairs, got, strict=True):
        if dtype == "bfloat16" and variant is None:
            x, dense = (
                rounded(x, dtype),
                dense if name in ("int8", "fp8") else rounded(dense, dtype),
            )
        elif dtype == "bfloat16" and variant != "portable" and "fp8" not in name:
            x = rounded_in_groups(x, name, variant, has_gains)
        # An int16 input at a tie may round either way, which moves a sum by up to 1e-4.
        np.testing.assert_allclose(first, x.astype(np.float64) @ dense.T, atol=3e-4)
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("variant", cpu.variants())
@pytest.mark.parametrize(
    ("name", "code", "value"),
    [
        *(("int8", code, code) for code in (127, -128)),
        ("int4/32/float16", 15, 7),
        *(("int6/16/float16", code, code - 32) for code in (63, 0)),
    ],
)
def test_the_largest_sums_do_not_overflow(variant, name, code, value):
    format = find_format(name)
    codes = np.full((16, 32), code, format.arrays["codes"].dtype)
    scales = np.ones((16, 1 + (format.code == "int6")), format.arrays["scales"].dtype)
    weight = format.pack({"codes": codes, "scales": scales}).tile()
    # Equal inputs make the largest sums, and those of one sign or in pairs the largest terms.
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], (512, 32), p=[0.2, 0.8]) * (
        rng.random((512, 32)) < rng.random((512, 1))
    )
    x = np.concatenate([np.ones((1, 32)), x * rng.uniform(0.98, 1, x.shape)], dtype=np.float32)
    x = np.concatenate([x, -x])
    (got,) = backend_for(variant, "bfloat16").matmul(x, [weight])
    exact = x if variant == "portable" else rounded_in_groups(x, name, variant, has_gains=False)
    np.testing.assert_allclose(got[:, 0], value * exact.sum(1, dtype=np.float64), atol=2e-3)


@pytest.mark.parametrize("variant", cpu.variants())
@pytest.mark.parametrize("name", ["int8", "int4", "int6/16/float16"])
def test_an_outlier_spoils_only_its_own_group(variant, name):
    rng, backend = np.random.default_rng(0), backend_for(variant, "bfloat16")
    weight, dense = random_quantized(rng, name, 16, 64, tiled=True)
    x = np.tile(rng.standard_normal(64, np.float32), (2, 1))
    x[:, :32], x[1, 32:] = [1e4] + [0] * 31, 0
    (got,) = backend.matmul(x, [weight])
    np.testing.assert_allclose(got[0] - got[1], dense[:, 32:] @ x[0, 32:], atol=0.15)


@pytest.mark.parametrize("variant", cpu.variants())
@formats
def test_a_quantized_matmul_is_the_same_in_any_company(variant, name):
    rng, backend = np.random.default_rng(0), backend_for(variant, "bfloat16")
    weight, x = random_quantized(rng, name, 48, 96, tiled=True)[0], inputs(rng, 71, 96)
    (together,) = backend.matmul(x, [weight])
    np.testing.assert_array_equal(together, [backend.matmul(row, [weight])[0] for row in x])


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_the_gpus_quantized_forms(name):
    rng = np.random.default_rng(0)
    packed, dense = random_quantized(rng, name, 19, 70, tiled=False)
    for x in (inputs(rng, 3, 70)[None], inputs(rng, 100, 70)):
        (got,) = backend_for("gpu", "float32").matmul(x, [packed])
        np.testing.assert_allclose(got, x @ dense.T, atol=2e-5)


@variants
def test_nan_and_infinity_reach_the_result(variant):
    rng, backend = np.random.default_rng(0), backend_for(variant, "bfloat16")
    weights = [random_quantized(rng, name, 5, 64, bool(variant))[0] for name in FORMATS]
    x = np.ones((3, 64), np.float32)
    x[1:, 40] = np.nan, -np.inf
    for y in jax.jit(backend.matmul)(x, [*weights, jnp.ones((5, 64), jnp.bfloat16)]):
        assert np.isfinite(y[0]).all()
        assert np.isnan(y[1]).all()
        assert not np.isfinite(y[2]).any()


@pytest.mark.parametrize("variant", [cpu.choose_variant(), None])
def test_rows_and_gradients_of_every_kind_of_weight(variant):
    rng, backend = np.random.default_rng(0), backend_for(variant, "float32")
    kinds = [random_quantized(rng, name, 37, 45, bool(variant)) for name in FORMATS]
    kinds.append((kinds[0][1].astype(np.float32), kinds[0][1]))
    ids, x = np.array([[0, 36], [17, 16]]), inputs(rng, 1, 45)

    def slope_and_rows(w):
        return jax.grad(lambda x: backend.matmul(x, [w])[0].sum())(x), backend.take_rows(w, ids, 45)

    found = jax.jit(lambda weights: list(map(slope_and_rows, weights)))([w for w, _ in kinds])
    for (slope, rows), (_, dense) in zip(found, kinds, strict=True):
        np.testing.assert_allclose(slope[0], dense.sum(0), atol=1e-5)
        np.testing.assert_allclose(rows, dense[ids], atol=1e-6)


def first_visible(position, window):
    if window is None:
        return 0 * position
    size = int(window.size)
    return position // size * size if window.chunked else np.maximum(0, position + 1 - size)


def attention_in_numpy(q, k, v, window=None):
    """The queries are the last positions of the keys."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q.astype(np.float64), k) / np.sqrt(q.shape[-1])
    query, key = np.arange(len(k) - len(q), len(k))[:, None], np.arange(len(k))
    weights = np.exp(scores) * ((first_visible(query, window) <= key) & (key <= query))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


SHAPES = [
    ((1, 1, 1, 0), 10, 2, 70, None),
    ((3, 3, 2, 0), 3, 3, 6, None),
    ((50, 50, 1, 0), 6, 2, 22, None),
    ((9, 1, 5, 0), 1, 1, 64, None),
    ((50, 50, 3, 1), 6, 2, 22, Window(20)),
    ((1, 9, 1, 3), 4, 2, 8, Window(1)),
    ((40, 2, 9, 0), 4, 2, 8, Window(100)),
    ((50, 50, 3, 3), 2, 2, 22, Window(7, chunked=True)),
    ((3, 75, 3, 1), 6, 2, 8, Window(200, chunked=True)),
]


@pytest.mark.parametrize(
    ("variant", "sizes", "heads", "kv_heads", "dim", "window", "dtype"),
    pairs_first([*cpu.variants(), None], SHAPES, DTYPES),
)
def test_attention_over_scattered_pages(variant, dtype, sizes, heads, kv_heads, dim, window):
    rng, backend = np.random.default_rng(0), backend_for(variant, dtype)
    start, size = np.array([0, 531, 64, 5]), np.array(sizes)
    offset, n_tokens = np.cumsum(size + 1) - size, sum(sizes) + 6  # with padding around each
    table = rng.permutation(4 * 38).reshape(4, 38)
    q = rng.standard_normal((n_tokens, heads, dim), np.float32)
    k, v = rng.standard_normal((2, 4, 38 * 16, kv_heads, dim), np.float32)

    def filled(lengths):
        """Unwritten slots hold NaN, and so do those that lie behind the window."""
        pools = np.full((2, 4 * 38, 16, kv_heads, dim), np.nan, backend.dtype)
        for row, length in enumerate(lengths):
            at = np.arange(first_visible(start[row], window), length)
            pools[:, table[row, at // 16], at % 16] = k[row, at], v[row, at]
        return pools.view(backend.float_cache_dtype)

    new = np.full((2, n_tokens, kv_heads, dim), np.nan, np.float32)
    for row, (at, first, n) in enumerate(zip(offset, start, size, strict=True)):
        new[:, at : at + n] = k[row, first : first + n], v[row, first : first + n]
    rows = Ragged(offset, size, start, table, decoding=size <= 3)
    out, cache = jax.jit(backend.attend_paged)((q, *new), LayerCache(*filled(start)), rows, window)

    np.testing.assert_array_equal(np.stack(cache[:2]), filled(start + size))
    expected = np.zeros(q.shape)
    for row, (at, first, n) in enumerate(zip(offset, start, size, strict=True)):
        keys, values = (rounded(x[row, : first + n], dtype) for x in (k, v))
        expected[at : at + n] = attention_in_numpy(q[at : at + n], keys, values, window)
    # Only the reference rounds the queries and the softmax to 16 bits.
    assert_close(out, expected, 2e-2 if variant is None and dtype != "float32" else 1e-5)
    assert not np.asarray(out)[expected == 0].any()


@pytest.mark.parametrize("variant", cpu.variants())
def test_attention_rotates_to_the_same_bits_as_rotate(variant):
    rng, backend = np.random.default_rng(0), backend_for(variant, "float32")
    q, k, v = (rng.standard_normal((9, heads, 22), np.float32) for heads in (6, 2, 2))
    angles = backend.rotation(rng.uniform(0, 7, (1, 9, 1, 11)).astype("f4"), 1.5)
    rows = Ragged(*map(np.array, ([1, 3], [1, 5], [2, 0], [[0], [1]], [True, False])))
    cache = LayerCache(*np.ones((2, 2, 16, 2, 22), np.float32))
    turned = [x[0] for x in backend.rotate([q[None], k[None]], *angles)]
    got = backend.attend_paged((q, k, v), cache, rows, angles=angles)
    jax.tree.map(
        np.testing.assert_array_equal, got, backend.attend_paged((*turned, v), cache, rows)
    )


@variants
@pytest.mark.parametrize("window", [None, Window(12, chunked=True)])
def test_attention_over_scattered_slots(variant, window):
    rng, backend = np.random.default_rng(0), backend_for(variant, "float32")
    q, k, v = rng.standard_normal((3, 40, 2, 8), np.float32)
    # The second row parts from the first after 21 tokens, in the same step.
    slots, shared = rng.permutation(64), [*range(21), *range(30, 40)]
    table = np.stack([slots[:32], slots[[*shared, 0]]]).reshape(2, 2, 16)
    offset, size, start, decoding = map(np.array, ([0, 30], [30, 10], [0, 21], [False] * 2))
    pool = jnp.full((4, 16, 2, 8), np.nan)
    out, cache = jax.jit(backend.attend_paged)(
        (q, k, v), LayerCache(pool, pool), Ragged(offset, size, start, table, decoding), window
    )
    np.testing.assert_array_equal(cache.keys.reshape(64, 2, 8)[slots[:40]], k)
    assert_close(out[:30], attention_in_numpy(q[:30], k[:30], v[:30], window), 1e-5)
    assert_close(out[30:], attention_in_numpy(q[30:], k[shared], v[shared], window), 1e-5)


@variants
@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize(("spoilt", "value"), [(1, np.nan), (2, np.nan), (2, 1e6)])
def test_a_nan_reaches_only_the_queries_that_see_it(variant, decoding, spoilt, value):
    backend, qkv = backend_for(variant, "float16"), np.ones((3, 8, 2, 6), np.float32)
    qkv[spoilt, 3, :, 5] = value  # which float16 cannot hold
    pool = jnp.zeros((2, 16, 2, 6), backend.float_cache_dtype)
    fields = ([0, 6], [6, 2], [0, 0], [[0], [1]], [decoding] * 2)
    rows = Ragged(*map(np.array, fields))
    out, _ = jax.jit(backend.attend_paged)([*qkv], LayerCache(pool, pool), rows)
    assert np.isnan(out).any((1, 2)).tolist() == [False] * 3 + [True] * 3 + [False] * 2


@pytest.mark.parametrize("window", [None, Window(9), Window(400, np.int32(70), chunked=True)])
@pytest.mark.parametrize("variant", [cpu.choose_variant(), None])
def test_attention_without_a_cache(variant, window):
    rng, backend = np.random.default_rng(0), backend_for(variant, "float32")
    q, k, v = (rng.standard_normal((2, 515, heads, 4), np.float32) for heads in (4, 2, 2))
    attend = jax.jit(lambda q: backend.attend(q, k, v, window))
    rows = zip(q, k, v, strict=True)
    expected = np.stack([attention_in_numpy(*row, window) for row in rows])
    np.testing.assert_allclose(attend(q), expected, atol=1e-5)
    np.testing.assert_allclose(jax.jvp(attend, (q,), (q,))[0], expected, atol=1e-5)


def attention_gradient(backend):
    return jax.jit(lambda change, *qkv: jax.vjp(backend.attend, *qkv)[1](change))


@pytest.mark.parametrize("width", [37, slow(1025)])
def test_attentions_gradient_gives_the_slope_of_numpys_attention(width):
    rng = np.random.default_rng(0)
    change, *qkv = (rng.standard_normal((1, width, heads, 4), np.float32) for heads in (4, 4, 2, 2))
    gradients = attention_gradient(backend_for("gpu", "float32"))(change, *qkv)

    def total(moved, step):
        arrays = [x[0].astype(np.float64) for x in qkv]
        arrays[moved] += step
        return (attention_in_numpy(*arrays) * change[0]).sum()

    for moved, gradient in enumerate(np.asarray(g[0]) for g in gradients):
        direction = rng.standard_normal(gradient.shape)
        slope = (total(moved, 1e-6 * direction) - total(moved, -1e-6 * direction)) / 2e-6
        terms = gradient * direction
        assert terms.sum() == pytest.approx(slope, abs=1e-5 * np.abs(terms).sum())


def test_attentions_gradient_takes_memory_in_step_with_the_length():
    def temporary_bytes(width):
        x = jax.ShapeDtypeStruct((1, width, 4, 16), jnp.float32)
        program = attention_gradient(backend_for("gpu", "float32")).lower(x, x, x, x).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) < 5 * temporary_bytes(2048)  # the square would take 16 times


@pytest.mark.skipif(not cpu.variants(), reason="the kernels were not built")
@pytest.mark.parametrize(("offset", "page"), [(0, 2), (1, 0)])
def test_the_kernel_refuses_a_row_outside_the_cache(offset, page):
    x, pool = jnp.ones((1, 1, 2)), jnp.zeros((2, 16, 1, 2))
    rows = Ragged(*map(jnp.array, ([offset], [1], [0], [[page]], [True])))
    with pytest.raises(Exception, match="outside the cache"):
        backend = backend_for("portable", "float32")
        jax.block_until_ready(backend.attend_paged((x, x, x), LayerCache(pool, pool), rows))


@pytest.mark.parametrize("variant", [cpu.choose_variant(), None, "gpu"])
@pytest.mark.parametrize(("vocab", "k"), [(5003, 24), slow(100, 24), slow(17000, 300)])
def test_top_k_equals_a_stable_sort(variant, vocab, k):
    levels = np.array([[5], [5], [2**20], [2**20]])
    x = np.random.default_rng(0).integers(-levels, levels // 9, (4, vocab)).astype(np.float32)
    x[1, -9:] = 1  # all in the last block, which is not full
    x[3, 10:] = -np.inf
    values, ids = jax.jit(backend_for(variant, "float32").top_k, static_argnums=1)(x, k)
    expected = np.argsort(-x, kind="stable")[:, :k]
    np.testing.assert_array_equal(ids, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1))


@pytest.mark.parametrize("variant", [None, "gpu"])
def test_keep_best_equals_a_stable_sort(variant):
    backend = backend_for(variant, "float32")
    rng, rows, vocab = np.random.default_rng(0), 300, 203
    logits = rng.standard_normal((rows, vocab)) * rng.choice([0.1, 3, 30], (rows, 1))
    logits[::3] = logits[::3].round()  # ties
    logits[::7, 5:] = -np.inf
    scores = (logits - logits.max(-1, keepdims=True)).astype(np.float32)
    weights = np.where(scores < -80, 0, np.exp(scores))
    top_k = rng.choice([0, 0, 1, 2, 40, 202, 5000], rows).astype(np.int32)
    top_p = rng.choice([0, 1e-9, 0.313, 0.907, 0.9901, 1], rows).astype(np.float32)
    got = jax.jit(backend.keep_best)(scores, weights, top_k, top_p)
    np.testing.assert_array_equal(got, [*map(kept_by_a_sort, scores, weights, top_k, top_p)])


def test_every_variant_draws_the_references_tokens():
    rng, rows, vocab = np.random.default_rng(0), 2000, 203
    logits = rng.standard_normal((rows, vocab)) * rng.choice([0.1, 3, 30], (rows, 1))
    logits[::3] = logits[::3].round()  # ties
    logits[::7, 5:] = -np.inf
    logits[0], logits[1, 70], logits[2, -1], logits[3, 0] = -np.inf, np.nan, np.inf, np.nan
    floats = [0, 1e-30, 0.5, 1, 9], [0, 0.313, 0.907, 0.9901, 1, 1], [0, 0, 0.07, 1]
    integers = [*rng.integers(2**32, size=(2, rows)), rng.choice([0, 0, 1, 2, 40, 202, 5000], rows)]
    sampling = Sampling(
        np.stack(integers, 1).astype(np.uint32),
        np.stack([rng.choice(np.float32(values), rows) for values in floats], 1),
        rng.integers(9999, size=rows, dtype=np.int32),
    )
    logits, raw = logits.astype(np.float32), rng.standard_normal(logits.shape, np.float32)
    drawn = [
        jax.jit(backend_for(variant, "float32").sample)(logits, raw, sampling)
        for variant in (None, *cpu.variants())
    ]
    greedy = sampling.floats[4:, 0] < 0.5
    for tokens, logprobs in jax.device_get(drawn):
        assert np.isnan(logprobs[:4]).all()
        assert_close(logprobs[4:], log_softmax(raw)[range(4, rows), tokens[4:]], 1e-5)
        np.testing.assert_array_equal(tokens[4:], drawn[0][0][4:])
        np.testing.assert_array_equal(tokens[4:][greedy], logits[4:].argmax(-1)[greedy])


@variants
@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (3, 5, 2, 22), (2, 19, 3, 70)])
def test_the_steps_between_matmuls(variant, shape):
    rng, backend = np.random.default_rng(0), backend_for(variant, "bfloat16")
    batch, width, _, dim = shape
    x, gain, y, a, b = (
        rng.standard_normal(size, np.float32)
        for size in (shape, dim, (*shape[:3], 7), (3, dim), (7, 3))
    )
    angles = [rng.uniform(0, 7, (rows, width, 1, dim // 2)).astype("f4") for rows in (1, batch)]

    @jax.jit
    @jax.shard_map(mesh=backend.mesh, in_specs=(), out_specs=jax.P(), check_vma=False)
    def run():
        turned = [backend.rotate([x, x[:, :, :1]], np.cos(t), np.sin(t)) for t in angles]
        added = backend.add_low_rank(x, [y, y], [(a, b, np.array([s])) for s in (0.5, 2)])
        return backend.rms_norm(x, gain, 0.1), turned, added

    normed, turned, added = run()
    wide = x.astype(np.float64)
    assert_close(normed, wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.1) * gain, 1e-5)
    for (whole, first), angle in zip(turned, angles, strict=True):
        z = (wide[..., : dim // 2] + 1j * wide[..., dim // 2 :]) * np.exp(1j * angle)
        assert_close(whole, np.concatenate([z.real, z.imag], -1), 1e-5)
        np.testing.assert_array_equal(first, whole[:, :, :1])
    assert_close(added, [y + scale * wide @ a.T @ b.T for scale in (0.5, 2)])


@pytest.mark.parametrize("variant", [None, "gpu", *cpu.variants()])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_token_takes_the_lora_in_its_slot(variant, dtype):
    rng, backend = np.random.default_rng(0), backend_for(variant, dtype)
    slots = np.array([[2, 2, 2, 2, 2, -1, 0, 1, 1, -1, 0]])
    ranks = np.array([[8, 8, 8], [3, 0, 8]], np.int32)
    x, outputs, stacks, expected = rounded(rng.standard_normal((1, 11, 37)), dtype), [], [], []
    for size in (5, 70):
        a, b = (rounded(rng.standard_normal((2, 3, 8, n)), dtype) for n in (37, size))
        a, b = (each * (np.arange(8) < ranks[..., None])[..., None] for each in (a, b))
        y = rng.standard_normal((1, 11, size), np.float32)
        own = np.einsum("bti,btri,btro->bto", x, a[1, slots], b[1, slots])
        stored = (each.astype(backend.dtype).view(backend.float_cache_dtype) for each in (a, b))
        stacks.append(LoraStack(*stored, ranks))
        outputs.append(y)
        expected.append(y + own * (slots >= 0)[..., None])
    added = jax.jit(backend.add_batched_lora)(x.astype("f4"), slots, 1, outputs, stacks)
    # A GPU's second matmul takes its input in the stacks' dtype.
    atol = 0.2 if (variant, dtype) == ("gpu", "bfloat16") else 1e-4
    for got, y, wanted in zip(added, outputs, expected, strict=True):
        assert_close(got, wanted, atol)
        np.testing.assert_array_equal(got[slots < 0], y[slots < 0])


@variants
@pytest.mark.parametrize("shape", [(1, 1), (3, 37), (70, 300)])
def test_the_fused_steps(variant, shape):
    rng, backend = np.random.default_rng(0), backend_for(variant, "bfloat16")
    x, y = rng.standard_normal((2, *shape), np.float32)
    gate = x * np.float32(10) ** rng.integers(-2, 3, shape).astype(np.float32)

    @jax.jit
    @jax.shard_map(mesh=backend.mesh, in_specs=(), out_specs=jax.P(), check_vma=False)
    def run():
        return *backend.add_and_norm(x, y, y[0], 0.1), backend.gated(gate, y)

    total, normed, gated = run()
    wide, gate = x.astype(np.float64) + y, gate.astype(np.float64)
    np.testing.assert_array_equal(total, x + y)
    assert_close(normed, wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.1) * y[0], 1e-5)
    np.testing.assert_allclose(gated, gate / (1 + np.exp(-gate)) * y, rtol=1e-5, atol=1e-6)

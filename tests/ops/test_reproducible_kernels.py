"""In every CPU variant, a token's results are right, and the same bits in any company."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from numpy.testing import assert_array_equal
from packed_weights import pack
from support import assert_close, log_softmax

from jaxllama.config import MoE
from jaxllama.distributed.mesh import make_mesh
from jaxllama.ops import Ragged, cpu
from jaxllama.ops.cpu.backend import CpuBackend
from jaxllama.ops.cpu.reproducible import ReproducibleBackend
from jaxllama.ops.paged_attention import Window

pytestmark = pytest.mark.parametrize("variant", cpu.variants())
dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])

# Runs of tokens on both sides of each kernel's sizes of tile, and of its change of form.
CUTS = list(itertools.pairwise(itertools.accumulate([0, 1, 2, 7, 8, 9, 14, 16, 78])))
TOKENS = CUTS[-1][1]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def backend_for(variant, dtype="float32", devices=1, **settings):
    mesh = make_mesh(jax.sharding.Mesh(jax.devices("cpu")[:devices], ("tensor",)))
    return ReproducibleBackend(mesh=mesh, dtype=jnp.dtype(dtype), variant=variant, **settings)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def same_in_pieces(function, *arrays):
    """The result for all the tokens, which must be that for each run of them alone."""

    @jax.jit
    def run(*arrays):
        pieces = [function(*(x[first:end] for x in arrays)) for first, end in CUTS]
        return function(*arrays), jnp.concat(pieces)

    whole, joined = run(*arrays)
    assert_array_equal(joined, whole)
    return np.asarray(whole)


@dtypes
@pytest.mark.parametrize(("rows", "depth"), [(3, 7), (131, 70), (38, 4128)])
def test_matmul(variant, dtype, rows, depth):
    backend = backend_for(variant, dtype)
    x, w = normal(TOKENS, depth), (normal(rows, depth) / depth**0.5).astype(backend.dtype)
    x[[4, 30, 100]] = 0  # padding, which moves the others in their tiles
    got = same_in_pieces(lambda x: backend.matmul(x, [w])[0], x)
    assert_close(got, x.astype(backend.dtype).astype("f8") @ w.astype("f8").T, 1e-5)


def test_matmul_by_a_weight_of_another_dtype(variant):
    backend, x, w = backend_for(variant, "bfloat16"), normal(TOKENS, 70), normal(9, 70)
    assert_close(same_in_pieces(lambda x: backend.matmul(x, [w])[0], x), x.astype("f8") @ w.T, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("bits", "has_gains"), [(8, False), (8, True), (4, False)])
def test_quantized_matmul(variant, dtype, bits, has_gains):
    rng, backend = np.random.default_rng(0), backend_for(variant, dtype)
    if bits == 8:
        parts = rng.integers(-128, 128, (67, 96), np.int8), normal(67, 1), None
    else:
        zeros = rng.integers(0, 129, (67, 3), np.uint8)
        parts = rng.integers(0, 16, (67, 96), np.uint8), normal(67, 3).astype("f2"), zeros
    w = pack(*parts, gains=normal(1, 90) if has_gains else None, tiled=True)
    assert same_in_pieces(lambda x: backend.matmul(x, [w])[0], normal(TOKENS, 90)).all()


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8"])
def test_experts(variant, kind):
    backend, x, logits = backend_for(variant, "bfloat16"), normal(TOKENS, 70), normal(TOKENS, 6)
    logits += np.float32([2, 1, 0, 0, -1, -2])  # so that counts fall on both sides of each form
    x[[4, 30, 100]] = 0
    moe = MoE(n_experts=6, top_k=3, ffn_dim=37, routing="softmax")
    stack = normal(6, 37, 70)
    if kind == "int8":
        weights = (pack((w * 20).astype(kind), normal(37, 1), tiled=True) for w in stack)
        stack = jax.tree.map(lambda *arrays: np.stack(arrays), *weights)
    else:
        stack = stack.astype(kind)

    def mixture(x, logits):
        experts, weights = backend.route(x, logits, moe)
        return backend.combine(backend.grouped_matmul(x[:, None], experts, [stack])[0], weights)

    assert_array_equal(same_in_pieces(mixture, x, logits).all(1), x.any(1))


def test_low_rank(variant):
    backend, x, y = backend_for(variant), normal(TOKENS, 70), normal(TOKENS, 33)
    factors = a, b, scale = normal(5, 70), normal(33, 5), np.float32([0.03])
    got = same_in_pieces(lambda x, y: backend.add_low_rank(x, [y], [factors])[0], x, y)
    assert_close(got, y + scale * x.astype("f8") @ a.T @ b.T, 1e-5)

    ids = np.arange(TOKENS) - 3
    got = same_in_pieces(functools.partial(backend.add_low_rank_rows, factors=factors), y, ids)
    assert_close(got, y + scale * (b.astype("f8") @ a).T[ids.clip(0, 69)], 1e-5)


def test_the_steps_between_matmuls(variant):
    backend, x, gain = backend_for(variant), normal(TOKENS, 37) + 1, normal(37)
    whole = {"mesh": backend.mesh, "in_specs": PartitionSpec(), "out_specs": PartitionSpec()}
    norm = jax.shard_map(
        lambda x: backend.rms_norm(backend.center(x), gain, 0), check_vma=False, **whole
    )
    exact = x.astype("f8")
    expected = (exact - exact.mean(-1, keepdims=True)) / exact.std(-1, keepdims=True) * gain
    assert_close(same_in_pieces(norm, x), expected, 1e-5)
    assert_close(same_in_pieces(backend.gated, x, x), exact**2 / (1 + np.exp(-exact)), 1e-5)
    angles = x * 1000
    got = same_in_pieces(lambda angles: jnp.stack(backend.rotation(angles, 1.5), 1), angles)
    assert_close(got, 1.5 * np.stack([f(angles.astype("f8")) for f in (np.cos, np.sin)], 1), 1e-6)


def test_shards_are_added_in_order(variant):
    backend, x = backend_for(variant, "bfloat16", devices=3), normal(TOKENS, 3 * 5)
    split = {"in_specs": PartitionSpec(None, "tensor"), "out_specs": PartitionSpec()}
    add = jax.shard_map(
        lambda x: backend.sum_shards(x, "ffn"), mesh=backend.mesh, check_vma=False, **split
    )
    assert_array_equal(same_in_pieces(add, x), x[:, :5] + x[:, 5:10] + x[:, 10:])


@pytest.mark.parametrize("vocab", [3, 1037])
def test_log_softmax(variant, vocab):
    backend, logits = backend_for(variant), normal(TOKENS, vocab) * 3 - 100
    logits[0, 1], logits[1, -1], logits[2, 0] = np.nan, np.inf, -np.inf
    got = same_in_pieces(backend.log_softmax, logits)
    assert np.isnan(got[:2]).all()
    assert_close(got[2:], log_softmax(logits[2:]), 1e-5)
    ids = np.arange(TOKENS) % vocab
    assert_array_equal(backend.logprobs_of(logits, ids), got[np.arange(TOKENS), ids])


@pytest.mark.parametrize(
    ("dtype", "int8_cache", "window"),
    [
        ("float32", False, Window(70)),
        ("bfloat16", False, None),
        ("float16", True, Window(150, chunked=True)),
    ],
)
def test_attention(variant, dtype, int8_cache, window):
    backend, length = backend_for(variant, dtype, int8_cache=int8_cache), 330
    qkv = [normal(length, heads, 70, seed=i) for i, heads in enumerate((10, 2, 2))]
    table = np.random.default_rng(0).permutation(21)[None]

    def in_pieces(backend, ends, decoding):
        attend = jax.jit(backend.attend_paged)
        (cache,), results = backend.new_cache((21, 16, 2, 70), 1), []
        for first, end in itertools.pairwise([0, *ends, length]):
            own = map(np.array, ([first], [end - first], [first], table, [decoding]))
            out, cache = attend(qkv, cache, Ragged(*own), window)
            results.append(np.asarray(out)[first:end])
        return np.concatenate(results)

    whole = in_pieces(backend, [], decoding=False)
    assert_array_equal(in_pieces(backend, range(1, length), decoding=True), whole)
    assert_array_equal(in_pieces(backend, [3, 63, 65, 200], decoding=False), whole)
    usual = CpuBackend(**vars(backend))
    assert_close(whole, in_pieces(usual, [], decoding=False), 1e-5)
    q, k, v = (x[None] for x in qkv)
    assert_array_equal(jax.jit(backend.attend)(q, *backend.as_cached(k, v), window)[0], whole)

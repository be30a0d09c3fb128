"""Loads a model with random weights, and times its prefill and decode against the card's limits."""

import functools
import time
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxllama
from benchmarks.gpu.job import Decode, Job, Row
from jaxllama.checkpoint import read_config
from jaxllama.checkpoint.quantizer import planned_formats
from jaxllama.cli.bench import bytes_per_token, decode_rate_after, prefill_rate, random_prompts
from jaxllama.config import ModelConfig
from jaxllama.distributed.mesh import make_mesh
from jaxllama.model import PAGE_SIZE, pages_for, token_bytes
from jaxllama.ops import free_bytes
from jaxllama.ops.memory import read_bandwidth
from jaxllama.planner.memory import Workload


class Limits(NamedTuple):
    """What one device was measured to do in a second."""

    read_bytes: float
    operations: float


def measure_limits(job: Job) -> Limits:
    """Once in a run, so that all its shares are of the same limits."""
    if measured := job.results.read().get("limits"):
        return Limits(**measured[0])
    bandwidth = read_bandwidth(jax.make_mesh((1,), ("tensor",), devices=jax.local_devices()[:1]))
    limits = Limits(bandwidth, _matmul_rate(512 if job.on_cpu else 8192))
    line = (
        f"One device reads {bandwidth / 1e9:.1f} GB/s, and multiplies bfloat16 at "
        f"{limits.operations / 1e12:.2f} TFLOP/s"
    )
    job.results.add("limits", limits._asdict(), line)
    return limits


class TimedModel:
    """Its cache is sized for the whole job, so that a later part finds its programs compiled."""

    def __init__(self, job: Job, limits: Limits, weights: str, devices: int = 1) -> None:
        self._job, self._limits, self._weights, self._devices = job, limits, weights, devices
        quantize = None if weights == "bfloat16" else weights
        longest = max(job.prefill, *job.contexts) + job.tokens
        self._room = _room_for_tokens(job, devices, quantize, longest)
        self.decodes = job.decodes() if devices == 1 else [Decode((min(job.contexts),))]
        batches = [(longest,), *(decode.lengths for decode in self.decodes if self.fits(decode))]
        warnings.filterwarnings("ignore", "max_seq_len=.* is beyond")  # the text is random anyway
        self.llm = jaxllama.load(
            job.model,
            random_weights=True,
            mesh=f"tensor={devices}",
            dtype="bfloat16",
            quantize=quantize,
            max_batch_size=max(map(len, batches)),
            max_seq_len=longest,
            cache_tokens=max(_cache_tokens(job, lengths) for lengths in batches),
        )

    def fits(self, decode: Decode) -> bool:
        return _cache_tokens(self._job, decode.lengths) <= self._room

    def cached_prompts(self, decode: Decode) -> list[list[int]]:
        """With these in the cache, all the rows of a later call begin together."""
        prompts = [random_prompts(self.llm.config.vocab_size, 1, n)[0] for n in decode.lengths]
        self.llm.generate(prompts, max_gen_len=1, temperature=0, ignore_generation_config=True)
        return prompts

    def time_prefill(self) -> None:
        job, llm = self._job, self.llm
        rate = job.median_rate(functools.partial(prefill_rate, llm, job.prefill))
        operations = _operations_per_token(llm.config, job.prefill) / self._devices
        self._record(job.prefill_work, rate, rate * operations / self._limits.operations)

    def time_decode(self, decode: Decode) -> None:
        """Unless an earlier part has."""
        job, llm = self._job, self.llm
        ours = (row for row in job.recorded() if row.engine == "jaxllama")
        timed = {(row.devices, row.weights, row.work) for row in ours}
        if (self._devices, self._weights, str(decode)) in timed:
            return
        if not self.fits(decode):
            print(f"Leaving out {decode} in {self._weights}, whose cache would not fit.")
            return
        prompts = self.cached_prompts(decode)
        run = functools.partial(decode_rate_after, llm, prompts, job.tokens, **decode.sampling)
        rate = job.median_rate(run)
        cached_bytes = token_bytes(llm.config, llm.mesh.shape, jnp.dtype("bfloat16"))
        cached = sum(length + job.tokens / 2 for length in decode.lengths)
        read = (bytes_per_token(llm) + cached * cached_bytes) * rate / len(prompts)
        self._record(str(decode), rate, read / self._limits.read_bytes)

    def _record(self, work: str, rate: float, share: float) -> None:
        where = {"engine": "jaxllama", "weights": self._weights, "work": work}
        row = Row(**where, devices=self._devices, tokens_per_s=rate, share_of_limit=share)
        self._job.record(row)


def _cache_tokens(job: Job, lengths: tuple[int, ...]) -> int:
    return sum(pages_for(length + job.tokens) + 4 for length in lengths) * PAGE_SIZE


def _room_for_tokens(job: Job, devices: int, quantize: str | None, longest: int) -> int:
    config, mesh = read_config(job.model), make_mesh(f"tensor={devices}")
    formats, rows = planned_formats(config, quantize), max(job.batch_sizes)
    footprint = Workload(config, formats, jnp.dtype("bfloat16"), longest, rows).on(mesh.shape)
    return footprint.most_tokens(free_bytes(mesh))


def _operations_per_token(config: ModelConfig, length: int) -> float:
    """In the blocks. On average a token of a prompt attends to half of it."""
    heads, kv_heads = (n * config.head_dim for n in (config.n_heads, config.n_kv_heads))
    weights = config.dim * (2 * heads + 2 * kv_heads + 3 * config.ffn_dim)
    return 2.0 * config.n_layers * (weights + heads * length)


def _matmul_rate(size: int) -> float:
    # A card multiplies zeros faster, because they take less power.
    x = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    multiply, passes = jax.jit(jnp.matmul), 10

    def seconds() -> float:
        began = time.perf_counter()
        jax.block_until_ready([multiply(x, x) for _ in range(passes)])
        return (time.perf_counter() - began) / passes

    return 2 * size**3 / min(seconds() for _ in range(4))

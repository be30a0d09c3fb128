"""Loads a model with random weights, and times it against the card's limits."""

import functools
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxllama
from benchmarks.gpu.job import TRAFFIC_SAMPLING, Decode, Job, Row
from jaxllama.cli.bench import bytes_per_token, decode_rate_after, prefill_rate, random_prompts
from jaxllama.config import ModelConfig
from jaxllama.evaluation import throughput
from jaxllama.loading import prepare
from jaxllama.model import PAGE_SIZE, pages_for, token_bytes
from jaxllama.ops.memory import read_bandwidth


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
    """With the batch and the cache that users get. So every part also has the same programs.

    It times nothing that an earlier part has.
    """

    def __init__(self, job: Job, weights: str, devices: int) -> None:
        self._job, self.weights, self.devices = job, weights, devices
        # So that a mixture's figures are not taken for the main model's.
        self._label = f"{Path(job.model).name}: " if job.model == job.mixture else ""
        warnings.filterwarnings("ignore", "max_seq_len=.* is beyond")  # the text is random anyway
        settings: dict[str, Any] = {
            "random_weights": True,
            "mesh": f"tensor={devices}",
            "dtype": "bfloat16",
            "quantize": None if weights == "bfloat16" else weights,
            "max_seq_len": job.longest_row(),
        }
        rows = max(prepare(job.model, **settings).max_batch_size, *job.batch_sizes)
        self._limits, began = measure_limits(job), time.perf_counter()
        self.llm = jaxllama.load(job.model, max_batch_size=rows, **settings)
        self._cache_pages, seconds = self.llm.stats().cache_pages, time.perf_counter() - began
        tokens = self._cache_pages * PAGE_SIZE
        entry = {"weights": weights, "devices": devices, "rows": rows, "cache_tokens": tokens}
        line = (
            f"Loaded {job.model} with random {weights} weights on {devices} device(s) in "
            f"{seconds:.0f} s, with {rows} rows and a cache of {tokens:,} tokens"
        )
        job.results.add("loads", entry | {"seconds": seconds}, line)

    def fits(self, decode: Decode) -> bool:
        return sum(pages_for(n + self._job.tokens) for n in decode.lengths) <= self._cache_pages

    def cached_prompts(self, decode: Decode) -> list[list[int]]:
        """With these in the cache, all the rows of a later call begin together."""
        prompts = [random_prompts(self.llm.config.vocab_size, 1, n)[0] for n in decode.lengths]
        self.llm.generate(prompts, max_gen_len=1, temperature=0, ignore_generation_config=True)
        return prompts

    def time_prefill(self) -> None:
        job, llm = self._job, self.llm
        if self._is_timed(job.prefill_work):
            return
        rate = job.median_rate(functools.partial(prefill_rate, llm, job.prefill))
        operations = _operations_per_token(llm.config, job.prefill) / self.devices
        self._record(job.prefill_work, rate, rate * operations / self._limits.operations)

    def time_decode(self, decode: Decode) -> None:
        job, llm = self._job, self.llm
        if self._is_timed(str(decode)):
            return
        if not self.fits(decode):
            print(f"Leaving out {decode} in {self.weights}, whose cache would not fit.")
            return
        prompts = self.cached_prompts(decode)
        run = functools.partial(decode_rate_after, llm, prompts, job.tokens, **decode.sampling)
        rate = job.median_rate(run)
        cached_bytes = token_bytes(llm.config, llm.mesh.shape, jnp.dtype("bfloat16"))
        cached = sum(length + job.tokens / 2 for length in decode.lengths)
        read = (bytes_per_token(llm) + cached * cached_bytes) * rate / len(prompts)
        # How many experts a batch reads depends on its routing.
        is_known = len(prompts) == 1 or not llm.config.moe
        self._record(str(decode), rate, read / self._limits.read_bytes if is_known else None)

    def time_traffic(self, traffic: throughput.Traffic) -> None:
        figures = throughput.measure(self.llm, traffic, **TRAFFIC_SAMPLING)
        self._job.record_traffic("jaxllama", traffic, figures)

    def _is_timed(self, work: str) -> bool:
        timed = {(row.engine, row.devices, row.weights, row.work) for row in self._job.recorded()}
        return ("jaxllama", self.devices, self.weights, self._label + work) in timed

    def _record(self, work: str, rate: float, share: float | None) -> None:
        where = {"engine": "jaxllama", "weights": self.weights, "work": self._label + work}
        row = Row(**where, devices=self.devices, tokens_per_s=rate, share_of_limit=share)
        self._job.record(row)


def _operations_per_token(config: ModelConfig, length: int) -> float:
    """In the blocks. On average a token of a prompt attends to half of it."""
    weights = config.n_active_params - (1 if config.tied else 2) * config.vocab_size * config.dim
    return 2.0 * (weights + config.n_layers * config.n_heads * config.head_dim * length)


def _matmul_rate(size: int) -> float:
    # A card multiplies zeros faster, because they take less power.
    x = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    multiply, passes = jax.jit(jnp.matmul), 10

    def seconds() -> float:
        began = time.perf_counter()
        jax.block_until_ready([multiply(x, x) for _ in range(passes)])
        return (time.perf_counter() - began) / passes

    return 2 * size**3 / min(seconds() for _ in range(4))

"""Compiles the engine's step ahead of time, for GPUs that need not be there, and reports its
memory, collectives and kernel launches. It needs shapes alone, and no weights.
"""

import contextlib
import dataclasses
import functools
import math
import re
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jaxllama.checkpoint.random_weights import describe
from jaxllama.distributed.mesh import make_mesh
from jaxllama.engine.model_runner import ModelRunner, StepConfig
from jaxllama.engine.shapes import Shapes
from jaxllama.errors import SettingError
from jaxllama.lora.slots import LoraLayout
from jaxllama.model import Transformer, repeat_kv
from jaxllama.ops import Backend, deviceless_gpu_backend, format_names
from jaxllama.planner.memory import Workload
from jaxllama.sampling.sampler import TOP_LOGPROBS, SamplerConfig
from jaxllama.utils.arithmetic import ceil_div

_COLLECTIVES = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
# These only order or group other thunks.
_NO_LAUNCH = {"AsyncStart", "AsyncDone", "Sequential", "WaitForStreams", "DynamicSliceFusion"}


class Counts(NamedTuple):
    launches: int = 0  # kernels, copies and collectives
    host_waits: int = 0  # places where the host needs a result before it can go on
    graphs: int = 0  # CUDA graphs

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        return cls(*map(sum, zip(*parts, strict=True)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompiledStep:
    """XLA's own figures, for one device."""

    argument_bytes: int
    aliased_bytes: int  # of the arguments: updated in place
    output_bytes: int
    temporary_bytes: int
    counts: Counts  # of a step of greedy rows
    compile_s: float
    text: str = dataclasses.field(repr=False)  # the HLO

    @property
    def total_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes - self.aliased_bytes + self.temporary_bytes

    @functools.cached_property
    def collectives(self) -> dict[str, list[int]]:
        """By kind, the elements that each one's result has."""
        found: dict[str, list[int]] = {}
        for result, kind in re.findall(rf"= (.*?) ({_COLLECTIVES})(?:-start)?\(", self.text):
            shapes = re.findall(r"\[([\d,]*)\]", result)
            sizes = (math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
            found.setdefault(kind, []).append(max(sizes))
        return found

    def summary(self) -> dict[str, Any]:
        """As `jaxllama plan --json` prints it."""
        return {
            "argument_bytes": self.argument_bytes,
            "temporary_bytes": self.temporary_bytes,
            "total_bytes": self.total_bytes,
            "collectives": {kind: len(sizes) for kind, sizes in self.collectives.items()},
            **self.counts._asdict(),
            "compile_s": self.compile_s,
        }


def deviceless_backend(workload: Workload, sizes: Mapping[str, int], card: str = "h100") -> Backend:
    """A mesh of H100s or A100s that XLA can compile for, though not run on."""
    devices = np.reshape(_cards(card, math.prod(sizes.values())), tuple(sizes.values()))
    mesh = make_mesh(Mesh(devices, tuple(sizes)))
    formats = format_names(workload.config, workload.formats)
    return deviceless_gpu_backend(
        workload.config, mesh, workload.dtype, formats, workload.int8_cache
    )


@functools.cache
def _cards(card: str, count: int) -> list[Any]:
    in_host = math.gcd(count, 8) if count > 8 else count
    description = (resources.files("jaxllama.planner") / f"{card}.txtpb").read_text()
    try:
        return topologies.get_topology_desc(
            card, "cuda", target_config=description, topology=f"1x{count // in_host}x{in_host}"
        ).devices
    except (NotImplementedError, RuntimeError) as e:
        raise SettingError(
            "Compiling for GPUs needs JAX's CUDA compiler, though no GPU. "
            "Install it with: pip install 'jax[cuda12]==0.11.2' triton"
        ) from e


def compile_step(
    workload: Workload, backend: Backend, tokens: int, rows: int, loras: LoraLayout | None = None
) -> CompiledStep:
    """The programs of a step together, over a cache that holds the workload.

    `tokens` and `rows` are those of one replica.
    """
    began, config, replicas = time.perf_counter(), workload.config, backend.replicas
    model = Transformer(config, backend, describe(config, backend, workload.formats))
    shardings = jax.tree.map(lambda x: x.sharding, model)
    model = jax.jit(repeat_kv, out_shardings=shardings).eval_shape(model)
    shapes = Shapes.of(
        model,
        max_seq_len=workload.max_seq_len,
        max_batch_size=rows * replicas,
        cache_tokens=workload.on(backend.mesh.shape).cache_tokens * replicas,
    )
    top_logprobs = min(TOP_LOGPROBS, config.vocab_size)
    sampler = SamplerConfig(config.vocab_size, (), workload.max_seq_len, top_logprobs)
    step = StepConfig(sampler, loras=loras)
    runner = ModelRunner(model, shapes)
    computation = runner.forward_computation(tokens, step)
    forward = examine(computation.lower(model))
    if "config" in computation.static:  # it samples too
        steps = cast(int, computation.static.get("most_steps", 1))
        counts = Counts(*(ceil_div(count, steps) for count in forward.counts))
        return dataclasses.replace(forward, counts=counts, compile_s=time.perf_counter() - began)
    sample = examine(runner.sample_computation(rows, step).lower(model))

    # `forward` is not given the weights that only `sample` reads.
    head = jax.tree.leaves(None if config.tied else model.unembed)
    head_bytes = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in head)
    return dataclasses.replace(
        forward,
        argument_bytes=forward.argument_bytes + head_bytes,
        temporary_bytes=max(forward.temporary_bytes, sample.temporary_bytes),
        counts=Counts.total([forward.counts, sample.counts]),
        compile_s=time.perf_counter() - began,
        text=forward.text + sample.text,
    )


def examine(lowered: jax.stages.Lowered) -> CompiledStep:
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as dump, _without_compilation_cache():
        # Autotuning would need a device.
        options: dict[str, Any] = {"xla_gpu_autotune_level": "0", "xla_dump_to": dump}
        # A real card sorts with CUB, outside the CUDA graph. Here such a sort is then an error,
        # where otherwise XLA's own would silently stand in for it.
        options["xla_gpu_deviceless_cub_mode"] = "DEVICELESS_CUB_NO_FALLBACK"
        compiled = lowered.compile(options)
        memory, text = compiled.memory_analysis(), compiled.as_text() or ""
        counts = _read_counts(Path(dump), text)
    assert memory is not None
    return CompiledStep(
        argument_bytes=memory.argument_size_in_bytes,
        aliased_bytes=memory.alias_size_in_bytes,
        output_bytes=memory.output_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        counts=counts,
        compile_s=time.perf_counter() - began,
        text=text,
    )


@contextlib.contextmanager
def _without_compilation_cache() -> Iterator[None]:
    """A program from the cache on disk would leave no dump."""
    before = jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", before)
        compilation_cache.reset_cache()


@dataclasses.dataclass
class _Node:
    """A thunk (XLA's word for one launch, copy or loop), or a label such as `body`."""

    kind: str
    indent: int
    children: list["_Node"] = dataclasses.field(default_factory=list)


def _read_counts(dump: Path, hlo: str) -> Counts:
    """`dump` must hold one program. A conditional takes its shortest branch, as when greedy."""
    # There is a second list, `thunk_sequence_after_thunk_passes`, where graphs were formed.
    thunks = max(dump.glob("*thunk_sequence*.txt"))
    (metadata,) = dump.glob("*thunk_metadata.txt")
    known = dict(re.findall(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"', hlo))
    loops = re.findall(r'annotation: "([^"]+)"[^"]*thunk_kind: "kWhile"', metadata.read_text())
    trips = (int(known[name]) if name in known else None for name in loops)
    return _count(_parse(thunks.read_text()), trips, in_graph=False)


def _parse(text: str) -> _Node:
    path = [_Node("Sequential", -1)]
    for spaces, kind, label in re.findall(r"^( *)(?:\d+: k(\w+)|(\w+): *$)", text, re.M):
        # XLA does not indent this one label.
        node = _Node(kind or label, path[-1].indent + 2 if label == "condition" else len(spaces))
        while path[-1].indent >= node.indent:
            path.pop()
        path[-1].children.append(node)
        path.append(node)
    return path[0]


def _count(node: _Node, trips: Iterator[int | None], in_graph: bool) -> Counts:
    """`trips` says how often each loop runs, in the order of the text, where XLA knows that."""
    repeats = next(trips) if node.kind == "While" else None
    parts = [_count(c, trips, in_graph or node.kind == "CommandBuffer") for c in node.children]
    wait = Counts(host_waits=int(not in_graph))
    if node.kind == "CommandBuffer":
        return Counts.total([*parts, Counts(graphs=1)])
    if node.kind == "Conditional":
        return Counts.total([min(parts), wait])
    if node.kind == "While":
        return Counts.total([*parts, wait] if repeats is None else [parts[-1]] * repeats)
    is_launch = node.kind[0].isupper() and node.kind not in _NO_LAUNCH
    return Counts.total([*parts, Counts(launches=int(is_launch))])

"""`make gpu-check`: what Triton and XLA make of the kernels and the step, with no GPU to run them.

It needs jax[cuda12], so its name keeps it out of the other tests. The last tests give each check
a program with the fault that it looks for. Those marked slow are mostly models at their full depth.
"""

import dataclasses
import functools
import itertools
import json
import math
import os
import re
import subprocess
import time
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, run_command, slow

from jaxllama.checkpoint.presets import PRESETS
from jaxllama.checkpoint.quantizer import planned_formats
from jaxllama.checkpoint.random_weights import describe
from jaxllama.cli.plan import DEVICES
from jaxllama.config import MoE, Role
from jaxllama.distributed import gpu_memory, sharding
from jaxllama.distributed.mesh import parse_mesh
from jaxllama.lora.slots import LoraLayout
from jaxllama.model import PAGE_SIZE, Transformer
from jaxllama.ops import LayerCache, paged_attention
from jaxllama.ops.gpu import GpuBackend, launcher, tuning
from jaxllama.ops.gpu.kernels import (
    Kernel,
    Matmul,
    Tiles,
    candidates,
    is_for_experts,
    kernels_for,
    matmuls,
)
from jaxllama.ops.gpu.trials import Widths, trial_of
from jaxllama.planner import aot
from jaxllama.planner.memory import Step, Workload
from jaxllama.planner.training_memory import Training
from jaxllama.quantization import PerGroup
from jaxllama.training import optimizer, shards
from jaxllama.training.aot import describe_adapter, lower_pass
from jaxllama.training.examples import Batch
from jaxllama.training.new_adapter import new_ranks
from jaxllama.training.options import TrainingOptions
from jaxllama.training.passes import Pass
from jaxllama.training.step import evaluate
from jaxllama.training.trainer import Trainer, describe_inputs

BFLOAT16 = jnp.dtype("bfloat16")
CARD_BYTES = 80e9
CHUNK = 2048
Q4_K, Q6_K, Q8_0 = "int4/32/float16/offsets", "int6/16/float16", "int8/32/float16"
FP8_BLOCKS, W4A16 = "fp8/128/float32", "int4/128/float32"
# Formats share most of their code and of their tiles, so those of files are sampled, as is FP8's.
TRITON_KERNELS = [k for k in kernels_for([None, "int8", "int4"]) if k != Kernel.CUDNN]

# A cached program would make the compile times meaningless.
jax.config.update("jax_enable_compilation_cache", False)


@dataclasses.dataclass(frozen=True)
class Case:
    model: str = "llama3-8b"
    mesh: str = "tensor=1"
    layers: int | None = None  # fewer than the model's, for a comparison that depth cannot change
    quantize: str | None = None
    rows: int = 1
    width: int = 1
    card: str = "h100"
    int8_cache: bool = False
    max_seq_len: int = 8192
    cached_rows: int = 9  # so that no other array has the size of a layer's cache

    @property
    def config(self):
        config = PRESETS[self.model]
        return dataclasses.replace(config, n_layers=self.layers or config.n_layers)

    @property
    def sizes(self):
        return parse_mesh(self.mesh)

    @property
    def formats(self):
        if self.quantize != "Q4_K_M":
            return planned_formats(self.config, self.quantize)
        fine, coarse = PerGroup("int6", 16), PerGroup("int4", shift="offsets")
        names = planned_formats(self.config, "int4")
        return {name: fine if re.search(r"embed|\.v\.|down", name) else coarse for name in names}

    @property
    def backend(self):
        return aot.deviceless_backend(self.workload, self.sizes, self.card)

    @property
    def workload(self):
        sizes = self.max_seq_len, self.cached_rows
        return Workload(self.config, self.formats, BFLOAT16, *sizes, int8_cache=self.int8_cache)

    @property
    def plan(self):
        rows = -(-max(self.rows, self.cached_rows) // self.sizes["data"])
        return self.workload.on(self.sizes, Step(min(CHUNK, self.max_seq_len), rows, rows))

    @property
    def blocks(self):
        """On each device."""
        return -(-self.config.n_layers // self.sizes["stage"])

    def __str__(self):
        step = f"decode of {self.rows}" if self.width == 1 else f"prefill of {self.width}"
        depth = f"{self.config.n_layers} layers"
        return ", ".join(
            [self.card, self.model, depth, self.mesh, self.quantize or "bfloat16", step]
        )


PROCESSOR_S = {}


@functools.cache
def compiled(case):
    began = time.process_time()
    rows = case.rows // case.sizes["data"]
    step = aot.compile_step(case.workload, case.backend, max(case.width, rows), rows)
    PROCESSOR_S[case] = time.process_time() - began
    print(
        f"\n  {case}: compiled in {step.compile_s:.0f} s ({PROCESSOR_S[case]:.0f} s of processor "
        f"time); {step.total_bytes / 1e9:.2f} GB, planned {case.plan.total_bytes / 1e9:.2f} GB; "
        f"{step.temporary_bytes / 1e6:.1f} MB temporary; {step.counts}"
    )
    return step


def computations(step):
    """Each one's name and instructions."""
    return re.findall(r"^(?:ENTRY )?(%[\w.-]+) .*\{\n((?:  .*\n)+)", step.text, re.M)


def written_shapes(step, dtype=""):
    """The shape of each array that a kernel writes to memory, which none inside a fusion is."""
    fused = set(re.findall(r" fusion\(.*?calls=(%[\w.-]+)", step.text))
    views = ("parameter", "get-tuple-element", "bitcast", "tuple", "while", "call", "constant")
    for name, body in computations(step):
        for result, kind in re.findall(r"^  .*? = (.*?) ([a-z][a-z-]*)\(", body, re.M):
            if name not in fused and kind not in views:
                for sizes in re.findall(rf"{dtype}\[([\d,]*)\]", result):
                    yield tuple(int(size) for size in sizes.split(",") if size)


def check_two_all_reduces_per_block(step, case):
    # The embedding takes one more, and so does sending the last stage's output to the others.
    expected = 2 * case.blocks + 1 + (case.sizes["stage"] > 1)
    found = len(step.collectives.get("all-reduce", []))
    assert found == (expected if case.sizes["tensor"] > 1 else 0), f"{found} all-reduces"


def check_only_activations_move(step, case):
    stream = max(case.rows, case.width) * case.config.dim
    # Logits and tokens, which are fewer than the elements of any shard of a matrix or the cache.
    padded_vocab = case.config.vocab_size + -case.config.vocab_size % case.sizes["tensor"]
    results = case.rows * max(padded_vocab, case.max_seq_len)
    for kind, sizes in step.collectives.items():
        limit = stream if kind in ("all-reduce", "collective-permute") else results
        assert max(sizes) <= limit, f"{kind} moves {max(sizes)} elements"


def check_cache_in_place(step, case):
    assert step.aliased_bytes >= case.plan.cache_bytes, "the cache is not donated"
    arrays = 2 * case.blocks
    head_bytes = case.config.head_dim + 4 if case.int8_cache else 2 * case.config.head_dim
    elements = case.plan.cache_bytes // arrays // head_bytes * case.config.head_dim
    writes = sum(math.prod(shape) == elements for shape in written_shapes(step))
    assert writes == arrays, f"{writes} writes to {arrays} arrays of the cache"


def check_16_bit_all_reduces(step):
    kinds = set(re.findall(r"= \(?(\w+)\[.* all-reduce(?:-start)?\(", step.text))
    assert kinds <= {"bf16"}, f"all-reduces carry {kinds}"


def check_no_host_wait(step):
    assert step.counts.host_waits == 0, f"{step.counts.host_waits} host waits"


def check_no_sort(step):
    assert not re.search(r" sort\(|RadixSort|cub.*sort", step.text), "the step sorts"


def check_indices_fit_32_bits(step):
    """An index has 32 bits, and XLA makes an offset of 64 from one for each axis."""
    longest = max(
        int(n) for shape in re.findall(r"\w\[([\d,]+)\]", step.text) for n in shape.split(",")
    )
    assert longest < 2**31, f"an axis has {longest} elements"


def check_no_part_of_the_cache_copied(step, case):
    """Beside the cache itself, no 16-bit array of heads is larger than the step's queries."""
    slot = case.config.n_kv_heads * case.config.head_dim
    for shape in set(written_shapes(step, "bf16")):
        if case.config.head_dim in shape[-2:] and math.prod(shape) != slot * case.plan.cache_tokens:
            queries = max(case.rows, case.width) * case.config.dim
            assert math.prod(shape) <= queries, f"slots are copied as {shape}"


@functools.cache
def spilt_bytes(ptx):
    (ptxas,) = (f.locate() for f in metadata.files("nvidia-cuda-nvcc-cu12") if f.name == "ptxas")
    target = re.search(r"^\.target (\w+)", ptx, re.M)[1]
    command = [ptxas, "-v", f"-arch={target}", "-o", os.devnull, "-"]
    report = subprocess.run(command, input=ptx, check=True, capture_output=True, text=True)
    return sum(map(int, re.findall(r"(\d+) bytes spill", report.stderr)))


def check_no_matrix_written(step, case):
    """Nor are those that take one input joined."""
    written, parameters = set(written_shapes(step)), sharding.parameters(case.config, case.sizes)
    shapes = {p.local_shape for p in parameters.values() if p.role in (Role.LINEAR, Role.EMBEDDING)}
    for names in (
        "attention.q attention.k attention.v",
        "attention.k attention.v",
        "mlp.gate mlp.up",
        "mlp.shared.gate mlp.shared.up",
    ):
        joined = [parameters.get(f"blocks.0.{name}.weight") for name in names.split()]
        if all(joined):
            shapes.add((sum(p.local_shape[0] for p in joined), case.config.dim))
    stream = max(case.rows, case.width) * case.config.dim  # which a narrow shard may equal
    for rows, columns in shapes:
        # The two halves of int4's bytes may be unpacked apart.
        sizes = {rows * columns, rows * columns // 2} - {stream}
        found = [s for s in written if rows in s and math.prod(s) in sizes]
        assert not found, f"a matrix is written out as {found[0]}"


def check_only_kernels_read_experts(step, case):
    """So no stack, nor any part of one, is copied, widened or sent to another device."""
    parameters = sharding.parameters(case.config, case.sizes).values()
    stacks = [p.local_shape for p in parameters if p.role is Role.EXPERTS]
    # A packed stack's arrays begin with the same two axes.
    starts, reads = "|".join({f"{count},{rows}," for count, rows, _ in stacks}), 0
    for _, body in computations(step):
        held = set(
            re.findall(rf"(%\S+) = \w+\[(?:{starts}).* (?:parameter|get-tuple-element)\(", body)
        )
        for kind, operands, rest in re.findall(r" = .*? ([a-z][a-z-]*)\((.*?)\)(.*)", body):
            if kind != "tuple" and (used := held.intersection(re.findall(r"%[\w.-]+", operands))):
                assert "triton_kernel_call" in rest, f"a {kind} reads a stack of experts"
                reads += len(used)
    assert reads == len(stacks) * {None: 1, "int8": 2, "fp8": 2, "int4": 3}[case.quantize], (
        f"{reads} reads"
    )


def check_one_graph_of_few_launches(one, two, most_in_layer=12):
    """From the counts of a model with one layer, and of one with two."""
    in_layer = two.launches - one.launches
    print(f"  {in_layer} launches in a layer, and {one.launches - in_layer} outside them")
    assert (one.graphs, two.graphs) == (1, 1), f"{two.graphs} graphs"
    assert 0 < in_layer <= most_in_layer, "too many launches in a layer"
    assert one.launches - in_layer <= 40, "too many launches outside the layers"


def check_no_growth(step, larger):
    assert larger.temporary_bytes <= 1.1 * step.temporary_bytes, "the temporaries grow"


def check_fits_as_planned(step, case):
    assert step.total_bytes <= CARD_BYTES, "too large for the card"
    assert case.plan.total_bytes == pytest.approx(step.total_bytes, rel=0.1), "not as planned"


def check_working_memory(step, case):
    assert step.temporary_bytes <= case.plan.working_bytes, "more temporaries than planned"


def check_step(case):
    step = compiled(case)
    check_two_all_reduces_per_block(step, case)
    check_only_activations_move(step, case)
    check_cache_in_place(step, case)
    check_working_memory(step, case)
    check_no_sort(step)
    if case.sizes["stage"] == 1:  # the last stage sends the stream, which is float32
        check_16_bit_all_reduces(step)
        check_no_host_wait(step)
    if case.sizes["tensor"] == 1:
        check_no_part_of_the_cache_copied(step, case)
    if case.width != CHUNK:  # whose activations have the size of half a matrix
        check_no_matrix_written(step, case)
    if case.config.moe:
        check_only_kernels_read_experts(step, case)
    if case.layers is None:
        check_fits_as_planned(step, case)
    return step


BATCH = Case(layers=2, rows=32, cached_rows=33)


def test_xla_optimises_as_it_does_for_users():
    assert not re.search("optimization_level|expensive_passes", os.environ["XLA_FLAGS"])


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, CHUNK])
@pytest.mark.parametrize("mesh", ["tensor=1", "tensor=8"])
def test_llama3_8b(mesh, width):
    check_step(Case(mesh=mesh, width=width))


@pytest.mark.parametrize("width", [1, CHUNK])
def test_tensor_parallelism(width):
    check_step(Case(mesh="tensor=8", layers=2, width=width))


@pytest.mark.parametrize(
    ("model", "layers"),
    [("olmo3-7b", 4), slow("olmo3-7b", None), slow("qwen3-8b", 4), slow("qwen3-8b", None)],
)
def test_other_families(model, layers):
    assert check_step(Case(model, layers=layers)).counts.graphs == 1
    if layers is None:
        check_step(Case(model, layers=4, width=CHUNK))


@pytest.mark.slow
def test_windows_that_differ_by_stage_and_norms_over_split_heads():
    case = Case("olmo3-7b", "stage=2,tensor=4", layers=4)
    step = compiled(case)
    check_only_activations_move(step, case)
    check_cache_in_place(step, case)
    # One more in each block carries the sums of squares of both queries and keys.
    assert len(step.collectives["all-reduce"]) == 3 * case.blocks + 2


@pytest.mark.parametrize(
    "change", [slow({"cached_rows": 132}), {"max_seq_len": 32768, "cached_rows": 9}]
)
def test_a_batchs_temporaries_follow_neither_the_pool_nor_the_context(change):
    check_no_growth(check_step(BATCH), check_step(dataclasses.replace(BATCH, **change)))


def test_an_8_bit_cache_is_never_widened():
    step = check_step(dataclasses.replace(BATCH, int8_cache=True))
    assert step.counts.graphs == 1
    assert step.temporary_bytes < compiled(BATCH).temporary_bytes + 8e6


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("quantize", [slow("int8"), "int4"])
def test_quantized_decode(quantize, rows):
    step = check_step(dataclasses.replace(BATCH, quantize=quantize, rows=rows))
    # Whatever its shape, even the smallest matrix would show here: it is 8 MB in bfloat16.
    plain = compiled(dataclasses.replace(BATCH, rows=rows))
    assert step.temporary_bytes < plain.temporary_bytes + 8e6


@pytest.mark.parametrize(
    ("card", "quantize", "rows"),
    [
        ("h100", None, 1),
        ("h100", None, 32),
        ("h100", "int4", 1),
        ("h100", "fp8", 1),
        slow("h100", None, 256),
        slow("h100", "int8", 1),
        *(slow(*case) for case in itertools.product(["h100"], ["int8", "int4"], [32, 256])),
        slow("a100", "int4", 32),
    ],
)
def test_a_decode_step_is_one_graph_of_few_launches(card, quantize, rows):
    case = dataclasses.replace(BATCH, card=card, quantize=quantize, rows=rows)
    steps = (check_step(dataclasses.replace(case, layers=n)) for n in (1, 2))
    most = 14 if quantize == "fp8" else 12  # which rounds four inputs
    check_one_graph_of_few_launches(*(step.counts for step in steps), most)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "layers"), [(1, 12), (32, 2)])
def test_the_formats_of_a_gguf_file_with_a_tied_embedding(rows, layers):
    """With fewer layers, a lone row would take several steps in a loop."""
    case = Case("llama3.2-3b", layers=layers, quantize="Q4_K_M", rows=rows, cached_rows=33)
    step = check_step(case)
    assert step.counts.graphs == 1
    assert step.counts.launches <= 11 * layers + 40  # v has its own
    for dtype in ("u8", "f16", "u16"):
        written = [s for s in written_shapes(step, dtype) if case.config.vocab_size in s]
        assert not written, f"part of the embedding is copied as {dtype}{written[0]}"


def check_fp8_products(step, in_triton):
    """Of a layer's seven matrices, which our kernel takes in four launches."""
    found = []
    for _, body in computations(step):
        types = dict(re.findall(r"(%\S+) = (\w+)\[", body))
        for names, rest in re.findall(r" (?:custom-call|dot)\((.*?)\)(.*)", body):
            kinds = [types.get(x) for x in re.findall(r"%[\w.-]+", names)]
            if ("triton_kernel_call" in rest) == in_triton and "f8e4m3fn" in kinds:
                found.append(kinds)
    assert len(found) >= (4 if in_triton else 7), f"{len(found)} products read FP8"
    assert all(kinds[0] == "f8e4m3fn" for kinds in found), "inputs are not FP8"


FP8 = dataclasses.replace(BATCH, layers=1, quantize="fp8", rows=1)


@pytest.mark.parametrize("width", [1, 1536])
def test_fp8_has_fp8_products(width):
    check_fp8_products(check_step(dataclasses.replace(FP8, width=width)), in_triton=True)


def test_xla_has_fp8_products_too_where_it_is_chosen():
    case = dataclasses.replace(FP8, width=1536)
    kernels = tuple(choice for choice in case.backend.kernels if choice[0] not in matmuls("fp8"))
    backend = dataclasses.replace(case.backend, kernels=kernels)
    step = aot.compile_step(case.workload, backend, tokens=case.width, rows=1)
    check_fp8_products(step, in_triton=False)
    check_no_matrix_written(step, case)
    check_working_memory(step, case)


@pytest.mark.slow
def test_llama3_70b_in_fp8_fits_two_cards():
    step = check_step(Case("llama3-70b", "tensor=2", quantize="fp8"))
    assert step.total_bytes <= gpu_memory.limit_bytes(DEVICES["h100"][0])


def on_card(backend, function, *arrays):
    placed, whole = sharding.placed(backend.mesh), sharding.spec()
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), arrays)
    mapped = jax.shard_map(
        function, mesh=backend.mesh, in_specs=whole, out_specs=whole, check_vma=False
    )
    return aot.examine(jax.jit(mapped).lower(*shapes))


def triton_code(capability, kernel, tiles, widths):
    """The PTX of each launch in the kernel's trial, which must fit the card's shared memory."""
    found, serialize = set(), launcher.serialize
    backend = GpuBackend(mesh=TOY.backend.mesh, dtype=widths.dtype, kernels=((kernel, tiles),))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GpuBackend, "capability", capability)
        patch.setattr(
            launcher, "serialize", lambda c, built: found.add(built.ptx) or serialize(c, built)
        )
        jax.eval_shape(
            functools.partial(trial_of(kernel).run, backend), *trial_shapes(kernel, widths)
        )
    assert found and all(f".target sm_{capability}" in ptx for ptx in found)
    return found


@functools.cache
def trial_shapes(kernel, widths):
    inputs = trial_of(kernel).inputs(widths, np.random.default_rng(0))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)


def candidate_cases():
    """Only those with the largest tiles are quick on sm_89, which has the least shared memory."""
    largest = Kernel.PREFILL_ATTENTION, Matmul(None, 256), Matmul("int4", math.inf)
    kernels = TRITON_KERNELS + matmuls("fp8")
    for card, kernel, int8_cache in itertools.product([80, 89, 90], kernels, [False, True]):
        if is_for_experts(kernel):
            is_quick = card == 90 and kernel in (Kernel.ROUTE, Matmul(None, math.inf, True))
        else:
            is_quick = card == 90 or (card == 89 and kernel in largest and not int8_cache)
        if not int8_cache or re.search("attention|cache", str(kernel)):
            yield (card, kernel, int8_cache) if is_quick else slow(card, kernel, int8_cache)
    for card, *matmul in [
        *((80, Q6_K, math.inf), (90, Q6_K, 1), (89, Q4_K, 32), (90, Q8_0, 1), (89, W4A16, 128)),
        *((80, FP8_BLOCKS, 256), (89, FP8_BLOCKS, 1), (90, FP8_BLOCKS, math.inf, True)),
        *((86, "fp8", 32), (86, FP8_BLOCKS, math.inf), (90, "fp8", 1, True), (89, "fp8", 32, True)),
    ]:
        yield slow(card, Matmul(*matmul), False)


@pytest.mark.parametrize(("capability", "kernel", "int8_cache"), list(candidate_cases()), ids=str)
def test_every_candidate_compiles_with_no_spills(capability, kernel, int8_cache):
    case = Case("qwen3-30b-a3b", "tensor=8") if is_for_experts(kernel) else TOY
    widths = Widths.of(case.config, case.backend)._replace(int8_cache=int8_cache)
    is_fp8 = isinstance(kernel, Matmul) and kernel.format in ("fp8", FP8_BLOCKS)
    for tiles in candidates(kernel, BFLOAT16, capability):
        code = triton_code(capability, kernel, tiles, widths)
        assert [spilt_bytes(ptx) for ptx in code] == [0] * len(code), tiles
        if tiles.stages > 1:
            is_float32 = kernel == Kernel.EXPERTS_LORA
            assert is_float32 or any("mma" in ptx for ptx in code), "no tensor cores"
            assert any("cp.async.cg" in ptx for ptx in code), "no loads of 16 bytes run ahead"
        if tiles.stages >= 5:
            assert re.search(r"cp.async.wait_group\s+[1-9]", "".join(code)), "it waits for them all"
        assert any(map(has_fp8_products, code)) == (is_fp8 and capability >= 89), tiles


def has_fp8_products(ptx):
    return bool(re.search(r"mma\S*\.f32\.e4m3\.e4m3", ptx))


def odd_cases():
    quick = Kernel.ROW_ATTENTION, Kernel.CACHE_WRITE, Matmul("int4", 32)
    for kernel in [*TRITON_KERNELS, Matmul(Q6_K, 32), Matmul("fp8", 32)]:
        # A larger matmul has the same code, and in float16 takes the room that it does in bfloat16.
        is_large = isinstance(kernel, Matmul) and kernel.most_tokens > 32
        for dtype in ["float32"] if is_large else ["float16", "float32"]:
            yield (kernel, dtype) if kernel in quick else slow(kernel, dtype)


@pytest.mark.parametrize(("kernel", "dtype"), list(odd_cases()), ids=str)
def test_odd_shapes_compile(kernel, dtype):
    widths = Widths(dim=576, ffn=1000, heads=6, kv_heads=2, head_dim=80, dtype=jnp.dtype(dtype))
    moe = MoE(n_experts=5, top_k=3, ffn_dim=200, routing="softmax")
    widths = widths._replace(moe=moe, experts=5, expert_ffn=200)
    triton_code(89, kernel, candidates(kernel, widths.dtype)[0], widths)


def test_a_trial_compiles_as_the_first_load_does():
    case, kernel = Case(), Kernel.BATCH_ATTENTION
    trial, widths = trial_of(kernel), Widths.of(case.config, case.backend)
    program = tuning._repeated(functools.partial(trial.run, case.backend), trial.repeats)
    step = on_card(case.backend, program, trial_shapes(kernel, widths))
    assert step.text.count("triton_kernel_call") == 2 * trial.repeats


@pytest.mark.parametrize("with_kernel", [True, False])
def test_each_repeat_of_a_trial_is_really_run(with_kernel):
    case, trial = Case(), trial_of(Kernel.NORM)
    backend = case.backend if with_kernel else dataclasses.replace(case.backend, kernels=())
    inputs = trial.inputs(Widths.of(case.config, backend), np.random.default_rng(0))
    program = tuning._repeated(functools.partial(trial.run, backend), 9)
    step = on_card(backend, program, inputs)
    assert len(re.findall(r"triton_kernel_call|rsqrt\(", step.text)) >= 9
    assert 9 <= step.counts.launches <= 3 * 9


def test_the_planner_prints_the_counts(capsys):
    flags = [f"--model={TINY}", "--compile", "--json", "--max_batch_size=5"]
    status, out, _ = run_command(capsys, "plan", *flags)
    assert status == 0
    decode = json.loads(out)["compiled"]["decode"]
    assert (decode["host_waits"], decode["graphs"]) == (0, 1)
    assert 20 < decode["launches"] < 100


@pytest.mark.slow
def test_a_lone_row_does_not_copy_a_very_long_context():
    short, long = (compiled(Case(layers=2, max_seq_len=n, cached_rows=2)) for n in (8000, 128000))
    check_no_growth(short, long)


@pytest.mark.parametrize("quantize", [None, slow("int4"), slow("int8")])
def test_a_prompt_among_decoding_rows(quantize):
    """The sampler is a program of its own here, as it is for structured outputs."""
    step = check_step(dataclasses.replace(BATCH, rows=256, width=1536, quantize=quantize))
    assert step.counts.graphs == 2


def test_several_steps_in_one_launch_neither_sort_nor_wait():
    step = compiled(Case("llama3.2-1b", layers=1))
    assert '"known_trip_count":{"n":"4"}' in step.text
    check_no_sort(step)
    check_no_host_wait(step)


@pytest.mark.parametrize("k", [5, 256, 2048])
def test_the_best_tokens_need_no_wait_and_up_to_256_need_no_sort(k):
    def best(logits):
        top = functools.partial(TOY.backend.top_k, k=k)
        logprobs = TOY.backend.log_softmax(logits)  # XLA makes no graph of very few launches
        return jax.lax.cond(logprobs.max() > -1, lambda x: top(x)[0], lambda x: x[:, :k], logprobs)

    logits = jax.ShapeDtypeStruct((128, TOY.config.vocab_size), jnp.float32)
    step = on_card(TOY.backend, best, logits)
    check_no_host_wait(step)
    assert step.temporary_bytes <= 4 * 4 * logits.size  # so no square of comparisons is held
    if k <= 256:
        check_no_sort(step)


@pytest.mark.parametrize("with_kernels", [True, False])
def test_an_8_bit_cache_of_3_gib_a_layer(with_kernels):
    case = Case(layers=1, int8_cache=True, cached_rows=384)
    backend = case.backend if with_kernels else dataclasses.replace(case.backend, kernels=())
    check_indices_fit_32_bits(aot.compile_step(case.workload, backend, tokens=8, rows=8))


def test_replicas():
    check_step(Case(mesh="data=2,tensor=4", layers=2, rows=8))


LARGE = [
    Case("65B", "tensor=8", max_seq_len=2048),
    Case("65B", "stage=2,tensor=4", max_seq_len=2048, rows=8),
    Case("llama3.1-405b", "stage=2,tensor=8"),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", LARGE, ids=lambda case: f"{case.model}-{case.mesh}")
def test_large_model(case):
    check_step(case)
    # Processor time, so that other work on the machine cannot fail it.
    assert case.model != "65B" or PROCESSOR_S[case] <= 120


@pytest.mark.parametrize("quantize", [None, slow("int4")])
def test_prefill_through_stages(quantize):
    check_step(dataclasses.replace(LARGE[-1], layers=4, width=CHUNK, quantize=quantize))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (32, 1), (256, 1), (1, CHUNK)])
@pytest.mark.parametrize(
    ("model", "quantize"), [("llama4-scout", None), ("llama4-maverick", "int8")]
)
def test_llama4(model, quantize, rows, width):
    check_step(Case(model, "tensor=8", quantize=quantize, rows=rows, width=width))


@pytest.mark.parametrize(
    "case",
    [
        Case("llama4-scout", "tensor=8", layers=4, width=CHUNK),
        slow(Case("llama4-maverick", "tensor=8", layers=4, quantize="int8")),
        Case("qwen3-30b-a3b", "tensor=8", layers=1, quantize="int4", rows=8),  # split by expert
        slow(Case("qwen3-30b-a3b", "tensor=8", layers=2, width=CHUNK)),
        slow(Case("mixtral-8x7b", layers=2, quantize="int4", width=CHUNK)),
    ],
    ids=lambda case: f"{case.model}-{case.width}",
)
def test_a_shallow_mixture(case):
    step, sparse = check_step(case), sum(map(case.config.is_sparse, range(case.layers)))
    placements = re.findall(r"= \((?:s32\[[\d,]+\]\S* ?){3}\) custom-call", step.text)
    assert len(placements) == sparse * (case.rows * case.width > 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "rows", "most"), [("mixtral-8x7b", 1, 13), ("llama4-scout", 32, 20)]
)
def test_a_mixtures_decode_step_is_one_graph_of_few_launches(model, rows, most):
    steps = (check_step(Case(model, layers=n, rows=rows, cached_rows=33)) for n in (1, 2))
    check_one_graph_of_few_launches(*(step.counts for step in steps), most)


@pytest.mark.parametrize("n_tokens", [1, slow(CHUNK)])
def test_an_adapter_on_quantized_experts_needs_no_loop(n_tokens):
    backend = Case("olmoe-1b-7b", quantize="int4").backend

    def update(x, experts, a, b):
        (narrow,) = backend.grouped_matmul(x, experts, [a])
        return backend.grouped_matmul(narrow, experts, [b])

    shapes = (n_tokens, 1, 2048), (n_tokens, 8), (64, 4, 2048), (64, 1024, 4)
    step = on_card(backend, update, *map(jax.ShapeDtypeStruct, shapes, ["f4", "i4", "f4", "f4"]))
    assert (step.counts.launches, step.counts.host_waits) == (2 + (n_tokens > 1), 0)


@pytest.mark.parametrize(
    "case",
    [Case(layers=1, rows=8, mesh="tensor=2"), slow(Case("olmoe-1b-7b", layers=1, width=CHUNK))],
)
def test_named_adapters_add_no_collective_and_copy_no_factors_for_each_token(case):
    loras = LoraLayout(case.config, case.backend, 8, 16, 16 if case.config.moe else 0)
    tokens = max(case.width, case.rows)
    step = aot.compile_step(case.workload, case.backend, tokens, case.rows, loras)
    check_two_all_reduces_per_block(step, case)
    check_only_activations_move(step, case)
    check_no_host_wait(step)
    copied = {(16, case.config.dim), (16, case.config.ffn_dim)}
    assert not [s for s in written_shapes(step) if s[-2:] in copied and math.prod(s[:-2]) > 8]


@functools.cache
def training_step(case, method="full", checkpointing=True):
    """The gradient's program for `case.rows` rows of `case.width`, and its plan."""
    workload = dataclasses.replace(case.workload, max_seq_len=case.width, rows=case.rows)
    ranks = new_ranks(case.config, TrainingOptions()) if method == "lora" else None
    training = Training(model=workload, ranks=ranks)
    plan = training.on(case.sizes, checkpointing)
    lowered, beside = lower_pass(training, plan, case.backend)
    step = aot.examine(lowered)
    step = dataclasses.replace(step, argument_bytes=step.argument_bytes + beside)
    print(
        f"\n  {method} training of {case.model}, {case.config.n_layers} layers, {case.mesh}: "
        f"{step.total_bytes / 1e9:.2f} GB, planned {plan.step_bytes / 1e9:.2f} GB; "
        f"{step.temporary_bytes / 1e9:.2f} GB temporary"
    )
    assert step.argument_bytes == pytest.approx(plan.resident_bytes, rel=1e-3)
    assert plan.input_bytes <= step.temporary_bytes <= plan.working_bytes
    assert step.aliased_bytes == plan.gradient_bytes, "the gradient is not added in place"
    return step, plan


def check_full_training(case):
    step, plan = training_step(case)
    layers, split = case.config.n_layers, case.sizes["tensor"]
    calls = re.findall(r'custom_call_target="__cudnn\$(\w+)"', step.text)
    assert (calls.count("fmhaSoftmax"), calls.count("fmhaSoftmaxBackward")) == (2 * layers, layers)
    types = dict(re.findall(r"(%\S+) = (\w+)\[", step.text))
    operands = {types[x] for pair in re.findall(r" dot\((%\S+), (%\S+)\)", step.text) for x in pair}
    assert operands == {"bf16"}, f"matmuls take {operands}"

    # Only activations are all-reduced. Gradients are scattered, and so are never whole afterwards.
    stream = plan.rows * case.width * case.config.dim
    reduced = step.collectives["all-reduce"]
    assert max(reduced) <= (stream if split > 1 else 1) and len(reduced) <= 5 * layers + 5
    assert len(step.collectives["reduce-scatter"]) >= 3 * layers

    # In the schedule, each block's MLP is gathered after the attention of the block before.
    matrix = rf"bf16\[{case.config.ffn_dim // split},{case.config.dim}\]\S* all-gather-done"
    schedule = step.text[step.text.index("\nENTRY") :]
    parts = re.split(r'"__cudnn\$fmhaSoftmax"', schedule)
    gathers = [len(re.findall(matrix, part)) for part in parts]
    assert sum(gathers) == 4 * layers and max(gathers) <= 4, f"gathers come as {gathers}"
    return step, plan


def check_other_training_programs(case, plan, monkeypatch):
    """With all that lies beside them, they need no more than the plan has."""
    model = Transformer(case.config, case.backend, describe(case.config, case.backend, {}))
    monkeypatch.setattr(
        Trainer, "_split", lambda self, part, _: [x.shards for x in self._layouts[part]]
    )
    trainer = Trainer(
        model, TrainingOptions(method="full", checkpointing=True), plan.rows, case.width
    )
    weights = trainer._state["weights"]
    embed, block, *_ = sorted(
        trainer._parts, key=lambda part: trainer.paths[part][0] != "embed.weight"
    )
    for part in (embed, block):
        own, layouts = weights[part], trainer._layouts[part]
        size = sum(4 * math.prod(x.sharding.shard_shape(x.shape)) for x in own)
        update = aot.examine(trainer._adamw.lower(own, own, own, own, np.zeros(4, np.float32)))
        assert update.aliased_bytes == 3 * size and not update.collectives
        zeros = aot.examine(trainer._to_zeros.lower(layouts, own))
        assert zeros.aliased_bytes == size
        norm = aot.examine(optimizer.sum_of_squares.lower(own))
        assert max(norm.collectives["all-reduce"]) <= len(own)
        assert max(x.temporary_bytes for x in (update, zeros, norm)) <= plan.working_bytes
        whole = [layout.whole for layout in layouts]
        join = aot.examine(
            jax.jit(shards.join, static_argnums=0, out_shardings=whole).lower(layouts, own)
        )
        assert plan.final_bytes + join.temporary_bytes <= 1.01 * plan.total_bytes
    by_replica = sharding.placed(case.backend.mesh, "batch")
    ids = jax.ShapeDtypeStruct((case.rows, case.width), jnp.int32, sharding=by_replica)
    loss = aot.examine(
        evaluate.lower(trainer._model, weights, Batch(ids, ids, None), np.float32(0))
    )
    assert loss.temporary_bytes <= plan.working_bytes


def test_full_training_of_a_shallow_model():
    check_full_training(Case(mesh="data=4,tensor=2", layers=3, rows=4, width=4096))


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["data=8", "data=2,tensor=4"])
def test_full_training_of_llama3_8b_fits_8_cards_as_planned(mesh, monkeypatch):
    case = Case(mesh=mesh, rows=8, width=4096)
    step, plan = check_full_training(case)
    check_other_training_programs(case, plan, monkeypatch)
    assert plan.step_bytes <= 1.1 * step.total_bytes
    assert plan.total_bytes <= gpu_memory.limit_bytes(DEVICES["h100"][0])


@pytest.mark.slow
def test_a_mixtures_training_holds_one_blocks_tiles():
    training_step(Case("olmoe-1b-7b", "data=8", layers=4, rows=8, width=4096))


@pytest.mark.slow
def test_lora_on_llama3_8b_fits_24_gb_with_checkpointing():
    step, plan = training_step(Case(width=2048), "lora")
    assert plan.total_bytes <= 24e9 and "fmhaSoftmaxBackward" in step.text
    # A quarter of the layers is enough to need twice as much without it, and compiles sooner.
    without, _ = training_step(Case(layers=8, width=2048), "lora", False)
    assert 2 * step.temporary_bytes <= without.temporary_bytes


@pytest.mark.parametrize("checkpointing", [False, slow(True)])
def test_a_loras_segments_need_no_more_than_the_plan(monkeypatch, checkpointing):
    monkeypatch.setattr("jaxllama.training.passes.FEWEST_LAYERS", 2)
    case = Case(width=2048)
    ranks = new_ranks(case.config, TrainingOptions())
    workload = dataclasses.replace(case.workload, max_seq_len=case.width, rows=1)
    plan = Training(model=workload, ranks=ranks).on(case.sizes, checkpointing)
    model = Transformer(case.config, case.backend, describe(case.config, case.backend, {}))
    describe_adapter(model, ranks)
    inputs, programs, launches = describe_inputs(model, "lora", 1, case.width), {}, []

    def launch(program, *arguments):
        lowered = program.lower(*arguments)
        if (text := lowered.as_text()) not in programs:
            programs[text] = aot.examine(lowered)
        launches.append(programs[text])
        return lowered.out_info

    Pass(inputs.model, "lora").add_gradient(inputs, [*inputs.weights], checkpointing, launch)
    assert len(programs) == 4 and "fmhaSoftmaxBackward" in launches[-1].text
    # A block's output lasts only until the next block has run.
    stream, layers = 4 * case.width * case.config.dim, case.config.n_layers
    kept = sum(each.output_bytes - stream for each in launches[1 : 1 + layers])
    needed = kept + 3 * stream + max(each.temporary_bytes for each in launches)
    print(f"\n  {needed / 1e9:.2f} GB, planned {plan.working_bytes / 1e9:.2f} GB")
    assert plan.input_bytes <= needed <= plan.working_bytes


@pytest.mark.slow
def test_the_planner_prints_the_compilers_figure_for_training(capsys):
    flags = ["--finetune=lora", "--mesh=data=2,stage=2,tensor=2", "--compile", "--json"]
    plan = json.loads(run_command(capsys, "plan", f"--model={TINY}", *flags)[1])
    (mesh,), compiled = plan["meshes"], plan["compiled"]["step"]
    assert mesh["weight_bytes"] < compiled["total_bytes"] <= mesh["step_bytes"]


# Each check can fail.

TOY = Case(layers=1)
POOL = (TOY.plan.cache_tokens // PAGE_SIZE, PAGE_SIZE, 8, 128)


def toy(function, *shapes, case=TOY, axes=(), **options):
    placed = sharding.placed(case.backend.mesh, *axes)
    arrays = [jax.ShapeDtypeStruct(shape, BFLOAT16, sharding=placed) for shape in shapes]
    return aot.examine(jax.jit(function, **options).lower(*arrays))


def fails(check, *arguments, match):
    with pytest.raises(AssertionError, match=match):
        check(*arguments)


def test_a_gathered_weight_is_caught():
    case = Case(mesh="tensor=8", layers=1, width=CHUNK)
    whole = sharding.placed(case.backend.mesh)
    step = toy(jnp.negative, (1024, 4096), case=case, axes=["kv_heads"], out_shardings=whole)
    fails(check_only_activations_move, step, case, match="all-gather moves")
    fails(check_two_all_reduces_per_block, step, case, match="0 all-reduces")


def test_a_copied_cache_is_caught():
    def write(keys, values):
        return keys.at[0].set(1), values.at[0].set(1)

    def write_after_a_copy(keys, values):
        return write(jax.lax.optimization_barrier(keys[::-1]), values)

    check_cache_in_place(toy(write, POOL, POOL, donate_argnums=(0, 1)), TOY)
    fails(check_cache_in_place, toy(write, POOL, POOL), TOY, match="not donated")
    step = toy(write_after_a_copy, POOL, POOL, donate_argnums=(0, 1))
    fails(check_cache_in_place, step, TOY, match="writes to 2 arrays")
    fails(check_working_memory, step, Case(layers=1, max_seq_len=16), match="more temporaries")


def test_the_reference_waits_and_copies_are_caught():
    reference = dataclasses.replace(BATCH.backend, kernels=())
    step = aot.compile_step(BATCH.workload, reference, tokens=32, rows=32)
    fails(check_no_host_wait, step, match="2 host waits")
    fails(check_no_part_of_the_cache_copied, step, BATCH, match="slots are copied")
    fails(check_one_graph_of_few_launches, compiled(BATCH).counts, step.counts, match="graphs")
    many = step.counts._replace(graphs=1)
    fails(check_one_graph_of_few_launches, compiled(BATCH).counts, many, match="in a layer")


def test_a_spill_is_caught():
    widths, too_large = Widths.of(TOY.config, TOY.backend), Tiles(rows=64, depth=32, warps=1)
    code = triton_code(80, Kernel.PREFILL_ATTENTION, too_large, widths)
    assert max(spilt_bytes(ptx) for ptx in code) > 0


def test_too_much_shared_memory_is_caught_before_a_launch():
    widths, tiles = Widths.of(TOY.config, TOY.backend), Tiles(64, 64, depth=128, stages=5)
    with pytest.raises(ValueError, match="shared memory exceed"):
        triton_code(89, Matmul(None, 128), tiles, widths)


def test_a_wide_all_reduce_is_caught():
    backend = Case(mesh="tensor=8").backend
    step = on_card(backend, lambda x: sharding.sum_shards(x, "ffn"), np.ones(8, np.float32))
    fails(check_16_bit_all_reduces, step, match="f32")


def test_a_dequantized_matrix_is_caught():
    case = Case(layers=1, quantize="int4")
    weight = describe(case.config, case.backend, case.formats)["blocks.0.attention.k.weight"]
    reference = dataclasses.replace(case.backend, kernels=())
    prefill = jax.jit(lambda x, weight: reference.matmul(x, [weight]))
    step = aot.examine(prefill.lower(jax.ShapeDtypeStruct((128, 4096), jnp.float32), weight))
    fails(check_no_matrix_written, step, case, match="is written out")


def test_widened_fp8_is_caught():
    backend = Case(card="a100", quantize="fp8").backend
    weight = describe(FP8.config, backend, FP8.formats)["blocks.0.attention.k.weight"]
    multiply = jax.jit(lambda x, weight: [backend.matmul(row, [weight]) for row in x])
    step = aot.examine(multiply.lower(jax.ShapeDtypeStruct((4, 1, 4096), jnp.float32), weight))
    fails(check_fp8_products, step, True, match="inputs are not FP8")


def test_a_copied_expert_is_caught():
    case = Case("olmoe-1b-7b", layers=1)
    step = toy(lambda stack, ids: stack[ids[0].astype(int)], (64, 1024, 2048), (1,), case=case)
    fails(check_only_kernels_read_experts, step, case, match="reads a stack")
    fails(check_only_kernels_read_experts, toy(jnp.negative, (8,)), case, match="0 reads")


def test_joined_matrices_are_caught():
    step = toy(lambda *matrices: jnp.concat(matrices), (4096, 4096), (1024, 4096), (1024, 4096))
    fails(check_no_matrix_written, step, TOY, match="is written out")


def test_a_sort_is_caught():
    with pytest.raises(jax.errors.JaxRuntimeError, match="CUB"):
        toy(lambda x: jax.lax.top_k(x.astype(jnp.float32), 32), (32, 128256))
    fails(check_no_sort, toy(jnp.sort, (4, 64)), match="sorts")


def test_a_flattened_cache_is_caught():
    step = toy(lambda pool: pool.ravel(), (2**17, *POOL[1:]))
    fails(check_indices_fit_32_bits, step, match="an axis has")


def test_gathering_whole_rows_is_caught():
    def attend(pool, table):
        wanted = jnp.ones((len(table), 1), bool)
        keys, _ = paged_attention.read(
            LayerCache(pool, pool), table.astype(jnp.int32), wanted, BFLOAT16
        )
        return jax.lax.optimization_barrier(keys).sum()

    short, long = (toy(attend, POOL, (32, tokens // PAGE_SIZE)) for tokens in (2048, 8192))
    fails(check_no_growth, short, long, match="grow")


def test_a_wrong_plan_is_caught():
    def holding(size):
        return toy(lambda x: x[0, 0], (int(size) // 2**21, 2**20))

    check_fits_as_planned(holding(TOY.plan.total_bytes), TOY)
    fails(check_fits_as_planned, holding(1.15 * TOY.plan.total_bytes), TOY, match="as planned")
    fails(check_fits_as_planned, holding(81e9), TOY, match="too large")

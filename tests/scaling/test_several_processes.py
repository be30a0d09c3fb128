"""Two real processes on the loopback address, with two devices each."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from support import REFERENCE, ROOT, TINY, load, with_devices
from training.adapter_files import write_peft

import jaxllama
from convert import convert
from jaxllama.checkpoint import open_checkpoint
from jaxllama.checkpoint.lazy import whole
from jaxllama.distributed import launch

PATIENCE_S = 240
PROMPTS = ["Once upon a time", "A", "The quick brown fox"]


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def environment():
    return os.environ | {
        "XLA_FLAGS": with_devices(2),
        "JAX_PLATFORMS": "cpu",
        "JAXLLAMA_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT),
    }


@contextlib.contextmanager
def two_processes(tmp_path, *flags, own=((), ()), command="generate", launcher=None):
    """Each works in a folder of its own, as if on another host."""
    address, env = free_address(), environment()
    base = [sys.executable, "-m", "jaxllama", command, f"--coordinator_address={address}"]
    base += [f"--model={TINY}", "--dtype=float32", "--max_seq_len=256"]
    base += [] if command == "finetune" else ["--ignore_eos"]
    processes = []
    try:
        for i in range(2):
            (tmp_path / str(i)).mkdir(exist_ok=True)
            place = [] if launcher else ["--num_processes=2", f"--process_id={i}"]
            processes.append(
                subprocess.Popen(
                    [*base, *place, *flags, *own[i]],
                    cwd=tmp_path / str(i),
                    text=True,
                    env=env | (launcher(i) if launcher else {}),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                )
            )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def finish(processes, typed=""):
    """Each process's status, output and errors."""
    streams = [
        p.communicate(text, PATIENCE_S) for p, text in zip(processes, (typed, ""), strict=True)
    ]
    return [(p.returncode, *out) for p, out in zip(processes, streams, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "converted"),
    [
        *((m, c) for m in ("tensor=4", "stage=2,tensor=2") for c in (False, True)),
        ("data=2,tensor=2", False),
    ],
)
def test_they_give_one_processs_tokens_and_only_the_first_does_io(tmp_path, mesh, converted):
    model = convert(TINY, tmp_path / "converted") if converted else TINY
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "in.txt").write_text("\n".join(PROMPTS))
    files = ["--prompts_file=in.txt", "--output_file=out.jsonl", "--resume"]
    flags = [f"--model={model}", f"--mesh={mesh}", "--max_gen_len=12", *files]
    with two_processes(tmp_path, *flags) as processes:
        first, second = finish(processes)
    assert first[:2] == (0, ""), first[2]
    assert second == (0, "", "")
    assert not list((tmp_path / "1").iterdir())

    records = [json.loads(line) for line in (tmp_path / "0" / "out.jsonl").read_text().splitlines()]
    assert len(records) == len(PROMPTS)
    llm = load()
    for record in records:  # no seed was given, so the processes had to agree on one
        options = {"seed": record["seed"], "max_gen_len": 12, "ignore_eos": True}
        assert record["tokens"] == llm.generate(PROMPTS[record["index"]], **options).tokens


HOOKED = """
hook = jaxllama.Hook(lambda x, at, own: x * own, np.array([0.5, 2, 1]), per_prompt=True)
prompts = [{"prompt": "A", "regex": "[a-z]{9}"}, {"prompt": "A", "choices": ["1", "2"]}, "A"]
for name, prompt in zip("ab", prompts):
    llm.load_adapter(f"{adapters}/{name}", name)
    prompt["adapter_name"] = name
vectors = llm.embed(prompts).tolist()
done = llm.generate(prompts, hooks={"blocks.0.mlp.hidden": hook}, max_gen_len=12, seed=1)
hooked = [each.tokens for each in done]
slopes = llm.gradients([[1, 2], [1, 3, 4]] * 9, lambda x: x[-1, 5], "blocks.0.attention.v")
slopes = [each["blocks.0.attention.v"][0].ravel().tolist() for each in slopes]
"""
TASKS = f"""
import asyncio, json, sys, time
import jax, jaxllama, numpy as np
rank, adapters = int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(sys.argv[1], 2, rank, coordinator_bind_address=sys.argv[1])
settings = dict(mesh="data=2,tensor=2", dtype="float32", max_seq_len=256, max_loras=1)
llm = jaxllama.load({str(TINY)!r}, **settings)
options = dict(max_gen_len=30, ignore_eos=True, seed=1)

async def leave_early():
    async for _ in llm.astream("B", max_gen_len=200, ignore_eos=True):
        time.sleep(0.2 * rank)
        break

async def main():
    calls = (llm.agenerate(prompt, **options) for prompt in {PROMPTS!r})
    return (await asyncio.gather(leave_early(), *calls))[1:]

tokens = [done.tokens for done in asyncio.run(main())]
totals = []
for chunk in llm.stream("A", max_gen_len=17, ignore_eos=True):  # other programs between steps
    time.sleep(0.1 * (1 - rank))
    jax.block_until_ready(llm.model([[1, 2]]))
    totals.append(llm.score("The quick", " brown fox").total)
{HOOKED}
# With one device in each process, nothing else keeps these in order.
mesh = jax.sharding.Mesh(jax.devices()[::2], ("tensor",))
split = jaxllama.load({str(TINY)!r}, mesh=mesh, max_seq_len=256)
for chunk in split.stream("A", max_gen_len=200, ignore_eos=True):
    unawaited = [split.model([[1, 2]]) for _ in range(3)]
jax.block_until_ready(unawaited)
print("Results", json.dumps([tokens, totals, hooked, slopes, vectors]))
"""


@pytest.mark.slow
def test_tasks_that_run_at_different_speeds_in_each_process_stay_in_step(tmp_path):
    table = whole(open_checkpoint(TINY).tensors["embed.weight"]).astype("f4")
    copy = {"base_model.model.model.embed_tokens.base_layer.weight": table}
    write_peft(tmp_path / "a", extra=copy, lora_alpha=64)
    write_peft(tmp_path / "b", ranks={"blocks.1.mlp.down": 4}, seed=1, lora_alpha=64)
    address = free_address()
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", TASKS, address, str(rank), tmp_path],
            env=environment(),
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        outcomes = finish(processes)
    finally:
        for process in processes:
            process.kill()
    llm = load()
    expected = [llm.generate(p, max_gen_len=30, ignore_eos=True, seed=1).tokens for p in PROMPTS]
    exec(HOOKED, alone := {"llm": llm, "jaxllama": jaxllama, "np": np, "adapters": tmp_path})
    assert len(set(map(tuple, alone["vectors"]))) == 3
    for status, out, errors in outcomes:
        assert status == 0, errors
        tokens, totals, hooked, slopes, vectors = json.loads(out.partition("Results")[2])
        assert (tokens, hooked) == (expected, alone["hooked"])
        np.testing.assert_allclose(vectors, alone["vectors"], atol=1e-5)
        np.testing.assert_allclose(slopes, alone["slopes"], atol=1e-4)
        assert totals == pytest.approx([llm.score("The quick", " brown fox").total] * 3, abs=1e-3)


def slurm(rank):
    job = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "NTASKS": 2, "STEP_NUM_TASKS": 2}
    return {f"SLURM_{k}": str(v) for k, v in (job | {"PROCID": rank, "LOCALID": rank}).items()}


def open_mpi(rank):
    world = {"SIZE": 2, "RANK": rank, "LOCAL_RANK": rank}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in world.items()}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [slurm, open_mpi])
def test_a_launcher_numbers_them_and_the_first_reads_the_conversation(tmp_path, launcher):
    flags = ["--temperature=0", "--max_gen_len=8"]
    with two_processes(tmp_path, *flags, command="chat", launcher=launcher) as processes:
        first, second = finish(processes, "Hello\n")
    turns = [{"role": "user", "content": "Hello"}]
    expected = load().chat(turns, temperature=0, max_gen_len=8, ignore_eos=True).text
    assert (first[:2], second[:2]) == ((0, expected + "\n"), (0, "")), first[2]
    assert "data=1,stage=1,tensor=4" in first[2]  # the two share a host


@pytest.mark.slow
@pytest.mark.parametrize(
    ("both", "second_only", "message"),
    [
        ([], [f"--model={REFERENCE / 'meta-llama1'}"], "differ in n_heads"),
        ([], ["--temperature=0.5"], "differ in --temperature"),
        (["--mesh=tensor=2"], [], "leaves process 1 with no device"),
    ],
)
def test_a_disagreement_is_an_error_in_both(tmp_path, both, second_only, message):
    with two_processes(tmp_path, "--prompt=A", *both, own=((), second_only)) as processes:
        for status, out, errors in finish(processes):
            assert (status, out) == (1, "")
            assert message in errors
            assert "Traceback" not in errors


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_dies_the_other_exits_with_a_message(tmp_path, victim):
    flags = ["--prompt=A", "--num_samples=9999", "--max_gen_len=20", "--mesh=tensor=4"]
    with two_processes(tmp_path, *flags) as processes:
        assert processes[0].stdout.read(1)
        processes[victim].kill()
        survivor = processes[1 - victim]
        _, errors = survivor.communicate(timeout=2 * launch.HEARTBEAT_TIMEOUT_S)
    assert survivor.returncode != 0
    assert "Lost contact with another process" in errors or "distributed service" in errors


@pytest.mark.slow
def test_open_mpi_on_one_host_needs_no_flag():
    code = "from jaxllama.distributed import hosts, launch; launch.join_processes(); "
    code += "print('met', hosts.gather(hosts.index()))"
    job = {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "PMIX_NAMESPACE": f"prterun-here-{os.getpid()}@1"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code], env=environment() | job | open_mpi(i), text=True, **pipes
        )
        for i in range(2)
    ]
    for status, out, errors in finish(processes):
        assert (status, out) == (0, "met [0, 1]\n"), errors


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_lone_process_says_whom_it_waits_for_and_gives_up(rank):
    code = (
        "from jaxllama.distributed import launch; launch.START_TIMEOUT_S, launch._QUIET_S = 3, 1; "
    )
    code += f"launch.join_processes('{free_address()}')"
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=environment() | slurm(rank),
        text=True,
        capture_output=True,
    )
    waiting, error = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"is waiting for process {1 - rank} (by Slurm's variables)" in waiting
    assert error.startswith("Error") and "--num_processes=1" in error


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_compiled_programs_are_kept_only_where_all_see_them(tmp_path, shared):
    def launcher(rank):
        folder = tmp_path / ("xla" if shared else f"xla{rank}")
        return slurm(rank) | {"JAX_COMPILATION_CACHE_DIR": str(folder)}

    with two_processes(tmp_path, "--prompt=A", "--max_gen_len=1", launcher=launcher) as processes:
        (status, _, errors), _ = finish(processes)
    assert status == 0, errors
    assert ("Not every process sees" in errors) != shared
    assert bool(list(tmp_path.glob("xla*/*"))) == shared


SECOND_LOAD = """
import sys
import jax, jaxllama
from jaxllama.ops import memory

jaxllama.join_processes(sys.argv[1], 2, int(sys.argv[2]))
free = 10**9
memory.is_gpu, memory.free_gpu_bytes = lambda _: True, lambda _: free
settings = {"mesh": "tensor=4", "dtype": "float32", "max_seq_len": 256}
first = jaxllama.load(sys.argv[3], **settings)
before = first.stats().cache_pages
if jax.process_index() == 1:  # whose devices alone are short of a little room
    from jaxllama.frontend import device_memory

    free = 2 * device_memory._loaded[0].step_bytes + 700_000
second = jaxllama.load(sys.argv[3], **settings)
print(before, first.stats().cache_pages, second.stats().cache_pages)
"""


@pytest.mark.slow
def test_processes_shrink_a_cache_alike_when_one_is_short_of_memory():
    command = [sys.executable, "-c", SECOND_LOAD, free_address()]
    processes = [
        subprocess.Popen([*command, str(i), TINY], env=environment(), stdout=subprocess.PIPE)
        for i in range(2)
    ]
    try:
        outputs = [p.communicate(timeout=PATIENCE_S)[0].splitlines()[-1] for p in processes]
    finally:
        for process in processes:
            process.kill()
    before, first, _ = map(int, outputs[0].split())
    assert outputs[0] == outputs[1] and first < before

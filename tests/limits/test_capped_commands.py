"""Sizes over their limits are refused before any work, in a process with little memory and time."""

import gzip
import json
import os
import subprocess
import sys

import pytest
from support import TINY, users_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_AS")

BILLION = 10**9
REFUSALS = {
    f"generate --prompt=a --max_seq_len={BILLION}": "max_seq_len is over its limit of 16,777,216",
    f"generate --prompt=a --num_samples={BILLION}": "num_samples is over its limit of 100,000",
    f"generate --prompt=a --max_batch_size={BILLION}": "limit of 65,536",
    f"generate --prompt=a --cache_tokens={2 * BILLION}": "limit of 1,073,741,824",
    f"generate --prompt=a --n_drafts={BILLION}": "n_drafts is over its limit of 1,024",
    f"generate --prompt=a --mesh=data={BILLION - 1}": "but JAX sees 1",
    "generate --prompts_file=10mb.txt": "characters, over the limit of 1,000,000",
    "ngrams --input=100mb.txt.gz --output=store": "limit of 33,554,432 bytes",
    "evaluate --text_file=2gb.txt": "limit of 1,073,741,824 bytes",
    f"evaluate --text_file=short.txt --window={BILLION}": "is more than max_seq_len",
    f"evaluate --tasks=a --num_fewshot={BILLION}": "num_fewshot is over its limit of 65,536",
    f"bench --repeats={BILLION}": "repeats is over its limit of 100,000",
    f"bench --batch_size={BILLION}": "batch_size is over its limit of 65,536",
    f"bench --prompt_len={BILLION}": "prompt_len is over its limit of 16,777,216",
    f"bench --context_len={BILLION}": "context_len is over its limit of 16,777,216",
    f"bench --max_gen_len={BILLION}": "max_gen_len is over its limit of 16,777,216",
    f"plan --devices={BILLION}": "at most 65536",
    f"plan --mesh=data={BILLION - 1}": "at most 65536",
    f"plan --max_seq_len={BILLION}": "max_seq_len is over its limit of 16,777,216",
    f"plan --max_batch_size={BILLION}": "max_batch_size is over its limit of 16,777,216",
    f"finetune --data=short.txt --output=run --steps={BILLION}": "limit of 10,000,000",
    f"finetune --data=short.txt --output=run --batch_size={BILLION}": "limit of 65,536",
    f"finetune --data=short.txt --output=run --rank={BILLION}": "more than the model's width",
}

# The caps are set once JAX has started, since what that takes depends on the machine. They are on
# the process's own time, which a busy machine does not use up.
SCRIPT = """
import contextlib, io, json, resource, sys, time
from jaxllama import cli, loading

model, *commands = sys.argv[1:]
loading.prepare(model)
with open("/proc/self/statm") as file:
    memory = int(file.read().split()[0]) * resource.getpagesize() + 300 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 30,) * 2)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

for command in commands:
    with contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            cli.main([*command.split(), f"--model={model}"])
        except SystemExit as stop:
            print(json.dumps([stop.code, err.getvalue()]), flush=True)
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capped")
    (folder / "short.txt").write_text("The cat sat.\n")
    (folder / "10mb.txt").write_text("word " * 2_000_000)
    (folder / "100mb.txt.gz").write_bytes(gzip.compress(b"word " * 200_000) * 100)
    (folder / "2gb.txt").touch()
    os.truncate(folder / "2gb.txt", 2 * BILLION)
    # Otherwise each new thread would reserve 64 MB of addresses.
    variables = users_environment() | {"MALLOC_ARENA_MAX": "1", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", SCRIPT, TINY, *REFUSALS]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(zip(REFUSALS, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("command", REFUSALS)
def test_it_is_refused_in_one_line(outcomes, command):
    status, err = outcomes[command]
    assert status == 1
    (line,) = err.splitlines()
    assert REFUSALS[command] in line

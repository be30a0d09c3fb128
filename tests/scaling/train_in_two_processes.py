"""What each process of test_training_processes.py does. It prints a line of JSON for each part."""

import json
import os
import resource
import signal
import sys
from pathlib import Path

from support import load
from training.test_full_training import EXAMPLES, finetune_case, load_case

import jaxllama
from jaxllama.checkpoint import manifest

address, rank, shared = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
jaxllama.join_processes(address, 2, rank)


def report(name, work):
    try:
        result = work()
    except jaxllama.Error as e:
        result = str(e)
    print("Result", json.dumps({name: result}), flush=True)


def model(case="full"):
    return load_case(case, Path(f"model of {case}"), mesh="data=2,tensor=2")


def losses(case="full", **options):
    return finetune_case(model(case), case, save_every=4, **options).losses


def with_full_disk(victim):
    """After the first checkpoint, one process can write no more of the next."""
    usual, measure = resource.getrlimit(resource.RLIMIT_FSIZE), manifest.measure

    def measure_and_fill(*arguments):
        if rank == victim and (shared / f"full disk {victim}/checkpoints/4.partial").exists():
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))
        return measure(*arguments)

    manifest.measure = measure_and_fill
    try:
        return losses(output=shared / f"full disk {victim}")
    finally:
        manifest.measure = measure
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


llm = load(mesh="data=2,tensor=2")
report("data", lambda: llm.finetune(EXAMPLES[rank:]))
report("option", lambda: llm.finetune(EXAMPLES, save_every=1 + rank))
report("example", lambda: llm.finetune([*EXAMPLES, *[{}] * rank]))
report("folder", lambda: llm.finetune(EXAMPLES, output="own"))
for victim in range(2):
    report(f"full disk {victim}", lambda victim=victim: with_full_disk(victim))
report("full", lambda: losses(output=shared / "full"))
report("resumed", lambda: losses(output=shared / "begun in one process", resume=True))
report("full dpo", lambda: losses("full dpo"))
report("lora dpo", lambda: losses("lora dpo", output=shared / "lora dpo"))


def die_in_the_second_checkpoint(*arguments, measure=manifest.measure):
    if (shared / "killed/checkpoints/8.partial").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return measure(*arguments)


manifest.measure = die_in_the_second_checkpoint
losses(output=shared / "killed")

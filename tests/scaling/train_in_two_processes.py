"""What each process of test_training_processes.py does. It prints a line of JSON for each part."""

import json
import os
import resource
import signal
import sys
from pathlib import Path
from unittest import mock

from training.test_full_training import EXAMPLES, finetune_case, load_case

import jaxllama
from jaxllama.checkpoint import manifest
from jaxllama.distributed import hosts
from jaxllama.training.trainer import Trainer

address, rank, shared = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
jaxllama.join_processes(address, 2, rank)


def report(name, work):
    try:
        result = work()
    except jaxllama.Error as e:
        result = str(e)
    print("Result", json.dumps({name: result}), flush=True)


def with_full_disk(victim):
    """After the checkpoint of step 2, one process has no room for the next."""
    usual, update = resource.getrlimit(resource.RLIMIT_FSIZE), Trainer.update

    def update_and_fill(trainer, *arguments):
        update(trainer, *arguments)
        if (rank, trainer.step) == (victim, 4):
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, usual[1]))

    try:
        with mock.patch.object(Trainer, "update", update_and_fill):
            finetune_case(llm, "full", output=shared / "full", resume=True, save_every=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def die_in_the_last_checkpoint(*arguments, measure=manifest.measure):
    if (shared / "killed/checkpoints/10.partial").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return measure(*arguments)


def model():
    return load_case("full", Path("model"), mesh="data=2,tensor=2")


llm, checkpoints = model(), shared / "full" / "checkpoints"
report("data", lambda: llm.finetune(EXAMPLES[rank:]))
report("option", lambda: llm.finetune(EXAMPLES, save_every=1 + rank))
report("example", lambda: llm.finetune([*EXAMPLES, *[{}] * rank]))
report("folder", lambda: llm.finetune(EXAMPLES, output="own"))
report("full disk 0", lambda: with_full_disk(0))
report("full disk 1", lambda: with_full_disk(1))
report("kept", lambda: hosts.from_first(lambda: sorted(p.name for p in checkpoints.iterdir())))
report("full", lambda: finetune_case(llm, "full", output=shared / "full", resume=True).losses)
report("full dpo", lambda: finetune_case(model(), "full dpo").losses)
manifest.measure = die_in_the_last_checkpoint
finetune_case(model(), "full", output=shared / "killed", resume=True, save_every=9)

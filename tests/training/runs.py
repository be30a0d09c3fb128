"""What the tests of whole runs share."""

import json

import numpy as np
from training.adapter_files import examples

from jaxllama.training.trainer import Trainer

# tests/data/run-v1 to run-v3 are this run, stopped after its checkpoint of step 2.
RUN = {"rank": 2, "targets": "v", "steps": 6, "learning_rate": 0.02, "held_out": 0.2}
RUN |= {"save_every": 2, "eval_every": 3, "progress": False}
EXAMPLES = examples(10)


def read_log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def mean_loss(llm, some):
    scores = llm.score([e["prompt"] for e in some], [[*e["completion"], 2] for e in some])
    return -np.concatenate([score.logprobs for score in scores]).mean()


def interrupt(monkeypatch, after):
    update = Trainer.update

    def until(trainer, *rest):
        if trainer.step == after:
            raise KeyboardInterrupt
        return update(trainer, *rest)

    monkeypatch.setattr(Trainer, "update", until)

"""lm-evaluation-harness with our class and with its own for transformers, in questions a second."""

import functools
from typing import Any

from benchmarks import harness_tasks
from benchmarks.measuring import Bench, report, timed
from benchmarks.models import load

QUESTIONS = 48


def tasks(bench: Bench) -> None:
    from lm_eval.models.huggingface import HFLM

    from jaxllama.evaluation.harness import HarnessModel

    paths = harness_tasks.write(bench.scratch, QUESTIONS)
    peer = HFLM(bench.model, dtype="bfloat16", device="cpu", batch_size=8)
    with load(bench) as llm:
        ours = HarnessModel(llm)

        def rate(model: Any, kind: str) -> float:
            # A new array for a weight drops the prompts that an earlier run left in the cache.
            llm.model.norm.weight[...] += 0
            return QUESTIONS / timed(lambda: harness_tasks.answers(model, [paths[kind]]))

        for kind in ("choice", "generation"):
            rates = bench.take_turns(
                {
                    "ours": functools.partial(rate, ours, kind),
                    "peer": functools.partial(rate, peer, kind),
                }
            )
            measure = f"Harness, {kind}, questions/s"
            report(measure, rates["ours"], "transformers", rates["peer"])

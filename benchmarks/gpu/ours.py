"""Times a model with random weights: each precision on one device, then bfloat16 on several."""

import sys
import traceback

import jax

from benchmarks.gpu import jax_device
from benchmarks.gpu.job import Job
from benchmarks.gpu.timing import TimedModel, measure_limits
from jaxllama.checkpoint import read_config


def run(job: Job) -> None:
    jax_device.announce(job)
    read_config(job.model)  # so that a wrong name is reported once
    limits = measure_limits(job)
    counts = [2**n for n in range(1, jax.local_device_count().bit_length())]
    cases = [(1, weights) for weights in ("bfloat16", "int8", "int4")]
    cases += [(count, "bfloat16") for count in counts]
    failed = []
    for devices, weights in cases:
        try:
            _time(TimedModel(job, limits, weights, devices))
        except ModuleNotFoundError:
            raise
        except Exception:  # the other cases may still work, and time on a GPU is scarce
            traceback.print_exc()
            failed.append(f"{weights} on {devices} device(s)")
    if failed:
        sys.exit(f"Could not time {', '.join(failed)}.")


def _time(model: TimedModel) -> None:
    with model.llm:
        model.time_prefill()
        for decode in model.decodes:
            model.time_decode(decode)

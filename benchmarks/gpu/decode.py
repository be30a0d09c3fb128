"""The headline: bfloat16 decode on one device, greedy and top-p, and the profile of one step."""

import sys
from pathlib import Path

from benchmarks.gpu import jax_device, step_profile
from benchmarks.gpu.job import Decode, Job
from benchmarks.gpu.timing import TimedModel, measure_limits

TOP_P = 0.95


def run(job: Job) -> None:
    jax_device.announce(job)
    print(f"{job.model} with random weights, {job.tokens} tokens in each row")
    model = TimedModel(job, measure_limits(job), "bfloat16")
    decodes = [
        Decode((min(job.contexts),) * size, top_p)
        for size in sorted(job.batch_sizes)
        for top_p in (None, TOP_P)
    ]
    with model.llm:
        for decode in decodes:
            model.time_decode(decode)
        if not (fitting := [decode for decode in decodes if model.fits(decode)]):
            sys.exit("No batch fits this device. Lower --batch_sizes or --contexts.")
        largest, trace = fitting[-1], Path(job.output).with_suffix(".xplane.pb")
        prompts = model.cached_prompts(largest)
        profile = step_profile.take(model.llm, prompts, largest.sampling, trace)
    entry = {"work": str(largest), "trace": trace.name} | profile
    job.results.add("profiles", entry, f"One step of {largest} {step_profile.describe(profile)}")

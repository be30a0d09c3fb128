"""Says what JAX runs on. It falls back on the CPU with no more than a warning."""

import sys

import jax

from benchmarks.gpu.job import Job


def announce(job: Job) -> None:
    device, count = jax.local_devices()[0], jax.local_device_count()
    if device.platform != "gpu" and not job.on_cpu:
        sys.exit("JAX sees no GPU. Check nvidia-smi, and that JAX's CUDA plugin is installed.")
    if "devices" not in job.results.read():
        entry = {"kind": device.device_kind, "count": count, "jax": jax.__version__}
        job.results.add("devices", entry, f"jax {jax.__version__} on {count} × {entry['kind']}")

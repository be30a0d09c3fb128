"""jaxllama beside llama.cpp, its forks and transformers, on the CPU. Prints a Markdown table.

python -m benchmarks.peers                # every part
python -m benchmarks.peers int4 lookup    # some
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    batches,
    compiling,
    constraints,
    finetuning,
    harness,
    hooks,
    host,
    one_row,
    processes,
    release,
    reproducible,
    sharing,
    speculation,
    speed,
    windows,
)
from benchmarks.llama_bench_peer import Measure, Program
from benchmarks.measuring import HEADING, Bench
from benchmarks.models import PEER_KINDS
from jaxllama.ops.cpu import thread_count

PARTS: dict[str, Callable[[Bench], None]] = {
    **{
        kind: functools.partial(speed.against_peers, kind=kind, peer_kind=peer_kind)
        for kind, peer_kind in PEER_KINDS.items()
    },
    "q4_k_m": functools.partial(speed.against_peers, kind="int4", peer_kind="Q4_K_M"),
    "context": one_row.long_context,
    "cache": one_row.int8_cache,
    "window": windows.decoding,
    "1b": one_row.larger_shape,
    "settings": one_row.settings,
    "start": processes.start_up,
    "compile": compiling.by_depth,
    "memory": processes.loaded_memory,
    "rounding": processes.rounding,
    "busy": processes.beside_busy_processes,
    "batch": batches.steady,
    "ragged": batches.ragged,
    "prefix": batches.shared_prefix,
    "threads": sharing.threads,
    "gap": sharing.longest_gap,
    "many": processes.many_prompts,
    "host": host.steps,
    "lookup": speculation.lookup,
    "harness": harness.tasks,
    "sweep": hooks.sweep,
    "activations": hooks.activations,
    "gradients": hooks.gradients,
    "hooked": hooks.decoding,
    "reproducible": reproducible.cost,
    "schema": constraints.decoding,
    "adapter": finetuning.decoding,
    "training": finetuning.training,
    "full_training": finetuning.full_training,
    "full_autocast": finetuning.full_autocast,
    "full_memory": finetuning.full_memory,
    "release": release.compare,
}


def _measures(text: str) -> list[Measure]:
    if unknown := set(text.split(",")) - speed.MEASURES.keys():
        known = ", ".join(speed.MEASURES)
        raise argparse.ArgumentTypeError(f"there is no measure {min(unknown)!r}. Use {known}.")
    return [measure for name, measure in speed.MEASURES.items() if name in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=5, help="the number of rounds")
    parser.add_argument(
        "--release_python", help="has an earlier jaxllama, for `release` and `host`"
    )
    parser.add_argument("--gguf_dir", type=Path, help="keeps the peers' files for later runs")
    group = parser.add_argument_group("the parts bfloat16, int8, int4 and q4_k_m")
    group.add_argument(
        "--measures", type=_measures, default=",".join(speed.MEASURES), help="some of %(default)s"
    )
    for flag, use in (("llama_bench", "one row"), ("llama_batched_bench", "batches")):
        group.add_argument(
            f"--{flag}",
            type=Program.parse,
            action="append",
            default=[],
            metavar="NAME=COMMAND",
            help=f"a further peer's program for {use}; may be repeated",
        )
    group.add_argument("--no_llama_cpp", action="store_true", help="times only the further peers")
    arguments = parser.parse_args()
    for measure in arguments.measures if arguments.no_llama_cpp else ():
        flag = "llama_batched_bench" if measure.rows > 1 else "llama_bench"
        if not getattr(arguments, flag):
            parser.error(f"'{measure}' has no peer. Give --{flag}, or drop --no_llama_cpp.")
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"There is no part {min(unknown)}. Use {', '.join(PARTS)}.")
    print(HEADING)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            arguments.model,
            thread_count(),
            arguments.repeats,
            Path(scratch),
            arguments.release_python,
            arguments.gguf_dir,
            measures=arguments.measures,
            with_llama_cpp=not arguments.no_llama_cpp,
            llama_benches=arguments.llama_bench,
            llama_batched_benches=arguments.llama_batched_bench,
        )
        for name in arguments.parts or PARTS:
            PARTS[name](bench)


if __name__ == "__main__":
    main()

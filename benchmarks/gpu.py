"""`make gpu-bench`: decode with random weights, beside compiled transformers. Downloads nothing.

The peer runs first, in a process of its own: JAX keeps the memory that it reserves, and the two
libraries' CUDA packages install files of the same names.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

import jaxllama
from jaxllama.checkpoint import read_config
from jaxllama.cli.bench import SHORT_PROMPT, bytes_per_token, decode_rate, random_prompts
from jaxllama.ops.bandwidth import read_bandwidth

BANDWIDTH_TARGET = 0.8
PEER_TARGET = 1.0
Row = dict[str, Any]


def median_rate(run: Callable[..., float], repeats: int, *arguments: Any, **options: Any) -> float:
    """The first two runs compile and, for the peer, record its CUDA graphs."""
    return statistics.median([run(*arguments, **options) for _ in range(repeats + 2)][2:])


def peer_rates(args: argparse.Namespace) -> dict[str, Any]:
    import torch
    import transformers

    config, on_gpu = read_config(args.model), torch.cuda.is_available()
    shape = transformers.LlamaConfig(
        vocab_size=config.vocab_size, hidden_size=config.dim, intermediate_size=config.ffn_dim,
        num_hidden_layers=config.n_layers, num_attention_heads=config.n_heads,
        num_key_value_heads=config.n_kv_heads, head_dim=config.head_dim,
        tie_word_embeddings=config.tied,
    )  # fmt: skip
    with torch.device("cuda" if on_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).eval()
    compiling = transformers.CompileConfig(fullgraph=True, mode="reduce-overhead")
    if not on_gpu:  # where this only tests the script: it traces, but builds no kernels
        compiling = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
        compiling._compile_all_devices = True

    def rate(rows: int) -> float:
        ids = torch.tensor(random_prompts(config.vocab_size, rows, SHORT_PROMPT)).to(model.device)
        times: list[float] = []

        # Unlike a streamer, this makes the peer wait for its device only at the two ends.
        def clock(so_far: Any, scores: Any) -> Any:
            if so_far.shape[1] - SHORT_PROMPT in (0, args.tokens - 1):
                scores[0, 0].item()
                times.append(time.perf_counter())
            return scores

        model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=args.tokens,
            eos_token_id=None, pad_token_id=0, cache_implementation="static",
            compile_config=compiling, logits_processor=[clock],
        )  # fmt: skip
        first, last = times
        return rows * (args.tokens - 1) / (last - first)

    rates = [median_rate(rate, args.repeats, rows) for rows in args.batch_sizes]
    if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        sys.exit("transformers compiled nothing, so it is no fair peer.")
    return {"on_gpu": on_gpu, "rates": rates}


def our_rates(args: argparse.Namespace, peer: list[float]) -> Iterator[Row]:
    on_one = [(1, quantize, args.batch_sizes) for quantize in (None, "int8", "int4")]
    counts = [2**n for n in range(1, jax.local_device_count().bit_length())]
    bandwidth = 0.0
    for devices, quantize, batch_sizes in on_one + [(count, None, [1]) for count in counts]:
        with jaxllama.load(
            args.model, random_weights=True, mesh=f"tensor={devices}", dtype="bfloat16",
            quantize=quantize, max_batch_size=max(batch_sizes),
            max_seq_len=SHORT_PROMPT + args.tokens + 1,
        ) as llm:  # fmt: skip
            bandwidth = bandwidth or read_bandwidth(llm.mesh)
            for i, rows in enumerate(batch_sizes):
                shape = (rows, SHORT_PROMPT, args.tokens)
                rate = median_rate(decode_rate, args.repeats, llm, *shape, temperature=0)
                yield {
                    "devices": devices,
                    "weights": quantize or "bfloat16",
                    "batch_size": rows,
                    "tokens_per_s": rate,
                    "bandwidth_share": rate / rows * bytes_per_token(llm) / bandwidth,
                    "times_peer": rate / peer[i] if devices == 1 else None,
                }


def verdicts(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        if row["devices"] == 1 and row["weights"] == "bfloat16":
            targets = [("times the peer", row["times_peer"], PEER_TARGET)]
            if row["batch_size"] == 1:
                targets.append(("of the bandwidth", row["bandwidth_share"], BANDWIDTH_TARGET))
            for name, found, least in targets:
                yield (
                    f"{'Met' if found >= least else 'MISSED'}: bfloat16 at batch "
                    f"{row['batch_size']} reaches {found:.2f} {name} (target {least})"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama3-8b", help="only its config is read")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--tokens", type=int, default=128, help="decoded in each row")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer_python", default=sys.executable, help="has torch and transformers")
    parser.add_argument("--as_peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(*args.batch_sizes, args.repeats) < 1 or args.tokens < 8:
        parser.error("--batch_sizes and --repeats must be at least 1, and --tokens at least 8")
    if args.as_peer:
        print(json.dumps(peer_rates(args)))
        return

    began = time.perf_counter()
    command = [args.peer_python, "-m", "benchmarks.gpu", *sys.argv[1:], "--as_peer"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    peer, device = json.loads(output.splitlines()[-1]), jax.local_devices()[0]
    if peer["on_gpu"] != (device.platform == "gpu"):
        sys.exit("Only one of JAX and torch sees the GPU. Install the CUDA build of the other.")

    print(f"{args.model} with random weights on {device.device_kind}, {args.tokens} greedy tokens")
    for rows, rate in zip(args.batch_sizes, peer["rates"], strict=True):
        print(f"transformers, compiled, with a static cache, at batch {rows}: {rate:.1f} tokens/s")
    print("\n| Devices | Weights | Batch | Tokens/s | Of measured bandwidth | Times the peer |")
    print("|---|---|---|---|---|---|")
    found = []
    for row in our_rates(args, peer["rates"]):
        found.append(row)
        ratio = f"{row['times_peer']:.2f}" if row["times_peer"] else ""
        print(
            f"| {row['devices']} | {row['weights']} | {row['batch_size']} "
            f"| {row['tokens_per_s']:.1f} | {row['bandwidth_share']:.0%} | {ratio} |",
            flush=True,
        )
    print("", *verdicts(found), f"Took {time.perf_counter() - began:.0f} s.", sep="\n")


if __name__ == "__main__":
    main()

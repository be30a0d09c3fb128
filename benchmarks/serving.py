"""The server: streaming clients against one `generate`, and many clients that leave midway.

Run it as `python -m benchmarks.serving`.
"""

import argparse
import asyncio
import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import jaxllama
from benchmarks.measuring import ROOT, Bench, report, timed
from benchmarks.server_process import ServerProcess, serving
from jaxllama.ops.cpu import thread_count

TINY = ROOT / "tests" / "data" / "reference" / "meta-llama2"
PROMPT = 16
TOKENS = {8: 64, 64: 24}  # for each of this many clients
CONTEXT = 1024
AT_ONCE = 32
_GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}


async def stream(port: int, body: dict[str, Any], leave: bool = False) -> bool:
    """Says whether the reply was whole. OpenAI's client would take time from the server's cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    head = "Host: localhost\r\nConnection: close\r\nContent-Type: application/json"
    head = f"POST /v1/completions HTTP/1.1\r\n{head}\r\nContent-Length: {len(data)}"
    with contextlib.closing(writer):
        writer.write(f"{head}\r\n\r\n{data}".encode())
        received = await (reader.readuntil(b"data: ") if leave else reader.read())
    return f'"completion_tokens": {body["max_tokens"]},'.encode() in received


def throughput(bench: Bench) -> None:
    settings: dict[str, Any] = {"mesh": "tensor=1", "dtype": "bfloat16", "max_seq_len": CONTEXT}
    flags = [f"--{name}={value}" for name, value in {"model": bench.model, **settings}.items()]
    with (
        serving(flags, bench.scratch / "throughput.log") as server,
        jaxllama.load(bench.model, **settings) as llm,
    ):
        port = server.port
        llm.generate([[0]] * 8, max_gen_len=2)
        for clients in TOKENS:
            _compare(bench, llm, port, clients)


def _compare(bench: Bench, llm: jaxllama.LLM, port: int, clients: int) -> None:
    tokens = TOKENS[clients]
    # Both get the same prompts, and new ones in each round, which their caches do not hold.
    draws = {name: np.random.default_rng(clients) for name in ("server", "list")}

    def prompts(name: str) -> list[list[int]]:
        return draws[name].integers(llm.config.vocab_size, size=(clients, PROMPT)).tolist()

    async def ask() -> None:
        bodies = [{"prompt": ids, "max_tokens": tokens, **_GREEDY} for ids in prompts("server")]
        if not all(await asyncio.gather(*(stream(port, body) for body in bodies))):
            raise RuntimeError("The server failed a request, so its speed means nothing.")

    def generate() -> None:
        llm.generate(prompts("list"), max_gen_len=tokens, **_GREEDY)

    contenders = {
        "server": lambda: clients * tokens / timed(lambda: asyncio.run(ask())),
        "list": lambda: clients * tokens / timed(generate),
    }
    rates = bench.take_turns(contenders, warm_up=False)
    report(f"{clients} streaming clients", rates["server"], "one generate", rates["list"])


def endurance(requests: int, scratch: Path) -> None:
    flags = [f"--model={TINY}", "--mesh=tensor=1", f"--max_seq_len={CONTEXT}"]
    with serving(flags, scratch / "endurance.log") as server:
        failures, megabytes = 0, []
        for numbers in np.array_split(np.arange(requests), 4):
            failures += asyncio.run(_failures(server.port, numbers.tolist()))
            leaked = _pages_left(server)
            megabytes.append(f"{server.metric('process_resident_memory_bytes') / 1e6:.0f}")
        left = server.metric("jaxllama_requests_total", status="499")
    print(
        f"\n{requests:,} requests, of which {left:.0f} left midway: {failures} of the rest failed, "
        f"and {leaked:.0f} pages leaked. MB after each quarter: {', '.join(megabytes)}."
    )


async def _failures(port: int, numbers: list[int]) -> int:
    places = asyncio.Semaphore(AT_ONCE)

    async def fails(number: int) -> bool:
        random, leaves = np.random.default_rng(number), number % 3 == 0
        prompt = random.integers(3, 500, random.integers(1, 100)).tolist()
        body = {"prompt": prompt, "max_tokens": 900 if leaves else 24, **_GREEDY}
        async with places:
            try:
                return not await stream(port, body, leaves) and not leaves
            except (OSError, asyncio.IncompleteReadError):
                return True

    return sum(await asyncio.gather(*map(fails, numbers)))


def _pages_left(server: ServerProcess) -> float:
    with contextlib.suppress(TimeoutError):
        server.wait_for(lambda: server.metric("jaxllama_cache_pages_held") == 0, patience_s=2)
    return server.metric("jaxllama_cache_pages_held")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--requests", type=int, default=2000, help="to the tiny model")
    parser.add_argument("--only", choices=["throughput", "endurance"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "endurance":
            print("| Measure | Tokens/s | Against | Its figure | Ratio | Range |")
            print("|---" * 6 + "|")
            throughput(Bench(arguments.model, thread_count(), arguments.repeats, Path(scratch)))
        if arguments.only != "throughput":
            endurance(arguments.requests, Path(scratch))


if __name__ == "__main__":
    main()

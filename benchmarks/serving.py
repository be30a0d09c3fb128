"""The server: each route's streams against one `generate`, and many clients that leave midway.

Run it as `python -m benchmarks.serving`.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import re
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jaxllama
from benchmarks.measuring import ROOT, Bench, report
from benchmarks.server_process import ServerProcess, serving
from jaxllama.ops.cpu import thread_count

TINY = ROOT / "tests" / "data" / "reference" / "meta-llama2"
ROUTES = ("completions", "chat/completions", "responses", "messages")
TOKENS = {8: 48, 64: 16}  # for each of this many clients
CONTEXT = 1024
AT_ONCE = 32
_GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
_WITH_USAGE = {"stream_options": {"include_usage": True}}
_COUNTS = (
    rb'"(?:prompt|input)_tokens": ?(\d+)',
    rb'"(?:cached|cache_read_input)_tokens": ?(\d+)',
    rb'"(?:completion|output)_tokens": ?(\d+)',
)

Chat = list[dict[str, str]]
Usage = tuple[int, ...]  # the prompt's tokens, those of them that were cached, and the reply's


async def stream(
    port: int, route: str, body: dict[str, Any], key: str = "none", leave: bool = False
) -> bytes:
    """What the server sent. The real clients would take time from the server's cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body | _GREEDY | {"stream": True})
    head = (
        f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Authorization: Bearer {key}\r\nContent-Type: application/json\r\n"
    )
    with contextlib.closing(writer):
        writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        return await (reader.readuntil(b"data: ") if leave else reader.read())


def _usage(received: bytes) -> Usage:
    """The last counts in a stream of any route."""
    return tuple(int([0, *re.findall(pattern, received)][-1]) for pattern in _COUNTS)


def _body(route: str, chat: Chat, ids: list[int], tokens: int) -> dict[str, Any]:
    system, user = chat
    bodies: dict[str, dict[str, Any]] = {
        "completions": {"prompt": ids, "max_tokens": tokens, **_WITH_USAGE},
        "chat/completions": {"messages": chat, "max_tokens": tokens, **_WITH_USAGE},
        "responses": {"input": chat, "max_output_tokens": tokens},
        "messages": {"system": system["content"], "messages": [user], "max_tokens": tokens},
    }
    return bodies[route]


def throughput(bench: Bench, routes: list[str], counts: list[int]) -> None:
    settings: dict[str, Any] = {"mesh": "tensor=1", "dtype": "bfloat16", "max_seq_len": CONTEXT}
    flags = [f"--{name}={value}" for name, value in {"model": bench.model, **settings}.items()]
    with (
        serving(flags, bench.scratch / "throughput.log") as server,
        jaxllama.load(bench.model, **settings) as llm,
    ):
        port = server.port
        llm.generate([[0]] * llm.max_batch_size, max_gen_len=2)
        bench.take_turns(_contenders(llm, port, routes, clients=1, tokens=2), warm_up=False)
        for clients in counts:
            contenders = _contenders(llm, port, routes, clients, TOKENS[clients])
            rates = bench.take_turns(contenders, warm_up=False)
            for route in routes:
                measure = f"{clients} streaming clients on /v1/{route}"
                report(measure, rates[route], "one generate", rates["generate"])


def _contenders(
    llm: jaxllama.LLM, port: int, routes: list[str], clients: int, tokens: int
) -> dict[str, Callable[[], float]]:
    """Each gives its tokens/s for the same prompts.

    Every run has a key or salt of its own, so that it finds nothing of the others' in the cache.
    """
    chats = [
        [{"role": "system", "content": str(number)}, {"role": "user", "content": "Count"}]
        for number in range(clients)
    ]
    prompts = [{"messages": chat} for chat in chats]
    rows = [llm.tokenize(prompt) for prompt in prompts]

    def ask(route: str) -> list[Usage]:
        bodies = [_body(route, *pair, tokens) for pair in zip(chats, rows, strict=True)]

        async def together(key: str) -> list[bytes]:
            return await asyncio.gather(*(stream(port, route, body, key) for body in bodies))

        return list(map(_usage, asyncio.run(together(uuid.uuid4().hex))))

    def generate() -> list[Usage]:
        done = llm.generate(prompts, max_gen_len=tokens, cache_salt=uuid.uuid4().hex, **_GREEDY)
        return [(len(x.prompt_tokens), x.timing.cached_tokens, len(x.tokens)) for x in done]

    def rate(name: str) -> float:
        began = time.perf_counter()
        usages = generate() if name == "generate" else ask(name)
        seconds = time.perf_counter() - began
        for usage, ids in zip(usages, rows, strict=True):
            if usage != (wanted := (len(ids), 0, tokens)):
                raise RuntimeError(
                    f"{name} counts {usage} prompt, cached and generated tokens in place of "
                    f"{wanted}, so its speed cannot be compared."
                )
        return clients * tokens / seconds

    half = len(routes) // 2  # the machine's speed drifts, so no route runs long after `generate`
    names = [*routes[:half], "generate", *routes[half:]]
    return {name: functools.partial(rate, name) for name in names}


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
        body = {"prompt": prompt, "max_tokens": 900 if leaves else 24, **_WITH_USAGE}
        async with places:
            try:
                received = await stream(port, "completions", body, leave=leaves)
            except (OSError, asyncio.IncompleteReadError):
                return True
        return not leaves and _usage(received)[-1] != body["max_tokens"]

    return sum(await asyncio.gather(*map(fails, numbers)))


def _pages_left(server: ServerProcess) -> float:
    with contextlib.suppress(TimeoutError):
        server.wait_for(lambda: server.metric("jaxllama_cache_pages_held") == 0, patience_s=2)
    return server.metric("jaxllama_cache_pages_held")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--clients", nargs="+", type=int, choices=TOKENS, default=list(TOKENS))
    parser.add_argument("--requests", type=int, default=2000, help="to the tiny model")
    parser.add_argument("--only", choices=["throughput", "endurance"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "endurance":
            print("| Measure | Tokens/s | Against | Its figure | Ratio | Range |")
            print("|---" * 6 + "|")
            bench = Bench(arguments.model, thread_count(), arguments.repeats, Path(scratch))
            throughput(bench, arguments.routes, arguments.clients)
        if arguments.only != "throughput":
            endurance(arguments.requests, Path(scratch))


if __name__ == "__main__":
    main()

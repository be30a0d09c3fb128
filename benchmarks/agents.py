"""Agents in tool loops, all at once: how much of each prompt's earlier turns the cache holds.

Run it as `python -m benchmarks.agents`. The server has its default settings. The calls are forced,
as pydantic-ai and smolagents force them, and each reply goes back as the client got it.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import openai
from openai.types import CompletionUsage

from benchmarks.server_process import serving

PRODUCTS = ["kettle", "bicycle", "lamp", "tent", "guitar", "printer", "blanket", "camera"]
CITIES = ["Bergen", "Lima", "Osaka", "Accra", "Perth", "Quebec", "Porto", "Delhi"]
STATES = ["packed", "in transit", "held at customs", "out for delivery", "returned"]
_PATIENCE_S = 3600
# Free text, which the model may spell with other tokens than the tokenizer would.
_QUERY = {"type": "string", "maxLength": 24}
TOOL: Any = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Finds orders.",
        "parameters": {
            "type": "object",
            "properties": {"query": _QUERY},
            "required": ["query"],
            "additionalProperties": False,
        },
        "strict": True,
    },
}


def _order(draws: random.Random) -> dict[str, Any]:
    return {
        "id": draws.randrange(1000, 10_000),
        "product": draws.choice(PRODUCTS),
        "status": draws.choice(STATES),
        "depot": draws.choice(CITIES),
        "days_late": draws.randrange(10),
    }


async def agent(
    client: openai.AsyncOpenAI, model: str, number: int, sizes: argparse.Namespace
) -> list[CompletionUsage]:
    """Each turn's usage."""
    draws, usages = random.Random(number), []
    task = f"Customer {number} in {draws.choice(CITIES)} has no {draws.choice(PRODUCTS)} yet. Why?"
    rules = [f"Rule {i}: name the depot in {CITIES[i % 8]} in full." for i in range(sizes.rules)]
    messages: list[Any] = [{"role": "system", "content": " ".join(rules)}] if rules else []
    messages.append({"role": "user", "content": task})
    for _ in range(sizes.turns):
        reply = await client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[TOOL],
            tool_choice="required",
            parallel_tool_calls=False,
            seed=number,
        )
        message = reply.choices[0].message
        if not message.tool_calls or not reply.usage:
            raise RuntimeError(f"Agent {number} got no call or no usage: {reply}")
        result = json.dumps([_order(draws) for _ in range(sizes.records)])
        messages += [
            message,
            {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result},
        ]
        usages.append(reply.usage)
    return usages


def _cached(usage: CompletionUsage) -> int:
    details = usage.prompt_tokens_details
    return (details and details.cached_tokens) or 0


def report(loops: list[list[CompletionUsage]], seconds: float) -> None:
    pairs = [pair for loop in loops for pair in itertools.pairwise(loop)]
    first, last = (statistics.mean(loop[i].prompt_tokens for loop in loops) for i in (0, -1))
    reply = statistics.mean(before.completion_tokens for before, _ in pairs)
    result = statistics.mean(after.prompt_tokens - before.total_tokens for before, after in pairs)
    print(
        f"{len(loops)} agents took {len(loops[0])} turns each in {seconds:.0f} s. On average, "
        f"prompts grew from {first:.0f} to {last:.0f} tokens, a reply had {reply:.0f}, and a "
        f"tool's result added {result:.0f}.\n"
    )
    print(f"| From the cache, in {len(pairs)} later prompts | Overall | Worst prompt | Most lost |")
    print("|---" * 4 + "|")
    earlier = {
        "The previous prompt and its reply": [before.total_tokens for before, _ in pairs],
        "The previous prompt alone": [before.prompt_tokens for before, _ in pairs],
    }
    for name, sizes in earlier.items():
        found = [(min(_cached(after), n), n) for (_, after), n in zip(pairs, sizes, strict=True)]
        overall = sum(cached for cached, _ in found) / sum(sizes)
        worst, size = min(found, key=lambda pair: pair[0] / pair[1])
        lost = max(n - cached for cached, n in found)
        print(f"| {name} | {overall:.1%} | {worst / size:.1%} of {size} tokens | {lost} tokens |")


async def _run(url: str, sizes: argparse.Namespace) -> None:
    settings: dict[str, Any] = {"api_key": "none", "timeout": _PATIENCE_S, "max_retries": 0}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", **settings) as client:
        model, began = (await client.models.list()).data[0].id, time.perf_counter()
        loops = [agent(client, model, number, sizes) for number in range(sizes.agents)]
        report(await asyncio.gather(*loops), time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--agents", type=int, default=32)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--records", type=int, default=1, help="in each result of the tool")
    parser.add_argument("--rules", type=int, default=0, help="sentences in a system message")
    arguments = parser.parse_args()
    if arguments.turns < 2 or arguments.agents < 1:
        parser.error("Give at least one agent and two turns.")
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving([f"--model={arguments.model}"], Path(scratch, "log")) as server,
    ):
        asyncio.run(_run(server.url, arguments))


if __name__ == "__main__":
    main()

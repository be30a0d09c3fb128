"""Runs OpenAI's usual tool loop on real models, with thinking on and off.

    python -m benchmarks.tool_loop [MODEL ...]

The question needs two calls, the second with the result of the first. The models take gigabytes, so
this is no test. It exits with status 1 unless every loop ends in the right answer.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import openai

from benchmarks.server_process import serving

# With the variable by which each one's template turns thinking on.
MODELS = {
    "HuggingFaceTB/SmolLM3-3B": "enable_thinking",
    "ibm-granite/granite-3.3-2b-instruct": "thinking",
}
QUESTION = "What is the status of Ada's latest order?"
ORDER, PLACE = "A-4711", "Bergen"  # which no model can guess
MOST_TURNS = 6
_PATIENCE_S = 3600


def _tool(name: str, description: str, argument: str) -> Any:
    properties = {argument: {"type": "string", "description": f"The {argument}."}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("get_order_id", "Gives the id of a customer's latest order.", "customer"),
    _tool("get_order_status", "Gives the status of an order.", "order_id"),
]


def _result(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    if (name, arguments) == ("get_order_id", {"customer": "Ada"}):
        return {"order_id": ORDER}
    if (name, arguments) == ("get_order_status", {"order_id": ORDER}):
        return {"status": f"waiting at the depot in {PLACE}"}
    return {"error": f"{name} has no result for {json.dumps(arguments)}."}


def ends_in_the_answer(client: openai.OpenAI, model: str, template_args: dict[str, bool]) -> bool:
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    for turn in range(1, MOST_TURNS + 1):
        reply = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=TOOLS,
            parallel_tool_calls=False,  # or Granite makes both at once, with a made-up id
            temperature=0,
            max_tokens=1536,
            extra_body={"chat_template_kwargs": template_args},
        )
        message = reply.choices[0].message
        calls: list[Any] = message.tool_calls or []
        reasoning = getattr(message, "reasoning", "")
        made = [f"{call.function.name}({call.function.arguments})" for call in calls]
        print(f"  {turn}: {len(reasoning)} characters of reasoning, {message.content!r}", *made)
        if not calls:
            text = message.content or ""
            return PLACE in text and not set("<{") & set(text)  # in words, with no markup
        messages.append(message)
        for call in calls:
            result = _result(call.function.name, json.loads(call.function.arguments))
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)}
            )
    return False


def main(models: list[str]) -> int:
    failures = 0
    for model in models or MODELS:
        flags = [f"--model={model}", "--quantize=int4", "--max_seq_len=8192", "--max_batch_size=1"]
        with tempfile.TemporaryDirectory() as folder, serving(flags, Path(folder, "log")) as server:
            server.wait_for(lambda: "Serving" in server.log.read_text(), _PATIENCE_S)
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=_PATIENCE_S)
            name = client.models.list().data[0].id
            for thinks in (False, True):
                template_args = {MODELS[model]: thinks} if model in MODELS else {}
                print(model, template_args, flush=True)
                is_right = ends_in_the_answer(client, name, template_args)
                print("  It answered." if is_right else "  It did NOT answer.", flush=True)
                failures += not is_right
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

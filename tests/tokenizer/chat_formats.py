"""Each published template, with a small tokenizer, and its model's way of writing a reply."""

import functools
import itertools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from tokenizer_samples import published_template, write_json, write_small

from jaxllama.tokenizer import load_tokenizer


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def objects(calls, key="arguments"):
    return [dumps({"name": call.name, key: call.arguments}) for call in calls]


def hermes(calls):
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects(calls))


def coder(calls):
    def parameter(key, value):
        written = dumps(value) if isinstance(value, list | dict) else value
        return f"<parameter={key}>\n{written}\n</parameter>\n"

    return "\n".join(
        f"<tool_call>\n<function={call.name}>\n"
        + "".join(parameter(*each) for each in call.arguments.items())
        + "</function>\n</tool_call>"
        for call in calls
    )


def llama(calls):
    return "<|python_tag|>" + "; ".join(objects(calls, "parameters"))


def pythonic(calls):
    def arguments(call):
        return ", ".join(f"{key}={dumps(value)}" for key, value in call.arguments.items())

    return f"<|python_tag|>[{', '.join(f'{call.name}({arguments(call)})' for call in calls)}]"


def listed(opening):
    return lambda calls: f"{opening}[{', '.join(objects(calls))}]"


def devstral(calls):
    return "".join(f"[TOOL_CALLS]{call.name}[ARGS]{dumps(call.arguments)}" for call in calls)


def deepseek(calls):
    each = [
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{call.name}\n```json\n{dumps(call.arguments)}\n```"
        "<｜tool▁call▁end｜>"
        for call in calls
    ]
    return "<｜tool▁calls▁begin｜>" + "\n".join(each) + "<｜tool▁calls▁end｜>"


class Family(NamedTuple):
    write_calls: object
    special: str  # the spellings of its special tokens, with the one that ends a turn first
    added: str = ""
    reply: str = ""  # with its reasoning
    shows_tools: bool = True


CHATML, THINK = "<|im_end|> <|im_start|>", "<think>\n{}\n</think>\n\n{}"
QWENS = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
LLAMAS = "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>"
MISTRALS = "</s> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS] [SYSTEM_PROMPT] [ARGS]"
DEEPSEEKS = (
    "<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> "
    "<｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>"
)
GRANITES = "<|end_of_text|> <|start_of_role|> <|end_of_role|> <|tool_call|>"
# By a part of the template's name.
FAMILIES = {
    "SmolLM3": Family(hermes, CHATML, QWENS, THINK, shows_tools=False),
    "Hermes": Family(hermes, CHATML),
    "Qwen2.5": Family(hermes, CHATML, QWENS),
    "Qwen3-0.6B": Family(hermes, CHATML, QWENS, THINK),
    "Qwen3-Coder": Family(coder, CHATML, QWENS),
    "DeepSeek": Family(deepseek, "<｜end▁of▁sentence｜>", DEEPSEEKS, "{}\n</think>\n\n{}", False),
    "granite": Family(
        listed("<|tool_call|>"), GRANITES, reply="<think>{}</think><response>{}</response>"
    ),
    "3.1-8B-I": Family(llama, LLAMAS),
    "3.2-3B": Family(pythonic, LLAMAS),
    "Ministral": Family(devstral, f"{MISTRALS} [THINK] [/THINK]", reply="[THINK]{}[/THINK]{}"),
    "Nemo": Family(listed("[TOOL_CALLS]"), MISTRALS),
    "Devstral": Family(devstral, MISTRALS),
}
REASONERS = [name for name, family in FAMILIES.items() if family.reply]


def write_tokenizer(folder, name, licensed_data):
    family = FAMILIES[name]
    tokens = [(s, True) for s in family.special.split()] + [
        (s, False) for s in family.added.split()
    ]
    added = {500 + i: {"content": s, "special": special} for i, (s, special) in enumerate(tokens)}
    write_small("byte_level", folder)
    source = published_template(licensed_data, name).read_text("utf-8")
    config = {
        "added_tokens_decoder": added,
        "bos_token": "<|endoftext|>",
        "eos_token": tokens[0][0],
    }
    config["chat_template"] = source
    write_json(folder, tokenizer_config=config)
    return folder


@functools.cache
def tokenizer_of(name, licensed_data):
    with tempfile.TemporaryDirectory() as folder:
        return load_tokenizer(write_tokenizer(Path(folder), name, licensed_data))


def spelled(tokenizer, ids):
    spellings = {token: spelling for spelling, token in tokenizer.special_ids.items()}
    stream = tokenizer.stream([])
    return "".join(spellings.get(token) or stream.push(token) for token in ids)


def masked_runs(ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    return [[int(token) for token, _ in run] for is_learnt, run in runs if is_learnt]


def learnt(tokenizer, turns, **options):
    """Each reply that the loss covers, with its special tokens spelled out."""
    ids = tokenizer.encode_chat(turns, add_generation_prompt=False, **options)
    runs = masked_runs(ids, tokenizer.assistant_mask(turns, **options))
    return [spelled(tokenizer, run) for run in runs]

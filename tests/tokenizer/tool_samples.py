"""Tools, and small models that write calls in each style."""

import functools
import json
import tempfile
from pathlib import Path

from tokenizer_samples import write_json, write_small

from jaxllama.tokenizer import load_tokenizer
from jaxllama.tokenizer.vocabulary import MID_TEXT
from jaxllama.utils.text import any_of

FIRST_FREE_ID = {"sentencepiece": 512, "tiktoken": 521, "byte_level": 500, "byte_fallback": 266}
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds two numbers, née sums.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "minimum": 0, "maximum": 99, "description": "The first."},
                "b": {"enum": ["</tool_call>", "é"], "type": "string", "description": "Next."},
            },
            "required": ["a"],
        },
    },
}
NOW = {"type": "function", "function": {"name": "now"}}
TOOLS = [ADD, NOW]

_TURNS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{{ m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls }}<|end|>"
    "{% endfor %}{{ 'reply:' if add_generation_prompt }}"
)
# The kind of vocabulary, the template's tags, and whether they are special tokens, added or text.
STYLES = {
    "hermes": ("byte_level", ["<tool_call>", "</tool_call>"], False),
    "hermes_special": ("byte_fallback", ["<tool_call>", "</tool_call>"], True),
    "hermes_text": ("byte_level", ["<tool_call>", "</tool_call>"], None),
    "mistral": ("byte_fallback", ["[TOOL_CALLS]"], True),
    "granite": ("byte_level", ["<|tool_call|>"], True),
    "olmo3": ("byte_level", ["<function_calls>", "</function_calls>", "<functions>"], False),
    "llama3": ("tiktoken", [], None),
    "llama4": ("llama4_like", [], None),
    "plain": ("sentencepiece", [], None),
}


def with_template(folder, template, kind="byte_level", tags=(), special=True):
    first = FIRST_FREE_ID[kind]
    added = {first: {"content": "<|end|>", "special": True}}
    added |= {first + i: {"content": tag, "special": special} for i, tag in enumerate(tags, 1)}
    config = {"added_tokens_decoder": added, "chat_template": template}
    write_json(write_small(kind, folder), tokenizer_config=config)
    return load_tokenizer(folder)


@functools.cache
def styled(style):
    kind, tags, special = STYLES[style]
    with tempfile.TemporaryDirectory() as name:
        if not tags:
            return load_tokenizer(write_small(kind, Path(name)))
        template = "{# " + " ".join(tags) + " #}{{ tools | tojson if tools }}" + _TURNS
        return with_template(Path(name), template, kind, () if special is None else tags, special)


@functools.cache
def _ids_by_bytes(tokenizer):
    return {tokenizer.vocabulary.token_bytes(i, MID_TEXT): i for i in range(tokenizer.vocab_size)}


def reply_ids(tokenizer, text):
    """With the special tokens that the text spells, and byte by byte otherwise."""
    byte_ids = _ids_by_bytes(tokenizer)
    specials, ids, start = tokenizer.special_ids, [], 0
    for match in [*any_of(specials).finditer(text), None]:
        ids += [byte_ids[bytes([b])] for b in text[start : match and match.start()].encode()]
        if match:
            ids, start = [*ids, specials[match[0]]], match.end()
    return ids


def written(style, calls):
    key = "parameters" if style.startswith("llama") else "arguments"
    each = [json.dumps({"name": c.name, key: c.arguments}, ensure_ascii=False) for c in calls]
    if style.startswith("hermes"):
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in each)
    if style == "llama4":
        return f"<|python_start|>{'; '.join(each)}<|python_end|>"
    if style == "olmo3":  # as under a constraint
        return "".join(f"<function_calls>{call}</function_calls>" for call in each)
    if style in ("mistral", "granite"):
        return f"{STYLES[style][1][0]}[{', '.join(each)}]"
    return f"<|python_tag|>{'; '.join(each)}<|eom_id|>" if style == "llama3" else "\n".join(each)

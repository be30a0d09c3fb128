"""Checks conversations, and lays them out in Meta's two chat formats."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jaxllama.errors import PromptError

Message = Mapping[str, Any]
Encode = Callable[[str], list[int]]

ROLES = ("system", "user", "assistant")
_EXAMPLE = '{"role": "user", "content": "Hi"}'


def check_messages(messages: object) -> None:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise PromptError(f"messages must be a non-empty list, such as [{_EXAMPLE}].")
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise PromptError(f"messages[{i}] must be a mapping with a role, such as {_EXAMPLE}.")
        content = message.get("content")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise PromptError(
                f"messages[{i}] needs a string as its content, got {type(content).__name__}. "
                f"Write it like {_EXAMPLE}."
            )


def check_roles(messages: Sequence[Message], roles: Collection[str], first: int = 0) -> None:
    for i, message in enumerate(messages, first):
        if message["role"] not in roles:
            raise PromptError(
                f"messages[{i}] has the role {message['role']!r}, which this model's chat format "
                f"lacks. Use one of: {', '.join(roles)}."
            )


def _refuse_tool_calls(messages: Sequence[Message]) -> None:
    for i, message in enumerate(messages):
        if message.get("tool_calls"):
            raise PromptError(
                f"messages[{i}] has tool_calls, which Meta's chat formats do not lay out. "
                "Write the call in its content."
            )


def encode_llama2(messages: Sequence[Message], encode: Encode, bos: int, eos: int) -> list[int]:
    check_roles(messages, ROLES)
    _refuse_tool_calls(messages)
    first = int(messages[0]["role"] == "system")
    roles = [message["role"] for message in messages[first:]]
    if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
        raise PromptError(
            "Llama 2's chat format takes an optional system message, then user and assistant in "
            f"turn, ending with user. Got: {', '.join(m['role'] for m in messages)}."
        )
    texts = [message["content"] for message in messages[first:]]
    if first:
        texts[0] = f"<<SYS>>\n{messages[0]['content']}\n<</SYS>>\n\n{texts[0]}"
    *past, question = (text.strip() for text in texts)
    ids: list[int] = []
    for user, answer in zip(past[::2], past[1::2], strict=True):
        ids += [bos, *encode(f"[INST] {user} [/INST] {answer} "), eos]
    return [*ids, bos, *encode(f"[INST] {question} [/INST]")]


def encode_llama3(
    messages: Sequence[Message], encode: Encode, controls: Mapping[str, int]
) -> list[int]:
    check_roles(messages, (*ROLES, "ipython"))
    _refuse_tool_calls(messages)

    def header(role: str) -> list[int]:
        start, end = controls["<|start_header_id|>"], controls["<|end_header_id|>"]
        return [start, *encode(role), end, *encode("\n\n")]

    ids = [controls["<|begin_of_text|>"]]
    for message in messages:
        ids += [*header(message["role"]), *encode(message["content"].strip())]
        ids.append(controls["<|eot_id|>"])
    return ids + header("assistant")


# The same two formats for transformers, which knows chat formats only as templates.
TEMPLATES = {
    "llama2": r"""
{%- set has_system = messages[0].role == 'system' %}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if message.role != loop.cycle('user', 'assistant') %}
        {{- raise_exception('After the system message, user and assistant must take turns.') }}
    {%- elif message.role == 'assistant' %}
        {{- ' ' ~ message.content | trim ~ ' ' ~ eos_token }}
    {%- else %}
        {%- set system = '<<SYS>>\n' ~ messages[0].content ~ '\n<</SYS>>\n\n' %}
        {%- set text = (system if has_system and loop.first else '') ~ message.content %}
        {{- bos_token ~ '[INST] ' ~ text | trim ~ ' [/INST]' }}
    {%- endif %}
{%- endfor %}
""".lstrip(),
    "llama3": r"""
{{- bos_token }}
{%- for message in messages %}
    {{- '<|start_header_id|>' ~ message.role ~ '<|end_header_id|>\n\n' }}
    {{- message.content | trim ~ '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}
""".lstrip(),
}

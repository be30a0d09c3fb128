"""Meta's chat formats, for the tokenizer files that come with no template.

Each gives a conversation as ids and as texts, which Meta's code encodes one by one.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence

from jaxllama.chat.messages import ROLES, TOOL_ROLES, Message, check_roles, content_text
from jaxllama.chat.notations import END_OF_MESSAGE, LLAMA3
from jaxllama.chat.tool_turns import calls_of
from jaxllama.chat.tools import Tool
from jaxllama.errors import PromptError

STEP = "<step>"  # ends a turn in Code Llama 70B, whose tokenizer alone has it

Pieces = list[int | str]


# The words, slip included, with which Meta's prompt format for Llama 3.1 offers tools in JSON.
_ENVIRONMENT = "Environment: ipython"
_BEFORE_TOOLS = (
    "Answer the user's question by making use of the following functions if needed.\n"
    "If none of the function can be used, please say so.\n"
    "Here is a list of functions in JSON format:\n"
)
_AFTER_TOOLS = "\nReturn function calls in JSON format."
_CALLS = dataclasses.replace(LLAMA3[0], opening="", before='{"type": "function", "name": "')


def lay_out(
    name: str, messages: Sequence[Message], ids: Mapping[str, int], tools: Sequence[Tool] = ()
) -> Pieces:
    """`ids` has the control tokens by spelling, and also under "bos" and "eos".

    Only Llama 3's format takes `tools`, calls and results.
    """
    if name == "llama3":
        check_roles(messages, (*ROLES, *TOOL_ROLES))
        return _llama3(_with_tools(messages, tools) if tools else messages, ids)
    check_roles(messages, ROLES)
    return {"llama2": _llama2, "codellama70b": _codellama70b}[name](messages, ids)


def _check_turns(messages: Sequence[Message], model: str) -> None:
    first = int(messages[0]["role"] == "system")
    roles = [message["role"] for message in messages[first:]]
    if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
        raise PromptError(
            f"{model}'s chat format takes an optional system message, then user and assistant in "
            f"turn, ending with user. Got: {', '.join(m['role'] for m in messages):.200}."
        )


def _llama2(messages: Sequence[Message], ids: Mapping[str, int]) -> Pieces:
    _check_turns(messages, "Llama 2")
    texts = [content_text(message) for message in messages]
    if messages[0]["role"] == "system":
        texts[:2] = [f"<<SYS>>\n{texts[0]}\n<</SYS>>\n\n{texts[1]}"]
    *past, question = (text.strip() for text in texts)
    pieces: Pieces = []
    for user, answer in zip(past[::2], past[1::2], strict=True):
        pieces += [ids["bos"], f"[INST] {user} [/INST] {answer} ", ids["eos"]]
    return [*pieces, ids["bos"], f"[INST] {question} [/INST]"]


def _llama3(messages: Sequence[Message], ids: Mapping[str, int]) -> Pieces:
    def header(role: str) -> Pieces:
        return [ids["<|start_header_id|>"], role, ids["<|end_header_id|>"], "\n\n"]

    pieces: Pieces = [ids["<|begin_of_text|>"]]
    for message in messages:
        role = "ipython" if message["role"] in TOOL_ROLES else message["role"]
        pieces += [*header(role), content_text(message).strip()]
        if "tool_calls" in message:
            pieces += [ids[LLAMA3[0].opening], _CALLS.write(calls_of(message)), ids[END_OF_MESSAGE]]
        else:
            pieces.append(ids["<|eot_id|>"])
    # The reply is a text of its own, so far empty.
    return [*pieces, *header("assistant"), ""]


def _with_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    system = _ENVIRONMENT
    if messages[0]["role"] == "system":
        system, messages = f"{system}\n\n{content_text(messages[0]).strip()}", messages[1:]
    listed = "".join(json.dumps(tool, indent=4, ensure_ascii=False) + "\n" for tool in tools)
    offer = {"role": "user", "content": _BEFORE_TOOLS + listed + _AFTER_TOOLS}
    return [{"role": "system", "content": system}, offer, *messages]


def _codellama70b(messages: Sequence[Message], ids: Mapping[str, int]) -> Pieces:
    _check_turns(messages, "Code Llama 70B")
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    pieces: Pieces = [ids["bos"]]
    for message in messages:
        header = f" Source: {message['role']}"
        if message.get("destination"):
            header += f"\nDestination: {str(message['destination']).strip()}"
        text = content_text(message)
        pieces += [header, f"\n\n {text.strip()}" if text else "", ids[STEP]]
    return [*pieces, " Source: assistant\nDestination: user", "\n\n "]


# The same formats for transformers, which knows chat formats only as templates.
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
{%- set joins_system = tools and messages[0].role == 'system' %}
{%- if tools %}
    {%- set system = '\n\n' ~ messages[0].content | trim if joins_system else '' %}
    {{- '<|start_header_id|>system<|end_header_id|>\n\n' ~ (ENVIRONMENT ~ system) | trim }}
    {{- '<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n' ~ BEFORE_TOOLS }}
    {%- for tool in tools %}
        {{- tool | tojson(indent=4) ~ '\n' }}
    {%- endfor %}
    {{- AFTER_TOOLS ~ '<|eot_id|>' }}
{%- endif %}
{%- for message in (messages[1:] if joins_system else messages) %}
    {%- set role = 'ipython' if message.role == 'tool' else message.role %}
    {{- '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' ~ (message.content or '') | trim }}
    {%- for call in message.tool_calls or [] %}
        {{- '<|python_tag|>' if loop.first else '; ' }}
        {{- '{"type": "function", "name": ' ~ call.function.name | tojson }}
        {{- ', "parameters": ' ~ call.function.arguments | tojson ~ '}' }}
    {%- endfor %}
    {{- '<|eom_id|>' if message.tool_calls else '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}
""".lstrip()
    .replace("ENVIRONMENT", json.dumps(_ENVIRONMENT))
    .replace("BEFORE_TOOLS", json.dumps(_BEFORE_TOOLS))
    .replace("AFTER_TOOLS", json.dumps(_AFTER_TOOLS)),
    "codellama70b": r"""
{{- bos_token }}
{%- if messages[0].role != 'system' %}
    {{- ' Source: system<step>' }}
{%- endif %}
{%- for message in messages %}
    {{- ' Source: ' ~ message.role }}
    {{- '\nDestination: ' ~ message.destination | trim if message.destination else '' }}
    {{- ' \n\n ' ~ message.content | trim if message.content else '' }}
    {{- '<step>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- ' Source: assistant\nDestination: user \n\n ' }}
{%- endif %}
""".lstrip(),
}

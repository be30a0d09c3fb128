"""Meta's chat formats as Jinja templates, for the tokenizer files that come without one.

These are the only templates that run in the calling process. A checkpoint's files can choose one by
its name, and their own templates always go through `template.render_sandboxed`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxllama.chat.messages import ROLES, TOOL_ROLES, Message, check_roles
from jaxllama.errors import PromptError

STEP = "<step>"  # ends a turn in Code Llama 70B, whose tokenizer alone has it

# The words, grammar included, with which Meta's prompt format for Llama 3.1 offers tools in JSON.
_ENVIRONMENT = "Environment: ipython"
_BEFORE_TOOLS = (
    "Answer the user's question by making use of the following functions if needed.\n"
    "If none of the function can be used, please say so.\n"
    "Here is a list of functions in JSON format:\n"
)
_AFTER_TOOLS = "\nReturn function calls in JSON format."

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

# The formats that demand alternating roles, with their models' names.
_ALTERNATING = {"llama2": "Llama 2", "codellama70b": "Code Llama 70B"}


def render(name: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """The prompt for the next reply, in the format of that name."""
    from jaxllama.chat.sandbox import compile_template  # which imports Jinja

    check_roles(messages, ROLES if name in _ALTERNATING else (*ROLES, *TOOL_ROLES))
    roles = [message["role"] for message in messages]
    turns = roles[1:] if roles[0] == "system" else roles
    if name in _ALTERNATING and turns != ["user", "assistant"] * (len(turns) // 2) + ["user"]:
        raise PromptError(
            f"{_ALTERNATING[name]}'s chat format takes an optional system message, then user and "
            f"assistant in turn, ending with user. Got: {', '.join(roles):.200}."
        )
    template = compile_template(TEMPLATES[name])
    return template.render(variables, messages=messages, add_generation_prompt=True)

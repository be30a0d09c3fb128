"""Meta's chat formats as Jinja templates, for the tokenizer files that come without one.

These are the only templates that run in the calling process. A checkpoint's files can choose one by
its name, and their own templates always go through `template.render_sandboxed`.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxllama.chat.messages import Message
from jaxllama.chat.tool_formats import LLAMA3, LLAMA4, PLAIN, ToolFormats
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
# Those with which its prompt format for Llama 4 asks for a Python list.
_BEFORE_FUNCTIONS = "Here is a list of functions in JSON format that you can invoke:\n"
_AFTER_FUNCTIONS = (
    "\n\nShould you decide to return the function call(s), put them in the format of "
    "[func1(params_name=params_value, params_name2=params_value2...), func2(params)]\n\n"
    "You SHOULD NOT include any other text in the response."
)

_LLAMA2 = r"""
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
""".lstrip()

_LLAMA3 = (
    r"""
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
    .replace("AFTER_TOOLS", json.dumps(_AFTER_TOOLS))
)

# A list of calls counts as one only at the start of a reply, so after text it gets its tags.
_LLAMA4 = (
    r"""
{%- macro literal(value) %}
    {%- if value is mapping %}
        {{- '{' }}
        {%- for key, item in value.items() %}
            {{- key | tojson ~ ': ' ~ literal(item) ~ ('' if loop.last else ', ') }}
        {%- endfor %}
        {{- '}' }}
    {%- elif value is string %}
        {{- value | tojson }}
    {%- elif value is iterable %}
        {{- '[' }}
        {%- for item in value %}
            {{- literal(item) ~ ('' if loop.last else ', ') }}
        {%- endfor %}
        {{- ']' }}
    {%- else %}
        {{- value }}
    {%- endif %}
{%- endmacro %}
{{- bos_token }}
{%- set joins_system = tools and messages[0].role == 'system' %}
{%- if tools %}
    {{- '<|header_start|>system<|header_end|>\n\n' }}
    {{- messages[0].content ~ '\n\n' if joins_system and messages[0].content else '' }}
    {{- BEFORE_FUNCTIONS ~ tools | map(attribute='function') | list | tojson(indent=4) }}
    {{- AFTER_FUNCTIONS ~ '<|eot|>' }}
{%- endif %}
{%- for message in (messages[1:] if joins_system else messages) %}
    {%- set role = 'ipython' if message.role == 'tool' else message.role %}
    {{- '<|header_start|>' ~ role ~ '<|header_end|>\n\n' ~ (message.content or '') }}
    {%- if message.tool_calls %}
        {{- '<|python_start|>[' if message.content else '[' }}
        {%- for call in message.tool_calls %}
            {{- call.function.name ~ '(' }}
            {%- for key, value in call.function.arguments.items() %}
                {{- key ~ '=' ~ literal(value) ~ ('' if loop.last else ', ') }}
            {%- endfor %}
            {{- ')' if loop.last else '), ' }}
        {%- endfor %}
        {{- ']<|python_end|>' if message.content else ']' }}
    {%- endif %}
    {{- '<|eom|>' if message.tool_calls or role == 'ipython' else '<|eot|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|header_start|>assistant<|header_end|>\n\n' }}
{%- endif %}
""".lstrip()
    .replace("BEFORE_FUNCTIONS", json.dumps(_BEFORE_FUNCTIONS))
    .replace("AFTER_FUNCTIONS", json.dumps(_AFTER_FUNCTIONS))
)

_CODE_LLAMA_70B = r"""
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
""".lstrip()


@dataclasses.dataclass(frozen=True)
class Format:
    model: str
    template: str
    # A format with headers takes tools, and roles in any order. The others take turns.
    header_end: str = ""
    tool_formats: ToolFormats = (PLAIN,)
    trims: bool = True  # the white space around a message
    # What its prompt gives the reply that it asks for.
    reply_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], finished: bool
    ) -> str:
        """With the prompt for the next reply, unless the conversation is `finished`."""
        from jaxllama.chat.sandbox import compile_template  # which imports Jinja

        roles = [message["role"] for message in messages]
        turns = roles[1:] if roles[0] == "system" else roles
        ending = [] if finished and turns[-1:] == ["assistant"] else ["user"]
        if not self.header_end and turns != ["user", "assistant"] * (len(turns) // 2) + ending:
            raise PromptError(
                f"{self.model}'s chat format takes an optional system message, then user and "
                f"assistant in turn{'' if finished else ', ending with user'}. "
                f"Got: {', '.join(roles):.200}."
            )
        template = compile_template(self.template)
        return template.render(variables, messages=messages, add_generation_prompt=not finished)


FORMATS = {
    "llama2": Format("Llama 2", _LLAMA2),
    "llama3": Format("Llama 3", _LLAMA3, "<|end_header_id|>", LLAMA3),
    "llama4": Format("Llama 4", _LLAMA4, "<|header_end|>", LLAMA4, trims=False),
    "codellama70b": Format("Code Llama 70B", _CODE_LLAMA_70B, reply_keys={"destination": "user"}),
}

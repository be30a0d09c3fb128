"""Meta's chat formats, for the tokenizer files that come with no template.

Each gives a conversation as ids and as texts, which Meta's code encodes one by one.
"""

from collections.abc import Callable, Mapping, Sequence

from jaxllama.errors import PromptError
from jaxllama.tokenizer.chat import ROLES, Message, check_roles, content_text

STEP = "<step>"  # ends a turn in Code Llama 70B, whose tokenizer alone has it

Pieces = list[int | str]


def lay_out(name: str, messages: Sequence[Message], ids: Mapping[str, int]) -> Pieces:
    """`ids` has the control tokens by spelling, and also under "bos" and "eos"."""
    check_roles(messages, (*ROLES, "ipython") if name == "llama3" else ROLES)
    for i, message in enumerate(messages):
        if message.get("tool_calls"):
            raise PromptError(
                f"messages[{i}] has tool_calls, which Meta's chat formats do not lay out. "
                "Write the call in its content."
            )
    return _FORMATS[name](messages, ids)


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
        pieces += [*header(message["role"]), content_text(message).strip(), ids["<|eot_id|>"]]
    # The reply is a text of its own, so far empty.
    return [*pieces, *header("assistant"), ""]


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


_FORMATS: dict[str, Callable[[Sequence[Message], Mapping[str, int]], Pieces]] = {
    "llama2": _llama2,
    "llama3": _llama3,
    "codellama70b": _codellama70b,
}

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
{%- for message in messages %}
    {{- '<|start_header_id|>' ~ message.role ~ '<|end_header_id|>\n\n' }}
    {{- message.content | trim ~ '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}
""".lstrip(),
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

"""Renders a checkpoint's Jinja chat template in a sandbox."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from jaxllama.errors import PromptError, TokenizerError
from jaxllama.tokenizer.chat import ROLES, Message, check_roles
from jaxllama.tokenizer.settings import TEMPLATE_FILE

_FIX = f"Put a working template in {TEMPLATE_FILE} beside the tokenizer."


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._quoted_words = set(re.findall(r"""['"](\w+)(?=['"])""", source))
        self._named_tokens = named_tokens
        sandbox = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationBlock],
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            self._template = sandbox.from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as e:
            raise TokenizerError(f"The chat template is not valid Jinja ({e}). {_FIX}") from None

    def render(self, messages: Sequence[Message]) -> str:
        # Many templates skip or copy a role they do not know, which would hide a misspelling.
        own_roles = sorted({message["role"] for message in messages} & self._quoted_words)
        check_roles(messages, dict.fromkeys([*ROLES, "tool", "ipython", *own_roles]))
        variables = {
            **self._named_tokens,
            "messages": _plain_data(messages),
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        try:
            text = self._template.render(variables)
        except PromptError:
            raise
        except Exception as e:
            raise TokenizerError(f"The chat template failed ({e}). {_FIX}") from None
        if not text.strip():
            raise TokenizerError(f"The chat template gave no text for these messages. {_FIX}")
        return text


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # By default, the forbidden attribute would silently print as nothing.
        raise jinja2.sandbox.SecurityError(f"a template may not use the attribute {attribute!r}")


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training; here it prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _plain_data(messages: Sequence[Message]) -> Any:
    """Copies the messages as JSON data, so that a template cannot call a caller's objects."""
    present = [{key: value for key, value in m.items() if value is not None} for m in messages]
    try:
        return json.loads(json.dumps(present, ensure_ascii=False))
    except (TypeError, ValueError) as e:
        raise PromptError(f"Messages may hold only strings, numbers, lists, dicts: {e}.") from None


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and non-ASCII text, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise PromptError(f"The model's chat template refuses these messages: {message}")


def _strftime_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)

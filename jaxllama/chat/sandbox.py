"""The program that renders chat templates, in a process of its own.

Jinja's sandbox keeps a template from running code, but not from looping or from filling memory,
and a single call such as `center(10**10)` cannot be interrupted. A process can be limited and
ended. It reads and writes JSON lines, and imports nothing of jaxllama, to start quickly.
"""

import datetime
import functools
import json
import signal
import sys
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox


class _Refusal(Exception):
    """The template called `raise_exception`."""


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
    raise _Refusal(message)


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> jinja2.Template:
    sandbox = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[jinja2.ext.loopcontrols, _GenerationBlock],
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_raise_exception)
    return sandbox.from_string(source)


def _render(source: str, variables: dict[str, Any], characters: int) -> tuple[str, str]:
    """The outcome, and the text or the cause."""
    try:
        text = compile_template(source).render(variables)
    except (jinja2.TemplateSyntaxError, SyntaxError) as e:
        return "invalid", str(e)
    except _Refusal as e:
        return "refused", _one_line(e)
    except MemoryError:
        return "too large", ""
    except Exception as e:
        return "failed", _one_line(e)
    return ("done", text) if len(text) <= characters else ("too large", "")


def _one_line(error: Exception) -> str:
    return " ".join(str(error)[:1000].split())


def _limit(seconds: float, memory: int | None) -> None:
    """Processor time counts, so that a busy machine fails no template. Its signal is fatal."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    if sys.platform == "linux":
        import resource

        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        if memory is None or 0 <= ceiling < memory:
            memory = ceiling
        resource.setrlimit(resource.RLIMIT_DATA, (memory, ceiling))


def main() -> None:
    for line in sys.stdin:
        request = json.loads(line)
        _limit(request["seconds"], request["memory"])
        now = datetime.datetime.fromisoformat(request["now"])
        variables = request["variables"] | {"strftime_now": now.strftime}
        answer = _render(request["source"], variables, request["characters"])
        _limit(0, None)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()

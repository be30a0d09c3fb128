"""Runs a checkpoint's Jinja chat template, in a separate process with limits of time and memory.

`ChatTemplate` puts the messages in the shape that the template expects. `render_sandboxed` sends
them to a process that runs sandbox.py.
"""

import atexit
import contextlib
import contextvars
import datetime
import functools
import itertools
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxllama.chat.messages import (
    REASONING_KEYS,
    ROLES,
    TOOL_ROLES,
    Message,
    Tool,
    check_roles,
    content_text,
    parse_arguments,
    reasoning_of,
    with_arguments,
)
from jaxllama.chat.tool_formats import as_json
from jaxllama.errors import PromptError, SettingError, TokenizerError
from jaxllama.utils.cancellation import check_cancelled
from jaxllama.utils.checks import brief

MAX_TEMPLATE_CHARACTERS = 100_000
# What any render may take, and how much more for each character of its template and variables.
_SECONDS, _SECONDS_EACH = 1.0, 4e-6
_MEMORY, _MEMORY_EACH = 128 * 2**20, 100
_CHARACTERS, _CHARACTERS_EACH = 100_000, 20
# Most renders take a millisecond, and starting a process takes about this long.
_PATIENCE_S = 0.1
_MAX_PROCESSES = 16

_FIX = "Put a working template in chat_template.jinja beside the tokenizer."
_FAILURES = {
    "invalid": "is not valid Jinja ({})",
    "failed": "failed ({})",
    "too slow": "ran past its limit of time",
    "too large": "ran past its limit of memory or of text",
    "done": "gave no text for these messages",
}

# What a chat itself sets, and the functions that templates call.
_RESERVED = (
    *("messages", "tools", "tool_choice", "add_generation_prompt", "continue_final_message"),
    *("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"),
    *("raise_exception", "strftime_now", "range", "dict", "namespace", "cycler", "joiner"),
)
_NO_PARAMETERS = {"type": "object", "properties": {}}

_date = contextvars.ContextVar("date", default="")

Variables = Mapping[str, Any]


@contextlib.contextmanager
def dated(date: str) -> Iterator[None]:
    """Templates that write today's date, as Llama 3.2's does, write this one, in ISO format."""
    token = _date.set(date)
    try:
        yield
    finally:
        _date.reset(token)


class ChatTemplate:
    """One Jinja template. What it needs is found from its source, or by rendering test chats."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise TokenizerError(
                f"The chat template is over the limit of {MAX_TEMPLATE_CHARACTERS:,} characters. "
                + _FIX
            )
        self.source, self._named_tokens = source, named_tokens
        self.quoted_words = set(re.findall(r"""['"](\w+)(?=['"])""", source))
        # The keys under which it looks for a message's reasoning.
        self.reasoning_keys = [
            key
            for key in REASONING_KEYS
            if re.search(key if "_" in key else rf"message\W{{1,2}}{key}\b", source)
        ]

    @functools.cached_property
    def shows_tools(self) -> bool:
        function = {"name": "a_probe", "description": "Probes.", "parameters": _NO_PARAMETERS}
        tools = [{"type": "function", "function": function}]
        outcome, text = self._render([{"role": "user", "content": "?"}], {"tools": tools})
        return "a_probe" in text if outcome == "done" else self._mentions("tools")

    def check_template_args(self, template_args: Variables) -> None:
        for name in template_args:
            if name in _RESERVED or name in self._named_tokens or not self._mentions(name):
                raise SettingError(
                    f"template_args has {brief(name)}, which is reserved, or unused by this "
                    "model's chat template. Check its spelling, or leave it out.",
                    field="template_args",
                )

    def check_roles(self, messages: Sequence[Message]) -> None:
        """Many templates skip or copy a role they do not know, which would hide a misspelling."""
        own_roles = sorted({message["role"] for message in messages} & self.quoted_words)
        check_roles(messages, dict.fromkeys([*ROLES, *TOOL_ROLES, *own_roles]))

    def render(self, messages: Sequence[Message], variables: Variables) -> str:
        messages = [self._adapted(message) for message in messages]
        for variant in self._variants(messages, variables):
            outcome, text = self._render(*variant)
            if outcome != "failed":
                break

        if outcome == "refused":
            raise PromptError(f"The model's chat template refuses these messages: {text}")
        if outcome != "done" or not text.strip():
            raise TokenizerError(f"The chat template {_FAILURES[outcome].format(text)}. {_FIX}")
        return text

    def _variants(
        self, messages: Sequence[Message], variables: Variables
    ) -> Iterator[tuple[Sequence[Message], Variables]]:
        """The same chat in each shape that some template needs for tools, the usual one first.

        Only a failure shows which is needed, and that can depend on the conversation.
        """
        # Most would quote a string of arguments again, and a few can only join one to their text.
        takes_both = re.search(r"arguments\W* is (not )?string", self.source)
        by_arguments = [
            messages if takes_both else [with_arguments(m, parse_arguments) for m in messages]
        ]
        if any("tool_calls" in message for message in messages):
            by_arguments.append([with_arguments(message, as_json) for message in messages])
        by_tools = [variables]
        if variables.get("tools"):
            by_tools.append({**variables, "tools": list(map(_with_all_keys, variables["tools"]))})
        elif self._mentions("tools"):  # some loop over them without asking whether there are any
            by_tools.append({**variables, "tools": []})
        # Beside tool calls, some expect no content, some a null and some a string.
        defaults: list[Variables] = [{}]
        if any("content" not in message for message in messages):
            defaults += [{"content": None}, {"content": ""}]
        for each, default, turns in itertools.product(by_tools, defaults, by_arguments):
            yield [{**default, **turn} for turn in turns], each

    def _mentions(self, name: str) -> bool:
        return name.isidentifier() and bool(re.search(rf"\b{name}\b", self.source))

    def _probe(self, content: Any) -> str:
        outcome, text = self._render([{"role": "user", "content": content}], {})
        return text if outcome == "done" else ""

    @functools.cached_property
    def _between_parts(self) -> str | None:
        """What the template writes between the parts of a list of content. None for most
        templates, which fail on a list, drop it or print its brackets."""
        text = self._probe([_part("first part"), _part("second part")])
        shown = re.search("first part(.*)second part(?!.}])", text, re.DOTALL)
        return shown[1] if shown else None

    @functools.cached_property
    def _needs_parts(self) -> bool:
        return self._between_parts is not None and self._probe("one") == self._probe("two")

    def _adapted(self, message: Message) -> Message:
        # A table's empty columns come as nulls, and templates ask whether a key is there.
        present = {key: value for key, value in message.items() if value is not None}
        has_parts = isinstance(message.get("content"), list | tuple)
        keeps_parts = has_parts and message["role"] == "user" and self._between_parts
        if not keeps_parts and ("content" in present or "tool_calls" not in present):
            text = content_text(message)
            present["content"] = [_part(text)] if self._needs_parts else text
        if present.keys() & set(REASONING_KEYS):
            present |= dict.fromkeys(self.reasoning_keys, reasoning_of(message))
        return present

    def _render(self, messages: Sequence[Message], given: Variables) -> tuple[str, str]:
        variables = {
            **self._named_tokens,
            "messages": messages,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **given,
        }
        try:
            return render_sandboxed(self.source, variables)
        except (TypeError, ValueError) as e:
            raise PromptError(
                f"Messages may hold only strings, numbers, lists, dicts: {e}."
            ) from None


def _with_all_keys(tool: Tool) -> Tool:
    function = {"description": "", **tool["function"]}
    function["parameters"] = _NO_PARAMETERS | function.get("parameters", {})
    return {**tool, "function": function}


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def render_sandboxed(source: str, variables: Mapping[str, Any]) -> tuple[str, str]:
    """The outcome, with the text if it is "done", and else with the cause if there is one."""
    size = len(source) + len(json.dumps(variables))
    request = {
        "source": source,
        "variables": variables,
        "now": _date.get() or datetime.datetime.now().isoformat(),
        "seconds": _SECONDS + _SECONDS_EACH * size,
        "memory": _MEMORY + _MEMORY_EACH * size,
        "characters": _CHARACTERS + _CHARACTERS_EACH * size,
    }
    return _pool.ask(json.dumps(request).encode())


class _Pool:
    """One process serves all templates and threads, and more are started while it is slow."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._changed = threading.Condition()
        self._idle: subprocess.Popen[bytes] | None = None
        self._busy, self._last_taken = 0, 0.0

    def ask(self, request: bytes) -> tuple[str, str]:
        process = self._take()
        try:
            if process is None or process.poll() is not None:
                _stop(process)
                process = _start()
            return _answer(process, request)
        except BaseException:
            _stop(process)  # or the next request would get this one's answer
            raise
        finally:
            with self._changed:
                self._busy -= 1
                self._idle, spare = process, self._idle
                self._changed.notify()
            _stop(spare)

    def stop(self) -> None:
        process, self._idle = self._idle, None
        _stop(process)

    def _take(self) -> subprocess.Popen[bytes] | None:
        with self._changed:
            while self._busy and self._idle is None:
                left = self._last_taken + _PATIENCE_S - time.monotonic()
                if left <= 0 and self._busy < _MAX_PROCESSES:
                    break
                self._changed.wait(left if left > 0 else _PATIENCE_S)
                check_cancelled()
            process, self._idle = self._idle, None
            self._busy, self._last_taken = self._busy + 1, time.monotonic()
            return process


def _answer(process: subprocess.Popen[bytes], request: bytes) -> tuple[str, str]:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):  # its status says why, below
        process.stdin.write(request + b"\n")
        process.stdin.flush()
    output = select.poll()
    output.register(process.stdout, select.POLLIN)
    while not output.poll(1000 * _PATIENCE_S):
        check_cancelled()
    if (answer := process.stdout.readline()).endswith(b"\n"):
        outcome, text = json.loads(answer)
        return outcome, text
    if (status := process.wait()) == -signal.SIGPROF:
        return "too slow", ""
    raise TokenizerError(
        f"The process that renders chat templates ended with status {status}. Check that "
        f"{sys.executable} can import jinja2, and that the machine has free memory."
    )


def _stop(process: subprocess.Popen[bytes] | None) -> None:
    if process:
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()


def _start() -> subprocess.Popen[bytes]:
    """The process ends when its input closes."""
    return subprocess.Popen(
        [sys.executable, "-P", "-S", Path(__file__).with_name("sandbox.py")],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of the reach of Ctrl-C, which a chat survives
    )


_pool = _Pool()
atexit.register(_pool.stop)
# A fork, such as a data loader's worker, must not share its parent's pipes.
os.register_at_fork(after_in_child=_pool.forget)

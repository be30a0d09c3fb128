"""Finds the calls of tools in a reply, whole or as it is generated."""

import dataclasses
import json
import math
import re
from collections.abc import Collection
from typing import Any, NoReturn

from jaxllama.tokenizer.call_styles import CallStyle
from jaxllama.tokenizer.python_calls import rewritten_call

# While a special token is held, a lone surrogate stands for it, which no decoded text has.
_SIGNS = ("\ud800", "\ud801")
_WITHOUT_SIGNS = dict.fromkeys(map(ord, _SIGNS))
_SPACE = re.compile(r"\s*")
_BETWEEN_BARE_CALLS = re.compile(r"\s*[;,]?\s*")


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class CallReader:
    """Passes a reply's text on, except what is, or may yet become, a call.

    From where a call may begin, all is held until `finish`. A call that is malformed, or whose
    name is not among `names`, stays text. With no call, the pieces join to the whole text.
    """

    def __init__(self, style: CallStyle, names: Collection[str]) -> None:
        self.calls: list[ToolCall] = []
        self._style, self._names = style, names
        tags = list(zip((style.opening, style.closing), _SIGNS, strict=True))
        ids = style.special_ids
        self._signs = {ids[tag]: sign for tag, sign in tags if tag in ids}
        self._opening, self._closing = (sign if tag in ids else tag for tag, sign in tags)
        self._held = ""
        self._at_start, self._in_calls = True, False

    def push(self, token: int, text: str) -> str:
        """Takes a token and the text that it added. Gives the content that is now certain."""
        if not self._names:
            return text
        self._held += text + self._signs.get(token, "")
        if self._in_calls:
            return ""
        start = self._next_start(0)
        self._in_calls = start >= 0
        if not self._in_calls:
            start = len(self._held) - self._begun_opening()
        # White space before a call is not content.
        certain = self._held[:start].rstrip()
        self._held = self._held[len(certain) :]
        self._at_start &= not certain
        return certain.translate(_WITHOUT_SIGNS)

    def finish(self) -> str:
        """The rest of the content. After it, `calls` is complete."""
        texts, taken, at = [], 0, 0
        while (start := self._next_start(at)) >= 0:
            calls, at = self._calls_at(start)
            if calls:
                self.calls += calls
                texts.append(self._held[taken:start].rstrip())
                taken = at
        rest, self._held = self._held[taken:], ""
        text = "".join([*texts, rest]).translate(_WITHOUT_SIGNS)
        if not texts:
            return text
        return text.strip() if self._at_start else text.rstrip()

    def _next_start(self, at: int) -> int:
        if self._style.is_bare and self._at_start and at == 0:
            first = _skip(_SPACE, self._held, 0)
            if self._held.startswith("{", first):
                return first
        return self._held.find(self._opening, at) if self._opening else -1

    def _begun_opening(self) -> int:
        """How much of the opening the held text ends with."""
        lengths = range(len(self._opening) - 1, 0, -1)
        return next((n for n in lengths if self._held.endswith(self._opening[:n])), 0)

    def _calls_at(self, start: int) -> tuple[list[ToolCall], int]:
        """The calls and their end, or none and where to go on looking."""
        text = self._held
        body = start + len(self._opening) if text.startswith(self._opening, start) else start
        calls, end = self._decoded(_skip(_SPACE, text, body))
        while calls and (self._style.is_bare or self._style.is_python):
            more, further = self._decoded(_skip(_BETWEEN_BARE_CALLS, text, end))
            if not more:
                break
            calls, end = calls + more, further
        if calls and self._closing:
            end = _skip(_SPACE, text, end)
            # Some models end their turn in place of the last closing.
            if text.startswith(self._closing, end):
                end += len(self._closing)
            elif end < len(text):
                calls = []
        return (calls, end) if calls else ([], start + 1)

    def _decoded(self, at: int) -> tuple[list[ToolCall], int]:
        try:
            if self._style.is_python and (rewritten := rewritten_call(self._held, at)):
                value, end = _DECODER.decode(rewritten[0]), rewritten[1]
            else:
                value, end = _DECODER.raw_decode(self._held, at)
            calls = [self._call(item) for item in (value if isinstance(value, list) else [value])]
        except (ValueError, RecursionError):
            return [], at
        return calls, end

    def _call(self, value: Any) -> ToolCall:
        match value:
            case {"name": str(name), "arguments": arguments, **rest}:
                pass
            case {"name": str(name), "parameters": arguments, **rest}:
                pass
            case _:
                raise ValueError("not a call")
        if name not in self._names or rest.keys() - {"type", "id"}:
            raise ValueError("not a call of these tools")
        call = ToolCall(name, parse_arguments(arguments))
        json.dumps(call.arguments, ensure_ascii=False).encode()  # fails on a sign inside a string
        return call


def parse_arguments(arguments: Any) -> dict[str, Any]:
    """From a dict or its JSON. Raises ValueError for anything else."""
    try:
        value = _DECODER.decode(arguments or "{}") if isinstance(arguments, str) else arguments
    except RecursionError:
        value = None
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _finite(text: str) -> float:
    """JSON can spell a number that no float holds, which could not be written again."""
    if math.isinf(number := float(text)):
        raise ValueError(f"{text} is too large")
    return number


_DECODER = json.JSONDecoder(parse_constant=_not_json, parse_float=_finite)


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at

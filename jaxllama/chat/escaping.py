"""Keeps the text of a message, such as a user's `<|im_end|>`, from becoming a special token.

A chat template joins its own text and the messages' into one string. So before it runs, a stand-in
replaces the first character of each token's name in the messages, and shows afterwards which names
came from them. It is one character for one, since a template may slice or measure the text.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jaxllama.errors import PromptError
from jaxllama.utils.text import any_of

# Ideographs, which no filter of a template trims or capitalises, and `repr` does not escape.
_STAND_INS = range(0x3400, 0xA000)


class Text(NamedTuple):
    """A text to encode, with the names of tokens in it that must stay text, by their index."""

    text: str
    literals: Mapping[int, str] = {}


class TokenNames:
    """The names of some tokens, to be found in text."""

    def __init__(self, names: Collection[str]) -> None:
        self.pattern = any_of(names)
        # A text may end with the beginning of a name, which the next message could complete.
        self._beginnings = {s[:length] for s in names for length in range(1, len(s))}
        self._longest = max(map(len, names), default=0)

    def as_literal(self, text: str) -> Text:
        return Text(text, {match.start(): match[0] for match in self.pattern.finditer(text)})

    def starts(self, text: str) -> list[int]:
        end = len(text.rstrip())
        tail = range(max(0, end - self._longest), end)
        begun = {start for start in tail if text[start:end] in self._beginnings}
        return sorted(begun.union(self.as_literal(text).literals))


class Escaper:
    """For one conversation. Its stand-ins are characters that are nowhere in `everything`."""

    def __init__(self, everything: Any) -> None:
        dumped = json.dumps(everything, default=repr, skipkeys=True)
        used = {int(code, 16) for code in set(re.findall(r"\\u([0-9a-fA-F]{4})", dumped))}
        self._unused = (chr(code) for code in _STAND_INS if code not in used)
        self._stand_ins: dict[tuple[str, bool], str] = {}  # by character, and whether it stays text

    def escape(self, value: Any, tokens: TokenNames) -> Any:
        """A copy of nested data, with a stand-in wherever a string names one of the tokens."""
        if isinstance(value, Mapping):
            return {
                self.escape(key, tokens): self.escape(item, tokens) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.escape(item, tokens) for item in value]
        if not isinstance(value, str):
            return value
        parts, end = [], 0
        for start in tokens.starts(value):
            parts += [value[end:start], self._stand_in(value[start], True)]
            end = start + 1
        return "".join([*parts, value[end:]])

    def hide(self, text: str, marker: str) -> str:
        """Hides a marker from the template alone. It may still become a token."""
        return text.replace(marker, self._stand_in(marker[0], False) + marker[1:])

    def restore(self, rendered: str, tokens: TokenNames) -> Text:
        """Puts the original characters back, and notes where the escaped names now are."""
        originals = {stand_in: key for key, stand_in in self._stand_ins.items()}
        originals |= {
            _json_escaped(k): (_json_escaped(c), is_text) for k, (c, is_text) in originals.items()
        }
        parts, starts, end, length = [], [], 0, 0
        for found in any_of(originals).finditer(rendered):
            character, is_text = originals[found[0]]
            parts += [rendered[end : found.start()], character]
            length += found.start() - end
            starts += [length] * is_text
            end, length = found.end(), length + len(character)
        text = "".join([*parts, rendered[end:]])
        matches = filter(None, (tokens.pattern.match(text, start) for start in starts))
        return Text(text, {match.start(): match[0] for match in matches})

    def _stand_in(self, character: str, stays_text: bool) -> str:
        if (key := (character, stays_text)) not in self._stand_ins:
            if (unused := next(self._unused, None)) is None:
                raise PromptError(
                    "The messages name a special token, and hold every Chinese character, one of "
                    "which is needed to keep it as text. Divide them."
                )
            self._stand_ins[key] = unused
        return self._stand_ins[key]


def _json_escaped(character: str) -> str:
    """As a template's `tojson(ensure_ascii=true)` writes it."""
    return json.dumps(character)[1:-1]

"""Keeps what is said in a chat from becoming the tokens that mark its turns.

A template joins its own text and theirs into one string. So a stand-in replaces the first character
of each token's spelling in what they say, and shows afterwards which spellings are theirs. It is
one character for one, since a template may slice or measure the text.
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
    """A text to encode, with the spellings in it that must not become tokens."""

    text: str
    literals: Mapping[int, str] = {}


class Markup:
    def __init__(self, spellings: Collection[str]) -> None:
        self.pattern = any_of(spellings)
        # The next part or turn could finish a spelling that a text ends with the beginning of.
        self._beginnings = {s[:length] for s in spellings for length in range(1, len(s))}
        self._longest = max(map(len, spellings), default=0)

    def all_literal(self, text: str) -> Text:
        return Text(text, {match.start(): match[0] for match in self.pattern.finditer(text)})

    def starts(self, text: str) -> list[int]:
        end = len(text.rstrip())
        tail = range(max(0, end - self._longest), end)
        begun = {start for start in tail if text[start:end] in self._beginnings}
        return sorted(begun.union(self.all_literal(text).literals))


class Guard:
    """For one conversation. Its stand-ins are characters that are nowhere in `everything`."""

    def __init__(self, everything: Any) -> None:
        dumped = json.dumps(everything, default=repr, skipkeys=True)
        used = {int(code, 16) for code in set(re.findall(r"\\u([0-9a-fA-F]{4})", dumped))}
        self._unused = (chr(code) for code in _STAND_INS if code not in used)
        self._stand_ins: dict[tuple[str, bool], str] = {}  # by character, and whether it stays text

    def hide(self, value: Any, markup: Markup) -> Any:
        if isinstance(value, Mapping):
            return {self.hide(key, markup): self.hide(item, markup) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item, markup) for item in value]
        if not isinstance(value, str):
            return value
        pieces, end = [], 0
        for start in markup.starts(value):
            pieces += [value[end:start], self._stand_in(value[start], True)]
            end = start + 1
        return "".join([*pieces, value[end:]])

    def shield(self, text: str, mark: str) -> str:
        """Hides a mark from the template alone. It may still become a token."""
        return (
            text.replace(mark, self._stand_in(mark[0], False) + mark[1:]) if mark in text else text
        )

    def restore(self, rendered: str, markup: Markup) -> Text:
        originals = {stand_in: key for key, stand_in in self._stand_ins.items()}
        originals |= {_escaped(k): (_escaped(c), is_text) for k, (c, is_text) in originals.items()}
        pieces, starts, end, length = [], [], 0, 0
        for found in any_of(originals).finditer(rendered):
            character, is_text = originals[found[0]]
            pieces += [rendered[end : found.start()], character]
            length += found.start() - end
            starts += [length] * is_text
            end, length = found.end(), length + len(character)
        text = "".join([*pieces, rendered[end:]])
        spelled = filter(None, (markup.pattern.match(text, start) for start in starts))
        return Text(text, {match.start(): match[0] for match in spelled})

    def _stand_in(self, character: str, stays_text: bool) -> str:
        if (key := (character, stays_text)) not in self._stand_ins:
            if (unused := next(self._unused, None)) is None:
                raise PromptError(
                    "The messages spell a special token, and hold every Chinese character, one of "
                    "which is needed to keep it as text. Divide them."
                )
            self._stand_ins[key] = unused
        return self._stand_ins[key]


def _escaped(character: str) -> str:
    """As a template's `tojson(ensure_ascii=true)` writes it."""
    return json.dumps(character)[1:-1]


def is_markup(spelling: str, template: str) -> bool:
    """Whether an added token marks a chat's parts, unlike a comma or a run of spaces."""
    if re.fullmatch(r"<[|｜].+[|｜]>", spelling):  # a template may join these from a role's name
        return True
    return spelling in template and bool(re.fullmatch(r"<.+>|\[.+\]", spelling))
